"""Two ranks under torchrun, with gloo on loopback, against a hand-written DDP loop."""

import time
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from torch.utils.data import TensorDataset

from . import tasks
from . import train_by_hand as by_hand
from . import train_with_torchsteps as with_torchsteps
from .markdown import race_table
from .outcomes import Outcome, note, verdict
from .processes import on_two_ranks, serve
from .timing import race, timed

CASES = {"cnn": (tasks.mnist_cnn, 45), "B": (tasks.digits_mlp, 20)}  # with the seconds that each may take
LABELS = {
    "hand": "hand-written DDP loop with a `DistributedSampler`",
    "control": "the same again (control)",
    "ts": "torchsteps, the one-process script unchanged",
    "ts-sampler": "torchsteps with the same `DistributedSampler`",
}
TARGETS = {"cnn": 1.05, "B": 1.10}
LOOPS = {
    "hand": by_hand.data_parallel,
    "control": by_hand.data_parallel,
    "ts": with_torchsteps.pipe,
    "ts-sampler": with_torchsteps.pipe_with_sampler,
}


def measure(settings):
    return on_two_ranks(__spec__.name, settings) if any(map(settings.wants, CASES)) else {}


def _on_each_rank(settings):
    return {case: _compare(*CASES[case], settings) for case in CASES if settings.wants(case)}


def _compare(make, seconds, settings):
    task = make(settings.quick)
    task.epochs = task.epochs if settings.quick else max(task.epochs, 4)  # Ten steps would time only the start-up.
    even = len(task.dataset) // 2 * 2  # Or the sampler would pad, and the work would differ.
    task.dataset = TensorDataset(*task.dataset[:even])

    def train(function, task=task):
        model = task.model()

        def together():
            # The clock starts when both ranks are ready, and stops when both are done.
            dist.barrier()
            start = time.perf_counter()
            metrics = function(model, task)
            dist.barrier()
            return time.perf_counter() - start, metrics

        took, metrics = timed(together)[1]
        return took, Outcome.of(model, metrics)

    # Left to share out the data, torchsteps shuffles as one process with twice the batch size does.
    one_process = train(by_hand.ordinary, replace(task, batch_size=2 * task.batch_size))[1]
    sampled, verdicts = train(by_hand.data_parallel)[1], {}

    def turn(name):
        took, outcome = train(LOOPS[name])
        note(verdicts, name, verdict(outcome, one_process if name == "ts" else sampled, exact=False))
        return took

    turns = {name: partial(turn, name) for name in settings.contestants(LOOPS, "hand")}
    rounds = race(turns, settings, seconds, clock=_shared_clock)
    return {"title": f"{task}, on two ranks (the batch size is for each)", "rounds": rounds, "verdicts": verdicts}


def _shared_clock():
    now = torch.tensor(time.monotonic(), dtype=torch.float64)
    dist.broadcast(now, 0)
    return now.item()


def tables(results):
    return [
        race_table(result, LABELS, dict.fromkeys(("ts", "ts-sampler"), TARGETS[case]))
        for case, result in results.items()
    ]


if __name__ == "__main__":
    serve(_on_each_rank)

"""Two ranks under torchrun, with gloo on loopback, against hand-written loops: DDP, FSDP2 and tensor parallelism."""

from dataclasses import replace
from functools import partial

from torch.utils.data import TensorDataset

from . import shard_memory, shard_saves, sharded_races, tasks
from . import train_by_hand as by_hand
from . import train_with_torchsteps as with_torchsteps
from .markdown import race_table
from .outcomes import Outcome, note, verdict
from .processes import on_two_ranks, serve
from .rank_timing import race_together, timed_together

MEMORY, SAVES = "memory", "saves"
DATA_PARALLEL = {"cnn": (tasks.mnist_cnn, 45), "B": (tasks.digits_mlp, 20)}  # with the seconds that each may take
SHARDED = {"fsdp": sharded_races.fsdp, "tp": sharded_races.tensor_parallel}
CASES = (*DATA_PARALLEL, *SHARDED, SAVES, MEMORY)
LABELS = {
    "hand": "hand-written DDP loop with a `DistributedSampler`",
    "control": "the same again (control)",
    "ts": "torchsteps, the one-process script unchanged",
    "ts-sampler": "torchsteps with the same `DistributedSampler`",
}
HAND_LABELS = {
    "fsdp": "hand-written FSDP2 loop with a `DistributedSampler`",
    "tp": "hand-written tensor-parallel loop",
}
TARGETS = {"cnn": 1.05, "B": 1.10, "fsdp": 1.05, "tp": 1.05}
LOOPS = {
    "hand": by_hand.data_parallel,
    "control": by_hand.data_parallel,
    "ts": with_torchsteps.pipe,
    "ts-sampler": with_torchsteps.pipe_with_sampler,
}


def measure(settings):
    results = {}
    if any(map(settings.wants, (*DATA_PARALLEL, *SHARDED))):
        results |= on_two_ranks(__spec__.name, settings)
    if settings.wants(SAVES):
        results[SAVES] = shard_saves.measure(settings)
    if settings.wants(MEMORY) and shard_memory.is_measurable():
        results[MEMORY] = shard_memory.measure(settings)
    return results


def _on_each_rank(settings):
    results = {case: _compare(*DATA_PARALLEL[case], settings) for case in filter(settings.wants, DATA_PARALLEL)}
    return results | {case: SHARDED[case](settings) for case in filter(settings.wants, SHARDED)}


def _compare(make, seconds, settings):
    task = make(settings.quick)
    task.epochs = task.epochs if settings.quick else max(task.epochs, 4)  # Ten steps would time only the start-up.
    even = len(task.dataset) // 2 * 2  # Or the sampler would pad, and the work would differ.
    task.dataset = TensorDataset(*task.dataset[:even])

    def train(function, task=task):
        model = task.model()
        took, metrics = timed_together(function, model, task)
        return took, Outcome.of(model, metrics)

    # Left to share out the data, torchsteps shuffles as one process with twice the batch size does.
    one_process = train(by_hand.ordinary, replace(task, batch_size=2 * task.batch_size))[1]
    sampled, verdicts = train(by_hand.data_parallel)[1], {}

    def turn(name):
        took, outcome = train(LOOPS[name])
        note(verdicts, name, verdict(outcome, one_process if name == "ts" else sampled, exact=False))
        return took

    turns = {name: partial(turn, name) for name in settings.contestants(LOOPS, "hand")}
    rounds = race_together(turns, settings, seconds)
    return {"title": f"{task}, on two ranks (the batch size is for each)", "rounds": rounds, "verdicts": verdicts}


def tables(results):
    return [_table(case, result) for case, result in results.items()]


def _table(case, result):
    if case == SAVES:
        return shard_saves.as_table(result)
    if case == MEMORY:
        return shard_memory.as_table(result)
    labels = LABELS | {"hand": HAND_LABELS[case]} if case in HAND_LABELS else LABELS
    return race_table(result, labels, dict.fromkeys(("ts", "ts-sampler"), TARGETS[case]))


if __name__ == "__main__":
    serve(_on_each_rank)

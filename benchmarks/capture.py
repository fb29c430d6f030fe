"""Capture against the hand loop and JAX. Each keeps its recording or compiled step from round to round."""

import os
import statistics
import tempfile
from dataclasses import replace
from functools import partial

import torch
from torch import nn
from torch.utils.data import TensorDataset

import torchsteps as ts

from . import tasks
from . import train_by_hand as by_hand
from . import train_with_torchsteps as with_torchsteps
from .markdown import race_table, table
from .outcomes import DIFFERENT, Outcome, note, verdict
from .timing import race, timed, times

CASES = {"A": (tasks.mnist_mlp, 40), "B": (tasks.digits_mlp, 25), "P": (tasks.physics, 40)}  # with their seconds
LABELS = {
    "hand": "hand loop",
    "control": "hand loop again (control)",
    "ts-both": "torchsteps, `ts.Batches` and fused Adam",
    "ts-capture": "the same with `Capture()`",
    "ts-compile": "the same with `Capture(compile=True)`",
    "jax": "JAX with optax, one `jit` step",
}
TARGETS = {"A": (0.45, 0.45), "B": (0.33, 0.18), "P": (0.45, 0.15)}
PREPARED = ("ts-capture", "ts-compile", "jax")


class Residual(ts.steps.Train):
    def forward(self, module, batch):
        return tasks.residual(module, *batch)


class Pipe:
    """One pipeline, which each call trains further from the weights that it is given."""

    def __init__(self, task, *pieces):
        self.task, self.model, self.epochs = task, task.model(), 0
        self.optimizer = torch.optim.Adam(self.model.parameters(), fused=True)
        step = Residual() if task.is_physics else with_torchsteps.Learn(nn.CrossEntropyLoss())
        data = ts.Iteration(self.model, ts.Batches(task.dataset, batch_size=task.batch_size, shuffle=True))
        metrics = [] if task.is_physics else [with_torchsteps.metrics()]
        self.run = ts.pipe(step, ts.Optimize(self.optimizer), *pieces, data, *metrics, ts.Epoch(1))

    def __call__(self):
        self.model.load_state_dict(self.task.model().state_dict())
        self.optimizer.state.clear()
        self.epochs += self.task.epochs
        took, report = timed(self.run.run, self.epochs, False)
        return took, Outcome.of(self.model, report.last)


def _by_hand(task):
    model = task.model()
    took, metrics = timed(by_hand.physics if task.is_physics else by_hand.ordinary, model, task)
    return took, Outcome.of(model, metrics)


def _jax(task):
    from .train_with_jax import Jax

    return Jax(task)


MAKERS = {
    "hand": lambda task: partial(_by_hand, task),
    "control": lambda task: partial(_by_hand, task),
    "ts-both": Pipe,
    "ts-capture": lambda task: Pipe(task, ts.Capture()),
    "ts-compile": lambda task: Pipe(task, ts.Capture(compile=True)),
    "jax": _jax,
}


def measure(settings):
    makers = settings.contestants(MAKERS, "hand")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache  # So that the time to compile is that of a first time.
        wanted = {
            case: (make(settings.quick), seconds) for case, (make, seconds) in CASES.items() if settings.wants(case)
        }
        return {case: _compare(task, makers, settings, seconds) for case, (task, seconds) in wanted.items()}


def _compare(task, makers, settings, seconds):
    plain, fused, verdicts = _by_hand(task)[1], Pipe(task)()[1], {}
    contestants = {name: make(task) for name, make in makers.items() if not (settings.quick and name == "ts-compile")}

    if "jax" in contestants:
        short = replace(task, dataset=TensorDataset(*task.dataset[: 20 * task.batch_size]), epochs=1)
        early = verdict(_jax(short)()[1], _by_hand(short)[1], exact=False) + " after 20 steps"

    def turn(name):
        took, outcome = contestants[name]()
        text = verdict(outcome, fused, exact=True) if name == "ts-capture" else ""
        if name == "jax":  # Other kernels may flip a ReLU, and the weights then part. So those count early on.
            outcome = Outcome(plain.weights, outcome.metrics)
            text = early if not verdict(outcome, plain, exact=False).startswith(DIFFERENT) else ""
        note(
            verdicts,
            name,
            text.replace("identical", "the bits of the row above") or verdict(outcome, plain, exact=False),
        )
        return took

    first = {name: turn(name) for name in PREPARED if name in contestants}
    if "ts-capture" in first:  # It is short, so one time would be mostly noise.
        first["ts-capture"] = statistics.median(
            makers["ts-capture"](task)()[0] for _ in range(1 if settings.quick else 7)
        )
    rounds = race({name: partial(turn, name) for name in contestants}, settings, seconds, rare=lambda name: False)
    return {
        "title": str(task),
        "rounds": rounds,
        "verdicts": verdicts,
        "first": first,
        "steps": task.epochs * len(task.loader()),
    }


def _payback(result, name):
    """Against the same pipe without Capture."""
    own, plain = (statistics.median(times(result["rounds"], x) or [0]) for x in (name, "ts-both"))
    extra = max(0, result["first"][name] - own)
    return [LABELS[name], f"{extra:.2f}", f"{extra / (plain - own) * result['steps']:,.0f}" if plain > own else "never"]


def tables(results):
    found = []
    for case, result in results.items():
        found.append(race_table(result, LABELS, dict(zip(PREPARED, TARGETS[case], strict=False))))
        rows = [_payback(result, name) for name in result["first"]]
        found.append(table(f"{case}: the first run", ["", "seconds to record or compile", "paid at step"], rows))
    return found

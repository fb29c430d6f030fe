"""The ways to run a program, each in a new process."""

import copy
import dataclasses
import importlib
import multiprocessing
import os
import random
import traceback
import warnings
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import torchsteps as ts
from tests import forking
from tests.resuming import StopAt
from tests.zoo.by_hand import OneProcess, Turn, TwoRanks


@dataclass(frozen=True)
class Script:
    """A function in ``programs/``, as ``"module.function"``, and its arguments. Only new processes import it."""

    function: str
    options: dict = field(default_factory=dict)

    @property
    def module(self):
        return f"tests.zoo.programs.{self.function.partition('.')[0]}"

    def build(self):
        function = getattr(importlib.import_module(self.module), self.function.partition(".")[2])
        ts.seed(0)
        return function(**self.options)


@dataclass
class Ending:
    """What a run ends with. The values of ``state`` and ``report`` are flat: see ``flatten``."""

    state: dict
    history: dict
    warnings: list = field(default_factory=list)
    passes: list = field(default_factory=list)  # the samples of each batch of each pass
    start: dict = field(default_factory=dict)  # the state before the run
    report: dict = field(default_factory=dict)
    boundaries: list = field(default_factory=list)  # the epoch of each batch boundary
    generator: bytes = b""  # the state of torch's at the first step of a rank
    replayed: int = 0
    was_stopped: bool = False
    was_resumed: bool = False


class ProgramFailed(Exception):
    """A program has raised an error."""


def flatten(value, path=""):
    """Arrays and plain values, by their paths. The kinds of the containers are among them."""
    if hasattr(value, "state_dict"):
        return flatten(value.state_dict(), path)
    if isinstance(value, np.random.Generator):
        return flatten(value.bit_generator.state, path)
    if isinstance(value, torch.Tensor):
        return {path: value.detach().as_subclass(torch.Tensor).numpy().copy(), f"{path} is": "a tensor"}
    if isinstance(value, (np.ndarray, np.generic, float)):
        return {path: np.array(value), f"{path} is": type(value).__name__}
    if isinstance(value, (Mapping, list, tuple, deque)):
        flat = {f"{path} is": "a mapping" if isinstance(value, Mapping) else type(value).__name__}
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            flat |= flatten(item, f"{path}/{key}" if path else str(key))
        return flat
    return {path: value.__name__ if callable(value) else value}


def plain(script, folder):
    """The plain loop in one process."""
    return _start(1, folder, _plain, script)[0]


def pipe(script, folder, *, capture=False):
    """The pipe from its start to its end, with no checkpoint."""
    return _start(1, folder, _unbroken, script, capture)[0]


def with_stops(script, folder, stops, *, ignore=()):
    """The pipe, stopped at these batch boundaries and resumed each time in a new process. An ending for each."""
    lengths = [stop - before for before, stop in zip([0, *stops], stops, strict=False)]
    endings = [_start(1, folder, _saved, script, length, ignore)[0] for length in (*lengths, None)]
    assert [ending.was_stopped for ending in endings] == [True] * len(stops) + [False]
    assert [ending.was_resumed for ending in endings] == [False] + [True] * len(stops)
    return endings


def on_two_ranks(script, folder):
    """For each rank, the ending of the pipe and that of the plain loop."""
    return _start(2, folder, _pipe_then_plain, script)


def _start(ranks, folder, function, *args):
    results = forking.on_ranks(ranks, _main, folder, function, args)
    if failures := [str(result) for result in results if isinstance(result, (forking.Raised, str))]:
        raise ProgramFailed("\n".join(failures))
    return results


def _main(folder, function, args):
    home = folder / os.environ.get("RANK", "0")  # Programs write their pictures and models here.
    home.mkdir(parents=True, exist_ok=True)
    os.chdir(home)
    multiprocessing.current_process().name = "MainProcess"  # Or transformers takes it for a loader's worker.
    try:
        return function(*args)
    except Exception as error:
        error.add_note("".join(traceback.format_tb(error.__traceback__)))
        raise


def _noting_warnings(function):
    def noted(*args):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            ending = function(*args)
        ending.warnings = [str(warning.message) for warning in caught]
        return ending

    return noted


def _plain(script):
    return _run_plain(script, lambda program: OneProcess(program.samples or _unknown))


def _unbroken(script, capture):
    boundaries = _Boundaries()
    ending = _run_pipe(script, _captured if capture else ts.Iteration, lambda run, program: run | boundaries)
    ending.boundaries = boundaries.epochs
    return ending


def _saved(script, length, ignore):
    def add_checkpoint(run, program):
        if os.path.exists("run"):  # A resume must not lean on where the script has left the generators.
            torch.rand(3), random.random(), np.random.rand()
        return run | StopAt(length) | ts.Checkpoint("run", ignore=ignore)

    return _run_pipe(script, ts.Iteration, add_checkpoint)


def _pipe_then_plain(script):
    spy = _Spy()
    ours = _run_pipe(script, ts.Iteration, spy.attach)
    ours.passes = [[spy.samples(turn.batch) for turn in turns] for turns in spy.passes()]
    ours.generator = spy.passes()[0][0].generators[0].numpy().tobytes()
    if not dist.is_initialized():
        dist.init_process_group("gloo")

    def by_hand(program):
        return TwoRanks(spy.passes(), [part for part in program.state().values() if isinstance(part, nn.Module)])

    return ours, _run_plain(script, by_hand)


@_noting_warnings
def _run_plain(script, make_ranks):
    program = script.build()
    start, ranks, history = flatten(program.state()), make_ranks(program), {}
    for record in program.plain(ranks):
        for name, value in record.items():
            history.setdefault(name, []).append(float(value))
    return Ending(flatten(program.state()), history, passes=list(ranks.passes), start=start)


@_noting_warnings
def _run_pipe(script, iterate, complete):
    program = script.build()
    report = complete(program.pipe(iterate), program).run(verbose=False)
    facts = {
        "history": report.history,
        "steps": report.steps,
        "losses": dict(report.state_loss_map),
        "progress": {stage: dataclasses.asdict(progress) for stage, progress in report.progress.items()},
        "stop_reason": report.stop_reason,
    }
    return Ending(
        flatten(program.state()),
        {name: list(values) for name, values in report.history.items()},
        report=flatten(facts),
        replayed=sum(report.replayed.values()),
        was_stopped=report.stop_reason == "test",
        was_resumed=bool(report.resumed_from),
    )


def _unknown(batch):
    return None


def _captured(*args, **options):
    return ts.Capture() | ts.Iteration(*args, **options)


class _Boundaries(ts.Op):
    placement = "shared"

    def __init__(self):
        super().__init__()
        self.epochs = []

    def between_batches(self):
        self.epochs.append(self.context.epoch)


class _Spy:
    """Notes each turn of a rank through hooks on the steps, so that the pipe stays as it is."""

    def __init__(self):
        self.turns = {}  # by pass, and then by batch

    def attach(self, run, program):
        self.samples = program.samples or _unknown
        for piece in run.modules():
            if isinstance(piece, ts.steps.Step):
                piece.register_forward_pre_hook(self.note, with_kwargs=True)
        return run

    def note(self, step, arguments, keywords):
        context = step.context
        batch = keywords or (arguments[1] if len(arguments) == 2 else arguments[1:])  # A batch may come spread out.
        turns = self.turns.setdefault((context.epoch, context.stage), {})
        turns.setdefault(context.progress.batches_processed_this_epoch, Turn.now(copy.deepcopy(batch)))

    def passes(self):
        return [list(turns.values()) for turns in self.turns.values()]

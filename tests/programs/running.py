"""Starting a program in a new process, and all that it ends with in a form that compares bit for bit."""

import importlib
import inspect
import struct
import warnings
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

import torchsteps as ts
from tests.forking import alone
from tests.resuming import StopAt, outcome

_OF_OPACUS = ("Secure RNG turned off", "Full backward hook is firing")  # It says these in a plain loop too.


class Ending(NamedTuple):
    state: dict | None  # None if the run was stopped
    warnings: list[str]
    resumed: bool


def bits(value):
    if hasattr(value, "state_dict"):
        return bits(value.state_dict())
    if isinstance(value, torch.Tensor):
        return "tensor", bits(value.detach().numpy())
    if isinstance(value, (np.ndarray, np.generic)):
        return type(value).__name__, str(value.dtype), value.shape, value.tobytes()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, Mapping):
        return {key: bits(item) for key, item in value.items()}
    if isinstance(value, (list, tuple, deque)):
        return type(value).__name__, [bits(item) for item in value]
    if isinstance(value, float):
        return struct.pack("d", value)
    return value.__name__ if callable(value) else value


def _main(name, options, folder, stop, also, ignore):
    program = importlib.import_module(f"tests.programs.{name}")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for words in _OF_OPACUS:
            warnings.filterwarnings("ignore", words)
        run, state = program.build(**options)
        if folder is not None:
            variables = inspect.getclosurevars(state).nonlocals
            run = run | StopAt(stop) | ts.Checkpoint(folder, also={key: variables[key] for key in also}, ignore=ignore)
        report = run.run(verbose=False)
    ended = None if report.stop_reason == "test" else bits({**outcome(report, ()), **state()})
    return Ending(ended, [str(warning.message) for warning in caught], bool(report.resumed_from))


def start(name, options, folder=None, stop=None, also=(), ignore=()):
    """Run the program to its end, or to batch boundary ``stop`` of this process. With no folder, nothing is saved.

    ``also`` names variables of its ``build``.
    """
    ending = alone(_main, name, options, folder, stop, also, ignore)
    assert isinstance(ending, Ending), ending
    return ending

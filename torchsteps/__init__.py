"""Train PyTorch models by piping steps: ``step | Optimize | Iteration | metrics | Epoch``."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import descent, progress, steps, writers
    from .capture.capture import Capture
    from .checkpoint.checkpoint import Checkpoint
    from .checkpoint.loading import load
    from .data.batches import Batches
    from .drivers.autocast import Autocast
    from .drivers.compile import Compile
    from .drivers.epoch import Epoch
    from .drivers.every import Every
    from .drivers.iteration.iteration import Iteration
    from .drivers.optimize.optimize import Optimize
    from .drivers.search.ask_tell import AskTell, Nevergrad
    from .drivers.search.search import Search
    from .drivers.search.spsa import SPSA
    from .engine.context.context import Context
    from .engine.pieces.piece import Accumulator, Driver, Op, Piece
    from .engine.pieces.updater import Updater
    from .engine.pipes.branches import Branches
    from .engine.pipes.pipeline import Pipeline, pipe
    from .ops.collect import Collect
    from .ops.early_stop import EarlyStop
    from .ops.ema import EMA
    from .ops.log import Log
    from .ops.rate import Rate
    from .ops.recovery.recover import Recover
    from .ops.schedule import Schedule
    from .ops.select import Select
    from .ops.stop_rules import StopOnNaN, TimeLimit
    from .ops.totals import Mean, Sum
    from .results.report import Report
    from .results.values import NOTHING, Args, Record
    from .support.errors import CheckpointError, PipeError
    from .support.randomness import seed
    from .trainer.config import TrainConfig
    from .trainer.find_lr import find_lr
    from .trainer.handler import ConfigHandler
    from .trainer.logger import Callback, Logger
    from .trainer.monitor import Monitor
    from .trainer.trainer import Trainer

__version__ = "0.1.0"

__all__ = [
    "EMA",
    "NOTHING",
    "SPSA",
    "Accumulator",
    "Args",
    "AskTell",
    "Autocast",
    "Batches",
    "Branches",
    "Callback",
    "Capture",
    "Checkpoint",
    "CheckpointError",
    "Collect",
    "Compile",
    "ConfigHandler",
    "Context",
    "Driver",
    "EarlyStop",
    "Epoch",
    "Every",
    "Iteration",
    "Log",
    "Logger",
    "Mean",
    "Monitor",
    "Nevergrad",
    "Op",
    "Optimize",
    "Piece",
    "PipeError",
    "Pipeline",
    "Rate",
    "Record",
    "Recover",
    "Report",
    "Schedule",
    "Search",
    "Select",
    "StopOnNaN",
    "Sum",
    "TimeLimit",
    "TrainConfig",
    "Trainer",
    "Updater",
    "descent",
    "find_lr",
    "load",
    "pipe",
    "progress",
    "seed",
    "steps",
    "writers",
]

# A name is loaded when it is first used, so a script pays only for the pieces that it has.
_HOMES = {
    ".": "descent progress steps writers",
    ".support.errors": "CheckpointError PipeError",
    ".support.randomness": "seed",
    ".checkpoint.checkpoint": "Checkpoint",
    ".checkpoint.loading": "load",
    ".engine.context.context": "Context",
    ".engine.pieces.piece": "Accumulator Driver Op Piece",
    ".engine.pieces.updater": "Updater",
    ".results.report": "Report",
    ".results.values": "NOTHING Args Record",
    ".data.batches": "Batches",
    ".drivers.autocast": "Autocast",
    ".capture.capture": "Capture",
    ".drivers.compile": "Compile",
    ".drivers.epoch": "Epoch",
    ".drivers.every": "Every",
    ".drivers.iteration.iteration": "Iteration",
    ".drivers.optimize.optimize": "Optimize",
    ".drivers.search.ask_tell": "AskTell Nevergrad",
    ".drivers.search.search": "Search",
    ".drivers.search.spsa": "SPSA",
    ".ops.collect": "Collect",
    ".ops.early_stop": "EarlyStop",
    ".ops.ema": "EMA",
    ".ops.log": "Log",
    ".ops.rate": "Rate",
    ".ops.schedule": "Schedule",
    ".ops.select": "Select",
    ".ops.stop_rules": "StopOnNaN TimeLimit",
    ".ops.totals": "Mean Sum",
    ".engine.pipes.branches": "Branches",
    ".engine.pipes.pipeline": "Pipeline pipe",
    ".ops.recovery.recover": "Recover",
    ".trainer.config": "TrainConfig",
    ".trainer.find_lr": "find_lr",
    ".trainer.handler": "ConfigHandler",
    ".trainer.logger": "Callback Logger",
    ".trainer.monitor": "Monitor",
    ".trainer.trainer": "Trainer",
}

if not TYPE_CHECKING:  # Or a type checker would take any misspelt name.

    def __getattr__(name: str) -> Any:
        home = next((home for home, names in _HOMES.items() if name in names.split()), None)
        if home is None:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f".{name}" if home == "." else home, __name__)
        return globals().setdefault(name, module if home == "." else getattr(module, name))

    def __dir__() -> list[str]:
        return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})

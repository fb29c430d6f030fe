"""Train PyTorch models by piping steps: ``step | Optimize | Iteration | metrics | Epoch``."""

import ast
import importlib
import linecache
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_SOURCE = "".join(linecache.getlines(__file__, globals()))  # Empty in a program that is bundled without its sources.

if TYPE_CHECKING or not _SOURCE:
    from . import descent as descent
    from . import progress as progress
    from . import steps as steps
    from . import writers as writers
    from .capture.capture import Capture as Capture
    from .checkpoint.checkpoint import Checkpoint as Checkpoint
    from .checkpoint.loading import load as load
    from .data.batches import Batches as Batches
    from .data.shuffled import Shuffled as Shuffled
    from .drivers.autocast import Autocast as Autocast
    from .drivers.compile import Compile as Compile
    from .drivers.epoch import Epoch as Epoch
    from .drivers.every import Every as Every
    from .drivers.iteration.iteration import Iteration as Iteration
    from .drivers.optimize.optimize import Optimize as Optimize
    from .drivers.search.ask_tell import AskTell as AskTell
    from .drivers.search.ask_tell import Nevergrad as Nevergrad
    from .drivers.search.search import Search as Search
    from .drivers.search.spsa import SPSA as SPSA
    from .engine.context.context import Context as Context
    from .engine.pieces.piece import Accumulator as Accumulator
    from .engine.pieces.piece import Driver as Driver
    from .engine.pieces.piece import Op as Op
    from .engine.pieces.piece import Piece as Piece
    from .engine.pieces.updater import Updater as Updater
    from .engine.pipes.branches import Branches as Branches
    from .engine.pipes.pipeline import Pipeline as Pipeline
    from .engine.pipes.pipeline import pipe as pipe
    from .ops.collect import Collect as Collect
    from .ops.early_stop import EarlyStop as EarlyStop
    from .ops.ema import EMA as EMA
    from .ops.log import Log as Log
    from .ops.rate import Rate as Rate
    from .ops.recovery.recover import Recover as Recover
    from .ops.schedule import Schedule as Schedule
    from .ops.select import Select as Select
    from .ops.stop_rules import StopOnNaN as StopOnNaN
    from .ops.stop_rules import TimeLimit as TimeLimit
    from .ops.totals import Mean as Mean
    from .ops.totals import Sum as Sum
    from .results.report import Report as Report
    from .results.values import NOTHING as NOTHING
    from .results.values import Args as Args
    from .results.values import Record as Record
    from .support.errors import CheckpointError as CheckpointError
    from .support.errors import PipeError as PipeError
    from .support.randomness import seed as seed
    from .trainer.config import TrainConfig as TrainConfig
    from .trainer.config_handler import ConfigHandler as ConfigHandler
    from .trainer.find_lr import find_lr as find_lr
    from .trainer.logger import Callback as Callback
    from .trainer.logger import Logger as Logger
    from .trainer.monitor import Monitor as Monitor
    from .trainer.trainer import Trainer as Trainer
else:
    # Each name above is loaded when it is first used, so a script pays only for the pieces that it has.
    _HOMES = {
        node.names[0].name: node.module
        for node in ast.walk(ast.parse(_SOURCE))
        if isinstance(node, ast.ImportFrom) and node.level == 1
    }
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = _HOMES[name]
        module = importlib.import_module(f".{home or name}", __name__)
        return globals().setdefault(name, getattr(module, name) if home else module)

    def __dir__() -> list[str]:
        return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})

"""Train PyTorch models by piping steps: ``step | Optimize | Iteration | metrics | Epoch``."""

from . import descent, progress, steps, writers
from .base.errors import CheckpointError, PipeError
from .base.randomness import seed
from .checkpoint.checkpoint import Checkpoint
from .checkpoint.loading import load
from .core.context.context import Context
from .core.piece.piece import Accumulator, Driver, Op, Piece
from .core.piece.updater import Updater
from .core.results.report import Report
from .core.results.values import NOTHING, Args, Record
from .data.batches import Batches
from .drivers.autocast import Autocast
from .drivers.capture.capture import Capture
from .drivers.compile import Compile
from .drivers.epoch import Epoch
from .drivers.every import Every
from .drivers.iteration.iteration import Iteration
from .drivers.optimize.optimize import Optimize
from .drivers.search.ask_tell import AskTell, Nevergrad
from .drivers.search.search import Search
from .drivers.search.spsa import SPSA
from .ops.collect import Collect
from .ops.early_stop import EarlyStop
from .ops.ema import EMA
from .ops.log import Log
from .ops.schedule import Schedule
from .ops.select import Select
from .ops.stops import StopOnNaN, TimeLimit
from .ops.totals import Mean, Sum
from .pipes.branches import Branches
from .pipes.pipeline import Pipeline, pipe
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
    "Record",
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

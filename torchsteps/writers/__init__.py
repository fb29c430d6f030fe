"""Ops after ``Epoch`` that write a run's records to a file or a tracker. A resumed run continues the same log."""

from .entry import Entry
from .files import CSV, JSONL
from .mlflow import MLflow
from .tensorboard import TensorBoard
from .wandb import WandB
from .writer import Writer

__all__ = ["CSV", "JSONL", "Entry", "MLflow", "TensorBoard", "WandB", "Writer"]

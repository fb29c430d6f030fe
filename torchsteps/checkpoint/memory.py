"""What a ``Checkpoint`` knows of its folder from one ``run()`` to the next."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ..changes.keeper import Keeper
from . import experiment, forms
from .best import Best
from .frozen import Frozen


class Given(NamedTuple):
    """The arguments that may lead to the user's objects, which no search for the pipe's state must find."""

    also: dict[str, Any]
    ignore: tuple[str, ...]
    on_save: Callable[[Path, bool], Any] | None
    config: dict[str, Any] | None


class Memory:
    def __init__(self, given: Given, keeps_frozen: bool) -> None:
        self.given, self.keeper, self.best = given, Keeper(given.also, given.ignore), Best()
        self.frozen = None if keeps_frozen else Frozen()
        self.latest: str | None = None  # the checkpoint that the pipeline's state comes from, or went to
        self.serial = 0
        self.experiment: experiment.Traits = {}
        self.switches: dict[str, bool] = {}
        self.forms: forms.Forms = {}
        self.schedules: dict[str, Any] = {}
        self.seed: int | None = None
        self.parent: dict[str, Any] | None = None
        self.epoch = self.step = 0  # at the latest save
        self.seconds = 0.0
        self.mark: Any = None
        self.due_at: int | None = None  # a step from which a save is due, whatever the cadence

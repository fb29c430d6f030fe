"""What a ``Checkpoint`` knows of its folder from one ``run()`` to the next."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ..storage.manifest import Parent
from .attributes.keeper import Keeper
from .best import Best
from .first_state import FirstState
from .frozen import Frozen
from .traits.script import ScriptTraits


class Given(NamedTuple):
    """The arguments that may lead to the user's objects, which no search for the pipe's state must find."""

    also: dict[str, Any]
    ignore: tuple[str, ...]
    on_save: Callable[[Path, bool], Any] | None
    config: dict[str, Any] | None


class Memory:
    # These are taken at the start of each run() until there is a checkpoint.
    traits: ScriptTraits
    first: FirstState

    def __init__(self, given: Given, keeps_frozen: bool) -> None:
        self.given = given
        self.keeper = Keeper(given.also, given.ignore)
        self.best = Best()
        self.frozen = None if keeps_frozen else Frozen()
        self.parent: Parent | None = None

        self.latest: str | None = None  # the checkpoint that the pipeline's state comes from, or went to
        self.serial = 0
        self.epoch = self.step = 0  # at the latest save
        self.seconds = 0.0
        self.progress: Any = None  # these two differ from then whenever there is something new to save
        self.weight_versions = 0
        self.left_by_an_error: Any = None  # the switches and parameter groups, to tell what the user does next
        self.due_at: int | None = None  # a step from which a save is due, whatever the cadence

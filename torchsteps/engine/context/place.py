"""Where in a pipe a piece is."""

import dataclasses
import enum
from dataclasses import dataclass
from typing import Any, Self

from torch import nn

from ...results.run_state import Loop


class Level(enum.Enum):
    STEP = enum.auto()  # on the left of Iteration
    STREAM = enum.auto()  # on its right
    STAGE = enum.auto()  # among the stages of an epoch
    STAGE_OPS = enum.auto()  # between those and Epoch
    RECORD = enum.auto()  # on the right of Epoch
    RECORD_BRANCH = enum.auto()  # there, but in a dict: values flow, not the record
    BY_HAND = enum.auto()  # in a pipe that is called and not run


@dataclass(frozen=True)
class Scope:
    level: Level
    path: tuple[str, ...] = ()  # the names of the branches above
    loop: Loop | None = None
    around: tuple[nn.Module, ...] = ()  # what decides when this is called, from the outside in, without Epoch

    def but(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def inside(self, piece: nn.Module) -> Self:
        return self.but(around=(*self.around, piece))


@dataclass(frozen=True)
class Place:
    piece: Any
    scope: Scope
    owner: nn.Module | None = None  # the piece that holds it, if it is not in the pipe itself

"""What is saved of a place in the data. The names are stored, so they cannot change."""

import math
from typing import Any, NamedTuple, TypedDict

from ..support.randomness import RandomState


class CycleStart(TypedDict, total=False):
    """All that decides the batches of a cycle. It is empty for a list, whose batches need nothing."""

    own: RandomState  # this rank's global generators
    shared: RandomState | None  # those from which all ranks draw the shuffle
    data: dict[str, Any]  # see Components.state
    attributes: Any  # see DataCursor.attributes
    generators: dict[str, Any]  # see DataCursor.of_the_function


class SourceState(TypedDict, total=False):
    """What the data itself remembers."""

    data: dict[str, Any]  # see Components.state
    position: Any  # its own state_dict


class CursorState(NamedTuple):
    cycle: int
    taken: int  # turns made in this cycle
    before: int  # batches of this cycle that were read with another number of ranks, or another batch size
    stride: int  # batches that the ranks together take in a turn
    batch_size: int | None
    seed: int | None
    opening: CycleStart | None  # None between cycles
    marks: dict[int, RandomState]  # see Draws
    source: SourceState
    prints: dict[int, int] | None = None  # see Fingerprints

    def rebatched(self, old_size: int, new_size: int, length: int | None) -> "CursorState":
        """The same place, counted in batches of the new size. The data now has ``length`` of those."""
        place = math.ceil((self.before + self.taken * self.stride) * old_size / new_size)
        return self._replace(taken=0, before=min(place, length or place), batch_size=new_size, marks={}, prints=None)

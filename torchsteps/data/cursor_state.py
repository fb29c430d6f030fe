"""What is saved of a place in the data. The names are stored, so they cannot change."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self, TypedDict

from ..support.randomness import RandomState

# In a cycle, as its source tells it. "ways" lists the quick ways back, in the order to try them.
Place = dict[str, Any]


def without_marks(place: Place) -> Place:
    """What a thread draws looks like the steps' draws, and a mark would put it back at the wrong moment."""
    return place | {"marks": {}, "has_all_marks": True}


class CycleStart(TypedDict, total=False):
    """All that decides the batches of a cycle. It is empty for a list, whose batches need nothing."""

    own: RandomState  # this rank's global generators
    shared: RandomState | None  # those from which all ranks draw the shuffle
    data: dict[str, Any]  # see Components.state
    attributes: Any  # see Rewinder.attributes
    generators: dict[str, Any]  # see Rewinder.of_the_function
    near: dict[str, Any]  # all other generators that the data leads to, if no attributes are kept
    workers: dict[int, Any]  # see Crews.records
    lasting: dict[int, Any]  # see Taps.lasting
    files: dict[str, int]  # see OpenFiles.places
    drops_begun: bool  # The passes that the script has begun are not read, as ranks need one shuffle.
    order: dict[str, Any]  # what the samplers have taken from those of rank 0
    stream: dict[str, Any]  # the same for the generators of a stream


class CursorState(NamedTuple):
    cycle: int
    taken: int  # turns made in this cycle
    before: int  # batches of this cycle that were read with another number of ranks, or another batch size
    stride: int  # batches that the ranks together take in a turn
    batch_size: int | None
    seed: int | None
    opening: CycleStart | None  # None between cycles
    marks: dict[int, RandomState]  # see Draws
    source: dict[str, Any]  # the place, and "data", "workers", "lasting" and "open_files" as they were at the save
    split: str | None = None  # a Split
    is_in_order: bool = False  # see Reading
    reads_on: bool | None = None  # see Rewinder
    counted_on: int | None = None  # so many ranks, if the run has had another number since
    earlier: Mapping[str, Any] = {}  # see EarlierCycles

    @classmethod
    def of(cls, saved: Mapping[str, Any]) -> Self:
        return cls(**{name: saved[name] for name in cls._fields if name in saved})

    def rebatched(self, old_size: int, new_size: int, length: int | None) -> "CursorState":
        """The same place, counted in batches of the new size. The data now has ``length`` of those."""
        place = math.ceil((self.before + self.taken * self.stride) * old_size / new_size)
        kept = self.source.keys() & {"data", "workers", "open_files", "position"}
        source = {key: self.source[key] for key in kept}
        return self._replace(
            taken=0, before=min(place, length or place), batch_size=new_size, marks={}, source=source, earlier={}
        )

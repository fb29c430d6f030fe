"""The cycles that a resume must read again, as the data goes on with an iterator that they have left in it."""

import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ..support import iterators
from . import draws
from .cursor_state import CycleStart, Place, without_marks
from .ranks.dealing import Split

LATEST = 2  # Reading may also begin with one of so many, so all is kept of them.
_TO_READ_WHOLE = ("count", "prints", "marks", "has_all_marks", "has_ended", "under_way", "left_in", "is_at_end")


class Cycle(NamedTuple):
    """One that has been read, wholly or in part. The names are stored; see ``CursorState``."""

    number: int
    opening: CycleStart
    place: Place
    before: int
    turns: int
    split: str
    is_in_order: bool

    def with_no_quick_way(self) -> "Cycle":
        if "count" not in self.place:  # Its batches have numbers, or it has a state_dict.
            return self
        place = {key: self.place[key] for key in _TO_READ_WHOLE if key in self.place}
        return self._replace(place=without_marks(place) if self.place.get("has_threads") else place)

    def after_another(self) -> "Cycle":
        """Without the passes and the workers that the cycle before leaves running."""
        opening: Any = {key: value for key, value in self.opening.items() if key not in ("lasting", "workers")}
        return self._replace(opening=opening)


class EarlierCycles:
    """Serves one stage.

    Attributes:
        cycles: From the one that has made the oldest iterator.
        first: Up to the first batch of the one in which a stream has opened something that no checkpoint holds.
        seconds: That reading them has taken, as far as this process has done that.
        is_behind: Whether the data's iterators are not where those cycles have left them.
        seem_needed: Whether what they have left was still in use after the first batch of this cycle.
    """

    def __init__(self) -> None:
        self.cycles: list[Cycle] = []
        self.first: Cycle | None = None
        self.seconds = 0.0
        self.is_behind = self.seem_needed = self.has_seen_one_last = self.has_warned_of_time = False
        self._left: dict[int, Any] = {}  # by id, as a pass must end when the data drops it

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_left": {}}

    def state_dict(self) -> dict[str, Any]:
        return {
            "cycles": [cycle._asdict() for cycle in self.cycles],
            "first": self.first and self.first._asdict(),
            "has_seen_one_last": self.has_seen_one_last,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.cycles = [Cycle(**cycle) for cycle in state.get("cycles", ())]
        self.first = Cycle(**state["first"]) if state.get("first") else None
        self.has_seen_one_last = state.get("has_seen_one_last", False)
        self.seem_needed, self.seconds = bool(self.cycles), 0.0

    def before_beginning(self, under_way: Mapping[str, Any]) -> None:
        self._left = {}
        for thing in under_way.values():
            self._left[id(thing)] = None
            with suppress(TypeError):  # Where one can be had, as an id may come again.
                self._left[id(thing)] = weakref.ref(thing)

    def _is_any_left_in(self, under_way: Mapping[str, Any]) -> bool:
        """A new iterator may read the old."""
        in_use = self._left.keys() & map(id, iterators.things_inside(under_way.values()))
        return any(self._left[number] is None or self._left[number]() is not None for number in in_use)

    def after_beginning(self, under_way: Mapping[str, Any]) -> None:
        """The data's function and its ``__iter__`` have dropped what they make anew."""
        if not self._is_any_left_in(under_way):
            self.forget()

    def after_first_batch(self, under_way: Mapping[str, Any]) -> None:
        """An ``__iter__`` that is a generator does that only now. It may have read the old one first."""
        self.seem_needed = self._is_any_left_in(under_way)
        self.has_seen_one_last |= self.seem_needed
        if not self.seem_needed:
            self.seconds = 0.0

    def forget(self) -> None:
        self.cycles, self.seconds, self.seem_needed = [], 0.0, False

    def add(self, cycle: Cycle) -> None:
        """Once they hold too many states of generators, a further one only tells how many batches it had."""
        self.cycles.append(cycle)
        if len(self.cycles) <= LATEST + 1:
            return
        older = self.cycles[-LATEST - 1].with_no_quick_way().after_another()
        if sum(1 + len(each.place.get("marks", ())) for each in self.cycles[:-LATEST]) > draws.LIMIT:
            older = older._replace(opening={}, place=older.place | {"marks": {}})
        self.cycles[-LATEST - 1] = older

    def count_for(self, ranks: int, ranks_before: int) -> bool:
        """For another number of ranks. Returns False, and forgets them, if each rank had read other batches."""
        self.first = self.first and self.first.after_another()._replace(split=Split.SCRIPT.value)
        if ranks_before > 1 and any(cycle.split != Split.BATCHES for cycle in self.cycles):
            self.forget()
            return False
        split = Split.BATCHES if ranks > 1 else Split.SCRIPT
        self.cycles = [
            cycle.after_another()._replace(before=cycle.before + cycle.turns * ranks_before, turns=0, split=split.value)
            for cycle in self.cycles
        ]
        return True

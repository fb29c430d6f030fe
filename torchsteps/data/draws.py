"""Keeping track of the random numbers that a stream or a sampler draws between the steps' own draws."""

import collections
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from ..support import randomness
from ..support.containers import going_on
from ..support.randomness import RandomState

LIMIT = 1000
_KEPT_ABOVE_THE_LIMIT = 16


class Draws:
    """The states of the generators before each item that reading again would not reach by itself.

    Reading again runs no steps. So if a step has drawn numbers (dropout) and the stream then draws too (a new
    shuffle, a shuffle buffer), the stream would get other numbers than it did the first time.

    Args:
        own: The data's generators, by name. Another stage may draw from them too.

    Attributes:
        is_complete: False once there have been too many, so that only the latest are kept.
        latest: The states of all generators before the latest item.
        after_latest: Those after it.
    """

    def __init__(
        self, own: Mapping[str, Any], marks: Mapping[int, RandomState] | None = None, is_complete: bool = True
    ) -> None:
        self.own = own
        self.marks = dict(marks or {})
        self.is_complete = is_complete
        self.latest: RandomState = {}
        self.after_latest: RandomState = {}
        self._reached: RandomState = {}  # where reading again leaves the generators, as far as that is known

    def capture(self) -> RandomState:
        return randomness.capture(devices=False) | {name: randomness.get_state(x) for name, x in self.own.items()}

    def restore(self, states: RandomState) -> None:
        randomness.restore(states)
        for name in self.own.keys() & states.keys():
            randomness.set_state(self.own[name], states[name])

    def begin(self) -> None:
        """The generators are now as they will be when the first item is read again."""
        self._reached = self.capture()

    def lose_track(self) -> None:
        """Items have been left out, so the next draw needs a mark."""
        self._reached = {}

    def next(self, iterator: Iterator[Any], number: int) -> Any:
        before = self.capture()
        try:
            item = next(iterator)
        except StopIteration:
            raise
        except BaseException:
            self.restore(before)  # The item will be asked for again.
            raise
        after = self.capture()
        self.latest, self.after_latest = before, after
        drawn = [name for name in before if not randomness.same(before[name], after[name])]
        if mark := {name: before[name] for name in drawn if not self._is_reached(name, before[name])}:
            self._add(number, mark)
        self._reached.update({name: after[name] for name in drawn})
        return item

    def _is_reached(self, name: str, state: Any) -> bool:
        return name in self._reached and randomness.same(state, self._reached[name])

    def _add(self, number: int, mark: RandomState) -> None:
        self.marks[number] = mark
        if len(self.marks) > (LIMIT if self.is_complete else _KEPT_ABOVE_THE_LIMIT):
            self.marks = {kept: self.marks[kept] for kept in sorted(self.marks)[-_KEPT_ABOVE_THE_LIMIT:]}
            self.is_complete = False

    def prepare_for(self, number: int) -> None:
        """Before an item is read again."""
        if number in self.marks:
            self.restore(self.marks[number])

    def skip(self, iterator: Iterator[Any], start: int, stop: int) -> None:
        """Read these items again, and drop them."""
        bounds = [start, *sorted(number for number in self.marks if start < number < stop), stop]
        for first, end in itertools.pairwise(bounds):
            if first < end:
                self.prepare_for(first)
                collections.deque(itertools.islice(going_on(iterator), end - first), maxlen=0)

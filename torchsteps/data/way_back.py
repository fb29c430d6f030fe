"""Reading up to a saved place, through the earlier cycles if the data goes on with what they have left in it."""

from collections.abc import Callable, Iterator
from typing import Any

from ..support import read_ahead
from .cursor_state import CycleStart
from .earlier_cycles import LATEST, Cycle
from .loaders.rehearsal import Rehearsal
from .opener import Opener
from .reading import GaveUp, Reading

_ANOTHER_PLACE = "an iterator that its data keeps from cycle to cycle has not come back to the place that it had."


def goes_on_from(last: Cycle, reading: Reading, opening: CycleStart | None) -> bool:
    """Whether the cycle that begins so, or as things are now, may use what that one has left in the data."""
    rewinder, places = reading.rewinder, last.place.get("left_in")
    if not places or rewinder.under_way is None:
        return True
    now = rewinder.capture(reading.ranks)
    try:
        return Rehearsal(reading).goes_on_with(places, now if opening is None else opening)
    finally:
        rewinder.put_back(now, reading.ranks)


class WayBack:
    """An iterator that remembers little gets there from a late cycle, and shows that by remembering the same.

    Args:
        cycles: The place is that of the last.
        reading_of: Makes a new one for a cycle.
        data_at_save: The data as it was at that place.

    Attributes:
        opener: That of the cycle which is being read.
    """

    opener: Opener

    def __init__(self, cycles: list[Cycle], reading_of: Callable[[Cycle], Reading], data_at_save: CycleStart) -> None:
        self._cycles, self._reading_of, self._data_at_save = cycles, reading_of, data_at_save
        self._readings: list[Reading] = []
        self._take_up(len(cycles) - 1, not_resumed=None)

    def _take_up(self, index: int, not_resumed: dict[int, Any] | None) -> None:
        cycle = self._cycles[index]
        reading = self._reading_of(cycle)
        following = self._cycles[index + 1 : index + 2]
        reading.data_at_save = following[0].opening if following else self._data_at_save
        self._readings.append(reading)
        opening = cycle.opening if not_resumed is None else cycle.after_another().opening
        self.opener = Opener(reading, opening, not_resumed)

    def batches(self) -> Iterator[Any]:
        """This rank's, from that place on. The generators and the data's attributes are left anywhere."""
        try:
            return self._find()
        except Exception:
            self.opener.is_open = False
            raise
        finally:
            for reading in self._readings:  # A pass that lasts keeps the one that it has begun with.
                reading.gives_up, reading.is_a_trial = None, False

    def _find(self) -> Iterator[Any]:
        last = len(self._cycles) - 1
        if not last:
            return self._enter(self._cycles[0])
        if self._cycles[last].place.get("under_way") is not None and self.opener.reading.rewinder.can_begin_anew():
            for first in range(last, max(0, last - LATEST), -1):
                if (batches := self._try_from(first)) is not None:
                    return batches
        return self._read_from(0, is_a_trial=False)

    def _try_from(self, first: int) -> Iterator[Any] | None:
        readings_before = len(self._readings)
        try:
            batches = self._read_from(first, is_a_trial=True)
        except GaveUp:
            raise
        except Exception:  # The data's code may fail where it was never meant to be.
            return None
        return None if any(reading.has_missed for reading in self._readings[readings_before:]) else batches

    def _read_from(self, first: int, is_a_trial: bool) -> Iterator[Any]:
        self.opener.give_up()
        earlier, not_resumed = self.opener.reading.earlier, None
        earlier.seconds = 0.0
        last = len(self._cycles) - 1

        def enter(index: int) -> Iterator[Any]:
            self._take_up(index, not_resumed)
            self.opener.reading.is_a_trial = is_a_trial
            cycle = self._cycles[index]
            return self._enter(cycle if is_a_trial and index == first else cycle.with_no_quick_way())

        for index in range(first, last):
            enter(index)
            earlier.seconds += self.opener.seconds
            if not is_a_trial:
                self.opener.reading.note_time_to_read_again(earlier.seconds * (last + 1) / (index + 1))
            not_resumed = self.opener.not_resumed
            self.opener.close()
        batches = enter(last)
        if self._cycles[last].place.get("under_way") not in (None, self.opener.what_is_remembered()):
            self.opener.reading.warn_inexact(_ANOTHER_PLACE)
        return batches

    def _enter(self, cycle: Cycle) -> Iterator[Any]:
        batches = self.opener.resume(cycle.place)
        if cycle.place.get("is_at_end"):
            next(batches, None)
        read_ahead.settle()
        return batches

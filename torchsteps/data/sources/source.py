"""What all kinds of data have in common."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ...support import randomness
from ..cursor_state import Place
from ..loaders.taps import Taps
from ..ranks.dealing import each_inside
from ..reading import Reading, Way

REREAD_DIFFERS = (
    "batch {} of its data was read again to find the place, and is not the batch that the run had. If the model makes "
    "the data, as in a rollout, collect it in a stage of its own, into an object that a step holds. If the data has a "
    "random generator, seed it and keep it in an attribute. Or give the data a state_dict and a load_state_dict. If "
    "only the batches that were done differ, all is well: `python -m torchsteps verify` can tell."
)


class Source(ABC):
    """Reads one cycle, from its start or from a saved place.

    Attributes:
        deals: Whether it gives only this rank's batches. If not, it gives all, and the cursor deals them.
        seconds: How long reading it again would take, if it may have to be.
    """

    deals = False
    seconds = 0.0

    def __init__(self, iterable: Any, reading: Reading, taps: Taps) -> None:
        self.iterable, self.reading, self.taps = iterable, reading, taps

    @abstractmethod
    def open(self, place: Place, way: Way) -> Iterator[Any] | None:
        """The batches after those that are done, or None if this way does not lead there. ``REREAD`` always does.

        The generators and the data's attributes are as they were when the cycle began.
        """

    def place(self, turns: int) -> Place:
        """After so many turns, which may be one less than it has given batches for."""
        return {}

    def what_is_remembered(self) -> dict[str, int | None]:
        """By the iterators that the data holds."""
        return self.reading.what_is_remembered(self.reading.rewinder.known)

    def close(self, abandons: bool = False) -> None:  # noqa: B027
        """``abandons`` is for workers that may be dead, and for an attempt that has failed."""

    def let_threads_end(self) -> None:  # noqa: B027
        """Before an attempt is abandoned."""

    def while_generators_come_back(self) -> AbstractContextManager[None]:
        """Once it has found its place, they are put back as they were saved."""
        return nullcontext()

    def seeded(self, number: int) -> AbstractContextManager[None]:
        """For reading the batch with that number from a stream, or with -1 for beginning it."""
        return randomness.seeded(None if self.reading.seeds is None else self.reading.seeds(number))

    def numbered(self, batches: Iterator[Any], start: int) -> Iterator[Any]:
        """Those of a stream, from the one with that number on, each read under its seed."""
        numbers = itertools.count(start)
        return each_inside(batches, lambda: self.seeded(next(numbers)))

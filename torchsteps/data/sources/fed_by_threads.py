"""Data that threads of its own read ahead, drawing random numbers at moments that differ from run to run."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from ...support import randomness, read_ahead
from ...support.randomness import RandomState
from .. import inspection
from ..draws import Draws
from ..iterator_memory import watch_feeders
from ..loaders.taps import Taps


class Feeders:
    """The threads of one cycle. A plain loop is repeatable only if they draw from generators that no other does."""

    def __init__(self, taps: Taps, draws: Draws) -> None:
        self._taps, self._draws, self._read_ahead = taps, draws, taps.calls.read_ahead
        self._has_started_one = False

    def __bool__(self) -> bool:
        return self._taps.is_threaded or self._has_started_one

    def look_for(self, iterator: Iterator[Any]) -> None:
        """After the first batch. Those that read a loader have shown themselves, and its own are none of them."""
        if not self._taps.has_opened_one:
            self._has_started_one = watch_feeders(
                iterator, self._taps.reading.rewinder.known, self._taps.threads_before
            )

    def settle(self) -> None:
        if self:
            self._read_ahead.settle()

    @property
    def are_at_rest(self) -> bool:
        return bool(self) and self._read_ahead.is_at_rest

    def _notes(self) -> list[list[RandomState]]:
        return [line.noted_generators for line in self._taps.lines if line.is_threaded]

    def _are_ahead(self, saved: RandomState) -> set[str]:
        """The generators that a thread has taken past those states. A signal may have cut the saved run's short."""
        return _shared_with(saved, itertools.chain.from_iterable(self._notes()))

    def have_drawn_as(self, saved: RandomState) -> bool:
        """After a quick way: whether each generator that has moved since a thread put it back has got to its state."""
        now, put_back = self._draws.capture(), [notes[0] for notes in self._notes() if notes]
        return now.keys() <= _shared_with(now, [saved, *put_back]) | self._are_ahead(saved)

    @contextmanager
    def generators_kept(self) -> Iterator[None]:
        """Around putting back those of the saved run."""
        self.settle()
        now = self._draws.capture()
        yield
        self._draws.restore({name: now[name] for name in self._are_ahead(self._draws.capture())})

    def release(self, iterable: Any, iterator: Iterator[Any]) -> None:
        self._read_ahead.release(self._taps.threads_before, iterator, inspection.length_of(iterable))


class DrawsAhead:
    """Whether threads draw random numbers for batches that a stream's own state does not count yet.

    Attributes:
        is_ruled_out: For a stream with threads, that takes a batch that has been read with nothing else going on.
        seconds: That the threads have worked for that batch.
    """

    def __init__(self, taps: Taps, iterator: Iterator[Any]) -> None:
        self._taps, self._iterator, self._read_ahead = taps, iterator, taps.calls.read_ahead
        self._has_threads, self.is_ruled_out = False, True
        self.seconds = 0.0
        self._look_for_threads()

    def _look_for_threads(self) -> None:
        before = self._taps.threads_before
        if read_ahead.threads_since(before) and watch_feeders(self._iterator, {}, before):
            self._has_threads, self.is_ruled_out = True, False

    def watch(self, batches: Iterator[Any]) -> Iterator[Any]:
        first = list(itertools.islice(batches, 1))
        self._look_for_threads()
        while first:
            yield first.pop()
        if not self._has_threads:
            yield from batches
            return
        for batch in itertools.chain(self._one_by_itself(batches), batches):
            self._read_ahead.is_at_rest = False
            yield batch

    def _one_by_itself(self, batches: Iterator[Any]) -> list[Any]:
        draws = Draws(self._taps.reading.rewinder.generators())
        self._read_ahead.settle()
        before, batch = draws.capture(), list(itertools.islice(batches, 1))
        self._read_ahead.is_at_rest = False
        self.seconds = self._read_ahead.settle()
        self.is_ruled_out = randomness.same(before, draws.capture())
        return batch


def _shared_with(states: RandomState, others: Iterable[RandomState]) -> set[str]:
    """The generators that have the same state in one of the others."""
    pairs = ((name, other[name]) for other in others for name in states.keys() & other.keys())
    return {name for name, state in pairs if randomness.same(states[name], state)}

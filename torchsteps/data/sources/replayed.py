"""Any other data: a generator, a wrapper around loaders, a stream in this process."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ...support import torch_private
from ...support.containers import going_on
from .. import inspection
from ..cursor_state import Place
from ..draws import Draws
from ..fingerprints import Fingerprints
from ..iterator_memory import IteratorMemory
from ..loaders.line import Missed
from ..loaders.tap import tapping
from ..ranks.dealing import each_inside
from ..reading import GaveUp, Way
from ..stream_places import StreamPlace
from .fed_by_threads import Feeders
from .quick_ways import QuickWays
from .source import REREAD_DIFFERS, Source

_TOO_MANY_DRAWS = (
    "its data and its step both draw from the same random generators in every batch, and the data remembers what it "
    "has drawn. Shuffle with ts.Shuffled, or give the data a generator of its own."
)


class Replayed(Source):
    """It can always be read again from the start of its cycle. ``QuickWays`` may know of quicker ways."""

    _raw: Iterator[Any]
    _count = 0
    _seconds_here = 0.0  # that reading has taken in this process
    _has_ended = _has_failed = _has_read = False
    _first_other: int | None = None  # the batch that has been seen to differ from the saved run's

    def open(self, place: Place, way: Way) -> Iterator[Any] | None:
        reading, has_ended = self.reading, place.get("has_ended", False)
        done = place["count"] if has_ended and "under_way" in place else reading.done
        self._prepare(place, is_followed=reading.is_saved or done > 0)
        if (done and has_ended and "under_way" not in place) or self.taps.leaves_this_rank_nothing:
            self.taps.close(abandons=True)  # The data's function may have begun a pass.
            self._has_ended, self.taps.left_by_saved_run = True, place.get("outlasting", {})
            reading.rewinder.files.put(place.get("files", {}))
            return iter(())
        if way is not Way.REREAD:
            is_there = place.get("count") == done and self._takes_quick_way(place, way)  # It may be of ``Indexed``.
            return self._batches() if is_there else None
        return self._from_its_start(done, may_fail=place.get("may_fail", False))

    def _from_its_start(self, done: int, may_fail: bool) -> Iterator[Any] | None:
        reading = self.reading
        self._begin({})
        if not (self._is_followed or self.taps.is_on or reading.seeds or reading.split.is_ours):
            return going_on(self._raw)  # Just what the plain loop does.
        self._draws.begin()
        if done and not self._read_again(done, may_fail):
            return None
        return self._batches()

    def _prepare(self, place: Place, is_followed: bool) -> None:
        self._stream, self._is_followed = StreamPlace(inspection.stream_in(self.iterable)), is_followed
        own_generators = self.reading.rewinder.generators() if is_followed else {}
        self._draws = Draws(own_generators, place.get("marks"), place.get("has_all_marks", True))
        self._prints = Fingerprints(place.get("prints"))
        self._feeders = Feeders(self.taps, self._draws)
        self._quick_ways = QuickWays(self.iterable, self.taps, self._stream, self._draws, self._feeders)

    def _begin(self, stream_place: dict[str, Any]) -> None:
        self._stream.load_before_iter(stream_place)
        self.taps.tell_own_lengths()
        with tapping(), self.taps, self.seeded(-1):
            self._raw = iter(self.iterable)
        inner = torch_private.stream_in_process(self._raw)
        self._stream.load_after_iter(stream_place, self._raw if inner is None else inner)

    def _batches(self) -> Iterator[Any]:
        while batch := self._read():
            yield batch.pop()

    def _read(self) -> list[Any]:
        """A list of the next batch, or an empty one."""
        number, began = self._count, time.perf_counter()
        if self._is_followed:
            self._quick_ways.before_batch(number)
        try:
            with self.taps.begin_call(), self.seeded(number):
                batch = self._draws.next(self._raw, number) if self._is_followed else next(self._raw)
        except StopIteration:
            self._has_failed = self.taps.calls.read_ahead.death_of_workers is not None
            self.taps.calls.read_ahead.raise_if_workers_died()
            self._has_ended = True
            self.taps.close_finished()
            return []
        except BaseException:
            self._has_failed = True
            raise
        finally:
            self._stream.end_loading()
        self._count += 1
        if not self._has_read:
            self._has_read = True
            self._feeders.look_for(self._raw)
            self.reading.rewinder.leftovers.has_own_threads |= self._is_followed and self.taps.has_own_threads
        if self._is_followed:
            self._seconds_here += time.perf_counter() - began
            self.seconds = max([self._seconds_here, *(line.loader_pass.seconds for line in self.taps.lines)])
            self._quick_ways.after_batch(number, batch, self._raw)
            self._prints.note(number, batch)
            if self._first_other is None and self._prints.differs(number, batch):
                self._first_other = number
        return [batch]

    def memory_after(self, batch: Any) -> IteratorMemory:
        self._feeders.settle()
        self._quick_ways.leave_out(batch)
        return self._quick_ways.memory(self._raw)

    def place(self, turns: int) -> Place:
        place: Place = {"count": self._count}
        if self._has_ended or not self._is_followed:
            place |= {"has_ended": self._has_ended, "outlasting": self.taps.lasting()}
            place["files"] = self.reading.rewinder.files.places()
            if not self._is_followed or not self.reading.is_gone_on_from():
                return place
        place |= {"prints": self._prints.state_dict()}
        place |= {"marks": dict(self._draws.marks), "has_all_marks": self._draws.is_complete}
        place["has_threads"] = bool(self._feeders)
        if self._count < 2:
            return place
        quick_way = self._quick_ways.place(self._raw, self._has_failed, self._has_ended)
        if not quick_way and (self.reading.earlier.seem_needed or not self._has_ended):
            self.reading.note_time_to_read_again(self.seconds)
        return place | quick_way

    def what_is_remembered(self) -> dict[str, int | None]:
        return self._quick_ways.what_is_remembered(self._has_failed)

    def close(self, abandons: bool = False) -> None:
        self._raw = self._stream.iterator = iter(())
        if not (abandons or (self._has_ended and all(line.is_over for line in self.taps.lines))):
            self._feeders.settle()

    def while_generators_come_back(self) -> AbstractContextManager[None]:
        return self._feeders.generators_kept() if self._feeders else nullcontext()

    def let_threads_end(self) -> None:
        if self._feeders and not (self._has_ended or self._has_failed):
            with self.taps:
                self._feeders.release(self.iterable, self._raw)

    def _read_again(self, count: int, may_fail: bool) -> bool:
        self.reading.read_again(self.reading.rewinder.watch_loads(self._batches()), count, self._draws.prepare_for)
        if may_fail and self._first_other is not None:
            return False
        if not self._draws.is_complete:
            self.reading.warn_inexact(_TOO_MANY_DRAWS)
        elif self._first_other is not None:
            self.reading.warn_inexact(REREAD_DIFFERS.format(self._first_other + 1))
        return True

    def _takes_quick_way(self, place: Place, way: Way) -> bool:
        if self.reading.has_one_attempt or place.get("is_only_way"):
            if not self._arrives(place, way):
                self._make_do()
            return True
        try:
            return self._arrives(place, way)
        except GaveUp:
            raise
        except Exception:  # The data's code may fail on what it was never meant to get.
            return False

    def _arrives(self, place: Place, way: Way) -> bool:
        self._quick_ways.recall(place)
        self._begin(place.get("stream", {}))
        self._count = place["count"] - 1
        is_read_ahead = "at_rest" in place  # Then the generators are for its threads to put back.
        if way is Way.STAND_INS:
            self._skip(self._count, with_marks=not is_read_ahead)
        self._quick_ways.put_values(place)
        self._draws.restore({} if is_read_ahead else place["generators"])
        return bool(self._read()) and self._quick_ways.has_arrived(place, self._raw)

    def _make_do(self) -> None:
        if not self.taps.has_opened_one:
            self._skip(self.reading.done - 1)
        self.reading.warn_inexact(
            "its data has an iterator that can be read only once, and did not come back to the batch that the run "
            "had. Make that iterator in a function, and hand that to Iteration."
        )

    def _skip(self, count: int, with_marks: bool = True) -> None:
        def unwatched() -> Iterator[Any]:
            yield from each_inside(self.numbered(self._raw, 0), self.taps.begin_call)
            raise Missed

        self.reading.read_again(unwatched(), count, self._draws.prepare_for if with_marks else None)

"""The quick ways back into data that we cannot look into, as far as watching it shows that they may work.

Each makes only the latest batch again. It counts if that is the same batch, and if the new iterator then remembers
what the old one did, or has drawn what that did from a place that it was told.
"""

import math
from collections import ChainMap
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any

from ...state.digest import digest
from .. import fingerprints, inspection, nearby
from ..cursor_state import Place
from ..draws import Draws
from ..iterator_memory import IteratorMemory
from ..leftovers import QUEUES
from ..loaders.taps import Taps
from ..loaders.worker_state import WorkerState, WorkerTracker
from ..reading import Way
from ..stream_places import StreamPlace
from .fed_by_threads import Feeders


class QuickWays:
    """Watches one cycle."""

    def __init__(self, iterable: Any, taps: Taps, stream: StreamPlace, draws: Draws, feeders: Feeders) -> None:
        self._iterable, self._reading, self._rewinder = iterable, taps.reading, taps.reading.rewinder
        self._taps, self._stream, self._draws, self._feeders = taps, stream, draws, feeders
        self._tells_place = self._may_forget = self._reading.options.reread is not True
        self._is_regular = True  # It has taken one batch from each loader for each of its own.
        self._numbers: list[int] = []  # in its memory
        self._counts = False  # They change from batch to batch.
        self._usual_size: int | None = None  # of its memory

        # Of the latest batch.
        self._stream_before: dict[str, Any] = {}
        self._values_before = WorkerState()
        self._sample: fingerprints.Sample = []
        self._leaves: dict[int, None] = {}
        self._found: Place | None = None
        self._remembered: dict[str, int | None] | None = None

    def recall(self, place: Place) -> None:
        """What the first batches have shown."""
        self._usual_size, self._counts = place["habits"]

    def before_batch(self, number: int) -> None:
        if self._tells_place and number:
            self._stream_before = self._stream.read()
            self._tells_place = bool(self._stream_before)
        if self._may_forget and not self._stream_before and not self._taps.has_opened_one:
            self._values_before = WorkerState.of(self._tracker.look())

    @cached_property
    def _tracker(self) -> WorkerTracker:
        """The stream may keep its place in attributes, such as a position in a file of tokens."""
        return WorkerTracker([self._rewinder.data, self._iterable])

    def put_values(self, place: Place) -> None:
        """The checkpoint has the attributes as they were after the latest batch, and the place has them before it."""
        if place.get("values"):
            tracker = self._tracker
            self._rewinder.put_data(self._reading.data_at_save)
            tracker.put(WorkerState.of(place["values"]))

    def after_batch(self, number: int, batch: Any, iterator: Iterator[Any]) -> None:
        self._found = None
        if not (self._tells_place or self._may_forget or self._taps.has_opened_one):
            return
        self._sample = fingerprints.sample_of(batch)
        self.leave_out(batch)
        lines = self._taps.lines
        if number and any(line.most_pulls > 2 or (line.is_idle and line.pulls) for line in lines):
            self._is_regular = False
        if number < 2:
            memory = self.memory(iterator)
            self._counts = number > 0 and memory.numbers != self._numbers
            self._usual_size, self._numbers = memory.size, memory.numbers
            self._may_forget &= memory.is_complete and not memory.has_place and not self._feeders
        self._look_while_it_lasts(number, iterator)

    def _look_while_it_lasts(self, number: int, iterator: Iterator[Any]) -> None:
        """A generator remembers nothing once it has ended, as it does if a signal kills the workers."""
        has_workers = any(line.loader_pass.has_workers for line in self._taps.lines)
        if has_workers or number + 2 >= self._length_to_go_on_from:
            self._found = self._find(iterator)
        if has_workers and self._reading.earlier.cycles:
            self._remembered = self.what_is_remembered()

    @cached_property
    def _length_to_go_on_from(self) -> float:
        """The fewest batches that this cycle is likely to have, if the next may need a way back to its end."""
        reading = self._reading
        if not reading.is_gone_on_from():
            return math.inf
        if reading.earlier.cycles:
            return int(reading.earlier.cycles[-1].place.get("count", 0))
        return (inspection.length_of(self._iterable) or 0) // reading.ranks.size

    def leave_out(self, batch: Any) -> None:
        """The step may change its batch, so that is no part of the memory."""
        self._leaves = dict.fromkeys(map(id, fingerprints.leaves_of(batch)))

    def memory(self, iterator: Iterator[Any]) -> IteratorMemory:
        things = self._rewinder.things_under_way().values() if self._holds_some else ()
        held = [thing for thing in things if not issubclass(type(thing), QUEUES)]
        return IteratorMemory(iterator, self._not_its_own, held, may_time=self._taps.has_opened_one)

    @cached_property
    def _holds_some(self) -> bool:
        return bool(self._rewinder.things_under_way())

    def what_is_remembered(self, has_failed: bool = False) -> dict[str, int | None]:
        """See ``Source``. After an error, as it was before that."""
        if has_failed:
            return self._remembered or {"failed": None}
        return self._reading.what_is_remembered(self._not_its_own)

    @property
    def _not_its_own(self) -> Collection[int]:
        return ChainMap[int, Any](self._leaves, *self._known)

    @cached_property
    def _known(self) -> list[Any]:
        if self._iterable is self._rewinder.data or isinstance(self._iterable, Iterator):
            return [self._rewinder.known]
        return [self._rewinder.known, {id(thing): thing for thing in nearby.things_near(self._iterable).values()}]

    def _find(self, iterator: Iterator[Any]) -> Place:
        if self._stream_before:
            return {"ways": [Way.JUMP], "stream": self._stream_before}
        taps = self._taps.places()
        if taps is None or self._rewinder.leftovers.has_lasting_thread or not (taps or self._may_forget):
            return {}
        memory = self.memory(iterator)
        if not memory.is_complete or (memory.has_threads and not self._taps.is_threaded):
            return {}
        is_only = self._reading.has_one_attempt or self._taps.may_read_begun or self._goes_on
        ways = self._only_attempt(memory) if is_only else self._attempts(memory)
        values = {} if taps else self._values_before
        return {"ways": ways, "is_only_way": is_only, "taps": taps, "memory": memory.sample, "values": values}

    @cached_property
    def _goes_on(self) -> bool:
        return self._rewinder.leftovers.reads_one_of_the_scripts() and not self._rewinder.can_begin_anew()

    def _attempts(self, memory: IteratorMemory) -> list[Way]:
        if not self._taps.has_opened_one:
            return [] if memory.has_place else [Way.JUMP]
        if memory.has_clock or memory.hides_a_count or self._taps.is_threaded:
            return [Way.STAND_INS]
        return [Way.STAND_INS] if self._counts and memory.has_place else [Way.JUMP, Way.STAND_INS]

    def _only_attempt(self, memory: IteratorMemory) -> list[Way]:
        """Data that can be read only once cannot be read again after a way has failed, so it must be a likely one."""
        if not self._taps.has_opened_one:
            return [] if self._draws.is_complete or memory.has_place else [Way.JUMP]
        if not self._is_regular or memory.size != self._usual_size:
            return []
        must_count = memory.has_place or memory.numbers or memory.has_clock or self._taps.is_threaded
        # A jump leaves the finished passes empty. The data may fail on that, or begin its loaders in another order.
        return [Way.STAND_INS if must_count or self._taps.has_finished_one or self._taps.may_read_begun else Way.JUMP]

    def place(self, iterator: Iterator[Any], has_failed: bool, has_ended: bool) -> Place:
        """It is empty if there is no quick way. What the iterator shares with a thread is best seen at rest."""
        if has_ended and self._found is None:
            return {}
        can_look_again = self._feeders.are_at_rest and not (has_failed or has_ended)
        found = self._find(iterator) if self._found is None or can_look_again else self._found
        if not found.get("ways"):
            return {}
        place = found | {"ways": [way.value for way in found["ways"]], "generators": self._draws.latest}
        place |= {"print": fingerprints.digest(self._sample), "habits": (self._usual_size, self._counts)}
        if self._taps.is_threaded:
            place["at_rest"] = self._draws.capture()
        if "memory" in found:
            return place | {"memory": fingerprints.digest(found["memory"])}
        return place | {"drawn": digest(self._draws.after_latest).hex()}

    def has_arrived(self, place: Place, iterator: Iterator[Any]) -> bool:
        """After the latest batch has been made again."""
        is_same = bool(fingerprints.digest(self._sample) == place["print"])
        self._feeders.settle()
        if "at_rest" in place and not self._feeders.have_drawn_as(place["at_rest"]):
            return False
        if "memory" not in place:
            return is_same and digest(self._draws.after_latest).hex() == place["drawn"]
        return self._taps.has_arrived() and is_same and self.memory(iterator).fingerprint() == place["memory"]

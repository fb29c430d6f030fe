"""Any other data: a generator, a wrapper around loaders, a stream in this process.

It can always be read again from the start. A quicker way makes only its latest batch again, and counts if that is the
same batch, and if the new iterator then remembers what the old one did.
"""

import itertools
import time
from collections import ChainMap
from collections.abc import Iterator
from typing import Any

from ...state.digest import digest as digest_of
from ...support import torch_private
from .. import fingerprints, inspection, nearby
from ..cursor_state import Place
from ..draws import Draws
from ..fingerprints import Fingerprints
from ..iterator_memory import IteratorMemory
from ..loaders.line import Missed
from ..loaders.taps import Taps
from ..reading import GaveUp, Reading, Way
from ..stream_places import StreamPlace
from .source import REREAD_DIFFERS, Source

_TOO_MANY_DRAWS = (
    "its data and its step both draw from the same random generators in every batch, and the data remembers what it "
    "has drawn. Shuffle with ts.Shuffled, or give the data a generator of its own."
)


class Replayed(Source):
    def __init__(self, iterable: Any, reading: Reading, taps: Taps) -> None:
        super().__init__(iterable, reading, taps)
        self._raw: Iterator[Any] = iter(())
        self._count = 0
        self._has_ended = False
        self._is_followed = reading.is_saved
        self._stream = StreamPlace(inspection.stream_in(iterable))
        self._tells_place = self._may_forget = reading.options.reread is not True
        self._prints = Fingerprints()
        self._seconds = 0.0
        self._is_regular = True  # It has taken one batch from a loader for each of its own.
        self._usual_size: int | None = None  # of its memory
        self._numbers: list[int] = []  # in that
        self._counts = False  # They change from batch to batch.
        self._differs: int | None = None  # the first batch that has been seen to

        # Of the latest batch.
        self._stream_before: dict[str, Any] = {}
        self._sample: fingerprints.Sample = []
        self._leaves: dict[int, None] = {}
        self._shortcut: Place | None = None

    def open(self, place: Place, way: Way) -> Iterator[Any] | None:
        reading, done = self.reading, self.reading.done
        if done and place.get("has_ended"):
            self._has_ended, self._draws = True, Draws({})
            return iter(())
        if way is not Way.REREAD and place.get("count") != done:
            return None
        self._is_followed |= bool(done)
        self._draws = Draws(reading.rewinder.generators(), place.get("marks"), place.get("has_all_marks", True))
        self._prints = Fingerprints(place.get("prints"))
        if way is not Way.REREAD:
            self._usual_size, self._counts = place["habits"]
        if way is not Way.REREAD:
            return self._batches() if self._takes_shortcut(place, way) else None
        self._begin({})
        if not (self._is_followed or self.taps.is_on or reading.seeds):
            return self._raw  # Just what the plain loop does.
        self._draws.begin()
        if done:
            self._read_again(done)
            self._warn_if_elsewhere(place)
        return self._batches()

    def _begin(self, stream_place: dict[str, Any]) -> None:
        self._stream.load_before_iter(stream_place)
        with self.taps, self.seeded(-1):
            self._raw = iter(self.iterable)
        inner = torch_private.stream_in_process(self._raw)
        self._stream.load_after_iter(stream_place, self._raw if inner is None else inner)

    def _batches(self) -> Iterator[Any]:
        for batch in iter(self._read, []):
            yield batch.pop()

    def _read(self) -> list[Any]:
        """A list of the next batch, or an empty one."""
        self.taps.begin_call()
        if self._is_followed and self._tells_place and self._count:
            self._stream_before = self._stream.read()
            self._tells_place = bool(self._stream_before)
        began = time.perf_counter()
        try:
            with self.taps, self.seeded(self._count):
                batch = self._draws.next(self._raw, self._count) if self._is_followed else next(self._raw)
        except StopIteration:
            self._has_ended = True
            return []
        finally:
            self._stream.end_loading()
        if self._is_followed:
            self._seconds += time.perf_counter() - began
            self._note(batch)
        self._count += 1
        return [batch]

    def _note(self, batch: Any) -> None:
        self._prints.note(self._count, batch)
        if self._differs is None and self._prints.differs(self._count, batch):
            self._differs = self._count
        self._shortcut = None
        if not (self._tells_place or self._may_forget or self.taps.has_opened_one):
            return
        self._sample = fingerprints.sample_of(batch)
        self._leaves = dict.fromkeys(map(id, fingerprints.leaves_of(batch)))
        lines = self.taps.lines
        if self._count and any(line.most_pulls > 2 or line.is_idle for line in lines):
            self._is_regular = False
        if self._count < 2:
            memory = self.memory()
            self._counts = bool(self._count) and memory.numbers != self._numbers
            self._usual_size, self._numbers = memory.size, memory.numbers
            self._may_forget &= memory.is_complete and not memory.has_place
        if any(line.loader_pass.has_workers for line in lines):  # A signal that kills them ends a generator too.
            self._shortcut = self._find_shortcut()

    def memory(self, batch: Any = None) -> IteratorMemory:
        """The step may have changed the latest batch, so that is left out."""
        if batch is not None:
            self._leaves = dict.fromkeys(map(id, fingerprints.leaves_of(batch)))
        return IteratorMemory(self._raw, ChainMap(self._leaves, self._known))  # type: ignore[arg-type]

    @property
    def _known(self) -> Any:
        rewinder = self.reading.rewinder
        if self.iterable is rewinder.data or isinstance(self.iterable, Iterator):
            return rewinder.known
        if "_made" not in vars(self):
            self._made = {id(thing): thing for thing in nearby.things_near(self.iterable).values()} | {**rewinder.known}
        return self._made

    def _find_shortcut(self) -> Place:
        place: Place = {"generators": self._draws.latest, "sample": self._sample}
        if self._stream_before:
            return place | {"ways": [Way.JUMP.value], "stream": self._stream_before}
        taps = self.taps.places()
        if taps is None or not (taps or self._may_forget):
            return {}
        memory = self.memory()
        if not memory.is_complete or (memory.has_threads and not any(line.is_threaded for line in self.taps.lines)):
            return {}
        return place | {"ways": self._ways(memory, bool(taps)), "taps": taps, "memory": memory.sample}

    def _ways(self, memory: IteratorMemory, has_loaders: bool) -> list[str]:
        if not inspection.can_start_again(
            self.reading.rewinder.data
        ):  # There is one attempt, and it must be a safe one.
            if not has_loaders:
                return [] if self._draws.is_complete or memory.has_place else [Way.JUMP.value]
            if not self._is_regular or memory.size != self._usual_size:
                return []
            return [Way.STAND_INS.value if memory.has_place or memory.numbers else Way.JUMP.value]
        if has_loaders:
            return [Way.STAND_INS.value] if self._counts and memory.has_place else [Way.JUMP.value, Way.STAND_INS.value]
        return [] if memory.has_place else [Way.JUMP.value]

    def place(self, turns: int) -> Place:
        if self._has_ended or not self._is_followed:
            return {"has_ended": self._has_ended}
        place: Place = {"count": self._count, "prints": self._prints.state_dict()}
        place |= {"marks": dict(self._draws.marks), "has_all_marks": self._draws.is_complete}
        shortcut = self._find_shortcut() if self._shortcut is None else self._shortcut
        if self._count > 1 and shortcut.get("ways"):
            place |= shortcut | {"habits": (self._usual_size, self._counts)}
            place["print"] = fingerprints.digest(place.pop("sample"))
            if "memory" in place:
                place["memory"] = fingerprints.digest(place["memory"])
            else:
                place["drawn"] = digest_of(self._draws.after_latest).hex()
        else:
            in_workers = (line.loader_pass.seconds for line in self.taps.lines)
            self.reading.note_time_to_read_again(max(self._seconds, *in_workers, 0))
        return place

    def _takes_shortcut(self, place: Place, way: Way) -> bool:
        done, can_retry = self.reading.done, inspection.can_start_again(self.reading.rewinder.data)
        try:
            self._begin(place.get("stream", {}))
            if way is Way.STAND_INS:
                self._skip(done - 1)
            self._count = done - 1
            self._draws.restore(place["generators"])
            has_arrived = bool(self._read()) and self._is_at(place)
        except (GaveUp, MemoryError):
            raise
        except Exception:  # The data's code may fail on what it was never meant to get.
            if not can_retry:
                raise
            return False
        self._differs = None
        if not has_arrived and not can_retry:
            if not self.taps.has_opened_one:
                self._skip(done - 1)
            self.reading.warn_inexact(
                "its data can be read only once, and did not come back to the batch that the run had. Hand Iteration "
                "the function that makes it."
            )
        return has_arrived or not can_retry

    def _is_at(self, place: Place) -> bool:
        is_same = fingerprints.digest(self._sample) == place["print"]
        if "memory" not in place:
            return is_same and digest_of(self._draws.after_latest).hex() == place["drawn"]
        return self.taps.has_arrived() and is_same and self.memory().fingerprint() == place["memory"]

    def close(self, abandons: bool = False) -> None:
        self._raw = self._stream.iterator = iter(())

    def _skip(self, count: int) -> None:
        def unseen() -> Iterator[Any]:
            for number in itertools.count():
                self.taps.begin_call()
                with self.taps, self.seeded(number):
                    batch = list(itertools.islice(self._raw, 1))
                if not batch:
                    raise Missed
                yield batch.pop()

        self.reading.read_again(unseen(), count, self._draws.prepare_for)

    def _read_again(self, count: int) -> None:
        self.reading.read_again(self._batches(), count, self._draws.prepare_for)

    def _warn_if_elsewhere(self, place: Place) -> None:
        if not self._draws.is_complete:
            self.reading.warn_inexact(_TOO_MANY_DRAWS)
        elif self._differs is not None:
            self.reading.warn_inexact(REREAD_DIFFERS.format(self._differs + 1))

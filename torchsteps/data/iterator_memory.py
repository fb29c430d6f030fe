"""What an iterator remembers between two items, in its variables and in the iterators that it reads.

A new iterator that has been led to the same item, and then remembers the same, goes on as the first would have.
"""

import gc
import itertools
import queue
import threading
import time
import types
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from concurrent.futures import Executor, Future
from typing import Any

from torch import Tensor, nn

from ..integrations.numpy import is_array
from ..state import kinds, walk
from ..support import iterators, randomness, read_ahead, torch_private
from . import fingerprints, open_files

_MOST_THINGS = 500
_SHOWN_ITEMS = 8
_CLOCKS = {clock: clock() for clock in (time.time, time.monotonic, time.perf_counter)}  # as this process began
_NOT_ITS_OWN = (type, types.ModuleType, types.FrameType, types.CodeType, nn.Module, *walk.DATA)
_OF_THREADS = (threading.Thread, threading.Condition, queue.Queue, queue.SimpleQueue, Future, Executor)
# These show the garbage collector all that they hold.
_SHOW_ALL: Any = (type(iter(int, 1)), map, filter, itertools.chain, itertools.starmap)
_COUNT: Any = (enumerate, type(iter(range(0))), type(iter([])), type(iter(())))  # They tell their place when pickled.


class Unseen:
    """An iterator that looks after its own place."""


class IteratorMemory:
    """A look at one, between two items.

    Args:
        known: The ids of things that are not the iterator's own, such as the data and the latest batch.
        beside: What the data holds, and the iterator may read.
        may_time: Whether to look for a clock. That is for an iterator that can be run again from its start.

    Attributes:
        is_complete: Whether all that it remembers could be seen.
        has_place: Whether it is part of the way through a range, a list, a file or the like.
        numbers: The integers in its variables, and its places in ranges and lists. Any may be a count.
        hides_a_count: Whether it holds an ``islice``. That has got as far if it has been asked as often.
        has_threads: Whether it holds a thread, a lock, a file or the like, so that more may go on elsewhere.
        is_fed: Whether one of those is a thread, or serves to get things from one.
        has_clock: Whether it holds the time. Its numbers and texts are then left out of the sample, as a bar's or a
            meter's would never be the same again.
    """

    def __init__(
        self, iterator: Any, known: Collection[int], beside: Iterable[Any] = (), may_time: bool = False
    ) -> None:
        self.is_complete = True
        self.has_place = self.hides_a_count = self.has_threads = self.is_fed = self.has_clock = False
        self.numbers: list[int] = []
        self.sample: fingerprints.Sample = []
        self._known, self._may_time = known, may_time
        atoms: fingerprints.Sample = []
        things = [open_files.how_far(x) if open_files.is_being_read(x) else x for x in (iterator, *beside)]
        seen = set()
        for thing in things:
            if len(things) > _MOST_THINGS:
                self.is_complete = False
                break
            if type(thing) in kinds.ATOMS:
                atoms += fingerprints.sample_of(thing)
            elif id(thing) not in seen:
                seen.add(id(thing))
                things += self._look_into(thing)
        self.size = len(things)
        self.has_clock |= self._holds_the_time(atoms)
        self.sample += [] if self.has_clock else atoms

    def fingerprint(self) -> int | None:
        return fingerprints.digest(self.sample) if self.is_complete else None

    def whole_fingerprint(self) -> int | None:
        """None unless a new iterator could come to remember the same without all the items before."""
        return None if self.has_place or self.has_threads or self.has_clock else self.fingerprint()

    def _look_into(self, thing: Any) -> list[Any]:
        cls = type(thing)
        if issubclass(cls, Unseen):
            return []
        if _is_shared_with_others(thing):
            self.has_threads = True
            self.is_fed |= _serves_threads(thing)
            return []
        if issubclass(cls, Iterator):
            return self._as_variables(self._parts_of_iterator(thing))
        if id(thing) in self._known or issubclass(cls, _NOT_ITS_OWN):
            return []
        if issubclass(cls, Tensor) or is_array(thing):
            self.sample += fingerprints.sample_of(thing)
            return []
        if randomness.is_generator(thing):
            return [randomness.get_state(thing)]
        if cls is range:
            return self._as_variables([thing.start, thing.stop])
        if walk.is_container(thing):
            return self._some_items(thing)
        if cls is types.FunctionType:
            return list(thing.__closure__ or ())
        if issubclass(cls, walk.WRAPPERS):
            return self._as_variables(gc.get_referents(thing))
        return self._attributes_of(thing)

    def _attributes_of(self, thing: Any) -> list[Any]:
        values = list(kinds.attributes(thing).values())
        if self._holds_the_time(values):  # It is a bar or a meter, with a file and a lock.
            self.has_clock = True
            return []
        return values

    def _holds_the_time(self, values: list[Any]) -> bool:
        """A number that someone has typed has few digits."""
        floats = [value for value in values if type(value) is float and value != float(f"{value:.8g}")]
        return self._may_time and any(began <= x <= clock() for x in floats for clock, began in _CLOCKS.items())

    def _parts_of_iterator(self, iterator: Any) -> list[Any]:
        cls = type(iterator)
        if cls is types.GeneratorType:
            if iterator.gi_running:
                self.is_complete = False
                return []
            frame = iterator.gi_frame  # Read once, as a thread may end the generator at any time.
            self.sample.append(frame and frame.f_lasti)
            return iterators.parts_of_generator(iterator)
        if cls is itertools.islice:
            self.has_place = self.hides_a_count = True
            return gc.get_referents(iterator)
        if cls is zip:  # It also holds a tuple to use again, which may have any earlier batch.
            return list(iterator.__reduce__()[1])
        if cls in _SHOW_ALL:
            return gc.get_referents(iterator)
        if cls in _COUNT:
            self.has_place = True
            _, arguments, *place = iterator.__reduce__()
            return [*arguments, *place]
        if (stream := torch_private.stream_in_process(iterator)) is not None:
            return [stream]
        if kinds.attributes(iterator) and not torch_private.is_of_a_loader(iterator) and not walk.is_live(iterator):
            return list(kinds.attributes(iterator).values())
        self.has_place, self.is_complete = True, False
        return []

    def _as_variables(self, values: list[Any]) -> list[Any]:
        self.numbers += [value for value in values if type(value) is int]
        return values

    def _some_items(self, container: Any) -> list[Any]:
        self.sample.append(len(container))
        if isinstance(container, (set, frozenset)):  # Their order differs from process to process.
            return []
        items = container.values() if isinstance(container, dict) else container
        if len(items) <= 2 * _SHOWN_ITEMS:
            return list(items)
        try:
            return [*itertools.islice(items, _SHOWN_ITEMS), *itertools.islice(reversed(items), _SHOWN_ITEMS)]
        except RuntimeError:  # A thread has changed it meanwhile.
            self.is_complete = False
            return []


def watch_feeders(iterator: Any, known: Mapping[int, Any], threads_before: Container[threading.Thread]) -> bool:
    """Whether threads feed it, or the data. If so, those that are new will be waited for where data must be at rest."""
    is_fed = any(map(_serves_threads, known.values())) or IteratorMemory(iterator, known).is_fed
    if is_fed:
        read_ahead.of_this_thread().add(read_ahead.threads_since(threads_before))
    return is_fed


def _serves_threads(thing: Any) -> bool:
    """Whether it is a thread, or serves to get things from one."""
    return issubclass(type(thing), _OF_THREADS)


def _is_shared_with_others(thing: Any) -> bool:
    return _serves_threads(thing) or (walk.is_live(thing) and not issubclass(type(thing), Iterator))

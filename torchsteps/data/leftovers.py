"""The iterators, threads and queues that the script has put in some data, or that reading leaves in its attributes."""

import queue
import threading
import types
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader

from ..state import kinds, walk
from ..support import iterators, read_ahead, torch_private
from . import inspection
from .iterator_memory import Unseen
from .open_files import is_being_read

QUEUES = queue.Queue, queue.SimpleQueue
_MOST_ROUNDS = 4  # A thread that finds room in its queue puts the batch that it holds, and then the end.


class Leftovers:
    """Serves one stage. It knows nothing of a cycle that it has not been told of.

    Args:
        known: What the data led to before it was read, by id.

    Attributes:
        queues: Those that the data keeps from cycle to cycle.
        threads: Those that the script has left in it.
        has_lasting_thread: Whether a thread was there to fill one between the cycles. That cannot begin anew.
        has_own_threads: Whether a cycle has started one. If not, what is in a queue has come from elsewhere.
        was_begun: Whether the script has left an iterator in it, other than a loader's own.
        was_asked_for: Whether a trial has tried to go on with an iterator.
    """

    def __init__(self, known: Mapping[int, Any]) -> None:
        self._known = known
        self._holders = list(filter(_may_hold_some, known.values()))
        self.queues = [x for x in known.values() if issubclass(type(x), QUEUES)]
        self.threads = [x for x in known.values() if issubclass(type(x), threading.Thread)]
        self._generators = [x for x in known.values() if type(x) is types.GeneratorType]
        self.has_lasting_thread = self._has_thread_and_queue()
        self.was_begun = any(not torch_private.is_of_a_loader(iterator) for _, _, iterator in self.iterators())
        self.was_asked_for = self.has_own_threads = False
        self._empty_queues: list[Any] = []  # as the cycle began

    def attributes(self) -> Iterator[tuple[Any, str, Any]]:
        """The holder, the name and the value of each that is an iterator or a thread."""
        for holder in self._holders:
            of_torch = walk.running_workers(holder) if issubclass(type(holder), DataLoader) else []
            for name, value in kinds.attributes(holder).items():
                if name not in of_torch and self._runs(value):
                    yield holder, name, value

    def _runs(self, thing: Any) -> bool:
        """One of the script's that can begin anew is a wrapper like any other. ``OpenFiles`` looks after files."""
        if is_being_read(thing):
            return False
        if issubclass(type(thing), Iterator):
            return inspection.reads_once(thing) or id(thing) not in self._known
        return issubclass(type(thing), threading.Thread)

    def iterators(self) -> list[tuple[Any, str, Any]]:
        """Those among :meth:`attributes`, but for ours."""
        return [x for x in self.attributes() if issubclass(type(x[2]), Iterator) and not isinstance(x[2], Unseen)]

    def _has_thread_and_queue(self) -> bool:
        things = [*self.threads, *(value for _, _, value in self.attributes())] if self.queues else []
        return any(issubclass(type(thing), threading.Thread) and thing.is_alive() for thing in things)

    def begin_cycle(self) -> None:
        self.has_lasting_thread = self._has_thread_and_queue()
        self._empty_queues = [each for each in self.queues if each.empty()]

    def end_cycle(self) -> None:
        self._empty_queues, self.has_lasting_thread = [], self._has_thread_and_queue()

    def reads_one_of_the_scripts(self) -> bool:
        """Whether this cycle goes on with an iterator that the script has made."""
        if any(generator.gi_suspended for generator in self._generators):
            return True
        inside = iterators.things_inside(value for _, _, value in self.iterators())
        return any(id(x) in self._known and inspection.reads_once(x) and not isinstance(x, Unseen) for x in inside)

    def empty_queues(self) -> None:
        """Of what an attempt at this cycle has read ahead. It would come out in the next."""
        if self.has_lasting_thread or not self.has_own_threads:
            return
        for _ in range(_MOST_ROUNDS):
            filled = [each for each in self._empty_queues if not each.empty()]
            if not filled:
                return
            for each in filled:
                for _ in range(each.qsize()):
                    each.get_nowait()
            read_ahead.of_this_thread().is_at_rest = False
            read_ahead.settle()


def _may_hold_some(thing: Any) -> bool:
    is_code = issubclass(type(thing), (type, types.ModuleType))
    return not (is_code or torch_private.is_of_a_loader(thing)) and bool(kinds.attributes(thing))

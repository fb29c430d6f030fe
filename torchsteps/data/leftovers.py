"""What reading leaves in the data, and no checkpoint can hold: iterators, threads, and batches in queues.

That matters only if the next cycle goes on with it.
"""

import gc
import queue
import threading
import types
import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from torch.utils.data import DataLoader

from ..state import kinds, walk
from ..support import read_ahead, torch_private
from . import inspection
from .iterator_memory import Unseen

_Attribute = tuple[int, str]  # the id of its holder, and its name
_READ_OTHERS = (enumerate, filter, map, zip, tuple, types.CellType)
_MOST_ROUNDS = 4  # A thread that finds room in its queue puts the batch that it holds, and then the end.


class Leftovers:
    """Serves one stage. It knows nothing of a cycle that it has not been told of.

    Args:
        known: What the data led to before it was read, by id.

    Attributes:
        queues: Those that the data keeps from cycle to cycle.
        threads: Those that the script has left in it.
        has_lasting_thread: Whether a thread was there to fill one between the cycles. That cannot begin anew.
        was_begun: Whether the script has left an iterator in it, other than a loader's own.
        was_asked_for: Whether a trial has tried to go on with an iterator.
    """

    def __init__(self, known: Mapping[int, Any]) -> None:
        self._known = known
        self._holders = list(filter(_may_hold_some, known.values()))
        self.queues = [x for x in known.values() if issubclass(type(x), (queue.Queue, queue.SimpleQueue))]
        self.threads = [x for x in known.values() if issubclass(type(x), threading.Thread)]
        self._generators = [x for x in known.values() if type(x) is types.GeneratorType]
        self.has_lasting_thread = self._has_thread_and_queue()
        self.was_begun = any(not torch_private.is_of_a_loader(iterator) for _, _, iterator in self.iterators())
        self.was_asked_for = self._was_cut = False
        self._has_own_threads = False  # If this cycle has started none, what is in a queue has come from elsewhere.
        self._at_opening: dict[_Attribute, int] | None = None  # Ids, as a pass must end when the data drops it.
        self._references: dict[int, weakref.ref[Any]] = {}  # where they can be had, as an id may come again
        self._empty_queues: list[Any] = []  # as the cycle began
        self._set_to_begin: set[_Attribute] = set()
        self._made_anew: set[_Attribute] = set()
        self._dropped: set[int] = set()  # of the script's iterators

    def attributes(self) -> Iterator[tuple[Any, str, Any]]:
        """The holder, the name and the value of each that is an iterator or a thread."""
        for holder in self._holders:
            of_torch = walk.running_workers(holder) if issubclass(type(holder), DataLoader) else []
            for name, value in kinds.attributes(holder).items():
                if name not in of_torch and self._runs(value):
                    yield holder, name, value

    def _runs(self, thing: Any) -> bool:
        """One of the script's that can begin anew is a wrapper like any other."""
        if issubclass(type(thing), Iterator):
            return inspection.reads_once(thing) or id(thing) not in self._known
        return issubclass(type(thing), threading.Thread)

    def iterators(self) -> list[tuple[Any, str, Any]]:
        """Those among :meth:`attributes`, but for ours."""
        return [x for x in self.attributes() if issubclass(type(x[2]), Iterator) and not isinstance(x[2], Unseen)]

    def _under_way(self) -> dict[_Attribute, int]:
        return {(id(holder), name): id(value) for holder, name, value in self.attributes() if not _has_ended(value)}

    def _has_thread_and_queue(self) -> bool:
        things = [*self.threads, *(value for _, _, value in self.attributes())] if self.queues else []
        return any(issubclass(type(thing), threading.Thread) and thing.is_alive() for thing in things)

    def begin_cycle(self) -> None:
        self.has_lasting_thread, self._has_own_threads = self._has_thread_and_queue(), False
        self._at_opening = self._under_way()
        self._empty_queues = [each for each in self.queues if each.empty()]
        self._references = {}
        for _, _, value in self.attributes():
            with suppress(TypeError):
                self._references[id(value)] = weakref.ref(value)

    def after_beginning_itself(self) -> None:
        """For data that is its own iterator: what ``iter`` has set, it will set again, unless it is seen to last."""
        self._set_to_begin = self._under_way().keys() - (self._at_opening or {}).keys()

    def after_first_batch(self, has_own_threads: bool) -> None:
        self._has_own_threads = has_own_threads
        if not self._at_opening:
            return
        in_use = _ids_inside([value for _, _, value in self.attributes()])  # A new one may read the old.
        in_use -= {number for number, reference in self._references.items() if reference() is None}
        for attribute, before in self._at_opening.items():
            if before not in in_use:
                self._made_anew.add(attribute)
                self._dropped |= {before} & self._known.keys()

    def is_gone_on_with(self) -> bool:
        """Whether this cycle reads an iterator that was there before it, and that no second attempt could put back."""
        if any(generator.gi_suspended for generator in self._generators):
            return True
        held = {(id(holder), name) for holder, name, _ in self.iterators()}
        return not held.isdisjoint((self._at_opening or {}).keys() - self._made_anew)

    def end_cycle(self, was_cut: bool) -> None:
        """If the data has not got to its end, what it has set to begin itself is under way whether it lasts or not."""
        self._empty_queues, self.has_lasting_thread = [], self._has_thread_and_queue()
        self._at_opening, self._was_cut = None, was_cut

    @property
    def _own_queues(self) -> list[Any]:
        """Those with nothing in them but what this cycle has read ahead."""
        return self._empty_queues if self._has_own_threads and not self.has_lasting_thread else []

    def is_harmless(self, holder: Any, name: Any, value: Any) -> bool:
        """Whether a resume does without that value: it reads this cycle into being again, and the next needs none."""
        if id(value) in self._dropped or any(value is each for each in self._own_queues):
            return True
        if id(holder) not in self._known or id(value) in self._known or not self._runs(value):
            return False
        if (id(holder), name) in self._made_anew:
            return True
        if self._at_opening is not None:
            return (id(holder), name) not in self._at_opening
        has_ended = _has_ended(value)
        if has_ended is None or (self._was_cut and not has_ended):
            return (id(holder), name) in self._set_to_begin
        return has_ended

    def empty_queues(self, has_own_threads: bool) -> None:
        """Of what an attempt at this cycle has read ahead. It would come out in the next."""
        self._has_own_threads |= has_own_threads
        for _ in range(_MOST_ROUNDS):
            filled = [each for each in self._own_queues if not each.empty()]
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


def _ids_inside(iterators: list[Any]) -> set[int]:
    """Theirs, and those of the iterators that they read. Python's own show them only to the garbage collector."""
    things, seen = list(iterators), set(map(id, iterators))
    for thing in things:
        if type(thing) is types.GeneratorType or type(thing).__module__ == "itertools" or type(thing) in _READ_OTHERS:
            parts = [part for part in gc.get_referents(thing) if id(part) not in seen]
            seen.update(map(id, parts))
            things += parts
    return seen


def _has_ended(thing: Any) -> bool | None:
    """None if it does not show that."""
    if type(thing) is types.GeneratorType:
        return thing.gi_frame is None
    return not thing.is_alive() if issubclass(type(thing), threading.Thread) else None

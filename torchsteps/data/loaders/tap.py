"""The iterator that a stage's data gets from a loader, and standing in for ``DataLoader.__iter__`` to hand it out."""

import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

from torch.utils.data import DataLoader, get_worker_info

from ...integrations import torchdata_loaders
from ...state import walk
from ...support import read_ahead, torch_private
from ...support.patching import StandIn, standing_in
from .. import inspection
from ..iterator_memory import Unseen
from ..reading import Reading
from ..rewinder import Rewinder
from .calls import Calls
from .carrier import Carrier
from .line import END, Line


class Server(Protocol):
    """What ``Taps`` does for them."""

    reading: Reading
    calls: Calls
    is_abandoned: bool

    def open(self, loader: DataLoader[Any]) -> "Tap": ...

    def take_over(self, tap: "Tap") -> None: ...

    def tell_length(self, loader: DataLoader[Any]) -> int: ...

    def in_thread(self, swaps_generators: bool) -> AbstractContextManager[None]: ...


class _Current(threading.local):
    taps: Server | None = None  # of the data whose code is running


current = _Current()
for_other_threads: weakref.WeakValueDictionary[int, Server] = weakref.WeakValueDictionary()  # by the id of a loader
_stand_ins: dict[tuple[type, str], StandIn] = {}


@contextmanager
def untapped() -> Iterator[Server | None]:
    """For our own code, and that of a dataset, which may read loaders too. It gives those that were in force."""
    taps, current.taps = current.taps, None
    try:
        yield taps
    finally:
        current.taps = taps


@contextmanager
def untapped_in_new_threads() -> Iterator[None]:
    """Around reading some data that is not meant for its stage."""
    served = dict(for_other_threads)
    for_other_threads.clear()
    try:
        yield
    finally:
        for_other_threads.update(served)


def tapping() -> AbstractContextManager[None]:
    """Inside, a loader that a stage's data begins to read gives that a :class:`Tap`. All others are left alone."""
    places: list[tuple[Any, str]] = [(DataLoader, "__iter__"), (DataLoader, torch_private.MAKES_ITERATOR)]
    if stateful := torchdata_loaders.stateful_class():
        places.append((stateful, "__iter__"))
    for place in places:
        if place not in _stand_ins:
            _stand_ins[place] = _stand_in(*place)
    return standing_in(_stand_ins[place] for place in places)


def tap_begun_passes(rewinder: Rewinder) -> None:
    """For a run that is saved or has ranks. A wrapper may have begun a pass as it was made, or started a thread.

    The pass itself becomes a tap, as ``zip`` and the like cannot be given another, and the script may hold it too.
    """
    read_ahead.of_this_thread().add(rewinder.leftovers.threads)
    read_ahead.settle()
    rewinder.give_back_loaders()
    for iterator, loader, is_in_attribute in rewinder.begun_passes():
        begun = torch_private.move_pass(iterator, loader)
        iterator.__class__ = Tap
        Tap.__init__(iterator, loader, begun, is_only_pass=not is_in_attribute)
        rewinder.begun_taps.append(iterator)


def drop_begun_passes(rewinder: Rewinder) -> None:
    tap_begun_passes(rewinder)
    while rewinder.begun_taps:
        rewinder.begun_taps.pop().drop_begun()


def _stand_in(cls: type, name: str) -> StandIn:
    original = vars(cls)[name]

    def begin(loader: DataLoader[Any]) -> Any:
        taps = current.taps or _of_another_thread(loader)
        if taps is None or not _can_be_tapped(loader, cls, name):
            return original(loader)
        return taps.open(loader)

    return StandIn(cls, name, original, begin)


def stand_in_for_length(loader: DataLoader[Any]) -> StandIn:
    cls = next(base for base in type(loader).__mro__ if "__len__" in vars(base))
    original = vars(cls)["__len__"]

    def length(loader: DataLoader[Any]) -> Any:
        with untapped() as taps:
            return original(loader) if taps is None else taps.tell_length(loader)

    return _stand_ins.setdefault((cls, "__len__"), StandIn(cls, "__len__", original, length))


def _of_another_thread(loader: DataLoader[Any]) -> Server | None:
    """A wrapper may read its loader in a thread that it has started."""
    taps = for_other_threads.get(id(loader))
    return taps if taps is not None and taps.calls.is_in_other_thread else None


def _can_be_tapped(loader: DataLoader[Any], cls: type, name: str) -> bool:
    if isinstance(loader.dataset, Carrier) or get_worker_info() is not None or not inspection.can_be_carried(loader):
        return False
    if name == torch_private.MAKES_ITERATOR:  # A subclass puts an iterator of its own around that one.
        return not loader.persistent_workers
    makes = torch_private.MAKES_ITERATOR
    return getattr(type(loader), makes) is getattr(cls, makes)


class Tap(Unseen):
    """The iterator that a wrapper gets from its loader. The wrapper may keep it from one cycle to the next.

    Args:
        is_only_pass: Whether all who hold it go on with it, as it is part of data that is read once.

    Attributes:
        is_partial: Whether it gives less than the loader would. Then the script and other stages get another pass.
    """

    def __init__(self, loader: DataLoader[Any], begun: Iterator[Any] | None = None, is_only_pass: bool = False) -> None:
        self._is_only_pass = is_only_pass
        self._first = torch_private.batches_given(begun) if is_only_pass else 0
        self.loader, self.begun = loader, begun  # a pass of torch's own, until a stage reads from it
        self.line: Line | None = None
        self.take: Callable[[], Any] = functools.partial(next, iter(()) if begun is None else begun, END)
        self.taps: Server | None = None
        self.is_partial = False
        self._plain = itertools.chain.from_iterable(map(DataLoader.__iter__, [loader]))

    def drop_begun(self) -> None:
        """The first batch that is asked for begins a new pass."""
        if self.begun is not None:
            torch_private.end_pass(self.begun, len)
            walk.drop_running_workers(self.loader)  # They end with it.
            self.begun = None
            self.take = functools.partial(next, self._plain, END)

    def hand_over(self) -> tuple[Iterator[Any] | None, int]:
        """The begun pass, once. If that was dropped, the number of batches that the script has had from it."""
        begun, first = self.begun, self._first
        self.begun, self._first = None, 0
        return begun, first if begun is None else 0

    def may_serve(self, rewinder: Rewinder) -> bool:
        """Whether no other stage has it."""
        return self.taps is None or self.taps.reading.rewinder is rewinder

    def __iter__(self) -> "Tap":
        return self

    def __len__(self) -> int:
        return len(self.loader)

    def __next__(self) -> Any:
        with untapped() as running:
            taps = running or _of_another_thread(self.loader)
            if taps is not None and taps is not self.taps:
                taps.take_over(self)
            if self.taps is not None and self.taps.calls.is_in_other_thread:
                batch = self._take_in_thread(self.taps)
            elif self.is_partial and taps is not self.taps and not self._is_only_pass:
                return next(self._plain)
            else:
                batch = self.take()
        if batch is END:
            raise StopIteration
        return batch

    def _take_in_thread(self, taps: Server) -> Any:
        with taps.in_thread(swaps_generators=self.line is not None and self.line.swaps_generators):
            try:
                batch = self.take()
            except Exception as error:
                if inspection.is_death_of_workers(error):
                    taps.calls.read_ahead.death_of_workers = error
                raise
        if batch is not END:  # The wrapper has skipped the batch that failed.
            taps.calls.read_ahead.death_of_workers = None
        return batch

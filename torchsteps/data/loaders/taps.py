"""Finding the loaders that some data reads, by seeing which it begins to read, and giving each its place."""

import collections
import copy
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from ...integrations import torchdata_loaders
from ...ranks.group import Ranks
from ...support import randomness, torch_private
from ...support.patching import StandIn, standing_in
from .. import inspection
from ..iterator_memory import Unseen
from ..ranks import padding
from ..ranks.dealing import Split, own_count
from ..reading import Reading, Way
from ..rewinder import Rewinder
from .carrier import Carrier
from .line import END, Calls, Line
from .loader_pass import LoaderPass


class _Current(threading.local):
    taps: "Taps | None" = None  # of the data whose code is running


_current = _Current()
_for_other_threads: "weakref.WeakValueDictionary[int, Taps]" = weakref.WeakValueDictionary()  # by the id of a loader
_stand_ins: dict[tuple[type, str], StandIn] = {}


@contextmanager
def _untapped() -> Iterator["Taps | None"]:
    """For our own code, and that of a dataset, which may read loaders too. It gives those that were in force."""
    taps, _current.taps = _current.taps, None
    try:
        yield taps
    finally:
        _current.taps = taps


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
    """For a run that is saved or has ranks. A wrapper may have begun a pass as it was made, as those of YOLO do."""
    for holder, name, loader in rewinder.begun_passes():
        vars(holder)[name] = tap = Tap(loader, begun=vars(holder)[name])
        rewinder.begun_taps.append(tap)


def _stand_in(cls: type, name: str) -> StandIn:
    original = vars(cls)[name]

    def begin(loader: DataLoader[Any]) -> Any:
        taps = _current.taps or _of_another_thread(loader)
        if taps is None or not _can_be_tapped(loader, cls, name):
            return original(loader)
        return taps.open(loader)

    return StandIn(cls, name, original, begin)


def _stand_in_for_length(loader: DataLoader[Any]) -> StandIn:
    cls = next(base for base in type(loader).__mro__ if "__len__" in vars(base))
    original = vars(cls)["__len__"]

    def length(loader: DataLoader[Any]) -> Any:
        with _untapped() as taps:
            return original(loader) if taps is None else taps.tell_length(loader)

    return _stand_ins.setdefault((cls, "__len__"), StandIn(cls, "__len__", original, length))


def _of_another_thread(loader: DataLoader[Any]) -> "Taps | None":
    """A wrapper may read its loader in a thread that it has started."""
    taps = _for_other_threads.get(id(loader))
    return taps if taps is not None and taps.calls.thread != threading.get_ident() else None


def _can_be_tapped(loader: DataLoader[Any], cls: type, name: str) -> bool:
    if isinstance(loader.dataset, Carrier) or get_worker_info() is not None or not inspection.can_be_carried(loader):
        return False
    if name == torch_private.MAKES_ITERATOR:  # A subclass puts an iterator of its own around that one.
        return not loader.persistent_workers
    makes = torch_private.MAKES_ITERATOR
    return getattr(type(loader), makes) is getattr(cls, makes)


class Tap(Unseen):
    """The iterator that a wrapper gets from its loader. The wrapper may keep it from one cycle to the next.

    Attributes:
        is_partial: Whether it gives less than the loader would. Then the script and other stages get another pass.
    """

    def __init__(self, loader: DataLoader[Any], begun: Iterator[Any] | None = None) -> None:
        self.loader, self.begun = loader, begun  # a pass of torch's own, until a stage reads from it
        self.line: Line | None = None
        self.take: Callable[[], Any] = functools.partial(next, iter(()) if begun is None else begun, END)
        self.taps: Taps | None = None
        self.is_partial = False
        self._plain = itertools.chain.from_iterable(map(DataLoader.__iter__, [loader]))

    def drop_begun(self) -> None:
        """The first batch that is asked for begins a new pass."""
        if self.begun is not None:
            torch_private.end_pass(self.begun, len)  # Its workers end with it.
            self.begun = None
            self.take = functools.partial(next, self._plain, END)

    def may_serve(self, rewinder: Rewinder) -> bool:
        """Whether no other stage has it."""
        return self.taps is None or self.taps.reading.rewinder is rewinder

    def __iter__(self) -> "Tap":
        return self

    def __len__(self) -> int:
        return len(self.loader)

    def __next__(self) -> Any:
        with _untapped() as taps:
            if taps is not None and taps is not self.taps:
                taps.take_over(self)
            if self.is_partial and taps is not self.taps and not self._is_in_thread_of_wrapper():
                return next(self._plain)
            batch = self.take()
        if batch is END:
            raise StopIteration
        return batch

    def _is_in_thread_of_wrapper(self) -> bool:
        return self.taps is not None and self.taps.calls.thread != threading.get_ident()


class Taps:
    """The loaders that the data reads in one cycle, in the order in which it begins them. Enter it to run the data.

    Args:
        places: For a resume, what :meth:`places` gave.
        lasting: For a resume, what :meth:`close` gave at the end of the last cycle.

    Attributes:
        has_told_length: Whether the data has asked a loader that we deal for its length.
    """

    def __init__(self, reading: Reading, places: list[Any] | None, way: Way, lasting: Mapping[int, Any]) -> None:
        self.reading, self.calls = reading, Calls()
        self._way, self._lasting = way, dict(lasting)
        self._places = [] if way is Way.REREAD else list(places or ())
        self._lines: list[Line | int] = []  # Of one that is over, only the number of its batches is left.
        self._open: dict[int, Line] = {}
        self._laps = collections.Counter[int]()  # by the id of a loader
        self._examples: dict[DataLoader[Any], Any] = {}
        self._outer: list[tuple[Taps | None, ExitStack]] = []
        self._lengths: list[StandIn] = []
        self._is_abandoned = self.has_told_length = False
        self.follow_reading()

    def follow_reading(self) -> None:
        """Loaders are left alone unless there is something to do."""
        reading = self.reading
        has_work = reading.is_saved or reading.split is Split.LOADERS or bool(self._places or self._lasting)
        self.is_on = has_work and not reading.options.is_endless
        for loader in reading.rewinder.loaders if self.is_on else ():
            _for_other_threads[id(loader)] = self

    def __enter__(self) -> None:
        self._outer.append((_current.taps, stack := ExitStack()))
        _current.taps = self if self.is_on else None
        if self._lengths:
            stack.enter_context(standing_in(self._lengths))

    def __exit__(self, *error: Any) -> None:
        _current.taps, stack = self._outer.pop()
        stack.close()

    def tell_own_lengths(self) -> None:
        """From now on, the data's code finds each loader as long as it is for this rank."""
        if self.reading.split is Split.LOADERS:
            self._lengths = list(map(_stand_in_for_length, self.reading.rewinder.loaders_in_use()))

    def tell_length(self, loader: DataLoader[Any]) -> int:
        if not self._deals(loader):
            return len(loader)
        self.has_told_length = True
        return self._own_count(len(self.as_read(loader)), loader)

    def length_as_told(self, data: Any) -> int | None:
        """That which the data's own code would find it to have."""
        has_told = self.has_told_length
        with self:
            length = inspection.length_of(data)
        self.has_told_length = has_told
        return length

    def as_read(self, loader: DataLoader[Any]) -> DataLoader[Any]:
        return padding.in_order(loader) if self.reading.is_in_order else loader

    def _own_count(self, batches: int, loader: DataLoader[Any]) -> int:
        return own_count(batches, self.reading.ranks, inspection.drops_last(loader))

    def _deals(self, loader: DataLoader[Any]) -> bool:
        return self.reading.split is Split.LOADERS and inspection.has_sampler(loader)

    @property
    def lines(self) -> list[Line]:
        return list(self._open.values())

    @property
    def has_opened_one(self) -> bool:
        return bool(self._lines)

    def open(self, loader: DataLoader[Any]) -> Tap:
        with _untapped():
            self._connect(tap := Tap(loader))
        return tap

    def take_over(self, tap: Tap) -> None:
        """One that the wrapper has from before the run, from an earlier cycle, or from an attempt to resume."""
        if not tap.may_serve(self.reading.rewinder):
            return
        if tap.taps is None or tap.taps._is_abandoned or tap.is_partial != self._deals(tap.loader):
            self._connect(tap)
        elif tap.line is not None and not tap.line.has_ended:
            if tap.line.may_be_early and not tap.line.has_lasted:
                self.reading.warn_inexact(
                    "its data goes on with a pass over a loader from cycle to cycle, which could not yet be seen as "
                    "the run was saved, so that pass began anew. Later saves hold its place."
                )
            tap.taps, tap.line.has_lasted = self, True
            tap.line.join(self.calls)
            self._add(tap.line)

    def _add(self, line: Line) -> None:
        self._open[len(self._lines)] = line
        self._lines.append(line)

    def _connect(self, tap: Tap) -> None:
        loader, number = tap.loader, len(self._lines)
        tap.taps, tap.is_partial = self, self._deals(loader)
        place = self._places[number] if number < len(self._places) else None
        lasting = self._lasting.pop(self._number_of(loader), None)
        if lasting and lasting.get("is_dealt", False) != tap.is_partial:
            lasting = None
        share = self._share_for(loader, is_new=not (place or lasting))
        if isinstance(place, int):
            self._lines.append(place)
            batches = self._stand_ins(loader, place if self._way is Way.STAND_INS else 0)
            tap.line, tap.take = None, lambda: next(batches, END)
            return
        if (saved := place or lasting) and not saved["was_begun"]:
            tap.drop_begun()  # The saved run was past that one.
        begun, tap.begun = tap.begun, None
        line = Line(loader, self.reading, share, self.calls, begun)
        line.has_lasted = begun is not None
        tap.line, tap.take, line.tap = line, line.take, weakref.ref(tap)
        self._add(line)
        if place is not None:
            line.resume(place, self._way)
        elif lasting:
            line.resume(lasting, Way.REREAD)
        else:
            line.may_be_early = lasting is not None
            line.begin()

    def _number_of(self, loader: DataLoader[Any]) -> int:
        """Among those that are the same in every cycle, or -1."""
        return next((number for number, known in enumerate(self.reading.rewinder.loaders) if known is loader), -1)

    def _share_for(self, loader: DataLoader[Any], is_new: bool) -> Ranks:
        """The turns go on from lap to lap. Ranks may begin a later lap in different turns, so it has its own seed."""
        ranks, number = self.reading.ranks, self._number_of(loader)
        lap = self._laps[number] if number >= 0 or self.calls.count > 1 else 0
        self._laps[number] += 1
        if not self._deals(loader):
            return Ranks()
        if not lap and not inspection.length_of_lap(loader):
            return ranks
        dealt = 0 if loader.drop_last or self.has_told_length else lap * (inspection.length_of(loader) or 0)
        share = Ranks((ranks.rank - dealt) % ranks.size, ranks.size)
        with randomness.seeded(randomness.derive(self.reading.seed, number, lap)):
            share.shared_random = randomness.capture(devices=False)
        if not lap and is_new:  # The first shuffle is that of one process.
            share.shared_random, ranks.shared_random = ranks.shared_random, share.shared_random
        return share

    def _stand_ins(self, loader: DataLoader[Any], count: int) -> Iterator[Any]:
        for _ in range(count):
            yield copy.deepcopy(self._example_of(loader))

    def _example_of(self, loader: DataLoader[Any]) -> Any:
        if loader not in self._examples:
            example = LoaderPass(loader, self.reading, Ranks())
            example.open()
            self._examples[loader] = next(example)
            example.close(abandons=True)
        return self._examples[loader]

    def begin_call(self) -> None:
        """Before each batch of the data's."""
        self.calls.count += 1
        for number, line in list(self._open.items()):
            if line.is_over:
                line.loader_pass.close()
                self._lines[number] = line.batches_in_cycle
                del self._open[number]

    def places(self) -> list[Any] | None:
        """None if one of the loaders has none."""
        places = [line if isinstance(line, int) else line.place() for line in self._lines]
        return None if None in places else places

    def has_arrived(self) -> bool:
        """After a resume: whether the data has begun the same loaders as before, and has pulled as much from each."""
        self._examples.clear()
        places, self._places = self._places, []
        if len(places) != len(self._lines):
            return False
        return all(places[number]["pulls"] in (None, line.pulls) for number, line in self._open.items())

    def close(self, abandons: bool = False) -> dict[int, Any]:
        """Returns the places of the passes that go on in the next cycle, by the number of their loader."""
        self.is_on = False
        self._is_abandoned |= abandons
        lasting = {}
        for line in self.lines:
            if abandons or (line.is_threaded and line.tap() is None):
                line.loader_pass.close(abandons=True)
            elif line.is_over:
                line.loader_pass.close()
            elif (place := self._place_in_next_cycle(line)) is not None:
                lasting[self._number_of(line.loader)] = place
        lasting.pop(-1, None)
        self._open.clear()
        for key in [key for key, taps in _for_other_threads.items() if taps is self]:
            del _for_other_threads[key]
        return lasting

    def _place_in_next_cycle(self, line: Line) -> dict[str, Any] | None:
        """For a pass that the wrapper has kept. It is empty if only the next cycle can show whether that goes on."""
        if not self.reading.is_saved:
            return None
        if line.has_lasted or inspection.length_of(inspection.index_sampler(line.loader)) is None:
            return line.place_for_next_cycle()
        return None if self.reading.cycle else {}

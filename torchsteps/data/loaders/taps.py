"""The loaders that some data reads in one cycle: seeing which it begins to read, and giving each its place."""

import copy
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from torch.utils.data import DataLoader

from ...ranks.group import Ranks
from ...support.patching import StandIn, standing_in
from ...support.read_ahead import threads_since
from .. import inspection
from ..ranks import padding
from ..ranks.dealing import Split, own_count
from ..reading import Reading, Way
from . import laps
from .calls import Calls
from .laps import Lap, Laps
from .line import END, Line, Missed
from .loader_pass import LoaderPass
from .tap import Server, Tap, current, for_other_threads, stand_in_for_length, untapped


class Taps:
    """The loaders that the data reads in one cycle, in the order in which it begins them. Enter it to run the data.

    Args:
        places: For a resume, what :meth:`places` gave.
        lasting: For a resume, what :meth:`lasting` gave at the end of the last cycle.

    Attributes:
        examples: A batch of each loader that has given stand-ins.
        has_dealt_one: Whether it has begun a pass that gives only this rank's batches.
        is_threaded: Whether a thread of the data's has read one of its loaders.
        threads_before: All that ran as the cycle began.
        left_by_saved_run: What :meth:`lasting` gave, if this rank's data had ended as the run was saved.
    """

    def __init__(self, reading: Reading, places: list[Any] | None, way: Way, lasting: Mapping[int, Any]) -> None:
        self.reading, self.calls = reading, Calls()
        self._way, self._lasting = way, dict(lasting)
        self._places = [] if way is Way.REREAD else list(places or ())
        self._lines: list[Line | int] = []  # Of one that is over, only the number of its batches is left.
        self._open: dict[int, Line] = {}
        self._laps = Laps(reading.seed)
        self.examples: dict[DataLoader[Any], Any] = {}
        self._outer: list[tuple[Server | None, ExitStack]] = []
        self._lengths: list[StandIn] = []
        self.left_by_saved_run: dict[int, Any] = {}
        self.is_abandoned = self._has_missed = self._has_told_length = False
        self.is_threaded = self.has_dealt_one = self._has_read_begun = False
        self.threads_before = weakref.WeakSet(threading.enumerate())
        self._one_at_a_time = threading.RLock()  # for beginning and closing passes
        self.follow_reading()

    def follow_reading(self) -> None:
        """Loaders are left alone unless there is something to do."""
        reading = self.reading
        is_shared = reading.split is Split.LOADERS or (reading.split.is_ours and bool(reading.rewinder.loaders))
        has_work = reading.is_saved or is_shared or bool(self._places or self._lasting)
        self.is_on = has_work and not reading.options.is_endless
        for loader in reading.rewinder.loaders if self.is_on else ():
            for_other_threads[id(loader)] = self

    def __enter__(self) -> None:
        self._outer.append((current.taps, stack := ExitStack()))
        current.taps = self if self.is_on else None
        self.calls.read_ahead.is_at_rest = False
        if self.reading.ranks.size > 1:
            stack.enter_context(self.calls.read_ahead.with_no_step())
        if self._lengths:
            stack.enter_context(standing_in(self._lengths))

    def __exit__(self, *error: Any) -> None:
        current.taps, stack = self._outer.pop()
        self.calls.read_ahead.is_at_rest = False
        stack.close()

    @contextmanager
    def in_thread(self, swaps_generators: bool) -> Iterator[None]:
        """Around our code, if a thread of the data's has called it."""
        if not self.calls.is_in_other_thread:
            yield
            return
        self.is_threaded = True
        read_ahead = self.calls.read_ahead
        is_resuming = self._places or self._lasting  # To resume a pass, all the data goes back for a moment.
        with (
            read_ahead.loading(),
            read_ahead.between_steps() if swaps_generators else nullcontext(),
            self._one_at_a_time if is_resuming else nullcontext(),
        ):
            yield

    def tell_own_lengths(self) -> None:
        """From now on, the data's code finds each loader as long as it is for this rank."""
        if self.reading.split is Split.LOADERS:
            self._lengths = list(map(stand_in_for_length, self.reading.rewinder.loaders_in_use()))

    @property
    def leaves_this_rank_nothing(self) -> bool:
        """Then the wrapper is not run: it may divide by its number of batches."""
        if self.reading.split is not Split.LOADERS:
            return False
        loaders = self.reading.rewinder.loaders_in_use()
        lengths = [(inspection.length_of(self.as_read(loader)), loader) for loader in loaders]
        return bool(lengths) and all(length and not self._own_count(length, loader) for length, loader in lengths)

    def tell_length(self, loader: DataLoader[Any]) -> int:
        if not self._deals(loader):
            return len(loader)
        self._has_told_length = True
        return self._own_count(len(self.as_read(loader)), loader)

    def as_read(self, loader: DataLoader[Any]) -> DataLoader[Any]:
        return padding.in_order(loader) if self.reading.is_in_order else loader

    def _own_count(self, batches: int, loader: DataLoader[Any]) -> int:
        return own_count(batches, laps.after(self._before(loader), self.reading.ranks), inspection.drops_last(loader))

    def _before(self, loader: DataLoader[Any]) -> int:
        """The batches of the loaders before it, if the wrapper reads them in a row. Ranks then take turns with all."""
        rewinder = self.reading.rewinder
        loaders = rewinder.loaders_in_use()
        with untapped():
            if loader not in loaders or not laps.reads_in_a_row(rewinder.iterable, loaders):
                return 0
            return sum(map(len, loaders[: loaders.index(loader)]))

    def _deals(self, loader: DataLoader[Any]) -> bool:
        return self.reading.split is Split.LOADERS and inspection.has_sampler(loader)

    @property
    def lines(self) -> list[Line]:
        return list(self._open.values())

    @property
    def has_opened_one(self) -> bool:
        return bool(self._lines)

    @property
    def has_finished_one(self) -> bool:
        return len(self._lines) > len(self._open)

    @property
    def has_own_threads(self) -> bool:
        """Whether the data has started any in this cycle. Those of its loaders do not count."""
        return self.is_threaded or (not self.has_opened_one and bool(threads_since(self.threads_before)))

    def open(self, loader: DataLoader[Any]) -> Tap:
        """A loader with persistent workers has one iterator, which begins anew for all who hold it."""
        crew = self.reading.rewinder.crews.of(loader)
        with untapped(), self._beginning(loader):
            tap: Tap | None = crew.tap()
            if tap is None or not tap.may_serve(self.reading.rewinder):
                tap = Tap(loader)
            elif tap.line is not None:
                tap.line.tap = lambda: None
            crew.tap = weakref.ref(tap)
            self._connect(tap, is_new=True)
        return tap

    @contextmanager
    def _beginning(self, loader: DataLoader[Any]) -> Iterator[None]:
        may_go_back = self.reading.is_saved and self.calls.count <= 1
        with self.in_thread(swaps_generators=self._deals(loader)):
            if may_go_back and self.calls.is_in_other_thread:
                self.calls.read_ahead.wait_for_reader()
            with self._one_at_a_time:
                yield

    def take_over(self, tap: Tap) -> None:
        """One that the wrapper has from before the run, from an earlier cycle, or from an attempt to resume."""
        if not tap.may_serve(self.reading.rewinder):
            return
        with self._beginning(tap.loader):
            if tap.taps is None or tap.taps.is_abandoned:
                self._connect(tap)
            elif tap.line is not None and tap.line.has_ended:
                tap.taps = self
            elif tap.is_partial != self._deals(tap.loader):
                self._connect(tap)
            elif tap.line is not None:
                tap.taps, tap.line.has_lasted = self, True
                self._lasting.pop(self._number_of(tap.loader), None)
                tap.line.join(self.calls)
                self._laps.begin(self._number_of(tap.loader), tap.line.lap)
                self._add(tap.line)

    def _add(self, line: Line) -> None:
        self._open[len(self._lines)] = line
        self._lines.append(line)
        self._has_read_begun |= line.was_begun

    def _connect(self, tap: Tap, is_new: bool = False) -> None:
        """``is_new``: whether the wrapper has just asked its loader for it."""
        loader, number = tap.loader, len(self._lines)
        tap.taps, tap.is_partial = self, self._deals(loader)
        self.has_dealt_one |= tap.is_partial
        place = self._places[number] if number < len(self._places) else None
        kept = self._take_kept(loader, is_new)
        ahead = self._read_ahead_of(kept)
        if isinstance(place, int):
            self._laps.begin(self._number_of(loader), kept["lap"] if kept else None)
            self._lines.append(place)
            batches = self._stand_ins(loader, place + ahead if self._way is Way.STAND_INS else 0)
            tap.line, tap.take = None, lambda: next(batches, END)
            return
        saved = place or (kept if kept and self._goes_on_with(kept, tap, is_new) else None)
        if saved and not saved["was_begun"]:
            tap.drop_begun()  # The saved run was past that one.
        begun, first = tap.hand_over()
        line = self._new_line(loader, saved, begun)
        line.has_lasted = begun is not None
        tap.line, tap.take, line.tap = line, line.take, weakref.ref(tap)
        self._add(line)
        if not saved:
            return line.begin(first)
        try:
            line.resume(saved, self._way if place else Way.REREAD, ahead)
        except Missed:
            if not self.calls.is_in_other_thread:
                raise
            self._has_missed, self._places = True, []  # An error would leave the wrapper waiting for its thread.
            line.close(abandons=True)
            self._connect(tap)

    def _read_ahead_of(self, kept: Any) -> int:
        """The batches that the wrapper's iterator held as the cycle began. A new one has yet to read them."""
        return kept["first_pulls"] - 1 if kept and self.reading.is_a_trial else 0  # type: ignore[no-any-return]

    def _take_kept(self, loader: DataLoader[Any], is_new: bool) -> Any:
        """The place of a pass from the last cycle, or None. It lasts if the wrapper reads one that it holds."""
        kept = self._lasting.pop(self._number_of(loader), None)
        return kept if kept is None or is_new else kept | {"has_lasted": True}

    def _goes_on_with(self, place: Mapping[str, Any], tap: Tap, is_new: bool) -> bool:
        """Whether the wrapper does, with the pass that the saved run had kept. If not, that is brought to its end."""
        if place["is_dealt"] != tap.is_partial:
            return False
        if place["has_lasted"]:
            if not (is_new and place["is_used_up"]):
                return True
            self._laps.begin(self._number_of(tap.loader), place["lap"])
        if inspection.has_persistent_workers(tap.loader):  # They load what they were asked for before they go on.
            left = Line(tap.loader, self.reading, self._share_for(tap.loader, place["lap"]), self.calls, place["lap"])
            left.resume(place, Way.REREAD)
            left.close()
        return False

    def _new_line(self, loader: DataLoader[Any], saved: Mapping[str, Any] | None, begun: Any) -> Line:
        number, ranks = self._number_of(loader), self.reading.ranks
        if number < 0 and self.calls.count <= 1:  # Loaders that are made for this cycle are told apart by no number.
            self._laps.forget(number)
        lap = self._laps.begin(number, saved["lap"] if saved else None)
        share, is_first = self._share_for(loader, lap), not saved and lap[1] == 0
        if share.size > 1 and is_first:  # The first shuffle is that of one process.
            share.shared_random, ranks.shared_random = ranks.shared_random, share.shared_random
        return Line(loader, self.reading, share, self.calls, lap, begun)

    def _number_of(self, loader: DataLoader[Any]) -> int:
        """Among those that are the same in every cycle, or -1."""
        return next((number for number, known in enumerate(self.reading.rewinder.loaders) if known is loader), -1)

    def _share_for(self, loader: DataLoader[Any], lap: Lap) -> Ranks:
        """A wrapper that has been told its length must get as many batches in each lap."""
        if not self._deals(loader):
            return Ranks()
        dealt = self._before(loader)
        if not (self._has_told_length or loader.drop_last):
            dealt += lap[1] * (inspection.length_of(loader) or 0)
        return laps.share_for(loader, self._number_of(loader), lap, self.reading.ranks, dealt)

    def _stand_ins(self, loader: DataLoader[Any], count: int) -> Iterator[Any]:
        for _ in range(count):
            yield copy.deepcopy(self._example_of(loader))

    def _example_of(self, loader: DataLoader[Any]) -> Any:
        if loader not in self.examples:
            self.examples[loader] = LoaderPass(loader, self.reading, Ranks()).first_batch()
        return self.examples[loader]

    def begin_call(self) -> "Taps":
        """Before each batch of the data's. Enter the result to read that."""
        self.calls.count += 1
        self.close_finished()
        return self

    def close_finished(self) -> None:
        """The passes that have ended, or that the wrapper has let go of."""
        for number, line in list(self._open.items()):
            if line.is_behind:
                with self._one_at_a_time:
                    line.close()
                self._lines[number] = line.batches_in_cycle
                del self._open[number]

    def places(self) -> list[Any] | None:
        """None if one of the loaders has none."""
        lines = list(self._lines)
        while lines and isinstance(lines[-1], Line) and lines[-1].is_to_come:
            lines.pop()
        under_way = [line for line in lines if isinstance(line, Line)]
        if len(under_way) > 1 and any(line.draws_in_thread for line in under_way):
            return None  # Each would put back the global generators, while another draws.
        places = [line if isinstance(line, int) else line.place() for line in lines]
        return None if None in places else places

    def has_arrived(self) -> bool:
        """After a resume: whether the data has begun the same loaders as before, and has pulled as much from each."""
        self.examples.clear()
        places, self._places = self._places, []
        begun = {number: line for number, line in self._open.items() if not line.is_to_come}
        if self._has_missed or len(places) != len(self._lines) - len(self._open) + len(begun):
            return False
        return all(line.is_threaded or places[number]["pulls"] == line.pulls for number, line in begun.items())

    def close(self, abandons: bool = False) -> dict[int, Any]:
        """Returns what :meth:`lasting` does."""
        self.is_on = False
        self.is_abandoned |= abandons
        lasting = {} if abandons else self.lasting()
        for line in self.lines:
            if abandons or line.is_over:
                line.close(abandons)
        self._open.clear()
        for key in [key for key, taps in for_other_threads.items() if taps is self]:
            del for_other_threads[key]
        return lasting

    @property
    def may_read_begun(self) -> bool:
        """Whether an attempt at this cycle may get to a pass of the script's own, whose sampler cannot start again."""
        return self._has_read_begun or any(tap.begun is not None for tap in self.reading.rewinder.begun_taps)

    def has_read(self, loader_number: int) -> bool:
        return self._laps.has_begun(loader_number)

    @property
    def not_resumed(self) -> dict[int, Any]:
        """The places of the passes that the saved run has kept, and that this process has not got back to."""
        return dict(self._lasting)

    def lasting(self) -> dict[int, Any]:
        """At the end of the data, the places of the passes that the wrapper has kept, by the number of their loader."""
        lines = [line for line in self.lines if self.reading.is_saved and not line.is_over]
        places = {self._number_of(line.loader): line.place_for_next_cycle() for line in lines}
        return self.left_by_saved_run | {key: place for key, place in places.items() if key >= 0 and place is not None}

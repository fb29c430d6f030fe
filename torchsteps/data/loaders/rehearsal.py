"""Finding out what a wrapper does with its loaders, by running it on copies of one batch from each."""

import itertools
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from ...ranks.group import Ranks
from ...support.containers import map_leaves
from .. import inspection
from ..cursor_state import CycleStart
from ..ranks import out_of_reach, probes
from ..ranks.dealing import each_inside, own_count
from ..reading import Reading, Way
from . import laps
from .line import END
from .loader_pass import MOST_STEPS_BACK
from .tap import Tap
from .taps import Taps

_MOST_CYCLES, _MOST_BATCHES = 32, 64


class _Picks(BaseException):
    """A wrapper has taken several batches for one of its own. It may catch any ``Exception``, and take more."""


class Rehearsal(Taps):
    """Answers one question. The wrapper is put back as it was, but the loaders' workers are not.

    Args:
        ranks: A pass has as many batches as these get together. With none, it has no end.
        examples: Those of another rehearsal.

    Attributes:
        has_read_one_whole: Whether the wrapper has taken all the batches of some pass.
    """

    def __init__(self, reading: Reading, ranks: list[Ranks] | None = None, examples: Any = ()) -> None:
        super().__init__(reading, None, Way.REREAD, {})
        self._ranks = ranks
        self.examples.update(examples)
        self._pulls = Counter[DataLoader[Any]]()  # for the wrapper's latest batch
        self._pulls_in_threads = Counter[DataLoader[Any]]()  # for all its batches
        self._opened: set[DataLoader[Any]] = set()
        self.has_read_one_whole = False

    def count_batches(self, most: int) -> int | None:
        """None if the wrapper fails, or leaves out batches or joins them."""
        if self.leaves_this_rank_nothing:
            self.close(abandons=True)
            return 0
        with self._trial():
            for _ in itertools.islice(self._cycle(), most):
                self.calls.count += 1
                self._pulls.clear()
            in_queues = MOST_STEPS_BACK if self.calls.count == most else 0
            if max(self._pulls_in_threads.values(), default=0) <= self.calls.count + in_queues:
                return self.calls.count
        return None

    def loaders_that_last(self, loaders: set[DataLoader[Any]]) -> set[DataLoader[Any]]:
        """Those of them whose pass the coming cycle goes on with. It is run twice, as the first time has to begin them.

        A wrapper may read only one of several for a batch, or in a cycle.
        """
        rewinder = self.reading.rewinder
        now = rewinder.data_now()
        lasting: set[DataLoader[Any]] = set()
        seen: set[DataLoader[Any]] = set()
        with self._trial():
            for number in range(_MOST_CYCLES):
                if number == 1:
                    rewinder.put_data(now)
                self._opened.clear()
                read = self._read_until_all_of(loaders)
                lasting |= read - self._opened
                loaders, seen = loaders - (read & seen), seen | read
                if not loaders:
                    break
        return lasting

    def goes_on_with(self, places: list[Any], opening: CycleStart) -> bool:
        """Whether a cycle that begins so may use what the last has left in those places, and does not replace it."""
        reading, under_way = self.reading, self.reading.rewinder.under_way
        stand_ins, asked = weakref.WeakSet[Iterator[Any]](), list[bool]()

        def stand_in() -> Iterator[Any]:
            stand_ins.add(failing := out_of_reach.failing(lambda: asked.append(True)))
            return failing

        assert under_way is not None
        goes_on = True
        with self._trial():
            reading.rewinder.put_back(opening, reading.ranks)
            with under_way.replaced(places, stand_in):
                reading.tell_epoch(self._data, *reading.rewinder.named_here_only, but=[])
                batches = self._cycle()
                next(batches)
                probes.bring_to_rest(batches, self.threads_before, inspection.length_of(self._data))
                goes_on = bool(asked or stand_ins)
        return goes_on

    def _read_until_all_of(self, loaders: set[DataLoader[Any]]) -> set[DataLoader[Any]]:
        """In a new cycle. Returns those that the wrapper has read."""
        read: set[DataLoader[Any]] = set()
        self._pulls.clear()
        for _ in itertools.islice(self._cycle(), _MOST_BATCHES):
            self.calls.read_ahead.settle()
            read.update(self._pulls)
            self._pulls.clear()
            if read >= loaders:
                break
        return read & loaders

    @contextmanager
    def _trial(self) -> Iterator[None]:
        """The data's code may fail on what it was never meant to get."""
        try:
            with out_of_reach.data_for_a_trial(self.reading.rewinder) as self._data, probes.trial(self._data):
                with suppress(Exception, _Picks), self:
                    yield
                self.calls.read_ahead.settle()
        finally:
            self.close(abandons=True)

    def _cycle(self) -> Iterator[Any]:
        iterable = self._data() if inspection.is_factory(self._data) else self._data
        if self._ranks:
            self.tell_own_lengths()
        with self:
            batches = iter(iterable)
        return each_inside(batches, lambda: self)

    def _own_count(self, batches: int, loader: DataLoader[Any]) -> int:
        shares = [laps.after(self._before(loader), ranks) for ranks in self._ranks or [Ranks()]]
        return sum(own_count(batches, share, inspection.drops_last(loader)) for share in shares)

    def take_over(self, tap: Tap) -> None:
        """A pass that has lasted must keep its batches. The attempt that follows goes back to its place."""
        if tap.may_serve(self.reading.rewinder):
            self._connect(tap)

    def _connect(self, tap: Tap, is_new: bool = False) -> None:
        batches = self._stand_ins_for_pass(tap.loader)
        tap.taps, tap.is_partial, tap.line, tap.take = self, True, None, lambda: next(batches, END)
        self._opened.add(tap.loader)

    def _stand_ins_for_pass(self, loader: DataLoader[Any]) -> Iterator[Any]:
        keys = inspection.length_of(inspection.index_sampler(self.as_read(loader)))
        lap = self._own_count(keys or inspection.length_of(loader) or 0, loader)
        for number in range(lap) if self._ranks and keys is not None else itertools.count():
            self._pulls[loader] += 1
            if self.calls.is_in_other_thread:  # An error there would leave the wrapper waiting.
                self._pulls_in_threads[loader] += 1
                if self._pulls[loader] > max(lap, MOST_STEPS_BACK):
                    return
            elif self._pulls[loader] > (1 if self.calls.count else MOST_STEPS_BACK):
                raise _Picks
            self.has_read_one_whole |= number + 1 == lap
            yield map_leaves(_view_of, self._example_of(loader))


def _view_of(leaf: Any) -> Any:
    """The wrapper may change its shape."""
    return leaf.detach() if isinstance(leaf, Tensor) else leaf

"""Whether a wrapper around map-style loaders is right if it gets only its rank's batches. All ranks must ask."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from ...ranks.group import Ranks
from ...support.containers import map_leaves
from .. import inspection, nearby
from ..loaders.line import END
from ..loaders.loader_pass import MOST_STEPS_BACK
from ..loaders.taps import Tap, Taps
from ..opener import Opener
from ..reading import Reading, Way
from ..rewinder import Rewinder
from ..sources.replayed import Replayed
from . import probes
from .dealing import own_count


def are_the_same(rewinder: Rewinder, ranks: Ranks) -> bool:
    """Whether those of the ranks hold the same values, and cannot ask for the rank."""
    held = ranks.gather(probes.holdings_of_wrapper([rewinder.data, rewinder.iterable], rewinder.loaders_in_use()))
    return all(own == (held[0][0], False) for own in held)


def do_the_same(rewinder: Rewinder, ranks: Ranks) -> bool:
    """One may take its rank's part of each batch. Another only holds its rank's device."""
    if are_the_same(rewinder, ranks):
        return True
    try:
        prints = probes.prints_of_first_batch(rewinder.data)
    except Exception:  # The run will meet it again.
        prints = None
    return all(own is not None and own == prints for own in ranks.gather(prints))


def can_begin_anew(rewinder: Rewinder, ranks: Ranks) -> bool:
    """An attempt would use up an iterator that it holds, unless that is one of ours for this stage."""
    iterators = [thing for thing in nearby.things_near(rewinder.data).values() if issubclass(type(thing), Iterator)]
    return all(ranks.gather(all(isinstance(x, Tap) and x.may_serve(rewinder) for x in iterators)))


def follows_its_loaders(source: Replayed, first_batch: Any) -> bool:
    """Whether it counts nothing, or is plainly as long as its loader is."""
    taps, memory = source.taps, source.memory_after(first_batch)
    if memory.is_complete and not memory.has_place and not memory.numbers:
        return True
    whole = inspection.length_of(source.iterable)
    if whole is None or whole in memory.numbers or memory.has_threads or taps.length_as_told(source.iterable) == whole:
        return False
    keys = [inspection.length_of(inspection.index_sampler(line.loader)) for line in taps.lines]
    return whole in keys or (None in keys and taps.has_told_length)


def passes_all_on(opener: Opener) -> bool:
    """Whether a wrapper that counts gives a batch for each that it gets, on one rank as on all. It ends the attempt."""
    reading, ranks, taps = opener.reading, opener.reading.ranks, opener.taps
    assert taps is not None
    lengths = [inspection.length_of(taps.as_read(loader)) for loader in opener.rewinder.loaders_in_use()]
    can_rehearse = taps.has_opened_one and all(lengths) and not any(line.is_threaded for line in taps.lines)
    opener.abandon()
    if not (can_begin_anew(opener.rewinder, ranks) and all(ranks.gather(can_rehearse))):
        return False
    most = sum(filter(None, lengths)) + 2  # into the second lap
    of_all = _Rehearsal(reading, [Ranks(rank, ranks.size) for rank in range(ranks.size)])
    whole, own = of_all.count_batches(most), _Rehearsal(reading, [ranks]).count_batches(most)
    wholes, owns = zip(*ranks.gather((whole if of_all.has_read_one_whole else None, own)), strict=True)
    if None in wholes or None in owns:
        return False
    return set(wholes) in ({most}, {sum(owns)})


class _Picks(BaseException):
    """A wrapper has taken several batches for one of its own. It may catch any ``Exception``, and take more."""


class _Rehearsal(Taps):
    """Runs the data on stand-ins: for each loader, as many as some ranks together get from it."""

    def __init__(self, reading: Reading, ranks: list[Ranks]) -> None:
        super().__init__(reading, None, Way.REREAD, {})
        self._ranks = ranks
        self._pulls = Counter[DataLoader[Any]]()  # for the wrapper's latest batch
        self.has_read_one_whole = False

    def count_batches(self, most: int) -> int | None:
        """None if it fails, or leaves out batches or joins them."""
        data = self.reading.rewinder.data
        try:
            with probes.trial(data):
                with self:
                    iterable = data() if inspection.is_factory(data) else data
                self.tell_own_lengths()
                with self:
                    for _ in itertools.islice(iterable, most):
                        self.calls.count += 1
                        self._pulls.clear()
        except (Exception, _Picks):
            return None
        finally:
            self.close(abandons=True)
        return self.calls.count

    def _own_count(self, batches: int, loader: DataLoader[Any]) -> int:
        return sum(own_count(batches, rank, inspection.drops_last(loader)) for rank in self._ranks)

    def _connect(self, tap: Tap) -> None:
        batches = self._stand_ins_for_pass(tap.loader)
        tap.taps, tap.is_partial, tap.line, tap.take = self, True, None, lambda: next(batches, END)

    def _stand_ins_for_pass(self, loader: DataLoader[Any]) -> Iterator[Any]:
        keys = inspection.length_of(inspection.index_sampler(self.as_read(loader)))
        lap = self._own_count(len(loader) if keys is None else keys, loader)
        for number in itertools.count(1):
            if number > (math.inf if keys is None else lap):
                return
            self._pulls[loader] += 1
            if self._pulls[loader] > (1 if self.calls.count else MOST_STEPS_BACK):
                raise _Picks
            self.has_read_one_whole |= number == lap
            yield map_leaves(_view_of, self._example_of(loader))


def _view_of(leaf: Any) -> Any:
    """The wrapper may change its shape."""
    return leaf.detach() if isinstance(leaf, Tensor) else leaf

"""Beginning a cycle on several ranks: they compare what they read, and if it is the same, share it out."""

import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ...ranks.group import Ranks
from ...state.digest import digest
from ...state.undo import Backup
from ...support import randomness
from .. import inspection, nearby
from ..cursor_state import Place
from ..draws import Draws
from ..fingerprints import whole_prints
from ..loaders import tap
from ..opener import Opener
from ..reading import Reading
from ..rewinder import Rewinder
from ..sources.replayed import Replayed
from . import orders, reading_on, wrappers
from .dealing import Split
from .judge import Judge, SplitVerdict


class Sharer:
    """Serves one stage. Data may change from cycle to cycle, as a rollout does, so each is judged."""

    def __init__(self) -> None:
        self.judge = Judge()
        self._may_see_less: bool | None = None  # Whether a wrapper is right with only this rank's batches.
        self._has_rehearsed = self._has_dealt_inside = False

    def foresee(self, rewinder: Rewinder, ranks: Ranks) -> SplitVerdict:
        """For data with a length, before any cycle."""
        if inspection.has_numbered_batches(rewinder.data):
            return self.judge.verdict(rewinder.data, ranks)
        verdict = self._of_loaders(rewinder.loaders, ranks)
        if verdict is not None and (not verdict.split.is_ours or wrappers.are_the_same(rewinder, ranks)):
            return verdict
        are_alike = wrappers.begin_alike(rewinder, ranks)
        if are_alike is None:
            are_alike = wrappers.are_the_same(rewinder, ranks)
        are_as_long = len(set(ranks.gather(inspection.length_of(rewinder.data)))) == 1
        return SplitVerdict(Split.BATCHES if are_alike and are_as_long else Split.SCRIPT_IN_UNISON)

    def _of_loaders(self, things: list[Any], ranks: Ranks, was_shared: bool = False) -> SplitVerdict | None:
        """None unless all ranks have as many, and all have numbered batches."""
        are_numbered = all(inspection.has_numbered_batches(x) or inspection.has_sampler(x) for x in things)
        count = len(things) if are_numbered else 0
        if len(set(ranks.gather(count))) > 1 or not count:
            return None
        verdicts = [self.judge.verdict(thing, ranks, was_shared) for thing in things]
        for split in (Split.SCRIPT_IN_UNISON, Split.SCRIPT):
            if any(verdict.split is split for verdict in verdicts):
                return SplitVerdict(split)
        if len(verdicts) > 1 and any(verdict.is_in_order for verdict in verdicts):
            return SplitVerdict(Split.SCRIPT)
        return SplitVerdict(Split.BATCHES, verdicts[0].is_in_order, any(verdict.takes_integers for verdict in verdicts))

    def begin(self, opener: Opener, earlier: Split | None) -> Iterator[Any]:
        """This rank's batches. It sets ``split`` and ``is_in_order`` of the reading."""
        reading = opener.reading
        self._has_rehearsed |= earlier is Split.LOADERS  # also in the run that this one resumes
        opener.rewinder.give_back_loaders()
        self._make(opener)
        things = opener.things_in_use()
        verdict = self._of_loaders(list(things.values()), reading.ranks, earlier is not None and earlier.is_ours)
        if verdict is None:
            return _compare_first_batches(opener, earlier)
        if not verdict.split.is_ours:
            if reading.options.sharded is not False:
                return _as_the_script_has_it(opener, verdict.split)
            verdict = SplitVerdict(Split.BATCHES, takes_integers=True)
        opener.opening["drops_begun"] = True  # Each rank has shuffled its own.
        tap.drop_begun_passes(opener.rewinder)
        has_other_order = _take_order_of_rank_0(opener, things, verdict)
        reading.is_in_order = verdict.is_in_order
        _look_for_reading_on(opener)
        if inspection.has_numbered_batches(opener.rewinder.iterable):
            return _deal_batches(opener)
        if self._may_deal_inside(opener):
            if has_other_order or reading.is_in_order:
                _make_again_if_begun(opener)
            if (batches := self._deal_inside(opener)) is not None:
                return batches
        if reading.is_in_order:
            reading.is_in_order = False
            return _as_the_script_has_it(opener, Split.SCRIPT)
        return _compare_first_batches(opener, earlier)

    def _make(self, opener: Opener) -> None:
        """A loader that the data's function begins to read is dealt at once, unless there may be no second attempt."""
        reading, rewinder = opener.reading, opener.rewinder
        deals = self._may_see_less
        if deals is None:
            deals = not inspection.is_factory(rewinder.data) or wrappers.may_be_begun_twice(rewinder)
        reading.split = Split.LOADERS if deals else Split.BATCHES
        opener.make()
        if not inspection.is_factory(rewinder.data):
            return
        assert opener.taps is not None
        if any(reading.ranks.gather(opener.taps.has_dealt_one and inspection.has_numbered_batches(rewinder.iterable))):
            self._may_see_less, reading.split = False, Split.BATCHES  # What it has made of them is shared out.
            opener.make_again()

    def prepare_to_resume(self, rewinder: Rewinder, ranks: Ranks) -> None:
        """A sampler that holds an iterator can only be looked at before that has got back to its place."""
        loader = rewinder.data
        if all(ranks.gather(inspection.is_indexed_loader(loader) and _has_iterator_in_sampler(loader))):
            self.judge.verdict_on_sampler(loader, ranks)

    def resume(self, reading: Reading, place: Place) -> None:
        """No other way of sharing can be tried once an iterator that lasts has been read."""
        if "under_way" in place:
            self._may_see_less = self._has_rehearsed = self._has_dealt_inside = reading.split is Split.LOADERS

    def judge_anew(self, opener: Opener, was_split: bool) -> None:
        """For a cycle that was begun on another number of ranks. Its batches are counted, so a wrapper must see all."""
        reading, may_see_less = opener.reading, self._may_see_less
        if inspection.reads_once(opener.rewinder.data):  # There is no looking at it before it is read.
            reading.split = Split.SCRIPT_IN_UNISON if was_split else Split.BATCHES
            return
        opener.rewinder.put_back(opener.opening, reading.ranks)
        self._may_see_less = False
        self.begin(opener, earlier=None)
        self._may_see_less = may_see_less

    def _may_deal_inside(self, opener: Opener) -> bool:
        rewinder, options, ranks = opener.rewinder, opener.reading.options, opener.reading.ranks
        if self._may_see_less is False or options.is_endless or rewinder.reads_on:
            return False
        has_no_state = inspection.position_keeper(rewinder.iterable, options.reread) is None
        if not all(ranks.gather(has_no_state and wrappers.has_enough_batches(opener.reading))):
            return False
        if self._may_see_less is None:
            self._may_see_less = wrappers.can_be_tried_on_all(rewinder, ranks) and wrappers.do_the_same(rewinder, ranks)
            if self._may_see_less and not all(ranks.gather(wrappers.may_be_begun_twice(rewinder))):
                self._rehearse(opener)
        return self._may_see_less

    def _rehearse(self, opener: Opener) -> None:
        opener.reading.split = Split.LOADERS
        self._may_see_less = self._has_rehearsed = wrappers.passes_all_on(opener)
        opener.make_again()

    def _deal_inside(self, opener: Opener) -> Iterator[Any] | None:
        """So that a rank loads only its own samples. None if the wrapper must see all batches."""
        backup = None if self._has_dealt_inside else Backup(opener.rewinder.template, values=False)
        first = _First(opener, nullcontext())
        reads_loaders, is_plain, has_failed = self._judge_first_batch(opener, first)
        reads_on = not self._has_dealt_inside and _is_seen_to_read_on(opener, first)
        may_deal = reads_loaders and not reads_on
        if has_failed or (may_deal and is_plain):
            self._has_dealt_inside = True
            return first.batches
        if backup is not None:  # The wrapper may have made an iterator for all its cycles.
            _make_as_it_was(opener, backup)
        if may_deal:
            self._rehearse(opener)
        else:
            self._may_see_less = False
        self._has_dealt_inside = bool(self._may_see_less)
        return opener.begin() if self._may_see_less else None

    def _judge_first_batch(self, opener: Opener, first: "_First") -> tuple[bool, bool, bool]:
        """Whether the wrapper reads loaders on all ranks, whether it needs no rehearsal, and whether any has failed."""
        source = opener.source
        assert isinstance(source, Replayed)
        goes_on = self._has_dealt_inside and bool(opener.rewinder.leftovers.iterators())  # with what it has read ahead
        is_known = goes_on or self._has_rehearsed or not first.batch
        is_plain = is_known or wrappers.counts_nothing(source, first.batch[0])
        reads_loaders = goes_on or source.taps.has_opened_one or source.taps.leaves_this_rank_nothing
        outcomes = opener.reading.ranks.gather((reads_loaders, is_plain, first.error is not None))
        read_loaders, are_plain, have_failed = zip(*outcomes, strict=True)
        return all(read_loaders), all(are_plain), any(have_failed)


class _First:
    """A cycle that has been read up to its first batch. An error waits until that is asked for: all ranks go on."""

    def __init__(self, opener: Opener, inside: AbstractContextManager[None]) -> None:
        self.batch: list[Any] = []
        self.error: Exception | None = None
        self.is_alike: bool | None = None  # on all ranks, once they have compared
        self._rest: Iterator[Any] = iter(())
        try:
            with inside:
                self._rest = opener.begin()
                self.batch = list(itertools.islice(self._rest, 1))
        except Exception as error:
            self.error = error

    @property
    def batches(self) -> Iterator[Any]:
        return itertools.chain(self._give(), self._rest)

    def _give(self) -> Iterator[Any]:
        if self.error is not None:
            raise self.error
        while self.batch:
            yield self.batch.pop()


def _may_read_on(opener: Opener) -> bool:
    """Whether that is yet to be found out."""
    if opener.rewinder.reads_on is not None:
        return False
    return all(opener.reading.ranks.gather(any(map(inspection.loads_with_own_code, opener.rewinder.loaders_in_use()))))


def _look_for_reading_on(opener: Opener) -> None:
    rewinder = opener.rewinder
    if _may_read_on(opener):
        is_sure_of_another = inspection.has_numbered_batches(rewinder.iterable) or wrappers.may_be_begun_twice(rewinder)
        rewinder.reads_on = reading_on.before_loading(
            rewinder.loaders_in_use(), opener.reading.ranks, has_one_attempt=not is_sure_of_another
        )


def _is_seen_to_read_on(opener: Opener, first: _First) -> bool:
    rewinder = opener.rewinder
    if _may_read_on(opener):
        loaders, ranks = rewinder.loaders_in_use(), opener.reading.ranks
        rewinder.reads_on = reading_on.after_first_batch(loaders, ranks, first.batch, rewinder.is_changed_by_loading)
    return bool(rewinder.reads_on)


def _deal_batches(opener: Opener) -> Iterator[Any]:
    """Of data whose batches have numbers."""
    opener.reading.split = Split.BATCHES
    if _may_read_on(opener):
        backup = Backup(opener.rewinder.template, values=False)
        first = _First(opener, nullcontext())
        if not _is_seen_to_read_on(opener, first):
            return first.batches
        _make_as_it_was(opener, backup)
    return opener.own_part(opener.begin())


def _make_as_it_was(opener: Opener, backup: Backup) -> None:
    opener.give_up()
    backup.put_back()
    opener.make_again()


def _has_iterator_in_sampler(loader: Any) -> bool:
    near = nearby.things_near(inspection.index_sampler(loader), but=[loader.dataset])
    return any(map(inspection.reads_once, near.values()))


def _as_the_script_has_it(opener: Opener, split: Split) -> Iterator[Any]:
    opener.reading.split = split
    _make_again_if_begun(opener)
    if split is Split.SCRIPT:
        _agree_on_random_numbers(opener.reading.ranks)
        return opener.begin()
    return _first_in_unison(opener).batches


def _first_in_unison(opener: Opener) -> _First:
    first = _First(opener, opener.in_unison())
    _agree_on_random_numbers(opener.reading.ranks)
    return first


def _agree_on_random_numbers(ranks: Ranks) -> None:
    """Ranks that have read different things have drawn different amounts."""
    ranks.shared_random = ranks.first(ranks.shared_random)


def _make_again_if_begun(opener: Opener) -> None:
    """A pass that the data's function has begun may stay if it has all batches, in the right order."""
    taps = opener.taps
    assert taps is not None
    if taps.has_dealt_one or (taps.has_opened_one and "order" in opener.opening) or opener.source is not None:
        opener.make_again()
    else:
        taps.follow_reading()


def _take_order_of_rank_0(opener: Opener, things: dict[str, Any], verdict: SplitVerdict) -> bool:
    """Returns whether that has changed anything on any rank."""
    ranks = opener.reading.ranks
    own = {name: orders.state_of(thing, verdict.takes_integers) for name, thing in things.items()}
    if len(set(ranks.gather(digest(own)))) == 1:
        return False
    opener.opening["order"] = ranks.first(own)
    orders.put(opener.opening["order"], things)
    return True


def _compare_first_batches(opener: Opener, earlier: Split | None) -> Iterator[Any]:
    """For a stream, which each rank reads whole. One that has been seen to be the script's to split stays so."""
    reading = opener.reading
    may_share = earlier is not Split.SCRIPT_IN_UNISON or reading.options.sharded is False
    reading.split = Split.BATCHES if may_share else Split.SCRIPT_IN_UNISON
    _make_again_if_begun(opener)
    if not may_share:
        return _first_in_unison(opener).batches
    generators = Draws(opener.rewinder.generators())
    own = generators.capture()
    first = _first_in_unison(opener)
    if not _are_alike(first, opener) and (of_rank_0 := _generators_of_rank_0(opener, generators, own)):
        opener.opening["stream"] = of_rank_0
        first = _first_again(opener, generators, own)
    if _are_alike(first, opener) or reading.options.sharded is False:
        return opener.own_part(first.batches)
    reading.split = Split.SCRIPT_IN_UNISON
    opener.common_seeds.end()
    has_seeds_of_ours = any(reading.ranks.gather(opener.common_seeds.has_given_one))
    has_other_generators = bool(opener.opening.pop("stream", None))
    if (has_seeds_of_ours or has_other_generators) and not inspection.reads_once(opener.rewinder.data):
        first = _first_again(opener, generators, own)
    return first.batches


def _are_alike(first: _First, opener: Opener) -> bool:
    """After an error nothing is known, and the cycle will begin again."""
    if first.is_alike is None:
        length = inspection.length_of(opener.rewinder.iterable)
        prints = opener.reading.ranks.gather(None if first.error else (length, list(map(whole_prints, first.batch))))
        first.is_alike = None in prints or all(own == prints[0] for own in prints)
    return first.is_alike


def _generators_of_rank_0(opener: Opener, generators: Draws, before: dict[str, Any]) -> dict[str, Any]:
    """The states of the stream's own, if the ranks have other ones: of those that its first batch has drawn from.

    If there are none such, it may draw from copies, as Hugging Face's streams and all workers do.
    """
    if inspection.reads_once(opener.rewinder.data):
        return {}
    ranks, after = opener.reading.ranks, generators.capture()
    held = {name: before[name] for name in generators.own}
    drawn = {name: state for name, state in held.items() if not randomness.same(state, after[name])}
    for states in (drawn, held):
        if len(set(ranks.gather(digest(states)))) > 1:
            return ranks.first(states)
    return {}


def _first_again(opener: Opener, generators: Draws, states: dict[str, Any]) -> _First:
    generators.restore(states)
    opener.make_again()
    return _first_in_unison(opener)

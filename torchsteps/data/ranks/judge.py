"""Whether the ranks have the same list, ``Batches`` or map-style loader, so that it is for us to share it out."""

import math
import operator
import weakref
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, RandomSampler, SequentialSampler

from ...ranks.group import Ranks
from ...state.digest import digest
from .. import contents, fingerprints, inspection
from . import orders, padding, probes
from .dealing import Split


class SplitVerdict(NamedTuple):
    split: Split
    is_in_order: bool = False  # The script's sampler only splits the dataset, and we can do that with no padding.
    takes_integers: bool = False  # The samplers differ only in a seed.


class Judge:
    """Serves one stage. All ranks must ask the same of it, at the same time.

    Attributes:
        may_reorder: For a stage that does not train, whether a pass takes all batches. None if it trains.
    """

    def __init__(self) -> None:
        self.may_reorder: bool | None = None
        self._batches: list[Any] = []  # some of a list's, in the last cycle
        self._of_samplers = weakref.WeakKeyDictionary[DataLoader[Any], SplitVerdict]()
        self._of_samples = weakref.WeakKeyDictionary[DataLoader[Any], bool]()

    def __reduce__(self) -> Any:
        return Judge, ()

    def verdict(self, thing: Any, ranks: Ranks, was_shared: bool = False) -> SplitVerdict:
        """``was_shared``: in the last cycle. Each rank has then left its traces in other samples."""
        if not self._has_same_samples(thing, ranks, was_shared):
            return SplitVerdict(Split.SCRIPT)
        if not isinstance(thing, DataLoader):
            return SplitVerdict(Split.BATCHES)
        return self.verdict_on_sampler(thing, ranks)

    def verdict_on_sampler(self, loader: DataLoader[Any], ranks: Ranks) -> SplitVerdict:
        if loader not in self._of_samplers:
            self._of_samplers[loader] = self._judge_sampler(loader, ranks)
        return self._of_samplers[loader]

    def _has_same_samples(self, thing: Any, ranks: Ranks, was_shared: bool) -> bool:
        is_loader, held = isinstance(thing, DataLoader), self._held_by(thing, was_shared)
        samples, prints, may_ask = zip(*ranks.gather((inspection.samples_of(thing), *held)), strict=True)
        if len(set(samples)) > 1:
            return False
        if len(set(prints)) == 1 and not any(may_ask):
            return True
        if is_loader and thing not in self._of_samples:
            self._of_samples[thing] = _loads_the_same(thing, ranks)
        return is_loader and (self._of_samples[thing] or (was_shared and _differ_only_by_loading(thing, ranks)))

    def _held_by(self, thing: Any, was_shared: bool) -> tuple[int, bool]:
        """A step may write into the batches of a list, and loading may fill a cache. New samples count."""
        if inspection.is_sequence(thing):
            earlier, self._batches = self._batches, probes.some_of(thing)
            if was_shared and all(map(operator.is_, earlier, self._batches)):
                return len(thing), False
        elif was_shared and isinstance(thing, DataLoader):
            return fingerprints.digest([contents.contents_of(contents.parts_with_samples(thing, []))]), False
        return probes.holdings(thing)

    def _judge_sampler(self, loader: DataLoader[Any], ranks: Ranks) -> SplitVerdict:
        sampler = padding.sampler_of(loader)
        is_plain = type(sampler) in (SequentialSampler, RandomSampler)
        if all(ranks.gather(is_plain)) and len(set(ranks.gather((len(loader), loader.batch_size)))) == 1:
            return SplitVerdict(Split.BATCHES)
        are_same, has_drawn = _gives_the_same_keys(loader, ranks)
        if are_same and len(set(ranks.gather(digest(orders.integers_of(loader))))) == 1:
            return SplitVerdict(Split.BATCHES)
        indices = probes.all_indices(loader, inspection.index_sampler(loader) if sampler is None else sampler)
        if are_same and not all(ranks.gather(_is_one_share(indices, loader, ranks))):
            return SplitVerdict(Split.BATCHES)
        if are_same:  # Each knows its rank, and has them all repeat the same samples, to augment them in other ways.
            return SplitVerdict(Split.SCRIPT_IN_UNISON if has_drawn else Split.SCRIPT)
        return self._judge_other_keys(loader, indices, has_drawn, ranks)

    def _judge_other_keys(self, loader: DataLoader[Any], indices: Any, has_drawn: bool, ranks: Ranks) -> SplitVerdict:
        sampler = padding.sampler_of(loader)
        sets = ranks.gather(None if indices is None else digest(indices.sort().values))
        if None not in sets and len(set(sets)) == 1 and _agree_with_one_seed(loader, ranks):
            return SplitVerdict(Split.BATCHES, takes_integers=True)
        if None not in sets and self.may_reorder is not None and all(ranks.gather(sampler is not None)):
            if padding.only_splits(ranks.gather(indices), inspection.samples_of(loader), self.may_reorder):  # type: ignore[arg-type]
                return SplitVerdict(Split.BATCHES, is_in_order=True)
        return SplitVerdict(Split.SCRIPT_IN_UNISON if has_drawn else Split.SCRIPT)


def _is_one_share(indices: Any, loader: DataLoader[Any], ranks: Ranks) -> bool:
    samples = inspection.samples_of(loader)
    return indices is not None and samples is not None and len(indices) <= math.ceil(samples / ranks.size)


def _gives_the_same_keys(loader: DataLoader[Any], ranks: Ranks) -> tuple[bool, bool]:
    """And whether a sampler draws from the global generators, which the script may count on to be the same."""
    keys, has_drawn = probes.first_keys(loader)
    prints, drawn = zip(*ranks.gather(((inspection.length_of(loader), digest(keys)), has_drawn)), strict=True)
    return len(set(prints)) == 1, any(drawn)


def _agree_with_one_seed(loader: DataLoader[Any], ranks: Ranks) -> bool:
    own = orders.state_of(loader, with_integers=True)
    orders.put_into(loader, ranks.first(own))
    are_same, _ = _gives_the_same_keys(loader, ranks)
    orders.put_into(loader, own)
    return are_same


def _differ_only_by_loading(loader: DataLoader[Any], ranks: Ranks) -> bool:
    """Each rank has cached other samples, and a mosaic mixes those into any batch."""
    parts = contents.parts_with_samples(loader, [])
    changed = tuple(name for own in ranks.gather(probes.changed_by_loading(loader, parts)) for name in own)
    others = {name: x for name, x in contents.contents_of(parts).items() if not f"{name}.".startswith(changed)}
    return bool(changed) and len(set(ranks.gather(fingerprints.digest([others])))) == 1


def _try_loading(loader: DataLoader[Any], key: Any, times: int) -> list[list[int]]:
    """Empty if that fails: a signal may have killed the worker, or only another rank may have the sample's file."""
    try:
        return probes.prints_of_batch(loader, key, times)
    except Exception:
        return []


def _loads_the_same(loader: DataLoader[Any], ranks: Ranks) -> bool:
    """Parts of a batch that differ from load to load, as with a hidden generator, say nothing."""
    keys = ranks.first(probes.first_keys(loader)[0][:1])
    if not keys:
        return True
    first = ranks.gather(_try_loading(loader, keys[0], times=1))
    if all(prints and prints == first[0] for prints in first):
        return True
    again = ranks.gather(_try_loading(loader, keys[0], times=3)[1:])  # The first may have made generators.
    if not all(again):
        return False
    if len({len(prints) for pair in again for prints in pair}) > 1:
        return not all(one == other for one, other in again)
    parts = zip(*(zip(*pair, strict=True) for pair in again), strict=True)
    return all(len(set(part)) == 1 or any(one != other for one, other in part) for part in parts)

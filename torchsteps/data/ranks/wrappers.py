"""Whether a wrapper around map-style loaders is right if it gets only its rank's batches. All ranks must ask."""

from collections.abc import Iterator
from typing import Any

from ...ranks.group import Ranks
from .. import inspection, nearby
from ..loaders.rehearsal import Rehearsal
from ..loaders.taps import Tap
from ..opener import Opener
from ..rewinder import Rewinder
from ..sources.replayed import Replayed
from . import probes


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
    of_all = Rehearsal(reading, [Ranks(rank, ranks.size) for rank in range(ranks.size)])
    whole, own = of_all.count_batches(most), Rehearsal(reading, [ranks]).count_batches(most)
    wholes, owns = zip(*ranks.gather((whole if of_all.has_read_one_whole else None, own)), strict=True)
    if None in wholes or None in owns:
        return False
    return set(wholes) in ({most}, {sum(owns)})

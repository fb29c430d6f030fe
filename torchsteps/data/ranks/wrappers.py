"""Whether a wrapper around map-style loaders is right if it gets only its rank's batches. All ranks must ask."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from torch.utils.data import DataLoader

from ...ranks.group import Ranks
from ...state import kinds
from ...support import torch_private
from .. import inspection, nearby
from ..loaders import laps
from ..loaders.rehearsal import Rehearsal
from ..loaders.tap import Tap
from ..open_files import is_being_read
from ..opener import Opener
from ..reading import Reading
from ..rewinder import Rewinder
from ..sources.replayed import Replayed
from . import out_of_reach, probes


def are_the_same(rewinder: Rewinder, ranks: Ranks) -> bool:
    """Whether those of the ranks hold the same values, and cannot ask for the rank."""
    held = ranks.gather(probes.holdings_of_wrapper([rewinder.template, rewinder.iterable], rewinder.loaders_in_use()))
    return all(own == (held[0][0], False) for own in held)


def do_the_same(rewinder: Rewinder, ranks: Ranks) -> bool:
    """One may take its rank's part of each batch. Another only holds its rank's device."""
    return are_the_same(rewinder, ranks) or bool(begin_alike(rewinder, ranks))


def begin_alike(rewinder: Rewinder, ranks: Ranks) -> bool | None:
    """Whether the data of all ranks has the same first batch. None if that cannot be tried."""
    prints = None
    has_no_queues = not rewinder.leftovers.queues or (rewinder.loaders and out_of_reach.can_have_other_queues(rewinder))
    if has_no_queues and not rewinder.files.untold():
        with suppress(Exception), out_of_reach.data_for_a_trial(rewinder) as data:  # The run will meet it again.
            prints = probes.prints_of_first_batch(data)
    of_all = ranks.gather(prints)
    return None if None in of_all else all(own == prints for own in of_all)


def can_be_tried_on_all(rewinder: Rewinder, ranks: Ranks) -> bool:
    return all(ranks.gather(_can_be_tried(rewinder)))


def may_be_begun_twice(rewinder: Rewinder) -> bool:
    """Whether a real attempt would use up nothing that it holds. This rank may ask by itself."""
    leftovers = rewinder.leftovers
    if inspection.reads_once(rewinder.data) or leftovers.queues or leftovers.was_begun:
        return False
    return _can_be_tried(rewinder)


def _can_be_tried(rewinder: Rewinder) -> bool:
    """A trial would use up an iterator that it holds, unless that is out of reach, or one of ours for this stage."""
    hidden = [iterator for _, _, iterator in rewinder.leftovers.iterators()]
    held = filter(_hides_its_place, nearby.things_near(rewinder.template, but=hidden).values())
    are_ours = all(x.may_serve(rewinder) if isinstance(x, Tap) else id(x) in map(id, hidden) for x in held)
    return are_ours and not rewinder.files.untold() and out_of_reach.can_have_other_queues(rewinder)


def _hides_its_place(thing: Any) -> bool:
    """An iterator of the script's own class has it in attributes, which a trial puts back."""
    if not inspection.reads_once(thing) or is_being_read(thing):
        return False
    return isinstance(thing, Tap) or torch_private.is_of_a_loader(thing) or not kinds.attributes(thing)


def _has_other_length(rewinder: Rewinder) -> bool:
    lengths = map(inspection.length_of, rewinder.loaders_in_use())
    return inspection.length_of(rewinder.iterable) not in (None, *lengths)


def has_enough_batches(reading: Reading) -> bool:
    """One with no length may go round its loader, and would wait for ever on a rank that gets nothing from it."""
    if reading.is_in_order or inspection.length_of(reading.rewinder.iterable) is not None:
        return True
    lengths = map(inspection.length_of, reading.rewinder.loaders_in_use())
    return all(length is None or length >= reading.ranks.size for length in lengths)


def counts_nothing(source: Replayed, first_batch: Any) -> bool:
    """Then it cannot pick batches by their place, or end after a number of its own."""
    rewinder, memory = source.reading.rewinder, source.memory_after(first_batch)
    if _has_other_length(rewinder) or memory.has_place or memory.numbers or not memory.is_complete:
        return False
    around = nearby.things_around(rewinder.iterable, probes.parts_inside(rewinder.loaders_in_use()))
    return not any(_is_wrapper_with_a_number(thing) for thing in around if not isinstance(thing, Tap))


def _is_wrapper_with_a_number(wrapper: Any) -> bool:
    if not issubclass(type(wrapper), Iterable):
        return False
    of_torch = vars(DataLoader[Any]([])) if issubclass(type(wrapper), DataLoader) else {}  # type: ignore[arg-type]
    return any(type(value) is int and name not in of_torch for name, value in kinds.attributes(wrapper).items())


def passes_all_on(opener: Opener) -> bool:
    """Whether a wrapper that counts gives a batch for each that it gets, on one rank as on all. It ends the attempt."""
    reading, ranks, taps = opener.reading, opener.reading.ranks, opener.taps
    assert taps is not None
    lengths = [inspection.length_of(taps.as_read(loader)) for loader in opener.rewinder.loaders_in_use()]
    is_in_a_row = laps.reads_in_a_row(opener.rewinder.iterable, opener.rewinder.loaders_in_use())
    lengths_it_may_have = [sum(filter(None, lengths))] if is_in_a_row else lengths
    has_other_length = _has_other_length(opener.rewinder)
    opener.give_up()
    if not (can_be_tried_on_all(opener.rewinder, ranks) and all(ranks.gather(all(lengths)))):
        return False
    most = sum(filter(None, lengths)) + 2  # into the second lap
    of_all = Rehearsal(reading, [Ranks(rank, ranks.size) for rank in range(ranks.size)])
    whole = of_all.count_batches(most)
    own = Rehearsal(reading, [ranks], of_all.examples).count_batches(most)
    wholes, owns = zip(*ranks.gather((whole if of_all.has_read_one_whole else None, own)), strict=True)
    if None in wholes or None in owns or any(ranks.gather(opener.rewinder.leftovers.was_asked_for)):
        return False
    if any(ranks.gather(has_other_length and whole not in lengths_it_may_have)):
        return False
    return set(wholes) in ({most}, {sum(owns)})

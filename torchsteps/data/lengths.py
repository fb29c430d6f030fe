"""How many turns a cycle has on each rank."""

from typing import NamedTuple

from ..ranks.group import Ranks
from ..support.errors import warn
from . import inspection
from .ranks import padding
from .ranks.dealing import Split
from .ranks.judge import SplitVerdict
from .rewinder import Rewinder


class Lengths(NamedTuple):
    length: int | None  # turns
    last_of_data: int | None  # the turn in which this rank gets the data's last batch, or 0 if it never does
    even_turns: int  # those in which every rank is known to get a full batch


def measure(
    rewinder: Rewinder,
    verdict: SplitVerdict,
    ranks: Ranks,
    limit: int | None,
    without: int = 0,
    stage: str | None = None,
) -> Lengths:
    """All ranks must ask. With the name of the stage, it warns of data that is shared out and cannot be the same.

    Args:
        without: The batches that are not counted, as they were read on another number of ranks.
    """
    share = ranks if verdict.split.is_ours else Ranks()
    whole, drops = _batches_in(rewinder, verdict)
    turns = None
    if whole is not None:
        turns = max(0, whole - without + (0 if drops else share.size - 1)) // share.size
        if limit:
            turns = min(turns, turns_allowed(limit, share.size, without))
    is_sure = ranks.size == 1 or _has_true_length(rewinder)
    of_all, wholes, are_sure = zip(*ranks.gather((turns, whole, is_sure)), strict=True)
    if stage and share.size > 1 and len(set(wholes)) > 1 and ranks.rank == 0:
        warn(
            f"The ranks share out the data of stage {stage!r}, but it has {list(wholes)} batches on them, so some "
            "are never seen. If each rank has its own data, leave out sharded=False."
        )
    if None in of_all or whole is None:
        return Lengths(None, None, 0)
    turn, rank = divmod(whole - without - 1, share.size)
    even_turns = min(of_all) - 1 if all(are_sure) else 0
    return Lengths(max(of_all), turn + 1 if rank == share.rank else 0, even_turns)


def _has_true_length(rewinder: Rewinder) -> bool:
    """That of a stream may be an estimate, and a wrapper may count its samples."""
    data = rewinder.iterable
    if inspection.has_numbered_batches(data):
        return True
    loaders = filter(inspection.has_sampler, rewinder.loaders_in_use())
    return inspection.length_of(data) in map(inspection.length_of, loaders)


def _batches_in(rewinder: Rewinder, verdict: SplitVerdict) -> tuple[int | None, bool]:
    """How many there are before they are dealt, and whether a last round with too few is left out."""
    data = rewinder.iterable
    length = inspection.length_of(data)
    if length is not None and verdict.split is Split.LOADERS:
        data = rewinder.loaders_in_use()[0]
    if length is not None and verdict.is_in_order and inspection.has_sampler(data):
        data = padding.in_order(data)
        length = len(data)
    return length, inspection.drops_last(data)


def turns_allowed(limit: int, sharers: int, without: int) -> int:
    return max(0, limit - without // sharers)

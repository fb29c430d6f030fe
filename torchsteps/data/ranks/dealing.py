"""Giving each rank its turn of batches that all ranks see."""

import copy
import enum
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from ...integrations.numpy import is_array
from ...ranks.group import Ranks
from ...support.containers import going_on, map_leaves, named_items


class Split(enum.StrEnum):
    """Who gives each rank its part of a cycle. The values are stored."""

    SCRIPT = "script"  # or nobody, in one process
    SCRIPT_IN_UNISON = "script, in unison"  # The first batch is read under the random numbers that all ranks have.
    BATCHES = "batches"  # We do.
    LOADERS = "loaders"  # We do, in the loaders that the data reads.

    @property
    def is_ours(self) -> bool:
        return self in (Split.BATCHES, Split.LOADERS)


def dealt(items: Iterator[Any], ranks: Ranks, drop_last: bool) -> Iterator[Any]:
    """This rank's item of each round. Together the ranks have what one process has with a batch that much larger."""
    if ranks.size == 1:
        return items
    rounds = iter(lambda: list(itertools.islice(items, ranks.size)), [])
    return (hand[ranks.rank] for hand in rounds if len(hand) > (ranks.size - 1 if drop_last else ranks.rank))


def own_kept_apart(batches: Iterator[Any], ranks: Ranks) -> Iterator[Any]:
    """For :func:`dealt`, which reads the rest of a round first. A stream may fill the same tensors for each batch."""
    if ranks.rank == ranks.size - 1:
        return batches
    return (copy_of(batch) if number % ranks.size == ranks.rank else batch for number, batch in enumerate(batches))


def copy_of(batch: Any) -> Any:
    copied = map_leaves(_copy_of_leaf, batch)
    return copy.copy(batch) if copied is batch and named_items(batch) is not None else copied


def _copy_of_leaf(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.clone()
    return leaf.copy() if is_array(leaf) else leaf


def own_count(items: int, ranks: Ranks, drop_last: bool) -> int:
    """How many of so many items :func:`dealt` gives."""
    rounds, rest = divmod(items, ranks.size)
    return rounds + (not drop_last and ranks.rank < rest)


def each_inside(items: Iterator[Any], context: Callable[[], AbstractContextManager[None]]) -> Iterator[Any]:
    """``items``, each read inside a new context."""
    items = going_on(items)

    def one() -> list[Any]:
        with context():
            return list(itertools.islice(items, 1))

    return itertools.chain.from_iterable(iter(one, []))

"""Giving each rank its turn of batches that all ranks see."""

import enum
import itertools
from collections.abc import Iterator
from typing import Any

from ...ranks.group import Ranks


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


def in_unison(items: Iterator[Any], ranks: Ranks) -> Iterator[Any]:
    """``items``, each read under the random numbers that all ranks have."""

    def one() -> list[Any]:
        with ranks.in_unison():
            return list(itertools.islice(items, 1))

    return itertools.chain.from_iterable(iter(one, []))

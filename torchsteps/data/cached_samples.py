"""A map-style dataset may keep its latest samples and a list of their indices, as for a mosaic.

A checkpoint holds only the list. Loading those indices makes both again.
"""

import collections
from contextlib import suppress
from typing import Any

from ..state import kinds
from ..state.undo import Backup
from ..support import randomness
from . import nearby

_SEEDS = 16


class CachedSamples:
    """Looks after the short lists of integers that the datasets hold before the run loads anything.

    Attributes:
        are_stale: Whether the lists have been given values that the caches may not follow.
    """

    def __init__(self, datasets: list[Any]) -> None:
        self.are_stale = False
        self._lists = [
            (dataset, name, _indices_in(dataset, name))
            for dataset in datasets
            for name, value in kinds.attributes(dataset).items()
            if _has_indices(value, most=nearby.LONG)
        ]

    def __bool__(self) -> bool:
        return bool(self._lists)

    def indices(self) -> list[list[int]]:
        """An empty list for one that is as it began, or holds other things."""
        found = [(_indices_in(dataset, name), first) for dataset, name, first in self._lists]
        return [[] if now == first else now for now, first in found]

    def fill(self, wanted: list[list[int]]) -> bool:
        """They must be as they began. Returns whether loading has brought some list to hold its indices."""
        self.are_stale = False
        filled = [_fill(dataset, name, own) for (dataset, name, _), own in zip(self._lists, wanted, strict=True) if own]
        return any(filled)


def _fill(dataset: Any, name: str, indices: list[int]) -> bool:
    """A load may bring others along by chance, as for a mixup. So seeds are tried until one does not."""
    for seed in range(_SEEDS):
        backup, expected = Backup(dataset, values=False), {*indices, *_indices_in(dataset, name)}
        for index in indices:
            with randomness.seeded(seed), suppress(Exception):  # The numbers may be no indices.
                dataset[index]
            if index not in (found := set(_indices_in(dataset, name))) or not found <= expected:
                break
        if found == set(indices):
            return True
        backup.put_back()
        if found <= expected:
            break
    return False


def _has_indices(items: Any, most: float = float("inf")) -> bool:
    if type(items) not in (list, collections.deque) or len(items) > most:
        return False
    return all(hasattr(type(item), "__index__") and not getattr(item, "ndim", 0) for item in items)


def _indices_in(dataset: Any, name: str) -> list[int]:
    items: Any = kinds.attributes(dataset).get(name)
    return list(map(int, items)) if _has_indices(items) else []

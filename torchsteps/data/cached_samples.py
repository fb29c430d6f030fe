"""A map-style dataset may keep its latest samples and a list of their indices, as for a mosaic.

A checkpoint holds only the list. Loading those indices makes both again.
"""

import collections
from contextlib import suppress
from typing import Any

from ..state import kinds
from ..state.undo import Backup
from ..support import randomness

_SEEDS = 16


class CachedSamples:
    """Looks after the lists that the datasets have left empty before any load.

    Attributes:
        are_stale: Whether the lists have been given values that the caches may not follow.
    """

    def __init__(self, datasets: list[Any]) -> None:
        self.are_stale = False
        self._lists = [
            (dataset, name)
            for dataset in datasets
            for name, value in kinds.attributes(dataset).items()
            if type(value) in (list, collections.deque) and not value
        ]

    def __bool__(self) -> bool:
        return bool(self._lists)

    def indices(self) -> list[list[Any]]:
        """An empty list for one that holds other things."""
        return [_indices_in(dataset, name) for dataset, name in self._lists]

    def fill(self, wanted: list[list[Any]]) -> bool:
        """They must be as before any load. Returns whether loading has made the lists so, and one is not empty."""
        self.are_stale = False
        for (dataset, name), indices in zip(self._lists, wanted, strict=True):
            if indices and not _indices_in(dataset, name):
                _fill(dataset, name, indices)
        return any(wanted) and self.indices() == wanted


def _fill(dataset: Any, name: str, indices: list[Any]) -> None:
    """A load may bring others along by chance, as for a mixup. So seeds are tried until one does not."""
    for seed in range(_SEEDS):
        backup = Backup(dataset, values=False)
        for count, index in enumerate(indices, 1):
            with randomness.seeded(seed), suppress(Exception):  # The numbers may be no indices.
                dataset[index]
            if (found := _indices_in(dataset, name)) != indices[:count]:
                break
        else:
            return
        backup.put_back()
        if len(found) <= count:
            return


def _indices_in(dataset: Any, name: str) -> list[Any]:
    items = kinds.attributes(dataset).get(name)
    if not isinstance(items, (list, collections.deque)):
        return []
    return (
        list(items) if all(hasattr(type(item), "__index__") and not getattr(item, "ndim", 0) for item in items) else []
    )

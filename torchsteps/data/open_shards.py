"""A map-style dataset may keep the shard of its latest sample open, and note which that is.

No checkpoint holds an open shard, so the note must stay with the one that this process has.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ..state.kind_bases import Container, Leaf
from ..state.nodes import Change
from ..state.undo import Backup
from .small_values import can_be_carried


class OpenShards:
    """Making it loads two or three samples of each dataset, which also sets that up.

    What goes with a shard is what changes between its last sample and its first, but not if the first is loaded again.
    """

    def __init__(self, datasets: list[Any]) -> None:
        self.has_loaded = False
        self._places = [(x, places) for x in datasets if (places := self._places_of_shard(x))]

    def _places_of_shard(self, dataset: Any) -> set[tuple[int, Any]]:
        self._load(dataset, len(dataset) - 1)
        changes = self._load(dataset, 0)
        if not _all_can_be_carried(changes):
            of_any_load = set(map(_place_of, self._load(dataset, 0)))
            changes = [change for change in changes if _place_of(change) not in of_any_load]
        return set() if _all_can_be_carried(changes) else set(map(_place_of, changes))

    def _load(self, dataset: Any, index: int) -> list[Change]:
        backup = Backup(dataset, values=False)
        with suppress(Exception):  # Its keys may be no numbers.
            dataset[index]
            self.has_loaded = True
        return _changes_since(backup)

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Around putting saved values into the datasets."""
        backups = [(Backup(dataset, values=False), places) for dataset, places in self._places]
        yield
        for backup, places in backups:
            for change in _changes_since(backup):
                if _place_of(change) in places:
                    change.undo()


def _all_can_be_carried(changes: list[Change]) -> bool:
    return all(can_be_carried(change.value) for change in changes)


def _changes_since(backup: Backup) -> list[Change]:
    return list(backup.changes(side for side in backup.sides if not isinstance(side.kind, Leaf)))


def _place_of(change: Change) -> tuple[int, Any]:
    return id(change.side.thing), None if isinstance(change.side.kind, Container) else change.key

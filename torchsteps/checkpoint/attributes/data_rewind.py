"""The attributes of one stage's data, which go back to the start of a cycle to read it again."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from ...state import kinds
from ...state.kind_bases import Container, Leaf
from ...state.nodes import Change, Side
from ...state.undo import undo
from ...storage.saved_devices import Devices
from .load_changes import LoadPlan
from .run_snapshot import RunSnapshot
from .save_changes import Saving
from .when_changed import WhenChanged, is_set_up


class DataRewind:
    """``snapshot_now`` takes a new snapshot of the whole pipe."""

    def __init__(
        self,
        group: str,
        snapshot: RunSnapshot,
        when: WhenChanged,
        named: Mapping[str, Any],
        devices: Devices,
        snapshot_now: Callable[[], RunSnapshot],
    ) -> None:
        self._group, self._snapshot, self._when = group, snapshot, when
        self._named, self._devices, self._snapshot_now = named, devices, snapshot_now

    def _changes(self) -> list[Change]:
        own = [side for side in self._snapshot.sides if side.node.group == self._group]
        return list(self._snapshot.wanted_changes(own))

    def _save(self) -> Saving:
        saving = Saving(self._snapshot, self._when, self._named)
        saving.add(self._changes())
        return saving

    def capture(self) -> Any:
        return self._save().result()

    def restore(self, pack: Any) -> None:
        """What cannot be saved stays as it is, as no pack could bring it back."""
        plan = LoadPlan(pack, self._snapshot, self._named, self._devices)
        undo(self._save().changes, self._snapshot.modules)
        plan.apply(self._when)

    def _changes_in_datasets(self) -> list[Change]:
        return [x for x in self._changes() if _is_in_a_dataset(x) and not isinstance(x.side.kind, Leaf)]

    def saves_datasets_in_part(self) -> bool:
        """Whether some of what has changed in them is saved, and some is not."""
        changes = self._changes_in_datasets()
        if len(changes) < 2:
            return False
        saved = self._saved_places()
        return len({(change.side, change.key) in saved for change in changes}) == 2

    def undo_loading(self) -> None:
        """Make the datasets as the script made them. What cannot be saved stays, unless loading makes it again."""
        saved = self._saved_places()
        changes = [x for x in self._changes_in_datasets() if (x.side, x.key) in saved or self._when.is_by_loading(x)]
        undo(changes, self._snapshot.modules)

    def _saved_places(self) -> set[tuple[Side, Any]]:
        return {(change.side, change.key) for change in self._save().changes}

    def watch_loads(self, batches: Iterator[Any]) -> Iterator[Any]:
        return self._when.watch_loads(self._group, batches)

    def setting_up(self) -> AbstractContextManager[None]:
        return self._when.setting_up(self._group)

    @contextmanager
    def others_kept(self) -> Iterator[None]:
        """What reading does to the rest of the pipe, the saved run has already had done."""
        now = self._snapshot_now()
        try:
            with now.watching_imports():
                yield
        finally:
            others = [side for side in now.sides if side.node.group is None]
            undo([x for x in now.wanted_changes(others) if not _may_be_in_use(x, now)], now.modules)


def _is_in_a_dataset(change: Change) -> bool:
    """Or in one of its readers and transforms."""
    return any(node.holds_samples for node in (change.side.node.root, *change.side.node.path()))


def _may_be_in_use(change: Change, snapshot: RunSnapshot) -> bool:
    """The data may go on using an object that it has just made."""
    if isinstance(change.side.kind, (Container, Leaf)):
        return is_set_up(change.value, snapshot)
    return type(change.value) not in kinds.ATOMS

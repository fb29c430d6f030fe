"""Removing the checkpoints that are no longer needed, and nothing else."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...engine.context.active_run import REACH
from ...storage.file_names import serial_of
from ...storage.store import Damaged, Saved, Store
from ...support.errors import CheckpointError

_SCAN_SHARE = 50  # A folder with n checkpoints is read again at every (n / 50)th prune, so a save does not slow down.

Watched = tuple[str, str, int]  # as `Manifest.watched`


class _Kept(NamedTuple):
    name: str
    step: int
    is_best_by: Watched | None
    is_finite: bool
    is_milestone: bool

    @classmethod
    def of(cls, saved: Saved) -> "_Kept":
        manifest = saved.manifest
        is_best_by = manifest.watched if manifest.is_best else None
        return cls(saved.name, manifest.step, is_best_by, manifest.finite, manifest.milestone)


class Pruner:
    """Keeps the newest ``keep`` checkpoints, the newest finite one, the best by each value, and any that has a link.

    Milestones stay too, and in a run with ``Recover`` those that it may need to go back to.
    """

    def __init__(self, store: Store, keep: int, run_id: str) -> None:
        self._store = store
        self._keep = keep
        self._run_id = run_id
        self._ours: list[_Kept] = []  # the oldest first
        self._best: dict[Watched | None, _Kept] = {}  # the newest for each
        self._linked: set[str] = set()
        self._has_scanned = False
        self._until_scan = 0
        self._half_removed: list[str] = []
        self._warned_of: set[str] = set()

    def prune(self, newest: Saved) -> list[str]:
        """Returns a warning for each new failure. What has failed is tried again the next time."""
        self._ours.append(entry := _Kept.of(newest))
        self._best[entry.is_best_by] = entry
        try:
            surplus = self._surplus(can_go_back=newest.manifest.turn is not None)
        except OSError as error:
            return self._warning("", error)
        names, self._half_removed = [*self._half_removed, *surplus], []
        return [warning for name in names for warning in self._remove(name)]

    def _remove(self, name: str) -> list[str]:
        warnings = []
        try:
            self._store.remove(name)
        except OSError as error:
            warnings = self._warning(name, error)
            if os.path.lexists(self._store.path / name):  # It is still whole, so the next prune decides again.
                return warnings
            self._half_removed.append(name)
        self._ours = [kept for kept in self._ours if kept.name != name]
        return warnings

    def _warning(self, name: str, error: OSError) -> list[str]:
        if name in self._warned_of:
            return []
        self._warned_of.add(name)
        return [f"Checkpoint could not prune {self._store.shown(name)} ({error}). It tries again at the next save."]

    def _surplus(self, can_go_back: bool) -> list[str]:
        if not self._has_scanned or (len(self._ours) > self._keep and self._until_scan <= 0):
            self._scan()
        self._until_scan -= 1
        spared = self._for_going_back() if can_go_back else set()
        older = [kept for kept in self._ours[: -self._keep] if not kept.is_milestone and kept not in spared]
        return [kept.name for kept in older if kept.name not in self._linked and not self._is_needed(kept)]

    def _scan(self) -> None:
        folder = self._store.path
        known = {kept.name: kept for kept in self._ours}
        self._ours = []
        self._linked = set()
        for item in sorted(os.scandir(folder), key=serial_of):
            if item.is_symlink():  # The user has made it, so it stays, and so does what it points into.
                with suppress(ValueError, IndexError, RuntimeError):
                    self._linked.add(Path(item).resolve().relative_to(folder.resolve()).parts[0])
            elif item.name in known:
                self._ours.append(known[item.name])
            elif serial_of(item):
                with suppress(Damaged, CheckpointError, OSError):
                    if (saved := self._store.open(item.name)).manifest.run_id == self._run_id:
                        self._ours.append(_Kept.of(saved))
        self._best = {kept.is_best_by: kept for kept in self._ours}
        self._until_scan = len(self._ours) // _SCAN_SHARE
        self._has_scanned = True

    def _for_going_back(self) -> set[_Kept]:
        """One from before the furthest step that it may return to, its heirs, and each best that may be so again."""
        horizon = self._ours[-1].step - REACH
        before = [kept for kept in self._ours if kept.is_finite and kept.step <= horizon]
        since = [kept for kept in self._ours if kept.is_finite and kept.step > horizon]
        heirs = {kept.step // REACH: kept for kept in reversed(since)}
        best = {kept.is_best_by: kept for kept in before if kept.is_best_by}
        return {*before[-1:], *heirs.values(), *best.values(), *(kept for kept in since if kept.is_best_by)}

    def _is_needed(self, kept: _Kept) -> bool:
        """Whether it is the newest finite one, or the best by some value, of those that are still there."""
        heirs = []
        if kept.is_finite:
            heirs.append(next(other for other in reversed(self._ours) if other.is_finite))
        if kept.is_best_by:
            heirs.append(self._best[kept.is_best_by])
        return any(heir is kept or not (self._store.path / heir.name).is_dir() for heir in heirs)

"""Removing the checkpoints that are no longer needed, and nothing else."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ...engine.context.active_run import REACH
from ...storage import store
from ...support.errors import CheckpointError
from ...support.keys import Manifest
from . import removing

_SCAN_SHARE = 50  # A folder with n checkpoints is read again at every (n / 50)th prune, so a save does not slow down.


class _Kept(NamedTuple):
    name: str
    is_best_by: tuple[str, str, int] | None
    is_finite: bool
    is_milestone: bool
    step: int


class Pruner:
    """Keeps the newest ``keep`` checkpoints, the newest finite one, the best by each value, and any that has a link.

    Milestones stay too, and in a run with ``Recover`` those that it may need to go back to.
    """

    def __init__(self, path: Path, keep: int, run_id: str) -> None:
        self._folder, self._keep, self._run_id = path, keep, run_id
        self._ours: list[_Kept] = []  # the oldest first
        self._best: dict[Any, _Kept] = {}  # the newest for each name and mode
        self._linked: set[str] = set()
        self._until_scan, self._has_scanned = 0, False
        self._failed: set[str] = set()
        self._litter: list[Path] = []  # removed in part

    def prune(self, newest: store.Saved) -> list[str]:
        """Returns a warning for each new failure. What has failed is tried again the next time."""
        self._ours.append(entry := _entry(newest))
        self._best[entry.is_best_by] = entry
        failures: list[tuple[Path, OSError]] = []
        try:
            if not self._has_scanned or (len(self._ours) > self._keep and self._until_scan <= 0):
                self._scan()
            self._until_scan -= 1
            surplus = self._surplus(self._for_going_back() if Manifest.TURN in newest.manifest else set())
        except OSError as error:
            failures, surplus = [(self._folder, error)], []
        for kept in surplus:
            try:
                self._litter.append(removing.retire(self._folder / kept.name))
                self._ours.remove(kept)
            except OSError as error:
                failures.append((self._folder / kept.name, error))
        for path in list(self._litter):
            try:
                removing.remove(path)
                self._litter.remove(path)
            except OSError as error:
                failures.append((path, error))
        new = [(path, error) for path, error in failures if path.name not in self._failed]
        self._failed.update(path.name for path, _ in new)
        return [f"Checkpoint could not prune {path} ({error}). It tries again at the next save." for path, error in new]

    def _scan(self) -> None:
        known, self._ours, self._linked = {kept.name: kept for kept in self._ours}, [], set()
        for item in sorted(os.scandir(self._folder), key=lambda item: store.serial_of(item.name)):
            if item.is_symlink():  # The user has made it, so it stays, and so does what it points into.
                with suppress(ValueError, IndexError, RuntimeError):
                    self._linked.add(Path(item).resolve().relative_to(self._folder.resolve()).parts[0])
            elif item.name in known:
                self._ours.append(known[item.name])
            elif store.serial_of(item.name):
                with suppress(store.Damaged, CheckpointError, OSError):
                    saved = store.Saved.open(Path(item))
                    self._ours += [_entry(saved)] if saved.manifest[Manifest.RUN_ID] == self._run_id else []
        self._best = {kept.is_best_by: kept for kept in self._ours}
        self._until_scan, self._has_scanned = len(self._ours) // _SCAN_SHARE, True

    def _for_going_back(self) -> set[_Kept]:
        """One from before the furthest step that it may return to, its heirs, and each best that may be so again."""
        finite, horizon = [kept for kept in self._ours if kept.is_finite], self._ours[-1].step - REACH
        before, since = [x for x in finite if x.step <= horizon], [x for x in finite if x.step > horizon]
        heirs = {kept.step // REACH: kept for kept in reversed(since)}
        best = {kept.is_best_by: kept for kept in before if kept.is_best_by}
        return {*before[-1:], *heirs.values(), *best.values(), *(kept for kept in since if kept.is_best_by)}

    def _surplus(self, spared: set[_Kept]) -> list[_Kept]:
        older = [kept for kept in self._ours[: -self._keep] if not kept.is_milestone and kept not in spared]
        return [kept for kept in older if kept.name not in self._linked and not self._is_needed(kept)]

    def _is_needed(self, kept: _Kept) -> bool:
        """Whether it is the newest finite one, or the best by some value, of those that are still there."""
        finite = next((other for other in reversed(self._ours) if other.is_finite), kept)
        heirs = [finite] * kept.is_finite + ([self._best[kept.is_best_by]] if kept.is_best_by else [])
        return any(heir is kept or not (self._folder / heir.name).is_dir() for heir in heirs)


def _entry(saved: store.Saved) -> _Kept:
    is_best_by = store.best_of(saved) if saved.manifest[Manifest.IS_BEST] else None
    facts = saved.manifest[Manifest.FINITE], Manifest.MILESTONE in saved.manifest, saved.manifest[Manifest.STEP]
    return _Kept(saved.path.name, is_best_by, *facts)

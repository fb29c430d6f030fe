"""A run's folder on a disk. A checkpoint is written as a draft, and counts once that has been renamed."""

import os
import shutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from threading import Event
from typing import Any

from typing_extensions import override

from ..ranks.group import Ranks
from ..support.errors import CheckpointError
from . import file_names, folder_lock, removing, syncing
from .folder_lock import FolderLock
from .manifest import Damaged, FileEntry
from .store import Saved, Store, taken_over


class FolderStore(Store):
    is_shared = True

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: FolderLock | None = None

    @override
    def shown(self, name: str = "") -> str:
        return str(self.path / name)

    @override
    def refresh(self) -> None:
        """All processes see the folder itself."""

    @override
    def fetch(self, name: str, files: Mapping[str, FileEntry]) -> None:
        """They are here."""

    @override
    def health(self, saved: Saved) -> str:
        saved.verify(Ranks())
        return "ok"

    @override
    def is_in_use(self) -> bool | None:
        return folder_lock.is_held(self.path)

    @override
    def lock(self) -> Collection[str]:
        self.path.mkdir(parents=True, exist_ok=True)
        for path in (self.path / file_names.LOCK, self.path / file_names.UNANNOUNCED):
            if path.is_symlink() or path.is_fifo():  # The folder may be someone else's, and we write to these.
                path.unlink()
        self._lock = FolderLock(self.path)
        return removing.clear_drafts(self.path)

    @override
    def unlock(self, after: Event | None = None) -> None:
        if self._lock is not None:
            self._lock.release(after)

    @override
    def write_json(self, path: Path, content: Mapping[str, Any], indent: int | None = None) -> None:
        syncing.write_json(path, content, indent)

    @override
    def set_aside(self, names: list[str], label: str) -> None:
        move_aside(self.path, names, label)

    @override
    def remove(self, name: str) -> None:
        removing.remove(self.path / name)

    @override
    def note_unannounced(self, name: str | None) -> None:
        path = self.path / file_names.UNANNOUNCED
        if name is None:
            path.unlink(missing_ok=True)
        else:
            with suppress(OSError):  # The save will then fail too, and say so.
                path.write_text(name, encoding="utf-8")

    @override
    def is_unannounced(self, name: str) -> bool:
        path = self.path / file_names.UNANNOUNCED
        return path.is_file() and path.read_text("utf-8") == name

    @override
    def prepare(self, name: str) -> list[str]:
        if self._lock is None:
            return []
        warnings = []
        if not self.path.exists():
            self.path.mkdir(parents=True)
            warnings.append(f"{self.path} was removed or renamed during the run, and is made again.")
        self._lock.renew()
        self.draft(name).mkdir(exist_ok=True)  # Either we now see a later start's token, or that start sees the draft.
        self._require_ours()
        return warnings

    @override
    def reserve(self, name: str, files: Collection[str]) -> None:
        """The draft has done that."""

    @override
    def upload(self, name: str, files: Collection[str]) -> None:
        """They are in place."""

    @override
    def commit(self, name: str) -> None:
        draft = self.draft(name)
        for path in (draft / file_names.MANIFEST, *filter(Path.is_dir, draft.iterdir()), draft):
            syncing.sync(path)
        self._require_ours()
        draft.rename(self.path / name)
        syncing.sync(self.path)

    @override
    def tidy(self) -> None:
        """Nothing is left over."""

    @override
    def discard(self, name: str) -> None:
        with suppress(OSError):  # The next start removes it.
            self._require_ours()  # If not, the draft may be the later start's.
            shutil.rmtree(self.draft(name), ignore_errors=True)

    @override
    def what_is_left(self) -> str:
        for name in self.names():
            with suppress(Damaged, CheckpointError, OSError):
                self.open(name).verify(Ranks())
                return f"{name} is still whole."
        return "The folder holds no earlier one that can be read."

    def _require_ours(self) -> None:
        if self._lock is not None and not self._lock.is_ours():
            raise taken_over(self)


def move_aside(folder: Path, names: list[str], label: str) -> str:
    """Move checkpoints into a new subfolder, and return its name. The user's links follow what they point to."""
    number = 1
    while os.path.lexists(aside := folder / f"{label}-{number}"):
        number += 1
    aside.mkdir()
    links = [path for path in folder.iterdir() if path.is_symlink() and path.name not in names and path.exists()]
    targets = {link: link.resolve() for link in links}
    for name in sorted(names, key=file_names.serial_of):  # If this is cut short, the newest is still in place.
        path = folder / name
        if path.is_symlink():  # A relative one would point elsewhere from there.
            (aside / name).symlink_to(path.resolve(), target_is_directory=True)
            path.unlink()
        else:
            path.rename(aside / name)
    for link, target in targets.items():
        if not link.exists() and target.is_relative_to(folder.resolve()):
            link.unlink()
            link.symlink_to(aside.name / target.relative_to(folder.resolve()))
    syncing.sync(folder)
    return aside.name

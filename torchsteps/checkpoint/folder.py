"""Changing a run's folder safely: its lock, its identity, and what is kept in it."""

import errno
import json
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from ..base.errors import CheckpointError, warn
from ..base.keys import File, Manifest
from ..storage import store

_locked: set[Path] = set()


class Lock:
    """Keeps other runs out of a folder. The system drops it when the process dies, however it dies."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        busy = CheckpointError(
            f"Another live run is using {folder}. Wait until it ends, stop it, or give this run another folder."
        )
        # A record lock, unlike flock, is not inherited by a loader's workers. But it ignores its own process.
        if self._folder in _locked:
            raise busy
        self._file = (folder / File.LOCK).open("ab")
        try:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(self._file.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                self._file.close()
                raise busy from None
            warn(f"The file system of {folder} has no locks ({error}). See to it that only one run uses the folder.")
        _locked.add(self._folder)

    def release(self) -> None:
        self._file.close()
        _locked.discard(self._folder)


def sync(path: Path) -> None:
    """Make a file, or the names in a folder, outlast a power cut."""
    if sys.platform == "win32" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not (path.is_dir() and error.errno in (errno.EINVAL, errno.ENOTSUP)):  # Some cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def partial(path: Path) -> Path:
    """Where a checkpoint lies while it is being written or removed."""
    return path.with_name(File.PARTIAL + path.name)


def clear_partials(folder: Path) -> None:
    for path in folder.glob(f"{File.PARTIAL}checkpoint-*"):
        shutil.rmtree(path, ignore_errors=True)


def read_run_id(folder: Path) -> str | None:
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        return str(json.loads((folder / File.RUN).read_bytes())[Manifest.RUN_ID])
    return None


def write_run_id(folder: Path, run_id: str) -> None:
    """Name the run before its first checkpoint, so that trackers know it again even after an early kill."""
    if read_run_id(folder) != run_id:
        draft = partial(folder / File.RUN)
        draft.write_text(json.dumps({Manifest.FORMAT: store.FORMAT, Manifest.RUN_ID: run_id}) + "\n")
        sync(draft)
        draft.replace(folder / File.RUN)
        sync(folder)


def set_aside(folder: Path, paths: list[Path], label: str) -> Path:
    """Move checkpoints into a new subfolder, where nothing resumes from them or prunes them."""
    number = 1
    while (aside := folder / f"{label}-{number}").exists():
        number += 1
    aside.mkdir()
    for path in sorted(paths, key=store.serial_of):  # If this is cut short, the newest is still in place.
        path.rename(aside / path.name)
    sync(folder)
    return aside


def prune(folder: Path, keep: int, run_id: str) -> None:
    """Remove all but the newest ``keep`` checkpoints, the best one, and the newest finite one."""
    ours = []
    for path in store.checkpoints(folder):
        with suppress(store.Damaged, CheckpointError):
            saved = store.Saved.open(path)
            ours += [saved] if saved.manifest[Manifest.RUN_ID] == run_id else []
    kept = ours[:keep]
    for quality in (Manifest.IS_BEST, Manifest.FINITE):
        kept += [saved for saved in ours if saved.manifest[quality]][:1]
    for saved in ours:
        if not any(saved is other for other in kept):
            _remove(saved)


def _remove(saved: store.Saved) -> None:
    # Renamed first, so that half a checkpoint is never taken for a damaged one.
    doomed = saved.path.rename(partial(saved.path))
    ours = {File.MANIFEST, *saved.manifest[Manifest.FILES]}
    for path in sorted(doomed.rglob("*"), reverse=True):
        if path.relative_to(doomed).as_posix() in ours:
            path.unlink()
        elif path.is_dir() and not any(path.iterdir()):
            path.rmdir()
    if any(doomed.iterdir()):
        doomed.rename(saved.path.with_name(f"left-in-{saved.path.name}"))
    else:
        doomed.rmdir()

"""Deleting a checkpoint from a disk: only the files that its manifest lists, however late another one comes."""

import errno
import itertools
import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

from ..support.errors import CheckpointError
from . import file_names
from .file_names import MANIFEST, PARTIAL
from .manifest import Damaged, Manifest
from .store import read_manifest


def remove(path: Path) -> None:
    """It is renamed first, so that half a checkpoint is never taken for a damaged one."""
    if not path.is_symlink() and path.exists():
        try:
            _manifest_of(path)
        except Damaged as fault:
            raise OSError(str(fault)) from None
        path.rename(file_names.partial(path))
    _remove_renamed(file_names.partial(path))


def clear_drafts(run: Path) -> list[str]:
    """Remove what a kill has left of saves and prunes. Returns the names that those checkpoints had."""
    names = []
    for path in list(run.glob(f"{PARTIAL}*")):
        if match := file_names.CHECKPOINT.search(path.name):
            names.append(match[0])
        with suppress(OSError, CheckpointError):
            if path.is_symlink() or path.is_fifo():  # A write would leave the folder through it.
                path.unlink()
            elif path.is_dir() and path.name.startswith(f"{PARTIAL}checkpoint-"):
                # If its run is still alive, that cannot complete it under this name.
                _clear_draft(path.rename(path.with_suffix(f".{uuid.uuid4().hex}")))
    return names


def _manifest_of(path: Path) -> Manifest:
    return read_manifest(path, str(path))


def _clear_draft(path: Path) -> None:
    try:
        _manifest_of(path)
    except Damaged:
        shutil.rmtree(path)  # It was never a checkpoint, so all in it is ours.
    else:
        _remove_renamed(path)


def _remove_renamed(path: Path) -> None:
    """What else is in it stays, in a folder of another name."""
    with suppress(Damaged):
        _remove_listed(path, _manifest_of(path))
        if os.listdir(path) != [MANIFEST]:  # Without its manifest, a start would take it for a draft.
            (_leave(path) / MANIFEST).unlink()
            return
        (path / MANIFEST).unlink()
    if path.exists() and not _remove_if_empty(path):
        _leave(path)


def _remove_listed(path: Path, manifest: Manifest) -> None:
    """A link is never ours, and neither is what lies behind it."""
    for name in manifest.files:
        file = path / name
        if not file.parent.is_symlink() and not file.is_symlink() and file.is_file():
            file.unlink()
    for inner in (path / file_names.HISTORY, path / file_names.SHARDS):
        if not inner.is_symlink() and inner.is_dir():
            _remove_if_empty(inner)


def _remove_if_empty(path: Path) -> bool:
    """The system decides that in one step, so no file can slip in between a look and the removal."""
    try:
        path.rmdir()
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return False
    return True


def _leave(path: Path) -> Path:
    name = f"left-in-{path.stem.removeprefix(PARTIAL)}"
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(1)))
    return path.rename(next(free for free in map(path.with_name, names) if not os.path.lexists(free)))

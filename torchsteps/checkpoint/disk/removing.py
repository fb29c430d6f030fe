"""Deleting a checkpoint: only the files that its manifest lists, however late another one is put into it."""

import errno
import itertools
import os
import re
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

from ...storage import store
from ...support.errors import CheckpointError
from ...support.keys import File, Manifest
from . import folder


def retire(path: Path) -> Path:
    """Rename it first, so that half a checkpoint is never taken for a damaged one."""
    if not path.is_symlink() and path.exists():
        try:
            store.Saved.open(path)
        except store.Damaged as fault:
            raise OSError(str(fault)) from None
        path.rename(folder.partial(path))
    return folder.partial(path)


def remove(path: Path) -> None:
    """Delete a retired checkpoint. What else is in it stays, in a folder of another name."""
    with suppress(store.Damaged):
        _remove_listed(path, store.Saved.open(path))
        if os.listdir(path) != [File.MANIFEST]:  # Without its manifest, a start would take it for a draft.
            (_leave(path) / File.MANIFEST).unlink()
            return
        (path / File.MANIFEST).unlink()
    if path.exists() and not _remove_if_empty(path):
        _leave(path)


def clear_drafts(run: Path) -> list[str]:
    """Remove what a kill has left of saves and prunes. Returns the names that those checkpoints had."""
    names = []
    for path in list(run.glob(f"{File.PARTIAL}*")):
        if match := re.search(File.CHECKPOINT_PATTERN, path.name):
            names.append(match[0])
        with suppress(OSError, CheckpointError):
            if path.is_symlink() or path.is_fifo():  # A write would leave the folder through it.
                path.unlink()
            elif path.is_dir() and path.name.startswith(f"{File.PARTIAL}checkpoint-"):
                # If its run is still alive, that cannot complete it under this name.
                _clear_draft(path.rename(path.with_suffix(f".{uuid.uuid4().hex}")))
    return names


def _clear_draft(path: Path) -> None:
    try:
        store.Saved.open(path)
    except store.Damaged:
        shutil.rmtree(path)  # It was never a checkpoint, so all in it is ours.
    else:
        remove(path)


def _remove_listed(path: Path, saved: store.Saved) -> None:
    """A link is never ours, and neither is what lies behind it."""
    for name in saved.manifest[Manifest.FILES]:
        file = path / name
        if not file.parent.is_symlink() and not file.is_symlink() and file.is_file():
            file.unlink()
    for inner in (path / File.HISTORY, path / File.SHARDS):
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
    name = f"left-in-{path.stem.removeprefix(File.PARTIAL)}"
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(1)))
    return path.rename(next(free for free in map(path.with_name, names) if not os.path.lexists(free)))

"""Changing a run's folder safely: its identity, and the places of its checkpoints."""

import errno
import json
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...storage import store
from ...storage.own_files import own_file
from ...support import keys
from ...support.keys import File, Manifest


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


def write_json(path: Path, content: Mapping[str, Any], indent: int | None = None) -> None:
    draft = partial(path)
    draft.unlink(missing_ok=True)  # It may be a link that someone else has left.
    draft.write_text(json.dumps(content, indent=indent) + "\n", encoding="utf-8")
    sync(draft)
    draft.replace(path)
    sync(path.parent)


def _run_file(folder: Path) -> tuple[Path, dict[str, Any]]:
    def is_ours(found: dict[str, Any]) -> bool:
        is_id = re.fullmatch("[0-9a-f]{32}", str(found.get(Manifest.RUN_ID)))
        return bool(is_id) and found.keys() - {keys.UNSAVED} == {Manifest.FORMAT, Manifest.RUN_ID}

    return own_file(folder, File.RUN, is_ours)


def unsaved_run(folder: Path) -> str | None:
    """The id of a run that was killed before its first checkpoint, so that its trackers know it again."""
    _, found = _run_file(folder)
    return found[Manifest.RUN_ID] if found.get(keys.UNSAVED) else None


def name_run(folder: Path, run_id: str, is_saved: bool) -> None:
    path, found = _run_file(folder)
    content = {Manifest.FORMAT: 1, Manifest.RUN_ID: run_id, **({} if is_saved else {keys.UNSAVED: True})}
    if found != content:
        write_json(path, content)


def set_aside(folder: Path, paths: list[Path], label: str) -> Path:
    """Move checkpoints into a new subfolder, where nothing resumes from them or prunes them."""
    number = 1
    while os.path.lexists(aside := folder / f"{label}-{number}"):
        number += 1
    aside.mkdir()
    links = {
        link: link.resolve() for link in folder.iterdir() if link.is_symlink() and link not in paths and link.exists()
    }
    for path in sorted(paths, key=store.serial_of):  # If this is cut short, the newest is still in place.
        if path.is_symlink():  # A relative one would point elsewhere from there.
            (aside / path.name).symlink_to(path.resolve(), target_is_directory=True)
            path.unlink()
        else:
            path.rename(aside / path.name)
    for link, target in links.items():  # The user's links follow what they point to.
        if not link.exists() and target.is_relative_to(folder.resolve()):
            link.unlink()
            link.symlink_to(aside.name / target.relative_to(folder.resolve()))
    sync(folder)
    return aside

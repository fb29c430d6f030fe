"""Which run a log's path belongs to, and moving aside what is in the way."""

import itertools
import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..engine.context.context import running
from ..support.errors import warn


class LogLabel(NamedTuple):
    """The file beside a log that says whose it is."""

    run_id: str
    hyperparameters: Mapping[str, Any]


def owner_of(path: Path) -> str | None:
    """The id of the run that has written this log."""
    with suppress(FileNotFoundError, ValueError, TypeError):
        run_id = str(LogLabel(**json.loads(_label_of(path).read_bytes())).run_id)
        return run_id if run_id.isalnum() else None
    return None


def claim(path: Path, label: LogLabel) -> None:
    """Move another run's log out of the way, and bring this run's back if it was moved so."""
    if path.exists() and not path.is_file():
        raise OSError(f"{path} is not a regular file")
    path.parent.mkdir(parents=True, exist_ok=True)
    owner, label_file = owner_of(path), _label_of(path)
    if owner != label.run_id and path.exists() and path.stat().st_size:
        aside = move_aside(path, owner or "old")
        with suppress(FileNotFoundError):
            label_file.replace(_label_of(aside))
        warn(f"{path} was not written by this run, so it is now {aside.name}.")
    if owner is None and label_file.exists():
        aside = move_aside(label_file, "old")
        warn(f"{label_file} was not written by torchsteps, so it is now {aside.name}.")
    text = json.dumps(label._asdict(), indent=2)
    write_draft(label_file, [f"{text}\n".encode()]).replace(label_file)
    own = displaced(path, label.run_id)
    if owner_of(own) == label.run_id and own.exists() and not own.is_symlink():
        own.replace(path)
        _label_of(own).unlink()


def displaced(path: Path, word: str) -> Path:
    """Where the log of a run is, if another run has taken its path and ``word`` is its id."""
    return path.with_stem(f"{path.stem}.{word[:8]}")


def move_aside(path: Path, word: str) -> Path:
    """Give the file a free name with this word in it."""
    others = (path.with_stem(f"{path.stem}.{word[:8]}-{number}") for number in itertools.count(2))
    names = itertools.chain([displaced(path, word)], others)
    return path.rename(next(name for name in names if not (os.path.lexists(name) or os.path.lexists(_label_of(name)))))


def write_draft(path: Path, parts: Iterable[bytes]) -> Path:
    """A complete file beside this one, to replace it with."""
    draft = path.with_name(f".{path.name}.tmp")
    draft.unlink(missing_ok=True)  # It may be a link.
    with draft.open("xb") as file:
        file.writelines(parts)
        file.flush()
        os.fsync(file.fileno())
    return draft


def _label_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")


def keep_inside(path: Path) -> None:
    """In a resumed run, set aside any link in its folder by which this log would be written outside.

    The folder may have come from someone else.
    """
    run = running.run
    folder = getattr(run.saver, "folder", None)
    if not run.state.resumed_from or not isinstance(folder, Path):
        return
    folder, path = folder.resolve(), path.absolute()
    for link in (*reversed(path.parents), path):
        is_in_folder = link.is_symlink() and link.parent.resolve().is_relative_to(folder)
        if is_in_folder and not link.resolve().is_relative_to(folder):
            names = (link.with_name(f"{link.name}.link-{number}") for number in itertools.count(1))
            link.rename(aside := next(name for name in names if not os.path.lexists(name)))
            warn(f"{link} led out of the run's folder, and not to a log of this run. The link is now {aside.name}.")

"""The JSON files in a run's folder, whose names the user may have taken."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from . import file_names

_OF_A_CONFIG = {"seed", "validate_every", "checkpoint_minutes", "restore_best", "trackers"}


class Start(NamedTuple):
    """One entry of ``starts.json``."""

    run_id: str
    time: str
    step: int
    length: dict[str, int | None]  # in "epochs" and "steps"
    command: list[str]
    git: dict[str, Any] | None  # the "commit", and whether it is "dirty"
    versions: dict[str, str]
    device: str
    ranks: int
    pieces: dict[str, str]
    config: dict[str, Any] | None


def saved_config(folder: Path, name: str = file_names.CONFIG) -> tuple[Path, dict[str, Any]]:
    """A ``Trainer``'s. A model's ``save_pretrained`` writes a ``config.json`` too."""
    return _own_file(folder, name, lambda found: found.keys() >= _OF_A_CONFIG)


def saved_starts(folder: Path) -> tuple[Path, list[dict[str, Any]]]:
    path, found = _own_file(folder, file_names.STARTS, lambda found: found.keys() == {"format", "starts"})
    return path, found.get("starts", [])


def saved_identity(folder: Path) -> tuple[Path, dict[str, Any]]:
    def is_ours(found: dict[str, Any]) -> bool:
        is_id = re.fullmatch("[0-9a-f]{32}", str(found.get("run_id")))
        return bool(is_id) and found.keys() - {"unsaved"} == {"format", "run_id"}

    return _own_file(folder, file_names.RUN, is_ours)


def _own_file(folder: Path, name: str, is_ours: Callable[[dict[str, Any]], bool]) -> tuple[Path, dict[str, Any]]:
    """Where a JSON file of ours goes, and what it holds. If the user has a file of that name, ours gets another."""
    while True:
        path = folder / name
        with suppress(OSError, ValueError):
            found = json.loads(path.read_bytes()) if path.is_file() and not path.is_symlink() else None
            if isinstance(found, dict) and is_ours(found):
                return path, found
        name = file_names.IF_TAKEN.format(name)
        if not os.path.lexists(path) and not (folder / name).exists():
            return path, {}

"""The JSON files in a run's folder, whose names the user may have taken."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..support import keys
from ..support.keys import File

_OF_A_CONFIG = {keys.CONFIG_SEED, "validate_every", "checkpoint_minutes", "restore_best", "trackers"}


def own_file(folder: Path, name: str, is_ours: Callable[[dict[str, Any]], bool]) -> tuple[Path, dict[str, Any]]:
    """Where a JSON file of ours goes, and what it holds. If the user has a file of that name, ours gets another."""
    while True:
        path = folder / name
        with suppress(OSError, ValueError):
            found = json.loads(path.read_bytes()) if path.is_file() and not path.is_symlink() else None
            if isinstance(found, dict) and is_ours(found):
                return path, found
        name = File.IF_TAKEN.format(name)
        if not os.path.lexists(path) and not (folder / name).exists():
            return path, {}


def saved_config(folder: Path, name: str = File.CONFIG) -> tuple[Path, dict[str, Any]]:
    """A model's ``save_pretrained`` writes a ``config.json`` too."""
    return own_file(folder, name, lambda found: found.keys() >= _OF_A_CONFIG)


def saved_starts(folder: Path) -> tuple[Path, list[dict[str, Any]]]:
    path, found = own_file(folder, File.STARTS, lambda found: found.keys() == set(keys.STARTS.names))
    return path, keys.STARTS.unpack(found)[1] if found else []

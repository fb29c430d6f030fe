"""The ``config.json`` of a run, which its user may edit, or type by hand."""

import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from ..storage import file_names
from ..storage.own_files import saved_config
from ..storage.syncing import write_json
from ..support import secrets
from ..support.errors import PipeError

_CURES = {  # by what stands where the parser has given up
    "//|/\\*|#": "JSON has no comments",
    "['“”‘’]": 'Use straight double quotes (")',  # noqa: RUF001
    "True|False|None": "Write true, false and null",
    r"\\": r"Write / or \\ for each \ of a path",
    r"\.\d": "Write 0 before the point",
}
_LONGEST_LINE = 100


def save(folder: Path, settings: Mapping[str, Any]) -> None:
    """A file with other values is kept under another name, as it may hold the user's edits."""
    content = secrets.masked_values(settings) | {"folder": settings["folder"]}  # Its name is there for all to see.
    path, found = saved_config(folder)
    lost = {key for key, value in found.items() if key not in content or json.dumps(value) != json.dumps(content[key])}
    if found.get("watch") is None:  # A loss has only one direction.
        lost.discard("mode")
    if lost:
        names = (path.with_stem(f"{path.stem}.earlier-{number}") for number in itertools.count(1))
        next(name for name in names if not os.path.lexists(name)).write_bytes(path.read_bytes())
    write_json(path, content, indent=2)


def find(place: Path, names: Collection[str]) -> tuple[Path, dict[str, Any]]:
    """The file with a config at or in this place, and what it holds. ``names`` are those of the settings.

    A folder's ``config.json`` goes before the copy that the run has put beside it, unless it is about something else.
    """
    file = place if place.is_file() else place / file_names.CONFIG
    copy, of_the_run = (file, {}) if file == place else saved_config(place)
    if file.is_file():
        found = _read(file, f" Or load the run's own copy, {copy}." if of_the_run and copy != file else "")
        unknown = [key for key in found.keys() - of_the_run.keys() if nearest(key, names) is None]
        if of_the_run and 2 * len(unknown) >= len(found):
            return copy, of_the_run
        if found and len(unknown) == len(found):
            raise PipeError(f"{file} holds no config of a Trainer: none of its keys is a setting, such as 'epochs'.")
        return file, found
    if not of_the_run:
        raise PipeError(f"{place} holds no config of a Trainer. Give the folder of a run, or a JSON file of settings.")
    return copy, of_the_run


def nearest(key: str, names: Collection[str]) -> str | None:
    """The setting that this key is, or is a slip for."""
    return next(iter(get_close_matches(key.lower(), names, n=1, cutoff=0.85)), None)


def place_of(file: Path, key: str) -> str:
    """The file, and the last line that has this key."""
    lines = file.read_text("utf-8", "replace").split("\n")
    numbers = [number for number, line in enumerate(lines, 1) if re.search(rf'"{re.escape(key)}"\s*:', line)]
    return f"{file}, line {numbers[-1]}" if numbers else str(file)


def _read(file: Path, other_cure: str) -> dict[str, Any]:
    def each_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise PipeError(f"{place_of(file, key)}: {key!r} is given more than once. Keep one.")
        return dict(pairs)

    try:
        found = json.loads(file.read_bytes(), object_pairs_hook=each_once)
    except json.JSONDecodeError as error:
        raise PipeError(f"{file} is not valid JSON. {_mistake(error)}{other_cure}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise PipeError(f"{file}, line {line}: this is not UTF-8 text. Save the file as UTF-8.{other_cure}") from None
    if not isinstance(found, dict) and not other_cure:
        raise PipeError(f'{file} must hold settings by their names, as in {{"epochs": 10}}.')
    return found if isinstance(found, dict) else {"": found}


def _mistake(error: json.JSONDecodeError) -> str:
    text, place = error.doc, error.pos
    if not text.strip():
        return 'It is empty. Write settings such as {"epochs": 10}.'
    before = text[:place].rstrip()
    if before.endswith(",") and text.startswith(("}", "]"), place):  # Python before 3.13 points behind it.
        error = json.JSONDecodeError("No comma may follow the last item", text, len(before) - 1)
    elif error.msg.startswith("Expecting ','") and text.startswith('"', place):
        error = json.JSONDecodeError("A comma is missing", text, len(before))
    cures = [f" {cure}." for pattern, cure in _CURES.items() if re.match(pattern, text[place:])]
    line = secrets.masked(text.split("\n")[error.lineno - 1].strip())[:_LONGEST_LINE]
    return f"In line {error.lineno}, column {error.colno}: {error.msg.removesuffix(' at')}: `{line}`.{''.join(cures)}"

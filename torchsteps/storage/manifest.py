"""Whether a manifest is sound. It may be someone else's, so no name in it is used before it has passed here."""

import hashlib
import json
import re
from typing import Any

from ..support import keys
from ..support.keys import File, Manifest

# No system reads another folder, a drive or a stream into such a name. Windows drops a dot at the end.
_FILE_NAME = re.compile(rf"({File.HISTORY}/|{File.SHARDS}/)?[A-Za-z0-9_.-]*[A-Za-z0-9_-]")
_RUN_ID = re.compile("[A-Za-z0-9]+")  # Writers name their files after it.
_TYPES = {
    Manifest.RUN_ID: str,
    Manifest.RANKS: int,
    Manifest.STEP: int,
    Manifest.FINITE: bool,
    Manifest.IS_BEST: bool,
    Manifest.STAGES: dict,
    Manifest.MODULES: dict,
    Manifest.EXPERIMENT: dict,
    Manifest.FILES: dict,
}


def seal(manifest: dict[str, Any]) -> str:
    """The checksum of a manifest's own content."""
    content = {key: value for key, value in manifest.items() if key != Manifest.SHA256}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def is_file_name(name: Any) -> bool:
    """Whether a checkpoint can have a file of this name."""
    if not isinstance(name, str) or name.lower() in (File.MANIFEST, File.HISTORY, File.SHARDS):
        return False
    return _FILE_NAME.fullmatch(name) is not None


def fault_of(manifest: dict[str, Any]) -> str | None:
    """What is wrong with it, in words that go on from "its manifest"."""
    if manifest.get(Manifest.SHA256) != seal(manifest):
        return "does not match its checksum"
    for key, kind in _TYPES.items():
        if not isinstance(manifest.get(key), kind):
            return f"has no valid {key!r}"
    if not _RUN_ID.fullmatch(manifest[Manifest.RUN_ID]):
        return f"has no valid {Manifest.RUN_ID!r}"
    files = manifest[Manifest.FILES]
    for name, entry in files.items():
        if not is_file_name(name):
            return f"lists {name!r}, which is no name of a file inside a checkpoint"
        if not _has_fields(entry, keys.FILE_ENTRY) or type(keys.FILE_ENTRY.unpack(entry)[0]) is not int:
            return f"has no size and checksum for {name}"
    if File.STATE not in files:
        return f"does not list {File.STATE}"
    for name, entry in manifest[Manifest.MODULES].items():
        if not _has_fields(entry, keys.MODULE_ENTRY):
            return f"has no valid entry for the module {name!r}"
        file = keys.MODULE_ENTRY.unpack(entry)[0]
        if file is not None and not (isinstance(file, str) and file in files):
            return f"takes weights from {file!r}, which is not among its files"
    return None


def _has_fields(entry: Any, fields: keys.Fields) -> bool:
    return isinstance(entry, dict) and entry.keys() >= set(fields.names)

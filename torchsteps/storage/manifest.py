"""The manifest of a checkpoint: its fields, its checksum, and whether a stored one is sound.

It may be someone else's, so no name in it is used before it has passed ``require_sound``.
"""

import dataclasses
import hashlib
import json
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from . import file_names

FORMAT = 3

# No system reads another folder, a drive or a stream into such a name. Windows drops a dot at the end.
_FILE_NAME = re.compile(rf"({file_names.HISTORY}/|{file_names.SHARDS}/)?[A-Za-z0-9_.-]*[A-Za-z0-9_-]")
_RUN_ID = re.compile("[A-Za-z0-9]+")  # Writers name their files after it.
_REQUIRED = {
    "run_id": str,
    "ranks": int,
    "step": int,
    "finite": bool,
    "is_best": bool,
    "stages": dict,
    "modules": dict,
    "experiment": dict,
    "files": dict,
}
_NOT_STORED = ("has_strides", "has_all_modules", "optional_parameters", "has_pickled_shards", "wrapped_layers")


class Damaged(Exception):
    """A checkpoint's files are not the ones that were written."""


class FileEntry(NamedTuple):
    bytes: int
    sha256: str

    @classmethod
    def of(cls, path: Path, most: float = math.inf) -> "FileEntry":
        """The size and checksum of a file, or of its first bytes."""
        size = 0
        checksum = hashlib.sha256()
        with path.open("rb") as file:
            while part := file.read(int(min(2**20, most - size))):
                size += len(part)
                checksum.update(part)
        return cls(size, checksum.hexdigest())


class ModuleEntry(NamedTuple):
    """Where the tensors of a module are."""

    file: str | None
    same_as: dict[str, list[str]]  # for a key that is not stored again, the module and the key that have it
    in_state: bool  # whether the state file has some


class BestValue(NamedTuple):
    name: str
    mode: str
    value: str  # as text, since JSON has no infinity


class Parent(NamedTuple):
    """The checkpoint that a branch began from."""

    folder: str
    checkpoint: str
    run_id: str
    step: int
    changes: list[str]


class SavedMesh(NamedTuple):
    """How the ranks have worked together. The lists have an item for each."""

    shares: list[int]  # its place in its data group
    parts: list[int]  # the number of its part of the model
    describers: list[int]  # the rank whose file has its modules and optimizers; empty if that is rank 0 for all
    modules_differ: bool = False  # Otherwise such files have only optimizers.
    layout: str = ""  # a digest of how rank 0's tensors were sharded

    @property
    def data_ranks(self) -> int:
        return max(self.shares) + 1


@dataclass
class Manifest:
    """``docs/format.md`` describes the stored fields."""

    # The fields that each part of a model has for itself.
    OF_A_PART: ClassVar = (
        "experiment",
        "settings",
        "schedules",
        "layers",
        "twins",
        "stages",
        "modules",
        "frozen",
        "data_contents",
        "data_samples",
    )

    format: int = FORMAT  # as it was written; the other fields are always in the present form
    run_id: str = ""
    ranks: int = 1
    mesh: SavedMesh | None = None  # None for plain data parallelism
    own_optimizers: list[str] = field(default_factory=list)  # Each rank has saved its own state of these.
    epoch: int = 0
    step: int = 0
    turn: int | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    stop_reason: str | None = None
    finished: bool | None = None  # None if that is not known
    finite: bool = True
    milestone: bool = False
    parent: Parent | None = None

    best: BestValue | None = None
    is_best: bool = False
    best_since: int = 0
    new_data: dict[str, int] = field(default_factory=dict)
    other_weights: list[str] = field(default_factory=list)

    # What a resume compares with the script
    seed: int | None = None
    experiment: dict[str, dict[str, Any]] = field(default_factory=dict)
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    schedules: dict[str, Any] = field(default_factory=dict)
    data_contents: dict[str, Any] = field(default_factory=dict)
    data_samples: dict[str, Any] = field(default_factory=dict)
    layers: dict[str, Any] = field(default_factory=dict)
    twins: dict[str, Any] = field(default_factory=dict)
    monitors: dict[str, Any] = field(default_factory=dict)

    stages: dict[str, dict[str, str]] = field(default_factory=dict)
    added_stages: list[str] = field(default_factory=list)
    modules: dict[str, ModuleEntry] = field(default_factory=dict)
    frozen: dict[str, dict[str, str]] = field(default_factory=dict)
    files: dict[str, FileEntry] = field(default_factory=dict)

    # What a checkpoint may lack. These are not stored: only the migration sets them.
    has_strides: bool = True
    has_all_modules: bool = True  # If not, those that are deep in containers may be missing.
    optional_parameters: list[str] = field(default_factory=list)  # which its optimizers may not have trained
    has_pickled_shards: bool = False
    wrapped_layers: list[str] = field(default_factory=list)  # whose names have stood for their activation wrappers

    def mesh_or_copies(self) -> SavedMesh:
        return self.mesh or SavedMesh(list(range(self.ranks)), [0] * self.ranks, [])

    @property
    def watched(self) -> tuple[str, str, int] | None:
        """The name and mode by which the run was looking for its best checkpoint, and since which serial number."""
        return None if self.best is None else (self.best.name, self.best.mode, self.best_since)

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Manifest":
        manifest = cls(**{name: content[name] for name in cls._stored() if name in content})
        manifest.files = {name: FileEntry(**entry) for name, entry in content["files"].items()}
        manifest.modules = {name: ModuleEntry(**entry) for name, entry in content["modules"].items()}
        if manifest.best is not None:
            manifest.best = BestValue(**content["best"])
        if manifest.mesh is not None:
            manifest.mesh = SavedMesh(**content["mesh"])
        if manifest.parent is not None:
            manifest.parent = Parent(**content["parent"])
        return manifest

    def to_json(self) -> dict[str, Any]:
        """What is written, with its checksum."""
        fields = {name: getattr(self, name) for name in self._stored()}
        content: dict[str, Any] = json.loads(json.dumps(_with_dicts_for_records(fields)))
        return {**content, "sha256": seal(content)}

    @classmethod
    def _stored(cls) -> list[str]:
        return [one.name for one in dataclasses.fields(cls) if one.name not in _NOT_STORED]


def _with_dicts_for_records(value: Any) -> Any:
    if isinstance(value, (FileEntry, ModuleEntry, BestValue, Parent, SavedMesh)):
        return value._asdict()
    if isinstance(value, dict):
        return {key: _with_dicts_for_records(item) for key, item in value.items()}
    return value


def load(checkpoint: Path) -> dict[str, Any]:
    """The content of a checkpoint's manifest, of which only the number of its format has been checked."""
    path = checkpoint / file_names.MANIFEST
    try:
        content = json.loads(path.read_bytes()) if path.is_file() else None  # Reading a pipe would never end.
    except (FileNotFoundError, ValueError):
        content = None
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise Damaged(f"its {file_names.MANIFEST} cannot be read")
    return content


def is_checkpoint(path: Path) -> bool:
    """Whether this is one checkpoint, whatever its name. A run's folder may hold a manifest of the user's."""
    if file_names.serial_of(path) and any((path / name).exists() for name in (file_names.STATE, file_names.MANIFEST)):
        return True
    try:
        return load(path).keys() >= {"files", "sha256", "run_id", "experiment"}
    except (OSError, Damaged):
        return False


def seal(content: dict[str, Any]) -> str:
    """The checksum of a manifest's own content."""
    rest = {key: value for key, value in content.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()


def is_file_name(name: Any) -> bool:
    """Whether a checkpoint can have a file of this name."""
    if not isinstance(name, str) or name.lower() in (file_names.MANIFEST, file_names.HISTORY, file_names.SHARDS):
        return False
    return _FILE_NAME.fullmatch(name) is not None


def require_sound(content: dict[str, Any]) -> None:
    """Raises ``Damaged``, unless the content fits its checksum and names only files inside the checkpoint."""
    if fault := _fault_of_fields(content) or _fault_of_files(content["files"]) or _fault_of_modules(content):
        raise Damaged(f"its {file_names.MANIFEST} {fault}")


def _fault_of_fields(content: dict[str, Any]) -> str | None:
    if content.get("sha256") != seal(content):
        return "does not match its checksum"
    for key, kind in _REQUIRED.items():
        if not isinstance(content.get(key), kind):
            return f"has no valid {key!r}"
    if not _RUN_ID.fullmatch(content["run_id"]):
        return "has no valid 'run_id'"
    for key, record in {"best": BestValue, "parent": Parent, "mesh": SavedMesh}.items():
        if content.get(key) is not None and not _is_record(content[key], record):
            return f"has no valid {key!r}"
    return None


def _fault_of_files(files: dict[str, Any]) -> str | None:
    for name, entry in files.items():
        if not is_file_name(name):
            return f"lists {name!r}, which is no name of a file inside a checkpoint"
        if not _is_record(entry, FileEntry) or type(entry["bytes"]) is not int:
            return f"has no size and checksum for {name}"
    return None if file_names.STATE in files else f"does not list {file_names.STATE}"


def _fault_of_modules(content: dict[str, Any]) -> str | None:
    for name, entry in content["modules"].items():
        if not _is_record(entry, ModuleEntry):
            return f"has no valid entry for the module {name!r}"
        if entry["file"] not in [None, *content["files"]]:
            return f"takes weights from {entry['file']!r}, which is not among its files"
    return None


def _is_record(entry: Any, record: Any) -> bool:
    return isinstance(entry, dict) and entry.keys() == set(record._fields)

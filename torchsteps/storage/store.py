"""Reading a run's folder: its checkpoints, their manifests, and whether they are sound.

``docs/format.md`` describes the files.
"""

import hashlib
import json
import math
import os
import pickle
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..ranks.group import Ranks
from ..state import codec
from ..support import keys, rehearsal
from ..support.errors import CheckpointError, PipeError, warn
from ..support.keys import File, Manifest, State, Tag
from . import journal, safetensors, saved_devices, url_folder
from .client import Url
from .manifest import fault_of

FORMAT = 2  # A checkpoint that holds nothing which format 1 lacks is written as format 1.
_NAME = re.compile(File.CHECKPOINT_PATTERN)

PathLike = str | os.PathLike[str]


class Damaged(Exception):
    """A checkpoint's files are not the ones that were written."""


def checkpoint_name(serial: int, step: int) -> str:
    return File.CHECKPOINT.format(serial, step)


def serial_of(path: PathLike) -> int:
    match = _NAME.fullmatch(os.path.basename(path))
    return int(match[1]) if match else 0


def checkpoints(folder: Path) -> list[Path]:
    """The checkpoints in a run's folder, the newest first."""
    found = [path for path in folder.iterdir() if serial_of(path) and path.is_dir()] if folder.is_dir() else []
    return sorted(found, key=serial_of, reverse=True)


def names_in(folder: Path) -> list[str]:
    """Those of its checkpoints, the newest first; or if it is one itself, an empty name."""
    return [""] if is_checkpoint(folder) else [path.name for path in checkpoints(folder)]


def file_entry(path: Path, most: float = math.inf) -> dict[str, Any]:
    """The size and checksum of a file, or of its first bytes."""
    size, checksum = 0, hashlib.sha256()
    with path.open("rb") as file:
        while part := file.read(int(min(2**20, most - size))):
            size += len(part)
            checksum.update(part)
    return keys.FILE_ENTRY.pack(size, checksum.hexdigest())


def check_place(name: str, folder: Any) -> Path | Url:
    """A run's folder or its URL, as an argument."""
    if isinstance(folder, Url):
        return folder
    if not isinstance(folder, (str, os.PathLike)) or not os.fspath(folder):
        raise PipeError(f'{name} needs the path of a folder, such as "runs/a", not {folder!r}.')
    text = re.sub("^file://", "", os.fspath(folder))
    if not (url := re.match(r"([\w+.-]+::)*[A-Za-z][\w+.-]+:/(/?)", text)):
        return Path(text).expanduser()
    if not url[2]:
        raise PipeError(f"{name} got {Url(text)}, which is a URL that has lost a slash, as in a Path. Give it as text.")
    return Url(text.rstrip("/") if url.end() < len(text) else text)


def check_folder(name: str, folder: Any) -> Path:
    if isinstance(place := check_place(name, folder), Url):
        raise PipeError(
            f"{name} needs a folder on a local or mounted disk, and {place} is a URL. Only ts.Checkpoint takes one: "
            "pipe that after trainer.pipeline(...)."
        )
    return place


def is_checkpoint(path: Path) -> bool:
    """Whether this is one checkpoint, whatever its name. A run's folder may hold a manifest of the user's."""
    with suppress(OSError, ValueError, TypeError):
        found = set(_read_manifest(path))
        if {Manifest.FORMAT, Manifest.FILES, Manifest.SHA256, Manifest.RUN_ID, Manifest.EXPERIMENT} <= found:
            return True
    return bool(serial_of(path)) and ((path / File.STATE).exists() or (path / File.MANIFEST).exists())


def best_of(saved: "Saved") -> tuple[str, str, int] | None:
    """The name and mode by which the run was looking for its best checkpoint, and since which serial number."""
    best = saved.manifest[Manifest.BEST]
    return best and (*keys.BEST.unpack(best)[:2], saved.manifest.get(Manifest.BEST_SINCE, 0))  # type: ignore[no-any-return]


def _size(entry: dict[str, Any]) -> int:
    return int(keys.FILE_ENTRY.unpack(entry)[0])


def _read_manifest(path: Path) -> Any:
    file = path / File.MANIFEST
    if not file.is_file():  # Reading a pipe or a device would never end.
        raise FileNotFoundError(file)
    return json.loads(file.read_bytes())


@dataclass(frozen=True)
class Saved:
    """One checkpoint on disk."""

    path: Path
    manifest: dict[str, Any]
    place: str  # as the user knows it
    mirror: url_folder.Mirror | None  # which must last as long as this

    @classmethod
    def open(cls, path: Path) -> "Saved":
        """Every checkpoint that is read comes through here. Its manifest then names only files inside it."""
        try:
            manifest = _read_manifest(path)
            version = int(manifest[Manifest.FORMAT])
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError) as error:
            raise Damaged(f"its {File.MANIFEST} cannot be read") from error
        if version > FORMAT:
            raise CheckpointError(
                f"{url_folder.shown(path)} is in checkpoint format {version}, and this torchsteps reads formats up to "
                f"{FORMAT}. Upgrade torchsteps to open it."
            )
        if fault := fault_of(manifest):
            raise Damaged(f"its {File.MANIFEST} {fault}")
        return cls.of(path, manifest)

    @classmethod
    def of(cls, path: Path, manifest: dict[str, Any]) -> "Saved":
        return cls(path, manifest, url_folder.shown(path), url_folder.mirror_of(path))

    def verify(self, ranks: Ranks, with_weights: bool = True) -> None:
        """Check every file, or only those that a report needs. The ranks share the work."""
        files, faults = sorted(self.manifest[Manifest.FILES].items()), []
        files = [pair for pair in files if with_weights or pair[0].split("/")[0] in (File.STATE, File.HISTORY)]
        if self.mirror is not None:
            self.mirror.fetch(self.path, {name: _size(entry) for name, entry in files})
        for name, entry in files[ranks.rank :: ranks.size]:
            try:
                if not (self.path / name).is_file():
                    faults.append(f"{name} is missing")
                elif file_entry(self.path / name, _size(entry) if name == File.JOURNAL else math.inf) != entry:
                    faults.append(f"{name} does not match its checksum")
            except FileNotFoundError:  # A live run has pruned it.
                faults.append(f"{name} is missing")
        if faults := [fault for share in ranks.gather(faults) for fault in share]:
            raise Damaged(", ".join(faults))

    def file(self, name: str) -> Path:
        """Only what the manifest lists has been checked."""
        if name not in self.manifest[Manifest.FILES]:
            raise self.refusal(f"its {File.MANIFEST} does not list {name}")
        return self.path / name

    def refusal(self, cause: str) -> CheckpointError:
        return CheckpointError(
            f"{self.place} is not as torchsteps writes a checkpoint: {cause}. Nothing in it was run. Use another "
            "checkpoint, or get this one again from its source."
        )

    def read(
        self, name: str = File.STATE, shard: Callable[[Any], Any] = lambda value: None, home: torch.device | None = None
    ) -> Any:
        """A file of plain data.

        Args:
            name: Which file.
            shard: Makes what takes the place of each sharded tensor.
            home: The device of the run. With it, the state of pieces and objects goes back to its devices.
        """
        content = self._load(name, mmap=False)
        if home is not None and State.DEVICES in content:
            then, places = keys.DEVICES.unpack(content[State.DEVICES])
            content |= {
                part: saved_devices.moved(content[part], places[part], saved_devices.Devices(then, home))
                for part in places
            }
        return codec.decode(content, {Tag.SHARD: shard})

    def peek(self, part: str) -> Any:
        """One part of the state file. The tensors of the others are not read."""
        return codec.decode(self._load(File.STATE, mmap=True)[part], {Tag.SHARD: lambda value: None})

    def _load(self, name: str, mmap: bool) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Validating sparse tensor")  # The user has no choice in that.
            try:
                content = torch.load(self.file(name), map_location="cpu", weights_only=True, mmap=mmap)
            except pickle.UnpicklingError:  # torch's message would advise loading it with no protection.
                raise self.refusal(f"{name} holds more than plain data") from None
        run_id = self.manifest[Manifest.RUN_ID]
        if content.get(State.RUN, {}).get(Manifest.RUN_ID, run_id) != run_id:
            raise self.refusal(f"{name} belongs to another run")
        return content

    def run_state(self, run: dict[str, Any]) -> dict[str, Any]:
        """A saved run's state, with the parts of its history that have files of their own."""
        records, types, others, tails, blocks = keys.HISTORY.unpack({**run[keys.RUN_HISTORY], keys.BLOCKS: {}})
        for name, entry in self.manifest[Manifest.FILES].items():
            if name == File.JOURNAL:
                tails = {**tails, **journal.read(self.path / name, _size(entry), len(types))}
            elif name.startswith(f"{File.HISTORY}/"):
                blocks.update(safetensors.read(self.path / name))
        return {**run, keys.RUN_HISTORY: keys.HISTORY.pack(records, types, others, tails, blocks)}


def choose(
    folder: Path, ranks: Ranks, best: bool = False, with_weights: bool = True
) -> tuple[Saved | None, list[Path]]:
    """The checkpoint to resume from, and the damaged ones that are newer than it.

    That is the newest sound one whose weights are finite, or if there is none, the newest sound one.
    """
    paths = [folder / name for name in ranks.first(names_in(folder))]
    damaged: dict[Path, str] = {}
    chosen = not_finite = watched = None
    for path in paths:
        try:
            saved = Saved.open(path)
            watched = watched or best_of(saved)  # Earlier starts of the run may have watched other values.
            if best and not (saved.manifest[Manifest.IS_BEST] and best_of(saved) == watched):
                continue
            saved.verify(ranks, with_weights)
        except Damaged as fault:
            if ranks.size == 1 and path != folder and not os.path.lexists(path):  # A live run has pruned it.
                return choose(folder, ranks, best, with_weights)
            damaged[path] = str(fault)
            continue
        # The update that followed the best value may have ruined only the weights to resume with.
        if saved.manifest[Manifest.FINITE] or (
            best and State.BEST_WEIGHTS in saved.manifest.get(Manifest.OTHER_WEIGHTS, ())
        ):
            chosen = saved
            break
        not_finite = not_finite or saved
    faults = "; ".join(f"{path.name}: {fault}" for path, fault in damaged.items())
    if damaged and not (chosen or not_finite):
        raise CheckpointError(
            f"Every {'best ' * best}checkpoint in {url_folder.shown(folder)} is damaged ({faults}). Restore one from a "
            "backup, or start anew with Checkpoint(..., resume=False) or in another folder."
        )
    if ranks.rank == 0:
        if damaged:
            used: Any = chosen or not_finite
            warn(f"A checkpoint in {url_folder.shown(folder)} is damaged ({faults}). Using {used.path.name}.")
        if chosen and not_finite:
            warn(f"The weights in {not_finite.place} are not finite. Using {chosen.path.name}, the last finite one.")
    return chosen or not_finite, list(damaged)


def to_read(folder: PathLike | Url) -> tuple[Path, url_folder.Mirror | None]:
    """The folder on this machine. For a URL that lasts as long as the mirror."""
    try:
        place = check_place("This", folder)
        mirror = url_folder.Mirror(place) if isinstance(place, Url) else None
    except PipeError as error:
        raise CheckpointError(str(error)) from None
    if mirror is None:
        return rehearsal.director.to_read(place), None  # type: ignore[arg-type]
    mirror.pull()
    return mirror.path, mirror


def require(folder: PathLike | Url, best: bool = False, with_weights: bool = True) -> Saved:
    """The newest sound checkpoint, or the best one, for one process to read. No weights are downloaded in vain."""
    path, mirror = to_read(folder)
    saved, _ = choose(path, Ranks(), best, with_weights or mirror is None)
    if saved is not None:
        return saved
    if best and names_in(path):
        raise CheckpointError(
            f"{url_folder.shown(path)} holds no best checkpoint. If you have renamed or moved that one, give its own "
            'path. If not, train with Checkpoint(..., best="valid/loss"), or leave best=False.'
        )
    raise no_checkpoint(path)


def no_checkpoint(path: Path) -> CheckpointError:
    cause = "holds no checkpoint" if path.is_dir() else "is no folder"
    return CheckpointError(f"{url_folder.shown(path)} {cause}. Give the folder that a run's Checkpoint wrote to.")

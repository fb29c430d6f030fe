"""``Store``, the place of a run's checkpoints, and ``Saved``, one checkpoint in it.

``docs/format.md`` describes the files. ``folder_store.py`` and ``url_store.py`` have the two kinds of store.
"""

import math
import pickle
import warnings
from abc import abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event
from typing import Any, Protocol

import torch

from ..ranks.group import Ranks
from ..state import codec
from ..support.errors import CheckpointError
from . import file_names, journal, manifest, migrate, own_files, saved_devices, weight_files
from .manifest import Damaged as Damaged
from .manifest import FileEntry, Manifest
from .own_files import Start

SHARD_TAG = "shard"  # marks, in a state file, a tensor that is among the shards


class Store(Protocol):
    """A run's folder, on a disk or at a URL. If that folder is itself one checkpoint, this has the name "".

    One process locks it, and only that one changes it. The other ranks only add their files to a draft.

    Attributes:
        path: A folder on this machine. It has each checkpoint's manifest, and the other files once they are fetched.
        is_shared: Whether all ranks see the same files in ``path``, or each has a copy.
    """

    path: Path
    is_shared: bool

    # Reading

    @abstractmethod
    def shown(self, name: str = "") -> str:
        """The folder, or one of its checkpoints, as the user knows it."""

    @abstractmethod
    def refresh(self) -> None:
        """Learn what other processes have changed."""

    @abstractmethod
    def fetch(self, name: str, files: Mapping[str, FileEntry]) -> None:
        """Bring these files of a checkpoint into ``path``, if they still exist."""

    @abstractmethod
    def health(self, saved: "Saved") -> str:
        """Check a checkpoint without a download. Says how far that went, or raises ``Damaged``."""

    @abstractmethod
    def is_in_use(self) -> bool | None:
        """Whether a live run has locked it, or None if that cannot be told."""

    def is_checkpoint(self) -> bool:
        return manifest.is_checkpoint(self.path)

    def names(self) -> list[str]:
        """Those of its checkpoints, the newest first."""
        if self.is_checkpoint():
            return [""]
        if not self.path.is_dir():
            return []
        found = [path.name for path in self.path.iterdir() if file_names.serial_of(path) and path.is_dir()]
        return sorted(found, key=file_names.serial_of, reverse=True)

    def open(self, name: str) -> "Saved":
        """A checkpoint in the present format, whose files are yet to be verified. Raises ``Damaged``."""
        return Saved(self, name, read_manifest(self.path / name, self.shown(name)), self.shown(name))

    def no_checkpoint(self) -> CheckpointError:
        cause = "holds no checkpoint" if self.path.is_dir() else "is no folder"
        return CheckpointError(f"{self.shown()} {cause}. Give the folder that a run's Checkpoint wrote to.")

    def starts(self) -> list[Start]:
        """Of all the runs that the folder has had, the latest last."""
        return [Start(**start) for start in own_files.saved_starts(self.path)[1]]

    def unsaved_run(self) -> str | None:
        """The id of a run that was killed before its first checkpoint, so that its trackers know it again."""
        _, identity = own_files.saved_identity(self.path)
        return identity["run_id"] if identity.get("unsaved") else None

    # Changing

    @abstractmethod
    def lock(self) -> Collection[str]:
        """Keep other runs out. Returns the names of the checkpoints that earlier starts began and did not finish."""

    @abstractmethod
    def unlock(self, after: Event | None = None) -> None:
        """End the use of the store. ``after`` is set once nothing is being written."""

    @abstractmethod
    def write_json(self, path: Path, content: Mapping[str, Any], indent: int | None = None) -> None:
        """Replace one of the small files beside the checkpoints."""

    @abstractmethod
    def set_aside(self, names: list[str], label: str) -> None:
        """Move checkpoints into a new subfolder, where nothing resumes from them or prunes them."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Delete a checkpoint, at the latest in ``tidy``. After an ``OSError``, another call goes on with it."""

    @abstractmethod
    def note_unannounced(self, name: str | None) -> None:
        """Remember the checkpoint for which ``on_save`` is still to be called."""

    @abstractmethod
    def is_unannounced(self, name: str) -> bool:
        """Whether a resume from this checkpoint must call ``on_save``."""

    def name_run(self, run_id: str, is_saved: bool) -> None:
        path, found = own_files.saved_identity(self.path)
        identity = {"format": 1, "run_id": run_id}
        if not is_saved:
            identity["unsaved"] = True
        if found != identity:
            self.write_json(path, identity)

    def add_start(self, start: Start) -> None:
        path, earlier = own_files.saved_starts(self.path)
        self.write_json(path, {"format": 1, "starts": [*earlier, start._asdict()]}, indent=1)

    # Saving, in the order of the calls

    def draft(self, name: str) -> Path:
        """The folder into which a checkpoint's files are written."""
        return file_names.partial(self.path / name)

    @abstractmethod
    def prepare(self, name: str) -> list[str]:
        """On each rank, before it writes into the draft. Returns warnings."""

    @abstractmethod
    def reserve(self, name: str, files: Collection[str]) -> None:
        """With the lock, once all ranks have written these files."""

    @abstractmethod
    def upload(self, name: str, files: Collection[str]) -> None:
        """On each rank, with the files that it has written."""

    @abstractmethod
    def commit(self, name: str) -> None:
        """With the lock, once the draft has its manifest. From here on, the checkpoint counts."""

    @abstractmethod
    def tidy(self) -> None:
        """With the lock, after pruning."""

    @abstractmethod
    def discard(self, name: str) -> None:
        """With the lock, if the save has failed. Raises if the cause is that another run has taken the store over."""

    @abstractmethod
    def what_is_left(self) -> str:
        """A sentence on the checkpoint to resume from, after a save has failed."""


def read_manifest(checkpoint: Path, place: str) -> Manifest:
    """Every checkpoint that is read comes through here. Its manifest then names only files inside it."""
    content = manifest.load(checkpoint)
    if content["format"] > manifest.FORMAT:
        raise CheckpointError(
            f"{place} is in checkpoint format {content['format']}, and this torchsteps reads formats up to "
            f"{manifest.FORMAT}. Upgrade torchsteps to open it."
        )
    manifest.require_sound(content)
    return migrate.upgrade_manifest(content)


def taken_over(store: Store) -> CheckpointError:
    return CheckpointError(f"Another run has been started on {store.shown()} since this one, and has taken it over.")


@dataclass(frozen=True)
class Saved:
    """One checkpoint."""

    store: Store
    name: str
    manifest: Manifest
    place: str  # as the user knows it
    unchecked: set[str] = field(default_factory=set)  # the files that :meth:`verify` has left for later

    @property
    def path(self) -> Path:
        return self.store.path / self.name

    def verify(self, ranks: Ranks, with_weights: bool = True, on_demand: bool = False) -> None:
        """Check every file, or only those that a report needs. The ranks share the work. Raises ``Damaged``.

        With ``on_demand``, the files of single ranks wait until :meth:`file` is asked for them.
        """
        names = [name for name in sorted(self.manifest.files) if with_weights or _is_for_a_report(name)]
        if on_demand:
            names = [name for name in names if file_names.writer_of(name) is None]
        if self.store.is_shared:
            own = names[ranks.rank :: ranks.size]
        else:  # Each fetches the files that it is likely to need.
            names = own = [name for name in names if self._checker_of(name, ranks) == ranks.rank]
        self.store.fetch(self.name, {name: self.manifest.files[name] for name in own})
        if faults := [fault for share in ranks.gather(list(map(self._fault_of, own))) for fault in share if fault]:
            raise Damaged(", ".join(dict.fromkeys(faults)))
        self.unchecked.clear()
        self.unchecked.update(self.manifest.files.keys() - set(names))

    def _checker_of(self, name: str, ranks: Ranks) -> int:
        writer = file_names.writer_of(name)
        return ranks.rank if writer is None else min(writer * ranks.size // self.manifest.ranks, ranks.size - 1)

    def _fault_of(self, name: str) -> str | None:
        path, entry = self.path / name, self.manifest.files[name]
        most = entry.bytes if name == file_names.JOURNAL else math.inf  # Later checkpoints add to the journal.
        try:
            found = FileEntry.of(path, most) if path.is_file() else None
        except FileNotFoundError:  # A live run has just pruned it.
            found = None
        if found is None:
            return f"{name} is missing"
        return None if found == entry else f"{name} does not match its checksum"

    def file(self, name: str) -> Path:
        """One that the manifest lists, fetched and checked. Raises ``Damaged``."""
        if name not in self.manifest.files:
            raise self.refusal(f"its {file_names.MANIFEST} does not list {name}")
        if name in self.unchecked:
            self.store.fetch(self.name, {name: self.manifest.files[name]})
            if fault := self._fault_of(name):
                raise Damaged(fault)
            self.unchecked.remove(name)
        return self.path / name

    def refusal(self, cause: str) -> CheckpointError:
        return CheckpointError(
            f"{self.place} is not as torchsteps writes a checkpoint: {cause}. Nothing in it was run. Use another "
            "checkpoint, or get this one again from its source."
        )

    def read(self, name: str = file_names.STATE) -> Any:
        """A file of plain data, with None for each tensor that is among the shards."""
        return codec.decode(self.read_encoded(name), {SHARD_TAG: lambda value: None})

    def read_encoded(self, name: str, home: torch.device | None = None, mmap: bool = False) -> dict[str, Any]:
        """With ``home``, the device of the run, the state of pieces and objects goes back to its devices."""
        content = self._load(name, mmap)
        if home is not None and content.get("devices"):
            content |= saved_devices.SavedDevices(**content["devices"]).move_back(content, home)
        return content

    def peek(self, part: str) -> Any:
        """One part of the state file. The tensors of the others are not read."""
        return codec.decode(self._load(file_names.STATE, mmap=True)[part], {SHARD_TAG: lambda value: None})

    def _load(self, name: str, mmap: bool) -> dict[str, Any]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Validating sparse tensor")  # The user has no choice in that.
            try:
                content = torch.load(self.file(name), map_location="cpu", weights_only=True, mmap=mmap)
            except pickle.UnpicklingError:  # torch's message would advise loading it with no protection.
                raise self.refusal(f"{name} holds more than plain data") from None
        if content.get("run", {}).get("run_id", self.manifest.run_id) != self.manifest.run_id:
            raise self.refusal(f"{name} belongs to another run")
        return migrate.upgrade_state(content, self.manifest, self.path)

    def run_state(self, run: dict[str, Any]) -> dict[str, Any]:
        """A saved run's state, with the parts of its history that have files of their own."""
        history = {**run["history"], "blocks": {}}
        for name, entry in self.manifest.files.items():
            if name == file_names.JOURNAL:
                columns = journal.read(self.path / name, entry.bytes, len(history["types"]))
                history["tails"] = {**history["tails"], **columns}
            elif name.startswith(f"{file_names.HISTORY}/"):
                history["blocks"].update(weight_files.read(self.path / name))
        return {**run, "history": history}


def _is_for_a_report(name: str) -> bool:
    return name.partition("/")[0] in (file_names.STATE, file_names.HISTORY)

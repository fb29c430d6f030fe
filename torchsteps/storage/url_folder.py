"""A run's folder at a URL, seen through a folder on this machine.

That folder holds the manifests and the small JSON files, so the code for folders on disk can choose and prune in it.
The other files are fetched when a checkpoint is verified. Nothing up there counts before its manifest is there.

Before a checkpoint is uploaded or deleted, a note is put beside it that lists its files. A later start learns from the
notes which names are in use, and which files it may clear away. It deletes no others.
"""

import json
import os
import re
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from ..support.errors import CheckpointError
from ..support.keys import File, Manifest
from .client import Client, Url
from .manifest import is_file_name

_SMALL = [form.format(name) for name in (File.RUN, File.STARTS, File.CONFIG) for form in ("{}", File.IF_TAKEN)]
_NOTE = re.compile(rf"{re.escape(File.PARTIAL)}({File.CHECKPOINT_PATTERN})\.[0-9a-f]+")
_mirrors: "weakref.WeakValueDictionary[Path, Mirror]" = weakref.WeakValueDictionary()


def mirror_of(path: Path) -> "Mirror | None":
    return _mirrors.get(path) or _mirrors.get(path.parent)


def shown(path: Path) -> str:
    """A run's folder or one of its checkpoints, as the user knows it."""
    mirror = mirror_of(path)
    return str(path if mirror is None else mirror.url if path == mirror.path else mirror.url / path.name)


def taken_over(place: Path | Url) -> CheckpointError:
    return CheckpointError(f"Another run has been started on {place} since this one, and has taken it over.")


class Mirror:
    """Its folder goes when it does.

    Attributes:
        unfinished: The names of the checkpoints up there that have no manifest, or are about to be uploaded.
    """

    def __init__(self, url: Url) -> None:
        self.url, self._client = url, Client(url)
        scratch = Path(tempfile.mkdtemp(prefix="torchsteps-"))
        self.path = scratch / "run"
        self.close = weakref.finalize(self, _remove, scratch, os.getpid())
        self.unfinished: set[str] = set()
        self._whole: dict[str, list[str]] = {}  # the checkpoints up there, and their files
        self._notes: dict[str, str] = {}  # for each, the name of its checkpoint
        self._small: dict[str, bytes] = {}
        self._token = uuid.uuid4().hex
        self._earlier_token: bytes | None = None  # until this start changes something
        _mirrors[self.path] = self

    def pull(self) -> None:
        """Learn what is up there."""
        try:
            names = self._client.names()
        except FileNotFoundError:
            return
        self.path.mkdir(exist_ok=True)
        for name in names:
            if re.fullmatch(File.CHECKPOINT_PATTERN, name):
                self._pull_checkpoint(name)
            elif note := _NOTE.fullmatch(name):
                self._notes[name] = note[1]
                self.unfinished.add(note[1])
            elif name in (*_SMALL, File.MANIFEST) and (content := self._client.read(name)) is not None:
                self._small[name] = content
                (self.path / name).write_bytes(content)
            elif re.fullmatch(r"[a-z-]+-\d+", name):  # Checkpoints that are set aside need a name that is free.
                (self.path / name).mkdir(exist_ok=True)

    def _pull_checkpoint(self, name: str) -> None:
        if (manifest := self._client.read(f"{name}/{File.MANIFEST}")) is None:
            self.unfinished.add(name)
        else:
            (self.path / name).mkdir(exist_ok=True)
            (self.path / name / File.MANIFEST).write_bytes(manifest)
            self._whole[name] = _files_in(manifest)

    def fetch(self, checkpoint: Path, sizes: Mapping[str, int]) -> None:
        """A file that is missing up there stays missing here. If the whole checkpoint has gone, it goes here too."""
        there = "" if checkpoint == self.path else f"{checkpoint.name}/"
        for name, size in sizes.items():
            if (checkpoint / name).exists():
                continue
            (checkpoint / name).parent.mkdir(exist_ok=True)
            try:
                self._client.download(there + name, checkpoint / name, size)
            except FileNotFoundError:
                if there and self._client.read(there + File.MANIFEST) is None:
                    shutil.rmtree(checkpoint)
                    self.pull()
                    return

    def sizes(self, checkpoint: Path) -> dict[str, int]:
        return self._client.sizes("" if checkpoint == self.path else checkpoint.name)

    def take(self) -> None:
        """There is no lock. The latest start owns the folder, and an earlier one learns that when it next saves."""
        self._earlier_token = self._client.read(File.LOCK)
        self._client.write(File.LOCK, self._token.encode())
        self.path.mkdir(exist_ok=True)
        self.pull()

    def give_back(self) -> None:
        """A start that has changed nothing, as one that was refused, lets the earlier one go on."""
        with suppress(CheckpointError):
            if self._earlier_token is not None and self._is_ours():
                self._client.write(File.LOCK, self._earlier_token)

    def _is_ours(self) -> bool:
        return self._client.read(File.LOCK, for_a_write=True) in (self._token.encode(), None)

    def _note_of(self, name: str) -> str:
        return f"{File.PARTIAL}{name}.{self._token}"

    def _write_note(self, name: str, files: Iterable[str]) -> None:
        self._notes[self._note_of(name)] = name
        self._client.write(self._note_of(name), json.dumps({Manifest.FILES: list(files)}).encode())

    def _delete_note(self, note: str) -> None:
        self._client.delete(note)
        del self._notes[note]

    def begin(self, name: str, files: Iterable[str]) -> None:
        """Reserve a checkpoint's name. Either we see a later start's token here, or that start sees the note."""
        self._earlier_token = None
        self._write_note(name, files)
        if not self._is_ours():
            self._delete_note(self._note_of(name))
            raise taken_over(self.url)

    def upload(self, name: str, draft: Path, files: Iterable[str]) -> None:
        for file in files:
            self._client.write(f"{name}/{file}", draft / file)

    def complete(self, name: str, draft: Path) -> None:
        files = _files_in((draft / File.MANIFEST).read_bytes())
        if self._is_ours():
            self.upload(name, draft, [File.MANIFEST])
            # If that took long, a later start may have cleared the other files away.
            if self._is_ours() or self._client.sizes(name).keys() >= set(files):
                self._whole[name] = files
                return
        self._delete(name, files)
        raise taken_over(self.url)

    def clear_leftovers(self) -> None:
        """Of uploads and deletions that were cut short. Call it after a save: an earlier run has then given up."""
        for note, name in list(self._notes.items()):
            if name not in self._whole and self._client.read(f"{name}/{File.MANIFEST}") is None:
                self._delete_files(name, _files_in(self._client.read(note) or b""))
                self._client.delete(f"{name}/{File.MANIFEST}")  # It may have arrived meanwhile.
            self._delete_note(note)

    def push(self) -> None:
        """Do up there what was done here: to the small files, and to checkpoints that were pruned or set aside."""
        small = {name: (self.path / name).read_bytes() for name in _SMALL if (self.path / name).is_file()}
        changed = {name: content for name, content in small.items() if content != self._small.get(name)}
        gone = sorted(name for name in self._whole if not (self.path / name).exists())
        if not (changed or gone or self._notes):
            return
        if not self._is_ours():  # The later start may be resuming from what we would prune.
            raise taken_over(self.url)
        if changed or gone:
            self._earlier_token = None
        for name, content in changed.items():
            self._client.write(name, content)
            self._small[name] = content
        for name in gone:
            if aside := next(self.path.glob(f"*/{name}"), None):
                self._move(name, aside.parent.name)
            else:
                self._delete(name, self._whole[name])
            del self._whole[name]

    def _move(self, name: str, into: str) -> None:
        sizes = self._client.sizes(name)
        for file in sorted(sizes, key=lambda file: file == File.MANIFEST):
            self._client.copy(f"{name}/{file}", f"{into}/{name}/{file}", sizes[file])
        self._delete(name, list(sizes))

    def _delete(self, name: str, files: list[str]) -> None:
        self._write_note(name, files)
        self._delete_files(name, files)
        self._delete_note(self._note_of(name))

    def _delete_files(self, name: str, files: list[str]) -> None:
        for file in dict.fromkeys((File.MANIFEST, *files)):
            self._client.delete(f"{name}/{file}")
        for folder in (f"{name}/{File.HISTORY}", f"{name}/{File.SHARDS}", name):
            self._client.delete_if_empty(folder)


def _files_in(listing: bytes) -> list[str]:
    """Those that a manifest or a note lists."""
    with suppress(ValueError, KeyError, TypeError):
        return [name for name in json.loads(listing)[Manifest.FILES] if is_file_name(name)]
    return []


def _remove(scratch: Path, process: int) -> None:
    if os.getpid() == process:  # A loader's worker has a copy of the mirror.
        shutil.rmtree(scratch, ignore_errors=True)

"""A run's folder at a URL, seen through a temporary folder on this machine.

That folder holds the manifests and the small JSON files. The other files are fetched when a checkpoint is verified.
Nothing at the URL counts before its manifest is there.

Before a checkpoint is uploaded or deleted, a note is put beside it that lists its files. A later start learns from the
notes which names are in use, and which files it may clear away. It deletes no others.

There is no lock. The latest start owns the URL, and an earlier one learns that when it next changes something.
"""

import json
import os
import re
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from threading import Event
from typing import Any

from typing_extensions import override

from ..support.errors import CheckpointError
from . import file_names, syncing
from .client import Client, Url
from .file_names import LOCK, MANIFEST, PARTIAL
from .folder_store import move_aside
from .manifest import Damaged, FileEntry, is_file_name
from .store import Saved, Store, taken_over

_OWN = (file_names.RUN, file_names.STARTS, file_names.CONFIG)
_SMALL = (MANIFEST, *_OWN, *map(file_names.IF_TAKEN.format, _OWN))
_NOTE = re.compile(rf"{re.escape(PARTIAL)}({file_names.CHECKPOINT.pattern})\.[0-9a-f]+")
_SET_ASIDE = re.compile(r"[a-z-]+-\d+")


class UrlStore(Store):
    """Its temporary folder goes when it does."""

    is_shared = False

    def __init__(self, url: Url) -> None:
        self._url = url
        self._client = Client(url)
        scratch = Path(tempfile.mkdtemp(prefix="torchsteps-"))
        self.path = scratch / "run"
        self._remove_scratch = weakref.finalize(self, _remove_scratch, scratch, os.getpid())
        self._whole: dict[str, list[str]] = {}  # the checkpoints at the URL, and their files
        self._unfinished: set[str] = set()  # those that have no manifest, or are about to be uploaded
        self._pruned: list[str] = []  # those that are yet to be deleted there
        self._notes: dict[str, str] = {}  # for each, the name of its checkpoint
        self._token: str | None = None  # of this start, once it has taken the URL
        self._earlier_token: bytes | None = None  # until this start changes something

    @override
    def shown(self, name: str = "") -> str:
        return str(self._url / name if name else self._url)

    @override
    def refresh(self) -> None:
        try:
            names = self._client.names()
        except FileNotFoundError:
            return
        self.path.mkdir(exist_ok=True)
        for name in names:
            if file_names.serial_of(name):
                self._fetch_manifest(name)
            elif note := _NOTE.fullmatch(name):
                self._notes[name] = note[1]
                self._unfinished.add(note[1])
            elif name in _SMALL and (content := self._client.read(name)) is not None:
                (self.path / name).write_bytes(content)
            elif _SET_ASIDE.fullmatch(name):  # The next such folder needs a name that is free.
                (self.path / name).mkdir(exist_ok=True)

    def _fetch_manifest(self, name: str) -> None:
        if (manifest := self._client.read(f"{name}/{MANIFEST}")) is None:
            self._unfinished.add(name)
        else:
            (self.path / name).mkdir(exist_ok=True)
            (self.path / name / MANIFEST).write_bytes(manifest)
            self._whole[name] = _files_in(manifest)

    @override
    def fetch(self, name: str, files: Mapping[str, FileEntry]) -> None:
        """A file that is missing there stays missing here. If the whole checkpoint has gone, it goes here too."""
        prefix = f"{name}/" if name else ""
        for file, entry in files.items():
            path = self.path / name / file
            if path.exists():
                continue
            path.parent.mkdir(exist_ok=True)
            try:
                self._client.download(prefix + file, path, entry.bytes)
            except FileNotFoundError:
                if name and self._client.read(prefix + MANIFEST) is None:
                    shutil.rmtree(self.path / name)
                    self.refresh()
                    return

    @override
    def health(self, saved: Saved) -> str:
        sizes = self._client.sizes(saved.name)
        if wrong := [file for file, entry in saved.manifest.files.items() if sizes.get(file) != entry.bytes]:
            raise Damaged(f"{', '.join(wrong)} is missing or has another size")
        return "sizes ok"

    @override
    def is_in_use(self) -> None:
        """A run that was killed leaves its token behind."""

    @override
    def lock(self) -> Collection[str]:
        self._earlier_token = self._client.read(LOCK)
        self._token = uuid.uuid4().hex
        self._client.write(LOCK, self._token.encode())
        self.path.mkdir(exist_ok=True)
        self.refresh()
        return self._unfinished

    @override
    def unlock(self, after: Event | None = None) -> None:
        if after is not None and not after.is_set():
            return
        with suppress(CheckpointError):  # A start that has changed nothing lets the earlier one go on.
            if self._earlier_token is not None and self._is_ours():
                self._client.write(LOCK, self._earlier_token)
        self._remove_scratch()

    def _is_ours(self) -> bool:
        return self._client.read(LOCK, for_a_write=True) in (str(self._token).encode(), None)

    def _begin_change(self) -> None:
        if not self._is_ours():
            raise taken_over(self)
        self._earlier_token = None

    @override
    def write_json(self, path: Path, content: Mapping[str, Any], indent: int | None = None) -> None:
        self._begin_change()
        self._client.write(path.name, (json.dumps(content, indent=indent) + "\n").encode())
        syncing.write_json(path, content, indent)

    @override
    def set_aside(self, names: list[str], label: str) -> None:
        self._begin_change()
        aside = move_aside(self.path, names, label)
        for name in sorted(names, key=file_names.serial_of):
            sizes = self._client.sizes(name)
            for file in sorted(sizes, key=lambda file: file == MANIFEST):
                self._client.copy(f"{name}/{file}", f"{aside}/{name}/{file}", sizes[file])
            self._delete(name, list(sizes))

    @override
    def remove(self, name: str) -> None:
        shutil.rmtree(self.path / name, ignore_errors=True)
        self._pruned.append(name)

    @override
    def note_unannounced(self, name: str | None) -> None:
        """Every resume calls ``on_save``."""

    @override
    def is_unannounced(self, name: str) -> bool:
        """What ``on_save`` has made may have gone with the machine."""
        return True

    @override
    def prepare(self, name: str) -> list[str]:
        self.draft(name).mkdir(parents=True, exist_ok=True)
        return []

    @override
    def reserve(self, name: str, files: Collection[str]) -> None:
        """Either we see a later start's token here, or that start sees the note."""
        self._earlier_token = None
        note = self._write_note(name, files)
        if not self._is_ours():
            self._delete_note(note)
            raise taken_over(self)

    @override
    def upload(self, name: str, files: Collection[str]) -> None:
        for file in files:
            self._client.write(f"{name}/{file}", self.draft(name) / file)
        if self._token is None:  # This rank commits nothing.
            self.discard(name)

    @override
    def commit(self, name: str) -> None:
        files = _files_in((self.draft(name) / MANIFEST).read_bytes())
        if self._is_ours():
            self.upload(name, [MANIFEST])
            # If that took long, a later start may have cleared the other files away.
            if self._is_ours() or self._client.sizes(name).keys() >= set(files):
                self._whole[name] = files
                self.draft(name).rename(self.path / name)
                return
        self._delete(name, files)
        raise taken_over(self)

    @override
    def tidy(self) -> None:
        for name in self.names()[1:]:  # This disk may have room for no more than two checkpoints.
            older = self.path / name
            shutil.rmtree(older / file_names.SHARDS, ignore_errors=True)
            for file in [*older.glob("*.pt"), *older.glob("*.safetensors")]:
                file.unlink()
        self._begin_change()  # A later start may be resuming from what we would prune.
        while self._pruned:
            self._delete(self._pruned[0], self._whole.get(self._pruned[0], []))
            self._pruned.pop(0)
        self._clear_leftovers()

    def _clear_leftovers(self) -> None:
        """Of uploads and deletions that were cut short. After our save, an earlier run has given up."""
        for note, name in list(self._notes.items()):
            if name not in self._whole and self._client.read(f"{name}/{MANIFEST}") is None:
                self._delete_files(name, _files_in(self._client.read(note) or b""))
                self._client.delete(f"{name}/{MANIFEST}")  # It may have arrived meanwhile.
            self._delete_note(note)

    @override
    def discard(self, name: str) -> None:
        shutil.rmtree(self.draft(name), ignore_errors=True)

    @override
    def what_is_left(self) -> str:
        if self._token is not None and (names := self.names()):
            return f"{names[0]} is the newest one there."
        return "What was there before is unchanged."

    def _write_note(self, name: str, files: Iterable[str]) -> str:
        note = f"{PARTIAL}{name}.{self._token}"
        self._notes[note] = name
        self._client.write(note, json.dumps({"files": list(files)}).encode())
        return note

    def _delete_note(self, note: str) -> None:
        self._client.delete(note)
        del self._notes[note]

    def _delete(self, name: str, files: list[str]) -> None:
        note = self._write_note(name, files)
        self._delete_files(name, files)
        self._delete_note(note)
        self._whole.pop(name, None)

    def _delete_files(self, name: str, files: list[str]) -> None:
        for file in dict.fromkeys((MANIFEST, *files)):
            self._client.delete(f"{name}/{file}")
        for folder in (f"{name}/{file_names.HISTORY}", f"{name}/{file_names.SHARDS}", name):
            self._client.delete_if_empty(folder)


def _files_in(listing: bytes) -> list[str]:
    """Those that a manifest or a note lists."""
    with suppress(ValueError, KeyError, TypeError):
        return [name for name in json.loads(listing)["files"] if is_file_name(name)]
    return []


def _remove_scratch(scratch: Path, process: int) -> None:
    if os.getpid() == process:  # A loader's worker has a copy of the store.
        shutil.rmtree(scratch, ignore_errors=True)

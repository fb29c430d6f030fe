"""A run's folder at a URL, seen through a folder on this machine.

That folder holds the manifests and the small JSON files, so the code for folders on disk can choose and prune in it.
The other files are fetched when a checkpoint is verified. Nothing up there counts before its manifest is there.
"""

import json
import os
import re
import shutil
import tempfile
import time
import uuid
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Thread
from typing import Any, TypeVar

from ..base import background, randomness
from ..base.errors import CheckpointError, PipeError
from ..base.keys import File, Manifest
from . import secrets

T = TypeVar("T")
PAUSES = (0.5, 2, 8, 16, 32, 64)  # seconds between the tries of a write; a read has only the first three
_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}
_SMALL = [form.format(name) for name in (File.RUN, File.STARTS, File.CONFIG) for form in ("{}", File.IF_TAKEN)]
_mirrors: "weakref.WeakValueDictionary[Path, Mirror]" = weakref.WeakValueDictionary()


@dataclass(frozen=True, repr=False)
class Url:
    """It prints without its password."""

    text: str

    def __repr__(self) -> str:
        return secrets.masked(self.text)

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self.text}/{name}")


def mirror_of(path: Path) -> "Mirror | None":
    return _mirrors.get(path) or _mirrors.get(path.parent)


def shown(path: Path) -> str:
    """A run's folder or one of its checkpoints, as the user knows it."""
    mirror = mirror_of(path)
    return str(path if mirror is None else mirror.url if path == mirror.path else mirror.url / path.name)


def file_system(url: Url) -> tuple[Any, str]:
    with randomness.preserved(devices=False):
        import fsspec

        try:
            return fsspec.core.url_to_fs(url.text)  # type: ignore[no-any-return]
        except ImportError as error:
            package = _PACKAGES.get(url.text.partition(":")[0])
            cure = f" Run: pip install {package}" if package else ""
            raise ImportError(f"{url} needs a package that is missing ({error}).{cure}") from error
        except ValueError as error:
            raise PipeError(f"fsspec cannot open {url}: {secrets.masked(str(error))}.") from None


class Mirror:
    """Its folder goes when it does."""

    def __init__(self, url: Url) -> None:
        self.url, (self._fs, self._root) = url, file_system(url)
        self._is_async = getattr(self._fs, "async_impl", False)  # as the clients of object stores are
        scratch = Path(tempfile.mkdtemp(prefix="torchsteps-"))
        self.path = scratch / "run"
        self.close = weakref.finalize(self, _remove, scratch, os.getpid())
        self._whole: dict[str, list[str]] = {}  # the checkpoints up there, and their files
        self._unfinished: set[str] = set()
        self._small: dict[str, bytes] = {}
        self._token = uuid.uuid4().hex.encode()
        _mirrors[self.path] = self

    def _try(self, what: str, action: Callable[[], T], is_write: bool = False) -> T:
        """In a thread, as the client draws random numbers. A missing file is no failure of a read."""
        result: Future[T] = Future()

        def work() -> None:
            if self._is_async:
                self._fs.loop.call_soon_threadsafe(background.mark_thread)
            try:
                with background.own_random_numbers():
                    value = self._again_and_again(what, action, is_write)
                result.set_result(value)
            except BaseException as error:
                result.set_exception(error)

        Thread(target=work, name="torchsteps-storage", daemon=True).start()
        return result.result()

    def _again_and_again(self, what: str, action: Callable[[], T], is_write: bool) -> T:
        pauses = list(PAUSES if is_write else PAUSES[:3])
        while True:
            try:
                self._fs.invalidate_cache()
                return action()
            except Exception as error:
                if isinstance(error, FileNotFoundError) and not is_write:
                    raise
                is_final = isinstance(error, (FileNotFoundError, PermissionError, NotImplementedError))
                if is_final or "Credentials" in type(error).__name__ or not pauses:
                    cause = secrets.masked(f"{type(error).__name__}: {error}")
                    raise CheckpointError(
                        f"{what} {self.url} has failed ({cause}). Check the URL, the credentials and the network."
                    ) from None
            time.sleep(pauses.pop(0))

    def _read(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return self._try("Reading", lambda: self._fs.cat_file(f"{self._root}/{name}"))  # type: ignore[no-any-return]
        return None

    def pull(self) -> None:
        """Learn what is up there."""
        try:
            entries = self._try("Reading", lambda: self._fs.ls(self._root, detail=True))
        except FileNotFoundError:
            return
        self.path.mkdir(exist_ok=True)
        for entry in entries:
            name = entry["name"].rstrip("/").rpartition("/")[2]
            if re.fullmatch(File.CHECKPOINT_PATTERN, name):
                if (manifest := self._read(f"{name}/{File.MANIFEST}")) is None:
                    self._unfinished.add(name)
                else:
                    (self.path / name).mkdir(exist_ok=True)
                    (self.path / name / File.MANIFEST).write_bytes(manifest)
                    self._whole[name] = _files_in(manifest)
            elif name in (*_SMALL, File.MANIFEST) and (content := self._read(name)) is not None:
                (self.path / name).write_bytes(self._small.setdefault(name, content))
            elif re.fullmatch(r"[a-z-]+-\d+", name):  # Checkpoints that are set aside need a name that is free.
                (self.path / name).mkdir(exist_ok=True)

    def fetch(self, checkpoint: Path, names: Iterable[str]) -> None:
        """A file that is missing up there stays missing here. If the whole checkpoint has gone, it goes here too."""
        there = "" if checkpoint == self.path else f"{checkpoint.name}/"
        draft = self.path.with_name("arriving")
        for name in names:
            if ".." in Path(name).parts or Path(name).is_absolute() or (checkpoint / name).exists():
                continue
            (checkpoint / name).parent.mkdir(exist_ok=True)
            try:
                self._try("Reading", lambda name=name: self._fs.get_file(f"{self._root}/{there}{name}", str(draft)))  # type: ignore[misc]
                draft.replace(checkpoint / name)
            except FileNotFoundError:
                if there and self._read(there + File.MANIFEST) is None:
                    shutil.rmtree(checkpoint)
                    return self.pull()
        return None

    def sizes(self, checkpoint: Path) -> dict[str, int]:
        top = self._root if checkpoint == self.path else f"{self._root}/{checkpoint.name}"
        found = self._try("Reading", lambda: self._fs.find(top, detail=True))
        return {name.removeprefix(f"{top}/"): entry["size"] for name, entry in found.items()}

    def _room_for(self, name: str) -> str:
        target = f"{self._root}/{name}"
        if not self._is_async:  # On an object store this could make a bucket.
            self._fs.makedirs(target.rpartition("/")[0], exist_ok=True)
        return target

    def _write(self, name: str, content: bytes | Path) -> None:
        def put() -> None:
            if isinstance(content, Path):
                self._fs.put_file(str(content), self._room_for(name))
            else:
                self._fs.pipe_file(self._room_for(name), content)

        self._try("Writing to", put, is_write=True)

    def _delete(self, name: str, files: Iterable[str]) -> None:
        """Files of a checkpoint, its manifest first. One by one, as ``rm`` would take a bracket for a pattern."""

        def remove() -> None:
            for file in dict.fromkeys((File.MANIFEST, *files)):
                with suppress(FileNotFoundError):
                    self._fs.rm_file(f"{self._root}/{name}/{file}")
            for folder in () if self._is_async else (f"{name}/{File.HISTORY}", f"{name}/{File.SHARDS}", name):
                with suppress(OSError):
                    self._fs.rmdir(f"{self._root}/{folder}")

        self._try("Deleting from", remove, is_write=True)

    def take(self) -> None:
        """There is no lock. The latest start owns the folder, and an earlier one learns that when it next saves."""
        self._write(File.LOCK, self._token)
        self.path.mkdir(exist_ok=True)
        self.pull()
        while self._unfinished:
            self._delete(name := self._unfinished.pop(), self.sizes(self.path / name))

    def require_ours(self) -> None:
        def token() -> Any:
            with suppress(FileNotFoundError):
                return self._fs.cat_file(f"{self._root}/{File.LOCK}")

        if self._try("Writing to", token, is_write=True) not in (self._token, None):
            raise CheckpointError(f"Another run has been started on {self.url} since this one, and has taken it over.")

    def upload(self, name: str, draft: Path, files: Iterable[str]) -> None:
        for file in files:
            self._write(f"{name}/{file}", draft / file)

    def complete(self, name: str, draft: Path) -> None:
        self.require_ours()
        self.upload(name, draft, [File.MANIFEST])
        self._whole[name] = _files_in((draft / File.MANIFEST).read_bytes())

    def push(self) -> None:
        """Do up there what was done here: to the small files, and to checkpoints that were pruned or set aside."""
        for name in _SMALL:
            if (self.path / name).is_file() and (content := (self.path / name).read_bytes()) != self._small.get(name):
                self._write(name, content)
                self._small[name] = content
        for name in sorted(name for name in self._whole if not (self.path / name).exists()):
            if aside := next(self.path.glob(f"*/{name}"), None):
                self._move(name, aside.parent.name)
            else:
                self._delete(name, self._whole[name])
            del self._whole[name]

    def _move(self, name: str, into: str) -> None:
        def copy(file: str) -> None:
            self._fs.cp_file(f"{self._root}/{name}/{file}", self._room_for(f"{into}/{name}/{file}"))

        for file in sorted(files := self.sizes(self.path / name), key=lambda file: file == File.MANIFEST):
            self._try("Writing to", lambda file=file: copy(file), is_write=True)  # type: ignore[misc]
        self._delete(name, files)


def _files_in(manifest: bytes) -> list[str]:
    with suppress(ValueError, KeyError, TypeError):
        return [name for name in json.loads(manifest)[Manifest.FILES] if ".." not in name.split("/")]
    return []


def _remove(scratch: Path, process: int) -> None:
    if os.getpid() == process:  # A loader's worker has a copy of the mirror.
        shutil.rmtree(scratch, ignore_errors=True)

"""Keeping other runs out of a folder."""

import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from ..support.errors import CheckpointError
from . import file_names

_TRIES, _PAUSE_SECONDS = 10, 0.05  # `torchsteps show` holds a free lock for a moment, to learn that it is free.
_open: set["FolderLock"] = set()
_no_fork = threading.RLock()  # A thread of the data's may start workers while a file is open, and not yet in that set.


class FolderLock:
    """The system drops it when the process dies, however it dies.

    Some file systems have no locks, or keep them for each machine. So the file also names the latest start by a token,
    and an earlier one gives way, as at a URL. That is why we open the file ourselves, and use no ``FileLock``.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path = folder.resolve() / file_names.LOCK
        self._held_until: threading.Event | None = None
        self._closing = threading.Lock()
        for other in list(_open):
            if other._path == self._path and other._held_until is not None:
                other._release_after(other._held_until)
        with self._newly_locked():
            self._earlier_token = self._read()  # until this start saves
            self._write(uuid.uuid4().hex.encode())

    @contextmanager
    def _newly_locked(self) -> Iterator[None]:
        """It stays locked unless something is raised: a second Ctrl-C may come while a slow disk is waited for."""
        with _no_fork:
            self._file = self._path.open("ab", buffering=0)
            _open.add(self)
        try:
            if not _lock(self._file.fileno()):
                raise CheckpointError(
                    f"Another live run is using {self._folder}. Wait until it ends, stop it, or give this run another "
                    "folder."
                )
            yield
        except BaseException:
            self._close()
            raise

    def _close(self) -> None:
        with _no_fork:
            self._file.close()
            _open.discard(self)

    def _read(self) -> bytes | None:
        """A network disk shows what others have written only to a file that is opened again."""
        with suppress(FileNotFoundError), self._path.open("rb", buffering=0) as file:
            file.seek(1)  # Windows lets nobody else read the first byte, which is locked.
            return file.read()
        return None

    def _write(self, token: bytes) -> None:
        self._token = token
        try:
            self._file.truncate(0)
            is_whole = self._file.write(b"\n" + token) > len(token)
            os.fsync(self._file.fileno())
        except OSError:
            is_whole = False
        if not is_whole:  # The disk may have room again by the first save.
            self._token = self._read() or b""

    def is_ours(self) -> bool:
        return self._read() in (self._token, None)

    def renew(self) -> None:
        """Before a save: take the lock again if its file was deleted or replaced."""
        self._earlier_token = None
        with suppress(FileNotFoundError):
            if not self._file.closed and os.path.samestat(os.fstat(self._file.fileno()), self._path.stat()):
                return
        self._close()
        with self._newly_locked():
            self._write(self._token)

    def release(self, after: threading.Event | None = None) -> None:
        """Let go. If a checkpoint is still being written, do so once ``after`` is set."""
        if after is None or after.is_set():
            self._release()
        else:
            self._held_until = after
            threading.Thread(target=self._release_after, args=(after,), name="torchsteps-lock").start()

    def _release_after(self, event: threading.Event) -> None:
        event.wait()
        self._release()

    def _release(self) -> None:
        with self._closing:  # A second close() would return while the first still holds the lock.
            try:
                if not self._file.closed and self._earlier_token is not None and self.is_ours():
                    self._write(self._earlier_token)  # A start that has saved nothing lets the earlier one go on.
            finally:
                self._close()


def _lock(descriptor: int) -> bool:
    """False if another run has the lock."""
    try:
        for _ in range(_TRIES):
            if filelock.lock_descriptor(descriptor, blocking=False):
                return True
            time.sleep(_PAUSE_SECONDS)
    except OSError:  # This file system has no locks, so the token must do.
        return True
    return False


def is_held(folder: Path) -> bool | None:
    """Whether a run is using the folder, or None if its file system cannot tell."""
    path = folder / file_names.LOCK
    try:
        if not path.is_file():
            return False
        # A network disk locks only a file that is open for writing.
        with path.open("r+b" if os.access(path, os.W_OK) else "rb") as file:
            if not filelock.lock_descriptor(file.fileno(), blocking=False):
                return True
            filelock.unlock_descriptor(file.fileno())
    except OSError:
        return None
    return False


def _close_in_child() -> None:
    """Or a loader's worker that outlives a killed run would keep its lock."""
    for lock in list(_open):
        lock._close()
    _no_fork.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_no_fork.acquire, after_in_parent=_no_fork.release, after_in_child=_close_in_child)

"""Keeping other runs out of a folder."""

import errno
import os
import struct
import sys
import threading
import uuid
from contextlib import suppress
from pathlib import Path

from ...support.errors import CheckpointError
from ...support.keys import File

_open: set["Lock"] = set()


class Lock:
    """The system drops it when the process dies, however it dies.

    It belongs to our open file, and not to the process, which would lose it whenever a backup closes that file.

    Some file systems have no locks, or keep them for each machine. So the file also names the latest start, and an
    earlier one gives way, as at a URL.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder.resolve() / File.LOCK
        self._held_until: threading.Event | None = None
        self._closing = threading.Lock()
        for other in [other for other in list(_open) if other._path == self._path and other._held_until]:
            other.release(after=other._held_until, wait=True)
        self._open_and_lock()
        self._earlier_token = self._read()  # until this start saves
        self._write(uuid.uuid4().hex.encode())

    def _open_and_lock(self) -> None:
        self._file = self._path.open("ab", buffering=0)
        self._file.seek(0)
        try:
            _lock(self._file.fileno())
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                self._file.close()
                raise CheckpointError(
                    f"Another live run is using {self._folder}. Wait until it ends, stop it, or give this run another "
                    "folder."
                ) from None
        _open.add(self)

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
            if os.path.samestat(os.fstat(self._file.fileno()), self._path.stat()):
                return
        self._file.close()
        self._open_and_lock()
        self._write(self._token)

    def release(self, after: threading.Event | None = None, wait: bool = False) -> None:
        """Let go. If a checkpoint is still being written, do so once ``after`` is set."""
        if after is not None and not wait and not after.is_set():
            self._held_until = after
            threading.Thread(target=self.release, args=(after, True), name="torchsteps-lock").start()
            return
        if after is not None:
            after.wait()
        with self._closing:  # A second close() would return while the first still holds the lock.
            if not self._file.closed and self._earlier_token is not None and self.is_ours():
                self._write(self._earlier_token)  # A start that has saved nothing lets the earlier one go on.
            self._file.close()
        _open.discard(self)


def is_held(folder: Path) -> bool | None:
    """Whether a run is using the folder, or None if that cannot be asked without taking its lock."""
    if sys.platform != "linux":
        return None
    import fcntl

    try:
        if not (folder / File.LOCK).is_file():
            return False
        with (folder / File.LOCK).open("rb") as file:
            answer = fcntl.fcntl(file, fcntl.F_OFD_GETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0))
    except OSError as error:
        return False if isinstance(error, FileNotFoundError) else None
    return bool(struct.unpack_from("h", answer)[0] != fcntl.F_UNLCK)


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        return
    import fcntl

    try:  # Unlike flock, this kind also keeps out release 0.1.0, which took a record lock.
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0))
    except (AttributeError, OSError) as error:
        if getattr(error, "errno", None) in (errno.EACCES, errno.EAGAIN):
            raise
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _close_in_child() -> None:
    """Or a loader's worker that outlives a killed run would keep its lock."""
    while _open:
        _open.pop()._file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)

"""Keeping other runs out of a folder."""

import errno
import os
import struct
import sys
import threading
from contextlib import suppress
from pathlib import Path

from ...base.errors import CheckpointError, warn
from ...base.keys import File

_open: set["Lock"] = set()


class Lock:
    """The system drops it when the process dies, however it dies.

    It belongs to our open file, and not to the process, which would lose it whenever a backup closes that file.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder.resolve() / File.LOCK
        self._held_until: threading.Event | None = None
        self._closing = threading.Lock()
        for other in [other for other in list(_open) if other._path == self._path and other._held_until]:
            other.release(after=other._held_until, wait=True)
        self._take()

    def _take(self) -> None:
        self._file = self._path.open("ab", buffering=0)
        try:
            _lock(self._file.fileno())
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                self._file.close()
                raise CheckpointError(
                    f"Another live run is using {self._folder}. Wait until it ends, stop it, or give this run another "
                    "folder."
                ) from None
            if self not in _open:
                warn(f"The file system of {self._folder} has no locks ({error}). Let only one run use the folder.")
        _open.add(self)

    def renew(self) -> None:
        """Take the lock again if its file was deleted or replaced."""
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(self._file.fileno()), self._path.stat()):
                return
        self._file.close()
        self._take()

    def release(self, after: threading.Event | None = None, wait: bool = False) -> None:
        """Let go. If a checkpoint is still being written, do so once ``after`` is set."""
        if after is not None and not wait and not after.is_set():
            self._held_until = after
            threading.Thread(target=self.release, args=(after, True), name="torchsteps-lock").start()
            return
        if after is not None:
            after.wait()
        with self._closing:  # A second close() would return while the first still holds the lock.
            self._file.close()
        _open.discard(self)


def is_held(folder: Path) -> bool | None:
    """Whether a run is using the folder, or None if that cannot be asked without taking its lock."""
    if sys.platform != "linux":
        return None
    import fcntl

    try:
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

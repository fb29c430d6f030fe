"""The file through which several processes keep one ``Shadow``."""

import enum
import json
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import filelock

_PAUSE_SECONDS = 0.001


class Happened(enum.IntEnum):
    MADE = enum.auto()
    REMOVED = enum.auto()  # what was made
    KEPT = enum.auto()
    EXEMPTED = enum.auto()
    REPLACED = enum.auto()  # by a stand-in
    CLEARED = enum.auto()


class ShadowChange(NamedTuple):
    what: Happened
    path: str = ""
    stand_in: str = ""


class SharedChanges:
    """Each process adds its changes before it makes them, so they are known even if it is killed.

    Args:
        path: The file.
        apply: Gets the changes of the other processes, from the first.
    """

    def __init__(self, path: str, apply: Callable[[ShadowChange], None]) -> None:
        self._path = path
        self._apply = apply
        self._bytes_known = 0
        self._thread = threading.local()  # It has the open file while a thread has its turn.
        open(path, "ab").close()

    def catch_up(self) -> None:
        if os.stat(self._path).st_size > self._bytes_known:
            with self.turn():
                pass

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Inside, all changes are known and complete, and nobody else makes one."""
        if vars(self._thread):
            yield
            return
        with ExitStack() as stack:
            file = stack.enter_context(open(self._path, "a+b", buffering=0))
            with suppress(OSError):  # Some file systems have no locks.
                filelock.lock_descriptor(file.fileno(), poll_interval=_PAUSE_SECONDS)
                stack.callback(filelock.unlock_descriptor, file.fileno())
            stack.callback(vars(self._thread).clear)
            self._thread.file = file
            file.seek(self._bytes_known)
            for line in file.read().splitlines(keepends=True):
                what, path, stand_in = json.loads(line)
                self._apply(ShadowChange(Happened(what), path, stand_in))
                self._bytes_known += len(line)
            yield

    def add(self, change: ShadowChange) -> None:
        with self.turn():
            self._bytes_known += self._thread.file.write(f"{json.dumps(change)}\n".encode())

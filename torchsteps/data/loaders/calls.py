"""Counting the batches that a wrapper is asked for, and telling which of them its threads are reading for."""

import threading
from typing import Any, Protocol

from torch.utils.data import DataLoader

from ...support import read_ahead


class _Pass(Protocol):
    loader: DataLoader[Any]

    @property
    def is_over(self) -> bool: ...

    @property
    def next_call(self) -> int: ...


class _Latest(threading.local):
    read: _Pass | None = None


class Calls:
    """Those of one cycle."""

    def __init__(self) -> None:
        self.count = 0
        self.read_ahead = read_ahead.of_this_thread()
        self.read_ahead.death_of_workers = None
        self._thread = threading.get_ident()
        self._latest = _Latest()

    @property
    def is_in_other_thread(self) -> bool:
        return threading.get_ident() != self._thread

    def note_reading(self, read: _Pass) -> None:
        """For a thread of the wrapper's."""
        self._latest.read = read

    def first_of_new_pass(self, loader: DataLoader[Any]) -> int:
        """The call that will get its first batch. A thread reads it after its latest pass, or beside that."""
        latest = self._latest.read
        if latest is None:
            return max(self.count, 1)
        return latest.next_call if latest.is_over or latest.loader is loader else latest.next_call - 1

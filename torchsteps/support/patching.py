"""Standing in for functions of torch while a run needs to see their calls."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple


class StandIn(NamedTuple):
    owner: Any
    name: str
    original: Any
    wrapper: Any


_lock = threading.Lock()
_users: dict[StandIn, int] = {}  # Stages, runs inside runs and threads share them.


@contextmanager
def standing_in(stand_ins: Iterable[StandIn]) -> Iterator[None]:
    """Inside, each wrapper has the place of its original. A function that the script has replaced is left alone."""
    stand_ins = list(stand_ins)
    with _lock:
        for item in stand_ins:
            _users[item] = _users.get(item, 0) + 1
            if getattr(item.owner, item.name) is item.original:
                setattr(item.owner, item.name, item.wrapper)
    try:
        yield
    finally:
        with _lock:
            for item in stand_ins:
                _users[item] -= 1
                if not _users[item] and getattr(item.owner, item.name) is item.wrapper:
                    setattr(item.owner, item.name, item.original)

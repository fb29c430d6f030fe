"""Keeping the clients of trackers and of storage off Python's global random generator."""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_own = threading.local()
_users = 0
_lock = threading.Lock()
_SHARED = {
    name: item for name, item in vars(random).items() if isinstance(getattr(item, "__self__", None), random.Random)
}


def _by_thread(name: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        own = getattr(_own, "random", None)
        return (_SHARED[name] if own is None else getattr(own, name))(*args, **kwargs)

    return call


def mark_thread() -> None:
    """This thread is to have its own numbers, for as long as any is inside :func:`own_random_numbers`."""
    _own.random = getattr(_own, "random", None) or random.Random()


@contextmanager
def own_random_numbers() -> Iterator[None]:
    """Clients draw from Python's global generator, as for the pause before a retry, which the run must not notice."""
    global _users
    mark_thread()
    with _lock:
        _users += 1
        vars(random).update({name: _by_thread(name) for name in _SHARED})
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            vars(random).update({} if _users else _SHARED)

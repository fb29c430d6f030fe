"""Keeping the clients of trackers and of storage off Python's global random generator.

They draw from it for the pause before a retry, and take no other generator. They work in threads beside the training,
so its state cannot be put back afterwards. So during a request, the functions of ``random`` go by the calling thread.
"""

import random
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from ..integrations import botocore
from .patching import StandIn, standing_in


class _ClientThread(threading.local):
    generator: random.Random | None = None


_thread = _ClientThread()


def _by_thread(name: str, shared: Callable[..., Any]) -> StandIn:
    def draw(*args: Any, **kwargs: Any) -> Any:
        function = shared if _thread.generator is None else getattr(_thread.generator, name)
        return function(*args, **kwargs)

    return StandIn(random, name, shared, draw)


_FUNCTIONS = [
    _by_thread(name, item)
    for name, item in vars(random).items()
    if isinstance(getattr(item, "__self__", None), random.Random)
]


def mark_thread() -> None:
    """This thread is to have its own numbers, for as long as any is inside :func:`own_random_numbers`."""
    if _thread.generator is None:
        _thread.generator = random.Random()


def own_random_numbers() -> AbstractContextManager[None]:
    """Inside, this thread draws from a generator of its own."""
    mark_thread()
    backoff = botocore.backoff_replacement()
    return standing_in(_FUNCTIONS if backoff is None else [*_FUNCTIONS, StandIn(*backoff)])

"""Hearing of each call that Python makes, also in a script that is being profiled."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def calls_told_to(listener: Callable[..., Any]) -> Iterator[None]:
    """Inside, ``listener`` is this thread's profile function. The script's own goes on afterwards."""
    before: Any = sys.getprofile()
    sys.setprofile(listener)
    try:
        yield
    finally:
        if hasattr(before, "enable"):  # cProfile's is no function.
            sys.setprofile(None)
            before.enable()
        else:
            sys.setprofile(before)

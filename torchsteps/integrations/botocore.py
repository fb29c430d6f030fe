"""botocore, the client of S3, which draws the pause before a retry with a ``random.random`` that it has stored."""

import copy
import functools
import random
import sys
from typing import Any

_STORED = random.random


def backoff_replacement() -> tuple[Any, str, Any, Any] | None:
    """A class, the name of its method, that method, and one that looks up ``random.random`` in each call."""
    backoff = getattr(sys.modules.get("botocore.retries.standard"), "ExponentialBackoff", None)
    return None if backoff is None else _replacement(backoff)


@functools.cache
def _replacement(backoff: Any) -> tuple[Any, str, Any, Any]:
    original = backoff.delay_amount

    def delay_amount(self: Any, context: Any) -> Any:
        twin = copy.copy(self)
        vars(twin).update({name: random.random for name, item in vars(self).items() if item is _STORED})
        return original(twin, context)

    return backoff, "delay_amount", original, delay_amount

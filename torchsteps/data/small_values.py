"""The values that are small enough for a worker to send home with each batch."""

import collections
from typing import Any

from ..integrations import numpy

MUTABLE = (list, dict, set, collections.deque)
_MOST_ITEMS = 1024


def can_be_carried(value: Any, depth: int = 2) -> bool:
    """Whether it is a few numbers or words."""
    if type(value) in (int, float, bool, type(None)):
        return True
    if type(value) in (str, bytes):
        return len(value) <= _MOST_ITEMS
    if type(value).__module__ == "numpy":
        return numpy.is_real_number(value)
    if type(value) not in (*MUTABLE, tuple, collections.OrderedDict, collections.Counter) or not depth:
        return False
    if len(value) > _MOST_ITEMS:
        return False
    items = [*value, *value.values()] if isinstance(value, dict) else value
    return {int, float}.issuperset(map(type, items)) or all(can_be_carried(item, depth - 1) for item in items)

"""Telling a log from state, among the things that only a variable leads to."""

import operator
from typing import Any

from ..base.keys import Packed
from .items import Change, Items


class Logs:
    """A list that is only appended to is a log, and so is a dict that only gains such lists."""

    def __init__(self) -> None:
        self._last: dict[int, tuple[Any, list[Any]]] = {}  # each list, and its items at the latest look

    def is_logging(self, change: Change) -> bool:
        item = change.item
        if not isinstance(item, Items):
            return False
        if type(item.thing) is list:
            return self._has_only_grown(item.thing, list(item.before.values()))
        if not isinstance(item.thing, dict) or change.what == Packed.DELETE:
            return False
        new = [value for key, value in item.thing.items() if key not in item.before]
        is_intact = all(key in item.thing and item.thing[key] is value for key, value in item.before.items())
        return is_intact and all(type(value) is list and self._has_only_grown(value, []) for value in new)

    def _has_only_grown(self, log: list[Any], first: list[Any]) -> bool:
        before = self._last.setdefault(id(log), (log, first))[1]
        if len(log) < len(before) or not all(map(operator.is_, log, before)):
            return False
        before += log[len(before) :]
        return True

"""Telling a log from state, among the things that only a variable leads to."""

import functools
import operator
import types
from typing import Any

from ..base import search
from ..base.keys import Packed
from .items import Change, Item, Items

_APPENDERS = ("append", "extend", "setdefault")


@functools.lru_cache(maxsize=4096)
def read_in(code: types.CodeType) -> frozenset[str]:
    """The variables and ``.attributes`` with which the code does more than append, or take their length."""
    items, read = [item for item in search.instructions(code) if item.opname != "EXTENDED_ARG"], set()
    for number, item in enumerate(items):
        is_attribute = item.opname == "LOAD_ATTR"
        if item.opname in ("LOAD_GLOBAL", "LOAD_DEREF") or is_attribute:
            after = items[number + 1 : number + 4]
            has_key = len(after) == 3 and (after[1].opname == "BINARY_SUBSCR" or after[1].argrepr == "[]")
            use = after[2 * has_key :][:1]
            appends = use and use[0].opname in ("LOAD_ATTR", "LOAD_METHOD") and use[0].argval in _APPENDERS
            if not appends and items[number - 1 - is_attribute].argval != "len":
                read.add(f".{item.argval}" if is_attribute else item.argval)
    return frozenset(read)


class Logs:
    """A list that is only appended to is a log, and so is a dict that only gains such lists."""

    def __init__(self) -> None:
        self._last: dict[int, tuple[Any, list[Any]]] = {}  # each list, and its items at the latest look

    def note_loaded(self, item: Item) -> None:
        if isinstance(item, Items) and type(item.thing) is list:
            self._last[id(item.thing)] = item.thing, list(item.thing)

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

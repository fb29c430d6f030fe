"""Telling a log from state."""

import dis
import functools
import operator
import re
import types
from typing import Any

from ..integrations import pandas_tables
from ..state import walk
from ..support.keys import Packed
from .items import Change, Item, Items

_ASKING = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST", "LOAD_FAST")
_APPENDERS = ("append", "extend", "setdefault")


@functools.lru_cache(maxsize=4096)
def read_in(code: types.CodeType) -> frozenset[str]:
    """The variables and ``.attributes`` with which the code does more than append, or take their length."""
    items, read = [item for item in walk.instructions(code) if item.opname != "EXTENDED_ARG"], set()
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


@functools.lru_cache(maxsize=4096)
def uses_in(code: types.CodeType) -> frozenset[tuple[str, bool]]:
    """The variables and ``.attributes`` that the code uses, and whether it takes anything from them.

    It takes nothing in a statement such as ``tracker.log(loss)``, or by asking whether there is a tracker.
    """
    items, uses = [item for item in walk.instructions(code) if item.opname != "EXTENDED_ARG"], set()
    for number, item in enumerate(items):
        if item.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR"):
            name = f".{item.argval}" if item.opname == "LOAD_ATTR" else item.argval
            depth = 1 if item.opname == "LOAD_ATTR" else dis.stack_effect(item.opcode, item.arg)
            for later in items[number + 1 :]:  # until the value, or what it has led to, is off the stack
                depth += dis.stack_effect(later.opcode, later.arg, jump=False)
                if depth <= 0 or later.opname == "RETURN_VALUE":
                    is_test = "JUMP" in later.opname and items[number + 1].opname not in _ASKING
                    uses.add((name, later.opname != "POP_TOP" and not is_test))
                    break
    return frozenset(uses)


def is_only_told(path: str, uses: set[tuple[str, bool]]) -> bool:
    """Whether the code takes nothing from a thing, by the last name on its path that the code knows."""
    known = {name for name, _ in uses}
    name = next((name for name in reversed(re.findall(r"\.?\w+", path)) if name in known), None)
    return name is not None and (name, True) not in uses


class Logs:
    """A list that is only appended to is a log, and so are a dict of such lists and a table that began empty."""

    def __init__(self) -> None:
        self._last: dict[int, tuple[Any, list[Any]]] = {}  # each list, and its items at the latest look

    def note_loaded(self, item: Item) -> None:
        if isinstance(item, Items) and type(item.thing) is list:
            self._last[id(item.thing)] = item.thing, list(item.thing)

    def is_logging(self, change: Change) -> bool:
        item = change.item
        if not isinstance(item, Items):
            return pandas_tables.is_table(item.thing) and item.shape[0] == 0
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

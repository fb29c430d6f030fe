"""The flags that a script's own signal handlers set. They tell of one process, so the next must not get them."""

import dis
import signal
import types
from collections.abc import Iterator
from typing import Any

from ...state import kinds, packages, variables
from ...state.kind_bases import ABSENT, pairs
from ...state.snapshot import Snapshot


def leave_out_signal_flags(snapshot: Snapshot) -> None:
    places = [place for number in signal.valid_signals() for place in _places_set_by(signal.getsignal(number))]
    for holder, key in places:
        node = snapshot.node_of_namespace(holder) or snapshot.nodes.get(id(holder))
        if node is not None and node.sides and isinstance(node.sides[0].before, dict):
            side = node.sides[0]
            first = side.first(key)
            if first is False or (first is ABSENT and getattr(type(holder), key, None) is False):
                side.left_out |= {key}
                side.before = {name: part for name, part in pairs(side.before) if name != key}


def _places_set_by(handler: Any) -> Iterator[tuple[Any, str]]:
    function = handler.__func__ if type(handler) is types.MethodType else handler
    if type(function) is not types.FunctionType or packages.is_given(variables.module_of(function)):
        return
    stored = _names_stored_by(function)
    holders = [handler.__self__] if function is not handler else []
    for name, cell in variables.cells_of(function):
        holders.append(kinds.CELL.value(cell))
        if name in stored:
            yield cell, ""
    for variable in variables.globals_of(function):
        holders.append(variable.value)
        if variable.key in stored:
            yield variable.namespace, variable.key
    yield from ((holder, name) for holder in holders for name in stored)


def _names_stored_by(function: types.FunctionType) -> set[str]:
    instructions = list(dis.get_instructions(function))
    stored = {item.argval for item in instructions if item.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")}
    if any(item.opname == "STORE_SUBSCR" for item in instructions):
        stored.update(constant for constant in function.__code__.co_consts if type(constant) is str)
    return stored

"""The flags that a script's own signal handlers set. They tell of one process, so the next must not get them."""

import signal
import types
from collections.abc import Iterator
from typing import Any

from ...state import kinds, packages, variables
from ...state.kind import ABSENT, pairs
from ...state.snapshot import Snapshot


def leave_out_signal_flags(snapshot: Snapshot) -> None:
    places = [place for number in signal.valid_signals() for place in _places_in_reach(signal.getsignal(number))]
    for holder, key in places:
        node = snapshot.node_of_namespace(holder) or snapshot.nodes.get(id(holder))
        if node is not None and node.sides and isinstance(node.sides[0].before, dict):
            side = node.sides[0]
            first = side.first(key)
            if first is False or (first is ABSENT and getattr(type(holder), key, None) is False):
                side.left_out |= {key}
                side.before = {name: part for name, part in pairs(side.before) if name != key}


def _places_in_reach(handler: Any) -> Iterator[tuple[Any, str]]:
    function = handler.__func__ if type(handler) is types.MethodType else handler
    if type(function) is not types.FunctionType or packages.is_given(variables.module_of(function)):
        return
    holders = [handler.__self__] if function is not handler else []
    for _, cell in variables.cells_of(function):
        holders.append(kinds.CELL.value(cell))
        yield cell, ""
    for variable in variables.globals_of(function):
        holders.append(variable.value)
        yield variable.namespace, variable.key
    names = [name for name in (*function.__code__.co_names, *function.__code__.co_consts) if type(name) is str]
    yield from ((holder, name) for holder in holders for name in names)

"""Which Python objects a step may have read, going by the code that has run, and what that code calls them."""

import dis
import enum
import logging
import re
import types
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ..engine.context.active_run import ActiveRun
from ..engine.context.context import Context
from ..engine.pieces.slot import Slot
from ..state import packages, walk

MOST_ITEMS = 5000  # of a container that is checked in every batch
Variable = tuple[dict[str, Any], str]  # the globals of a module, and a name in them

_DYNAMIC = {"getattr", "vars", "__dict__", "__getattribute__", "attrgetter"}
_UNUSED_BY_FORWARD = {name for name in vars(nn.Module()) if re.search("state_dict|persistent|kwargs|always", name)}


def is_engine(thing: Any) -> bool:
    return isinstance(thing, (Slot, Context, ActiveRun))


def global_variables(code: types.CodeType, names: dict[str, Any]) -> Iterator[Variable]:
    """Those that the code names, in its own module and in others, but not in Python's, torch's or ours."""
    if packages.is_given(names.get("__name__")):
        return
    for name in dict.fromkeys(x.argval for x in dis.get_instructions(code) if x.opname.endswith(("_GLOBAL", "_NAME"))):
        if name in names:
            yield names, name
            if isinstance(other := names[name], types.ModuleType) and not packages.is_given(other.__name__):
                yield from ((vars(other), key) for key in code.co_names if key in vars(other))


class Reads:
    """A step may have read every attribute whose name is in the code that has run, and all in such containers.

    Args:
        codes: Each code object that has run, with its globals.
    """

    def __init__(self, codes: dict[types.CodeType, dict[str, Any]]) -> None:
        self._codes = codes
        self.variables = [variable for code, names in codes.items() for variable in global_variables(code, names)]
        self._names = {name for code in codes for name in _names_in(code)} | {"training", "forward", *vars(nn.Module())}
        foreign = (code for code, names in codes.items() if not packages.is_given(names.get("__name__")))
        self._computes_names = any(not _DYNAMIC.isdisjoint(code.co_names) for code in foreign)

    def search(self, roots: list[Any]) -> Iterator[walk.Found]:
        """What it may have read, of all that the roots and its variables lead to."""
        root = {name: names[name] for names, name in self.variables} | dict(enumerate(roots))
        for found in walk.search(root, self._enters, code=True, long=MOST_ITEMS):
            if found.holder is not None and self._matters(found):
                yield found

    def includes_attribute(self, name: Any, value: Any) -> bool:
        if isinstance(value, types.FunctionType) and value.__code__ in self._codes:
            return True
        if name in _UNUSED_BY_FORWARD or is_engine(value):
            return False
        return name in self._names or (self._computes_names and name[:2] != "__")

    def _matters(self, found: walk.Found) -> bool:
        thing = found.thing
        if isinstance(thing, types.FunctionType):
            return thing.__code__ in self._codes
        if isinstance(thing, type):
            return not packages.is_given(thing.__module__)
        if is_engine(thing):
            return False
        is_variable = found.holder is not None and isinstance(found.holder.thing, types.FunctionType)
        return is_variable or not _is_named(found) or self.includes_attribute(found.key, thing)

    def _enters(self, found: walk.Found) -> bool:
        thing = found.thing
        if not self._matters(found):
            return False
        is_code = isinstance(thing, (type, types.FunctionType, *walk.WRAPPERS))
        has_attributes = isinstance(thing, Tensor) and bool(vars(thing))
        return is_code or has_attributes or walk.is_open(found) or self._has_run(thing)

    def _has_run(self, thing: Any) -> bool:
        """Whether a method of one of Python's own objects has, such as a ``ConfigParser``."""
        if isinstance(thing, (Tensor, logging.Logger, enum.Enum)) or walk.is_live(thing):
            return False
        methods = (x for kind in type(thing).__mro__ for x in vars(kind).values() if type(x) is types.FunctionType)
        return packages.is_given(type(thing).__module__) and any(method.__code__ in self._codes for method in methods)


def _names_in(code: types.CodeType) -> set[str]:
    names = {name for name in (*code.co_names, *code.co_consts) if type(name) is str}
    return names | {word for name in names if "{" in name for word in re.findall(r"\.(\w+)", name)}  # for str.format


def _is_named(found: walk.Found) -> bool:
    """Whether the search has come to it by an attribute or a global variable."""
    return found.is_attribute and not found.key.startswith("<")


def name_of(found: walk.Found) -> str:
    """The name by which the code knows the thing, or what holds it."""
    path = found.path()
    for step in reversed(path):
        if step.key == "<closure>" and step.holder is not None:
            on_path = {id(other.thing) for other in path}
            return next((name for name, item in _enclosed(step.holder.thing) if id(item) in on_path), "?")
        if _is_named(step) or (step is path[0] and type(step.key) is str):
            return str(step.key)
    return "the module"


def _enclosed(function: types.FunctionType) -> list[tuple[str, Any]]:
    """Its cells and its default values, by name."""
    code, defaults = function.__code__, function.__defaults__ or ()
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    return [*cells, *zip(code.co_varnames[code.co_argcount - len(defaults) :], defaults, strict=False)]


def shown(found: walk.Found) -> str:
    """That name for a message, with the class whose attribute it is."""
    name = name_of(found)
    holder = next((step.holder for step in reversed(found.path()) if step.key == name and step.is_attribute), None)
    if holder is None or isinstance(holder.thing, (types.FunctionType, type)):
        return name
    return f"{type(holder.thing).__name__}.{name}"

"""Telling whether any Python object that a step has read is no longer as it was."""

import collections
import ctypes
import enum
import gc
import logging
import operator
import os
import re
import types
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..engine.context.active_run import ActiveRun
from ..engine.context.context import Context, running
from ..engine.pieces.slot import Slot
from ..integrations import pandas_tables
from ..state import walk
from ..support import randomness, torch_private
from ..support.tensors import is_array, is_dense
from ..support.torch_private import gradient_hooks
from .graph import is_plain
from .watching import BY_STEP, TO_AN_OP, Refusal, Watch

MOST_ITEMS, MOST_ARRAY_BYTES = 5000, 2**16
_DYNAMIC = {"getattr", "vars", "__dict__", "__getattribute__", "attrgetter"}
AS_TENSOR = "Keep it as a tensor, and change that in place"
_OF_TORCH = {name for name in vars(nn.Module()) if name.startswith("_")}
_VIEWS: tuple[type, ...] = (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_UNREADABLE, _CTYPES = (
    ("array", "contextvars", "operator"),
    (ctypes.Array, ctypes.Structure, ctypes.c_int.__mro__[1], bytearray, memoryview),
)
_LAYOUT = operator.attrgetter("requires_grad", "shape")
_UNUSED_BY_FORWARD = {
    name
    for name in vars(nn.Module())
    if "state_dict" in name or "persistent" in name or "kwargs" in name or "always" in name
}


def is_engine(thing: Any) -> bool:
    return isinstance(thing, (Slot, Context, ActiveRun))


def _variables(thing: Any) -> dict[Any, Any] | None:
    """The very dict in which an object, a class or a module keeps its attributes."""
    own = getattr(thing, "__dict__", None) if not isinstance(thing, walk.WRAPPERS) else None
    return gc.get_referents(own)[0] if type(own) is types.MappingProxyType else own


def equal(a: Any, b: Any) -> bool:
    if type(a) is not type(b) or a is b:
        return a is b
    if type(a) is tuple:
        return len(a) == len(b) and all(map(equal, a, b))
    return type(a) in (int, float, str, bytes, torch.device, torch.Size) and repr(a) == repr(b)


def form(tensor: Tensor) -> Any:
    return (
        (tensor.requires_grad, tensor.shape, tensor.dtype, tensor.device, tensor.stride()) if is_dense(tensor) else None
    )


def _settings() -> tuple[Any, ...]:
    is_cast = torch.is_autocast_enabled() or torch.is_autocast_enabled("cpu")
    return torch.get_default_dtype(), is_cast, torch.is_inference_mode_enabled(), torch.is_anomaly_enabled()


def global_variables(code: types.CodeType, names: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """Those that the user's code names, in its own module and in the user's other modules."""
    for name in code.co_names if walk.is_users(names.get("__name__")) else ():
        if name in names:
            yield names, name
            if isinstance(other := names[name], types.ModuleType) and walk.is_users(other.__name__):
                yield from ((vars(other), key) for key in code.co_names if key in vars(other))


def name_of(found: walk.Found) -> str:
    """The name by which the code knows the thing, or what holds it."""
    for step in reversed(found.path()):
        if step.key == "<closure>" and step.holder is not None:
            function = step.holder.thing
            cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            code, defaults = function.__code__, function.__defaults__ or ()
            given = zip(code.co_varnames[code.co_argcount - len(defaults) :], defaults, strict=False)
            return next((name for name, item in (*cells, *given) if any(item is x.thing for x in found.path())), "?")
        if (step.is_attribute and step.key[0] != "<") or (len(step.path()) == 1 and type(step.key) is str):
            return str(step.key)
    return "the module"


def shown(found: walk.Found) -> str:
    name = name_of(found)
    holder = next((step.holder for step in reversed(found.path()) if step.key == name and step.is_attribute), None)
    is_variable = holder is None or isinstance(holder.thing, (types.FunctionType, type))
    return name if is_variable or holder is None else f"{type(holder.thing).__name__}.{name}"


class Guards:
    """Tells in a few microseconds whether all that a step has read is as it was.

    What the step may have read is every attribute whose name is in the code that has run, and all in such containers.
    """

    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self.variables = [pair for code, names in watch.codes.items() for pair in global_variables(code, names)]
        self._context = [(name, getattr(running.context, name)) for name in sorted(watch.context)]
        self._settings, self._device = _settings(), running.run.loop.device.type
        self._dicts: list[dict[Any, Any]] = [names for names, _ in self.variables]
        self._keys: list[Any] = [name for _, name in self.variables]
        self._sized: list[Any] = []
        self._containers: list[Any] = torch_private.global_hooks()
        self._hook_tables = set(map(id, self._containers))
        self._tensors: list[Tensor] = []
        self._arrays: list[tuple[Any, Any]] = []
        self._found: dict[int, walk.Found] = {}

    def find(self, roots: list[Any]) -> Iterator[walk.Found]:
        codes = self._watch.codes
        names = {name for code in codes for name in (*code.co_names, *code.co_consts) if type(name) is str}
        names |= {word for name in names if "{" in name for word in re.findall(r"\.(\w+)", name)}  # for str.format
        names |= {"training", "forward", *vars(nn.Module())}
        foreign = (code for code, own in codes.items() if not walk.is_given(own.get("__name__")))
        is_dynamic = any(not _DYNAMIC.isdisjoint(code.co_names) for code in foreign)

        def is_read(key: Any, value: Any) -> bool:
            if isinstance(value, types.FunctionType) and value.__code__ in codes:
                return True
            is_inner = key in _UNUSED_BY_FORWARD or is_engine(value)
            return not is_inner and (key in names or (is_dynamic and key[:2] != "__"))

        def matters(found: walk.Found) -> bool:
            thing, holder = found.thing, found.holder and found.holder.thing
            if isinstance(thing, types.FunctionType):
                return thing.__code__ in codes
            if isinstance(thing, type):
                return walk.is_users(thing.__module__)
            is_named = found.is_attribute and found.key[0] != "<" and not isinstance(holder, types.FunctionType)
            return not is_engine(thing) and (not is_named or is_read(found.key, thing))

        def has_run(thing: Any) -> bool:
            """Whether a method of one of Python's own objects has, such as a ``ConfigParser``."""
            methods = (x for kind in type(thing).__mro__ for x in vars(kind).values() if type(x) is types.FunctionType)
            is_apart = isinstance(thing, (Tensor, logging.Logger, enum.Enum)) or walk.is_live(thing)
            return not is_apart and walk.is_given(type(thing).__module__) and any(x.__code__ in codes for x in methods)

        def enters(found: walk.Found) -> bool:
            is_code = isinstance(found.thing, (type, types.FunctionType, *walk.WRAPPERS))
            has_state = isinstance(found.thing, Tensor) and bool(vars(found.thing))
            return matters(found) and (is_code or has_state or walk.is_open(found) or has_run(found.thing))

        if os.environ.__getitem__.__code__ in codes:  # type: ignore[attr-defined]
            self._containers += [table for table in vars(os.environ).values() if type(table) is dict]
        root = {name: own[name] for own, name in self.variables} | dict(enumerate(roots))
        for found in walk.search(root, enters, code=True, long=MOST_ITEMS):
            if found.holder is not None and id(found.thing) not in self._found and matters(found):
                self._found[id(found.thing)] = found
                self._add(found, is_read)
                yield found

    def _add(self, found: walk.Found, is_read: Any) -> None:
        thing = found.thing

        def refusal(what: str, cure: str) -> Refusal:
            line = self._watch.line_with(name_of(found))
            return Refusal(f"reads {shown(found)}, {what}", cure, line)

        if isinstance(thing, Tensor):
            self._tensors.append(thing)
            self._containers += [vars(thing)] if vars(thing) else []
        elif isinstance(thing, _VIEWS):
            self._containers += gc.get_referents(thing)
        elif (
            pandas_tables.is_table(thing)
            or type(thing).__module__.lstrip("_").startswith(_UNREADABLE)
            or isinstance(thing, _CTYPES)
        ):
            raise refusal(f"a {type(thing).__name__}, in which no change can be seen in time", AS_TENSOR)
        elif is_array(thing) and thing.nbytes > MOST_ARRAY_BYTES:
            raise refusal("which is too large to check in every batch", AS_TENSOR)
        elif is_array(thing):
            self._arrays.append((thing, thing.tobytes()))
        elif isinstance(thing, Iterator) and not randomness.is_generator(thing) and not walk.is_live(thing):
            raise refusal("an iterator", "Make it a part of the data, as with zip")
        elif not found.entered:
            if not isinstance(thing, (logging.Logger, weakref.ref)) and walk.holds_anything_live(thing):
                raise refusal("which holds a file, a lock or the like", TO_AN_OP)
        elif isinstance(thing, walk.CONTAINERS) and len(thing) > MOST_ITEMS:
            raise refusal("which is too long to check in every batch", AS_TENSOR)
        else:
            is_cell = isinstance(thing, types.CellType)
            if (
                is_cell
                or hasattr(type(thing), "__slots__")
                or (isinstance(thing, walk.CONTAINERS) and type(thing) is not tuple)
            ):
                self._containers.append(thing)
            if (own := _variables(thing)) is not None and type(thing) not in (
                *walk.CONTAINERS,
                collections.OrderedDict,
            ):
                read = [key for key, value in own.items() if is_read(key, value)]
                self._dicts += [own] * len(read)
                self._keys += read
                self._hook_tables.update(id(own[key]) for key in read if key in _OF_TORCH and key.endswith("hooks"))
                self._sized += [] if isinstance(thing, (type, types.FunctionType)) else [own]

    def seal(self, tensors: list[Tensor]) -> None:
        """From now on, compare with how things are. ``tensors`` are those that the recording uses."""
        self._tensors = [t for t in {id(t): t for t in (*self._tensors, *tensors)}.values() if is_plain(t)]
        self._hooks = [list(map(id, gradient_hooks(tensor))) for tensor in self._tensors]
        self._has_hooks = any(self._hooks)
        held = (*map(dict.get, self._dicts, self._keys), *gc.get_referents(*self._containers))
        if any(type(thing) in weakref.ProxyTypes for thing in held):
            raise Refusal("reads a weak proxy, behind which no change can be seen", "Hold the object itself")
        self._values, self._forms = list(map(dict.get, self._dicts, self._keys)), list(map(form, self._tensors))
        self._lengths, self._items = list(map(len, self._sized)), [gc.get_referents(x) for x in self._containers]
        # What changes only along with torch's count of hooks, or hardly ever, is left to the thorough look.
        entries = [
            (own, key)
            for own, key, value in zip(self._dicts, self._keys, self._values, strict=True)
            if key not in _OF_TORCH and not isinstance(value, types.ModuleType)
        ]
        self._quick_dicts, self._quick_keys = [own for own, _ in entries], [key for _, key in entries]
        self._quick_containers = [x for x in self._containers if x or id(x) not in self._hook_tables]
        self._trust()

    def _trust(self) -> None:
        self._things, self._numbers = self._glance()

    def distrust(self) -> None:
        """Make the next look a thorough one."""
        self._numbers = None

    def _glance(self) -> tuple[list[Any], Any]:
        things, tensors = gc.get_referents(*self._quick_containers), self._tensors
        things += map(dict.get, self._quick_dicts, self._quick_keys)
        return things, [
            len(things), torch_private.hook_counter.next_id, torch.is_autocast_enabled(self._device),
            *map(len, self._sized), *map(Tensor.data_ptr, tensors), *map(_LAYOUT, tensors),
        ]  # fmt: skip

    def broken(self, thoroughly: bool) -> Refusal | None:
        """What has changed, if anything has."""
        things, numbers = self._glance()
        if (
            thoroughly
            or self._has_hooks
            or numbers != self._numbers
            or not all(map(operator.is_, things, self._things))
        ):
            if (change := self._look()) is not None:
                return change
            self._trust()
        for name, value in self._context:
            if getattr(running.context, name) != value:
                return self._changed(f"context.{name}", name)
        for array, data in self._arrays:
            if array.tobytes() != data:
                return self._changed_thing(array)
        return None

    def _look(self) -> Refusal | None:
        for own, key, value in zip(self._dicts, self._keys, self._values, strict=True):
            if not equal(own.get(key), value):
                return self._changed(key, key)
        for container, before in zip(self._containers, self._items, strict=True):
            if len(now := gc.get_referents(container)) != len(before) or not all(map(equal, now, before)):
                return self._changed_thing(container)
        if self._hooks != [list(map(id, gradient_hooks(tensor))) for tensor in self._tensors]:
            return self._changed("the hooks of a tensor", "register_hook")
        state = list(map(form, self._tensors)), list(map(len, self._sized)), _settings()
        return (
            None if state == (self._forms, self._lengths, self._settings) else self._changed("a module or a tensor", "")
        )

    def _changed_thing(self, thing: Any) -> Refusal:
        found = self._found.get(id(thing))
        return self._changed(*(shown(found), name_of(found)) if found else ("a hook", ""))

    def _changed(self, what: str, name: str) -> Refusal:
        cure = (
            BY_STEP if what.startswith("context.") else f"Change tensors in place, as load_state_dict does. {BY_STEP}"
        )
        return Refusal(f"reads {what}, which keeps changing", cure, self._watch.line_with(name))

"""Telling whether any Python object that a step has read is no longer as it was."""

import collections
import contextvars
import ctypes
import functools
import gc
import itertools
import logging
import operator
import os
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..engine.context.context import running
from ..integrations import pandas_tables
from ..integrations.numpy import is_array
from ..state import kinds, walk
from ..support import randomness, torch_private
from ..support.tensors import is_dense
from ..support.torch_private import gradient_hooks
from .graph import is_plain
from .reads import MOST_ITEMS, Reads, name_of, shown
from .watching import BY_STEP, TO_AN_OP, CodeWatch, Refusal

MOST_ARRAY_BYTES = 2**16
AS_TENSOR = "Keep it as a tensor, and change that in place"
_OF_TORCH = {name for name in vars(nn.Module()) if name.startswith("_")}
_VIEWS: tuple[type, ...] = (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
# These keep their contents where Python's garbage collector, through which we look, does not see them.
_OPAQUE_MODULES = ("array", "contextvars", "operator")
_OPAQUE_CLASSES = (ctypes.Array, ctypes.Structure, ctypes.c_int.__mro__[1], bytearray, memoryview)
_LAYOUT = operator.attrgetter("requires_grad", "shape")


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
    if not is_dense(tensor):
        return None
    return tensor.requires_grad, tensor.shape, tensor.dtype, tensor.device, tensor.stride()


def _settings() -> tuple[Any, ...]:
    is_cast = torch.is_autocast_enabled() or torch.is_autocast_enabled("cpu")
    return torch.get_default_dtype(), is_cast, torch.is_inference_mode_enabled(), torch.is_anomaly_enabled()


def _is_opaque(thing: Any) -> bool:
    is_of_module = str(type(thing).__module__).lstrip("_").startswith(_OPAQUE_MODULES)
    return is_of_module or isinstance(thing, _OPAQUE_CLASSES) or pandas_tables.is_table(thing)


def _obstacle(found: walk.Found) -> tuple[str, str] | None:
    """Why no guard can watch this thing, and the cure."""
    thing = found.thing
    if _is_opaque(thing):
        return f"a {type(thing).__name__}, in which no change can be seen in time", AS_TENSOR
    if is_array(thing):
        return ("which is too large to check in every batch", AS_TENSOR) if thing.nbytes > MOST_ARRAY_BYTES else None
    if isinstance(thing, Iterator) and not randomness.is_generator(thing) and not walk.is_live(thing):
        return "an iterator", "Make it a part of the data, as with zip"
    if found.entered:
        is_long = isinstance(thing, walk.CONTAINERS) and len(thing) > MOST_ITEMS
        return ("which is too long to check in every batch", AS_TENSOR) if is_long else None
    if not isinstance(thing, (logging.Logger, weakref.ref)) and walk.holds_anything_live(thing):
        return "which holds a file, a lock or the like", TO_AN_OP
    return None


class Guards:
    """Tells in a few microseconds whether all that a step has read is as it was."""

    def __init__(self, watch: CodeWatch) -> None:
        self._watch = watch
        self._reads = Reads(watch.codes)
        self.variables = self._reads.variables
        self._context = [(name, getattr(running.context, name)) for name in sorted(watch.context)]
        self._settings = _settings()
        self._device = running.run.loop.device.type
        self._found: dict[int, walk.Found] = {}

        # What is watched. The first two go in pairs.
        self._dicts: list[dict[Any, Any]] = [names for names, _ in self.variables]
        self._keys: list[Any] = [name for _, name in self.variables]
        self._sized: list[Any] = []  # the attributes of objects, which may get one more
        self._containers: list[Any] = torch_private.global_hooks()
        self._hook_tables = set(map(id, self._containers))
        self._tensors: list[Tensor] = []
        self._polled: list[tuple[Any, Callable[[], Any], Any]] = []  # a thing, how to read it, and its value
        if os.environ.__getitem__.__code__ in watch.codes:  # type: ignore[attr-defined]
            self._containers += [table for table in vars(os.environ).values() if type(table) is dict]

    def find(self, roots: list[Any]) -> Iterator[walk.Found]:
        """Watch what the step may have read of all that the roots lead to. Each thing comes once."""
        for found in self._reads.search(roots):
            if id(found.thing) not in self._found:
                self._found[id(found.thing)] = found
                self._add(found)
                yield found

    def _add(self, found: walk.Found) -> None:
        thing = found.thing
        if isinstance(thing, Tensor):
            self._tensors.append(thing)
            if vars(thing):
                self._containers.append(vars(thing))
        elif isinstance(thing, _VIEWS):
            self._containers += gc.get_referents(thing)
        elif type(thing) is contextvars.ContextVar and type(thing.get(None)) in kinds.ATOMS:
            self._polled.append((thing, functools.partial(thing.get, None), thing.get(None)))
        elif (obstacle := _obstacle(found)) is not None:
            what, cure = obstacle
            raise Refusal(f"reads {shown(found)}, {what}", cure, self._watch.line_with(name_of(found)))
        elif is_array(thing):
            self._polled.append((thing, thing.tobytes, thing.tobytes()))
        elif found.entered:
            has_items = isinstance(thing, (types.CellType, *walk.CONTAINERS)) and type(thing) is not tuple
            if has_items or hasattr(type(thing), "__slots__"):
                self._containers.append(thing)
            self._add_attributes(thing)

    def _add_attributes(self, thing: Any) -> None:
        own = _variables(thing)
        if own is None or type(thing) in (*walk.CONTAINERS, collections.OrderedDict):
            return
        read = [key for key, value in own.items() if self._reads.includes_attribute(key, value)]
        self._dicts += [own] * len(read)
        self._keys += read
        self._hook_tables.update(id(own[key]) for key in read if key in _OF_TORCH and key.endswith("hooks"))
        if not isinstance(thing, (type, types.FunctionType)):
            self._sized.append(own)

    def seal(self, tensors: list[Tensor]) -> None:
        """From now on, compare with how things are. ``tensors`` are those that the recording uses."""
        self._tensors = [t for t in {id(t): t for t in (*self._tensors, *tensors)}.values() if is_plain(t)]
        self._hooks = [list(map(id, gradient_hooks(tensor))) for tensor in self._tensors]
        self._has_hooks = any(self._hooks)
        self._values = list(map(dict.get, self._dicts, self._keys))
        self._forms = list(map(form, self._tensors))
        self._lengths = list(map(len, self._sized))
        self._items = [gc.get_referents(container) for container in self._containers]
        if any(type(thing) in weakref.ProxyTypes for thing in itertools.chain(self._values, *self._items)):
            raise Refusal("reads a weak proxy, behind which no change can be seen", "Hold the object itself")
        self._choose_glance()
        self._trust()

    def _choose_glance(self) -> None:
        """What changes only along with torch's count of hooks, or hardly ever, is left to the thorough look."""
        self._quick_dicts: list[dict[Any, Any]] = []
        self._quick_keys: list[Any] = []
        for own, key, value in zip(self._dicts, self._keys, self._values, strict=True):
            if key not in _OF_TORCH and not isinstance(value, types.ModuleType):
                self._quick_dicts.append(own)
                self._quick_keys.append(key)
        self._quick_containers = [x for x in self._containers if x or id(x) not in self._hook_tables]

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
        for thing, read, value in self._polled:
            if type(now := read()) is not type(value) or now != value:
                return self._changed_thing(thing)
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
        if state != (self._forms, self._lengths, self._settings):
            return self._changed("a module or a tensor", "")
        return None

    def _changed_thing(self, thing: Any) -> Refusal:
        found = self._found.get(id(thing))
        return self._changed(shown(found), name_of(found)) if found else self._changed("a hook", "")

    def _changed(self, what: str, name: str) -> Refusal:
        cure = (
            BY_STEP if what.startswith("context.") else f"Change tensors in place, as load_state_dict does. {BY_STEP}"
        )
        return Refusal(f"reads {what}, which keeps changing", cure, self._watch.line_with(name))

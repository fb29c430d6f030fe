"""The one search for what an object holds: in its items, in its attributes, and on request through its code.

It finds what to save, which modules get a mode, what a copy of a piece has for itself, and what a dry run puts back.
It has no limit of depth or count. Each caller says which things to look into, mostly with :func:`is_helper`.
"""

import argparse
import collections
import dis
import enum
import functools
import gc
import itertools
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler

from ..integrations import pandas_tables
from ..support import randomness
from ..support.tensors import is_array

DATA = (DataLoader, Dataset, Sampler)
CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
ATOMS = frozenset({int, float, bool, complex, str, bytes, type(None), *weakref.ProxyTypes})
_KNOWN = (nn.Module, Optimizer, *DATA)
_MAPPINGS = (dict, collections.UserDict, collections.ChainMap, types.MappingProxyType)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace, *_MAPPINGS)
WRAPPERS = (
    *(types.CellType, types.MethodType, types.BuiltinMethodType, staticmethod, classmethod, property),
    *(functools.partial, type(functools.cache(id))),
)
# What these modules of Python make is tied to the world outside, and can be neither copied nor put back.
_LIVE = {"io", "socket", "ssl", "thread", "threading", "queue", "weakref", "multiprocessing", "subprocess", "sqlite3"}
_PYTHON = sys.stdlib_module_names
_VERY_LONG = 1000
_packages_with_pieces: set[str] = set()
_known_data: set[tuple[int, type]] | None = None


@dataclass(eq=False, slots=True)
class Found:
    """A thing, and the way to it."""

    thing: Any
    key: Any = None
    holder: "Found | None" = None
    is_attribute: bool = False
    entered: bool = False  # the search looks into it
    is_plain_data: bool = False  # a long container with nothing to find in it
    vetted: bool = False  # nothing live is in it

    def path(self) -> "list[Found]":
        steps, found = [], self
        while found.holder is not None:
            steps.append(found)
            found = found.holder
        return steps[::-1]

    def name(self, separator: str = "/") -> str:
        return separator.join(str(step.key) for step in self.path())

    def where(self) -> str:
        """The nearest attribute or global variable that leads to it, for a message."""
        step = next((step for step in self.path()[::-1] if step.is_attribute and step.key[0] != "<"), self)
        holder = step.holder.thing if step.holder else None
        return str(step.key) if isinstance(holder, types.FunctionType) else f"{type(holder).__name__}.{step.key}"

    @property
    def is_in_helper(self) -> bool:
        return bool(self.holder and self.holder.holder) and any(x.is_attribute for x in self.path()[1:])

    @property
    def is_near(self) -> bool:
        """Whether every checkpoint of format 1 has it: early ones lack what is deeper, or in a helper object."""
        return len(self.path()) <= 3 and not self.is_in_helper


def search(root: Any, enters: Callable[[Found], bool], *, code: bool = False, long: float = 100) -> Iterator[Found]:
    """The root and all that it holds, but for numbers and strings. What containers lead to comes first.

    A thing that is held twice comes twice, and is looked into once.

    Args:
        root: Where to start.
        enters: Says whether to look into a thing.
        code: Also follow what has no stable name: closures, globals, classes, the members of sets, the keys of dicts.
        long: The items of a longer container are left out if all are plain data, which is much quicker to tell.
    """
    seen: dict[int, Any] = {}
    pending, objects = [Found(root)], collections.deque[Found]()
    while pending or objects:
        if not pending:
            pending = _parts(objects.popleft(), code)
            continue
        found = pending.pop()
        thing = found.thing
        found.entered = id(thing) not in seen and enters(found)
        is_container = found.entered and isinstance(thing, CONTAINERS)
        found.is_plain_data = is_container and len(thing) > long and _is_plain_data(thing)
        yield found
        if found.entered:
            seen[id(thing)] = thing
            if not is_container:
                objects.append(found)
            elif not found.is_plain_data:
                pending += _parts(found, code)


def _parts(holder: Found, code: bool) -> list[Found]:
    """What a thing holds directly, the first of it last."""
    thing = holder.thing
    items: Iterable[tuple[Any, Any]] = ()
    if isinstance(thing, _MAPPINGS) or (holder.holder is None and isinstance(thing, Mapping)):
        items = thing.items()
    elif isinstance(thing, (list, tuple, collections.deque)):
        items = enumerate(thing)
    parts = [Found(item, key, holder) for key, item in items if type(item) not in ATOMS]
    if type(thing) not in CONTAINERS:
        parts += [Found(x, name, holder, True) for name, x in attributes(thing).items() if type(x) not in ATOMS]
    if code:
        parts += [Found(item, name, holder, True) for name, item in _unnamed(thing) if type(item) not in ATOMS]
    return parts[::-1]


def attributes(thing: Any) -> dict[str, Any]:
    """An object's own attributes, slots included. No code of the object runs."""
    found = dict(own) if isinstance(own := _get(thing, "__dict__"), Mapping) else {}
    for kind in type(thing).__mro__ if hasattr(type(thing), "__slots__") else ():
        names = [name for name, member in vars(kind).items() if isinstance(member, types.MemberDescriptorType)]
        found.update({name: item for name in names if name[:2] != "__" and (item := _get(thing, name)) is not _get})
    return found


def _get(thing: Any, name: str) -> Any:
    try:
        return object.__getattribute__(thing, name)
    except AttributeError:
        return _get  # which no attribute is


def _unnamed(thing: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(thing, (dict, set, frozenset)):
        yield from (("<key>", key) for key in thing)
    if isinstance(thing, types.FunctionType):
        yield from (("<closure>", item) for item in (*(thing.__closure__ or ()), thing.__defaults__))
        for name, item in globals_of(thing).items():
            if isinstance(item, types.ModuleType):
                own = vars(item) if is_users(item.__name__) else {}
                yield from ((f"{name}.{key}", own[key]) for key in thing.__code__.co_names if key in own)
            elif is_users(thing.__module__) or not callable(item):
                yield name, item
    elif isinstance(thing, WRAPPERS):
        yield from (("<bound>", item) for item in gc.get_referents(thing))
    else:
        kinds = thing.__mro__ if isinstance(thing, type) else type(thing).__mro__
        yield from ((kind.__name__, kind) for kind in kinds if is_users(kind.__module__))


def globals_of(function: types.FunctionType) -> dict[str, Any]:
    """The global variables that a function names, unless it is Python's, torch's or ours."""
    if is_given(function.__module__):
        return {}
    names = _global_names(function.__code__)
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


@functools.lru_cache(maxsize=4096)
def _global_names(code: types.CodeType) -> list[str]:
    return sorted({item.argval for item in instructions(code) if item.opname.endswith("_GLOBAL")})


def instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Those of the code, and of all functions and comprehensions in it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from instructions(constant)


@contextmanager
def remembering() -> Iterator[None]:
    """Inside, a very long container of plain data, such as a replay buffer, is read in full only once."""
    global _known_data
    before, _known_data = _known_data, set()
    try:
        yield
    finally:
        _known_data = None if before is None else set()


def _is_plain_data(container: Any) -> bool:
    known, key = _known_data if len(container) > _VERY_LONG else None, (id(container), type(container))
    if known is not None and key in known and not isinstance(container, (set, frozenset)):
        newest = reversed(container.values() if isinstance(container, dict) else container)
        if plain_data(list(itertools.islice(newest, 20))) is not None:
            return True
    is_plain = plain_data(container) is not None
    if known is not None and is_plain:
        known.add(key)
    return is_plain


def plain_data(container: Any) -> list[list[Any]] | None:
    """All in a container, level by level, if that is only numbers, text, tensors, arrays and records of those."""
    levels: list[list[Any]] = []
    holders = [container]
    while holders and len(levels) < 8:  # What is deeper, or a cycle, takes the slow way.
        level = gc.get_referents(*holders)
        kinds = {kind for kind in set(map(type, level)) - ATOMS if not issubclass(kind, type)}
        trained = not levels and Tensor in kinds and any(getattr(item, "requires_grad", False) for item in level)
        if trained or any(map(_is_notable, kinds)):
            return None
        levels.append(level)
        kinds = {kind for kind in kinds if issubclass(kind, CONTAINERS) or _can_hold(kind)}
        holders = list({id(item): item for item in level if type(item) in kinds}.values()) if kinds else []
    return None if holders else levels


def _is_notable(kind: type) -> bool:
    is_code = issubclass(kind, Callable)  # type: ignore[arg-type]
    has_state = hasattr(kind, "load_state_dict") or randomness.is_generator_class(kind)
    return is_code or has_state or issubclass(kind, (nn.Parameter, Iterator, *DATA))


def _can_hold(kind: type) -> bool:
    """Whether objects of this class have attributes that may be state. Python's own, like loggers, have not."""
    if issubclass(kind, (Tensor, type, types.ModuleType, enum.Enum)):
        return False
    has_attributes = bool(kind.__dictoffset__) or hasattr(kind, "__slots__")
    return issubclass(kind, _NAMESPACES) or (has_attributes and _package(kind.__module__) not in _PYTHON)


def is_open(found: Found) -> bool:
    """Whether a thing is a container or an object that may be looked into.

    That is any object but another library's machinery, such as a tracker. See :func:`holds_anything_live`.
    """
    kind = type(found.thing)
    found.vetted = found.holder is not None and found.holder.vetted
    if issubclass(kind, CONTAINERS):
        return True
    if not _can_hold(kind) or pandas_tables.is_table(found.thing):
        return False
    if issubclass(kind, (*_NAMESPACES, *DATA)) or hasattr(kind, "load_state_dict") or is_ours(found.thing):
        return True
    if is_users(kind.__module__) or any(map(_is_state, attributes(found.thing).values())):
        return True
    found.vetted = found.vetted or not holds_anything_live(found.thing)
    return found.vetted


def _is_state(value: Any) -> bool:
    return (
        isinstance(value, Tensor) or is_array(value) or pandas_tables.is_table(value) or randomness.is_generator(value)
    )


def is_helper(found: Found) -> bool:
    """Whether a thing is a container or an open object, and is no module, optimizer, data or part of torchsteps."""
    thing = found.thing
    if isinstance(thing, CONTAINERS):
        return is_open(found)
    return not (isinstance(thing, (*_KNOWN, types.FunctionType)) or is_ours(thing)) and is_open(found)


def holds_anything_live(root: Any) -> bool:
    """Whether an object holds a file, a lock, a thread, a connection or the like, at any depth."""

    def enters(found: Found) -> bool:
        kind = type(found.thing)
        return issubclass(kind, CONTAINERS) or (_can_hold(kind) and not issubclass(kind, _KNOWN))

    return any(is_live(found.thing) for found in search(root, enters))


def is_live(thing: Any) -> bool:
    return _package(type(thing).__module__).lstrip("_") in _LIVE


def reachable(root: Any, but: Callable[[Any], bool] = lambda _: False, long: float = 10_000) -> Iterator[Found]:
    """All that code which holds ``root`` can get at, each thing once, without what ``but`` is true of."""

    def left_out(found: Found) -> bool:
        holder, name = found.holder.thing if found.holder else None, found.is_attribute and found.key
        is_workers = isinstance(holder, DataLoader) and name in running_workers(holder)
        return is_workers or name == "__annotations__" or but(found.thing)

    def enters(found: Found) -> bool:
        if isinstance(found.thing, type):
            return is_users(found.thing.__module__)
        return not left_out(found) and (isinstance(found.thing, (types.FunctionType, *WRAPPERS)) or is_open(found))

    seen: dict[int, Found] = {}
    for found in search(root, enters, code=True, long=long):
        if not left_out(found) and seen.setdefault(id(found.thing), found) is found:
            yield found


def running_workers(loader: DataLoader[Any]) -> list[str]:
    """The attribute in which a loader keeps the iterator of its persistent workers, once they have started."""
    iterators = {name: type(item).__mro__ for name, item in vars(loader).items() if isinstance(item, Iterator)}
    return [name for name, kinds in iterators.items() if any(k.__module__ == DataLoader.__module__ for k in kinds)]


def is_ours(thing: Any) -> bool:
    """Whether the thing is of a class of torchsteps, or of a subclass. Those look after their own state."""
    return any(str(kind.__module__).startswith("torchsteps.") for kind in type(thing).__mro__)


def note_piece_class(kind: type) -> None:
    """A package that defines a piece is the user's code, wherever it is installed."""
    _packages_with_pieces.add(_package(kind.__module__))


def _package(module: str | None) -> str:
    return str(module).partition(".")[0]


def is_given(module: str | None) -> bool:
    """Whether a module of this name is Python's, torch's or ours."""
    return _package(module) in _PYTHON or _package(module) in ("torch", "torchsteps")


def is_users(module: str | None) -> bool:
    """Whether a module of this name is the user's own code."""
    package = _package(module)
    if is_given(module):
        return False
    files = (getattr(sys.modules.get(name), "__file__", None) for name in (str(module), package))
    # A script is the user's even where a launcher or a kernel stands in for it.
    return package == "__main__" or package in _packages_with_pieces or not any("-packages" in f for f in files if f)

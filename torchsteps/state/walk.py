"""The one walk over what an object holds, and the searches that use it.

A search finds things of some sort: the modules that get a mode, the optimizers in a step, the samplers in a loader.
It has no limit of depth or count. Each caller says which things to look into, mostly with :func:`is_helper`.
"""

import collections
import functools
import gc
import math
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler

from ..support import torch_private
from . import heaps, kinds, packages, variables
from .kind_bases import Container, pairs
from .kinds import ATOMS, attributes

DATA = (DataLoader, Dataset, Sampler)
CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
WRAPPERS = (
    *(types.CellType, types.MethodType, types.BuiltinMethodType, staticmethod, classmethod, property),
    *(functools.partial, kinds.CACHED),
)
_WITH_SNAPSHOTS = ("torchsteps.checkpoint.attributes.", "torchsteps.capture.")  # They hold all that code leads to.
_MOST_PROBES = 8  # on the way to a thing. Each may read all below it.


@dataclass(eq=False, slots=True)
class Found:
    """A thing, and the way to it."""

    thing: Any
    key: Any = None
    holder: Self | None = None
    is_attribute: bool = False
    entered: bool = False  # the walk looks into it
    probes_left: int = _MOST_PROBES

    def path(self) -> list[Self]:
        steps, found = [], self
        while found.holder is not None:
            steps.append(found)
            found = found.holder
        return steps[::-1]

    def name(self, separator: str = "/") -> str:
        return separator.join(str(step.key) for step in self.path())

    @property
    def is_in_helper(self) -> bool:
        return bool(self.holder and self.holder.holder) and any(x.is_attribute for x in self.path()[1:])


F = TypeVar("F", bound=Found)


def walk(first: F, enter: Callable[[F], list[F]]) -> Iterator[F]:
    """``first``, and all that ``enter`` gives as the parts of a thing. What containers lead to comes first."""
    pending, in_objects = [first], collections.deque[list[F]]()
    while pending or in_objects:
        if not pending:
            pending = in_objects.popleft()
        found = pending.pop()
        parts = enter(found)[::-1]
        yield found
        if is_container(found.thing):
            pending += parts
        elif parts:
            in_objects.append(parts)


def is_container(thing: Any) -> bool:
    return issubclass(type(thing), CONTAINERS)


def search(root: Any, enters: Callable[[Found], bool], *, code: bool = False, long: float = 100) -> Iterator[Found]:
    """The root and all that it holds, but for numbers and strings.

    A thing that is held twice comes twice, and is looked into once.

    Args:
        root: Where to start.
        enters: Says whether to look into a thing.
        code: Also follow what has no stable name: closures, globals, classes, the members of sets, the keys of dicts.
        long: The items of a longer container are left out if all are plain data, which is much quicker to tell.
    """
    seen: dict[int, Any] = {}

    def enter(found: Found) -> list[Found]:
        found.entered = id(found.thing) not in seen and enters(found)
        if not found.entered:
            return []
        seen[id(found.thing)] = found.thing
        if is_container(found.thing) and long != math.inf and _is_plain_data(found, long, may_be_deep=not code):
            return []
        return _parts(found, code)

    return walk(Found(root), enter)


def _is_plain_data(found: Found, long: float, may_be_deep: bool) -> bool:
    is_long = len(found.thing) > long
    if not is_long and not (may_be_deep and found.probes_left and found.is_attribute):
        return False
    is_plain, objects = heaps.probe_once(found.thing)
    found.probes_left = 0 if is_plain else max(0, found.probes_left - 1)
    return is_plain and (is_long or objects > heaps.LARGE)


def _parts(holder: Found, code: bool) -> list[Found]:
    thing, kind = holder.thing, kinds.kinds_of(holder.thing)[0]
    named: list[tuple[Any, Any, bool]] = []
    if issubclass(type(thing), (collections.UserDict, collections.ChainMap)) or _is_given_mapping(holder):
        named += [(key, item, False) for key, item in thing.items()]
    elif isinstance(kind, Container) and not issubclass(type(thing), (set, frozenset)):
        named += [(key, item, False) for key, item in pairs(kind.parts(thing))]
    if type(thing) not in CONTAINERS:
        named += [(name, item, True) for name, item in attributes(thing).items()]
    if code:
        named += [(name, item, True) for name, item in _unnamed(thing)]
    probes = holder.probes_left
    return [Found(x, key, holder, is_named, probes_left=probes) for key, x, is_named in named if type(x) not in ATOMS]


def _is_given_mapping(found: Found) -> bool:
    """Any mapping that the caller hands over is asked for its items."""
    return found.holder is None and issubclass(type(found.thing), Mapping)


def _unnamed(thing: Any) -> Iterator[tuple[str, Any]]:
    cls = type(thing)
    if issubclass(cls, (dict, set, frozenset)):
        yield from (("<key>", key) for key in thing)
    if cls is types.FunctionType:
        yield from (("<closure>", item) for item in (*(thing.__closure__ or ()), thing.__defaults__))
        yield from _globals(thing)
    elif cls is types.GeneratorType:
        yield from kinds.kind_of_class(cls).leads(thing).items()
    elif issubclass(cls, WRAPPERS):
        yield from (("<bound>", item) for item in gc.get_referents(thing))
    else:
        bases = thing.__mro__ if issubclass(cls, type) else cls.__mro__
        yield from ((base.__name__, base) for base in bases if packages.is_followed(base.__module__))


def _globals(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    if not packages.is_followed(variables.module_of(function)):
        return
    for variable in variables.globals_of(function):
        if variable.key in variable.namespace and packages.is_followed(variable.namespace.get("__name__")):
            yield variable.name, variable.value


def is_open(found: Found) -> bool:
    """Whether a thing is a container or an object that may be looked into."""
    cls = type(found.thing)
    if issubclass(cls, (*CONTAINERS, *DATA, types.MappingProxyType)):
        return True
    if kinds.kind_of_class(cls) is not kinds.ATTRIBUTES:
        return False
    holder = type(found.holder.thing if found.holder else None)
    is_part = packages.package_of(holder.__module__) == packages.package_of(cls.__module__)
    return is_part or not is_at_work(found.thing)


def is_at_work(thing: Any) -> bool:
    """Whether a library's object runs by itself, as a tracker does, so that nothing in it may be touched."""
    cls = type(thing)
    if not packages.is_library(cls.__module__) or packages.defines(cls, "load_state_dict") or packages.is_ours(thing):
        return False
    for part in attributes(thing).values():
        if isinstance(kinds.kinds_of(part)[0], (kinds.Dense, kinds.Array, kinds.Table, kinds.Generator)):
            return False
    return packages.ties_in(thing) is packages.Tie.PARTNER


def is_helper(found: Found) -> bool:
    """Whether a thing is a container or an open object, and is no module, optimizer, data or part of torchsteps."""
    if is_container(found.thing):
        return True
    is_known = issubclass(type(found.thing), (nn.Module, Optimizer, *DATA)) or packages.is_ours(found.thing)
    return not is_known and is_open(found)


def is_live(thing: Any) -> bool:
    """Whether it is a file, a lock, a thread, a connection or the like."""
    return bool(packages.tie_of(type(thing)))


def holds_anything_live(root: Any) -> bool:
    """Whether an object holds one of those, at any depth."""

    def enters(found: Found) -> bool:
        is_known = issubclass(type(found.thing), (nn.Module, Optimizer, *DATA))
        return is_container(found.thing) or (kinds.kinds_of(found.thing)[0] is kinds.ATTRIBUTES and not is_known)

    return any(is_live(found.thing) for found in search(root, enters))


def reachable(root: Any, but: Callable[[Any], bool] = lambda _: False) -> Iterator[Found]:
    """All that code which holds ``root`` can get at, each thing once, without what ``but`` is true of.

    The code of a large package is not followed.
    """

    reach = packages.Reach(root if type(root) is list else [root])

    def is_wanted(found: Found) -> bool:
        return not _is_bookkeeping(found) and not but(found.thing)

    seen: dict[int, Found] = {}
    for found in search(root, lambda found: is_wanted(found) and _leads_on(found, reach), code=True, long=10_000):
        if is_wanted(found) and seen.setdefault(id(found.thing), found) is found:
            yield found


def _is_bookkeeping(found: Found) -> bool:
    cls = type(found.thing)
    if str(cls.__module__).startswith(_WITH_SNAPSHOTS) and not issubclass(cls, nn.Module):
        return True
    if found.holder is None or not found.is_attribute:
        return False
    is_of_a_loader = issubclass(type(found.holder.thing), DataLoader)
    return found.key == "__annotations__" or (is_of_a_loader and found.key in running_workers(found.holder.thing))


def _leads_on(found: Found, reach: packages.Reach) -> bool:
    cls, module = type(found.thing), variables.home_of(found.thing)
    if issubclass(cls, type):
        return reach.is_helper(module)
    if cls is types.FunctionType:
        return packages.is_given(module) or not reach.is_large(module)
    return issubclass(cls, WRAPPERS) or is_open(found)


def running_workers(loader: DataLoader[Any]) -> list[str]:
    """The attribute in which a loader keeps the iterator of its persistent workers, once they have started."""
    is_set = vars(loader).get(torch_private.RUNNING_WORKERS) is not None
    return [torch_private.RUNNING_WORKERS] if is_set and keeps_its_pass(loader) else []


def drop_running_workers(loader: DataLoader[Any]) -> None:
    """Its next pass starts new ones."""
    vars(loader).update(dict.fromkeys(running_workers(loader)))


def keeps_its_pass(loader: DataLoader[Any]) -> bool:
    """torchdata's keeps any there. If torch has no use for that attribute, a subclass may have."""
    return bool(vars(loader).get("persistent_workers")) or hasattr(type(loader), "state_dict")

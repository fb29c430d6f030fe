"""The samplers, datasets and transforms inside a user's data, and what they remember."""

import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn
from torch.utils.data import BatchSampler, DataLoader, Dataset, Sampler

from ..state import packages, walk
from ..state.cached_search import CachedSearch
from ..support import randomness
from .batches import Batches

ROOT = "data"  # begins the name of each part
_MOST_TRANSFORMS = 100


def parts_of(source: Any) -> list[tuple[str, Any]]:
    """The data and its samplers, datasets and transforms, at any depth, under each name that they have."""
    return [(_name(found), found.thing) for found in _parts(source)]


def samplers_of(source: Any) -> list[tuple[str, Any]]:
    return [(_name(found), found.thing) for found in _parts(source) if _is_sampler(found)]


def _parts(source: Any) -> list[walk.Found]:
    return [x for x in walk.search(source, _may_hold_parts) if _is_part(x) and hasattr(x.thing, "__dict__")]


def tell_epoch(sources: Iterable[Any], epoch: int, but: list[Any]) -> list[Any]:
    """Returns the parts that have been told."""
    parts = {id(part): part for source in sources for _, part in parts_of(source)}
    for part in but:
        parts.pop(id(part), None)
    told = [part for part in parts.values() if callable(getattr(part, "set_epoch", None))]
    for part in told:
        part.set_epoch(epoch)
    return told


class Components:
    """Looks into the data of one iteration. Its parts are few, but their helper objects may be very large."""

    def __init__(self) -> None:
        self._generators = CachedSearch[list[walk.Found]](randomness.is_generator_class)
        self._holders: list[Any] = []  # of those generators, so that a new one in their place is seen at any depth
        self._first: dict[str, int] = {}  # how the counters began

    def for_a_copy(self) -> "Components":
        fresh = Components()
        fresh._first = dict(self._first)
        return fresh

    def note_new_source(self) -> None:
        """The names of its generators may differ, and the old source must be free to go."""
        self._first = {}
        if self._holders:
            self._holders = []
            self._generators.forget()

    def generators(self, source: Any) -> dict[str, Any]:
        return self._generators_in(source) | _generators_of_parts(_parts(source))

    def state(self, source: Any, with_counters: bool) -> dict[str, Any]:
        """What the data remembers from pass to pass: its generators, and the counters that have moved."""
        parts = _parts(source)
        state = _states_of(self._generators_in(source) | _generators_of_parts(parts))
        if with_counters:
            state |= {name: x for name, x in _integers(parts).items() if x != self._first.setdefault(name, x)}
        return state

    def load_state(self, source: Any, state: Mapping[str, Any], with_counters: bool) -> None:
        parts = _parts(source)
        if with_counters:
            first = {name: self._first.setdefault(name, value) for name, value in _integers(parts).items()}
            state = first | dict(state)
        if not state:
            return
        for name, generator in (self._generators_in(source) | _generators_of_parts(parts)).items():
            if name in state:
                randomness.set_state(generator, state[name])
        for name, part, key in _attributes(parts):
            if name in state and type(vars(part)[key]) is int:
                vars(part)[key] = state[name]

    def _generators_in(self, source: Any) -> dict[str, Any]:
        roots = [source, *self._holders]
        found = self._generators.result(roots, lambda: _search(source, randomness.is_generator_class))
        self._holders = [item.holder.thing for item in found if item.holder]
        return {_name(item): item.thing for item in found}


def _states_of(generators: Mapping[str, Any]) -> dict[str, Any]:
    return {name: randomness.get_state(generator) for name, generator in generators.items()}


def _attributes(parts: Iterable[walk.Found]) -> list[tuple[str, Any, str]]:
    """The full name, the holder and the key of each."""
    return [(f"{_name(found)}.{key}", found.thing, key) for found in parts for key in vars(found.thing)]


def _generators_of_parts(parts: list[walk.Found]) -> dict[str, Any]:
    values = {name: vars(part)[key] for name, part, key in _attributes(parts)}
    return {name: value for name, value in values.items() if randomness.is_generator(value)}


def _integers(parts: list[walk.Found]) -> dict[str, int]:
    """Those of the parts that give the order, such as an epoch or a seed."""
    values = {name: vars(part)[key] for name, part, key in _attributes(filter(_gives_the_order, parts))}
    return {name: value for name, value in values.items() if type(value) is int}


def _gives_the_order(found: walk.Found) -> bool:
    cls = type(found.thing)
    if issubclass(cls, (DataLoader, Batches)) or packages.keeps_its_own_state(cls):
        return False
    return _is_sampler(found) or issubclass(cls, Iterable) or packages.defines(cls, "set_epoch")


def _is_sampler(found: walk.Found) -> bool:
    """A loader takes any iterable as one."""
    thing, holder = found.thing, found.holder and found.holder.thing
    if isinstance(holder, DataLoader):
        return thing is holder.sampler or thing is holder.batch_sampler
    return isinstance(thing, Sampler) or (isinstance(holder, BatchSampler) and thing is holder.sampler)


def _search(source: Any, is_sought: Callable[[type], bool]) -> list[walk.Found]:
    return [found for found in walk.search(source, _is_not_samples) if is_sought(type(found.thing))]


def _is_part(found: walk.Found) -> bool:
    """Whether it holds, orders, loads or transforms samples."""
    thing, cls = found.thing, type(found.thing)
    if issubclass(cls, walk.CONTAINERS):
        return False
    if found.holder is None or issubclass(cls, (*walk.DATA, Batches)):
        return True
    if issubclass(cls, nn.Module):
        return _is_transform(thing)
    if packages.defines(cls, "set_epoch") or cls is types.FunctionType:
        return True
    if packages.is_ours(thing) or issubclass(cls, type) or found.key in _workers_of(found.holder.thing):
        return False
    is_wrapped = found.is_attribute and issubclass(cls, Iterable) and not isinstance(found.holder.thing, Dataset)
    is_map_style = packages.defines(cls, "__getitem__", "__len__")
    return (callable(thing) or is_wrapped or is_map_style) and walk.is_open(found)


def _is_transform(module: nn.Module) -> bool:
    """A dataset may also hold the model, or a teacher."""
    if packages.defines(type(module), "set_epoch"):
        return not any(parameter.requires_grad for parameter in module.parameters())
    return not packages.is_ours(module) and next(module.parameters(), None) is None


def _may_hold_parts(found: walk.Found) -> bool:
    """A long container has samples, unless it begins with a dataset."""
    thing = found.thing
    if not walk.is_container(thing):
        return _is_part(found)
    if not found.is_attribute or isinstance(found.holder and found.holder.thing, DataLoader):
        return False
    first = next(iter(thing.values() if isinstance(thing, dict) else thing), None)
    return len(thing) <= _MOST_TRANSFORMS or isinstance(first, (*walk.DATA, Batches))


def _workers_of(holder: Any) -> list[str]:
    return walk.running_workers(holder) if isinstance(holder, DataLoader) else []


def _is_not_samples(found: walk.Found) -> bool:
    thing = found.thing
    if not isinstance(thing, walk.CONTAINERS):
        return (isinstance(thing, Batches) or not packages.is_ours(thing)) and walk.is_open(found)
    first = next(iter(thing.values() if isinstance(thing, dict) else thing), None)
    return isinstance(first, (*walk.DATA, Batches, nn.Module)) or randomness.is_generator(first)


def _name(found: walk.Found) -> str:
    return f"{ROOT}.{found.name('.')}".rstrip(".")

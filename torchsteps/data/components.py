"""The samplers, datasets and transforms inside a user's data, and what they remember."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from torch.utils.data import DistributedSampler, Sampler

from ..integrations.distributed_samplers import takes_a_share
from ..state import packages, walk
from ..state.cached_search import CachedSearch
from ..support import randomness
from .batches import Batches

ROOT = "data"  # begins the name of each part
_PARTS = ("dataset", "datasets", "sampler", "batch_sampler", "collate_fn", "transform", "transforms", "loader")
_COUNTERS = ("epoch", "current_epoch", "seed")


def parts_of(source: Any) -> list[tuple[str, Any]]:
    """The data and its samplers, datasets and transforms, at any depth, under each name that they have."""
    found = walk.search(source, _is_part)
    return [(_name(item), item.thing) for item in found if _is_part(item) and hasattr(item.thing, "__dict__")]


def tell_epoch(source: Any, epoch: int) -> None:
    for part in {id(part): part for _, part in parts_of(source)}.values():
        if callable(getattr(part, "set_epoch", None)):
            part.set_epoch(epoch)


class Components:
    """Looks into the data of one iteration. Its parts are few, but their helper objects may be very large."""

    def __init__(self) -> None:
        self._samplers = CachedSearch[list[walk.Found]](_is_sampler_class)
        self._generators = CachedSearch[list[walk.Found]](randomness.is_generator_class)
        self._holders: list[Any] = []  # of those generators, so that a new one in their place is seen at any depth

    def note_new_source(self) -> None:
        """The names of its generators may differ, and the old source must be free to go."""
        self._samplers.forget()
        if self._holders:
            self._holders = []
            self._generators.forget()

    def is_shared_out(self, source: Any, ranks: int) -> bool:
        """Whether the user has already given each rank its own data. To share it out again would drop most of it."""
        if any(isinstance(part, DistributedSampler) for _, part in parts_of(source)):
            return True
        if ranks == 1:
            return False
        samplers = self._samplers.result([source], lambda: _search(source, _is_sampler_class))
        return any(takes_a_share(found.thing, ranks) for found in samplers)

    def state(self, source: Any, with_helpers: bool = True) -> dict[str, Any]:
        """What the data remembers from pass to pass."""
        memory = _memory_of_parts(source)
        if with_helpers:
            memory = self._generators_in(source) | memory
        return {name: x if type(x) is int else randomness.get_state(x) for name, (_, x) in memory.items()}

    def load_state(self, source: Any, state: Mapping[str, Any]) -> None:
        if not state:
            return
        for name, (part, value) in (self._generators_in(source) | _memory_of_parts(source)).items():
            if name not in state:
                continue
            if type(value) is int:
                vars(part)[name.rpartition(".")[2]] = state[name]
            else:
                randomness.set_state(value, state[name])

    def _generators_in(self, source: Any) -> dict[str, tuple[Any, Any]]:
        roots = [source, *self._holders]
        found = self._generators.result(roots, lambda: _search(source, randomness.is_generator_class))
        self._holders = [item.holder.thing for item in found if item.holder]
        return {_name(item): (None, item.thing) for item in found}


def _memory_of_parts(source: Any) -> dict[str, tuple[Any, Any]]:
    """The holder and the value of each epoch counter and generator."""
    memory = {}
    for path, part in parts_of(source):
        for name, value in vars(part).items():
            if randomness.is_generator(value) or (type(value) is int and name.strip("_") in _COUNTERS):
                memory[f"{path}.{name}"] = part, value
    return memory


def _search(source: Any, is_sought: Callable[[type], bool]) -> list[walk.Found]:
    return [found for found in walk.search(source, _is_not_samples) if is_sought(type(found.thing))]


def _is_sampler_class(kind: type) -> bool:
    return issubclass(kind, Sampler)


def _is_part(found: walk.Found) -> bool:
    if isinstance(found.thing, walk.CONTAINERS):
        return found.key in ("datasets", "transforms")
    return not found.is_attribute or found.key in _PARTS


def _is_not_samples(found: walk.Found) -> bool:
    thing = found.thing
    if not isinstance(thing, walk.CONTAINERS):
        return (isinstance(thing, Batches) or not packages.is_ours(thing)) and walk.is_open(found)
    first = next(iter(thing.values() if isinstance(thing, dict) else thing), None)
    return isinstance(first, (*walk.DATA, Batches, nn.Module)) or randomness.is_generator(first)


def _name(found: walk.Found) -> str:
    return f"{ROOT}.{found.name('.')}".rstrip(".")

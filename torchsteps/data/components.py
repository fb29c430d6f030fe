"""The samplers, datasets and transforms inside a user's data, and what they remember."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.utils.data import DistributedSampler, Sampler

from ..state import walk
from ..support import keys, randomness
from .batches import Batches

_PARTS = ("dataset", "datasets", "sampler", "batch_sampler", "collate_fn", "transform", "transforms", "loader")
_SHARES = (("num_replicas", "rank"), ("num_processes", "process_index"))
_COUNTERS = ("epoch", "current_epoch", "seed")


def parts_of(source: Any) -> list[tuple[str, Any]]:
    """The data and its samplers, datasets and transforms, at any depth, under each name that they have."""
    found = walk.search(source, _is_part)
    return [(_name(item), item.thing) for item in found if _is_part(item) and hasattr(item.thing, "__dict__")]


def _is_part(found: walk.Found) -> bool:
    if isinstance(found.thing, walk.CONTAINERS):
        return found.key in ("datasets", "transforms")
    return not found.is_attribute or found.key in _PARTS


def _is_not_samples(found: walk.Found) -> bool:
    thing = found.thing
    if not isinstance(thing, walk.CONTAINERS):
        return (isinstance(thing, Batches) or not walk.is_ours(thing)) and walk.is_open(found)
    first = next(iter(thing.values() if isinstance(thing, dict) else thing), None)
    return isinstance(first, (*walk.DATA, Batches, nn.Module)) or randomness.is_generator(first)


def _name(found: walk.Found) -> str:
    return f"{keys.DATA}.{found.name('.')}".rstrip(".")


def is_shared_out(source: Any, ranks: int = 1) -> bool:
    """Whether the user has already given each rank its own data. To share it out again would drop most of it."""
    if any(isinstance(part, DistributedSampler) for _, part in parts_of(source)):
        return True
    return ranks > 1 and any(takes_a_share(found.thing, ranks) for found in walk.search(source, _is_not_samples))


def takes_a_share(thing: Any, ranks: int) -> bool:
    """Other libraries' distributed samplers, such as timm's and Accelerate's, do not derive from torch's."""
    own = walk.attributes(thing) if isinstance(thing, Sampler) else {}
    counts = (own.get(count) for count, number in _SHARES if number in own)
    return any(type(count) is int and count == ranks for count in counts)


def tell_epoch(source: Any, epoch: int) -> None:
    for part in {id(part): part for _, part in parts_of(source)}.values():
        if callable(getattr(part, "set_epoch", None)):
            part.set_epoch(epoch)


def _memory_of(source: Any, helpers: bool = True) -> dict[str, tuple[Any, Any]]:
    """The holder and value of the parts' epoch counters and generators, and with ``helpers`` of any other generator."""
    found = walk.search(source, _is_not_samples) if helpers else ()
    memory = {_name(item): (None, item.thing) for item in found if randomness.is_generator(item.thing)}
    for path, part in parts_of(source):
        for name, value in vars(part).items():
            if randomness.is_generator(value) or (type(value) is int and name.strip("_") in _COUNTERS):
                memory[f"{path}.{name}"] = part, value
    return memory


def own_state(source: Any, helpers: bool = True) -> dict[str, Any]:
    """What the data remembers from pass to pass."""
    memory = _memory_of(source, helpers)
    return {name: value if type(value) is int else randomness.get_state(value) for name, (_, value) in memory.items()}


def load_own_state(source: Any, state: Mapping[str, Any]) -> None:
    for name, (part, value) in _memory_of(source).items() if state else ():
        if name in state and type(value) is int:
            vars(part)[name.rpartition(".")[2]] = state[name]
        elif name in state:
            randomness.set_state(value, state[name])

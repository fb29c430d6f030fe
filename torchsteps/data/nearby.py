"""The objects that the code of some data can get at, but for its samples."""

import itertools
import math
import types
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, Dataset

from ..state import kinds, packages, variables, walk
from ..support import randomness
from .batches import Batches
from .inspection import is_map_style, length_of

LONG = 100  # items, above which a container is taken for samples unless it begins with a part of the data
_MOST_THINGS, _MOST_CONTAINERS = 200_000, 2_000  # An index or a trie may have millions.


def things_near(root: Any, but: Iterable[Any] = ()) -> dict[str, Any]:
    """Each goes by the way that leads to it, which is the same in the next process. No code of the user's runs.

    The things in ``but`` are not looked into.
    """
    containers, closed = itertools.count(), set(map(id, but))

    def enters(found: walk.Found) -> bool:
        thing = found.thing
        if id(thing) in closed or _is_running_workers(found):
            return False
        if not walk.is_container(thing):
            return _leads_on(found)
        return _begins_with_a_part(thing) or (
            0 < (length_of(thing) or 0) <= LONG and next(containers) < _MOST_CONTAINERS
        )

    things: dict[str, Any] = {}
    seen, uses = set(), Counter[str]()
    for found in itertools.islice(walk.search(root, enters, code=True, long=math.inf), _MOST_THINGS):
        if id(found.thing) not in seen and not _is_running_workers(found):
            seen.add(id(found.thing))
            way = "/".join(str(step.key) for step in found.path() if isinstance(step.key, (str, int)))
            things[way + "#" * uses[way]] = found.thing
            uses[way] += 1
    return things


def things_around(root: Any, inner: Sequence[Any]) -> list[Any]:
    """Without the inner things, and what only they lead to."""
    left_out = set(map(id, inner))
    return [thing for thing in things_near(root, but=inner).values() if id(thing) not in left_out]


def map_style_near(root: Any, but: Iterable[Any] = ()) -> list[Any]:
    """The datasets of torch's kind, also those inside others."""
    return [x for x in things_near(root, but).values() if issubclass(type(x), Dataset) and is_map_style(x)]


def _is_running_workers(found: walk.Found) -> bool:
    holder = found.holder and found.holder.thing
    return issubclass(type(holder), DataLoader) and found.key in walk.running_workers(holder)  # type: ignore[arg-type]


def _begins_with_a_part(container: Any) -> bool:
    first = next(iter(container.values() if isinstance(container, dict) else container), None)
    return issubclass(type(first), (*walk.DATA, Batches, nn.Module)) or randomness.is_generator(first)


def _leads_on(found: walk.Found) -> bool:
    thing, cls = found.thing, type(found.thing)
    if issubclass(cls, type):  # All of MONAI's transforms may share a generator in their base class.
        return not packages.is_library(thing.__module__) or any(map(randomness.is_generator, vars(thing).values()))
    if cls is types.FunctionType:
        return not packages.is_library(variables.module_of(thing))
    if packages.is_ours(thing) and not issubclass(cls, (*walk.DATA, Batches)):
        return False
    return issubclass(cls, (*walk.WRAPPERS, types.GeneratorType)) or walk.is_open(found) or _holds_a_loader(thing)


def _holds_a_loader(thing: Any) -> bool:
    """A library's wrapper may have a queue or a thread beside that."""
    if kinds.kind_of_class(type(thing)) is not kinds.ATTRIBUTES or variables.is_module(thing):
        return False
    return any(issubclass(type(value), DataLoader) for value in kinds.attributes(thing).values())

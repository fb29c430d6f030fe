"""Reading large heaps of plain data, such as samples or a replay buffer, a whole level at a time.

That runs no Python for each object, and so is a hundred times as fast as the walk.
"""

import collections
import gc
import itertools
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler

from ..support import torch_private
from . import kinds, marks, packages
from .kind_bases import Holder, Leaf, Sealed

LARGE = 1000  # objects
ITEMS_IN_A_SAMPLE = 256
_large_and_plain = ContextVar[set[tuple[int, type]] | None]("large_and_plain", default=None)


@contextmanager
def without_collection() -> Iterator[None]:
    """Making many small objects sets off the garbage collector again and again, which would take most of the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def levels_in(holders: list[Any]) -> Iterator[tuple[list[Any], set[type]]]:
    """What these hold, then what that holds, and so on. Each level comes with its classes, but for numbers and text."""
    seen = set(map(id, holders))
    while holders:
        level = gc.get_referents(*holders)
        classes = {cls for cls in set(map(type, level)) - kinds.ATOMS if not issubclass(cls, type)}
        yield level, classes
        inner = {cls for cls in classes if isinstance(kinds.kind_of_class(cls), Holder) and not is_notable(cls)}
        holders = _of_classes(level, inner)
        found = dict(zip(map(id, holders), holders, strict=True))
        for key in seen.intersection(found):
            del found[key]
        seen.update(found)
        holders = list(found.values())


def _of_classes(items: list[Any], classes: set[type]) -> list[Any]:
    return list(itertools.compress(items, map(classes.__contains__, map(type, items)))) if classes else []


def is_notable(cls: type) -> bool:
    """Whether its objects are more than plain data."""
    if issubclass(cls, (Callable, nn.Parameter, DataLoader, Dataset, Sampler)):  # type: ignore[arg-type]
        return True
    is_hidden = isinstance(kinds.kind_of_class(cls), (kinds.Generator, kinds.Stream, kinds.Environment))
    return is_hidden or packages.keeps_its_own_state(cls)


class Finding(NamedTuple):
    is_plain: bool  # as far as it has looked
    objects: int


def probe(container: Any, most: float = float("inf")) -> Finding:
    """Whether there is only plain data in it, among about that many objects."""
    objects = 0
    for level, classes in levels_in([container]):
        if any(map(is_notable, classes)):
            return Finding(False, objects)
        if not objects and Tensor in classes and any(type(x) is Tensor and x.requires_grad for x in level):
            return Finding(False, objects)
        objects += len(level)
        if objects > most:
            break
    return Finding(True, objects)


@contextmanager
def remembering() -> Iterator[None]:
    """Inside, :func:`probe_once` reads a large container in full only once."""
    token = _large_and_plain.set(set())
    try:
        yield
    finally:
        _large_and_plain.reset(token)


def probe_once(container: Any) -> Finding:
    """Of a large container that was plain before, this looks only at the newest items."""
    known, key = _large_and_plain.get(), (id(container), type(container))
    if known is not None and key in known:
        items = container.values() if isinstance(container, dict) else container
        newest = [item for item, _ in zip(reversed(items), range(20), strict=False)]
        if probe(newest, most=100).is_plain:
            return Finding(True, LARGE + 1)
    found = probe(container)
    if known is not None and found.is_plain and found.objects > LARGE:
        if not isinstance(container, (set, frozenset)):
            known.add(key)
    return found


class InsideMark:
    """A mark of all that some items hold. It keeps what it has seen, so that no address comes twice.

    Args:
        are_samples: Then their arrays and tensors are not read, as they may be all of a dataset.
        thoroughly: Whether to read all tensors, or only some. Each counts its changes, but not those through ``.data``.
    """

    def __init__(self, items: list[Any], are_samples: bool, thoroughly: bool) -> None:
        self._seen: list[Any] = []
        self._marks: list[Any] = []
        tensors: list[Tensor] = []
        for level, classes in levels_in([items]):
            self._seen += level
            if Tensor in classes and not are_samples:
                tensors += _of_classes(level, {Tensor})
            for cls in classes:
                if mark := _marker(cls, are_samples):
                    self._marks.append((cls.__name__, list(map(mark, _of_classes(level, {cls})))))
        self._marks.sort(key=operator.itemgetter(0))
        some = tensors[:: len(tensors) // ITEMS_IN_A_SAMPLE + 1]
        self._marks.append([marks.of_tensor(tensor, briefly=tensor.numel() > marks.SAMPLE) for tensor in some])
        self._of_all_tensors = [marks.of_tensor(x, briefly=False) for x in tensors] if thoroughly else None

    @property
    def objects(self) -> int:
        return len(self._seen)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, InsideMark) or len(self._seen) != len(other._seen):
            return False
        sums = self._of_all_tensors, other._of_all_tensors
        if None not in sums and sums[0] != sums[1]:
            return False
        return self._marks == other._marks and all(map(operator.is_, self._seen, other._seen))


def _marker(cls: type, are_samples: bool) -> Callable[[Any], Any] | None:
    kind = kinds.kind_of_class(cls)
    if cls in (dict, list, set, collections.deque, collections.defaultdict, collections.Counter):
        return len
    if cls is Tensor:
        return torch_private.version
    if are_samples or isinstance(kind, Sealed) or not isinstance(kind, Leaf):
        return None
    return marks.of_small_array if isinstance(kind, kinds.Array) else lambda item: kind.mark(item, False)

"""Small stand-ins for the contents of tensors, arrays and the like, which differ once the contents do."""

import array as arrays
import inspect
import itertools
import operator
import queue
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from . import randomness, search, torch_private
from .tensors import checksum, is_array, is_dense, map_leaves, spread

MOST_BYTES = 2**28  # Of anything larger, only a sample is read.
UNSAVED = (queue.Queue, arrays.array)  # A change in these is noticed, and no more.
_SAMPLE = 4096


def mark(thing: Any, briefly: bool = False) -> Any:
    """A value to compare with ``==``. With ``briefly`` it takes no longer for a large thing than for a small one."""
    if isinstance(thing, Tensor):
        if not is_dense(thing):
            return id(thing) if torch.nn.parameter.is_lazy(thing) else torch_private.version(thing)
        if briefly or thing.nbytes > MOST_BYTES:
            return thing.shape, torch_private.version(thing), checksum(spread(thing, _SAMPLE))
        return thing.shape, thing.dtype, checksum(thing)
    if is_array(thing):
        return _of_array(thing, briefly)
    if randomness.is_generator(thing):
        return repr(map_leaves(lambda x: mark(x) if hasattr(x, "shape") else x, randomness.get_state(thing)))
    if isinstance(thing, (bytearray, arrays.array)):
        return zlib.crc32(thing)
    if isinstance(thing, queue.Queue):
        return _Some(list(thing.queue))
    if isinstance(thing, Iterator):
        return _of_iterator(thing)
    return _Some(thing) if briefly else _Deep(thing)


def _of_array(array: Any, briefly: bool) -> Any:
    if not array.flags.writeable:
        return None
    if (briefly or array.nbytes > MOST_BYTES) and array.size > _SAMPLE:
        # A ring buffer is written from its start.
        parts = [array.flat[:_SAMPLE], array.flat[:: array.size // _SAMPLE]]
    else:
        parts = [array.ravel("K")]
    if array.dtype.hasobject:
        return array.shape, [_Deep(part.tolist()) for part in parts]
    return array.shape, [zlib.crc32(part.view("uint8")) for part in parts]


def _of_iterator(iterator: Iterator[Any]) -> Any:
    """Where an iterator does not show its place, it is taken to have moved."""
    if inspect.isgenerator(iterator):
        state = inspect.getgeneratorstate(iterator)
        return object() if state == inspect.GEN_SUSPENDED else state
    if type(iterator).__name__ == "count":
        return repr(iterator)
    return operator.length_hint(iterator) if hasattr(iterator, "__length_hint__") else object()


class _Some:
    """The length of a container of samples, and of a list or dict also some of its items, with no look into them."""

    def __init__(self, container: Any) -> None:
        self._length = len(container)
        self._items = container[:: self._length // _SAMPLE + 1] if type(container) is list else []
        if isinstance(container, dict):
            self._items = list(itertools.islice(container.values(), _SAMPLE))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Some) or self._length != other._length:
            return False
        # A cache begins as a list of None.
        return all(a is b or a is None or b is None for a, b in zip(self._items, other._items, strict=True))


class _Deep:
    """All that a container of plain data holds. It keeps the items, so that no address comes twice."""

    def __init__(self, container: Any) -> None:
        self._items = [item for level in search.plain_data(container) or [list(container)] for item in level]
        kinds = set(map(type, self._items)) - search.ATOMS
        others = [item for item in self._items if type(item) in kinds] if kinds else []
        self._marks = len(container), [_of_item(item) for item in others]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Deep) or len(self._items) != len(other._items) or self._marks != other._marks:
            return False
        return all(map(operator.is_, self._items, other._items))


def _of_item(item: Any) -> Any:
    if isinstance(item, Tensor):
        return torch_private.version(item)
    return _of_array(item, briefly=False) if is_array(item) else len(item) if type(item) in search.CONTAINERS else None

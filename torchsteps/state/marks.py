"""Small stand-ins for the contents of tensors, arrays and the like, which differ once the contents do."""

import array as arrays
import inspect
import itertools
import operator
import queue
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..integrations import pandas_tables
from ..support import randomness, torch_private
from ..support.tensors import checksum, is_array, is_dense, map_leaves, spread
from . import walk

UNSAVED = (queue.Queue, arrays.array)  # A change in these is noticed, and no more.
_SAMPLE, _PIECE_BYTES = 4096, 2**24
_QUICK_SECONDS, _SHARE = 0.01, 0.05


class Watch:
    """Tells whether a thing has changed. One that takes long to read is read whole in a twentieth of the time at most.

    Args:
        whole: Gives a mark of all of it.
        brief: Gives a mark of a sample, for the looks between. The first look reads all, as each does without this.
    """

    def __init__(self, whole: Callable[[], Any], brief: Callable[[], Any] | None = None) -> None:
        self._whole, self._brief = whole, brief
        self._first, self._first_brief, self._due = whole(), brief and brief(), 0.0

    def has_changed(self, thoroughly: bool = False) -> bool:
        if (began := time.monotonic()) < self._due and self._brief is not None and not thoroughly:
            return bool(self._brief() != self._first_brief)
        has_changed, seconds = bool(self._whole() != self._first), time.monotonic() - began
        self._due = 0.0 if has_changed or seconds < _QUICK_SECONDS else began + seconds / _SHARE
        return has_changed


def watch(thing: Any, is_data: bool = False) -> Watch:
    """With ``is_data``, the items of a container are samples, which are never looked into."""
    if isinstance(thing, Tensor) and is_data:  # It counts its own changes, and may be a file's.
        return Watch(lambda: mark(thing, briefly=True))
    if isinstance(thing, Tensor) or is_array(thing) or pandas_tables.is_table(thing):
        return Watch(lambda: mark(thing), lambda: mark(thing, briefly=True))
    if is_data and isinstance(thing, walk.CONTAINERS):
        return Watch(lambda: _Some(thing, len(thing) + 1), lambda: _Some(thing))
    return Watch(lambda: mark(thing))


def mark(thing: Any, briefly: bool = False) -> Any:
    """A value to compare with ``==``. With ``briefly`` it takes no longer for a large thing than for a small one."""
    if isinstance(thing, Tensor):
        if not is_dense(thing):
            return id(thing) if torch.nn.parameter.is_lazy(thing) else torch_private.version(thing)
        if briefly:
            return thing.shape, torch_private.version(thing), checksum(spread(thing, _SAMPLE))
        return thing.shape, thing.dtype, checksum(thing)
    if is_array(thing):
        return _of_array(thing, briefly) if thing.flags.writeable else None
    if pandas_tables.is_table(thing):
        return _of_table(thing, briefly), len(thing), repr(thing.attrs)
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
    if array.size > _SAMPLE and (briefly or type(array).__name__ == "memmap"):
        parts = [array.flat[:_SAMPLE], array.flat[:: array.size // _SAMPLE]]  # A ring buffer is written from its start.
    else:  # In pieces, as an array with gaps is copied.
        rows = array.T if array.flags.f_contiguous and array.ndim else array.reshape(-1) if not array.ndim else array
        step = max(1, _PIECE_BYTES * len(rows) // max(1, rows.nbytes))
        parts = (rows[start : start + step] for start in range(0, len(rows), step))  # type: ignore[assignment]
    return array.shape, [_Deep(part.ravel().tolist()) if array.dtype.hasobject else _of_bytes(part) for part in parts]


def _of_bytes(array: Any) -> int:
    data = sys.modules["numpy"].ascontiguousarray(array).reshape(-1).view("uint8")
    return checksum(torch.from_numpy(data)) if data.flags.writeable and len(data) else zlib.crc32(data)


def _of_table(table: Any, briefly: bool) -> Any:
    def of(column: Any) -> Any:
        if pandas_tables.has_numpy_dtype(column):
            return _of_array(column.to_numpy(), briefly and (column.dtype == object or column.nbytes > _PIECE_BYTES))
        values = column.array[:: len(column) // _SAMPLE + 1] if briefly else column.array
        return _of_array(sys.modules["pandas"].util.hash_array(values), briefly=False)

    levels = [table.index.get_level_values(level) for level in range(table.index.nlevels)]
    return [(column.name, str(column.dtype), of(column)) for column in (*levels, *pandas_tables.columns_of(table))]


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

    def __init__(self, container: Any, most: int = _SAMPLE) -> None:
        self._length = len(container)
        self._items = container[:: self._length // most + 1] if type(container) is list else []
        if isinstance(container, dict):
            self._items = list(itertools.islice(container.values(), most))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Some) or self._length != other._length:
            return False
        pairs = zip(self._items, other._items, strict=True)
        # A cache begins as a list of None.
        return all(map(operator.is_, self._items, other._items)) or all(
            a is b or a is None or b is None for a, b in pairs
        )


class _Deep:
    """All that a container of plain data holds. It keeps the items, so that no address comes twice."""

    def __init__(self, container: Any) -> None:
        self._items = [item for level in walk.plain_data(container) or [list(container)] for item in level]
        kinds = set(map(type, self._items)) - walk.ATOMS
        others = [item for item in self._items if type(item) in kinds] if kinds else []
        self._marks = len(container), [_of_item(item) for item in others]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Deep) or len(self._items) != len(other._items) or self._marks != other._marks:
            return False
        return all(map(operator.is_, self._items, other._items))


def _of_item(item: Any) -> Any:
    if isinstance(item, Tensor):
        return torch_private.version(item)
    return _of_array(item, briefly=False) if is_array(item) else len(item) if type(item) in walk.CONTAINERS else None

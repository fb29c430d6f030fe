"""Small stand-ins for the contents of tensors, arrays and compiled objects, which differ once the contents do."""

import pickle
import types
import zlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..integrations import numpy_memory
from ..support import torch_private
from ..support.tensors import checksum, is_dense, spread
from . import packages

SAMPLE = 4096  # how many elements a brief look reads
_SMALL_BYTES = 2**16
_MOST_PICKLED_BYTES = 2**24


def of_tensor(tensor: Tensor, briefly: bool) -> Any:
    with torch_private.without_subclass_code():
        if nn.parameter.is_lazy(tensor):
            return None
        if not is_dense(tensor):
            return torch_private.version(tensor)
        if briefly:
            return tensor.shape, torch_private.version(tensor), checksum(spread(tensor, SAMPLE))
        return tensor.shape, tensor.dtype, checksum(tensor)


def of_array(array: Any, briefly: bool) -> Any:
    if array.dtype.hasobject:
        return array.shape, _text_of(numpy_memory.sample_of(array, SAMPLE) if briefly else [array])
    if array.nbytes < _SMALL_BYTES:
        return array.shape, zlib.crc32(array.tobytes())
    if briefly or numpy_memory.is_in_a_file(array):
        return array.shape, [zlib.crc32(part.tobytes()) for part in numpy_memory.sample_of(array, SAMPLE)]
    return array.shape, [checksum(torch.from_numpy(part)) for part in numpy_memory.bytes_in_parts(array)]


def _text_of(arrays: Iterable[Any]) -> int:
    return _pickled_sum([array.ravel().tolist() for array in arrays], most_bytes=float("inf")) or 0


def of_compiled(thing: Any) -> int | None:
    """Pickle is the one way in which compiled objects show their state. None if this one does not, or is large."""
    return _pickled_sum(thing, _MOST_PICKLED_BYTES)


def _pickled_sum(thing: Any, most_bytes: float) -> int | None:
    pickler = _SummingPickler(most_bytes)
    try:
        pickler.dump(thing)
    except Exception:  # Whatever a class raises to refuse.
        return None
    return pickler.sum


class _SummingPickler(pickle.Pickler):
    """Keeps only a checksum of the bytes."""

    def __init__(self, most_bytes: float) -> None:
        self.sum, self._bytes_left = 0, most_bytes
        super().__init__(types.SimpleNamespace(write=self._add), protocol=5)

    def _add(self, data: Any) -> None:
        self._bytes_left -= memoryview(data).nbytes
        if self._bytes_left < 0:
            raise pickle.PicklingError
        self.sum = zlib.crc32(data, self.sum)

    def reducer_override(self, thing: Any) -> Any:
        cls = type(thing)
        if thing is str:
            return NotImplemented
        if issubclass(cls, Tensor):
            return str, (repr(of_tensor(thing, briefly=False)),)
        if issubclass(cls, (type, types.FunctionType, types.ModuleType, nn.Module)) or packages.tie_of(cls):
            return str, (cls.__name__,)
        return NotImplemented


def of_small_array(array: Any) -> Any:
    """For one of very many."""
    return of_array(array, briefly=False) if array.dtype.hasobject else zlib.crc32(array.tobytes())

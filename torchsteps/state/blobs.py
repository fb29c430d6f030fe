"""The numbers of a pack: one string of bytes for all that is small, and a list of large tensors.

A replay buffer holds many small tensors, which ``torch.save`` would take minutes for.
"""

import array
import collections
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..integrations import numpy_memory
from ..support.tensors import is_dense, raw_bytes, with_strides
from . import kinds
from .kind_bases import Misfit, Unsaveable, needs_pickle

MOST_BYTES = 2**28
_SMALL_BYTES = 2**16
_FORM_OF_ARRAY = operator.attrgetter("dtype", "shape", "strides")


class TooLarge(Unsaveable):
    """More than is saved unasked."""


class Tensors(NamedTuple):
    """Some that are alike. They are one after another in the bytes, or else from ``start`` on in the list."""

    dtype: str
    shape: list[int]
    strides: list[int] | None
    device: str
    requires_grad: bool
    start: int
    size: int | None  # in the bytes


class Arrays(NamedTuple):
    dtype: Any
    shape: list[int]
    order: str
    start: int
    size: int


def alike(things: list[Any]) -> list[list[Any]]:
    """Sort tensors or arrays of one class into groups that can be saved together."""
    form_of: Any = _form_of_tensor if things and isinstance(things[0], Tensor) else _FORM_OF_ARRAY
    if not things or all(map(form_of(things[0]).__eq__, map(form_of, things))):
        return [things]
    groups = collections.defaultdict(list)
    for thing in things:
        groups[form_of(thing)].append(thing)
    return list(groups.values())


def _form_of_tensor(tensor: Tensor) -> Hashable:
    if tensor.layout is not torch.strided or tensor.is_nested:
        return (id(tensor),)
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.device, tensor.requires_grad, tensor.is_leaf


class BlobWriter:
    def __init__(self) -> None:
        self.data = bytearray()
        self.tensors: list[Tensor] = []
        self.most = self.room = float("inf")
        self._room_for_gaps = MOST_BYTES

    def count(self, size: int) -> None:
        """Call this before anything is copied."""
        self.room -= size
        if self.room < 0:
            raise TooLarge(f"holds more than {self.most / 2**20:.0f} MiB")

    def add(self, *parts: Any) -> tuple[int, int]:
        start = len(self.data)
        for part in parts:
            self.data += part
        return start, len(self.data) - start

    def add_numbers(self, code: str, numbers: Sequence[Any]) -> tuple[int, int]:
        return self.add(array.array(code, numbers))

    def add_arrays(self, arrays: list[Any]) -> Arrays:
        first = arrays[0]
        if first.dtype.hasobject or not numpy_memory.is_plain_array(type(first)):
            raise needs_pickle(first)
        self.count(first.nbytes * len(arrays))
        order = "F" if first.flags.f_contiguous and first.ndim > 1 else "C"
        place = self.add(*map(operator.methodcaller("tobytes", order), arrays))
        return Arrays(numpy_memory.describe_dtype(first.dtype), list(first.shape), order, *place)

    def add_tensors(self, tensors: list[Tensor]) -> Tensors:
        first = tensors[0]
        if kinds.wraps_other_tensors(type(first)) or first.is_meta or first.is_nested or nn.parameter.is_lazy(first):
            raise needs_pickle(first)
        strides, size = None, None
        if is_dense(first):
            self.count(first.nbytes * len(tensors))
            strides = self._strides(first, len(tensors))
        with torch.no_grad():
            if is_dense(first) and 0 < first.nbytes < _SMALL_BYTES:
                stacked = torch.stack(tensors).cpu().resolve_conj().resolve_neg().contiguous()
                start, size = self.add(memoryview(raw_bytes(stacked)))
            else:
                start = len(self.tensors)
                self.tensors += [tensor.detach().to("cpu", copy=True) for tensor in tensors]
        dtype, is_trained = str(first.dtype).removeprefix("torch."), first.requires_grad and first.is_leaf
        return Tensors(dtype, list(first.shape), strides, str(first.device), is_trained, start, size)

    def _strides(self, tensor: Tensor, count: int) -> list[int]:
        """A slice comes back with its gaps, as kernels may round by the layout. But many could fill the memory."""
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        gaps = max(0, span - tensor.numel()) * tensor.element_size() * count if tensor.numel() else 0
        if gaps > self._room_for_gaps:
            return list(torch.empty_like(tensor, device="meta").stride())
        self._room_for_gaps -= gaps
        return list(tensor.stride())


class BlobReader:
    """``device`` gives the device for a tensor that was on the named one."""

    def __init__(self, data: Tensor, tensors: list[Tensor], device: Callable[[str], torch.device]) -> None:
        self._data, self._tensors, self._device = data.contiguous(), tensors, device
        self._bytes = memoryview(raw_bytes(self._data)).cast("B") if len(data) else memoryview(b"")

    def bytes(self, start: int, size: int) -> memoryview:
        return self._bytes[start : start + size]

    def numbers(self, code: str, start: int, size: int) -> list[Any]:
        numbers = array.array(code)
        numbers.frombytes(self.bytes(start, size))
        return numbers.tolist()

    def arrays(self, saved: Arrays, count: int) -> list[Any]:
        data = self.bytes(saved.start, saved.size)
        return numpy_memory.from_bytes(data, saved.dtype, saved.shape, saved.order, count)

    def tensors(self, saved: Tensors, count: int, cls: Any) -> list[Tensor]:
        if saved.size is None:
            loaded = self._tensors[saved.start : saved.start + count]
        elif isinstance(dtype := vars(torch).get(saved.dtype), torch.dtype):
            flat = self._data[saved.start : saved.start + saved.size].clone().view(dtype)
            loaded = list(flat.view(count, *saved.shape).to(self._device(saved.device)).unbind())
        else:
            raise Misfit(f"this torch has no dtype {saved.dtype}")
        return [self._like_the_saved(tensor, saved, cls) for tensor in loaded]

    def _like_the_saved(self, tensor: Tensor, saved: Tensors, cls: Any) -> Tensor:
        tensor = tensor.to(self._device(saved.device), copy=True)
        if saved.strides is not None:
            tensor = with_strides(tensor, saved.strides)
        if cls is nn.Parameter:
            return nn.Parameter(tensor, saved.requires_grad)
        if cls is not Tensor:
            tensor = tensor.as_subclass(cls)
        return tensor.requires_grad_() if saved.requires_grad else tensor

"""One tensor: its memory, its layout, and a few words on it."""

import ctypes
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn


def is_sharded(tensor: Any) -> bool:
    """Whether this is a DTensor. Asking by type would import half of ``torch.distributed``."""
    return type(tensor) is not Tensor and hasattr(tensor, "device_mesh")


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor."""
    return tensor.to_local() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def whole(value: Any) -> Any:
    """A plain tensor for a DTensor, or for the result of a collective call that is still under way."""
    if type(value) is Tensor or not isinstance(value, Tensor):
        return value
    if is_sharded(value):
        return value.full_tensor()  # type: ignore[attr-defined]
    return value.clone() if hasattr(type(value), "trigger_wait") else value


def device_of(tensor: Tensor) -> torch.device:
    """The one that it is used on. FSDP may keep a shard in host memory."""
    if is_sharded(tensor) and tensor.is_cpu and (kind := tensor.device_mesh.device_type) != "cpu":  # type: ignore[attr-defined]
        return torch.device(kind, torch.get_device_module(kind).current_device())
    return tensor.device


def raw_bytes(tensor: Tensor) -> Any:
    """The memory of a contiguous tensor on the CPU, which the caller must keep alive."""
    return (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())


def checksum(tensor: Tensor) -> int:
    """A number that tells a tensor's values from others, within one process. A large one is summed where it is."""
    dense = local(tensor.detach())
    dense = (dense.dequantize() if dense.is_quantized else dense.to_dense()).resolve_conj().resolve_neg().contiguous()
    if dense.nbytes < 2**18:
        dense = dense.cpu()
        return zlib.crc32(raw_bytes(dense)) if dense.numel() else 0
    data = (dense.clone() if dense.storage_offset() else dense).view(-1).view(torch.uint8)
    whole = len(data) // 8168 * 8168
    words = data[:whole].view(torch.int64).view(-1, 1021)  # Rows and columns together also tell the order.
    return hash((checksum(words.sum(0)), checksum(words.sum(1)), checksum(data[whole:])))


def spread(tensor: Tensor, count: int) -> Tensor:
    """A copy of up to ``count`` elements from all over a tensor, on its device."""
    tensor = local(tensor.detach())
    size = tensor.numel()
    if size <= count:
        return tensor.flatten().clone()
    places = torch.arange(count, device=tensor.device) * (size - 1) // (count - 1)
    if tensor.is_contiguous():
        return tensor.view(-1)[places]
    return tensor[torch.unravel_index(places, tensor.shape)]


def is_dense(tensor: Tensor) -> bool:
    """Whether it has values, laid out in memory by strides."""
    has_values = not (nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_nested)
    return has_values and tensor.layout is torch.strided and not tensor.is_quantized


def laid_out_like(tensor: Tensor, other: Tensor) -> Tensor:
    """``tensor`` with the strides of ``other``, if they have one shape."""
    comparable = type(tensor) is Tensor and is_dense(tensor) and is_dense(other) and not is_sharded(other)
    if not comparable or tensor.shape != other.shape or tensor.stride() == other.stride():
        return tensor
    return torch.empty_like(other.detach(), dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def copy_into(target: Tensor, values: Tensor) -> Tensor:
    """Like ``copy_``, which refuses an expanded target."""
    own = tuple(slice(None if stride else 1) for stride in target.stride())
    target[own].copy_(values[own])
    return target


def with_strides(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """The same values, laid out in that way."""
    if tensor.stride() == tuple(strides):
        return tensor
    return copy_into(tensor.new_empty_strided(tensor.shape, strides), tensor)


def describe(value: Any) -> str:
    """A few words on a value, for an error message."""
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    if isinstance(value, Mapping):
        return f"a {type(value).__name__} with the keys {list(value.keys())}"
    if isinstance(value, (tuple, list)):
        return f"a {type(value).__name__} of {len(value)} items"
    return "None" if value is None else f"an object of type {type(value).__name__}"

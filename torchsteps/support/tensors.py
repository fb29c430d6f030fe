"""Work on the tensors inside batches and outputs, whatever holds them."""

import copy
import ctypes
import dataclasses
import gc
import numbers
import zlib
from collections import OrderedDict
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..integrations.numpy import is_array as is_array
from ..integrations.numpy import is_real_number
from ..integrations.tensordict import is_tensordict as is_tensordict
from . import devices
from .errors import PipeError, as_builtin

_ATOMS = frozenset({int, float, bool, str, bytes, type(None)})


def rebuild(original: Any, items: Any) -> Any:
    """A container of the type of ``original`` that holds ``items`` (a list, or a dict for named items)."""
    if isinstance(original, tuple) and hasattr(original, "_fields"):
        return type(original)(*items)
    if isinstance(original, (tuple, list)):
        return type(original)(items)
    if isinstance(original, Mapping) and not isinstance(original, MutableMapping):
        return type(original)(items)  # type: ignore[call-arg]
    # A copy keeps what the constructor would lose, such as a BatchEncoding's encodings.
    result = copy.copy(original)
    for key, item in items.items():
        if isinstance(result, MutableMapping):
            result[key] = item
        else:
            object.__setattr__(result, key, item)
    return result


def named_items(value: Any) -> Mapping[Any, Any] | None:
    """The items of a mapping or the fields of a dataclass."""
    if isinstance(value, Mapping):
        return value if type(value) is dict or not is_tensordict(value) else dict(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply ``function`` to tensors and unknown objects. A container in which nothing changed is not copied."""
    if isinstance(value, Tensor):
        return function(value)
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([function(item) if type(item) is Tensor else map_leaves(function, item) for item in value])
    if kind in _ATOMS:
        return value
    if kind is PackedSequence:
        return function(value)
    if isinstance(value, (tuple, list)):
        return _map_subclass(function, value)
    items = named_items(value)
    if items is None:
        return function(value)
    named = {key: map_leaves(function, item) for key, item in items.items()}
    return value if all(named[key] is item for key, item in items.items()) else rebuild(value, named)


def _map_subclass(function: Callable[[Any], Any], sequence: Sequence[Any]) -> Any:
    mapped = [map_leaves(function, item) for item in sequence]
    is_same = all(new is old for new, old in zip(mapped, sequence, strict=True))
    return sequence if is_same else rebuild(sequence, mapped)


def _detach_leaf(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach() if value.requires_grad else value
    if isinstance(value, PackedSequence):
        return value._replace(data=value.data.detach())
    if isinstance(value, (nn.Module, type)) or not hasattr(value, "__dict__"):
        return value
    attached = {key: item.detach() for key, item in vars(value).items() if isinstance(item, Tensor) and item.grad_fn}
    return rebuild(value, attached) if attached else value


def detach(value: Any) -> Any:
    """``value`` without its autograd graph."""
    if type(value) is tuple:  # The usual output, in few calls.
        items = []
        for item in value:
            items.append((item.detach() if item.requires_grad else item) if type(item) is Tensor else detach(item))
        return tuple(items)
    if type(value) in _ATOMS:
        return value
    if type(value) is Tensor:
        return value.detach() if value.requires_grad else value
    return map_leaves(_detach_leaf, value)


def is_scalar(value: Any) -> bool:
    """Whether ``value`` is one real number, in Python, NumPy or torch."""
    if isinstance(value, Tensor):
        return value.ndim == 0 and not value.is_complex()
    return isinstance(value, numbers.Real) or is_real_number(value)


def as_scalar(value: Any) -> Any:
    """A vector of one number as a scalar; anything else as it is."""
    is_one = (isinstance(value, Tensor) and not value.is_nested) or is_array(value)
    return value[0] if is_one and value.shape == (1,) and is_scalar(value[0]) else value


def to_python(value: Any) -> Any:
    """A scalar as a Python number; anything else as it is."""
    return value.item() if hasattr(value, "item") and is_scalar(value) else value


def is_sharded(tensor: Any) -> bool:
    """Whether this is a DTensor. Asking by type would import half of ``torch.distributed``."""
    return type(tensor) is not Tensor and hasattr(tensor, "device_mesh")


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor."""
    return tensor.to_local() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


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


def hooks_on(thing: Any) -> list[Any]:
    """Those of a tensor or an optimizer. torch keeps them in ordered dicts, and has no way to list them."""
    held = gc.get_referents(thing) if isinstance(thing, Tensor) else getattr(thing, "__dict__", {}).values()
    return [hook for hooks in held if type(hooks) is OrderedDict for hook in hooks.values() if callable(hook)]


def check_device(name: str, value: Any) -> torch.device:
    try:
        return torch.device(as_builtin(value))
    except (RuntimeError, TypeError, ValueError) as error:
        raise PipeError(f"{name} must be a device such as {devices.EXAMPLES}, not {value!r}: {error}") from error


def available(device: torch.device) -> torch.device:
    """The device with its index. Raises if it is not there."""
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, RuntimeError, ImportError) as error:
        raise PipeError(
            f"The device {str(device)!r} is not available here ({str(error).splitlines()[0]}). "
            "Give another, or none to stay where the module is."
        ) from error


def describe(value: Any) -> str:
    """A few words on a value, for an error message."""
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    if isinstance(value, Mapping):
        return f"a {type(value).__name__} with the keys {list(value.keys())}"
    if isinstance(value, (tuple, list)):
        return f"a {type(value).__name__} of {len(value)} items"
    return "None" if value is None else f"an object of type {type(value).__name__}"

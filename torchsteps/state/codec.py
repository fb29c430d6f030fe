"""A ``state_dict`` as plain data, which ``torch.load(weights_only=True)`` reads, and back again.

A value of another type becomes ``{"__type__": name, "value": ...}``. Decoding builds only Python's containers and the
simple values of ``kinds.py``, so it runs no code from a file. What may share parts goes through ``packing.py``.
"""

import collections
import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..integrations import numpy, numpy_memory, omegaconf
from ..support import torch_private
from ..support.argument_checks import as_builtin
from ..support.errors import CheckpointError, PipeError
from ..support.tensors import raw_bytes
from . import kinds

TYPE, VALUE = "__type__", "value"
_AS_IS = frozenset({type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.Size})
Stage = Callable[[Tensor], Any]


def tagged(name: str, value: Any) -> dict[str, Any]:
    return {TYPE: name, VALUE: value}


def encode(value: Any, where: str = "state", tensor: Stage = Tensor.detach) -> Any:
    """``value`` as plain data that shares no container with it. Each tensor goes through ``tensor``."""
    cls = type(value)
    if cls is int and value.bit_length() > 63:
        return tagged("int", hex(value))
    if cls in _AS_IS:
        return value
    if isinstance(value, Tensor):
        return tensor(_without_subclass(value))
    if omegaconf.is_config(value):
        try:
            return encode(as_builtin(value), where, tensor)
        except PipeError as error:
            raise CheckpointError(f"{where} cannot be saved. {error}") from error
    if isinstance(value, Mapping):
        return _encode_mapping(value, where, tensor)
    if isinstance(value, (list, tuple, set, frozenset, collections.deque)):
        return _encode_items(value, where, tensor)
    return _encode_value(value, where)


def _without_subclass(tensor: Tensor) -> Tensor:
    """Loading would have to run its code. One that wraps other tensors, such as a shard, is left to the caller."""
    cls = type(tensor)
    if cls in (Tensor, torch.nn.Parameter) or kinds.wraps_other_tensors(cls) or torch.nn.parameter.is_lazy(tensor):
        return tensor
    with torch_private.without_subclass_code():
        return tensor.detach()


def _encode_items(value: Any, where: str, tensor: Stage) -> Any:
    if type(value) is tuple and len(value) > 64 and all(type(item) is int and 0 <= item < 2**63 for item in value):
        return tagged("ints", torch.tensor(value, device="cpu"))  # Python's RNG state, which is slow to unpickle
    items = [encode(item, f"{where}[{index}]", tensor) for index, item in enumerate(value)]
    if isinstance(value, list):
        return items
    if isinstance(value, tuple):
        return tuple(items)
    if isinstance(value, collections.deque):
        return tagged("deque", (items, value.maxlen))
    return tagged("set" if isinstance(value, set) else "frozenset", items)


def _encode_mapping(value: Mapping[Any, Any], where: str, tensor: Stage) -> Any:
    items = {}
    for key, item in value.items():
        if not _is_plain_key(plain_key := numpy.as_python(key)):
            raise CheckpointError(_refusal(f"A key of {where}", key))
        items[plain_key] = encode(item, f"{where}[{key!r}]", tensor)
    inner = tagged("dict", list(items.items())) if TYPE in items else items
    if isinstance(value, collections.Counter):
        return tagged("Counter", inner)
    if isinstance(value, collections.defaultdict) and value.default_factory is not None:
        if value.default_factory not in kinds.FACTORIES.values():
            raise CheckpointError(_refusal(f"The default factory of {where}", value.default_factory))
        return tagged("defaultdict", (value.default_factory.__name__, inner))
    if type(value) is not collections.OrderedDict:
        return inner
    if vars(value):  # torch keeps the versions of a state_dict's layers there.
        with contextlib.suppress(CheckpointError):
            return tagged("OrderedDict with attributes", (inner, encode(vars(value), where, tensor)))
    return tagged("OrderedDict", inner)


def _is_plain_key(key: Any) -> bool:
    return type(key) in _AS_IS or (type(key) is tuple and all(map(_is_plain_key, key)))


def _encode_value(value: Any, where: str) -> Any:
    kind = kinds.kinds_of(value)[0]
    if isinstance(kind, kinds.Simple):
        return tagged(kind.name, encode(kind.take_apart(value), where))
    is_array = isinstance(kind, kinds.Array) and numpy_memory.is_plain_array(type(value))
    if (is_array or isinstance(kind, kinds.Scalar)) and value.dtype.kind in "biufcSUmM":
        raw = bytearray(value.tobytes())
        data = torch.frombuffer(raw, dtype=torch.uint8) if raw else torch.empty(0, dtype=torch.uint8)
        return tagged("numpy", (value.dtype.str, value.shape, is_array, data))
    raise CheckpointError(_refusal(where, value))


def _refusal(where: str, value: Any) -> str:
    return (
        f"{where} is of type {type(value).__qualname__}, which cannot be saved, as loading it would have to run "
        "code. Keep state in tensors, NumPy arrays, numbers, strings, and lists or dicts of those: convert it in "
        "get_extra_state and set_extra_state, or in its own state_dict and load_state_dict."
    )


def _decode_array(value: Any) -> Any:
    dtype, shape, is_array, data = value
    data = data.contiguous()
    [array] = numpy_memory.from_bytes(raw_bytes(data) if len(data) else b"", dtype, shape, "C", count=1)
    return array if is_array else array[()]


def _decode_with_attributes(value: Any) -> Any:
    items, attributes = value
    mapping = collections.OrderedDict(items)
    vars(mapping).update(attributes)
    return mapping


# Each takes a value whose own members are already decoded.
_DECODERS: dict[str, Callable[[Any], Any]] = {
    "Counter": collections.Counter,
    "OrderedDict": collections.OrderedDict,
    "OrderedDict with attributes": _decode_with_attributes,
    "defaultdict": lambda value: collections.defaultdict(kinds.FACTORIES[value[0]], value[1]),
    "deque": lambda value: collections.deque(*value),
    "dict": dict,
    "frozenset": frozenset,
    "int": lambda value: int(value, 16),
    "ints": lambda value: tuple(value.tolist()),
    "numpy": _decode_array,
    "set": set,
    **{kind.name: kind.from_data for kind in kinds.SIMPLE_VALUES},
}


def decode(value: Any, more: Mapping[str, Callable[[Any], Any]] | None = None) -> Any:
    """The value that :func:`encode` was given. Named tuples come back as tuples, unknown mappings as dicts.

    OmegaConf's lists come back as lists. ``more`` decodes the tags that the caller's ``tensor`` function made.
    """
    if type(value) in (list, tuple):
        return type(value)(decode(item, more) for item in value)
    if type(value) is not dict:
        return value
    if TYPE not in value:
        return {key: decode(item, more) for key, item in value.items()}
    decoder = (more or {}).get(value[TYPE]) or _DECODERS.get(value[TYPE])
    if decoder is None:
        raise CheckpointError(f"A saved value has the type {value[TYPE]!r}, which torchsteps never writes.")
    return decoder(decode(value[VALUE], more))


def is_plain(value: Any) -> bool:
    try:
        encode(value, tensor=lambda tensor: tensor)  # A lazy one cannot be detached.
    except CheckpointError:
        return False
    return True

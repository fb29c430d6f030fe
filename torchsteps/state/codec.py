"""State as plain data, which ``torch.load(weights_only=True)`` reads, and back again.

A value of another type becomes ``{"__type__": name, "value": ...}``. Decoding builds only the types that
are named here, so it runs no code from a file.
"""

import collections
import datetime
import pathlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..support.errors import CheckpointError, PipeError, as_builtin, is_config
from ..support.keys import Tag

_AS_IS = frozenset({type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.Size})
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set, str, tuple, bool)}


def encode(value: Any, where: str = "state", tensor: Callable[[Tensor], Any] = Tensor.detach) -> Any:
    """``value`` as plain data that shares no container with it. Each tensor goes through ``tensor``."""
    kind = type(value)
    if kind is int and value.bit_length() > 63:
        return tagged(Tag.INT, hex(value))
    if kind in _AS_IS:
        return value
    if isinstance(value, Tensor):
        return tensor(value)
    if is_config(value):
        try:
            return encode(as_builtin(value), where, tensor)
        except PipeError as error:
            raise CheckpointError(f"{where} cannot be saved. {error}") from error
    if isinstance(value, Mapping):
        items = {}
        for key, item in value.items():
            if callable(item) and _is_swa_curve(key, item):
                continue
            is_numpy_scalar = type(key).__module__ == "numpy" and hasattr(key, "item")  # equal to the Python one
            if not _is_plain_key(plain_key := key.item() if is_numpy_scalar else key):
                raise CheckpointError(_refusal(f"A key of {where}", key))
            items[plain_key] = encode(item, f"{where}[{key!r}]", tensor)
        return _encode_mapping(value, items, where)
    if isinstance(value, (list, tuple, set, frozenset, collections.deque)):
        if kind is tuple and len(value) > 64 and all(type(item) is int and 0 <= item < 2**63 for item in value):
            return tagged(Tag.INTS, torch.tensor(value, device="cpu"))  # Python's RNG state, which is slow to unpickle
        members = [encode(item, f"{where}[{index}]", tensor) for index, item in enumerate(value)]
        if isinstance(value, (list, tuple)):
            return members if isinstance(value, list) else tuple(members)
        if isinstance(value, collections.deque):
            return tagged(Tag.DEQUE, (members, value.maxlen))
        return tagged(Tag.SET if isinstance(value, set) else Tag.FROZENSET, members)
    return _encode_leaf(value, where)


def _is_swa_curve(key: Any, item: Any) -> bool:
    """torch 2.9's SWALR has this function in its state. It never changes, and later releases leave it out too."""
    return key == "anneal_func" and getattr(item, "__module__", None) == "torch.optim.swa_utils"


def _is_plain_key(key: Any) -> bool:
    return type(key) in _AS_IS or (type(key) is tuple and all(map(_is_plain_key, key)))


def _encode_mapping(value: Mapping[Any, Any], items: dict[Any, Any], where: str) -> Any:
    inner = tagged(Tag.DICT, list(items.items())) if Tag.TYPE in items else items
    if isinstance(value, collections.Counter):
        return tagged(Tag.COUNTER, inner)
    if isinstance(value, collections.defaultdict) and value.default_factory is not None:
        if value.default_factory not in _FACTORIES.values():
            raise CheckpointError(_refusal(f"The default factory of {where}", value.default_factory))
        return tagged(Tag.DEFAULTDICT, (value.default_factory.__name__, inner))
    if type(value) is collections.OrderedDict:
        return tagged(Tag.ORDERED_DICT, inner)
    return inner


def _encode_leaf(value: Any, where: str) -> Any:
    if isinstance(value, bytes):
        return tagged(Tag.BYTES, value.hex())
    if isinstance(value, range):
        return tagged(Tag.RANGE, (value.start, value.stop, value.step))
    if isinstance(value, pathlib.PurePath):
        return tagged(Tag.PATH, str(value))
    if isinstance(value, datetime.datetime):
        return tagged(Tag.DATETIME, value.isoformat())
    if type(value).__module__ == "numpy" and hasattr(value, "dtype") and value.dtype.kind in "biufcSUmM":
        raw = bytearray(value.tobytes())
        data = torch.frombuffer(raw, dtype=torch.uint8) if raw else torch.empty(0, dtype=torch.uint8)
        return tagged(Tag.NUMPY, (value.dtype.str, value.shape, type(value).__name__ == "ndarray", data))
    raise CheckpointError(_refusal(where, value))


def tagged(name: str, value: Any) -> dict[str, Any]:
    return {Tag.TYPE: name, Tag.VALUE: value}


def _refusal(where: str, value: Any) -> str:
    return (
        f"{where} is of type {type(value).__qualname__}, which cannot be saved, as loading it would have to run "
        "code. Keep state in tensors, NumPy arrays, numbers, strings, and lists or dicts of those: convert it in "
        "get_extra_state and set_extra_state, or in its own state_dict and load_state_dict."
    )


def _numpy(value: Any) -> Any:
    import numpy

    dtype, shape, is_array, data = value
    array = numpy.frombuffer(data.numpy().tobytes(), dtype=dtype).reshape(shape).copy()
    return array if is_array else array[()]


# Each takes a value whose own members are already decoded.
_DECODERS: dict[str, Callable[[Any], Any]] = {
    Tag.COUNTER: collections.Counter,
    Tag.ORDERED_DICT: collections.OrderedDict,
    Tag.PATH: pathlib.Path,
    Tag.BYTES: bytes.fromhex,
    Tag.DATETIME: datetime.datetime.fromisoformat,
    Tag.DEFAULTDICT: lambda value: collections.defaultdict(_FACTORIES[value[0]], value[1]),
    Tag.DEQUE: lambda value: collections.deque(*value),
    Tag.DICT: dict,
    Tag.FROZENSET: frozenset,
    Tag.INT: lambda value: int(value, 16),
    Tag.INTS: lambda value: tuple(value.tolist()),
    Tag.NUMPY: _numpy,
    Tag.RANGE: lambda value: range(*value),
    Tag.SET: set,
}


def decode(value: Any, more: Mapping[str, Callable[[Any], Any]] | None = None) -> Any:
    """The value that :func:`encode` was given. Named tuples come back as tuples, unknown mappings as dicts.

    OmegaConf's lists come back as lists. ``more`` decodes the tags that the caller's ``tensor`` function made.
    """
    if type(value) is dict:
        if Tag.TYPE in value:
            decoder = {**_DECODERS, **(more or {})}.get(value[Tag.TYPE])
            if decoder is None:
                raise CheckpointError(f"A saved value has the type {value[Tag.TYPE]!r}, which torchsteps never writes.")
            return decoder(decode(value[Tag.VALUE], more))
        return {key: decode(item, more) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(decode(item, more) for item in value)
    return value


def is_plain(value: Any) -> bool:
    try:
        encode(value)
    except CheckpointError:
        return False
    return True

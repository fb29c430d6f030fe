"""Any number of plain values as one JSON text, one string of bytes and a few tensors.

A replay buffer holds many small tensors, which ``torch.save`` would take minutes for. What is held twice goes in once.
"""

import collections
import dataclasses
import enum
import json
import random
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..integrations import pandas_tables
from ..state import codec, walk
from ..support import keys, randomness
from ..support.keys import Packed
from ..support.tensors import is_array, is_dense, is_sharded, raw_bytes
from . import kinds, views

MOST_BYTES, MOST_VALUES = 2**28, 1_000_000
_MOST_DEPTH = 100
_SMALL_BYTES = 2**16
_JSON = frozenset({type(None), bool, int, float, str})
CONTAINERS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        list,
        set,
        collections.deque,
        collections.Counter,
        collections.OrderedDict,
        collections.defaultdict,
        dict,
    )
}
FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set, str, tuple, bool, collections.deque)}
_RECORDS = ("types.SimpleNamespace", "argparse.Namespace", "torchsteps.results.", "torch.distributions.")


class Unsaveable(Exception):
    """Its text goes on from "cannot be saved, as it"."""


class TooLarge(Unsaveable):
    """More than is saved unasked."""


class HoldsIterator(Unsaveable):
    """It has a cure of its own."""


def class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def can_be_built(kind: type) -> bool:
    if hasattr(kind, "__del__"):
        return False
    if issubclass(kind, enum.Enum) or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return True
    is_record = dataclasses.is_dataclass(kind) and not any("__call__" in vars(base) for base in kind.__mro__)
    is_trusted = (
        is_record or walk.is_users(kind.__module__) or f"{kind.__module__}.{kind.__name__}".startswith(_RECORDS)
    )
    plain_news = (object.__new__, types.SimpleNamespace.__new__, *(base.__new__ for base in kinds.MUTABLE))
    return is_trusted and kind.__new__ in plain_news and not issubclass(kind, nn.Module)


class Packer:
    """Packs copies, so the values may change afterwards.

    Args:
        name_of: The name of a thing that the script makes, which then stands in its place; or None.
        with_memory: The script's tensors and arrays.
    """

    def __init__(self, name_of: Callable[[Any], str | None], with_memory: Callable[[], list[Any]] = list) -> None:
        self._name_of, self._with_memory = name_of, with_memory
        self._table: list[Any] = []
        self._places: dict[int, tuple[int, Any]] = {}
        self._bytes, self._tensors, self._others = bytearray(), list[Tensor](), list[Any]()
        self._bytes_left, self._values_left, self._depth = float("inf"), float("inf"), 0
        self._gaps_left = MOST_BYTES

    @contextmanager
    def all_or_nothing(self, is_limited: bool) -> Iterator[None]:
        """If something inside cannot be packed, nothing of it stays."""
        stores: list[Any] = [self._table, self._bytes, self._tensors, self._others]
        sizes, self._depth = list(map(len, stores)), 0
        self._bytes_left, self._values_left = (MOST_BYTES, MOST_VALUES) if is_limited else (float("inf"),) * 2
        try:
            yield
        except Unsaveable:
            for store, size in zip(stores, sizes, strict=True):
                del store[size:]
            self._places = {key: entry for key, entry in self._places.items() if entry[0] < sizes[0]}
            raise

    def result(self, top: Any) -> dict[str, Any]:
        """``top`` is made of lists, JSON's values, and what :meth:`pack` has returned."""
        made = [value for _, value in self._places.values() if isinstance(value, Tensor) or is_array(value)]
        for view, base, offset in views.among(made, self._with_memory()) if made else ():
            number = self._places[id(view)][0]
            has_graph = getattr(view, "grad_fn", None) is not None and getattr(base, "grad_fn", True) is None
            where = offset, views.byte_strides(view), has_graph
            self._table[number] = [Packed.VIEW, self._table[number], self.pack(base), views.layout(base), *where]
        data = torch.frombuffer(self._bytes, dtype=torch.uint8) if self._bytes else torch.empty(0, dtype=torch.uint8)
        return keys.PACK.pack(json.dumps([top, self._table], separators=(",", ":")), data, self._tensors, self._others)

    def pack(self, value: Any) -> Any:
        kind = type(value)
        if kind in _JSON:
            return value
        if place := self._places.get(id(value)):
            return [Packed.ENTRY, place[0]]
        if (name := self._name_of(value)) is not None:
            return [Packed.KNOWN, name, kind_name(value)]
        if kind is tuple:
            return [Packed.TUPLE, self._all(value)]
        if isinstance(value, (tuple, frozenset, enum.Enum, types.MethodType)):
            return self._immutable(value)
        if kind.__module__ == "numpy" and not is_array(value) and hasattr(value, "flags"):
            return [Packed.SCALAR, *self._array(value)[1:]]
        if not (kinds.has_contents(value) or isinstance(value, (*kinds.MUTABLE, Mapping))) and codec.is_plain(value):
            self._others.append(codec.encode(value))
            return [Packed.PLAIN, len(self._others) - 1]
        number = len(self._table)
        self._places[id(value)] = number, value
        self._table.append(None)
        self._table[number] = self.contents(value) if kinds.has_contents(value) else self._object(value)
        return [Packed.ENTRY, number]

    def contents(self, value: Any) -> Any:
        """What is in a thing, even if the script makes the thing itself."""
        if isinstance(value, Tensor):
            return self._tensor(value)
        if is_array(value):
            is_objects = value.dtype == object
            return [Packed.OBJECT_ARRAY, value.shape, self._all(value.ravel())] if is_objects else self._array(value)
        if pandas_tables.is_table(value):
            return self._pandas(value)
        if isinstance(value, bytearray):
            return [Packed.BYTEARRAY, *self._keep(value, len(value))]
        if randomness.is_generator(value):
            return [Packed.GENERATOR, *_generator_kind(value), self.pack(randomness.get_state(value))]
        if isinstance(value, dict):
            return ["dict", None, self._all(list(value)), self._all(value.values())]
        return ["list", None, self._all(value), None]

    def _all(self, values: Any) -> list[Any]:
        self._values_left -= len(values)
        if self._values_left < 0:
            raise TooLarge(f"holds more than {MOST_VALUES:,} values")
        if _JSON.issuperset(map(type, values)):
            packed = list(values)
        elif self._depth == _MOST_DEPTH:
            raise Unsaveable(f"is nested more than {_MOST_DEPTH} deep")
        else:
            self._depth += 1
            packed = list(map(self.pack, values))
            self._depth -= 1
        # The order of a set differs from process to process.
        return sorted(packed, key=repr) if isinstance(values, (set, frozenset)) else packed

    def _immutable(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, types.MethodType):
            owner, name = value.__self__, value.__name__
            if self._name_of(owner) is not None and users_method(owner, name) == value:
                return [Packed.METHOD, self.pack(owner), name]
        elif isinstance(value, enum.Enum):
            return [Packed.ENUM, class_name(kind), self.pack(value.value)]
        elif hasattr(kind, "_fields") or kind.__module__ == "torch.return_types":
            return [Packed.NAMED_TUPLE, class_name(kind), self._all(value)]
        elif kind is torch.Size:
            self._others.append(value)
            return [Packed.PLAIN, len(self._others) - 1]
        elif kind is frozenset:
            return [Packed.FROZENSET, self._all(value)]
        raise _refusal(value)

    def _object(self, value: Any) -> Any:
        kind = type(value)
        base = next((name for name, base in CONTAINERS.items() if isinstance(value, base)), None)
        contents = None if base is None else [base, self._option(value), *self.contents(value)[2:]]
        if contents is not None and kind is CONTAINERS[contents[0]]:
            return contents
        if isinstance(value, Iterator) or not can_be_built(kind):
            raise _refusal(value)
        attributes = walk.attributes(value)
        return [Packed.OBJECT, class_name(kind), list(attributes), self._all(attributes.values()), contents]

    def _option(self, container: Any) -> Any:
        if not isinstance(container, collections.defaultdict):
            return container.maxlen if isinstance(container, collections.deque) else None
        factory = container.default_factory
        return next((name for name, known in FACTORIES.items() if known is factory), None) or self.pack(factory)

    def _pandas(self, table: Any) -> Any:
        parts = pandas_tables.take_apart(table)
        try:
            again = pandas_tables.put_together(*parts)
        except (TypeError, ValueError, ImportError):
            again = None
        if type(again) is not type(table) or not table.equals(again):
            raise _refusal(table)
        return [Packed.TABLE, self._all(parts)]

    def _count(self, size: int) -> None:
        self._bytes_left -= size
        if self._bytes_left < 0:
            raise TooLarge(f"holds more than {MOST_BYTES >> 20} MiB")

    def _keep(self, data: Any, size: int) -> tuple[int, int]:
        self._count(size)
        self._bytes += data
        return len(self._bytes) - size, size

    def _tensor(self, tensor: Tensor) -> Any:
        if type(tensor) not in (Tensor, nn.Parameter) or is_sharded(tensor) or tensor.is_meta or tensor.is_nested:
            raise _refusal(tensor)
        trained = 2 if isinstance(tensor, nn.Parameter) else 0
        trained += tensor.requires_grad and tensor.is_leaf
        strides, device = self._strides(tensor) if is_dense(tensor) else None, str(tensor.device)
        if strides is not None and 0 < tensor.nbytes < _SMALL_BYTES:
            flat = tensor.cpu().resolve_conj().resolve_neg().contiguous()
            place = self._keep(memoryview(raw_bytes(flat)), flat.nbytes)
            return [Packed.SMALL_TENSOR, trained, device, strides, str(tensor.dtype)[6:], tensor.shape, *place]
        self._count(tensor.numel() * tensor.element_size() if tensor.layout is torch.strided else 0)
        self._tensors.append(tensor.detach().to("cpu", copy=True))
        return [Packed.TENSOR, trained, device, strides, len(self._tensors) - 1]

    def _strides(self, tensor: Tensor) -> tuple[int, ...]:
        """A slice comes back with its gaps, as kernels may round by the layout. But many could fill the memory."""
        if tensor.is_contiguous():
            return tensor.stride()
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        gaps = max(0, span - tensor.numel()) * tensor.element_size()
        if gaps > self._gaps_left:
            return torch.empty_like(tensor, device="meta").stride()
        self._gaps_left -= gaps
        return tensor.stride()

    def _array(self, array: Any) -> Any:
        is_subclass = is_array(array) and type(array).__name__ not in ("ndarray", "memmap")
        if array.dtype.hasobject or is_subclass:
            raise _refusal(array)
        self._count(array.nbytes)  # before it is copied
        order = "F" if array.flags.f_contiguous and array.ndim > 1 else "C"
        dtype = array.dtype.str if array.dtype.names is None else array.dtype.descr
        start = len(self._bytes)
        self._bytes += array.tobytes(order)
        return [Packed.ARRAY, dtype, array.shape, order, start, array.nbytes]


def kind_name(thing: Any) -> str | None:
    """What a module or an optimizer must be for a resume to fit. A lazy module changes its class by itself."""
    is_settled = kinds.is_owner(thing) and not hasattr(thing, "has_uninitialized_params")
    return type(thing).__name__ if is_settled else None


def _refusal(value: Any) -> Unsaveable:
    if isinstance(value, Iterator):
        return HoldsIterator(f"holds an iterator ({type(value).__name__}), whose place cannot be read")
    if isinstance(value, kinds.CODE):
        return Unsaveable(f"holds the function {getattr(value, '__name__', type(value).__name__)}, which is code")
    return Unsaveable(f"holds an object of the class {type(value).__name__}, which only pickle could make again")


def users_method(owner: Any, name: str) -> Any:
    function = getattr(type(owner), name, None)
    is_users = isinstance(function, types.FunctionType) and walk.is_users(function.__module__)
    return types.MethodType(function, owner) if is_users else None  # type: ignore[arg-type]


def _generator_kind(generator: Any) -> tuple[str, str | None]:
    if isinstance(generator, torch.Generator):
        return Packed.TORCH, str(generator.device)
    if isinstance(generator, random.Random):
        return Packed.PYTHON, None
    name = randomness.get_state(generator)["bit_generator"]
    return (name, None) if hasattr(generator, "bit_generator") else (Packed.LEGACY_NUMPY, name)

"""Any number of plain values as one JSON text, one string of bytes and a few tensors, and back again.

A replay buffer holds many small tensors, which ``torch.save`` would take minutes for. What is held twice comes back as
one thing. Unpacking imports nothing and calls no code that a file names: it fills in instances of the user's own
classes, and of records such as named tuples and dataclasses.
"""

import collections
import dataclasses
import enum
import json
import random
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..base import keys, randomness, search
from ..base.errors import CheckpointError
from ..base.keys import Packed
from ..base.marks import MOST_BYTES
from ..base.tensors import is_array, is_dense, is_sharded, raw_bytes
from ..storage import plain
from . import kinds

MOST_VALUES = 1_000_000
_MOST_DEPTH = 100
_SMALL_BYTES = 2**16
_JSON = frozenset({type(None), bool, int, float, str})
_CONTAINERS: dict[str, Any] = {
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
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set, str, tuple, bool, collections.deque)}
_RECORDS = ("types.SimpleNamespace", "argparse.Namespace", "torchsteps.core.results.", "torch.distributions.")
_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")


class Unsaveable(Exception):
    """Its text goes on from "cannot be saved, as it"."""


class TooLarge(Unsaveable):
    """More than is saved unasked."""


class Misfit(Exception):
    """A saved value needs something that this script lacks."""


def class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _can_be_built(kind: type) -> bool:
    if issubclass(kind, enum.Enum) or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return True
    is_record = dataclasses.is_dataclass(kind) and not any("__call__" in vars(base) for base in kind.__mro__)
    is_trusted = (
        is_record or search.is_users(kind.__module__) or f"{kind.__module__}.{kind.__name__}".startswith(_RECORDS)
    )
    plain_news = (object.__new__, types.SimpleNamespace.__new__, *(base.__new__ for base in kinds.MUTABLE))
    return (
        is_trusted and kind.__new__ in plain_news and not hasattr(kind, "__del__") and not issubclass(kind, nn.Module)
    )


class Packer:
    """Packs copies, so the values may change afterwards.

    Args:
        name_of: The name of a thing that the script makes, which then stands in its place; or None.
    """

    def __init__(self, name_of: Callable[[Any], str | None]) -> None:
        self._name_of = name_of
        self._table: list[Any] = []
        self._places: dict[int, tuple[int, Any]] = {}
        self._bytes, self._tensors, self._others = bytearray(), list[Tensor](), list[Any]()
        self._bytes_left, self._values_left, self._depth = float("inf"), float("inf"), 0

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
        data = torch.frombuffer(self._bytes, dtype=torch.uint8) if self._bytes else torch.empty(0, dtype=torch.uint8)
        return keys.PACK.pack(json.dumps([top, self._table], separators=(",", ":")), data, self._tensors, self._others)

    def pack(self, value: Any) -> Any:
        kind = type(value)
        if kind in _JSON:
            return value
        if place := self._places.get(id(value)):
            return [Packed.ENTRY, place[0]]
        if (name := self._name_of(value)) is not None:
            return [Packed.KNOWN, name, _kind_name(value)]
        if kind is tuple:
            return [Packed.TUPLE, self._all(value)]
        if isinstance(value, (tuple, frozenset, enum.Enum, types.MethodType)):
            return self._immutable(value)
        if kind.__module__ == "numpy" and not is_array(value) and hasattr(value, "flags"):
            return [Packed.SCALAR, *self._array(value)[1:]]
        if not (kinds.has_contents(value) or isinstance(value, (*kinds.MUTABLE, Mapping))) and plain.is_plain(value):
            self._others.append(plain.encode(value))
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
            if self._name_of(owner) is not None and _method(owner, name) == value:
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
        base = next((name for name, base in _CONTAINERS.items() if isinstance(value, base)), None)
        contents = None if base is None else [base, self._option(value), *self.contents(value)[2:]]
        if contents is not None and kind is _CONTAINERS[contents[0]]:
            return contents
        if isinstance(value, Iterator) or not _can_be_built(kind):
            raise _refusal(value)
        attributes = search.attributes(value)
        return [Packed.OBJECT, class_name(kind), list(attributes), self._all(attributes.values()), contents]

    def _option(self, container: Any) -> Any:
        if not isinstance(container, collections.defaultdict):
            return container.maxlen if isinstance(container, collections.deque) else None
        factory = container.default_factory
        return next((name for name, known in _FACTORIES.items() if known is factory), None) or self.pack(factory)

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
        is_small = tensor.is_cpu and is_dense(tensor) and 0 < tensor.nbytes < _SMALL_BYTES and tensor.is_contiguous()
        if is_small and not (tensor.is_conj() or tensor.is_neg()):
            place = self._keep(memoryview(raw_bytes(tensor)), tensor.nbytes)
            return [Packed.SMALL_TENSOR, trained, str(tensor.dtype)[6:], tensor.shape, tensor.stride(), *place]
        self._count(tensor.numel() * tensor.element_size() if tensor.layout is torch.strided else 0)
        self._tensors.append(tensor.detach().to("cpu", copy=True))
        return [Packed.TENSOR, trained, len(self._tensors) - 1, str(tensor.device)]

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


def _kind_name(thing: Any) -> str | None:
    """What a module or an optimizer must be for a resume to fit. A lazy module changes its class by itself."""
    is_settled = kinds.is_owner(thing) and not hasattr(thing, "has_uninitialized_params")
    return type(thing).__name__ if is_settled else None


def _refusal(value: Any) -> Unsaveable:
    if isinstance(value, Iterator):
        return Unsaveable(f"holds an iterator ({type(value).__name__}), whose place cannot be read")
    if isinstance(value, kinds.CODE):
        return Unsaveable(f"holds the function {getattr(value, '__name__', type(value).__name__)}, which is code")
    return Unsaveable(f"holds an object of the class {type(value).__name__}, which only pickle could make again")


def _method(owner: Any, name: str) -> Any:
    function = getattr(type(owner), name, None)
    is_users = isinstance(function, types.FunctionType) and search.is_users(function.__module__)
    return types.MethodType(function, owner) if is_users else None  # type: ignore[arg-type]


def _generator_kind(generator: Any) -> tuple[str, str | None]:
    if isinstance(generator, torch.Generator):
        return Packed.TORCH, str(generator.device)
    if isinstance(generator, random.Random):
        return Packed.PYTHON, None
    name = randomness.get_state(generator)["bit_generator"]
    return (name, None) if hasattr(generator, "bit_generator") else (Packed.LEGACY_NUMPY, name)


class Unpacker:
    """Makes the values of a pack, each when it is first asked for.

    Args:
        things: What the script has made, by name.
        classes: The classes that the pipe is known to use. A function may make a class anew in each call.
        device: From the name of the device that a tensor was on, the one that it goes to.
    """

    def __init__(
        self,
        pack: Mapping[str, Any],
        things: Callable[[str], Any],
        classes: Mapping[str, type],
        device: Callable[[str], torch.device],
    ) -> None:
        tree, data, self._tensors, self._others = keys.PACK.unpack(pack)
        self.top, self._table = json.loads(tree)
        self._data, self._bytes = data, memoryview(raw_bytes(data)).cast("B") if len(data) else memoryview(b"")
        self._things, self._classes, self._device = things, dict(classes), device
        self._made: dict[int, Any] = {}

    def unpack(self, packed: Any, number: int | None = None) -> Any:
        if type(packed) is not list:
            return packed
        tag, *rest = packed
        if tag == Packed.ENTRY:
            if rest[0] not in self._made:
                self._made[rest[0]] = self.unpack(self._table[rest[0]], rest[0])
            return self._made[rest[0]]
        if tag in _CONTAINERS or tag == Packed.OBJECT:
            return self._holder(tag, rest, number)
        if tag in (Packed.TUPLE, Packed.FROZENSET):
            return (tuple if tag == Packed.TUPLE else frozenset)(map(self.unpack, rest[0]))
        if tag in (Packed.TENSOR, Packed.SMALL_TENSOR):
            tensor = self._small(*rest[1:]) if tag == Packed.SMALL_TENSOR else self._large(*rest[1:])
            return nn.Parameter(tensor, rest[0] == 3) if rest[0] > 1 else tensor.requires_grad_(rest[0] == 1)
        if tag in (Packed.ARRAY, Packed.SCALAR):
            return self._array(*rest) if tag == Packed.ARRAY else self._array(*rest)[()]
        return self._rare(tag, *rest)

    def _rare(self, tag: str, first: Any, *rest: Any) -> Any:
        if tag == Packed.KNOWN:
            thing = self._things(first)
            if thing is None or (rest[0] and _kind_name(thing) not in (rest[0], None)):
                made = f"{first} is a {rest[0]}" if rest[0] else f"there is {first}"
                raise Misfit(
                    f"{made} in the checkpoint, and {'not here' if thing is None else f'a {_kind_name(thing)} here'}"
                )
            return thing
        if tag == Packed.METHOD:
            if (method := _method(self.unpack(first), rest[0])) is None:
                raise Misfit(f"the method {rest[0]} is not in this script")
            return method
        if tag == Packed.PLAIN:
            return plain.decode(self._others[first])
        if tag == Packed.BYTEARRAY:
            return bytearray(self._bytes[first : first + rest[0]])
        if tag == Packed.OBJECT_ARRAY:
            array = sys.modules["numpy"].empty(len(rest[0]), dtype=object)
            for index, item in enumerate(rest[0]):
                array[index] = self.unpack(item)
            return array.reshape(first)
        if tag == Packed.GENERATOR:
            generator = self._generator(first, rest[0])
            randomness.set_state(generator, self.unpack(rest[1]))
            return generator
        kind = self._class(first, enum.Enum if tag == Packed.ENUM else tuple)
        if tag == Packed.ENUM or kind.__module__ == "torch.return_types":
            return kind(self.unpack(rest[0]) if tag == Packed.ENUM else list(map(self.unpack, rest[0])))
        if len(kind._fields) != len(rest[0]):
            raise Misfit(f"a {kind.__name__} has {len(rest[0])} fields in the checkpoint, and {len(kind._fields)} here")
        return tuple.__new__(kind, map(self.unpack, rest[0]))

    def _holder(self, tag: str, rest: list[Any], number: int | None) -> Any:
        name, names, values, contents = rest if tag == Packed.OBJECT else (None, (), (), [tag, *rest])
        kind = _CONTAINERS[tag] if name is None else self._class(name, object)
        thing = kind.__new__(kind)
        if number is not None:
            self._made[number] = thing  # Its parts may lead back to it.
        if contents is not None:
            base, (option, items, mapped) = _CONTAINERS[contents[0]], contents[1:]
            if base is collections.deque:
                _CONTAINERS[contents[0]].__init__(thing, maxlen=option)
            elif base is collections.defaultdict:
                thing.default_factory = _FACTORIES[option] if isinstance(option, str) else self.unpack(option)
            items = map(self.unpack, items)
            fill(thing, list(items) if mapped is None else dict(zip(items, map(self.unpack, mapped), strict=True)))
        for key, value in zip(names, values, strict=True):
            set_attribute(thing, key, self.unpack(value))
        return thing

    def _class(self, name: str, base: type) -> Any:
        if name not in self._classes:
            module, _, qualified = name.partition(":")
            found = getattr(sys.modules.get(module), "__dict__", {}).get(qualified)
            # The script may have another name now, and a class that a function makes is in no module.
            others = [
                kind for kind in (*_subclasses(object), *self._classes.values()) if kind.__qualname__ == qualified
            ]
            others = [kind for kind in others if kind.__module__ == module] or [
                kind for kind in others if search.is_users(kind.__module__)
            ]
            if not (isinstance(found, type) or others):
                raise Misfit(f"it holds a {qualified}, and this script has no such class")
            self._classes[name] = found if isinstance(found, type) else others[-1]
        kind = self._classes[name]
        if not issubclass(kind, base) or not (_can_be_built(kind) or kind.__module__ == "torch.return_types"):
            raise Misfit(f"it holds a {kind.__name__}, which is no longer a class of plain values")
        return kind

    def _small(self, dtype: str, shape: list[int], strides: list[int], start: int, size: int) -> Tensor:
        if not isinstance(kind := getattr(torch, dtype, None), torch.dtype):
            raise Misfit(f"this torch has no dtype {dtype}")
        data: Tensor = self._data
        return data[start : start + size].clone().view(kind).as_strided(shape, strides)

    def _large(self, number: int, device: str) -> Tensor:
        return self._tensors[number].to(self._device(device), copy=True)  # type: ignore[no-any-return]

    def _array(self, dtype: Any, shape: list[int], order: Any, start: int, size: int) -> Any:
        import numpy

        dtype = numpy.dtype(dtype if isinstance(dtype, str) else list(map(tuple, dtype)))
        if dtype.hasobject:
            raise CheckpointError("A saved array claims to hold Python objects, so the checkpoint is not ours.")
        flat = numpy.frombuffer(self._bytes[start : start + size], dtype) if size else numpy.zeros(shape, dtype)
        return flat.reshape(shape, order=order).copy(order)

    def _generator(self, kind: str, option: str) -> Any:
        if kind in (Packed.TORCH, Packed.PYTHON):
            return torch.Generator(self._device(option)) if kind == Packed.TORCH else random.Random(0)
        import numpy

        if (name := option or kind) not in _BIT_GENERATORS:
            raise Misfit(f"it holds a random generator of the unknown kind {name}")
        bits = getattr(numpy.random, name)(0)
        return numpy.random.RandomState(bits) if kind == Packed.LEGACY_NUMPY else numpy.random.Generator(bits)


def _subclasses(root: type) -> list[type]:
    found = {id(root): root}
    for kind in (pending := [root]):
        children: list[type] = type.__subclasses__(kind)
        new = [child for child in children if id(child) not in found]
        found.update({id(child): child for child in new})
        pending += new
    return pending


def set_attribute(thing: Any, name: str, value: Any) -> None:
    """No ``__setattr__`` or property of the thing runs."""
    if isinstance(getattr(type(thing), name, None), types.MemberDescriptorType):
        object.__setattr__(thing, name, value)
    else:
        vars(thing)[name] = value


def fill(thing: Any, contents: Any) -> None:
    """Give a thing other contents, in place."""
    if isinstance(thing, Tensor):
        with torch.inference_mode(thing.is_inference()), torch.no_grad():
            if thing.shape == contents.shape and thing.dtype == contents.dtype and is_dense(thing):
                thing.copy_(contents)
            else:
                thing.data = contents.to(thing.device)
    elif is_array(thing):
        thing[...] = contents
    elif randomness.is_generator(thing):
        randomness.set_state(thing, randomness.get_state(contents))
    else:
        base: Any = next(
            base for base in (collections.OrderedDict, *kinds.MUTABLE, bytearray) if isinstance(thing, base)
        )
        base.clear(thing)
        if isinstance(thing, dict):
            for key, item in contents.items():
                base.__setitem__(thing, key, item)
        else:
            (set.update if base is set else base.extend)(thing, contents)

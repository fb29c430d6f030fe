"""Making the values of a pack again.

It imports and calls no code that a file names: it fills in instances of the user's own classes, and of records
such as named tuples and dataclasses.
"""

import collections
import enum
import json
import random
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..integrations import pandas_tables
from ..state import codec, walk
from ..support import keys, randomness
from ..support.errors import CheckpointError
from ..support.keys import Packed
from ..support.tensors import copy_into, is_array, is_dense, raw_bytes, with_strides
from . import kinds, views
from .packing import CONTAINERS, FACTORIES, can_be_built, kind_name, users_method

_HOLDS_OBJECTS = "A saved array claims to hold Python objects, so the checkpoint is not ours."
_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")


class Misfit(Exception):
    """A saved value needs something that this script lacks."""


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
        if tag in CONTAINERS or tag == Packed.OBJECT:
            return self._holder(tag, rest, number)
        if tag in (Packed.TUPLE, Packed.FROZENSET):
            return (tuple if tag == Packed.TUPLE else frozenset)(map(self.unpack, rest[0]))
        if tag in (Packed.TENSOR, Packed.SMALL_TENSOR):
            return self._tensor(tag == Packed.SMALL_TENSOR, *rest)
        if tag in (Packed.ARRAY, Packed.SCALAR):
            return self._array(*rest) if tag == Packed.ARRAY else self._array(*rest)[()]
        return self._rare(tag, *rest)

    def _rare(self, tag: str, first: Any, *rest: Any) -> Any:
        if tag == Packed.KNOWN:
            thing = self._things(first)
            if thing is None or (rest[0] and kind_name(thing) not in (rest[0], None)):
                made = f"{first} is a {rest[0]}" if rest[0] else f"there is {first}"
                raise Misfit(
                    f"{made} in the checkpoint, and {'not here' if thing is None else f'a {kind_name(thing)} here'}"
                )
            return thing
        if tag == Packed.METHOD:
            # Only of a thing that the script has made, never of one that the file has put together.
            owner = self.unpack(first) if type(first) is list and first[0] == Packed.KNOWN else None
            if (method := users_method(owner, rest[0])) is None:
                raise Misfit(f"the method {rest[0]} is not in this script")
            return method
        if tag == Packed.PLAIN:
            return codec.decode(self._others[first])
        if tag == Packed.TABLE:
            return pandas_tables.put_together(*map(self.unpack, first))
        if tag == Packed.VIEW:
            return self._view(self.unpack(first), *rest)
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
        if tag == Packed.ENUM:
            return _member(self._class(first, enum.Enum), self.unpack(rest[0]))
        kind = self._class(first, tuple)
        if kind.__module__ == "torch.return_types":
            return kind(list(map(self.unpack, rest[0])))
        if len(kind._fields) != len(rest[0]):
            raise Misfit(f"a {kind.__name__} has {len(rest[0])} fields in the checkpoint, and {len(kind._fields)} here")
        return tuple.__new__(kind, map(self.unpack, rest[0]))

    def _view(self, copy: Any, packed: Any, layout: list[Any], *where: Any) -> Any:
        """If the script has made the thing around it in another way, the saved values count."""
        base = self._things(packed[1]) if packed[0] == Packed.KNOWN else self.unpack(packed)
        fits = (is_array(base) or (isinstance(base, Tensor) and is_dense(base))) and views.layout(base) == layout
        if is_array(copy) and copy.dtype.hasobject:  # Its bytes would be taken for addresses.
            raise CheckpointError(_HOLDS_OBJECTS)
        return views.inside(base, copy, *where) if fits else copy

    def _holder(self, tag: str, rest: list[Any], number: int | None) -> Any:
        name, names, values, contents = rest if tag == Packed.OBJECT else (None, (), (), [tag, *rest])
        kind = CONTAINERS[tag] if name is None else self._class(name, object)
        if issubclass(kind, (tuple, enum.Enum)):  # Their __new__ is code of their own.
            raise Misfit(f"it holds a {kind.__name__}, which is no longer a class of plain values")
        thing = kind.__new__(kind)
        if number is not None:
            self._made[number] = thing  # Its parts may lead back to it.
        if contents is not None:
            base, (option, items, mapped) = CONTAINERS[contents[0]], contents[1:]
            if base is collections.deque:
                CONTAINERS[contents[0]].__init__(thing, maxlen=option)
            elif base is collections.defaultdict:
                thing.default_factory = FACTORIES[option] if isinstance(option, str) else self.unpack(option)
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
                kind for kind in others if walk.is_users(kind.__module__)
            ]
            if not (isinstance(found, type) or others):
                raise Misfit(f"it holds a {qualified}, and this script has no such class")
            self._classes[name] = found if isinstance(found, type) else others[-1]
        kind = self._classes[name]
        if not issubclass(kind, base) or not (can_be_built(kind) or kind.__module__ == "torch.return_types"):
            raise Misfit(f"it holds a {kind.__name__}, which is no longer a class of plain values")
        return kind

    def _tensor(self, is_small: bool, trained: int, device: str, strides: list[int] | None, *place: Any) -> Tensor:
        tensor = self._small(*place) if is_small else self._tensors[place[0]]
        tensor = tensor.to(self._device(device), copy=not is_small)
        tensor = tensor if strides is None else with_strides(tensor, strides)
        return nn.Parameter(tensor, trained == 3) if trained > 1 else tensor.requires_grad_(trained == 1)

    def _small(self, dtype: str, shape: list[int], start: int, size: int) -> Tensor:
        if not isinstance(kind := vars(torch).get(dtype), torch.dtype):
            raise Misfit(f"this torch has no dtype {dtype}")
        data: Tensor = self._data
        return data[start : start + size].clone().view(kind).view(shape).detach()

    def _array(self, dtype: Any, shape: list[int], order: Any, start: int, size: int) -> Any:
        import numpy

        dtype = numpy.dtype(dtype if isinstance(dtype, str) else list(map(tuple, dtype)))
        if dtype.hasobject:
            raise CheckpointError(_HOLDS_OBJECTS)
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


def _member(kind: Any, value: Any) -> Any:
    """Calling the class would hand an unknown value to its own code."""
    for member in kind.__members__.values():
        if member.value is value or member.value == value:
            return member
    if issubclass(kind, enum.Flag) and type(value) is int:  # It is several members in one.
        return kind(value)
    raise Misfit(f"it holds the value {value!r}, and {kind.__name__} has no such member")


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
                copy_into(thing, contents)
            else:
                thing.data = contents.to(thing.device)
    elif is_array(thing):
        thing[...] = contents
    elif pandas_tables.is_table(thing):
        pandas_tables.fill(thing, *contents)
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

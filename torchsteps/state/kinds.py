"""The kinds of thing that can hold state. To teach the snapshot one more, write a class and add it to ``KINDS``.

``kind_bases.py`` says which methods each sort of class needs.
"""

import array
import collections
import contextlib
import contextvars
import ctypes
import datetime
import decimal
import enum
import fractions
import functools
import inspect
import itertools
import operator
import pathlib
import queue
import random
import re
import threading
import types
import uuid
import weakref
import zlib
import zoneinfo
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..integrations import numpy_memory, omegaconf_entries, pandas_tables, tokenizers
from ..support import iterators, randomness, torch_private
from ..support.tensors import copy_into, is_dense, is_sharded, local
from . import marks, packages
from .kind_bases import ABSENT, Container, Holder, Kind, Leaf, Misfit, Parts, Sealed, Unsaveable, Value, needs_pickle

ATOMS = frozenset({int, float, bool, complex, str, bytes, type(None), *weakref.ProxyTypes})
FACTORIES = {cls.__name__: cls for cls in (int, float, list, dict, set, str, tuple, bool, collections.deque)}
CACHED = type(functools.cache(id))
CALL = "<call>"
ITERATOR_CURE = "Give it to Iteration as the data, or keep a list and an index in its place"


def is_code(function: Any) -> Unsaveable:
    name = getattr(function, "__name__", type(function).__name__)
    return Unsaveable(f"holds the function {name}, which is code", "Make it before run(), and let the run choose it")


# Values


class Simple(Value):
    """A value of one class, with a function that takes it apart and one that makes it again."""

    needs_class = False

    def __init__(self, name: str, cls: Any, take_apart: Callable[[Any], Any], make: Callable[[Any], Any]) -> None:
        self._name, self._class, self._take_apart, self.from_data = name, cls, take_apart, make

    @property
    def name(self) -> str:
        return self._name

    def matches(self, cls: type) -> bool:
        return cls is self._class

    def take_apart(self, thing: Any) -> Any:
        return self._take_apart(thing)

    def make(self, cls: Any, data: Any) -> Any:
        return self.from_data(data)


def _bounds(thing: Any) -> tuple[Any, ...]:
    return thing.start, thing.stop, thing.step


def _moment(moment: Any) -> Any:
    """The text has only the offset of a time zone."""
    if isinstance(moment.tzinfo, zoneinfo.ZoneInfo):
        return moment.replace(tzinfo=None).isoformat(), moment.tzinfo.key, moment.fold
    return moment.isoformat()


def _make_moment(cls: Any, data: Any) -> Any:
    if isinstance(data, str):
        return cls.fromisoformat(data)
    return cls.fromisoformat(data[0]).replace(tzinfo=zoneinfo.ZoneInfo(data[1]), fold=data[2])


def _constant_of_torch(cls: type, name: str) -> Any:
    if type(constant := vars(torch).get(name)) is not cls:
        raise Misfit(f"this torch has no {cls.__name__} {name}")
    return constant


def _name_in_torch(constant: Any) -> str:
    return str(constant).removeprefix("torch.")


SIMPLE_VALUES = [
    Simple("complex", complex, lambda x: (x.real, x.imag), lambda data: complex(*data)),
    Simple("bytes", bytes, bytes.hex, bytes.fromhex),
    Simple("range", range, _bounds, lambda data: range(*data)),
    Simple("slice", slice, _bounds, lambda data: slice(*data)),
    Simple("ellipsis", type(...), str, lambda data: ...),
    Simple("Path", type(pathlib.Path()), str, pathlib.Path),
    Simple("PurePosixPath", pathlib.PurePosixPath, str, pathlib.PurePosixPath),
    Simple("PureWindowsPath", pathlib.PureWindowsPath, str, pathlib.PureWindowsPath),
    Simple("datetime", datetime.datetime, _moment, functools.partial(_make_moment, datetime.datetime)),
    Simple("time", datetime.time, _moment, functools.partial(_make_moment, datetime.time)),
    Simple("date", datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    Simple(
        "timedelta", datetime.timedelta, lambda x: (x.days, x.seconds, x.microseconds), lambda x: datetime.timedelta(*x)
    ),
    Simple("Decimal", decimal.Decimal, str, decimal.Decimal),
    Simple("Fraction", fractions.Fraction, str, fractions.Fraction),
    Simple("UUID", uuid.UUID, str, uuid.UUID),
    Simple("Pattern", re.Pattern, lambda x: (x.pattern, x.flags), lambda data: re.compile(*data)),
    Simple("device", torch.device, str, torch.device),
    Simple("Size", torch.Size, tuple, torch.Size),
    *(
        Simple(cls.__name__, cls, _name_in_torch, functools.partial(_constant_of_torch, cls))
        for cls in (torch.dtype, torch.layout, torch.memory_format)
    ),
]


class Member(Value):
    types = (enum.Enum,)

    def take_apart(self, thing: Any) -> Any:
        return thing.value

    def make(self, cls: Any, data: Any) -> Any:
        """Calling the class would hand an unknown value to its own code."""
        for member in cls.__members__.values():
            if member.value is data or member.value == data:
                return member
        if issubclass(cls, enum.Flag) and type(data) is int:  # It is several members in one.
            return cls(data)
        raise Misfit(f"it holds the value {data!r}, and {cls.__name__} has no such member")


class Scalar(Value):
    """A number or a string of NumPy. ``blobs.py`` saves these."""

    def matches(self, cls: type) -> bool:
        return numpy_memory.is_class(cls, "generic")


class NumpyDtype(Value):
    needs_class = False

    def matches(self, cls: type) -> bool:
        return numpy_memory.is_class(cls, "dtype")

    def take_apart(self, thing: Any) -> Any:
        return numpy_memory.describe_dtype(thing)

    def make(self, cls: Any, data: Any) -> Any:
        return numpy_memory.make_dtype(data)


class Handle(Value):
    """What registering a hook returns. ``hooks.py`` says how the hooks are numbered."""

    types = (RemovableHandle,)

    def take_apart(self, thing: Any) -> Any:
        tables = (table() for table in (thing.hooks_dict_ref, *thing.extra_dict_ref))
        return min(thing.id, -1 - thing.id), tuple(table for table in tables if table is not None)

    def make(self, cls: Any, data: Any) -> Any:
        number, tables = data
        first, *others = tables or [collections.OrderedDict()]
        handle = RemovableHandle(first, extra_dict=others)
        handle.id = number
        return handle


class Constant(Value):
    """A thing that is not looked into: one of Python's, a handle to the world outside, or compiled code."""

    def matches(self, cls: type) -> bool:
        if issubclass(cls, types.ModuleType) or packages.tie_of(cls):
            return True
        return tokenizers.is_compiled_tokenizer(cls) or pandas_tables.is_class(cls, "Index", "Timestamp", "Timedelta")

    def take_apart(self, thing: Any) -> Any:
        raise is_code(thing) if callable(thing) else needs_pickle(thing)


# Holders


class Object(Holder):
    """An object's attributes, slots included. No ``__setattr__`` or property of it runs."""

    def matches(self, cls: type) -> bool:
        is_plain = cls.__module__ in ("types", "argparse", "collections", "configparser")
        return _has_attributes(cls) and (is_plain or not packages.is_pythons(cls.__module__))

    def parts(self, thing: Any) -> dict[str, Any]:
        found = dict(packages.own_dict(thing))
        for name in _slots(type(thing)):
            with contextlib.suppress(AttributeError):
                found[name] = object.__getattribute__(thing, name)
        return found

    def parts_of_all(self, things: list[Any]) -> list[Any]:
        if _slots(type(things[0])):
            return super().parts_of_all(things)
        return list(map(object.__getattribute__, things, itertools.repeat("__dict__")))

    def put(self, thing: Any, key: Any, part: Any) -> None:
        if key not in _slots(type(thing)):
            DICT.put(packages.own_dict(thing), key, part)
        elif part is not ABSENT:
            object.__setattr__(thing, key, part)
        elif key in self.parts(thing):
            object.__delattr__(thing, key)

    def take_apart(self, thing: Any) -> Any:
        if _maker_of(type(thing)) is None:
            raise needs_pickle(thing)

    def make(self, cls: Any, data: Any) -> Any:
        maker = _maker_of(cls)
        return super().make(cls, data) if maker is None else maker(cls)


def _has_attributes(cls: type) -> bool:
    return bool(cls.__dictoffset__ or _slots(cls))


@packages.by_class
def _slots(cls: type) -> list[str]:
    bases = [base for base in cls.__mro__ if "__slots__" in vars(base)]
    members = {name: member for base in bases for name, member in vars(base).items()}
    return [name for name, x in members.items() if type(x) is types.MemberDescriptorType and name[:2] != "__"]


@packages.by_class
def _maker_of(cls: Any) -> Any:
    """Python's own ``__new__``. A class with another one may be a singleton, or keep state where we cannot see it."""
    bases = (object, types.SimpleNamespace, dict, list, set, collections.deque)
    makers = [base.__new__ for base in bases if base.__new__ is cls.__new__]
    return None if not makers or packages.defines(cls, "__del__") else makers[0]


class Items(Container):
    """A mutable container of Python's. No method of a subclass runs."""

    def base(self, thing: Any) -> Any:
        return next(base for base in self.types if issubclass(type(thing), base))

    def take_apart(self, thing: Any) -> Any:
        return ATTRIBUTES.take_apart(thing)

    def make(self, cls: Any, data: Any) -> Any:
        return ATTRIBUTES.make(cls, data)


class Dict(Items):
    types = (collections.OrderedDict, dict)

    def parts(self, thing: Any) -> Parts:
        return thing.copy() if type(thing) is dict else dict(self.base(thing).items(thing))

    def parts_of_all(self, things: list[Any]) -> list[Any]:
        return things if type(things[0]) is dict else super().parts_of_all(things)

    def leads(self, thing: Any) -> dict[str, Any]:
        """Keys that are objects."""
        classes = {cls for cls in set(map(type, dict.keys(thing))) - ATOMS if kind_of_class(cls) is ATTRIBUTES}
        keys = filter(lambda key: type(key) in classes, dict.keys(thing))
        return {f"<key {number}>": key for number, key in enumerate(keys)} if classes else {}

    def put(self, thing: Any, key: Any, part: Any) -> None:
        if part is ABSENT:
            self.base(thing).pop(thing, key, None)
        else:
            self.base(thing).__setitem__(thing, key, part)

    def fill(self, thing: Any, parts: Any) -> None:
        base = self.base(thing)
        base.clear(thing)
        for key, part in parts.items():
            base.__setitem__(thing, key, part)


class DefaultDict(Dict):
    def matches(self, cls: type) -> bool:
        return issubclass(cls, collections.defaultdict)

    def leads(self, thing: Any) -> dict[str, Any]:
        return super().leads(thing) | {"default_factory": thing.default_factory}

    def take_apart(self, thing: Any) -> Any:
        super().take_apart(thing)
        factory = thing.default_factory
        return next((name for name, known in FACTORIES.items() if known is factory), factory)

    def make(self, cls: Any, data: Any) -> Any:
        thing = super().make(cls, None)
        collections.defaultdict.__init__(thing, FACTORIES[data] if isinstance(data, str) else data)
        return thing


class WeakDict(Container):
    types = (weakref.WeakKeyDictionary,)
    needs_class = has_attributes = False

    def parts(self, thing: Any) -> Parts:
        return dict(thing)

    def put(self, thing: Any, key: Any, part: Any) -> None:
        if part is ABSENT:
            thing.pop(key, None)
        else:
            thing[key] = part

    def fill(self, thing: Any, parts: Any) -> None:
        thing.clear()
        thing.update(parts)

    def take_apart(self, thing: Any) -> Any:
        """It has only its items."""

    def make(self, cls: Any, data: Any) -> Any:
        return weakref.WeakKeyDictionary()


class List(Items):
    types = (list,)

    def parts(self, thing: Any) -> Parts:
        return list(self.base(thing).__iter__(thing))

    def put(self, thing: Any, key: Any, part: Any) -> None:
        self.base(thing).__setitem__(thing, key, part)

    def fill(self, thing: Any, parts: Any) -> None:
        self.base(thing).clear(thing)
        self.base(thing).extend(thing, parts)


class Deque(List):
    types = (collections.deque,)  # type: ignore[assignment]
    has_keys = False

    def take_apart(self, thing: Any) -> Any:
        super().take_apart(thing)
        return thing.maxlen

    def make(self, cls: Any, data: Any) -> Any:
        thing = super().make(cls, None)
        collections.deque.__init__(thing, maxlen=data)
        return thing


class Set(List):
    types = (set,)  # type: ignore[assignment]
    has_keys = False

    def fill(self, thing: Any, parts: Any) -> None:
        set.clear(thing)
        set.update(thing, parts)


class Tuple(Container):
    """Python makes one object of equal ones, so a tuple is saved by its items wherever it is."""

    types = (tuple, frozenset)
    is_fixed = True
    has_attributes = False

    def parts(self, thing: Any) -> Parts:
        return list((tuple if issubclass(type(thing), tuple) else frozenset).__iter__(thing))  # type: ignore[attr-defined]

    def take_apart(self, thing: Any) -> Any:
        if type(thing) not in self.types and not _is_record(type(thing)):
            raise needs_pickle(thing)

    def make(self, cls: Any, data: Any) -> Any:
        if cls in self.types or cls.__module__ == "torch.return_types":
            return cls(data)
        if not _is_record(cls):
            return super().make(cls, data)
        if len(cls._fields) != len(data):
            raise Misfit(f"a {cls.__name__} has {len(data)} fields in the checkpoint, and {len(cls._fields)} here")
        return tuple.__new__(cls, data)


def _is_record(cls: type) -> bool:
    return issubclass(cls, tuple) and (packages.defines(cls, "_fields") or cls.__module__ == "torch.return_types")


class ReadOnlyDict(Container):
    types = (types.MappingProxyType,)
    is_fixed = True

    def parts(self, thing: Any) -> Parts:
        return dict(thing)


class Config(Holder):
    """A config of OmegaConf."""

    def matches(self, cls: type) -> bool:
        return omegaconf_entries.is_class(cls)

    def parts(self, thing: Any) -> Parts:
        return omegaconf_entries.entries(thing)

    def put(self, thing: Any, key: Any, part: Any) -> None:
        omegaconf_entries.put(thing, tuple(key), part, remove=part is ABSENT)

    def fill(self, thing: Any, parts: Any) -> None:
        """It was made with them."""

    def take_apart(self, thing: Any) -> Any:
        return omegaconf_entries.unresolved(thing)

    def make(self, cls: Any, data: Any) -> Any:
        return omegaconf_entries.create(data)


class Leads(Holder):
    """For what :meth:`Kind.leads` gives. The thing is that dict."""

    is_fixed = True

    def parts(self, thing: Any) -> Parts:
        return dict(thing)


class OwnClass(Holder):
    """An object may take another class, as a lazy module does."""

    def parts(self, thing: Any) -> Parts:
        return {"__class__": type(thing)}

    def put(self, thing: Any, key: Any, part: Any) -> None:
        object.__setattr__(thing, key, part)


class Training(Holder):
    """What autograd keeps on a tensor."""

    def parts(self, thing: Any) -> Parts:
        with torch_private.without_subclass_code():
            if not thing.is_leaf:
                return {}
            return {"requires_grad": thing.requires_grad, "grad": thing.grad}

    def put(self, thing: Any, key: Any, part: Any) -> None:
        if part is not ABSENT and thing.is_leaf:
            setattr(thing, key, part)


class ClassAttributes(Holder):
    types = (type,)

    def parts(self, thing: Any) -> Parts:
        return {name: part for name, part in packages.own_dict(thing).items() if not name.startswith("__")}

    def put(self, thing: Any, key: Any, part: Any) -> None:
        if part is not ABSENT:
            type.__setattr__(thing, key, part)
        elif key in vars(thing):
            type.__delattr__(thing, key)

    def take_apart(self, thing: Any) -> Any:
        raise Unsaveable(f"holds the class {thing.__name__}, which is code", "Define it before run()")


class FunctionAttributes(Object):
    """Its own attributes. ``variables.py`` finds what its code leads to."""

    def matches(self, cls: type) -> bool:
        return cls is types.FunctionType

    def take_apart(self, thing: Any) -> Any:
        raise is_code(thing)


class Cell(Holder):
    """A variable of a closure."""

    types = (types.CellType,)

    def value(self, cell: Any) -> Any:
        return self.parts(cell).get("", ABSENT)

    def parts(self, thing: Any) -> dict[str, Any]:
        try:
            return {"": thing.cell_contents}
        except ValueError:  # It has no value yet.
            return {}

    def put(self, thing: Any, key: Any, part: Any) -> None:
        if part is ABSENT:
            del thing.cell_contents
        else:
            thing.cell_contents = part


class ThreadLocal(Holder):
    """Its attributes, as the thread of the run sees them."""

    types = (threading.local,)
    needs_class = False

    def _attributes(self, thing: Any) -> Any:
        return threading.local.__getattribute__(thing, "__dict__")

    def parts(self, thing: Any) -> Parts:
        return dict(self._attributes(thing))

    def put(self, thing: Any, key: Any, part: Any) -> None:
        DICT.put(self._attributes(thing), key, part)

    def take_apart(self, thing: Any) -> Any:
        if type(thing) is not threading.local:
            raise needs_pickle(thing)

    def make(self, cls: Any, data: Any) -> Any:
        return threading.local()


class ContextVariable(Holder):
    types = (contextvars.ContextVar,)

    def parts(self, thing: Any) -> Parts:
        try:
            return {"value": thing.get()}
        except LookupError:  # It has no value yet, and no default.
            return {}

    def put(self, thing: Any, key: Any, part: Any) -> None:
        if part is not ABSENT:  # Python has no way to take a value away.
            thing.set(part)


class Bound(Holder):
    """A function that is joined to an object or to arguments."""

    types = (
        *(types.MethodType, types.BuiltinMethodType, types.MethodWrapperType, functools.partial),
        *(property, staticmethod, classmethod, functools.cached_property),
    )
    is_fixed = True
    needs_class = False

    def parts(self, thing: Any) -> Parts:
        names = ("__self__", "__func__", "func", "args", "keywords", "fget", "fset")
        own = [name for name in names if packages.defines(type(thing), name) or name in packages.own_dict(thing)]
        return {name: getattr(thing, name) for name in own}

    def take_apart(self, thing: Any) -> Any:
        if type(thing) is types.MethodType and _method(thing.__self__, thing.__name__) == thing:
            return thing.__self__, thing.__name__
        if type(thing) is functools.partial and _is_followed_function(thing.func):
            return thing.func, thing.args, thing.keywords
        raise is_code(thing)

    def make(self, cls: Any, data: Any) -> Any:
        if len(data) == 2 and (method := _method(*data)) is not None:
            return method
        if len(data) == 3 and _is_followed_function(data[0]):
            return functools.partial(data[0], *data[1], **data[2])
        raise Misfit("it holds a method or a function that is not in this script")


def _method(owner: Any, name: str) -> Any:
    function = inspect.getattr_static(type(owner), name, None)
    return types.MethodType(function, owner) if _is_followed_function(function) else None


def _is_followed_function(function: Any) -> bool:
    """A file must not give arguments to one of Python's or torch's, such as ``os.system``."""
    return type(function) is types.FunctionType and packages.is_followed(function.__module__)


# Leaves


class TensorCopy(NamedTuple):
    cls: type
    memory: Tensor  # The tensor may be given other memory.
    values: Tensor | None


class Dense(Leaf):
    """The values of a tensor. ``blobs.py`` saves them."""

    types = (Tensor,)
    has_attributes = True

    def mark(self, thing: Any, briefly: bool) -> Any:
        return marks.of_tensor(thing, briefly)

    def size(self, thing: Any) -> int:
        with torch_private.without_subclass_code():
            return int(thing.nbytes) if is_dense(thing) else 0

    def form(self, thing: Any) -> Any:
        return None if nn.parameter.is_lazy(thing) or thing.is_nested else list(thing.shape)

    def to_save(self, thing: Any, origin: Any) -> Any:
        return thing

    def keep(self, thing: Any) -> Any:
        with torch_private.without_subclass_code():
            values = local(thing.data).to("cpu", copy=True) if is_dense(thing) else None
            return TensorCopy(type(thing), thing.data, values)

    def restore(self, thing: Any, kept: Any) -> None:
        with torch_private.without_subclass_code():
            if nn.parameter.is_lazy(thing) or (kept.values is None and kept.cls is type(thing)):
                return
            if not (is_sharded(thing) or thing.is_inference()):
                if thing.is_leaf and thing.grad is not None and not _have_one_form(thing.grad, kept.memory):
                    thing.grad = None
                thing.data = kept.memory
            thing.__class__ = kept.cls  # A lazy one may have become a real one.
            memory = local(thing.data if is_sharded(thing) else kept.memory)  # FSDP may have moved a shard.
            if kept.values is not None and not torch.equal(memory.cpu(), kept.values):
                with torch.inference_mode(memory.is_inference()):
                    copy_into(memory, kept.values)

    def write(self, thing: Any, contents: Any) -> None:
        with torch.inference_mode(thing.is_inference()), torch.no_grad(), torch_private.without_subclass_code():
            if is_dense(thing) and (thing.shape, thing.dtype) == (contents.shape, contents.dtype):
                copy_into(thing, contents)
            else:
                thing.data = contents.to(thing.device)


def wraps_other_tensors(cls: Any) -> bool:
    """Whether a subclass keeps its values in its own way, as a sharded or a quantized tensor does."""
    return cls.__torch_dispatch__ is not Tensor.__torch_dispatch__


def _have_one_form(a: Tensor, b: Tensor) -> bool:
    return (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)


class Array(Leaf):
    """One of NumPy. ``blobs.py`` saves those of numbers."""

    needs_class = False

    def matches(self, cls: type) -> bool:
        return numpy_memory.is_class(cls, "ndarray")

    def mark(self, thing: Any, briefly: bool) -> Any:
        return marks.of_array(thing, briefly) if thing.flags.writeable else None

    def size(self, thing: Any) -> int:
        if not thing.flags.writeable:
            return 0
        return int(thing.nbytes) * (100 if thing.dtype.hasobject else 1)

    def form(self, thing: Any) -> Any:
        return list(thing.shape)

    def to_save(self, thing: Any, origin: Any) -> Any:
        return thing

    def leads(self, thing: Any) -> dict[str, Any]:
        """The objects in it, which a copy shares."""
        if thing.dtype != object or thing.size > marks.SAMPLE:
            return {}
        return {f"<{number}>": item for number, item in enumerate(thing.flat) if type(item) not in ATOMS}

    def keep(self, thing: Any) -> Any:
        return thing.copy() if thing.flags.writeable else None

    def write(self, thing: Any, contents: Any) -> None:
        thing[...] = contents

    def take_apart(self, thing: Any) -> Any:
        if thing.dtype != object or not numpy_memory.is_plain_array(type(thing)):
            raise needs_pickle(thing)
        return thing.shape, tuple(thing.ravel())

    def make(self, cls: Any, data: Any) -> Any:
        return numpy_memory.of_objects(*data)


class Table(Leaf):
    """A ``DataFrame`` or a ``Series`` of pandas."""

    needs_class = False

    def matches(self, cls: type) -> bool:
        return pandas_tables.is_class(cls, "DataFrame", "Series")

    def mark(self, thing: Any, briefly: bool) -> Any:
        columns = pandas_tables.arrays_of(thing, marks.SAMPLE if briefly else None)
        return [(name, dtype, marks.of_array(values, briefly)) for name, dtype, values in columns], repr(thing.attrs)

    def size(self, thing: Any) -> int:
        return pandas_tables.size_of(thing)

    def origin(self, thing: Any) -> Any:
        return pandas_tables.addresses(thing)

    def to_save(self, thing: Any, origin: Any) -> Any:
        return thing, pandas_tables.still_in_place(thing, origin)

    def write(self, thing: Any, contents: Any) -> None:
        pandas_tables.fill(thing, *contents)

    def keep(self, thing: Any) -> Any:
        return thing.copy(), self.origin(thing)

    def restore(self, thing: Any, kept: Any) -> None:
        table, origin = kept
        if not thing.equals(table) or thing.attrs != table.attrs:
            pandas_tables.fill(thing, table, pandas_tables.still_in_place(thing, origin))

    def take_apart(self, thing: Any) -> Any:
        data = pandas_tables.take_apart(thing)
        try:
            again = pandas_tables.put_together(*data)
        except (TypeError, ValueError, ImportError):
            raise needs_pickle(thing) from None
        if type(again) is not type(thing) or not thing.equals(again):
            raise needs_pickle(thing)
        return data

    def make(self, cls: Any, data: Any) -> Any:
        return pandas_tables.put_together(*data)


class Generator(Leaf):
    """A random generator of Python, NumPy or torch."""

    has_attributes = True

    def matches(self, cls: type) -> bool:
        return randomness.is_generator_class(cls)

    def mark(self, thing: Any, briefly: bool) -> Any:
        return _text_of_state(randomness.get_state(thing))

    def read(self, thing: Any) -> Any:
        return randomness.get_state(thing)

    def write(self, thing: Any, contents: Any) -> None:
        randomness.set_state(thing, contents)

    def leads(self, thing: Any) -> dict[str, Any]:
        seeds = numpy_memory.seeds_of(thing)
        return {} if seeds is None else {"seed_seq": seeds}

    def take_apart(self, thing: Any) -> Any:
        argument = str(thing.device) if isinstance(thing, torch.Generator) else numpy_memory.seeds_of(thing)
        return argument, randomness.get_state(thing)

    def make(self, cls: Any, data: Any) -> Any:
        argument, state = data
        if issubclass(cls, torch.Generator):
            generator: Any = torch.Generator(argument)
        elif issubclass(cls, random.Random):
            generator = random.Random.__new__(cls)
        else:
            generator = numpy_memory.new_generator(cls.__name__, state["bit_generator"], argument)
        randomness.set_state(generator, state)
        return generator


def _text_of_state(state: Any) -> Any:
    if isinstance(state, dict):
        return [(key, _text_of_state(part)) for key, part in state.items()]
    if isinstance(state, Tensor):
        return marks.of_tensor(state, briefly=False)
    return state.tobytes() if hasattr(state, "tobytes") else state


class Seeds(Leaf):
    """NumPy's ``SeedSequence``, which counts the generators that it has spawned."""

    needs_class = False

    def matches(self, cls: type) -> bool:
        return numpy_memory.is_seeds_class(cls)

    def mark(self, thing: Any, briefly: bool) -> Any:
        return thing.n_children_spawned

    def read(self, thing: Any) -> Any:
        return thing.state

    def write(self, thing: Any, contents: Any) -> None:
        thing.__init__(**contents)

    def take_apart(self, thing: Any) -> Any:
        return thing.state

    def make(self, cls: Any, data: Any) -> Any:
        return numpy_memory.new_seeds(data)


class Buffer(Leaf):
    """Bytes that change in place."""

    types = (bytearray, array.array)
    needs_class = False

    def mark(self, thing: Any, briefly: bool) -> Any:
        return zlib.crc32(thing)

    def size(self, thing: Any) -> int:
        return memoryview(thing).nbytes

    def read(self, thing: Any) -> Any:
        return thing[:]

    def write(self, thing: Any, contents: Any) -> None:
        thing[:] = contents

    def take_apart(self, thing: Any) -> Any:
        return getattr(thing, "typecode", None), bytes(thing)

    def make(self, cls: Any, data: Any) -> Any:
        typecode, contents = data
        return bytearray(contents) if typecode is None else array.array(typecode, contents)


class SharedValue(Leaf):
    """A ``multiprocessing.Value`` or ``Array``, through which a script tells a loader's workers the epoch."""

    def matches(self, cls: type) -> bool:
        return cls.__module__ == "multiprocessing.sharedctypes" and packages.defines(cls, "get_obj")

    def mark(self, thing: Any, briefly: bool) -> Any:
        return zlib.crc32(thing.get_obj())

    def form(self, thing: Any) -> Any:
        return ctypes.sizeof(thing.get_obj())

    def read(self, thing: Any) -> Any:
        return bytes(thing.get_obj())

    def write(self, thing: Any, contents: Any) -> None:
        ctypes.memmove(ctypes.addressof(thing.get_obj()), contents, min(len(contents), self.form(thing)))


class Queue(Sealed):
    """Another thread may be at work on it."""

    types = (queue.Queue,)

    def mark(self, thing: Any, briefly: bool) -> Any:
        return list(map(id, list(thing.queue)))

    def take_apart(self, thing: Any) -> Any:
        raise Unsaveable(f"has changed in a {type(thing).__name__}", "Use a deque, a list or a tensor")


class Stream(Sealed):
    """An iterator of Python's own. Where it does not show its place, it is taken to have moved."""

    def matches(self, cls: type) -> bool:
        is_hidden = packages.is_given(cls.__module__) or not _has_attributes(cls)
        return is_hidden and issubclass(cls, Iterator) and not packages.tie_of(cls)

    def leads(self, thing: Any) -> dict[str, Any]:
        """The function and the arguments of a generator that has not begun."""
        call = iterators.call_that_made(thing)
        return {} if call is None else {CALL: call}

    def mark(self, thing: Any, briefly: bool) -> Any:
        if inspect.isgenerator(thing):
            state = inspect.getgeneratorstate(thing)
            return object() if state == inspect.GEN_SUSPENDED else state
        if type(thing).__name__ == "count":
            return repr(thing)
        return operator.length_hint(thing) if packages.defines(type(thing), "__length_hint__") else object()

    def take_apart(self, thing: Any) -> Any:
        raise Unsaveable(f"holds an iterator ({type(thing).__name__}), whose place cannot be read", ITERATOR_CURE)


class Environment(Sealed):
    """One that is compiled, or runs in another process. It is taken to have moved on."""

    def matches(self, cls: type) -> bool:
        return is_environment(cls) and COMPILED.matches(cls)

    def mark(self, thing: Any, briefly: bool) -> Any:
        return object()

    def take_apart(self, thing: Any) -> Any:
        cause = f"is an environment ({type(thing).__name__}) that cannot be looked into"
        if COMPILED.matches(type(thing)):
            raise Unsaveable(cause)
        raise Unsaveable(cause, "Run it in this process, as SyncVectorEnv does")


def is_environment(cls: type) -> bool:
    return packages.defines(cls, "step", "reset")


class Compiled(Sealed):
    """An object of an extension in C or the like."""

    def matches(self, cls: type) -> bool:
        if packages.is_given(cls.__module__) and cls.__name__ != "SwigPyObject":
            return False
        return not _has_attributes(cls) and not packages.defines(cls, "__slots__") and not issubclass(cls, Callable)  # type: ignore[arg-type]

    def mark(self, thing: Any, briefly: bool) -> Any:
        return marks.of_compiled(thing)

    def read(self, thing: Any) -> Any:
        raise Unsaveable(f"is a {type(thing).__name__}, whose state cannot be saved without pickle")


ATTRIBUTES, DICT, CELL, TRAINING = Object(), Dict(), Cell(), Training()
LEADS, OWN_CLASS = Leads(), OwnClass()
COMPILED, ENVIRONMENT, CONSTANT = Compiled(), Environment(), Constant()

# The first that matches counts.
KINDS: list[Kind] = [
    *SIMPLE_VALUES,
    *(Member(), Scalar(), NumpyDtype(), Handle()),
    *(Dense(), Array(), Table(), Generator(), Seeds(), Buffer(), SharedValue(), Queue(), Config()),
    *(DefaultDict(), DICT, WeakDict(), List(), Deque(), Set(), Tuple(), ReadOnlyDict()),
    *(ClassAttributes(), FunctionAttributes(), CELL, ThreadLocal(), ContextVariable(), Bound()),
    *(CONSTANT, Stream(), ENVIRONMENT, COMPILED, ATTRIBUTES),
]


@packages.by_class
def _kinds_of_class(cls: type) -> tuple[Kind, ...]:
    kind = next((kind for kind in KINDS if kind.matches(cls)), CONSTANT)
    more: list[Kind] = []
    if isinstance(kind, Dense):
        more.append(TRAINING)
        if wraps_other_tensors(cls):
            return kind, *more
    if kind.has_attributes and _has_attributes(cls) and not packages.is_pythons(cls.__module__):
        more.append(ATTRIBUTES)
    return kind, *more


def kinds_of(thing: Any) -> tuple[Kind, ...]:
    """A thing may have several sides, as a subclass of ``list`` has items and attributes. The first kind makes it."""
    return _kinds_of_class(type(thing))


def kind_named(name: str) -> Kind:
    for kind in (*KINDS, TRAINING):
        if kind.name == name:
            return kind
    raise Misfit(f"it holds a value of the unknown kind {name!r}")


def kind_of_class(cls: type) -> Kind:
    return _kinds_of_class(cls)[0]


def attributes(thing: Any) -> dict[str, Any]:
    return ATTRIBUTES.parts(thing)

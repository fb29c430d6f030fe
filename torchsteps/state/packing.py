"""Any number of values, with all that they share, as one JSON text and a few tensors. ``docs/format.md`` has the form.

Values are packed a column at a time, and things of one class together. So a replay buffer takes a few calls, and not
a few for each transition.
"""

import itertools
import json
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..integrations import numpy_memory
from ..support import torch_private
from . import blobs, heaps, kinds, views
from .kind_bases import Holder, Kind, Unsaveable, Value

Column = list[Any]  # a tag, and what that needs
_JSON = frozenset({type(None), bool, int, float, str})
_LONG = 32  # More numbers than this go into the bytes.
_MOST_DEPTH = 100
_MOST_VIEWS = 1000  # Of more things that are alike, only some are tried for being views.


class Pack(NamedTuple):
    tree: str  # JSON: the top, the batches and the views
    bytes: Tensor
    tensors: list[Tensor]


class Batch(NamedTuple):
    """Things that the run has made. Each has a number, so that what is held twice comes back as one."""

    first: int
    size: int
    kind: str
    class_name: str | None
    data: Any  # what the kind makes each of
    parts: list[Any]  # for each side that is a holder: its kind, and the rows of its keys and of its values


class Script(Protocol):
    """What the script makes again in the next process, and so goes by its name."""

    def known_among(self, things: list[Any]) -> dict[int, Any]:
        """For the ids of such things: an address and the name of a class; or a heap's address and a place in it."""

    def class_name(self, cls: type) -> str: ...

    def with_memory(self) -> list[Any]:
        """Its tensors and arrays."""


class Packer:
    """Packs copies, so the values may change afterwards."""

    def __init__(self, script: Script) -> None:
        self._script, self._blobs = script, blobs.BlobWriter()
        self._batches: list[Any] = []
        self._things: list[Any] = []  # by their numbers
        self._numbers: dict[int, int] = {}
        self._with_memory: list[list[Any]] = []
        self._unfinished: set[int] = set()
        self._anew: Any = None  # the leaf whose contents are being saved, and which so does not go by its address
        self._depth = 0

    @contextmanager
    def all_or_nothing(self, most_bytes: float) -> Iterator[None]:
        """If something inside cannot be packed, nothing of it stays."""
        stores: list[Any] = [self._things, self._batches, self._with_memory, self._blobs.data, self._blobs.tensors]
        sizes = list(map(len, stores))
        self._depth, self._blobs.most, self._blobs.room = 0, most_bytes, most_bytes
        try:
            yield
        except Unsaveable:
            self._unfinished.clear()
            for thing in self._things[sizes[0] :]:
                self._numbers.pop(id(thing), None)
            for store, size in zip(stores, sizes, strict=True):
                del store[size:]
            raise
        finally:
            self._blobs.room = float("inf")

    def pack(self, value: Any, anew: Any = None) -> Column:
        """``anew`` is packed by its contents, although the script makes it."""
        self._anew = anew
        with torch_private.without_subclass_code(), heaps.without_collection():
            return self._column([value])

    def has_packed(self, thing: Any) -> bool:
        return id(thing) in self._numbers

    def result(self, top: Any) -> Pack:
        """``top`` is made of JSON's values, and of what :meth:`pack` has returned."""
        placed = [[self._numbers[id(view)], self.pack(base), where] for view, base, where in self._views()]
        tree = json.dumps([top, self._batches, placed], separators=(",", ":"))
        data = self._blobs.data
        as_tensor = torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8)
        return Pack(tree, as_tensor, self._blobs.tensors)

    def _views(self) -> list[tuple[Any, Any, views.Placement]]:
        if not self._with_memory:
            return []
        given = self._script.with_memory()
        tried = [thing for alike in self._with_memory for thing in alike[:: len(alike) // _MOST_VIEWS + 1]]
        found = list(views.among(tried, given))
        if not found:
            return []
        placed = {id(view) for view, _, _ in found}
        rest = [alike for alike in self._with_memory if len(alike) >= _MOST_VIEWS and placed & set(map(id, alike))]
        if not rest:
            return found
        return list(views.among(list({id(x): x for x in itertools.chain(tried, *rest)}.values()), given))

    def _column(self, values: Sequence[Any]) -> Column:
        self._blobs.count(8 * len(values))
        classes = set(map(type, values))
        if len(values) <= _LONG and classes <= _JSON:
            return self._json(values)
        if self._depth == _MOST_DEPTH:
            raise Unsaveable(f"is nested more than {_MOST_DEPTH} deep")
        self._depth += 1
        if len(classes) == 1:
            column = self._of_one_class(list(values))
        else:
            column = self._split(values, list(map(type, values)), self._of_one_class)
        self._depth -= 1
        return column

    def _split(self, values: Sequence[Any], labels: list[Hashable], pack: Callable[[list[Any]], Column]) -> Column:
        """Pack those with one label together."""
        numbers = {label: number for number, label in enumerate(dict.fromkeys(labels))}
        if len(numbers) == 1:
            return pack(list(values))
        choices = list(map(numbers.__getitem__, labels))
        groups: list[list[Any]] = [[] for _ in numbers]
        for choice, value in zip(choices, values, strict=True):
            groups[choice].append(value)
        return ["mixed", self._atoms(choices), list(map(pack, groups))]

    def _json(self, values: Sequence[Any]) -> Column:
        for value in values:
            if type(value) is int and value.bit_length() > 10_000:
                raise Unsaveable("holds an integer with thousands of digits")
            self._blobs.count(len(value) if type(value) is str else 0)
        return ["json", list(values)]

    def _atoms(self, values: list[Any]) -> Column:
        """All of one class."""
        first = values[0]
        if len(values) <= _LONG:
            return self._json(values)
        if type(first) is float:
            return ["numbers", "d", *self._blobs.add_numbers("d", values)]
        if values.count(first) == len(values):
            return ["repeated", first, len(values)]
        if type(first) is bool:
            return ["flags", *self._blobs.add(bytes(values))]
        if type(first) is int and min(values) >= -(2**63) and max(values) < 2**63:
            return ["numbers", "q", *self._blobs.add_numbers("q", values)]
        return self._json(values)

    def _of_one_class(self, values: list[Any]) -> Column:
        if type(values[0]) in _JSON:
            return self._atoms(values)
        known = self._script.known_among(values)
        known.pop(id(self._anew), None)
        if not known:
            return self._made_by_the_run(values)

        def pack(group: list[Any]) -> Column:
            if id(group[0]) not in known:
                return self._made_by_the_run(group)
            places = [known[id(thing)] for thing in group]
            if type(places[0][1]) is int:
                return ["items", places[0][0], self._atoms([number for _, number in places])]
            return ["known", places]

        heaps = {key: place[0] if type(place[1]) is int else True for key, place in known.items()}
        return self._split(values, [heaps.get(id(value)) for value in values], pack)

    def _made_by_the_run(self, values: list[Any]) -> Column:
        first = values[0]
        kind = kinds.kinds_of(first)[0]
        if type(first) is bytes:
            self._blobs.count(sum(map(len, values)))
            return ["bytes", self._atoms(list(map(len, values))), *self._blobs.add(*values)]
        if isinstance(kind, kinds.Scalar):
            return self._split(values, list(map(operator.attrgetter("dtype"), values)), self._scalars)
        if isinstance(kind, kinds.Tuple):
            kind.take_apart(first)
            rows = list(map(_in_a_steady_order, values)) if isinstance(first, frozenset) else values
            return ["tuples", self._class_name(kind, first), self._rows(rows)]
        if isinstance(kind, kinds.ClassAttributes) and set(values) <= set(kinds.FACTORIES.values()):
            return ["types", [cls.__name__ for cls in values]]
        if isinstance(kind, (Value, kinds.Bound)):
            data = self._column([kind.take_apart(value) for value in values])
            return ["values", kind.name, self._class_name(kind, first), data]
        return self._numbered(values, kind)

    def _class_name(self, kind: Kind, thing: Any) -> str | None:
        return self._script.class_name(type(thing)) if kind.needs_class else None

    def _scalars(self, scalars: list[Any]) -> Column:
        return ["scalars", self._blobs.add_arrays([numpy_memory.scalars_as_array(scalars)])]

    def _rows(self, rows: Sequence[Sequence[Any]]) -> Column:
        lengths = list(map(len, rows))
        if len(rows) > 1 and 0 < lengths[0] <= _LONG and lengths.count(lengths[0]) == len(rows):
            places = map(operator.itemgetter, range(lengths[0]))
            return ["columns", [self._column(list(map(at_place, rows))) for at_place in places]]
        return ["rows", self._atoms(lengths), self._column(list(itertools.chain.from_iterable(rows)))]

    def _numbered(self, things: list[Any], kind: Kind) -> Column:
        ids = list(map(id, things))
        new = dict(zip(ids, things, strict=True))
        for key in list(filter(self._numbers.__contains__, new)):
            del new[key]
        first = len(self._things)
        groups = _groups(list(new.values()), kind)
        for alike in groups:
            if id(alike[0]) not in self._numbers:  # An earlier one may hold it.
                self._add_batch(alike, kind)
        if not self._unfinished.isdisjoint(ids):
            raise Unsaveable(f"holds a {type(things[0]).__name__} that holds itself")
        if len(groups) == 1 and len(new) == len(things):
            column = ["made", ["range", first, first + len(things)]]
        else:
            column = ["made", self._atoms(list(map(self._numbers.__getitem__, ids)))]
        if id(self._anew) in new:
            del self._numbers[id(self._anew)]
        return column

    def _add_batch(self, things: list[Any], kind: Kind) -> None:
        first, place = len(self._things), len(self._batches)
        self._things += things
        self._numbers.update(zip(map(id, things), itertools.count(first)))
        self._batches.append(None)
        self._unfinished.add(id(things[0]))  # A resume cannot make it before its data.
        data, parts = self._data_of(things, kind), []
        self._unfinished.remove(id(things[0]))
        if things[0] is self._anew:  # Only its contents count.
            class_name = "torch:Tensor" if isinstance(kind, kinds.Dense) else None
        else:
            class_name = self._class_name(kind, things[0])
            sides = [x for x in kinds.kinds_of(things[0]) if isinstance(x, Holder)]
            parts = [[side.name, *rows] for side in sides if (rows := self._parts_of(things, side))]
        self._batches[place] = Batch(first, len(things), kind.name, class_name, data, parts)

    def _data_of(self, things: list[Any], kind: Kind) -> Any:
        is_numbers = isinstance(kind, kinds.Array) and things[0].dtype != object
        if not is_numbers and not isinstance(kind, kinds.Dense):
            if type(kind).take_apart in (kinds.Items.take_apart, kinds.Object.take_apart):
                return kind.take_apart(things[0])  # It only checks the class.
            return self._column([kind.take_apart(thing) for thing in things])
        if things[0] is not self._anew:
            self._with_memory.append(things)
        if is_numbers:
            return ["arrays", self._blobs.add_arrays(things)]
        return ["tensors", self._blobs.add_tensors(things)]

    def _parts_of(self, things: list[Any], kind: Holder) -> list[Any]:
        if isinstance(kind, kinds.Config) or (kind is kinds.TRAINING and not _have_gradients(things)):
            return []
        parts = kind.parts_of_all(things)
        if not any(parts):
            return []
        if isinstance(kind, kinds.Set):
            parts = list(map(_in_a_steady_order, parts))
        if isinstance(parts[0], list):
            return [None, self._rows(parts)]
        return [self._rows(list(map(tuple, parts))), self._rows(list(map(tuple, map(dict.values, parts))))]


def _groups(things: list[Any], kind: Kind) -> list[list[Any]]:
    """Those that can be made together."""
    if isinstance(kind, Holder):
        return [things] if things else []
    if not things or not isinstance(kind, (kinds.Dense, kinds.Array)):
        return [[thing] for thing in things]
    groups = []
    for alike in blobs.alike(things):
        holds_objects = isinstance(kind, kinds.Array) and alike[0].dtype == object
        groups += [[thing] for thing in alike] if holds_objects else [alike]
    return groups


def _have_gradients(tensors: list[Tensor]) -> bool:
    """They are alike."""
    return tensors[0].requires_grad and tensors[0].is_leaf and any(x.grad is not None for x in tensors)


def _in_a_steady_order(members: Any) -> list[Any]:
    """That of a set of strings differs from process to process."""
    return sorted(members) if all(type(member) is str for member in members) else list(members)

"""Making the values of a pack again. It imports nothing and calls nothing that a file names."""

import bisect
import itertools
import json
from collections.abc import Callable
from typing import Any, Protocol

import torch

from . import blobs, heaps, kinds, views
from .kind_bases import Holder, Kind, Misfit
from .packing import Batch, Column, Pack


class LiveScript(Protocol):
    """What the script has made. Each method raises ``Misfit`` if it lacks the thing."""

    def thing(self, address: str, class_name: str | None) -> Any: ...

    def first_items(self, address: str) -> list[Any]: ...

    def class_named(self, name: str) -> type: ...


class Unpacker:
    """Makes each value when it is first asked for. ``device`` gives the device for a tensor that was on another."""

    def __init__(self, pack: Pack, script: LiveScript, device: Callable[[str], torch.device]) -> None:
        self.top, batches, placed = json.loads(pack.tree)
        self._script, self._device = script, device
        self._blobs = blobs.BlobReader(pack.bytes, pack.tensors, device)
        self._batches = [Batch(*batch) for batch in batches]
        self._firsts = [batch.first for batch in self._batches]
        self._views = {number: (base, views.Placement(*where)) for number, base, where in placed}
        self._made: dict[int, Any] = {}
        self._to_fill: list[tuple[Holder, Any, Any]] = []  # last of all, as a hash may go by a key's attributes

    def unpack(self, packed: Column) -> Any:
        with heaps.without_collection():
            value = self._column(packed)[0]
            while self._to_fill:
                kind, thing, parts = self._to_fill.pop()
                kind.fill(thing, parts if isinstance(kind, kinds.Set) else dict(zip(*parts, strict=True)))
            return value

    def _column(self, column: Column) -> list[Any]:
        tag, *rest = column
        if tag not in _READERS:
            raise Misfit(f"it holds a value of the unknown form {tag!r}")
        return _READERS[tag](self, *rest)

    def _mixed(self, choices: Column, groups: list[Column]) -> list[Any]:
        sources = [iter(self._column(group)) for group in groups]
        return [next(sources[choice]) for choice in self._column(choices)]

    def _bytes(self, lengths: Column, start: int, size: int) -> list[Any]:
        data, ends = self._blobs.bytes(start, size), itertools.accumulate(self._column(lengths), initial=0)
        return [bytes(data[begin:end]) for begin, end in itertools.pairwise(ends)]

    def _items(self, address: str, places: Column) -> list[Any]:
        items, numbers = self._script.first_items(address), self._column(places)
        if max(numbers) >= len(items):
            raise Misfit(f"{address} began with more than the {len(items)} items that it has here")
        return [items[number] for number in numbers]

    def _rows(self, rows: Column) -> list[Any]:
        if rows[0] == "columns":
            return list(zip(*map(self._column, rows[1]), strict=True))
        values = iter(self._column(rows[2]))
        return [list(itertools.islice(values, length)) for length in self._column(rows[1])]

    def _class(self, name: str | None, kind: Kind) -> Any:
        if not kind.needs_class:
            return None
        cls = self._script.class_named(str(name))
        if kinds.kind_of_class(cls) is not kind:
            raise Misfit(f"it holds a {cls.__name__}, which is no longer a class of that kind")
        return cls

    def _tuples(self, class_name: str, rows: Column) -> list[Any]:
        kind = kinds.kind_named("Tuple")
        cls = self._class(class_name, kind)
        return [kind.make(cls, row) for row in self._rows(rows)]

    def _values(self, kind_name: str, class_name: str | None, data: Column) -> list[Any]:
        kind = kinds.kind_named(kind_name)
        cls = self._class(class_name, kind)
        return [kind.make(cls, own) for own in self._column(data)]

    def _things(self, numbers: Column) -> list[Any]:
        wanted = self._column(numbers)
        for number in wanted:
            if number not in self._made:
                self._make(self._batches[bisect.bisect_right(self._firsts, number) - 1])
        return [self._made[number] for number in wanted]

    def _make(self, batch: Batch) -> None:
        things = self._without_parts(batch)
        numbers = range(batch.first, batch.first + batch.size)
        self._made.update(zip(numbers, things, strict=True))  # Their parts may lead back to them.
        try:
            for number in filter(self._views.__contains__, numbers):
                self._made[number] = self._view(self._made[number], *self._views[number])
            for side in batch.parts:
                self._fill([self._made[number] for number in numbers], *side)
        except Misfit:
            for number in numbers:
                del self._made[number]
            raise

    def _without_parts(self, batch: Batch) -> list[Any]:
        kind = kinds.kind_named(batch.kind)
        cls = self._class(batch.class_name, kind)
        if batch.data is None:
            return [kind.make(cls, None) for _ in range(batch.size)]
        if batch.data[0] == "tensors":
            return self._blobs.tensors(blobs.Tensors(*batch.data[1]), batch.size, cls)
        if batch.data[0] == "arrays":
            return self._blobs.arrays(blobs.Arrays(*batch.data[1]), batch.size)
        data = self._column(batch.data)
        if isinstance(kind, kinds.Generator):
            data = [(self._device(first) if type(first) is str else first, state) for first, state in data]
        return [kind.make(cls, own) for own in data]

    def _view(self, copy: Any, base: Column, where: views.Placement) -> Any:
        try:
            return views.inside(self._column(base)[0], copy, where)
        except Misfit:  # The script no longer has the base.
            return copy

    def _fill(self, things: list[Any], kind_name: str, keys: Column | None, values: Column) -> None:
        kind = kinds.kind_named(kind_name)
        if not isinstance(kind, Holder) or kind not in kinds.kinds_of(things[0]):
            raise Misfit(f"it holds a {type(things[0]).__name__}, which is no longer a class of that kind")
        rows = self._rows(values)
        if keys is not None:
            rows = list(zip(self._rows(keys), rows, strict=True))
        for thing, row in zip(things, rows, strict=True):
            hashed = row if keys is None else row[0]
            if (keys is not None or isinstance(kind, kinds.Set)) and not kinds.ATOMS.issuperset(map(type, hashed)):
                self._to_fill.append((kind, thing, row))
            else:
                kind.fill(thing, row if keys is None else dict(zip(*row, strict=True)))


_READERS: dict[str, Callable[..., list[Any]]] = {
    "json": lambda _, values: values,
    "range": lambda _, start, stop: list(range(start, stop)),
    "repeated": lambda _, value, count: [value] * count,
    "numbers": lambda self, *place: self._blobs.numbers(*place),
    "flags": lambda self, *place: list(map(bool, self._blobs.bytes(*place))),
    "scalars": lambda self, saved: list(self._blobs.arrays(blobs.Arrays(*saved), 1)[0]),
    "types": lambda _, names: [kinds.FACTORIES[name] for name in names],
    "known": lambda self, places: [self._script.thing(*place) for place in places],
    "bytes": Unpacker._bytes,
    "mixed": Unpacker._mixed,
    "items": Unpacker._items,
    "tuples": Unpacker._tuples,
    "values": Unpacker._values,
    "made": Unpacker._things,
}

"""One thing that the script has made, and how it differs now from what it was when the run began."""

import collections
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..engine.context.context import running
from ..integrations import pandas_tables
from ..state import marks, walk
from ..support.keys import Packed
from .sealed import Sealed

WHOLE = ("whole",)  # in place of a key: all the contents
_MOST_NEW_KEYS = 100


@dataclass(eq=False)
class Unit:
    """What is saved whole or not at all, and what a warning names: an attribute, a helper object, or a variable."""

    owner: Any  # a piece, a module or the like; or a name
    path: str
    is_outside: bool = False  # only a variable leads to it, so it is watched and not saved
    is_variable: bool = False
    is_limited: bool = True
    is_library: bool = False  # all that it holds belongs to it
    is_read: bool = False  # some code does more with it than append to it, so it is no mere log
    hidden: list[tuple[str, str]] = field(default_factory=list)  # the paths and classes of parts that we cannot read


class Change(NamedTuple):
    item: "Item"
    what: str  # one of keys.Packed's
    key: Any
    value: Any


def same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is tuple:
        return len(a) == len(b) and all(map(same, a, b))
    return type(a) in (int, float, str, bytes, complex) and bool(a == b or (a != a and b != b))


@dataclass(eq=False)
class Item:
    """This base class is for a thing that never changes, but that an attribute may come to refer to."""

    thing: Any
    owner: Any
    path: str
    unit: Unit | None = None  # None if each of its entries is one
    stage: str | None = None  # whose data it is a part of
    changed: set[Any] = field(default_factory=set)  # What has once differed stays the run's, even if it is equal again.
    before: dict[Any, Any] = field(default_factory=dict)
    shape: Any = None
    is_variable: bool = False
    units: dict[Any, Unit] = field(default_factory=dict)

    def changes(self) -> Iterator[Change]:
        return iter(())

    def note(self, key: Any) -> None:
        if key is WHOLE or key in self.before:
            self.changed.add(key)

    def unit_of(self, key: Any) -> Unit:
        return self.unit or self.units.setdefault(key, Unit(self.owner, self.path_of(key)))

    def path_of(self, key: Any) -> str:
        return self.path

    def _whole(self) -> Change:
        return Change(self, Packed.FILL, WHOLE, self.thing)


@dataclass(eq=False)
class Contents(Item):
    """A tensor, an array, a generator, an iterator, or a long container of plain data."""

    briefly: bool = False
    put_back: Callable[[], None] | None = None

    def __post_init__(self) -> None:
        thing = self.thing
        self._watch = marks.Watch(thing.mark, tuple) if isinstance(thing, Sealed) else marks.watch(thing, self.briefly)
        self.shape = getattr(thing, "shape", None)
        self.addresses = pandas_tables.addresses(thing) if pandas_tables.is_table(thing) else []

    def _must_be_sure(self) -> bool:
        """In what the user has named, and in the last save of a run."""
        stops = running.run.stops
        return stops.agreed is not None or stops.finished or (self.unit is not None and not self.unit.is_limited)

    def changes(self) -> Iterator[Change]:
        if WHOLE in self.changed or self._watch.has_changed(self._must_be_sure()):
            yield self._whole()


@dataclass(eq=False)
class Samples(Contents):
    """A list of data. If the run has only shuffled or thinned it, the order stands for the contents."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.first, self.is_the_scripts = list(self.thing), True
        self.put_back = lambda: self.thing.__setitem__(slice(None), self.first)

    def order(self) -> list[int] | None:
        places = {id(sample): number for number, sample in enumerate(self.first)} if self.is_the_scripts else {}
        order = [places.get(id(sample), -1) for sample in self.thing]
        return None if not order or -1 in order else order


@dataclass(eq=False)
class Entries(Item):
    """The attributes of an object, or the variables of a function."""

    read: Callable[[], dict[Any, Any]] = dict

    def __post_init__(self) -> None:
        self.before = self.read()

    def changes(self) -> Iterator[Change]:
        return self._differences(self.read())

    def _differences(self, now: dict[Any, Any]) -> Iterator[Change]:
        before = self.before
        if not self.changed and now.keys() == before.keys() and all(map(operator.is_, now.values(), before.values())):
            return
        for key, value in now.items():
            if key in self.changed or key not in before or not same(value, before[key]):
                yield Change(self, Packed.SET, key, value)
        yield from (Change(self, Packed.DELETE, key, None) for key in before if key not in now)

    def path_of(self, key: Any) -> str:
        return self.path if self.is_variable else f"{self.path}.{key}"


@dataclass(eq=False)
class Items(Entries):
    """A container. Where it can, it tells the items apart, as some may be settings and others counters."""

    def __post_init__(self) -> None:
        self.before = self._now()

    def _now(self) -> dict[Any, Any]:
        return dict(self.thing.items() if isinstance(self.thing, dict) else enumerate(self.thing))

    def changes(self) -> Iterator[Change]:
        thing, before = self.thing, self.before
        is_dict = isinstance(thing, dict)
        if WHOLE in self.changed or len(thing) > len(before) + _MOST_NEW_KEYS * is_dict:
            yield self._whole()
            return
        now = self._now()
        changes, kept = list(self._differences(now)), [key for key in before if key in now]
        if is_dict:
            in_order = all(map(operator.is_, now, kept)) or all(map(same, now, kept))
            has_names = in_order and all(type(change.key) in (str, int, bool) for change in changes)
        else:
            has_names = not changes or (len(now) == len(before) and not isinstance(thing, (set, collections.deque)))
        yield from changes if has_names else [self._whole()]

    def path_of(self, key: Any) -> str:
        return self.path if key is WHOLE else self.path + subscript(self.thing, key)


def subscript(container: Any, key: Any) -> str:
    """A key that is some object has no stable text, and goes by its position."""
    if type(key) in walk.ATOMS or (type(key) is tuple and walk.ATOMS.issuperset(map(type, key))):
        return f"[{key!r}]"
    return f"[#{next((number for number, other in enumerate(container) if other is key), '')}]"

"""What a snapshot keeps of each thing."""

import operator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from . import heaps, kinds
from .kind_bases import ABSENT, Container, Holder, Kind, Leaf, Parts, pairs, values_of
from .variables import Namespace
from .walk import Found

WHOLE = ("whole",)  # in place of a key: all the contents
OUTSIDE, VARIABLE = "outside/", "variable/"  # begin the names of what code leads to, and of the variables themselves
OF_A_WRAPPER = ".<wrapper>"  # after a layer's name, for the activation wrapper around it
_MOST_NEW_KEYS = 100


def same(a: Any, b: Any) -> bool:
    """Whether putting one in the place of the other changes nothing."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is tuple:
        return len(a) == len(b) and all(map(same, a, b))
    return type(a) in (int, float, str, bytes, complex) and (a == b or (a != a and b != b))


def is_name(key: Any) -> bool:
    """Whether a key reads the same in the next process."""
    return type(key) in (str, int, bool) or (type(key) is tuple and all(map(is_name, key)))


@dataclass(eq=False)
class SaveUnit:
    """What is saved whole or not at all, and what a warning names: an attribute, a helper object or a variable.

    Attributes:
        package: If it is an object of another package than the script's: all of that package in it belongs to it.
        is_tool: Whether it is the inside of such a package, or of its object that holds a file or a lock. What cannot
            be saved of a tool is taken to be part of how it sets itself up, which it does again in the next process.
        unreadable: The compiled parts in it that do not even show whether they have changed.
    """

    node: "Node"
    key: Any = WHOLE
    package: str | None = None
    is_tool: bool = False
    unreadable: list["Node"] = field(default_factory=list)

    @property
    def name(self) -> str | None:
        return self.node.name_of(self.key)


@dataclass(eq=False, slots=True)
class Node(Found):
    """A thing, by the first way that leads to it. For a root, ``key`` is its name, or None once it has left."""

    sides: list["Side"] = field(default_factory=list)
    unit: SaveUnit | None = None  # None if each of its parts is one
    group: str | None = None  # whose data it is a part of
    holds_samples: bool = False
    is_limited: bool = True  # in the size that is saved of it
    is_outside: bool = False  # only a variable leads to it
    depth: int = 0
    units: dict[Any, SaveUnit] | None = None

    @property
    def root(self) -> "Node":
        node = self
        while node.holder is not None:
            node = node.holder
        return node

    @property
    def nearest_object(self) -> "Node":
        """Itself, or for an item the object that holds its container."""
        node = self
        while node.holder is not None and not isinstance(kinds.kinds_of(node.thing)[0], kinds.Object):
            node = node.holder
        return node

    @property
    def address(self) -> str | None:
        """The name of its root, and the way from there, as in ``Learn.pool['real'][0]``."""
        name: str | None = self.root.key
        return name and name + "".join(step_text(node.key, node.is_attribute) for node in self.path())

    def name_of(self, key: Any, is_attribute: bool = True) -> str | None:
        """For the user: that of one of its parts."""
        if type(self.thing) is Namespace and key is not WHOLE:
            return OUTSIDE + self.thing.name_of(key)
        address = self.address
        if address is not None and address.startswith(VARIABLE):
            return OUTSIDE + address.removeprefix(VARIABLE).partition("#")[0]
        return address if address is None or key is WHOLE else address + step_text(key, is_attribute)

    def unit_of(self, key: Any) -> SaveUnit:
        if self.unit is not None:
            return self.unit
        self.units = self.units or {}
        return self.units.setdefault(key, SaveUnit(self, key))


class ObjectKey(int):
    """In place of a key that is some object, which has no stable text."""


def step_text(key: Any, is_attribute: bool) -> str:
    if is_attribute:
        return f".{key}" if type(key) is str else "".join(f".{part}" for part in key)
    return f"[#{int(key)}]" if type(key) is ObjectKey else f"[{key!r}]"


def step_key(key: Any, number: int) -> Any:
    is_text = type(key) in kinds.ATOMS or (type(key) is tuple and kinds.ATOMS.issuperset(map(type, key)))
    return key if is_text else ObjectKey(number)


@dataclass(eq=False, slots=True)
class Side:
    """One side of a thing, as it was at the start: its attributes, its items or its contents.

    Attributes:
        thing: The node's, or what stands for a side of it, such as its hooks.
        before: The parts of a holder.
        changed: The keys of what has differed. That stays the run's, even if it is equal again.
        is_heap: Whether its items are plain data, which has no nodes. The marks then stand for what is in them.
        full_mark: That of all the contents, unless they are never read in full.
        sample_mark: That of a sample, if not each look reads all.
        kept: What a leaf needs to be put back.
        first_text: What the contents of a leaf were, if that is short to say.
    """

    node: Node
    kind: Kind
    thing: Any
    left_out: frozenset[str] = frozenset()
    before: Parts = field(default_factory=dict)
    changed: set[Any] = field(default_factory=set)
    is_heap: bool = False
    has_changed_inside: bool = False
    full_mark: Any = ABSENT
    sample_mark: Any = ABSENT
    kept: Any = None
    form: Any = None
    origin: Any = None
    first_text: str | None = None

    @property
    def keys_are_names(self) -> bool:
        return not isinstance(self.kind, Container)

    def parts(self) -> Parts:
        assert isinstance(self.kind, Holder)
        parts = self.kind.parts(self.thing)
        if self.left_out and isinstance(parts, dict):
            for key in self.left_out.intersection(parts):
                del parts[key]
        if isinstance(self.kind, kinds.Set) and set(map(id, parts)) == set(map(id, self.before)):
            return list(self.before)
        return parts

    def first(self, key: Any) -> Any:
        if isinstance(self.before, dict):
            return self.before.get(key, ABSENT)
        return self.before[key] if type(key) is int and 0 <= key < len(self.before) else ABSENT

    def mark(self, briefly: bool, thoroughly: bool = True) -> Any:
        if isinstance(self.kind, Leaf):
            return self.kind.mark(self.thing, briefly)
        items = list(values_of(self.before))
        stride = len(items) // heaps.ITEMS_IN_A_SAMPLE + 1 if briefly else 1
        return heaps.InsideMark(items[::stride], self.node.holds_samples, thoroughly)

    def _mark_differs(self, thoroughly: bool) -> bool:
        if self.full_mark is not ABSENT and (thoroughly or self.sample_mark is ABSENT):
            return bool(self.mark(briefly=False, thoroughly=thoroughly) != self.full_mark)
        return self.sample_mark is not ABSENT and bool(self.mark(briefly=True) != self.sample_mark)

    def changes(self, thoroughly: bool, inside: bool = True) -> list["Change"]:
        """``inside`` says whether to look into the items of a heap."""
        if isinstance(self.kind, Leaf):
            has_changed = bool(self.changed) or self._mark_differs(thoroughly)
            return [Change(self, WHOLE, self.thing)] if has_changed else []
        if self.is_heap and inside and not self.has_changed_inside:
            self.has_changed_inside = self._mark_differs(thoroughly)
        now = self.parts()
        if WHOLE in self.changed or self.has_changed_inside:
            return [Change(self, WHOLE, now)]
        if not self.changed and are_identical(now, self.before):
            return []
        keys = self._keys_that_differ(now)
        if keys is None:
            return [Change(self, WHOLE, now)]
        return [Change(self, key, now[key] if isinstance(now, list) else now.get(key, ABSENT)) for key in keys]

    def _keys_that_differ(self, now: Parts) -> list[Any] | None:
        """Some parts may be settings, and others counters. None if only the whole can say what has happened."""
        if isinstance(self.kind, Container) and not _are_in_order(now, self.before):
            return None
        keys = [key for key, part in pairs(now) if key in self.changed or not same(part, self.first(key))]
        if isinstance(now, dict):
            keys += [key for key in self.before if key not in now]
        return keys if not keys or self._can_name(keys, now) else None

    def _can_name(self, keys: list[Any], now: Parts) -> bool:
        if not isinstance(self.kind, Container):
            return True
        if self.node.holds_samples and isinstance(now, list) and any(type(now[x]) not in kinds.ATOMS for x in keys):
            return False  # The order of samples is one thing.
        return self.kind.has_keys and not self.is_heap and all(map(is_name, keys))

    def note(self, key: Any) -> None:
        if key is WHOLE or self.first(key) is not ABSENT:
            self.changed.add(key)

    def put(self, key: Any, value: Any) -> None:
        """Make a change. For the whole of a leaf, ``value`` is what its kind writes."""
        if isinstance(self.kind, Leaf):
            self.kind.write(self.thing, value)
        elif isinstance(self.kind, Holder) and key is WHOLE:
            self.kind.fill(self.thing, value)
        elif isinstance(self.kind, Holder):
            self.kind.put(self.thing, key, value)


def are_identical(a: Parts, b: Parts) -> bool:
    if len(a) != len(b) or not all(map(operator.is_, values_of(a), values_of(b))):
        return False
    return isinstance(a, list) or all(map(operator.is_, a, b)) or all(map(same, a, b))


def _are_in_order(now: Parts, before: Parts) -> bool:
    """Whether setting and deleting a few keys makes the one of the other."""
    if isinstance(now, list):
        return len(now) == len(before)
    if len(now) > len(before) + _MOST_NEW_KEYS:
        return False
    return all(map(same, now, [key for key in before if key in now]))


class Change(NamedTuple):
    side: Side
    key: Any
    value: Any  # ABSENT for a part that is gone. For the whole: the parts of a holder, or the leaf itself.

    @property
    def name(self) -> str | None:
        return self.side.node.name_of(self.key, self.side.keys_are_names)

    @property
    def unit(self) -> SaveUnit:
        return self.side.node.unit_of(self.key)

    @property
    def first(self) -> Any:
        return self.side.first(self.key)

    def undo(self) -> bool:
        """False if not all of how the thing began is known."""
        side = self.side
        if isinstance(side.kind, Leaf):
            if side.kept is not None:
                side.kind.restore(side.thing, side.kept)
            return side.kept is not None
        if isinstance(side.kind, Container) and (self.key is WHOLE or self.value is ABSENT):
            side.put(WHOLE, side.before)
        else:
            side.put(self.key, self.first)
        return not side.has_changed_inside

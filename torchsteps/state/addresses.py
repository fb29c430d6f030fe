"""The names by which a checkpoint refers to what the script has made, and the way back from a name to the thing."""

import collections
import functools
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from torch import Tensor

from . import hooks, kinds, packages
from .kind_bases import Misfit, Unsaveable, Value, pairs, values_of
from .nodes import OUTSIDE, VARIABLE, Node, Side, step_key, step_text
from .snapshot import Snapshot

_STEPS = re.compile(r"[.\[]|$")


def class_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def shown(name: str) -> str:
    """As the user knows it."""
    if name.startswith((OUTSIDE, VARIABLE)):
        return re.sub(r"^([^.\[#]*)#\d+", r"\1", name.partition("/")[2])
    return name


def is_saved_by_value(thing: Any) -> bool:
    kind = kinds.kinds_of(thing)[0]
    is_value = isinstance(kind, Value) and not isinstance(kind, (kinds.Constant, kinds.Handle))
    return is_value or isinstance(kind, kinds.Tuple)


class Addresses:
    """Serves one save or one load.

    Args:
        named: More things that go by their names, such as weights.
        modules: The names of the Python modules that the script has imported before its run.
        sort_of: What a thing must be for a reference to it to fit, or None.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        named: Mapping[str, Any],
        modules: Collection[str],
        sort_of: Callable[[Any], str | None],
    ) -> None:
        self._snapshot, self._named, self._modules, self._sort_of = snapshot, named, modules, sort_of
        self._names = {id(thing): name for name, thing in named.items()}
        self._roots = {node.key: node for node in snapshot.roots.values() if node.holder is None} | {
            name: node for name, node in snapshot.roots.items() if node.root.key != name and name.startswith(VARIABLE)
        }
        self._renamed: Mapping[str, str | None] = {}
        self._steps: dict[Node, dict[str, Any]] = {}
        self.heaps: list[Side] = []  # those whose first items count as the script's
        self.used: set[str] = set()  # the names of the roots that references have gone through

    # Saving

    def address(self, node: Node) -> str | None:
        self.used.add(node.root.key)
        return node.address

    def known_among(self, things: list[Any]) -> dict[int, Any]:
        ids = list(map(id, things))
        known: dict[int, Any] = {}
        for key in _among(ids, self._heap_items):
            side, number = self._heap_items[key]
            known[key] = self.address(side.node), number
        if not is_saved_by_value(things[0]):
            for key in _among(ids, self._snapshot.nodes):
                node = self._snapshot.nodes[key]
                known[key] = self.address(node), self._sort_of(node.thing)
            for key in _among(ids, self._names):
                known[key] = self._names[key], self._sort_of(self._named[self._names[key]])
        if isinstance(things[0], (collections.OrderedDict, collections.ChainMap)):
            known.update({key: (self._hook_tables[key], None) for key in _among(ids, self._hook_tables)})
        return {key: place for key, place in known.items() if place[0] is not None}

    @functools.cached_property
    def _heap_items(self) -> dict[int, tuple[Side, int]]:
        found = {}
        for side in self.heaps:
            items = enumerate(values_of(side.before))
            found.update({id(item): (side, number) for number, item in items if type(item) not in kinds.ATOMS})
        return found

    @functools.cached_property
    def _hook_tables(self) -> dict[int, str]:
        found = {}
        for side in self._snapshot.sides:
            if side.kind is hooks.HOOKS and (address := side.node.address):
                tables = hooks.tables_of(side.node.thing)
                found.update({id(table): f"{address}.<{name}>" for name, table in tables.items()})
        return found

    def class_name(self, cls: type) -> str:
        name = class_name(cls)
        is_imported = cls.__module__ in self._modules or packages.is_given(cls.__module__)
        if id(cls) in self._snapshot.nodes or (is_imported and _in_its_module(name) is cls):
            return name
        cause = f"holds an object of the class {cls.__name__}, which the script does not have before its run"
        raise Unsaveable(cause, "Define or import that class before run()")

    def with_memory(self) -> list[Any]:
        sides = (side for side in self._snapshot.sides if isinstance(side.kind, (kinds.Dense, kinds.Array)))
        named = [thing for thing in self._named.values() if isinstance(thing, Tensor)]
        return named + [side.thing for side in sides if side.node.root.key is not None]

    # Loading

    def rename(self, names: Mapping[str, str | None]) -> None:
        """For some roots of the checkpoint: their names here, or None if the script lacks them."""
        self._renamed = names

    def root_of(self, address: str) -> str | None:
        """Its name in the checkpoint, if it is known."""
        ends = [match.start() for match in _STEPS.finditer(address)]
        names = (address[:end] for end in reversed(ends))
        return next((name for name in names if name in self._renamed or self._root(name) is not None), None)

    def _root(self, name: str) -> Node | None:
        own = self._renamed.get(name, name)
        return None if own is None else self._roots.get(own) or self._roots.get(VARIABLE + own)

    def find(self, address: str) -> Any:
        """Follow the address through things as they were at the start. Raises ``KeyError`` if it leads nowhere."""
        if address in self._named and address not in self._renamed:
            return self._named[address]
        name = self.root_of(address)
        if name is None or (root := self._root(name)) is None:
            raise KeyError(address)
        thing, rest = root.thing, address[len(name) :]
        while rest:
            steps = self._steps_from(thing)
            ends = (match.start() for match in _STEPS.finditer(rest))
            end = next((end for end in ends if rest[:end] in steps), None)
            if end is None:
                raise KeyError(address)
            thing, rest = steps[rest[:end]], rest[end:]
        return thing

    def node(self, address: str) -> Node | None:
        try:
            thing = self.find(address)
        except KeyError:
            return None
        return self._snapshot.nodes.get(id(thing))

    def _steps_from(self, thing: Any) -> dict[str, Any]:
        node = self._snapshot.nodes.get(id(thing))
        if node is None:
            return {}
        if node not in self._steps:
            steps = self._steps[node] = {}
            for side in node.sides:
                if side.kind is hooks.HOOKS:
                    steps.update({f".<{name}>": table for name, table in hooks.tables_of(thing).items()})
                for number, (key, part) in enumerate(pairs(side.before)):
                    steps[step_text(key if side.keys_are_names else step_key(key, number), side.keys_are_names)] = part
        return self._steps[node]

    def thing(self, address: str, class_name: str | None) -> Any:
        try:
            thing = self.find(address)
        except KeyError:
            made = f"{shown(address)} is a {class_name}" if class_name else f"there is {shown(address)}"
            raise Misfit(f"{made} in the checkpoint, and not here") from None
        if class_name is not None and self._sort_of(thing) not in (class_name, None):
            raise Misfit(f"{shown(address)} is a {class_name} in the checkpoint, and a {self._sort_of(thing)} here")
        return thing

    def first_items(self, address: str) -> list[Any]:
        node = self._snapshot.nodes.get(id(self.thing(address, None)))
        return list(values_of(node.sides[0].before)) if node is not None and node.sides else []

    def class_named(self, name: str) -> type:
        """A function may make a class anew in each call, and the script may have another name now."""
        qualified = name.partition(":")[2]
        found = self._classes.get(name) or _in_its_module(name) or self._classes.get(qualified)
        if found is None:
            raise Misfit(f"it holds a {qualified}, and this script has not defined or imported such a class")
        return found

    @functools.cached_property
    def _classes(self) -> dict[str, type]:
        classes = [node.thing for node in reversed(self._snapshot.nodes.values()) if issubclass(type(node.thing), type)]
        return {name: cls for cls in classes for name in (class_name(cls), cls.__qualname__)}


def _among(ids: list[int], table: Mapping[int, Any]) -> Iterable[int]:
    return filter(table.__contains__, ids) if table else ()


def _in_its_module(name: str) -> type | None:
    module, _, qualified = name.partition(":")
    found = sys.modules.get(module)
    for part in qualified.split("."):
        found = packages.own_dict(found).get(part)
    return found if isinstance(found, type) else None


def match_twins(saved: Mapping[str, str], live: Mapping[str, str]) -> dict[str, str | None]:
    """Roots of one name are numbered, as in ``Total#2``. This gives the live name for each saved one.

    Each comes with a label that tells it from its twins, such as its arguments. Where labels do not decide, the order
    does, unless one of them has come or gone.
    """
    families = collections.defaultdict[str, tuple[list[str], list[str]]](lambda: ([], []))
    for which, names in enumerate((saved, live)):
        for name in names:
            families[re.sub(r"#\d+$", "", name)][which].append(name)
    matched: dict[str, str | None] = {}
    for old, new in families.values():
        matched |= _match_family({name: saved[name] for name in old}, {name: live[name] for name in new})
    return matched


def _match_family(saved: dict[str, str], live: dict[str, str]) -> dict[str, str | None]:
    counts = collections.Counter(saved.values()), collections.Counter(live.values())
    by_label = {label: name for name, label in live.items() if counts[0][label] == counts[1][label] == 1}
    matched: dict[str, str | None] = {name: by_label[label] for name, label in saved.items() if label in by_label}
    old = [name for name in saved if name not in matched]
    new = [name for name, label in live.items() if label not in by_label]
    if len(old) == len(new):
        return matched | dict(zip(old, new, strict=True))
    if not live:
        return {}
    return matched | dict.fromkeys(old)

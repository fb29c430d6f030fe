"""All that some roots lead to, as it is at one moment: through items, attributes and code."""

import collections
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..support import randomness
from . import heaps, kinds, late_imports, packages, variables, walk
from .digest import digest
from .kind_bases import ABSENT, Container, Holder, Kind, Leaf, Value, pairs
from .nodes import OUTSIDE, VARIABLE, Change, Node, SaveUnit, Side, step_key
from .variables import GLOBALS, Namespace

# The rules by size. A look is one call of Snapshot.changes.
READ_IN_EACH_LOOK = 2**27  # bytes of leaves, the smallest first. Of the others, only a thorough look reads all.
_OBJECTS_IN_EACH_LOOK = 100_000  # of one heap of plain data
_MOST_OBJECTS_IN_SAMPLES = 300_000  # Of a larger list of samples, only some are ever looked into.
_MOST_WEIGHTS = 2048  # Up to so many tensors may be a model's, and change through ``.data``.
_DEEP = 4  # From this depth on, a large nest of short containers is a heap too.


class Snapshot:
    """Add roots, call :meth:`finish`, and later ask for the changes.

    A subclass may choose what to watch of a thing, in the methods at the end.

    Args:
        pieces: The steps and ops of the script. Their packages are its own; see ``SaveUnit`` for what that means.

    Attributes:
        roots: By name. A variable's value is one, even if another way has led to it first.
        scopes: For the names of variables: the function or the module that has them.
        makers: For each root, the function, class or module through which it was found, or else its thing.
        modules: The names of the Python modules that were loaded at the start.
        imports: The names of the helper modules that the code imports as it runs, loaded or not.
    """

    long = 100  # A longer container of plain data is a heap: its items get no nodes.

    def __init__(self, pieces: Iterable[Any]) -> None:
        self.nodes: dict[int, Node] = {}
        self.sides: list[Side] = []
        self.roots: dict[str, Node] = {}
        self.scopes: dict[str, str] = {}
        self.makers: dict[Node, Any] = {}
        self._maker: Any = None
        self.group: str | None = None  # for what is added now
        self.reach = packages.Reach(pieces)
        self._source: str | None = None  # the module whose code is being followed
        self._counts = collections.Counter[str]()
        self._own_code = collections.deque[Node]()
        self._other_code = collections.deque[Node]()
        self._namespaces: dict[int, Node] = {}
        self._tools: dict[str, SaveUnit] = {}
        self.modules = set(sys.modules)
        self.imports: set[str] = set()
        self._importers: dict[types.FunctionType, str | None] = {}  # with their groups, if they may yet import more
        self._room, self._marks = 0.0, True

    def add(self, name: str, thing: Any, **facts: Any) -> Node:
        """Add a root and all that it holds. What its code leads to follows in :meth:`follow_code`."""
        root = Node(thing, name, group=self.group, **facts)
        self.makers[root] = thing if self._maker is None else self._maker
        with heaps.without_collection():
            collections.deque(walk.walk(root, self._enter), maxlen=0)
        self.roots.setdefault(name, self.nodes.get(id(thing), root))
        return root

    def add_outside(self, name: str, thing: Any, scope: str, module: str | None = None, **facts: Any) -> None:
        """Add the value of a variable. ``module`` is that of the code which has it."""
        if type(thing) in kinds.ATOMS or not self._is_in_reach(thing) or not self.is_wanted(OUTSIDE + name):
            return
        if variables.is_module(thing):
            self._add_module(name, thing)
        elif id(thing) in self.nodes:
            self.roots.setdefault(VARIABLE + OUTSIDE + name, self.nodes[id(thing)])
        else:
            facts.setdefault("is_outside", True)
            self.add(self._numbered(OUTSIDE + name, scope), thing, unit=self._tools.get(str(module)), **facts)

    def _numbered(self, name: str, scope: str) -> str:
        self._counts[name] += 1
        if self._counts[name] > 1:
            name = f"{name}#{self._counts[name]}"
        self.scopes[name] = scope
        return name

    def _enter(self, node: Node) -> list[Node]:
        """Make the sides of a thing, and give its parts."""
        thing = node.thing
        if id(thing) in self.nodes or not self._is_in_reach(thing) or not self.admit(node):
            return []
        self.nodes[id(thing)] = node
        own_kinds = self._place(node)
        if issubclass(type(thing), (types.FunctionType, type, kinds.CACHED)):
            self._queue_code(node)
        elif own_kinds and not packages.is_given(type(thing).__module__):
            self._add_class_later(type(thing))
        parts = []
        for side in self.sides_of(node, own_kinds):
            parts += self.add_side(side)
        return parts

    def _is_in_reach(self, thing: Any) -> bool:
        if self._source is None:
            return True
        module = variables.home_of(thing)
        return packages.is_given(module) or self.reach.leads(self._source, module)

    def add_side(self, side: Side) -> list[Node]:
        node = side.node
        node.sides.append(side)
        if isinstance(side.kind, Holder):
            side.before = self.parts_at_start(side)
            side.is_heap = isinstance(side.kind, Container) and self._is_heap(side)
            if issubclass(type(side.thing), (set, frozenset)) and not side.is_heap:
                side.before = sorted(side.before, key=digest)  # Its own order differs from process to process.
        if side.is_heap or not (isinstance(side.kind, Holder) and side.kind.is_fixed):
            self.sides.append(side)
        if side.is_heap or side.kind is kinds.CELL:
            return []
        found = [(n, key, part) for n, (key, part) in enumerate(pairs(side.before)) if type(part) not in kinds.ATOMS]
        return [self._part_of(side, key if side.keys_are_names else step_key(key, n), part) for n, key, part in found]

    def _part_of(self, side: Side, key: Any, part: Any) -> Node:
        holder = side.node
        return Node(
            part,
            key,
            holder,
            side.keys_are_names,
            probes_left=holder.probes_left,
            unit=holder.unit_of(key),
            group=holder.group,
            holds_samples=holder.holds_samples,
            is_limited=holder.is_limited,
            is_outside=holder.is_outside,
            depth=holder.depth + 1,
        )

    def _is_heap(self, side: Side) -> bool:
        node, length = side.node, len(side.before)
        first = next(iter(side.before.values() if isinstance(side.before, dict) else side.before), None)
        if node.holds_samples:
            return length > self.long and not heaps.is_notable(type(first))
        is_long = length > (max(_MOST_WEIGHTS, self.long) if issubclass(type(first), Tensor) else self.long)
        if not is_long and (node.depth < _DEEP or not node.probes_left):
            return False
        is_plain, objects = heaps.probe(side.before)
        node.probes_left = 0 if is_plain else max(0, node.probes_left - 1)
        return is_plain and (is_long or objects > 10 * self.long)

    def _place(self, node: Node) -> tuple[Kind, ...]:
        """Say which unit a thing belongs to. Returns the kinds by which it is looked at."""
        thing, own_kinds = node.thing, kinds.kinds_of(node.thing)
        main = own_kinds[0]
        if variables.is_module(thing):
            self._add_module(str(node.key), thing)
        if isinstance(main, kinds.ClassAttributes):
            node.unit, node.holds_samples = self._tool_of(thing.__module__, node), False
            return own_kinds if self.reach.is_followed(thing.__module__) else ()
        if isinstance(main, kinds.FunctionAttributes):
            node.unit, node.holds_samples = self._tool_of(variables.module_of(thing), node), False
        elif main is kinds.ATTRIBUTES:
            return self._place_object(node)
        elif randomness.is_global_generator(thing):  # It is saved with the run.
            return ()
        elif isinstance(main, kinds.Generator) or node.unit is None:
            node.unit = SaveUnit(node)
        return own_kinds

    def _place_object(self, node: Node) -> tuple[Kind, ...]:
        thing, above = node.thing, node.unit
        package = packages.package_of(type(thing).__module__)
        node.holds_samples = self.is_dataset(node) or (node.holds_samples and not callable(thing))
        if self.stands_alone(node):
            node.unit = None
            return (kinds.ATTRIBUTES,)
        if self.reach.is_own(package):
            node.unit = SaveUnit(node)
        elif above is None or above.package != package:
            tie = packages.ties_in(thing)
            if tie is packages.Tie.PARTNER and walk.is_at_work(thing):
                return (kinds.ENVIRONMENT,) if kinds.is_environment(type(thing)) else ()
            node.unit = SaveUnit(node, package=package, is_tool=_is_a_tool(package, tie, above))
        if kinds.is_environment(type(thing)) and packages.ties_in(thing) is packages.Tie.PARTNER:
            node.unit = SaveUnit(node)
            return (kinds.ENVIRONMENT,)
        return (kinds.ATTRIBUTES,)

    def _tool_of(self, module: str, node: Node) -> SaveUnit | None:
        """All variables of another package's module are one unit."""
        if self.reach.is_own(module):
            return None
        return self._tools.setdefault(module, SaveUnit(node, package=packages.package_of(module), is_tool=True))

    # Code

    def _queue_code(self, node: Node) -> None:
        is_own = self.reach.is_own(variables.home_of(node.thing))
        (self._own_code if is_own else self._other_code).append(node)

    def _add_class_later(self, cls: type) -> None:
        if id(cls) not in self.nodes:
            self._queue_code(Node(cls, group=self.group))

    def follow_code(self) -> None:
        """Add what the functions and classes found so far lead to. The script's own variables get their names first."""
        while self._own_code or self._other_code:
            code = (self._own_code or self._other_code).popleft()
            self._maker, self._source = code.thing, variables.home_of(code.thing)
            if issubclass(type(code.thing), type):
                self._follow_class(code)
            elif type(code.thing) is kinds.CACHED:
                names = vars(code.thing)  # A cache of a partial has none.
                self.add_outside(names.get("__name__", "cache"), code.thing.__wrapped__, names.get("__qualname__", ""))
            elif self.reach.is_followed(variables.module_of(code.thing)):
                self._follow_function(code.thing)
            else:
                self._follow_wrapper(code.thing)
        self._maker = self._source = None

    def _follow_class(self, node: Node) -> None:
        cls = node.thing
        if id(cls) not in self.nodes:
            self.add_outside(cls.__name__, cls, cls.__module__)
        elif self.nodes[id(cls)] is node and self.reach.is_followed(cls.__module__):
            for name, code in variables.code_of_class(cls, self.reach.is_followed):
                self.add_outside(name, code, cls.__module__)

    def _follow_wrapper(self, function: types.FunctionType) -> None:
        """A decorator such as ``torch.no_grad()`` has the function that counts in its closure."""
        for _, cell in variables.cells_of(function):
            inner = kinds.CELL.value(cell)
            if type(inner) in (types.FunctionType, types.MethodType):
                name = getattr(inner, "__name__", "method")
                self.add_outside(name, inner, getattr(inner, "__qualname__", name))

    def _follow_function(self, function: types.FunctionType) -> None:
        module, scope = variables.module_of(function), function.__code__.co_qualname
        for name, cell in variables.cells_of(function):
            if name != "__class__" and id(cell) not in self.nodes and self.is_wanted(OUTSIDE + name):
                self._add_cell(name, cell, scope, module)
        # A library that is imported only during the run is left to set itself up.
        imports = [
            name for name in variables.imports_of(function) if name in self.modules or self.reach.is_helper(name)
        ]
        for variable in variables.globals_of(function, imports):
            self._add_global(variable)
        self._follow_imports(function, imports)
        for name, value in variables.defaults_of(function).items():
            self.add_outside(name, value, scope, module)

    def _follow_imports(self, function: types.FunctionType, names: list[str]) -> None:
        module = variables.module_of(function)
        if module in sys.modules and variables.looks_names_up(function, names):
            self._add_module(module, sys.modules[module])
        for name in names:
            if name in sys.modules:
                self.add_outside(name.rpartition(".")[2], sys.modules[name], module)
            if self.reach.is_helper(name):
                self.imports.add(name)
                if name not in sys.modules:
                    self._importers[function] = self.group

    def watching_imports(self, then: Callable[[], None] = lambda: None) -> AbstractContextManager[None]:
        """Inside, a module that the code imports joins the snapshot, as its import has left it."""

        def add_modules() -> None:
            known = len(self.sides)
            for function, group in list(self._importers.items()):
                self.group = group
                self._queue_code(self.nodes[id(function)])
                self.follow_code()
            self.group = None
            self.note_contents(self.sides[known:])
            then()

        return late_imports.watched(self.imports, add_modules) if self._importers else nullcontext()

    def _add_cell(self, name: str, cell: types.CellType, scope: str, module: str) -> None:
        root = self.add(self._numbered(VARIABLE + name, scope), cell, unit=self._tools.get(module), is_outside=True)
        value = root.sides[0].first("") if root.sides else ABSENT
        if name == "self" and not self.reach.is_own(module):
            name = type(value).__name__
        if value is not ABSENT:
            self.add_outside(name, value, scope, module)

    def _add_global(self, variable: variables.Global) -> None:
        module, value = str(variable.namespace.get("__name__")), variable.value
        if not self.reach.is_followed(module):
            if issubclass(type(value), variables.CODE) and not packages.is_pythons(module):
                self.add_outside(variable.name, value, module)  # The run may come to refer to it.
            return
        if not self.reach.leads(self._source, module):
            return
        node = self._namespace(variable.namespace)
        if variable.key in node.thing.names or not self.is_wanted(OUTSIDE + variable.name):
            return
        node.thing.names[variable.key] = variable.name
        value = self.value_at_start(node, variable.key, value)
        if value is not ABSENT:
            kinds.DICT.put(node.sides[0].before, variable.key, value)
            function, self._maker = self._maker, self.makers[node]
            self.add_outside(variable.name, value, module, module)
            self._maker = function

    def node_of_namespace(self, namespace: Any) -> Node | None:
        return self._namespaces.get(id(namespace))

    def _namespace(self, namespace: dict[str, Any]) -> Node:
        if id(namespace) not in self._namespaces:
            module = str(namespace.get("__name__"))
            name = self._numbered(f"{VARIABLE}<{module}>", module)
            node = self.roots[name] = Node(Namespace(namespace), name, group=self.group, is_outside=True)
            node.unit, self._namespaces[id(namespace)] = self._tool_of(module, node), node
            self.nodes[id(node.thing)] = node
            self.makers[node] = sys.modules.get(module, self._maker)
            self.add_side(Side(node, GLOBALS, node.thing))
        return self._namespaces[id(namespace)]

    def _add_module(self, name: str, module: Any) -> None:
        """Code that has a module may get at any of its variables, as with ``getattr(config, name)``.

        Of a library, only the variables that the code names count.
        """
        namespace = packages.own_dict(module)
        is_a_library = "__path__" in namespace or self.reach.is_large(namespace.get("__name__"))
        if is_a_library and not self.reach.is_own(namespace.get("__name__")):
            return
        if not self.reach.is_followed(namespace.get("__name__")) or not self._is_in_reach(module):
            return
        watched = self._namespace(namespace).thing
        if watched.prefix is None:
            watched.prefix = name
            for key in watched.plain_keys():
                self._add_global(variables.Global(f"{name}.{key}", namespace, key))

    # Contents

    def finish(self, room: float, marks: bool = True) -> None:
        """``room`` is how many bytes the copies of leaves may take. Without ``marks``, a copied one gets no mark."""
        self._room, self._marks = room, marks
        self.follow_code()
        self.note_contents(self.sides)

    def note_contents(self, sides: list[Side]) -> None:
        """Take what the leaves and heaps among these hold now as their start."""
        leaves = [(side.kind.size(side.thing), side) for side in sides if isinstance(side.kind, Leaf)]
        read = 0
        for size, side in sorted(leaves, key=lambda pair: pair[0]):
            assert isinstance(side.kind, Leaf)
            side.form, side.origin = side.kind.form(side.thing), side.kind.origin(side.thing)
            if self.must_keep(side) or (size <= self._room and self.may_keep(side, size)):
                side.kept = side.kind.keep(side.thing) if side.kept is None else side.kept
                self._room -= 0 if self.must_keep(side) else size
            read += size
            if self._marks or side.kept is None:
                self._mark_leaf(side, is_large=read > READ_IN_EACH_LOOK)
        for side in sides:
            if side.is_heap:
                self._mark_heap(side)

    def _mark_leaf(self, side: Side, is_large: bool) -> None:
        node = side.node
        # A tensor counts its own changes, and that of a dataset may be a file's.
        only_briefly = node.holds_samples and isinstance(side.kind, kinds.Dense)
        if side.kind is kinds.COMPILED and node.holds_samples:
            return
        if not only_briefly:
            side.full_mark = side.mark(briefly=False)
        if only_briefly or (is_large and node.is_limited):
            side.sample_mark = side.mark(briefly=True)
        if side.kind is kinds.COMPILED and side.full_mark is None:
            side.full_mark = side.sample_mark = ABSENT
            if node.unit is not None and node.unit.node is not node:
                node.unit.unreadable.append(node)

    def _mark_heap(self, side: Side) -> None:
        brief = side.mark(briefly=True)
        objects = brief.objects * (len(side.before) // heaps.ITEMS_IN_A_SAMPLE + 1)
        if not side.node.holds_samples or objects <= _MOST_OBJECTS_IN_SAMPLES:
            side.full_mark = side.mark(briefly=False)
        if objects > _OBJECTS_IN_EACH_LOOK and (side.node.is_limited or side.full_mark is ABSENT):
            side.sample_mark = brief

    def changes(self, sides: Iterable[Side] | None = None, thoroughly: bool = False) -> Iterator[Change]:
        """Those of some sides, or of all."""
        if sides is None:
            sides = self.sides
        for side in sides:
            yield from side.changes(thoroughly)

    def places_of(self, thing: Any) -> list[tuple[Side, Any]]:
        """Each side that held it at the start, with its key there."""
        sides = (side for node in self.nodes.values() for side in node.sides if not side.is_heap)
        return [(side, key) for side in sides for key, part in pairs(side.before) if part is thing]

    def maker_of(self, node: Node) -> Callable[[], Any] | None:
        """For a generator that had not begun, the call that makes another. None unless that could take its places."""
        calls = [side.first(kinds.CALL) for side in node.sides if side.kind is kinds.LEADS]
        if not calls or type(node.thing) is not types.GeneratorType:
            return None
        return calls[0] if self.is_replaceable(node.thing) else None

    def is_replaceable(self, thing: Any) -> bool:
        """Whether something holds it, and another could take all its places."""
        holders = [side.kind for side, _ in self.places_of(thing)]
        return bool(holders) and not any(isinstance(kind, Holder) and kind.is_fixed for kind in holders)

    # What a subclass may choose

    def is_wanted(self, name: str) -> bool:
        """Whether to add the variable of that name."""
        return True

    def admit(self, node: Node) -> bool:
        """Whether a thing gets its node by this way."""
        return True

    def is_dataset(self, node: Node) -> bool:
        is_in_loader = node.holder is not None and issubclass(type(node.holder.thing), DataLoader)
        return issubclass(type(node.thing), Dataset) or (is_in_loader and node.key == "dataset")

    def stands_alone(self, node: Node) -> bool:
        """Whether each attribute of an object is a unit."""
        return issubclass(type(node.thing), walk.DATA) or packages.keeps_its_own_state(type(node.thing))

    def sides_of(self, node: Node, own_kinds: tuple[Kind, ...]) -> list[Side]:
        sides = [Side(node, kind, node.thing) for kind in own_kinds if not isinstance(kind, Value)]
        if sides and (leads := sides[0].kind.leads(node.thing)):
            sides.append(Side(node, kinds.LEADS, leads))
        if own_kinds == (kinds.ATTRIBUTES,) and self.may_take_another_class(node):
            sides.append(Side(node, kinds.OWN_CLASS, node.thing))
        return sides

    def may_take_another_class(self, node: Node) -> bool:
        cls = type(node.thing)
        return self.reach.is_own(cls.__module__) and not issubclass(cls, nn.Module)

    def parts_at_start(self, side: Side) -> Any:
        return side.parts()

    def value_at_start(self, namespace: Node, key: str, value: Any) -> Any:
        return value

    def must_keep(self, side: Side) -> bool:
        """Whether a leaf is copied whatever its size."""
        return False

    def may_keep(self, side: Side, size: int) -> bool:
        return True


def _is_a_tool(package: str, tie: packages.Tie, above: SaveUnit | None) -> bool:
    """For an object of another package than the script's, with that tie, in that unit."""
    if package == "torch" or tie is packages.Tie.PARTNER:
        return True
    if tie is packages.Tie.HANDLE and packages.is_library(package):
        return True
    return above is not None and above.is_tool and above.package is not None

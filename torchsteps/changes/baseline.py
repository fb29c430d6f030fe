"""All that a pipe leads to as its run begins: through attributes, through its data, and through its code."""

import collections
import copy
import enum
import functools
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader, Sampler

from ..data import components, inspection
from ..engine.pieces.inventory import Inventory, free_name
from ..engine.pieces.piece import Piece
from ..engine.pieces.slot import declared, is_piece
from ..integrations import pandas_tables
from ..state import marks, walk
from ..support import keys, randomness, torch_private
from ..support.modules import is_optimizer, parameters_of, plain_namer, unwrap
from ..support.tensors import hooks_on
from . import kinds, logs, packing, sealed, unpacking
from .items import WHOLE, Contents, Entries, Item, Items, Samples, Unit, subscript

_LONG = 100
_MOST_WEIGHTS = 2048  # Up to so many tensors may be a model's, or copies of those, and change in place.


def owners_of(inventory: Inventory) -> dict[str, Any]:
    """All that has a name of its own, with each part of each module."""
    owners: dict[int, tuple[str, Any]] = {}
    for name, thing in inventory.owners().items():
        owners.setdefault(id(thing), (name, thing))
        if isinstance(thing, nn.Module) and not is_piece(thing):
            rename = plain_namer(thing)
            for path, part in thing.named_modules():
                if id(part) not in owners and unwrap(part) is part:
                    owners[id(part)] = f"{name}.{rename(f'{path}.')}".rstrip("."), part
    return dict(owners.values())


def _is_library(thing: Any) -> bool:
    module = type(thing).__module__
    return not (walk.is_users(module) or walk.is_given(module))


class Baseline:
    """The things, each with a way to tell later whether it has changed.

    Args:
        root: The pipeline.
        data: The data of each stage, by a name for it.
        also: What the user has named.
        is_ignored: Says of a name whether it does not matter.
        changed: The names of what earlier runs of the pipeline have changed, which is not the script's.

    Attributes:
        outside: What has a ``state_dict`` and is not in the pipe, by name.
        classes: The user's classes that the pipe leads to.
    """

    def __init__(
        self,
        root: Piece,
        data: Mapping[str, Any],
        also: Mapping[str, Any],
        is_ignored: Callable[[str], bool],
        changed: Collection[str] = (),
    ) -> None:
        self.items: list[Item] = []
        self.by_id: dict[int, Item] = {}
        self.in_data: dict[str, list[Item]] = {}
        self.outside: dict[str, Any] = {}
        self.classes: dict[str, type] = {}
        self.hooks: dict[int, list[Any]] = {}
        self._is_ignored, self._changed = is_ignored, changed
        self._code: collections.deque[Any] = collections.deque()
        self._variables: set[str] = set()
        self._stage: str | None = None
        self._hooks_variables: set[int] = set()
        self._read: set[Any] = set()  # what the code reads: the ids of variables' values, and the names of attributes
        self._uses: set[tuple[str, bool]] = set()  # see logs.uses_in
        self._closed: list[Item] = []
        inventory = Inventory(root)
        owners = owners_of(inventory)
        self.owners = {id(thing): thing for thing in owners.values()}
        self._names = {id(thing): name for name, thing in owners.items()}
        self._seen: dict[int, Any] = {id(root): root}
        for name, source in data.items():
            if type(source) is list and id(source) not in self._seen and not is_ignored(name):
                self._add_samples(source, name, "", Unit(name, "", is_limited=id(source) not in map(id, also.values())))
            if inspection.is_sequence(source) or inspection.reads_once(source):
                self._seen[id(source)] = source
        for owner in owners.values():
            self._leave_out_tensors(owner)
        self._data = {id(part): name for name, source in data.items() for _, part in components.parts_of(source)}
        for name, thing in also.items():
            self._add_variable(name, thing, is_named=True)
        # What a step shares with its data is the step's, and does not go back with the data to the start of a cycle.
        self._add_data(data, samplers=True)
        for owner in owners.values():
            self._add_owner(owner)
        self._follow_code()
        self._add_data(data, samplers=False)
        for item in self.items:
            if (isinstance(item, Items) or pandas_tables.is_table(item.thing)) and item.unit and item.unit.is_outside:
                item.unit.is_read |= id(item.thing) in self._read or f".{item.path.rpartition('.')[2]}" in self._read
        for item in self._closed:
            if not logs.is_only_told(self._name(item.owner).rpartition("/")[2] + item.path, self._uses):
                self._add(Contents(sealed.library_object(item.thing), item.owner, item.path, item.unit))

    def _leave_out_tensors(self, owner: Any) -> None:
        """Those that are saved with their module or optimizer."""
        if isinstance(owner, nn.Module):
            passing = torch_private.unsaved_buffers(owner)
            saved = [item for name, item in torch_private.buffers(owner).items() if name not in passing]
            self._seen.update({id(tensor): tensor for tensor in (*owner.parameters(False), *saved)})
        elif is_optimizer(owner):
            held = owner.param_groups, *owner.param_groups, getattr(owner, "state", None)
            self._seen.update({id(thing): thing for thing in held})

    def _add_data(self, data: Mapping[str, Any], samplers: bool) -> None:
        for self._stage, source in data.items():
            found = [(name, part) for name, part in components.parts_of(source) if name.endswith("sampler")]
            for name, part in reversed(found) if samplers else [(keys.DATA, source)]:
                self._walk(part, self._stage, name.removeprefix(keys.DATA), Unit(self._stage, ""))
            self._follow_code()
        self._stage = None

    def _add_owner(self, owner: Any) -> None:
        self._seen[id(owner)] = owner
        if not kinds.has_plain_attributes(owner) or self._is_ignored(self._names[id(owner)]):
            self._code += [owner.factory] if walk.is_ours(owner) and hasattr(owner, "factory") else []
            return
        read = functools.partial(kinds.entries_of, owner, kinds.left_out_of(owner))
        item = self._add(Entries(owner, owner, "", read=read))
        self._code.append(type(owner))
        if isinstance(owner, nn.Module):
            self.hooks[id(owner)] = torch_private.hooks_of(owner)
            self._add_hooks([*self.hooks[id(owner)], *(x for p in owner.parameters(False) for x in hooks_on(p))])
            for name, parameter in owner.named_parameters(recurse=False):
                self._add_parameter(parameter, owner, f".{name}")
        elif is_optimizer(owner):
            self._add_hooks(hooks_on(owner))
        for name, value in item.before.items():
            if type(value) not in walk.ATOMS:
                self._walk(value, owner, f".{name}", item.unit_of(name))

    def _add_parameter(self, parameter: nn.Parameter, owner: Any, path: str) -> None:
        """Some methods keep their state on the parameters themselves."""
        if type(parameter) is nn.Parameter and self._is_new(parameter):
            self.items.append(item := Entries(parameter, owner, path, read=lambda: kinds.public_entries(parameter)))
            self._recall(item)
            for name, value in item.before.items():
                self._walk(value, owner, item.path_of(name), item.unit_of(name))

    def _add_hooks(self, hooks: list[Any]) -> None:
        """A hook that is an object belongs to the pipe, and so does a dict in which one leaves activations."""
        self._code += hooks
        for hook in hooks:
            if isinstance(hook, types.FunctionType):
                found = *(_Cell(cell).get("") for cell in hook.__closure__ or ()), *walk.globals_of(hook).values()
                self._hooks_variables.update(id(value) for value in found if isinstance(value, dict))
            else:
                self._hooks_variables.add(id(hook))

    def _add_outside(self, name: str, thing: Any) -> None:
        """Something with a ``state_dict`` that is not in the pipe."""
        self._seen[id(thing)] = thing
        if is_piece(thing) and declared(thing, "watches_only") is not True:
            inner = Inventory(thing)  # It runs by itself, but the weights that it changes are the run's.
            for key, part in (inner.modules | inner.optimizers).items():
                if id(part) not in self.owners:
                    self._add_outside(f"{name}/{key}", part)
            return
        thing = unwrap(thing) if isinstance(thing, nn.Module) else thing
        if id(thing) in self.owners or self._is_ignored(name):
            return
        self.outside[name := free_name(name, self.outside)] = thing
        found = thing.named_modules() if isinstance(thing, nn.Module) else [("", thing)]
        new = [(path, part) for path, part in found if id(part) not in self.owners]
        new = [(path, part) for path, part in new if not isinstance(part, nn.Module) or unwrap(part) is part]
        for path, part in new:
            self.owners[id(part)], self._names[id(part)] = part, f"{name}.{path}".rstrip(".")
            self._leave_out_tensors(part)
        stage, self._stage = self._stage, None
        for _, part in new:
            self._add_owner(part)
        self._stage = stage
        for number, tensor in enumerate(parameters_of([thing]) if is_optimizer(thing) else ()):
            self._walk(tensor, thing, f".params[{number}]", Unit(thing, f".params[{number}]"))

    def _add(self, item: Item) -> Item:
        item.stage = self._stage
        self.items.append(item)
        if not item.is_variable:
            self.by_id.setdefault(id(item.thing), item)
        if item.stage is not None:
            self.in_data.setdefault(item.stage, []).append(item)
        self._recall(item)
        return item

    def _recall(self, item: Item) -> None:
        if self._changed:
            name = self._name(item.owner)
            item.changed = {key for key in item.before if name + item.path_of(key) in self._changed}
            item.changed |= {WHOLE} if f"{name}{item.path}[...]" in self._changed else set()

    def _name(self, owner: Any) -> str:
        return owner if isinstance(owner, str) else self._names[id(owner)]

    def _walk(self, root: Any, owner: Any, path: str, unit: Unit) -> None:
        """Add a thing and all that it holds."""
        # For each thing that is looked into: its path, its unit, whether it is in a dataset, and what to leave out.
        inside: dict[int, tuple[str, Unit, bool, frozenset[str] | None]] = {}

        def enters(found: walk.Found) -> bool:
            here = path, unit, False
            if found.holder is not None:
                *above, left_out = inside[id(found.holder)]
                if left_out is None or (found.is_attribute and found.key in left_out):
                    return False
                step = f".{found.key}" if found.is_attribute else subscript(found.holder.thing, found.key)
                here = above[0] + step, above[1], above[2]  # type: ignore[assignment,operator]
            name = self._name(owner) + here[0]
            if id(found.thing) in self._seen or name in self._changed or self._is_ignored(name):
                return False
            if (within := self._visit(found, owner, *here)) is not None:
                inside[id(found)] = here[0], *within
                kept.append(found)
            return within is not None

        kept: list[walk.Found] = []
        for _ in walk.search(root, enters, long=float("inf")):
            pass

    def _visit(
        self, found: walk.Found, owner: Any, path: str, unit: Unit, in_dataset: bool
    ) -> tuple[Unit, bool, frozenset[str] | None] | None:
        """Add one thing. To have it looked into, return what holds for the things in it."""
        thing = found.thing
        if type(thing) in walk.ATOMS:
            return None
        if kinds.is_owner(thing):
            if id(unwrap(thing) if isinstance(thing, nn.Module) else thing) not in self.owners:
                self._add_outside(self._name(owner) + path, thing)
            return None
        if isinstance(thing, (tuple, frozenset)):  # Python makes one of equal ones, so it has no name of its own.
            is_samples = in_dataset and len(thing) > _LONG
            return None if is_samples else (unit, in_dataset, frozenset())
        if id(thing) in self._data and self._stage is None:
            return None  # Its stage comes to it.
        self._seen[id(thing)] = thing
        if isinstance(thing, (*kinds.CODE, sealed.CACHED)):
            self._add_code(thing, owner, path, unit)
        elif kinds.has_contents(thing):
            is_own = randomness.is_generator(thing) or (isinstance(thing, Tensor) and thing.requires_grad)
            self._add_contents(
                thing, owner, path, Unit(owner, path) if is_own and unit.is_variable else unit, in_dataset
            )
        elif isinstance(thing, marks.UNSAVED) or (in_dataset and kinds.is_lookup(found)):
            self._add(Contents(thing, owner, path, unit, briefly=in_dataset))
        elif isinstance(thing, kinds.MUTABLE):
            return self._visit_container(thing, owner, path, unit, in_dataset)
        elif not kinds.is_machinery(thing) or isinstance(thing, Iterator):
            return self._visit_object(found, owner, path, unit, in_dataset)
        else:
            self._add(Item(thing, owner, path, unit))
        return None

    def _add_contents(self, thing: Any, owner: Any, path: str, unit: Unit, in_dataset: bool) -> None:
        put_back = None  # Data goes back to the start of its cycle.
        if randomness.is_generator(thing):
            put_back = functools.partial(randomness.set_state, thing, randomness.get_state(thing))
        elif self._stage is not None and not in_dataset and not unit.is_outside:
            kept = thing.detach().clone() if isinstance(thing, Tensor) else copy.copy(thing)
            put_back = functools.partial(unpacking.fill, thing, kept)
        self._add(Contents(thing, owner, path, unit, briefly=in_dataset, put_back=put_back))

    def _add_samples(self, thing: list[Any], owner: Any, path: str, unit: Unit) -> None:
        self._add(item := Samples(thing, owner, path, unit, briefly=True))
        item.is_the_scripts = WHOLE not in item.changed

    def _visit_container(
        self, thing: Any, owner: Any, path: str, unit: Unit, in_dataset: bool
    ) -> tuple[Unit, bool, frozenset[str] | None] | None:
        first = next(iter(thing.values() if isinstance(thing, dict) else thing), None)
        if in_dataset and not (kinds.is_dataset(first) or callable(first) or randomness.is_generator(first)):
            if isinstance(thing, (dict, set)):  # a cache of samples
                self._add(Item(thing, owner, path, unit))
            elif type(thing) is list:
                self._add_samples(thing, owner, path, unit)
            else:
                self._add_contents(thing, owner, path, unit, in_dataset)
            return None
        is_log = unit.is_outside and type(thing) is list
        if len(thing) > (_MOST_WEIGHTS if isinstance(first, Tensor) else _LONG) and walk.plain_data(thing) is not None:
            if is_log:
                self._add(Items(thing, owner, path, unit))
            else:
                self._add_contents(thing, owner, path, unit, in_dataset)
            return None
        item = self._add(Items(thing, owner, path, unit))
        if type(thing) not in walk.CONTAINERS and hasattr(thing, "__dict__"):
            self._add(Entries(thing, owner, f"{path}.__dict__", unit, read=lambda: walk.attributes(thing)))
        if isinstance(thing, collections.defaultdict) and isinstance(thing.default_factory, types.FunctionType):
            self._walk(thing.default_factory, owner, f"{path}.default_factory", unit)
        return None if WHOLE in item.changed else (unit, in_dataset, frozenset())

    def _visit_object(
        self, found: walk.Found, owner: Any, path: str, unit: Unit, in_dataset: bool
    ) -> tuple[Unit, bool, frozenset[str] | None] | None:
        thing = found.thing
        own = (
            unit if unit.is_library else Unit(owner, path, unit.is_outside, False, unit.is_limited, _is_library(thing))
        )
        is_closed = kinds.is_opaque(thing) or not walk.is_open(found)
        if kinds.is_environment(thing) and (is_closed or kinds.is_remote(thing)):
            self._add(Contents(sealed.environment(thing), owner, path, own))
        elif (isinstance(thing, Iterator) and is_closed) or kinds.is_machinery(thing):
            is_watched = not walk.is_live(thing) and not unit.is_library
            self._add(Contents(thing, owner, path, own) if is_watched else Item(thing, owner, path, unit))
        elif is_closed:
            self._add(Item(thing, owner, path, unit))
            if self._stage is None and not in_dataset and not walk.is_given(type(thing).__module__):
                self._closed += [] if isinstance(thing, enum.Enum) else [Item(thing, owner, path, own)]
            if kinds.is_opaque(thing) and not in_dataset:
                unit.hidden.append((path, type(thing).__name__))
        elif inspection.position_keeper(thing) is thing and not isinstance(thing, Sampler):
            self._add(Item(thing, owner, path, unit))
        else:
            left_out = kinds.left_out_of(thing)
            if isinstance(thing, DataLoader):
                left_out |= set(walk.running_workers(thing))
            self._add(Entries(thing, owner, path, own, read=functools.partial(kinds.entries_of, thing, left_out)))
            self._code.append(type(thing))
            return own, kinds.is_dataset(thing) or (in_dataset and not callable(thing)), left_out
        return None

    def _add_code(self, thing: Any, owner: Any, path: str, unit: Unit) -> None:
        self._add(Item(thing, owner, path, unit))
        self._code.append(thing)
        if isinstance(thing, sealed.CACHED) and kinds.is_users_function(thing.__wrapped__):
            self._code.append(thing.__wrapped__)
            if self._stage is None:
                trained = set(map(id, parameters_of(list(filter(is_optimizer, self.owners.values())))))
                self._add(Contents(sealed.cache(thing, trained), owner, path, Unit(owner, path)))
        for name, part in _bound(thing):
            self._walk(part, owner, f"{path}.{name}", unit)

    def _follow_code(self) -> None:
        """Add the variables that the functions and classes found so far lead to."""
        while self._code:
            code = self._code.popleft()
            if isinstance(code, type):
                for kind in code.__mro__:
                    if walk.is_users(kind.__module__) and self._is_new(kind):
                        self._add_class(kind)
            elif not isinstance(code, types.FunctionType):
                name = getattr(code, "__name__", type(code).__name__)
                if walk.is_users(getattr(code, "__module__", None)) or isinstance(code, functools.partial):
                    self._add_variable(name, code)
            elif self._is_new(code):
                self._add_function(code)

    def _is_new(self, code: Any) -> bool:
        is_new = -id(code) not in self._seen
        self._seen[-id(code)] = code
        return is_new

    def _add_class(self, kind: type) -> None:
        self.classes[packing.class_name(kind)] = kind
        self._code += [function for _, function in kinds.functions_of(kind)]
        for name, value in vars(kind).items():
            if isinstance(value, sealed.CACHED):
                self._add_variable(f"{kind.__name__}.{name}", value)
            elif not name.startswith("_") and not hasattr(type(value), "__get__"):
                self._watch(f"{kind.__name__}.{name}", vars(kind), name, (id(kind), name))

    def _add_function(self, function: types.FunctionType) -> None:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if not kinds.is_users_function(function):
            # Of a library's variables, only those count that say themselves that they have state.
            for name, cell in cells.items():
                value = _Cell(cell).get(name)
                if isinstance(value, types.FunctionType):
                    self._code.append(value)
                elif kinds.is_owner(value) and not walk.is_given(function.__globals__.get("__name__")):
                    self._add_variable(type(value).__name__ if name == "self" else name, value)
            return
        for name, cell in cells.items():
            self._watch(name, _Cell(cell), name, (id(cell), name))
        for name in [name for name in vars(function) if not name.startswith("_")]:
            self._watch(f"{function.__name__}.{name}", vars(function), name, (id(function), name))
        for name, value in walk.globals_of(function).items():
            self._watch(name, function.__globals__, name, (id(function.__globals__), name))
            if isinstance(value, types.ModuleType) and walk.is_users(value.__name__):
                for key in (key for key in function.__code__.co_names if key in vars(value)):
                    self._watch(f"{name}.{key}", vars(value), key, (id(vars(value)), key))
        variables = {name: _Cell(cell).get(name) for name, cell in cells.items()} | walk.globals_of(function)
        self._uses |= logs.uses_in(function.__code__)
        self._read |= (read := logs.read_in(function.__code__))
        self._read |= {id(variables[name]) for name in read & variables.keys()}
        arguments = function.__code__.co_varnames[: function.__code__.co_argcount]
        defaults = zip(reversed(arguments), reversed(function.__defaults__ or ()), strict=False)
        for name, value in (*defaults, *(function.__kwdefaults__ or {}).items()):
            self._add_variable(name, value)

    def _watch(self, name: str, variables: Any, key: str, identity: Any) -> None:
        """Add a variable, which may be given another value, and the value that it has."""
        value = variables.get(key)
        if identity in self._seen or isinstance(value, types.ModuleType):
            return
        self._seen[identity] = variables
        if not self._is_ignored(owner := f"{keys.OUTSIDE}/{name}"):
            unit = Unit(owner, "", is_outside=True, is_variable=True)
            self._add(Entries(variables, owner, "", unit, is_variable=True, read=lambda: {key: variables.get(key)}))
            self._add_variable(name, value)

    def _add_variable(self, name: str, value: Any, is_named: bool = False) -> None:
        if type(value) in walk.ATOMS or id(value) in self._seen:
            return
        is_code = isinstance(value, (type, types.FunctionType, types.BuiltinFunctionType))
        if is_code and not walk.is_users(value.__module__) and "<locals>" not in value.__qualname__:
            return
        owner = free_name(f"{keys.OUTSIDE}/{name}", self._variables)
        self._variables.add(owner)
        is_outside = not is_named and id(value) not in self._hooks_variables
        unit = Unit(owner, "", is_outside, is_variable=is_outside, is_limited=not is_named)
        self._walk(value, owner, "", unit)


def _bound(code: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(code, (types.MethodType, types.BuiltinMethodType)) and not isinstance(
        code.__self__, types.ModuleType
    ):
        yield "__self__", code.__self__
    if isinstance(code, types.MethodType):
        yield "__func__", code.__func__
    if isinstance(code, functools.partial):
        yield from (("func", code.func), ("args", code.args), ("keywords", code.keywords))


class _Cell:
    """A variable of a closure, read like a global one."""

    def __init__(self, cell: types.CellType) -> None:
        self._cell = cell

    def get(self, name: str) -> Any:
        try:
            return self._cell.cell_contents
        except ValueError:
            return None

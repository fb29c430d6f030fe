"""The snapshot that a saved run takes as it begins: all that its pipe leads to, but for what is in a ``state_dict``."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn
from torch.utils.data import DataLoader, Sampler

from ...data import components, inspection
from ...data.batches import Batches
from ...engine.pieces.inventory import Inventory, free_name
from ...engine.pieces.piece import Piece, only_watches
from ...engine.pieces.slot import is_piece, role_of, slot_of
from ...state import hooks, kinds, packages, variables, walk
from ...state.addresses import Addresses, shown
from ...state.kind_bases import ABSENT, Kind, Leaf
from ...state.nodes import WHOLE, Change, Node, SaveUnit, Side
from ...state.snapshot import Snapshot
from ...support import torch_private
from ...support.modules import is_optimizer, is_redundancy_free, parameters_of, unwrap
from . import owners, start_values
from .signal_flags import leave_out_signal_flags

_LARGEST_KEPT_OF_DATA = 2**20  # bytes


def matcher(ignored: Collection[str]) -> Callable[[str], bool]:
    """A name also stands for all that is in the thing, and needs no branches in front."""
    pattern = re.compile(rf"(^|/)({'|'.join(map(re.escape, ignored))})($|[.\[/])")
    return lambda name: bool(ignored) and bool(pattern.search(name) or pattern.search(shown(name)))


class Earlier(NamedTuple):
    """How a side began, before earlier runs of the pipeline changed it. A pickled pipeline has only ``keys``."""

    keys: set[Any]
    side: Side | None


class RunSnapshot(Snapshot):
    """Each module, optimizer and piece is a root, under the name that it has in a checkpoint.

    Args:
        root: The pipeline.
        data: The data of each stage, by a name for it. What only that leads to is in the group of that name.
        also: What the user has named.
        earlier: By address and kind.

    Attributes:
        outside: What has a ``state_dict`` and is not in the pipe, by name.
        samplers: Those in the data.
    """

    def __init__(
        self,
        root: Piece,
        data: Mapping[str, Any],
        also: Mapping[str, Any],
        ignored: Collection[str] = (),
        earlier: Mapping[tuple[Any, str], Earlier] | None = None,
    ) -> None:
        in_pipe = owners.owners_of(Inventory(root))
        super().__init__(filter(is_piece, in_pipe.values()))
        self.pipeline, self.is_ignored = root, matcher(ignored)
        self.outside: dict[str, Any] = {}
        self._ignores_some, self._earlier = bool(ignored), earlier or {}
        self._named = set(map(id, also.values()))
        self._sources = set(map(id, data.values()))
        self._data_parts = {id(part) for source in data.values() for _, part in components.parts_of(source)}
        self._left_to_the_data: list[Node] = []
        self.samplers: list[Any] = []
        self._owners: dict[int, Node | None] = {}
        self._weights: set[int] = set()
        self._closed = {id(source) for source in data.values() if inspection.reads_once(source)}
        self._adding: Any = None
        self._reserve(in_pipe)
        self._add_all(in_pipe, data, also)

    def _add_all(self, in_pipe: dict[str, Any], data: Mapping[str, Any], also: Mapping[str, Any]) -> None:
        """What a step shares with its data is the step's, and does not go back to the start of a cycle."""
        for name, source in data.items():
            if inspection.is_sequence(source):
                self.add(name, source, holds_samples=True)
        for name, thing in also.items():
            self.add_outside(name, thing, "also", is_outside=False)
        for name, source in data.items():
            samplers = components.samplers_of(source)
            self.samplers += [sampler for _, sampler in samplers]
            self._add_data(name, {path.removeprefix(components.ROOT): part for path, part in reversed(samplers)})
        for name, owner in in_pipe.items():
            self._add_owner(name, owner)
        self.follow_code()
        for name, source in data.items():
            self._add_data(name, {"": source})
        for node in self._left_to_the_data:  # Data that is taken at its word has not led to its parts.
            if id(node.thing) not in self.nodes and not issubclass(type(node.thing), walk.DATA):
                self._data_parts.discard(id(node.thing))
                self.add(str(node.address), node.thing, is_outside=node.is_outside)

    def _add_data(self, name: str, parts: dict[str, Any]) -> None:
        self.group = name
        for path, part in parts.items():
            if type(part) not in kinds.ATOMS:
                self.add(name + path, part)
        self.follow_code()
        self.group = None

    def _reserve(self, new: Mapping[str, Any]) -> None:
        for owner in new.values():
            self._owners[id(owner)] = None
            if isinstance(owner, nn.Module):
                passing = torch_private.unsaved_buffers(owner)
                saved = [item for name, item in torch_private.buffers(owner).items() if name not in passing]
                self._weights.update(map(id, (*owner.parameters(False), *saved)))
            elif is_optimizer(owner):
                self._closed.update(map(id, (owner.param_groups, *owner.param_groups, getattr(owner, "state", None))))
                if is_redundancy_free(owner):  # It holds another optimizer, for this rank's part of its state.
                    self._closed.update(id(x) for x in vars(owner).values() if type(x) not in kinds.ATOMS)

    def _add_owner(self, name: str, owner: Any) -> None:
        outer, group = self._adding, self.group
        self._adding, self.group = owner, None
        self._owners[id(owner)] = self.add(name, owner)
        self._adding, self.group = outer, group

    def _add_outside_owner(self, name: str, thing: Any) -> None:
        if is_piece(thing) and not only_watches(thing):
            self._closed.add(id(thing))
            inner = Inventory(thing)  # It runs by itself, but the weights that it changes are the run's.
            for key, part in (inner.modules | inner.optimizers).items():
                self._add_outside_owner(f"{name}/{key}", part)
            return
        thing = unwrap(thing) if isinstance(thing, nn.Module) else thing
        if id(thing) in self._owners:
            return
        name = free_name(name, self.outside)
        self.outside[name] = thing
        new = {path: part for path, part in owners.with_parts(name, thing).items() if id(part) not in self._owners}
        self._reserve(new)
        for path, part in new.items():
            self._add_owner(path, part)

    def is_wanted(self, name: str) -> bool:
        return not self.is_ignored(name)

    def admit(self, node: Node) -> bool:
        thing = node.thing
        if id(thing) in self._closed or (self._ignores_some and self.is_ignored(str(node.address))):
            return False
        node.is_limited = node.is_limited and id(thing) not in self._named
        if thing is self._adding:
            return node.holder is None
        if id(thing) in self._owners:
            return False  # It gets its node under its own name.
        if id(thing) in self._data_parts and self.group is None:
            self._left_to_the_data.append(node)
            return False
        if owners.is_owner(thing) and id(thing) not in self._sources and not self._is_mere_code(node):
            self._add_outside_owner(str(node.address), thing)
            return False
        return True

    def _is_mere_code(self, node: Node) -> bool:
        """Whether it is a module with no weights in the data, as a transform is. That goes back with the data."""
        thing = node.thing
        return (
            self.group is not None and isinstance(thing, nn.Module) and not is_piece(thing) and not thing.state_dict()
        )

    def is_dataset(self, node: Node) -> bool:
        return super().is_dataset(node) or issubclass(type(node.thing), Batches)

    def stands_alone(self, node: Node) -> bool:
        is_named = id(node.thing) in self._owners or id(node.thing) in self._sources
        return is_named or self.is_dataset(node) or issubclass(type(node.thing), (DataLoader, Sampler))

    def sides_of(self, node: Node, own_kinds: tuple[Kind, ...]) -> list[Side]:
        thing = node.thing
        if id(thing) in self._weights:
            return self._sides_of_weight(node, own_kinds)
        if id(thing) in self._owners:
            return self._sides_of_owner(node)
        if _is_the_engines(thing):
            return []
        if own_kinds[:1] != (kinds.ATTRIBUTES,):
            return super().sides_of(node, own_kinds)
        cls = type(thing)
        if owners.has_state_dict(thing) and not issubclass(cls, Sampler) and inspection.position_keeper(thing) is thing:
            return _leads(node, {"dataset": thing.dataset} if issubclass(cls, DataLoader) else {})
        if issubclass(cls, nn.Module):
            return [*self._sides_of_module(node), *_leads(node, torch_private.children(thing))]
        sides = super().sides_of(node, own_kinds)
        sides[0].left_out = owners.saved_otherwise(thing)
        return sides

    def _sides_of_weight(self, node: Node, own_kinds: tuple[Kind, ...]) -> list[Side]:
        """Some methods keep their state on the parameters themselves."""
        if not isinstance(node.thing, nn.Parameter):
            return []
        node.unit = None
        sides = [Side(node, kinds.ATTRIBUTES, node.thing)] if kinds.ATTRIBUTES in own_kinds else []
        return [*sides, self._hooks_of(node)]

    def _sides_of_module(self, node: Node) -> list[Side]:
        attributes = Side(node, owners.MODULE_ATTRIBUTES, node.thing, owners.saved_otherwise(node.thing))
        return [attributes, self._hooks_of(node)]

    def _sides_of_owner(self, node: Node) -> list[Side]:
        owner = node.thing
        if is_piece(owner) and role_of(owner).only_observes:
            node.unit = SaveUnit(node, is_tool=True)
            if "__torchsteps__" in vars(type(owner)) or packages.is_given(type(owner).__module__):
                return []
        if isinstance(owner, nn.Module):
            return [*self._sides_of_module(node), *_leads(node, dict(owner.named_parameters(recurse=False)))]
        if owners.is_taken_at_its_word(owner):
            return _leads(node, {"factory": getattr(owner, "factory", None)} if packages.is_ours(owner) else {})
        attributes = Side(node, kinds.ATTRIBUTES, owner, owners.saved_otherwise(owner))
        if not is_optimizer(owner):  # The rule of a scheduler is code, which its state_dict leaves out.
            return [attributes, *_leads(node, {"rules": _functions_in(owner)})]
        is_outside = any(owner is thing for thing in self.outside.values())
        tensors = {"params": tuple(parameters_of([owner]))} if is_outside else {}
        return [attributes, self._hooks_of(node), *_leads(node, tensors)]

    def _hooks_of(self, node: Node) -> Side:
        return Side(node, hooks.HOOKS, hooks.HookSet(node.thing))

    def add_side(self, side: Side) -> list[Node]:
        """A hook goes by its own name, and not by its place among the others."""
        parts = super().add_side(side)
        if side.kind is not hooks.HOOKS:
            return parts
        for part in parts:
            name = getattr(part.thing, "__name__", type(part.thing).__name__)
            self.add_outside(name, part.thing, str(side.node.root.key), is_outside=False)
        return []

    # Earlier runs of the same pipeline

    def _inherited(self, node: Node, kind: Kind) -> Earlier | None:
        return self._earlier.get((node.address, kind.name)) if self._earlier else None

    def parts_at_start(self, side: Side) -> Any:
        parts, earlier = side.parts(), self._inherited(side.node, side.kind)
        if earlier is None or side.kind is variables.GLOBALS:
            return parts
        side.changed = set(earlier.keys)
        if earlier.side is not None and side.kind is hooks.HOOKS:
            side.thing = earlier.side.thing
        if WHOLE in earlier.keys:
            side.has_changed_inside = earlier.side is not None and earlier.side.has_changed_inside
            return type(parts)() if earlier.side is None else earlier.side.before
        for key in earlier.keys:
            first = ABSENT if earlier.side is None else earlier.side.first(key)
            if isinstance(parts, dict):
                kinds.DICT.put(parts, key, first)
            elif key < len(parts):
                parts[key] = first
        return parts

    def value_at_start(self, namespace: Node, key: str, value: Any) -> Any:
        earlier = self._inherited(namespace, variables.GLOBALS)
        if earlier is None or key not in earlier.keys:
            return value
        namespace.sides[0].changed.add(key)
        return ABSENT if earlier.side is None else earlier.side.first(key)

    def may_keep(self, side: Side, size: int) -> bool:
        return size <= _LARGEST_KEPT_OF_DATA or not side.node.holds_samples

    def must_keep(self, side: Side) -> bool:
        """Data goes back to the start of its cycle."""
        return side.node.group is not None and not side.node.holds_samples and not side.node.is_outside

    def note_contents(self, sides: list[Side]) -> None:
        super().note_contents(sides)
        leave_out_signal_flags(self)
        optimizers = [node.thing for node in self._owners.values() if node and is_optimizer(node.thing)]
        optimized = set(map(id, parameters_of(optimizers)))
        for side in sides:
            if side.kind is kinds.TRAINING and id(side.thing) in optimized:  # Its gradient is saved with the optimizer.
                side.left_out = frozenset({"grad"})
                side.before = side.parts()
            elif isinstance(side.kind, Leaf) and (earlier := self._inherited(side.node, side.kind)):
                side.changed = set(earlier.keys)
                if earlier.side is not None and earlier.side.thing is side.thing:
                    side.kept, side.form = earlier.side.kept, earlier.side.form
                    side.first_text = earlier.side.first_text
                    side.full_mark, side.sample_mark = earlier.side.full_mark, earlier.side.sample_mark
            elif isinstance(side.kind, kinds.Dense) and not side.node.holds_samples:
                side.first_text = start_values.typed_tensor(side.thing)

    def for_the_next_run(self) -> dict[tuple[Any, str], Earlier]:
        """It reads no tensor, so it also works after an error of the device."""
        found = {}
        for side in self.sides:
            if isinstance(side.kind, Leaf):
                found[side.node.address, side.kind.name] = Earlier(side.changed, side)
            elif keys := {change.key for change in side.changes(thoroughly=False, inside=False)}:
                found[side.node.address, side.kind.name] = Earlier(keys, side)
        return found

    # Names

    def inventory(self) -> Inventory:
        return Inventory(self.pipeline, self.outside)

    def name_owners(self, inventory: Inventory) -> dict[str, Any]:
        """Give the roots the names that they have now, as the run may move a module's parts. Returns the new ones."""
        now = owners.owners_of(inventory)
        names = {id(thing): name for name, thing in now.items()}
        for key, node in self._owners.items():
            if node is not None:
                node.key = names.get(key)
        return {name: thing for name, thing in now.items() if id(thing) not in self._owners}

    def addresses(self, named: Mapping[str, Any]) -> Addresses:
        return Addresses(self, named, self.modules, owners.sort_of)

    def labels(self) -> dict[str, str]:
        """For the roots that may have twins, what tells one from the others."""
        pieces = (node for node in self._owners.values() if node and node.key and is_piece(node.thing))
        return self.scopes | {node.key: ", ".join(slot_of(node.thing).written) for node in pieces}

    def wanted_changes(self, sides: list[Side] | None = None, thoroughly: bool = False) -> Iterator[Change]:
        for change in self.changes(sides, thoroughly):
            name, thing = change.name, change.side.thing
            if name is None or self.is_ignored(name):
                continue
            if change.value is ABSENT and isinstance(thing, nn.Module) and owners.is_registered(thing, change.key):
                continue
            yield change

    def is_owner(self, thing: Any) -> bool:
        return id(thing) in self._owners

    def is_the_scripts(self, thing: Any) -> bool:
        return id(thing) in self.nodes or id(thing) in self._owners or id(thing) in self._weights


def _leads(node: Node, parts: Mapping[str, Any]) -> list[Side]:
    return [Side(node, kinds.LEADS, parts)] if parts else []


def _functions_in(thing: Any) -> tuple[Any, ...]:
    parts = list(kinds.attributes(thing).values())
    parts += [item for part in parts if type(part) is list for item in part]
    return tuple(part for part in parts if issubclass(type(part), variables.CODE))


def _is_the_engines(thing: Any) -> bool:
    """Our helper objects look after their own state."""
    return packages.package_of(type(thing).__module__) == "torchsteps" and not isinstance(thing, (Batches, Mapping))

"""The rule for plain attributes: what the run has changed is saved, and what it has left alone is the script's."""

import functools
import re
import time
import types
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions.utils import lazy_property

from ..engine.pieces.inventory import Inventory
from ..engine.pieces.piece import Piece
from ..engine.pieces.slot import is_piece, slot_of
from ..integrations import pandas_tables
from ..state import marks, walk
from ..support import keys, torch_private
from ..support.keys import Packed
from ..support.tensors import is_dense
from . import kinds
from .baseline import Baseline, owners_of
from .items import WHOLE, Change, Contents, Entries, Item, Samples, Unit
from .logs import Logs
from .packing import HoldsIterator, Packer, TooLarge, Unsaveable
from .sealed import WRAP, Sealed

_LEAST_CLOCK = 1e4  # A clock that is still below this could be mistaken for a count or a sum.


class Loss(NamedTuple):
    """Something that has changed and is not saved."""

    name: str
    cause: str
    cure: str
    stage: str | None = None  # for an iterator in this data, which a resume finds by reading again from the start


class Found(NamedTuple):
    pack: dict[str, Any] | None  # None if nothing has changed
    changes: list[Change]  # those in the pack
    names: set[str]  # of those
    losses: list[Loss]


def shown(name: str) -> str:
    return name.removeprefix(f"{keys.OUTSIDE}/")


def matcher(ignored: Collection[str]) -> Callable[[str], bool]:
    """A name also stands for all that is in the thing, and needs no branches in front."""
    if not ignored:
        return lambda name: False
    pattern = re.compile(rf"(^|/)({'|'.join(map(re.escape, ignored))})($|[.\[/])")
    return lambda name: pattern.search(name) is not None


class Names:
    """The names that things have at one moment. A module's parts go by where they are then."""

    def __init__(self, baseline: Baseline, inventory: Inventory) -> None:
        self.baseline, self.inventory, self.owners = baseline, inventory, owners_of(inventory)
        self._of_owners = {id(thing): name for name, thing in self.owners.items()}

    @functools.cached_property
    def _tensors(self) -> dict[str, Tensor]:
        return self.inventory.tensors()

    @functools.cached_property
    def _of_tensors(self) -> dict[int, str]:
        return {id(tensor): name for name, tensor in self._tensors.items()}

    @functools.cached_property
    def _memories(self) -> set[Any]:
        return set(map(_memory_of, self._tensors.values())) - {None}

    def is_weight(self, thing: Any) -> bool:
        """Whether it is a module's tensor in another guise, as the values of a ``state_dict`` are."""
        return (memory := _memory_of(thing)) is not None and memory in self._memories

    @functools.cached_property
    def items(self) -> dict[str, Item]:
        items = (item for item in reversed(self.baseline.items) if not item.is_variable)
        return {name: item for item in items if (name := self.of(item.owner, item.path))}

    def with_memory(self) -> list[Any]:
        """The script's tensors and arrays, of which the run may have made views."""
        things = (item.thing for item in self.baseline.items if isinstance(item, Contents))
        return [*self._tensors.values(), *(thing for thing in things if self.of_thing(thing))]

    def of(self, owner: Any, path: str = "") -> str | None:
        """None if the owner has left the pipe."""
        name = owner if isinstance(owner, str) else self._of_owners.get(id(owner))
        return name and name + path

    def of_thing(self, thing: Any) -> str | None:
        if (item := self.baseline.by_id.get(id(thing))) is not None:
            return self.of(item.owner, item.path)
        return self._of_tensors.get(id(thing)) if isinstance(thing, Tensor) else self._of_owners.get(id(thing))

    def thing(self, name: str) -> Any:
        if name in self.owners:
            return self.owners[name]
        return self.items[name].thing if name in self.items else self._tensors.get(name)


def _memory_of(thing: Any) -> Any:
    has_memory = type(thing) in (Tensor, nn.Parameter) and is_dense(thing) and thing.numel()
    return (thing.device, thing.data_ptr(), thing.nbytes, thing.stride()) if has_memory else None


class Tracker:
    """Follows one run. See :class:`Baseline` for the arguments."""

    def __init__(
        self,
        root: Piece,
        data: Mapping[str, Any],
        also: Mapping[str, Any],
        ignored: Collection[str],
        changed: Collection[str] = (),
    ) -> None:
        self.root, self.is_ignored, self._logs = root, matcher(ignored), Logs()
        self.baseline, self._given = Baseline(root, data, also, self.is_ignored, changed), (data, also, ignored)
        self._clocks = [(clock, clock()) for clock in (time.time, time.perf_counter) if clock() > _LEAST_CLOCK]
        self.changed: set[str] = set(changed)  # the names of all that was found changed

    def from_now(self) -> "Tracker":
        return Tracker(self.root, *self._given)

    def note_loaded(self, names: set[str]) -> None:
        self.changed |= names
        for item in self.baseline.items:
            if item.changed and item.unit is not None and item.unit.is_read:
                self._logs.note_loaded(item)

    def forget_variables(self) -> None:
        """Between two runs, it is the user who sets them."""
        for item in self.baseline.items:
            if isinstance(item, Entries) and item.is_variable:
                item.before = item.read()

    def inventory(self) -> Inventory:
        return Inventory(self.root, self.baseline.outside)

    def names(self, inventory: Inventory | None = None) -> Names:
        return Names(self.baseline, inventory or self.inventory())

    def find(self, names: Names, stage: str | None = None) -> Found:
        """A copy of all that has changed, or with ``stage`` of what has in that data."""
        packer, saved, losses = Packer(names.of_thing, names.with_memory), list[Any](), list[Loss]()
        units = self.changes(names, stage)
        if stage is None:
            units.update(self._in_new_modules(names))
            losses += self._new_hooks(names, units)
        lacking: set[Item] = set()
        for unit, changes in units.items():
            name = str(names.of(unit.owner, unit.path))
            kept = [change for change in changes if not _is_made_again(change)]
            try:
                if loss := self._why_lost(name, unit, kept, names):
                    losses.append(loss)
                else:
                    with packer.all_or_nothing(unit.is_limited):
                        saved += [(change, _pack(change, packer, names)) for change in kept]
            except Unsaveable as error:
                if unit.is_outside:  # a log, which is saved only if it can be
                    continue
                losses.append(loss := Loss(name, str(error), _cure(name, unit, error)))
            if loss or len(kept) < len(changes):
                lacking.update(change.item for change in changes if change.what == Packed.SET)
        # A flag may say that something has been made. Without the thing, the flag must not come back either.
        for change, _ in saved if lacking and stage is None else ():
            if change.item in lacking and change.value is True:
                name = str(names.of(change.item.owner, change.item.path_of(change.key)))
                losses.append(Loss(name, "may stand for something beside it that is not saved", _MAKE_IN_SETUP))
        withheld = {loss.name for loss in losses}
        top, packed_changes, packed_names = [], [], set()
        for change, packed in saved:
            name = str(names.of(change.item.owner, change.item.path_of(change.key)))
            if name not in withheld:
                top.append(packed)
                packed_changes.append(change)
                packed_names.add(f"{name}[...]" if change.key is WHOLE else name)
                change.item.note(change.key)
        self.changed |= packed_names
        return Found(packer.result(top) if top else None, packed_changes, packed_names, losses)

    def changes(self, names: Names, stage: str | None = None) -> dict[Unit, list[Change]]:
        units: dict[Unit, list[Change]] = {}
        for item in self.baseline.items if stage is None else self.baseline.in_data.get(stage, ()):
            for change in item.changes():
                name = names.of(item.owner, item.path_of(change.key))
                if name is None or self.is_ignored(name) or _has_moved(change) or _is_derived(change, names):
                    continue
                if item.is_variable and self._is_time(change.value):
                    continue
                unit = item.unit_of(change.key)
                if unit.is_read or not (unit.is_outside and self._logs.is_logging(change)):
                    units.setdefault(unit, []).append(change)
        return units

    def _is_time(self, value: Any) -> bool:
        """Whether it was read from a clock during this run."""
        return type(value) is float and any(began <= value <= clock() for clock, began in self._clocks)

    def _why_lost(self, name: str, unit: Unit, changes: list[Change], names: Names) -> Loss | None:
        if not changes:
            return None
        if changes[0].item.is_variable:
            return Loss(name, "is a variable of the script", "Keep it in an attribute of a step or an op")
        for path, kind in unit.hidden:
            if not self.is_ignored(hidden := str(names.of(unit.owner, path))):
                return Loss(name, f"holds a {kind} at {shown(hidden)}, whose state cannot be read", WRAP)
        for change in changes:
            if isinstance(change.value, Sealed):
                return Loss(name, change.value.cause, change.value.cure)
            if change.what == Packed.FILL and isinstance(change.value, marks.UNSAVED):
                return Loss(name, f"has changed in a {type(change.value).__name__}", "Use a deque, a list or a tensor")
            if change.what == Packed.FILL and not (
                kinds.has_contents(thing := change.value) or isinstance(thing, kinds.MUTABLE)
            ):
                cause, stage = f"is an iterator ({type(thing).__name__}), whose place cannot be read", change.item.stage
                return Loss(name, cause, _ITERATOR if stage is None else _ANEW, stage)
            is_child = is_piece(change.item.thing) and isinstance(old := change.item.before.get(change.key), nn.Module)
            if is_child and change.value is not old and id(change.value) in self.baseline.owners:
                return Loss(name, "now refers to another module", "Keep a number or a key that says which is in use")
        if unit.is_outside and not (unit.is_read and all(map(self._logs.is_logging, changes))):
            return Loss(name, "is outside the pipe", _naming(name, unit))
        return None

    def _in_new_modules(self, names: Names) -> dict[Unit, list[Change]]:
        """Nothing is known of what a module that the run has made began with, so all its numbers are saved."""
        units = {}
        for name, owner in names.owners.items():
            if id(owner) not in self.baseline.owners and isinstance(owner, nn.Module) and not self.is_ignored(name):
                item, entries = Entries(owner, owner, ""), kinds.entries_of(owner, kinds.left_out_of(owner))
                plain = {
                    k: v for k, v in entries.items() if type(v) in (int, float, bool, str) or kinds.has_contents(v)
                }
                units[Unit(owner, "")] = [Change(item, Packed.OPTIONAL, key, value) for key, value in plain.items()]
        return units

    def _new_hooks(self, names: Names, units: dict[Unit, list[Change]]) -> Iterable[Loss]:
        """Code that adds a hook when it first runs must do so again after a resume, so its flag is left out."""
        added = {
            name: hooks
            for name, owner in names.owners.items()
            if (before := self.baseline.hooks.get(id(owner))) is not None
            and (hooks := [hook for hook in torch_private.hooks_of(owner) if hook not in before])
        }
        users = [name for name, hooks in added.items() if any(map(_is_users_hook, hooks)) and not self.is_ignored(name)]
        for changes in units.values() if added else ():
            changes[:] = [change for change in changes if not (change.value is True and (users or _is_private(change)))]
        return [
            Loss(name, "has got a hook, which is code", "Register the hook before run(), or in setup()")
            for name in users
        ]


_MAKE_IN_SETUP = "Make that in __init__ or setup(), or list it in run_only"
_ITERATOR = "Give it to Iteration as the data, or keep a list and an index in its place"
_ANEW = "Make it inside the data's function, so that each pass starts it anew"


def _cure(name: str, unit: Unit, error: Unsaveable) -> str:
    if isinstance(error, TooLarge):
        return _naming(name, unit)
    return _ITERATOR if isinstance(error, HoldsIterator) else WRAP


def _naming(name: str, unit: Unit) -> str:
    variable = re.split(r"[./]", shown(name))[0 if unit.is_outside else -1].partition("[")[0].partition("#")[0]
    return f'Name it: Checkpoint(..., also={{"{variable}": {variable if unit.is_outside else "the_object"}}})'


def _is_users_hook(hook: Any) -> bool:
    hook = hook.func if isinstance(hook, functools.partial) else hook
    return walk.is_users(
        hook.__module__ if isinstance(hook, types.FunctionType | types.MethodType) else type(hook).__module__
    )


def _is_private(change: Change) -> bool:
    thing = change.item.thing
    return (
        isinstance(thing, nn.Module) and str(change.key).startswith("_") and not walk.is_users(type(thing).__module__)
    )


def _has_moved(change: Change) -> bool:
    """Whether a plain attribute of a module has become a parameter, a buffer or a child, which are saved as such."""
    thing = change.item.thing
    return change.what == Packed.DELETE and isinstance(thing, nn.Module) and change.key in _registered(thing)


def _is_derived(change: Change, names: Names) -> bool:
    """Whether it follows from something else, as the ``probs`` that a distribution works out when first asked do."""
    if change.what == Packed.FILL:
        return names.is_weight(change.value)
    thing = change.item.thing
    is_lazy = isinstance(getattr(type(thing), str(change.key), None), lazy_property)
    is_flag = type(thing).__module__.startswith("scipy.sparse") and str(change.key).startswith("_has_")
    return is_flag or (is_lazy and change.key not in change.item.before)


def _registered(module: nn.Module) -> set[str]:
    parameters = (name for name, _ in module.named_parameters(recurse=False, remove_duplicate=False))
    return {*parameters, *torch_private.buffers(module), *torch_private.children(module)}


def _is_made_again(change: Change) -> bool:
    """Whether the run has opened a file, a bar or the like, which is no state; or made a module that has none."""
    value = change.value
    if change.what != Packed.SET or type(value) in walk.ATOMS or isinstance(value, walk.CONTAINERS):
        return False
    if isinstance(value, nn.Module):
        return change.item.before.get(change.key) is None and not value.state_dict()
    is_value = kinds.has_contents(value) or kinds.is_owner(value) or hasattr(value, "dtype")
    return kinds.is_machinery(value) and not (is_value or isinstance(value, (torch.dtype, torch.device)))


def _pack(change: Change, packer: Packer, names: Names) -> list[Any]:
    item, what, key, value = change
    was = item.shape if what == Packed.FILL else key in item.before
    if what == Packed.SET and isinstance(item.thing, nn.Module) and key in torch_private.buffers(item.thing):
        what = Packed.BUFFER
    if isinstance(item, Samples) and (order := item.order()):
        was, packed = len(item.first), packer.pack(torch.tensor(order, device="cpu"))
    else:
        packed = packer.contents(value) if what == Packed.FILL else packer.pack(value)
    if isinstance(item, Contents) and pandas_tables.is_table(value):
        was = [bool(now) and now in item.addresses[n : n + 1] for n, now in enumerate(pandas_tables.addresses(value))]
    place = names.of(item.owner), item.path, type(item.thing).__name__, _is_per_rank(item.owner)
    return [*place, what, None if key is WHOLE else key, was, packed]


def _is_per_rank(owner: Any) -> bool:
    return is_piece(owner) and slot_of(owner).accumulates

"""From the changes of a run to a pack, and to words on those that cannot be saved. There is no third case."""

import collections
import math
import operator
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...engine.context.context import running
from ...engine.pieces.slot import is_piece, role_of
from ...state import blobs, hooks, kinds, packages, variables, walk
from ...state.addresses import shown
from ...state.kind_bases import ABSENT, Leaf, Unsaveable, values_of
from ...state.nodes import WHOLE, Change, Node, SaveUnit, Side
from ...state.packing import Packer
from ...support import torch_private
from ...support.tensors import is_dense
from . import owners, start_values
from .change_format import Action, Note, SavedChange, SavedChanges, side_name
from .run_snapshot import RunSnapshot
from .when_changed import WhenChanged, is_flag, is_set_up

_MOST_OF_A_CACHE = 2**20  # bytes. If loading drew random numbers, what it filled is saved up to this size.
_MOST_KNOWN_ITEMS = 100_000  # The items of a longer heap are known only within that heap.
_MAKE_IN_SETUP = "Make that in __init__ or setup(), or list it in run_only"


class Unsaved(NamedTuple):
    """Something that has changed and is not saved."""

    name: str
    cause: str
    cure: str


class Saving:
    """Packs one set of changes.

    Args:
        named: What goes by its name, although the snapshot has no node for it.

    Attributes:
        losses: What cannot be saved.
    """

    def __init__(self, snapshot: RunSnapshot, when: WhenChanged, named: Mapping[str, Any]) -> None:
        self._snapshot, self._when, self._named = snapshot, when, named
        self._addresses = snapshot.addresses(named)
        self.packer = Packer(self._addresses)
        self.losses: list[Unsaved] = []
        self._saved: list[tuple[Change, SavedChange]] = []
        self._left_out: list[Change] = []
        self._built: list[SavedChange] = []

    def add(self, changes: list[Change]) -> None:
        self._choose_heaps(changes)
        weights = {_memory_of(thing) for thing in self._named.values()} if any(map(_is_tensor, changes)) else set()
        units = collections.defaultdict[SaveUnit, list[Change]](list)
        for change in changes:
            if self._is_made_again(change):
                self._left_out.append(change)
            elif self._when.is_filled_by_loading(change):
                self._add_cache(change)
            elif not _is_tensor(change) or _memory_of(change.value) not in weights - {None}:
                units[SaveUnit(change.side.node) if change.side.kind is hooks.HOOKS else change.unit].append(change)
        for unit, own in units.items():
            self._add_unit(unit, own)
        self._leave_out_flags()

    def _choose_heaps(self, changes: list[Change]) -> None:
        """If the run has only shuffled or thinned the samples, their order stands for them."""
        changed = {change.side for change in changes}
        for side in self._snapshot.sides:
            if not side.is_heap or side.has_changed_inside:
                continue
            is_shuffled = side in changed and side.node.holds_samples
            if is_shuffled or (side not in changed and len(side.before) <= _MOST_KNOWN_ITEMS):
                self._addresses.heaps.append(side)

    def _is_made_again(self, change: Change) -> bool:
        if self._when.is_filled_without_chance(change) or self._when.is_left_by_a_cycle(change):
            return True
        is_a_choice = variables.is_module(change.first)
        return change.key is not WHOLE and not is_a_choice and is_set_up(change.value, self._snapshot)

    def _add_cache(self, change: Change) -> None:
        try:
            with self.packer.all_or_nothing(_MOST_OF_A_CACHE):
                saved = self._pack(change)
        except Unsaveable:
            self._left_out.append(change)
        else:
            self._saved.append((change, saved._replace(notes=[*saved.notes, Note.ONCE, Note.OPTIONAL])))

    def _add_unit(self, unit: SaveUnit, changes: list[Change]) -> None:
        is_limited = all(change.side.node.is_limited for change in changes)
        try:
            self._require_readable(unit, changes)
            with self.packer.all_or_nothing(blobs.MOST_BYTES if is_limited else math.inf):
                self._saved += [(change, self._pack(change)) for change in changes]
        except Unsaveable as error:
            self._left_out += changes
            if not self._needs_no_word(unit, changes, error):
                self.losses.append(self._loss(unit, changes, error))

    def _require_readable(self, unit: SaveUnit, changes: list[Change]) -> None:
        for part in unit.unreadable:
            where = shown(str(part.address))
            raise Unsaveable(f"holds a {type(part.thing).__name__} at {where}, whose state cannot be read")
        for change in changes:
            is_child = is_piece(change.side.thing) and isinstance(change.first, nn.Module)
            if is_child and change.value is not change.first and self._snapshot.is_owner(change.value):
                raise Unsaveable("now refers to another module", "Keep a number or a key that says which is in use")

    def _needs_no_word(self, unit: SaveUnit, changes: list[Change], error: Unsaveable) -> bool:
        if unit.is_tool:
            has_iterator = any(isinstance(change.side.kind, kinds.Stream) for change in changes)
            return not has_iterator or self._snapshot.reach.is_large(unit.package)
        if changes[0].side.kind is hooks.HOOKS:  # A library that adds a hook in its first batch does so again.
            is_foreign = not any(map(self._snapshot.reach.is_own, _new_hook_modules(changes[0])))
            return is_foreign and self._when.came_with_a_first_batch(changes[0])
        if owners.has_own_extra_state(unit.node.root.thing):
            return True
        if isinstance(error, blobs.TooLarge):
            return False
        if all(map(self._when.is_by_loading, changes)):
            return True
        logs = [change.side.thing if change.key is WHOLE else change.value for change in changes if _is_a_log(change)]
        return len(logs) == len(changes) and all(map(self._when.has_only_grown, logs)) and any(map(_has_exhibits, logs))

    def _loss(self, unit: SaveUnit, changes: list[Change], error: Unsaveable) -> Unsaved:
        name, first = str(unit.name), changes[0]
        if first.side.kind is hooks.HOOKS:
            return Unsaved(name, "has got a new hook, which is code", "Make it before run(), or in setup()")
        if isinstance(error, blobs.TooLarge):
            word = re.split(r"[./]", shown(name))[-1].partition("[")[0]
            thing = word if unit.node.is_outside and unit.node.holder is None else "the_object"
            return Unsaved(name, error.cause, f'Name it: Checkpoint(..., also={{"{word}": {thing}}})')
        iterators = [change for change in changes if isinstance(change.side.kind, kinds.Stream)]
        if iterators:
            cause = f"is an iterator ({type(iterators[0].value).__name__}), whose place cannot be read"
            return Unsaved(str(iterators[0].name), cause, kinds.ITERATOR_CURE)
        return Unsaved(name, error.cause, error.cure)

    def _leave_out_flags(self) -> None:
        """A flag may say that something has been made. Without that thing, the flag must not come back either."""
        if not self._left_out:
            return
        kept = []
        for change, saved in self._saved:
            beside = next((other for other in self._left_out if self._may_stand_for(change, other)), None)
            if beside is None:
                kept.append((change, saved))
            elif not self._is_sure(change, beside):
                cause = "may stand for something beside it that is not saved"
                self.losses.append(Unsaved(str(change.name), cause, _MAKE_IN_SETUP))
        self._saved = kept

    def _may_stand_for(self, flag: Change, other: Change) -> bool:
        if self._when.is_by_loading(other):
            is_set = isinstance(flag.side.kind, kinds.Set)
            is_near = flag.side.node.nearest_object is other.side.node.nearest_object
            return is_near and self._when.is_by_loading(flag) and (is_set or is_flag(flag.value))
        if flag.value is not True or not self._when.came_together(flag, other):
            return False
        if other.side.kind is hooks.HOOKS:
            bases = {packages.package_of(base.__module__) for base in type(flag.side.thing).__mro__}
            modules = _new_hook_modules(other)
            return any(self._snapshot.reach.is_own(x) or packages.package_of(x) in bases for x in modules)
        return flag.side is other.side

    def _is_sure(self, flag: Change, other: Change) -> bool:
        when = self._when
        is_for_a_hook = other.side.kind is hooks.HOOKS and when.came_with_a_first_batch(flag)
        return flag.unit.is_tool or when.is_by_loading(other) or when.is_left_by_a_cycle(other) or is_for_a_hook

    def _pack(self, change: Change) -> SavedChange:
        side, node = change.side, change.side.node
        notes = []
        if change.key is WHOLE:
            action, began, value = self._whole(change)
            key = None
        else:
            action = Action.DELETE if change.value is ABSENT else Action.SET
            key, began = self.packer.pack(change.key), None
            value = None if change.value is ABSENT else self.packer.pack(change.value)
            notes += self._notes_on_part(change)
            if Note.CONVERTED in notes:
                began = start_values.mark_of(change.first)
        if change.unit.is_tool or _is_a_log(change):
            notes.append(Note.OPTIONAL)
        if is_piece(node.root.thing) and role_of(node.root.thing).accumulates:
            notes.append(Note.PER_RANK)
        address, class_name = str(self._addresses.address(node)), type(node.thing).__name__
        typed = None if Note.CONVERTED in notes else start_values.typed_at_start(change, self._snapshot) or None
        saved = SavedChange(address, class_name, side_name(side), action, key, began, value, [*notes], typed)
        if Note.ONCE in notes or Note.OPTIONAL in notes:
            return saved
        return saved._replace(built_from=self._when.settings_behind(change) or None)

    def _whole(self, change: Change) -> tuple[Action, Any, Any]:
        side = change.side
        if isinstance(side.kind, Leaf):
            contents = side.kind.to_save(side.thing, side.origin)
            return Action.FILL, side.form, self.packer.pack(contents, anew=side.thing)
        if side.kind is hooks.HOOKS:
            return Action.FILL, side.thing.form(), self.packer.pack(change.value)
        if side.node.is_outside and _has_only_grown(change):
            return Action.EXTEND, len(side.before), self.packer.pack(change.value[len(side.before) :])
        return Action.FILL, len(side.before) if _is_reordered(change) else None, self.packer.pack(change.value)

    def _notes_on_part(self, change: Change) -> list[Note]:
        notes, thing = [], change.side.thing
        if change.first is ABSENT:
            notes.append(Note.NEW)
        if isinstance(thing, nn.Module) and change.key in torch_private.buffers(thing):
            notes.append(Note.BUFFER)
        if start_values.is_converted(change):
            notes.append(Note.CONVERTED)
        if self._when.is_made_once(change):
            notes.append(Note.ONCE)
        return notes

    @property
    def changes(self) -> list[Change]:
        """Those that are in the pack."""
        return [change for change, _ in self._saved]

    def add_numbers_of(self, name: str, module: nn.Module) -> None:
        """Nothing is known of how a module that the run has made began, so all its numbers are saved."""
        side = Side(Node(module, name), owners.MODULE_ATTRIBUTES, module, owners.saved_otherwise(module))
        side.node.sides.append(side)
        side.node.unit = SaveUnit(side.node, is_tool=True)
        for key, value in dict(side.parts()).items():
            is_number = type(value) in (int, float, bool, str) or isinstance(kinds.kinds_of(value)[0], Leaf)
            if is_number and not self._snapshot.is_ignored(f"{name}.{key}"):
                self._add_unit(side.node.unit, [Change(side, key, value)])

    def add_new_buffers(self) -> None:
        for change in self._when.new_buffers():
            if change.name is not None:
                node, settings = change.side.node, self._when.settings_behind(change) or None
                place = str(self._addresses.address(node)), type(node.thing).__name__, side_name(change.side)
                key, notes = self.packer.pack(change.key), [str(Note.NEW), str(Note.OPTIONAL)]
                self._built.append(SavedChange(*place, Action.BUILD, key, None, None, notes, built_from=settings))

    def result(self) -> dict[str, Any] | None:
        """None if there is nothing to say."""
        if not self._saved and not self._built:
            return None
        for change, _ in self._saved:
            change.side.note(change.key)
        makers = {change.side.node.nearest_object for change, saved in self._saved if Note.ONCE in saved.notes}
        settings = {str(node.address): start_values.settings_in(node, self._snapshot) for node in makers}
        families = {_family(name) for name in self._addresses.used if name}
        labels = self._snapshot.labels()
        pieces = {name for name in labels if name not in self._snapshot.scopes}
        labels = {name: label for name, label in labels.items() if name in pieces or _family(name) in families}
        changes = [saved for _, saved in self._saved] + self._built
        top = SavedChanges(changes, labels, settings, running.run.stops.epochs)
        return self.packer.result(top)._asdict()


def _family(name: str) -> str:
    return name.partition("#")[0]


def _is_tensor(change: Change) -> bool:
    return isinstance(change.side.kind, kinds.Dense)


def _memory_of(thing: Any) -> Any:
    """The same for a module's tensor in another guise, as the values of a ``state_dict`` are."""
    if type(thing) in (Tensor, nn.Parameter) and is_dense(thing) and thing.numel():
        return thing.device, thing.data_ptr(), thing.nbytes, thing.stride()
    return None


def _has_only_grown(change: Change) -> bool:
    before, now = change.side.before, change.value
    if type(change.side.kind) is not kinds.List or change.key is not WHOLE or change.side.has_changed_inside:
        return False
    return len(now) >= len(before) and all(map(operator.is_, now, before))


def _is_reordered(change: Change) -> bool:
    """Whether it is a list of samples that will be saved as the places of the script's samples."""
    side = change.side
    if not side.node.holds_samples or side.has_changed_inside or not isinstance(side.before, list):
        return False
    first = {id(sample) for sample in side.before if type(sample) not in kinds.ATOMS}
    return not first.isdisjoint(map(id, change.value))


def _is_a_log(change: Change) -> bool:
    """Whether it is a list outside the pipe that has only grown, or a new one in a dict there."""
    is_new_list = change.first is ABSENT and type(change.value) is list and isinstance(change.side.kind, kinds.Dict)
    return change.side.node.is_outside and (is_new_list or _has_only_grown(change))


def _has_exhibits(log: list[Any]) -> bool:
    """Whether it holds objects of libraries, such as figures or pictures, and so is no pool to train with."""
    things = (found.thing for found in walk.search(log, lambda found: walk.is_container(found.thing)))
    classes = {type(thing) for thing in things if not isinstance(thing, nn.Module)}
    plain = (kinds.Object, kinds.Constant, kinds.Compiled)
    return any(packages.is_library(cls.__module__) and isinstance(kinds.kind_of_class(cls), plain) for cls in classes)


def _new_hook_modules(change: Change) -> list[str]:
    first = set(map(id, values_of(change.side.before)))
    return [hooks.module_of(hook) for hook in values_of(change.value) if callable(hook) and id(hook) not in first]

"""Putting saved changes into what the script has made."""

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ...engine.context.context import running
from ...engine.pieces.slot import PieceKind, is_piece, kind_of
from ...state import hooks, kinds
from ...state.addresses import match_twins, shown
from ...state.digest import digest
from ...state.kind_bases import ABSENT, Container, Leaf, Misfit
from ...state.nodes import OUTSIDE, VARIABLE, WHOLE, Change, Node, Side, step_text
from ...state.packing import Pack
from ...state.unpacking import Unpacker
from ...state.variables import GLOBALS
from ...storage.saved_devices import Devices
from ...support import randomness, torch_private
from . import owners, start_values
from .change_format import Action, Note, SavedChange, SavedChanges, side_name
from .run_snapshot import RunSnapshot
from .when_changed import WhenChanged

_CONTAINERS = ("dict", "list", "set", "deque", "OrderedDict", "defaultdict", "Counter")


class LoadPlan:
    """Saved changes, matched to the live objects. Making it changes nothing.

    Args:
        used: The ids of the objects whose values are not the script's. With None, no edits are looked for.

    Attributes:
        misfits: A line for each that contradicts what the script has made.
        edits: A line for each whose first value the script has changed. It is not put back.
        homeless: The names of those that the script has nothing for.
        made_again: The names of those that may follow from an edited setting, and the name of that setting.
        new_buffers: The names of those that the run has registered, and the script has not.
    """

    def __init__(
        self,
        saved: Mapping[str, Any] | None,
        snapshot: RunSnapshot,
        named: Mapping[str, Any],
        devices: Devices,
        used: set[int] | None = None,
        same_ranks: bool = True,
    ) -> None:
        self.misfits: list[str] = []
        self.edits: list[str] = []
        self.homeless: list[str] = []
        self.made_again: dict[str, str] = {}
        self.new_buffers: dict[nn.Module, list[str]] = {}
        self._changes: list[tuple[Change, SavedChange]] = []
        if saved is None:
            return
        self._snapshot, self._devices, self._used = snapshot, devices, used
        self._addresses = snapshot.addresses(named)
        self._unpacker = Unpacker(Pack(**saved), self._addresses, devices)
        self._top = SavedChanges(*self._unpacker.top)
        self._twins = match_twins(self._top.labels, snapshot.labels())
        self._addresses.rename(self._twins)
        self._edited = {} if used is None else self._edited_settings()
        self._begin_anew: set[Any] = set()
        for change in itertools.starmap(SavedChange, self._top.changes):
            if same_ranks or Note.PER_RANK not in change.notes:
                self._add(change)
        self._changes = [x for x in self._changes if self._holder_of(x[0]) not in self._begin_anew]

    def _holder_of(self, change: Change) -> Any:
        return start_values.holder_of(change.side.node, self._snapshot)

    def _add(self, saved: SavedChange) -> None:
        key = WHOLE if saved.key is None else self._unpacker.unpack(saved.key)
        node = self._addresses.node(saved.address)
        side = next((side for side in node.sides if _is_watched(side, saved)), None) if node else None
        name = _name_of(saved, key, node)
        if self._snapshot.is_ignored(name):
            return
        if side is not None and side.kind is hooks.HOOKS and self._has_other_hooks_from_a_run(side, saved):
            return
        try:
            if node is not None:
                _require_fit(node, side, saved)
            if side is None or not _has_a_place(side, key, saved):
                self._note_homeless(name, key, saved)
            elif saved.action != Action.BUILD:
                self._add_to(side, key, saved)
            else:
                self._add_buffer(Change(side, key, None), saved)
        except (Misfit, ValueError) as misfit:
            if Note.OPTIONAL not in saved.notes:
                self.misfits.append(f"{shown(name)}: {misfit}")

    def _add_buffer(self, change: Change, saved: SavedChange) -> None:
        module = change.side.thing
        if isinstance(module, nn.Module) and not owners.is_registered(module, change.key):
            self.new_buffers.setdefault(module, []).append(change.key)
        if (edit := self._edit_behind(change, saved)) is not None:
            self.edits.append(edit)

    def _has_other_hooks_from_a_run(self, side: Side, saved: SavedChange) -> bool:
        """A notebook may bring a module as the run has left it."""
        return self._used is not None and not self._is_fresh(side.node) and side.thing.form() != saved.began

    def _add_to(self, side: Side, key: Any, saved: SavedChange) -> None:
        first = side.first(key)
        if Note.CONVERTED in saved.notes and start_values.mark_of(first) != saved.began:
            if self._is_fresh(side.node):
                return
        value = ABSENT if saved.value is None else self._unpacker.unpack(saved.value)
        change = Change(side, key, value)
        if saved.action == Action.EXTEND:
            change = change._replace(value=[*side.before[: saved.began], *value])  # type: ignore[index]
        elif not self._devices.are_alike and type(value) is torch.Tensor and isinstance(first, torch.Tensor):
            change = change._replace(value=value.to(first.device))
        if (edit := self._edit_of(change, saved)) is not None:
            self.edits.append(edit)
        elif (edit := self._edit_behind(change, saved)) is not None:
            self.edits.append(f"{edit}. To go on, it must begin anew, with the state beside it")
            self._begin_anew.add(self._holder_of(change))  # A place in the old buffer may not be in the new one.
        elif Note.ONCE not in saved.notes or self._still_follows(change, saved):
            self._changes.append((change, saved))

    def _is_fresh(self, node: Node) -> bool:
        return self._used is not None and start_values.is_fresh(self._snapshot, node, self._used)

    def _edit_of(self, change: Change, saved: SavedChange) -> str | None:
        """A line on how the script's first value differs. A script may also bring a value as the run left it."""
        if saved.typed is None or Note.OPTIONAL in saved.notes or not self._is_fresh(change.side.node):
            return None
        now = start_values.typed_at_start(change, self._snapshot)
        way = start_values.edit_between(saved.typed, now)
        if way is None or now == start_values.typed_in(change.value, self._snapshot):
            return None
        return f"{shown(str(change.name))}{way} began as {saved.typed[way]}, and now begins as {now[way]}"

    def _edit_behind(self, change: Change, saved: SavedChange) -> str | None:
        """A line on an edited setting from which the run has built something that it has changed since."""
        if not saved.built_from or self._used is None:
            return None
        now = start_values.settings_in(change.side.node.nearest_object, self._snapshot)
        lengths = str(self._top.epochs), str(running.run.stops.epochs)  # 10 epochs may look like 10 classes.
        for name, then in saved.built_from.items():
            if now.get(name, then) != then and (then, now[name]) != lengths:
                return f"{shown(str(change.name))} was built while {shown(name)} was {then}, which is now {now[name]}"
        return None

    def _still_follows(self, change: Change, saved: SavedChange) -> bool:
        """Whether something that the run has made once is still what the script would make."""
        setting = self._edited.get(change.side.node.nearest_object)
        if setting is None:
            return True
        is_same = _gives_the_same(change)
        if is_same is None and Note.OPTIONAL not in saved.notes:
            self.made_again[str(change.name)] = setting
        return bool(is_same)

    def _edited_settings(self) -> dict[Node, str]:
        """For the objects that have made something once, the name of a setting that differs."""
        found = {}
        for address, then in self._top.settings.items():
            if (node := self._addresses.node(address)) is not None:
                now = start_values.settings_in(node, self._snapshot)
                edited = [name for name in then if now.get(name, then[name]) != then[name]]
                if edited:
                    found[node] = edited[0]
        return found

    def _note_homeless(self, name: str, key: Any, saved: SavedChange) -> None:
        if Note.OPTIONAL in saved.notes:
            return
        pieces = [piece for piece in self._top.labels if shown(piece) == piece]
        piece = next((x for x in pieces if saved.address == x or saved.address.startswith(f"{x}.")), None)
        if piece is None or self._addresses.node(piece) is not None or self._has_heir(saved, piece, key):
            self.homeless.append(name)

    def _has_heir(self, saved: SavedChange, root: str, key: Any) -> bool:
        """Whether a piece that has left the pipe may only have been renamed. Any other is free to go."""
        attribute = saved.address[len(root) + 1 :].replace("[", ".").partition(".")[0] or key
        matched = set(self._twins.values())
        for node in self._snapshot.roots.values():
            if is_piece(node.thing) and node.holder is None and node.key not in matched:
                if kind_of(node.thing) is PieceKind.STEP or attribute in dir(node.thing):
                    return True
        return False

    @property
    def places(self) -> set[tuple[Side, Any]]:
        return {(change.side, change.key) for change, _ in self._changes}

    def register_buffers(self) -> None:
        """Their values come with the state of their modules."""
        for module, names in self.new_buffers.items():
            for name in names:
                vars(module).pop(name, None)
                module.register_buffer(name, None)

    def apply(self, when: WhenChanged) -> None:
        for change, saved in self._changes:
            thing = change.side.thing
            if Note.BUFFER in saved.notes and change.key not in torch_private.buffers(thing):
                vars(thing).pop(change.key, None)
                thing.register_buffer(change.key, change.value, persistent=False)
            else:
                change.side.put(change.key, change.value)
            change.side.note(change.key)
            if Note.ONCE in saved.notes and change.key is not WHOLE:
                when.note_made_once(change)


def _is_watched(side: Side, saved: SavedChange) -> bool:
    return side_name(side) == saved.side and not getattr(side.kind, "is_fixed", False)


def _name_of(saved: SavedChange, key: Any, node: Node | None) -> str:
    is_attribute = saved.side != "main" or saved.class_name not in _CONTAINERS
    if saved.address.startswith(f"{VARIABLE}<"):
        is_watched = node is not None and (key in node.thing.names or node.thing.prefix)
        return str(node.name_of(key)) if node and is_watched else OUTSIDE + key
    if node is not None:
        return str(node.name_of(key, saved.side != "main" or not node.sides or node.sides[0].keys_are_names))
    return saved.address if key in (WHOLE, "") else saved.address + step_text(key, is_attribute)


def _has_a_place(side: Side, key: Any, saved: SavedChange) -> bool:
    if key is WHOLE:
        return True
    if side.kind is GLOBALS and key not in side.thing.names and side.thing.prefix is None:
        return False
    if isinstance(side.before, list) or not (Note.NEW in saved.notes or saved.action == Action.DELETE):
        return side.first(key) is not ABSENT
    return key not in side.left_out


def _require_fit(node: Node, side: Side | None, saved: SavedChange) -> None:
    class_name, main = type(node.thing).__name__, kinds.kinds_of(node.thing)[0]
    if saved.class_name in _CONTAINERS or isinstance(main, (Container, Leaf)):
        if class_name != saved.class_name and not isinstance(node.thing, (nn.Parameter, nn.Module)):
            raise Misfit(f"it was a {saved.class_name}, and is a {class_name} here")
    if side is None or saved.action != Action.FILL or saved.began is None:
        return
    if side.kind is hooks.HOOKS:
        if side.thing.form() != saved.began:
            raise Misfit(f"it began with {saved.began} hooks, and has {side.thing.form()} here")
    elif isinstance(side.kind, Leaf):
        if side.form != saved.began:
            raise Misfit(f"it began with the shape {_as_shape(saved.began)}, and has {_as_shape(side.form)} here")
    elif len(side.before) != saved.began:
        raise Misfit(f"it began as a list of {saved.began} samples, which the run has put in another order")


def _as_shape(form: Any) -> Any:
    return tuple(form) if isinstance(form, list) else form


def _gives_the_same(change: Change) -> bool | None:
    """For a ``cached_property``: whether the saved value is still right. None for all else, which cannot be asked.

    One that draws random numbers does not follow from settings alone, and so stays as it was saved.
    """
    thing, key = change.side.thing, change.key
    prop = getattr(type(thing), key, None) if change.side.keys_are_names and type(key) is str else None
    if not isinstance(prop, functools.cached_property):
        return None
    with randomness.preserved():
        before = randomness.capture()
        try:
            fresh = prop.func(thing)
        except Exception:  # It needs something that only a batch makes.
            return None
        return not randomness.same(before, randomness.capture()) or digest(fresh) == digest(change.value)

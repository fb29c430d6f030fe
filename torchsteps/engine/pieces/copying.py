"""Copying a piece into a pipe: what it was handed stays shared, and what it made for itself is fresh."""

import collections
import copy
import dataclasses
import gc
import math
import types
from difflib import get_close_matches
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from ...integrations import torchmetrics
from ...state import kinds, walk
from ...support import randomness
from ...support.argument_checks import check_choice
from ...support.errors import PipeError
from ...support.modules import is_metric
from .attached_state import own_attributes
from .slot import SLOT, is_piece, label_of, role_of, slot_of

P = TypeVar("P", bound=nn.Module)
_PLACEMENTS = ("shared", "copied")
_HOOKS = [name for name, value in vars(nn.Module()).items() if "hooks" in name and isinstance(value, dict)]


class _Hooks(collections.ChainMap[int, Any]):
    """The hooks of a copy: its own, and those that the pieces it was copied from have at any time."""

    def move_to_end(self, key: int, last: bool = True) -> None:
        self.maps[0].move_to_end(key, last)  # type: ignore[attr-defined]


def placement_of(piece: nn.Module) -> str | None:
    for base in type(piece).__mro__:
        value = getattr(base, "placement", None) if "placement" in vars(base) else ""
        # Anything unlike our two words is an attribute that the user means otherwise.
        if value is None or (isinstance(value, str) and value and _is_meant(value)):
            check_choice(f"{label_of(piece)}.placement", value, (*_PLACEMENTS, None))
            return value
    return None


def _is_meant(word: str) -> bool:
    return word in _PLACEMENTS or bool(get_close_matches(word.lower(), _PLACEMENTS))


def copy_for_pipe(piece: P, after_epoch: bool = False) -> P:
    """The piece that runs in a new pipeline."""
    placement = placement_of(piece)
    return _copy_of(piece, after_epoch) if placement == "copied" or (after_epoch and not placement) else piece


def keep_template(piece: nn.Module) -> None:
    """Call this before a piece gains state. Later copies are then made from the piece as it is now."""
    slot = slot_of(piece)
    if slot.after_epoch is not None and slot.template is None:
        slot.template = _copy_of(piece, slot.after_epoch)


def note_what_is_own(piece: nn.Module) -> None:
    """Call this when ``__init__`` ends: only then can what a piece has made be told from what is set on it later."""
    slot = slot_of(piece)
    slot.initial = tuple((name, vars(piece)[name]) for name in sorted(role_of(piece).run_only) if name in vars(piece))
    for name, value in slot.initial:
        if not isinstance(value, int | float | str | None):
            raise PipeError(
                f"{slot.label} lists {name!r} in run_only, so it is dropped after each run and no copy has it. "
                "Make it in setup(), not in __init__."
            )
    if (attributes := own_attributes(piece)) and placement_of(piece) != "shared":
        slot.made = _helpers_made(piece, attributes)


def _helpers_made(piece: nn.Module, attributes: dict[str, Any]) -> tuple[Any, ...]:
    given = slot_of(piece).given
    handed = set(map(id, given))
    held = list(walk.search(attributes, lambda x: id(x.thing) not in handed and walk.is_helper(x), long=math.inf))
    helpers = [found.thing for found in held if found.entered and _can_be_copied(found.thing)]
    if not helpers:
        return ()
    # What an argument, a global, a closure or a module's hook leads to has another holder, who must keep it.
    functions = [found.thing for found in held if _is_function(found)]
    others = [thing for thing in (*functions, *piece.children()) if not is_piece(thing)]
    shared = {id(found.thing) for found in walk.reachable([given, type(piece), others])}
    return tuple(helper for helper in helpers if id(helper) not in shared)


def _is_function(found: walk.Found) -> bool:
    return callable(found.thing) and not found.entered and not _is_method(found.thing)


def _handed_out(piece: nn.Module) -> set[int]:
    """The piece's helpers that some other object has been given since ``__init__``, as a model is given a hook."""
    slot = slot_of(piece)
    inside = [found.thing for found in walk.search(own_attributes(piece), walk.is_helper, long=math.inf)]
    own = {id(inside), id(slot.made), id(piece), id(vars(piece)), *map(id, inside)}
    own |= {id(vars(thing)) for thing in slot.made if hasattr(thing, "__dict__")}
    holders = [
        holder
        for holder in gc.get_referrers(*slot.made)
        # A variable of the script is only a name for it.
        if id(holder) not in own and not isinstance(holder, (walk.Found, types.FrameType, types.CellType))
        if not (isinstance(holder, dict) and "__builtins__" in holder)
    ]
    taken = [thing for thing in gc.get_referents(*holders) if any(thing is helper for helper in slot.made)]
    return {id(found.thing) for found in walk.search(taken, walk.is_helper, long=math.inf)}


def _is_method(thing: Any) -> bool:
    return isinstance(thing, types.MethodType)


def _can_be_copied(thing: Any) -> bool:
    # A class with a __new__ of its own may be a singleton, or keep state where we cannot see it.
    kind: Any = type(thing)
    is_plain = kind.__new__ in (object.__new__, types.SimpleNamespace.__new__) and not hasattr(kind, "__del__")
    is_container = (isinstance(thing, list) and kind is not list) or (
        isinstance(thing, tuple) and hasattr(kind, "_fields")
    )
    return (is_plain or is_container) and not isinstance(thing, LRScheduler) and not walk.holds_anything_live(thing)


def _copy_of(piece: P, after_epoch: bool) -> P:
    source: P = piece if slot_of(piece).template is None else slot_of(piece).template
    if slot_of(piece).made and slot_of(piece).after_epoch is None:
        shared = _handed_out(piece)
        slot_of(piece).made = tuple(helper for helper in slot_of(piece).made if id(helper) not in shared)
    new = object.__new__(type(piece))
    copier, state = _Copier(source, new, after_epoch), source.__getstate__()  # type: ignore[no-untyped-call]
    slot = vars(new)[SLOT] = state.pop(SLOT)
    for name, value in state.items():
        if name in _HOOKS:
            inherited = vars(piece)[name]
            vars(new)[name] = _Hooks(collections.OrderedDict(), *getattr(inherited, "maps", [inherited]))
        else:
            vars(new)[name] = copier.copy(value)
    for name, buffer in list(new.named_buffers(recurse=False, remove_duplicate=False)):
        if id(buffer) in copier.given:
            setattr(new, name, _fresh(buffer))
    slot.made, slot.run_state = tuple(map(copier.copy, slot.made)), None
    slot.after_epoch = None if slot.role.arranges else after_epoch
    type(new).after_copy(new)  # type: ignore[attr-defined]
    return new


def _fresh(tensor: Tensor) -> Tensor:
    return tensor if tensor.requires_grad or isinstance(tensor, nn.Parameter) else tensor.clone()


class _Copier:
    def __init__(self, source: nn.Module, new: nn.Module, after_epoch: bool) -> None:
        self.source, self.after_epoch = source, after_epoch
        self.given, self.made = set(map(id, slot_of(source).given)), set(map(id, slot_of(source).made))
        self.memo: dict[int, tuple[Any, Any]] = {id(source): (source, new)}

    def copy(self, value: Any) -> Any:
        if type(value) in kinds.ATOMS:
            return value
        if id(value) not in self.memo:
            self.memo[id(value)] = value, self._copy(value)
        return self.memo[id(value)][1]

    def _copy(self, value: Any) -> Any:
        if is_piece(value):
            return copy_for_pipe(value, self.after_epoch)
        if is_metric(value):
            return _fresh_metric(value)
        if id(value) in self.given:
            return value
        if isinstance(value, Tensor):
            return _fresh(value)
        if type(value) in (list, tuple):
            return type(value)(map(self.copy, value))
        if type(value) is dict:
            return {self._key(key): self.copy(item) for key, item in value.items()}
        return set(map(self._key, value)) if type(value) is set else self._copy_object(value)

    def _copy_object(self, value: Any) -> Any:
        if _is_method(value):
            is_own = id(value.__self__) in self.made or value.__self__ is self.source
            return types.MethodType(value.__func__, self.copy(value.__self__)) if is_own else value
        is_record = dataclasses.is_dataclass(value) and type(value).__new__ is object.__new__
        is_holder = isinstance(value, (dict, collections.deque)) or type(value) in (nn.ModuleList, nn.ModuleDict)
        if id(value) in self.made or is_holder or (is_record and not isinstance(value, nn.Module)):
            return self._with_copied_parts(value)
        if randomness.is_generator(value):
            return copy.deepcopy(value)
        is_flat = isinstance(kinds.kinds_of(value)[0], (kinds.Set, kinds.Buffer)) or type(value).__name__ == "ndarray"
        return copy.copy(value) if is_flat else value

    def _key(self, key: Any) -> Any:
        return self.copy(key) if id(key) in self.made else key

    def _with_copied_parts(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple.__new__(type(value), map(self.copy, value))
        kind: Any = type(value)
        new: Any = copy.copy(value) if isinstance(value, walk.CONTAINERS) else kind.__new__(kind)
        self.memo[id(value)] = value, new  # Its parts may lead back to it.
        if isinstance(value, dict):
            kinds.DICT.fill(new, {self._key(key): self.copy(item) for key, item in value.items()})
        elif isinstance(value, (list, collections.deque)):
            for number, item in enumerate(value):
                new[number] = self.copy(item)
        for name, item in kinds.attributes(value).items():
            object.__setattr__(new, name, self.copy(item))
        return new


def _fresh_metric(metric: Any) -> Any:
    # Shared networks, and shortcuts for what deepcopy is slow at.
    known: dict[int, Any] = {id(parameter): parameter for parameter in metric.parameters()}
    defaults = torchmetrics.defaults(metric) if is_metric(metric, ("Metric",)) else {}
    for item in (*vars(metric).values(), *defaults.values()):
        if type(item) is Tensor or (isinstance(item, (dict, set)) and not item):
            known[id(item)] = item.detach().clone() if isinstance(item, Tensor) else item.copy()
    new = copy.deepcopy(metric, known)
    new.reset()
    return new

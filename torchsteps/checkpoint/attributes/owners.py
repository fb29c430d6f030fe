"""The things that have a name of their own in a checkpoint, and which of their attributes are saved in another way."""

import types
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from ...engine.pieces.inventory import Inventory, free_name
from ...engine.pieces.slot import SLOT, is_piece, role_of
from ...integrations import accelerate_loaders
from ...integrations.state_dicts import MODULES_WITH_WHOLE_STATE_DICTS
from ...state import kinds, packages, walk
from ...state.kind_bases import ABSENT
from ...state.nodes import OF_A_WRAPPER
from ...support import torch_private
from ...support.modules import is_metric, is_optimizer, plain_namer, unwrap

# The private attributes of these classes are in a state_dict, or left out of it on purpose.
_MANAGED = ("torchsteps.", "torch.", *MODULES_WITH_WHOLE_STATE_DICTS)
_OF_EVERY_MODULE = frozenset({*vars(nn.Module()), SLOT, torch_private.COMPILED_CALL})
_OF_EVERY_OPTIMIZER = frozenset({"state", "param_groups", "defaults", "step", "zero_grad", torch_private.STEPPED})


def owners_of(inventory: Inventory) -> dict[str, Any]:
    """All that has a name of its own, with each part of each module."""
    owners: dict[int, tuple[str, Any]] = {}
    for name, thing in inventory.owners().items():
        for own_name, part in with_parts(name, thing).items():
            owners.setdefault(id(part), (own_name, part))
    return dict(owners.values())


def with_parts(name: str, thing: Any) -> dict[str, Any]:
    if not isinstance(thing, nn.Module) or is_piece(thing):
        return {name: thing}
    rename = plain_namer(thing)
    found: dict[str, Any] = {}
    for path, part in thing.named_modules():
        plain = f"{name}.{rename(f'{path}.')}".rstrip(".")
        if torch_private.is_activation_wrapper(part):  # An attribute that is set on it does not reach its layer.
            found[free_name(plain + OF_A_WRAPPER, found)] = part
        elif unwrap(part) is part:
            found[plain] = part
    return found


def has_state_dict(thing: Any) -> bool:
    return packages.keeps_its_own_state(type(thing)) and not accelerate_loaders.lacks_state(thing)


def is_owner(thing: Any) -> bool:
    cls = type(thing)
    return has_state_dict(thing) and not issubclass(cls, (*walk.DATA, *walk.CONTAINERS))


def sort_of(thing: Any) -> str | None:
    """What a module or an optimizer must be for a resume to fit. A lazy module changes its class by itself."""
    is_settled = is_owner(thing) and not packages.defines(type(thing), "has_uninitialized_params")
    return type(thing).__name__ if is_settled else None


def is_scheduler(thing: Any) -> bool:
    return "optimizer" in kinds.attributes(thing) and hasattr(thing, "step") and not packages.is_ours(thing)


def is_taken_at_its_word(owner: Any) -> bool:
    """Whether its ``state_dict`` counts as all of its state. Those of torch's classes are known to leave some out."""
    return not (isinstance(owner, nn.Module) or is_optimizer(owner) or is_scheduler(owner))


def has_own_extra_state(thing: Any) -> bool:
    """Whether the user saves some of a module's attributes in a way of their own."""
    getter = getattr(type(thing), "get_extra_state", None) if isinstance(thing, nn.Module) else None
    return getter is not None and not packages.is_given(getter.__module__)


def saved_otherwise(thing: Any) -> frozenset[str]:
    """The names of the attributes that something else looks after."""
    cls: Any = type(thing)
    names: frozenset[str] = _saved_otherwise_in_class(cls)
    if is_piece(thing):
        return names | role_of(thing).run_only
    if issubclass(cls, nn.Module) and is_metric(thing, ("Metric",)):
        return names | {*thing.metric_state}
    if issubclass(cls, DataLoader):
        workers = {torch_private.RUNNING_WORKERS}
        return names | workers if walk.keeps_its_pass(thing) else names - workers
    if has_state_dict(thing) and is_scheduler(thing) and isinstance(state := thing.state_dict(), dict):
        return names | {*state, *(f"_{key}" for key in state)}
    return names


@packages.by_class
def _saved_otherwise_in_class(cls: type) -> frozenset[str]:
    names = set[str]()
    if issubclass(cls, nn.Module):
        names |= _OF_EVERY_MODULE
    if issubclass(cls, Optimizer):
        names |= _OF_EVERY_OPTIMIZER
    for base in cls.__mro__:
        if base is not nn.Module and f"{base.__module__}.".startswith(_MANAGED):
            names |= _private_names(base)
    return frozenset(names)


@packages.by_class
def _private_names(cls: type) -> set[str]:
    """Those that the methods of a class use, and all that its extra state is made of."""
    names: set[str] = set()
    for method_name, method in vars(cls).items():
        if isinstance(method, types.FunctionType):
            used = getattr(method, "__wrapped__", method).__code__.co_names
            is_extra_state = method_name in ("get_extra_state", "set_extra_state")
            names.update(name for name in used if name.startswith("_") or is_extra_state)
    return names


class ModuleAttributes(kinds.Object):
    """With the buffers that no ``state_dict`` holds, and the children of a piece."""

    def parts(self, thing: Any) -> dict[str, Any]:
        parts = dict(vars(thing))
        if passing := torch_private.unsaved_buffers(thing):
            parts.update({name: item for name, item in torch_private.buffers(thing).items() if name in passing})
        if is_piece(thing):
            parts.update(torch_private.children(thing))
        return parts

    def put(self, thing: Any, key: Any, part: Any) -> None:
        is_registered = key in torch_private.buffers(thing) or key in torch_private.children(thing)
        if part is ABSENT and is_registered:
            nn.Module.__delattr__(thing, key)
        elif is_registered or (isinstance(part, nn.Module) and is_piece(thing)):
            nn.Module.__setattr__(thing, key, part)
        else:
            super().put(thing, key, part)


def is_registered(module: nn.Module, name: str) -> bool:
    """Whether it is a parameter, a buffer or a child, and saved as such."""
    parameters = dict(module.named_parameters(recurse=False, remove_duplicate=False))
    return name in parameters or name in torch_private.buffers(module) or name in torch_private.children(module)


MODULE_ATTRIBUTES = ModuleAttributes()

"""What a piece holds beyond what ``nn.Module`` saves: optimizers, metric states, buffers that start as None."""

import copy
from collections.abc import Iterable, Mapping, Sized
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...integrations import torchmetrics
from ...state import kinds, packages, walk
from ...support import torch_private
from ...support.modules import is_metric, load_state, state_of
from ..protocols import EXTRA_STATE, METRIC_STATES
from .slot import SLOT, is_piece, role_of, slot_of

_MODULE_ATTRIBUTES = frozenset(vars(nn.Module())) | {SLOT}


class Held(NamedTuple):
    name: str
    item: Any
    is_in_helper: bool  # Only a helper object leads to it, which may refer to all the things of a script.


def own_attributes(piece: nn.Module) -> dict[str, Any]:
    """Those in which something may be held: not nn.Module's, nor those of one run, nor numbers and strings."""
    attributes, passing = vars(piece), role_of(piece).run_only
    own = {name: value for name, value in attributes.items() if name not in _MODULE_ATTRIBUTES and name not in passing}
    return {name: value for name, value in own.items() if type(value) not in kinds.ATOMS}


def stateful_attributes(piece: nn.Module) -> list[Held]:
    """Everything with a ``state_dict`` that the piece holds: as a child, or in containers and helper objects."""
    passing, in_helpers = role_of(piece).run_only, slot_of(piece).in_helpers
    children = {name: child for name, child in torch_private.children(piece).items() if child is not None}
    held = [Held(name, child, name in in_helpers) for name, child in children.items() if name not in passing]
    seen, attributes = {id(item) for _, item, _ in held}, own_attributes(piece)
    if not attributes:
        return held
    for found in walk.search(attributes, _is_holder):
        if not found.entered and id(found.thing) not in seen and _is_stateful(found):
            seen.add(id(found.thing))
            held.append(Held(found.name(), found.thing, found.is_in_helper))
    return held


def _is_holder(found: walk.Found) -> bool:
    return walk.is_helper(found) and not _is_stateful(found)


def _is_stateful(found: walk.Found) -> bool:
    thing, cls = found.thing, type(found.thing)
    if issubclass(cls, (*walk.CONTAINERS, type)):
        return False
    has_methods = packages.defines(cls, "state_dict", "load_state_dict")
    if found.is_in_helper:
        # A helper may refer to the pipe itself, and asking data for its state may start to read it.
        return has_methods and not packages.is_ours(thing) and not _is_data(cls)
    if has_methods:
        return True
    # A wrapper may pass them on. Asking any other object could set off a lazy import.
    parts = kinds.attributes(thing)
    is_wrapper = "state_dict" in parts or any(packages.defines(type(part), "state_dict") for part in parts.values())
    return is_wrapper and hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


def _is_data(cls: type) -> bool:
    return issubclass(cls, walk.DATA) or (issubclass(cls, Iterable) and not issubclass(cls, (Sized, nn.Module)))


def _metrics(module: nn.Module) -> dict[str, Any]:
    return {name: metric for name, metric in module.named_modules() if is_metric(metric, ("Metric",))}


def metric_states(module: nn.Module) -> dict[str, Any]:
    """The running states of all torchmetrics in a module, which its ``state_dict`` leaves out."""
    states = {}
    for name, metric in _metrics(module).items():
        state = {key: list(value) if isinstance(value, list) else value for key, value in metric.metric_state.items()}
        states[name] = torchmetrics.MetricState(metric.update_count, state)._asdict()
    return states


def load_metric_states(module: nn.Module, states: Mapping[str, Any]) -> None:
    for name, metric in _metrics(module).items():
        if name in states:
            saved = torchmetrics.MetricState(**states[name])
            metric.reset()
            torchmetrics.set_update_count(metric, saved.updates)
            for key, value in copy.deepcopy(saved.state).items():
                setattr(metric, key, _moved(value, metric.device))


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, list):
        return [_moved(item, device) for item in value]
    return value.to(device) if isinstance(value, Tensor) else value


def _plain_children(piece: nn.Module) -> nn.Module:
    return nn.ModuleList(child for child in piece.children() if not is_piece(child))


def _unregistered(piece: nn.Module) -> list[Held]:
    return [held for held in stateful_attributes(piece) if held.name not in torch_private.children(piece)]


def unregistered_state(piece: nn.Module) -> dict[str, Any]:
    """The entries that a piece adds to its ``state_dict``."""
    state = {name: state_of(item) for name, item, _ in _unregistered(piece)}
    if metrics := metric_states(_plain_children(piece)):
        state[METRIC_STATES] = metrics
    return state


def load_unregistered_state(piece: nn.Module, state: dict[str, Any], prefix: str) -> list[str]:
    """Load those entries and take them out of ``state``. Returns the keys that it lacks."""
    missing = []
    for name in slot_of(piece).in_helpers:  # What is in a helper object may be missing, and then stays as it is.
        for key, value in getattr(piece, name).state_dict(prefix=f"{prefix}{name}.").items():
            state.setdefault(key, value)
    for name, item, is_in_helper in _unregistered(piece):
        if prefix + name in state:
            # An optimizer would keep the very tensors that it is given.
            load_state(item, copy.deepcopy(state.pop(prefix + name)))
        elif not is_in_helper:
            missing.append(prefix + name)
    load_metric_states(_plain_children(piece), state.pop(prefix + METRIC_STATES, {}))
    fit_buffers(piece, {name: state.get(prefix + name) for name in torch_private.buffers(piece)})
    return missing


def fit_buffers(module: nn.Module, saved: Mapping[str, Any], device: torch.device | None = None) -> None:
    """Give the module's buffers the saved shapes, for they may start as None, grow, or be None again."""
    began_as_none = slot_of(module).began_as_none if is_piece(module) else ()
    for name, buffer in list(torch_private.buffers(module).items()):
        value = saved.get(name)
        if name in torch_private.unsaved_buffers(module):
            continue
        if value is None:
            if name in began_as_none:
                setattr(module, name, None)
        elif buffer is None or (name in began_as_none and buffer.dtype != value.dtype):
            setattr(module, name, torch.empty_like(value, device=device))
        elif buffer.shape != value.shape:
            setattr(module, name, torch.empty_like(value, dtype=buffer.dtype, device=buffer.device))


def _own_tensors(piece: nn.Module) -> dict[str, Tensor]:
    left_out = {*torch_private.unsaved_buffers(piece), *role_of(piece).run_only}
    found = (*piece.named_parameters("", False, False), *piece.named_buffers("", False, False))
    return {name: tensor.detach() for name, tensor in found if name not in left_out}


def has_extra_state(piece: nn.Module) -> bool:
    return type(piece).get_extra_state is not nn.Module.get_extra_state


def own_state(piece: nn.Module) -> dict[str, Any]:
    """The piece's parameters, buffers and extra state, without those of its children."""
    return _own_tensors(piece) | ({EXTRA_STATE: piece.get_extra_state()} if has_extra_state(piece) else {})


def own_misfits(piece: nn.Module, state: dict[str, Any]) -> list[str]:
    """Why what :func:`own_state` gave does not fit. Buffers take any shape."""
    own, found = dict(piece.named_parameters("", False, False)), []
    for name, tensor in own.items():
        if name in state and state[name].shape != tensor.shape:
            found.append(f"size mismatch for {name}: it was {tuple(state[name].shape)}, and is {tuple(tensor.shape)}")
    found += [f"{name} is not in the checkpoint" for name in own.keys() - state.keys() - role_of(piece).run_only]
    known = {*own, *torch_private.buffers(piece), EXTRA_STATE}
    return found + [f"{name} is only in the checkpoint" for name in state if name not in known]


def load_own_state(piece: nn.Module, state: dict[str, Any], device: torch.device | None = None) -> None:
    """Load whatever fits of what :func:`own_state` gave."""
    fit_buffers(piece, state, device)
    for name, tensor in _own_tensors(piece).items():
        if name in state and state[name].shape == tensor.shape:
            tensor.copy_(state[name])
    if EXTRA_STATE in state and type(piece).set_extra_state is not nn.Module.set_extra_state:
        piece.set_extra_state(state[EXTRA_STATE])

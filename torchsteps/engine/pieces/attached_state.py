"""What a piece holds beyond what ``nn.Module`` saves: optimizers, metric states, buffers that start as None."""

import copy
from collections.abc import Iterable, Mapping, Sized
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...state import walk
from ...support import keys, torch_private
from ...support.modules import is_metric
from .slot import SLOT, is_piece, slot_of

_MODULE_ATTRIBUTES = frozenset(vars(nn.Module())) | {SLOT}


class Held(NamedTuple):
    name: str
    item: Any
    is_near: bool  # see search.Found


def own_attributes(piece: nn.Module) -> dict[str, Any]:
    """Those in which something may be held: not nn.Module's, nor those of one run, nor numbers and strings."""
    attributes, passing = vars(piece), slot_of(piece).run_only
    own = {name: value for name, value in attributes.items() if name not in _MODULE_ATTRIBUTES and name not in passing}
    return {name: value for name, value in own.items() if type(value) not in walk.ATOMS}


def stateful_attributes(piece: nn.Module) -> list[Held]:
    """Everything with a ``state_dict`` that the piece holds: as a child, or in containers and helper objects."""
    passing, distant = slot_of(piece).run_only, slot_of(piece).distant
    children = {name: child for name, child in torch_private.children(piece).items() if child is not None}
    held = [Held(name, child, name not in distant) for name, child in children.items() if name not in passing]
    seen, attributes = {id(item) for _, item, _ in held}, own_attributes(piece)
    for found in walk.search(attributes, _is_holder) if attributes else ():
        if not found.entered and id(found.thing) not in seen and _is_stateful(found):
            seen.add(id(found.thing))
            held.append(Held(found.name(), found.thing, found.is_near))
    return held


def _is_holder(found: walk.Found) -> bool:
    return walk.is_helper(found) and not _is_stateful(found)


def _is_stateful(found: walk.Found) -> bool:
    thing = found.thing
    if isinstance(thing, (*walk.CONTAINERS, type)):
        return False
    if found.is_in_helper:
        # A helper may refer to the pipe itself, and asking data for its state may start to read it.
        if walk.is_ours(thing) or _is_data(thing):
            return False
        thing = type(thing)
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


def _is_data(thing: Any) -> bool:
    return isinstance(thing, walk.DATA) or (isinstance(thing, Iterable) and not isinstance(thing, (Sized, nn.Module)))


def _metrics(module: nn.Module) -> dict[str, Any]:
    return {name: metric for name, metric in module.named_modules() if is_metric(metric, ("Metric",))}


def metric_states(module: nn.Module) -> dict[str, Any]:
    """The running states of all torchmetrics in a module, which its ``state_dict`` leaves out."""
    return {
        name: keys.TORCHMETRIC.pack(metric.update_count, {k: copy.copy(v) for k, v in metric.metric_state.items()})
        for name, metric in _metrics(module).items()
    }


def load_metric_states(module: nn.Module, states: Mapping[str, Any]) -> None:
    for name, metric in _metrics(module).items():
        if name in states:
            metric.reset()
            metric._update_count, state = keys.TORCHMETRIC.unpack(states[name])
            for key, value in copy.deepcopy(state).items():
                moved = [item.to(metric.device) if isinstance(item, Tensor) else item for item in _listed(value)]
                setattr(metric, key, moved if isinstance(value, list) else moved[0])


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _plain_children(piece: nn.Module) -> nn.Module:
    return nn.ModuleList(child for child in piece.children() if not is_piece(child))


def _unregistered(piece: nn.Module) -> list[Held]:
    return [held for held in stateful_attributes(piece) if held.name not in torch_private.children(piece)]


def unregistered_state(piece: nn.Module) -> dict[str, Any]:
    """The entries that a piece adds to its ``state_dict``."""
    state = {name: item.state_dict() for name, item, _ in _unregistered(piece)}
    if metrics := metric_states(_plain_children(piece)):
        state[keys.METRIC_STATES] = metrics
    return state


def load_unregistered_state(piece: nn.Module, state: dict[str, Any], prefix: str) -> list[str]:
    """Load those entries and take them out of ``state``. Returns the keys that it lacks."""
    missing = []
    for name in slot_of(piece).distant:  # State from an early release lacks what is distant.
        for key, value in getattr(piece, name).state_dict(prefix=f"{prefix}{name}.").items():
            state.setdefault(key, value)
    for name, item, is_near in _unregistered(piece):
        if prefix + name in state:
            # An optimizer would keep the very tensors that it is given.
            item.load_state_dict(copy.deepcopy(state.pop(prefix + name)))
        elif is_near:
            missing.append(prefix + name)
    load_metric_states(_plain_children(piece), state.pop(prefix + keys.METRIC_STATES, {}))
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
    left_out = {*torch_private.unsaved_buffers(piece), *slot_of(piece).run_only}
    found = (*piece.named_parameters("", False, False), *piece.named_buffers("", False, False))
    return {name: tensor.detach() for name, tensor in found if name not in left_out}


def has_extra_state(piece: nn.Module) -> bool:
    return type(piece).get_extra_state is not nn.Module.get_extra_state


def own_state(piece: nn.Module) -> dict[str, Any]:
    """The piece's parameters, buffers and extra state, without those of its children."""
    return _own_tensors(piece) | ({keys.EXTRA_STATE: piece.get_extra_state()} if has_extra_state(piece) else {})


def own_misfits(piece: nn.Module, state: dict[str, Any]) -> list[str]:
    """Why what :func:`own_state` gave does not fit. Buffers take any shape."""
    own, found = dict(piece.named_parameters("", False, False)), []
    for name, tensor in own.items():
        if name in state and state[name].shape != tensor.shape:
            found.append(f"size mismatch for {name}: it was {tuple(state[name].shape)}, and is {tuple(tensor.shape)}")
    found += [f"{name} is not in the checkpoint" for name in own.keys() - state.keys() - slot_of(piece).run_only]
    known = {*own, *torch_private.buffers(piece), keys.EXTRA_STATE}
    return found + [f"{name} is only in the checkpoint" for name in state if name not in known]


def load_own_state(piece: nn.Module, state: dict[str, Any], device: torch.device | None = None) -> None:
    """Load whatever fits of what :func:`own_state` gave."""
    fit_buffers(piece, state, device)
    for name, tensor in _own_tensors(piece).items():
        if name in state and state[name].shape == tensor.shape:
            tensor.copy_(state[name])
    if keys.EXTRA_STATE in state and type(piece).set_extra_state is not nn.Module.set_extra_state:
        piece.set_extra_state(state[keys.EXTRA_STATE])

"""What a piece holds beyond what ``nn.Module`` saves: optimizers, metric states, buffers that start as None."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...base.modules import is_metric

_MODULE_ATTRIBUTES = frozenset(vars(nn.Module())) | {"_given", "_template", "_state"}
_METRICS = "_metric_states"
_LONGEST = 1000  # a longer container is data, and is not searched


def _stateful(name: str, value: Any, depth: int = 2) -> Iterator[tuple[str, Any]]:
    if isinstance(value, (list, tuple, dict)):
        if depth and len(value) <= _LONGEST:
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from _stateful(f"{name}/{key}", item, depth - 1)
    elif not isinstance(value, type) and all(hasattr(value, method) for method in ("state_dict", "load_state_dict")):
        yield name, value


def held(piece: nn.Module) -> dict[str, Any]:
    """Everything with a ``state_dict`` that the piece holds: child modules, attributes, and those in containers."""
    found = {name: module for name, module in piece._modules.items() if module is not None}
    for attribute, value in vars(piece).items():
        if attribute not in _MODULE_ATTRIBUTES and attribute not in getattr(piece, "_transient", ()):
            for name, item in _stateful(attribute, value):
                if not any(item is other for other in found.values()):
                    found[name] = item
    return found


def _metrics(module: nn.Module) -> dict[str, Any]:
    return {name: metric for name, metric in module.named_modules() if is_metric(metric, ("Metric",))}


def metric_states(module: nn.Module) -> dict[str, Any]:
    """The running states of all torchmetrics in a module, which its ``state_dict`` leaves out."""
    return {
        name: {"updates": metric.update_count, "state": {k: copy.copy(v) for k, v in metric.metric_state.items()}}
        for name, metric in _metrics(module).items()
    }


def load_metric_states(module: nn.Module, states: Mapping[str, Any]) -> None:
    for name, metric in _metrics(module).items():
        if name in states:
            metric.reset()
            metric._update_count = states[name]["updates"]
            for key, value in copy.deepcopy(states[name]["state"]).items():
                moved = [item.to(metric.device) if isinstance(item, Tensor) else item for item in _listed(value)]
                setattr(metric, key, moved if isinstance(value, list) else moved[0])


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _plain_children(piece: nn.Module) -> nn.Module:
    return nn.ModuleList(child for child in piece.children() if not hasattr(child, "between_batches"))


def _unregistered(piece: nn.Module) -> dict[str, Any]:
    return {name: item for name, item in held(piece).items() if name not in piece._modules}


def unregistered_state(piece: nn.Module) -> dict[str, Any]:
    """The entries that a piece adds to its ``state_dict``."""
    state = {name: item.state_dict() for name, item in _unregistered(piece).items()}
    if metrics := metric_states(_plain_children(piece)):
        state[_METRICS] = metrics
    return state


def load_unregistered_state(piece: nn.Module, state: dict[str, Any], prefix: str, missing: list[str]) -> None:
    """Load those entries and take them out of ``state``."""
    for name, item in _unregistered(piece).items():
        if prefix + name in state:
            # An optimizer would keep the very tensors that it is given.
            item.load_state_dict(copy.deepcopy(state.pop(prefix + name)))
        else:
            missing.append(prefix + name)
    load_metric_states(_plain_children(piece), state.pop(prefix + _METRICS, {}))
    fit_buffers(piece, {name: state.get(prefix + name) for name in piece._buffers})


def fit_buffers(piece: nn.Module, saved: Mapping[str, Any], device: torch.device | None = None) -> None:
    """Give the piece's buffers the saved shapes, for they may start as None, grow, or be None again."""
    for name, buffer in piece._buffers.items():
        value = saved.get(name)
        if name in piece._non_persistent_buffers_set:
            continue
        if value is None:
            if name in getattr(piece, "_began_as_none", ()):
                piece._buffers[name] = None
        elif buffer is None or (name in getattr(piece, "_began_as_none", ()) and buffer.dtype != value.dtype):
            piece._buffers[name] = torch.empty_like(value, device=device)
        elif buffer.shape != value.shape:
            piece._buffers[name] = buffer.new_empty(value.shape)


def own_state(piece: nn.Module) -> dict[str, Any]:
    """The piece's parameters, buffers and extra state, without those of its children."""
    state: dict[str, Any] = {}
    nn.Module._save_to_state_dict(piece, state, "", False)  # type: ignore[no-untyped-call]
    return state


def load_own_state(piece: nn.Module, state: dict[str, Any], device: torch.device | None = None) -> list[str]:
    """Load what :func:`own_state` gave. Returns what did not fit."""
    fit_buffers(piece, state, device)
    errors: list[str] = []
    nn.Module._load_from_state_dict(piece, dict(state), "", {}, False, [], [], errors)
    return errors

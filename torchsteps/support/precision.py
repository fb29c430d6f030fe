"""Giving outputs in 16 bits the precision that metrics need."""

from typing import Any

import torch
from torch import Tensor, nn

from .containers import map_leaves, rebuild

WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.complex32: torch.complex64}


def widened(value: Any) -> Any:
    """``value`` with its 16-bit tensors in float32. If it has none, it is returned itself."""
    if type(value) is Tensor:
        return _widened_leaf(value) if value.dtype in WIDER else value
    if type(value) is tuple:  # The usual arguments, in few calls.
        for item in value:
            if type(item) is not Tensor or item.dtype in WIDER:
                break
        else:
            return value
    has_changed = False

    def widen(leaf: Any) -> Any:
        nonlocal has_changed
        wide = _widened_leaf(leaf)
        has_changed |= wide is not leaf
        return wide

    result = map_leaves(widen, value)
    return result if has_changed else value


def works_in_16_bits(module: nn.Module) -> bool:
    """Whether it has such weights, and so needs such inputs."""
    return any(map(_is_narrow, module.parameters()))


def _is_narrow(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in WIDER


def _widened_leaf(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to(WIDER[value.dtype]) if value.dtype in WIDER else value
    if isinstance(value, nn.utils.rnn.PackedSequence):
        return value.float() if _is_narrow(value.data) else value
    if isinstance(value, (nn.Module, type)) or not hasattr(value, "__dict__"):
        return value
    wide = {name: _widened_leaf(item) for name, item in vars(value).items() if _is_narrow(item)}
    return rebuild(value, wide) if wide else value

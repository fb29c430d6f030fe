"""What it takes to fill a module that was made on the meta device."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..support import torch_private
from ..support.tensors import is_dense, is_sharded, local
from .module_structure import plain_layers

_MOST_BYTES = 2**22  # A larger one, such as the mask for a long sequence, would slow each save down.


def derived_buffers(module: nn.Module) -> dict[str, Tensor]:
    """Those that its constructor computes and its ``state_dict`` leaves out, such as a rotary embedding's rates."""
    found = {key: buffer for key, buffer in _unsaved(module) if is_dense(buffer) and type(buffer) is Tensor}
    return {key: buffer for key, buffer in found.items() if buffer.nbytes <= _MOST_BYTES}


def _unsaved(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for prefix, layer in plain_layers(module):
        for name, buffer in torch_private.buffers(layer).items():
            if buffer is not None and name in torch_private.unsaved_buffers(layer):
                yield prefix + name, buffer


def is_unloaded(module: nn.Module) -> bool:
    return any(local(tensor.detach()).is_meta for tensor in _tensors(module))


def _tensors(module: nn.Module) -> list[Tensor]:
    return [tensor for tensor in (*module.parameters(), *module.buffers()) if not nn.parameter.is_lazy(tensor)]


def misfits(module: nn.Module, derived: Mapping[str, Tensor]) -> list[str]:
    """A line for each tensor on the meta device whose values the checkpoint does not have."""
    lacking = [key for key, x in _unsaved(module) if x.is_meta and getattr(derived.get(key), "shape", None) != x.shape]
    for prefix, layer in plain_layers(module):
        lacking += [prefix + name for name, value in vars(layer).items() if isinstance(value, Tensor) and value.is_meta]
    return [f"{key} is on the meta device, and no checkpoint holds it: make it on a real device" for key in lacking]


def give_memory(module: nn.Module, derived: Mapping[str, Tensor]) -> None:
    """Each tensor stays the same object, so tied weights stay tied, and an optimizer keeps its parameters."""
    values = {id(buffer): derived[key] for key, buffer in _unsaved(module) if buffer.is_meta}
    device = _device_for(module)
    for tensor in _tensors(module):
        if local(tensor.detach()).is_meta:
            real = torch.empty_like(tensor.detach(), device=device)
            if id(tensor) in values:
                real.copy_(values[id(tensor)])
            if isinstance(tensor, nn.Parameter):
                real = nn.Parameter(real, tensor.requires_grad)
            vars(real).update(vars(tensor))
            torch.utils.swap_tensors(tensor, real)


def _device_for(module: nn.Module) -> Any:
    for tensor in filter(is_sharded, _tensors(module)):
        return tensor.device_mesh.device_type  # type: ignore[attr-defined]
    default = torch.get_default_device()
    real = (tensor.device for tensor in module.parameters() if not tensor.is_meta)
    return next(real, "cpu" if default.type == "meta" else default)

"""What a run can change about a module that no ``state_dict`` holds: its layers, and the layout of its tensors."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from ..engine.pieces.inventory import Inventory
from ..storage.saved_devices import Devices
from ..support import keys, torch_private
from ..support.modules import plain_namer, unwrap
from ..support.tensors import is_dense, is_sharded

Forms = dict[str, dict[str, Any]]  # by module: the class of each "part.", and the layout of each tensor


def _parts(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    rename = plain_namer(module)
    return ((rename(f"{path}.".lstrip(".")), part) for path, part in module.named_modules() if unwrap(part) is part)


def describe(inventory: Inventory) -> Forms:
    forms: Forms = {}
    for name, module in inventory.modules.items():
        own = forms[name] = {}
        for prefix, part in _parts(module):
            own[prefix] = (
                keys.Setting.LAZY if isinstance(part, nn.modules.lazy.LazyModuleMixin) else type(part).__name__
            )
            passing = torch_private.unsaved_buffers(part)
            for key, tensor in (*part.named_parameters(recurse=False), *torch_private.buffers(part).items()):
                if tensor is not None and key not in passing and is_dense(tensor) and not is_sharded(tensor):
                    facts = str(tensor.dtype)[6:], tuple(tensor.shape), tensor.stride(), str(tensor.device)
                    own[prefix + key] = not isinstance(tensor, nn.Parameter), *facts
    return forms


def changed(first: Forms, now: Forms) -> Forms:
    """What differs from the script's, with None for what is gone."""
    found = {}
    for name, forms in now.items():
        if (before := first.get(name, forms)) != forms:
            found[name] = {key: forms.get(key) for key in {**before, **forms} if before.get(key) != forms.get(key)}
            found[name] = {key: form for key, form in found[name].items() if before.get(key) != keys.Setting.LAZY}
    return {name: forms for name, forms in found.items() if forms}


def note_loaded(first: Forms, saved: Forms) -> None:
    """These stay the run's, even if the script has built them too."""
    for name, forms in saved.items():
        first.get(name, {}).update(dict.fromkeys(forms, False))


def misfits(module: nn.Module, saved: dict[str, Any]) -> list[str]:
    classes = {prefix: type(part).__name__ for prefix, part in _parts(module)}
    return [
        f"{key[:-1] or 'it'} is {f'a {kind}' if kind else 'absent'} in the checkpoint, and "
        f"{f'a {classes[key]}' if key in classes else 'absent'} here"
        for key, kind in saved.items()
        if key[-1:] in ("", ".") and classes.get(key) != kind
    ]


def buffers_in(module: nn.Module, saved: dict[str, Any]) -> set[str]:
    """The buffers that :func:`put` makes or removes."""
    parts, found = dict(_parts(module)), set()
    for key, form in saved.items():
        prefix, name = _split(key)
        if name and prefix in parts and (name in torch_private.buffers(parts[prefix]) if form is None else form[0]):
            found.add(key)
    return found


def _split(key: str) -> tuple[str, str]:
    return key[: key.rfind(".") + 1], key.rpartition(".")[2]


def put(module: nn.Module, saved: dict[str, Any], devices: Devices) -> None:
    """Lay the tensors out as they were. Their values come afterwards."""
    parts, buffers = dict(_parts(module)), buffers_in(module, saved)
    for key, form in saved.items():
        prefix, name = _split(key)
        if not name or prefix not in parts:
            continue
        part = parts[prefix]
        live: Any = getattr(part, name, None)
        if form is None:
            if key in buffers:
                setattr(part, name, None)
            continue
        _, dtype, shape, strides, device = form
        fits = isinstance(live, nn.Parameter) and is_dense(live) and not is_sharded(live) and live.shape == shape
        if is_lazy(live) or not (key in buffers or fits):
            continue
        here = next(module.parameters(), live)
        device = devices(device) if devices.are_alike or here is None else here.device
        empty = torch.empty(shape, dtype=vars(torch)[dtype], device=device)
        empty = empty if 0 in strides else empty.new_empty_strided(shape, strides)
        if fits or (live is not None and name in torch_private.buffers(part) and live.device == empty.device):
            live.data = empty
        else:
            vars(part).pop(name, None)
            part.register_buffer(name, empty)


def put_own_buffers(piece: nn.Module, saved: dict[str, Any]) -> None:
    """Lay a piece's buffers out as the saved ones are."""
    for name, live in torch_private.buffers(piece).items():
        old = saved.get(name)
        if type(live) is type(old) is torch.Tensor and is_dense(live) and is_dense(old):
            is_turned = old.shape == live.shape and old.stride() != torch.empty_like(live, device="meta").stride()
            if is_turned or old.dtype != live.dtype:
                setattr(piece, name, torch.zeros_like(old, device=live.device))

"""What a run can change about a module that no ``state_dict`` holds: its layers, and the layout of its tensors."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from ..engine.pieces.inventory import Inventory
from ..storage.saved_devices import Devices
from ..support import torch_private
from ..support.modules import plain_namer, unwrap
from ..support.tensors import is_dense, is_sharded

ModuleForms = dict[str, Any]  # the class of each "layer.", and the TensorForm of each tensor; None for what is gone
Forms = dict[str, ModuleForms]
_LAZY = "lazy"


class TensorForm(NamedTuple):
    """It is stored as a plain tuple."""

    is_buffer: bool
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: str


def plain_layers(module: nn.Module, remove_duplicate: bool = True) -> list[tuple[str, nn.Module]]:
    """Each layer but the wrappers, after the prefix that its tensors have when nothing is wrapped."""
    named = [(f"{path}.".lstrip("."), layer) for path, layer in module.named_modules(remove_duplicate=remove_duplicate)]
    plain = [(prefix, layer) for prefix, layer in named if not _is_wrapper(layer)]
    if len(plain) == len(named):
        return plain
    rename = plain_namer(module)
    return [(rename(prefix), layer) for prefix, layer in plain]


def _is_wrapper(layer: nn.Module) -> bool:
    return unwrap(layer) is not layer or torch_private.is_activation_wrapper(layer)


def _is_layer(key: str) -> bool:
    return key[-1:] in ("", ".")


def _split(key: str) -> tuple[str, str]:
    """The prefix of a tensor's layer, and its name there."""
    prefix, dot, name = key.rpartition(".")
    return prefix + dot, name


def describe(inventory: Inventory) -> Forms:
    return {name: _describe_module(module) for name, module in inventory.modules.items()}


def _describe_module(module: nn.Module) -> ModuleForms:
    forms: ModuleForms = {}
    for prefix, layer in plain_layers(module):
        forms[prefix] = _LAZY if isinstance(layer, LazyModuleMixin) else type(layer).__name__
        unsaved = torch_private.unsaved_buffers(layer)
        for key, tensor in (*layer.named_parameters(recurse=False), *torch_private.buffers(layer).items()):
            if tensor is not None and key not in unsaved and is_dense(tensor) and not is_sharded(tensor):
                forms[prefix + key] = tuple(_form_of(tensor))
    return forms


def _form_of(tensor: Tensor) -> TensorForm:
    is_buffer = not isinstance(tensor, nn.Parameter)
    dtype = str(tensor.dtype).removeprefix("torch.")
    return TensorForm(is_buffer, dtype, tuple(tensor.shape), tensor.stride(), str(tensor.device))


class FirstForms:
    """The forms that the script has given the modules."""

    def __init__(self, inventory: Inventory) -> None:
        self._first = describe(inventory)
        self._loaded: dict[str, set[str]] = {}  # These stay the run's, even if the script has built them too.
        self._children: dict[str, list[tuple[nn.Module, type, dict[str, Any]]]] = {}

    def changes(self, inventory: Inventory) -> Forms:
        """What the run has changed."""
        found = {name: self._changes_in(name, now) for name, now in describe(inventory).items() if name in self._first}
        return {name: forms for name, forms in found.items() if forms}

    def _changes_in(self, name: str, now: ModuleForms) -> ModuleForms:
        first, loaded = self._first[name], self._loaded.get(name, set())
        if now == first and not loaded:
            return {}
        keys = (key for key in first | now | dict.fromkeys(loaded) if first.get(key) != _LAZY)
        return {key: now.get(key) for key in keys if key in loaded or first.get(key) != now.get(key)}

    def note_loaded(self, saved: Forms) -> None:
        self._loaded = {name: set(forms) for name, forms in saved.items()}

    def to_go_back(self, inventory: Inventory, saved: Forms) -> Forms:
        """The saved changes, and what undoes those that the run has made since."""
        undone = {
            name: {key: self._first[name].get(key) for key in forms} for name, forms in self.changes(inventory).items()
        }
        return {name: undone.get(name, {}) | saved.get(name, {}) for name in undone | saved}

    def keep_layers(self, inventory: Inventory) -> None:
        """For a run that may go back to before it has added, replaced or removed layers."""
        changed = self.changes(inventory)
        for name, module in inventory.modules.items():
            if name not in self._children and not self._is_rebuilt(name, changed.get(name, {})):
                self._children[name] = [(x, type(x), dict(torch_private.children(x))) for x in module.modules()]

    def put_layers_back(self, saved: Forms) -> None:
        """In the modules that still had their first layers at the time of that save."""
        for name, layers in self._children.items():
            have_their_classes = all(type(layer) is kind for layer, kind, _ in layers)
            if have_their_classes and not self._is_rebuilt(name, saved.get(name, {})):
                for layer, _, children in layers:
                    torch_private.children(layer).clear()
                    torch_private.children(layer).update(children)

    def _is_rebuilt(self, name: str, changes: ModuleForms) -> bool:
        """Whether the changes concern layers or the shapes of parameters."""
        first = self._first.get(name, {})
        for key, form in changes.items():
            if _is_layer(key):
                return True
            if form and key in first:
                then, now = TensorForm(*first[key]), TensorForm(*form)
                if not now.is_buffer and now.shape != then.shape:
                    return True
        return False


def misfits(module: nn.Module, saved: ModuleForms) -> list[str]:
    classes = {prefix: type(layer).__name__ for prefix, layer in plain_layers(module)}
    return [
        f"{key[:-1] or 'it'} is {_a(kind)} in the checkpoint, and {_a(classes.get(key))} here"
        for key, kind in saved.items()
        if _is_layer(key) and classes.get(key) != kind
    ]


def _a(kind: str | None) -> str:
    return f"a {kind}" if kind else "absent"


def buffers_in(module: nn.Module, saved: ModuleForms) -> set[str]:
    """The buffers that :func:`put` makes or removes."""
    return {key for key, layer, name in _tensors(module, saved) if _is_buffer(layer, name, saved[key])}


def _tensors(module: nn.Module, saved: ModuleForms) -> Iterator[tuple[str, nn.Module, str]]:
    """The keys of tensors whose layer is there, each with that layer and its name in it."""
    layers = dict(plain_layers(module))
    for key in saved:
        prefix, name = _split(key)
        if name and prefix in layers:
            yield key, layers[prefix], name


def _is_buffer(layer: nn.Module, name: str, form: Any) -> bool:
    return name in torch_private.buffers(layer) if form is None else TensorForm(*form).is_buffer


def put(module: nn.Module, saved: ModuleForms, devices: Devices) -> None:
    """Lay the tensors out as they were. Their values come afterwards."""
    for key, layer, name in _tensors(module, saved):
        live: Any = getattr(layer, name, None)
        if saved[key] is None:
            if name in torch_private.buffers(layer):
                setattr(layer, name, None)
        elif not is_lazy(live):
            form = TensorForm(*saved[key])
            here = next(module.parameters(), live)
            device = devices(form.device) if devices.are_alike or here is None else here.device
            _put_tensor(layer, name, form, device)


def _put_tensor(layer: nn.Module, name: str, form: TensorForm, device: torch.device) -> None:
    live: Any = getattr(layer, name, None)
    if isinstance(live, nn.Parameter) and is_dense(live) and not is_sharded(live) and live.shape == form.shape:
        live.data = _empty(form, device)
    elif form.is_buffer:
        empty = _empty(form, device)
        if live is not None and name in torch_private.buffers(layer) and live.device == empty.device:
            live.data = empty
        else:
            vars(layer).pop(name, None)
            layer.register_buffer(name, empty)


def _empty(form: TensorForm, device: torch.device) -> Tensor:
    dtype = vars(torch)[form.dtype]
    if 0 in form.strides:  # An expanded tensor could not take its values.
        return torch.empty(form.shape, dtype=dtype, device=device)
    return torch.empty_strided(form.shape, form.strides, dtype=dtype, device=device)


def put_own_buffers(piece: nn.Module, saved: Mapping[str, Any]) -> None:
    """Lay a piece's buffers out as the saved ones are."""
    for name, live in torch_private.buffers(piece).items():
        old = saved.get(name)
        if type(live) is type(old) is Tensor and is_dense(live) and is_dense(old):
            is_turned = old.shape == live.shape and old.stride() != torch.empty_like(live, device="meta").stride()
            if is_turned or old.dtype != live.dtype:
                setattr(piece, name, torch.zeros_like(old, device=live.device))

"""Reading saved weights, and putting them into modules."""

from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..engine.pieces import attached_state
from ..state import codec
from ..storage import shards, store, weight_files
from ..support import torch_private
from ..support.errors import CheckpointError
from ..support.modules import plain_namer
from ..support.tensors import is_dense, is_sharded
from . import frozen, unsaveable
from .module_files import module_state
from .module_structure import plain_layers
from .traits.experiment import in_words


def add_shard(to_write: dict[str, Tensor], tensor: Tensor) -> Any:
    """Returns what stands for the sharded tensor in the state file."""
    key = str(len(to_write))
    to_write[key] = tensor
    return codec.tagged(store.SHARD_TAG, (key, tuple(tensor.shape), tensor.dtype))


class Shards:
    """Stands empty tensors in for sharded ones as a checkpoint's state is decoded, and then fills them."""

    def __init__(self, saved: store.Saved, live: Iterable[Tensor] = (), group: Any = None) -> None:
        self._saved = saved
        self._group = group
        self._like = {tuple(tensor.shape): tensor for tensor in live if is_sharded(tensor)}
        self._empty: dict[str, Tensor] = {}

    def __call__(self, value: tuple[str, tuple[int, ...], torch.dtype]) -> Tensor:
        key, shape, dtype = value
        like = self._like.get(shape)
        empty = torch.empty(shape, dtype=dtype, device="cpu") if like is None else torch.empty_like(like, dtype=dtype)
        return self._empty.setdefault(key, empty.detach())

    def fill(self, only: Iterable[Any] | None = None) -> None:
        wanted = None if only is None else set(map(id, only))
        tensors = {key: tensor for key, tensor in self._empty.items() if wanted is None or id(tensor) in wanted}
        if tensors:
            shards.fill(self._saved, tensors, self._group)


class WholeState(NamedTuple):
    """The saved state of a module, with what the checkpoint has left to the script."""

    state: dict[str, Any]
    other_base: list[str]  # a line for each tensor that frozen=False has left out, and that is another here


def whole_state(
    saved: store.Saved, name: str, module: nn.Module, rest: dict[str, dict[str, Any]], copies: Mapping[str, Tensor]
) -> WholeState:
    """Read the named module's state, to put it into ``module``.

    Args:
        rest: What the checkpoint's state file holds of all modules.
        copies: Frozen tensors as the script has made them, by their digest.
    """
    state = unsaveable.filled(_read(saved, name, rest), lambda: module_state(module))
    digests = saved.manifest.frozen.get(name, {})
    live = module_state(module) if digests else {}
    lines = []
    for key, digest in digests.items():
        if digest in copies:
            state[key] = copies[digest]
        elif isinstance(own := live.get(key), Tensor):
            state[key] = own.detach()
            if not is_dense(own) or is_sharded(own) or frozen.digest(own) != digest:
                lines.append(f"{name}: {key} differs")
        else:
            lines.append(f"{name}: {key} is missing")
    return WholeState(state, lines)


def _read(saved: store.Saved, name: str, rest: dict[str, dict[str, Any]]) -> dict[str, Any]:
    entry = saved.manifest.modules[name]
    weights = weight_files.read(saved.file(entry.file)) if entry.file else {}
    modules = {name: weights | rest.get(name, {})}
    for key, (other, there) in entry.same_as.items():
        if other not in modules:
            modules[other] = _read(saved, other, rest)
        modules[name][key] = modules[other][there]
    return modules[name]


def other_base(saved: store.Saved, lines: list[str]) -> CheckpointError:
    return CheckpointError(
        f"{saved.place} was saved with frozen=False, and so lacks the weights that its run had not changed. This is "
        f"another base model than that run had:{in_words(lines)}\nBuild it again from the same weights, in the same "
        "dtype; if it is made at random, with the same seed."
    )


def like(value: Any, target: Any) -> Any:
    """A saved tensor, sharded as ``target`` is."""
    if not isinstance(value, Tensor) or is_sharded(value) == is_sharded(target) or value.shape != target.shape:
        return value
    if is_sharded(value):
        return value.full_tensor()  # type: ignore[attr-defined]
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value.to(target.device), target.device_mesh, target.placements, src_data_rank=None)


def misfits(module: nn.Module, weights: dict[str, Any], but: Container[str] = ()) -> list[str]:
    """Why the weights, apart from those in ``but``, do not fit the module, one line for each."""
    live = module_state(module)
    places = {*live, *_tensor_names(module)}  # Lazy tensors and buffers that are None take what they are given.
    found = [f"{key} is not in the checkpoint" for key in live if key not in weights and key not in but]
    found += [f"{key} is only in the checkpoint" for key in weights if key not in places and key not in but]
    for key, value in live.items():
        if isinstance(value, nn.Parameter) and key in weights and value.shape != weights[key].shape:
            found.append(f"{key} was saved as {tuple(weights[key].shape)}, and is {tuple(value.shape)} here")
    return found


def _tensor_names(module: nn.Module) -> Iterable[str]:
    for prefix, layer in plain_layers(module, remove_duplicate=False):
        yield from (prefix + key for key in torch_private.buffers(layer))
        yield from (prefix + key for key, tensor in layer.named_parameters(recurse=False) if is_lazy(tensor))


def resize_buffers(module: nn.Module, weights: dict[str, Any]) -> None:
    """Give them the saved shapes, as they may grow or start as None."""
    device = next((parameter.device for parameter in module.parameters()), None)
    for prefix, layer in plain_layers(module):
        names = [key for key, x in torch_private.buffers(layer).items() if x is None or not is_lazy(x)]
        attached_state.fit_buffers(layer, {key: weights.get(prefix + key) for key in names}, device)


def put(module: nn.Module, weights: dict[str, Any]) -> None:
    """Load whatever fits."""
    rename = plain_namer(module)
    state = module.state_dict()  # This one has the names and versions that the module expects.
    for key, value in list(state.items()):
        new = weights.get(rename(key), value)
        if is_lazy(new):
            del state[key]
        elif not isinstance(value, Tensor) or is_lazy(value):
            state[key] = new
        elif new.shape == value.shape:
            state[key] = like(new, value)
    module.load_state_dict(state, strict=False)

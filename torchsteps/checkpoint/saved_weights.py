"""Reading saved weights, and putting them into modules."""

import functools
from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..engine.pieces import attached_state
from ..storage import store, weight_files
from ..storage.manifest import Manifest
from ..support import torch_private
from ..support.containers import map_leaves
from ..support.errors import CheckpointError
from ..support.modules import plain_namer
from ..support.tensors import is_dense, is_sharded
from . import frozen, stored_tensors, unsaveable
from .module_files import module_state
from .module_structure import plain_layers
from .stored_tensors import StoredTensor
from .traits.experiment import in_words


class WholeState(NamedTuple):
    """The saved state of a module, with what the checkpoint has left to the script."""

    state: dict[str, Any]
    other_base: list[str]  # a line for each tensor that frozen=False has left out, and that is another here


def completed(
    saved: store.Saved, name: str, module: nn.Module, weights: dict[str, Any], copies: Mapping[str, Tensor]
) -> WholeState:
    """Add what the checkpoint has left out of the named module's weights, to put them into ``module``.

    Args:
        copies: Frozen tensors as the script has made them, by their digest.
    """
    state = unsaveable.filled(weights, lambda: module_state(module))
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


def stored(
    saved: store.Saved, manifest: Manifest, name: str, rest: dict[str, dict[str, Any]], is_for_later: bool
) -> dict[str, Any]:
    """The entries of one module. ``rest`` is what the state file holds of all. With ``is_for_later`` none is read."""
    entry = manifest.modules[name]
    weights: dict[str, Any] = {}
    if entry.file:
        weights = (
            stored_tensors.in_file(saved, entry.file) if is_for_later else weight_files.read(saved.file(entry.file))
        )
    modules = {name: weights | rest.get(name, {})}
    for key, (other, there) in entry.same_as.items():
        if other not in modules:
            modules[other] = stored(saved, manifest, other, rest, is_for_later)
        modules[name][key] = modules[other][there]
    return modules[name]


def all_stored(saved: store.Saved, manifest: Manifest, rest: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    return {name: stored(saved, manifest, name, rest, is_for_later=True) for name in manifest.modules}


def read_for(module: nn.Module, weights: dict[str, Any], in_place: bool = False) -> dict[str, Any]:
    """Read this rank's part of those that are still in their files. Tied weights are read once.

    ``in_place`` reads into the module's own tensors, which is for a module that has no values to lose.
    """
    live: dict[str, Any] = {}
    read: dict[tuple[str, int], Tensor] = {}

    def resolve(key: str, leaf: Any) -> Any:
        if not isinstance(leaf, StoredTensor):
            return leaf
        if not live:
            live.update(module_state(module))
        same = leaf.key, id(live.get(key))
        if same not in read:
            own: Any = live.get(key)
            fits = isinstance(own, Tensor) and not is_lazy(own) and own.shape == leaf.shape
            read[same] = leaf.into(own) if in_place and fits else leaf.like(own)
        return read[same]

    return {key: map_leaves(functools.partial(resolve, key), value) for key, value in weights.items()}


def other_base(saved: store.Saved, lines: list[str]) -> CheckpointError:
    return CheckpointError(
        f"{saved.place} was saved with frozen=False, and so lacks the weights that its run had not changed. This is "
        f"another base model than that run had:{in_words(lines)}\nBuild it again from the same weights, in the same "
        "dtype; if it is made at random, with the same seed."
    )


def like(value: Any, target: Any) -> Any:
    """A saved tensor, sharded as ``target`` is."""
    if isinstance(value, StoredTensor):
        return value.like(target)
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

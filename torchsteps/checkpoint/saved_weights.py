"""Reading saved weights, and putting them into modules."""

from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..engine.pieces import attached_state
from ..storage import safetensors, shards, store
from ..support import keys, torch_private
from ..support.errors import CheckpointError
from ..support.keys import Manifest
from ..support.modules import plain_namer
from ..support.tensors import is_dense, is_sharded
from . import frozen
from .experiment import in_words


class Shards:
    """Stands empty tensors in for sharded ones as a checkpoint's state is decoded, and then fills them."""

    def __init__(self, saved: store.Saved, live: Iterable[Tensor] = (), group: Any = None) -> None:
        self._saved, self._group = saved, group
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


def read(saved: store.Saved, name: str, rest: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """The state of one module. ``rest`` is what the checkpoint's state file holds of all modules."""
    file, same_as, _ = keys.MODULE_ENTRY.unpack(saved.manifest[Manifest.MODULES][name])
    weights = {**(safetensors.read(saved.file(file)) if file else {}), **rest.get(name, {})}
    others = {x: weights if x == name else read(saved, x, rest) for x in {other for other, _ in same_as.values()}}
    return weights | {key: others[other][there] for key, (other, there) in same_as.items()}


def of_the_base(saved: store.Saved, name: str, module: nn.Module) -> tuple[dict[str, Tensor], list[str]]:
    """The module's own tensors for those that the checkpoint has left out, and a line for each that is another."""
    if not (digests := saved.manifest.get(Manifest.FROZEN, {}).get(name)):
        return {}, []
    rename = plain_namer(module)
    state = {rename(key): value for key, value in module.state_dict(keep_vars=True).items()}
    own = {
        key: state[key].detach() for key in digests if isinstance(state.get(key), Tensor) and not is_lazy(state[key])
    }
    same = {key for key, x in own.items() if is_dense(x) and not is_sharded(x) and frozen.digest(x) == digests[key]}
    return own, [f"{name}: {key} {'differs' if key in own else 'is missing'}" for key in digests if key not in same]


def other_base(saved: store.Saved, lines: list[str]) -> CheckpointError:
    return CheckpointError(
        f"{saved.place} was saved with frozen=False, and so lacks the weights that its run never changed. This is "
        f"another base model than that run had:{in_words(lines)}\nBuild it from the same weights, in the same dtype; "
        "if it is made at random, with the same seed."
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
    rename = plain_namer(module)
    state = {rename(key): value for key, value in module.state_dict(keep_vars=True).items()}
    state, weights = ({key: value for key, value in x.items() if key not in but} for x in (state, weights))
    parts = module.named_modules()
    buffers = {rename(f"{path}.{key}".lstrip(".")) for path, part in parts for key in torch_private.buffers(part)}
    found = [f"{key} is not in the checkpoint" for key, v in state.items() if key not in weights and not is_lazy(v)]
    found += [f"{key} is only in the checkpoint" for key in weights if key not in state and key not in buffers]
    for key, value in state.items():
        if isinstance(value, nn.Parameter) and not is_lazy(value) and key in weights:
            if value.shape != weights[key].shape:
                found.append(f"{key} was saved as {tuple(weights[key].shape)}, and is {tuple(value.shape)} here")
    return found


def put(module: nn.Module, weights: dict[str, Any], resize: bool = True) -> None:
    """Load whatever fits. With ``resize``, buffers take the saved shape, as they may grow or start as None."""
    rename = plain_namer(module)
    device = next((parameter.device for parameter in module.parameters()), None)
    for path, part in module.named_modules() if resize else ():
        names = [key for key, buffer in torch_private.buffers(part).items() if buffer is None or not is_lazy(buffer)]
        saved = {key: weights.get(rename(f"{path}.{key}".lstrip("."))) for key in names}
        attached_state.fit_buffers(part, saved, device)
    state = module.state_dict()  # This one has the names and versions that the module expects.
    for key, value in list(state.items()):
        new = weights.get(rename(key), value)
        if not isinstance(value, Tensor) or is_lazy(value) or new.shape == value.shape:
            state[key] = like(new, value) if isinstance(value, Tensor) and not is_lazy(value) else new
        if is_lazy(state[key]):
            del state[key]
    module.load_state_dict(state, strict=False)

"""Weights that a checkpoint holds besides those to resume with: the ones that gave a watched value."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..engine.context.context import running
from ..engine.pieces.inventory import Inventory
from ..ops import kept_weights
from ..ops.kept_weights import Weights
from ..support.tensors import is_dense, is_sharded, local
from ..support.transfers import downloaded, upload
from .host_buffers import loadable
from .module_files import module_state
from .parts import Clash
from .saved_weights import like
from .spread import ShardStager


def copy() -> Weights:
    with running.run.evaluation_weights():
        tensors = kept_weights.of_the_run()
        return kept_weights.copy(tensors, but=kept_weights.frozen_names(tensors))


def differing(weights: Weights) -> Weights:
    """Those that are not the present ones, on any rank that has a part of them."""
    with running.run.evaluation_weights():
        tensors = kept_weights.of_the_run()
        weights = {name: x for name, x in weights.items() if name in tensors and kept_weights.fits(x, tensors[name])}
        are_same = downloaded({name: _is_same(x, local(tensors[name].detach())) for name, x in weights.items()})
    names = {name for name, is_same in are_same.items() if not is_same}
    if any(map(is_sharded, tensors.values())):
        names = set[str]().union(*running.run.mesh.alike.gather(names))
    return {name: value for name, value in weights.items() if name in names}


def _is_same(value: Tensor, tensor: Tensor) -> Tensor:
    """The answer stays on the tensor's device, so that all can be read with one wait."""
    if not (is_dense(value) and is_dense(tensor) and value.shape == tensor.shape):
        return torch.tensor(False, device="cpu")
    if tensor.is_cpu or type(tensor) is not Tensor:
        return torch.tensor(torch.equal(value, tensor.cpu()), device="cpu")
    return upload(value, tensor.device).eq(tensor).all()


def stage(weights: Weights, label: str, shards: ShardStager) -> dict[str, Any]:
    """For the state file, under each name that a module has for a tensor. ``label`` begins their keys in ``shards``."""
    root = running.run.root
    inventory = Inventory(root)
    staged: dict[str, Any] = {}
    by_id: dict[int, Any] = {}
    for name, tensor in kept_weights.live(inventory, root).items():
        if name not in weights:
            continue
        if shards.takes(tensor, shards.spread.modules_differ):
            staged[name] = by_id[id(tensor)] = shards.add_copy(f"{label}/{name}", weights[name], tensor)
        else:
            staged[name] = by_id[id(tensor)] = loadable(weights[name])
    for owner, module in inventory.modules.items():
        staged |= {f"{owner}:{key}": by_id[id(x)] for key, x in module_state(module).items() if id(x) in by_id}
    return staged


def for_this_rank(stored: Mapping[str, Any]) -> Weights:
    found: Weights = {}
    for name, tensor in kept_weights.of_the_run().items():
        if name in stored and not isinstance(stored[name], Clash):
            found |= kept_weights.copy({name: like(stored[name], tensor)})
    return found


@contextmanager
def in_place(weights: Weights) -> Iterator[None]:
    """Inside, the modules hold these."""
    with running.run.evaluation_weights():
        tensors = {name: tensor for name, tensor in kept_weights.of_the_run().items() if name in weights}
        present = kept_weights.copy(tensors)
        kept_weights.put(weights, tensors)
        try:
            yield
        finally:
            kept_weights.put(present, tensors)

"""Weights that a checkpoint holds besides those to resume with: the ones that gave a watched value."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..engine.context.context import running
from ..engine.pieces.inventory import Inventory
from ..ops import kept_weights
from ..ops.kept_weights import Weights
from ..storage import store
from ..support.tensors import is_dense, is_sharded, local
from .host_buffers import loadable
from .module_files import module_state
from .saved_weights import Shards, add_shard, like


def copy() -> Weights:
    with running.run.evaluation_weights():
        tensors = kept_weights.of_the_run()
        return kept_weights.copy(tensors, but=kept_weights.frozen_names(tensors))


def differing(weights: Weights) -> Weights:
    """Those that are not the present ones, on any rank that has a part of them."""
    with running.run.evaluation_weights():
        tensors = kept_weights.of_the_run()
        weights = {name: x for name, x in weights.items() if name in tensors and kept_weights.fits(x, tensors[name])}
        names = {name for name, value in weights.items() if not _is_same(value, local(tensors[name].detach()))}
    if any(map(is_sharded, tensors.values())):
        names = set[str]().union(*running.run.mesh.world.gather(names))
    return {name: value for name, value in weights.items() if name in names}


def _is_same(value: Tensor, tensor: Tensor) -> bool:
    return is_dense(value) and is_dense(tensor) and torch.equal(value, tensor.cpu())


def stage(weights: Weights, shards: dict[str, Tensor]) -> dict[str, Any]:
    """For the state file, under each name that a module has for a tensor. Sharded ones go to ``shards``."""
    root = running.run.root
    inventory = Inventory(root)
    staged: dict[str, Any] = {}
    by_id: dict[int, Any] = {}
    for name, tensor in kept_weights.live(inventory, root).items():
        if name in weights:
            staged[name] = by_id[id(tensor)] = _staged(weights[name], tensor, shards)
    for owner, module in inventory.modules.items():
        staged |= {f"{owner}:{key}": by_id[id(x)] for key, x in module_state(module).items() if id(x) in by_id}
    return staged


def _staged(value: Tensor, live: Tensor, shards: dict[str, Tensor]) -> Any:
    if not is_sharded(live):
        return loadable(value)
    sharded = torch.empty_like(live.detach())
    local(sharded).copy_(value)
    return add_shard(shards, sharded)


def read(saved: store.Saved, part: str) -> Any:
    """A part of the state file, on all ranks of a run."""
    shards = Shards(saved, kept_weights.of_the_run().values(), running.run.mesh.world.control)
    content = saved.read(shard=shards)[part]
    shards.fill()
    return content


def for_this_rank(stored: Weights) -> Weights:
    tensors = kept_weights.of_the_run()
    return kept_weights.copy({name: like(stored[name], x) for name, x in tensors.items() if name in stored})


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

"""How the state of a run is spread over its ranks, and staging what goes among the shards."""

import collections
from typing import Any

from torch import Tensor, nn

from ..engine.context.context import running
from ..engine.pieces.inventory import Inventory
from ..state import codec
from ..state.digest import digest
from ..storage import shards, store, weight_files
from ..storage.manifest import SavedMesh
from ..storage.shard_writing import Chunk
from ..support.modules import is_redundancy_free, layers_of, own_tensors
from ..support.tensors import is_sharded
from .host_buffers import HostBuffers
from .stored_tensors import layout_of

OF_PART, OF_RANK = "@part-{}", "@rank-{}"  # the ends of the keys of tensors that several have under one name


class Spread:
    """What all ranks know of that, without asking each other.

    Attributes:
        modules_differ: Whether the ranks hold different weights, other than as DTensors.
        optimizers_differ: The same for the state of optimizers.
        own: The ids of the tensors that the script has left to each rank.
    """

    def __init__(self, inventory: Inventory, tensors: dict[str, Tensor]) -> None:
        run = running.run
        self._layouts = {name: layout_of(tensor) for name, tensor in tensors.items() if is_sharded(tensor)}
        has_ranks = run.mesh.world.size > 1
        self._is_redundancy_free = has_ranks and any(map(is_redundancy_free, inventory.optimizers.values()))
        self.modules_differ = run.mesh.has_parts or run.holders.has_own
        self.optimizers_differ = self.modules_differ or self._is_redundancy_free
        self.own = own_tensors(layers_of([*inventory.modules.values(), *run.holders.wrappers])) if has_ranks else set()
        self.own |= run.holders.beside_wrappers

    @property
    def is_model_spread(self) -> bool:
        """Whether no rank has all the weights."""
        return self.modules_differ or bool(self._layouts)

    def describers(self) -> list[int]:
        """For each rank, the one that describes its modules and optimizers. Empty if that is rank 0 for all."""
        run = running.run
        if run.holders.has_own or self._is_redundancy_free:
            return list(range(run.mesh.world.size))
        return [run.mesh.parts.index(part) for part in run.mesh.parts] if self.modules_differ else []

    def saved_mesh(self) -> SavedMesh | None:
        """None for plain data parallelism."""
        mesh = running.run.mesh
        if mesh.data is mesh.world and not (self._layouts or self.optimizers_differ):
            return None
        layout = digest([sorted(set(self._layouts.values())), self._is_redundancy_free]).hex()
        return SavedMesh(mesh.shares, mesh.parts, self.describers(), self.modules_differ, layout)


class ShardStager:
    """Collects this rank's chunks. Ranks that have the same tensor give it the same key, and it is written once.

    With ``may_lend``, a chunk may have the values of the live tensor.
    """

    def __init__(self, spread: Spread, buffers: HostBuffers, may_lend: bool) -> None:
        self.spread = spread
        self._buffers = buffers
        self._may_lend = may_lend
        self.chunks: dict[str, Chunk] = {}
        self._taken: dict[int, tuple[Tensor, str]] = {}  # by the id of the live tensor
        self._uses = collections.Counter[str]()

    def takes(self, tensor: Tensor, differs: bool) -> bool:
        """``differs`` says that it is of a kind of state in which the ranks differ."""
        return is_sharded(tensor) or (differs and weight_files.can_hold(tensor.detach()))

    def add(self, name: str, tensor: Tensor, *, owner: Tensor | None = None, is_weight: bool = False) -> Any:
        """Returns what stands for the tensor in a state file. It is on the ranks that have ``owner``."""
        if id(tensor) not in self._taken:
            key = self._new_key(name, tensor if owner is None else owner)
            lent = self._buffers.lend(tensor) if self._may_lend else None
            values = self._buffers.copy(tensor) if lent is None else lent
            self.chunks[key] = _chunk(tensor, values, is_weight, is_live=lent is not None)
            self._taken[id(tensor)] = tensor, key
        return _reference(self._taken[id(tensor)][1], tensor, tensor)

    def add_copy(self, name: str, values: Tensor, live: Tensor) -> Any:
        """For other values of this rank's part of a weight, which are in host memory."""
        form = live if is_sharded(live) else values
        key = self._new_key(name, live)
        self.chunks[key] = _chunk(form, values, is_weight=True, is_live=False)
        return _reference(key, form, values)

    def values_of(self, tensor: Tensor) -> Tensor | None:
        return self.chunks[self._taken[id(tensor)][1]].values if id(tensor) in self._taken else None

    def _new_key(self, name: str, owner: Tensor) -> str:
        mesh = running.run.mesh
        key = f"{name}#{self._uses[name]}" if self._uses[name] else name
        self._uses[name] += 1
        if id(owner) in self.spread.own and isinstance(owner, nn.Parameter):
            key += OF_RANK.format(mesh.world.rank)
        elif mesh.has_parts:
            key += OF_PART.format(mesh.part)
        return key


def _chunk(form: Tensor, values: Tensor, is_weight: bool, is_live: bool) -> Chunk:
    return Chunk(values, shards.own_offsets(form), tuple(form.shape), is_weight, is_live)


def _reference(key: str, form: Tensor, values: Tensor) -> Any:
    return codec.tagged(store.SHARD_TAG, (key, tuple(form.shape), values.dtype, layout_of(form)))

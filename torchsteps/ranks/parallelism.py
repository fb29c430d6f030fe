"""Reading the parallelism that the script has set up, from torch's own objects."""

import sys
import weakref
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

from ..support import torch_private_ranks
from ..support.errors import PipeError
from ..support.modules import is_flat_sharded, is_fully_sharded, is_redundancy_free
from ..support.tensors import describe, is_sharded
from .group import Members
from .mesh import Ties

# How the names of dimensions begin, in a mesh that the user gives.
_SPLIT_THE_BATCH = ("dp", "ep", "data")
_SPLIT_THE_MODEL = ("tp", "pp", "model")

# A later run must not take these modules for copies, although it is given no mesh or sees no schedule.
_given_meshes: "weakref.WeakKeyDictionary[nn.Module, Any]" = weakref.WeakKeyDictionary()
_pipelines: "weakref.WeakKeyDictionary[nn.Module, Members]" = weakref.WeakKeyDictionary()


def check_mesh(mesh: Any) -> Any:
    if mesh is not None and not isinstance(mesh, DeviceMesh):
        raise PipeError(
            f"mesh must be one of torch's, not {describe(mesh)}. Write "
            'init_device_mesh(device_type, (2, 4), mesh_dim_names=("dp", "tp")).'
        )
    return mesh


def members_of(group: Any) -> Members:
    return tuple(sorted(dist.get_process_group_ranks(group)))


def fsdp_parameters(part: nn.Module) -> Iterable[tuple[list[Tensor], list[Any]]]:
    """Those that FSDP has taken over at this layer, with the process groups over which it averages them."""
    if is_fully_sharded(part):
        return torch_private_ranks.fully_sharded_parameters(part)
    return [torch_private_ranks.flat_parameters(part)] if is_flat_sharded(part) else []


def stage_class() -> type | None:
    """The base class of a pipeline's stages, if the script may have some."""
    return torch_private_ranks.stage_class() if "torch.distributed.pipelining" in sys.modules else None


def refuse_steps_in_backward(optimizers: Iterable[Any]) -> None:
    if any(is_redundancy_free(x) and torch_private_ranks.steps_in_backward(x) for x in optimizers):
        raise PipeError(
            "With overlap_with_ddp=True, ZeroRedundancyOptimizer updates the weights during the backward pass, before "
            "gradients can be weighted or clipped. Leave that argument out."
        )


class Parallelism:
    """Finds the ``Ties`` of this rank.

    Args:
        parts: All modules and their layers.
        stages: The ``PipelineStage`` objects that the steps use.
        given: The ``mesh`` argument.

    Attributes:
        groups: The script's process groups that the run uses.
    """

    def __init__(self, parts: list[nn.Module], optimizers: Iterable[Any], stages: Iterable[Any], given: Any) -> None:
        self.ties = Ties()
        self.groups: list[Any] = []
        for stage in stages:
            _pipelines[stage.submod] = self._note(stage.group, self.ties.together)
        for optimizer in filter(is_redundancy_free, optimizers):
            self._note(optimizer.process_group, self.ties.sharded)
        for part in parts:
            self._read_module(part)
        if given is not None:
            _given_meshes.update(dict.fromkeys(parts, given))
        for mesh in {_given_meshes[part] for part in parts if part in _given_meshes} | {given} - {None}:
            self._read_names(mesh)

    def _note(self, group: Any, ties: set[Members]) -> Members:
        group = dist.group.WORLD if group is None else group
        if group not in self.groups:
            self.groups.append(group)
        ties.add(members := members_of(group))
        return members

    def _read_module(self, part: nn.Module) -> None:
        if isinstance(part, DistributedDataParallel):
            self._note(part.process_group, self.ties.apart)
        for _, groups in fsdp_parameters(part):
            for group in groups:
                self._note(group, self.ties.sharded)
        if part in _pipelines:
            self.ties.together.add(_pipelines[part])
        tensors = *part.parameters(recurse=False), *part.buffers(recurse=False)
        for mesh in {tensor.device_mesh for tensor in tensors if is_sharded(tensor)}:  # type: ignore[attr-defined]
            for group in mesh.get_all_groups():
                self._note(group, self.ties.tensors)

    def _read_names(self, mesh: Any) -> None:
        ties = self.ties
        settled = {*ties.together, *ties.sharded, *ties.apart}  # A name counts only where torch's objects do not tell.
        shown = settled | ties.tensors
        names = mesh.mesh_dim_names or [""] * mesh.ndim
        for dimension, (name, group) in enumerate(zip(names, mesh.get_all_groups(), strict=True)):
            members = members_of(group)
            if members in settled:
                continue
            if name.startswith(_SPLIT_THE_BATCH):
                self._note(group, ties.sharded)
            elif name.startswith(_SPLIT_THE_MODEL):
                self._note(group, ties.together)
            elif len(members) > 1 and not any(set(members) <= set(other) for other in shown):
                raise PipeError(
                    f"Nothing in the model shows what the dimension {name or dimension!r} of the mesh is for. Say it "
                    'in mesh_dim_names: "dp" if its ranks get different batches, and "tp" or "pp" if they work on one.'
                )
        if mesh.size() < dist.get_world_size() and all(name.startswith(_SPLIT_THE_BATCH) for name in names):
            ties.apart.update(map(members_of, mesh.get_all_groups()))
            ties.completes = True

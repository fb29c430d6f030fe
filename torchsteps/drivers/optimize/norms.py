"""The norm of a model's gradients, wherever its parts are, and clipping by that."""

import collections
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, get_total_norm

from ...engine.context.context import running
from ...support import torch_private_ranks
from ...support.tensors import is_sharded, local, whole
from ...support.torch_private import lists
from .gradients import gradients_of


def gradient_norm(parameters: list[Tensor], order: float = 2.0) -> Tensor:
    """The norm of all gradients together, whether they are dense, sparse, sharded or on other ranks."""
    if running.run.holders.has_others_elsewhere:
        return _over_ranks(parameters, order)
    gradients = list(map(_values, gradients_of(parameters)))
    meshes = {getattr(gradient, "device_mesh", None) for gradient in gradients}
    if meshes <= {None}:
        return get_total_norm(gradients, order)
    if len(meshes) == 1 and order == 2:  # torch's maximum over ranks may pass over a NaN.
        with torch_private_ranks.without_hints_on_meshes():
            norm: Tensor = whole(get_total_norm(gradients, order))  # as in the plain loop
        return norm
    by_layout: dict[Any, list[Tensor]] = collections.defaultdict(list)
    for gradient in gradients:
        by_layout[_layout_of(gradient)].append(local(gradient))
    return get_total_norm([_norm_of_parts(parts, order, *layout) for layout, parts in by_layout.items()], order)


def _layout_of(gradient: Any) -> tuple[Any, tuple[int, ...]]:
    """Its mesh, and the dimensions of that along which it is split."""
    if not is_sharded(gradient):
        return None, ()
    return gradient.device_mesh, tuple(at for at, how in enumerate(gradient.placements) if not how.is_replicate())


def _norm_of_parts(parts: list[Tensor], order: float, mesh: Any, split_along: tuple[int, ...]) -> Tensor:
    dtype = torch.promote_types(parts[0].dtype, torch.float32).to_real()
    norm = get_total_norm([part for part in parts if part.numel()], order).to(parts[0].device, dtype)
    for dimension in split_along:
        of_ranks = norm.new_empty(mesh.size(dimension))
        dist.all_gather(list(of_ranks), norm, group=mesh.get_group(dimension))
        norm = torch.linalg.vector_norm(of_ranks, order)
    return norm


def clip_norm(parameters: list[Tensor], most: float) -> None:
    run = running.run
    if run.mesh.world.size == 1 and all(type(x) is Tensor and not x.is_sparse for x in gradients_of(parameters)):
        clip_grad_norm_(parameters, most)
        return
    factor = torch.clamp(most / (gradient_norm(parameters) + 1e-6), max=1.0)  # as in torch
    with torch.no_grad():
        _scale([local(gradient) for gradient in gradients_of(parameters)], factor)


def clip_values(parameters: list[Tensor], most: float) -> None:
    gradients = gradients_of(parameters)
    if all(type(gradient) is Tensor and not gradient.is_sparse for gradient in gradients):
        clip_grad_value_(parameters, most)
        return
    with torch.no_grad():
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad = parameter.grad.coalesce() if parameter.grad.is_sparse else parameter.grad
                local(_values(parameter.grad)).clamp_(-most, most)


def _scale(tensors: list[Tensor], factor: Tensor) -> None:
    by_kind: dict[Any, list[Tensor]] = collections.defaultdict(list)
    for tensor in tensors:
        by_kind[tensor.device, tensor.dtype, tensor.is_sparse].append(tensor)
    for (device, _, _), alike in by_kind.items():
        lists.mul_(alike, factor.to(device))


def _values(gradient: Tensor) -> Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient


def _over_ranks(parameters: list[Tensor], order: float) -> Tensor:
    """Each tensor or shard counts once, on the first rank that has it.

    Parts that the script has split by hand may have tensors in common. Those show by having the very same norm.
    """
    run = running.run
    mesh, like = run.mesh, local(parameters[0].detach())
    counted = [x for x in parameters if x.grad is not None and run.holders.of(x).copies.rank == 0]
    norms = [
        torch.linalg.vector_norm(local(_values(x)).detach(), order) for x in gradients_of(counted) if local(x).numel()
    ]
    own = torch.stack([norm.to(like.device) for norm in norms]).tolist() if norms else []
    of_part = [norm for norms_of_rank in mesh.alike.gather(own) for norm in norms_of_rank]
    of_parts = dict(mesh.model.gather((mesh.part, of_part)))
    distinct = dict.fromkeys(pair for of_one in of_parts.values() for pair in enumerate(of_one))
    total: Tensor = torch.linalg.vector_norm(
        torch.tensor([0.0, *(norm for _, norm in distinct)], dtype=torch.float64), order
    )
    return total.to(like.device, torch.promote_types(like.dtype, torch.float32).to_real())

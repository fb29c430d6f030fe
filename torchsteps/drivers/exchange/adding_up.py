"""Adding up, after the backward pass, the gradients that DDP cannot take: shards, sparse ones, and those that only
some ranks have."""

import collections
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...ranks.group import Ranks
from ...ranks.holders import Holders
from ...support.tensors import is_sharded, local

_BUCKET_BYTES = 25 * 2**20  # as DDP's
_NONE, _DENSE = -2, -1  # in place of the rows of a sparse gradient


def add_up(parameters: Iterable[Tensor], holders: Holders) -> None:
    """A parameter that none of its ranks has reached keeps no gradient."""
    groups: dict[tuple[Ranks, int], list[Tensor]] = collections.defaultdict(list)
    for parameter in parameters:
        holding = holders.of(parameter)
        groups[holding.peers, holding.divisor].append(parameter)
    for ranks, divisor in sorted(groups, key=lambda key: (key[0].members, key[1])):
        _add_up(groups[ranks, divisor], ranks, divisor)


def settle_placements(parameters: Iterable[Any]) -> None:
    """A layer that all ranks of a model group have, and that each runs on a part of the sequence, gets partial sums."""
    for parameter in parameters:
        gradient = parameter.grad
        if gradient is not None and is_sharded(gradient) and gradient.placements != parameter.placements:
            parameter.grad = gradient.redistribute(placements=parameter.placements)


@torch.no_grad()
def _add_up(parameters: list[Tensor], ranks: Ranks, divisor: int) -> None:
    dense = []
    rows_of_all = zip(*ranks.gather(list(map(_rows_of, parameters))), strict=True)
    for parameter, rows in zip(parameters, rows_of_all, strict=True):
        if _DENSE in rows:
            gradient = parameter.grad
            if gradient is None or gradient.is_sparse:
                gradient = parameter.grad = torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
            dense.append(local(gradient))
        elif max(rows) != _NONE:
            parameter.grad = _sum_of_sparse(parameter, [max(count, 0) for count in rows], ranks) / divisor
    for bundle in _bundles(dense):
        flat = torch.cat([gradient.reshape(-1) for gradient in bundle]).div_(divisor)
        if ranks.size > 1:
            dist.all_reduce(flat, group=ranks.group_for(flat))
        for gradient, part in zip(bundle, flat.split([gradient.numel() for gradient in bundle]), strict=True):  # type: ignore[no-untyped-call]
            gradient.copy_(part.view_as(gradient))


def _rows_of(parameter: Tensor) -> int:
    if parameter.grad is None:
        return _NONE
    if not parameter.grad.is_sparse:
        return _DENSE
    parameter.grad = parameter.grad.coalesce()
    return len(parameter.grad.values())


def _bundles(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    filling: dict[Any, list[Tensor]] = collections.defaultdict(list)
    sizes = collections.Counter[Any]()
    for tensor in tensors:
        kind = tensor.device, tensor.dtype
        filling[kind].append(tensor)
        sizes[kind] += tensor.nbytes
        if sizes[kind] >= _BUCKET_BYTES:
            del sizes[kind]
            yield filling.pop(kind)
    yield from filling.values()


def _sum_of_sparse(parameter: Tensor, counts: list[int], ranks: Ranks) -> Tensor:
    """NCCL has no sum for sparse tensors, so each rank gets the rows of all."""
    gradient = parameter.grad
    if gradient is None:
        indices, values = torch.empty(0, 1, dtype=torch.int64, device=parameter.device), parameter.detach()[:0]
    else:
        indices, values = gradient.indices().T, gradient.values()
    indices, values = (_joined(own, counts, ranks) for own in (indices, values))
    return torch.sparse_coo_tensor(indices.T, values, parameter.shape, check_invariants=False).coalesce()


def _joined(own: Tensor, counts: list[int], ranks: Ranks) -> Tensor:
    if ranks.size == 1:
        return own
    padded = own.new_zeros(max(counts), *own.shape[1:])
    padded[: len(own)] = own
    parts = [torch.empty_like(padded) for _ in counts]
    dist.all_gather(parts, padded, group=ranks.group_for(padded))
    return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

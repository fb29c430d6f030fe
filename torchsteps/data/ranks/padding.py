"""Evaluating each sample once, where a distributed sampler would repeat or drop some."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler

from ...state import walk
from .. import inspection


def sampler_of(loader: DataLoader[Any]) -> Any:
    """That of single samples, or None if the loader's batches are more than so many of those."""
    sampler = inspection.index_sampler(loader)
    if loader.batch_sampler is None:
        return sampler
    return sampler.sampler if type(sampler) is BatchSampler else None


def only_splits(shares: list[Tensor], samples: int | None, may_reorder: bool) -> bool:
    """Whether the ranks' indices hold each sample once, apart from what makes them equally many."""
    every = torch.cat(shares)
    if not samples or abs(len(every) - samples) >= len(shares) or ((every < 0) | (every >= samples)).any():
        return False
    if not may_reorder and any((share[:-1].diff() < 0).any() for share in shares):  # Padding may end with an early one.
        return False
    return int(every.bincount().count_nonzero()) == min(len(every), samples)


def in_order(loader: DataLoader[Any]) -> DataLoader[Any]:
    """A copy that reads its dataset in order, and is shared out batch by batch like any other data."""
    own, sampler = copy.copy(loader), SequentialSampler(loader.dataset)  # type: ignore[arg-type]
    batches: Any = loader.batch_sampler
    if batches is not None:
        batches = BatchSampler(sampler, batches.batch_size, batches.drop_last)
    # A DataLoader refuses to have these set.
    vars(own).update(sampler=sampler, batch_sampler=batches)
    walk.drop_running_workers(own)
    return own

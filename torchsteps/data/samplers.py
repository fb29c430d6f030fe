"""Evaluating each sample once, where a distributed sampler would repeat or drop some."""

import copy
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler

from ..integrations.distributed_samplers import takes_a_share
from ..ranks.group import Ranks
from ..state import walk
from ..support import randomness
from . import inspection


def each_sample_once(source: Any, ranks: Ranks, may_reorder: bool) -> Any:
    """A copy of the loader that reads its dataset in order, if its sampler only splits that among these ranks.

    Such a sampler evens out the shares, and deals single samples in turn. The copy is shared out batch by batch, like
    any other data. Anything else is returned as it is. All ranks must call this.
    """
    sampler = _sampler_of(source)
    own = None
    if takes_a_share(sampler, ranks.size):
        with randomness.preserved(devices=False):
            own = list(sampler)
    is_indices = own is not None and all(isinstance(index, int) for index in own)
    shares = ranks.gather(torch.tensor(own, dtype=torch.int64, device="cpu") if is_indices else None)
    indices = [share for share in shares if share is not None]
    if len(indices) < ranks.size or not _splits_evenly(indices, inspection.samples_of(source)):
        return source
    # Padding may end a share with an early sample.
    if not may_reorder and any((share[:-1].diff() < 0).any() for share in indices):
        return source
    return _in_order(source)


def _sampler_of(source: Any) -> Any:
    if not inspection.is_indexed_loader(source):
        return None
    sampler = inspection.index_sampler(source)
    if source.batch_sampler is None:
        return sampler
    return sampler.sampler if type(sampler) is BatchSampler else None


def _splits_evenly(shares: list[torch.Tensor], samples: int | None) -> bool:
    """Whether the shares hold each sample once, apart from what makes them equally long."""
    every = torch.cat(shares)
    if not samples or abs(len(every) - samples) >= len(shares) or ((every < 0) | (every >= samples)).any():
        return False
    return int(every.bincount().count_nonzero()) == min(len(every), samples)


def _in_order(loader: DataLoader[Any]) -> DataLoader[Any]:
    own, sampler = copy.copy(loader), SequentialSampler(loader.dataset)  # type: ignore[arg-type]
    batches: Any = loader.batch_sampler
    if batches is not None:
        batches = BatchSampler(sampler, batches.batch_size, batches.drop_last)
    # A DataLoader refuses to have these set.
    vars(own).update(sampler=sampler, batch_sampler=batches, **dict.fromkeys(walk.running_workers(loader)))
    return own

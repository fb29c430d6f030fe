"""Whether a map-style dataset gives what comes next, whatever the key. All ranks must ask.

Dealing its keys would give every rank the same samples. To find out takes loading, so there must first be a sign of it.
"""

from contextlib import suppress
from typing import Any

from torch.utils.data import DataLoader

from ...ranks.group import Ranks
from ...support import read_ahead
from .. import inspection, nearby
from ..fingerprints import whole_prints
from ..open_files import OpenFiles, hides_its_place
from . import probes

_SAMPLES = 2  # to load at once


def before_loading(loaders: list[DataLoader[Any]], ranks: Ranks, has_one_attempt: bool) -> bool | None:
    """None if it can wait for the first batch. It cannot if that would move something for good."""
    near = nearby.things_near([[x.dataset, x.collate_fn] for x in loaders if inspection.loads_with_own_code(x)])
    files = OpenFiles(near)
    if any(ranks.gather(not files.can_go_back or any(map(hides_its_place, near.values())))):
        return True  # Reading it as a stream is right for any dataset.
    if any(ranks.gather(bool(files))):
        return _load_alike(loaders, ranks, _SAMPLES)
    return _load_alike(loaders, ranks, samples=1) if any(ranks.gather(has_one_attempt)) else None


def after_first_batch(
    loaders: list[DataLoader[Any]], ranks: Ranks, batches: list[Any], has_changed: bool
) -> bool | None:
    """None unless several ranks have one.

    The signs are that it has changed a dataset, and, as that may be out of sight, a part of it that all have alike.
    """
    of_ranks, have_changed = zip(*ranks.gather((whole_prints(batches), has_changed)), strict=True)
    prints = [own for own in of_ranks if own]
    if len(prints) < 2:
        return None
    is_suspect = any(have_changed) or any(len(set(part)) == 1 for part in zip(*prints, strict=False))
    return is_suspect and _load_alike(loaders, ranks, _SAMPLES if batches else 0)


def _load_alike(loaders: list[DataLoader[Any]], ranks: Ranks, samples: int) -> bool:
    """Whether one of them gives all ranks the same for other keys, and something else if it is asked again."""
    read_ahead.settle()
    own = [_load_twice(loader, ranks.rank, samples) for loader in loaders] if samples else None
    for of_ranks in zip(*filter(None, ranks.gather(own)), strict=False):
        loads = of_ranks[0]
        if loads and loads[0] != loads[1] and all(others == loads for others in of_ranks):
            return True
    return False


def _load_twice(loader: DataLoader[Any], rank: int, samples: int) -> list[list[int]]:
    """Empty if that fails. Its keys may be no numbers."""
    if not inspection.loads_with_own_code(loader):
        return []
    with suppress(Exception):
        indices = inspection.some_indices(loader.dataset, samples, number=rank)
        return probes.prints_of_batch(loader, indices[0] if loader.batch_sampler is None else indices, 2, rank)
    return []

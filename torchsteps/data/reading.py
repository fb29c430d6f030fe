"""Starting a pass over data at any batch, for any rank."""

import collections
import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from ..ranks.group import Ranks
from ..state import walk
from ..support import randomness
from . import inspection
from .batches import Batches, draw_seed, share_of


@dataclass(frozen=True)
class Request:
    """Which of the data's batches are wanted."""

    start: int  # how many of them to leave out
    ranks: Ranks  # who shares the rest
    seed: Callable[[int], int] | None  # the seed of each batch, by its number
    first_cycle: bool


def can_skip(source: Any, seeded: bool) -> bool:
    """Whether leaving batches out, without loading them, changes nothing for those that follow."""
    if inspection.is_indexed_loader(source):
        in_process = not source.num_workers or inspection.loads_without_chance(source)
        return inspection.has_steady_sampler(source) and (seeded or in_process)
    return source is None or inspection.is_sequence(source) or type(source) is Batches


class BatchReader:
    """Makes iterators. It keeps the copy of a loader that it reads through, for the sake of persistent workers."""

    def __init__(self) -> None:
        self._copy: tuple[Any, Any] | None = None

    def forget_workers(self) -> None:
        self._copy = None

    def read(self, source: Any, request: Request) -> Iterator[Any]:
        ranks, start = request.ranks, request.start
        if source is None:
            return itertools.repeat(None)
        if inspection.is_sequence(source):
            if start or ranks.size > 1:
                return map(source.__getitem__, range(start + ranks.rank, len(source), ranks.size))
            return iter(source)  # type: ignore[no-any-return]
        if not (start or request.seed or ranks.size > 1):
            return iter(source)  # type: ignore[no-any-return]  # Just what the plain loop does.
        if type(source) is Batches:
            return share_of(source, start, ranks, _dealt)
        if inspection.is_indexed_loader(source):
            return self._through_copy(source, request)
        return _dealt(_after(_fetched(source, request), start), ranks, getattr(source, "drop_last", False))

    def _through_copy(self, loader: DataLoader[Any], request: Request) -> Iterator[Any]:
        """Read through a copy of the loader whose sampler is ours. The random draws are those of the original."""
        ranks = request.ranks
        with ranks.in_unison():
            indices = iter(inspection.index_sampler(loader))
            seeds_workers = request.first_cycle or not inspection.has_persistent_workers(loader)
            base_seed = draw_seed(loader.generator) if seeds_workers else None
        numbered = _after(_in_unison(enumerate(indices), ranks), request.start)
        mine = _dealt(numbered, ranks, getattr(loader.batch_sampler, "drop_last", False))
        seed = request.seed
        if self._copy is None or self._copy[0] is not loader:
            self._copy = loader, _copy_of(loader, seeded=seed is not None)
        own = self._copy[1]
        inspection.index_sampler(own).keys = ((seed(number), key) if seed else key for number, key in mine)
        own.generator = torch.Generator().manual_seed(randomness.derive(base_seed, ranks.rank))
        return iter(own)


class _Keys:
    """A sampler that yields what it is told to."""

    keys: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.keys


class _SeededBatches(Dataset[Any]):
    """Makes a whole batch under a seed of its own, in whichever process loads it."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset: Any = loader.dataset
        self._collate, self._batched = loader.collate_fn, loader.batch_sampler is not None

    def __getitem__(self, key: tuple[int, Any]) -> Any:
        seed, index = key
        with randomness.preserved(devices=False):
            randomness.seed_host(seed)
            if not self._batched:
                return self._collate(self.dataset[index])
            if getattr(self.dataset, "__getitems__", None):
                return self._collate(self.dataset.__getitems__(index))
            return self._collate([self.dataset[row] for row in index])


class _InitWorker:
    """Shows a user's ``worker_init_fn`` the user's own dataset."""

    def __init__(self, function: Callable[[int], None]) -> None:
        self.function = function

    def __call__(self, worker: int) -> None:
        info: Any = torch.utils.data.get_worker_info()
        object.__setattr__(info, "dataset", info.dataset.dataset)
        self.function(worker)


def _as_is(batch: Any) -> Any:
    return batch


def _copy_of(loader: DataLoader[Any], seeded: bool) -> DataLoader[Any]:
    own = copy.copy(loader)
    changes: dict[str, Any] = {"sampler" if loader.batch_sampler is None else "batch_sampler": _Keys()}
    if seeded:
        changes = {"dataset": _SeededBatches(loader), "sampler": _Keys(), "batch_sampler": None, "collate_fn": _as_is}
        changes["worker_init_fn"] = loader.worker_init_fn and _InitWorker(loader.worker_init_fn)
    vars(own).update(changes, **dict.fromkeys(walk.running_workers(loader)))  # A DataLoader refuses to have these set.
    return own


def _in_unison(keys: Iterator[Any], ranks: Ranks) -> Iterator[Any]:
    """``keys``, the same on all ranks. They are drawn many at a time, as changing generators is slow."""

    def chunk() -> list[Any]:
        with ranks.in_unison():
            return list(itertools.islice(keys, 256))

    return keys if ranks.size == 1 else itertools.chain.from_iterable(iter(chunk, []))


def _after(items: Iterator[Any], start: int) -> Iterator[Any]:
    """Drop exactly ``start`` items now. One more could already be a draw that the saved run had yet to make."""
    collections.deque(itertools.islice(items, start), maxlen=0)
    return items


def _fetched(source: Any, request: Request) -> Iterator[Any]:
    """The batches of any iterable, each made with the random numbers that the request calls for."""

    def make(number: int, action: Callable[[], Any]) -> Any:
        if request.seed is None:
            with request.ranks.in_unison():
                return action()
        with randomness.preserved(devices=False):
            randomness.seed_host(request.seed(number))
            return action()

    iterator, numbers = make(-1, lambda: iter(source)), itertools.count()
    chunks = iter(lambda: make(next(numbers), lambda: list(itertools.islice(iterator, 1))), [])
    return itertools.chain.from_iterable(chunks)


def _dealt(items: Iterator[Any], ranks: Ranks, drop_last: bool) -> Iterator[Any]:
    """This rank's item of each round. Together the ranks have what one process has with a batch that much larger."""
    if ranks.size == 1:
        return items
    rounds = iter(lambda: list(itertools.islice(items, ranks.size)), [])
    return (hand[ranks.rank] for hand in rounds if len(hand) > (ranks.size - 1 if drop_last else ranks.rank))

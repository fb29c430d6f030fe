"""Data that goes on with an iterator from one cycle into the next, as scripts write it."""

import itertools
import random

import torch
from torch.utils.data import DataLoader, IterableDataset

from tests.data import kinds

CYCLE = 7  # batches


def forever(loader):
    while True:
        yield from loader


def numbered(loader):
    for lap in itertools.count():
        for batch in loader:
            yield batch + lap / 8


def summing(loader):
    total = 0
    for batch in forever(loader):
        total = total / 2 + batch
        yield total


def in_slices(batches):
    return lambda: itertools.islice(batches, CYCLE)


class Lazy(kinds.Wrapper):
    """It makes its iterator in the first cycle."""

    batches = None

    def __init__(self, loader, make=forever):
        super().__init__(loader)
        self.make = make

    def __len__(self):
        return CYCLE

    def __iter__(self):
        if self.batches is None:
            self.batches = self.make(self.loader)
        for _ in range(CYCLE):
            yield next(self.batches)


class InLists(Lazy):
    def __iter__(self):
        self.batches = self.batches or [forever(self.loader), itertools.cycle([0, 1 / 4, 1 / 2])]
        return (sum(map(next, self.batches)) for _ in range(CYCLE))


class KeptLater(Lazy):
    """It makes its iterator anew in each of the first cycles."""

    cycles = 0

    def __iter__(self):
        self.cycles += 1
        if self.cycles <= 3 or self.batches is None:
            self.batches = summing(self.loader)
        return itertools.islice(self.batches, CYCLE)


class MadeAnew(Lazy):
    """It leaves an iterator behind, and drops that only as the next cycle is asked for a batch."""

    def __iter__(self):
        self.batches = summing(self.loader)
        for _ in range(CYCLE):
            yield next(self.batches)


def anew_in_a_variable(loader):
    def cycle():
        nonlocal batches
        batches = summing(loader)
        yield from itertools.islice(batches, CYCLE)

    batches = None
    return cycle


def asked_in_turn(*sources):
    """As the runner of LAVIS."""
    return lambda: (next(random.choice(sources)) for _ in range(CYCLE))


def made_into_lists(batches):
    return lambda: [next(batches) for _ in range(CYCLE)]


def after_a_warm_up(loader):
    def first_few():
        yield from itertools.islice(loader, 3)

    warm_up = first_few()
    return lambda: itertools.chain(warm_up, itertools.islice(loader, CYCLE))


def peeked(loader):
    batches = forever(loader)
    next(batches)
    return in_slices(batches)


class Repeating(kinds.Wrapper):
    """As Catalyst's BatchLimitLoaderWrapper: a new iterator reads the old one."""

    def __init__(self, loader):
        super().__init__(loader)
        self.first = iter(loader)

    def __iter__(self):
        self.first, self.batches = itertools.tee(self.first)
        return self

    __next__ = kinds.Generating.__next__


class EndlessSampler:
    def __init__(self, length):
        self.indices = forever(torch.utils.data.RandomSampler(range(length)))

    def __iter__(self):
        return itertools.islice(self.indices, 2 * CYCLE)


class GoingOn(IterableDataset):
    def __init__(self, stream):
        self.samples = forever(stream)

    def __iter__(self):
        return itertools.islice(self.samples, 2 * CYCLE)


def like(loader, dataset=None, **options):
    workers = {"num_workers": loader.num_workers, "persistent_workers": loader.persistent_workers}
    return DataLoader(loader.dataset if dataset is None else dataset, 2, **workers, **options)


def stream_like(loader):
    return kinds.Stream(len(loader.dataset), loader.dataset.loads)


def shard_after_shard(loader):
    shards = itertools.cycle([range(8), range(8, 20), range(3, 13)])
    return lambda: like(loader, torch.utils.data.Subset(loader.dataset, next(shards)), shuffle=True)


FORGETFUL = {
    "slices of a generator": lambda loader: in_slices(forever(loader)),
    "one that is a batch ahead": lambda loader: in_slices(forever(kinds.Prefetch(loader))),
    "made in the first cycle": Lazy,
    "made again as it ends": lambda loader: asked_in_turn(kinds.Forever(kinds.Prefetch(loader))),
}
ALL = FORGETFUL | {
    "one that counts its laps": lambda loader: in_slices(numbered(loader)),
    "one that sums": lambda loader: in_slices(summing(loader)),
    "made in the first cycle, and sums": lambda loader: Lazy(loader, summing),
    "one that keeps its first lap": lambda loader: Lazy(loader, itertools.cycle),
    "in a list": InLists,
    "kept only later": KeptLater,
    "made anew": MadeAnew,
    "one that reads the old": Repeating,
    "in a sampler": lambda loader: like(loader, sampler=EndlessSampler(len(loader.dataset))),
    "in a stream": lambda loader: like(loader, GoingOn(stream_like(loader))),
    "a begun pass over a stream": lambda loader: asked_in_turn(kinds.Forever(like(loader, stream_like(loader)))),
    "shard after shard": shard_after_shard,
    "two in turn": lambda loader: asked_in_turn(forever(kinds.Prefetch(loader)), numbered([next(iter(loader))])),
    "made into lists": lambda loader: made_into_lists(summing(loader)),
    "one that is used up": after_a_warm_up,
    "one that the script has begun": peeked,
    "one around another": lambda loader: in_slices(map(kinds.erased, forever(loader))),
    "a generator of a generator": lambda loader: in_slices(numbered(forever(loader))),
}

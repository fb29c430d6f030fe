"""Data that goes on with an iterator from one cycle into the next, as scripts write it. Each takes a loader."""

import itertools
import random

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


def asked_in_turn(*sources):
    """As the runner of LAVIS."""
    return lambda: (next(random.choice(sources)) for _ in range(CYCLE))


def made_into_lists(batches):
    return lambda: [next(batches) for _ in range(CYCLE)]


def after_a_warm_up(loader):
    warm_up = (lambda: (yield from itertools.islice(loader, 3)))()
    return lambda: itertools.chain(warm_up, itertools.islice(loader, CYCLE))


def peeked(loader):
    batches = forever(loader)
    next(batches)
    return in_slices(batches)


FORGETFUL = {
    "slices of a generator": lambda loader: in_slices(forever(loader)),
    "one that is a batch ahead": lambda loader: in_slices(forever(kinds.Prefetch(loader))),
    "made in the first cycle": Lazy,
}
ALL = FORGETFUL | {
    "one that counts its laps": lambda loader: in_slices(numbered(loader)),
    "one that sums": lambda loader: in_slices(summing(loader)),
    "made in the first cycle, and sums": lambda loader: Lazy(loader, summing),
    "one that keeps its first lap": lambda loader: Lazy(loader, itertools.cycle),
    "in a list": InLists,
    "made again as it ends": lambda loader: asked_in_turn(kinds.Forever(kinds.Prefetch(loader))),
    "two in turn": lambda loader: asked_in_turn(forever(kinds.Prefetch(loader)), numbered([next(iter(loader))])),
    "made into lists": lambda loader: made_into_lists(summing(loader)),
    "one that is used up": after_a_warm_up,
    "one that the script has begun": peeked,
    "one around another": lambda loader: in_slices(map(kinds.erased, forever(loader))),
    "a generator of a generator": lambda loader: in_slices(numbered(forever(loader))),
}

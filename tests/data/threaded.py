"""Data that reads ahead in a thread, as scripts write it. The thread and the step draw from different generators."""

import collections
import contextlib
import functools
import gc
import itertools
import queue
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch.utils.data import DataLoader

import torchsteps as ts
from tests.data import kinds, lasting
from tests.resuming import StopAt

AHEAD = 3


class Background(threading.Thread):
    """As the iterator of prefetch_generator."""

    def __init__(self, batches, pause=0):
        super().__init__(daemon=True)
        self.ready, self.batches, self.pause = queue.Queue(AHEAD), batches, pause
        self.start()

    def run(self):
        for batch in self.batches:
            self.ready.put(batch)
            time.sleep(self.pause)
        self.ready.put(None)

    def __iter__(self):
        return self

    def __next__(self):
        if (batch := self.ready.get()) is None:
            raise StopIteration
        return batch


class InBackground(DataLoader):
    def __iter__(self):
        return Background(super().__iter__())


def as_subclass(loader, cls=InBackground):
    loader.__class__ = cls
    return loader


class ItsOwnIterator(DataLoader):
    """As the loader of insightface."""

    def __iter__(self):
        self.batches = Background(super().__iter__())
        self.upcoming = next(self.batches, None)
        return self

    __next__ = kinds.BeginsAnew.__next__


class Polling(kinds.Wrapper):
    """As MONAI's ThreadBuffer: it keeps its queue, and ends when its thread has."""

    def __init__(self, loader):
        super().__init__(loader)
        self.ready = queue.Queue(AHEAD)

    def fill(self, is_over):
        for batch in self.loader:
            while not is_over.is_set():
                with contextlib.suppress(queue.Full):
                    self.ready.put(batch, timeout=0.01)
                    break
            else:
                return

    def __iter__(self):
        is_over = threading.Event()
        (thread := threading.Thread(target=self.fill, args=[is_over], daemon=True)).start()
        try:
            while thread.is_alive() or not self.ready.empty():
                with contextlib.suppress(queue.Empty):
                    yield self.ready.get(timeout=0.01)
        finally:
            is_over.set()
            thread.join()


class Counted(kinds.Wrapper):
    """It is its own iterator, keeps its queue, and sets its count while its thread begins."""

    def __init__(self, loader):
        super().__init__(loader)
        self.ready, self.count = queue.Queue(AHEAD), 0

    def fill(self):
        for batch in self.loader:
            self.ready.put(batch)

    def __iter__(self):
        self.thread = threading.Thread(target=self.fill, daemon=True)
        self.thread.start()
        self.count = 0
        return self

    def __next__(self):
        if self.count == len(self):
            self.thread.join()
            raise StopIteration
        self.count += 1
        return self.ready.get()


class Lasting(Counted):
    """One thread serves all cycles."""

    def __init__(self, loader):
        super().__init__(loader)
        self.thread = threading.Thread(target=self.fill, daemon=True)
        self.thread.start()

    def fill(self):
        while True:
            super().fill()

    def __iter__(self):
        return (self.ready.get() for _ in range(len(self)))


class LastingFromItsFirstCycle(Lasting):
    def __init__(self, loader):
        Counted.__init__(self, loader)
        self.thread = None

    def __iter__(self):
        if self.thread is None:
            self.thread = threading.Thread(target=self.fill, daemon=True)
            self.thread.start()
        return super().__iter__()


def in_thread(batches, is_daemon=True, pause=0):
    ready = queue.Queue(AHEAD)

    def fill():
        for batch in batches():
            ready.put(batch)
            time.sleep(pause)
        ready.put(None)

    threading.Thread(target=fill, daemon=is_daemon).start()
    while (batch := ready.get()) is not None:
        yield batch


class Opening(kinds.Wrapper):
    """Its thread begins the pass too."""

    pause = 0

    def __iter__(self):
        return in_thread(self.batches, pause=self.pause)

    def batches(self):
        yield from self.loader


class Slow(Opening):
    """The step finds its queue empty."""

    pause = 0.004


class NoDaemon(Opening):
    def __iter__(self):
        return in_thread(self.batches, is_daemon=False)


class Augmenting(Opening):
    def batches(self):
        return map(kinds.erased, self.loader)


class AroundOneThatLasts(Opening):
    """A new thread for each cycle goes on with a generator of the first."""

    laps = None

    def batches(self):
        self.laps = self.laps or lasting.forever(self.loader)
        return (next(self.laps) for _ in range(len(self)))


class Twice(Opening):
    def __len__(self):
        return 2 * len(self.loader)

    def batches(self):
        return itertools.chain(self.loader, self.loader)


class Pairs(Opening):
    def __len__(self):
        return len(self.loader) // 2

    def batches(self):
        batches = iter(self.loader)
        return map(torch.cat, zip(batches, batches, strict=False))


class Pool(kinds.Wrapper):
    def __iter__(self):
        batches = iter(self.loader)
        with ThreadPoolExecutor(1) as pool:
            coming = collections.deque(pool.submit(next, batches, None) for _ in range(AHEAD))
            while (batch := coming.popleft().result()) is not None:
                coming.append(pool.submit(next, batches, None))
                yield batch


class Noisy(kinds.Wrapper):
    """It draws from the step's generator, in the step's thread."""

    def __iter__(self):
        return (batch + np.random.rand() / 8 for batch in self.loader)


class Tokens:
    """No loader: its thread moves a position along, and draws."""

    def __init__(self, length):
        self.length, self.position = length, 0

    def __iter__(self):
        return in_thread(self.batches, pause=0.001)

    def batches(self):
        for _ in range(self.length):
            self.position += 1
            yield kinds.sample(self.position, random.random()).reshape(1)


class SlowTokens(Tokens):
    """It keeps each cycle's iterator in an attribute."""

    def __iter__(self):
        self.ready = Background(self.batches(), pause=0.005)
        return self.ready


class Note(kinds.Note):
    def forward(self, module, batch):
        self.seen.append(batch.tolist())
        return module.weight.sum() * np.random.rand()


def noted_batches(make_data, folder, stops, epochs=2, **options):
    """What the step gets, in a script that is started again after each stop."""
    for stop in [*stops, None]:
        ts.seed(0)
        model, step, data = torch.nn.Linear(1, 1), Note(), make_data()
        stage = step | ts.Optimize(torch.optim.SGD(model.parameters(), 0.1)) | ts.Iteration(model, data, **options)
        (stage | ts.Epoch(epochs) | StopAt(stop) | ts.Checkpoint(folder)).run(verbose=False)
        del stage, data
        gc.collect()  # Python can hang if that joins a pool's thread from one that is just starting.
    return step.seen


def plain_batches(make_data, epochs=2, batches=None, limit=None):
    ts.seed(0)
    torch.nn.Linear(1, 1)
    data, seen = make_data(), []

    def cycle():
        return data() if callable(data) else data

    endless = itertools.chain.from_iterable(iter(cycle, None))
    for _ in range(epochs):
        for batch in itertools.islice(endless if batches else cycle(), batches or limit):
            seen.append(batch.tolist())
            np.random.rand()
        time.sleep(0.2 if limit or batches else 0)  # A thread that is left behind fills its queue.
    return seen


def with_generators(make):
    """Two loaders side by side. Their threads would race for the global generator."""
    first, second = (as_subclass(make(generator=torch.Generator().manual_seed(seed))) for seed in (1, 2))
    return lambda: map(torch.cat, zip(first, second, strict=True))


def in_one_thread(make):
    first, second = make(), make()
    return lambda: in_thread(lambda: map(torch.cat, zip(first, second, strict=True)))


def one_after_another(make):
    return functools.partial(lambda a, b: itertools.chain(a, b), as_subclass(make()), as_subclass(make()))


WRAPPERS = {
    "a generator": lambda make: kinds.Threaded(make()),
    "a subclass": lambda make: as_subclass(make()),
    "its own iterator": lambda make: as_subclass(make(), ItsOwnIterator),
    "a function that starts it": lambda make: functools.partial(Background, make()),
    "one that polls": lambda make: functools.partial(lambda loader: iter(Polling(loader)), make()),
    "the same, keeping its queue": lambda make: Polling(make()),
    "one that counts": lambda make: Counted(make()),
    "one that begins the pass": lambda make: Opening(make()),
    "a slow one": lambda make: Slow(make()),
    "one that augments": lambda make: Augmenting(make()),
    "two passes": lambda make: Twice(make()),
    "pairs": lambda make: Pairs(make()),
    "a pool": lambda make: Pool(make()),
    "around another wrapper": lambda make: Opening(kinds.Prefetch(make())),
    "side by side": with_generators,
    "two in one thread": in_one_thread,
    "one after another": one_after_another,
    "no loader": lambda make: Tokens(15),
}
LASTING = {
    "begun by the script": Lasting,
    "begun in the first cycle": LastingFromItsFirstCycle,
    "around a generator": AroundOneThatLasts,
    "an iterator": lambda loader: lasting.in_slices(Background(lasting.forever(loader))),
    "in a generator": lambda loader: lasting.in_slices(in_thread(functools.partial(lasting.forever, loader))),
}

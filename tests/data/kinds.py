"""Datasets, samplers and wrappers as scripts write them. A sample is its number, plus a fraction that is drawn."""

import copy
import io
import itertools
import os
import queue
import random
import threading
import time

import datasets
import numpy as np
import pyarrow
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info
from tqdm import tqdm

import torchsteps as ts
from tests.resuming import StopAt


class Loads:
    """Notes the samples that any process loads. A counter would be saved, and put back."""

    def __init__(self, folder):
        self.folder = str(folder)

    def path(self):
        return f"{self.folder}/loads-{os.environ.get('RANK', 0)}"

    def note(self, number):
        with open(self.path(), "a") as file:
            file.write(f"{number} ")

    def take(self):
        """Those of this rank since the last time."""
        with open(self.path(), "a+") as file:
            file.seek(0)
            numbers = list(map(int, file.read().split()))
            file.truncate(0)
        return numbers


def sample(number, *draws):
    return torch.tensor(number + sum(map(float, draws)) % 1 / 2, dtype=torch.float64)


class Rows(Dataset):
    def __init__(self, length, loads):
        self.length, self.loads = length, loads

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.loads.note(index)
        return sample(index, *self.draws())

    def draws(self):
        return ()


class Augmented(Rows):
    def draws(self):
        return torch.rand(()), random.random(), np.random.randn()


class Jitter:
    def __init__(self):
        self.generators = np.random.RandomState(1), np.random.default_rng(2)
        self.other = random.Random(3)

    def __call__(self):
        return *(generator.random() for generator in self.generators), self.other.random()


class WithTransforms(Rows):
    """As with MONAI and albumentations."""

    def __init__(self, *args):
        super().__init__(*args)
        self.transforms = [Jitter(), Jitter()]

    def draws(self):
        return [draw for transform in self.transforms for draw in transform()]


def seed_transforms(worker):
    info = get_worker_info()
    for transform in getattr(info.dataset, "transforms", ()):
        transform.other = random.Random(info.seed)
    np.random.seed(worker + random.randrange(99))


class LateGenerator(Rows):
    generator = None

    def draws(self):
        if self.generator is None:
            self.generator = np.random.default_rng(int(torch.randint(999, ())))
        return (self.generator.random(),)


class Remembering(Rows):
    """It counts, and mixes in one of the latest samples, as a mosaic does."""

    def __init__(self, *args):
        super().__init__(*args)
        self.count, self.latest = 0, []

    def __getitem__(self, index):
        self.count += 1
        self.latest.append(index)
        del self.latest[:-5]
        return super().__getitem__(index)

    def draws(self):
        return self.count / 7, random.choice(self.latest) / 11


class Caching(Augmented):
    def __init__(self, *args):
        super().__init__(*args)
        self.cache = {}

    def __getitem__(self, index):
        self.cache.setdefault(index, torch.zeros(()))
        return super().__getitem__(index) + self.cache[index]


MAPS = {cls.__name__: cls for cls in (Rows, Augmented, WithTransforms, LateGenerator, Remembering, Caching)}


class Stream(IterableDataset):
    """Its workers get unequal parts."""

    def __init__(self, length, loads):
        self.length, self.loads = length, loads

    def numbers(self):
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        return [number for number in range(self.length) if min(number % (workers + 1), workers - 1) == worker]

    def load(self, number):
        self.loads.note(number)
        return sample(number, torch.rand(()), random.random())

    def __iter__(self):
        return map(self.load, self.numbers())


class StreamWithState(Stream):
    place = start = 0

    def __iter__(self):
        self.place, self.start = self.start, 0
        for number in self.numbers()[self.place :]:
            self.place += 1
            yield self.load(number)

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = self.start = state["place"]


class Rewinding(StreamWithState):
    """As the example in torchdata's manual: its state says where the next pass begins."""

    def __iter__(self):
        for number in self.numbers()[self.place :]:
            self.place += 1
            yield self.load(number)
        self.place = 0

    def load_state_dict(self, state):
        self.place = state["place"]


class Windows(Stream):
    def __iter__(self):
        while True:
            start = random.randrange(self.length)
            yield self.load(start)


def of_hugging_face(length, loads):
    def load(row):
        loads.note(row["id"])
        return {"id": row["id"] + random.random() / 2}

    table = datasets.Dataset(pyarrow.table({"id": list(range(length))}), fingerprint=f"rows{length}")
    return table.to_iterable_dataset(3).map(load)


STREAMS = {
    "Stream": Stream,
    "Rewinding": Rewinding,
    "Windows": Windows,
    "Hugging Face": of_hugging_face,
    "Shuffled rows": lambda *args: ts.Shuffled(Augmented(*args), buffer=8),
    "Shuffled with state": lambda *args: ts.Shuffled(StreamWithState(*args), buffer=8),
    "Shuffled Hugging Face": lambda *args: ts.Shuffled(of_hugging_face(*args), buffer=8),
    "Shuffled stream": lambda *args: ts.Shuffled(Stream(*args), buffer=8),
}


class DrawsAsItGoes:
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __iter__(self):
        waiting = list(range(self.length))
        while waiting:
            yield waiting.pop(int(torch.randint(len(waiting), ())))


class Buckets:
    """A batch sampler that shuffles as soon as it is asked, and counts its passes."""

    def __init__(self, length, size):
        self.length, self.size, self.passes = length, size, 0

    def __len__(self):
        return -(-self.length // self.size)

    def __iter__(self):
        self.passes += 1
        order = random.Random(self.passes).sample(range(self.length), self.length)
        batches = [order[first : first + self.size] for first in range(0, self.length, self.size)]
        random.shuffle(batches)
        return iter(batches)


SAMPLERS = {
    "in order": lambda length, size: {"batch_size": size},
    "shuffled": lambda length, size: {"batch_size": size, "shuffle": True},
    "own generator": lambda n, size: {
        "batch_size": size,
        "shuffle": True,
        "generator": torch.Generator().manual_seed(1),
    },
    "draws as it goes": lambda length, size: {"batch_size": size, "sampler": DrawsAsItGoes(length)},
    "buckets": lambda length, size: {"batch_sampler": Buckets(length, size)},
}


def values_of(batch):
    return batch["id"] if isinstance(batch, dict) else batch


def erased(batch):
    return values_of(batch) + random.random() / 8


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __len__(self):
        return len(self.loader)


class Prefetch(Wrapper):
    """As timm's: it is one batch ahead, and augments."""

    def __iter__(self):
        ready = None
        for batch in self.loader:
            upcoming = erased(batch)
            if ready is not None:
                yield ready
            ready = upcoming
        if ready is not None:
            yield ready


class Counting(Wrapper):
    def __iter__(self):
        for number, batch in enumerate(self.loader):
            yield values_of(batch) + (number % 5 == 0) / 8


class Converting:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return self

    def __next__(self):
        return erased(next(self.batches))


class WithIterator(Wrapper):
    def __iter__(self):
        return Converting(iter(self.loader))


class BeginsAnew(Wrapper):
    """It is its own iterator and one batch ahead, as prefetchers for a GPU are."""

    def __iter__(self):
        self.batches = iter(self.loader)
        self.upcoming = next(self.batches, None)
        return self

    def __next__(self):
        if (batch := self.upcoming) is None:
            raise StopIteration
        self.upcoming = next(self.batches, None)
        return batch


class Generating(Wrapper):
    """It is its own iterator, and holds another."""

    def __iter__(self):
        self.batches = (erased(batch) for batch in self.loader)
        return self

    def __next__(self):
        return next(self.batches)


class ResetAsMade(Generating):
    def __init__(self, loader):
        super().__init__(loader)
        iter(self)

    def __iter__(self):
        self.batches = map(erased, self.loader)
        return self


class Combined:
    """As Lightning's CombinedLoader: an iterator of another class reads the loaders."""

    def __init__(self, *loaders):
        self.loaders = loaders

    def __iter__(self):
        self._iterator = iter(_SideBySide(self.loaders))  # A loader has that name too.
        return self

    def __next__(self):
        return next(self._iterator)


class _SideBySide:
    def __init__(self, loaders):
        self.loaders = loaders

    def __iter__(self):
        self.passes = list(map(iter, self.loaders))
        return self

    def __next__(self):
        return torch.cat([next(batches) for batches in self.passes])


class Forever:
    """As the IterLoader of mmcv."""

    def __init__(self, loader):
        self.loader, self.batches = loader, iter(loader)

    def __iter__(self):
        return self

    def __next__(self):
        if (batch := next(self.batches, None)) is None:
            self.batches = iter(self.loader)
            batch = next(self.batches)
        return batch


class OwnIterator:
    """Batches of indices, or of samples."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length // 2

    def __iter__(self):
        self.waiting = torch.randperm(self.length).view(-1, 2).tolist()
        return self

    def __next__(self):
        if not self.waiting:
            raise StopIteration
        return self.waiting.pop()


class Threaded(Wrapper):
    def __iter__(self):
        ready, batches = queue.Queue(2), iter(self.loader)

        def fill():
            for batch in batches:
                ready.put(batch)
            ready.put(None)

        threading.Thread(target=fill, daemon=True).start()
        while (batch := ready.get()) is not None:
            yield batch


class Erasing(DataLoader):
    def __iter__(self):
        return map(erased, super().__iter__())


class Repeating:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


class OneLongPass(DataLoader):
    """As timm's MultiEpochsDataLoader."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        vars(self).update(batch_sampler=Repeating(self.batch_sampler), batches=None)

    def __len__(self):
        return len(self.batch_sampler.sampler)

    def __iter__(self):
        if self.batches is None:
            self.batches = super().__iter__()
        for _ in range(len(self)):
            yield next(self.batches)


class BegunAtOnce(OneLongPass):
    """As YOLO's InfiniteDataLoader."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.batches = DataLoader.__iter__(self)


class KeepsOnlyThePass:
    """As DomainBed's FastDataLoader."""

    def __init__(self, loader):
        self.length, sampler = len(loader), Repeating(loader.batch_sampler)
        self.batches = iter(DataLoader(loader.dataset, batch_sampler=sampler, num_workers=loader.num_workers))

    def __len__(self):
        return self.length

    def __iter__(self):
        for _ in range(len(self)):
            yield next(self.batches)


def with_bar(loader):
    def batches():
        yield from tqdm(loader, file=io.StringIO(), mininterval=0)

    return batches


def timed(loader):
    """As the log_every of DeiT."""

    def batches():
        began, seconds = time.time(), []
        for batch in loader:
            yield batch
            seconds.append((time.time() - began) / (len(seconds) + 1))
        seconds.append((time.time() - began) / len(loader))

    return batches


def as_subclass(loader):
    own = copy.copy(loader)
    own.__class__ = Erasing
    return own


def laps(loader):
    def endless():
        while True:
            yield from loader

    return endless


WRAPPERS = {
    "none": lambda loader: loader,
    "prefetch": Prefetch,
    "counting": Counting,
    "iterator": WithIterator,
    "its own iterator": BeginsAnew,
    "one that holds another": Generating,
    "subclass": as_subclass,
    "function": lambda loader: lambda: (erased(batch) for batch in loader),
    "laps": laps,
    "timed": timed,
}


class Note(ts.steps.Train):
    """It notes each batch, and draws from all generators, as dropout and mixup do."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, module, batch):
        self.seen.append(values_of(batch).tolist())
        return module.weight.sum() * step_draws()


def noted_batches(make_data, folder=None, stops=(), epochs=2, each_start=lambda: None, **options):
    """What the step gets, in a script that is started again after each stop."""
    for number, stop in enumerate([*stops, None]):
        ts.seed(0)
        model, step, data = torch.nn.Linear(1, 1), Note(), make_data()
        if number:
            step_draws()  # A resume must not lean on where the script has left the generators.
        stage = step | ts.Optimize(torch.optim.SGD(model.parameters(), 0.1)) | ts.Iteration(model, data, **options)
        run = stage | ts.Epoch(epochs) | StopAt(stop)
        report = (run | ts.Checkpoint(folder) if folder else run).run(verbose=False)
        each_start()
        if report.stop_reason != "test":
            break
    return step.seen


def step_draws():
    return float(torch.rand(())) + random.random() + np.random.rand()


def plain_batches(make_data, epochs=2, batches=None, limit=None):
    """What the plain loop gets."""
    ts.seed(0)
    torch.nn.Linear(1, 1)
    data = make_data()

    def cycle(number):
        loader = data.__closure__[0].cell_contents if getattr(data, "__closure__", None) else data
        dataset = getattr(getattr(loader, "loader", loader), "dataset", None)
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(0 if limit else number)
        return data() if callable(data) else data

    seen, endless = [], itertools.chain.from_iterable(map(cycle, itertools.count()))
    for epoch in range(epochs):
        for batch in itertools.islice(endless if batches else cycle(epoch), batches or limit):
            seen.append(values_of(batch).tolist())
            step_draws()
    return seen

"""A map-style dataset that keeps the shard of its latest sample open resumes with the right one."""

import collections
import functools
import mmap
import threading
import types
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset

import torchsteps as ts
from tests.data import kinds
from tests.data.kinds import noted_batches, plain_batches
from tests.forking import alone, on_ranks
from tests.resuming import StopAt

SHARDS, SHARD, WIDTH, EPOCHS = 3, 3, 5, 2
LARGE = 100_000  # numbers for each sample, so that no checkpoint takes the shard


class Sharded(Dataset):
    number = shard = None

    def __init__(self, folder, opens_at_once=False):
        self.folder = folder
        if opens_at_once:
            self.go_to(0)

    def __len__(self):
        return SHARDS * SHARD

    def go_to(self, number):
        if number != self.number:
            self.number, self.shard = number, self.open(self.folder / f"shard{number}")

    def __getitem__(self, index):
        self.go_to(index // SHARD)
        return self.read(index % SHARD)


class InFiles(Sharded):
    def open(self, path):
        return path.open("rb")

    def read(self, row):
        self.shard.seek(WIDTH * row)
        return int(self.shard.readline())


class Closing(InFiles):
    def open(self, path):
        if self.shard is not None:
            self.shard.close()
        return super().open(path)


class InArrays(Sharded):
    def open(self, path):
        return np.loadtxt(path).repeat(LARGE)

    def read(self, row):
        return int(self.shard[row * LARGE])


class Mapped(Sharded):
    def open(self, path):
        with path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def read(self, row):
        return int(self.shard[WIDTH * row : WIDTH * (row + 1)])


class LatestTwo(Mapped):
    def __init__(self, folder):
        self.folder, self.order, self.shards = folder, collections.deque(), {}

    def go_to(self, number):
        if number not in self.order:
            self.order.append(number)
            self.shards[number] = self.open(self.folder / f"shard{number}")
        if len(self.order) > 2:
            del self.shards[self.order.popleft()]
        self.shard = self.shards[number]


class Remembering(Mapped):
    """What it counts and draws is state, and must come back."""

    count, generator = 0, None

    def __getitem__(self, index):
        self.count += 1
        self.generator = self.generator or np.random.default_rng(int(torch.randint(999, ())))
        return super().__getitem__(index) + (self.count + self.generator.random()) / 1000


class Reader:
    number = shard = None
    __init__, __call__, go_to, open, read = (
        Sharded.__init__,
        Sharded.__getitem__,
        Sharded.go_to,
        Mapped.open,
        Mapped.read,
    )


class WithReader(Dataset):
    def __init__(self, folder):
        self.read = Reader(folder)

    def __len__(self):
        return SHARDS * SHARD

    def __getitem__(self, index):
        return self.read(index)


class AtRandom(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        for index in torch.randperm(len(self.dataset)).tolist():
            yield self.dataset[index]


DATASETS = {
    "files": InFiles,
    "files, one opened at once": lambda folder: InFiles(folder, opens_at_once=True),
    "files that it closes": lambda folder: Closing(folder, opens_at_once=True),
    "arrays": InArrays,
    "mapped, one opened at once": lambda folder: Mapped(folder, opens_at_once=True),
    "the latest two": LatestTwo,
    "beside state": Remembering,
    "in a helper": WithReader,
    "two joined": lambda folder: ConcatDataset([Mapped(folder), InFiles(folder)]),
}
READERS = {
    "alone": lambda dataset: DataLoader(dataset, 2, shuffle=True),
    "wrapped": lambda dataset: kinds.Prefetch(DataLoader(dataset, 2, shuffle=True)),
    "made in each cycle": lambda dataset: lambda: DataLoader(dataset, 2, shuffle=True),
    "a worker": lambda dataset: DataLoader(dataset, 2, shuffle=True, num_workers=1),
    "a persistent worker": lambda dataset: DataLoader(dataset, 2, True, num_workers=1, persistent_workers=True),
}


@pytest.fixture
def folder(tmp_path):
    for number in range(SHARDS):
        (tmp_path / f"shard{number}").write_text("".join(f"{number * SHARD + row:04}\n" for row in range(SHARD)))
    return tmp_path


def resumed_and_unbroken(folder, reader, unbroken):
    """In a process of its own, as the scripts leave their files open."""
    warnings.simplefilter("error", UserWarning)
    found = {}
    for name, dataset in DATASETS.items():

        def make(dataset=dataset):
            return READERS[reader](dataset(folder))

        found[name] = noted_batches(make, folder / name, [1, 1, 2, 2, 1], EPOCHS), unbroken(make, epochs=EPOCHS)
    return found


@pytest.mark.slow
@pytest.mark.parametrize("reader", READERS)
def test_it_resumes(reader, folder):
    found = alone(resumed_and_unbroken, folder, reader, plain_batches)
    assert isinstance(found, dict), found
    assert [name for name, (resumed, plain) in found.items() if resumed != plain] == []


@pytest.mark.parametrize("stops", [[2] * 8, [10, 10]])
@pytest.mark.parametrize("opens_at_once", [False, True])
@pytest.mark.parametrize("stream, workers", [(AtRandom, 0), (functools.partial(ts.Shuffled, buffer=3), 1)])
def test_in_a_stream(stream, workers, opens_at_once, stops, folder):
    def make():
        return DataLoader(stream(Mapped(folder, opens_at_once)), 1, num_workers=workers, persistent_workers=workers > 0)

    with warnings.catch_warnings(action="error", category=UserWarning):
        assert noted_batches(make, folder / "run", stops, 3) == plain_batches(make, 3)


class OneShard(IterableDataset):
    """It chooses a shard once, and counts its passes."""

    def __init__(self, reader, nothing):
        self.reader, self.nothing = reader, nothing
        self.number, self.shard, self.passes = nothing, None, 0

    def __iter__(self):
        self.passes += 1
        if self.number == self.nothing:
            self.number = int(torch.randint(SHARDS, ()))
            self.shard = self.reader.open(self, self.reader.folder / f"shard{self.number}")
        for row in range(SHARD):
            yield self.reader.read(self, row) + self.passes / 10


@pytest.mark.parametrize("nothing", [None, -1])
@pytest.mark.parametrize("storage", [Mapped, InArrays])
@pytest.mark.parametrize("stops", [[3, 3], [1, 4, 2, 1]])
def test_a_stream_that_stays_with_its_first_shard(storage, nothing, stops, folder):
    resumed, plain = with_one_shard(folder, storage, nothing, stops, plain_batches)
    assert resumed == plain


def with_one_shard(folder, storage, nothing, stops, unbroken):
    def make():
        reader = types.SimpleNamespace(open=storage.open, read=storage.read, folder=folder)
        return DataLoader(OneShard(reader, nothing), 1)

    with warnings.catch_warnings(action="error", category=UserWarning):
        return noted_batches(make, folder / "run", stops, 4), unbroken(make, epochs=4)


@pytest.mark.slow
def test_ranks_that_share_such_a_stream(folder):
    for resumed, unbroken in on_ranks(2, with_one_shard, folder, Mapped, -1, [2, 1, 1], noted_batches):
        assert resumed == unbroken


class Connects(kinds.Note):
    def __init__(self, dataset):
        super().__init__()
        self.dataset = dataset

    def setup(self, *args):
        self.dataset.lock = threading.Lock()


class Locked(Mapped):
    def __getitem__(self, index):
        with self.lock:
            return super().__getitem__(index)


def test_what_a_piece_has_set_up_in_the_dataset_stays(folder):
    for stop in (2, None):
        model, dataset = torch.nn.Linear(1, 1), Locked(folder)
        step, loader = Connects(dataset), DataLoader(dataset, 2)
        stage = step | ts.Optimize(torch.optim.SGD(model.parameters(), 0.1)) | ts.Iteration(model, loader)
        (stage | ts.Epoch(1) | StopAt(stop) | ts.Checkpoint(folder / "run")).run(verbose=False)
    assert step.seen == [[0, 1], [2, 3], [4, 5], [6, 7], [8]]


class InOrder(Dataset):
    """It can only go on to the next shard."""

    def __len__(self):
        return 16

    def __getitem__(self, index):
        if index == 0 or index >= self.first + 4:
            self.first = index and self.first + 4
            self.shard = np.arange(4) + self.first
        return self.shard[index - self.first]


@pytest.mark.parametrize("workers", [0, 1])
def test_shards_that_are_read_in_order(workers, tmp_path):
    found = noted_batches(lambda: DataLoader(InOrder(), 2, num_workers=workers), tmp_path, [1, 2, 2], 1)
    assert found == [[number, number + 1] for number in range(0, 16, 2)]


@pytest.mark.slow
@pytest.mark.parametrize("reader", ["alone", "wrapped"])
def test_on_ranks(reader, folder):
    of_ranks = on_ranks(2, resumed_and_unbroken, folder, reader, noted_batches)
    assert all(isinstance(found, dict) for found in of_ranks), of_ranks
    for name in DATASETS:
        resumed, unbroken = zip(*(found[name] for found in of_ranks), strict=True)
        samples = sorted(int(sample) for own in resumed for batch in own for sample in batch)
        assert samples == sorted([*range(SHARDS * SHARD)] * EPOCHS * (2 if name == "two joined" else 1)), name
        assert resumed == unbroken, name

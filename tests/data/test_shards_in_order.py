"""A map-style dataset may open a shard at its first sample, and trust that the next ones are asked for in order."""

import mmap
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, Subset

from tests.data import kinds
from tests.data.kinds import Loads, noted_batches, plain_batches
from tests.forking import alone

SHARDS, SHARD, WIDTH, EPOCHS = 3, 4, 5, 2
LARGE = 100_000  # numbers for each sample, so that no checkpoint takes the shard


class InFiles:
    def open(self, path):
        return path.open("rb")

    def read(self, shard, row):
        shard.seek(WIDTH * row)
        return int(shard.readline())


class Mapped(InFiles):
    def open(self, path):
        with path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


class InArrays:
    def open(self, path):
        return np.loadtxt(path).repeat(LARGE)

    def read(self, shard, row):
        return int(shard[row * LARGE])


class ByIndex(Dataset):
    number, shard = -1, None

    def __init__(self, folder, storage, opens_at_once=False):
        self.folder, self.storage, self.loads = folder, storage, Loads(folder)
        if opens_at_once:
            self.open(0)

    def __len__(self):
        return SHARDS * SHARD

    def open(self, number):
        self.shard = self.storage.open(self.folder / f"shard{number}")

    def move(self, index):
        if index % SHARD == 0:
            self.open(index // SHARD)

    def __getitem__(self, index):
        self.loads.note(index)
        self.move(index)
        return self.storage.read(self.shard, index % SHARD) + torch.rand(()) / 2


class Counting(ByIndex):
    def move(self, index):
        if index % SHARD == 0:
            self.number = (self.number + 1) % SHARDS
            self.open(self.number)


class AtTheEnd(ByIndex):
    def move(self, index):
        if index == 0 or index >= (self.number + 1) * SHARD:
            self.number = index and self.number + 1
            self.open(self.number)


class AtRandom(ByIndex):
    def move(self, index):
        if index % SHARD == 0:
            self.open(int(torch.randint(SHARDS, ())))


READERS = {
    "alone": lambda dataset: DataLoader(dataset, 2),
    "in batches that reach into the next": lambda dataset: DataLoader(dataset, 3),
    "wrapped": lambda dataset: kinds.Prefetch(DataLoader(dataset, 2)),
    "a persistent worker": lambda dataset: DataLoader(dataset, 2, num_workers=1, persistent_workers=True),
}


@pytest.fixture
def folder(tmp_path):
    for number in range(SHARDS):
        (tmp_path / f"shard{number}").write_text("".join(f"{number * SHARD + row:04}\n" for row in range(SHARD)))
    return tmp_path


def those_that_differ(folder, reader):
    """In a process of its own, as the scripts leave their files open."""
    warnings.simplefilter("error", UserWarning)
    found = []
    for cls in (ByIndex, Counting, AtTheEnd, AtRandom):
        for storage, opens_at_once in ((InFiles(), True), (Mapped(), False), (InArrays(), False)):

            def make(cls=cls, arguments=(folder, storage, opens_at_once)):
                return READERS[reader](cls(*arguments))

            name = f"{cls.__name__} {type(storage).__name__}"
            if noted_batches(make, folder / name, [1, 1, 1, 3, 3], EPOCHS) != plain_batches(make, EPOCHS):
                found.append(name)
    return found


@pytest.mark.slow
@pytest.mark.parametrize("reader", READERS)
def test_it_resumes(reader, folder):
    assert alone(those_that_differ, folder, reader) == []


def loads_of_the_resume(folder, first, stop, workers):
    def make():
        dataset = Subset(ByIndex(folder, Mapped(), opens_at_once=True), range(first, SHARDS * SHARD))
        return DataLoader(dataset, 1, num_workers=workers)

    loads = []
    resumed = noted_batches(make, folder / "run", [stop], 1, each_start=lambda: loads.append(Loads(folder).take()))
    return resumed == plain_batches(make, 1), loads[1]


@pytest.mark.parametrize("workers", [0, 1])
def test_in_the_first_shard_one_sample_is_loaded_again(workers, folder):
    assert alone(loads_of_the_resume, folder, 4, 3, workers) == (True, [4, 7, 8, 9, 10, 11])


def test_in_a_later_shard_the_latest_batch_is_tried_alone_and_then_after_the_shards_first(folder):
    assert alone(loads_of_the_resume, folder, 0, 11, 0) == (True, [10, 8, 10, 11])


def test_a_resume_warns_if_the_shard_is_another(folder):
    def change_the_shard():
        (folder / "shard1").write_text("0099\n" * SHARD)

    with pytest.warns(UserWarning, match="may not be exact: batch 3 of its data was read again"):
        noted_batches(lambda: DataLoader(ByIndex(folder, Mapped()), 2), folder / "run", [3], 1, change_the_shard)

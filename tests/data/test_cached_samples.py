"""A dataset that mixes each sample with one of those that it has cached, as for a mosaic."""

import random
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from tests.data import kinds
from tests.data.kinds import Loads, noted_batches, plain_batches
from tests.forking import on_ranks

pytestmark = pytest.mark.filterwarnings("error")
LENGTH, BATCH, BUFFER = 120, 20, 8
PIXELS = 50_000  # so that no checkpoint takes the cache
STOPS = [1, 3, 3, 2]  # The third is between the epochs.


class Mosaics(Dataset):
    def __init__(self, loads, mosaic=1.0, mixup=0.0):
        self.loads, self.mosaic, self.mixup = loads, mosaic, mixup
        self.buffer, self.images = [], [None] * LENGTH

    def __len__(self):
        return LENGTH

    def image(self, index):
        if self.images[index] is None:
            self.loads.note(index)
            self.images[index] = np.full(PIXELS, index)
            self.buffer.append(index)
            if len(self.buffer) > BUFFER:
                self.images[self.buffer.pop(0)] = None
        return self.images[index][0]

    def __getitem__(self, index):
        sample = float(self.image(index))
        if random.random() < self.mosaic:
            sample += self.image(random.choice(self.buffer)) / 1e3
        if random.random() < self.mixup:
            sample += self.image(random.randrange(LENGTH)) / 1e6
        return sample


READERS = {
    "alone": lambda dataset: DataLoader(dataset, BATCH, True),
    "wrapped": lambda dataset: kinds.Prefetch(DataLoader(dataset, BATCH, True)),
    "a worker": lambda dataset: DataLoader(dataset, BATCH, True, num_workers=1),
    "a persistent worker": lambda dataset: DataLoader(dataset, BATCH, True, num_workers=1, persistent_workers=True),
}


def looked_at(dataset):
    dataset[3]
    return dataset


OTHERS = {
    "after the script has loaded one": lambda dataset: DataLoader(looked_at(dataset), BATCH, True),
    "in a pass that has begun": lambda dataset: kinds.BegunAtOnce(dataset, BATCH, True, num_workers=1),
}


@pytest.mark.parametrize("reader", OTHERS)
def test_a_cache_that_is_not_empty_as_the_run_begins(reader, tmp_path):
    def make():
        return OTHERS[reader](Mosaics(Loads(tmp_path)))

    assert noted_batches(make, tmp_path / "run", STOPS) == plain_batches(make)


@pytest.mark.parametrize("chances", [(1.0, 0.0), (0.05, 0.8)])
@pytest.mark.parametrize("reader", READERS)
def test_it_resumes(reader, chances, tmp_path):
    def make():
        return READERS[reader](Mosaics(Loads(tmp_path), *chances))

    assert noted_batches(make, tmp_path / "run", STOPS) == plain_batches(make)


def test_a_resume_loads_only_the_buffer_again(tmp_path):
    loads = Loads(tmp_path)
    noted_batches(lambda: DataLoader(Mosaics(loads), BATCH), tmp_path / "run", [5], 1)
    assert len(loads.take()) <= LENGTH + 2 * BUFFER


def on_each_rank(folder, reader):
    warnings.simplefilter("error", UserWarning)

    def make():
        return READERS[reader](Mosaics(Loads(folder)))

    return noted_batches(make, epochs=3), noted_batches(make, folder / "run", [2, 2, 2], 3)


@pytest.mark.slow
@pytest.mark.parametrize("reader", ["alone", "wrapped"])
def test_ranks_go_on_sharing_it_though_their_caches_differ(reader, tmp_path):
    unbroken, resumed = zip(*on_ranks(2, on_each_rank, tmp_path, reader), strict=True)
    assert sorted(int(x) for own in unbroken for batch in own for x in batch) == sorted([*range(LENGTH)] * 3)
    assert resumed == unbroken


class CountsFromOne(Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        index += 1
        return int(index)


class OfATensor:
    def __iter__(self):
        return iter(torch.arange(16))


def test_a_worker_that_changes_its_key_does_not_change_the_one_that_is_saved(tmp_path):
    found = noted_batches(
        lambda: DataLoader(CountsFromOne(), 2, sampler=OfATensor(), num_workers=1), tmp_path, [1, 2], 1
    )
    assert found == [[number, number + 1] for number in range(1, 17, 2)]

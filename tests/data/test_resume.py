"""The place in every kind of data is found again."""

import itertools
import random
import types
import warnings

import numpy as np
import pytest
import torch
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import torchsteps as ts
from tests.common import Echo
from tests.resuming import Noisy, StopAt, assert_exact_at_every_stop, loader, simple, tensors, unbroken, with_stops
from torchsteps.data import draws

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital'")


class ShuffleBuffer(IterableDataset):
    """Draws from torch's generator between the steps' own draws, and remembers the outcome."""

    def __iter__(self):
        inputs, labels = tensors(20)
        waiting = list(range(20))
        while waiting:
            row = waiting.pop(int(torch.randint(min(6, len(waiting)), ())))
            yield inputs[row] + random.random(), labels[row]


class OwnGenerator(Noisy):
    def __init__(self, n):
        super().__init__(n)
        self.random = np.random.default_rng(3)

    def __getitem__(self, index):
        return self.inputs[index] + float(self.random.normal()), self.labels[index]


class CountsEpochs(torch_data.Sampler):
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(range(14), 14))


class KeepsItsPlace:
    """Cannot be replayed: it goes on from wherever it is."""

    def __init__(self):
        self.place = 0

    def __iter__(self):
        while True:
            self.place += 1
            if self.place % 5 == 0:
                return
            yield tensors(4, self.place)

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def endless():
    while True:
        yield from loader(14)


def dataset(n=14):
    return TensorDataset(*tensors(n))


def own():
    return torch.Generator().manual_seed(5)


def with_a_stateful_sampler():
    """It keeps the place that it is told in an attribute, until its next index is asked for."""
    samples = Noisy(16)
    return StatefulDataLoader(samples, 4, sampler=StatefulDistributedSampler(samples, 1, 0))


KINDS = {
    "list": (lambda: [tensors(4, index) for index in range(4)], {}),
    "shuffled": (lambda: loader(14), {}),
    "whole batches": (lambda: loader(16, generator=own()), {}),
    "own generator": (lambda: loader(14, generator=own()), {}),
    "drop_last": (lambda: loader(14, drop_last=True, generator=own()), {}),
    "augmented": (lambda: DataLoader(Noisy(14), 4, shuffle=True), {}),
    "augmented, seeded": (lambda: DataLoader(Noisy(14), 4, shuffle=True), {"seed_batches": True}),
    "dataset's generator": (lambda: DataLoader(OwnGenerator(14), 4, shuffle=True), {}),
    "weighted": (lambda: DataLoader(dataset(), 4, sampler=torch_data.WeightedRandomSampler([1.0] * 14, 14)), {}),
    "distributed sampler": (
        lambda: DataLoader(dataset(28), 4, sampler=torch_data.DistributedSampler(dataset(28), 2, 0)),
        {},
    ),
    "counting sampler": (lambda: DataLoader(dataset(), 4, sampler=CountsEpochs()), {}),
    "no batching": (lambda: DataLoader([tensors(4, index) for index in range(4)], None, shuffle=True), {}),
    "iterable": (lambda: DataLoader(ShuffleBuffer(), 4), {}),
    "iterable, seeded": (lambda: DataLoader(ShuffleBuffer(), 4), {"seed_batches": True}),
    "cut": (lambda: loader(14), {"batches": 3}),
    "cut at the end": (lambda: loader(14, generator=own()), {"batches": 4}),
    "endless generator": (endless, {"batches": 5}),
    "function": (lambda: lambda: loader(14), {}),
    "chain": (lambda: lambda: itertools.chain(loader(8), loader(10)), {}),
    "own state": (KeepsItsPlace, {}),
    "torchdata": (lambda: StatefulDataLoader(Noisy(14), 4, shuffle=True), {}),
    "torchdata's sampler": (with_a_stateful_sampler, {}),
    "torchdata's sampler, with a limit": (with_a_stateful_sampler, {"limit": 3}),
    "Batches": (lambda: ts.Batches(dataset(), batch_size=4, shuffle=True), {}),
    "Batches, own generator": (lambda: ts.Batches(dataset(), batch_size=4, shuffle=True, generator=own()), {}),
}

WORKERS = {
    "tensors": (lambda: loader(14, num_workers=1), {}),
    "iterable": (lambda: DataLoader(ShuffleBuffer(), 4, num_workers=1), {}),
    "persistent": (lambda: loader(14, num_workers=1, persistent_workers=True), {}),
    "persistent, seeded": (
        lambda: DataLoader(Noisy(14), 4, shuffle=True, num_workers=2, persistent_workers=True),
        {"seed_batches": True},
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_data_at_every_batch(kind, tmp_path):
    data, options = KINDS[kind]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*may not be exact")
        assert_exact_at_every_stop(lambda: simple(data, epochs=2, **options), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("kind", WORKERS)
def test_loaders_with_workers(kind, tmp_path):
    data, options = WORKERS[kind]

    def build():
        return simple(data, epochs=3, **options)

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*may not be exact")
        assert with_stops(build, tmp_path, [2, 2, 1, 2, 4]) == unbroken(build)[0]


def test_batches_that_are_done_are_not_loaded_again(tmp_path):
    class Logged(Noisy):
        def __getitem__(self, index):
            with log.open("a") as file:  # A counter would be saved, and put back.
                file.write(".")
            return super().__getitem__(index)

    log = tmp_path / "loads"
    for stop, loaded in ((3, 12), (None, 22)):
        run, _ = simple(lambda: DataLoader(Logged(22), 4, shuffle=True), epochs=1)
        (run | StopAt(stop) | ts.Checkpoint(tmp_path / "run")).run(verbose=False)
        assert len(log.read_text()) == loaded


def test_seeding_each_batch_gives_the_same_numbers_with_any_number_of_workers():
    def weights(workers):
        data = DataLoader(Noisy(14), 4, shuffle=True, num_workers=workers)
        return unbroken(lambda: simple(lambda: data, seed_batches=True))[0]["weights"]

    assert weights(0) == weights(2)


def test_a_loader_that_leaves_the_order_to_chance_is_named_before_the_first_batch(tmp_path):
    run, _ = simple(lambda: DataLoader(Noisy(8), 4, num_workers=1, in_order=False))
    with pytest.warns(UserWarning, match="may not be exact.*in_order=True"):
        report = (run | StopAt(0) | ts.Checkpoint(tmp_path)).run(verbose=False)
    assert report.progress["train"].batches.total.ready == 0


def test_a_stream_that_has_drawn_too_often_to_be_followed_warns_as_it_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(draws, "LIMIT", 3)
    monkeypatch.setattr(draws, "_KEPT_ABOVE_THE_LIMIT", 1)

    def build():
        return simple(lambda: DataLoader(ShuffleBuffer(), 2), epochs=1)[0]

    with warnings.catch_warnings(action="error"):
        (build() | StopAt(8) | ts.Checkpoint(tmp_path)).run(verbose=False)
    with pytest.warns(UserWarning, match="remembers what it has drawn. Shuffle with ts.Shuffled"):
        (build() | ts.Checkpoint(tmp_path)).run(verbose=False)


def test_a_stream_that_became_shorter_is_an_error(tmp_path):
    def stream(length):
        return simple(lambda: lambda: (tensors(4) for _ in range(length)))[0]

    (stream(6) | StopAt(5) | ts.Checkpoint(tmp_path)).run(verbose=False)
    with pytest.raises(ts.CheckpointError, match="ended after 3 batches, but the saved run had read 5"):
        (stream(3) | ts.Checkpoint(tmp_path)).run(verbose=False)


def test_a_generator_that_a_deep_helper_replaces_in_each_epoch_is_in_the_state():
    class Reseeded(Noisy):
        def __init__(self):
            super().__init__(8)
            self.root = helper = types.SimpleNamespace(random=np.random.default_rng(0))
            self.find = lambda: helper
            for _ in range(600):
                self.root = types.SimpleNamespace(inner=self.root, notes=[[]])

        def __getitem__(self, index):
            return self.find().random.random()

    def build():
        return Echo() | ts.Iteration(None, DataLoader(data := Reseeded(), 4)), data.find()

    stage, helper = build()
    for seed in range(3):
        helper.random = np.random.default_rng(seed)
        list(stage)
    other, _ = build()
    other.load_state_dict(stage.state_dict())
    assert torch.equal(torch.cat(list(other)), torch.cat(list(stage)))

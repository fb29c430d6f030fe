"""Hugging Face streams, ``set_epoch``, and batches that are read again."""

import functools
import itertools
import random

import datasets
import numpy as np
import pyarrow
import pytest
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, DistributedSampler, IterableDataset, TensorDataset

import torchsteps as ts
from tests.resuming import assert_exact_at_every_stop, unbroken, with_stops
from tests.state.trials import Fit, assert_exact, go, listening, pairs, run_of, seeded

pytestmark = pytest.mark.filterwarnings("error", "ignore:This DataLoader will create")


def rows(first=0, shards=2):
    table = pyarrow.table({"id": list(range(first, first + 12))})
    return datasets.Dataset(table, fingerprint=f"rows{first}").to_iterable_dataset(shards)


def shuffled():
    return rows().shuffle(seed=0, buffer_size=5)


def add_noise(row):
    return {"id": row["id"] + random.random()}


STREAMS = {
    "plain": rows,
    "shuffled": shuffled,
    "no seed": lambda: rows(shards=1).shuffle(buffer_size=5),
    "mapped": lambda: shuffled().map(add_noise).filter(lambda row: row["id"] > 2).with_format("torch"),
    "interleaved": lambda: datasets.interleave_datasets([rows(), rows(20)], [0.5, 0.5], seed=0).take(12),
}


class Read(ts.steps.Train):
    """Its history says which samples it got, and in which order. It draws a random number, as dropout does."""

    def forward(self, module, batch):
        ids = torch.as_tensor(batch["id"]).float()
        self.context.log("ids", sum(float(x) * 32**number for number, x in enumerate(ids)))
        return module(ids[:, None] * random.random() / 12).square().mean()


class Look(ts.steps.Eval):
    forward = Read.forward


def reading(train, valid=None, epochs=3, **options):
    model = nn.Linear(1, 1)
    stages = {"train": Read() | ts.Optimize(torch.optim.SGD(model.parameters(), 0.1))}
    stages["train"] |= ts.Iteration(model, train, **options)
    if valid is not None:
        stages["valid"] = Look() | ts.Iteration(model, valid, **options)
    return stages | ts.Epoch(epochs), model


def test_streams_in_training_and_validation_at_every_batch(tmp_path):
    build = seeded(lambda: reading(DataLoader(rows(), 4), DataLoader(shuffled(), 8), epochs=2))
    assert_exact_at_every_stop(build, tmp_path)


def test_a_resumed_stream_gives_the_plain_loops_samples_in_all_epochs(tmp_path):
    stream, expected = shuffled(), []
    for epoch in range(3):
        stream.set_epoch(epoch)
        expected += [sum(x * 32**number for number, x in enumerate(batch["id"])) for batch in stream.iter(3)]
    assert expected[:4] != expected[4:8]
    found = with_stops(seeded(lambda: reading(DataLoader(shuffled(), 3))), tmp_path, [3, 4])
    assert found["history"]["train/ids"] == expected


@pytest.mark.parametrize("kind", ["mapped", "interleaved"])
def test_streams_that_are_built_from_others(kind, tmp_path):
    assert_exact(lambda: reading(DataLoader(STREAMS[kind](), 3)), tmp_path)


def test_a_stream_that_is_shuffled_with_no_seed_keeps_its_first_order(tmp_path):
    """With several shards it may not: their order is fixed as the stream is built, and the resume then warns."""
    found = with_stops(lambda: reading(DataLoader(STREAMS["no seed"](), 1), epochs=1), tmp_path, [8])
    assert sorted(found["history"]["train/ids"]) == list(range(12))


@pytest.mark.parametrize(
    "make",
    [lambda: shuffled().batch(3), lambda: lambda: shuffled().iter(3), lambda: lambda: DataLoader(shuffled(), 3)],
    ids=["no loader", "a generator function", "a function that makes a loader"],
)
def test_other_ways_to_hand_a_stream_over(make, tmp_path):
    assert_exact(lambda: reading(make()), tmp_path)


def test_passes_that_are_shorter_than_the_stream(tmp_path):
    assert_exact(lambda: reading(DataLoader(shuffled(), 3), batches=3, epochs=4), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "workers"), [("shuffled", 2), ("mapped", 2)])
def test_a_stream_with_workers(kind, workers, tmp_path):
    def build():
        return reading(*(DataLoader(STREAMS[kind](), size, num_workers=workers) for size in (3, 6)), epochs=2)

    assert_exact(build, tmp_path, stops=(3, 2, 4))


def test_reread_false_loads_the_streams_own_state_and_reads_nothing_twice(tmp_path):
    read = []

    def build():
        stream = rows().map(lambda row: read.append(row["id"]) or row)
        return reading(DataLoader(stream, 3), epochs=2, reread=False)

    assert_exact_at_every_stop(seeded(build), tmp_path / "all")
    read.clear()
    with_stops(build, tmp_path / "one", [3])
    assert read == [*range(12)] * 2


def test_reread_false_warns_of_a_shuffle_buffer(tmp_path):
    with pytest.warns(UserWarning, match="loses the samples in its shuffle buffer. Leave out reread=False"):
        go(reading(DataLoader(shuffled(), 3), reread=False)[0], tmp_path)


def test_reread_true_passes_over_a_state_dict_that_is_no_good(tmp_path):
    class Lossy:
        start = 0

        def __iter__(self):
            start, self.start = self.start, 0
            return ({"id": [number]} for number in range(start, 4))

        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            self.start = 3

    assert_exact(lambda: reading(Lossy(), reread=True), tmp_path / "read")
    build = seeded(lambda: reading(Lossy()))
    assert with_stops(build, tmp_path / "loaded", [2]) != unbroken(build)[0]


class Told:
    def __init__(self, items=()):
        self.items, self.told = items, []

    def set_epoch(self, epoch):
        self.told.append(epoch)

    def __iter__(self):
        return iter(self.items)


class ToldStream(Told, IterableDataset):
    pass


class ToldRows(Told, Dataset):
    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


class ToldTransform(Told):
    def __call__(self, samples):
        return torch.utils.data.default_collate(samples)


SAMPLES = list(zip(*pairs(), strict=True))
PLACES = {
    "the data": (lambda: Told([pairs()] * 3), lambda told: told),
    "a sampler": (lambda: Told(range(6)), lambda told: DataLoader(SAMPLES, 2, sampler=told)),
    "a batch sampler": (lambda: Told([[0, 1], [2], [3]]), lambda told: DataLoader(SAMPLES, batch_sampler=told)),
    "a stream": (lambda: ToldStream(SAMPLES), lambda told: DataLoader(told, 2)),
    "a dataset among others": (lambda: ToldRows(SAMPLES[:3]), lambda told: DataLoader(ConcatDataset([told] * 2), 2)),
    "a collate function": (ToldTransform, lambda told: DataLoader(SAMPLES, 2, collate_fn=told)),
    "what a function names": (
        lambda: Told(range(6)),
        lambda told: functools.partial(map, list, DataLoader(SAMPLES, 2, sampler=told)),
    ),
    "what a function makes": (lambda: ToldStream(SAMPLES), lambda told: lambda: DataLoader(told, 2)),
}


@pytest.mark.parametrize("place", PLACES)
def test_whatever_has_set_epoch_is_told_unless_that_is_turned_off(place):
    make, wrap = PLACES[place]
    for options, expected in ({}, [0, 1, 2]), ({"set_epoch": False}, []):
        run_of(Fit(), data=wrap(told := make()), reading=options)[0].run(verbose=False)
        assert told.told == expected


@pytest.mark.parametrize("set_epoch", [True, False])
def test_a_trainer_tells_the_epoch_unless_that_is_turned_off(set_epoch):
    trainer = ts.Trainer(None, "cpu", config=ts.TrainConfig(epochs=2, set_epoch=set_epoch, verbose=False))
    trainer.fit(nn.Linear(4, 2), nn.MSELoss(), DataLoader(told := ToldStream(SAMPLES), 2))
    assert told.told == [0, 1] * set_epoch


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_distributed_sampler_in_one_process_resumes_with_the_plain_loops_order(by_hand, tmp_path):
    def build():
        sampler = DistributedSampler(range(4), num_replicas=1, rank=0)
        data = DataLoader([{"id": number} for number in range(4)], sampler=sampler)
        run, model = reading(data, set_epoch=not by_hand)
        return run | (lambda record: sampler.set_epoch(10 * (record.epoch + 1)) if by_hand else None), model

    seeds = [0, 10, 20] if by_hand else [0, 1, 2]
    expected = [torch.randperm(4, generator=torch.Generator().manual_seed(seed)).tolist() for seed in seeds]
    assert with_stops(build, tmp_path, [2, 4, 3])["history"]["train/ids"] == [*itertools.chain(*expected)]


class Number(ts.steps.Train):
    def forward(self, module, batch):
        return module.weight.square().sum()


BATCHES = {
    "a tensor": lambda x: torch.full((300, 5), x),
    "an array": lambda x: np.full((300, 5), x),
    "a dict": lambda x: {"name": "same", "inputs": [torch.tensor([x])]},
    "text": lambda x: [f"{x}", "same"],
    "a number": lambda x: x,
}


@pytest.mark.parametrize("kind", BATCHES)
def test_a_rollout_that_is_read_again_with_later_weights_is_noticed_and_steady_data_is_not(kind, tmp_path):
    def build(is_on_policy):
        def rollout():
            return (BATCHES[kind](model.weight.sum().item() if is_on_policy else random.random()) for _ in range(4))

        model = nn.Linear(4, 2)
        return run_of(Number(), model, rollout)

    assert_exact(lambda: build(False), tmp_path / "steady")
    with listening() as said:
        with_stops(seeded(lambda: build(True)), tmp_path / "rollout", [3])
    assert len(said) == 1 and "stage 'train' may not be exact: batch 1 of its data was read again" in said[0]


def test_a_hidden_generator_is_noticed_and_one_in_an_attribute_is_the_cure(tmp_path):
    class Hidden(IterableDataset):
        def __iter__(self):
            generator = getattr(self, "generator", None) or np.random.default_rng()
            return ({"id": generator.random()} for _ in range(4))

    class Held(Hidden):
        def __init__(self):
            self.generator = np.random.default_rng(0)

    with pytest.warns(UserWarning, match="is not the batch that the run had.*keep it in an attribute"):
        with_stops(lambda: reading(DataLoader(Hidden())), tmp_path / "hidden", [2])
    assert_exact(lambda: reading(DataLoader(Held())), tmp_path / "held")


@pytest.mark.parametrize("first_other", [1, 5])
def test_data_that_differs_from_some_batch_on_is_noticed(first_other, tmp_path):
    def run(shift):
        return reading(lambda: ({"id": [n + shift * (n >= first_other)]} for n in range(14)))[0]

    go(run(0), tmp_path, stop=11)
    with pytest.warns(UserWarning, match="is not the batch that the run had"):
        go(run(1), tmp_path, stop=1)


def test_a_loader_whose_sampler_has_a_hidden_generator_is_noticed(tmp_path):
    class Unseeded:
        def __iter__(self):
            return iter(np.random.default_rng().permutation(400).tolist())

    def build():
        return run_of(Fit(), data=DataLoader(TensorDataset(*pairs(400)), 100, sampler=Unseeded()))

    with pytest.warns(UserWarning, match="is not the batch that the run had"):
        with_stops(build, tmp_path, [2])

"""On several ranks each sample goes to one of them, once, whether or not the script has split the data."""

import itertools
import os
import random
import warnings

import datasets
import datasets.distributed
import numpy as np
import pandas as pd
import pyarrow
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Subset, TensorDataset

import torchsteps as ts
from tests.common import train_step
from tests.data import kinds
from tests.data.kinds import Loads, noted_batches
from tests.forking import alone, on_ranks
from tests.resuming import StopAt

pytestmark = pytest.mark.slow
SAMPLES = 24


def rank():
    return int(os.environ.get("RANK", 0))


def size():
    return int(os.environ.get("WORLD_SIZE", 1))


def table():
    return datasets.Dataset(pyarrow.table({"id": list(range(SAMPLES))}), fingerprint="rows")


def by_node(dataset):
    return datasets.distributed.split_dataset_by_node(dataset, rank(), size())


class AsksInEachLoad(Dataset):
    def __len__(self):
        return SAMPLES // 2

    def __getitem__(self, index):
        return torch.tensor(2 * index + dist.get_rank())


class ReadsItsEnvironment(Dataset):
    def __len__(self):
        return SAMPLES // size()

    def __getitem__(self, index):
        return torch.tensor(len(self) * rank() + index)


class KnowsItsRank(kinds.Augmented):
    """It has all samples, and augments with a generator that follows from the rank and with one that has no seed."""

    def __init__(self, *args):
        super().__init__(*args)
        self.rank, self.generator = rank(), random.Random(rank())

    def draws(self):
        return *super().draws(), self.generator.random()


class Strided(IterableDataset):
    def __iter__(self):
        return iter(torch.arange(SAMPLES)[dist.get_rank() :: dist.get_world_size()])


class ShuffledThenStrided(IterableDataset):
    """It counts on all ranks having the same seed."""

    def __iter__(self):
        return iter(torch.randperm(SAMPLES)[rank() :: size()])


class ShuffledByRank(IterableDataset):
    def __init__(self):
        self.generator = random.Random(rank())

    def __iter__(self):
        return iter(torch.tensor(self.generator.sample(range(SAMPLES), SAMPLES)))


class Unseeded(IterableDataset):
    """It makes its generator as it is read."""

    def __init__(self, of_numpy=False, splits=False):
        self.of_numpy, self.numbers = of_numpy, range(rank(), SAMPLES, size()) if splits else range(SAMPLES)

    def __iter__(self):
        numbers = list(self.numbers)
        (np.random.default_rng() if self.of_numpy else random.Random()).shuffle(numbers)
        return iter(torch.tensor(numbers))


class SeededByRank:
    def __init__(self):
        self.seed = rank()

    def __len__(self):
        return SAMPLES

    def __iter__(self):
        return iter(random.Random(self.seed).sample(range(SAMPLES), SAMPLES))


class SplitsAShuffle:
    def __iter__(self):
        return iter(torch.randperm(SAMPLES)[rank() :: size()].tolist())


class TakesItsPart(kinds.Wrapper):
    def __iter__(self):
        return (batch.chunk(2)[dist.get_rank()] for batch in self.loader)


def rows(loads):
    return kinds.Augmented(SAMPLES, loads)


def in_turns(loader):
    return lambda: (batch for number, batch in enumerate(loader) if number % size() == rank())


DATA = {
    "split_dataset_by_node": lambda loads: DataLoader(by_node(table().to_iterable_dataset(4)), 2, num_workers=2),
    "the same, with one shard": lambda loads: DataLoader(by_node(table().to_iterable_dataset(1)), 2),
    "a whole stream": lambda loads: DataLoader(table().to_iterable_dataset(4), 2),
    "a shard of a table": lambda loads: DataLoader(table().shard(2, rank()), 2, shuffle=True),
    "a subset": lambda loads: DataLoader(Subset(rows(loads), range(rank(), SAMPLES, 2)), 2, shuffle=True),
    "a list of its own": lambda loads: list(torch.arange(SAMPLES)[rank() :: 2].split(2)),
    "tensors of its own": lambda loads: ts.Batches(torch.arange(SAMPLES)[rank() :: 2], batch_size=2, shuffle=True),
    "get_rank in a load": lambda loads: DataLoader(AsksInEachLoad(), 2, num_workers=1),
    "the environment in a load": lambda loads: DataLoader(ReadsItsEnvironment(), 2),
    "get_rank in a stream": lambda loads: DataLoader(Strided(), 2),
    "a generator object": lambda loads: itertools.cycle(DataLoader(Strided(), 2)),
    "a stream that splits a shuffle": lambda loads: DataLoader(ShuffledThenStrided(), 2),
    "a sampler that splits a shuffle": lambda loads: DataLoader(rows(loads), 2, sampler=SplitsAShuffle()),
    "a sampler that is a list": lambda loads: DataLoader(rows(loads), 2, sampler=list(range(rank(), SAMPLES, 2))),
    "a wrapper that splits each batch": lambda loads: TakesItsPart(DataLoader(rows(loads), 4, shuffle=True)),
    "a wrapper that splits": lambda loads: in_turns(DataLoader(rows(loads), 2)),
    "a wrapped DistributedSampler": lambda loads: kinds.Prefetch(
        DataLoader(rows(loads), 2, sampler=DistributedSampler(range(SAMPLES), 2, rank()))
    ),
    "a DistributedSampler for one": lambda loads: DataLoader(
        rows(loads), 2, sampler=DistributedSampler(range(SAMPLES), 1, 0)
    ),
    "augmentation by rank": lambda loads: DataLoader(KnowsItsRank(SAMPLES, loads), 2, shuffle=True),
    "a generator for each rank": lambda loads: DataLoader(
        rows(loads), 2, True, generator=torch.Generator().manual_seed(rank())
    ),
    "a seed for each rank": lambda loads: DataLoader(rows(loads), 2, sampler=SeededByRank()),
    "a stream shuffled by rank": lambda loads: DataLoader(ShuffledByRank(), 2),
    "the same, in a worker": lambda loads: DataLoader(ShuffledByRank(), 2, num_workers=1),
    "a shuffle by rank of Hugging Face's": lambda loads: DataLoader(table().to_iterable_dataset(1).shuffle(rank()), 2),
    "no seed": lambda loads: DataLoader(Unseeded(), 2),
    "no seed for NumPy, in a worker": lambda loads: DataLoader(Unseeded(of_numpy=True), 2, num_workers=1),
    "Shuffled": lambda loads: DataLoader(ts.Shuffled(range(SAMPLES), 8), 2, num_workers=2),
    "Shuffled, split": lambda loads: DataLoader(ts.Shuffled(by_node(table().to_iterable_dataset(4)), 8), 2),
    "a function that makes a loader": lambda loads: lambda: DataLoader(rows(loads), 2, shuffle=True),
    "a pass that is begun at once": lambda loads: kinds.BegunAtOnce(
        rows(loads), 2, True, num_workers=1, generator=torch.Generator().manual_seed(rank())
    ),
}


def strictly():
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", "This DataLoader will create")
    dist.init_process_group("gloo")


def read_all(folder, names):
    strictly()
    found = {}
    for name in names:
        make, options = DATA[name], {"batches": 6} if name == "a generator object" else {}
        ways = (), (folder / name, [4, 5])
        found[name] = [noted_batches(lambda make=make: make(Loads(folder)), *way, **options) for way in ways]
    return found


@pytest.mark.parametrize("half", range(2))
def test_each_sample_goes_to_one_rank_in_each_epoch_and_a_resume_is_exact(half, tmp_path):
    names = list(DATA)[half::2]
    found = on_ranks(2, read_all, tmp_path, names)
    assert all(isinstance(own, dict) for own in found), found
    for name in names:
        assert [own[name][1] for own in found] == [own[name][0] for own in found], name
        assert [len(own[name][0]) for own in found] == [12, 12], name
        for epoch in (slice(6), slice(6, 12)):
            samples = [int(value) for own in found for batch in own[name][0][epoch] for value in batch]
            assert sorted(samples) == list(range(SAMPLES)), name


def orders_with_no_seed():
    strictly()
    split = [noted_batches(lambda n=n: DataLoader(Unseeded(splits=True), 12, num_workers=n), epochs=1) for n in (0, 1)]
    shuffled = noted_batches(lambda: DataLoader(table().to_iterable_dataset(1).shuffle(), 2), epochs=1)
    return [[number // 2 for number in batch] for (batch,) in split], list(itertools.chain(*shuffled))


def test_ranks_have_one_order_with_no_seed_only_if_they_share_the_stream():
    (orders, shared), (other_orders, other_shared) = on_ranks(2, orders_with_no_seed)
    assert sorted(shared + other_shared) == list(range(SAMPLES))
    for order, other in zip(orders, other_orders, strict=True):
        assert order != other and sorted(order) == sorted(other) == list(range(12))


class Repeats:
    """As timm's RepeatAugSampler: with as many repeats as ranks, all get the same samples."""

    def __init__(self, share):
        self.rank, self.share = rank(), share

    def __len__(self):
        return self.share

    def __iter__(self):
        return iter(torch.arange(SAMPLES).repeat_interleave(2)[self.rank :: 2][: self.share].tolist())


def steps_with_repeats():
    strictly()
    loaders = [DataLoader(torch.arange(SAMPLES), 2, sampler=Repeats(share)) for share in (SAMPLES // 2, SAMPLES)]
    return [len(noted_batches(lambda loader=loader: loader, epochs=1)) for loader in loaders]


def test_samplers_that_know_their_rank_and_give_it_one_share_have_split_the_data_even_if_all_give_the_same():
    assert on_ranks(2, steps_with_repeats) == [[6, 6]] * 2


class Writing(kinds.Note):
    def forward(self, module, batch):
        batch["seen by"] = torch.tensor(rank())
        return super().forward(module, batch)


def steps_of_each_epoch():
    strictly()
    model, batches, steps = nn.Linear(1, 1), [{"id": torch.tensor([n])} for n in range(4)], []

    def roll_out(record):
        steps.append(len(step.seen) - sum(steps))
        if record.epoch == 1:
            batches[:] = [{"id": torch.tensor([n + 4 * rank()])} for n in range(4)]

    stage = (step := Writing()) | ts.Optimize(torch.optim.SGD(model.parameters(), 0.1)) | ts.Iteration(model, batches)
    (stage | ts.Epoch(3) | roll_out).run(verbose=False)
    return steps


def test_a_list_stays_shared_when_steps_write_into_it_and_not_when_each_rank_fills_it_anew():
    assert on_ranks(2, steps_of_each_epoch) == [[2, 2, 4]] * 2


def as_told(folder):
    strictly()
    whole, strided = list(torch.arange(8).split(2)), DataLoader(Strided(), 2)
    trainer = ts.Trainer(None, "cpu", config=ts.TrainConfig(sharded=True, verbose=False))
    run = trainer.pipeline(nn.Linear(1, 1), nn.MSELoss(), [(torch.ones(2, 1), torch.ones(2, 1))] * 4)
    return (
        len(noted_batches(lambda: whole, epochs=1, sharded=True)),
        len(noted_batches(lambda: strided, epochs=1, sharded=False)),
        len(run.run(verbose=False).state_loss_map),
    )


def test_sharded_wins(tmp_path):
    assert on_ranks(2, as_told, tmp_path) == [(4, 3, 4)] * 2


class Ids(ts.steps.Eval):
    def forward(self, module, batch):
        return batch.long()


def evaluated(folder):
    strictly()
    loads = Loads(folder)
    loader = DataLoader(kinds.Rows(23, loads), 2, sampler=DistributedSampler(range(23), 2, rank()))
    return (Ids() | ts.Iteration(None, kinds.WithIterator(loader)) | ts.Collect())().tolist(), len(loads.take())


def test_a_validation_has_no_padding_behind_a_wrapper_and_a_rank_loads_only_its_own(tmp_path):
    assert on_ranks(2, evaluated, tmp_path) == [(list(range(23)), 12), (list(range(23)), 11)]


class Sized(Strided):
    def __len__(self):
        return SAMPLES // 2


def planned():
    strictly()
    totals, model = [], nn.Linear(1, 1)

    def schedule(optimizer, total):
        totals.append(total)
        return torch.optim.lr_scheduler.ConstantLR(optimizer)

    for stream in (Sized(), ts.Shuffled(range(SAMPLES), 8)):
        optimize = ts.Optimize(torch.optim.SGD(model.parameters(), 0.1), scheduler=schedule)
        report = (kinds.Note() | optimize | ts.Iteration(model, DataLoader(stream, 2)) | ts.Epoch(2)).run(verbose=False)
        assert len(report.state_loss_map) == totals[-1]
    return totals


def test_a_schedule_is_planned_for_the_steps_that_the_ranks_will_make():
    assert on_ranks(2, planned) == [[12, 12]] * 2


def of_a_stream(folder, is_split, stop, resume=True):
    model, stream = nn.Linear(1, 1), table().to_iterable_dataset(4)
    data, step = DataLoader(by_node(stream) if is_split else stream, 2), kinds.Note()
    stage = step | ts.Optimize(torch.optim.SGD(model.parameters(), 0.1)) | ts.Iteration(model, data)
    (stage | ts.Epoch(1) | StopAt(stop) | ts.Checkpoint(folder, resume=resume)).run(verbose=False)
    return sorted(itertools.chain(*step.seen))


def test_a_stream_that_the_script_splits_keeps_its_place_only_on_as_many_ranks(tmp_path):
    first, _ = on_ranks(2, of_a_stream, tmp_path / "fewer", True, 2)
    alone(of_a_stream, tmp_path / "more", True, 2)
    for refusal in (
        alone(of_a_stream, tmp_path / "fewer", True, None),
        *on_ranks(2, of_a_stream, tmp_path / "more", True, None),
    ):
        assert (
            refusal.kind == "CheckpointError"
            and 'resume="force"' in refusal.text
            and "splits the stream" in refusal.text
        )
    assert len(alone(of_a_stream, tmp_path / "fewer", True, None, "force")) == SAMPLES - len(first)

    first, _ = on_ranks(2, of_a_stream, tmp_path / "whole", False, 2)
    assert alone(of_a_stream, tmp_path / "whole", False, None) == [*first, *range(2 * len(first), SAMPLES)]


def with_a_sampler(folder, stops):
    """The samples of each run. All ranks together take four in a step."""
    seen, ranks = [], int(os.environ.get("WORLD_SIZE", 1))
    samples = torch.arange(SAMPLES)
    for name, stop in stops.items():
        loader = DataLoader(samples, 4 // ranks, sampler=DistributedSampler(samples, ranks, rank(), shuffle=False))
        model, own = nn.Linear(1, 1), []
        step = train_step(lambda module, batch, own=own: own.extend(batch.tolist()) or module.weight.sum())
        stage = step | ts.Optimize(torch.optim.SGD(model.parameters(), 0.1)) | ts.Iteration(model, loader)
        (stage | ts.Epoch(1) | StopAt(stop) | ts.Checkpoint(folder / name)).run(verbose=False)
        seen.append(own)
    return seen


def test_with_the_scripts_sampler_fewer_ranks_with_larger_batches_go_on_at_the_next_sample(tmp_path):
    stops = {"after one batch": 0, "after three": 2}
    firsts, _ = on_ranks(2, with_a_sampler, tmp_path, stops)
    assert firsts == [[0, 2], [0, 2, 4, 6, 8, 10]]
    for first, seen in zip(firsts, alone(with_a_sampler, tmp_path, dict.fromkeys(stops)), strict=True):
        assert seen == [*first, *range(2 * len(first), SAMPLES)]  # The list of the first rank has come back too.


def halves(kind, seed):
    order = torch.randperm(40, generator=torch.Generator().manual_seed(seed))
    inputs = torch.arange(40.0)[:, None]
    if kind == "tensors":
        return [TensorDataset(inputs[part], inputs[part]) for part in order.split(30)]
    if kind == "tables":
        return [Listed(pd.DataFrame({"path": [f"{row}.jpg" for row in part.tolist()]})) for part in order.split(30)]
    whole = TensorDataset(inputs, inputs) if kind == "subsets of tensors" else Pairs()
    return [Subset(whole, part.tolist()) for part in order.split(30)]


class Pairs(Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.tensor([index / 40]), torch.zeros(1)


class Listed(Pairs):
    def __init__(self, table):
        self.table = table

    def __len__(self):
        return len(self.table)


def fit_on_splits():
    strictly()
    outcomes = []
    for kind in ("tensors", "subsets of tensors", "subsets", "tables"):
        train, valid = halves(kind, 0)
        own = [Subset(part, range(rank(), len(part), 2)) for part in (train, valid)]
        for sets in ((train, valid), own, (own[0], own[0]), halves(kind, rank())):
            try:
                ts.Trainer(config=ts.TrainConfig(verbose=False)).fit(nn.Linear(1, 1), nn.L1Loss(), *sets)
                outcomes.append("ran")
            except ts.PipeError as error:
                outcomes.append("refused" if "validate on what it trains on. Give every rank" in str(error) else error)
    return outcomes


def test_ranks_that_have_made_other_splits_are_refused():
    assert on_ranks(2, fit_on_splits) == [["ran", "ran", "ran", "refused"] * 4] * 2

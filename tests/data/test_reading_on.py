"""A map-style dataset may give what comes next, whatever the index. It resumes, and ranks get each sample once."""

import functools
import gc
import io
import random
import warnings

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, Subset

import torchsteps as ts
from tests.data import kinds
from tests.data.kinds import Loads, noted_batches, plain_batches
from tests.forking import alone, on_ranks
from tests.resuming import StopAt

pytestmark = pytest.mark.filterwarnings("error", "ignore::ResourceWarning")  # The scripts leave their files open.
LENGTH, EPOCHS, WIDTH, SHARD = 14, 3, 5, 9
PERSISTENT = {"num_workers": 1, "persistent_workers": True}


@pytest.fixture
def folder(tmp_path):
    lines = [f"{number:04}\n" for number in range(5000)]
    (tmp_path / "lines").write_text("".join(lines))
    for shard in range(9):
        (tmp_path / f"shard{shard}").write_text("".join(lines[shard * SHARD : (shard + 1) * SHARD]))
    yield tmp_path
    gc.collect()
    for thing in gc.get_objects():  # Or the collector would warn of them in some later test.
        if type(thing) is io.FileIO and str(thing.name).startswith(str(tmp_path)):
            thing.close()


class Next(Dataset):
    def __init__(self, folder):
        self.folder = folder

    def __len__(self):
        return LENGTH


class Counter(Next):
    count = -1

    def __getitem__(self, index):
        self.count += 1
        return self.count


class Lazy(Next):
    file = None

    def __getitem__(self, index):
        self.file = self.file or (self.folder / "lines").open()
        return int(self.file.readline())


class Opened(Lazy):
    """As the readers of word2vec."""

    def __init__(self, folder):
        super().__init__(folder)
        self.file = (folder / "lines").open()


class Shards(Next):
    file, shard, is_open = None, 0, False

    def __getitem__(self, index):
        if not self.is_open:
            self.file, self.is_open = (self.folder / f"shard{self.shard}").open(), True
        if line := self.file.readline():
            return int(line)
        self.file.close()
        self.shard, self.is_open = self.shard + 1, False
        return self[index]


class Windows(Next):
    """Its generator has the same seed on all ranks."""

    def __init__(self, folder):
        self.random = random.Random(0)

    def __getitem__(self, index):
        return self.random.randrange(10**6)


class Augmented(Counter):
    def __getitem__(self, index):
        return {"id": super().__getitem__(index), "noise": torch.rand(())}


class WithNoise:
    """No part of its samples is the same on two ranks."""

    def __getitem__(self, index):
        return super().__getitem__(index) + random.random() / 2


class NoisyCounter(WithNoise, Counter):
    pass


class NoisyLazy(WithNoise, Lazy):
    pass


class NoisyWindows(WithNoise, Windows):
    pass


class WithIterator(Next):
    def __init__(self, folder):
        self.numbers = iter(range(999))

    def __getitem__(self, index):
        return next(self.numbers)


class WithLateIterator(Next):
    numbers = None

    def __getitem__(self, index):
        self.numbers = self.numbers or iter(range(999))
        return next(self.numbers)


class ByNext(Lazy):
    """A text file does not tell its place after ``next``."""

    def __getitem__(self, index):
        self.file = self.file or (self.folder / "lines").open()
        return int(next(self.file))


class Seeking(Lazy):
    def __getitem__(self, index):
        self.file = self.file or (self.folder / "lines").open()
        self.file.seek(WIDTH * index)
        return int(next(self.file))


DATASETS = [Counter, Lazy, Opened, Windows, Augmented]
READERS = {
    "alone": lambda dataset: DataLoader(dataset, 2, shuffle=True),
    "in a subset": lambda dataset: DataLoader(Subset(dataset, range(LENGTH)), 2),
    "wrapped": lambda dataset: functools.partial(map, kinds.values_of, DataLoader(dataset, 2)),
    "made in each cycle": lambda dataset: lambda: DataLoader(dataset, 2),
    "in a worker": lambda dataset: DataLoader(dataset, 2, **PERSISTENT),
}


def maker(folder, cls, reader):
    return lambda: READERS[reader](cls(folder))


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("cls", [Counter, Lazy, Opened, Seeking])
def test_it_resumes(cls, reader, folder):
    make = maker(folder, cls, reader)
    assert noted_batches(make, folder / "run", [3, 5, 4], EPOCHS) == plain_batches(make, EPOCHS)


def test_a_worker_loads_its_batches_again_if_the_file_hides_its_place(folder):
    make = maker(folder, ByNext, "in a worker")
    assert noted_batches(make, folder / "run", [3], 1) == plain_batches(make, 1)


@pytest.mark.parametrize("reader", READERS)
def test_a_flag_comes_back_with_its_file(reader, folder):
    make = maker(folder, Shards, reader)
    assert noted_batches(make, folder / "run", [1, 2], EPOCHS) == plain_batches(make, EPOCHS)


@pytest.mark.parametrize("reader", ["alone", "in a worker"])
@pytest.mark.parametrize("cls", [ByNext, Shards, WithLateIterator])
def test_a_resume_warns_if_the_place_is_lost(cls, reader, folder):
    with pytest.warns(UserWarning, match="may not be exact.*place"):
        noted_batches(maker(folder, cls, reader), folder / "run", [8])


def on_each_rank(folder, classes, reader, stops):
    warnings.simplefilter("error", UserWarning)
    return [noted_batches(maker(folder, x, reader), stops and folder / x.__name__, stops, EPOCHS) for x in classes]


@pytest.mark.slow
@pytest.mark.parametrize(
    "classes, reader, stops",
    [
        *((DATASETS, reader, [2, 3, 3]) for reader in READERS),
        ([*DATASETS, Shards, WithIterator, WithLateIterator, ByNext], "alone", []),
    ],
)
def test_ranks_get_each_sample_once(classes, reader, stops, folder):
    found = on_ranks(2, on_each_rank, folder, classes, reader, stops)
    assert all(isinstance(own, list) for own in found), found
    for cls, first, second in zip(classes, *found, strict=True):
        assert sorted(first + second) == sorted(plain_batches(maker(folder, cls, reader), EPOCHS)), cls


@pytest.mark.slow
@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("stops", [[], [3]])
def test_ranks_get_each_sample_once_if_all_its_parts_are_random(reader, stops, folder):
    def numbers(batches):
        return sorted(int(sample) for batch in batches for sample in batch)

    classes = NoisyCounter, NoisyLazy, NoisyWindows
    found = on_ranks(2, on_each_rank, folder, classes, reader, stops)
    assert all(isinstance(own, list) for own in found), found
    for cls, first, second in zip(classes, *found, strict=True):
        assert numbers(first + second) == numbers(plain_batches(maker(folder, cls, reader), EPOCHS)), cls


class Masked(kinds.WithTransforms):
    def __getitem__(self, index):
        return {"id": super().__getitem__(index), "mask": 1}


def loads_of_masked(folder):
    loads = Loads(folder)
    return noted_batches(lambda: DataLoader(Masked(20, loads), 2), epochs=EPOCHS), len(loads.take())


@pytest.mark.slow
def test_a_part_that_all_ranks_have_alike_costs_four_samples_once(folder):
    batches, loaded = zip(*on_ranks(2, loads_of_masked, folder), strict=True)
    assert sorted(int(x) for own in batches for batch in own for x in batch) == sorted([*range(20)] * EPOCHS)
    assert loaded == (10 * EPOCHS + 4,) * 2


def part_of_a_run(folder, cls, stop):
    warnings.simplefilter("error", UserWarning)
    warnings.filterwarnings("ignore", ".*was written by 1 rank")
    ts.seed(0)
    model, step = torch.nn.Linear(1, 1), kinds.Note()
    stage = (
        step
        | ts.Optimize(torch.optim.SGD(model.parameters(), 0.1))
        | ts.Iteration(model, maker(folder, cls, "alone")())
    )
    (stage | ts.Epoch(2) | StopAt(stop) | ts.Checkpoint(folder / "run")).run(verbose=False)
    return step.seen


@pytest.mark.slow
@pytest.mark.parametrize("cls", [Counter, Lazy, Opened])
def test_a_run_of_one_process_goes_on_with_two(cls, folder):
    before = alone(part_of_a_run, folder, cls, 3)
    first, second = on_ranks(2, part_of_a_run, folder, cls, None)
    assert len(before) == 3 and first[:3] == before
    rest = [batch for batch in first + second if batch not in before]
    assert sorted(before + rest) == [[number, number + 1] for number in range(0, 2 * LENGTH, 2)]
    assert len(first) + len(second) - len(rest) in (3, 6)

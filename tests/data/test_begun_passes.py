"""Data such as ``zip(a, b)`` has begun its loaders before the run, and is read as they would be."""

import gc
import itertools
import os
import warnings

import pytest
import torch
from torch.utils.data import DataLoader

import torchsteps as ts
from tests.data import kinds, lasting
from tests.data.kinds import Loads, noted_batches, plain_batches
from tests.forking import on_ranks
from tests.resuming import StopAt
from torchsteps.data import draws

pytestmark = pytest.mark.filterwarnings("error", "ignore:This DataLoader will create")
SAMPLES = 60
WORKERS = {"none": {}, "one": {"num_workers": 1}, "persistent": {"num_workers": 1, "persistent_workers": True}}


def peeked(batches):
    next(batches)
    return batches


def after_a_peek(loader):
    next(iter(loader))
    return lambda: itertools.islice(loader, 29)


# With the number of samples that come out.
BEGUN = {
    "iter": (iter, SAMPLES),
    "zip": (lambda loader: map(torch.cat, zip(loader)), SAMPLES),
    "an expression": (lambda loader: (batch + number / 64 for number, batch in enumerate(loader)), SAMPLES),
    "chain": (lambda loader: itertools.chain(iter(loader), []), SAMPLES),
    "peeked": (lambda loader: peeked(iter(loader)), SAMPLES - 2),
    "a peeked generator": (lambda loader: itertools.islice(peeked(lasting.forever(loader)), 29), SAMPLES - 2),
}
ON_RANKS = BEGUN | {"workers that a peek has started": (after_a_peek, SAMPLES - 2)}


@pytest.fixture(autouse=True)
def end_the_workers():
    yield
    gc.collect()


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("name", BEGUN)
def test_a_resume_is_exact_and_quick_however_much_has_been_drawn(name, workers, tmp_path, monkeypatch):
    def make():
        return BEGUN[name][0](DataLoader(kinds.WithTransforms(SAMPLES, loads), 2, shuffle=True, **WORKERS[workers]))

    monkeypatch.setattr(draws, "LIMIT", 5)
    loads = Loads(tmp_path)
    plain, loaded = plain_batches(make, epochs=1), len(loads.take())
    assert noted_batches(make, tmp_path / "run", [25], epochs=1) == plain
    assert len(loads.take()) - loaded <= 2 * 6  # the prefetch of both processes, the peek and the latest batch


@pytest.mark.parametrize("workers", WORKERS)
def test_the_script_goes_on_with_its_pass_and_its_loader_after_the_run(workers, tmp_path):
    def script(is_plain):
        ts.seed(0)
        model, step = torch.nn.Linear(1, 1), kinds.Note()
        loader = DataLoader(kinds.Augmented(SAMPLES, Loads(tmp_path)), 2, shuffle=True, **WORKERS[workers])
        batches = iter(loader)
        if is_plain:
            for batch in itertools.islice(batches, 9):
                step.forward(model, batch)
        else:
            train = step | ts.Optimize(torch.optim.SGD(model.parameters(), 0.1))
            run = train | ts.Iteration(model, batches, batches=9) | ts.Epoch(1) | ts.Checkpoint(tmp_path / "run")
            run.run(verbose=False)
        return step.seen + [batch.tolist() for batch in batches], sorted(torch.cat(list(loader)).long().tolist())

    assert script(is_plain=False) == script(is_plain=True)


def on_each_rank(folder, workers):
    def maker(begin):
        def make():
            torch.manual_seed(int(os.environ["RANK"]))
            kept[:] = [DataLoader(kinds.Augmented(SAMPLES, Loads(folder)), 2, shuffle=True, **WORKERS[workers])]
            return begin(kept[0])

        return make

    warnings.simplefilter("error")
    kept, makers = [], {name: maker(begin) for name, (begin, _) in ON_RANKS.items()}
    return {
        name: (noted_batches(make, epochs=1), noted_batches(make, folder / name, [6], epochs=1))
        for name, make in makers.items()
    }


@pytest.mark.slow
@pytest.mark.parametrize("workers", WORKERS)
def test_ranks_with_seeds_of_their_own_share_it_out(workers, tmp_path):
    first, second = on_ranks(2, on_each_rank, tmp_path, workers)
    for name, (_, count) in ON_RANKS.items():
        unbroken, resumed = zip(first[name], second[name], strict=True)
        samples = [int(value) for batch in itertools.chain(*unbroken) for value in batch]
        assert resumed == unbroken and len(samples) == len(set(samples)) == count, name


def pairs_on_each_rank(folder):
    class Pairs(ts.steps.Train):
        def forward(self, module, batch):
            seen.append(torch.cat(batch).tolist())
            return module.weight.sum()

    def start(name, stop):
        ts.seed(0)
        model, loaders = torch.nn.Linear(1, 1), [DataLoader(range(length), 2, shuffle=True) for length in (8, 12)]
        pairs = zip(*map(lasting.forever, loaders), strict=True)
        train = Pairs() | ts.Optimize(torch.optim.SGD(model.parameters(), 0.1)) | ts.Iteration(model, pairs, batches=6)
        (train | ts.Epoch(1) | StopAt(stop) | ts.Checkpoint(folder / name, ignore=["seen"])).run(verbose=False)

    warnings.simplefilter("error")
    seen = []
    for name, stop in [("unbroken", None), ("resumed", 4), ("resumed", None)]:
        start(name, stop)
    return len(seen) == 12 and seen[:6] == seen[6:]


@pytest.mark.slow
def test_the_tuple_that_zip_keeps_to_use_again_is_no_part_of_its_place(tmp_path):
    assert on_ranks(2, pairs_on_each_rank, tmp_path) == [True, True]


def until(folder, name, workers, stop):
    ts.seed(0)
    model, step = torch.nn.Linear(1, 1), kinds.Note()
    data = BEGUN[name][0](DataLoader(kinds.Rows(SAMPLES, Loads(folder)), 2, shuffle=True, **WORKERS[workers]))
    train = step | ts.Optimize(torch.optim.SGD(model.parameters(), 0.1)) | ts.Iteration(model, data)
    (train | ts.Epoch(1) | StopAt(stop) | ts.Checkpoint(folder / "run")).run(verbose=False)
    return [int(value) for batch in step.seen for value in batch]


@pytest.mark.slow
@pytest.mark.parametrize("before, after", [(1, 2), (2, 1)])
@pytest.mark.parametrize("name, workers", [("iter", "none"), ("zip", "one")])
def test_on_another_number_of_ranks_each_sample_comes_once(name, workers, before, after, tmp_path):
    first = on_ranks(before, until, tmp_path, name, workers, 6)
    rest = [own[len(first[0]) :] for own in on_ranks(after, until, tmp_path, name, workers, None)]  # It is restored.
    assert sorted(itertools.chain(*first, *rest)) == list(range(SAMPLES))


def two_stages(folder):
    def stage(batches):
        steps.append(kinds.Note())
        return steps[-1] | ts.Optimize(optimizer) | ts.Iteration(model, shared, batches=batches)

    warnings.simplefilter("error")
    model, steps = torch.nn.Linear(1, 1), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    shared = iter(DataLoader(kinds.Rows(SAMPLES, Loads(folder)), 2, shuffle=True))
    ({"first": stage(3), "second": stage(2)} | ts.Epoch(3)).run(verbose=False)
    return [int(value) for step in steps for batch in step.seen for value in batch]


@pytest.mark.slow
def test_two_stages_take_turns_with_one_pass_on_ranks(tmp_path):
    assert sorted(itertools.chain(*on_ranks(2, two_stages, tmp_path))) == list(range(SAMPLES))

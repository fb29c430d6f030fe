"""Random pipes on 2 and 3 ranks, with a stop or an error on a random rank in a random turn.

No rank hangs, and each resume is exact. For a longer search: ``TORCHSTEPS_SEEDS=500 pytest`` on this file.
"""

import os
import random
import signal
import warnings

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import torchsteps as ts
from tests.forking import Raised, on_ranks
from tests.resuming import Check, Learn, metrics, network, outcome, tensors

SEEDS = int(os.environ.get("TORCHSTEPS_SEEDS", 12))
AT_ONCE = 6
MISHAPS = [
    *((place, action) for place in ("step", "op", "boundary") for action in ("stop", "signal", "error")),
    ("data", "error"),
    ("data", "signal and error"),  # as when the signal has killed a loader's workers
    ("teardown", "error"),
]


class Planted(Exception):
    pass


class Mishap:
    """Happens once, the nth time that its place is passed on its rank."""

    def __init__(self, place=None, action=None, rank=0, count=0):
        self.place, self.action, self.rank, self.count = place, action, rank, count

    def __call__(self, place, context=None):
        if place == self.place and int(os.environ["RANK"]) == self.rank:
            self.count -= 1
            if self.count == -1 or place == "teardown":
                self.place = None
                if "signal" in self.action:
                    os.kill(os.getpid(), signal.SIGTERM)
                if self.action == "stop":
                    context.stop("planted")
                if "error" in self.action:
                    raise Planted


class Step(Learn):
    def __init__(self, mishap, skips, logging_rank):
        super().__init__()
        self.mishap, self.skips, self.logging_rank = mishap, skips, logging_rank

    def forward(self, module, batch):
        self.mishap("step", self.context)
        output = super().forward(module, batch)
        if self.logging_rank in (self.context.rank, "all"):
            self.context.log("noted", output[0])
        return ts.NOTHING if self.skips and batch[0][0, 0] > 0.8 else output


class Watch(ts.Op):
    def __init__(self, mishap):
        super().__init__()
        self.mishap = mishap

    def forward(self, output):
        self.mishap("op", self.context)

    def between_batches(self):
        self.mishap("boundary", self.context)

    def teardown(self):
        self.mishap("teardown")


class Wrapped:
    def __init__(self, batches, mishap):
        self.batches, self.mishap = batches, mishap

    def __iter__(self):
        for batch in self.batches:
            self.mishap("data")
            yield batch


class WithLength(Wrapped):
    def __len__(self):
        return len(self.batches)


def build(seed, mishap, folder):
    rng, rank = random.Random(seed), int(os.environ["RANK"])
    ts.seed(0)
    model = network()
    lengths, is_own = [rng.randint(1, 8) for _ in range(3)], rng.random() < 0.4
    rows = TensorDataset(*tensors(4 * lengths[rank] if is_own else 4 * sum(lengths) - 2, rank * is_own))
    data = DataLoader(rows, 4, shuffle=True)
    data = rng.choice([data, WithLength(data, mishap), Wrapped(data, mishap)])
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    logging_rank = rng.choice([None, 0, 1, "all"])
    step = Step(mishap, rng.random() < 0.4, logging_rank) | ts.Optimize(optimizer, accumulate=rng.randint(1, 3))
    valid = Check() | ts.Iteration(model, DataLoader(TensorDataset(*tensors(rng.randint(1, 17), 9)), 4)) | metrics()
    ops = metrics() | rng.choice(
        [{}, {"check": ts.Every(rng.randint(1, 4), valid)}, {"mean": ts.Select(0) | ts.Mean(2)}]
    )
    train = step | ts.Iteration(model, data, sharded=is_own, batches=rng.choice([None, None, 3])) | Watch(mishap) | ops
    watched = "valid/loss" if logging_rank is None else "train/noted"
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)
    tail = rng.choice([[], [ts.Schedule(plateau, watched)], [ts.EarlyStop(watched, 4)]])
    mishaps = ["Step.mishap", "Watch.mishap", "data.mishap"]
    checkpoint = ts.Checkpoint(folder, every=rng.choice([None, 1, 2]), best=rng.choice([None, watched]), ignore=mishaps)
    return ts.pipe({"train": train, "valid": valid}, ts.Epoch(3), *tail, checkpoint), model


def result(run, model):
    found = outcome(run.run(verbose=False), model)
    if int(os.environ["RANK"]):  # A resume gives every rank the history of rank 0.
        del found["history"], found["steps"]
    return found


def try_seeds(seeds, folder):
    """Returns the seeds that went wrong, and how many runs were really disturbed."""
    warnings.simplefilter("ignore")
    wrong, disturbed, size = [], 0, int(os.environ["WORLD_SIZE"])
    for seed in seeds:
        rng, own = random.Random(f"mishap {seed}"), folder / str(seed)
        expected = result(*build(seed, Mishap(), own / "unbroken"))
        for _ in range(3):
            mishap = Mishap(*rng.choice(MISHAPS), rng.randrange(size), rng.randrange(6))
            run, model = build(seed, mishap, own / "broken")
            try:
                disturbed += run.run(verbose=False).stop_reason == "planted"
            except (Planted, SystemExit) as error:
                disturbed += 1
                assert getattr(error, "code", 143) == 143
            except RuntimeError as error:
                disturbed += 1
                assert "failed with Planted" in repr(Raised(error)), (seed, Raised(error))
        mishap.place = None
        if rng.random() < 0.5 or not any(own.glob("broken/checkpoint-*")):  # Or else the same pipeline runs on.
            run, model = build(seed, Mishap(), own / "broken")
        wrong += [seed] * (repr(result(run, model)) != repr(expected))
    return wrong, disturbed


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, SEEDS, AT_ONCE))
def test_no_rank_hangs_and_each_resume_is_exact(first, tmp_path):
    results = on_ranks(2 + first // AT_ONCE % 2, try_seeds, range(first, first + AT_ONCE), tmp_path, seconds=240)
    assert all(isinstance(found, tuple) and found[0] == [] and found[1] >= AT_ONCE for found in results), results

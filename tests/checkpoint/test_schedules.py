"""A resume notices another schedule, another seed and other validation data."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as L
from torch.optim.swa_utils import SWALR
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

import torchsteps as ts
from tests.state.trials import Fit, go, listening, pairs, run_of, seeded

pytestmark = pytest.mark.filterwarnings("error")


class Subclass(L.LRScheduler):
    def __init__(self, optimizer, n):
        self._n = n
        super().__init__(optimizer)

    def get_lr(self):
        return [rate / (1 + self.last_epoch / self._n) for rate in self.base_lrs]


class Bare:
    """It has no state_dict."""

    def __init__(self, optimizer, n):
        self.optimizer, self.n, self.count = optimizer, n, 0

    def step(self):
        self.count += 1
        self.optimizer.param_groups[0]["lr"] = 0.05 / (1 + self.count / self.n)


class Own(Bare):
    def state_dict(self):
        return {"n": self.n, "count": self.count}

    def load_state_dict(self, state):
        vars(self).update(state)


SCHEDULES = {
    "step": lambda o, n: L.StepLR(o, n),
    "multi-step": lambda o, n: L.MultiStepLR(o, [n]),
    "milestones of NumPy": lambda o, n: L.MultiStepLR(o, np.arange(n, 9, 3)),
    "a late milestone": lambda o, n: L.MultiStepLR(o, [2, 100_000 + n]),
    "exponential": lambda o, n: L.ExponentialLR(o, 1 - 1 / n),
    "polynomial": lambda o, n: L.PolynomialLR(o, 20, power=n),
    "restarts": lambda o, n: L.CosineAnnealingWarmRestarts(o, n),
    "cyclic": lambda o, n: L.CyclicLR(o, 0.01, 0.05, step_size_up=n),
    "one cycle": lambda o, n: L.OneCycleLR(o, 0.05, total_steps=20, pct_start=n / 10),
    "swa": lambda o, n: SWALR(o, 0.01, anneal_epochs=n),
    "a lambda": lambda o, n: L.LambdaLR(o, lambda step: min(1, (step + 1) / n)),
    "a late lambda": lambda o, n: L.LambdaLR(o, lambda step: 1 if step < 20_000 * n else 0.1),
    "multiplicative": lambda o, n: L.MultiplicativeLR(o, lambda step: 1 - 1 / n),
    "sequential": lambda o, n: L.SequentialLR(o, [L.LinearLR(o, total_iters=2), L.CosineAnnealingLR(o, n)], [2]),
    "chained": lambda o, n: L.ChainedScheduler([L.ExponentialLR(o, 0.9), L.StepLR(o, n)]),
    "another class": lambda o, n: L.StepLR(o, 2) if n == 3 else L.CosineAnnealingLR(o, 9),
    "a subclass": Subclass,
    "no subclass": Own,
    "no state_dict": Bare,
    "planned": lambda o, n: lambda optimizer, total: L.StepLR(optimizer, n),
    "a planned lambda": lambda o, n: lambda optimizer, total: L.LambdaLR(optimizer, lambda s: math.cos(s / total) ** n),
}
BY_EPOCH = ["a lambda", "sequential", "no state_dict"]


@seeded
def scheduled(kind, n, by_epoch=False):
    model = nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    scheduler = SCHEDULES[kind](optimizer, n)
    if by_epoch:
        return run_of(Fit(), model, [pairs()], optimizer, epochs=9, log="lr")[0] | ts.Schedule(scheduler)
    return run_of(Fit(), model, [pairs()] * 9, optimizer, epochs=1, scheduler=scheduler, log="lr")[0]


@pytest.mark.parametrize(("kind", "by_epoch"), [*((x, False) for x in SCHEDULES), *((x, True) for x in BY_EPOCH)])
def test_a_changed_schedule_is_refused_the_same_is_not_and_force_takes_the_new_one(kind, by_epoch, tmp_path):
    old, new = (scheduled(kind, n, by_epoch).run(verbose=False).history["lr"] for n in (3, 6))
    go(scheduled(kind, 3, by_epoch), tmp_path, stop=2)
    with pytest.raises(ts.CheckpointError, match="another experiment"):
        go(scheduled(kind, 6, by_epoch), tmp_path)
    so_far = go(scheduled(kind, 3, by_epoch), tmp_path, stop=3).history["lr"]
    assert 2 < len(so_far) < 7 and so_far == old[: len(so_far)]
    with listening() as said:
        go(scheduled(kind, 6, by_epoch), tmp_path, stop=2, resume="force")
    assert len(said) == 1 and "whatever fits" in said[0]
    assert go(scheduled(kind, 6, by_epoch), tmp_path).history["lr"] == so_far + new[len(so_far) :]


def test_the_same_rates_from_other_code_are_the_same_schedule(tmp_path):
    def run(rule):
        model = nn.Linear(4, 2)
        optimizer = torch.optim.SGD(model.parameters(), 1 / 16)
        return run_of(Fit(), model, optimizer=optimizer, scheduler=L.LambdaLR(optimizer, rule), log="lr")[0]

    go(run(lambda step: 0.5**step), tmp_path, stop=2)
    assert go(run(lambda step: 1 / 2**step), tmp_path).history["lr"] == [2 ** -(4 + step) for step in range(9)]


def test_a_plateau_schedule_takes_its_new_settings_and_keeps_what_it_has_seen(tmp_path):
    def run(factor, epochs):
        model = nn.Linear(4, 2)
        optimizer = torch.optim.SGD(model.parameters(), 1 / 16)
        plateau = ts.Schedule(L.ReduceLROnPlateau(optimizer, factor=factor, patience=0), "flat")
        pipe = run_of(Fit(), model, [pairs()], optimizer, epochs, log="lr")[0]
        return pipe | (lambda record: {**record, "flat": 1.0} if record.ends_epoch else None) | plateau

    go(run(0.5, 2), tmp_path)
    go(run(0.5, 3), tmp_path)
    with pytest.raises(ts.CheckpointError, match=r"factor was 0\.5"):
        go(run(0.25, 5), tmp_path)
    with pytest.warns(UserWarning, match="whatever fits"):
        rates = go(run(0.25, 5), tmp_path, resume="force").history["lr"]
    assert rates == [1 / 16, 1 / 16, 1 / 32, 1 / 64, 1 / 256]


@pytest.mark.parametrize("seed", [ts.seed, torch.manual_seed])
def test_another_seed_warns_and_the_saved_run_goes_on(seed, tmp_path):
    def run(number):
        seed(number)
        return run_of(Fit())[0]

    expected = run(1).run(verbose=False).history
    go(run(1), tmp_path, stop=2)
    for _ in range(2):
        with pytest.warns(UserWarning, match="began with the seed 1, and this script has 2"):
            go(run(2), tmp_path, stop=1)
    assert go(run(1), tmp_path).history == expected


def test_a_trainer_refuses_another_seed_and_says_nothing_of_none(tmp_path):
    def fit(seed, epochs):
        config = ts.TrainConfig(epochs=epochs, folder=tmp_path, seed=seed, verbose=False)
        with listening() as said:
            ts.Trainer(None, "cpu", config=config).fit(nn.Linear(4, 2), nn.MSELoss(), pairs())
        return said

    assert fit(1, 1) == fit(1, 2) == fit(None, 3) == []
    with pytest.raises(ts.CheckpointError, match="its seed was 1, and is now 2"):
        fit(2, 4)


class Score(ts.steps.Eval):
    """The batch's mean, less a tenth for each epoch."""

    def forward(self, module, batch):
        return (batch[0] if isinstance(batch, list) else batch).mean() - self.context.epoch / 10


class Files(Dataset):
    def __init__(self, values):
        self.values = values

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return self.values[index]


DATA = {
    "list": lambda values: list(values.split(2)),
    "Batches": lambda values: ts.Batches(values, batch_size=2),
    "loader": lambda values: DataLoader(TensorDataset(values), 2),
    "subset": lambda values: DataLoader(Subset(TensorDataset(values), range(len(values))), 2),
    "own dataset": lambda values: DataLoader(Files(values), 2),
}


def validated(valid, epochs, folder, **options):
    model = nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    train = Fit() | ts.Optimize(optimizer) | ts.Iteration(model, [pairs()])
    run = {"train": train, "valid": Score() | ts.Iteration(model, valid)} | ts.Epoch(epochs)
    run = run | ts.Schedule(L.ReduceLROnPlateau(optimizer, patience=0), "valid/loss") | ts.EarlyStop("valid/loss", 2)
    with listening() as said:
        report = go(run, folder, best="valid/loss", keep=1, **options)
    assert report.stop_reason is None and optimizer.param_groups[0]["lr"] == 0.05
    return said


def steps_kept(folder):
    return sorted(int(path.name.rpartition("-")[2]) for path in folder.glob("*step-*"))


@pytest.mark.parametrize(("kind", "length"), [*((kind, 6) for kind in DATA), *((kind, 4) for kind in list(DATA)[:4])])
def test_new_validation_data_starts_the_best_again_and_the_old_best_is_kept(kind, length, tmp_path):
    old, harder = DATA[kind](torch.ones(4)), DATA[kind](torch.full((length,), 5.0))
    assert validated(old, 1, tmp_path) == validated(old, 2, tmp_path) == []
    said = validated(harder, 5, tmp_path, resume="force" if length != 4 else True)
    assert sum("the best value starts again" in text for text in said) == 1
    assert steps_kept(tmp_path) == [2, 5]
    assert validated(harder, 7, tmp_path) == []
    assert steps_kept(tmp_path) == [2, 7]


def test_another_batch_size_is_not_other_data(tmp_path):
    validated(ts.Batches(torch.ones(4), batch_size=2), 2, tmp_path)
    said = validated(ts.Batches(torch.ones(4), batch_size=4), 3, tmp_path, resume="force")
    assert not any("starts again" in text for text in said) and steps_kept(tmp_path) == [3]

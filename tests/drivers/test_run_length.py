"""A schedule gets the number of updates that the run then makes, or a warning says that it has not."""

import random
import re

import pytest
import torch

import torchsteps as ts
from tests.common import Kit, Learn, linear, quiet, train_step

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Silent(ts.Driver):
    def __init__(self, *calls):
        super().__init__()
        self.calls, self.turn = calls, -1

    def forward(self, *args):
        self.turn += 1
        return [ts.NOTHING, *(self.body(*args) for _ in range(self.calls[self.turn % len(self.calls)]))][-1]


class Repeat(Silent):
    @property
    def repeats(self):
        return self.calls[0]


def optimize(kit, totals, **options):
    def schedule(optimizer, total):
        totals.append(total)
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total)

    return ts.Optimize(kit.optimizer, scheduler=schedule, **options)


@pytest.mark.parametrize("seed", range(30))
def test_the_length_counts_the_calls_of_every_driver(seed):
    rng, kit, totals = random.Random(seed), Kit(linear), []
    step = Learn(kit.criterion) | optimize(kit, totals, accumulate=rng.randint(1, 4)) | Repeat(rng.randint(1, 3))
    step = rng.choice([step, ts.Every(rng.randint(2, 4), step) | Repeat(rng.randint(1, 2))])
    stage = step | ts.Iteration(kit.model, kit.data, batches=rng.choice([None, 6, 12])) | Repeat(rng.randint(1, 2))
    report = quiet(stage | ts.Epoch(rng.randint(1, 3)))
    assert totals == [report.progress["train"].optimizers["optimizer"].step.total.completed]


@pytest.mark.parametrize(("calls", "words"), [((2,), "2 times where .* for 1,"), ((1, 0), "6 times where .* for 12,")])
def test_a_driver_that_does_not_say_how_often_it_repeats(calls, words):
    kit = Kit(linear)
    run = Learn(kit.criterion) | optimize(kit, []) | Silent(*calls) | ts.Iteration(kit.model, kit.data) | ts.Epoch(2)
    with pytest.warns(UserWarning) as said:
        quiet(run)
    (message,) = [str(warning.message) for warning in said if "Silent" in str(warning.message)]
    assert re.match(f"Silent has called its body {words}.*`repeats` on the class Silent", message)


def test_a_driver_that_calls_once_or_has_no_planned_schedule_needs_no_word():
    kit, totals = Kit(linear), []
    quiet(Learn(kit.criterion) | optimize(kit, totals) | Silent(1) | ts.Iteration(kit.model, kit.data) | Silent(1))
    quiet(Learn(kit.criterion) | ts.Optimize(kit.optimizer) | Silent(2) | ts.Iteration(kit.model, kit.data))
    assert totals == [6]


def test_a_driver_that_cannot_know():
    kit, varying = Kit(linear), type("Varying", (Silent,), {"repeats": None})
    with pytest.raises(ts.PipeError, match=r"cannot be known: Varying\.repeats is None"):
        quiet(Learn(kit.criterion) | optimize(kit, []) | varying(1) | ts.Iteration(kit.model, kit.data))


def test_a_step_that_updates_several_times_is_told_when_the_schedule_is_over():
    def forward(module, batch):
        for _ in range(3):
            step.optimize.update(kit.loss(batch))

    kit, step = Kit(linear), train_step(forward)
    step.optimize = optimize(kit, [])
    with pytest.warns(UserWarning, match="planned for 6 updates, and the run makes more"):
        quiet(step | ts.Iteration(kit.model, kit.data))

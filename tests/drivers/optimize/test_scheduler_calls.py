"""Each kind of scheduler gets the arguments that it expects."""

from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler as kinds

import torchsteps as ts
from tests.common import Kit, linear, quiet

pytestmark = pytest.mark.filterwarnings("error")


def warm_up(optimizer, num_warmup_steps, num_training_steps):
    return kinds.LambdaLR(optimizer, lambda step: min(1, step / num_warmup_steps) * (1 - step / num_training_steps))


@pytest.mark.parametrize(
    ("factory", "rest"),
    [
        (partial(kinds.OneCycleLR, max_lr=0.1), {"total_steps": 12}),
        (partial(kinds.OneCycleLR, max_lr=0.1, epochs=4, steps_per_epoch=6), {}),
        (partial(kinds.CosineAnnealingLR, eta_min=0.001), {"T_max": 12}),
        (partial(kinds.CosineAnnealingLR, T_max=5), {}),
        (partial(kinds.StepLR, step_size=3), {}),
        (partial(kinds.LinearLR, start_factor=0.1), {}),
        (partial(kinds.PolynomialLR, power=2), {"total_iters": 12}),
        (partial(warm_up, num_warmup_steps=3), {"num_training_steps": 12}),
    ],
)
def test_a_partial_gets_the_length_by_name_if_it_needs_one(factory, rest):
    optimizer, rates = Kit(linear).optimizer, []
    scheduler = factory(optimizer, **rest)
    for _ in range(12):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()

    assert quiet(Kit(linear).train(scheduler=factory, log="lr") | ts.Epoch(2)).history["lr"] == rates


@pytest.mark.parametrize(
    ("factory", "missing"),
    [
        (partial(kinds.ExponentialLR), "gamma"),
        (partial(kinds.StepLR, gamma=0.5), "step_size"),
        (partial(warm_up), "num_warmup_steps"),
    ],
)
def test_the_length_is_not_passed_for_something_else(factory, missing):
    with pytest.raises(ts.PipeError, match=f"needs {missing}, and Optimize has only"):
        Kit(linear).train(scheduler=factory)


class ByEpoch:
    def __init__(self):
        self.calls = []

    def step(self, epoch, metric=None):
        self.calls.append((epoch, metric))


class ByStep(ByEpoch):
    def step(self, global_step):
        self.calls.append(global_step)


class Either(ByEpoch):
    def __init__(self, t_in_epochs):
        self.calls, self.t_in_epochs = [], t_in_epochs

    def step_update(self, num_updates, metric=None):
        self.calls.append(num_updates)


def test_one_that_is_told_the_epoch_gets_the_epochs_done_and_the_metric_apart():
    plain, watching = ByEpoch(), ByEpoch()
    report = quiet(Kit(linear).train() | ts.Epoch(2) | ts.Schedule(plain) | ts.Schedule(watching, "loss"))

    assert plain.calls == [(1, None), (2, None)]
    assert watching.calls == list(enumerate(report.history["loss"], 1))


@pytest.mark.parametrize("make", [ByStep, lambda: Either(False)])
def test_one_that_is_told_the_step_gets_the_updates_made(make):
    quiet(Kit(linear).train(scheduler=(scheduler := make()), accumulate=2) | ts.Epoch(2))
    assert scheduler.calls == [1, 2, 3, 4, 5, 6]


def test_one_in_a_place_where_it_would_do_nothing_is_refused():
    for scheduler in (ByEpoch(), Either(True)):
        with pytest.raises(ts.PipeError, match=r"counts in epochs.*ts.Schedule"):
            quiet(Kit(linear).train(scheduler=scheduler))
    with pytest.raises(ts.PipeError, match=r"counts in updates\. Give it to Optimize"):
        quiet(Kit(linear).train() | ts.Epoch(1) | ts.Schedule(Either(False)))
    quiet(Kit(linear).train(scheduler=(both := Either(True))) | ts.Epoch(1) | ts.Schedule(both))
    assert both.calls == [1, 2, 3, 4, 5, 6, (1, None)]


def test_one_goes_by_a_metric_for_what_it_holds_and_not_for_its_name():
    class PlateauThenDecay(ByStep):
        pass

    quiet(Kit(linear).train(scheduler=(scheduler := PlateauThenDecay())))
    assert scheduler.calls == [1, 2, 3, 4, 5, 6]
    wrapper = Either(False)
    wrapper.inner = kinds.ReduceLROnPlateau(Kit(linear).optimizer)
    with pytest.raises(ts.PipeError, match="needs a metric"):
        Kit(linear).train(scheduler=wrapper)


def test_a_rate_of_none_is_explained():
    class OwnRate(torch.optim.Optimizer):
        def step(self):
            pass

    kit = Kit(linear, lambda parameters: OwnRate(parameters, {"lr": None}))
    with pytest.warns(UserWarning, match='OwnRate sets its own rate, so there is no "lr"') as said:
        report = quiet(kit.train(log=["lr", "grad_norm"]) | ts.Epoch(2))
    assert (len(said), sorted(report.history)) == (1, ["grad_norm", "loss"])

import copy

import matplotlib
import pytest
import torch
from torch import nn

import torchsteps as ts
from tests.common import Kit, StopAt, assert_same, linear, loader, quiet, train_step, weights
from torchsteps.support import randomness


def bowl(curvature):
    """Gradient descent on it is fastest at the rate 1 / curvature, and blows up above twice that."""
    point = torch.ones(1, dtype=torch.float64, requires_grad=True)
    step = train_step(lambda point, _: curvature / 2 * point.square().sum())
    return step | ts.Optimize(torch.optim.SGD([point], lr=1.0)) | ts.Iteration(point, None, batches=7)


@pytest.mark.parametrize("curvature", [10, 1000])
def test_the_sweep_is_the_plain_loops_and_suggests_a_rate_that_works(curvature):
    sweep, point, expected = ts.find_lr(bowl(curvature)), 1.0, []
    for lr in sweep.lrs:
        expected.append(curvature / 2 * point**2)
        point -= lr * curvature * point
    assert sweep.losses == pytest.approx(expected)
    assert sweep.lrs == pytest.approx([1e-6 * 1e7 ** (n / 99) for n in range(len(sweep.lrs))])
    assert len(sweep.lrs) < 100 and sweep.losses[-1] > 4 * sweep.losses[0]
    assert 0.05 / curvature < sweep.suggestion < 1 / curvature


def test_everything_is_left_as_it_was_even_in_the_middle_of_a_run():
    results = []
    for sweeps in False, True:
        kit = Kit(data=loader(shuffle=True, generator=torch.Generator().manual_seed(0)))
        warm_up = torch.optim.lr_scheduler.LinearLR(kit.optimizer)
        ema = ts.EMA(kit.model)
        run = {"train": kit.train(accumulate=2, scheduler=warm_up) | ema} | ts.Epoch(2) | StopAt(4)
        for _ in range(2):
            if sweeps:
                before = copy.deepcopy(kit.optimizer.state_dict()), randomness.capture()
                assert len(ts.find_lr(run["train"], steps=12, end=0.01).lrs) == 12
                assert_same(kit.optimizer.state_dict()["state"], before[0]["state"])
                assert kit.optimizer.state_dict()["param_groups"] == before[0]["param_groups"]
                assert randomness.same(randomness.capture(), before[1])
            report = quiet(run)
        results.append((weights(kit.model, ema.module), report.history, report.progress))
    assert_same(results[0][0], results[1][0])
    assert results[0][1:] == results[1][1:]


def test_an_error_leaves_everything_as_it_was():
    kit = Kit()
    before, calls = weights(kit.model), iter(range(5))
    step = train_step(lambda module, batch: kit.loss(batch) + 1 / (4 - next(calls)))
    with pytest.raises(ZeroDivisionError):
        ts.find_lr(step | ts.Optimize(kit.optimizer) | ts.Iteration(kit.model, kit.data))
    assert_same(weights(kit.model), before)
    assert not kit.optimizer.state and kit.optimizer.param_groups[0]["lr"] == 0.01


def test_groups_keep_their_ratio():
    model = linear()
    optimizer = torch.optim.SGD([{"params": [model.weight], "lr": 1}, {"params": [model.bias], "lr": 0.25}])

    class Spy(ts.steps.Train):
        def forward(self, module, batch):
            assert optimizer.param_groups[1]["lr"] == optimizer.param_groups[0]["lr"] / 4
            return module(batch[0]).square().mean()

    sweep = ts.find_lr(Spy() | ts.Optimize(optimizer) | ts.Iteration(model, loader()), 0.001, 0.1, 3)
    assert sweep.lrs == pytest.approx([0.001, 0.01, 0.1]) and len(sweep.losses) == 3


def test_no_suggestion_if_the_loss_never_falls_or_never_comes():
    model = linear()
    for loss in lambda module, _: module.weight.sum() * 0, lambda module, _: ts.NOTHING:
        stage = train_step(loss) | ts.Optimize(torch.optim.SGD(model.parameters())) | ts.Iteration(model, loader())
        assert ts.find_lr(stage, steps=5).suggestion is None


def test_the_plot():
    matplotlib.use("Agg")
    sweep = ts.find_lr(bowl(10))
    (axes,) = sweep.plot().axes
    raw, _, mark = axes.lines
    assert axes.get_xscale() == "log" and list(raw.get_ydata()) == sweep.losses
    assert mark.get_xdata()[0] == sweep.suggestion


def test_the_stage_of_a_trainer():
    run = ts.Trainer().pipeline(linear(), nn.CrossEntropyLoss(), loader(batch_size=22))
    assert ts.find_lr(run["train"]).suggestion > 1e-3


def test_mistakes():
    kit = Kit()
    for attempt, words in [
        (lambda: ts.find_lr(kit.valid()), "one Optimize"),
        (lambda: ts.find_lr({"train": kit.train()} | ts.Epoch(1)), r'run\["train"\]'),
        (lambda: ts.find_lr(kit.train(), start=1, end=0.1), "below end"),
        (lambda: ts.find_lr(kit.train(), steps=1), "2 or more"),
        (lambda: ts.find_lr(Kit(data=iter(loader())).train()), "only once"),
    ]:
        with pytest.raises(ts.PipeError, match=words):
            attempt()

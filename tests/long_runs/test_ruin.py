"""With ``Recover`` a run never finishes with ruined weights or optimizer state, and a sound run is left alone."""

import math
from functools import partial

import pytest
import torch
from torch import nn

import torchsteps as ts
from tests.forking import on_ranks
from tests.long_runs.kit import go, weights
from tests.resuming import StopAt

pytestmark = pytest.mark.filterwarnings("error")

SGD = partial(torch.optim.SGD, lr=0.05)


class Fit(ts.steps.Train):
    def forward(self, module, batch):
        return (module(batch[0]) - batch[1]).square().mean()


class Score(ts.steps.Eval):
    forward = Fit.forward


def start(inputs=None, targets=None, optimizer=SGD, count=20):
    """``inputs`` and ``targets`` give factors for batches, which count from 1."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2))
    batches = [
        (torch.randn(8, 4) * (inputs or {}).get(number, 1), torch.randn(8, 2) * (targets or {}).get(number, 1))
        for number in range(1, count + 1)
    ]
    return model, optimizer(model.parameters()), batches


def stage(model, optimizer, batches, *drivers):
    return ts.pipe(Fit(), ts.Optimize(optimizer), *drivers, ts.Iteration(model, batches))


def by_hand(model, optimizer, batches, without=(), steps=None):
    for batch in [batch for number, batch in enumerate(batches, 1) if number not in without][:steps]:
        optimizer.zero_grad()
        Fit.forward(None, model, batch).backward()
        optimizer.step()
    return weights(model)


def returns(report):
    return [action["batches"] for action in report.recoveries if action["action"].startswith("went back")]


@pytest.mark.parametrize(
    ("number", "factor"), [(12, 1e18), (19, 1e18), (20, 1e18), (16, 1e4), (20, 1e4), (3, 1e18), (18, 1e3)]
)
def test_weights_that_explode_near_the_end_are_undone(number, factor, tmp_path):
    parts = start(targets={number: factor})
    report = go(stage(*parts) | ts.Epoch(1) | ts.Recover() | ts.Checkpoint(tmp_path))
    assert weights(parts[0]) == by_hand(*start(), without=[number]) and returns(report) == [[number, number]]


def test_the_same_with_capture_and_a_length_in_steps(tmp_path):
    parts = start(targets={15: 1e18})
    go(stage(*parts, ts.Capture()) | ts.Epoch(steps=15) | ts.Recover() | ts.Checkpoint(tmp_path))
    assert weights(parts[0]) == by_hand(*start(), without=[15], steps=15)


def test_weights_that_explode_are_undone_although_every_loss_is_finite(tmp_path):
    def bounded(**spoiled):
        model, optimizer, batches = start(count=40, **spoiled)
        return model.append(nn.Tanh()), optimizer, batches

    parts = bounded(targets={12: 1e9})
    report = go(stage(*parts) | ts.Epoch(1) | ts.Recover() | ts.Checkpoint(tmp_path))
    assert weights(parts[0]) == by_hand(*bounded(), without=[12])
    assert [(action["step"], action["cause"][:18]) for action in report.recoveries] == [(22, "the largest weight")]


@pytest.mark.parametrize("stop", [19, 20])
def test_a_stop_after_the_ruin_leaves_it_to_the_resumed_run(stop, tmp_path):
    for batches_left in (stop, None):
        parts = start(targets={19: 1e18})
        go(stage(*parts) | ts.Epoch(1) | StopAt(batches_left) | ts.Recover() | ts.Checkpoint(tmp_path))
    assert weights(parts[0]) == by_hand(*start(), without=[19])


def test_a_final_stop_is_taken_back_with_the_steps_that_caused_it(tmp_path):
    class EndIfLarge(ts.Op):
        def between_batches(self):
            if parts[0][1].weight.abs().max() > 1e3:
                self.context.stop(final=True)

    parts = start(targets={12: 1e18})
    report = go(stage(*parts) | ts.Epoch(1) | ts.Recover() | EndIfLarge() | ts.Checkpoint(tmp_path))
    assert weights(parts[0]) == by_hand(*start(), without=[12]) and report.stop_reason is None


def test_early_stop_does_not_end_a_run_for_steps_that_are_undone(tmp_path):
    model, optimizer, batches = start(targets={12: 1e18})
    train = Fit() | ts.Optimize(optimizer) | ts.Iteration(model, batches, batches=4)
    stages = {"train": train, "valid": Score() | ts.Iteration(model, batches[:1])}
    report = go(stages | ts.Epoch(5) | ts.EarlyStop("valid/loss", 2) | ts.Recover() | ts.Checkpoint(tmp_path))
    assert returns(report) == [[12, 12]] and max(report.history["valid/loss"]) < 10


def test_without_a_checkpoint_a_ruined_run_ends_with_an_error():
    with pytest.raises(ts.PipeError, match=r"largest weight has grown.*Checkpoint"):
        go(stage(*start(targets={20: 1e18})) | ts.Epoch(1) | ts.Recover())


@pytest.mark.parametrize("count", [5, 11, 25])
def test_ruin_by_the_first_update_is_an_error_each_time(count, tmp_path):
    for _ in range(2):
        with pytest.raises(ts.PipeError, match="gives up"):
            go(stage(*start(targets={1: 1e18}, count=count)) | ts.Epoch(1) | ts.Recover() | ts.Checkpoint(tmp_path))


def test_weights_for_which_no_loss_is_finite_are_undone_at_the_end(tmp_path):
    class Log(ts.steps.Train):
        def forward(self, module, batch):
            return batch[0] * module.weight.sum() + 0 * module.weight.log().sum()

    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    batches = [[torch.tensor(slope)] for slope in (0.25, 0.25, 1.0, 0.125, 0.125)]
    train = Log() | ts.Optimize(torch.optim.SGD(model.parameters(), 1)) | ts.Iteration(model, batches)
    go(train | ts.Epoch(1) | ts.Recover() | ts.Checkpoint(tmp_path))
    assert model.weight.item() == 0.25


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.RMSprop, torch.optim.Adagrad])
def test_a_gradient_that_would_overflow_the_optimizers_state_is_left_out(kind):
    parts = start(inputs={10: 1e12}, optimizer=kind)
    go(stage(*parts) | ts.Epoch(1) | ts.Recover())
    assert weights(parts[0]) == by_hand(*start(optimizer=kind), without=[10])


def test_state_that_has_overflowed_all_the_same_is_undone(tmp_path):
    def in_half(**spoiled):
        model, optimizer, batches = start(optimizer=partial(torch.optim.Adam, eps=1e-3), **spoiled)
        return model.half(), optimizer, [(inputs.half(), targets) for inputs, targets in batches]

    parts = in_half(targets={15: 3e4})
    report = go(stage(*parts) | ts.Epoch(1) | ts.Recover() | ts.Checkpoint(tmp_path))
    assert weights(parts[0]) == by_hand(*in_half(), without=[15])
    assert report.recoveries[-1]["cause"] == "the state of Adam is not finite"


def test_a_large_gradient_that_does_no_harm_is_no_divergence():
    parts = start(targets={12: 1e6, 20: 1e6}, optimizer=torch.optim.Adam)
    assert not go(stage(*parts) | ts.Epoch(1) | ts.Recover()).recoveries


def test_bad_batches_at_the_end_are_only_left_out():
    parts = start(inputs={18: math.nan, 19: math.inf, 20: math.nan})
    go(stage(*parts) | ts.Epoch(1) | ts.Recover())
    assert weights(parts[0]) == by_hand(*start(), without=[18, 19, 20])


@pytest.mark.parametrize("value", [math.nan, -math.inf])
@pytest.mark.parametrize("spoiled", [{"inputs": {10: math.nan}}, {"targets": {10: 1e18}}], ids=["left out", "undone"])
def test_what_the_script_gives_as_not_finite_is_no_divergence(value, spoiled, tmp_path):
    model, _, batches = start(**spoiled)
    model.register_buffer("threshold", torch.tensor(value))
    model.register_buffer("mask", torch.full((2**17,), value))
    model.unused = nn.Parameter(torch.tensor([value, 1]))
    go(stage(model, SGD(model.parameters()), batches) | ts.Epoch(1) | ts.Recover() | ts.Checkpoint(tmp_path))
    assert by_hand(*start(), without=[10]).items() <= weights(model).items()


def on_two_ranks(folder):
    model, optimizer, batches = start(targets={19: 1e18})  # Only one rank gets that batch, in the last turn.
    report = go(stage(model, optimizer, batches) | ts.Epoch(1) | ts.Recover() | ts.Checkpoint(folder))
    return returns(report), weights(model)


@pytest.mark.slow
def test_all_ranks_go_back(tmp_path):
    first, second = on_ranks(2, on_two_ranks, tmp_path)
    assert first == second and first[0] == [[10, 10]]
    assert torch.tensor(first[1]["1.weight"]).abs().max() < 1

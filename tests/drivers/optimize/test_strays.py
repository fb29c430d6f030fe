"""Gradients that go nowhere are warned of, and an empty batch is learned from as in the plain loop."""

import pytest
import torch
from torch import nn

import torchsteps as ts
from tests.common import assert_same, quiet, train_step, weights
from tests.forking import on_ranks

pytestmark = pytest.mark.filterwarnings("error")
THROWN_AWAY = "calls backward.*add it to that loss.*torch.autograd.grad"
DATA = [torch.ones(1, 1)] * 4


def line():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    return model, ts.Optimize(torch.optim.SGD(model.parameters(), 1.0))


@pytest.mark.parametrize("first_time", [0, 3])
def test_a_backward_in_the_step_is_thrown_away_with_one_warning(first_time):
    def forward(module, batch):
        if ts.Op().context.step >= first_time:
            module(batch).sum().backward()
        return 10 * module(batch).sum()

    model, optimize = line()
    with pytest.warns(UserWarning, match=THROWN_AWAY) as said:
        quiet(train_step(forward) | optimize | ts.Iteration(model, DATA) | ts.Epoch(2))
    assert (len(said), model.weight.item()) == (1, -80)


@pytest.mark.parametrize("cure", ["grad", "zero_grad", "zeros"])
def test_the_gradient_of_an_input_needs_no_warning(cure):
    def forward(module, batch):
        loss = module(batch := batch.clone().requires_grad_()).sum()
        if cure == "grad":
            torch.autograd.grad(loss, batch)
        else:
            loss.backward()
            module.zero_grad(set_to_none=cure == "zero_grad")
        return module(batch).sum()

    model, optimize = line()
    quiet(train_step(forward) | optimize | ts.Iteration(model, DATA))
    assert model.weight.item() == -4


class Both(ts.steps.Train):
    def __init__(self, first, second, forward_first):
        super().__init__()
        self.first, self.second, self.forward_first = first, second, forward_first

    def forward(self, modules, batch):
        self.first.update(self.forward_first(modules, batch))
        self.second.update(modules[0](modules[1](batch)).sum())


@pytest.mark.parametrize("held", [False, True], ids=["piped", "held"])
@pytest.mark.parametrize("as_the_dcgan_example", [False, True])
def test_in_a_gan_only_the_steps_own_backward_counts(held, as_the_dcgan_example):
    def judge(modules, batch):
        if as_the_dcgan_example:
            modules[0].zero_grad()
            modules[0](batch).sum().backward()
        return modules[0](modules[1](batch).detach() + 1).sum()

    (critic, first), (maker, second) = line(), line()
    piped = {"d": train_step(judge) | first, "g": train_step(lambda m, batch: m[0](m[1](batch)).sum()) | second}
    stage = (Both(first, second, judge) if held else piped) | ts.Iteration((critic, maker), DATA)
    if as_the_dcgan_example:
        with pytest.warns(UserWarning, match=THROWN_AWAY):
            quiet(stage)
    else:
        quiet(stage)
    assert critic.weight.item() < 0


class WithOptimizer(ts.steps.Train):
    def __init__(self, optimizer, steps_it):
        super().__init__()
        self.optimizer, self.steps_it = optimizer, steps_it

    def forward(self, modules, batch):
        self.optimizer.zero_grad()
        modules[0](modules[1](batch) + 1).sum().backward()
        if self.steps_it:
            self.optimizer.step()
        return modules[0](batch).sum()


def test_a_backward_for_the_steps_own_optimizer_needs_no_warning():
    (critic, optimize), (maker, _) = line(), line()
    step = WithOptimizer(torch.optim.SGD(maker.parameters(), 1.0), steps_it=True)
    quiet(step | optimize | ts.Iteration((critic, maker), DATA))
    assert (critic.weight.item(), maker.weight.item()) == (-4, 0 + 1 + 2 + 3)


def test_holding_the_optimizer_of_optimize_is_no_excuse():
    (critic, optimize), (maker, _) = line(), line()
    with pytest.warns(UserWarning, match=THROWN_AWAY):
        quiet(WithOptimizer(optimize.optimizers[0], steps_it=False) | optimize | ts.Iteration((critic, maker), DATA))


def test_gradients_from_elsewhere_are_no_cause():
    class Keeping(ts.Optimize):
        def zero_grad(self):
            pass

    model, seen = line()[0], []
    attack = train_step(lambda module, batch: module(batch).sum().backward()) | ts.Iteration(model, DATA)
    for kind in (ts.Optimize, Keeping):
        model(DATA[0]).sum().backward()
        learn = train_step(lambda module, batch: module(batch).sum()) | kind(torch.optim.SGD(model.parameters(), 1))
        train = (
            learn
            | ts.Iteration(model, DATA)
            | (lambda _: seen.append(model.weight.grad))
            | {"nested": ts.Every(2, attack)}
        )
        quiet({"train": train, "attack": attack} | ts.Epoch(2))
    assert [gradient is None for gradient in seen] == [True] * 8 + [False] * 8


def with_empty_batches(accumulate, by_hand=False, sizes=(2, 0, 0, 0, 0, 3), **options):
    ts.seed(0)
    model, data = nn.Linear(2, 1), [torch.randn(size, 2) for size in sizes]
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    if not by_hand:
        step = train_step(lambda module, batch: module(batch).mean()) | ts.Optimize(optimizer, accumulate=accumulate)
        report = quiet(step | ts.Iteration(model, data, **options))
        return weights(model), len(report.state_loss_map), report.last["loss"]
    total = 0
    for start in range(0, len(data), accumulate):
        loss = model(batch := torch.cat(data[start : start + accumulate])).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total += loss.item() * len(batch) if len(batch) else 0
    return weights(model), len(data) // accumulate, total / sum(sizes)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_an_empty_batch_makes_the_plain_loops_update(accumulate):
    torch.testing.assert_close(with_empty_batches(accumulate), with_empty_batches(accumulate, by_hand=True))
    assert_same(with_empty_batches(1)[0], with_empty_batches(1, by_hand=True)[0])


def test_a_weight_of_zero_still_leaves_a_batch_out():
    assert with_empty_batches(1, weight=len)[1] == 2


@pytest.mark.slow
def test_empty_batches_on_two_ranks_are_as_in_one_process():
    for outcome in on_ranks(2, with_empty_batches, 1):
        torch.testing.assert_close(outcome, with_empty_batches(2, by_hand=True))

"""Gradients from a backward() inside the step are learned from, and no others."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

import torchsteps as ts
from tests.common import assert_same, quiet, train_step, weights
from tests.forking import on_ranks
from tests.resuming import assert_exact_at_every_stop

pytestmark = pytest.mark.filterwarnings("error")
DATA = [torch.ones(1, 1)] * 4


def line():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    return model, ts.Optimize(torch.optim.SGD(model.parameters(), 1.0))


def chunked(module, batch):
    """The head's backward pass in parts, and then the body's from the loss that is returned."""
    ids, targets = batch
    hidden, tokens = module[0](ids), (targets >= 0).sum()
    leaf, total = hidden.detach().requires_grad_(), 0
    for states, labels in zip(leaf.chunk(2), targets.chunk(2), strict=True):
        part = cross_entropy(module[1](states), labels, reduction="sum") / tokens
        part.backward()
        total = total + part.detach()
    bridge = (hidden * leaf.grad).sum()
    return total + bridge - bridge.detach()


def tagger():
    ts.seed(0)
    model, ids = nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 8)), torch.randint(8, (22,))
    targets = ids.flip(0).masked_fill(torch.arange(22) % 5 < 2, -100)
    return model, torch.optim.SGD(model.parameters(), 0.5, momentum=0.9), (ids, targets)


def cut(whole, size):
    return list(zip(*(part.split(size) for part in whole), strict=True))


def test_a_chunked_loss_has_the_plain_loops_bits():
    plain, optimizer, whole = tagger()
    for batch in cut(whole, 6):
        chunked(plain, batch).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.3)
        optimizer.step()
        optimizer.zero_grad()
    model, optimizer, whole = tagger()
    quiet(train_step(chunked) | ts.Optimize(optimizer, clip_norm=0.3) | ts.Iteration(model, cut(whole, 6)))
    assert_same(weights(model), weights(plain))


def in_windows(accumulate):
    model, optimizer, whole = tagger()
    optimize = ts.Optimize(optimizer, accumulate=accumulate, clip_norm=0.3)
    quiet(train_step(chunked) | optimize | ts.Iteration(model, cut(whole, 4)))
    return weights(model)


def as_large_batches(size):
    model, optimizer, whole = tagger()
    for ids, targets in cut(whole, size):
        cross_entropy(model(ids), targets).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


@pytest.mark.parametrize("accumulate", [2, 4])
def test_a_window_of_chunked_losses_is_one_large_batch(accumulate):
    torch.testing.assert_close(in_windows(accumulate), as_large_batches(4 * accumulate))


@pytest.mark.slow
@pytest.mark.parametrize("accumulate", [1, 2])
def test_so_are_the_batches_of_two_ranks(accumulate):
    for outcome in on_ranks(2, in_windows, accumulate):
        torch.testing.assert_close(outcome, as_large_batches(8 * accumulate))


def with_ddp_buckets():
    ts.seed(0)
    model = nn.Sequential(nn.Embedding(8, 600), nn.Linear(600, 600))  # too large for one message
    whole = tagger()[2]
    expected = copy.deepcopy(model)
    cross_entropy(expected(whole[0]), whole[1]).backward()
    quiet(
        train_step(chunked) | ts.Optimize(torch.optim.SGD(model.parameters(), 1)) | ts.Iteration(model, cut(whole, 12))
    )
    torch.testing.assert_close(weights(model), [p - p.grad for p in expected.parameters()])


@pytest.mark.slow
def test_and_those_of_a_model_that_is_exchanged_in_buckets():
    on_ranks(2, with_ddp_buckets)


def test_a_window_resumes_exactly(tmp_path):
    def build():
        model, optimizer, whole = tagger()
        stage = train_step(chunked) | ts.Optimize(optimizer, accumulate=3) | ts.Iteration(model, cut(whole, 6))
        return stage | ts.Epoch(1), model

    assert_exact_at_every_stop(build, tmp_path)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("cure", ["grad", "zero_grad", "zeros"])
def test_a_step_that_clears_its_gradients_keeps_that_result(cure, accumulate):
    def forward(module, batch):
        loss = 7 * module(batch := batch.clone().requires_grad_()).sum()
        if cure == "grad":
            torch.autograd.grad(loss, batch)
        else:
            loss.backward()
            module.zero_grad(set_to_none=cure == "zero_grad")
        return module(batch).sum()

    model, _ = line()
    optimize = ts.Optimize(torch.optim.SGD(model.parameters(), 1.0), accumulate=accumulate)
    quiet(train_step(forward) | optimize | ts.Iteration(model, DATA))
    assert model.weight.item() == -4 / accumulate


@pytest.mark.parametrize(
    ("returned", "reported"),
    [(lambda x: x, 1), (torch.Tensor.detach, 1), (torch.Tensor.item, 1), (lambda x: 3 * x + x, 4)],
)
def test_a_loss_that_has_been_through_backward_is_only_reported(returned, reported):
    def forward(module, batch):
        loss = module(batch).sum() + 1
        (loss / 2).backward()
        return returned(loss)

    model, optimize = line()
    report = quiet(train_step(forward) | optimize | ts.Iteration(model, DATA[:1]))
    assert (model.weight.item(), report.last["loss"]) == (-0.5, reported)


def test_a_graph_that_is_retained_is_learned_from_again():
    def forward(module, batch):
        loss = module(batch).sum()
        loss.backward(retain_graph=True)
        return loss

    model, optimize = line()
    quiet(train_step(forward) | optimize | ts.Iteration(model, DATA))
    assert model.weight.item() == -8


def test_a_loss_whose_gradients_are_gone_is_refused():
    def forward(module, batch):
        (loss := module(batch).sum()).backward()
        module.zero_grad()
        return loss

    model, optimize = line()
    with pytest.raises(ts.PipeError, match=r"cleared since.*Compute the loss again"):
        quiet(train_step(forward) | optimize | ts.Iteration(model, DATA))


@pytest.mark.parametrize("captures", [False, True])
def test_gradients_that_the_step_assigns_count_too(captures):
    def forward(module, batch):
        module.weight.grad = torch.full((1, 1), 10.0)
        return module(batch).sum()

    model, optimize = line()
    step = train_step(forward) | optimize
    if captures:
        with pytest.warns(UserWarning, match="gives parameters their gradients itself"):
            quiet(step | ts.Capture() | ts.Iteration(model, DATA * 3))
    else:
        quiet(step | ts.Iteration(model, DATA * 3))
    assert model.weight.item() == -12 * 11


def test_a_skipped_batch_leaves_none():
    def forward(module, batch):
        module(batch).sum().backward()
        return ts.NOTHING if batch == 5 else module(batch).sum()

    for accumulate in (1, 2):
        model, _ = line()
        optimize = ts.Optimize(torch.optim.SGD(model.parameters(), 1.0), accumulate=accumulate)
        quiet(train_step(forward) | optimize | ts.Iteration(model, [5 * DATA[0], DATA[0]]))
        assert model.weight.item() == -2


def test_float16_is_refused_before_a_weight_changes():
    model, optimizer, whole = tagger()
    before = weights(model)
    with pytest.raises(ts.PipeError, match=r"miss the loss scaling.*bfloat16"):
        quiet(train_step(chunked) | ts.Autocast(torch.float16) | ts.Optimize(optimizer) | ts.Iteration(model, [whole]))
    assert_same(weights(model), before)


def judge(nets, real):
    maker, critic = nets
    on_real = binary_cross_entropy_with_logits(critic(real), torch.ones(len(real), 1))
    on_real.backward()
    on_fake = binary_cross_entropy_with_logits(
        critic(maker(torch.randn_like(real)).detach()), torch.zeros(len(real), 1)
    )
    on_fake.backward()
    return on_real + on_fake


def forge(nets, real):
    maker, critic = nets
    loss = binary_cross_entropy_with_logits(critic(maker(torch.randn_like(real))), torch.ones(len(real), 1))
    loss.backward()
    return loss


class Both(ts.steps.Train):
    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first, second

    def forward(self, nets, batch):
        self.first.update(judge(nets, batch))
        self.second.update(forge(nets, batch))


@pytest.mark.parametrize("held", [False, True], ids=["piped", "held"])
def test_a_gan_that_calls_backward_for_each_loss_has_the_plain_loops_bits(held):
    def make():
        ts.seed(0)
        nets = nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))
        return nets, [torch.optim.Adam(net.parameters(), 0.1) for net in nets], list(torch.randn(5, 6, 2))

    plain, (for_maker, for_critic), data = make()
    for real in data:
        for optimizer, step in ((for_critic, judge), (for_maker, forge)):
            optimizer.zero_grad()
            step(plain, real)
            optimizer.step()
    nets, (for_maker, for_critic), data = make()
    first, second = ts.Optimize(for_critic), ts.Optimize(for_maker)
    steps = Both(first, second) if held else {"d": train_step(judge) | first, "g": train_step(forge) | second}
    quiet(steps | ts.Iteration(nets, data))
    assert_same(weights(*nets), weights(*plain))


def test_an_update_keeps_what_the_step_has_gathered_for_another_optimizer():
    class Early(Both):
        def forward(self, nets, batch):
            (10 * nets[1](batch)).sum().backward()
            self.first.update((nets[0](batch) + 100 * nets[1](batch)).sum())
            self.second.update(nets[1](batch).sum())

    (a, first), (b, second) = line(), line()
    quiet(Early(first, second) | ts.Iteration((a, b), DATA))
    assert (a.weight.item(), b.weight.item()) == (-4, -44)


class WithOptimizer(ts.steps.Train):
    def __init__(self, optimizer):
        super().__init__()
        self.optimizer = optimizer

    def forward(self, modules, batch):
        self.optimizer.zero_grad()
        modules[0](modules[1](batch) + 1).sum().backward()
        self.optimizer.step()
        return modules[0](batch).sum()


def test_a_backward_for_the_steps_own_optimizer_is_for_that_alone():
    (critic, optimize), (maker, _) = line(), line()
    quiet(WithOptimizer(torch.optim.SGD(maker.parameters(), 1.0)) | optimize | ts.Iteration((critic, maker), DATA))
    assert (critic.weight.item(), maker.weight.item()) == (-4, 0 + 1 + 2 + 3)


def test_gradients_from_elsewhere_are_not_learned_from():
    class Keeping(ts.Optimize):
        def zero_grad(self):
            pass

    def pollute(*_):
        (100 * model(DATA[0])).sum().backward()

    model = line()[0]
    attack = train_step(pollute) | ts.Iteration(model, DATA)
    for kind in (ts.Optimize, Keeping):
        pollute()
        learn = train_step(lambda module, batch: module(batch).sum()) | kind(torch.optim.SGD(model.parameters(), 1))
        train = learn | ts.Iteration(model, DATA) | pollute | {"nested": ts.Every(2, attack)}
        quiet({"train": train, "attack": attack} | ts.Epoch(2))
    assert model.weight.item() == -16


class TwoPhases(torch.optim.Optimizer):
    """As SAM is written: the script calls a method that steps the optimizer inside."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.inner = torch.optim.SGD(self.param_groups, 1.0)

    def second_phase(self):
        self.inner.step()
        self.zero_grad()

    def step(self):
        self.second_phase()


def step_by_hand(method):
    class ByHand(WithOptimizer):
        def forward(self, module, batch):
            module(batch).sum().backward()
            getattr(self.optimizer, method)()

    model = line()[0]
    ema, data = ts.EMA(model), [DATA[0], 3 * DATA[0]] * 2
    report = quiet(ByHand(TwoPhases(model.parameters())) | ts.Iteration(model, data) | ema)
    return model.weight.item(), len(report.state_loss_map), ema.updates


@pytest.mark.slow
@pytest.mark.parametrize("method", ["step", "second_phase"])
def test_a_step_of_the_optimizer_inside_a_wrapper_is_an_update(method):
    assert step_by_hand(method) == (-8, 4, 4)
    assert on_ranks(2, step_by_hand, method) == [(-4, 2, 2)] * 2

"""A batch counts as its loss counts it. The oracle is the same loss on one batch made of all."""

import copy
import random
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

import torchsteps as ts
from tests.common import assert_same, eval_step, quiet, train_step, weights
from tests.devices.chosen import DEVICE
from tests.forking import on_ranks
from tests.resuming import assert_exact_at_every_stop

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
ROWS, TIME, CLASSES = 14, 5, 3


def class_weights(logits):
    return torch.tensor([0.3, 1.0, 9.1]).to(logits.device)


def soft(labels):
    return F.one_hot(labels.clamp(min=0), CLASSES).float().transpose(1, 2)


def valid_rows(logits, labels):
    return logits.transpose(1, 2)[labels >= 0]


def in_place(logits, labels):
    loss = cross_entropy(logits, labels)
    loss *= 0.5
    loss += 1
    return loss


# From logits (rows, classes, time) and labels (rows, time), in which -100 is padding.
MEANS = {
    "tokens": cross_entropy,
    "flattened": lambda x, y: F.cross_entropy(x.transpose(1, 2).reshape(-1, CLASSES), y.flatten()),
    "a module": nn.CrossEntropyLoss(label_smoothing=0.1),
    "class weights": lambda x, y: F.cross_entropy(x, y, class_weights(x)),
    "another index": lambda x, y: F.nll_loss(x.log_softmax(1), y.clamp(min=0), class_weights(x), ignore_index=0),
    "probabilities": lambda x, y: F.cross_entropy(x, soft(y), class_weights(x)),
    "arithmetic": lambda x, y: (0.5 * cross_entropy(x, y) + 1).float().reshape(1) / 3,
    "in place": in_place,
    "two heads": lambda x, y: torch.stack([cross_entropy(x, y), 0.4 * cross_entropy(2 * x, y.view_as(y))]).sum(),
    "a sum by its tokens": lambda x, y: cross_entropy(x, y, reduction="sum") / (y >= 0).sum(),
    "a sum by its rows": lambda x, y: (F.l1_loss(x, soft(y), reduction="sum") + x.sum()) / len(x),
    "a mask": lambda x, y: (cross_entropy(x, y, reduction="none") * (y >= 0)).sum() / (y >= 0).sum(),
    "picked": lambda x, y: cross_entropy(x, y, reduction="none")[y >= 0].mean(),
    "by rows": lambda x, y: (cross_entropy(x, y, reduction="none").sum(1) / (y >= 0).sum(1)).mean(),
    "by classes": lambda x, y: F.l1_loss(x, soft(y), reduction="none").mean(0).mean(),
    "own weights": lambda x, y: (cross_entropy(x, y, reduction="none") * torch.full_like(y, 1) / len(y)).sum(),
    "a sum times a share": lambda x, y: F.l1_loss(x, soft(y), reduction="sum") * (1 / x.numel()),
    "batchmean": lambda x, y: F.kl_div(x.log_softmax(1), soft(y), reduction="batchmean"),
    "entries": lambda x, y: F.l1_loss(valid_rows(x, y), valid_rows(soft(y), y)),
    "rows": lambda x, y: F.multilabel_soft_margin_loss(valid_rows(x, y), valid_rows(soft(y), y)),
    "terms that disagree": lambda x, y: cross_entropy(x[..., 0], y[:, 0]) + F.l1_loss(x, soft(y)),
    "no loss function": lambda x, y: (x - soft(y)).square().mean(),
    "recomputed": lambda x, y: checkpoint(cross_entropy, x, y, use_reentrant=False),
}
SUMS = {
    "a sum": nn.CrossEntropyLoss(reduction="sum"),
    "an l1 sum": lambda x, y: F.l1_loss(x, soft(y), reduction="sum"),
    "summed by hand": lambda x, y: cross_entropy(x, y, reduction="none").flatten().sum(),
    "half a sum": lambda x, y: 0.5 * F.l1_loss(x, soft(y), reduction="sum") + x.sum(),
    "a Gaussian sum": lambda x, y: F.gaussian_nll_loss(x, soft(y), torch.ones_like(x), reduction="sum"),
    "a VAE": lambda x, y: F.binary_cross_entropy(x.sigmoid(), soft(y), reduction="sum") - 0.5 * torch.sum(1 - x**2),
}
LOSSES = MEANS | SUMS


def task(seed=0):
    """Each row has from one to all of its labels."""
    ts.seed(seed)
    model, inputs, labels = nn.Conv1d(4, CLASSES, 1), torch.randn(ROWS, 4, TIME), torch.randint(CLASSES, (ROWS, TIME))
    labels[torch.arange(TIME) >= torch.randint(1, TIME + 1, (ROWS, 1))] = -100
    labels[:, 0] = labels[:, 0].clamp(min=1)
    return model.to(DEVICE), inputs.to(DEVICE), labels.to(DEVICE)


def cut(inputs, labels, sizes):
    return list(zip(inputs.split(sizes), labels.split(sizes), strict=True))


def one_large_batch(name, seed=0):
    """The weights after its update, and its loss as a mean."""
    model, inputs, labels = task(seed)
    loss = LOSSES[name](model(inputs), labels)
    loss.backward()
    return [p.detach() - 0.01 * p.grad for p in model.parameters()], loss.item() / (ROWS if name in SUMS else 1)


def in_parts(name, sizes, seed=0, accumulate=None, before=(), after=()):
    """The weights, and the loss as a validation, its Mean and the training report it."""
    model, inputs, labels = task(seed)
    data, loss = cut(inputs, labels, sizes), LOSSES[name]

    def forward(module, batch):
        logits = module(batch[0])
        return loss(logits, batch[1]), logits

    optimize = ts.Optimize(torch.optim.SGD(model.parameters(), 0.01), accumulate=accumulate or len(data))
    valid = ts.pipe(eval_step(forward), *before, ts.Iteration(model, data))
    train = ts.pipe(train_step(forward), *before, optimize, *after, ts.Iteration(model, data))
    last = quiet({"valid": valid, "own": valid | {"loss": ts.Select(0) | ts.Mean()}, "train": train} | ts.Epoch(1)).last
    return weights(model), [last[f"{stage}/loss"] for stage in ("valid", "own", "train")]


def assert_as_one_large_batch(outcome, name, seed=0):
    expected, loss = one_large_batch(name, seed)
    torch.testing.assert_close(outcome[0], expected, rtol=1e-5, atol=1e-7)
    assert outcome[1] == pytest.approx([loss] * 3, rel=1e-5)


@pytest.mark.parametrize("name", LOSSES)
def test_parts_give_the_update_and_the_loss_of_the_whole(name):
    for seed in range(4):
        edges = sorted(random.Random(seed).sample(range(1, ROWS), 1 + seed))
        sizes = [end - start for start, end in zip([0, *edges], [*edges, ROWS], strict=True)]
        assert_as_one_large_batch(in_parts(name, sizes, seed), name, seed)


def test_a_loop_over_the_samples_counts_them_even_if_the_last_batch_has_one():
    def forward(module, batch):
        return sum(cross_entropy(x.T, y) for x, y in zip(module(batch[0]), batch[1], strict=True)) / len(batch[0])

    model, inputs, labels = task()
    last = quiet(eval_step(forward) | ts.Iteration(model, cut(inputs, labels, [9, 4, 1]))).last
    assert last["loss"] == pytest.approx(forward(model, (inputs, labels)).item())


def on_each_rank(names, accumulate):
    return [in_parts(name, [5, 2, 7] if accumulate > 1 else [5, 9], accumulate=accumulate) for name in names]


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "accumulate"), [(2, 1), (2, 2), (3, 1)])
def test_so_do_ranks(ranks, accumulate):
    names = ["tokens", "class weights", "a sum by its tokens", "a sum", "a VAE"]
    for outcomes in on_ranks(ranks, on_each_rank, names, accumulate):
        for name, outcome in zip(names, outcomes, strict=True):
            assert_as_one_large_batch(outcome, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tokens", "class weights", "a sum"])
def test_so_does_a_compiled_step(name):
    compiled = ts.Compile(backend="aot_eager", fullgraph=True)
    assert_as_one_large_batch(in_parts(name, [7, 7], before=[compiled]), name)


@pytest.mark.slow
def test_and_a_compiled_model_that_computes_its_loss():
    class WithLoss(nn.Sequential):
        def forward(self, inputs, labels):
            return checkpoint(F.l1_loss, inputs, inputs, use_reentrant=False) + F.cross_entropy(self[0](inputs), labels)

    model, inputs, labels = task()
    compiled = torch.compile(WithLoss(model), backend="aot_eager", fullgraph=True)
    optimize = ts.Optimize(torch.optim.SGD(model.parameters(), 0.01), accumulate=2)
    quiet(train_step(lambda module, batch: module(*batch)) | optimize | ts.Iteration(compiled, cut(inputs, labels, 7)))
    torch.testing.assert_close(weights(model), one_large_batch("tokens")[0], rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(
    "name", ["tokens", "class weights", "a sum by its tokens", "a sum by its rows", "a mask", "a VAE"]
)
@pytest.mark.parametrize("accumulate", [1, 3])
def test_capture_keeps_the_bits(name, accumulate):
    def run(*capture):
        model, inputs, labels = task()
        labels[4:6] = -100 if name == "tokens" else labels[4:6]
        data, loss = cut(inputs, labels, 2), LOSSES[name]

        def forward(module, batch):
            return loss(module(batch[0]), batch[1])

        optimize = ts.Optimize(torch.optim.SGD(model.parameters(), 0.01), accumulate=accumulate)
        train = ts.pipe(train_step(forward), optimize, *capture, ts.Iteration(model, data))
        valid = ts.pipe(eval_step(forward), *capture, ts.Iteration(model, data)) | {"loss": ts.Mean()}
        report = quiet({"train": train, "valid": valid} | ts.Epoch(4))
        assert all(count > 15 for count in report.replayed.values()) and len(report.replayed) == 2 * len(capture)
        return weights(model), report.history["train/loss"], report.history["valid/loss"]

    assert_same(run(ts.Capture()), run())


@pytest.mark.slow
def test_a_compiled_function_may_take_a_loss():
    halve = torch.compile(lambda loss: (0.5 * loss + 1) / 3, backend="aot_eager")
    model, inputs, labels = task()
    stage = eval_step(lambda module, batch: halve(cross_entropy(module(batch[0]), batch[1])))
    last = quiet(stage | ts.Iteration(model, cut(inputs, labels, 7))).last
    assert last["loss"] == pytest.approx(one_large_batch("arithmetic")[1], rel=1e-5)


def test_equal_counts_give_the_bits_of_dividing_by_the_window():
    model, inputs, labels = task()
    data, plain = cut(inputs[:12], labels[:12].clamp(min=0), 4), copy.deepcopy(model)
    for batch in data:
        batch[1][:, -1] = -100
        (cross_entropy(plain(batch[0]), batch[1]) / 3).backward()
    torch.optim.SGD(plain.parameters(), 1).step()
    step = train_step(lambda module, batch: cross_entropy(module(batch[0]), batch[1]))
    quiet(step | ts.Optimize(torch.optim.SGD(model.parameters(), 1), accumulate=3) | ts.Iteration(model, data))
    assert_same(weights(model), weights(plain))


@pytest.mark.parametrize("empty", [0, 1, 2])
def test_a_batch_with_no_target_adds_nothing(empty):
    model, inputs, labels = task()
    data = cut(inputs, labels, 7)
    data.insert(empty, (inputs[:3], torch.full_like(labels[:3], -100)))
    step = train_step(lambda module, batch: cross_entropy(module(batch[0]), batch[1]))
    optimize = ts.Optimize(torch.optim.SGD(model.parameters(), 0.01), accumulate=3)
    report = quiet(step | optimize | ts.Iteration(model, data))
    assert_as_one_large_batch((weights(model), [report.last["loss"]] * 3), "tokens")


def test_other_values_count_by_samples_and_a_given_weight_wins():
    model, inputs, labels = task()
    data = cut(inputs, labels, [3, 11])

    def forward(module, batch):
        loss = cross_entropy(module(batch[0]), batch[1])
        return loss, batch[0].mean(), loss.item()

    means = {str(number): ts.Select(number) | ts.Mean() for number in range(3)}
    whole, parts = one_large_batch("tokens")[1], [cross_entropy(model(x), y).item() for x, y in data]
    last = quiet(eval_step(forward) | ts.Iteration(model, data) | means).last
    assert list(last.values()) == pytest.approx([whole, inputs.mean().item(), whole], rel=1e-5)
    last = quiet(eval_step(forward) | ts.Iteration(model, data, weight=lambda batch: 1) | means).last
    assert last["0"] == pytest.approx(sum(parts) / 2)


def test_a_loss_function_as_a_metric_counts_too():
    model, inputs, labels = task()
    stage = eval_step(lambda module, batch: (module(batch[0]), batch[1])) | ts.Iteration(model, cut(inputs, labels, 3))
    last = quiet(stage | {"loss": ts.Select(0, 1) | ts.pipe(cross_entropy) | ts.Mean()}).last
    assert last["loss"] == pytest.approx(one_large_batch("tokens")[1], rel=1e-5)


def test_tasks_with_different_losses_count_by_their_samples():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)

    def forward(module, batch):
        outputs = module(torch.ones_like(batch[:, :1])).expand_as(batch)
        return F.l1_loss(outputs, batch) if batch.shape[1] == 1 else F.mse_loss(outputs, batch)

    data = [torch.full((1, 100), 2.0), torch.full((3, 1), -8.0)]
    optimize = ts.Optimize(torch.optim.SGD(model.parameters(), 1), accumulate=2)
    report = quiet(train_step(forward) | optimize | ts.Iteration(model, data))
    assert (model.weight.item(), report.last["loss"]) == pytest.approx(((4 - 3 * 1) / 4, (4 + 3 * 8) / 4))


@pytest.mark.parametrize("name", ["class weights", "a sum"])
def test_a_resume_is_exact(name, tmp_path):
    def build():
        model, inputs, labels = task()
        step = train_step(lambda module, batch: LOSSES[name](module(batch[0]), batch[1]))
        optimize = ts.Optimize(torch.optim.SGD(model.parameters(), 0.01), accumulate=3)
        return step | optimize | ts.Iteration(model, cut(inputs, labels, 4)) | {"loss": ts.Mean()} | ts.Epoch(1), model

    assert_exact_at_every_stop(build, tmp_path)


def test_nothing_is_left_behind_even_by_an_error():
    kept, originals = [], (F.cross_entropy, torch._C._nn.cross_entropy_loss, torch.autograd.backward)

    def forward(module, batch):
        dropped = weakref.ref(cross_entropy(module(batch[0]), batch[1]))
        loss = cross_entropy(module(batch[0]), batch[1])
        kept.extend([loss, 2 * loss, copy.deepcopy(loss.detach())])
        assert dropped() is None and repr(loss).startswith("tensor(")
        if len(kept) > 3:
            raise ZeroDivisionError
        return loss

    model, inputs, labels = task()
    optimize = ts.Optimize(torch.optim.SGD(model.parameters(), 0.01))
    with pytest.raises(ZeroDivisionError):
        quiet(train_step(forward) | optimize | ts.Iteration(model, cut(inputs, labels, 4)))
    assert {type(tensor) for tensor in kept} == {torch.Tensor}
    assert originals == (F.cross_entropy, torch._C._nn.cross_entropy_loss, torch.autograd.backward)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_transforms_and_scripts_still_work_in_a_step():
    def forward(module, batch):
        each = torch.func.vmap(torch.func.grad(lambda x, y: cross_entropy(x.T, y)))(module(batch[0]), batch[1])
        return torch.jit.script(nn.MSELoss())(each, torch.zeros_like(each))

    model, inputs, labels = task()
    expected = forward(model, (inputs, labels)).item()
    assert quiet(eval_step(forward) | ts.Iteration(model, cut(inputs, labels, 4))).last["loss"] == pytest.approx(
        expected
    )

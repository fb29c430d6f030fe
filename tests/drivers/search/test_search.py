import copy
import math
import pickle
import random

import numpy as np
import pytest
import torch
from torch import nn

import torchsteps as ts
from tests import resuming
from tests.common import Check, Learn, assert_same, classifier, eval_step, linear, loader, quiet, weights
from torchsteps.support import randomness


class Guess:
    """The simplest ask/tell optimizer. It keeps what it is told."""

    def __init__(self, start, seed):
        self.start, self.random, self.told = start, np.random.default_rng(seed), []

    def ask(self):
        return self.random.normal(self.start, 0.5)

    def tell(self, candidate, loss):
        self.told.append(loss)


OPTIMIZERS = {
    "CMA": lambda params: ts.Nevergrad(params, "CMA", candidates=5),
    "SPSA": lambda params: ts.SPSA(params, lr=0.05),
    "own": lambda params: ts.AskTell(params, Guess, candidates=3),
}
each = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
criterion = nn.CrossEntropyLoss()


def searching(function, module, optimizer, batches):
    return eval_step(function) | ts.Search(optimizer) | ts.Iteration(module, None, batches=batches)


@each
def test_candidates_see_the_same_batch_random_numbers_and_buffers_and_leave_no_trace(make):
    ts.seed(0)
    model, calls = classifier(), {}

    class Spy(ts.steps.Train):
        def forward(self, module, batch):
            draws = torch.rand(1).item(), random.random(), np.random.rand()
            seen = batch[0].tolist(), draws, module[1].running_mean.tolist()
            calls.setdefault(self.context.step, []).append(seen)
            self.context.log("weight", module[0].weight[0, 0].item())
            return criterion(module(batch[0].mul_(2)), batch[1])

    optimizer, first = make(model.parameters()), model[0].weight[0, 0].item()
    ts.seed(1)
    report = quiet(Spy() | ts.Search(optimizer) | ts.Iteration(model, loader(shuffle=True)))
    after = randomness.capture()
    assert all(len(seen) > 2 and seen.count(seen[0]) == len(seen) for seen in calls.values())
    assert model[1].num_batches_tracked == 6 and report.history["weight"][0] == first

    ts.seed(1)
    for batch in loader(shuffle=True):
        Spy()(model, batch)
    assert randomness.same(after, randomness.capture())


@each
def test_frozen_parameters_never_change(make):
    model = linear()
    model.bias.requires_grad_(False)
    weight, bias = weights(model)
    quiet(Check(criterion) | ts.Search(make(model.parameters())) | ts.Iteration(model, loader()) | ts.Epoch(2))
    assert torch.equal(model.bias, bias) and not torch.equal(model.weight, weight)
    assert model.weight.grad is None


@each
def test_parameters_unfrozen_later_take_part(make):
    ts.seed(0)
    model = linear()
    bias = model.bias.requires_grad_(False).clone()
    stage = Check(criterion) | ts.Search(make(model.parameters())) | ts.Iteration(model, loader())
    quiet(stage)
    assert torch.equal(model.bias, bias)
    model.bias.requires_grad_()
    quiet(stage)
    assert not torch.equal(model.bias, bias)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64, torch.complex128])
@pytest.mark.parametrize(("name", "steps"), [("CMA", 20), ("SPSA", 40)])
def test_the_dtype_is_kept(name, steps, dtype):
    ts.seed(0)
    goal = torch.tensor([0.5 - 0.5j] if dtype.is_complex else [0.5, -0.5], dtype=dtype)
    point = torch.zeros_like(goal, requires_grad=True)
    quiet(searching(lambda point, _: (point - goal).abs().square().sum(), point, OPTIMIZERS[name]([point]), steps))
    assert point.dtype is dtype and (point - goal).abs().max() < 0.1
    if dtype is not torch.complex64:
        assert not torch.equal(point.to(torch.complex64).to(torch.complex128), point.to(torch.complex128))


@pytest.mark.parametrize("name", ["CMA", "OnePlusOne", "DE", "PSO"])
def test_the_model_ends_on_the_best_candidate_and_not_the_last(name):
    ts.seed(0)
    point, tried = torch.ones(3, requires_grad=True), []

    def loss(point, _):
        tried.append((point.abs().sum().item(), point.tolist()))
        return tried[-1][0]

    report = quiet(searching(loss, point, ts.Nevergrad([point], name), 6))
    assert point.tolist() == min(tried)[1] != tried[0][1]
    assert list(report.state_loss_map.values()) == sorted(report.state_loss_map.values(), reverse=True)


@each
def test_validation_and_checkpoints_see_the_estimate(make, tmp_path):
    model, seen, starts = linear(), [], {}

    class Spy(Check):
        def forward(self, module, batch):
            starts.setdefault(self.context.step, weights(module))
            return super().forward(module, batch)

    valid = eval_step(lambda module, _: seen.append(weights(module))) | ts.Iteration(model, None, batches=1)
    train = Spy(criterion) | ts.Search(make(model.parameters())) | ts.Iteration(model, loader())
    quiet(train | {"valid": ts.Every(1, valid)} | ts.Epoch(1) | ts.Checkpoint(tmp_path))
    assert_same(seen, [*list(starts.values())[1:], weights(model)])
    assert_same(weights(ts.load(tmp_path, linear())), weights(model))


def test_losses_of_different_batches_are_told_on_one_scale():
    point, made = torch.zeros(1, dtype=torch.float64, requires_grad=True), []

    class Listed(Guess):
        def ask(self):
            return np.array([[1.0, 3.0, -1.0][len(self.told)]])

    optimizer = ts.AskTell([point], lambda *args: made.append(Listed(*args)) or made[0], candidates=1)
    step = eval_step(lambda point, hardness: hardness - point.sum())
    quiet(step | ts.Search(optimizer) | ts.Iteration(point, [10.0, 500.0, -70.0]))
    assert made[0].told == [9.0, 7.0, 11.0] and point.item() == 3.0


@pytest.mark.parametrize(("name", "bad"), [("CMA", math.nan), ("OnePlusOne", math.nan), ("OnePlusOne", -math.inf)])
def test_a_loss_that_is_not_finite_counts_as_worst(name, bad, recwarn):
    ts.seed(0)
    point = torch.full((2,), 0.05, requires_grad=True)  # It starts where the loss is lost.
    quiet(searching(lambda p, _: bad if p[0] > 0 else (p + 1).square().sum(), point, ts.Nevergrad([point], name), 15))
    assert (point + 1).abs().max() < 0.3
    assert not [warning for warning in recwarn if "loss" in str(warning.message).lower()]


def test_spsa_goes_not_towards_a_lost_loss_and_takes_back_a_step_into_one():
    def places(start, steps):
        point = torch.full((1,), start, requires_grad=True)
        optimizer = ts.SPSA([point], lr=0.3, perturbation=0.1)
        for _ in range(steps):
            optimizer.step(lambda: math.nan if point > 0.55 else -point.sum())
            yield point.item()

    assert list(places(0.0, 3)) == pytest.approx([0.3, 0.6, 0.3], abs=1e-6)
    assert list(places(0.6, 3)) == pytest.approx([0.5, 0.5, 0.5], abs=1e-6)


def test_spsa_makes_the_textbook_step_in_place():
    point, probes = torch.tensor([1.0, 2.0, 3.0], dtype=torch.float64, requires_grad=True), []
    start, address = point.detach().clone(), point.data_ptr()

    def loss():
        probes.append(point.detach().clone())
        return point.pow(3).sum()

    ts.SPSA([point], lr=0.01, perturbation=0.1).step(loss)
    _, ahead, behind = probes
    signs = (ahead - start) / 0.1
    torch.testing.assert_close((signs.abs(), behind), (torch.ones_like(signs), start - 0.1 * signs))
    slope = (ahead.pow(3).sum() - behind.pow(3).sum()) / 0.2
    torch.testing.assert_close(point.detach(), start - 0.01 * slope * signs)
    assert point.data_ptr() == address


def test_spsa_keeps_no_copy_of_the_weights_and_takes_a_scheduler():
    model = nn.Linear(4, 5000)
    optimizer = ts.SPSA(model.parameters(), lr=0.01, directions=2)
    halve = ts.Schedule(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
    quiet(Check(criterion) | ts.Search(optimizer) | ts.Iteration(model, loader()) | ts.Epoch(2) | halve)
    assert len(pickle.dumps(optimizer.state_dict())) < 1000 and optimizer.param_groups[0]["lr"] == 0.0025


@each
def test_progress_metrics_and_early_stopping(make):
    model, data = linear(), loader()
    first = criterion(model(next(iter(data))[0]), next(iter(data))[1]).item()
    train = Learn(criterion) | ts.Search(make(model.parameters())) | ts.Iteration(model, data)
    count = {"samples": ts.Select(2) | ts.pipe(len) | ts.Sum(), **resuming.metrics()}
    report = quiet({"train": train | count} | ts.Epoch(None) | ts.EarlyStop("train/samples", patience=2))
    assert report.history["train/samples"] == [22] * 3 and "EarlyStop" in report.stop_reason
    assert report.progress["train"].optimizers["optimizer"].step.total.completed == len(report.state_loss_map) == 18
    assert report.state_loss_map[1] == first


@each
def test_skipped_and_weightless_batches_make_no_step(make):
    model = linear()
    step = eval_step(lambda module, batch: ts.NOTHING if len(batch[0]) == 2 else module(batch[0]).sum())
    sizes = iter([4, 0, 4, 4, 4, 2])
    stage = step | ts.Search(make(model.parameters())) | ts.Iteration(model, loader(), weight=lambda _: next(sizes))
    assert len(quiet(stage).state_loss_map) == 4


def experiment(make):
    ts.seed(0)
    model = nn.Sequential(nn.BatchNorm1d(4, affine=False), nn.Dropout(0.2), nn.Linear(4, 3))
    train = resuming.Learn() | ts.Search(make(model.parameters())) | ts.Iteration(model, resuming.loader(12))
    return train | resuming.metrics() | ts.Epoch(2), model


class Global(Guess):
    def ask(self):
        return self.start + np.random.randn(len(self.start)) + random.random() + torch.rand(1).item()


MORE = {name: lambda params, name=name: ts.Nevergrad(params, name, candidates=5) for name in ("DE", "Powell")}
MORE["global generators"] = lambda params: ts.AskTell(params, Global)


@pytest.mark.parametrize("make", [*OPTIMIZERS.values(), *MORE.values()], ids=[*OPTIMIZERS, *MORE])
def test_resumes_exactly(make, tmp_path, recwarn):
    resuming.assert_exact_at_every_stop(lambda: experiment(make), tmp_path, step=5)
    assert not [warning for warning in recwarn if "exactly" in str(warning.message)]


def test_a_longer_run_goes_on_with_the_search_that_it_began(tmp_path):
    (run, model), make = experiment(OPTIMIZERS["CMA"]), OPTIMIZERS["CMA"]
    quiet(run), quiet(run, epochs=4)
    for epochs in 2, 4:
        again, twin = experiment(make)
        quiet(again | ts.Checkpoint(tmp_path), epochs=epochs)
    assert_same(weights(twin), weights(model))


def test_another_algorithm_in_the_same_folder_is_refused_unless_forced(tmp_path):
    quiet(experiment(OPTIMIZERS["CMA"])[0] | ts.Checkpoint(tmp_path))
    with pytest.raises(ts.CheckpointError, match="algorithm was CMA, and is now DE"):
        quiet(experiment(MORE["DE"])[0] | ts.Checkpoint(tmp_path), epochs=3)
    with pytest.warns(UserWarning) as caught:
        report = quiet(experiment(MORE["DE"])[0] | ts.Checkpoint(tmp_path, resume="force"), epochs=3)
    assert len(report.state_loss_map) == 9 and not any("exactly" in str(warning.message) for warning in caught)


def test_an_optimizer_that_ignores_its_seed_is_noticed(tmp_path):
    def build():
        return experiment(lambda params: ts.AskTell(params, lambda start, seed: Guess(start, None)))

    with pytest.warns(UserWarning, match="does not go on exactly"):
        resuming.with_stops(build, tmp_path, [2])


@each
def test_copies_and_dry_runs_change_nothing(make):
    run, model = experiment(make)
    quiet(run), quiet(run, epochs=3)
    other, twin = experiment(make)
    other.check(), quiet(other), other.check()
    copied, state = copy.deepcopy(other), randomness.capture()
    for pipe in other, copied:
        randomness.restore(state)
        quiet(pipe, epochs=3)
        assert_same(weights(pipe[ts.Iteration].module), weights(model))
    assert copied[ts.Iteration].module is not twin


@each
def test_an_error_in_a_probe_leaves_the_weights_and_the_run_can_go_on(make):
    model, calls = linear(), []
    before = weights(model)

    def loss(module, _):
        calls.append(None)
        if len(calls) == 2:
            raise KeyError("mine")
        return module.weight.square().sum()

    stage = searching(loss, model, make(model.parameters()), 3)
    with pytest.raises(KeyError, match="mine"):
        quiet(stage)
    torch.testing.assert_close(weights(model), before)
    assert len(quiet(stage).state_loss_map) == 3


@each
def test_the_seed_follows_torchs_generator(make):
    results = []
    for seed in 0, 0, 1:
        point = torch.ones(6, requires_grad=True)
        torch.manual_seed(seed)
        quiet(searching(lambda point, _: point.square().sum(), point, make([point]), 5))
        results.append(point.tolist())
    assert results[0] == results[1] != results[2]


def test_a_configured_nevergrad_optimizer():
    import nevergrad

    point = torch.ones(3, requires_grad=True)
    optimizer = ts.Nevergrad([point], nevergrad.families.DifferentialEvolution(popsize=5), seed=0)
    quiet(searching(lambda point, _: point.square().sum(), point, optimizer, 20))
    assert point.square().sum() < 1.5


def test_mistakes():
    model = linear()

    def run(step, optimizer):
        quiet(step | ts.Search(optimizer) | ts.Iteration(model, loader()))

    class Short(Guess):
        def ask(self):
            return self.start[:2]

    for attempt, words in [
        (lambda: ts.Search(torch.optim.SGD(model.parameters())), "goes to ts.Optimize"),
        (lambda: ts.Search(Guess(0, 0)), "ts.AskTell"),
        (lambda: ts.Search(ts.descent.GradientFree("SPSA")), "get_optimizer"),
        (lambda: ts.Search("CMA"), "ts.Nevergrad"),
        (lambda: ts.SPSA(model), r"model.parameters\(\)"),
        (lambda: ts.AskTell(model.parameters(), Guess(0, 0)), "a function"),
        (lambda: run(Check(criterion), ts.SPSA(linear().parameters())), "none of the parameters"),
        (lambda: run(eval_step(lambda m, b: m(b[0])), ts.SPSA(model.parameters())), r"shape \(4, 3\)"),
        (lambda: run(Check(criterion), ts.AskTell(model.parameters(), Short)), "one candidate of 15 numbers"),
        (lambda: run(Check(criterion), ts.SPSA(model.requires_grad_(False).parameters())), "frozen"),
    ]:
        with pytest.raises(ts.PipeError, match=words):
            attempt()

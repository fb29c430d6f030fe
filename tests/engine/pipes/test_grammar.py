"""A pipe that cannot work is refused before the first batch, with the cure."""

import pytest
import torch
from torchmetrics import MeanMetric

import torchsteps as ts
from tests.common import Check, Kit, Learn, assert_same, over, quiet, weights


class NoForward(ts.steps.Train):
    pass


class NoFinish(ts.Accumulator):
    def forward(self, value):
        pass


class NoSuper(ts.Op):
    def __init__(self):
        pass


class IdleDriver(ts.Driver):
    pass


def loop(kit):
    return ts.Iteration(kit.model, kit.data)


def optimize(kit):
    return ts.Optimize(kit.optimizer)


MISTAKES = [
    (lambda k: Learn | optimize(k), r"Learn is a class.*Write Learn\(\.\.\.\)"),
    (lambda k: k.train() | {"loss": ts.Mean}, "Mean is a class"),
    (lambda k: k.train() | MeanMetric, "MeanMetric is a class"),
    (lambda k: Check() | optimize(k), r"Optimize follows Check, an Eval step.*\nSubclass steps.Train"),
    (lambda k: Check() | (ts.Select(0) | optimize(k)), "an Eval step"),
    (lambda k: Learn() | loop(k) | optimize(k), "Optimize follows Iteration.*Put it before"),
    (lambda k: Learn() | (loop(k) | optimize(k)), "Optimize follows Iteration"),
    (lambda k: Learn() | optimize(k) | ts.Autocast(), "Autocast follows Optimize.*Put it before"),
    (lambda k: Learn() | optimize(k) | optimize(k), r"Optimize\(\[first, second\]\)"),
    (lambda k: quiet(Learn() | ts.Mean()), "no loop.*ts.Iteration"),
    (lambda k: quiet(Learn() | ts.Mean() | loop(k)), "Mean is an accumulator.*after an Iteration"),
    (lambda k: quiet(k.train() | ts.Epoch(1) | ts.Mean()), "Mean is an accumulator.*after an Iteration"),
    (lambda k: quiet({"a": k.train()} | ts.Mean() | ts.Epoch(1)), "Mean is an accumulator"),
    (lambda k: {"a": Learn(), "b": ts.Mean()} | loop(k), "'a' is a step and 'b' is an op.*steps go in a dict before"),
    (lambda k: k.train() | {"a": ts.Mean(), "b": k.valid()}, r"ts.Every\(n, iteration\)"),
    (lambda k: {"a": optimize(k)} | loop(k), "Start it with a step"),
    (lambda k: {"a": k.train() | ts.Epoch(1)} | ts.Epoch(1), "one Epoch after the dict"),
    (lambda k: {1: k.train()} | ts.Epoch(1), "must be a string"),
    (lambda k: k.train() | {}, "at least one"),
    (lambda k: quiet(NoForward() | loop(k)), r"NoForward is a step with no forward.*def forward"),
    (lambda k: quiet(k.train() | NoFinish()), r"no finish method.*finish\(self\)"),
    (lambda k: quiet(Learn() | IdleDriver() | loop(k)), "no forward method.*self.body"),
    (lambda k: k.train() | NoSuper(), r"must call super\(\).__init__"),
    (lambda k: Learn() | ts.Epoch(1), "Put an Iteration between"),
    (lambda k: k.train() | loop(k), "follows another Iteration.*dict"),
    (lambda k: k.train() | k.valid(), "cannot follow Iteration.*dict"),
    (lambda k: k.train() | ts.Epoch(1) | ts.Epoch(1), "Use one Epoch"),
    (lambda k: quiet(k.train() | ts.EarlyStop("loss", 1) | ts.Epoch(1)), "must come after Epoch"),
    (lambda k: quiet(k.train(), epochs=2), r"add \| ts.Epoch"),
    (lambda k: quiet(k.model | loop(k)), "starts with Sequential, which is no step"),
    (lambda k: Learn() | k.optimizer, r"Write ts.Optimize\(optimizer\)"),
    (lambda k: Learn() | k.data, r"Write ts.Iteration\(module, loader\)"),
    (lambda k: k.train() | torch.optim.lr_scheduler.StepLR(k.optimizer, 1), "ts.Schedule"),
    (lambda k: k.train() | [ts.Mean()], "Use a dict"),
    (lambda k: ts.pipe(), "at least one piece"),
]


@pytest.mark.parametrize(("mistake", "words"), MISTAKES)
def test_mistakes(mistake, words):
    kit = Kit()
    before = weights(kit.model)
    with pytest.raises(ts.PipeError, match=words):
        mistake(kit)
    assert_same(weights(kit.model), before)


def test_a_pipe_cannot_run_inside_itself():
    stage = over([1])
    with pytest.raises(ts.PipeError, match="already running"):
        for _ in stage:
            quiet(stage)

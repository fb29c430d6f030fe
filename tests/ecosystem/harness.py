"""Holds a script to the plain loop's numbers, to an exact resume, and to silence.

A script is a function that builds everything anew. It returns a pipe, the module, and the plain loop for the same job:
a generator that yields the values of each epoch, under the names that the pipe gives them.
"""

import contextlib
import warnings

import pytest
import torch
from torch import nn

import torchsteps as ts
from tests import resuming


class Classify(ts.steps.Train):
    def forward(self, module, batch):
        return cross_entropy(module, batch)[0]


class Validate(ts.steps.Eval):
    forward = Classify.forward


def cross_entropy(model, batch):
    inputs, labels = batch
    return nn.functional.cross_entropy(model(inputs), labels), len(labels)


def train(model, data, optimizer, forward=cross_entropy, after_update=lambda: None):
    """One epoch of the plain loop, and its mean loss. ``forward`` gives a batch's loss and its number of samples."""
    model.train()
    total = samples = 0
    for batch in data:
        optimizer.zero_grad()
        loss, size = forward(model, batch)
        loss.backward()
        optimizer.step()
        after_update()
        total, samples = total + (loss.item() * size if size else 0), samples + size
    return total / samples


@torch.no_grad()
def evaluate(model, data, forward=cross_entropy):
    model.eval()
    results = [forward(model, batch) for batch in data]
    return sum(loss.item() * size for loss, size in results) / sum(size for _, size in results)


@contextlib.contextmanager
def _warnings():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught


def _weights(module):
    return {name: value.tolist() for name, value in module.state_dict().items()}


def check(script, folder, stops=None):
    """``stops`` are the batch boundaries between one stop and the next."""

    def build():
        ts.seed(0)
        return script()[:2]

    with _warnings() as theirs:
        ts.seed(0)
        _, module, plain = script()
        untrained, records = _weights(module), list(plain())
    assert _weights(module) != untrained

    with _warnings() as ours:
        whole, boundaries = resuming.unbroken(build)
        assert whole["weights"] == [_weights(module)], "The weights are not the plain loop's."
        assert whole["history"].keys() == records[0].keys(), list(whole["history"])
        for name, values in whole["history"].items():
            expected = [float(record[name]) for record in records]
            assert values == pytest.approx(expected, rel=1e-6), f"{name} is {values}, not {expected}."

        stops = stops or [1, boundaries // 3, boundaries // 3]
        assert min(stops) > 0 and sum(stops) < boundaries
        resumed = resuming.with_stops(build, folder / "run", stops)
        for part in whole:  # By repr, as the loss of an empty batch is NaN.
            assert repr(resumed[part]) == repr(whole[part]), f"The resumed run differs in its {part}."

    # A library may warn in any loop. The collector may close another test's file at any time.
    new = {str(item.message) for item in ours if item.category is not ResourceWarning}
    new -= {str(item.message) for item in theirs}
    assert not new, new

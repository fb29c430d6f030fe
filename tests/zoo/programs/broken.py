"""A program with one flaw at a time, for the tests of the harness."""

import os
import warnings

import torch

import torchsteps as ts
from tests import resuming
from tests.zoo.program import Program
from tests.zoo.programs.common import Learn, cross_entropy, network, train


def with_hidden_state(model, batch):
    """No checkpoint holds the environment's variables."""
    os.environ["ZOO_CALLS"] = os.environ.get("ZOO_CALLS", "") + "."
    loss, count = cross_entropy(model, batch)
    return loss / len(os.environ["ZOO_CALLS"]), count


def build(flaw):
    model, data = network(), resuming.loader(14)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    forward = with_hidden_state if flaw == "hidden state" else cross_entropy

    def plain(ranks):
        for _ in range(3):
            yield {"loss": train(ranks, model, data, optimizer, forward)}

    def pipe(iterate):
        if flaw == "another rate":
            optimizer.param_groups[0]["lr"] *= 1 + 1e-6
        if flaw == "a warning":
            warnings.warn("Take care.", stacklevel=1)
        options = {"another weight": {"weight": lambda batch: 1}, "every sample twice": {"sharded": True}}.get(flaw, {})
        return Learn(forward) | ts.Optimize(optimizer) | iterate(model, data, **options) | ts.Epoch(3)

    return Program(plain, pipe, lambda: {"model": model})

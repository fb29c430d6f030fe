"""A small run around any step, and its resumes held against the run that never stops."""

import warnings
from contextlib import contextmanager

import torch
from torch import nn

import torchsteps as ts
from tests.resuming import StopAt, unbroken, with_stops


class Fit(ts.steps.Train):
    """Its loss is scaled by ``function(step)``, so the history shows whatever state that goes by."""

    def __init__(self, function=None, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, module, inputs, targets):
        scale = 1 if self.function is None else 1 + float(self.function(self)) % 7 / 7
        return scale * (module(inputs) - targets).square().mean()


def pairs(samples=6, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(samples, 4, generator=generator), torch.randn(samples, 2, generator=generator)


def run_of(step, model=None, data=None, optimizer=None, epochs=3, reading=None, **options):
    """Three epochs of three batches. Returns the pipe and its module."""
    model = nn.Linear(4, 2) if model is None else model
    optimize = ts.Optimize(optimizer or torch.optim.SGD(model.parameters(), 0.05), **options)
    data = ts.Batches(*pairs(), batch_size=2, shuffle=True) if data is None else data
    return step | optimize | ts.Iteration(model, data, **reading or {}) | ts.Epoch(epochs), model


def seeded(build):
    def again(*args, **options):
        ts.seed(0)
        return build(*args, **options)

    return again


def assert_exact(build, folder, stops=(2, 3, 2)):
    """One run that is built anew after each stop: by default within epochs and at the end of one."""
    build = seeded(build)
    assert with_stops(build, folder, stops) == unbroken(build)[0]


def go(run, folder, stop=None, **options):
    return (run | StopAt(stop) | ts.Checkpoint(folder, **options)).run(verbose=False)


@contextmanager
def listening():
    """Gives a list that has the warnings' texts once the block has ended."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(warning.message) for warning in caught]

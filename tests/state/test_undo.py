"""``check()`` and ``find_lr`` put back all that a checkpoint would save, wherever the user's classes are."""

import importlib.util
import sys

import pytest
import torch
from torch import nn
from torch.ao.quantization import PerChannelMinMaxObserver
from torch.nn.utils import parametrizations, prune

import torchsteps as ts
from tests.resuming import outcome
from tests.state import test_attributes, test_outside, test_warnings
from tests.state.trials import Fit, pairs, run_of, seeded

pytestmark = pytest.mark.filterwarnings("error")


def assert_no_trace(build):
    run, module = seeded(build)()
    expected = outcome(run.run(verbose=False), module)
    run, module = seeded(build)()
    run.check(verbose=False)
    ts.find_lr(run, end=0.01, steps=4)
    assert outcome(run.run(verbose=False), module) == expected


def on_a_step(make, function):
    return lambda: run_of(Fit(function, value=make()))


def outside(make, function):
    def build():
        thing = make()
        return run_of(Fit(lambda step: function(thing)))

    return build


def restructured(change):
    def build():
        model = nn.Linear(4, 2)
        return run_of(Fit(lambda step: step.context.step == 0 and change(model) is None), model)

    return build


BUILDS = {
    **{name: on_a_step(*case) for name, case in test_attributes.CHANGES.items()},
    **{name: build for name, build in test_attributes.HOLDS_IT.items() if build is not test_attributes.with_rollouts},
    **{build.__name__: build for build in test_outside.UNASKED},
    **{f"{name} outside": outside(*case) for name, case in test_outside.NAMED.items()},
    **{way.__name__: lambda way=way: run_of(Fit(way(test_outside.Accountant()))) for way in test_outside.WAYS},
    **{
        make.__name__: lambda make=make: run_of(make())
        for make in (test_warnings.global_number, test_warnings.class_attribute, test_warnings.function_attribute)
    },
    "resized buffers": lambda: run_of(Fit(), nn.Sequential(PerChannelMinMaxObserver(ch_axis=1), nn.Linear(4, 2))),
    "pruned": restructured(lambda model: prune.l1_unstructured(model, "weight", 0.5)),
    "parametrized": restructured(parametrizations.spectral_norm),
}


@pytest.mark.parametrize("kind", BUILDS)
def test_the_run_that_follows_is_as_if_there_had_been_no_trial(kind):
    assert_no_trace(BUILDS[kind])


LIBRARY = """
import random, threading
import torch
from torch import nn

class Pool:
    def __init__(self):
        self.images, self.calls, self.lock = [], 0, threading.Lock() if LOCKED else None

    def query(self, image):
        self.calls += 1
        self.images.append(image)
        return random.choice(self.images) / self.calls

class Queue(nn.Linear):
    pointer = 0

    def __init__(self):
        super().__init__(4, 2)
        self.pool, self.seen = Pool(), torch.zeros(4)

    def forward(self, inputs):
        self.pointer += 1
        self.seen += inputs.mean(0)
        return super().forward(self.pool.query(inputs) + self.seen / self.pointer)
"""
PIECES = """
import torchsteps as ts

calls = 0

class Step(ts.steps.Train):
    total = 0

    def forward(self, module, inputs, targets):
        global calls
        calls += 1
        Step.total += 1
        return (module(inputs) - targets).square().mean() / (calls + Step.total)
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    def load(name, source):
        path = tmp_path / "site-packages" / f"{name}.py"
        path.parent.mkdir(exist_ok=True)
        path.write_text(source)
        spec = importlib.util.spec_from_file_location(name, path)
        monkeypatch.setitem(sys.modules, name, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module

    return load


@pytest.mark.parametrize("has_pieces", [False, True])
def test_classes_that_are_installed(has_pieces, install):
    """In a package that defines no piece, an object that holds a lock is taken for some tool's."""

    def build():
        library = install(f"installed_{has_pieces}", f"LOCKED = {has_pieces}" + LIBRARY + PIECES * has_pieces)
        pool = library.Pool()
        step = library.Step() if has_pieces else Fit(lambda step: pool.query(torch.rand(())))
        return run_of(step, library.Queue(), [pairs()] * 3)

    assert_no_trace(build)

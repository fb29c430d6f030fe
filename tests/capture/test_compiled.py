"""``Capture(compile=True)`` equals the plain pipe up to rounding, and repeats and resumes exactly."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.optim import SGD, Adam, AdamW

import torchsteps as ts
from tests.capture import steps
from tests.capture.test_capture import network
from tests.common import assert_same, dataset, quiet, weights
from tests.resuming import outcome, with_stops
from torchsteps.capture.compiler import Compiler
from torchsteps.capture.updates import CompiledUpdate

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def annealed(step, module, inputs, labels):
    return steps.logs(step, module, inputs, labels) * step.context.by_step(lambda n: min(1, n / 5))


def build(*pieces):
    """With dropout, BatchNorm, accumulation, clipping and a schedule."""
    ts.seed(0)
    model = network()
    optimizer = AdamW(model.parameters(), 0.01, eps=1e-4)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.8)
    optimize = ts.Optimize(optimizer, accumulate=2, clip_norm=0.5, scheduler=scheduler)
    data = ts.Iteration(model, ts.Batches(dataset(56), batch_size=8, shuffle=True))
    return ts.pipe(steps.Step(annealed), optimize, *pieces, data, ts.Epoch(4)), model


@pytest.mark.slow
def test_it_is_close_and_a_resume_is_exact(tmp_path):
    (plain, expected), (run, model) = build(), build(ts.Capture(compile=True))
    ts.seed(1), quiet(plain), ts.seed(1)
    assert quiet(run).replayed == {"train": 28}
    torch.testing.assert_close(weights(model), weights(expected), rtol=1e-3, atol=1e-4)

    run, model = build(ts.Capture(compile=True))
    unbroken = outcome(quiet(run), model)
    assert with_stops(lambda: build(ts.Capture(compile=True)), tmp_path, [4, 9]) == unbroken


class Uncompiled(Compiler):
    def program(self, key, function, inputs, lasting):
        return torch.no_grad()(function)


OPTIMIZERS = [
    lambda groups: SGD(groups, 0.1),
    lambda groups: SGD(groups, 0.1, momentum=0.9, dampening=0.2, weight_decay=0.1),
    lambda groups: SGD(groups, 0.1, momentum=0.9, nesterov=True, maximize=True),
    lambda groups: Adam(groups, 0.1, weight_decay=0.1, amsgrad=True),
    lambda groups: AdamW(groups, 0.1, betas=(0.5, 0.9), maximize=True),
]


@pytest.mark.parametrize("size", [3, 40_000])
@pytest.mark.parametrize("make", OPTIMIZERS, ids=range(len(OPTIMIZERS)))
def test_the_formulas_are_those_of_torchs_optimizers(make, size):
    def train(is_ours):
        ts.seed(0)
        tensors = [torch.randn(size, dtype=torch.float64, requires_grad=True) for _ in range(3)]
        optimizer = make([{"params": tensors[:2]}, {"params": tensors[2:], "lr": 0.01}])
        optimize = ts.Optimize(optimizer, clip_norm=2.0, clip_value=0.7)
        update, made = CompiledUpdate(Uncompiled(), optimize), 0
        for number in range(8):
            for index, tensor in enumerate(tensors):
                tensor.grad = None if (number, index) == (4, 1) else torch.randn_like(tensor)
            optimizer.param_groups[0]["lr"] *= 0.5 if number == 5 else 1
            made += (is_made := is_ours and update())
            if not is_made:
                optimize.clip()
                optimize.step()
        assert made >= 7 * is_ours
        return tensors, optimizer.state_dict()["state"]

    torch.testing.assert_close(train(True), train(False), rtol=1e-12, atol=1e-12)


@pytest.mark.slow
def test_with_no_compiler_it_says_so_and_gives_the_plain_bits(tmp_path):
    code = "from tests.capture.test_compiled import without_compiler as test; test()"
    environment = {**os.environ, "CXX": str(tmp_path / "none"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", code], env=environment, cwd=Path(__file__).parents[2], check=True)


def without_compiler():
    run, expected = build()
    quiet(run)
    run, model = build(ts.Capture(compile=True))
    with pytest.warns(UserWarning, match="does what Capture\\(\\) does.*g\\+\\+") as said:
        assert quiet(run).replayed["train"] > 20
    assert len(said) == 1
    assert_same(weights(model), weights(expected))

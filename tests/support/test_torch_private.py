"""The short ways give way to whatever needs the wrappers of torch, and each private name has a public fallback."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.resuming import simple, unbroken
from torchsteps.support import torch_private as shortcuts


def test_optimizer_hooks_see_every_step():
    for register in (
        lambda optimizer, hook: optimizer.register_step_pre_hook(hook),
        lambda optimizer, hook: optimizer.register_step_post_hook(hook),
        lambda optimizer, hook: register_optimizer_step_post_hook(hook),
    ):
        run, _ = simple()
        calls = []
        with register(run[1].optimizer, lambda *args, calls=calls: calls.append(1)):
            run.run(verbose=False)
        assert len(calls) == 12


def test_a_profiler_sees_every_step():
    with torch.profiler.profile() as profile:
        unbroken(simple)
    assert sum(event.name == "Optimizer.step#Adam.step" for event in profile.events()) == 12


def test_a_torch_function_mode_sees_every_backward():
    calls = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            calls.append(function)
            return function(*args, **(kwargs or {}))

    with Watch():
        unbroken(simple)
    assert calls.count(torch.Tensor.backward) == 12


def test_changing_a_gradient_in_place_does_not_reach_the_next_backward():
    for _ in range(3):
        weight = torch.ones((), requires_grad=True)
        loss = weight + 0
        loss.register_hook(lambda gradient: gradient.mul_(2))
        shortcuts.backward(loss)
        assert weight.grad == 2
        weight.grad.zero_()


FALLBACK_TESTS = [
    "tests/drivers/test_plain_loop.py",
    "tests/drivers/iteration/test_modes.py",
    "tests/checkpoint/test_format.py",
    "tests/checkpoint/test_changes.py",
    "tests/engine/pipes/test_pipeline.py",
    "tests/engine/pieces/test_protocol.py",
    "tests/test_steps.py",
    "tests/support/without_private_names.py",
]


@pytest.mark.slow
def test_the_package_works_if_torch_renames_all_its_private_names():
    """All but the names of pieces in torch's profiler, which then need run(profile=True)."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.support.without_private_names", *FALLBACK_TESTS]
    options = ["-p", "no:cacheprovider", "-m", "not slow", "-k", "not names_in_the_torch_profiler"]
    done = subprocess.run([*command, *options], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:]

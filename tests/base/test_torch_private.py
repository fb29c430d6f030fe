"""The short ways to backward and step give way to whatever needs torch's wrappers."""

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.resuming import simple, unbroken
from torchsteps.base import torch_private as shortcuts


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

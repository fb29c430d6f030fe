"""torch's own calls without the Python around them, where that would do nothing.

On a small model those wrappers cost more than all of this library. Each function here checks that its wrapper has
no work to do, and otherwise makes the public call.
"""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.autograd import graph, profiler
from torch.optim import Optimizer

_optimizers = sys.modules[Optimizer.__module__]
_STEP_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__
_BACKWARD = Tensor.backward
_run_engine: Any = getattr(graph, "_engine_run_backward", None)
_ones: dict[torch.dtype, Tensor] = {}


def backward(loss: Tensor) -> None:
    """``loss.backward()``."""
    plain = type(loss) is Tensor and Tensor.backward is _BACKWARD and not torch.overrides.has_torch_function_unary(loss)
    one = _ones.get(loss.dtype) if plain and loss.is_cpu and not loss.ndim else None
    if one is not None and not one._version:  # A hook may have changed it in place.
        _run_engine((loss,), (one,), False, False, (), allow_unreachable=True, accumulate_grad=True)
        return
    loss.backward()
    if plain and _run_engine and loss.is_cpu:
        _ones[loss.dtype] = torch.ones((), dtype=loss.dtype, device="cpu")


def step(optimizer: Optimizer) -> None:
    """``optimizer.step()``. Its wrapper calls hooks and names the step for a profiler."""
    method: Any = type(optimizer).step
    own = vars(optimizer)
    if (
        getattr(method, "__code__", None) is not _STEP_WRAPPER
        or "step" in own
        or own.get("_optimizer_step_pre_hooks", True)
        or own.get("_optimizer_step_post_hooks", True)
        or _optimizers._global_optimizer_pre_hooks
        or _optimizers._global_optimizer_post_hooks
        or profiler._is_profiler_enabled
    ):
        optimizer.step()
    else:
        method.__wrapped__(optimizer)


def zero_grad(optimizer: Optimizer) -> None:
    """``optimizer.zero_grad()``."""
    if type(optimizer).zero_grad is Optimizer.zero_grad and "zero_grad" not in vars(optimizer):
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None
    else:
        optimizer.zero_grad()

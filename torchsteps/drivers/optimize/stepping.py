"""An optimizer's step without the Python that a small model would spend most of its time in."""

import ctypes
import functools
import operator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from ...support import torch_private
from ...support.torch_private import lists

_MOST_WEIGHTS = 2**18  # With more, the Python is no matter, and one tensor after another suits the cache.
_RARE_OPTIONS = operator.itemgetter("amsgrad", "differentiable", "capturable", "maximize", "foreach")


def step(optimizer: Optimizer) -> None:
    """``optimizer.step()``, bit for bit."""
    if not torch_private.skips_step_wrapper(optimizer):
        optimizer.step()
    elif type(optimizer) not in (Adam, AdamW) or not (_is_torchs_own() and adam(optimizer)):
        torch_private.step(optimizer)


def adam(optimizer: Optimizer, fuses: bool = False) -> bool:
    """The kernels of Adam's step on the CPU. False if it needs more than those, and was not made."""
    if type(optimizer) not in (Adam, AdamW) or hasattr(optimizer, "grad_scale"):
        return False
    calls: list[Any] = []
    for group in optimizer.param_groups:
        columns = _columns(group, optimizer.state, fuses)
        if columns is None:
            return False
        if not columns:
            continue
        if fuses or group["fused"]:
            calls.append((_fused, group, columns))
        elif sum(map(Tensor.numel, columns[0])) <= _MOST_WEIGHTS:
            calls.append((_unfused, group, columns))
        else:
            return False
    was_enabled = torch.is_grad_enabled()
    torch_private.set_grad_enabled(False)
    try:
        for function, group, columns in calls:
            for count in columns[-1]:  # A kernel for each of these would take as long as the fused update.
                ctypes.c_float.from_address(count.data_ptr()).value += 1
            function(group, *columns)
    finally:
        torch_private.set_grad_enabled(was_enabled)
    return True


def _columns(group: dict[str, Any], states: Any, fuses: bool) -> list[Any] | None:
    """The group's weights, gradients, means, squares and steps, or None if the kernels here cannot serve it."""
    if any(_RARE_OPTIONS(group)) or Tensor in map(type, (group["lr"], *group["betas"], group["weight_decay"])):
        return None
    rows = []
    for parameter in group["params"]:
        if (gradient := parameter.grad) is None:
            continue
        state = states.get(parameter)
        if not state or type(gradient) is not Tensor or not gradient.is_cpu or gradient.is_sparse:
            return None
        count = state["step"]
        if type(count) is not Tensor or not (count.dtype is gradient.dtype is torch.float32 and count.is_cpu):
            return None
        if fuses and gradient.stride() != state["exp_avg"].stride():
            return None
        rows.append((parameter, gradient, state["exp_avg"], state["exp_avg_sq"], count))
    return list(zip(*rows))  # noqa: B905 - the check takes time


def _fused(group: dict[str, Any], weights: Any, gradients: Any, means: Any, squares: Any, steps: Any) -> None:
    first, second = group["betas"]
    lists.adam[group["decoupled_weight_decay"]](
        weights, gradients, means, squares, (), steps, amsgrad=False, lr=group["lr"], beta1=first, beta2=second,
        weight_decay=group["weight_decay"], eps=group["eps"], maximize=False,
    )  # fmt: skip


def _unfused(group: dict[str, Any], weights: Any, gradients: Any, means: Any, squares: Any, steps: Any) -> None:
    (first, second), rate, decay = group["betas"], group["lr"], group["weight_decay"]
    if decay and group["decoupled_weight_decay"]:
        lists.mul_(weights, _scalar(1 - rate * decay))
    elif decay:
        gradients = lists.add(gradients, weights, alpha=decay)
    lists.lerp_(means, gradients, 1 - first)
    lists.mul_(squares, _scalar(second))
    lists.addcmul_(squares, gradients, gradients, 1 - second)
    counts, roots = list(map(Tensor.item, steps)), lists.sqrt(squares)
    lists.div_(roots, [_scalar((1 - second**count) ** 0.5) for count in counts])
    lists.add_(roots, [_scalar(group["eps"])] * len(roots))
    lists.addcdiv_(weights, means, roots, [-(rate / (1 - first**count)) for count in counts])


@functools.lru_cache(maxsize=64)
def _scalar(number: float) -> Tensor:
    """Given the number itself, a kernel makes two such tensors for each tensor of its list."""
    return torch.scalar_tensor(number, dtype=torch.float32, device="cpu")


@functools.cache
def _is_torchs_own() -> bool:
    """Whether this release of torch gives the same bits. Another may order its arithmetic otherwise."""
    results = []
    for is_ours in (False, True):
        with torch.inference_mode(False):
            tensors = [torch.arange(67, dtype=torch.float32, device="cpu").sin() for _ in range(4)]
            kinds = [
                {"fused": bool(n % 2), "decoupled_weight_decay": n > 1, "params": [x]} for n, x in enumerate(tensors)
            ]
            optimizer = Adam(kinds, lr=0.3, weight_decay=0.1)
            for number in range(4):
                for tensor in tensors:
                    tensor.grad = (tensor * 7).cos()
                if not (is_ours and number and adam(optimizer)):
                    torch_private.step(optimizer)
        results.append(torch.cat(tensors))
    return torch.equal(*results)

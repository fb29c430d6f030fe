"""Telling whether gradients, weights and the state of optimizers are sound."""

import math
from collections.abc import Container, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from ...drivers.optimize.norms import gradient_norm
from ...engine.context.context import running
from ...engine.pieces.inventory import Inventory
from ...support import torch_private
from ...support.containers import map_leaves
from ...support.modules import parameters_of
from ...support.tensors import is_dense, local


def read_gradient_norm(optimizers: Sequence[Optimizer]) -> float:
    """It waits for the device once. Where the square of a gradient overflows, the norm is infinite."""
    if running.run.holders.has_others_elsewhere and optimizers:
        return gradient_norm(parameters_of(optimizers)).item()
    gradients = []
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if (gradient := parameter.grad) is None:
                    continue
                if type(gradient) is not Tensor or not gradient.is_cpu or gradient.is_sparse:
                    return gradient_norm(parameters_of(optimizers)).item()
                gradients.append(gradient)
    # For a small model on the CPU this is five times as quick.
    return math.hypot(*map(Tensor.item, torch_private.lists.norm(gradients))) if gradients else 0.0


def gradient_fault(optimizers: Sequence[Optimizer]) -> str | None:
    """Why a gradient whose norm is not finite cannot be applied, if it cannot."""
    largest = gradient_norm(parameters_of(optimizers), math.inf).item()
    if not math.isfinite(largest):
        return "its gradient is not finite"
    # All but SGD keep squares of gradients, and an infinite one would freeze its weight permanently.
    if largest > torch.finfo(torch.float32).max ** 0.5 and not all(isinstance(x, SGD) for x in optimizers):
        return f"its gradient reaches {largest:.3g}, which has no finite square"
    return None


def largest_weight(optimizers: Sequence[Optimizer]) -> float:
    """The largest finite one, on any rank."""
    tensors = [_numbers(parameter) for parameter in parameters_of(optimizers) if parameter.requires_grad]
    sizes = [x.abs().nan_to_num(nan=0, posinf=0).max().item() for x in tensors if x is not None]
    return float(max(running.run.mesh.world.gather(max(sizes, default=0.0))))


def is_all_finite(batch: Any) -> bool:
    leaves: list[Any] = []

    def note(leaf: Any) -> Any:
        leaves.append(leaf)
        return leaf

    map_leaves(note, batch)
    return not any(map(_count_not_finite, leaves))


class Soundness:
    """Finds numbers that the run has made NaN or infinite, on any rank. Those that the script gave are no fault."""

    def __init__(self) -> None:
        self.has_baseline = False
        self._given: dict[Any, int] = {}  # how many each had, by the id of a parameter or the place of a buffer

    def __reduce__(self) -> tuple[Any, ...]:
        return Soundness, ()  # A copy has other ids.

    def take_baseline(self, optimizers: Sequence[Optimizer]) -> None:
        self._given = {id(parameter): _count_not_finite(parameter) for parameter in parameters_of(optimizers)}
        for module, name, buffer in _buffers():
            self._given[id(module), name] = _count_nan(buffer)
        self.has_baseline = True

    def ruin_in(self, optimizers: Sequence[Optimizer]) -> str | None:
        """What is wrong with their weights or their state."""
        return next(filter(None, running.run.mesh.world.gather(self._own_ruin(optimizers))), None)

    def has_new_nan_in_buffers(self, but: Container[tuple[nn.Module, str]]) -> bool:
        """Infinity does not count here: masks and bounds hold it."""
        is_found = any(
            _count_nan(buffer) > self._given.get((id(module), name), 0)
            for module, name, buffer in _buffers()
            if (module, name) not in but
        )
        return any(running.run.mesh.world.gather(is_found))

    def _own_ruin(self, optimizers: Sequence[Optimizer]) -> str | None:
        for parameter in parameters_of(optimizers):
            if parameter.requires_grad and _count_not_finite(parameter) > self._given.get(id(parameter), 0):
                return "the weights hold NaN" if _count_nan(parameter) else "a weight is infinite"
        for optimizer in optimizers:
            for parameter, state in getattr(optimizer, "state", {}).items():
                if not self._given.get(id(parameter)) and not is_all_finite(state):
                    return f"the state of {type(optimizer).__name__} is not finite"
        return None


def _buffers() -> Iterator[tuple[nn.Module, str, Tensor]]:
    for whole in Inventory(running.run.root).modules.values():
        for module in whole.modules():
            for name, buffer in module.named_buffers(recurse=False):
                yield module, name, buffer


def _numbers(value: Any) -> Tensor | None:
    """This rank's part of a tensor that can hold NaN."""
    if not (isinstance(value, Tensor) and is_dense(value) and (value.is_floating_point() or value.is_complex())):
        return None
    own = local(value.detach())
    return own if own.element_size() > 1 and own.numel() else None


def _count_not_finite(value: Any) -> int:
    numbers = _numbers(value)
    if numbers is None or math.isfinite(abs(numbers.sum().item())):  # The sum is quick, and needs no memory.
        return 0
    return numbers.numel() - int(numbers.isfinite().sum())


def _count_nan(tensor: Tensor) -> int:
    numbers = _numbers(tensor)
    return 0 if numbers is None else int(numbers.isnan().sum())

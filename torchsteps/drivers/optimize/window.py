"""The batches that are gathered into one update."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...support import keys
from ...support.loss_counts import SUMMED, LossCount, Number
from ...support.loss_weights import Unit, is_empty, quotient
from ...support.sums import WeightedSum
from ...support.tensors import is_sharded, laid_out_like, local, to_python


class Plan(NamedTuple):
    """What is known of a batch's part in its window before its loss is.

    Equal batches come to ``loss / n``, as in the plain loop. The rest is put right when the window is full.
    """

    size: int
    unit: Unit | None
    samples: float

    def weight(self, count: LossCount | None) -> Number:
        if not self.samples or is_empty(count):
            return 0
        unit = Unit.after(self.unit, count, self.samples)
        return 1 if unit.kind == SUMMED.kind else unit.weigh(count, self.samples)

    def divisor(self, count: LossCount | None) -> Number:
        """What the loss is divided by. That is infinity if it does not count."""
        unit = Unit.after(self.unit, count, self.samples)
        return quotient(1 if unit.kind == SUMMED.kind else self.size * unit.first, self.weight(count))

    def terms(self, count: LossCount) -> tuple[Number, Number]:
        """For :func:`divisor_from`, which needs no Python between a step and its backward pass."""
        if self.unit is None:
            return self.size, 0
        if self.unit.kind == count.kind:
            return self.size, self.unit.first
        return self.divisor(None), 0


def divisor_from(size: Tensor, first: Tensor, counted: Tensor) -> Tensor:
    """:meth:`Plan.divisor` from the plan's terms and from what the loss has counted."""
    return torch.where(counted > 0, size * torch.where(first > 0, first, counted) / counted, torch.inf)


def divided(tensor: Tensor, divisor: Number) -> Tensor:
    if isinstance(divisor, Tensor):
        return tensor / divisor.to(tensor.device, torch.promote_types(tensor.dtype, torch.float32).to_real())
    return tensor if divisor == 1 else tensor / divisor


class Window:
    """The gradients and weights of an unfinished update.

    Between batches the gradients are kept here and not on the parameters. So neither another optimizer's backward
    pass nor a ``zero_grad()`` in the step reaches them.
    """

    def __init__(self) -> None:
        self.turns = 0
        self.size = 1  # the batches that it is expected to hold
        self.unit: Unit | None = None  # Each is expected to have the weight of its first.
        self.has_weight = False
        self.losses = WeightedSum()
        self.gradients: dict[Tensor, Tensor] = {}

    def clear(self) -> None:
        self.turns, self.has_weight, self.gradients = 0, False, {}
        self.losses.clear()

    def discard(self, parameters: list[Tensor]) -> None:
        """Forget the window, and what it has lent to the parameters."""
        self.clear()
        for parameter in parameters:
            parameter.grad = None

    @property
    def expected(self) -> Number:
        return 0 if self.unit is None else self.size * self.unit.first

    @property
    def is_summed(self) -> bool:
        return self.unit is not None and self.unit.kind == SUMMED.kind

    def lend(self, parameters: list[Tensor], divisor: Number | None) -> None:
        """Put the gradients on the parameters, for a backward pass to add to.

        What the step's own backward passes have left there is divided and added, or dropped if there is no divisor.
        """
        gradients, self.gradients = self.gradients, {}
        for parameter in parameters:
            earlier = gradients.get(parameter) if gradients else None  # A tensor's hash is slow.
            if parameter.grad is None and earlier is None:
                continue
            if parameter.grad is None or divisor is None:
                parameter.grad = earlier
            else:
                own = divided(parameter.grad, divisor).to(parameter.grad.dtype)
                parameter.grad = own if earlier is None else _added(earlier, own)

    def keep(self, parameters: list[Tensor]) -> None:
        for parameter in parameters:
            if parameter.grad is not None:
                self.gradients[parameter], parameter.grad = parameter.grad, None

    def state_dict(self, parameters: list[Tensor]) -> dict[str, Any]:
        gradients = {i: local(self.gradients[p]) for i, p in enumerate(parameters) if p in self.gradients}
        first = 0 if self.unit is None else self.unit.first
        state = keys.WINDOW.pack(self.turns, self.size, first, self.losses.state_dict(), gradients)
        return state if self.unit is None else state | {keys.UNIT: self.unit.save()}

    def load_state_dict(self, state: dict[str, Any], parameters: list[Tensor]) -> None:
        self.turns, self.size, first, losses, gradients = keys.WINDOW.unpack(state)
        self.unit = Unit.load(state.get(keys.UNIT), to_python(first))
        self.losses.load_state_dict(losses, parameters[0].device)
        self.has_weight, self.gradients = bool(self.losses.weight), {}
        for index, saved in gradients.items():
            parameter = parameters[index]
            if is_sharded(parameter):
                gradient = parameter.detach().clone()
                local(gradient).copy_(saved)
            else:
                gradient = laid_out_like(saved.to(parameter.device, parameter.dtype, copy=True), parameter)
            self.gradients[parameter] = gradient


def _added(earlier: Tensor, own: Tensor) -> Tensor:
    return own + earlier if earlier.is_sparse and not own.is_sparse else earlier.add_(own)

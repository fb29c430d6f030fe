"""The batches that are gathered into one update."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...support.loss_counts import SUMMED, LossCount, Number
from ...support.loss_weights import Unit, is_empty, quotient
from ...support.scalars import to_python
from ...support.sums import WeightedSum
from ...support.tensors import is_sharded, laid_out_like, local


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


class WindowState(NamedTuple):
    """A saved :class:`Window`."""

    turns: int
    size: int
    unit: Number  # the weight that each batch is expected to have
    losses: dict[str, Any]
    gradients: dict[int, Tensor]  # by the number of their parameter
    counted_in: tuple[str, Number, float] | None = None  # the fields of its Unit

    def rebatched(self, old: int, new: int) -> "WindowState":
        """The same samples, counted in batches of a new size."""
        size = math.ceil(self.size * old / new)
        unit, counted_in = self.unit * self.size / size, self.counted_in
        if counted_in is not None:
            kind, _, samples = counted_in
            counted_in = kind, unit, samples * self.size / size
        return self._replace(turns=self.turns * old // new, size=size, unit=unit, counted_in=counted_in)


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
        self._lent: dict[Tensor, Tensor] = {}

    def clear(self) -> None:
        self.turns, self.has_weight, self.gradients = 0, False, {}
        self._lent = {}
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
        gradients = self._lent = self.gradients
        self.gradients = {}
        for parameter in parameters:
            earlier = gradients.get(parameter) if gradients else None  # A tensor's hash is slow.
            if parameter.grad is None and earlier is None:
                continue
            if parameter.grad is None or divisor is None:
                parameter.grad = earlier
            else:
                own = divided(parameter.grad, divisor).to(parameter.grad.dtype)
                parameter.grad = own if earlier is None else _added(earlier, own)

    def take_in(self, parameters: list[Tensor], divisor: Number) -> None:
        """Add what the step's own backward passes have left on these, with a divisor of their own."""
        for parameter in parameters:
            assert parameter.grad is not None
            own, earlier = divided(parameter.grad, divisor).to(parameter.grad.dtype), self.gradients.get(parameter)
            self.gradients[parameter] = own if earlier is None else _added(earlier, own)
            parameter.grad = None

    def keep(self, parameters: list[Tensor]) -> None:
        """Take the gradients off the parameters.

        On a device a new one is copied, as it may lie in the memory of a CUDA graph, which its next call takes back.
        Later backward passes add to the copy.
        """
        lent, self._lent = self._lent, {}
        for parameter in parameters:
            gradient = parameter.grad
            if gradient is None:
                continue
            if not gradient.is_cpu and gradient is not lent.get(parameter):
                gradient = gradient.clone()
            self.gradients[parameter], parameter.grad = gradient, None

    def save(self, parameters: list[Tensor]) -> WindowState:
        gradients = {i: local(self.gradients[p]) for i, p in enumerate(parameters) if p in self.gradients}
        state = WindowState(self.turns, self.size, 0, self.losses.state_dict(), gradients)
        return state if self.unit is None else state._replace(unit=self.unit.first, counted_in=self.unit.save())

    def load(self, state: WindowState, parameters: list[Tensor]) -> None:
        self.turns, self.size = state.turns, state.size
        self.unit = Unit.load(state.counted_in, to_python(state.unit))
        self.losses.load_state_dict(state.losses, parameters[0].device)
        self.has_weight, self.gradients = bool(self.losses.weight), {}
        for index, saved in state.gradients.items():
            parameter = parameters[index]
            if is_sharded(parameter):
                gradient = parameter.detach().clone()
                local(gradient).copy_(saved)
            else:
                gradient = laid_out_like(saved.to(parameter.device, parameter.dtype, copy=True), parameter)
            self.gradients[parameter] = gradient


def _added(earlier: Tensor, own: Tensor) -> Tensor:
    return own + earlier if earlier.is_sparse and not own.is_sparse else earlier.add_(own)

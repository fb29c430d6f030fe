"""The batches that are gathered into one update."""

from typing import Any

from torch import Tensor

from ...base import keys
from ...base.sums import WeightedSum
from ...base.tensors import is_sharded, laid_out_like, local


class Window:
    """The gradients and weights of an unfinished update.

    Between batches the gradients are kept here and not on the parameters. So whatever another optimizer's backward
    pass leaves on them is simply overwritten, and each optimizer sees its own loss alone.
    """

    def __init__(self) -> None:
        self.turns = 0
        self.size = 1  # the batches that it is expected to hold
        self.unit: float = 0  # the weight that a batch is expected to have
        self.losses = WeightedSum()
        self.gradients: dict[Tensor, Tensor] = {}

    def clear(self) -> None:
        self.turns, self.gradients = 0, {}
        self.losses.clear()

    def discard(self, parameters: list[Tensor]) -> None:
        """Forget the window, and what it has lent to the parameters."""
        self.clear()
        self.lend(parameters)

    @property
    def expected(self) -> float:
        return self.size * self.unit

    def lend(self, parameters: list[Tensor]) -> Tensor | None:
        """Put the gradients on the parameters, for a backward pass to add to. Returns one that was there, if any."""
        gradients, self.gradients, stray = self.gradients, {}, None
        for parameter in parameters:
            if parameter.grad is not None:
                stray, parameter.grad = parameter.grad, None
            if gradients:  # A tensor's hash is slow.
                parameter.grad = gradients.get(parameter)
        return stray

    def keep(self, parameters: list[Tensor]) -> None:
        for parameter in parameters:
            if parameter.grad is not None:
                self.gradients[parameter], parameter.grad = parameter.grad, None

    def state_dict(self, parameters: list[Tensor]) -> dict[str, Any]:
        gradients = {i: local(self.gradients[p]) for i, p in enumerate(parameters) if p in self.gradients}
        return keys.WINDOW.pack(self.turns, self.size, self.unit, self.losses.state_dict(), gradients)

    def load_state_dict(self, state: dict[str, Any], parameters: list[Tensor]) -> None:
        self.turns, self.size, self.unit, losses, gradients = keys.WINDOW.unpack(state)
        self.losses.load_state_dict(losses, parameters[0].device)
        self.gradients = {}
        for index, saved in gradients.items():
            parameter = parameters[index]
            if is_sharded(parameter):
                gradient = parameter.detach().clone()
                local(gradient).copy_(saved)
            else:
                gradient = laid_out_like(saved.to(parameter.device, parameter.dtype, copy=True), parameter)
            self.gradients[parameter] = gradient

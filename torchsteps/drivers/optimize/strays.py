"""Noticing gradients from a ``backward()`` inside a step, which no update uses."""

from torch import Tensor

from ...base.errors import warn
from ...core.context.context import running


class Strays:
    """Whatever else leaves gradients on an optimizer's parameters is cleared before its step is called.

    Attributes:
        is_watching: Whether a gradient that is found can only be the step's.
        are_kept: Whether ``zero_grad`` leaves gradients in place.
    """

    def __init__(self) -> None:
        self.is_watching = self.are_kept = False

    def found(self, gradient: Tensor) -> None:
        if not self.is_watching:
            return
        self.is_watching = False
        if running.run.ranks.rank == 0 and (gradient.is_sparse or bool(gradient.any())):
            warn(
                f"In stage {running.run.loop.stage!r} the step calls backward() itself, and those gradients are thrown "
                "away: Optimize learns only from the loss that it is given. To learn from that term, take the call out "
                "and add it to that loss. If it is only for the gradient of an input, use torch.autograd.grad, or call "
                "the module's zero_grad() afterwards."
            )

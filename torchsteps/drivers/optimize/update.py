"""What ``Optimize`` does with a loss, in a form that other parts of the pipe can wrap or replace."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from .window import Plan

Backward: TypeAlias = Callable[[Tensor], None]
Closure: TypeAlias = Callable[[], Any]


class Update(NamedTuple):
    """The innermost one clips, steps and schedules. Loss scaling wraps that, and ``Recover`` wraps both.

    A wrapper returns ``inner._replace(...)``, with functions that call those of ``inner``. A field that is None costs
    a batch no call.

    Attributes:
        backward: Adds the gradient of a batch's weighted loss.
        apply: Takes the window's loss and the optimizer's closure, when the parameters hold the window's gradient.
            False if it leaves the update out, and with it this batch's output.
        skips: Takes the step's arguments, before the step. True if the batch is to be skipped.
        before_backward: Called when the parameters hold only the gradients that the step has left.
        keeps: Takes the loss of a batch that does not end its window. False if its output is to be dropped.
        handles_overflow: Whether ``apply`` expects gradients that are not finite, and deals with them.
    """

    backward: Backward
    apply: Callable[[Any, Closure | None], bool]
    skips: Callable[[Any], bool] | None = None
    before_backward: Callable[[], None] | None = None
    keeps: Callable[[Tensor], bool] | None = None
    handles_overflow: bool = False


class Shortcuts(NamedTuple):
    """What ``Capture`` puts in place of phases."""

    evaluate: Callable[[tuple[Any, ...], Plan], Any]  # the step and its backward pass
    update: Callable[[], bool] | None  # clip and step, unless it returns False

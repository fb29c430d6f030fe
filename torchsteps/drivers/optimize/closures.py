"""Serving an optimizer that evaluates the step again as often as it likes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...support.errors import PipeError


def closure_for(
    optimizer: Optimizer, parameters: list[Tensor], first: Any, evaluate: Callable[[], Any], clip: Callable[[], None]
) -> Callable[[], Any]:
    """A closure that does not repeat the evaluation which has been made already.

    Args:
        optimizer: The one that will call it.
        parameters: Its parameters, which hold the gradient of ``first``.
        first: The loss of that evaluation.
        evaluate: Makes another, and returns its loss, or None if the step skipped the batch.
        clip: Clips the gradients.
    """
    # LBFGS starts by evaluating where it stands. Others, like SAM, move first.
    start = [] if isinstance(optimizer, torch.optim.LBFGS) else [p.detach().clone() for p in parameters]
    gradients = [parameter.grad for parameter in parameters]

    def closure() -> Any:
        untouched = bool(gradients) and all(p.grad is g for p, g in zip(parameters, gradients, strict=True))
        unmoved = untouched and all(map(torch.equal, start, parameters))
        start.clear()
        gradients.clear()
        if unmoved:
            return first
        loss = evaluate()
        if loss is None:
            raise PipeError("The step skipped a batch on which the optimizer had begun. Decide by the batch alone.")
        clip()
        return loss

    return closure

"""Scaling the loss, so that float16 gradients do not vanish."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...engine.context.context import running
from ...support.errors import PipeError
from ...support.modules import parameters_of
from ...support.tensors import local
from .gradients import gradients_of
from .norms import gradient_norm
from .update import Closure, Update


class LossScaling:
    """The gradient scaler of one ``Optimize``. It is made when first needed: by then the device is known."""

    def __init__(self) -> None:
        self.options: dict[str, Any] | None = None  # None if there is to be no scaler
        self._scaler: Any = None
        self._loaded: dict[str, Any] | None = None

    def wrap(self, inner: Update, optimizers: Callable[[], list[Optimizer]]) -> Update:
        if self.options is None:
            return inner

        def backward(loss: Tensor) -> None:
            inner.backward(self._started(optimizers()).scale(loss))

        def apply(loss: Any, closure: Closure | None) -> bool:
            # After an overflow no optimizer may step, as they shared the loss. The batch's output is still right.
            is_kept = inner.apply(loss, closure) if self._unscale(optimizers()) else True
            self._scaler.update()
            return is_kept

        def before_backward() -> None:
            _refuse_unscaled(parameters_of(optimizers()))

        return inner._replace(backward=backward, apply=apply, before_backward=before_backward, handles_overflow=True)

    def _started(self, optimizers: list[Optimizer]) -> Any:
        if self._scaler is None:
            device = parameters_of(optimizers)[0].device
            self._scaler = torch.amp.GradScaler(device.type, **self.options or {})  # type: ignore[attr-defined]
            if self._loaded:
                self._scaler.load_state_dict(self._loaded)
            self._scaler.scale(torch.zeros((), device=device))  # An idle rank unscales before it has had a loss.
        return self._scaler

    def _unscale(self, optimizers: list[Optimizer]) -> bool:
        """Returns whether the gradients are finite."""
        scaler, parameters, run = self._started(optimizers), parameters_of(optimizers), running.run
        if run.mesh.has_parts or run.holders.has_shards or run.holders.talks_in_backward:
            is_finite = bool(gradient_norm(parameters, math.inf).isfinite())
            scaler.unscale_(_OwnGradients(parameters, is_finite))
            return is_finite
        for optimizer in optimizers:
            scaler.unscale_(optimizer)
        return bool(gradient_norm(parameters, math.inf).isfinite())

    def save(self) -> dict[str, Any] | None:
        return self._scaler.state_dict() if self._scaler else self._loaded

    def load(self, state: dict[str, Any] | None) -> None:
        self._scaler, self._loaded = None, state


class _OwnGradients:
    """For the scaler, an optimizer with this rank's gradients, and one more that shows an overflow on any rank.

    So all ranks keep one scale.
    """

    def __init__(self, parameters: list[Tensor], is_finite: bool) -> None:
        sign = torch.full((), 0.0 if is_finite else math.inf, device=parameters[0].device)
        gradients = [sign, *(local(gradient.detach()) for gradient in gradients_of(parameters))]
        holders = [gradient.detach() for gradient in gradients]
        for holder, gradient in zip(holders, gradients, strict=True):
            holder.grad = gradient
        self.param_groups = [{"params": holders}]


def _refuse_unscaled(parameters: list[Tensor]) -> None:
    """Scaling the step's own backward pass would also scale what the step reads of its gradients."""
    if any(bool(local(g.to_dense()).any()) for g in gradients_of(parameters)):
        raise PipeError(
            "The step calls backward() itself. Under float16 those gradients miss the loss scaling, and small ones "
            "would be lost. Use Autocast(torch.bfloat16), which needs no scaling, or return the sum of all terms. If "
            "the call is only for the gradient of an input, use torch.autograd.grad."
        )

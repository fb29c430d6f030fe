"""Scaling the loss, so that float16 gradients do not vanish."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm
from torch.optim import Optimizer

from ...support.modules import parameters_of
from ...support.tensors import is_sharded


def gradients_of(parameters: list[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def gradient_norm(parameters: list[Tensor], order: float = 2.0) -> Tensor:
    """The norm of all gradients together, whether they are dense, sparse or sharded."""
    dense = [g.coalesce().values() if g.is_sparse else g for g in gradients_of(parameters)]
    norm: Any = get_total_norm(dense, order)
    return norm.full_tensor() if is_sharded(norm) else norm  # type: ignore[no-any-return]


class Scaling:
    """The gradient scaler of one ``Optimize``. It is made when first needed: by then the device is known."""

    def __init__(self) -> None:
        self.options: dict[str, Any] | None = None  # None if there is to be no scaler
        self._scaler: Any = None
        self._loaded: dict[str, Any] | None = None

    def _on(self, device: torch.device) -> Any:
        if self._scaler is None:
            self._scaler = torch.amp.GradScaler(device.type, **self.options or {})  # type: ignore[attr-defined]
            if self._loaded:
                self._scaler.load_state_dict(self._loaded)
        return self._scaler

    def scale(self, loss: Tensor, device: torch.device) -> Tensor:
        return self._on(device).scale(loss)  # type: ignore[no-any-return]

    def unscale(self, optimizers: list[Optimizer]) -> bool:
        """Returns whether the gradients are finite. If not, no optimizer may step, as they shared the loss."""
        parameters = parameters_of(optimizers)
        device = parameters[0].device
        self.scale(torch.zeros((), device=device), device)  # An idle rank has not yet started the scaler.
        for optimizer in optimizers:
            self._scaler.unscale_(optimizer)
        return bool(gradient_norm(parameters, float("inf")).isfinite())

    def update(self) -> None:
        self._scaler.update()

    def save(self) -> dict[str, Any] | None:
        return self._scaler.state_dict() if self._scaler else self._loaded

    def load(self, state: dict[str, Any] | None) -> None:
        self._scaler, self._loaded = None, state

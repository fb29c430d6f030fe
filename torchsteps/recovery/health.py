"""Telling whether gradients and weights are sound, and keeping running statistics so."""

from typing import Any

import torch
from torch import Tensor, nn

from ..base import torch_private
from ..base.tensors import is_dense, local
from ..core.context.context import running
from ..core.piece.inventory import Inventory
from ..drivers.optimize.scaling import gradient_norm


class GradientCheck:
    """One kernel for all gradients, where they allow it. It waits for their device."""

    def __init__(self) -> None:
        self._flags: tuple[Tensor, Tensor] | None = None
        self._is_quick = torch_private.find_non_finite is not None

    def are_finite(self, parameters: list[Tensor]) -> bool:
        gradients = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
        if not gradients:
            return True
        if self._is_quick and (self._flags is not None or type(gradients[0]) is Tensor):
            try:
                if self._flags is None:
                    zero = torch.zeros((), dtype=torch.float32, device=gradients[0].device)
                    self._flags = zero, zero + 1
                torch_private.find_non_finite(gradients, *self._flags)
                if not self._flags[0].item():
                    return True
                self._flags = None
                return False
            except RuntimeError:  # They are sparse, complex, or on several devices.
                self._is_quick = False
        return bool(gradient_norm(parameters, float("inf")).isfinite())


def has_nan(tensors: list[Tensor]) -> bool:
    """On any rank."""
    own = [local(x.detach()) for x in tensors if is_dense(x) and (x.is_floating_point() or x.is_complex())]
    return any(running.run.ranks.gather(any(bool(x.isnan().any()) for x in own if x.element_size() > 1)))


class Statistics:
    """A copy of what BatchNorm and its kin had after the latest update, as a bad batch changes that at once."""

    def __init__(self) -> None:
        self.copies: list[Tensor] = []
        self._layers: list[nn.Module] = []

    def find(self, inventory: Inventory) -> None:
        parts = dict.fromkeys(part for module in inventory.modules.values() for part in module.modules())
        self._layers = [part for part in parts if vars(part).get("track_running_stats") is True]
        live = self._live()
        if [copy.shape for copy in self.copies] == [tensor.shape for tensor in live]:
            self.copies = [copy.to(tensor.device) for copy, tensor in zip(self.copies, live, strict=True)]
        else:
            self.copies = [tensor.clone() for tensor in live]

    def _live(self) -> list[Any]:
        found = [tensor for layer in self._layers for tensor in torch_private.buffers(layer).values()]
        return [tensor for tensor in found if type(tensor) is Tensor]

    def keep(self) -> None:
        if not self._layers:
            return
        if len(live := self._live()) == len(self.copies) and torch_private.lists is not None:
            torch_private.lists.copy_(self.copies, live)
        else:
            self.copies = [tensor.clone() for tensor in live]

    def put_back(self) -> None:
        if len(live := self._live()) == len(self.copies):
            for tensor, copy in zip(live, self.copies, strict=True):
                tensor.data.copy_(copy)

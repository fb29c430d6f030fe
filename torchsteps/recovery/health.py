"""Telling whether gradients and weights are sound, and keeping buffers so."""

from typing import Any

import torch
from torch import Tensor, nn

from ..base import torch_private
from ..base.tensors import is_dense, local
from ..core.context.context import running
from ..core.context.place import Level
from ..core.piece.inventory import Inventory
from ..drivers.optimize.scaling import gradient_norm

_LARGEST_BUFFER = 2**16  # A larger one is mostly a constant, and would be copied in every step.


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


class Buffers:
    """A copy of the small buffers from before an update's batches, which change them with no optimizer's help."""

    def __init__(self) -> None:
        self.copies: list[Tensor] = []
        self._places: list[tuple[nn.Module, str]] = []

    def find(self, inventory: Inventory) -> None:
        places = (
            x for x in running.run.places if x.scope.level is Level.STEP and x.scope.loop and x.scope.loop.updates
        )
        parts = [part for module in inventory.modules.values() for part in module.modules()]
        self._places = [
            (part, name)
            for part in dict.fromkeys([*parts, *(place.piece for place in places)])
            for name, buffer in torch_private.buffers(part).items()
            if name not in torch_private.unsaved_buffers(part)
            if type(buffer) is not Tensor or (is_dense(buffer) and buffer.numel() <= _LARGEST_BUFFER)
        ]
        if self._fit(live := self._live()):
            self.copies = [copy.to(tensor.device) for copy, tensor in zip(self.copies, live, strict=True)]
        else:
            self.copies = [tensor.clone() for tensor in live]

    def _live(self) -> list[Any]:
        found = [torch_private.buffers(part).get(name) for part, name in self._places]
        return [tensor.detach() if tensor.requires_grad else tensor for tensor in found if type(tensor) is Tensor]

    def _fit(self, live: list[Tensor]) -> bool:
        return [copy.shape for copy in self.copies] == [tensor.shape for tensor in live]

    def keep(self) -> None:
        if not self._places:
            return
        if self._fit(live := self._live()) and live and torch_private.lists is not None:
            torch_private.lists.copy_(self.copies, live)
        else:
            self.copies = [tensor.clone() for tensor in live]

    def put_back(self) -> None:
        if self._fit(live := self._live()):
            for tensor, copy in zip(live, self.copies, strict=True):
                tensor.data.copy_(copy)

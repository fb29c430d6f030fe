"""Telling whether gradients and weights are sound, and keeping buffers so."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...drivers.optimize.scaling import gradient_norm
from ...engine.context.context import running
from ...engine.context.place import Level
from ...engine.pieces.slot import slot_of
from ...support import torch_private
from ...support.modules import parameters_of
from ...support.tensors import is_dense, local

_FEW = 2**14
_LARGEST_BUFFER = 2**16  # A larger one is mostly a constant, and would be copied in every step.


class GradientCheck:
    """One kernel for all gradients, where they allow it. It waits for their device."""

    def __init__(self) -> None:
        self._flags: tuple[Tensor, Tensor] | None = None
        self._is_quick, self._sums = torch_private.find_non_finite is not None, False

    def are_finite(self, optimizers: Sequence[Any]) -> bool:
        small = []
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    if (gradient := parameter.grad) is not None:
                        # On the CPU a sum is quicker for a large one. If it is not finite, it may only have overflowed.
                        if not (self._sums and gradient.numel() > _FEW and math.isfinite(gradient.sum().item())):
                            small.append(gradient)
        if not small:
            return True
        if self._flags is None and self._is_quick:
            zero = torch.zeros((), dtype=torch.float32, device=small[0].device)
            self._flags, self._is_quick = (zero, zero + 1), type(small[0]) is Tensor
            parameters = parameters_of(optimizers)
            self._sums = self._is_quick and all(x.is_cpu and x.dtype is torch.float32 for x in parameters)
        if self._is_quick and self._flags is not None:
            try:
                torch_private.find_non_finite(small, *self._flags)
            except RuntimeError:  # They are sparse, complex, or on several devices.
                self._is_quick = self._sums = False
            else:
                if not self._flags[0].item():
                    return True
                self._flags = None
                return False
        return bool(gradient_norm(parameters_of(optimizers), float("inf")).isfinite())


def has_nan(tensors: list[Tensor]) -> bool:
    """On any rank."""
    own = [local(x.detach()) for x in tensors if is_dense(x) and (x.is_floating_point() or x.is_complex())]
    return any(running.run.ranks.gather(any(bool(x.isnan().any()) for x in own if x.element_size() > 1)))


class Buffers:
    """A copy of the small buffers from before an update's batches, which change them with no optimizer's help."""

    def __init__(self) -> None:
        self.copies: list[Tensor] = []
        self.places: list[tuple[nn.Module, str]] = []

    def find(self) -> None:
        stages = (x for x in running.run.places if x.scope.loop and x.scope.loop.updates)
        pieces = (x.piece for x in stages if x.scope.level is Level.STEP and not slot_of(x.piece).arranges)
        self.places = [
            (part, name)
            for part in dict.fromkeys(part for piece in pieces for part in piece.modules())
            for name, buffer in torch_private.buffers(part).items()
            if name not in torch_private.unsaved_buffers(part)
            if type(buffer) is not Tensor or (is_dense(buffer) and buffer.numel() <= _LARGEST_BUFFER)
        ]
        if self._fit(live := self._live()):
            self.copies = [copy.to(tensor.device) for copy, tensor in zip(self.copies, live, strict=True)]
        else:
            self.copies = [tensor.clone() for tensor in live]

    def _live(self) -> list[Any]:
        found = [torch_private.buffers(part).get(name) for part, name in self.places]
        return [tensor.detach() if tensor.requires_grad else tensor for tensor in found if type(tensor) is Tensor]

    def _fit(self, live: list[Tensor]) -> bool:
        return [copy.shape for copy in self.copies] == [tensor.shape for tensor in live]

    def keep(self) -> None:
        if self._fit(live := self._live()) and live and torch_private.lists is not None:
            torch_private.lists.copy_(self.copies, live)
        else:
            self.copies = [tensor.clone() for tensor in live]

    def put_back(self) -> None:
        if self._fit(live := self._live()):
            for tensor, copy in zip(live, self.copies, strict=True):
                tensor.data.copy_(copy)

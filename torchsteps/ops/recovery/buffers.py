"""Putting back the buffers that the batches of a left-out update have changed."""

from torch import Tensor, nn

from ...engine.context.context import running
from ...engine.context.place import Level
from ...engine.pieces.slot import role_of
from ...support import torch_private
from ...support.tensors import is_dense

_LARGEST = 2**16  # A larger buffer is mostly a constant, and would be copied in every step.


class BufferCopies:
    """A copy of the small buffers from before an update's batches, which change them with no optimizer's help."""

    def __init__(self, copies: list[Tensor]) -> None:
        self.copies = copies
        self.places: list[tuple[nn.Module, str]] = []

    def find(self) -> None:
        self.places = [
            (module, name)
            for module in _modules_of_training_steps()
            for name, buffer in torch_private.buffers(module).items()
            if name not in torch_private.unsaved_buffers(module)
            if type(buffer) is not Tensor or (is_dense(buffer) and buffer.numel() <= _LARGEST)
        ]
        if self._fit(live := self._live()):
            self.copies = [copy.to(tensor.device) for copy, tensor in zip(self.copies, live, strict=True)]
        else:
            self.copies = [tensor.clone() for tensor in live]

    def keep(self) -> None:
        if self._fit(live := self._live()) and live:
            torch_private.lists.copy_(self.copies, live)
        else:
            self.copies = [tensor.clone() for tensor in live]

    def put_back(self) -> None:
        if self._fit(live := self._live()):
            for tensor, copy in zip(live, self.copies, strict=True):
                tensor.data.copy_(copy)

    def covered(self) -> set[tuple[nn.Module, str]]:
        """The places that :meth:`put_back` reaches."""
        return set(self.places) if self._fit(self._live()) else set()

    def _live(self) -> list[Tensor]:
        found = [torch_private.buffers(module).get(name) for module, name in self.places]
        return [tensor.detach() if tensor.requires_grad else tensor for tensor in found if type(tensor) is Tensor]

    def _fit(self, live: list[Tensor]) -> bool:
        return [copy.shape for copy in self.copies] == [tensor.shape for tensor in live]


def _modules_of_training_steps() -> list[nn.Module]:
    modules: list[nn.Module] = []
    for place in running.run.places:
        scope = place.scope
        if scope.loop and scope.loop.updates and scope.level is Level.STEP and not role_of(place.piece).arranges:
            modules += place.piece.modules()
    return list(dict.fromkeys(modules))

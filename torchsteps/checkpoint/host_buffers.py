"""Copying tensors to host memory, in a form that ``torch.load(weights_only=True)`` reads."""

from typing import Any

import torch
from torch import Tensor

from ..support.errors import CheckpointError
from ..support.tensors import is_sharded, local


def loadable(tensor: Tensor) -> Tensor:
    """The tensor without its subclass. One that has no values of its own stays, if torch can load it safely."""
    kind = type(tensor)
    if kind is Tensor or is_sharded(tensor):
        return tensor
    if kind.__torch_dispatch__ is Tensor.__torch_dispatch__:
        return tensor.as_subclass(Tensor)
    if kind not in torch.serialization.get_safe_globals():
        raise CheckpointError(
            f"A tensor of the class {kind.__qualname__} cannot be saved, as loading it would have to run code. Give "
            "plain tensors in the state_dict, or allow the class with torch.serialization.add_safe_globals."
        )
    return tensor


class HostBuffers:
    """Copies tensors into buffers that the next save uses again, as fresh memory is slow to touch."""

    def __init__(self) -> None:
        self._spare: dict[Any, list[Tensor]] = {}
        self._used: list[Tensor] = []
        self._seen: dict[Any, tuple[Tensor, Tensor]] = {}
        self.origins: dict[int, str] = {}  # the devices of this save's tensors, by the id of the copy

    def copy(self, tensor: Tensor) -> Tensor:
        tensor = tensor.detach()
        if type(tensor) is not Tensor:
            tensor = loadable(local(tensor))
        if tensor.layout is torch.strided and not tensor.is_quantized and type(tensor) is Tensor:
            copy = self._copy_once(tensor)
        else:
            copy = tensor.to("cpu", copy=True)
        if not tensor.is_cpu:
            self.origins[id(copy)] = str(tensor.device)
        return copy

    def _copy_once(self, tensor: Tensor) -> Tensor:
        same = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        if same not in self._seen or tensor.is_conj() or tensor.is_neg():
            # The source is held, or its address could come again for another tensor.
            self._seen[same] = self._buffer_for(tensor).copy_(tensor), tensor
        return self._seen[same][0]

    def _buffer_for(self, tensor: Tensor) -> Tensor:
        strides = tensor.stride() if tensor.is_contiguous() else torch.empty_like(tensor, device="meta").stride()
        if spare := self._spare.get((tensor.shape, strides, tensor.dtype)):
            buffer = spare.pop()
        else:
            buffer = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device="cpu")
        self._used.append(buffer)
        return buffer

    def forget(self) -> None:
        """Tensors that were copied may now change."""
        self._seen = {}

    def done(self) -> None:
        """End a save. Its buffers are not used again before the next begins."""
        self._spare = {}
        for buffer in self._used:
            self._spare.setdefault((buffer.shape, buffer.stride(), buffer.dtype), []).append(buffer)
        self._used = []
        self._seen = {}
        self.origins = {}

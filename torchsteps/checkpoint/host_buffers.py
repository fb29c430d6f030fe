"""Copying tensors to host memory, in a form that ``torch.load(weights_only=True)`` reads."""

import collections
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..support import devices, randomness
from ..support.errors import CheckpointError
from ..support.tensors import is_dense, is_sharded, local
from ..support.transfers import laid_out_to_send, pinned_like

# The system cannot page such memory out, and torch does not give it back. What is beyond this is copied with a wait.
MOST_PINNED_BYTES = 2**32
# A run on a device must not wait for the disk because of the few numbers that it has on the host.
LEAST_LENT_BYTES = 2**14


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


class _Form(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    is_pinned: bool


class HostBuffers:
    """Copies tensors into buffers that the next save uses again, as fresh memory is slow to touch.

    From a device they are copied into pinned memory, and the host waits once for them all. So the values of a copy may
    be read only after :meth:`wait`.
    """

    def __init__(self) -> None:
        self._spare: dict[_Form, list[Tensor]] = {}
        self._used: dict[_Form, list[Tensor]] = {}
        self._pinned_bytes = 0  # of those that are used
        self._sending: set[torch.device] = set()
        self._has_caught_up = False
        self._seen: dict[Any, tuple[Tensor, Tensor]] = {}
        self._offered = collections.Counter[tuple[torch.Size, torch.dtype]]()  # to lend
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

    def lend(self, tensor: Tensor) -> Tensor | None:
        """For every second tensor of a shape that is in host memory already, its own values in place of a copy.

        So the copies take at most half as much as those tensors, and the next save needs the same buffers.
        """
        own = local(tensor.detach())
        is_plain = type(own) is Tensor and is_dense(own) and not (own.is_conj() or own.is_neg())
        if not (is_plain and own.is_cpu and own.nbytes >= LEAST_LENT_BYTES):
            return None
        self._offered[own.shape, own.dtype] += 1
        if self._offered[own.shape, own.dtype] % 2 == 0:
            return None
        self._catch_up_for(own)
        return own

    def _copy_once(self, tensor: Tensor) -> Tensor:
        same = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        if same not in self._seen or tensor.is_conj() or tensor.is_neg():
            # The source is held, or its address could come again for another tensor.
            self._seen[same] = self._new_copy(tensor), tensor
        return self._seen[same][0]

    def _new_copy(self, tensor: Tensor) -> Tensor:
        strides = tensor.stride() if tensor.is_contiguous() else torch.empty_like(tensor, device="meta").stride()
        if tensor.is_cpu:
            self._catch_up_for(tensor)
        elif (pinned := self._pinned_buffer(tensor, strides)) is not None:
            self._sending.add(tensor.device)
            return pinned.copy_(laid_out_to_send(tensor, strides), non_blocking=True)
        return self._plain_buffer(tensor, strides).copy_(tensor)

    def _catch_up_for(self, tensor: Tensor) -> None:
        """A device may still be writing to pinned memory, as for an optimizer that keeps its state on the host."""
        if not self._has_caught_up and devices.started() and tensor.is_pinned():
            devices.synchronize(randomness.home.index)
            self._has_caught_up = True

    def _pinned_buffer(self, tensor: Tensor, strides: tuple[int, ...]) -> Tensor | None:
        size = 2 ** (tensor.nbytes - 1).bit_length()  # torch rounds it up.
        if self._pinned_bytes + size > MOST_PINNED_BYTES:
            return None
        form = _Form(tensor.shape, strides, tensor.dtype, is_pinned=True)
        spare = self._spare.get(form)
        buffer = spare.pop() if spare else pinned_like(tensor, tensor.device)
        if buffer is not None:
            self._pinned_bytes += size
            self._used.setdefault(form, []).append(buffer)
        return buffer

    def _plain_buffer(self, tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
        form = _Form(tensor.shape, strides, tensor.dtype, is_pinned=False)
        if spare := self._spare.get(form):
            buffer = spare.pop()
        else:
            buffer = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device="cpu")
        self._used.setdefault(form, []).append(buffer)
        return buffer

    def forget(self) -> None:
        """Tensors that were copied may now change."""
        self._seen = {}  # A device makes the copies before any change that it is given later.

    def wait(self) -> None:
        """Until all copies have arrived."""
        while self._sending:
            devices.mark(self._sending.pop()).synchronize()

    def done(self) -> None:
        """End a save. Its buffers are not used again before the next begins."""
        self.wait()
        self._spare = self._used
        self._used = {}
        self._pinned_bytes = 0
        self._has_caught_up = False
        self._seen = {}
        self._offered.clear()
        self.origins = {}

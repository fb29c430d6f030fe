"""Copies between the host and a device for which no batch waits."""

import collections
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from . import devices
from .containers import map_leaves

K = TypeVar("K")
_MOST_HELD_BYTES = 2**28


class _UnreadSources(threading.local):
    """Sources that the device may not have read yet."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.size = 0


_held = _UnreadSources()


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """``tensor.to(device)``. A copy to the host does block, or it could be read before it has arrived."""
    if device.type == "cpu" or not tensor.is_cpu or tensor.layout is not torch.strided:
        return tensor.to(device)
    if device.type != "meta" and not devices.stages_uploads(device):
        if _held.size > _MOST_HELD_BYTES:
            release_uploads()
        tensor = tensor.clone()  # Its owner may fill it again.
        _held.tensors.append(tensor)
        _held.size += tensor.nbytes + 1024
    return tensor.to(device, non_blocking=True)


def release_uploads() -> None:
    if _held.tensors:
        devices.synchronize()
        _held.tensors = []
        _held.size = 0


def mover(device: torch.device) -> Callable[[Any], Any]:
    """A function that moves a batch to ``device``."""

    def move(value: Any) -> Any:
        if isinstance(value, Tensor):
            return upload(value, device)
        if isinstance(value, PackedSequence):  # Its batch sizes stay on the host.
            parts = {
                name: x for name, x in zip(value._fields, value, strict=True) if x is not None and name != "batch_sizes"
            }
            return value._replace(**{name: upload(part, device) for name, part in parts.items()})
        return value.to(device) if callable(getattr(value, "to", None)) else value

    return lambda batch: map_leaves(move, batch)


def kept(tensor: Tensor) -> Tensor:
    """A step's output to hold on to. A device may use its memory again in the step's next call."""
    return tensor.detach() if tensor.is_cpu else tensor.detach().clone()


def is_remote(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_cpu


class Arrivals(Generic[K]):
    """Scalars on their way from a device, which come out in their order."""

    def __init__(self) -> None:
        self._queue: collections.deque[tuple[K, Any, Any]] = collections.deque()

    def __len__(self) -> int:
        return len(self._queue)

    def send(self, key: K, value: Any) -> None:
        """A value that is on the host already only takes its place in the row."""
        event = None
        if is_remote(value):
            device = value.device
            host = torch.empty((), dtype=value.dtype, device="cpu", pin_memory=_can_pin(device))
            value = host.copy_(value.detach(), non_blocking=True)
            event = torch.Event(device)  # type: ignore[attr-defined]
            event.record(torch.accelerator.current_stream(device))
        self._queue.append((key, value, event))

    def take(self, wait: bool = False) -> Iterator[tuple[K, Any]]:
        """Those that have arrived, or all."""
        while self._queue:
            key, value, event = self._queue[0]
            if event is not None and not event.query():
                if not wait:
                    return
                event.synchronize()
            self._queue.popleft()
            yield key, value.item() if event is not None else value


@functools.cache
def _can_pin(device: torch.device) -> bool:
    """On a device with streams, only a copy into pinned memory does not block."""
    try:
        return devices.stages_uploads(device) and torch.empty(1, device="cpu", pin_memory=True).is_cpu
    except RuntimeError:
        return False

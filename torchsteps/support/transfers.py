"""Copies between the host and a device for which no batch waits."""

import collections
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader, default_collate

from . import devices
from .containers import map_leaves
from .tensors import is_dense

K = TypeVar("K")
MOST_BYTES_UNDER_WAY = 2**29  # The host goes no further ahead of a device.
_GROUPS = 32  # into which those are divided, as an event for each upload would be slow
_LEAST_BYTES = 1024  # what a small tensor counts as


class _UploadGroup(NamedTuple):
    """Uploads that a device has read once the event has come."""

    event: Any
    size: int
    sources: list[Tensor]


class _Uploads:
    """Those that one device may not have read yet."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._holds_sources = not devices.has_streams(device)
        self._groups: collections.deque[_UploadGroup] = collections.deque()
        self._size = 0  # of those after the last group
        self._sources: list[Tensor] = []

    def make_room(self, size: int) -> None:
        """Wait, if the device is too far behind."""
        groups = self._groups
        while groups and groups[0].event.query():
            groups.popleft()
        while groups and sum(group.size for group in groups) + self._size + size > MOST_BYTES_UNDER_WAY:
            groups[0].event.synchronize()
            groups.popleft()

    def send(self, source: Tensor) -> Tensor:
        """``source`` must never change again."""
        result = source.to(self._device, non_blocking=True)
        self._size += max(source.nbytes, _LEAST_BYTES)
        if self._holds_sources:
            self._sources.append(source)
        if self._size >= MOST_BYTES_UNDER_WAY // _GROUPS:
            self._groups.append(_UploadGroup(devices.mark(self._device), self._size, self._sources))
            self._size, self._sources = 0, []
        return result

    def finish(self) -> None:
        if self._holds_sources:
            devices.synchronize(self._device.index)


class _UploadsOfThread(threading.local):
    def __init__(self) -> None:
        self.uploads: dict[torch.device, _Uploads] = {}


_own = _UploadsOfThread()


def upload(tensor: Tensor, device: torch.device, is_given_away: bool = False) -> Tensor:
    """``tensor.to(device)``, with no wait for the device on the way there.

    A device reads the source late, when its owner may have filled it again. So it gets a copy, unless the tensor is
    pinned and given away: nobody will write to it.
    """
    if device.type == "cpu" or not tensor.is_cpu or device.type == "meta" or not is_dense(tensor):
        return tensor.to(device)
    needs_copy = not (is_given_away and tensor.is_pinned() and not tensor.is_shared())
    if needs_copy and tensor.nbytes > MOST_BYTES_UNDER_WAY:
        return tensor.to(device)
    if device not in _own.uploads:
        _own.uploads[device] = _Uploads(device)
    uploads = _own.uploads[device]
    uploads.make_room(tensor.nbytes)
    return uploads.send(_copy_to_send(tensor, device) if needs_copy else tensor)


def _copy_to_send(tensor: Tensor, device: torch.device) -> Tensor:
    buffer = pinned_like(tensor, device) if type(tensor) is Tensor else None  # A subclass would be lost.
    return tensor.clone() if buffer is None else buffer.copy_(tensor)


def release_uploads() -> None:
    while _own.uploads:
        _, uploads = _own.uploads.popitem()
        uploads.finish()


def downloaded(tensors: Mapping[K, Tensor]) -> dict[K, Tensor]:
    """Copies in ordinary host memory. They come through pinned memory, with one wait for all that are under way."""
    copies: dict[K, Tensor] = {}
    on_the_way: dict[K, Tensor] = {}
    size = 0

    def receive() -> None:
        for device in {tensors[key].device for key in on_the_way}:
            devices.mark(device).synchronize()
        copies.update({key: buffer.clone() for key, buffer in on_the_way.items()})
        on_the_way.clear()

    for key, tensor in tensors.items():
        buffer = pinned_like(tensor, tensor.device) if _can_come_late(tensor) else None
        if buffer is None:
            copies[key] = tensor.to("cpu", copy=True)
            continue
        if size + tensor.nbytes > MOST_BYTES_UNDER_WAY:
            receive()
            size = 0
        on_the_way[key] = buffer.copy_(laid_out_to_send(tensor, buffer.stride()), non_blocking=True)
        size += tensor.nbytes
    receive()
    return {key: copies[key] for key in tensors}


def _can_come_late(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and is_dense(tensor) and tensor.nbytes <= MOST_BYTES_UNDER_WAY


def laid_out_to_send(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    """Otherwise torch would put its copy in order on the host, where that has not arrived."""
    return tensor.clone() if tensor.stride() != strides or tensor.is_conj() or tensor.is_neg() else tensor


def pinned_like(tensor: Tensor, device: torch.device) -> Tensor | None:
    """An empty tensor in pinned host memory, if the device has a use for that and there is any.

    On a device with streams, only a copy from or to such memory does not block.
    """
    if not devices.has_streams(device):
        return None
    try:
        return torch.empty_like(tensor, device="cpu", pin_memory=True)
    except RuntimeError:
        return None


def _gives_batches_away(data: Any) -> bool:
    """Whether each pinned tensor from this data is a new one, which nothing else holds.

    So it is with a loader that pins what its workers have sent, or what it has stacked itself. Any other code may have
    a pinned buffer of its own, which a loader hands on as it is.
    """
    if not isinstance(data, DataLoader) or type(data).__iter__ is not DataLoader.__iter__:
        return False
    stacks = data.batch_sampler is not None and data.collate_fn is default_collate
    return data.pin_memory and (data.num_workers > 0 or stacks)


def mover(device: torch.device, source: Callable[[], Any] | None = None) -> Callable[[Any], Any]:
    """A function that moves a batch to ``device``. ``source`` gives the data that the batch has come from."""
    move = _leaf_mover(device, is_given_away=False)
    if source is None or device.type == "cpu":
        return lambda batch: map_leaves(move, batch)
    take = _leaf_mover(device, is_given_away=True)
    return lambda batch: map_leaves(take if _gives_batches_away(source()) else move, batch)


def _leaf_mover(device: torch.device, is_given_away: bool) -> Callable[[Any], Any]:
    def move(value: Any) -> Any:
        if isinstance(value, Tensor):
            return upload(value, device, is_given_away)
        if isinstance(value, PackedSequence):  # Its batch sizes stay on the host.
            parts = {
                name: x for name, x in zip(value._fields, value, strict=True) if x is not None and name != "batch_sizes"
            }
            return value._replace(**{name: upload(part, device, is_given_away) for name, part in parts.items()})
        return value.to(device) if callable(getattr(value, "to", None)) else value

    return move


def kept(tensor: Tensor) -> Tensor:
    """A step's output to hold on to. A device may use its memory again in the step's next call."""
    return tensor.detach() if tensor.is_cpu else tensor.detach().clone()


def kept_inside(value: Any) -> Any:
    """:func:`kept` for each of the tensors in ``value`` that is on a device."""
    return map_leaves(lambda leaf: kept(leaf) if is_remote(leaf) else leaf, value)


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
            host = pinned_like(value, device)
            if host is None:
                host = torch.empty_like(value, device="cpu")
            value = host.copy_(value.detach(), non_blocking=True)
            event = devices.mark(device)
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

"""The stand-in's pinned memory. A backend in Python has no allocator, so this notes which addresses count as pinned."""

import threading

import torch
from torch.multiprocessing.reductions import StorageWeakRef

totals = []  # how many bytes were pinned after each allocation
_blocks = {}  # by address: a reference that tells whether it is still in use, and its size
_lock = threading.RLock()  # A loader pins in a thread.
_empty_like = torch.empty_like


def _live_blocks():
    with _lock:
        for address, (storage, _) in list(_blocks.items()):
            if storage.expired():
                del _blocks[address]
        return [(address, size) for address, (_, size) in _blocks.items()]


def is_pinned(tensor):
    return tensor.is_cpu and any(start <= tensor.data_ptr() < start + size for start, size in _live_blocks())


def empty_like(tensor, *, pin_memory=False, **options):
    result = _empty_like(tensor, **options)
    if pin_memory:
        storage = result.untyped_storage()
        with _lock:
            _blocks[storage.data_ptr()] = StorageWeakRef(storage), storage.nbytes()
            totals.append(sum(size for _, size in _live_blocks()))
    return result


def pin_memory(tensor):
    return tensor if is_pinned(tensor) else empty_like(tensor, pin_memory=True).copy_(tensor)


def install():
    torch.empty_like = empty_like
    torch.Tensor.is_pinned = is_pinned
    torch.Tensor.pin_memory = pin_memory

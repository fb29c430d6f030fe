"""Telling whether two batches are the same, from a few of their bytes."""

import ctypes
import numbers
import zlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ..integrations.numpy import is_array
from ..state import kinds, packages
from ..support.containers import named_items
from ..support.tensors import checksum, is_dense, is_sharded, spread

_PARTS = 64
_ELEMENTS = 256
_PIECES, _PIECE_BYTES = 4, 1024
Sample = list[Any]  # numbers, text, and small copies of tensors, which are read only when the fingerprint is needed


def leaves_of(batch: Any) -> Iterator[Any]:
    """The first few tensors, arrays, numbers and texts in it."""
    pending = [batch]
    for value in pending:
        if isinstance(value, (Tensor, str, bytes, numbers.Number)) or is_array(value):
            yield value
        elif len(pending) < _PARTS:
            pending += _items_of(value)[:_PARTS]


def _items_of(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return value
    if (items := named_items(value)) is not None:
        return list(items.values())
    if packages.defines(type(value), "tobytes"):  # as an image of PIL has
        return [zlib.crc32(value.tobytes())]
    is_code = isinstance(value, nn.Module) or callable(value)
    return [] if is_code else list(kinds.attributes(value).values())


def sample_of(batch: Any) -> Sample:
    """It takes a few microseconds for each tensor, and does not wait for a device."""
    sample: Sample = []
    for leaf in leaves_of(batch):
        if isinstance(leaf, Tensor):
            if is_dense(leaf):
                sample += tuple(leaf.shape), _sample_of_tensor(leaf)
        elif is_array(leaf):
            some = leaf.flat[:: leaf.size // _ELEMENTS + 1]
            sample += leaf.shape, None if leaf.dtype.hasobject else zlib.crc32(some.tobytes())
        else:
            sample.append(leaf[:_PIECE_BYTES] if isinstance(leaf, (str, bytes)) else leaf)
    return sample


def _sample_of_tensor(tensor: Tensor) -> Any:
    if not (tensor.is_cpu and tensor.is_contiguous()) or is_sharded(tensor) or kinds.wraps_other_tensors(type(tensor)):
        return spread(tensor, _ELEMENTS)
    address, size = tensor.data_ptr(), tensor.nbytes
    if size <= _PIECES * _PIECE_BYTES:
        return zlib.crc32(ctypes.string_at(address, size))
    starts = (number * (size - _PIECE_BYTES) // (_PIECES - 1) for number in range(_PIECES))
    return zlib.crc32(b"".join(ctypes.string_at(address + start, _PIECE_BYTES) for start in starts))


def digest(sample: Sample) -> int:
    parts = [checksum(part) if isinstance(part, Tensor) else part for part in sample]
    return zlib.crc32(str(parts).encode(errors="replace"))


def fingerprint(batch: Any) -> int:
    return digest(sample_of(batch))


def whole_prints(batch: Any) -> list[int]:
    """One for each leaf, from all of a tensor's values, wherever it is."""
    return [checksum(x) if isinstance(x, Tensor) and is_dense(x) else fingerprint(x) for x in leaves_of(batch)]


class Fingerprints:
    """Those of a cycle's batches 1, 2, 4, 8 and so on."""

    def __init__(self, saved: dict[int, int] | None = None) -> None:
        self._saved = dict(saved or {})
        self._samples: dict[int, Sample] = {}

    def note(self, number: int, batch: Any) -> None:
        if not number & (number + 1):
            self._samples[number] = sample_of(batch)

    def differs(self, number: int, batch: Any) -> bool:
        return number in self._saved and fingerprint(batch) != self._saved[number]

    def state_dict(self) -> dict[int, int]:
        self._saved |= {number: digest(sample) for number, sample in self._samples.items()}
        self._samples = {}
        return dict(self._saved)

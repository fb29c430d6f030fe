"""Noticing that batches which are read again are not the ones that the run had."""

import itertools
import numbers
import zlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ..integrations.numpy import is_array
from ..support.containers import named_items
from ..support.errors import warn
from ..support.tensors import is_dense, raw_bytes, spread

_ELEMENTS, _PARTS = 64, 16


class Fingerprints:
    """Those of a cycle's batches 1, 2, 4, 8 and so on, each from a few elements of its first few parts."""

    def __init__(self, saved: dict[int, int] | None = None) -> None:
        self._prints: dict[int, Any] = dict(saved or {})
        self._has_warned = False

    def watch(self, iterator: Iterator[Any], number: int) -> Iterator[Any]:
        """``iterator``, which begins with batch ``number``."""

        def note(batch: Any) -> Any:
            nonlocal number
            if not number & (number + 1):
                self._prints[number] = _sample(batch)  # It is read at a save, so that no batch waits for a device.
            number += 1
            return batch

        return map(note, iterator)

    def compare(self, number: int, batch: Any, stage: str) -> None:
        if number in self._prints and not self._has_warned and _digest(_sample(batch)) != _digest(self._prints[number]):
            self._has_warned = True
            warn(
                f"The resume of stage {stage!r} may not be exact: batch {number + 1} of its data was read again to "
                "find the place, and is not the batch that the run had. If the model makes the data, as in a rollout, "
                "collect it in a stage of its own, into an object that a step holds. If the data has a random "
                "generator, seed it and keep it in an attribute. Or give the data a state_dict and a load_state_dict. "
                'For an endless stream of random batches, pass reread="never" to Iteration. '
                "If only the batches that were done differ, as when the run changes a sampler, all is well: "
                "`python -m torchsteps verify` can tell."
            )

    def expect_new(self, iterator: Iterator[Any], stage: str) -> Iterator[Any]:
        """``iterator``, which was started again, and is not to begin as it did the first time."""
        first, second = (_digest(self._prints.get(number, -1)) for number in (0, 1))
        for batch in itertools.islice(iterator, 1):
            if first != second and _digest(_sample(batch)) == first:
                warn(
                    f'Stage {stage!r} has reread="never", and after this resume its data has given its first batch '
                    "again, so the run repeats what it has seen. Let the stream draw from the global generators, or "
                    'from one that is made outside it; or leave reread="never" out.'
                )
            yield batch
        yield from iterator

    def state_dict(self) -> dict[int, int]:
        self._prints = {number: _digest(sample) for number, sample in self._prints.items()}
        return self._prints


def _sample(batch: Any) -> list[Any]:
    parts: list[Any] = []
    pending = [batch]
    for value in pending:
        if isinstance(value, Tensor):
            if is_dense(value):
                parts += [tuple(value.shape), spread(value, _ELEMENTS)]
        elif is_array(value):
            some = value.flat[:: value.size // _ELEMENTS + 1]
            parts += [value.shape, None if value.dtype.hasobject else some.tobytes()]
        elif isinstance(value, (str, bytes, numbers.Number)):
            parts.append(value[:256] if isinstance(value, (str, bytes)) else value)
        elif len(pending) < _PARTS:
            items = value if isinstance(value, (list, tuple)) else list((named_items(value) or {}).values())
            pending += items[:_PARTS]
    return parts


def _digest(sample: int | list[Any]) -> int:
    def content(part: Any) -> bytes:
        if not isinstance(part, Tensor):
            return str(part).encode(errors="replace")
        part = part.cpu().resolve_conj().contiguous()
        return bytes(raw_bytes(part)) if part.numel() else b""

    return sample if isinstance(sample, int) else zlib.crc32(b"".join(map(content, sample)))

"""Hugging Face's ``datasets``."""

import sys
from typing import Any

from torch.utils.data import DataLoader


def is_table(data: Any) -> bool:
    """Whether this is a map-style dataset. It can be iterated over, but that gives samples and not batches."""
    return hasattr(data, "column_names")


def stream_in(source: Any) -> Any:
    """The source, or its dataset, if that is a stream. Their ``state_dict`` leaves out the shuffle buffer."""
    dataset = source.dataset if isinstance(source, DataLoader) else source
    kind = getattr(sys.modules.get("datasets"), "IterableDataset", None)
    return dataset if isinstance(kind, type) and isinstance(dataset, kind) else None


def has_shuffle_buffer(stream: Any) -> bool:
    """A stream is a tree of iterables, one for each operation on it."""
    parts, seen = [stream], set()
    for part in parts:
        if id(part) in seen:
            continue
        seen.add(id(part))
        if isinstance(part, (list, tuple)):
            parts += part
        elif "BufferShuffled" in type(part).__name__:
            return True
        elif type(part).__module__ == type(stream).__module__:
            parts += getattr(part, "__dict__", {}).values()
    return False


def forget_place(stream: Any) -> None:
    """A stream that has loaded a place begins each later cycle there."""
    stream.load_state_dict({})

"""Hugging Face's ``datasets``."""

import sys
from collections.abc import Iterable
from typing import Any


def is_table(data: Any) -> bool:
    """Whether this is a map-style dataset. It can be iterated over, but that gives samples and not batches."""
    return hasattr(type(data), "column_names")


def is_dataset(data: Any) -> bool:
    return isinstance(data, getattr(sys.modules.get("datasets"), "Dataset", ()))


def stored_rows(dataset: Any, numbers: Iterable[int]) -> list[Any]:
    """As they are in its table, with no format or transform."""
    return [row for number in numbers for row in dataset.data.fast_slice(number, 1).to_pylist()]


def chosen_rows(data: Any) -> Any:
    """The numbers of the rows that a split or a selection has taken from its table, or None."""
    if not is_dataset(data):
        return None
    tables = (part for part in vars(data).values() if isinstance(part, sys.modules["datasets.table"].Table))
    return next((table.column(0).to_numpy() for table in tables if table is not data.data), None)


def is_stream(data: Any) -> bool:
    return isinstance(data, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def has_shuffle_buffer(stream: Any) -> bool:
    """Its ``state_dict`` leaves that out. A stream is a tree of iterables, one for each operation on it."""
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

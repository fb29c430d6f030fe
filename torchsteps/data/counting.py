"""How many samples a batch holds."""

import numbers
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader, default_collate

from ..state import walk
from ..support.keys import Layout
from ..support.tensors import named_items
from . import inspection
from .batches import Batches

_MOST_ITEMS, _MOST_DEPTH = 16, 6  # to look into
_SCALARS = (str, bytes, numbers.Number)
_WEAK, _PLAIN, _SURE = range(3)  # A list of names may be anything, and a batch of graphs knows its size.


class Part(NamedTuple):
    """What one part of a batch says."""

    lengths: tuple[int, ...]  # the likelier first
    trust: int = _PLAIN
    second: int | None = None  # a tensor's second dimension, which is the batch's if time comes first


def parts_of(value: Any, depth: int = 0) -> list[Part]:
    if value is None or isinstance(value, (*_SCALARS, nn.Module, type)) or depth > _MOST_DEPTH:
        return []
    if isinstance(value, (tuple, list)) and not isinstance(value, PackedSequence):
        return _parts_of_list(value, depth)
    if (own := _own_count(value)) is not None:
        return [own]
    items = named_items(value)
    if isinstance(shape := getattr(value, "shape", None), tuple) and (shape or items is None):
        return [Part((int(shape[0]),), _PLAIN, int(shape[1]) if shape[1:] else None)] if shape else []
    parts = _parts_of_fields((walk.attributes(value) if items is None else items).values(), depth)
    length = inspection.length_of(value) if items is None else None
    return parts if length is None else [*parts, Part((length,), _WEAK)]


def _own_count(value: Any) -> Part | None:
    """As packed and nested tensors give it, and the batches of torch_geometric, DGL and tensordict."""
    if isinstance(value, PackedSequence):
        return Part((int(value.batch_sizes[0]),), _SURE)
    if isinstance(value, (Tensor, dict)):
        return Part((value.size(0),), _SURE) if isinstance(value, Tensor) and value.is_nested else None
    is_graph = hasattr(type(value), "num_nodes")
    for name in ("num_graphs", "batch_size", "num_events"):
        size = getattr(value, name, None)
        if isinstance(size, tuple) and size:
            return Part((int(size[0]),), _SURE)
        # Any other object's batch_size may be the loader's, which a last batch does not reach.
        if isinstance(size, numbers.Integral) and (is_graph or name == "num_graphs"):
            return Part((int(size),), _SURE)
    if is_graph and hasattr(value, "to_data_list"):  # Its graphs are stacked.
        return Part(tuple(_agreed(parts_of(value.to_dict()))) or (1,))
    return Part((1,), _WEAK) if is_graph else None


def _parts_of_fields(fields: Any, depth: int) -> list[Part]:
    return [part for field in fields for part in parts_of(field, depth + 1)]


def _parts_of_list(items: Any, depth: int) -> list[Part]:
    """Items that are alike may be samples, or several crops of all samples."""
    if items and not are_alike(items):
        return _parts_of_fields(items, depth)
    inner = _trusted(_parts_of_fields(items[:_MOST_ITEMS], depth))
    if not inner or inner[0].trust == _WEAK:
        return [Part((len(items),), _WEAK)]
    if inner[0].trust == _SURE:
        return inner
    shared = _agreed(inner)[:1]
    return [Part((len(items), *shared) if _look_like_samples(items) else (*shared, len(items)))]


def are_alike(items: Any) -> bool:
    """Whether the items of a list could be samples."""
    return len({_form(item) for item in items[:_MOST_ITEMS]}) == 1 and not hasattr(items, "_fields")


def _form(item: Any) -> Any:
    if isinstance(item, _SCALARS):
        return isinstance(item, numbers.Number)
    if hasattr(item, "ndim"):
        return type(item), item.ndim, str(getattr(item, "dtype", None))
    if isinstance(item, (tuple, list)):
        return type(item), frozenset(map(_form, item[:_MOST_ITEMS]))
    return type(item), frozenset(item) if isinstance(item, dict) else None


def _look_like_samples(items: Any) -> bool:
    """Tensors do only if they are numbers, or could be images with one channel or three."""
    first = items[0]
    return not hasattr(first, "ndim") or not first.ndim or (first.ndim == 3 and first.shape[0] in (1, 3))


def _trusted(parts: list[Part]) -> list[Part]:
    """The parts to go by. An empty one says nothing beside others."""
    parts = [part for part in parts if any(part.lengths)] or parts
    best = max((part.trust for part in parts), default=_WEAK)
    return [part for part in parts if part.trust == best]


def _agreed(parts: list[Part]) -> list[int]:
    return [n for n in parts[0].lengths if all(n in part.lengths for part in parts)] if parts else []


class Counter:
    """Counts the batches of one stage, by the rules in the manual.

    Attributes:
        layout: What the batches have shown of how they are laid out. A later one may not show it.
        is_stacked: Whether torch's own collate makes the batches.
        rows_are_samples: Whether a batch that holds just one tensor needs no further look.
    """

    def __init__(self) -> None:
        self.layout: str | None = None
        self.rows_are_samples = self.is_stacked = False
        self._full = self._rest = 0

    def begin(self, source: Any) -> None:
        """Take what the loader knows."""
        sampler = source.batch_sampler if isinstance(source, DataLoader) else None
        self.is_stacked = isinstance(source, Batches) or (sampler is not None and source.collate_fn is default_collate)
        size = getattr(sampler, "batch_size", None)
        self._full = size if type(size) is int else 0
        samples = inspection.length_of(getattr(sampler, "sampler", None)) if self._full else None
        self._rest = samples % self._full if samples and not getattr(sampler, "drop_last", False) else 0
        self.rows_are_samples = self.is_stacked or not (self._full or self.layout)

    def count(self, batch: Any, is_last: bool | None) -> int:
        """``is_last`` is None if that is not known."""
        if self.is_stacked:
            return _stacked(batch)
        rows = None if self.layout or is_last else _rows_of_all(batch)
        if rows is not None and self._full in (0, rows):
            return rows
        if is_last is None:
            sizes = [size for size in (self._full, self._rest) if size]
        else:
            sizes = [self._rest if is_last and self._rest else self._full] if self._full else []
        is_list = isinstance(batch, (tuple, list)) and not isinstance(batch, PackedSequence)
        parts = _parts_of_fields(batch, 0) if is_list else parts_of(batch)
        if is_list and self._holds_samples(batch, _trusted(parts), sizes):
            return len(batch)
        if self.layout == Layout.TIME_FIRST and is_last and self._rest:
            return self._rest
        return self._count_parts(parts, sizes)

    def _holds_samples(self, batch: Any, parts: list[Part], sizes: list[int]) -> bool:
        if not parts or self.layout == Layout.SAMPLES:
            return True
        if not are_alike(batch):
            return False
        agreed = _agreed(parts)
        if sizes:
            return len(batch) in sizes and not set(sizes) & {*agreed, *(part.second for part in parts if not agreed)}
        first = batch[0]
        fields = first if isinstance(first, (tuple, list)) else (named_items(first) or {}).values()
        has_label = any(isinstance(field, numbers.Number) or getattr(field, "ndim", None) == 0 for field in fields)
        if parts[0].trust == _WEAK and not isinstance(first, (tuple, list)):
            self.layout = Layout.SAMPLES
        elif type(batch) is list and len(batch) > 2 and self.layout is None:
            are_images = isinstance(first, Tensor) and _look_like_samples(batch) and len({x.shape for x in batch}) > 1
            self.layout = Layout.SAMPLES if has_label or are_images or not agreed else Layout.FIELDS
        self.rows_are_samples &= self.layout != Layout.SAMPLES
        return self.layout == Layout.SAMPLES

    def _count_parts(self, every: list[Part], sizes: list[int]) -> int:
        parts = _trusted(every)
        if not parts:
            return 1
        agreed, seconds = _agreed(parts), dict.fromkeys(part.second for part in parts if part.second)
        across = [n for n in seconds if all(n == part.second or n in part.lengths for part in parts)]
        if across and self.layout == Layout.TIME_FIRST:
            return across[0]
        for size in sizes:
            if size in agreed:
                return size
        if sizes:
            is_time_first = sizes[0] == self._full and self._full in across
        else:
            is_time_first = bool(across) and not agreed and any(part.second is None for part in parts)
        if is_time_first:
            self.layout = Layout.TIME_FIRST
            return self._full or across[0]
        for size in sizes:
            if not agreed and (size in across or any(size in part.lengths for part in every)):
                return size
        candidates = agreed or [part.lengths[0] for part in parts]
        return max(candidates, key=lambda n: sum(n in part.lengths for part in every))


def _rows_of_all(batch: Any) -> int | None:
    """The usual tensors of one length, in few calls."""
    kind, rows = type(batch), None
    if not (kind is tuple or kind is dict or (kind is list and len(batch) < 3)):
        return None
    for item in batch.values() if kind is dict else batch:
        if type(item) is not Tensor or item.is_nested or not (shape := item.shape) or rows not in (None, shape[0]):
            return None
        rows = shape[0]
    return rows


def _stacked(batch: Any) -> int:
    """torch's own collate has made each part of the batch from all its samples."""
    while type(batch) is not Tensor:
        items = batch if isinstance(batch, (tuple, list)) else list((named_items(batch) or {}).values())
        if not items:
            return next((part.lengths[0] for part in parts_of(batch)), 1)
        if isinstance(items[0], _SCALARS):
            return len(items)
        batch = items[0] if type(items[0]) is Tensor else next(filter(parts_of, items), None)
    return batch.size(0) if batch.ndim else 1

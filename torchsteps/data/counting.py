"""How many samples a batch holds.

Each part of a batch proposes lengths. The count is the one that the loader expects, or else the one that they share.
"""

import numbers
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader, default_collate

from ..integrations import graph_batches
from ..integrations.tensordict import is_tensordict
from ..state import kinds
from ..support.containers import named_items
from . import inspection
from .batches import Batches

_MOST_ITEMS, _MOST_DEPTH = 16, 6  # to look into
_SCALARS = (str, bytes, numbers.Number)
_WEAK, _PLAIN, _SURE = range(3)  # A list of names may be anything, and a batch of graphs knows its size.
_SAMPLES, _FIELDS, _TIME_FIRST = "samples", "fields", "time first"  # layouts, as they are stored


class Part(NamedTuple):
    """What one part of a batch proposes."""

    lengths: tuple[int, ...]  # the likelier first
    trust: int = _PLAIN
    second: int | None = None  # a tensor's second dimension, which is the batch's if time comes first


class Proposals:
    """What some parts propose together.

    Attributes:
        trusted: The parts to go by. An empty one says nothing beside others.
        agreed: The lengths that all of those have.
    """

    def __init__(self, parts: list[Part]) -> None:
        self.every = parts
        filled = [part for part in parts if any(part.lengths)] or parts
        self.trust = max((part.trust for part in filled), default=_WEAK)
        self.trusted = [part for part in filled if part.trust == self.trust]
        self.agreed = [n for part in self.trusted[:1] for n in part.lengths if self._all_have(n)]

    def _all_have(self, length: int) -> bool:
        return all(length in part.lengths for part in self.trusted)

    def across(self) -> list[int]:
        """The lengths on which the parts agree if time comes first in some."""
        seconds = [part.second for part in self.trusted if part.second]
        return [n for n in seconds if all(n == part.second or n in part.lengths for part in self.trusted)]

    def votes(self, length: int) -> int:
        return sum(length in part.lengths for part in self.every)

    def likeliest(self) -> int:
        return max(self.agreed or [part.lengths[0] for part in self.trusted], key=self.votes, default=1)


def parts_of(value: Any, depth: int = 0) -> list[Part]:
    if value is None or isinstance(value, (*_SCALARS, nn.Module, type)) or depth > _MOST_DEPTH:
        return []
    if _is_list(value):
        return _parts_of_list(value, depth)
    if (stated := _stated_part(value)) is not None:
        return [stated]
    shape, items = getattr(value, "shape", None), named_items(value)
    if isinstance(shape, tuple) and shape:
        return [Part((int(shape[0]),), second=int(shape[1]) if len(shape) > 1 else None)]
    if items is not None:
        return _parts_of_fields(items.values(), depth)
    if isinstance(shape, tuple):
        return []
    parts, length = _parts_of_fields(kinds.attributes(value).values(), depth), inspection.length_of(value)
    return parts if length is None else [*parts, Part((length,), _WEAK)]


def _is_list(value: Any) -> bool:
    return isinstance(value, (tuple, list)) and not isinstance(value, PackedSequence)


def _stated_part(value: Any) -> Part | None:
    """For a part that knows how many samples it has."""
    if isinstance(value, Tensor):
        return Part((value.size(0),), _SURE) if value.is_nested else None
    if isinstance(value, dict):
        return None
    if isinstance(value, PackedSequence):
        return Part((int(value.batch_sizes[0]),), _SURE)
    if is_tensordict(value) and value.batch_size:
        return Part((value.batch_size[0],), _SURE)
    if (size := graph_batches.stated_size(value)) is not None:
        return Part((size,), _SURE)
    if not graph_batches.is_graph(value):
        return None
    if (tensors := graph_batches.stacked_tensors(value)) is not None:
        return Part(tuple(Proposals(parts_of(tensors)).agreed) or (1,))
    return Part((1,), _WEAK)


def _parts_of_fields(fields: Any, depth: int) -> list[Part]:
    return [part for field in fields for part in parts_of(field, depth + 1)]


def _parts_of_list(items: Any, depth: int) -> list[Part]:
    """Items that are alike may be samples, or several crops of all samples."""
    if items and not are_alike(items):
        return _parts_of_fields(items, depth)
    inner = Proposals(_parts_of_fields(items[:_MOST_ITEMS], depth))
    if inner.trust == _WEAK:
        return [Part((len(items),), _WEAK)]
    if inner.trust == _SURE:
        return inner.trusted
    shared = inner.agreed[:1]
    return [Part((len(items), *shared) if _looks_like_a_sample(items[0]) else (*shared, len(items)))]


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


def _looks_like_a_sample(item: Any) -> bool:
    """A tensor does only if it is a number, or could be an image with one channel or three."""
    dimensions = getattr(item, "ndim", 0)
    return not dimensions or (dimensions == 3 and item.shape[0] in (1, 3))


def _show_samples(items: list[Any]) -> bool:
    """Whether these are images of different sizes, or each has a number for a label."""
    first = items[0]
    if isinstance(first, Tensor):
        return _looks_like_a_sample(first) and len({item.shape for item in items}) > 1
    fields = first if isinstance(first, (tuple, list)) else (named_items(first) or {}).values()
    return any(isinstance(field, numbers.Number) or getattr(field, "ndim", None) == 0 for field in fields)


class SampleCounter:
    """Counts the batches of one stage, by the rules in the manual.

    Attributes:
        layout: What the batches have shown of how they are laid out. A later one may not show it.
        is_stacked: Whether torch's own collate makes the batches.
        rows_are_samples: Whether a batch that holds just one tensor needs no further look.
    """

    def __init__(self) -> None:
        self.layout: str | None = None
        self.rows_are_samples = self.is_stacked = False
        self._full = self._rest = 0  # the loader's sizes of a full batch and of a short last one, where known

    def begin(self, source: Any) -> None:
        """Take what the loader knows."""
        sampler = source.batch_sampler if isinstance(source, DataLoader) else None
        self.is_stacked = isinstance(source, Batches) or (sampler is not None and source.collate_fn is default_collate)
        size = getattr(sampler, "batch_size", None)
        self._full = size if type(size) is int else 0
        self._rest = 0
        if self._full and not getattr(sampler, "drop_last", False):
            self._rest = (inspection.length_of(getattr(sampler, "sampler", None)) or 0) % self._full
        self.rows_are_samples = self.is_stacked or not (self._full or self.layout)

    def count(self, batch: Any, is_last: bool | None) -> int:
        """``is_last`` is None if that is not known."""
        if self.is_stacked:
            return _stacked(batch)
        rows = None if self.layout or is_last else _rows_of_all(batch)
        if rows is not None and self._full in (0, rows):
            return rows
        sizes, is_list = self._expected_sizes(is_last), _is_list(batch)
        proposals = Proposals(_parts_of_fields(batch, 0) if is_list else parts_of(batch))
        if is_list and self._holds_samples(batch, proposals, sizes):
            return len(batch)
        if self.layout == _TIME_FIRST and is_last and self._rest:
            return self._rest
        return self._count_fields(proposals, sizes)

    def _expected_sizes(self, is_last: bool | None) -> list[int]:
        if is_last and self._rest:
            return [self._rest]
        sizes = [self._full, self._rest] if is_last is None else [self._full]
        return [size for size in sizes if size]

    def _holds_samples(self, batch: Any, proposals: Proposals, sizes: list[int]) -> bool:
        """Whether each item of this list is a sample, and not a field of all samples."""
        if not proposals.every or self.layout == _SAMPLES:
            return True
        if not are_alike(batch):
            return False
        if sizes:
            as_fields = proposals.agreed or [part.second for part in proposals.trusted if part.second]
            return len(batch) in sizes and set(sizes).isdisjoint(as_fields)
        self.layout = self._layout_of(batch, proposals)
        self.rows_are_samples &= self.layout != _SAMPLES
        return self.layout == _SAMPLES

    def _layout_of(self, items: Any, proposals: Proposals) -> str | None:
        """A tuple or a pair shows nothing, as it may well be inputs and targets."""
        if proposals.trust == _WEAK and not isinstance(items[0], (tuple, list)):
            return _SAMPLES
        if self.layout is None and type(items) is list and len(items) > 2:
            return _SAMPLES if _show_samples(items) or not proposals.agreed else _FIELDS
        return self.layout

    def _count_fields(self, proposals: Proposals, sizes: list[int]) -> int:
        agreed, across = proposals.agreed, proposals.across()
        if across and self.layout == _TIME_FIRST:
            return across[0]
        for size in sizes:
            if size in agreed:
                return size
        if across and self._shows_time_first(proposals, sizes):
            self.layout = _TIME_FIRST
            return self._full or across[0]
        for size in sizes:
            if not agreed and (size in across or proposals.votes(size)):
                return size
        return proposals.likeliest()

    def _shows_time_first(self, proposals: Proposals, sizes: list[int]) -> bool:
        if sizes:
            return self._full in sizes and self._full in proposals.across()
        return not proposals.agreed and any(part.second is None for part in proposals.trusted)


def _rows_of_all(batch: Any) -> int | None:
    """The usual tensors of one length, in few calls."""
    kind, rows = type(batch), None
    if not (kind is tuple or kind is dict or (kind is list and len(batch) < 3)):
        return None
    items = batch.values() if kind is dict else batch
    for item in items:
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

"""How many samples a batch holds, from all the evidence in it."""

import collections
import enum
import numbers
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader, default_collate

from ..base import search
from ..base.keys import Layout
from ..base.tensors import named_items
from . import inspection
from .batches import Batches

_MOST_ITEMS, _MOST_DEPTH = 16, 6  # to look into; a longer list has samples, and not fields
_SCALARS = (str, bytes, numbers.Number)


class Trust(enum.IntEnum):
    WEAK = 0  # a list of names or numbers beside tensors may be anything
    PLAIN = 1
    SURE = 2  # it says itself how many samples it has


class Part(NamedTuple):
    """What one part of a batch says."""

    counts: tuple[int, ...]  # the likelier first
    trust: Trust = Trust.PLAIN
    second: int | None = None  # a tensor's second dimension, which is the batch's if time comes first
    is_tokens: bool = False
    is_list: bool = False


class Count(NamedTuple):
    samples: int
    layout: str | None = None  # if it has taken evidence to see that
    rivals: tuple[int, ...] = ()  # what other parts say
    fields: int | None = None  # the length of a list that may hold samples, but was taken to hold fields


def parts_of(value: Any, depth: int = 0) -> list[Part]:
    if value is None or isinstance(value, (*_SCALARS, nn.Module, type)) or depth > _MOST_DEPTH:
        return []
    if isinstance(value, PackedSequence):
        return [Part((int(value.batch_sizes[0]),), Trust.SURE)]
    if isinstance(value, Tensor) and value.is_nested:
        return [Part((value.size(0),), Trust.SURE)]
    if isinstance(value, (tuple, list)):
        return _of_list(value, depth)
    if not isinstance(value, (Tensor, dict)) and (own := _own_count(value)) is not None:
        return [own]
    if isinstance(shape := getattr(value, "shape", None), tuple) and (shape or named_items(value) is None):
        is_tokens = len(shape) == 2 and "int" in str(getattr(value, "dtype", ""))
        return [Part((int(shape[0]),), Trust.PLAIN, int(shape[1]) if shape[1:] else None, is_tokens)] if shape else []
    items = named_items(value)
    parts = [
        part
        for item in (search.attributes(value) if items is None else items).values()
        for part in parts_of(item, depth + 1)
    ]
    own_sizes = (inspection.length_of(value) if items is None else None, getattr(value, "batch_size", None))
    return parts + [Part((size,), Trust.WEAK) for size in own_sizes if type(size) is int]


def _own_count(value: Any) -> Part | None:
    """As the batches of torch_geometric, DGL and tensordict give it."""
    is_graph = _is_graph(value)
    for name in ("num_graphs", "batch_size", "num_events"):
        size = getattr(value, name, None)
        if isinstance(size, tuple) and size:
            return Part((int(size[0]),), Trust.SURE)
        # Any other object's batch_size may be the loader's, which a last batch does not reach.
        if isinstance(size, numbers.Integral) and (is_graph or name == "num_graphs"):
            return Part((int(size),), Trust.SURE)
    if is_graph and "Batch" in type(value).__name__ and hasattr(value, "to_dict"):  # of graphs that are stacked
        return Part(tuple(_agreed(_trusted(parts_of(value.to_dict())))) or (1,))
    return Part((1,), Trust.WEAK) if is_graph else None


def _is_graph(value: Any) -> bool:
    return hasattr(type(value), "num_nodes")


def _of_list(items: Any, depth: int) -> list[Part]:
    if not items:
        return [Part((0,), Trust.WEAK)]
    if not are_alike(items):
        return [part for item in items for part in parts_of(item, depth + 1)]
    inner = _trusted([part for item in items[:_MOST_ITEMS] for part in parts_of(item, depth + 1)])
    trust = inner[0].trust if inner else Trust.WEAK
    shared = _agreed(inner)[:1] if len(items) <= _MOST_ITEMS else []
    if trust is Trust.SURE:
        return inner
    is_samples = trust is Trust.WEAK or not isinstance(items[0], Tensor) or _are_images(items)
    counts = (len(items), *shared) if is_samples else (*shared, len(items))
    return [Part(counts, trust, is_list=is_samples or not shared)]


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


def _are_images(items: Any) -> bool:
    shapes = {tuple(item.shape) for item in items[:_MOST_ITEMS]}
    return all(len(shape) == 3 and shape[0] in (1, 3) for shape in shapes) and len(shapes) > 1


def _trusted(parts: list[Part]) -> list[Part]:
    """The parts to go by. An empty one says nothing beside others."""
    parts = [part for part in parts if any(part.counts)] or parts
    return [part for part in parts if part.trust == max(other.trust for other in parts)]


def _agreed(parts: list[Part]) -> list[int]:
    return [n for n in parts[0].counts if all(n in part.counts for part in parts)] if parts else []


def count(batch: Any, expected: tuple[int, ...] = (), layout: str | None = None, is_full: bool = False) -> Count:
    """Count by the rules in the manual.

    Args:
        expected: The sizes that the loader's batches have, the likelier first.
        layout: What earlier batches have shown.
        is_full: Whether this is known not to be the loader's last batch.
    """
    is_list = isinstance(batch, (tuple, list))
    if is_list and all(isinstance(item, _SCALARS) for item in batch):
        return Count(len(batch))
    parts = [part for item in batch for part in parts_of(item, 1)] if is_list else parts_of(batch)
    found = _of_parts(parts, expected, layout, is_full)
    if is_list and len(batch) == 2 and len(parts) == 1 and not expected and getattr(batch[1], "ndim", None) == 0:
        return found._replace(rivals=(1,))  # It may be one sample and its label.
    if not is_list or not are_alike(batch):
        return found
    size = next((n for n in expected if n in (len(batch), None if found.rivals else found.samples)), None)
    if size is not None:
        return Count(size, Layout.SAMPLES if size != found.samples else found.layout)
    if layout == Layout.SAMPLES or len(batch) > _MOST_ITEMS or _holds_samples(batch, parts, found):
        return Count(len(batch), Layout.SAMPLES)
    return found._replace(fields=len(batch))


def _holds_samples(batch: Any, parts: list[Part], found: Count) -> bool:
    first = batch[0]
    if not parts or (_is_graph(first) and parts[0].trust is Trust.WEAK):
        return True
    if type(batch) is not list or len(batch) < 3:
        return False
    inner = (
        first
        if isinstance(first, (tuple, list))
        else ()
        if isinstance(first, Tensor)
        else (named_items(first) or {}).values()
    )
    has_label = any(isinstance(item, numbers.Number) or getattr(item, "ndim", None) == 0 for item in inner)
    is_ragged = not _agreed(_trusted(parts)) and found.layout is None
    return has_label or is_ragged or (isinstance(first, Tensor) and len(batch) > 3 and _are_images(batch))


def _of_parts(every: list[Part], expected: tuple[int, ...], layout: str | None, is_full: bool) -> Count:
    parts = _trusted(every)
    if not parts:
        return Count(1)
    agreed, seconds = _agreed(parts), dict.fromkeys(part.second for part in parts if part.second)
    across = [n for n in seconds if all(n == part.second or n in part.counts for part in parts)]
    for n in expected:
        if n in agreed:
            return Count(n)
        is_likely = is_full or not (agreed or parts[0].counts[0] in expected) or layout == Layout.TIME_FIRST
        if n in across and (is_likely or (len(parts) > 1 and agreed and agreed[0] > max(expected))):
            return Count(n, Layout.TIME_FIRST)
    if across and layout == Layout.TIME_FIRST:
        return Count(across[0], layout)
    if agreed:
        # Where several fit, as with three channels and three boxes, a list of samples or of names decides.
        return Count(max(agreed, key=lambda n: sum(part.counts[0] == n and part.is_list for part in every)))
    if across and (all(part.is_tokens for part in parts) or any(part.second is None for part in parts)):
        return Count(across[0], Layout.TIME_FIRST)
    return _of_dissent(parts, every, expected)


def _of_dissent(parts: list[Part], every: list[Part], expected: tuple[int, ...]) -> Count:
    said = [part.counts[0] for part in parts]
    for n in expected:
        if any(n in part.counts for part in every):
            return Count(n)
    # A mask may be made for broadcasting.
    votes = collections.Counter(x.counts[0] for x in parts if x.counts[0] != 1 or x.second is None or said[0] == 1)
    votes.update(part.counts[0] for part in every if part not in parts and part.counts[0] in votes)
    most, number = votes.most_common(1)[0]
    # A part that joins all samples' targets is longer than the batch, and a list of samples is never joined.
    is_backed = most <= min(votes.keys() - {1} or {1}) or any(part.is_list and part.counts[0] == most for part in every)
    if len(votes) == 1 or (2 * number > votes.total() and is_backed):
        return Count(most)
    return Count(said[0], rivals=tuple(said[1:]))


class Counter:
    """Counts the batches of one stage, and notices when a doubt matters.

    Attributes:
        layout: What the batches have shown of how they are laid out. A later one may not show it.
    """

    def __init__(self) -> None:
        self.layout: str | None = None
        self._first: Count | None = None
        self._full = self._rest = 0
        self._is_stacked = False

    def begin(self, source: Any) -> None:
        """Take what the loader knows."""
        is_loader = isinstance(source, DataLoader) and source.batch_sampler is not None
        self._is_stacked = isinstance(source, Batches) or (is_loader and source.collate_fn is default_collate)
        size = getattr(source.batch_sampler, "batch_size", None) if is_loader else None
        self._full = size if type(size) is int else 0
        samples = inspection.length_of(getattr(source.batch_sampler, "sampler", None)) if self._full else None
        is_dropped = not samples or getattr(source.batch_sampler, "drop_last", False)
        self._rest = 0 if is_dropped or samples is None else samples % self._full

    def count(self, batch: Any, is_last: bool | None, doubt: Callable[[str], None]) -> int:
        """``is_last`` is None if that is not known. ``doubt`` gets words on why the count may be wrong."""
        if self._is_stacked:
            first = batch[0] if type(batch) is list and batch else batch
            if type(first) is Tensor and (shape := first.shape):
                return shape[0]
            return next((part.counts[-1] for part in _fields(batch)), 1)
        if type(batch) is Tensor and not self._full and self.layout is None and not batch.is_nested:
            return batch.shape[0] if batch.ndim else 1
        sizes = (
            (self._rest or self._full,) if is_last else (self._full,) if is_last is False else (self._full, self._rest)
        )
        found = self._plain(batch, is_last) or count(batch, tuple(filter(None, sizes)), self.layout, is_last is False)
        self.layout = found.layout or self.layout
        if found.samples:
            first = self._first = self._first or found
            if found is not first and (words := _doubt(first, found, self._full)):
                doubt(words)
        return found.samples

    def _plain(self, batch: Any, is_last: bool | None) -> Count | None:
        """The usual tensors of one length, in few calls."""
        kind = type(batch)
        if self.layout or not (kind is tuple or kind is dict or (kind is list and len(batch) < 4)):
            return None
        size, dimensions = None, set()
        for item in batch.values() if kind is dict else batch:
            if type(item) is not Tensor or item.is_nested or not (shape := item.shape) or size not in (None, shape[0]):
                return None
            size = shape[0]
            dimensions.add(len(shape))
        if size is None or (self._full and (size != self._full or is_last)):
            return None
        return Count(
            size, None, (), len(batch) if len(dimensions) == 1 and kind is not dict and not self._full else None
        )


def _fields(value: Any) -> list[Part]:
    """torch's own collate has made each part of the batch from all its samples."""
    items = value if isinstance(value, (tuple, list)) else (named_items(value) or {}).values()
    if isinstance(value, Tensor) or not items:
        return parts_of(value)
    if all(isinstance(item, _SCALARS) for item in items):
        return [Part((len(items),))]
    return next(filter(None, map(_fields, items)), [])


def _doubt(first: Count, now: Count, full: int) -> str | None:
    """A count that is wrong by the same factor in each batch changes no result."""
    if first.rivals or now.rivals:
        ratios = [{Fraction(n, found.samples) for n in found.rivals} - {1} for found in (first, now)]
        if ratios[0] != ratios[1]:
            found = now if now.rivals else first
            return f"its parts say {[found.samples, *found.rivals]}, and the first is taken"
    if now.layout is not None and first.layout is None and not (full and first.samples == full):
        what = "a list of samples" if now.layout == Layout.SAMPLES else "laid out with time first"
        return f"it is {what}, which earlier batches did not show"
    if first.layout == Layout.TIME_FIRST and now.layout is None and not full:
        return "its parts do not agree as those of earlier batches did, on their second dimension"
    if first.fields and now.fields and first.fields != now.fields:
        return (
            f"it is a list of {now.fields} items and an earlier one had {first.fields}, but it counts as {now.samples}"
        )
    return None

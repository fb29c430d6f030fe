"""Making one value of the outputs of many batches."""

import itertools
from typing import Any

import torch
from torch import Tensor

from ..data import counting
from ..integrations import numpy
from ..results.values import Args
from ..support.containers import map_leaves, named_items, rebuild
from ..support.errors import PipeError, warn


def may_hold_samples(value: Any, samples: int) -> bool:
    """Whether some list or tuple in it is as long as the batch."""
    if isinstance(value, (tuple, list)):
        return len(value) == samples or any(may_hold_samples(item, samples) for item in value[:16])
    return any(may_hold_samples(item, samples) for item in (named_items(value) or {}).values())


def has_samples_second(value: Any, samples: int) -> bool:
    """Whether a tensor in it looks like ``(time, batch, features)``."""
    found: list[Any] = []
    map_leaves(found.append, value)
    shapes = (item.shape for item in found if isinstance(item, Tensor) and item.ndim > 2 and not item.is_nested)
    # Three may as well be the channels of some pictures.
    return samples > 1 and any(shape[1] == samples and shape[0] % samples and shape[1] != 3 for shape in shapes)


def join(parts: list[Any], sizes: list[int | None]) -> Any:
    """``sizes`` are the samples in each batch, where they may matter."""
    # Parts from before a resume are plain tuples and dicts, so the last one gives the type.
    last = parts[-1]
    if isinstance(last, Tensor):
        return _join_tensors(parts)
    if named_items(last) is not None:
        return _join_by_key(parts, sizes)
    if isinstance(last, (tuple, list)):
        if _hold_samples(parts, sizes):
            return list(itertools.chain(*parts))
        return rebuild(last, [join(list(column), sizes) for column in zip(*parts, strict=True)])
    if isinstance(last, Args):
        return join([(*part.args, *part.kwargs.values()) for part in parts], [None] * len(parts))
    if numpy.is_array(last):
        return numpy.concatenate(parts)
    if isinstance(last, (bool, int, float)):
        return torch.tensor(parts, dtype=torch.float64 if isinstance(last, float) else None)
    return None if last is None else parts


def _join_tensors(parts: list[Tensor]) -> Tensor:
    if len({part.shape[1:] for part in parts}) > 1:
        shapes = list(dict.fromkeys(tuple(part.shape) for part in parts))[:4]
        raise PipeError(
            f"Collect cannot join tensors whose shapes differ beyond the first dimension: {shapes}. "
            "Pad them in the step, or hand Collect lists, as from tensor.tolist()."
        )
    return torch.cat([torch.atleast_1d(part.to(parts[-1].device)) for part in parts])


def _join_by_key(parts: list[Any], sizes: list[int | None]) -> Any:
    rows = [{} if (row := named_items(part)) is None else dict(row.items()) for part in parts]
    if odd := [list(row) for row in rows if set(row) != set(rows[-1])]:
        raise PipeError(
            f"Collect cannot join outputs whose keys differ: {odd[0]} and {list(rows[-1])}. "
            "Give each key a Select and a Collect of its own."
        )
    return rebuild(parts[-1], {key: join([row[key] for row in rows], sizes) for key in rows[-1]})


def _hold_samples(parts: list[Any], sizes: list[int | None]) -> bool:
    """Whether each position of these lists holds a sample, and not a field of the whole batch."""
    last = parts[-1]
    if len(set(map(len, parts))) > 1 or _is_plain_list(last):
        return True
    size = len(last)
    if set(sizes) != {size} or not counting.are_alike(last):
        return False
    # The batch has as many samples as the list has items, so only the lengths of the items can tell.
    lengths = {part.lengths[0] for item in itertools.chain(*parts) for part in counting.parts_of(item)}
    looks_like_fields = not isinstance(last, list) and size <= 3
    if lengths - {size} or not (lengths or looks_like_fields):
        return True
    if len(parts) > 1 and size > 1 and not (lengths and looks_like_fields):
        warn(
            f"Collect cannot tell whether each of these {size} items is one of the batch's {size} samples, or a field "
            "of all of them, and joins them as fields. Return a dict for fields, or one tensor for the samples."
        )
    return False


def _is_plain_list(items: Any) -> bool:
    """Whether it is a list without tensors, or a tuple of texts."""
    if isinstance(items, list):
        return not any(isinstance(item, Tensor) for item in items)
    return all(isinstance(item, str) for item in items)

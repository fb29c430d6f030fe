"""Telling a list of samples from a list of batches."""

import itertools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..integrations.numpy import is_array

_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d


def are_samples(items: Sequence[Any], model: nn.Module) -> bool:
    """Whether the items show that they are no batches. A sample that is a sequence may look just like a batch."""
    if not items:
        return False
    first, last = _shapes(items[0]), _shapes(items[-1])
    if not first or first != last:  # Samples must stack, and a last batch is often shorter.
        return False
    inputs, *others = first
    if inputs is not None and _is_unbatched(inputs, model):
        return True
    if not others or len(items) == 1:
        return False
    if all(shape == () for shape in others):  # a label
        return True
    # Some parts of a batch have its size in common, if not always as their first dimension.
    sizes = [set(shape[:2]) for shape in first if shape is not None]
    return len(sizes) == len(first) and not any(a & b for a, b in itertools.combinations(sizes, 2))


def _shapes(item: Any) -> list[tuple[int, ...] | None]:
    """Those of the item's parts, with None for one that is no tensor, array, number or text."""
    parts = item.values() if isinstance(item, Mapping) else item if isinstance(item, (tuple, list)) else [item]
    return list(map(_shape, parts))


def _shape(part: Any) -> tuple[int, ...] | None:
    if (isinstance(part, Tensor) and not part.is_nested) or is_array(part):
        return tuple(part.shape)
    return () if isinstance(part, (numbers.Number, str)) else None


def _is_unbatched(shape: tuple[int, ...], model: nn.Module) -> bool:
    """Whether that is the shape of one sample for the model's first layer."""
    layer = next((part for part in model.modules() if next(part.parameters(recurse=False), None) is not None), None)
    if layer is None or any(map(is_lazy, layer.parameters())):
        return False
    if isinstance(layer, _CONVOLUTIONS):
        return len(shape) == len(layer.kernel_size) + 1 and shape[0] == layer.in_channels
    return isinstance(layer, nn.Linear) and shape == (layer.in_features,)

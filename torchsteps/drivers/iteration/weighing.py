"""How much each batch of a stage counts, where no loss says so."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...support.errors import PipeError
from ...support.scalars import to_python
from .position import Position


def weigher(given: Callable[[Any], Any] | None, position: Position) -> Callable[[Any], float]:
    """A function from a batch to its weight. It also tells the loop the samples."""
    position.loop.keeps_empty = given is None
    count = _counting(position)
    if given is None:
        return count

    def ask(batch: Any) -> float:
        count(batch)
        value = to_python(answer := given(batch))
        if not isinstance(value, (int, float)) or not 0 <= value < math.inf:
            raise PipeError(
                f"The weight of a batch must be one number of 0 or more, but weight(batch) gave {answer!r}."
            )
        return value

    return ask


def _counting(position: Position) -> Callable[[Any], int]:
    loop, cursor, counter = position.loop, position.cursor, position.counter

    def count(batch: Any) -> int:
        kind = type(batch)
        if kind is int or batch is None:
            loop.samples = 1
            return 1
        # The usual batches, in few calls: one tensor, or a list whose first tensor is sure to have a row a sample.
        is_wrapped = (kind is list or kind is tuple) and (counter.is_stacked or len(batch) == 1) and batch
        first = batch[0] if is_wrapped else batch
        if type(first) is Tensor and counter.rows_are_samples and not first.is_nested:
            shape = first.shape
            samples = shape[0] if shape else 1
        else:
            samples = counter.count(batch, None if cursor.last_of_data is None else cursor.taken == cursor.last_of_data)
        loop.samples = samples
        return samples  # type: ignore[no-any-return]

    return count

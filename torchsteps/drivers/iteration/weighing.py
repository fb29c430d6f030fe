"""How much each batch of a stage counts, where no loss says so."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...base.errors import PipeError
from ...base.tensors import to_python
from ...core.context.active_run import ActiveRun
from .position import Position


def weigher(given: Any, position: Position, run: ActiveRun) -> Callable[[Any], float]:
    """A function from a batch to its weight. It also tells the loop the samples."""
    loop, cursor, counter = position.loop, position.cursor, position.counter
    loop.keeps_empty, is_alone = given is None, run.ranks.size == 1

    def count(batch: Any) -> int:
        kind = type(batch)
        if kind is Tensor and counter.rows_are_samples:
            samples = batch.size(0) if batch.ndim else 1
        elif kind is int or batch is None:
            samples = 1
        else:
            samples = counter.count(batch, cursor.taken == cursor.length if is_alone and cursor.length else None)
        loop.samples = samples
        return samples  # type: ignore[no-any-return]

    def ask(batch: Any) -> float:
        count(batch)
        value = to_python(answer := given(batch))
        if not isinstance(value, (int, float)) or not 0 <= value < math.inf:
            raise PipeError(
                f"The weight of a batch must be one number of 0 or more, but weight(batch) gave {answer!r}."
            )
        return value

    return count if given is None else ask

"""How much each batch of a stage counts."""

import math
from collections.abc import Callable
from typing import Any

from ...base.errors import PipeError, warn
from ...base.tensors import to_python
from ...core.context.active_run import ActiveRun
from ...core.piece.slot import slot_of
from .position import Position


class LossShare:
    """Given as ``weight``, it leaves a batch its samples, and says how much its loss counts for each of them."""

    def __call__(self, batch: Any, samples: int) -> float:
        raise NotImplementedError


def weigher(given: Any, position: Position, run: ActiveRun) -> Callable[[Any], float]:
    """A function from a batch to its weight. It also tells the loop the samples, and the share of the loss."""
    loop, cursor, counter = position.loop, position.cursor, position.counter
    loop.keeps_empty, is_alone, has_warned = given is None or isinstance(given, LossShare), run.ranks.size == 1, False

    def doubt(words: str) -> None:
        nonlocal has_warned
        pieces = (place.piece for place in run.places if place.scope.loop is loop)
        matters = loop.trains or loop.loss is not None or any(slot_of(piece).weighs for piece in pieces)
        if loop.keeps_empty and matters and not has_warned:
            has_warned = True
            warn(
                f"In stage {loop.stage!r} it is not clear how many samples a batch holds: {words}. Means and "
                "accumulated gradients go by that number. Give Iteration or Trainer.fit a function for it: "
                "weight=lambda batch: len(part), with a part that has one entry for each sample."
            )

    def count(batch: Any) -> int:
        if batch is None or type(batch) is int:
            loop.samples = 1
            return 1
        is_last = cursor.taken == cursor.length if is_alone and cursor.length else None
        loop.samples = samples = counter.count(batch, is_last, doubt)
        return samples

    def share(batch: Any) -> float:
        loop.loss_share = given(batch, samples := count(batch))
        return samples

    def ask(batch: Any) -> float:
        count(batch)
        value = to_python(answer := given(batch))
        if not isinstance(value, (int, float)) or not 0 <= value < math.inf:
            raise PipeError(
                f"The weight of a batch must be one number of 0 or more, but weight(batch) gave {answer!r}."
            )
        return value

    return count if given is None else share if isinstance(given, LossShare) else ask

"""From the losses of a window's batches to the gradient of one update."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from torch import Tensor

from ...base.errors import PipeError
from ...base.hardware.transfers import kept
from ...base.tensors import is_sharded
from ...core.context.context import running
from ..gradient_sync import GradientSync
from .scaling import Scaling, gradients_of
from .strays import Strays
from .window import Window

Backward: TypeAlias = Callable[[Tensor], None]


class GradientAccumulator:
    """Weights each batch's loss, runs backward, and leaves the mean gradient on the parameters when a window is full.

    Its methods return the update's mean loss, or None if there is no update to make, and whether the batch counts.

    Args:
        unreached: The error message for a first backward pass that reaches none of the parameters.
    """

    def __init__(self, unreached: str) -> None:
        self.window = Window()
        self.scaling = Scaling()
        self.sync: GradientSync | None = None
        self.strays = Strays()
        self.last_turn = -1
        self._unreached: str | None = unreached

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "sync": None}

    def add(self, loss: Tensor | None, parameters: list[Tensor], size: int, backward: Backward) -> tuple[Any, bool]:
        """Give a batch its turn in a window of ``size``, which the end of the data cuts short."""
        loop, window = running.run.loop, self.window
        if window.turns == 0:
            window.size = size if loop.batches_left is None else min(size, loop.batches_left + 1)
        window.turns += 1
        self.last_turn = loop.batches_begun
        full = window.turns >= size or loop.batches_left == 0
        return self._take(loss, parameters, backward, size, full, skips=loss is None and not loop.idle)

    def divisor(self, size: int) -> float:
        """What :meth:`add` will divide the next batch's loss by, in one process; 0 if that batch does not count."""
        loop, window = running.run.loop, self.window
        weight = loop.weight * loop.loss_share
        if size == 1 or not weight:
            return 1 if weight else 0
        size = window.size if window.turns else size if loop.batches_left is None else min(size, loop.batches_left + 1)
        return size * (window.unit if window.losses.weight else weight) / weight

    def flush(self, parameters: list[Tensor], size: int, backward: Backward) -> tuple[Any, bool]:
        """End a window that is not yet full."""
        return self._take(None, parameters, backward, size, full=True, skips=False)

    def _take(
        self, loss: Tensor | None, parameters: list[Tensor], backward: Backward, size: int, full: bool, skips: bool
    ) -> tuple[Any, bool]:
        window, sync, loop = self.window, self.sync, running.run.loop
        weight = 0 if loss is None else loop.weight * loop.loss_share
        is_empty = loss is not None and not weight and loop.keeps_empty  # Opacus must still add its noise.
        if (stray := window.lend(parameters)) is not None and loss is not None:
            self.strays.found(stray)
        try:
            awaited = False  # the other ranks wait for this rank's backward pass
            if sync is None:
                if not window.losses.weight:
                    window.unit = weight
            else:
                window.unit = window.unit or max(running.context.gather(weight))
                awaited = any(map(is_sharded, parameters)) and (loss is not None or skips)
                if awaited and any(running.context.gather(skips)):
                    loss, weight, skips = None, 0, True
                if full:
                    total = window.losses.weight + weight
                    counts = (is_empty and loss is not None) or _counts(total, parameters)
                    sync.arm(parameters, total - window.expected, counts, skips and size == 1)
            if is_empty and loss is not None and size == 1 and sync is None:
                self._backward(loss, window.expected or 1, parameters, backward)
            elif loss is not None and (weight or awaited or is_empty):
                self._backward(loss, weight, parameters, backward)
                if weight:
                    loop.loss = value = kept(loss)
                    if full and window.turns == 1 and sync is None:
                        window.turns = 0
                        return value, True
                    # One batch on the CPU needs no buffer: its loss is about to be read for the other ranks.
                    window.losses.add(value.item() if sync and size == 1 and value.is_cpu else value, weight)
            if not full:
                window.keep(parameters)
                return None, not skips
            mean, skips = self._close(parameters, skips)
        except BaseException:
            window.discard(parameters)  # Its gradients are half made.
            raise
        if mean is None:
            window.discard(parameters)
        else:
            window.clear()
        return mean, not skips

    def _backward(self, loss: Tensor, weight: float, parameters: list[Tensor], backward: Backward) -> None:
        # Equal batches come to `loss / n`, as in the plain loop; the rest is put right when the window is full.
        if not weight:
            loss = loss * 0
        elif weight != self.window.expected and self.window.expected:
            loss = loss / (self.window.expected / weight)
        backward(loss if self.scaling.options is None else self.scaling.scale(loss, parameters[0].device))
        if self._unreached is not None:
            if not gradients_of(parameters):
                raise PipeError(self._unreached)
            self._unreached = None

    def _close(self, parameters: list[Tensor], skips: bool) -> tuple[Any, bool]:
        """Bring the gradients to the window's true weight. Returns its mean loss, and whether the batch is skipped."""
        expected, weight, total = self.window.expected, self.window.losses.weight, self.window.losses.total()
        if self.sync is None:
            counts = _counts(weight, parameters)
        else:
            outcome = self.sync.complete(total)
            counts = outcome.counted and not outcome.skipped
            weight = expected + outcome.surplus if counts else 0
            total, skips = outcome.loss, skips or outcome.skipped
        if weight <= 1e-6 * expected:  # The ranks' mean is rounded.
            return math.nan if counts else None, skips
        if weight != expected:
            for gradient in gradients_of(parameters):
                gradient.mul_(expected / weight)
        return total / weight, skips


def _counts(weight: float, parameters: list[Tensor]) -> bool:
    """Whether a window makes an update. Empty batches do, unless the user has given them no weight."""
    return weight > 0 or (running.run.loop.keeps_empty and bool(gradients_of(parameters)))

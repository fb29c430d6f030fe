"""From the losses of a window's batches to the gradient of one update."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ...engine.context.context import running
from ...support.errors import PipeError
from ...support.loss_counts import LossCount, Number
from ...support.loss_weights import STORED, Unit, is_empty, quotient
from ...support.tensors import is_sharded, local, to_python
from ...support.transfers import kept
from ..gradient_sync import GradientSync
from . import own_backward
from .scaling import Scaling, gradients_of
from .window import Plan, Window, divided

Backward: TypeAlias = Callable[[Tensor], None]
ALONE = Plan(1, None, 1)  # A batch that is an update by itself needs no weight.


class GradientAccumulator:
    """Weights each batch's loss, runs backward, and leaves the window's gradient on the parameters when it is full.

    That is the gradient of one batch made of them all. The methods return the loss of that batch, or None if there is
    no update to make, and whether this turn's batch counts.

    Args:
        unreached: The error message for a first backward pass that reaches none of the parameters.
    """

    def __init__(self, unreached: str) -> None:
        self.window = Window()
        self.scaling = Scaling()
        self.sync: GradientSync | None = None
        self.last_turn = -1
        self._unreached: str | None = unreached

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "sync": None}

    def add(
        self, loss: Tensor | None, count: LossCount | None, parameters: list[Tensor], size: int, backward: Backward
    ) -> tuple[Any, bool]:
        """Give a batch its turn in a window of ``size``, which the end of the data cuts short."""
        loop, window = running.run.loop, self.window
        self.last_turn = loop.batches_begun
        if self.scaling.options is not None and loss is not None:
            own_backward.refuse_unscaled(parameters)
        try:
            if size == 1 and self.sync is None and not window.turns:
                return self._take_alone(loss, count, parameters, backward), loss is not None
            if not window.turns:
                window.size = _size_of_next(size)
            window.turns += 1
            full = window.turns >= size or loop.batches_left == 0
            return self._take(loss, count, parameters, backward, size, full, skips=loss is None and not loop.idle)
        except BaseException:
            window.discard(parameters)  # Its gradients are half made.
            raise

    def plan(self, size: int) -> Plan | None:
        """What :meth:`add` will go by for the next batch in one process, or None if that cannot be told."""
        window, samples = self.window, running.run.loop.weight
        unit = window.unit if window.has_weight else None
        if not samples or (unit is not None and unit.kind == STORED):
            return None
        if window.turns:
            return Plan(window.size, unit, samples)
        return ALONE if size == 1 else Plan(_size_of_next(size), None, samples)

    def flush(self, parameters: list[Tensor], size: int, backward: Backward) -> tuple[Any, bool]:
        """End a window that is not yet full."""
        try:
            return self._take(None, None, parameters, backward, size, full=True, skips=False)
        except BaseException:
            self.window.discard(parameters)
            raise

    def _take_alone(
        self, loss: Tensor | None, count: LossCount | None, parameters: list[Tensor], backward: Backward
    ) -> Any:
        loop = running.run.loop
        if loss is None or not (loop.weight or loop.keeps_empty):
            self.window.discard(parameters)
            return None
        if self._unreached is None and self.scaling.options is None:
            backward(loss)
        else:
            self._backward(loss, parameters, backward)
        if loop.weight and not is_empty(count):
            loop.loss = value = kept(loss)
            return value
        return math.nan if gradients_of(parameters) else None  # Opacus must still add its noise.

    def _take(
        self,
        loss: Tensor | None,
        count: LossCount | None,
        parameters: list[Tensor],
        backward: Backward,
        size: int,
        full: bool,
        skips: bool,
    ) -> tuple[Any, bool]:
        window, sync, loop = self.window, self.sync, running.run.loop
        samples = 0 if loss is None or is_empty(count) else loop.weight
        self._choose_unit(count, samples)
        # The other ranks wait for this rank's backward pass.
        is_awaited = sync is not None and any(map(is_sharded, parameters)) and (loss is not None or skips)
        if is_awaited and any(running.context.gather(skips)):
            loss, samples, skips = None, 0, True
        plan = Plan(window.size, window.unit, samples)
        weight, divisor = plan.weight(count), plan.divisor(count)
        if is_awaited and loss is not None and any(p.grad is not None for p in parameters if is_sharded(p)):
            own_backward.refuse_unequal_shards(weight)
        is_kept_empty = loss is not None and not samples and loop.keeps_empty
        window.lend(parameters, divisor if samples or is_kept_empty else None)
        if sync is not None and full:
            counts = bool(samples) or is_kept_empty or self._makes_update(parameters)
            sync.arm(parameters, window.losses.weight + weight - window.expected, counts, skips and size == 1)
        if loss is not None and (samples or is_kept_empty or is_awaited):
            self._backward(divided(loss, divisor), parameters, backward)
        if loss is not None and samples:
            loop.loss = value = kept(loss)
            # One batch on the CPU needs no buffer: its loss is about to be read for the other ranks.
            window.losses.add(value.item() if sync and size == 1 and value.is_cpu else value, weight)
            window.has_weight = True
        if not full:
            window.keep(parameters)
            return None, not skips
        whole, skips = self._close(parameters, skips)
        if whole is None:
            window.discard(parameters)
        else:
            window.clear()
        return whole, not skips

    def _choose_unit(self, count: LossCount | None, samples: float) -> None:
        """One process takes it from each window's first batch. Ranks agree on one, and keep it to the data's end."""
        window = self.window
        if self.sync is None:
            earlier = window.unit if window.has_weight else None
            window.unit = Unit.after(earlier, count, samples) if samples else earlier
        elif window.unit is None or window.unit.kind == STORED:
            own = Unit.after(window.unit, count, samples) if samples else None
            units = [x._replace(first=to_python(x.first)) for x in running.context.gather(own) if x is not None]
            window.unit = max(units, key=lambda unit: (unit.first, unit.kind), default=window.unit)

    def _backward(self, loss: Tensor, parameters: list[Tensor], backward: Backward) -> None:
        backward(loss if self.scaling.options is None else self.scaling.scale(loss, parameters[0].device))
        if self._unreached is not None:
            if not gradients_of(parameters):
                raise PipeError(self._unreached)
            self._unreached = None

    def _makes_update(self, parameters: list[Tensor]) -> bool:
        """Empty batches do, unless the user has given them no weight."""
        return self.window.has_weight or (running.run.loop.keeps_empty and bool(gradients_of(parameters)))

    def _close(self, parameters: list[Tensor], skips: bool) -> tuple[Any, bool]:
        """Bring the gradients to the window's true weight. Returns its loss, and whether the batch is skipped."""
        window = self.window
        expected, weight, total = window.expected, window.losses.weight, window.losses.total()
        if self.sync is None:
            counts = self._makes_update(parameters)
        else:
            outcome = self.sync.complete(total)
            counts = outcome.counted and not outcome.skipped
            weight, total, skips = expected + outcome.surplus, outcome.loss, skips or outcome.skipped
        if not counts:
            return None, skips
        if window.is_summed:
            ranks = running.run.ranks.size  # They have averaged what is to be added.
            _multiply(parameters, ranks)
            return total * ranks, skips
        if isinstance(weight, Tensor):
            _multiply(parameters, torch.where(weight > 1e-6 * expected, quotient(expected, weight), 1))
        elif weight <= 1e-6 * expected:  # The ranks' mean is rounded.
            return math.nan, skips
        else:
            _multiply(parameters, expected / weight)
        return total / weight, skips


def _size_of_next(size: int) -> int:
    left = running.run.loop.batches_left
    return size if left is None else min(size, left + 1)


def _multiply(parameters: list[Tensor], factor: Number) -> None:
    if isinstance(factor, Tensor):
        for gradient in gradients_of(parameters):
            local(gradient).mul_(factor.to(gradient.device))
    elif factor != 1:
        for gradient in gradients_of(parameters):
            gradient.mul_(factor)

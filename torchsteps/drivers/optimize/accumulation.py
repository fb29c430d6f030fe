"""From the losses of a window's batches to the gradient of one update."""

import math
from typing import Any

import torch
from torch import Tensor

from ...engine.context.context import running
from ...ranks.holders import Engine
from ...support.errors import PipeError
from ...support.loss_counts import LossCount, Number
from ...support.loss_weights import UNKNOWN, Unit, is_empty, quotient
from ...support.scalars import to_python
from ...support.tensors import local
from ...support.transfers import kept
from ..exchange.adding_up import settle_placements
from ..exchange.gradient_sync import GradientSync, Outcome
from . import own_backward
from .gradients import gradients_of
from .update import Backward
from .window import Plan, Window, divided

ALONE = Plan(1, None, 1)  # A batch that is an update by itself needs no weight.


class GradientAccumulator:
    """Weights each batch's loss, runs backward, and leaves the window's gradient on the parameters when it is full.

    That is the gradient of one batch made of them all. The loss of a window is that of this batch, or None if there is
    no update to make.

    Args:
        unreached: The error message for a first backward pass that reaches none of the parameters.
    """

    def __init__(self, unreached: str) -> None:
        self.window = Window()
        self.sync: GradientSync | None = None
        self.has_shards = False
        self.last_turn = -1
        self._unreached: str | None = unreached

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "sync": None}

    def add(
        self, loss: Tensor | None, count: LossCount | None, parameters: list[Tensor], size: int, backward: Backward
    ) -> tuple[Any, bool]:
        """Give a batch its turn in a window of ``size``. Returns the window's loss, and whether the batch counts."""
        loop, window = running.run.loop, self.window
        self.last_turn = loop.batches_begun
        try:
            if size == 1 and self.sync is None and not window.turns:
                return self._take_alone(loss, count, parameters, backward), loss is not None
            if not window.turns:
                window.size = _size_of_next(size)
            window.turns += 1
            full = window.turns >= size or loop.batches_left == 0
            skips = loss is None and not loop.idle
            if self.sync is None:
                return self._take(loss, count, parameters, backward, full), not skips
            return self._take_with_ranks(self.sync, loss, count, parameters, backward, size, full, skips)
        except BaseException:
            window.discard(parameters)  # Its gradients are half made.
            raise

    def plan(self, size: int) -> Plan | None:
        """What :meth:`add` will go by for the next batch in one process, or None if that cannot be told."""
        window, samples = self.window, running.run.loop.weight
        unit = window.unit if window.has_weight else None
        if not samples or (unit is not None and unit.kind == UNKNOWN):
            return None
        if window.turns:
            return Plan(window.size, unit, samples)
        return ALONE if size == 1 else Plan(_size_of_next(size), None, samples)

    def flush(self, parameters: list[Tensor], size: int, backward: Backward) -> Any:
        """End a window that is not yet full, and return its loss."""
        try:
            if self.sync is None:
                return self._take(None, None, parameters, backward, full=True)
            return self._take_with_ranks(self.sync, None, None, parameters, backward, size, full=True, skips=False)[0]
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
        if self._unreached is None and not self.has_shards:
            backward(loss)
        else:
            self._backward(loss, parameters, backward)
        if loop.weight and not is_empty(count):
            loop.loss = value = kept(loss)
            return value
        return math.nan if gradients_of(parameters) else None  # Opacus must still add its noise.

    def _take(
        self, loss: Tensor | None, count: LossCount | None, parameters: list[Tensor], backward: Backward, full: bool
    ) -> Any:
        """In one process, where the first batch of each window decides its unit."""
        window, loop = self.window, running.run.loop
        samples = 0 if loss is None or is_empty(count) else loop.weight
        earlier = window.unit if window.has_weight else None
        window.unit = Unit.after(earlier, count, samples) if samples else earlier
        if loss is not None and (samples or loop.keeps_empty):
            plan = Plan(window.size, window.unit, samples)
            divisor = plan.divisor(count)
            window.lend(parameters, divisor)
            self._backward(divided(loss, divisor), parameters, backward)
            if samples:
                loop.loss = value = kept(loss)
                window.losses.add(value, plan.weight(count))
                window.has_weight = True
        else:
            window.lend(parameters, None)
        if not full:
            window.keep(parameters)
            return None
        if not self._makes_update(parameters):
            window.discard(parameters)
            return None
        return self._close(parameters, window.losses.weight, window.losses.total())

    def _take_with_ranks(
        self,
        sync: GradientSync,
        loss: Tensor | None,
        count: LossCount | None,
        parameters: list[Tensor],
        backward: Backward,
        size: int,
        full: bool,
        skips: bool,
    ) -> tuple[Any, bool]:
        window, loop, holders = self.window, running.run.loop, running.run.holders
        count = _count_among_ranks(count)
        samples = 0 if loss is None or is_empty(count) else loop.weight
        plan = self._plan_with_ranks(count, samples, size)
        is_awaited = (loss is not None or skips) and holders.talks_in_backward
        if is_awaited and self._skip_together(skips, plan.weight(count), parameters):
            return self._pass_with_ranks(sync, parameters, size, full, skips=True)
        is_learned = bool(samples or loop.keeps_empty)
        if loss is None or not (is_learned or is_awaited):
            return self._pass_with_ranks(sync, parameters, size, full, skips)
        weight, divisor = plan.weight(count), plan.divisor(count)
        window.lend(parameters, divisor if is_learned else None)
        loss_to_learn = divided(loss, divisor)
        weight_before = window.losses.weight
        if samples:
            self._count_loss(loss, weight, is_due=size == 1)
        if full:
            surplus = weight_before + weight - window.expected
            counted = is_learned or self._makes_update(parameters)
            sync.arm(parameters, loss_to_learn, Outcome(surplus, counted, skipped=False, loss=window.losses.total()))
        self._backward(loss_to_learn, parameters, backward)
        return self._end_turn(sync, parameters, full, skips=False)

    def _plan_with_ranks(self, count: LossCount | None, samples: Any, size: int) -> Plan:
        window, batches_left = self.window, running.run.loop.batches_left
        if window.turns == 1 and batches_left is not None and batches_left < size:
            window.unit = None  # The last batches may be smaller. If they all are, none needs a weight.
        self._agree_on_unit(count, samples)
        return Plan(window.size, window.unit, samples)

    def _skip_together(self, skips: bool, weight: Number, parameters: list[Tensor]) -> bool:
        """Whether any rank of a sharded model skips its batch. If not, this takes in what their steps have averaged."""
        window, loop, holders = self.window, running.run.loop, running.run.holders
        mixed = [parameter for parameter in parameters if parameter.grad is not None and holders.is_mixed(parameter)]
        have_skipped, have_mixed = zip(*running.context.gather((skips, bool(mixed))), strict=True)
        loop.weighs_in_step = bool(loop.weighs_in_step) or (any(have_mixed) and not window.is_summed)
        if any(have_skipped):
            return True
        if any(have_mixed):
            are_weighed = loop.step_factor is not None and all(holders.of(x).engine is Engine.FSDP for x in mixed)
            mean = own_backward.mean_weight(weight, loop.step_factor if are_weighed else 1)
            window.take_in(mixed, quotient(1 if window.is_summed else window.expected, mean))
        return False

    def _pass_with_ranks(
        self, sync: GradientSync, parameters: list[Tensor], size: int, full: bool, skips: bool
    ) -> tuple[Any, bool]:
        """A turn in which this rank has nothing to learn from."""
        window = self.window
        window.lend(parameters, None)
        if full:
            surplus = window.losses.weight - window.expected
            own = Outcome(surplus, self._makes_update(parameters), skips and size == 1, window.losses.total())
            sync.arm(parameters, None, own)
        return self._end_turn(sync, parameters, full, skips)

    def _agree_on_unit(self, count: LossCount | None, samples: float) -> None:
        """The ranks keep it to the end of the data."""
        window = self.window
        if window.unit is None or window.unit.kind == UNKNOWN:
            own = Unit.after(window.unit, count, samples) if samples else None
            units = [x._replace(first=to_python(x.first)) for x in running.context.gather(own) if x is not None]
            window.unit = max(units, key=lambda unit: (unit.first, unit.kind), default=window.unit)

    def _count_loss(self, loss: Tensor, weight: Number, is_due: bool) -> None:
        running.run.loop.loss = value = kept(loss)
        # On the CPU it needs no buffer if it is about to be read for the other ranks.
        self.window.losses.add(value.item() if is_due and value.is_cpu else value, weight)
        self.window.has_weight = True

    def _end_turn(self, sync: GradientSync, parameters: list[Tensor], full: bool, skips: bool) -> tuple[Any, bool]:
        window = self.window
        if not full:
            window.keep(parameters)
            return None, not skips
        outcome = sync.complete()
        counts = not (skips or outcome.skipped)
        if outcome.skipped or not outcome.counted:
            window.discard(parameters)
            return None, counts
        return self._close(parameters, window.expected + outcome.surplus, outcome.loss), counts

    def _backward(self, loss: Tensor, parameters: list[Tensor], backward: Backward) -> None:
        if self.has_shards:
            loop = running.run.loop
            factor, loop.step_factor = loop.step_factor, None  # This loss has its weight.
            backward(loss)
            loop.step_factor = factor
            settle_placements(parameters)
        else:
            backward(loss)
        if self._unreached is not None:
            if not own_backward.has_reached(parameters):
                raise PipeError(self._unreached)
            self._unreached = None

    def _makes_update(self, parameters: list[Tensor]) -> bool:
        """Empty batches do, unless the user has given them no weight."""
        return self.window.has_weight or (running.run.loop.keeps_empty and bool(gradients_of(parameters)))

    def _close(self, parameters: list[Tensor], weight: Number, total: Any) -> Any:
        """Bring the gradients to the window's true weight, empty the window, and return its loss."""
        window = self.window
        expected = window.expected
        window.clear()
        if window.is_summed:
            _undo_averaging(parameters)
            return total * running.run.mesh.data.size
        if isinstance(weight, Tensor):
            _multiply(parameters, torch.where(weight > 1e-6 * expected, quotient(expected, weight), 1))
        elif weight <= 1e-6 * expected:  # The ranks' mean is rounded.
            return math.nan
        else:
            _multiply(parameters, expected / weight)
        return total / weight


def _size_of_next(size: int) -> int:
    left = running.run.loop.batches_left
    return size if left is None else min(size, left + 1)


def _undo_averaging(parameters: list[Tensor]) -> None:
    """The gradients of a summed loss are to be added up. A divisor that the script has given to FSDP stays."""
    run = running.run
    if not run.holders.has_divide_factor:
        _multiply(parameters, run.mesh.data.size)
        return
    for parameter in parameters:
        _multiply([parameter], run.holders.of(parameter).divisor)


def _multiply(parameters: list[Tensor], factor: Number) -> None:
    if isinstance(factor, Tensor):
        for gradient in gradients_of(parameters):
            local(gradient).mul_(factor.to(gradient.device))
    elif factor != 1:
        for gradient in gradients_of(parameters):
            gradient.mul_(factor)


def _count_among_ranks(count: LossCount | None) -> LossCount | None:
    """Where the data parallelism is all the script's, its DDP counts the ranks alike."""
    run = running.run
    return None if run.loop.is_split_by_script and run.holders.wrappers and not is_empty(count) else count

"""Ops that stop a run when time is up or the loss is lost."""

import datetime
import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..engine.context.context import running
from ..engine.pieces.piece import Op
from ..engine.pieces.slot import role
from ..results.value_parts import is_complex
from ..results.values import NOTHING, Named, Outputs, Record, loss_of, unread
from ..support.argument_checks import check_positive
from ..support.errors import PipeError
from ..support.scalars import as_scalar, is_scalar
from ..support.transfers import Arrivals, is_remote


@role(takes_16_bits=True)
class TimeLimit(Op):
    """Stops at the first batch boundary after this much time in one ``run()``. The next ``run()`` resumes.

    It can be placed anywhere in the pipe. The arguments add up; ``seconds`` may be a ``timedelta``.

    >>> run = train | ts.Epoch(None) | ts.TimeLimit(seconds=0.01)
    >>> run.run(verbose=False).stop_reason
    'TimeLimit: 0.01 seconds are up'
    """

    placement = "copied"

    def __init__(self, seconds: float | datetime.timedelta = 0, *, minutes: float = 0, hours: float = 0) -> None:
        super().__init__()
        if isinstance(seconds, datetime.timedelta):
            seconds = seconds.total_seconds()
        self.seconds = (
            check_positive("seconds", seconds, or_zero=True)
            + 60 * check_positive("minutes", minutes, or_zero=True)
            + 3600 * check_positive("hours", hours, or_zero=True)
        )
        if not self.seconds:
            raise PipeError("TimeLimit needs a time above 0, as in TimeLimit(hours=4).")
        self._begun = False

    def setup(self) -> None:
        self._begun = False

    def between_batches(self) -> None:
        if not self._begun:  # However short the limit, every run() makes some progress.
            self._begun = True
        elif self.context.elapsed >= self.seconds and not running.run.mode.is_check:
            self.context.stop(f"TimeLimit: {self.seconds:g} seconds are up")

    def extra_repr(self) -> str:
        return f"seconds={self.seconds:g}"


@role(takes_16_bits=True)
class StopOnNaN(Op):
    """Stops the run once a batch's loss, or a value in a record, is NaN or infinite.

    It can be placed anywhere. Between a step and its ``Optimize`` it also keeps the batch from the weights, but must
    wait for the device to do so. Elsewhere no batch waits, so on a GPU it sees each value, but may stop a few batches
    late.

    >>> broken = Learn(lambda logits, labels: logits.sum() * float("nan"))
    >>> stage = broken | ts.StopOnNaN() | ts.Optimize(optimizer) | ts.Iteration(model, loader)
    >>> stage.run(verbose=False).stop_reason
    "StopOnNaN: the loss of stage 'train' is nan at step 0"
    """

    placement = "copied"
    run_only = ("_pending",)
    _pending: Arrivals[tuple[str, int]] | None = None

    def setup(self) -> None:
        self._pending = Arrivals()

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Look at a record, or at the loss in an output."""
        value = args[0] if args else kwargs
        if isinstance(value, Outputs):
            self._check_losses(value)
        elif isinstance(value, (Record, Named)):
            self._check_values(unread(value) if isinstance(value, Record) else value)
        elif isinstance(loss := loss_of(value), Tensor) and loss.requires_grad and self.context.weight:
            number = float(loss.detach().sum())
            self._check(self._the_loss(), number)
            if not math.isfinite(number):
                return NOTHING
        return None

    def _check_losses(self, outputs: Outputs) -> None:
        if not self.context.weight:
            return
        for name, output in outputs.items():
            if is_scalar(loss := as_scalar(loss_of(output))):
                self._check(f"the loss of {name!r}", loss.detach() if isinstance(loss, Tensor) else loss)

    def _check_values(self, values: Mapping[str, Any]) -> None:
        for name, item in values.items():
            if is_scalar(item := as_scalar(item)):
                self._check(repr(name), item)
            elif is_complex(item):
                self._check(repr(name), abs(item))

    def between_batches(self) -> None:
        """Look at the loss of the latest batch."""
        loss = self.context.loss
        if loss is not None:
            self._check(self._the_loss(), loss)
        if self._pending:
            run = running.run
            self._read(wait=not run.loop.stage or run.loop.batches_left == 0 or run.stops.agreed is not None)

    def _the_loss(self) -> str:
        return f"the loss of stage {self.context.stage!r}"

    def _check(self, what: str, value: Any) -> None:
        if self._pending is not None and (self._pending or is_remote(value)):
            self._pending.send((what, self.context.step), value)
            self._read(wait=running.run.records.ends_epoch)
        else:
            self._judge(what, self.context.step, value)

    def _read(self, wait: bool) -> None:
        if self._pending:
            for (what, step), value in self._pending.take(wait):
                self._judge(what, step, value)

    def _judge(self, what: str, step: int, value: Any) -> None:
        if not math.isfinite(value):
            self.context.stop(f"StopOnNaN: {what} is {float(value)} at step {step}")

"""Ops that stop a run when time is up or the loss is lost."""

import datetime
import math
from typing import Any

import torch
from torch import Tensor

from ..base.errors import PipeError, check_positive
from ..base.tensors import as_scalar, is_scalar
from ..core.context.context import running
from ..core.piece.piece import Op
from ..core.results.values import NOTHING, Named, Outputs, Record, loss_of, unread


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
        parts = {"seconds": seconds.total_seconds() if isinstance(seconds, datetime.timedelta) else seconds}
        parts.update(minutes=minutes, hours=hours)
        amounts = [check_positive(name, value, or_zero=True) for name, value in parts.items()]
        self.seconds = amounts[0] + 60 * amounts[1] + 3600 * amounts[2]
        if not self.seconds:
            raise PipeError("TimeLimit needs a time above 0, as in TimeLimit(hours=4).")
        self._begun = False

    def setup(self) -> None:
        self._begun = False

    def between_batches(self) -> None:
        if not self._begun:  # However short the limit, every run() makes some progress.
            self._begun = True
        elif self.context.elapsed >= self.seconds and not running.run.dry:
            self.context.stop(f"TimeLimit: {self.seconds:g} seconds are up")

    def extra_repr(self) -> str:
        return f"seconds={self.seconds:g}"


class StopOnNaN(Op):
    """Stops the run once a batch's loss, or a value in a record, is NaN or infinite.

    It can be placed anywhere. Between a step and its ``Optimize`` it also keeps the batch from the weights, but must
    wait for the device to do so. Elsewhere it never waits, so on a GPU it may stop a few batches late.

    >>> broken = Learn(lambda logits, labels: logits.sum() * float("nan"))
    >>> stage = broken | ts.StopOnNaN() | ts.Optimize(optimizer) | ts.Iteration(model, loader)
    >>> stage.run(verbose=False).stop_reason
    "StopOnNaN: the loss of stage 'train' is nan at step 0"
    """

    placement = "copied"
    run_only = ("_pending",)
    _pending: tuple[str, Tensor, Any] | None = None

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Look at a record, or at the loss in an output."""
        value = args[0] if args else kwargs
        if isinstance(value, Outputs):
            for name, output in value.items() if self.context.weight else ():
                if is_scalar(loss := as_scalar(loss_of(output))):
                    self._check(f"the loss of {name!r}", loss.detach() if isinstance(loss, Tensor) else loss)
            return None
        if isinstance(value, (Record, Named)):
            for name, item in (unread(value) if isinstance(value, Record) else value).items():
                if is_scalar(item := as_scalar(item)):
                    self._check(repr(name), item)
            return None
        loss = loss_of(value)
        if isinstance(loss, Tensor) and loss.requires_grad and self.context.weight:
            number = float(loss.detach().sum())
            self._check(self._the_loss(), number)
            return None if math.isfinite(number) else NOTHING
        return None

    def between_batches(self) -> None:
        """Look at the loss of the latest batch."""
        loss = self.context.loss
        if loss is not None:
            self._check(self._the_loss(), loss)

    def _the_loss(self) -> str:
        return f"the loss of stage {self.context.stage!r}"

    def _check(self, what: str, value: Any) -> None:
        if isinstance(value, Tensor) and value.is_cuda and not running.run.records.ends_epoch:
            # One copy is on its way at a time, and is read once it has arrived.
            pending = self._pending
            if pending is not None and not pending[2].query():
                return
            copy, event = value.to("cpu", non_blocking=True), torch.cuda.Event()  # type: ignore[no-untyped-call]
            event.record(torch.cuda.current_stream(value.device))
            self._pending = what, copy, event
            if pending is None:
                return
            what, value = pending[:2]
        if not math.isfinite(value):
            self.context.stop(f"StopOnNaN: {what} is {float(value)} at step {self.context.step}")

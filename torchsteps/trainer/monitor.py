"""Watching a run live."""

from typing import Any, ClassVar

from ..engine.context.context import running
from ..engine.pieces.piece import Op
from ..engine.pieces.slot import ClassOnly, role
from ..results.report import Report
from ..results.values import Record


@role(only_observes=True)
class Monitor(Op):
    """The base class for watching a run as it goes. Override any of the four ``on_`` methods.

    It sees what the report will hold, only sooner, and changes nothing. Give it to a ``Trainer``, or put it after
    ``Epoch``. It is called on rank 0 only.

    >>> class Watch(ts.Monitor):
    ...     def on_record(self, record):
    ...         print("epoch", record.epoch, "is over at step", record.step)
    >>> report = (train | ts.Epoch(2) | Watch()).run(verbose=False)
    epoch 0 is over at step 4
    epoch 1 is over at step 8
    """

    placement: ClassVar[Any] = ClassOnly("shared")
    needs_records = True
    run_only = ("__seen",)
    __seen: int | None = None  # the latest step that it has been told of

    def on_start(self) -> None:
        """Called before the first batch of each ``run()``. After a resume, ``self.context.report()`` has the past."""

    def on_step(self, step: int, loss: float) -> None:
        """Called with each entry of ``report.state_loss_map``. If overridden, every step waits for its device."""

    def on_record(self, record: Record) -> None:
        """Called with the values that go into ``report.history``."""

    def on_end(self, report: Report) -> None:
        """Called when ``run()`` ends or is stopped, but not when it fails."""

    def between_batches(self) -> None:
        """Pass on the start of the run, and the steps."""
        context = self.context
        if self.__seen is None:
            if context.rank == 0 and not context.dry:
                self.__seen = context.step
                self.on_start()
        elif self.__seen != context.step and type(self).on_step is not Monitor.on_step:
            for step, loss in enumerate(running.run.state.history.losses_since(self.__seen), self.__seen + 1):
                self.on_step(step, loss)
            self.__seen = context.step

    def forward(self, record: Record) -> None:
        """Pass the record on."""
        if self.__seen is not None:
            self.between_batches()
            self.on_record(record)

    def teardown(self) -> None:
        """Pass on the end of the run."""
        if self.__seen is not None and self.context.error is None and type(self).on_end is not Monitor.on_end:
            self.on_end(self.context.report())

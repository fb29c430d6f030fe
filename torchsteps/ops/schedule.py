"""Stepping a scheduler by epochs or by a metric."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..drivers.optimize.scheduler_calls import after_epoch, needs_value, require_effect
from ..engine.context.context import running
from ..engine.pieces.piece import Op
from ..engine.pieces.slot import role
from ..engine.protocols import KeepsBest, StatedMode, StepsSchedulers, WatchesValue
from ..support.errors import PipeError, warn
from . import direction, watch


@role(same_on_ranks=("monitor",))
class Schedule(Op, WatchesValue, KeepsBest, StepsSchedulers):
    """Steps a scheduler once an epoch, or once for each new value of ``monitor``.

    For a step after every update, use ``Optimize(scheduler=...)``.

    Args:
        scheduler: A learning-rate scheduler. One whose ``step`` needs the epoch, as timm's do, gets the epochs done.
        monitor: The name whose value the scheduler takes, as ``ReduceLROnPlateau`` does. That one goes by its own
            ``mode``, as in a plain loop.

    >>> halve = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.5)
    >>> report = (train | ts.Epoch(2) | ts.Schedule(halve)).run(verbose=False)
    >>> halve.get_last_lr()
    [0.025]
    """

    placement = "copied"
    needs_records = True
    run_only = ("_has_compared",)
    _has_compared = False

    def __init__(self, scheduler: Any, monitor: str | None = None) -> None:
        super().__init__()
        if isinstance(scheduler, (type, Optimizer)) or not callable(getattr(scheduler, "step", None)):
            raise PipeError(
                f"Schedule needs an instance of a scheduler, such as StepLR(optimizer, 10), not {scheduler!r}."
            )
        name = type(scheduler).__name__
        if needs_value(scheduler) and monitor is None:
            raise PipeError(f'{name} needs a value to go by. Name it: Schedule(scheduler, "valid/loss").')
        self.scheduler = scheduler
        self.monitor = None if monitor is None else watch.check_name("monitor", monitor)

    def setup(self) -> None:
        require_effect(self.scheduler, by_epoch=True)
        if self.monitor is not None:
            watch.begin(self.monitor)

    def forward(self, record: Mapping[str, Any]) -> None:
        """Step the scheduler if this record calls for it."""
        if running.run.is_closing:  # A longer run has no record here.
            return
        ends_epoch = getattr(record, "ends_epoch", True)
        epochs = self.context.epoch + 1 if ends_epoch else self.context.epoch
        steps = self.context.step
        if self.monitor is None:
            if ends_epoch:
                after_epoch(self.scheduler, epochs, steps)
        elif (value := watch.read(self, self.monitor, record)) is not None:
            if not self._has_compared:
                self._compare_modes(self.monitor, record)
            after_epoch(self.scheduler, epochs, steps, value)

    def _plateau(self) -> ReduceLROnPlateau | None:
        scheduler = getattr(self.scheduler, "lr_scheduler", self.scheduler)  # as timm wraps it
        return scheduler if isinstance(scheduler, ReduceLROnPlateau) else None

    def _compare_modes(self, name: str, record: Mapping[str, Any]) -> None:
        """The scheduler is the script's, and a default mode cannot be told from one that was meant. So it stays."""
        self._has_compared = True
        plateau = self._plateau()
        if plateau is None or self.context.rank:
            return
        if (mode := direction.known_mode(name, record)) not in (None, plateau.mode):
            warn(
                f"{name!r} is better when it is {'higher' if mode == 'max' else 'lower'}, but "
                f"{type(self.scheduler).__name__} has mode={plateau.mode!r}, so it lowers the rate while the value "
                f"improves. Build it with mode={mode!r}."
            )

    def stated_mode(self) -> StatedMode:
        """:meta private:"""
        plateau = self._plateau()
        return StatedMode(self.monitor, None if plateau is None else plateau.mode, may_be_default=True)

    def forget_best(self) -> None:
        """:meta private:"""
        if (plateau := self._plateau()) is not None:
            plateau.best = plateau.mode_worse
            plateau.num_bad_epochs = 0

    def stepped_schedulers(self) -> Sequence[Any]:
        """:meta private:"""
        return [self.scheduler]

    def scheduler_steps(self) -> int:
        """:meta private:"""
        return self.context.epoch

    def teardown(self) -> None:
        """Raise if ``monitor`` never came."""
        if self.monitor is not None:
            watch.require_seen(self, self.monitor)

    def extra_repr(self) -> str:
        return type(self.scheduler).__name__ + (f", {self.monitor!r}" if self.monitor else "")

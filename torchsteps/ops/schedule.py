"""Stepping a scheduler by epochs or by a metric."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..base.errors import PipeError
from ..core.piece.piece import Op
from ..core.piece.slot import role
from . import watch


@role(same_on_ranks=("monitor",))
class Schedule(Op):
    """Steps a scheduler once an epoch, or once for each new value of ``monitor``.

    For a step after every update, use ``Optimize(scheduler=...)``.

    Args:
        scheduler: A learning-rate scheduler.
        monitor: The name whose value the scheduler takes, as ``ReduceLROnPlateau`` does.

    >>> halve = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.5)
    >>> report = (train | ts.Epoch(2) | ts.Schedule(halve)).run(verbose=False)
    >>> halve.get_last_lr()
    [0.025]
    """

    placement = "copied"
    needs_records = True

    def __init__(self, scheduler: Any, monitor: str | None = None) -> None:
        super().__init__()
        if isinstance(scheduler, (type, Optimizer)) or not callable(getattr(scheduler, "step", None)):
            raise PipeError(
                f"Schedule needs an instance of a scheduler, such as StepLR(optimizer, 10), not {scheduler!r}."
            )
        parameters = list(inspect.signature(scheduler.step).parameters.values())
        takes_value = bool(parameters) and parameters[0].default is parameters[0].empty
        name = type(scheduler).__name__
        if needs_value(scheduler) and monitor is None:
            raise PipeError(f'{name} needs a value to go by. Name it: Schedule(scheduler, "valid/loss").')
        self.scheduler, self._takes_value = scheduler, takes_value
        self.monitor = None if monitor is None else watch.check_name("monitor", monitor)

    def setup(self) -> None:
        if self.monitor is not None:
            watch.begin(self.monitor)

    def forward(self, record: Mapping[str, Any]) -> None:
        """Step the scheduler if this record calls for it."""
        if self.monitor is None:
            if getattr(record, "ends_epoch", True):
                self.scheduler.step()
        elif (value := watch.read(self, self.monitor, record)) is not None:
            self.scheduler.step(*([value] if self._takes_value else []))

    def forget_best(self) -> None:
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.best, self.scheduler.num_bad_epochs = self.scheduler.mode_worse, 0

    def teardown(self) -> None:
        """Raise if ``monitor`` never came."""
        if self.monitor is not None:
            watch.require_seen(self, self.monitor)

    def extra_repr(self) -> str:
        return type(self.scheduler).__name__ + (f", {self.monitor!r}" if self.monitor else "")


def needs_value(scheduler: Any) -> bool:
    """Whether its ``step`` has an argument with no default."""
    first = next(iter(inspect.signature(scheduler.step).parameters.values()), None)
    return (
        first is not None
        and first.default is first.empty
        and first.kind not in (first.VAR_POSITIONAL, first.VAR_KEYWORD)
    )

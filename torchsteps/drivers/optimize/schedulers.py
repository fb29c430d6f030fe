"""Schedulers that are built once the length of the run is known."""

import copy
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from ...engine.context.context import running
from ...engine.pieces.piece import Driver
from ...engine.pieces.slot import role_of
from ...support.argument_checks import as_builtin
from ...support.errors import PipeError, refusing, warn
from ..run_length import counting_repeats, total_steps, unknown_length
from . import scheduler_calls as calls


class PlannedState(NamedTuple):
    """A saved :class:`PlannedScheduler`."""

    total: int | None
    steps: int
    original: list[dict[str, Any]] | None
    scheduler: Any


class PlannedScheduler:
    """Builds its scheduler for the length of the run, and again, moved on to the same step, if that changes."""

    def __init__(self, factory: Callable[[Optimizer, int], Any], optimizer: Optimizer) -> None:
        self.factory, self.optimizer = factory, optimizer
        self.scheduler: Any = None
        self._total: int | None = None
        self._steps = 0
        self._original: list[dict[str, Any]] | None = None  # the settings before a scheduler changed them
        self._loaded: PlannedState | None = None  # until the scheduler is built

    def plan(self, total: int) -> None:
        if self._total != total or self.scheduler is None:
            self._total = total
            self._build()

    @property
    def total(self) -> int | None:
        return self._total

    @property
    def original(self) -> list[dict[str, Any]]:
        return self._original or self._settings()

    def step(self) -> None:
        if self._total is None:
            raise unknown_length("this Optimize was called outside a run", "Pipe it into an Iteration and call run()")
        # A window that the earlier end of an extended run cut short makes one more update than was planned.
        if self._steps < self._total:
            calls.after_update(self.scheduler, self._steps + 1)
        elif self._steps == self._total + 1 + self._total // 20 and running.context.rank == 0:
            warn(
                f"The schedule was planned for {self._total} updates, and the run makes more, all at its last rate. "
                "Pass a scheduler that is already built, with the true number of updates."
            )
        self._steps += 1

    def _settings(self) -> list[dict[str, Any]]:
        return [
            copy.deepcopy({k: v for k, v in group.items() if k != "params"}) for group in self.optimizer.param_groups
        ]

    def _set(self, settings: list[dict[str, Any]]) -> None:
        for group, values in zip(self.optimizer.param_groups, copy.deepcopy(settings), strict=False):
            for key in set(group) - set(values) - {"params"}:
                del group[key]
            group.update(values)

    def _build(self) -> None:
        current = self._settings()
        loaded, self._loaded = self._loaded, None
        self._original = self._original or current
        self._set(self._original)
        self.scheduler = calls.build(self.factory, self.optimizer, self._total)
        check_scheduler(self.scheduler, [self.optimizer])
        if loaded and loaded.total == self._total and hasattr(self.scheduler, "load_state_dict"):
            self.scheduler.load_state_dict(loaded.scheduler)
            self._set(current)
            return
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch takes this for stepping in the wrong order.
            for step in range(min(self._steps, self._total or 0)):
                calls.after_update(self.scheduler, step + 1)

    def state_dict(self) -> dict[str, Any]:
        if self._loaded:
            return self._loaded._asdict()
        state = self.scheduler.state_dict() if hasattr(self.scheduler, "state_dict") else None
        return PlannedState(self._total, self._steps, self._original, state)._asdict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = PlannedState(**state)
        self._steps = saved.steps
        self._original = saved.original or self._original
        self._loaded = None if saved.scheduler is None else saved
        if self._total is not None:
            self._build()


def as_schedulers(given: Any, optimizers: list[Optimizer]) -> list[Any]:
    given = as_builtin(given)
    if isinstance(given, type):
        raise PipeError(
            f"scheduler is the class {given.__name__}. Pass an instance, or a function such as "
            f"`lambda optimizer, total_steps: {given.__name__}(optimizer, ...)`."
        )
    if callable(given) and not hasattr(given, "step"):
        with refusing(f"{given!r} cannot build a scheduler", "Pass `lambda optimizer, total_steps: ...`"):
            needs_length = calls.length_argument(given) is not None
        if needs_length:
            return [PlannedScheduler(given, optimizer) for optimizer in optimizers]
        given = [calls.build(given, optimizer, None) for optimizer in optimizers]
    if given is None:
        return []
    schedulers = list(given) if isinstance(given, (list, tuple)) else [given]
    for scheduler in schedulers:
        check_scheduler(scheduler, optimizers)
    return schedulers


def prepare_schedulers(schedulers: list[Any], around: Sequence[nn.Module], accumulate: int, cleanup: ExitStack) -> None:
    """Build those that need the length of the run, for an ``Optimize`` inside the pieces ``around``."""
    planned = [scheduler for scheduler in schedulers if isinstance(scheduler, PlannedScheduler)]
    if planned:
        total = total_steps(around, accumulate)
        for scheduler in planned:
            scheduler.plan(total)
        for piece in around:
            if isinstance(piece, Driver) and not role_of(piece).makes:
                cleanup.enter_context(counting_repeats(piece))
    for scheduler in schedulers:
        built = scheduler.scheduler if isinstance(scheduler, PlannedScheduler) else scheduler
        calls.require_effect(built, by_epoch=False)


def scheduler_name(scheduler: Any) -> str:
    return calls.name_of(scheduler.factory if isinstance(scheduler, PlannedScheduler) else scheduler)


def check_scheduler(scheduler: Any, optimizers: Sequence[Optimizer]) -> None:
    if not callable(getattr(scheduler, "step", None)):
        raise PipeError(
            f"{scheduler!r} is no scheduler. scheduler= takes a scheduler, a list of them, or a function "
            "(optimizer, total_steps) that returns one."
        )
    calls.require_steppable(scheduler)
    own = getattr(scheduler, "optimizer", None)
    if own is not None and not any(own.param_groups is optimizer.param_groups for optimizer in optimizers):
        raise PipeError(
            "The scheduler belongs to another optimizer than this Optimize steps. Build it on the same one."
        )

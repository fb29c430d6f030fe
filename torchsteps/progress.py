"""Counters that say how far a loop has come. They are right at every moment, also after an error.

A tracker counts the phases of one kind of event. A progress holds two trackers: ``total`` for the whole run
and ``current`` for the pass that is under way, or the latest one.
"""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from .support.argument_checks import check_flag

__all__ = [
    "BatchProgress",
    "LoopProgress",
    "OptimizerProgress",
    "Progress",
    "ReadyCompletedProgress",
    "ReadyCompletedTracker",
    "Tracker",
]


class _Counts:
    __slots__ = ()

    def state_dict(self) -> dict[str, Any]:
        """The counts as plain data."""
        return dataclasses.asdict(self)  # type: ignore[call-overload,no-any-return]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take the counts from ``state``, in place."""
        for name, value in state.items():
            held = getattr(self, name, None)
            if isinstance(held, _Counts):
                held.load_state_dict(value)
            else:
                setattr(self, name, value)


class _Tracker(_Counts):
    def reset(self) -> None:
        """Set every count to what it starts with."""
        self.load_state_dict(vars(type(self)()))


@dataclass
class ReadyCompletedTracker(_Tracker):
    """Counts events that have no phases between being due and being done.

    >>> ts.progress.ReadyCompletedTracker(ready=3, completed=2)
    ReadyCompletedTracker(ready=3, completed=2)
    """

    ready: int = 0
    completed: int = 0


@dataclass
class Tracker(_Tracker):
    """Counts batches or passes.

    A batch is ``ready`` once it is loaded, ``started`` when it goes to the step, ``processed`` when the step
    and its optimizer are done, and ``completed`` when the ops after the iteration have seen its output.

    >>> train.run(verbose=False).progress["train"].batches.total
    Tracker(ready=4, started=4, processed=4, completed=4)
    """

    ready: int = 0
    started: int = 0
    processed: int = 0
    completed: int = 0


class _Pair(_Counts):
    total: Any
    current: Any

    def increment_ready(self) -> None:
        """Count one more as ready."""
        self.total.ready += 1
        self.current.ready += 1

    def increment_completed(self) -> None:
        """Count one more as completed."""
        self.total.completed += 1
        self.current.completed += 1


@dataclass
class ReadyCompletedProgress(_Pair):
    """How often something was due and done, in all and in this pass.

    >>> train.run(verbose=False).progress["train"].optimizers["optimizer"].step.total
    ReadyCompletedTracker(ready=4, completed=4)
    """

    total: ReadyCompletedTracker = field(default_factory=ReadyCompletedTracker)
    current: ReadyCompletedTracker = field(default_factory=ReadyCompletedTracker)


@dataclass
class Progress(_Pair):
    """How many batches or passes have reached each phase, in all and in this pass.

    >>> (train | ts.Epoch(3)).run(verbose=False).progress["train"].epochs.total.completed
    3
    """

    total: Tracker = field(default_factory=Tracker)
    current: Tracker = field(default_factory=Tracker)

    def increment_started(self) -> None:
        """Count one more as started."""
        self.total.started += 1
        self.current.started += 1

    def increment_processed(self) -> None:
        """Count one more as processed."""
        self.total.processed += 1
        self.current.processed += 1


@dataclass
class BatchProgress(Progress):
    """The batches of a loop. ``is_last_batch`` is true during the last batch of a pass whose length is known.

    >>> batches = (train | ts.Epoch(3)).run(verbose=False).progress["train"].batches
    >>> batches.total.completed, batches.current.completed, batches.is_last_batch
    (12, 4, True)
    """

    is_last_batch: bool = False

    def __post_init__(self) -> None:
        self.is_last_batch = check_flag("is_last_batch", self.is_last_batch)


@dataclass
class OptimizerProgress(_Counts):
    """The work of one optimizer. A step that a gradient scaler skips is ``ready`` and not ``completed``.

    >>> counts = train.run(verbose=False).progress["train"].optimizers["optimizer"]
    >>> counts.step.total.completed, counts.zero_grad.total.completed, counts.scheduler.total.completed
    (4, 4, 0)
    """

    step: ReadyCompletedProgress = field(default_factory=ReadyCompletedProgress)
    zero_grad: ReadyCompletedProgress = field(default_factory=ReadyCompletedProgress)
    scheduler: ReadyCompletedProgress = field(default_factory=ReadyCompletedProgress)


@dataclass
class LoopProgress(_Counts):
    """All the counts of one iteration. ``epochs`` counts its passes.

    ``optimizers`` is keyed by the name of the branch or attribute that holds the optimizer's driver, or by
    ``"optimizer"`` if there is none. Hand a subclass to ``Iteration(progress=...)`` to count in another way;
    the loop only writes to it.

    >>> progress = (train | ts.Epoch(3)).run(verbose=False).progress["train"]
    >>> progress.total_epochs_processed, progress.total_batches_processed, progress.batches_processed_this_epoch
    (3, 12, 4)
    """

    epochs: Progress = field(default_factory=Progress)
    batches: BatchProgress = field(default_factory=BatchProgress)
    optimizers: dict[str, OptimizerProgress] = field(default_factory=dict)

    @property
    def total_epochs_processed(self) -> int:
        """The passes whose batches have all been processed."""
        return self.epochs.total.processed

    @property
    def total_batches_processed(self) -> int:
        """The batches processed in all passes."""
        return self.batches.total.processed

    @property
    def batches_processed_this_epoch(self) -> int:
        """The batches processed in the current pass."""
        return self.batches.current.processed

    def begin_pass(self) -> None:
        """Start the ``current`` counts again, and count a pass as ready and started."""
        self.batches.is_last_batch = False
        self.batches.current.reset()
        self.epochs.current.reset()
        for counts in self.optimizers.values():
            for progress in (counts.step, counts.zero_grad, counts.scheduler):
                progress.current.reset()
        self.epochs.increment_ready()
        self.epochs.increment_started()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take the counts from ``state``, in place."""
        super().load_state_dict({name: value for name, value in state.items() if name != "optimizers"})
        for name, counts in state["optimizers"].items():
            self.optimizers.setdefault(name, OptimizerProgress()).load_state_dict(counts)

"""Judging each update before it is made."""

import collections
import logging
import math
from typing import Any, NamedTuple

from torch import Tensor

from ...drivers.optimize.optimize import Optimize
from ...drivers.optimize.update import Closure, Update
from ...engine.context.active_run import REACH
from ...engine.context.context import running
from . import health
from .buffers import BufferCopies

_RECENT, _FEWEST = 32, 8  # losses to judge a spike by
_SURGE = 100  # times the usual norm of the gradient


class RecoveryAction(NamedTuple):
    """An entry of ``report.recoveries``."""

    step: int
    stage: str
    batches: list[int]  # the first and the last
    action: str
    cause: str


class Surge(NamedTuple):
    """An update that was made from a gradient far above the usual. The next steps show whether it did harm."""

    name: str  # of its Optimize
    turn: int
    step: int  # the steps made before it
    largest_weight: float  # before it


class GuardState(NamedTuple):
    """A saved :class:`UpdateGuard`."""

    losses: dict[str, list[float]]
    rows: dict[str, tuple[int, int]]
    turns: list[int]
    settled: int
    buffers: list[Tensor]
    norms: dict[str, float] | None = None
    surge: tuple[str, int, int, float] | None = None
    unexplained: dict[str, int] | None = None


def note(action: str, cause: str, stage: str, first: int, last: int) -> None:
    """Log an action, and add it to the report. One that is only repeated on the way from a checkpoint is known."""
    run = running.run
    entry = RecoveryAction(run.state.step, stage, [first, last], action, cause)._asdict()
    if entry not in run.state.recovery.actions:
        run.state.recovery.actions.append(entry)
        if run.mesh.is_leader and run.mode.writes:
            batches = f"batch {first}" if first == last else f"batches {first} to {last}"
            logger = logging.getLogger("torchsteps")
            logger.warning(
                "Recover, after step %d of %r: %s (%s), as %s.", run.state.step, stage, action, batches, cause
            )


class UpdateGuard:
    """All ranks have the same mean loss and norm of gradients, so they judge alike without asking each other.

    Attributes:
        rows: For each optimizer whose latest update was left out: how many in a row were, and the turn of the first.
        unexplained: How many at the end of each row were not finite, although this rank's batches were.
        turns: Those of the latest steps.
        settled: The latest turn that has ended a window, with or without an update.
        surge: The earliest one that may yet prove harmful.
        has_refused: Whether an update was left out in this turn.
        arguments: Those of the step in this turn, if ``Optimize`` has seen them.
    """

    def __init__(self, spike: float | None, patience: int) -> None:
        self.run: Any = None  # while there is one
        self.arguments: tuple[Any, ...] | None = None
        self._spike = spike
        self._most_turns = REACH + patience
        self.load(GuardState(losses={}, rows={}, turns=[], settled=0, buffers=[]))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "run": None, "arguments": None}

    def save(self) -> GuardState:
        return GuardState(
            losses={name: list(recent) for name, recent in self._losses.items()},
            rows=dict(self.rows),
            turns=list(self.turns),
            settled=self.settled,
            buffers=list(self.buffers.copies),
            norms=dict(self._usual_norms),
            surge=self.surge and self.surge[:],
            unexplained=dict(self.unexplained),
        )

    def load(self, state: GuardState) -> None:
        self._losses = {name: collections.deque(recent, _RECENT) for name, recent in state.losses.items()}
        self._usual_norms = dict(state.norms or {})
        self.rows = dict(state.rows)
        self.unexplained = dict(state.unexplained or {})
        self.turns = collections.deque(state.turns, self._most_turns)
        self.settled = state.settled
        self.surge = Surge(*state.surge) if state.surge else None
        self.buffers = BufferCopies([copy.clone() for copy in state.buffers])
        self.has_refused = False

    def wrap(self, name: str, optimize: Optimize, inner: Update) -> Update:
        def apply(loss: Any, closure: Closure | None) -> bool:
            optimizers = () if inner.handles_overflow else optimize.optimizers
            return self._admits(name, loss, optimizers) and inner.apply(loss, closure)

        def keeps(loss: Tensor) -> bool:
            if math.isfinite(loss.item()) or not running.run.loop.weight:
                return True
            self._drop_batch(name)
            return False

        return inner._replace(apply=apply, skips=self._skips, keeps=keeps)

    def _skips(self, arguments: tuple[Any, ...] | None) -> bool:
        """Whether this batch is one of those for which the run has gone back."""
        self.arguments, state = arguments, self.run.state
        if not state.recovery.gaps:
            return False
        turn = self.run.turn
        records = [records for first, last, records in state.recovery.gaps if first <= turn <= last]
        if not records:
            return False
        # From here on the records are new to a tracker, which keeps those of the run that has diverged.
        state.history.records = max(state.history.records, *records)
        self.settled = turn
        return True

    def _admits(self, name: str, loss: Any, optimizers: Any) -> bool:
        value = loss if type(loss) is float else loss.item()
        has_samples = loss is not math.nan  # That very object stands for the loss of no samples.
        if has_samples and not math.isfinite(value):
            return self._refuse(name, f"its loss is {value}")
        norm = health.read_gradient_norm(optimizers)
        if not math.isfinite(norm) and (fault := health.gradient_fault(optimizers)):
            return self._refuse(name, fault)
        if self._spike is not None and has_samples and (fault := self._spike_in(self._spike, name, value)):
            return self._refuse(name, fault, is_spike=True)
        if norm > self._usual_norms.get(name, 0):
            self._note_rise(name, norm, optimizers)
        if self.rows:
            self.rows.pop(name, None)
            self.unexplained.pop(name, None)
        turn, turns = self.run.turn, self.turns
        if not turns or turns[-1] != turn:
            turns.append(turn)
        self.settled = turn
        return True

    def _spike_in(self, spike: float, name: str, value: float) -> str | None:
        recent = self._losses.get(name) or self._losses.setdefault(name, collections.deque(maxlen=_RECENT))
        is_up = len(recent) >= _FEWEST and value > recent[-1] * (spike if recent[-1] > 0 else 1)
        if is_up and value > (high := max(recent)):
            scale = max(abs(high), high - min(recent))  # For losses that cannot be negative, that is the highest.
            if scale and value > high + (spike - 1) * scale:
                return f"its loss is {value:.4g}, and the highest of the last {len(recent)} was {high:.4g}"
        recent.append(value)
        return None

    def _note_rise(self, name: str, norm: float, optimizers: Any) -> None:
        """The usual norm is the highest so far. It at most doubles in an update, so a steady explosion outruns it."""
        usual = self._usual_norms.get(name)
        if usual is None:
            if math.isfinite(norm):
                self._usual_norms[name] = norm
            return
        self._usual_norms[name] = min(norm, 2 * usual)
        factor = _SURGE if len(self.turns) >= _FEWEST else _SURGE**2  # The first few norms may all have been small.
        if self.surge is None and norm > factor * usual:
            self.surge = Surge(name, self.run.turn, self.run.state.step, health.largest_weight(optimizers))

    def _drop_batch(self, name: str) -> None:
        running.run.loop.loss = None
        self.buffers.put_back()
        if self.arguments is None or not health.is_all_finite(self.arguments[1:]):
            self.unexplained[name] = -1  # Leaving out its update brings that to 0.

    def _refuse(self, name: str, cause: str, is_spike: bool = False) -> bool:
        run, turn = running.run, running.run.turn
        self._drop_batch(name)
        count, first = self.rows.get(name, (0, turn))
        self.rows[name] = count + 1, first
        self.unexplained[name] = 0 if is_spike else self.unexplained.get(name, 0) + 1
        self.has_refused = True
        run.records.logged["left_out"] = 1
        note("left out the update", cause, name, min(self.settled + 1, turn), turn)
        self.settled = turn
        return False

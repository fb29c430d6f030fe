"""Judging each update before it is made."""

import collections
import logging
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...engine.context.active_run import REACH
from ...engine.context.context import running
from ...support import keys
from .health import Buffers, GradientCheck

_RECENT, _FEWEST = 32, 8  # losses to judge a spike by


def note(action: str, cause: str, stage: str, first: int, last: int) -> None:
    """Log an action, and add it to the report. One that is only repeated on the way from a checkpoint is known."""
    run = running.run
    entry = keys.ACTION.pack(run.state.step, stage, [first, last], action, cause)
    if entry not in run.state.recovery.actions:
        run.state.recovery.actions.append(entry)
        if run.ranks.rank == 0 and not run.is_silent:
            batches = f"batch {first}" if first == last else f"batches {first} to {last}"
            logger = logging.getLogger("torchsteps")
            logger.warning(
                "Recover, after step %d of %r: %s (%s), as %s.", run.state.step, stage, action, batches, cause
            )


class Guard:
    """All ranks have the same mean loss and the same gradients, so they judge alike without asking each other.

    Attributes:
        rows: For each optimizer whose latest update was left out: how many in a row were, and the turn of the first.
        turns: Those of the latest steps.
        settled: The latest turn that has ended a window, with or without an update.
        has_refused: Whether an update was left out in this turn.
    """

    def __init__(self, spike: float | None, patience: int) -> None:
        self.run: Any = None  # while there is one
        self._spike, self._most_turns = spike, REACH + patience
        self.load(keys.GUARD.pack({}, {}, [], 0, []))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "run": None}

    def save(self) -> dict[str, Any]:
        losses = {name: list(recent) for name, recent in self._losses.items()}
        return keys.GUARD.pack(losses, dict(self.rows), list(self.turns), self.settled, list(self.buffers.copies))

    def load(self, state: dict[str, Any]) -> None:
        losses, rows, turns, self.settled, copies = keys.GUARD.unpack(state)
        self._losses = {name: collections.deque(recent, _RECENT) for name, recent in losses.items()}
        self.rows: dict[str, tuple[int, int]] = dict(rows)
        self.turns: collections.deque[int] = collections.deque(turns, self._most_turns)
        self.buffers, self.has_refused = Buffers(), False
        self.buffers.copies = [copy.clone() for copy in copies]
        self._checks: dict[str, GradientCheck] = collections.defaultdict(GradientCheck)

    def leaves_out(self) -> bool:
        state = self.run.state
        if not state.recovery.gaps:
            return False
        turn = self.run.turn
        records = [records for first, last, records in state.recovery.gaps if first <= turn <= last]
        # From here on the records are new to a tracker, which keeps those of the run that has diverged.
        state.history.records = max([state.history.records, *records])
        self.settled = turn if records else self.settled
        return bool(records)

    def passes(self, loss: Tensor) -> bool:
        if math.isfinite(loss.item()) or not running.run.loop.weight:
            return True
        running.run.loop.loss = None
        self.buffers.put_back()
        return False

    def admits(self, name: str, loss: Any, optimizers: Sequence[Any]) -> bool:
        value, cause = loss if type(loss) is float else loss.item(), None
        if not math.isfinite(value) and loss is not math.nan:  # That very object stands for the loss of no samples.
            cause = f"its loss is {value}"
        elif not self._checks[name].are_finite(optimizers):
            cause = "its gradient is not finite"
        elif self._spike is not None and loss is not math.nan:
            cause = self._judge(self._spike, name, value)
        if cause is not None:
            self._refuse(name, cause)
            return False
        if self.rows:
            self.rows.pop(name, None)
        turn, turns = self.run.turn, self.turns
        if not turns or turns[-1] != turn:
            turns.append(turn)
        self.settled = turn
        return True

    def _judge(self, spike: float, name: str, value: float) -> str | None:
        recent = self._losses.get(name) or self._losses.setdefault(name, collections.deque(maxlen=_RECENT))
        is_up = len(recent) >= _FEWEST and value > recent[-1] * (spike if recent[-1] > 0 else 1)
        if is_up and value > (high := max(recent)):
            scale = max(abs(high), high - min(recent))  # For losses that cannot be negative, that is the highest.
            if scale and value > high + (spike - 1) * scale:
                return f"its loss is {value:.4g}, and the highest of the last {len(recent)} was {high:.4g}"
        recent.append(value)
        return None

    def _refuse(self, name: str, cause: str) -> None:
        run, turn = running.run, running.run.turn
        count, first = self.rows.get(name, (0, turn))
        self.rows[name], self.has_refused = (count + 1, first), True
        run.loop.loss, run.records.logged["left_out"] = None, 1
        self.buffers.put_back()
        note("left out the update", cause, name, min(self.settled + 1, turn), turn)
        self.settled = turn

"""Where it is decided that a run ends."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from ...ranks.group import Ranks
from ...results.run_state import RunState


@dataclass(frozen=True)
class Stop:
    """A request to end the run."""

    reason: str
    final: bool = False
    signal: int | None = None


class Stopped(BaseException):
    """Unwinds a run from a batch boundary. No ``except Exception`` of a user's driver catches it."""


class OutOfSteps(BaseException):
    """Unwinds an epoch from a batch boundary, as the run has made all its steps."""


class GoBack(BaseException):
    """Unwinds a run from a batch boundary. It then calls ``load``, and goes on from the state that this leaves."""

    def __init__(self, load: Callable[[], None]) -> None:
        self.load = load


class Stops:
    """A run ends after its epochs or steps, or at the first batch boundary at which all ranks know of a stop.

    Ranks learn that there is one from votes, which travel with other messages, and then exchange it in :meth:`sync`.
    The votes also carry rank 0's clock, so that all ranks decide alike by it.
    """

    def __init__(self, state: RunState, ranks: Ranks) -> None:
        self._state, self._ranks = state, ranks
        self.epochs: int | None = None
        self.steps: int | None = None
        self.always_closes = False  # The last step may leave a stage behind it that must run once more.
        self.request: Stop | None = None  # this rank's
        self.agreed: Stop | None = None  # the request, once all ranks know it
        self.requested_somewhere = False
        self._started = time.monotonic()
        self._agreed_elapsed = 0.0

    @property
    def complete(self) -> bool:
        """Whether the run has made all its epochs, or all its steps and its last record."""
        state = self._state
        if self.steps is None:
            return self.epochs is not None and state.epoch >= self.epochs
        is_closed = state.closed_at == state.step or (state.step_at_epoch == state.step and not self.always_closes)
        return is_closed and self.out_of_steps

    @property
    def out_of_steps(self) -> bool:
        return self.steps is not None and self._state.step >= self.steps

    @property
    def is_last_epoch(self) -> bool:
        """In a run by steps, that is known only once the last is made."""
        return self.epochs == self._state.epoch + 1 or self.out_of_steps

    @property
    def finished(self) -> bool:
        return self._state.ended is not None or self.complete

    @property
    def reason(self) -> str | None:
        if self.complete:
            return None
        if self._state.ended:
            return self._state.ended[0]
        return self.agreed.reason if self.agreed else None

    @property
    def elapsed(self) -> float:
        return self._agreed_elapsed if self._ranks.size > 1 else time.monotonic() - self._started

    @property
    def signal(self) -> int | None:
        """The signal that has asked for the stop, if one has."""
        return next((stop.signal for stop in (self.agreed, self.request) if stop and stop.signal), None)

    def ask(self, stop: Stop) -> None:
        if old := self.request:
            # A final stop must be remembered, and a signal must still end the process.
            reason = stop.reason if stop.final and not old.final else old.reason
            stop = Stop(reason, old.final or stop.final, old.signal or stop.signal)
        self.request = stop
        if self._ranks.size == 1:
            self.agreed = stop

    def withdraw_final(self) -> None:
        """Forget a final stop, as the steps that led to it are undone. A signal must still end the process."""
        if self.request is not None and self.request.final:
            self.request = Stop(self.request.reason, signal=self.request.signal) if self.request.signal else None
            if self.agreed is not None:
                self.agreed = self.request
            self.requested_somewhere = self.agreed is not None

    def vote(self) -> tuple[float, float]:
        """Two numbers, to be summed over the ranks and handed to :meth:`count_votes`."""
        return self.request is not None, time.monotonic() - self._started if self._ranks.rank == 0 else 0.0

    def count_votes(self, requests: float, elapsed: float) -> None:
        """A turn may have two votes, which the ranks read in either order."""
        self.requested_somewhere |= requests > 0
        self._agreed_elapsed = max(self._agreed_elapsed, elapsed)

    def sync(self) -> None:
        """Let all ranks learn of each other's requests. This blocks."""
        if self._ranks.size > 1:
            votes = self._ranks.gather((self.request, time.monotonic() - self._started))
            self._agreed_elapsed = votes[0][1]
            if requests := [request for request, _ in votes if request]:
                self.request = None
                for request in requests:
                    self.ask(request)
                self.agreed = self.request

    def remember_if_final(self) -> None:
        if self.agreed and self.agreed.final:
            self._state.ended = self.agreed.reason, self.steps or self.epochs

    def reopen_if_extended(self) -> None:
        """More epochs or steps than it had then lift a final stop."""
        if self._state.ended is None:
            return
        now, before = self.steps or self.epochs, self._state.ended[1]
        if now != before and (now is None or before is None or now > before):
            self._state.ended = None

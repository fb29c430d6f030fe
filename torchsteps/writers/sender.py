"""Talking to a tracker's server from a thread, so that training never waits for it."""

import copy
import queue
import threading
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from typing_extensions import override

from ..engine.context import signals
from ..engine.context.context import running
from ..results.history import History
from ..results.values import Record
from ..support.client_randomness import own_random_numbers
from ..support.errors import warn
from .entry import Entry
from .open_log import OpenLog

_MOST_WAITING = 1000  # records; more are left out, and their numbers made up from the history
_SILENT_SECONDS = 30.0  # until a warning
_LAST_SECONDS = 10.0  # how long the end of a run waits for one answer; longer if a log is open
_CONTEXT = ("run_id", "records", "epoch", "epochs", "step", "finished", "error", "dry", "rank", "world_size")


class RemoteLog(OpenLog):
    """The thread works on a copy of the writer, and sees the run as it was when each job was given."""

    def __init__(self, writer: Any, is_thinned: bool, draws: bool, may_come_late: bool) -> None:
        super().__init__(copy.copy(writer), is_thinned, draws, may_come_late)
        self._piece = writer
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._given = self._done = 0
        self._since = 0.0  # when the job under way began
        self._warnings: list[str] = []
        self._has_gap = False  # Records were left out, as too many were waiting.
        self._is_late = False  # The user has been told that the server is silent.
        self._is_hurried = False  # After a signal, there is only time to close the log.
        self._has_skipped = False
        self._is_abandoned = False
        self._thread = threading.Thread(target=self._work, name="torchsteps-tracker", daemon=True)
        self._thread.start()

    @override
    def tick(self) -> None:
        while self._warnings:
            warn(self._warnings.pop(0))
        if self._given > self._done:
            self._warn_of_silence()
        elif self._has_gap:
            self._fill_a_gap()
        else:
            super().tick()

    def _warn_of_silence(self) -> None:
        if not self._is_late and time.monotonic() - self._since > _SILENT_SECONDS:
            self._is_late = True
            warn(f"The server of {self.writer!r} has not answered for {_SILENT_SECONDS:g} s. The training continues.")

    def _fill_a_gap(self) -> None:
        """Opening the log again makes up what was left out."""
        self._has_gap = False
        self.do(self.reopen, needs_history=True)

    @override
    def wants(self, index: int) -> bool:
        self._has_gap |= self._given - self._done >= _MOST_WAITING
        return not self._has_gap and (self._given > self._done or super().wants(index))

    @override
    def entry_of(self, record: Record) -> Entry:
        entry = super().entry_of(record)
        _ = entry.images, entry.histograms  # Made now, as the tensors and figures will change.
        return entry

    @override
    def do(self, action: Callable[[], None], draws: bool = True, needs_history: bool = False) -> None:
        history = None
        if needs_history:
            history = History()
            history.load_state_dict(running.run.state.history.state_dict())
        if self._given == self._done:
            self._since = time.monotonic()
        self._given += 1
        self._jobs.put(
            (action, SimpleNamespace(**{name: getattr(running.context, name) for name in _CONTEXT}), history)
        )

    @override
    def end(self) -> None:
        if self._has_gap:
            self._fill_a_gap()
        super().end()
        self._jobs.put(None)
        # The last save comes first. Meanwhile the threads of all writers work side by side.
        running.run.last_waits.append((self._piece, self._wait))

    def _wait(self) -> None:
        run = running.run
        patience = _LAST_SECONDS * (6 if self.is_open else 1)
        try:
            while self._done < self._given and time.monotonic() - self._since < patience:
                if run.stops.signal or signals.received():
                    waited = run.signals.time_waited()
                    self._is_hurried = waited > signals.LAST_SECONDS / 2  # The rest of the time is for closing the log.
                    if waited > signals.LAST_SECONDS:
                        break
                time.sleep(0.01)
        finally:
            self._is_abandoned = self._done < self._given
        if self._is_abandoned or self._has_skipped:
            cause = "was too slow after the signal" if run.stops.signal else "does not answer"
            self._warnings.append(
                f"The server of {self.writer!r} {cause}, so its log may be incomplete. Call run() again or restart "
                "the script with its Checkpoint, and the missing numbers are added."
            )
        while self._warnings:
            warn(self._warnings.pop(0))

    def _work(self) -> None:
        while (job := self._jobs.get()) is not None and not self._is_abandoned:
            action, running.context, history = job
            self.history = history or self.history
            if self._is_hurried and action != self._complete:
                self._has_skipped = True
            else:
                with own_random_numbers():
                    warning = self.attempt(action)
                if warning:
                    self._warnings.append(warning)
            self._since = time.monotonic()
            self._done += 1

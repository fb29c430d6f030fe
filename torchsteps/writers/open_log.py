"""When a writer's log opens, which records it gets, and what happens if it fails."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from typing import Any

from ..engine.context.context import running
from ..engine.context.signals import CutShort
from ..engine.pieces.slot import label_of
from ..results.history import History
from ..results.values import Record
from ..support import randomness
from ..support.errors import warn
from .entry import Entry, refused
from .pending_records import WaitingRecords

FLUSH_SECONDS = 2.0
RETRY_SECONDS = 30.0


class OpenLog:
    """Calls a writer's methods during one ``run()``.

    Args:
        writer: Whose ``open``, ``write``, ``flush`` and ``close`` to call.
        is_thinned: Whether it gets only some records, so that none is made up.
        draws: Whether ``write`` may draw random numbers.
        may_come_late: Whether a record may wait until its numbers have arrived from the device.
    """

    def __init__(self, writer: Any, is_thinned: bool, draws: bool, may_come_late: bool) -> None:
        self.writer = writer
        self.history = running.run.state.history
        self.is_open = False
        self.due = -math.inf  # when to open the log, or to flush it
        self._is_thinned = is_thinned
        self._draws = draws
        self._waiting = WaitingRecords() if may_come_late else None
        self._is_cut_short = False
        self._held = 0  # The records below this number are in the log.
        self._failures = 0
        self._refused: set[str] = set()
        self._returns = 0  # how often the run has gone back

    def between_batches(self) -> None:
        if self._returns != running.run.records.returns:  # To the log, that is a resume.
            self._returns = running.run.records.returns
            self._catch_up(wait=True)
            self.do(self.reopen, needs_history=True)
        if self._waiting:
            self._catch_up(wait=False)
        self.tick()

    def offer(self, record: Record) -> None:
        if self._waiting is None or not self._waiting.holds_back(record):
            self._catch_up(wait=True)
            self.take(record)

    def finish(self) -> None:
        self._catch_up(wait=True)
        self.end()

    def _catch_up(self, wait: bool) -> None:
        if self._waiting:
            for record in self._waiting.take(wait):
                self.take(record)

    def tick(self) -> None:
        if time.monotonic() >= self.due:
            self.do(self._flush if self.is_open else self.open, needs_history=not self.is_open)

    def take(self, record: Record) -> None:
        if not self.is_open:
            self.tick()
        if record and self.wants(record.index):
            entry = self.entry_of(record)
            self.do(lambda: self._write_if_lacking(entry), self._draws)
            for name in sorted(refused(entry).keys() - self._refused):
                self._refused.add(name)
                warn(
                    f"{label_of(self.writer)} leaves out {name!r}, which is {refused(entry)[name]}. Writers take "
                    "numbers, text, real arrays, images and figures."
                )

    def end(self) -> None:
        self.do(self._complete, needs_history=True)

    def wants(self, index: int) -> bool:
        return self.is_open and index >= self._held

    def entry_of(self, record: Record) -> Entry:
        return Entry(record, record.epoch, record.step, record.index)

    def do(self, action: Callable[[], None], draws: bool = True, needs_history: bool = False) -> None:
        if self._is_cut_short:
            return
        with randomness.preserved(mid_training=True) if draws else nullcontext():
            try:
                warning = running.run.signals.with_time_limit(self.attempt, action, is_last=action == self._complete)
            except CutShort:
                self._is_cut_short = True
                warning = f"{self.writer!r} was still busy after the signal, so its log may be incomplete."
            if warning:
                warn(warning)

    def attempt(self, action: Callable[[], None]) -> str | None:
        """Returns what to tell the user, if the action has failed."""
        try:
            action()
        except Exception as error:
            with suppress(Exception):
                self.writer.close()
            self.is_open = False
            # Each try at a dead server may take long, so they get rarer.
            self.due = time.monotonic() + RETRY_SECONDS * 2 ** min(self._failures, 7)
            self._failures += 1
            is_last = action == self._complete
            if self._failures == 1 or is_last:
                then = "Its log is incomplete." if is_last else "The training goes on, and it will try again."
                return f"{self.writer!r} failed ({type(error).__name__}: {error}). {then}"
        return None

    def open(self) -> None:
        held = self.writer.open()
        self.is_open = True
        self._held = held or 0
        self.due = math.inf
        if held is not None and held < self.history.records and not self._is_thinned:
            for entry in _entries(self.history, held):
                self._write(entry)
            self._held = self.history.records

    def reopen(self) -> None:
        if self.is_open:
            self.writer.flush()
            self.writer.close()
            self.is_open = False
            self.open()

    def _write_if_lacking(self, entry: Entry) -> None:
        if self.is_open and entry.index >= self._held:
            self._write(entry)

    def _write(self, entry: Entry) -> None:
        self.writer.write(entry)
        self.due = min(self.due, time.monotonic() + FLUSH_SECONDS)

    def _flush(self) -> None:
        self.writer.flush()
        self.due = math.inf

    def _complete(self) -> None:
        # A run that resumes as finished has no batch boundary, yet a kill may have cost its log the last records.
        if not self.is_open and (self._failures or (self.writer.context.error is None and self.history.records)):
            self.open()
        if self.is_open:
            self.writer.flush()
            self.writer.close()


def _entries(history: History, start: int) -> Iterator[Entry]:
    """The records from ``start`` on, as far as the history has them, which is their scalars."""
    columns = [history.read(column) for column in ("values", "epochs", "steps", "records")]
    records: dict[tuple[int, int, int], dict[str, Any]] = {}
    for name in columns[0]:
        for value, epoch, step, index in zip(*(column[name] for column in columns), strict=True):
            if index >= start:
                records.setdefault((index, epoch, step), {})[name] = value
    for index, epoch, step in sorted(records):
        yield Entry(records[index, epoch, step], epoch, step, index)

"""The base of all writers: when a log opens, which records it gets, and what happens if it fails."""

import math
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from ..base import randomness
from ..base.errors import PipeError, require, warn
from ..base.tensors import describe, to_python
from ..core.context.context import running
from ..core.piece.piece import Op
from ..core.piece.slot import ClassOnly, label_of
from ..core.results.history import History
from ..core.results.values import Record
from .entry import Entry, flatten, refused

W = TypeVar("W", bound=type)
FLUSH_SECONDS = 2.0
RETRY_SECONDS = 30.0
# Classes whose write is known to draw no random number. Keeping the generators' states costs more than writing a row.
_draws_nothing: set[type] = set()


@dataclass
class _LogState:
    """The state of a writer's log during one ``run()``."""

    is_open: bool = False
    held: int = 0  # the records below this number are in the log
    due: float = -math.inf  # when to open the log, or to flush it
    failures: int = 0
    refused: set[str] = field(default_factory=set)


class Writer(Op):
    """The base class of the ops that write records to a file or a tracker. Override ``write``.

    The methods are called on rank 0 only, and never under ``run.check()``. Random numbers that they draw leave the
    run's own as they were. If one of them raises, the writer warns, the training continues, and the log is opened again
    later.

    Args:
        hyperparameters: A mapping to store with the log. ``self.hyperparameters`` holds it flat, with nested names
            joined by a slash, and with anything but numbers, booleans and None as text.

    >>> class Print(ts.writers.Writer):
    ...     def write(self, entry):
    ...         print(entry.step, list(entry.scalars))
    >>> report = ({"train": train} | ts.Epoch(2) | Print()).run(verbose=False)
    4 ['train/loss']
    8 ['train/loss']
    """

    placement: ClassVar[Any] = ClassOnly("copied")
    needs_records = True
    run_only: ClassVar[tuple[str, ...]] = ("__log",)
    __log: _LogState | None = None

    def __init__(self, *, hyperparameters: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        if not isinstance(hyperparameters, Mapping | None):
            raise PipeError(
                f"hyperparameters must be a mapping of names to values, not {describe(hyperparameters)}. "
                "vars(args) and dataclasses.asdict(config) make one."
            )
        if type(self).write is Writer.write:
            raise PipeError(f"{type(self).__name__} has no write method. Subclass Writer and add write(self, entry).")
        self.hyperparameters = {name: _plain(value) for name, value in flatten(hyperparameters or {})}

    def open(self) -> int | None:
        """Open the log of the run ``self.context.run_id``. Any checkpoint is loaded by now.

        Return the ``index`` of the first record that the log lacks. Earlier records are then not written again, and
        those that the run already has behind it are made up from its history. With None the writer gets just the
        records that are still to come.
        """
        return None

    def write(self, entry: Entry) -> None:
        """Write one record."""
        raise NotImplementedError

    def flush(self) -> None:
        """Send what ``write`` has buffered. Called between batches, a few seconds after it, and before ``close``."""

    def close(self) -> None:
        """Close the log. Also called after any of these methods has failed, ``open`` included."""

    def setup(self) -> None:
        """Leave the log alone for now: which run this is, is only known once a checkpoint is loaded."""
        self.__log = _LogState() if self.context.rank == 0 and not self.context.dry else None

    def between_batches(self) -> None:
        """Open or flush the log, if that is due."""
        log = self.__log
        if log is not None and time.monotonic() >= log.due:
            self.__attempt(log, self.__flush if log.is_open else self.__open)

    def forward(self, record: Record) -> None:
        """Write the record, unless the log has it from before a kill."""
        if not isinstance(record, Record):
            raise PipeError(
                f"{label_of(self)} takes whole records, but got {describe(record)}. Pipe it straight after Epoch: "
                f"stages | ts.Epoch(n) | {label_of(self)}(...)."
            )
        log = self.__log
        if log is None:
            return
        if not log.is_open:
            self.between_batches()
        if log.is_open and record and record.index >= log.held:
            entry = Entry(record, record.epoch, record.step, record.index)
            self.__attempt(log, lambda log: self.__write(log, entry), type(self) not in _draws_nothing)
            for name in sorted(refused(entry).keys() - log.refused):
                log.refused.add(name)
                warn(
                    f"{label_of(self)} leaves out {name!r}, which is {refused(entry)[name]}. Writers take numbers, "
                    "text, real arrays, images and figures."
                )

    def teardown(self) -> None:
        """Complete the log and close it."""
        log, self.__log = self.__log, None
        if log is None:
            return
        # A run that resumes as finished has no batch boundary, yet a kill may have cost its log the last records.
        if not log.is_open and (log.failures or (self.context.error is None and self.context.records)):
            self.__attempt(log, self.__open)
        if log.is_open:
            self.__attempt(log, self.__close)

    def __open(self, log: _LogState) -> None:
        held = self.open()
        log.is_open, log.held, log.due = True, held or 0, math.inf
        context = self.context
        # Under Every, the records that the log lacks were left out on purpose.
        thinned = any(place.piece is self and place.scope.around for place in running.run.places)
        if held is not None and held < context.records and not thinned:
            for entry in _entries(running.run.state.history, held):
                self.__write(log, entry)

    def __write(self, log: _LogState, entry: Entry) -> None:
        self.write(entry)
        log.due = min(log.due, time.monotonic() + FLUSH_SECONDS)

    def __flush(self, log: _LogState) -> None:
        self.flush()
        log.due = math.inf

    def __close(self, log: _LogState) -> None:
        self.flush()
        self.close()

    def __attempt(self, log: _LogState, action: Callable[[_LogState], None], draws: bool = True) -> None:
        with randomness.preserved() if draws else nullcontext():
            try:
                action(log)
            except Exception as error:
                with suppress(Exception):
                    self.close()
                # Each try at a dead server may block for long, so they get rarer.
                log.is_open, log.due = False, time.monotonic() + RETRY_SECONDS * 2 ** min(log.failures, 7)
                log.failures += 1
                if log.failures == 1 or self.__log is None:
                    then = "The training goes on, and it will try again." if self.__log else "Its log is incomplete."
                    warn(f"{self!r} failed ({type(error).__name__}: {error}). {then}")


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


def _plain(value: Any) -> Any:
    value = to_python(value)
    is_plain = type(value) in (bool, int, type(None)) or (type(value) is float and math.isfinite(value))
    return value if is_plain else str(value)


def draws_nothing(cls: W) -> W:
    """Vouch for a class, and not for its subclasses."""
    _draws_nothing.add(cls)
    return cls


def need(extra: str, *modules: str) -> None:
    """Fail now if an extra is missing. An import may draw random numbers."""
    with randomness.preserved(devices=False):
        for module in modules:
            require(module, extra)


def check_path(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise PipeError(f"{name} must be a path, as a string or a pathlib.Path, not {value!r}.")
    if "://" in str(value):
        raise PipeError(f"{name} must be on a local or mounted disk, not at {value!r}.")
    return Path(value).expanduser()


def check_text(name: str, value: Any) -> str | None:
    if value is not None and not (isinstance(value, str) and value):
        raise PipeError(f"{name} must be a string that is not empty, or None, not {value!r}.")
    return value


def unreserved(name: str) -> str:
    """A value's name, kept apart from the columns that say when it came."""
    return f"{name}_" if re.fullmatch("(record|epoch|step)_*", name) else name

"""The base of all writers: what a subclass writes, and the checks of its arguments."""

import math
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from ..engine.context.context import running
from ..engine.pieces.piece import Op
from ..engine.pieces.slot import ClassOnly, label_of, role
from ..engine.protocols import HasHyperparameters
from ..results.values import Record
from ..support import randomness, secrets
from ..support.argument_checks import as_builtin
from ..support.errors import PipeError, require
from ..support.scalars import to_python
from ..support.tensors import describe
from .entry import Entry, flatten
from .open_log import OpenLog
from .sender import RemoteLog

W = TypeVar("W", bound=type)
F = TypeVar("F", bound=Callable[..., None])
_draws_nothing: set[type] = set()
_reads_only_its_entry: set[Callable[..., None]] = set()


@role(only_observes=True)
class Writer(Op, HasHyperparameters):
    """The base class of the ops that write records to a file or a tracker. Override ``write``.

    The methods are called on rank 0 only, and never while ``context.dry``. Random numbers that they draw leave the
    run's own as they were. If one of them raises, the writer warns, the training continues, and the log is opened again
    later.

    Args:
        hyperparameters: A mapping to store with the log. ``self.hyperparameters`` holds it flat, with nested names
            joined by a slash, and with anything but numbers, booleans and None as text. Secrets in it are ``***``.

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
    __log: OpenLog | None = None

    def __init__(self, *, hyperparameters: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        if not isinstance(hyperparameters, Mapping | None):
            raise PipeError(
                f"hyperparameters must be a mapping of names to values, not {describe(hyperparameters)}. "
                "vars(args) and dataclasses.asdict(config) make one."
            )
        if type(self).write is Writer.write:
            raise PipeError(f"{type(self).__name__} has no write method. Subclass Writer and add write(self, entry).")
        settings = secrets.masked_values(as_builtin(hyperparameters) or {})
        self.hyperparameters = {name: _plain(value) for name, value in flatten(settings)}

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

    def has_server(self) -> bool:
        """Whether its methods may wait for a network.

        :meta private:
        """
        return False

    def setup(self) -> None:
        """Leave the log alone for now: which run this is, is only known once a checkpoint is loaded."""
        if self.context.rank != 0 or self.context.dry:
            return
        kind = type(self)
        may_come_late = kind.write in _reads_only_its_entry
        log = RemoteLog if may_come_late and kind.has_server(self) else OpenLog
        # Under Every, the records that the log lacks were left out on purpose.
        is_thinned = any(place.piece is self and place.scope.around for place in running.run.places)
        self.__log = log(self, is_thinned, draws=kind not in _draws_nothing, may_come_late=may_come_late)

    def between_batches(self) -> None:
        """Open or flush the log, if that is due."""
        if self.__log is not None:
            self.__log.between_batches()

    def forward(self, record: Record) -> None:
        """Write the record, unless the log has it from before a kill."""
        if not isinstance(record, Record):
            raise PipeError(
                f"{label_of(self)} takes whole records, but got {describe(record)}. Pipe it straight after Epoch: "
                f"stages | ts.Epoch(n) | {label_of(self)}(...)."
            )
        if self.__log is not None:
            self.__log.offer(record)

    def teardown(self) -> None:
        """Complete the log and close it."""
        if self.__log is not None:
            self.__log.finish()


def _plain(value: Any) -> Any:
    value = to_python(as_builtin(value))
    is_plain = type(value) in (bool, int, type(None)) or (type(value) is float and math.isfinite(value))
    return value if is_plain else str(value)


def draws_nothing(cls: W) -> W:
    """Marks a class, and not its subclasses. Keeping the generators' states costs more than writing a row."""
    _draws_nothing.add(cls)
    return cls


def reads_only_its_entry(write: F) -> F:
    """Marks a ``write`` that may be called later, or in another thread. A user's own may look at the model."""
    _reads_only_its_entry.add(write)
    return write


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

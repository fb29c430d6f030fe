"""Logs that are one text file with a row for each record."""

import csv
import io
import itertools
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, ClassVar

from ..engine.context.context import running
from ..engine.pipes.metric import Metric
from ..results.value_parts import MOST_CLASSES
from ..results.values import join
from ..support.errors import PipeError, warn
from .entry import Entry, not_numbers
from .log_paths import LogLabel, claim, displaced, keep_inside, move_aside, owner_of, write_draft
from .writer import Writer, check_path, draws_nothing, reads_only_its_entry, unreserved

_FIRST_COLUMNS = ["record", "epoch", "step"]
_FORMULA = re.compile(r"[\t\r']|[\s\x00-\x1f]*+[=+\-@\uff1d\uff0b\uff0d\uff20]")  # also in full width
_NUMBER_OR_DATE = re.compile(r"[\s($.]*+\d[\d\s.,:/%)e+-]*+|true|false", re.IGNORECASE)


class _WholeLines:
    """The lines of a file that have their end, and how far they have been read."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.size = 0  # in bytes
        self.are_over = False

    def __iter__(self) -> Iterator[str]:
        for line in self._file:
            if line.endswith(b"\n"):
                self.size += len(line)
                yield line.decode("utf-8-sig")
        self.are_over = True


class _TextLog(Writer):
    """Each row goes to the system at once, so a killed run's file is never behind its checkpoint."""

    run_only: ClassVar[tuple[str, ...]] = ("_file", "_size")
    _file: BinaryIO

    def __init__(self, path: str | os.PathLike[str], *, hyperparameters: Mapping[str, Any] | None = None) -> None:
        super().__init__(hyperparameters=hyperparameters)
        self.path = check_path("path", path)
        if self.path.is_dir() or str(path).endswith(("/", os.sep)):
            example = self.path / f"metrics.{type(self).__name__.lower()}"
            raise PipeError(f"path must name a file, but {str(path)!r} is a folder. Try {str(example)!r}.")

    def extra_repr(self) -> str:
        return repr(str(self.path))

    def open(self) -> int:
        """Make the file this run's, and cut off what was written after the checkpoint."""
        if owner_of(self.path.resolve()) != self.context.run_id:
            keep_inside(self.path)
        path = self.path.resolve()
        claim(path, LogLabel(self.context.run_id, self.hyperparameters))
        try:
            with path.open("a+b") as file:
                file.seek(0)
                held, size = self._scan(file)
                file.truncate(size)
        except (ValueError, csv.Error) as fault:
            aside = move_aside(path, "edited")
            held = 0
            warn(
                f"{path} has been saved by another program or cut short ({fault}), so it is now {aside.name}. The log "
                "is written again from the run's history, which has its numbers but no text."
            )
        self._use(path)
        return held

    def _use(self, path: Path) -> None:
        self._file = path.open("a+b")
        self._size = os.fstat(self._file.fileno()).st_size

    def _scan(self, file: BinaryIO) -> tuple[int, int]:
        """How many records the file holds from before the checkpoint, and in how many bytes.

        Raises ValueError if rows could not be added to it as they are written here.
        """
        lines = _WholeLines(file)
        held = kept = read = 0
        last = -1
        for index in self._records(lines):
            if index is not None:
                if index <= last:
                    raise ValueError("its rows are not in order")
                last = index
            read = lines.size
            if last < self.context.records:
                held = last + 1
                kept = read
        file.seek(read)
        rest = file.read()
        if rest.strip():
            # Only the numbers of a saved record can be written again.
            loses_text = last + 1 < self.context.records and running.run.state.history.others
            if loses_text or not self._begins_a_row(rest, read == 0):
                raise ValueError("it has empty lines, or its last row is not complete")
        return held, kept

    def close(self) -> None:
        """Close the file."""
        if file := vars(self).pop("_file", None):
            file.close()

    def _append(self, row: bytes) -> None:
        found = os.fstat(self._file.fileno())
        path = Path(self._file.name)
        is_there = found.st_nlink and (path.exists() or displaced(path, self.context.run_id).exists())
        if not is_there or found.st_size != self._size:  # The log is opened again later, and completed.
            raise OSError("another program has changed, moved or removed the file")
        self._size += len(row)
        self._file.write(row)
        self._file.flush()

    def _records(self, lines: _WholeLines) -> Iterator[int | None]:
        """The record in each complete row, or None for a header. An empty line ends them."""
        raise NotImplementedError

    def _begins_a_row(self, rest: bytes, is_first: bool) -> bool:
        """Whether a kill may have left this at the end of our file."""
        raise NotImplementedError


@draws_nothing
class JSONL(_TextLog):
    """Writes each record's numbers, text and histograms as one line of JSON.

    NaN and the infinities become the strings ``"NaN"``, ``"Infinity"`` and ``"-Infinity"``, which ``float`` reads.

    Args:
        path: The file. Another run's file at this path is moved aside.
        hyperparameters: Stored beside it, in ``<path>.json``.

    >>> import json
    >>> report = ({"train": train} | ts.Epoch(2) | ts.writers.JSONL("metrics.jsonl")).run(verbose=False)
    >>> with open("metrics.jsonl") as lines:
    ...     [json.loads(line)["step"] for line in lines]
    [4, 8]
    """

    @reads_only_its_entry
    def write(self, entry: Entry) -> None:
        """Add a line."""
        values: dict[str, Any] = {
            **{
                name: x if isinstance(x, int) or math.isfinite(x) else json.dumps(x)
                for name, x in entry.scalars.items()
            },
            **entry.texts,
            **{name: {"counts": bars.counts, "edges": bars.edges} for name, bars in entry.histograms.items()},
        }
        if values:
            row = _when(entry) | {unreserved(name): value for name, value in values.items()}
            self._append(f"{json.dumps(row, allow_nan=False)}\n".encode())

    def _records(self, lines: _WholeLines) -> Iterator[int]:
        for number, row in enumerate(map(json.loads, itertools.takewhile(str.strip, lines)), 1):
            if not isinstance(row, dict) or not isinstance(row.get("record"), int | float):
                raise ValueError(f"line {number} has no record")
            yield int(row["record"])

    def _begins_a_row(self, rest: bytes, is_first: bool) -> bool:
        return rest.startswith(b"{") and b"\r" not in rest


@draws_nothing
class CSV(_TextLog):
    """Writes each record's numbers and text as one row of a table. A name that comes late gets its column then.

    Args:
        path: The file. Another run's file at this path is moved aside.
        hyperparameters: Stored beside it, in ``<path>.json``.

    >>> run = {"train": train, "valid": valid} | ts.Epoch(2) | ts.writers.CSV("metrics.csv")
    >>> report = run.run(verbose=False)
    >>> with open("metrics.csv") as lines:
    ...     next(lines)
    'record,epoch,step,train/loss,valid/loss\\n'
    """

    run_only = ("_columns", "_explained")
    _explained: tuple[str, ...] = ()

    def open(self) -> int:
        """Reopen the file and its columns."""
        with _long_cells():
            held = super().open()
            self._columns = dict.fromkeys(next(self._table(), []))
        return held

    @reads_only_its_entry
    def write(self, entry: Entry) -> None:
        """Add a row."""
        self._explain(not_numbers(entry))
        values = {**entry.scalars, **{name: _as_text(text) for name, text in entry.texts.items()}}
        if values:
            row = _when(entry) | {_no_formula(unreserved(name)): value for name, value in values.items()}
            if new := [name for name in row if name not in self._columns]:
                self._widen(new)
            self._append(_line(row.get(name, "") for name in self._columns))

    def _explain(self, names: Iterable[str]) -> None:
        """A figure or collected tensors are not expected in a table, but a metric is."""
        for name in names:
            places = (place for place in running.run.places if isinstance(place.piece, Metric))
            if name not in self._explained and any(f"{name}/".startswith(f"{join(*x.scope.path)}/") for x in places):
                self._explained = (*self._explained, name)
                warn(
                    f"{self!r} has no column for {name!r}, which is a matrix or more than {MOST_CLASSES} numbers. "
                    "For a column a class, use torchmetrics' ClasswiseWrapper. report.last has the value as it is."
                )

    def _widen(self, names: list[str]) -> None:
        """Write the table again beside the old one, so that a kill leaves one or the other."""
        self._append(b"")  # Raises if the file is no longer as we left it.
        path = Path(self._file.name)
        if (aside := displaced(path, self.context.run_id)).exists():  # A run that began later has taken the path.
            path = aside
        self._columns.update(dict.fromkeys(names))
        with _long_cells():
            rows = (row + [""] * len(names) for row in itertools.islice(self._table(), 1, None))
            draft = write_draft(path, map(_line, itertools.chain([list(self._columns)], rows)))
        self.close()  # Windows replaces no file that is open.
        draft.replace(path)
        self._use(path)

    def _table(self) -> Iterator[list[str]]:
        self._file.seek(0)
        return _rows(_WholeLines(self._file))

    def _records(self, lines: _WholeLines) -> Iterator[int | None]:
        rows = _rows(lines)
        header = next(rows, None)
        if header is None:
            return
        if header[:3] != _FIRST_COLUMNS or len(set(header)) != len(header):
            raise ValueError(f"its first line does not begin with {','.join(_FIRST_COLUMNS)}")
        yield None
        numbers = [place for place, name in enumerate(header) if name in running.run.state.history.columns]
        for number, row in enumerate(rows, 2):
            has_form = len(row) == len(header) and all(map(str.isdecimal, row[:3]))
            if not has_form or any("," in row[place] for place in numbers):  # a decimal comma
                raise ValueError(f"row {number} has another form")
            yield int(row[0])

    def _begins_a_row(self, rest: bytes, is_first: bool) -> bool:
        if not is_first:
            return rest.partition(b",")[0].isdigit()
        header = ",".join(_FIRST_COLUMNS).encode()
        return header.startswith(rest[: len(header)]) and b"\r" not in rest.rstrip()


def _when(entry: Entry) -> dict[str, Any]:
    return {"record": entry.index, "epoch": entry.epoch, "step": entry.step}


def _rows(lines: _WholeLines) -> Iterator[list[str]]:
    """The complete rows of a table, up to an empty line."""
    try:
        yield from itertools.takewhile(bool, csv.reader(lines, strict=True))
    except csv.Error:
        if not lines.are_over:  # Otherwise the file ends inside a cell.
            raise


def _line(cells: Iterable[Any]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerow(cells)
    return text.getvalue().encode()


@contextmanager
def _long_cells() -> Iterator[None]:
    """A text may be longer than ``csv`` expects, and its limit holds for the whole process."""
    limit = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(limit)


def _no_formula(cell: str) -> str:
    """The apostrophe keeps a spreadsheet from running a cell as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def _as_text(cell: str) -> str:
    return f"'{cell}" if _NUMBER_OR_DATE.fullmatch(cell) else _no_formula(cell)

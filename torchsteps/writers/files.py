"""Logs that are one text file with a row for each record."""

import csv
import io
import itertools
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, ClassVar

from ..engine.context.context import running
from ..engine.pieces.slot import slot_of
from ..results.value_parts import MOST_CLASSES
from ..results.values import join
from ..support import keys
from ..support.errors import PipeError, warn
from .entry import Entry, not_numbers
from .links import keep_inside
from .writer import Writer, check_path, draws_nothing, unreserved

_FORMULA = re.compile(r"[\t\r']|[\s\x00-\x1f]*+[=+\-@\uff1d\uff0b\uff0d\uff20]")  # also in full width
_NUMBER_OR_DATE = re.compile(r"[\s($.]*+\d[\d\s.,:/%)e+-]*+|true|false", re.IGNORECASE)


class _File(Writer):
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
        if _owner(self.path.resolve()) != self.context.run_id:
            keep_inside(self.path)
        path = self.path.resolve()
        _claim(path, self.context.run_id, self.hyperparameters)
        try:
            with path.open("a+b") as file:
                file.seek(0)
                held, size = self._scan(file)
                file.truncate(size)
        except (ValueError, csv.Error) as fault:
            path.rename(aside := _free_aside(path, "edited"))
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
        held = size = read = blank = 0
        last, records = -1, self.context.records
        for number, row in enumerate(self._rows(file)):
            read += len(row)
            if not row.strip():
                blank += 1
                continue
            index = self._index(row.decode("utf-8-sig"), number)
            if blank or (index is not None and index <= last):
                raise ValueError("it has empty lines" if blank else "its rows are not in order")
            last = last if index is None else index
            if last < records:
                held, size = last + 1, read
        file.seek(read)
        if (rest := file.read()).strip() and not self._is_torn(rest, read == 0, last + 1 < records):
            raise ValueError("its last row is not complete")
        return held, size

    def close(self) -> None:
        """Close the file."""
        if file := vars(self).pop("_file", None):
            file.close()

    def _append(self, row: bytes) -> None:
        found = os.fstat(self._file.fileno())
        path = Path(self._file.name)
        is_there = found.st_nlink and (path.exists() or _aside(path, self.context.run_id).exists())
        if not is_there or found.st_size != self._size:  # The log is opened again later, and completed.
            raise OSError("another program has changed, moved or removed the file")
        self._size += len(row)
        self._file.write(row)
        self._file.flush()

    def _rows(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        """The rows that are complete."""
        return (line for line in lines if line.endswith(b"\n"))

    def _index(self, row: str, number: int) -> int | None:
        """The record in a row, or None in a header."""
        raise NotImplementedError

    def _is_torn(self, rest: bytes, is_first: bool, is_saved: bool) -> bool:
        """Whether this is the start of a row of ours, and writing it again loses nothing."""
        raise NotImplementedError

    def _has_text(self) -> bool:
        return bool(running.run.state.history.others)


@draws_nothing
class JSONL(_File):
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

    def _index(self, row: str, number: int) -> int:
        found = json.loads(row)
        if not isinstance(found, dict) or not isinstance(found.get(keys.LOG_RECORD), int | float):
            raise ValueError(f"line {number + 1} has no record")
        return int(found[keys.LOG_RECORD])

    def _is_torn(self, rest: bytes, is_first: bool, is_saved: bool) -> bool:
        return rest.startswith(b"{") and b"\r" not in rest and not (is_saved and self._has_text())


@draws_nothing
class CSV(_File):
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
        self._columns: dict[str, None] = {}
        held = super().open()
        self._file.seek(0)
        header = next(self._rows(self._file), b"").decode("utf-8-sig")
        self._columns = dict.fromkeys(_cells(header))
        return held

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
            places = (place for place in running.run.places if slot_of(place.piece).saved_as == keys.Piece.METRIC)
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
        if (aside := _aside(path, self.context.run_id)).exists():  # A run that began later has taken the path.
            path = aside
        self._columns.update(dict.fromkeys(names))
        self._file.seek(0)
        rows = itertools.islice(self._rows(self._file), 1, None)
        padded = (row.rstrip(b"\r\n") + b"," * len(names) + b"\r\n" for row in rows)
        draft = _draft(path, itertools.chain([_line(self._columns)], padded))
        self.close()  # Windows replaces no file that is open.
        draft.replace(path)
        self._use(path)

    def _rows(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        parts, quotes = [], 0
        for line in super()._rows(lines):
            parts.append(line)
            quotes += line.count(b'"')
            if quotes % 2 == 0:  # Otherwise the line ends inside a cell.
                yield b"".join(parts)
                parts = []

    def _index(self, row: str, number: int) -> int | None:
        is_quoted = '"' in row or number == 0
        cells = _cells(row) if is_quoted else row.rstrip("\r\n").split(",")
        if number == 0:
            self._columns = dict.fromkeys(cells)
            if tuple(cells[:3]) != keys.LOG_ROW.names or len(self._columns) != len(cells):
                raise ValueError(f"its first line does not begin with {','.join(keys.LOG_ROW.names)}")
            return None
        numbers = running.run.state.history.columns
        named = zip(self._columns, cells, strict=False) if is_quoted else ()
        has_comma = any("," in cell and name in numbers for name, cell in named)
        if len(cells) != len(self._columns) or not all(map(str.isdecimal, cells[:3])) or has_comma:
            raise ValueError(f"row {number + 1} has another form")
        return int(cells[0])

    def _is_torn(self, rest: bytes, is_first: bool, is_saved: bool) -> bool:
        start = ",".join(keys.LOG_ROW.names).encode()
        if is_first:
            return start.startswith(rest[: len(start)]) and b"\r" not in rest.rstrip()
        return bool(re.match(rb"\d+(,|$)", rest)) and not (is_saved and self._has_text())


def _when(entry: Entry) -> dict[str, Any]:
    return keys.LOG_ROW.pack(entry.index, entry.epoch, entry.step)


def _line(cells: Iterable[Any]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerow(cells)
    return text.getvalue().encode()


def _cells(row: str) -> list[str]:
    limit = csv.field_size_limit(max(len(row), csv.field_size_limit()))  # A text may be longer than csv expects.
    try:
        return next(csv.reader([row], strict=True), [])
    finally:
        csv.field_size_limit(limit)


def _no_formula(cell: str) -> str:
    """The apostrophe keeps a spreadsheet from running a cell as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def _as_text(cell: str) -> str:
    return f"'{cell}" if _NUMBER_OR_DATE.fullmatch(cell) else _no_formula(cell)


def _draft(path: Path, parts: Iterable[bytes]) -> Path:
    draft = path.with_name(f".{path.name}.tmp")
    draft.unlink(missing_ok=True)  # It may be a link.
    with draft.open("xb") as file:
        file.writelines(parts)
        file.flush()
        os.fsync(file.fileno())
    return draft


def _label(path: Path) -> Path:
    """The file that says whose log this is."""
    return path.with_name(f"{path.name}.json")


def _aside(path: Path, run_id: str) -> Path:
    return path.with_stem(f"{path.stem}.{run_id[:8]}")


def _free_aside(path: Path, word: str) -> Path:
    names = (path.with_stem(f"{path.stem}.{word[:8]}{f'-{number}' * (number > 1)}") for number in itertools.count(1))
    return next(aside for aside in names if not (os.path.lexists(aside) or os.path.lexists(_label(aside))))


def _owner(path: Path) -> str | None:
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        run_id, _ = keys.LOG_LABEL.unpack(json.loads(_label(path).read_bytes()))
        return str(run_id) if str(run_id).isalnum() else None
    return None


def _claim(path: Path, run_id: str, hyperparameters: Mapping[str, Any]) -> None:
    """Move another run's log out of the way, and bring this run's back if it was moved so."""
    if path.exists() and not path.is_file():
        raise OSError(f"{path} is not a regular file")
    path.parent.mkdir(parents=True, exist_ok=True)
    if (owner := _owner(path)) != run_id and path.exists() and path.stat().st_size:
        path.rename(aside := _free_aside(path, owner or "old"))
        with suppress(FileNotFoundError):
            _label(path).replace(_label(aside))
        warn(f"{path} was not written by this run, so it is now {aside.name}.")
    if owner is None and _label(path).exists():
        _label(path).rename(aside := _free_aside(_label(path), "old"))
        warn(f"{_label(path)} was not written by torchsteps, so it is now {aside.name}.")
    label = json.dumps(keys.LOG_LABEL.pack(run_id, hyperparameters), indent=2)
    _draft(_label(path), [f"{label}\n".encode()]).replace(_label(path))
    if _owner(own := _aside(path, run_id)) == run_id and own.exists() and not own.is_symlink():
        own.replace(path)
        _label(own).unlink()

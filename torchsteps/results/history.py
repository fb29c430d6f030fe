"""The numbers that a run has produced, kept compactly and read from their device only on demand."""

from array import array
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..support.containers import detach
from ..support.scalars import as_scalar, is_scalar, to_python
from ..support.sums import ScalarBuffer
from ..support.tensors import raw_bytes
from ..support.transfers import is_remote, kept, kept_inside
from .value_parts import IMAGINARY, REAL, complex_parts, is_complex, is_per_class
from .values import Record, unread

BLOCK = 65536
_BOOL, _INT, _FLOAT, _COMPLEX_PART = "bool", "int", "float", "complex"  # the types of a column, as they are saved
_TYPES = {_BOOL: bool, _INT: int, _FLOAT: float, _COMPLEX_PART: float}
_LOSSES = "losses"  # the saved name of that column


class SavedHistory(NamedTuple):
    """What ``History.state_dict`` gives."""

    records: int
    types: dict[str, str]  # by name, in the order of the columns' numbers
    others: dict[str, Any]
    tails: dict[str, Tensor]  # of each column, the numbers after its last full block
    blocks: dict[str, Tensor]


class Column:
    """Numbers that are only ever appended. A full block never changes again, so it is saved only once."""

    def __init__(self) -> None:
        self.count = 0
        self._blocks: list[Tensor] = []
        self._tail = array("d")
        self._unread: list[Tensor] = []
        self._pending = ScalarBuffer()

    def append(self, value: Any) -> None:
        if isinstance(value, Tensor):
            if not self._pending.put(value):
                self._unread.append(self._pending.take())
                if self._unread[-1].is_cpu:  # Reading costs no wait there.
                    self._read()
                self._pending.put(value)
        else:
            if self._pending.count or len(self._tail) >= BLOCK:
                self._read()
            self._tail.append(value)
        self.count += 1

    def unread(self) -> list[Tensor]:
        """The numbers that are still in tensors."""
        if self._pending.count:
            self._unread.append(self._pending.take())
        return self._unread

    def read_from(self, copy_of: Callable[[Tensor], Tensor]) -> None:
        """Read those from their copies in host memory."""
        self._unread = list(map(copy_of, self.unread()))
        self._read()

    def _read(self) -> None:
        for values in self.unread():
            self._tail.extend(values.tolist())
        self._unread = []
        if full := len(self._tail) // BLOCK * BLOCK:
            self._blocks += [_to_tensor(self._tail[start : start + BLOCK]) for start in range(0, full, BLOCK)]
            del self._tail[:full]

    def tensor(self) -> Tensor:
        self._read()
        return torch.cat([*self._blocks, _to_tensor(self._tail)])

    def add_to(self, values: "array[float]", start: int) -> None:
        """Append the numbers from ``start`` on."""
        self._read()
        for index in range(start // BLOCK, len(self._blocks)):
            values.frombytes(bytes(raw_bytes(self._blocks[index][max(0, start - index * BLOCK) :])))
        values.extend(self._tail[max(0, start - len(self._blocks) * BLOCK) :])

    def at(self, index: int) -> float:
        self._read()
        block, place = divmod(index, BLOCK)
        return float(self._blocks[block][place]) if block < len(self._blocks) else self._tail[place]

    def last(self) -> float:
        self._read()
        return self._tail[-1] if self._tail else float(self._blocks[-1][-1])

    def save(self, name: str, tails: dict[str, Tensor], blocks: dict[str, Tensor]) -> None:
        self._read()
        tails[name] = _to_tensor(self._tail)
        blocks.update({f"{name}-{index}": block for index, block in enumerate(self._blocks)})

    @classmethod
    def load(cls, name: str, tails: dict[str, Tensor], blocks: dict[str, Tensor]) -> "Column":
        column = cls()
        while (key := f"{name}-{len(column._blocks)}") in blocks:
            column._blocks.append(blocks[key])
        column._tail.extend(tails[name].tolist())
        column.count = BLOCK * len(column._blocks) + len(column._tail)
        return column


def _to_tensor(values: "array[float]") -> Tensor:
    if not values:
        return torch.empty(0, dtype=torch.float64, device="cpu")
    return torch.frombuffer(values, dtype=torch.float64).clone()


def _type_of(value: Any) -> str:
    if isinstance(value, Tensor):
        if value.is_floating_point():
            return _FLOAT
        return _BOOL if value.dtype is torch.bool else _INT
    value = to_python(value)
    if isinstance(value, bool):
        return _BOOL
    return _INT if isinstance(value, int) else _FLOAT


class History:
    """Every scalar of every record, the latest of whatever else records held, and the loss of every step.

    A complex number takes two names, one for each of its parts.
    """

    FIELDS = ("values", "steps", "epochs", "records")

    def __init__(self) -> None:
        self.records = 0
        self.losses = Column()
        self.columns: dict[str, tuple[Column, ...]] = {}
        self.types: dict[str, str] = {}
        self.others: dict[str, Any] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.columns or name in self.others

    def count(self, name: str) -> int:
        return self.columns[name][0].count if name in self.columns else 0

    def on_devices(self) -> list[Tensor]:
        """What a save needs of them."""
        others = [value for name, value in self.others.items() if self._is_saved(name, value)]
        unread = [values for column in self._of_values() for values in column.unread()]
        return list(filter(is_remote, [*unread, *others]))

    def read_from(self, copy_of: Callable[[Tensor], Tensor]) -> None:
        """Read all numbers with no wait, given their copies in host memory."""
        for column in self._of_values():
            column.read_from(copy_of)

    def _of_values(self) -> list[Column]:
        return [self.losses, *(columns[0] for columns in self.columns.values())]

    def losses_since(self, step: int) -> list[float]:
        """The losses of the steps after this one, without a copy of all before them."""
        losses = array("d")
        self.losses.add_to(losses, step)
        return losses.tolist()

    def losses_between(self, step: int, last: int) -> list[float]:
        """Those of the steps after the first of the two, up to the second."""
        return [self.losses.at(index) for index in range(step, min(last, self.losses.count))]

    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.columns, *self.others]))

    def add(self, record: Record) -> None:
        self.records += 1
        for name, value in unread(record).items():
            if is_scalar(value):
                self.others.pop(name, None)
                self._append(name, value, _type_of(value), record)
            elif is_complex(value):
                self.others[name] = None  # Only so that the name is known.
                for part, number in complex_parts(name, value).items():
                    self._append(part, number, _COMPLEX_PART, record)
            else:
                self.others[name] = kept(value) if isinstance(value, Tensor) else kept_inside(detach(value))
                if is_scalar(scalar := as_scalar(self.others[name])):
                    self._append(name, scalar, _type_of(scalar), record)

    def _append(self, name: str, value: Any, kind: str, record: Record) -> None:
        if name not in self.columns:
            self.columns[name] = tuple(Column() for _ in self.FIELDS)
        if self.types.setdefault(name, kind) != kind:
            self.types[name] = _FLOAT
        numbers = value, record.step, record.epoch, record.index
        for column, number in zip(self.columns[name], numbers, strict=True):
            column.append(number)

    def last(self) -> dict[str, Any]:
        """The latest scalar of every name."""
        return {name: _TYPES[self.types[name]](columns[0].last()) for name, columns in self.columns.items()}

    def read(self, field: str) -> dict[str, list[Any]]:
        """One of ``FIELDS`` for every name, as Python numbers."""
        index = self.FIELDS.index(field)
        result = {}
        for name, columns in self.columns.items():
            kind = _TYPES[self.types[name]] if field == "values" else int
            result[name] = list(map(kind, columns[index].tensor().tolist()))
        return result

    def read_whole(self, field: str) -> dict[str, list[Any]]:
        """Like :meth:`read`, with the parts of complex numbers joined."""
        result = self.read(field)
        halves = {name for name, kind in self.types.items() if kind == _COMPLEX_PART}
        for name in dict.fromkeys(half.rpartition("/")[0] for half in result if half in halves):
            real, imaginary = f"{name}/{REAL}", f"{name}/{IMAGINARY}"
            if {real, imaginary} <= halves:
                items, imaginaries = result.pop(real), result.pop(imaginary)
                if field == "values":
                    items = list(map(complex, items, imaginaries))
                # In some records the name may have held a real number.
                by_record = dict(zip(self._records_of(real), items, strict=True))
                by_record.update(zip(self._records_of(name), result.get(name, ()), strict=True))
                result[name] = [by_record[index] for index in sorted(by_record)]
        return result

    def _records_of(self, name: str) -> list[float]:
        return self.columns[name][self.FIELDS.index("records")].tensor().tolist() if name in self.columns else []

    def counts(self) -> list[int]:
        return [columns[0].count for columns in self.columns.values()]

    def since(self, counts: list[int]) -> tuple[list[int], list[Tensor]]:
        """For each name, how many values it has got since it had so many. And those, joined for each of ``FIELDS``."""
        starts = [*counts, *[0] * (len(self.columns) - len(counts))]
        joined = [array("d") for _ in self.FIELDS]
        for columns, start in zip(self.columns.values(), starts, strict=True):
            for column, values in zip(columns, joined, strict=True):
                column.add_to(values, start)
        return [now - start for now, start in zip(self.counts(), starts, strict=True)], list(map(_to_tensor, joined))

    def state_dict(self, with_values: bool = True) -> dict[str, Any]:
        tails: dict[str, Tensor] = {}
        blocks: dict[str, Tensor] = {}
        self.losses.save(_LOSSES, tails, blocks)
        if with_values:
            for number, columns in enumerate(self.columns.values()):
                for field, column in zip(self.FIELDS, columns, strict=True):
                    column.save(f"{field}{number}", tails, blocks)
        others = {name: value if self._is_saved(name, value) else None for name, value in self.others.items()}
        return SavedHistory(self.records, dict(self.types), others, tails, blocks)._asdict()

    def _is_saved(self, name: str, value: Any) -> bool:
        """Of what is no scalar, text and the values of classes are saved, and otherwise only the name."""
        return isinstance(value, str) or (f"{name}/0" in self.columns and is_per_class(value))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = SavedHistory(**state)
        self.records = saved.records
        self.types = dict(saved.types)
        self.others = dict(saved.others)
        self.losses = Column.load(_LOSSES, saved.tails, saved.blocks)
        self.columns = {
            name: tuple(Column.load(f"{field}{number}", saved.tails, saved.blocks) for field in self.FIELDS)
            for number, name in enumerate(self.types)
        }


class LossMap(Mapping[int, float]):
    """The loss of each optimizer step, by its number from 1. A dict would take ten times the memory."""

    def __init__(self, losses: Tensor) -> None:
        self._losses = array("d")
        for part in losses.split(BLOCK):
            self._losses.extend(part.tolist())

    def __getitem__(self, step: int) -> float:
        if step not in range(1, len(self._losses) + 1):
            raise KeyError(step)
        return self._losses[int(step) - 1]

    def __iter__(self) -> Iterator[int]:
        return iter(range(1, len(self._losses) + 1))

    def __len__(self) -> int:
        return len(self._losses)

    def __repr__(self) -> str:
        if len(self) <= 6:
            return repr(dict(self))
        return f"{{1: {self[1]}, 2: {self[2]}, ..., {len(self)}: {self[len(self)]}}}"

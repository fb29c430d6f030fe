"""Records from the middle of a pass, whose numbers are still on a device."""

from collections.abc import Iterator
from typing import Any

from ..results.values import Record, unread, with_values
from ..support.scalars import is_scalar
from ..support.transfers import Arrivals, is_remote


class WaitingRecords:
    """Holds records back, in their order, until their numbers can be read without a wait."""

    def __init__(self) -> None:
        self._coming = Arrivals[str | Record]()
        self._values: dict[str, Any] = {}

    def __bool__(self) -> bool:
        return bool(self._coming)

    def holds_back(self, record: Record) -> bool:
        values = unread(record)
        if record.ends_epoch or not (self._coming or any(map(is_remote, values.values()))):
            return False
        if not all(map(is_scalar, values.values())):  # A picture may change.
            return False
        for name, value in values.items():
            self._coming.send(name, value)
        self._coming.send(Record({}, record.epoch, record.step, False, record.index), None)
        return True

    def take(self, wait: bool) -> Iterator[Record]:
        for key, value in self._coming.take(wait):
            if isinstance(key, str):
                self._values[key] = value
            else:
                values, self._values = self._values, {}
                yield with_values(key, values)

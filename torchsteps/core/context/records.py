"""How reported values become records, pass the ops after ``Epoch``, and reach the history."""

from collections.abc import Callable, Mapping
from typing import Any

from ..results.state import RunState
from ..results.values import NOTHING, Named, Record, join
from .stops import Stops


class Records:
    def __init__(self, state: RunState, stops: Stops) -> None:
        self._state, self._stops = state, stops
        self.logged: dict[str, Any] = {}  # since the latest record
        self.ops: Callable[[Record], Record] | None = None
        self.first_values: Callable[[], Any] | None = None  # what those ops report before the first epoch
        self.in_record = False  # some of the ops have seen a record, and others have not
        self.ends_epoch = False  # that record does
        self.not_yet_run: dict[Any, str] = {}  # pieces that have not had a turn, and the prefixes of their names

    def publish(self, prefix: str, value: Any = NOTHING, *, ends_epoch: bool = False) -> None:
        """Make a record of what leaves a loop, and of what was logged."""
        state, values = self._state, Named()
        values.include(prefix, value)
        if self.logged:
            values.update({join(prefix, name): item for name, item in self.logged.items()})
            self.logged = {}
        if not (values or ends_epoch):
            return
        record = Record(values, state.epoch, state.step, ends_epoch, state.history.records)
        if self.ops is not None:
            before, self.in_record, self.ends_epoch = (self.in_record, self.ends_epoch), True, ends_epoch
            try:
                record = self.ops(record)
            finally:
                self.in_record, self.ends_epoch = before
        state.history.add(record)
        self._stops.remember_if_final()

    def before_first_epoch(self) -> Any:
        self.in_record = True
        try:
            return self.first_values() if self.first_values else NOTHING
        finally:
            self.in_record = False

    def expects(self, name: str, seen: Mapping[str, Any]) -> bool:
        """Whether ``name`` has come before, or may yet come from a piece that has not had a turn."""
        if name in seen or name in self._state.history:
            return True
        return any(not prefix or f"{name}/".startswith(f"{prefix}/") for prefix in self.not_yet_run.values())

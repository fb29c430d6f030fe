"""Rows in a W&B run that is not ours alone: one that the script has opened, or a trial of a sweep."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .entry import Entry
from .wandb_offline import RECORD, RUN_ID, earlier_starts

_EPOCH = "torchsteps/epoch"
_STEP = "torchsteps/step"


@dataclass
class _Logged:
    """What the writers of this process have given one W&B run. It outlasts a ``run()``."""

    held: dict[str, int] = field(default_factory=dict)  # records, by our run's id
    defined: set[str] = field(default_factory=set)
    row: dict[str, Any] = field(default_factory=dict)  # what we have put in the row that is still open
    row_step: int = -1


_logged: "weakref.WeakKeyDictionary[Any, _Logged]" = weakref.WeakKeyDictionary()


class SharedRun:
    """W&B drops a row whose step is behind its own, so we move that step only when we cannot do without a new row."""

    def __init__(self, run: Any, run_id: str, is_joined: bool) -> None:
        self._run = run
        self._run_id = run_id
        self._commits = not is_joined or run.settings.mode == "shared"  # In that mode nobody sets a step.
        self._logged = _logged.setdefault(run, _Logged())
        if not self._logged.held:
            for name in (RUN_ID, RECORD, _EPOCH, _STEP):
                run.define_metric(name, hidden=True)

    def held(self) -> int:
        """How many of our run's records it has. It may also hold those of other pipes."""
        if self._run_id not in self._logged.held:
            self._logged.held[self._run_id] = self._held_from_earlier_starts()
        return self._logged.held[self._run_id]

    def _held_from_earlier_starts(self) -> int:
        run = self._run
        if run.offline:
            return max((start.records.get(self._run_id, 0) for start in earlier_starts(run)), default=0)
        return int(run.summary.get(RECORD)) + 1 if run.summary.get(RUN_ID) == self._run_id else 0

    def log(self, values: Mapping[str, Any], entry: Entry) -> None:
        for name in values.keys() - self._logged.defined:  # Not "*", which would change the script's charts too.
            self._run.define_metric(name, step_metric=_STEP)
        self._logged.defined.update(values)
        place = {RUN_ID: self._run_id, RECORD: entry.index, _EPOCH: entry.epoch, _STEP: entry.step}
        if not self._commits:
            self._make_room(values, place)
        self._run.log({**values, **place}, commit=self._commits)
        self._logged.held[self._run_id] = entry.index + 1

    def _make_room(self, values: Mapping[str, Any], place: Mapping[str, Any]) -> None:
        """End the open row if it holds one of these names, or values of ours from another step."""
        logged, step = self._logged, self._run.step
        if step != logged.row_step:
            logged.row = {}
        elif logged.row.keys() & values.keys() or any(logged.row[x] != place[x] for x in (RUN_ID, _EPOCH, _STEP)):
            self._run.log({}, commit=True)
            logged.row = {}
            step += 1
        logged.row |= {**values, **place}
        logged.row_step = step

    def leave(self) -> None:
        """The last row stays open for the script, which may want to read it in the summary."""
        if numbers := {name: value for name, value in self._logged.row.items() if isinstance(value, int | float | str)}:
            self._run.summary.update(numbers)

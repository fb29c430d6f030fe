"""Rows in a W&B run that is not ours alone: one that the script has opened, or a trial of a sweep."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..support import keys
from .entry import Entry
from .wandb_files import values_of

_RUN_ID, _RECORD, _, _STEP = keys.WANDB_PLACE.names


@dataclass
class _Known:
    """What the writers of this process have given one W&B run. It outlasts a ``run()``."""

    held: dict[str, int] = field(default_factory=dict)  # records, by our run's id
    defined: set[str] = field(default_factory=set)
    row: dict[str, Any] = field(default_factory=dict)  # what we have put in the row that is still open
    row_step: int = -1


_known: "weakref.WeakKeyDictionary[Any, _Known]" = weakref.WeakKeyDictionary()


class SharedRun:
    """W&B drops a row whose step is behind its own, so we move that step only when we cannot do without a new row."""

    def __init__(self, run: Any, run_id: str, is_joined: bool) -> None:
        self._run, self._run_id = run, run_id
        self._commits = not is_joined or run.settings.mode == "shared"  # In that mode nobody sets a step.
        self._known = _known.setdefault(run, _Known())
        for name in keys.WANDB_PLACE.names if not self._known.held else ():
            run.define_metric(name, hidden=True)

    def held(self) -> int:
        """How many of our run's records it has. It may also hold those of other pipes."""
        run = self._run
        if self._run_id not in self._known.held:
            if run.offline:
                paths = Path(run.dir).parents[1].glob(f"offline-run-*/run-{run.id}.wandb")
                rows = [row for path in paths for row in values_of(path, (_RUN_ID, _RECORD))]
            else:
                rows = [{name: run.summary.get(name) for name in (_RUN_ID, _RECORD)}]
            ours = (int(row[_RECORD]) + 1 for row in rows if row.get(_RUN_ID) == self._run_id)
            self._known.held[self._run_id] = max(ours, default=0)
        return self._known.held[self._run_id]

    def log(self, values: Mapping[str, Any], entry: Entry) -> None:
        run, known = self._run, self._known
        for name in values.keys() - known.defined:  # Not "*", which would change the script's charts too.
            run.define_metric(name, step_metric=_STEP)
        known.defined.update(values)
        place = keys.WANDB_PLACE.pack(self._run_id, entry.index, entry.epoch, entry.step)
        if not self._commits:
            if (step := run.step) != known.row_step:
                known.row = {}
            elif known.row.keys() & values.keys() or any(known.row[x] != place[x] for x in place if x != _RECORD):
                run.log({}, commit=True)
                known.row, step = {}, step + 1
            known.row, known.row_step = {**known.row, **values, **place}, step
        run.log({**values, **place}, commit=self._commits)
        known.held[self._run_id] = entry.index + 1

    def leave(self) -> None:
        """The last row stays open for the script, which may want to read it in the summary."""
        if numbers := {name: value for name, value in self._known.row.items() if isinstance(value, int | float | str)}:
            self._run.summary.update(numbers)

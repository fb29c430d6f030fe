"""Moving a schedule that was changed on purpose from its start to the step of the run."""

import copy
import warnings
from collections.abc import Collection
from typing import Any

from ...drivers.optimize import scheduler_calls as calls
from ...drivers.optimize.schedulers import PlannedScheduler
from ...engine.context.context import running
from ..traits.schedules import UsedScheduler, advance, counters, optimizers_of

_SCHEDULED = ("lr", "momentum", "betas")


class NewSchedules:
    """Make it before anything is loaded.

    Attributes:
        schedulers: The changed ones, and those that share an optimizer with them. Their saved state is not loaded.
    """

    def __init__(self, used: dict[str, UsedScheduler], changed: Collection[str]) -> None:
        movable = {name: one for name, one in used.items() if _can_be_moved(one.scheduler)}
        optimizers = {id(x): x for name in changed if name in movable for x in optimizers_of(used[name].scheduler)}
        self.schedulers = {
            name: one
            for name, one in movable.items()
            if not optimizers.keys().isdisjoint(map(id, optimizers_of(one.scheduler)))
        }
        self._first_settings = [(x, list(map(_scheduled, x.param_groups))) for x in optimizers.values()]
        self._first_counters = [counters(one.scheduler) for one in self.schedulers.values()]

    def move_on(self, states: dict[str, Any]) -> None:
        """Call this when all else is loaded, with the saved states of the schedulers."""
        self._rewind()
        counts = {name: _steps_made(one.piece, states.get(name)) for name, one in self.schedulers.items()}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch takes this for stepping in the wrong order.
            for step in range(max(counts.values(), default=0)):
                for name, count in counts.items():
                    if step < count:
                        advance(self.schedulers[name].scheduler, step + 1)

    def _rewind(self) -> None:
        """The optimizers have been loaded, and so have counters that are plain attributes."""
        for optimizer, groups in self._first_settings:
            for group, settings in zip(optimizer.param_groups, groups, strict=False):
                group.update(settings)
        for first in self._first_counters:
            for (_, name), (part, value) in first.items():
                vars(part)[name] = value


def _can_be_moved(scheduler: Any) -> bool:
    """A planned scheduler moves itself, and one that goes by a value would need the values."""
    return not isinstance(scheduler, PlannedScheduler) and not calls.needs_value(scheduler)


def _scheduled(group: dict[str, Any]) -> dict[str, Any]:
    return {key: copy.deepcopy(value) for key, value in group.items() if key.endswith(_SCHEDULED)}


def _steps_made(piece: Any, state: Any) -> int:
    run = running.run
    if isinstance(state, dict) and type(state.get("last_epoch")) is int:
        return int(state["last_epoch"])
    if piece is None:
        return run.state.epoch
    with run.at(run.place_of(piece)):
        return int(type(piece).scheduler_steps(piece))

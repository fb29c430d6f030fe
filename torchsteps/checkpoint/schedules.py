"""Telling one schedule from another by the rates that it gives, and moving a new one on to the run's step."""

import contextlib
import copy
import io
import math
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..drivers.optimize import scheduler_calls as calls
from ..drivers.optimize.optimize import Optimize
from ..drivers.optimize.schedulers import PlannedScheduler
from ..engine.context.context import running
from ..engine.pieces.inventory import Inventory, free_name
from ..engine.pieces.piece import Piece
from ..engine.pieces.slot import label_of
from ..engine.pieces.updater import counts_of, name_in_loop
from ..ops.schedule import Schedule
from ..results.values import join
from ..state import walk
from ..state.undo import undone
from ..support import keys
from ..support.errors import as_builtin, is_config
from ..support.keys import Setting
from ..support.modules import is_optimizer
from ..support.tensors import to_python

# A copy makes so many steps one by one, and then jumps on to so many later ones.
_STEPS, _JUMPS, _FURTHEST = 1024, 64, 2**24
_BLOCK = 16  # steps whose rates are summed
_SCHEDULED = ("lr", "momentum", "betas")


@dataclass
class Held:
    scheduler: Any
    piece: Piece | None  # the one that steps it

    @property
    def optimizers(self) -> list[Any]:
        own = getattr(self.scheduler, "optimizer", None)
        found = (
            item.thing for item in walk.search(self.scheduler, lambda item: not item.holder or walk.is_helper(item))
        )
        return [own] if is_optimizer(own) else list(filter(is_optimizer, found))


def find(inventory: Inventory) -> dict[str, Held]:
    held = {name: Held(item, None) for name, item in inventory.objects.items() if isinstance(item, LRScheduler)}
    for place in running.run.places:
        piece = place.piece
        own = (
            piece.schedulers
            if isinstance(piece, Optimize)
            else [piece.scheduler]
            if isinstance(piece, Schedule)
            else []
        )
        for scheduler in own:
            name = inventory.name_of(scheduler) or free_name(
                join(*place.scope.path, label_of(piece), "scheduler"), held
            )
            held[name] = Held(scheduler, piece)
    return held


class _StandIn(Optimizer):
    """Has an optimizer's settings, and changes no weight."""

    def __init__(self, optimizer: Any, groups: list[dict[str, Any]]) -> None:
        self.defaults, self.state = dict(getattr(optimizer, "defaults", {})), {}  # type: ignore[assignment]
        self.param_groups = [
            {
                **copy.deepcopy({key: value for key, value in settings.items() if key != "params"}),
                "params": own["params"],
            }
            for settings, own in zip(groups, optimizer.param_groups, strict=False)
        ]

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        pass

    def zero_grad(self, set_to_none: bool = True) -> None:
        pass


def _trial(held: Held, total: int | None) -> tuple[Any, list[dict[str, Any]]]:
    """A scheduler to try, and the groups whose rates it sets."""
    scheduler = held.scheduler
    if isinstance(scheduler, PlannedScheduler):
        groups = [{**group, "lr": group.get("initial_lr", group["lr"])} for group in scheduler.original]
        built = calls.build(scheduler.factory, stand_in := _StandIn(scheduler.optimizer, groups), total or 1)
        return built, getattr(built, "optimizer", stand_in).param_groups
    memo: dict[int, Any] = {}
    for found in walk.search(scheduler, lambda item: not item.holder or walk.is_helper(item)):
        thing = found.thing
        is_large = isinstance(thing, (nn.Module, *walk.DATA)) or (isinstance(thing, Tensor) and thing.numel() > 1)
        if found.holder and not is_optimizer(thing) and (is_large or walk.is_ours(thing) or walk.is_live(thing)):
            memo[id(thing)] = thing
    groups = []
    for optimizer in held.optimizers:
        memo[id(optimizer)] = stand_in = _StandIn(optimizer, optimizer.param_groups)
        memo.update(zip(map(id, optimizer.param_groups), stand_in.param_groups, strict=True))
        groups += stand_in.param_groups
    return copy.deepcopy(scheduler, memo), groups


def _counters(scheduler: Any) -> dict[tuple[int, str], tuple[Any, int]]:
    parts = [found.thing for found in walk.search(scheduler, walk.is_helper) if hasattr(found.thing, "__dict__")]
    return {(id(x), name): (x, value) for x in parts for name, value in vars(x).items() if type(value) is int}


def _advance(scheduler: Any, count: int) -> None:
    if calls.needs_value(scheduler) or calls.goes_by_epochs(scheduler):
        calls.after_epoch(scheduler, count, count, 1.0)  # To ReduceLROnPlateau, that is a plateau.
    else:
        calls.after_update(scheduler, count)


def _rates(scheduler: Any, groups: list[dict[str, Any]], total: int | None) -> Iterator[tuple[int, float]]:
    """Some steps, and the rates there as one number. It does not depend on the rate that the schedule starts from."""
    scales = [float(group.get("initial_lr", group["lr"])) or 1.0 for group in groups]
    before = _counters(scheduler)

    def rate() -> float:
        return sum(
            number * float(x["lr"]) / scale for number, (x, scale) in enumerate(zip(groups, scales, strict=True), 1)
        )

    for step in range(min(_STEPS, total or _STEPS)):
        yield step, rate()
        _advance(scheduler, step + 1)
    if total and total <= _STEPS:
        return
    counters = [
        (part, name)
        for (number, name), (part, value) in _counters(scheduler).items()
        if name == "last_epoch" or value - before.get((number, name), (None, value))[1] == _STEPS
    ]
    for jump in range(1, _JUMPS + 1) if counters or calls.takes_count(scheduler) else ():
        step = round(_STEPS * ((total or _FURTHEST) / _STEPS) ** (jump / _JUMPS)) - 1
        for part, name in counters:
            vars(part)[name] = step - 1
        _advance(scheduler, step)
        yield step, rate()


def _settings(state: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """A change that comes too late for the steps that are tried, such as a milestone, shows here."""
    state = as_builtin(state) if is_config(state) else state
    if isinstance(state, Counter):
        yield path, str(sorted(map(to_python, state.elements())))
    elif isinstance(state, (dict, list, tuple)):
        for key, item in state.items() if isinstance(state, dict) else enumerate(state):
            if "lr" not in str(key).split("_") and "lrs" not in str(key).split("_"):
                yield from _settings(item, f"{path}.{str(key).lstrip('_')}".lstrip("."))
    elif isinstance(value := to_python(state), (int, float, str)):
        yield path, value if not isinstance(value, float) or math.isfinite(value) else str(value)


def describe(held: Held, total: int | None = None) -> dict[str, Any]:
    """``total`` is the length to plan a schedule for, in place of the run's."""
    total = total or held.scheduler.total if isinstance(held.scheduler, PlannedScheduler) else None
    sums: dict[int, float] = {}
    settings: dict[str, Any] = {}
    quiet = contextlib.redirect_stdout(io.StringIO())
    # A schedule may raise once it is past its end. Its rates up to there are compared.
    with warnings.catch_warnings(), quiet, contextlib.suppress(Exception):
        warnings.simplefilter("ignore")
        code = held.scheduler.factory if isinstance(held.scheduler, PlannedScheduler) else held.scheduler
        with undone(code, "Trying the schedule", values=False):
            scheduler, groups = _trial(held, total)
            settings = dict(_settings(scheduler.state_dict())) if hasattr(scheduler, "state_dict") else {}
            for step, rate in _rates(scheduler, groups, total):
                block = step if step >= _STEPS else step - step % _BLOCK
                sums[block] = sums.get(block, 0.0) + (rate if math.isfinite(rate) else -1) * (1 + step - block)
    position = getattr(held.scheduler, "last_epoch", None)
    return keys.SCHEDULE.pack(total, position if type(position) is int else None, [*sums], [*sums.values()], settings)


def differences(
    saved: dict[str, Any], now: dict[str, Any], held: dict[str, Held], objects: dict[str, Any]
) -> dict[tuple[str, str], str]:
    """``objects`` are the saved states. A notebook may bring its scheduler as the saved run has left it."""
    found = {}
    for name in saved.keys() & held.keys():
        total, position, steps, sums, settings = keys.SCHEDULE.unpack(saved[name])
        scheduler = held[name].scheduler
        new = now[name] if keys.SCHEDULE.unpack(now[name])[0] == total else describe(held[name], total)
        _, new_position, _, new_sums, new_settings = keys.SCHEDULE.unpack(new)
        has_moved = None not in (position, new_position) and position != new_position
        if has_moved or (position is None and settings != new_settings == dict(_settings(objects.get(name)))):
            continue
        pairs = zip(steps, sums, new_sums, strict=False)
        step = next((step for step, old, new in pairs if not math.isclose(old, new, rel_tol=1e-6, abs_tol=1e-12)), None)
        others = [key for key in settings if new_settings.get(key, settings[key]) != settings[key]]
        words = [f"{key} was {settings[key]}, and is now {new_settings[key]}" for key in others[:3]]
        if step is not None:
            where = f"its step {step}" if step >= _STEPS else f"its steps {step} to {step + _BLOCK - 1}"
            words.insert(0, f"it gives other rates, first in {where}")
        if words:
            found[name, Setting.RATES] = f"{name}: {'; '.join(words)}"
            found.update({(name, key): "" for key in others if not isinstance(scheduler, PlannedScheduler)})
    return found


class Replay:
    """Moves schedules that were changed on purpose from their start to the run's step. Make it before any load."""

    def __init__(self, held: dict[str, Held], changed: set[str]) -> None:
        # One that goes by a value cannot be moved on, and a planned one moves itself.
        can = {
            name: one
            for name, one in held.items()
            if not isinstance(one.scheduler, PlannedScheduler) and not calls.needs_value(one.scheduler)
        }
        optimizers = {id(x): x for name in changed & can.keys() for x in can[name].optimizers}
        self.held = {name: one for name, one in can.items() if any(id(x) in optimizers for x in one.optimizers)}
        self._groups = [
            (optimizer, number, {key: copy.deepcopy(x) for key, x in group.items() if key.endswith(_SCHEDULED)})
            for optimizer in optimizers.values()
            for number, group in enumerate(optimizer.param_groups)
        ]
        self._fresh = {name: _counters(one.scheduler) for name, one in self.held.items()}

    def finish(self, objects: dict[str, Any]) -> None:
        """Call this when all else is loaded."""
        for optimizer, number, settings in self._groups:
            optimizer.param_groups[number].update(settings)
        for counters in self._fresh.values():  # Those that are plain attributes have just been loaded.
            for (_, name), (part, value) in counters.items():
                vars(part)[name] = value
        counts = {name: _steps_made(one, objects.get(name)) for name, one in self.held.items()}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch takes this for stepping in the wrong order.
            for step in range(max(counts.values(), default=0)):
                for name in (name for name, count in counts.items() if step < count):
                    _advance(self.held[name].scheduler, step + 1)


def _steps_made(held: Held, state: Any) -> int:
    run = running.run
    if isinstance(state, dict) and type(state.get("last_epoch")) is int:
        return int(state["last_epoch"])
    place = run.place_of(held.piece) if held.piece is not None else None
    if isinstance(held.piece, Optimize) and place is not None and place.scope.loop is not None:
        counts = counts_of(place.scope.loop.progress, name_in_loop(place.scope), 0, len(held.piece.optimizers))
        return counts.scheduler.total.completed
    return run.state.epoch

"""Telling one schedule from another by the rates that it gives. Only those show what a function in it does."""

import contextlib
import copy
import io
import math
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ...drivers.optimize import scheduler_calls as calls
from ...drivers.optimize.schedulers import PlannedScheduler
from ...engine.context.context import running
from ...engine.pieces.inventory import Inventory, free_name
from ...engine.pieces.slot import label_of
from ...engine.protocols import StepsSchedulers
from ...integrations.omegaconf import is_config
from ...results.values import join
from ...state import packages, walk
from ...state.undo import undone
from ...support.argument_checks import as_builtin
from ...support.modules import is_optimizer
from ...support.scalars import to_python
from .experiment import Changes

RATES = "rates"  # the trait of a schedule that has changed

# A copy of the scheduler makes so many steps one by one, and then jumps to so many later ones.
_STEPS = 1024
_JUMPS = 64
_FURTHEST = 2**24
_BLOCK = 16  # steps whose rates are summed


class ScheduleTraits(NamedTuple):
    """What a manifest holds of a schedule."""

    total: int | None  # the length that it was planned for, if it is planned
    position: int | None  # the steps that it had already made
    steps: list[int]
    sums: list[float]  # of the rates from each of those steps on
    settings: dict[str, Any]


class UsedScheduler(NamedTuple):
    scheduler: Any
    piece: Any  # the StepsSchedulers that steps it, or None


def find(inventory: Inventory) -> dict[str, UsedScheduler]:
    found = {name: UsedScheduler(x, None) for name, x in inventory.objects.items() if isinstance(x, LRScheduler)}
    for place in running.run.places:
        piece: Any = place.piece
        if isinstance(place.piece, StepsSchedulers):
            for scheduler in type(piece).stepped_schedulers(piece):
                unsaved = free_name(join(*place.scope.path, label_of(piece), "scheduler"), found)
                found[inventory.name_of(scheduler) or unsaved] = UsedScheduler(scheduler, piece)
    return found


def _parts(scheduler: Any) -> list[Any]:
    """The scheduler, and all that it holds in containers and helper objects."""
    return [found.thing for found in walk.search(scheduler, lambda item: not item.holder or walk.is_helper(item))]


def optimizers_of(scheduler: Any) -> list[Any]:
    own = getattr(scheduler, "optimizer", None)
    return [own] if is_optimizer(own) else list(filter(is_optimizer, _parts(scheduler)))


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


def _planned_trial(scheduler: PlannedScheduler, total: int | None) -> tuple[Any, list[dict[str, Any]]]:
    groups = [{**group, "lr": group.get("initial_lr", group["lr"])} for group in scheduler.original]
    stand_in = _StandIn(scheduler.optimizer, groups)
    built = calls.build(scheduler.factory, stand_in, total or 1)
    return built, getattr(built, "optimizer", stand_in).param_groups


def _trial(scheduler: Any) -> tuple[Any, list[dict[str, Any]]]:
    """A copy to try, and the groups whose rates it sets."""
    memo = {id(part): part for part in _parts(scheduler) if part is not scheduler and _is_shared(part)}
    groups = []
    for optimizer in optimizers_of(scheduler):
        memo[id(optimizer)] = stand_in = _StandIn(optimizer, optimizer.param_groups)
        memo.update(zip(map(id, optimizer.param_groups), stand_in.param_groups, strict=True))
        groups += stand_in.param_groups
    return copy.deepcopy(scheduler, memo), groups


def _is_shared(part: Any) -> bool:
    is_large = isinstance(part, (nn.Module, *walk.DATA)) or (isinstance(part, Tensor) and part.numel() > 1)
    return not is_optimizer(part) and (is_large or packages.is_ours(part) or walk.is_live(part))


def counters(scheduler: Any) -> dict[tuple[int, str], tuple[Any, int]]:
    """Its attributes that are whole numbers: by the id of their holder and their name, the holder and the value."""
    parts = [found.thing for found in walk.search(scheduler, walk.is_helper) if hasattr(found.thing, "__dict__")]
    return {(id(x), name): (x, value) for x in parts for name, value in vars(x).items() if type(value) is int}


def advance(scheduler: Any, count: int) -> None:
    if calls.needs_value(scheduler) or calls.goes_by_epochs(scheduler):
        calls.after_epoch(scheduler, count, count, 1.0)  # To ReduceLROnPlateau, that is a plateau.
    else:
        calls.after_update(scheduler, count)


def _visit_steps(scheduler: Any, total: int | None) -> Iterator[int]:
    """Bring the scheduler to each of the first steps, and then to some later ones."""
    before = {key: value for key, (_, value) in counters(scheduler).items()}
    for step in range(min(_STEPS, total or _STEPS)):
        yield step
        advance(scheduler, step + 1)
    last = total or _FURTHEST
    clocks = [
        (part, name)
        for (number, name), (part, value) in counters(scheduler).items()
        if name == "last_epoch" or value - before.get((number, name), value) == _STEPS
    ]
    if last <= _STEPS or not (clocks or calls.takes_count(scheduler)):
        return
    for jump in range(1, _JUMPS + 1):
        step = round(_STEPS * (last / _STEPS) ** (jump / _JUMPS)) - 1
        for part, name in clocks:
            vars(part)[name] = step - 1
        advance(scheduler, step)
        yield step


def _add_rates(scheduler: Any, groups: list[dict[str, Any]], total: int | None, sums: dict[int, float]) -> None:
    """The sums do not depend on the rate that the schedule starts from, which is a setting of the optimizer."""
    scales = [float(group.get("initial_lr", group["lr"])) or 1.0 for group in groups]
    for step in _visit_steps(scheduler, total):
        rate = sum(number * float(group["lr"]) / scales[number - 1] for number, group in enumerate(groups, 1))
        block = step if step >= _STEPS else step - step % _BLOCK
        sums[block] = sums.get(block, 0.0) + (rate if math.isfinite(rate) else -1) * (1 + step - block)


def _settings(state: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """A change that comes too late for the steps that are tried, such as a milestone, shows here."""
    state = as_builtin(state) if is_config(state) else state
    if isinstance(state, Counter):
        yield path, str(sorted(map(to_python, state.elements())))
    elif isinstance(state, (list, tuple)):
        yield from _settings(dict(enumerate(state)), path)
    elif isinstance(state, dict):
        for key, item in state.items():
            if {"lr", "lrs"}.isdisjoint(str(key).split("_")):
                yield from _settings(item, f"{path}.{str(key).lstrip('_')}".lstrip("."))
    elif isinstance(value := to_python(state), (int, float, str)):
        yield path, value if not isinstance(value, float) or math.isfinite(value) else str(value)


def describe(scheduler: Any, total: int | None = None) -> dict[str, Any]:
    """Its ``ScheduleTraits``. ``total`` is the length to plan it for, in place of the run's."""
    is_planned = isinstance(scheduler, PlannedScheduler)
    total = (total or scheduler.total) if is_planned else None
    sums: dict[int, float] = {}
    settings: dict[str, Any] = {}
    # A schedule may raise once it is past its end. Its rates up to there are compared.
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(Exception):
        warnings.simplefilter("ignore")
        with undone(scheduler.factory if is_planned else scheduler, "Trying the schedule", values=False):
            trial, groups = _planned_trial(scheduler, total) if is_planned else _trial(scheduler)
            if hasattr(trial, "state_dict"):
                settings = dict(_settings(trial.state_dict()))
            _add_rates(trial, groups, total, sums)
    position = getattr(scheduler, "last_epoch", None)
    position = position if type(position) is int else None
    return ScheduleTraits(total, position, list(sums), list(sums.values()), settings)._asdict()


def differences(
    saved: dict[str, Any], now: dict[str, Any], used: dict[str, UsedScheduler], states: dict[str, Any]
) -> Changes:
    """``states`` are the saved states of the schedulers."""
    found: Changes = {}
    for name in filter(saved.__contains__, used):
        scheduler = used[name].scheduler
        old, new = ScheduleTraits(**saved[name]), ScheduleTraits(**now[name])
        if new.total != old.total:
            new = ScheduleTraits(**describe(scheduler, old.total))
        if _has_moved_on(old, new, states.get(name)):
            continue
        others = [key for key, was in old.settings.items() if new.settings.get(key, was) != was]
        words = _other_rates(old, new)
        words += [f"{key} was {old.settings[key]}, and is now {new.settings[key]}" for key in others[:3]]
        if words:
            found[name, RATES] = f"{name}: {'; '.join(words)}"
        if not isinstance(scheduler, PlannedScheduler):  # A forced resume keeps these.
            found |= {(name, key): "" for key in others}
    return found


def _has_moved_on(old: ScheduleTraits, new: ScheduleTraits, state: Any) -> bool:
    """A notebook may bring its scheduler as the saved run has left it."""
    if old.position is None:
        return old.settings != new.settings == dict(_settings(state))
    return new.position not in (None, old.position)


def _other_rates(old: ScheduleTraits, new: ScheduleTraits) -> list[str]:
    for step, then, now in zip(old.steps, old.sums, new.sums, strict=False):
        if not math.isclose(then, now, rel_tol=1e-6, abs_tol=1e-12):
            where = f"its step {step}" if step >= _STEPS else f"its steps {step} to {step + _BLOCK - 1}"
            return [f"it gives other rates, first in {where}"]
    return []

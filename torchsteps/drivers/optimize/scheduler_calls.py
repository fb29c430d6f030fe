"""The arguments that each kind of scheduler takes: to be built, and to be stepped."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from ...engine.context.context import running
from ...integrations import scheduler_libraries
from ...support.argument_checks import signature_of
from ...support.errors import PipeError

_EPOCH = ("epoch", "epochs", "current_epoch")
_STEP = ("step", "steps", "num_updates", "num_steps", "global_step", "current_step", "iteration", "t")
_METRIC = ("metric", "metrics")
_LENGTH = ("total_steps", "num_training_steps", "T_max", "T_0", "total_iters", "t_initial", "max_steps", "num_steps")
_ANY = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@functools.lru_cache(maxsize=256)
def _arguments_of(step: Any) -> tuple[inspect.Parameter, ...]:
    return tuple(signature_of(step).parameters.values())


def _arguments(scheduler: Any) -> tuple[inspect.Parameter, ...]:
    step = scheduler.step
    return _arguments_of(step.__func__)[1:] if inspect.ismethod(step) else _arguments_of.__wrapped__(step)


def _needed(scheduler: Any) -> str | None:
    """The name of the argument that its ``step`` cannot do without."""
    first = next(iter(_arguments(scheduler)), None)
    return first.name if first is not None and first.default is first.empty and first.kind not in _ANY else None


def takes_count(scheduler: Any) -> bool:
    """Whether it is told the epoch or the step, as timm's are, and keeps no count of its own."""
    return _needed(scheduler) in (*_EPOCH, *_STEP)


def needs_value(scheduler: Any) -> bool:
    """Whether it goes by a metric: its ``step`` needs one, or it hands one on to torch's plateau scheduler."""
    parts = [scheduler, *getattr(scheduler, "__dict__", {}).values()]
    if any(isinstance(part, ReduceLROnPlateau) for part in parts):
        return True
    return _needed(scheduler) is not None and not takes_count(scheduler)


def goes_by_epochs(scheduler: Any) -> bool:
    return _needed(scheduler) in _EPOCH and scheduler_libraries.acts_on_epochs(scheduler)


def after_update(scheduler: Any, updates: int) -> None:
    needed = _needed(scheduler)
    if needed in _EPOCH:
        scheduler_libraries.step_update(scheduler, updates)
    elif needed in _STEP:
        scheduler.step(updates)
    else:
        scheduler.step()


def after_epoch(scheduler: Any, epochs: int, steps: int, value: float | None = None) -> None:
    needed = _needed(scheduler)
    metric = next((argument.name for argument in _arguments(scheduler) if argument.name in _METRIC), None)
    named = {metric: value} if metric and value is not None else {}
    if needed is None:
        scheduler.step(**named)
    elif needed in _EPOCH:
        scheduler.step(epochs, **named)
    elif needed in _STEP:
        scheduler.step(steps, **named)
    else:
        scheduler.step(value)


def require_effect(scheduler: Any, by_epoch: bool) -> None:
    """Refuse a scheduler in a place where it would ignore its calls, unless it is in the other place too."""
    if _needed(scheduler) in _EPOCH and goes_by_epochs(scheduler) != by_epoch:
        holders = {id(place.piece) for place in running.run.places if _holds(place.piece, scheduler)}
        if len(holders) < 2:
            raise _misplaced(scheduler, by_epoch)


def _holds(piece: Any, scheduler: Any) -> bool:
    return any(item is scheduler for item in (vars(piece).get("scheduler"), *vars(piece).get("schedulers", ())))


def _misplaced(scheduler: Any, by_epoch: bool) -> PipeError:
    name = type(scheduler).__name__
    if by_epoch:
        return PipeError(
            f"This {name} counts in updates. Give it to Optimize(optimizer, scheduler=...), not to Schedule."
        )
    return PipeError(
        f"This {name} counts in epochs, and Optimize steps its scheduler after every update. Put it after Epoch: "
        f"... | ts.Epoch(n) | ts.Schedule(scheduler).{scheduler_libraries.how_to_count_updates(scheduler)}"
    )


def require_steppable(scheduler: Any) -> None:
    """By ``Optimize``."""
    if needs_value(scheduler):
        raise PipeError(
            f"{type(scheduler).__name__} needs a metric, and Optimize steps its scheduler after every update. "
            'Put it after Epoch: ... | ts.Epoch(n) | ts.Schedule(scheduler, "valid/loss").'
        )
    if _needed(scheduler) in _EPOCH and not scheduler_libraries.steps_by_update_too(scheduler):
        raise _misplaced(scheduler, by_epoch=False)


def length_argument(factory: Callable[..., Any]) -> str | int | None:
    """Where a function that builds a scheduler takes the number of updates: by a name, in position 1, or nowhere."""
    inner = _without_partial(factory)
    is_own = not (isinstance(inner, type) or scheduler_libraries.is_library_factory(inner))
    rest = _open_arguments(factory)
    needed = [item.name for item in rest if item.default is item.empty]
    if _takes_two(factory) and len(needed) <= 1 and (is_own or not rest or rest[0].name in _LENGTH):
        return 1
    wanted = _length_among(rest, factory)
    if is_own and inner is factory and wanted is None:
        raise PipeError(
            "A function that builds the scheduler must take two arguments: `lambda optimizer, total_steps: ...`."
        )
    if missing := [name for name in needed if name != wanted]:
        raise PipeError(
            f"{name_of(factory)} needs {' and '.join(missing)}, and Optimize has only the optimizer and the number "
            f"of updates for it. Add that, as in `lambda optimizer, total_steps: {name_of(factory)}(optimizer, ...)`."
        )
    return wanted


def _without_partial(thing: Any) -> Any:
    return thing.func if isinstance(thing, functools.partial) else thing


def _given(factory: Callable[..., Any]) -> dict[str, Any]:
    return factory.keywords if isinstance(factory, functools.partial) else {}


def _open_arguments(factory: Callable[..., Any]) -> list[inspect.Parameter]:
    """Those besides the optimizer that a ``partial`` has not given."""
    parameters = signature_of(factory).parameters
    free = [item for item in parameters.values() if item.kind not in _ANY and item.name not in _given(factory)]
    return [item for item in free if item.name != "optimizer"] if "optimizer" in parameters else free[1:]


def _takes_two(factory: Callable[..., Any]) -> bool:
    try:
        signature_of(factory).bind(None, None)
    except TypeError:
        return False
    return True


def _length_among(arguments: list[inspect.Parameter], factory: Callable[..., Any]) -> str | None:
    if _given(factory).get("steps_per_epoch"):  # OneCycleLR has its length from that.
        return None
    return next((item.name for item in arguments if item.name in _LENGTH and item.default in (item.empty, None)), None)


def build(factory: Callable[..., Any], optimizer: Any, total: int | None) -> Any:
    where = length_argument(factory)
    if where == 1:
        return factory(optimizer, total)
    length = {where: total} if isinstance(where, str) else {}
    parameter = signature_of(factory).parameters.get("optimizer")
    by_name = parameter is not None and parameter.kind is not parameter.POSITIONAL_ONLY
    return factory(optimizer=optimizer, **length) if by_name else factory(optimizer, **length)


def name_of(thing: Any) -> str:
    thing = _without_partial(thing)
    return str(getattr(thing, "__name__", type(thing).__name__))

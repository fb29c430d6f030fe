"""The arguments that each kind of scheduler takes: to be built, and to be stepped."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from ...engine.context.context import running
from ...support.errors import PipeError, signature_of

_EPOCH = ("epoch", "epochs", "current_epoch")
_STEP = ("step", "steps", "num_updates", "num_steps", "global_step", "current_step", "iteration", "t")
_METRIC = ("metric", "metrics")
_LENGTH = ("total_steps", "num_training_steps", "T_max", "T_0", "total_iters", "t_initial", "max_steps", "num_steps")
_LIBRARIES = ("torch", "transformers", "diffusers", "timm")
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
    """Whether it goes by a metric."""
    return "Plateau" in type(scheduler).__name__ or not (_needed(scheduler) is None or takes_count(scheduler))


def goes_by_epochs(scheduler: Any) -> bool:
    return _needed(scheduler) in _EPOCH and getattr(scheduler, "t_in_epochs", not hasattr(scheduler, "step_update"))


def after_update(scheduler: Any, updates: int) -> None:
    if _needed(scheduler) in _EPOCH:
        scheduler.step_update(updates)
    else:
        scheduler.step(*[updates] * takes_count(scheduler))


def after_epoch(scheduler: Any, epochs: int, steps: int, value: float | None = None) -> None:
    needed = _needed(scheduler)
    count = [epochs if needed in _EPOCH else steps] * takes_count(scheduler)
    metric = next((argument.name for argument in _arguments(scheduler) if argument.name in _METRIC), None)
    if needed is not None and not count:
        scheduler.step(value)
    else:
        scheduler.step(*count, **({metric: value} if metric and value is not None else {}))


def require_effect(scheduler: Any, by_epoch: bool) -> None:
    """One of timm's acts on one of its two calls, and passes over the other in silence."""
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
    other = " Or build it with t_in_epochs=False." if hasattr(scheduler, "t_in_epochs") else ""
    return PipeError(
        f"This {name} counts in epochs, and Optimize steps its scheduler after every update. Put it after Epoch: "
        f"... | ts.Epoch(n) | ts.Schedule(scheduler).{other}"
    )


def require_steppable(scheduler: Any) -> None:
    """By ``Optimize``."""
    if needs_value(scheduler):
        raise PipeError(
            f"{type(scheduler).__name__} needs a metric, and Optimize steps its scheduler after every update. "
            'Put it after Epoch: ... | ts.Epoch(n) | ts.Schedule(scheduler, "valid/loss").'
        )
    if _needed(scheduler) in _EPOCH and not hasattr(scheduler, "step_update"):
        raise _misplaced(scheduler, by_epoch=False)


def length_argument(factory: Callable[..., Any]) -> str | int | None:
    """Where a function that builds a scheduler takes the number of updates: by a name, in position 1, or nowhere."""
    signature, inner = signature_of(factory), factory.func if isinstance(factory, functools.partial) else factory
    given = factory.keywords if isinstance(factory, functools.partial) else {}
    free = [item for item in signature.parameters.values() if item.kind not in _ANY and item.name not in given]
    rest = [item for item in free if item.name != "optimizer"] if "optimizer" in signature.parameters else free[1:]
    needed = [item.name for item in rest if item.default is item.empty]
    try:
        is_second = bool(signature.bind(None, None))
    except TypeError:
        is_second = False
    is_own = not isinstance(inner, type) and str(getattr(inner, "__module__", "")).partition(".")[0] not in _LIBRARIES
    if is_second and (is_own or not rest or rest[0].name in _LENGTH) and len(needed) <= 1:
        return 1
    wanted = [item.name for item in rest if item.name in _LENGTH and item.default in (item.empty, None)]
    wanted = [] if given.get("steps_per_epoch") else wanted[:1]
    if is_own and inner is factory and not wanted:
        raise PipeError(
            "A function that builds the scheduler must take two arguments: `lambda optimizer, total_steps: ...`."
        )
    if missing := [name for name in needed if name not in wanted]:
        raise PipeError(
            f"{name_of(factory)} needs {' and '.join(missing)}, and Optimize has only the optimizer and the number "
            f"of updates for it. Add that, as in `lambda optimizer, total_steps: {name_of(factory)}(optimizer, ...)`."
        )
    return wanted[0] if wanted else None


def build(factory: Callable[..., Any], optimizer: Any, total: int | None) -> Any:
    where = length_argument(factory)
    if where == 1:
        return factory(optimizer, total)
    length = {where: total} if isinstance(where, str) else {}
    parameter = signature_of(factory).parameters.get("optimizer")
    by_name = parameter is not None and parameter.kind is not parameter.POSITIONAL_ONLY
    return factory(optimizer=optimizer, **length) if by_name else factory(optimizer, **length)


def name_of(thing: Any) -> str:
    thing = thing.func if isinstance(thing, functools.partial) else thing
    return str(getattr(thing, "__name__", type(thing).__name__))

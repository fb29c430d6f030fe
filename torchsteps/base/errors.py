"""Errors, warnings and the checks of arguments that raise them."""

import importlib
import inspect
import numbers
import warnings
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from types import ModuleType
from typing import Any


class PipeError(ValueError):
    """A pipe, or an argument of one of its pieces, cannot work. The message says how to fix it.

    >>> ts.Epoch(0)
    Traceback (most recent call last):
    torchsteps.PipeError: epochs must be a whole number of 1 or more, not 0.
    """

    __module__ = "torchsteps"


class CheckpointError(RuntimeError):
    """A checkpoint cannot be written, read or resumed. The message says what to do.

    >>> try:
    ...     ts.load("runs/nowhere", model)
    ... except ts.CheckpointError:
    ...     print("nothing saved yet")
    nothing saved yet
    """

    __module__ = "torchsteps"


def warn(message: str) -> None:
    """Warn, pointing at the user's line and not at one of ours."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in ("torchsteps", "torch", "contextlib"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def check_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise PipeError(f"{name} must be a whole number of {least} or more, not {value!r}.")
    return int(value)


def check_positive(name: str, value: Any, *, or_zero: bool = False) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and (value > 0 or (or_zero and value == 0))):
        raise PipeError(f"{name} must be a number {'of 0 or more' if or_zero else 'above 0'}, not {value!r}.")
    return float(value)


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise PipeError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def did_you_mean(wanted: object, names: Iterable[object]) -> str:
    """The sentences that follow a name which does not exist: the nearest name, and all of them."""
    known = list(names)
    close = get_close_matches(str(wanted), [str(name) for name in known], n=1)
    guess = f"Did you mean {close[0]!r}? " if close else ""
    return f"{guess}The names are: {', '.join(map(repr, known))}." if known else "There are no names at all."


def require(module: str, extra: str) -> ModuleType:
    """Import an optional module, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"This needs {module.split('.')[0]}, which cannot be imported ({error}). "
            f'Install the extra torchsteps[{extra}]: in a clone of torchsteps, run pip install ".[{extra}]"'
        ) from error

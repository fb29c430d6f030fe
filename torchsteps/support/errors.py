"""Errors and warnings."""

import importlib
import inspect
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from types import ModuleType

from . import terminal


class _Shown(Exception):
    """Its message holds no secret and no escape code, whatever names and values were put into it."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(terminal.message(item) if isinstance(item, str) else item for item in args))


class PipeError(_Shown, ValueError):
    """A pipe, or an argument of one of its pieces, cannot work. The message says how to fix it.

    >>> ts.Epoch(0)
    Traceback (most recent call last):
    torchsteps.PipeError: epochs must be a whole number of 1 or more, not 0.
    """

    __module__ = "torchsteps"


class CheckpointError(_Shown, RuntimeError):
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
    warnings.warn(terminal.message(message), stacklevel=level)


@contextmanager
def refusing(what: str, cure: str) -> Iterator[None]:
    """Around a call that hands a user's arguments to another library, which may raise anything at them."""
    try:
        yield
    except (PipeError, ImportError, Warning):
        raise
    except Exception as error:
        raise PipeError(f"{what}: {str(error).rstrip('.') or type(error).__name__}. {cure}.") from error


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

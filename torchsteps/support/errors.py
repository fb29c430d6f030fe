"""Errors, warnings and the checks of arguments that raise them."""

import importlib
import inspect
import numbers
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from types import ModuleType
from typing import Any

from ..integrations import numpy, omegaconf
from ..integrations.omegaconf import is_config as is_config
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


def as_builtin(value: Any) -> Any:
    """NumPy's numbers and OmegaConf's lists and dicts as Python's own, at any depth. All else stays the same object."""
    if omegaconf.is_config(value):
        with refusing("A config cannot be read", "Give each of its interpolations a value"):
            value = omegaconf.resolved(value)
    if type(value) in (list, tuple, dict):
        old = list(value.values()) if type(value) is dict else value
        new = [as_builtin(item) for item in old]
        if any(a is not b for a, b in zip(old, new, strict=True)):
            return dict(zip(value, new, strict=True)) if type(value) is dict else type(value)(new)
    return numpy.as_python(value)


@contextmanager
def refusing(what: str, cure: str) -> Iterator[None]:
    """Around a call that hands a user's arguments to another library, which may raise anything at them."""
    try:
        yield
    except (PipeError, ImportError, Warning):
        raise
    except Exception as error:
        raise PipeError(f"{what}: {str(error).rstrip('.') or type(error).__name__}. {cure}.") from error


def check_flag(name: str, value: Any) -> bool:
    """None and numbers count by their truth. Of text, only that is taken which means what Python takes it for."""
    if isinstance(value, str) and value.lower() in ("true", "yes", "on", "1"):
        return True
    is_number = isinstance(value, numbers.Real) or (getattr(value, "ndim", None) == 0 and hasattr(value, "item"))
    if value is not None and (not is_number or isinstance(as_builtin(value), str) or value != value):
        cure = " Convert text from a file or a command line first." if isinstance(value, str) else ""
        raise PipeError(f"{name} must be True or False, not {value!r}.{cure}")
    return bool(value)


def check_options(
    function: Callable[..., Any], options: Mapping[str, Any], first: int = 0, *, is_known: bool = False
) -> dict[str, Any]:
    """Keywords for another library's function, as it expects them. Its ``first`` arguments are ours to give.

    With ``is_known``, as for torch's functions and ours, the default of each argument shows what type it takes.
    """
    is_known = is_known or str(getattr(function, "__module__", "")).partition(".")[0] in ("torch", "torchsteps")
    # Other code may go by the attributes of a config.
    checked = {
        name: value if omegaconf.is_config(value) and not is_known else as_builtin(value)
        for name, value in options.items()
    }
    try:
        arguments = {item.name: item for item in list(signature_of(function).parameters.values())[first:]}
    except (TypeError, ValueError):  # A built-in tells nothing of itself.
        return checked
    takes_any = any(item.kind is item.VAR_KEYWORD for item in arguments.values())
    for name, value in checked.items():
        if name in arguments:
            checked[name] = _check_option(arguments[name], value, is_known)
        elif not takes_any:
            owner = getattr(function, "__name__", f"an object of type {type(function).__name__}")
            raise PipeError(f"{owner} has no option {name!r}. {did_you_mean(name, arguments)}")
    return checked


def _check_option(argument: inspect.Parameter, value: Any, is_known: bool) -> Any:
    if _is_flag(argument):
        # A library that we do not know may take a word as well, such as "auto".
        is_no = isinstance(value, str) and value.lower() in ("false", "no", "off", "0", "none")
        return check_flag(argument.name, value) if (is_known and value is not argument.default) or is_no else value
    if not is_known or not isinstance(argument.default, int | float):
        return value
    is_number = isinstance(value, numbers.Real) or (hasattr(value, "numel") and value.numel() == 1)
    if not is_number:
        raise PipeError(f"{argument.name} must be a number, such as {argument.default!r}, not {value!r}.")
    return int(value) if isinstance(value, bool) else value


def _is_flag(argument: inspect.Parameter) -> bool:
    if argument.default is not None:
        return isinstance(argument.default, bool)
    hint = str(argument.annotation)
    return "bool" in hint and "str" not in hint and "Literal" not in hint


def signature_of(function: Callable[..., Any], **options: Any) -> inspect.Signature:
    """From Python 3.14 on, ``inspect.signature`` would evaluate annotations, and raise at a name for type checkers."""
    if sys.version_info >= (3, 14):
        options["annotation_format"] = importlib.import_module("annotationlib").Format.FORWARDREF
    return inspect.signature(function, **options)


def check_takes(name: str, function: Callable[..., Any], *arguments: str) -> None:
    try:
        signature_of(function, follow_wrapped=False).bind(*arguments)
    except TypeError as error:
        raise PipeError(f"{name} must take ({', '.join(arguments)}), and {function!r} does not: {error}.") from None
    except ValueError:  # A built-in tells nothing of itself.
        return


def check_count(name: str, value: Any, least: int = 1) -> int:
    value = as_builtin(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise PipeError(f"{name} must be a whole number of {least} or more, not {value!r}.")
    return int(value)


def check_positive(name: str, value: Any, *, or_zero: bool = False) -> float:
    value = as_builtin(value)
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and (value > 0 or (or_zero and value == 0))):
        raise PipeError(f"{name} must be a number {'of 0 or more' if or_zero else 'above 0'}, not {value!r}.")
    return float(value)


def check_choice(name: str, value: Any, choices: Collection[Any]) -> Any:
    """The choice that the value equals, so that 1 and NumPy's True come back as True."""
    if getattr(value, "ndim", 0) == 0:  # An array would compare item by item.
        for choice in choices:
            if choice is value or choice == value:
                return choice
    raise PipeError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def as_list(given: Any) -> list[Any]:
    """An argument that is one thing or several."""
    if isinstance(given, (str, bytes)) or not isinstance(given, Iterable) or getattr(given, "ndim", None) == 0:
        return [as_builtin(given)]
    return [as_builtin(item) for item in as_builtin(given)]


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

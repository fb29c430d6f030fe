"""Checking the arguments that a script gives us, and turning them into Python's own types."""

import importlib
import inspect
import numbers
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch

from ..integrations import numpy, omegaconf
from . import devices
from .errors import PipeError, did_you_mean, refusing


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


def check_device(name: str, value: Any) -> torch.device:
    try:
        return torch.device(as_builtin(value))
    except (RuntimeError, TypeError, ValueError) as error:
        raise PipeError(f"{name} must be a device such as {devices.EXAMPLES}, not {value!r}: {error}") from error


def available(device: torch.device) -> torch.device:
    """The device with its index. Raises if it is not there."""
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, RuntimeError, ImportError) as error:
        raise PipeError(
            f"The device {str(device)!r} is not available here ({str(error).splitlines()[0]}). "
            "Give another, or none to stay where the module is."
        ) from error

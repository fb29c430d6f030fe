"""Checking ``also=`` and ``ignore=``."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from ...support.errors import PipeError
from ...support.tensors import describe


def check_also(argument: str, also: Any) -> dict[str, Any]:
    if also is None:
        return {}
    if not isinstance(also, Mapping) or not all(isinstance(name, str) and name for name in also):
        raise PipeError(
            f'{argument} must be a dict from names to objects, such as {{"env": env}}, not {describe(also)}.'
        )
    for name, thing in also.items():
        if _cannot_change(thing):
            raise PipeError(
                f"{argument}[{name!r}] is {thing!r}, which a resume cannot change in place. Keep it in a dict, a list "
                "or an attribute of some object, and name that."
            )
    return dict(also)


def _cannot_change(thing: Any) -> bool:
    if isinstance(thing, (tuple, frozenset)):
        return all(map(_cannot_change, thing))
    return thing is None or isinstance(thing, (numbers.Number, str, bytes, type))


def check_ignore(argument: str, ignore: Any) -> tuple[str, ...]:
    names = tuple(ignore) if isinstance(ignore, Iterable) and not isinstance(ignore, str) else (ignore,)
    if not all(isinstance(name, str) and name for name in names):
        raise PipeError(
            f'{argument} must be a list of names as a warning gives them, such as ["Learn.cache"], not {ignore!r}.'
        )
    return names

"""Following one name through the records of a run."""

import math
from collections.abc import Mapping
from typing import Any

from ..base.errors import PipeError, offer
from ..base.tensors import describe, is_scalar
from ..core.piece.piece import Piece


def check_name(argument: str, name: Any) -> str:
    if not isinstance(name, str):
        raise PipeError(f'{argument} must be the name of a value, such as "valid/loss", not {name!r}.')
    return name


def read(piece: Piece, name: str, record: Mapping[str, Any]) -> float | None:
    """The watched value if this record holds it. Raises once it is clear that it never comes."""
    context = piece.context
    if name not in record:
        if getattr(record, "ends_epoch", True) and not context._awaits(name, record):
            raise _never(piece, name, record)
        return None
    value = record[name]
    if not is_scalar(value):
        raise PipeError(f"{piece._label()} watches {name!r}, which must be one number but is {describe(value)}.")
    # Ranks must come to the same decision, also on a value that each has logged for itself.
    return context._ranks.first(float(value))


def require_seen(piece: Piece, name: str) -> None:
    """At the end of a run, raise if the name was awaited in vain."""
    context = piece.context
    if context.error is None and context._complete and not context.dry and name not in context._state.history:
        raise _never(piece, name, {})


def _never(piece: Piece, name: str, record: Mapping[str, Any]) -> PipeError:
    names = dict.fromkeys([*piece.context._state.history.names(), *record])
    return PipeError(f"{piece._label()} watches {name!r}, which no record has held. {offer(name, names)}")


def improves(value: float, best: float | None, mode: str, by: float = 0) -> bool:
    if best is None or math.isnan(value):
        return not math.isnan(value)
    return value < best - by if mode == "min" else value > best + by

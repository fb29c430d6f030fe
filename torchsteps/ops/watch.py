"""Following one name through the records of a run."""

import math
from collections.abc import Mapping
from typing import Any

from ..base.errors import PipeError, did_you_mean
from ..base.tensors import describe
from ..core.context.context import running
from ..core.piece.piece import Piece
from ..core.piece.slot import label_of


def check_name(argument: str, name: Any) -> str:
    if not isinstance(name, str):
        raise PipeError(f'{argument} must be the name of a value, such as "valid/loss", not {name!r}.')
    return name


def begin(name: str) -> None:
    """Call this in ``setup``, so that all ranks get every record with that name."""
    running.run.records.watched.add(name)


def read(piece: Piece, name: str, record: Mapping[str, Any]) -> float | None:
    """The watched value if this record holds it on any rank. Raises once it is clear that it never comes."""
    value = running.run.records.agree_on([name], record).get(name)
    if value is None:
        require_possible(piece, name, record)
    return value


def require_possible(piece: Piece, name: str, record: Mapping[str, Any]) -> None:
    """For a record that has no number under this name: raise if that shows a mistake."""
    if name in record:
        raise PipeError(
            f"{label_of(piece)} watches {name!r}, which must be one number but is {describe(record[name])}."
        )
    if getattr(record, "ends_epoch", True) and not running.run.records.expects(name, record):
        raise _never(piece, name, record)


def require_seen(piece: Piece, name: str) -> None:
    """At the end of a run, raise if the name was awaited in vain."""
    context = piece.context
    if (
        context.error is None
        and running.run.stops.complete
        and not running.run.dry
        and name not in running.run.state.history
    ):
        raise _never(piece, name, {})


def _never(piece: Piece, name: str, record: Mapping[str, Any]) -> PipeError:
    names = dict.fromkeys([*running.run.state.history.names(), *record])
    return PipeError(f"{label_of(piece)} watches {name!r}, which no record has held. {did_you_mean(name, names)}")


def improves(value: float, best: float | None, mode: str, by: float = 0) -> bool:
    if best is None or math.isnan(value):
        return not math.isnan(value)
    return value < best - by if mode == "min" else value > best + by

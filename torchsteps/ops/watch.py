"""Following one name through the records of a run."""

import math
from collections.abc import Mapping
from typing import Any

from ..engine.context.context import running
from ..engine.pieces.piece import Piece
from ..engine.pieces.slot import label_of
from ..results.run_state import Loop
from ..support.argument_checks import check_choice
from ..support.errors import PipeError, did_you_mean
from ..support.tensors import describe


def check_name(argument: str, name: Any) -> str:
    if not isinstance(name, str):
        raise PipeError(f'{argument} must be the name of a value, such as "valid/loss", not {name!r}.')
    return name


def check_mode(mode: Any) -> str | None:
    return None if mode is None else str(check_choice("mode", mode, ("min", "max")))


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
        and not running.run.mode.is_check
        and name not in running.run.state.history
    ):
        raise _never(piece, name, {})


def _never(piece: Piece, name: str, record: Mapping[str, Any]) -> PipeError:
    names = dict.fromkeys([*running.run.state.history.names(), *record])
    return PipeError(f"{label_of(piece)} watches {name!r}, which no record has held. {did_you_mean(name, names)}")


def latest(name: str) -> float | None:
    """Its latest value, if a stage that does not train has given it and no update has followed."""
    state = running.run.state
    if name not in state.history.columns or any(loop.updates for loop in loops_of(name)):
        return None
    values, steps, *_ = state.history.columns[name]
    return values.last() if steps.last() == state.step else None


def loops_of(name: str) -> list[Loop]:
    """Those among whose names this one would be."""
    loops = [loop for loop in running.run.loops if not loop.prefix or f"{name}/".startswith(f"{loop.prefix}/")]
    longest = max((len(loop.prefix) for loop in loops), default=0)
    return [loop for loop in loops if len(loop.prefix) == longest]


def improves(value: float, best: float | None, mode: str, by: float = 0) -> bool:
    if best is None or math.isnan(value):
        return not math.isnan(value)
    return value < best - by if mode == "min" else value > best + by

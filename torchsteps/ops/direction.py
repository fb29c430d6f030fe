"""Whether a watched value is better when it is lower or when it is higher."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..engine.context.context import running
from ..engine.pieces import tree
from ..engine.pieces.piece import Driver, Op, Piece, only_watches
from ..engine.pieces.slot import PieceKind, role_of, slot_of
from ..engine.pipes.adapters import Function
from ..engine.pipes.metric import Metric
from ..engine.protocols import WatchesValue
from ..integrations import metric_wrappers
from ..results.values import join
from ..support.errors import PipeError, warn
from ..support.modules import is_metric
from ..support.scalars import as_scalar, is_scalar
from .log import Log
from .select import Select
from .totals import Total


class _Origin(NamedTuple):
    """Something in the pipe that gives the name, or may give it."""

    higher_is_better: bool | None
    is_named: bool = True  # If not, it is a metric whose result may be a dict with that key.
    is_altered: bool = False  # Other code has computed the value from its result.


class _Sought(NamedTuple):
    """A name on its way back through the pipe."""

    key: str  # what is left of it
    path: str | None = ""  # what has been taken off, or None if the value has been renamed since
    is_altered: bool = False
    may_be_altered: bool = False  # It has passed code that hands on named values, or makes its own.

    def under(self, name: str) -> "_Sought | None":
        """The rest of it, if it begins with this name."""
        if not f"{self.key}/".startswith(f"{name}/"):
            return None
        path = None if self.path is None else join(self.path, name)
        return _Sought(self.key[len(name) + 1 :], path, self.is_altered)


def mode_of(watcher: str, name: str, record: Mapping[str, Any]) -> str:
    """``"min"`` or ``"max"`` for a piece that was given neither. ``record`` may be ahead of the history."""
    origins = _origins_of(name, record)
    opinions = _opinions(name, origins)
    if mode := _first_agreed(opinions):
        return mode
    if any(opinions):
        cause = "its metrics, or the other pieces that watch it, disagree"
    elif any(origin.higher_is_better for origin in origins):
        cause = "higher is better for its metric, but other code then computes with the metric's result"
    else:
        return "min"
    raise PipeError(f'{watcher} cannot tell which way {name!r} gets better: {cause}. Give mode="max" or mode="min".')


def doubt_assumed_mode(name: str) -> None:
    """At the end of a run. A plain function says nothing of its direction, but its values may speak against "min"."""
    run = running.run
    loss, history = join(name.rpartition("/")[0], "loss"), run.state.history
    if run.error is not None or not run.mesh.is_leader or name not in history.columns or loss not in history.columns:
        return
    values, losses = (history.columns[key][0].tensor() for key in (name, loss))
    is_a_metric = bool(_origins_of(name, {})) and known_mode(name, {}) is None
    if is_a_metric and len(values) == len(losses) > 2 and losses[-1] < losses[0]:
        if torch.corrcoef(torch.stack([values, losses]))[0, 1] < -0.8:
            warn(
                f"Nothing says which way {name!r} gets better, so its lowest value was taken for the best. But it has "
                f'risen as {loss!r} fell. Give mode="max" if higher is better, and else mode="min".'
            )


def known_mode(name: str, record: Mapping[str, Any]) -> str | None:
    """The same, but None where nothing tells."""
    return _first_agreed(_opinions(name, _origins_of(name, record)))


def _opinions(name: str, origins: list[_Origin]) -> list[set[str]]:
    """The modes that the script has given, those of the metrics, and those of schedulers: the surest first."""
    given: set[str] = set()
    of_schedulers: set[str] = set()
    for place in running.run.places:
        if isinstance(place.piece, WatchesValue):
            stated = type(place.piece).stated_mode(place.piece)
            if stated.name == name and stated.mode:
                modes = of_schedulers if stated.may_be_default else given
                modes.add(stated.mode)
    sure = [origin for origin in origins if origin.higher_is_better is not None and not origin.is_altered]
    return [given, {"max" if origin.higher_is_better else "min" for origin in sure}, of_schedulers]


def _first_agreed(opinions: list[set[str]]) -> str | None:
    return next((mode for modes in opinions if len(modes) == 1 for mode in modes), None)


def _origins_of(name: str, record: Mapping[str, Any]) -> list[_Origin]:
    numbers = {*running.run.state.history.columns, *(key for key in record if is_scalar(as_scalar(record[key])))}
    origins = list(_trace([running.run.root], _Sought(name), numbers))
    named = [origin for origin in origins if origin.is_named]
    # Which keys a metric's result has is known only once it has come.
    return named[:1] if named or name not in numbers else origins


def _trace(row: Sequence[Piece], sought: _Sought, numbers: set[str]) -> Iterator[_Origin]:
    """Follow a name from the end of a row of pieces back to what gives it."""
    if not row:
        return
    *left, piece = row
    role, key = role_of(piece), sought.key
    if slot_of(piece).branches:
        yield from _trace_branches(left, piece, sought, numbers)
    elif role.arranges:
        yield from _trace([*left, *tree.parts(piece)], sought, numbers)
    elif role.makes is PieceKind.STAGE:
        return
    elif isinstance(piece, Metric):
        yield from _in_metric(piece.metric, sought, numbers)
    elif not key and (own := _says(piece.function if isinstance(piece, Function) else piece)) is not None:
        yield _Origin(own, is_altered=sought.is_altered)
    elif isinstance(piece, Select) and len(piece.keys) == 1 and isinstance(piece.keys[0], str):
        yield from _trace_selected(left, piece.keys[0], sought, numbers)
    else:
        yield from _trace(left, _before(piece, sought), numbers)


def _trace_branches(left: list[Piece], branches: Piece, sought: _Sought, numbers: set[str]) -> Iterator[_Origin]:
    for name, branch in tree.branches(branches).items():
        if not name:
            yield from _trace([*left, branch], sought, numbers)
        elif rest := sought.under(name):
            yield from _trace([*left, branch], rest, numbers)
            if not rest.key:
                yield _Origin(None)
    if sought.key:
        yield from _trace(left, sought, numbers)


def _trace_selected(left: list[Piece], selected: str, sought: _Sought, numbers: set[str]) -> Iterator[_Origin]:
    origins = list(_trace(left, sought._replace(key=join(selected, sought.key), path=None), numbers))
    named = [origin for origin in origins if origin.is_named]
    for origin in named or origins:
        yield origin._replace(is_named=origin.is_named or not sought.key)


def _before(piece: Piece, sought: _Sought) -> _Sought:
    """What is sought on the left of a piece that does not give the name itself."""
    if role_of(piece).makes is PieceKind.RUN:  # The ops after Epoch only add names.
        return sought._replace(may_be_altered=False)
    if keeps_direction(piece):
        return sought
    return sought._replace(may_be_altered=True) if sought.key else sought._replace(is_altered=True)


def keeps_direction(piece: Piece) -> bool:
    hands_on = type(piece).forward is Op.forward or only_watches(piece)
    return hands_on or isinstance(piece, (Driver, Select, Total, Log))


def _in_metric(metric: Any, sought: _Sought, numbers: set[str]) -> Iterator[_Origin]:
    if sought.key == "value" and sought.path == "":  # the name of a result that no branch names
        sought = sought._replace(key="", is_altered=sought.is_altered or sought.may_be_altered)
    if members := metric_wrappers.named_members(metric):
        yield from _in_members(members, sought, numbers)
    elif sought.key and sought.path is not None and (sought.path or "value") in numbers:
        return  # Its result is one number, which has another name.
    elif metric_wrappers.is_spread(metric, sought.key):
        yield _Origin(None, is_named=False)
    else:
        yield from _in_single_metric(metric, sought, numbers)


def _in_members(members: dict[str, Any], sought: _Sought, numbers: set[str]) -> Iterator[_Origin]:
    for name, member in members.items():
        if rest := sought.under(name):
            yield from _in_metric(member, rest, numbers)
        elif sought.path is None or join(sought.path, name) not in numbers:
            # The keys of a member's dict take the place of its name.
            yield from _in_metric(member, sought._replace(path=None), numbers)


def _in_single_metric(metric: Any, sought: _Sought, numbers: set[str]) -> Iterator[_Origin]:
    inner = [part for part in metric.modules() if part is not metric and is_metric(part)]
    if _says(metric) is not None or not inner:
        yield _Origin(_says(metric), not sought.key, sought.is_altered or sought.may_be_altered)
    elif metric_wrappers.is_wrapper(metric):
        yield from _in_metric(inner[0], sought, numbers)
    elif (rises := metric_wrappers.rises_with_its_metric(metric)) is not None:
        for origin in _in_metric(inner[0], sought, numbers):
            if origin.higher_is_better is not None:
                origin = origin._replace(higher_is_better=origin.higher_is_better == rises)
            yield origin
    else:  # It computes with other metrics.
        yield _Origin(any(map(_says, inner)), not sought.key, is_altered=True)


def _says(thing: Any) -> bool | None:
    higher_is_better = getattr(thing, "higher_is_better", None)
    return higher_is_better if isinstance(higher_is_better, bool) else None

"""Whether a watched value is better when it is lower or when it is higher."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..engine.context.context import running
from ..engine.pieces import tree
from ..engine.pieces.piece import Driver, Op, Piece
from ..engine.pieces.slot import Kind, declared, slot_of
from ..engine.pipes.adapters import Function
from ..engine.pipes.metric import Metric
from ..results.values import join
from ..support.errors import PipeError, warn
from ..support.modules import is_metric
from ..support.tensors import as_scalar, is_scalar
from .log import Log
from .select import Select
from .totals import Total


class Stated(NamedTuple):
    """What a piece's ``stated_mode()`` says of the name that it watches."""

    name: str | None
    mode: str | None
    may_be_default: bool = False  # A scheduler has a mode even if the script gives none.


class _Source(NamedTuple):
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
    sources = _sources_of(name, record)
    opinions = _opinions(name, sources)
    if mode := _first_agreed(opinions):
        return mode
    if any(opinions):
        cause = "its metrics, or the other pieces that watch it, disagree"
    elif any(source.higher_is_better for source in sources):
        cause = "higher is better for its metric, but other code then computes with the metric's result"
    else:
        return "min"
    raise PipeError(f'{watcher} cannot tell which way {name!r} gets better: {cause}. Give mode="max" or mode="min".')


def doubt_assumed_mode(name: str) -> None:
    """At the end of a run. A plain function says nothing of its direction, but its values may speak against "min"."""
    run = running.run
    loss, history = join(name.rpartition("/")[0], "loss"), run.state.history
    if run.error is not None or run.ranks.rank or name not in history.columns or loss not in history.columns:
        return
    values, losses = (history.columns[key][0].tensor() for key in (name, loss))
    is_a_metric = bool(_sources_of(name, {})) and known_mode(name, {}) is None
    if is_a_metric and len(values) == len(losses) > 2 and losses[-1] < losses[0]:
        if torch.corrcoef(torch.stack([values, losses]))[0, 1] < -0.8:
            warn(
                f"Nothing says which way {name!r} gets better, so its lowest value was taken for the best. But it has "
                f'risen as {loss!r} fell. Give mode="max" if higher is better, and else mode="min".'
            )


def known_mode(name: str, record: Mapping[str, Any]) -> str | None:
    """The same, but None where nothing tells."""
    return _first_agreed(_opinions(name, _sources_of(name, record)))


def _opinions(name: str, sources: list[_Source]) -> list[set[str]]:
    """The modes that the script has given, those of the metrics, and those of schedulers: the surest first."""
    given, of_schedulers = set[str](), set[str]()
    for place in running.run.places:
        stated = declared(place.piece, "stated_mode", lambda _: None)()
        if stated and stated.name == name and stated.mode:
            (of_schedulers if stated.may_be_default else given).add(stated.mode)
    sure = [source for source in sources if source.higher_is_better is not None and not source.is_altered]
    return [given, {"max" if source.higher_is_better else "min" for source in sure}, of_schedulers]


def _first_agreed(opinions: list[set[str]]) -> str | None:
    return next((mode for modes in opinions if len(modes) == 1 for mode in modes), None)


def _sources_of(name: str, record: Mapping[str, Any]) -> list[_Source]:
    numbers = {*running.run.state.history.columns, *(key for key in record if is_scalar(as_scalar(record[key])))}
    sources = list(_trace([running.run.root], _Sought(name), numbers))
    named = [source for source in sources if source.is_named]
    # Which keys a metric's result has is known only once it has come.
    return named[:1] if named or name not in numbers else sources


def _trace(row: Sequence[Piece], sought: _Sought, numbers: set[str]) -> Iterator[_Source]:
    """Follow a name from the end of a row of pieces back to what gives it."""
    if not row:
        return
    *left, piece = row
    slot, key = slot_of(piece), sought.key
    if slot.branches:
        for name, branch in tree.branches(piece).items():
            if not name:
                yield from _trace([*left, branch], sought, numbers)
            elif rest := sought.under(name):
                yield from _trace([*left, branch], rest, numbers)
                if not rest.key:
                    yield _Source(None)
        if key:
            yield from _trace(left, sought, numbers)
    elif slot.arranges:
        yield from _trace([*left, *tree.parts(piece)], sought, numbers)
    elif slot.makes is Kind.STAGE:
        return
    elif isinstance(piece, Metric):
        yield from _in_metric(piece.metric, sought, numbers)
    elif (own := _says(piece.function if isinstance(piece, Function) else piece)) is not None and not key:
        yield _Source(own, is_altered=sought.is_altered)
    elif isinstance(piece, Select) and len(piece.keys) == 1 and isinstance(piece.keys[0], str):
        picked = list(_trace(left, sought._replace(key=join(piece.keys[0], key), path=None), numbers))
        for source in [source for source in picked if source.is_named] or picked:
            yield source._replace(is_named=source.is_named or not key)
    elif slot.makes is Kind.RUN:  # The ops after Epoch only add names.
        yield from _trace(left, sought._replace(may_be_altered=False), numbers)
    elif keeps_direction(piece):
        yield from _trace(left, sought, numbers)
    else:
        altered = sought._replace(may_be_altered=True) if key else sought._replace(is_altered=True)
        yield from _trace(left, altered, numbers)


def keeps_direction(piece: Piece) -> bool:
    hands_on = type(piece).forward is Op.forward or declared(piece, "watches_only") is True
    return hands_on or isinstance(piece, (Driver, Select, Total, Log))


def _in_metric(metric: Any, sought: _Sought, numbers: set[str]) -> Iterator[_Source]:
    if sought.key == "value" and sought.path == "":  # the name of a result that no branch names
        sought = sought._replace(key="", is_altered=sought.is_altered or sought.may_be_altered)
    wrappers, key = sys.modules["torchmetrics.wrappers"], sought.key
    inner = [part for part in metric.modules() if part is not metric and is_metric(part)]
    if members := _members(metric):
        for name, member in members.items():
            if rest := sought.under(name):
                yield from _in_metric(member, rest, numbers)
            elif sought.path is None or join(sought.path, name) not in numbers:
                # The keys of a member's dict take the place of its name.
                yield from _in_metric(member, sought._replace(path=None), numbers)
    elif key and sought.path is not None and (sought.path or "value") in numbers:
        return  # Its result is one number, which has another name.
    elif isinstance(metric, wrappers.BootStrapper) and key == "std":
        yield _Source(None, is_named=False)
    elif _says(metric) is not None or not inner:
        yield _Source(_says(metric), not key, sought.is_altered or sought.may_be_altered)
    elif isinstance(metric, wrappers.abstract.WrapperMetric):
        yield from _in_metric(inner[0], sought, numbers)
    elif _is_arithmetic(metric):  # such as `1 - accuracy`
        for source in _in_metric(inner[0], sought, numbers):
            if source.higher_is_better is not None:
                source = source._replace(higher_is_better=source.higher_is_better == _rises(metric))
            yield source
    else:  # It computes with other metrics.
        yield _Source(any(map(_says, inner)), not key, is_altered=True)


def _is_arithmetic(metric: Any) -> bool:
    if getattr(metric, "op", None) not in (torch.add, torch.sub, torch.mul, torch.true_divide):
        return False
    return is_scalar(metric.metric_a) or is_scalar(metric.metric_b)


def _rises(composition: Any) -> bool:
    """Whether torchmetrics' arithmetic on one metric and a number gives more as the metric does."""
    sides = composition.metric_a, composition.metric_b
    results = composition.op(*(torch.tensor([1.0, 2.0]) if is_metric(side) else float(side) for side in sides))
    return bool(results[1] > results[0])


def _members(metric: Any) -> dict[str, Any]:
    """Those of a metric that gives each member's result under a name."""
    if is_metric(metric, ("MetricCollection",)):
        return dict(zip(metric.keys(), metric.children(), strict=True))  # Its items() would copy their states.
    if isinstance(metric, sys.modules["torchmetrics.wrappers"].MultitaskWrapper):
        return dict(metric.items(flatten=False))
    return {}


def _says(thing: Any) -> bool | None:
    higher_is_better = getattr(thing, "higher_is_better", None)
    return higher_is_better if isinstance(higher_is_better, bool) else None

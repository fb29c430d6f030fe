"""How many updates a run is going to make."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn

from ..engine.context.context import running
from ..engine.pieces.piece import Driver, repeats_of
from ..engine.pieces.slot import body_of, label_of, slot_of
from ..engine.pieces.updater import Updater
from ..engine.wire import Wire
from ..support.argument_checks import check_count
from ..support.errors import PipeError, warn
from .every import Every
from .iteration.iteration import Iteration


class _Rhythm(NamedTuple):
    """In which turns of a loop an updater is called."""

    period: int = 1
    first: bool = False  # also in the first turn
    repeats: int = 1  # calls in each such turn


def total_steps(around: Sequence[nn.Module], accumulate: int) -> int:
    """How many updates an updater inside these loops, cadences and drivers will make in the whole run."""
    run = running.run
    if run.stops.steps is not None:
        return _of_steps(run.stops.steps, around, accumulate)
    if run.stops.epochs is None:
        raise unknown_length("Epoch(None) has no end", "Give Epoch a number")
    turns, rhythm = run.stops.epochs, _Rhythm()
    cycle: int | None = None
    for piece in around:
        if isinstance(piece, Every):
            if piece.unit == "step":
                raise unknown_length("it runs under Every(unit='step')", "Count batches there")
            rhythm = rhythm._replace(period=math.lcm(rhythm.period, piece.n), first=piece.first)
        elif isinstance(piece, Iteration):
            cycle = piece.loop_position.cursor.whole_cycle(run.mesh.data)
            length = piece.batches or cycle
            if length is None:
                raise unknown_length("its data has no length", "Give Iteration batches=n")
            turns = (turns // rhythm.period + rhythm.first) * rhythm.repeats * length
            rhythm = _Rhythm()
        else:
            rhythm = rhythm._replace(repeats=rhythm.repeats * _repeats(piece))
    return max(1, _updates_in(turns, cycle or turns or 1, rhythm, accumulate))


def _updates_in(turns: int, cycle: int, rhythm: _Rhythm, accumulate: int) -> int:
    """In so many batches, of data that starts again after each ``cycle``."""
    period, first, repeats = rhythm
    total = 0
    for start in range(0, turns, cycle):
        end = min(start + cycle, turns)
        calls = (end // period - start // period + (first and period > 1 and not start)) * repeats
        # A window ends with each cycle of the data, and so with every call in the cycle's last batch.
        single = repeats - 1 if calls and end % period == 0 else 0
        total += math.ceil((calls - single) / accumulate) + single
    return total


def _of_steps(steps: int, around: Sequence[nn.Module], accumulate: int) -> int:
    """A batch in which several optimizers step counts once."""
    places = [place for place in running.run.places if isinstance(place.piece, Updater)]
    paces = {_pace(place.scope.around, getattr(place.piece, "accumulate", 1)) for place in places}
    period, repeats, _ = own = _pace(around, accumulate)
    if sum(loop.updates for loop in running.run.loops) == 1:
        if (repeats == 1 or accumulate == 1) and paces == {own}:
            return steps * repeats
        if accumulate == 1 and any(other[0] == other[2] == 1 for other in paces):  # Each batch is a step.
            is_first = any(isinstance(piece, Every) and piece.first and piece.n > 1 for piece in _inside_loop(around))
            return max(1, (steps // period + is_first) * repeats)
    raise unknown_length("it is not clear how many of the run's steps are this optimizer's", "Give Epoch epochs")


def _inside_loop(around: Sequence[nn.Module]) -> list[nn.Module]:
    return list(itertools.takewhile(lambda piece: not isinstance(piece, Iteration), reversed(around)))


def _pace(around: Sequence[nn.Module], accumulate: int) -> tuple[int, int, int]:
    """Every how many batches an updater is called, how often then, and how many calls make an update."""
    inside = _inside_loop(around)
    period = math.lcm(*(piece.n for piece in inside if isinstance(piece, Every)))
    return period, math.prod(_repeats(piece) for piece in inside if isinstance(piece, Driver)), accumulate


def _repeats(driver: Any) -> int:
    repeats, name = repeats_of(driver), label_of(driver)
    if repeats is None:
        raise unknown_length(f"{name}.repeats is None", "Give that a number")
    return check_count(f"{name}.repeats", repeats)


def unknown_length(cause: str, cure: str) -> PipeError:
    return PipeError(
        f"The scheduler is a function of the total number of steps, which cannot be known: {cause}. "
        f"{cure}, or pass a scheduler that is already built."
    )


@contextmanager
def counting_repeats(driver: Any) -> Iterator[None]:
    """Warn if a driver calls its body more often than a schedule was planned for, or in the end clearly less."""
    body, repeats = body_of(driver), _repeats(driver)
    calls = planned = 0
    has_warned = False

    def count(*args: Any, **kwargs: Any) -> Any:
        nonlocal calls
        calls += 1
        return body.call(*args, **kwargs)

    def warn_once() -> None:
        nonlocal has_warned
        if not has_warned and running.run.mesh.is_leader:
            has_warned, name = True, label_of(driver)
            warn(
                f"{name} has called its body {calls} times where the schedule was planned for {planned}, so the "
                f"schedule has the wrong length. Set `repeats` on the class {name}, or make it a property, to the "
                "number of calls in one forward; or pass a scheduler that is already built."
            )

    def after_forward(*_: Any) -> None:
        nonlocal planned
        planned += repeats
        if calls > planned:
            warn_once()

    slot_of(driver).body = Wire(body.piece, count)
    with driver.register_forward_hook(after_forward):
        yield
    if calls < 0.95 * planned and running.run.stops.complete:
        warn_once()

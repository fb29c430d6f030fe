"""How many updates a run is going to make."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from ..engine.context.context import running
from ..engine.pieces.piece import Driver
from ..engine.pieces.slot import declared, label_of, slot_of
from ..engine.pieces.updater import Updater
from ..engine.running.chains import Wire
from ..support.errors import PipeError, check_count, warn
from .every import Every
from .iteration.iteration import Iteration, position_of


def total_steps(around: Sequence[nn.Module], accumulate: int) -> int:
    """How many updates an updater inside these loops, cadences and drivers will make in the whole run."""
    run = running.run
    if run.stops.steps is not None:
        return _of_steps(run.stops.steps, around, accumulate)
    if run.stops.epochs is None:
        raise unknown_length("Epoch(None) has no end", "Give Epoch a number")
    turns, period, first, repeats = run.stops.epochs, 1, False, 1
    cycle: int | None = None
    for piece in around:
        if isinstance(piece, Every):
            if piece.unit == "step":
                raise unknown_length("it runs under Every(unit='step')", "Count batches there")
            period, first = math.lcm(period, piece.n), piece.first
        elif isinstance(piece, Iteration):
            cycle = position_of(piece).cursor.whole_cycle(run.ranks)
            length = piece.batches or cycle
            if length is None:
                raise unknown_length("its data has no length", "Give Iteration batches=n")
            turns, period, first, repeats = (turns // period + first) * repeats * length, 1, False, 1
        else:
            repeats *= _repeats(piece)
    total = 0
    for start in range(0, turns, cycle or turns or 1):
        end = min(start + (cycle or turns), turns)
        calls = (end // period - start // period + (first and period > 1 and not start)) * repeats
        # A window ends with each cycle of the data, and so with every call in the cycle's last batch.
        single = repeats - 1 if calls and end % period == 0 else 0
        total += math.ceil((calls - single) / accumulate) + single
    return max(1, total)


def _of_steps(steps: int, around: Sequence[nn.Module], accumulate: int) -> int:
    """A batch in which several optimizers step counts once."""
    places = [place for place in running.run.places if isinstance(place.piece, Updater)]
    loops = [loop for loop in running.run.loops if loop.updates]
    paces = {_pace(place.scope.around, getattr(place.piece, "accumulate", 1)) for place in places}
    period, repeats, _ = own = _pace(around, accumulate)
    if len(loops) == 1 and (repeats == 1 or accumulate == 1) and paces == {own}:
        return steps * repeats
    if len(loops) == 1 and accumulate == 1 and any(other[0] == other[2] == 1 for other in paces):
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


def _repeats(driver: nn.Module) -> int:
    repeats, name = declared(driver, "repeats"), label_of(driver)
    if repeats is None:
        raise unknown_length(f"{name}.repeats is None", "Give that a number")
    return check_count(f"{name}.repeats", repeats)


def unknown_length(cause: str, cure: str) -> PipeError:
    return PipeError(
        f"The scheduler is a function of the total number of steps, which cannot be known: {cause}. "
        f"{cure}, or pass a scheduler that is already built."
    )


@contextmanager
def counting_repeats(driver: nn.Module) -> Iterator[None]:
    """Warn if a driver calls its body more often than a schedule was planned for, or in the end clearly less."""
    slot, repeats, run = slot_of(driver), _repeats(driver), running.run
    body, calls, planned, warned = slot.body, 0, 0, False

    def count(*args: Any, **kwargs: Any) -> Any:
        nonlocal calls
        calls += 1
        return body.call(*args, **kwargs)

    def compare(*hook_arguments: Any) -> None:
        nonlocal planned, warned
        planned += repeats if hook_arguments else 0
        wrong = calls > planned if hook_arguments else calls < 0.95 * planned and run.stops.complete
        if wrong and not warned and run.ranks.rank == 0:
            warned, name = True, label_of(driver)
            warn(
                f"{name} has called its body {calls} times where the schedule was planned for {planned}, so the "
                f"schedule has the wrong length. Set `repeats` on the class {name}, or make it a property, to the "
                "number of calls in one forward; or pass a scheduler that is already built."
            )

    slot.body = Wire(body.piece, count)
    with driver.register_forward_hook(compare):
        yield
    compare()

"""Taking a run that has diverged back to a checkpoint."""

from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from ...engine.context.context import running
from ...engine.context.stops import GoBack
from ...engine.protocols import Saver
from ...support.errors import PipeError
from .guard import note

_WIDTHS = (1, 4, 16, 64)  # the updates that each try leaves out; their sum is within the run's reach
WENT_BACK = "went back, and left out the batches"


class Divergence(NamedTuple):
    """What is wrong with a run."""

    stage: str
    cause: str
    shown_at: int  # the turn in which it first showed; the updates before that have brought it
    blames_the_row: bool = False  # the batches from that turn on have brought it
    is_hopeless: bool = False  # going back has led to the same weights


def go_back(divergence: Divergence, steps_at: Sequence[int], patience: int, most_tries: int) -> NoReturn:
    """``steps_at`` has the turns of the latest steps."""
    run = running.run
    saver = run.saver
    run.stops.withdraw_final()
    run.state.ended = None
    what = f"The run has diverged after step {run.state.step}, as {divergence.cause}"
    if saver is None and not run.mode.heeds_stops:
        raise PipeError(f"{what}, so seek gets no further. Seek that step or an earlier one.")
    if saver is None:
        raise PipeError(f"{what}. To have Recover go back, add | ts.Checkpoint(folder), and run(); or lower the rate.")

    def load() -> None:
        # Giving up comes only here, once the run has unwound. At a boundary it would be saved, perhaps as finished.
        step, recovery = run.state.step, run.state.recovery
        tries = 0 if step > recovery.furthest + patience else recovery.tries
        saved = saver.turns_saved()
        first, last = _batches_at_fault(divergence, steps_at, saved, tries)
        if tries >= most_tries or first > last or not saved or divergence.is_hopeless:
            raise _giving_up(what, 0 if divergence.is_hopeless else tries)
        note(WENT_BACK, divergence.cause, divergence.stage, first, last)
        recovery.gaps.append((first, last, run.state.history.records))
        recovery.furthest = max(step, recovery.furthest) if tries else step
        recovery.tries = tries + 1
        _load(saver, max(turn for turn in saved if turn < first))

    raise GoBack(load)


def _batches_at_fault(divergence: Divergence, steps_at: Sequence[int], saved: list[int], tries: int) -> tuple[int, int]:
    """The first and the last turn to leave out."""
    now, blames_the_row = running.run.turn, divergence.blames_the_row
    good = [0, *(turn for turn in steps_at if turn < divergence.shown_at)]
    width = 0 if blames_the_row and not tries else _WIDTHS[min(tries, len(_WIDTHS) - 1)]
    first = max(good[max(0, len(good) - 1 - width)], min(saved, default=divergence.shown_at)) + 1
    if tries or blames_the_row or first > good[-1]:  # If no earlier update can be undone, only the row is left.
        return first, now
    return first, good[-1]


def _load(saver: Saver, turn: int) -> None:
    run = running.run
    recovery = run.state.recovery  # It outlasts the return.
    run.records.logged = {}
    run.records.news = {}
    run.training_optimizers = []
    saver.go_back(turn)
    run.state.recovery = recovery
    run.records.returns += 1


def _giving_up(what: str, tries: int) -> PipeError:
    why = f"has gone back {tries} times without getting further" if tries else "has no checkpoint from before that"
    step = max(0, running.run.state.step - 1)
    return PipeError(
        f"{what}. Recover {why}, and gives up. Look at the batches with run.seek({step}), or "
        "branch with a lower rate or with clipping: Checkpoint(new_folder, start_from=a_checkpoint)."
    )

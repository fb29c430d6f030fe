"""The loop over epochs. A pipe with no ``Epoch`` makes one."""

from typing import Any

from ...results.stage_results import StageKey
from ...results.values import NOTHING, Named, as_named
from ...support import randomness
from ...support.argument_checks import check_count
from ...support.errors import PipeError
from ..context.active_run import ActiveRun
from ..context.place import Level
from ..context.stops import OutOfSteps
from ..pieces.piece import Driver
from ..wire import Wire


def check_length(epochs: Any, steps: Any) -> tuple[int | None, int | None]:
    if epochs is not None and steps is not None:
        raise PipeError(f"A run goes by epochs ({epochs!r}) or by steps ({steps!r}). Give one of the two.")
    if steps is not None:
        return None, check_count("steps", steps)
    return None if epochs is None else check_count("epochs", epochs), None


def plan_steps(run: ActiveRun) -> None:
    updates = [loop.updates for loop in run.loops if loop.updates or not loop.is_nested]
    if not any(updates):
        raise PipeError(
            "This run is to end after a number of optimizer steps, and no stage has an optimizer. Add "
            "| ts.Optimize(optimizer) to the step, or keep the optimizer that it steps in an attribute."
        )
    run.stops.always_closes = updates != sorted(updates, reverse=True)


def run_epochs(run: ActiveRun, stages: Wire) -> Any:
    """Make the epochs that are left. Returns what the stages emitted in the last one."""
    value = NOTHING
    if not run.state.has_begun:
        _open(run, stages)
    if run.finished_stages.has_begun(StageKey.LAST):  # Whatever the run's length is now.
        _close(run, stages)
    while not run.stops.finished:
        if run.stops.out_of_steps and run.state.step == run.state.step_at_epoch:
            _close(run, stages)
            continue
        try:
            value = run.finished_stages.run_or_recall(StageKey.EPOCH, stages.call)
        except OutOfSteps:
            pass  # Closing in here would chain any error to this one.
        else:
            end_epoch(run, value)
            continue
        _close(run, stages)
    return value


def _open(run: ActiveRun, stages: Wire) -> None:
    """The record of what is due before the first epoch."""
    values = Named()
    if stages.nested:
        values.include("", run.finished_stages.run_or_recall(StageKey.BEFORE_FIRST_EPOCH, stages.nested))
    values.include("", run.records.before_first_epoch())
    run.records.publish("", values)
    run.state.has_begun = True
    run.finished_stages.forget_inner()


def _close(run: ActiveRun, stages: Wire) -> None:
    """The last record of a run by steps. The epoch stays as a stop would leave it, so that more steps go on in it."""
    run.is_closing = True
    try:
        values = run.finished_stages.results_in(StageKey.EPOCH)
        value = run.at_the_end(stages.call)
        values.include("", as_named(NOTHING if value is None else value))
        with randomness.preserved():
            run.records.publish("", values, ends_epoch=True)
    finally:
        run.is_closing = False
    run.state.closed_at = run.state.step
    run.finished_stages.forget(StageKey.LAST)
    run.stops.sync()
    run.batch_boundary()


def end_epoch(run: ActiveRun, value: Any) -> None:
    state = run.state
    if not run.streaming and run.stops.epochs == state.epoch + 1:
        _finish_drivers(run)
    run.records.publish("", as_named(NOTHING if value is None else value), ends_epoch=True)
    state.epoch += 1
    state.step_at_epoch = state.step
    run.finished_stages.forget_inner()
    run.stops.sync()
    run.batch_boundary()


def _finish_drivers(run: ActiveRun) -> None:
    """A stage that had no turn in the last epoch may still hold work."""
    for place in run.places:
        if isinstance(place.piece, Driver) and place.scope.level is Level.STEP and place.scope.loop:
            with run.at(place):
                run.loop.stepped = False
                place.piece.finish()

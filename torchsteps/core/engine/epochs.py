"""The loop over epochs. A pipe with no ``Epoch`` makes one."""

from typing import Any

from ...base.keys import Stage
from ..context.active_run import ActiveRun
from ..context.place import Level
from ..piece.piece import Driver
from ..results.values import NOTHING, Named, as_named
from .chains import Wire


def run_epochs(run: ActiveRun, stages: Wire) -> Any:
    """Make the epochs that are left. Returns what the stages emitted in the last one."""
    value = NOTHING
    if not run.state.has_begun:
        first = Named()
        if stages.nested:
            first.include("", run.finished_stages.run_or_recall(Stage.BEFORE_FIRST_EPOCH, stages.nested))
        first.include("", run.records.before_first_epoch())
        run.records.publish("", first)
        run.state.has_begun = True
        run.finished_stages.forget_inner()
    while not run.stops.finished:
        value = run.finished_stages.run_or_recall(Stage.EPOCH, stages.call)
        end_epoch(run, value)
    return value


def end_epoch(run: ActiveRun, value: Any) -> None:
    state = run.state
    if not run.streaming and run.stops.epochs == state.epoch + 1:
        _finish_drivers(run)
    run.records.publish("", as_named(NOTHING if value is None else value), ends_epoch=True)
    state.epoch, state.step_at_epoch = state.epoch + 1, state.step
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

"""Running a piece on some turns only."""

from collections.abc import Callable
from typing import Any

from ..engine.context.context import running
from ..engine.context.place import Level, Scope
from ..engine.pieces.copying import copy_for_pipe
from ..engine.pieces.piece import Piece, Pipeable
from ..engine.pieces.slot import Kind, kind_of, slot_of
from ..engine.pieces.updater import Updater
from ..engine.pipes.branches import to_piece
from ..engine.pipes.composite import Composite
from ..engine.running.chains import Wire
from ..engine.running.wiring import Wiring
from ..results.run_state import Loop
from ..results.values import NOTHING, Named, Record, as_named, join, unread
from ..support import randomness
from ..support.errors import PipeError, check_choice, check_count, check_flag, warn
from ..support.keys import Stage


class Every(Composite):
    """Runs ``piece`` on the nth, 2nth, ... turn of the nearest enclosing loop, counted across passes.

    In an iteration the turns are batches; among the stages and after ``Epoch`` they are epochs. Another iteration
    under ``Every`` runs once all ops have seen the batch, and its values come as a record of their own.

    Args:
        n: The cadence.
        piece: A step with its ``Optimize``, an op, or a whole iteration.
        unit: ``"step"`` counts optimizer steps in place of turns.
        first: Also run it before the first turn. A piece that needs a batch or its output runs on the first turn.
        last: Also run it when the run has made its epochs or steps, unless it has just run.

    >>> stage = train | {"check": ts.Every(2, valid)}
    >>> stage.run(verbose=False).steps["check/loss"]
    [2, 4]
    """

    def __init__(
        self, n: int, piece: Pipeable, *, unit: str = "batch", first: bool = False, last: bool = False
    ) -> None:
        super().__init__()
        if isinstance(unit, str) and unit == "epoch":
            raise PipeError("Every needs no unit for epochs: it counts them among the stages, and after Epoch.")
        check_choice("unit", unit, ("batch", "step"))
        self.n, self.unit, self.first = check_count("Every's n", n), unit, check_flag("first", first)
        self.last = check_flag("last", last)
        self.piece: Piece = copy_for_pipe(to_piece(piece))
        kind = kind_of(self.piece)
        if kind in (Kind.DRIVER, Kind.RUN):
            raise PipeError(
                f"Every cannot run {kind.value}. Give it an op, an iteration, or a step with its drivers, as in "
                "ts.Every(5, step | ts.Optimize(optimizer))."
            )
        slot_of(self).kind = Kind.NESTED_STAGE if kind is Kind.STAGE else kind

    def printed_arguments(self) -> list[Any]:
        options = {"unit='step'": self.unit == "step", "first=True": self.first, "last=True": self.last}
        return [str(self.n), self.piece, *(text for text, is_set in options.items() if is_set)]

    def wire_into(self, wiring: Wiring, scope: Scope) -> Wire:
        is_stage = kind_of(self.piece) is Kind.STAGE
        if kind_of(self) is Kind.NESTED_STAGE and scope.level in (Level.STEP, Level.STAGE_OPS, Level.BY_HAND):
            raise PipeError(
                "An iteration under Every cannot stand here. Put it in the dict of stages, in a dict after an "
                "Iteration, or after Epoch."
            )
        if self.last and kind_of(self.piece) is Kind.STEP:
            raise PipeError("last=True is for an op or an iteration, as a step would change the run. Leave it out.")
        follows_update = any(isinstance(p.piece, Updater) and p.scope.loop is scope.loop for p in wiring.places)
        wiring.place(self, scope)
        within, loops = scope.inside(self), wiring.run.loops if wiring.run else []
        known = len(loops)
        body = wiring.wire_row([self.piece], within.but(level=Level.STAGE, loop=None) if is_stage else within)
        if wiring.run:
            wiring.run.records.not_yet_run[self] = join(*scope.path)
            wiring.run.has_last |= self.last

        def run(*args: Any, **kwargs: Any) -> Any:
            running.run.records.not_yet_run.pop(self, None)
            return as_named(body.call()) if is_stage else body.call(*args, **kwargs)

        own = loops[known:]  # If a resume finds one in mid-pass, it is due, whatever the cadence is now.
        if scope.level in (Level.STEP, Level.STREAM, Level.BY_HAND):
            inner = self._in_batches(run, body, own, is_stage, scope.level is Level.STEP and not follows_update)
        else:
            inner = self._in_epochs(run, body, own, scope.level)
        return wiring.composite(self, scope, inner, inner.call)

    def _in_batches(
        self, run: Callable[..., Any], body: Wire, own: list[Loop], is_stage: bool, counts_next: bool
    ) -> Wire:
        n, calls = self.n, 0

        def due(early: int) -> bool:
            nonlocal calls
            context, loop = running.context, running.run.loop
            turn = loop.batches_begun
            if context.root is None:
                turn = calls = calls + 1
            elif running.run.dry:
                return turn > 0
            elif self.unit == "step" and turn > early:
                return (context.step + 1) % n == 0 if counts_next else loop.stepped and context.step % n == 0
            if turn <= early:
                return self.first or (turn == n == 1 and (self.unit == "batch" or counts_next or loop.stepped))
            return loop.in_turn and turn % n == 0

        def call(*args: Any, **kwargs: Any) -> Any:
            if not is_stage and due(1):
                return run(*args, **kwargs)
            if is_stage or not (self.last and _is_last_batch(counts_next)):
                return NOTHING
            with randomness.preserved():
                return run(*args, **kwargs)

        def nested() -> Any:
            if any(loop.in_pass for loop in own):
                return run() if is_stage else body.nested() if body.nested else NOTHING
            if running.run.only_last:
                count = running.run.state.step if self.unit == "step" else running.run.loop.batches_begun
                if self.last and count % n and is_stage:
                    return run()
                return body.nested() if body.nested and not is_stage else NOTHING
            if is_stage:
                return run() if due(0) else NOTHING
            return body.nested() if body.nested and (due(0) or running.run.loop.batches_begun == 0) else NOTHING

        wire = Wire(self, call, body.finish, nested if is_stage or body.nested else None)
        wire.accumulates, wire.detached = body.accumulates, body.detached
        return wire

    def _in_epochs(self, run: Callable[..., Any], body: Wire, own: list[Loop], level: Level) -> Wire:
        def call(*args: Any) -> Any:
            context, n = running.context, self.n
            if level in (Level.RECORD, Level.RECORD_BRANCH) and not running.run.records.ends_epoch:
                return NOTHING
            if self.unit == "step":
                due = context.step // n > running.run.state.step_at_epoch // n
            else:
                due = (context.epoch + 1) % n == 0
            active = running.run
            if level is Level.STAGE and active.finished_stages.has_begun(Stage.LAST):
                return active.at_the_end(run)
            if due or active.dry or any(loop.in_pass for loop in own):
                return run(*args)
            if not (self.last and active.stops.is_last_epoch):
                return NOTHING
            if level is Level.STAGE:
                return active.at_the_end(run)
            with randomness.preserved():
                return run(*args)

        def before_first() -> Any:
            if not self.first:
                return body.nested() if body.nested else NOTHING
            value = run() if level is Level.STAGE else run(Record({}, ends_epoch=False))
            return Named(unread(value)) if isinstance(value, Record) else value

        return Wire(self, call, nested=before_first if self.first or body.nested else None)


def _is_last_batch(counts_next: bool) -> bool:
    """Of the whole run, for the running loop."""
    run, loop = running.run, running.run.loop
    if loop.updates and run.stops.steps is not None:
        return run.state.step + counts_next >= run.stops.steps
    if run.root is None or loop.is_nested or not run.stops.is_last_epoch:
        return False
    if loop.batches_in_pass is None and loop.batches_done == 1 and run.ranks.rank == 0:
        warn(
            f"Every(last=True) cannot tell the last batch of stage {loop.stage!r}, as its data has no length. Give "
            "Iteration batches=n, or put the op after Epoch."
        )
    return loop.progress.batches.is_last_batch

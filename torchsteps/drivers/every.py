"""Running a piece on some turns only."""

from collections.abc import Callable
from typing import Any

from ..base.errors import PipeError, check_choice, check_count, check_flag
from ..core.context.context import running
from ..core.context.place import Level, Scope
from ..core.engine.chains import Wire
from ..core.engine.wiring import Wiring
from ..core.piece.copying import copy_for_pipe
from ..core.piece.piece import Piece, Pipeable
from ..core.piece.slot import Kind, kind_of, slot_of
from ..core.piece.updater import Updater
from ..core.results.values import NOTHING, Named, Record, as_named, join, unread
from ..pipes.branches import to_piece
from ..pipes.composite import Composite


class Every(Composite):
    """Runs ``piece`` on the nth, 2nth, ... turn of the nearest enclosing loop, counted across passes.

    In an iteration the turns are batches; among the stages and after ``Epoch`` they are epochs. Another iteration
    under ``Every`` runs once all ops have seen the batch, and its values come as a record of their own.

    Args:
        n: The cadence.
        piece: A step with its ``Optimize``, an op, or a whole iteration.
        unit: ``"step"`` counts optimizer steps in place of turns.
        first: Also run it before the first turn. A piece that needs a batch or its output runs on the first turn.

    >>> stage = train | {"check": ts.Every(2, valid)}
    >>> stage.run(verbose=False).steps["check/loss"]
    [2, 4]
    """

    def __init__(self, n: int, piece: Pipeable, *, unit: str = "batch", first: bool = False) -> None:
        super().__init__()
        if isinstance(unit, str) and unit == "epoch":
            raise PipeError("Every needs no unit for epochs: it counts them among the stages, and after Epoch.")
        check_choice("unit", unit, ("batch", "step"))
        self.n, self.unit, self.first = check_count("Every's n", n), unit, check_flag("first", first)
        self.piece: Piece = copy_for_pipe(to_piece(piece))
        kind = kind_of(self.piece)
        if kind in (Kind.DRIVER, Kind.RUN):
            raise PipeError(
                f"Every cannot run {kind.value}. Give it an op, an iteration, or a step with its drivers, as in "
                "ts.Every(5, step | ts.Optimize(optimizer))."
            )
        slot_of(self).kind = Kind.NESTED_STAGE if kind is Kind.STAGE else kind

    def printed_arguments(self) -> list[Any]:
        return [str(self.n), self.piece, *["unit='step'"] * (self.unit == "step"), *["first=True"] * self.first]

    def wire_into(self, wiring: Wiring, scope: Scope) -> Wire:
        is_stage = kind_of(self.piece) is Kind.STAGE
        if kind_of(self) is Kind.NESTED_STAGE and scope.level in (Level.STEP, Level.STAGE_OPS, Level.BY_HAND):
            raise PipeError(
                "An iteration under Every cannot stand here. Put it in the dict of stages, in a dict after an "
                "Iteration, or after Epoch."
            )
        follows_update = any(isinstance(p.piece, Updater) and p.scope.loop is scope.loop for p in wiring.places)
        wiring.place(self, scope)
        within = scope.inside(self)
        body = wiring.wire_row([self.piece], within.but(level=Level.STAGE, loop=None) if is_stage else within)
        if wiring.run:
            wiring.run.records.not_yet_run[self] = join(*scope.path)

        def run(*args: Any, **kwargs: Any) -> Any:
            running.run.records.not_yet_run.pop(self, None)
            return as_named(body.call()) if is_stage else body.call(*args, **kwargs)

        if scope.level in (Level.STEP, Level.STREAM, Level.BY_HAND):
            inner = self._in_batches(run, body, is_stage, counts_next=scope.level is Level.STEP and not follows_update)
        else:
            inner = self._in_epochs(run, body, scope.level)
        return wiring.composite(self, scope, inner, inner.call)

    def _in_batches(self, run: Callable[..., Any], body: Wire, is_stage: bool, counts_next: bool) -> Wire:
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
            return run(*args, **kwargs) if not is_stage and due(1) else NOTHING

        def nested() -> Any:
            if is_stage:
                return run() if due(0) else NOTHING
            return body.nested() if body.nested and (due(0) or running.run.loop.batches_begun == 0) else NOTHING

        wire = Wire(self, call, body.finish, nested if is_stage or body.nested else None)
        wire.accumulates, wire.detached = body.accumulates, body.detached
        return wire

    def _in_epochs(self, run: Callable[..., Any], body: Wire, level: Level) -> Wire:
        def call(*args: Any) -> Any:
            context, n = running.context, self.n
            if level in (Level.RECORD, Level.RECORD_BRANCH) and not running.run.records.ends_epoch:
                return NOTHING
            if self.unit == "step":
                due = context.step // n > running.run.state.step_at_epoch // n
            else:
                due = (context.epoch + 1) % n == 0
            return run(*args) if due or running.run.dry else NOTHING

        def before_first() -> Any:
            if not self.first:
                return body.nested() if body.nested else NOTHING
            value = run() if level is Level.STAGE else run(Record({}, ends_epoch=False))
            return Named(unread(value)) if isinstance(value, Record) else value

        return Wire(self, call, nested=before_first if self.first or body.nested else None)

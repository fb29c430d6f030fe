"""Running a piece on some turns only."""

from typing import Any

from ..engine.context.context import running
from ..engine.context.place import Level, Scope
from ..engine.pieces.copying import copy_for_pipe
from ..engine.pieces.piece import Piece, Pipeable
from ..engine.pieces.slot import PieceKind, kind_of, slot_of
from ..engine.pieces.updater import Updater
from ..engine.pipes.branches import to_piece
from ..engine.pipes.composite import Composite
from ..engine.protocols import PrintsAsCall
from ..engine.running.wiring import Wiring
from ..engine.wire import Wire
from ..results.run_state import Loop
from ..results.stage_results import StageKey
from ..results.values import NOTHING, Named, Record, as_named, join, unread
from ..support import randomness
from ..support.argument_checks import check_choice, check_count, check_flag
from ..support.errors import PipeError, warn


class Every(Composite, PrintsAsCall):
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
        self.n = check_count("Every's n", n)
        self.unit = unit
        self.first = check_flag("first", first)
        self.last = check_flag("last", last)
        self.piece: Piece = copy_for_pipe(to_piece(piece))
        kind = kind_of(self.piece)
        if kind in (PieceKind.DRIVER, PieceKind.RUN):
            raise PipeError(
                f"Every cannot run {kind.value}. Give it an op, an iteration, or a step with its drivers, as in "
                "ts.Every(5, step | ts.Optimize(optimizer))."
            )
        slot_of(self).kind = PieceKind.NESTED_STAGE if kind is PieceKind.STAGE else kind

    def printed_arguments(self) -> list[Any]:
        options = {"unit='step'": self.unit == "step", "first=True": self.first, "last=True": self.last}
        return [str(self.n), self.piece, *(text for text, is_set in options.items() if is_set)]

    def wire_into(self, wiring: Wiring, scope: Scope) -> Wire:
        is_stage = kind_of(self.piece) is PieceKind.STAGE
        if kind_of(self) is PieceKind.NESTED_STAGE and scope.level in (Level.STEP, Level.STAGE_OPS, Level.BY_HAND):
            raise PipeError(
                "An iteration under Every cannot stand here. Put it in the dict of stages, in a dict after an "
                "Iteration, or after Epoch."
            )
        if self.last and kind_of(self.piece) is PieceKind.STEP:
            raise PipeError("last=True is for an op or an iteration, as a step would change the run. Leave it out.")
        follows_update = any(isinstance(p.piece, Updater) and p.scope.loop is scope.loop for p in wiring.places)
        wiring.place(self, scope)
        within, loops = scope.inside(self), wiring.run.loops if wiring.run else []
        known = len(loops)
        body = wiring.wire_row([self.piece], within.but(level=Level.STAGE, loop=None) if is_stage else within)
        if wiring.run:
            wiring.run.records.not_yet_run[self] = join(*scope.path)
            wiring.run.has_last |= self.last
        if scope.level in (Level.STEP, Level.STREAM, Level.BY_HAND):
            counts_next = scope.level is Level.STEP and not follows_update
            inner = _BatchCadence(self, body, loops[known:], counts_next).wire()
        else:
            inner = _EpochCadence(self, body, loops[known:], scope.level).wire()
        return wiring.composite(self, scope, inner, inner.call)


class _Cadence:
    """Decides in each turn whether the piece of an ``Every`` runs.

    Args:
        loops: The iterations in that piece. If a resume finds one in mid-pass, it is due, whatever the cadence is now.
    """

    def __init__(self, every: Every, body: Wire, loops: list[Loop]) -> None:
        self.every, self.body, self.loops = every, body, loops
        self.is_stage = kind_of(every.piece) is PieceKind.STAGE

    def run(self, *args: Any, **kwargs: Any) -> Any:
        running.run.records.not_yet_run.pop(self.every, None)
        return as_named(self.body.call()) if self.is_stage else self.body.call(*args, **kwargs)

    def run_inner_stages(self) -> Any:
        return self.body.nested() if self.body.nested else NOTHING


class _BatchCadence(_Cadence):
    """Inside an iteration.

    Args:
        counts_next: Whether it is asked before this batch's update, which it then counts as made.
    """

    def __init__(self, every: Every, body: Wire, loops: list[Loop], counts_next: bool) -> None:
        super().__init__(every, body, loops)
        self.counts_next = counts_next
        self.calls = 0  # outside a run

    def wire(self) -> Wire:
        body = self.body
        wire = Wire(self.every, self.call, body.finish, self.nested if self.is_stage or body.nested else None)
        wire.accumulates, wire.detached = body.accumulates, body.detached
        return wire

    def is_due(self, first_turn: int) -> bool:
        """A stage can run before any batch, in turn 0. All else needs a batch, so its first turn is 1."""
        every, run = self.every, running.run
        loop, n = run.loop, every.n
        turn = loop.batches_begun
        if run.root is None:
            turn = self.calls = self.calls + 1
        elif run.mode.is_check:
            return turn > 0
        elif every.unit == "step" and turn > first_turn:
            return (run.state.step + 1) % n == 0 if self.counts_next else loop.stepped and run.state.step % n == 0
        if turn <= first_turn:
            return every.first or (turn == n == 1 and (every.unit == "batch" or self.counts_next or loop.stepped))
        return loop.in_turn and turn % n == 0

    def call(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_stage:
            return NOTHING
        if self.is_due(1):
            return self.run(*args, **kwargs)
        if not (self.every.last and _is_last_batch(self.counts_next)):
            return NOTHING
        with randomness.preserved():
            return self.run(*args, **kwargs)

    def nested(self) -> Any:
        """Run the stages, once all ops have seen the batch."""
        run, every = running.run, self.every
        if any(loop.in_pass for loop in self.loops):
            is_due = True
        elif run.only_last:
            count = run.state.step if every.unit == "step" else run.loop.batches_begun
            is_due = not self.is_stage or (every.last and count % every.n != 0)
        else:
            is_due = self.is_due(0) or (not self.is_stage and run.loop.batches_begun == 0)
        if not is_due:
            return NOTHING
        return self.run() if self.is_stage else self.run_inner_stages()


class _EpochCadence(_Cadence):
    """Among the stages, or after ``Epoch``."""

    def __init__(self, every: Every, body: Wire, loops: list[Loop], level: Level) -> None:
        super().__init__(every, body, loops)
        self.level = level

    def wire(self) -> Wire:
        return Wire(self.every, self.call, nested=self.before_first if self.every.first else self.body.nested)

    def is_due(self) -> bool:
        run, n = running.run, self.every.n
        if run.mode.is_check or any(loop.in_pass for loop in self.loops):
            return True
        if self.every.unit == "step":
            return run.state.step // n > run.state.step_at_epoch // n
        return (run.state.epoch + 1) % n == 0

    def call(self, *args: Any) -> Any:
        run = running.run
        if self.level in (Level.RECORD, Level.RECORD_BRANCH) and not run.records.ends_epoch:
            return NOTHING
        if self.level is Level.STAGE and run.finished_stages.has_begun(StageKey.LAST):
            return run.at_the_end(self.run)
        if self.is_due():
            return self.run(*args)
        if not (self.every.last and run.stops.is_last_epoch):
            return NOTHING
        if self.level is Level.STAGE:
            return run.at_the_end(self.run)
        with randomness.preserved():
            return self.run(*args)

    def before_first(self) -> Any:
        value = self.run() if self.level is Level.STAGE else self.run(Record({}, ends_epoch=False))
        return Named(unread(value)) if isinstance(value, Record) else value


def _is_last_batch(counts_next: bool) -> bool:
    """Of the whole run, for the running loop."""
    run, loop = running.run, running.run.loop
    if loop.updates and run.stops.steps is not None:
        return run.state.step + counts_next >= run.stops.steps
    if run.root is None or loop.is_nested or not run.stops.is_last_epoch:
        return False
    if loop.batches_in_pass is None and loop.batches_done == 1 and run.mesh.is_leader:
        warn(
            f"Every(last=True) cannot tell the last batch of stage {loop.stage!r}, as its data has no length. Give "
            "Iteration batches=n, or put the op after Epoch."
        )
    return loop.progress.batches.is_last_batch

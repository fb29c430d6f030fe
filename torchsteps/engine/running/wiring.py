"""Working out, once at the start of a run, the plain function calls that a pipe comes to."""

import dataclasses
import functools
import itertools
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from torch import nn

from ...results.values import NOTHING, Args, join
from ...support.errors import PipeError
from ...support.precision import widened, works_in_16_bits
from ...support.torch_private import may_have_hooks
from ..context.active_run import ActiveRun
from ..context.context import running
from ..context.place import Level, Place, Scope
from ..pieces.copying import keep_template
from ..pieces.piece import Accumulator, Driver, Op, Piece, only_watches
from ..pieces.slot import PieceKind, kind_of, label_of, role_of, slot_of
from ..pieces.tree import inside
from ..wire import Call, Wire
from .chains import op_row, record_row

_WITH_OWN_RUNS = (PieceKind.STAGE, PieceKind.NESTED_STAGE, PieceKind.RUN)  # if another piece holds one


class WiresItself:
    """A built-in piece that needs more than a call of its ``forward``."""

    @abstractmethod
    def wire_into(self, wiring: "Wiring", scope: Scope) -> Wire:
        """Make its own wire."""


class WiresAround:
    """A built-in driver that needs more than a call of its ``forward``."""

    @abstractmethod
    def wire_around(self, wiring: "Wiring", scope: Scope, left: list[Piece], right: list[Piece]) -> Wire:
        """Make one wire of itself and the pieces on both its sides."""


class Wiring:
    """Makes the wires of one run, or with no run those of a pipe that is called by hand."""

    def __init__(self, run: ActiveRun | None) -> None:
        self.run = run
        self.places: list[Place] = []
        self.record_ops: Wire | None = None
        self._shortcuts: list[tuple[Wire, Call, Scope]] = []
        self._wired: list[Piece] = []

    def wire_row(self, pieces: Sequence[Piece], scope: Scope) -> Wire:
        """The wire of consecutive pieces. The last driver among them calls all before it."""
        pieces = list(pieces)
        for index in reversed(range(len(pieces))):
            if isinstance(driver := pieces[index], Driver):
                sides = scope, pieces[:index], pieces[index + 1 :]
                if isinstance(driver, WiresAround):
                    return type(driver).wire_around(driver, self, *sides)
                return self.wire_driver(driver, *sides)
        first = kind_of(pieces[0])
        if first is PieceKind.OP or (first is PieceKind.NESTED_STAGE and scope.level is not Level.STAGE):
            return self.wire_ops(pieces, scope)
        return self.wire_followers(self.wire_piece(pieces[0], scope), pieces[1:], scope)

    def wire_piece(self, piece: Piece, scope: Scope) -> Wire:
        if isinstance(piece, WiresItself):
            return type(piece).wire_into(piece, self, scope)
        accumulates = role_of(piece).accumulates
        if accumulates:
            _check_accumulator(piece, scope)
        self.place(piece, scope)
        if only_watches(piece):
            return Wire(piece, lambda value: None, takes_raw_input=True)
        wire = self.direct(piece, scope)
        if accumulates:
            wire.none_is_nothing = wire.accumulates = True
            wire.finish = self.timed(piece.finish, piece, scope)  # type: ignore[arg-type]
            if self.run and scope.loop and role_of(piece).must_report and _is_in_branch(scope):
                wire.finish = _noting_output(self.run.records.mute, piece, wire.finish)
                self.run.records.mute[piece] = join(*scope.path), scope.loop
        return wire

    def wire_driver(self, driver: Driver, scope: Scope, left: list[Piece], right: list[Piece]) -> Wire:
        if type(driver).forward is nn.Module.forward:
            raise PipeError(f"{label_of(driver)} is a driver with no forward method. Write one that calls self.body.")
        body = self.wire_row(left, scope.inside(driver))
        self.place(driver, scope)
        wire = self.direct(driver, scope)
        wire.nested = body.nested
        wire.detached = role_of(driver).detaches
        wire.shows_loss = role_of(driver).shows_loss
        if scope.level is Level.STAGE:
            wire, body = _resumable(wire, body)
        self.set_body(driver, body)
        return self.wire_followers(wire, right, scope)

    def wire_followers(self, head: Wire, pieces: Sequence[Piece], scope: Scope) -> Wire:
        """The wire of a step or stage and the ops that follow it."""
        if not pieces:
            return head
        tail = self.wire_ops(pieces, scope.but(level=Level.STAGE_OPS) if scope.level is Level.STAGE else scope)
        return Wire(head.piece, lambda *args, **kwargs: tail.call(head.call(*args, **kwargs)), nested=head.nested)

    def wire_ops(self, pieces: Sequence[Piece], scope: Scope) -> Wire:
        """The wire of a row of ops. It takes one value."""
        wires = [self.wire_piece(piece, scope) for piece in pieces]
        if scope.level is Level.RECORD:
            return record_row(wires)
        if self.run and scope.level is Level.STREAM:
            if _reports(wires, scope):
                wires = [_in_float32(wire) if _needs_float32(wire.piece) else wire for wire in wires]
            if _gives_a_metric(pieces):
                self.run.records.metrics.add(join(*scope.path))
        return wires[0] if len(wires) == 1 and role_of(pieces[0]).arranges else op_row(wires)

    def place(self, piece: Piece, scope: Scope, owner: Piece | None = None) -> None:
        """Note that the piece, and those that it holds, take part in the run."""
        has_records = scope.level in (Level.RECORD, Level.RECORD_BRANCH, Level.BY_HAND)
        if type(piece).needs_records is True and not has_records and owner is None:
            raise PipeError(
                f"{label_of(piece)} works on the records that Epoch emits, so it must come after Epoch: "
                f"stages | ts.Epoch(n) | {label_of(piece)}(...). For a single pass, use ts.Epoch(1)."
            )
        keep_template(piece)
        self.places.append(Place(piece, scope, owner))
        arranges = role_of(piece).arranges
        if arranges and owner is None:  # Its parts are placed as they are wired.
            return
        for name, child in inside(piece):
            if kind_of(child) not in _WITH_OWN_RUNS:
                self.place(child, scope if arranges else scope.but(path=(*scope.path, name)), owner or piece)

    def set_body(self, driver: Driver, body: Wire) -> None:
        slot_of(driver).body = body
        self._wired.append(driver)

    def release(self) -> None:
        for slot in map(slot_of, self._wired):
            slot.body = slot.call = None

    def timed(self, call: Call, piece: nn.Module, scope: Scope) -> Call:
        return self.run.timed(call, join(*scope.path), label_of(piece)) if self.run else call

    def direct(self, piece: Piece, scope: Scope, shortcut: Call | None = None) -> Wire:
        """A wire to the piece that skips ``nn.Module``'s dispatch for as long as it has no hook."""
        wire = Wire(piece, piece, takes_raw_input=getattr(piece, "every_turn", False))
        if self.run is not None:
            overridden = shortcut is None and type(piece).__call__ is not nn.Module.__call__
            self._shortcuts.append((wire, piece if overridden else shortcut or piece.forward, scope))
            self._choose(*self._shortcuts[-1])
        return wire

    def composite(self, piece: Piece, scope: Scope, inner: Wire, call: Call | None = None) -> Wire:
        """The wire of a piece that arranges others, so that its hooks run around their calls."""
        call = call or (lambda *args, **kwargs: inner.call(*args, **kwargs))
        takes_value = kind_of(piece) is PieceKind.OP and scope.level is Level.BY_HAND
        slot_of(piece).call = functools.partial(_with_value, call) if takes_value else call
        self._wired.append(piece)
        wire = self.direct(piece, scope, call)
        wire.takes_raw_input = True
        wire.finish = inner.finish
        wire.nested = inner.nested
        wire.accumulates = inner.accumulates
        wire.detached = inner.detached
        return wire

    def _choose(self, wire: Wire, shortcut: Call, scope: Scope) -> None:
        call = wire.piece if may_have_hooks(wire.piece) else shortcut
        wire.call = call if role_of(wire.piece).arranges else self.timed(call, wire.piece, scope)

    def rehook(self) -> None:
        """Honour the hooks that were registered since the start."""
        for shortcut in self._shortcuts:
            self._choose(*shortcut)


def _check_accumulator(piece: Piece, scope: Scope) -> None:
    for method, inherited in (("forward", Op.forward), ("finish", Accumulator.finish)):
        if getattr(type(piece), method) is inherited:
            raise PipeError(
                f"{label_of(piece)} is an accumulator with no {method} method. Write forward(self, value) to take "
                "in each batch, and finish(self) to return the result of the pass."
            )
    if scope.level not in (Level.STREAM, Level.BY_HAND):
        raise PipeError(
            f"{label_of(piece)} is an accumulator, and here it has no loop whose batches it could take in. "
            "Pipe it after an Iteration: step | ts.Iteration(module, data) | ts.Select(0) | ts.Mean()."
        )


def _is_in_branch(scope: Scope) -> bool:
    """Whether a dict after the iteration gives this place a name."""
    return scope.loop is not None and join(*scope.path) != scope.loop.prefix


def _reports(wires: Sequence[Wire], scope: Scope) -> bool:
    """Whether what these ops after an iteration compute ends in an accumulator or under a name."""
    return _is_in_branch(scope) or any(wire.accumulates or slot_of(wire.piece).branches for wire in wires)


def _needs_float32(piece: nn.Module) -> bool:
    role = role_of(piece)
    return not (role.arranges or role.takes_16_bits or only_watches(piece) or works_in_16_bits(piece))


def _in_float32(inner: Wire) -> Wire:
    """Each op widens just what it is given, so an output that none reads is not copied."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return inner.call(*widened(args), **widened(kwargs)) if kwargs else inner.call(*widened(args))

    return dataclasses.replace(inner, call=call)


def _gives_a_metric(pieces: Sequence[Piece]) -> bool:
    """Whether this row gives one result for a pass, which is more than the collected samples."""
    roles = [role_of(piece) for piece in pieces]
    computing = [role for role in roles if role.accumulates or not role.takes_16_bits]
    return any(role.accumulates for role in roles) and not computing[-1].collects


def _noting_output(mute: dict[Any, Any], piece: Piece, finish: Call) -> Call:
    def call() -> Any:
        if (value := finish()) is not NOTHING:
            mute.pop(piece, None)
        return value

    return call


def _resumable(driver: Wire, body: Wire) -> tuple[Wire, Wire]:
    """Number the calls that a driver makes to its stages, so that a resume does not repeat finished ones."""
    calls = itertools.count()

    def enter() -> Any:
        nonlocal calls
        calls = itertools.count()
        return driver.call()

    counted = Wire(body.piece, lambda: running.run.finished_stages.run_or_recall(str(next(calls)), body.call))
    return Wire(driver.piece, enter, nested=driver.nested), counted


def _with_value(call: Call, *args: Any, **kwargs: Any) -> Any:
    return call(args[0] if len(args) == 1 and not kwargs else Args(*args, **kwargs))

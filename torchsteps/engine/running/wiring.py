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
from ..pieces.piece import Accumulator, Driver, Op, Piece
from ..pieces.slot import Kind, declared, kind_of, label_of, slot_of
from ..pieces.tree import inside
from ..wire import Call, Wire
from .chains import op_row, record_row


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
    """Makes the wires of one run, or with no run those of a pipe that is called by hand.

    A built-in piece that needs more than a call of its ``forward`` has a method ``wire_into(wiring, scope)``, or as a
    driver ``wire_around(wiring, scope, left, right)``.
    """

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
                own = declared(driver, "wire_around")
                return own(self, *sides) if own else self.wire_driver(driver, *sides)  # type: ignore[no-any-return]
        first = kind_of(pieces[0])
        if first is Kind.OP or (first is Kind.NESTED_STAGE and scope.level is not Level.STAGE):
            return self.wire_ops(pieces, scope)
        return self.wire_followers(self.wire_piece(pieces[0], scope), pieces[1:], scope)

    def wire_piece(self, piece: Piece, scope: Scope) -> Wire:
        if own := declared(piece, "wire_into"):
            return own(self, scope)  # type: ignore[no-any-return]
        accumulates = slot_of(piece).accumulates
        if accumulates:
            _check_accumulator(piece, scope)
        self.place(piece, scope)
        if declared(piece, "watches_only") is True:
            return Wire(piece, lambda value: None, takes_raw_input=True)
        wire = self.direct(piece, scope)
        if accumulates:
            wire.none_is_nothing = wire.accumulates = True
            wire.finish = self.timed(piece.finish, piece, scope)  # type: ignore[arg-type]
            if self.run and scope.loop and slot_of(piece).must_report and join(*scope.path) != scope.loop.prefix:
                wire.finish = _noting_voice(self.run.records.mute, piece, wire.finish)
                self.run.records.mute[piece] = join(*scope.path), scope.loop
        return wire

    def wire_driver(self, driver: Driver, scope: Scope, left: list[Piece], right: list[Piece]) -> Wire:
        if type(driver).forward is nn.Module.forward:
            raise PipeError(f"{label_of(driver)} is a driver with no forward method. Write one that calls self.body.")
        body = self.wire_row(left, scope.inside(driver))
        self.place(driver, scope)
        wire, slot = self.direct(driver, scope), slot_of(driver)
        wire.nested, wire.detached, wire.shows_loss = body.nested, slot.detaches, slot.shows_loss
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
        return wires[0] if len(wires) == 1 and slot_of(pieces[0]).arranges else op_row(wires)

    def place(self, piece: Piece, scope: Scope, owner: Piece | None = None) -> None:
        """Note that the piece, and those that it holds, take part in the run."""
        has_records = scope.level in (Level.RECORD, Level.RECORD_BRANCH, Level.BY_HAND)
        if declared(piece, "needs_records") is True and not has_records and owner is None:
            raise PipeError(
                f"{label_of(piece)} works on the records that Epoch emits, so it must come after Epoch: "
                f"stages | ts.Epoch(n) | {label_of(piece)}(...). For a single pass, use ts.Epoch(1)."
            )
        keep_template(piece)
        self.places.append(Place(piece, scope, owner))
        arranges = slot_of(piece).arranges
        for name, child in inside(piece) if owner is not None or not arranges else ():
            if kind_of(child) not in (Kind.STAGE, Kind.NESTED_STAGE, Kind.RUN):  # Those make runs of their own.
                self.place(child, scope if arranges else scope.but(path=(*scope.path, name)), owner or piece)

    def set_body(self, driver: Driver, body: Wire) -> None:
        slot_of(driver).body = body
        self._wired.append(driver)

    def release(self) -> None:
        for slot in map(slot_of, self._wired):
            slot.body = slot.call = None

    def timed(self, call: Call, piece: Piece, scope: Scope) -> Call:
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
        takes_value = kind_of(piece) is Kind.OP and scope.level is Level.BY_HAND
        slot_of(piece).call = functools.partial(_with_value, call) if takes_value else call
        self._wired.append(piece)
        wire = self.direct(piece, scope, call)
        wire.finish, wire.nested, wire.takes_raw_input = inner.finish, inner.nested, True
        wire.accumulates, wire.detached = inner.accumulates, inner.detached
        return wire

    def _choose(self, wire: Wire, shortcut: Call, scope: Scope) -> None:
        call = wire.piece if may_have_hooks(wire.piece) else shortcut
        wire.call = call if slot_of(wire.piece).arranges else self.timed(call, wire.piece, scope)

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


def _reports(wires: Sequence[Wire], scope: Scope) -> bool:
    """Whether what these ops after an iteration compute ends in an accumulator or under a name."""
    is_branch = scope.loop is not None and join(*scope.path) != scope.loop.prefix
    return is_branch or any(wire.accumulates or slot_of(wire.piece).branches for wire in wires)


def _needs_float32(piece: Piece) -> bool:
    slot = slot_of(piece)
    return not (slot.arranges or slot.takes_16_bits or declared(piece, "watches_only") or works_in_16_bits(piece))


def _in_float32(inner: Wire) -> Wire:
    """Each op widens just what it is given, so an output that none reads is not copied."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return inner.call(*widened(args), **widened(kwargs)) if kwargs else inner.call(*widened(args))

    return dataclasses.replace(inner, call=call)


def _gives_a_metric(pieces: Sequence[Piece]) -> bool:
    """Whether this row gives one result for a pass, which is more than the collected samples."""
    slots = [slot_of(piece) for piece in pieces]
    computing = [slot for slot in slots if slot.accumulates or not slot.takes_16_bits]
    return any(slot.accumulates for slot in slots) and not computing[-1].collects


def _noting_voice(mute: dict[Any, Any], piece: Piece, finish: Call) -> Call:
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

"""Working out, once at the start of a run, the plain function calls that a pipe comes to."""

import dataclasses
import enum
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

from ...base.errors import PipeError
from ..context.context import Context, running
from ..piece.copying import Composite, inside, keep_template
from ..piece.piece import Driver, Kind, Piece
from ..results.state import Loop
from ..results.values import NOTHING, Args, Named, Record, join

Call = Callable[..., Any]


class Level(enum.Enum):
    """Where in a pipe a piece stands."""

    STEP = enum.auto()  # on the left of Iteration
    STREAM = enum.auto()  # on its right
    STAGE = enum.auto()  # among the stages of an epoch
    STAGE_OPS = enum.auto()  # between those and Epoch
    RECORD = enum.auto()  # on the right of Epoch
    RECORD_BRANCH = enum.auto()  # there, but in a dict: values flow, not the record
    BY_HAND = enum.auto()  # in a pipe that is called and not run


@dataclass(frozen=True)
class Scope:
    level: Level
    path: tuple[str, ...] = ()
    loop: Loop | None = None
    around: tuple[Piece, ...] = ()  # the loops and cadences that enclose this place, from the outside in
    drivers: tuple[Piece, ...] = ()  # the drivers between this place and its loop

    def but(self, **changes: Any) -> "Scope":
        return dataclasses.replace(self, **changes)

    @property
    def calls_stages(self) -> bool:
        return self.level is Level.STAGE

    def require_stream(self, piece: Piece) -> None:
        if self.level not in (Level.STREAM, Level.BY_HAND):
            raise PipeError(
                f"{piece._label()} is an accumulator, and here it has no loop whose batches it could take in. "
                "Pipe it after an Iteration: step | ts.Iteration(module, data) | ts.Select(0) | ts.Mean()."
            )


@dataclass(frozen=True)
class Place:
    piece: Piece
    scope: Scope
    owner: Piece | None = None  # the piece that holds it, if it does not stand in the pipe itself


@dataclass(eq=False, slots=True)
class Wire:
    """The calls of one piece or stretch.

    ``call`` is made in each turn, ``finish`` at the end of a pass, and ``aside`` once a turn is over, for the
    passes of other iterations that are then due.
    """

    piece: Piece
    call: Call
    finish: Call | None = None
    aside: Call | None = None
    whole: bool = False  # it takes NOTHING and Args as they are
    absorbs: bool = False  # None from it means nothing, not "pass on"
    accumulates: bool = False
    detached: bool = False  # its output has no autograd graph


def has_hooks(piece: nn.Module) -> bool:
    own = piece._forward_hooks, piece._forward_pre_hooks, piece._backward_hooks, piece._backward_pre_hooks
    shared = torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks
    return any(own) or any(shared) or piece._compiled_call_impl is not None


class Wiring:
    """Makes the wires of one run."""

    def __init__(self, context: Context | None) -> None:
        self.context = context
        self.places: list[Place] = []
        self._shortcuts: list[tuple[Wire, Call, Scope]] = []
        self._attached: list[tuple[Piece, str]] = []

    @classmethod
    def for_calls_by_hand(cls, piece: Composite) -> None:
        if piece._kind not in (Kind.STEP, Kind.OP):
            raise PipeError(f"This is {piece._kind.value}, which cannot be called. Complete the pipe, and call run().")
        piece._wire(cls(None), Scope(Level.BY_HAND))

    def place(self, piece: Piece, scope: Scope, owner: Piece | None = None) -> None:
        """Note that the piece, and those that it holds, take part in the run."""
        if piece._needs_records and scope.level not in (Level.RECORD, Level.RECORD_BRANCH, Level.BY_HAND) and not owner:
            raise PipeError(
                f"{piece._label()} works on the records that Epoch emits, so it must come after Epoch: "
                f"stages | ts.Epoch(n) | {piece._label()}(...). For a single pass, use ts.Epoch(1)."
            )
        keep_template(piece)
        self.places.append(Place(piece, scope, owner))
        if owner or not isinstance(piece, Composite):
            for name, child in inside(piece):
                if child._kind not in (Kind.STAGE, Kind.ASIDE, Kind.RUN):  # Those make runs of their own.
                    path = scope.path if isinstance(piece, Composite) else (*scope.path, name)
                    self.place(child, scope.but(path=path), owner or piece)

    def attach(self, piece: Piece, name: str, value: Any) -> None:
        """Set an attribute for the length of the run."""
        vars(piece)[name] = value
        self._attached.append((piece, name))

    def release(self) -> None:
        for piece, name in self._attached:
            vars(piece).pop(name, None)

    def timed(self, call: Call, label: str, scope: Scope) -> Call:
        profiler = self.context._profiler if self.context else None
        return profiler.wrap(call, join(*scope.path), label) if profiler else call

    def direct(self, piece: Piece, scope: Scope, shortcut: Call | None = None) -> Wire:
        """A wire to the piece that skips ``nn.Module``'s dispatch for as long as it has no hook."""
        wire = Wire(piece, piece, whole=getattr(piece, "every_turn", False))
        if self.context is not None:
            overridden = shortcut is None and type(piece).__call__ is not nn.Module.__call__
            self._shortcuts.append((wire, piece if overridden else shortcut or piece.forward, scope))
            self._choose(*self._shortcuts[-1])
        return wire

    def composite(self, piece: Composite, scope: Scope, inner: Wire, call: Call | None = None) -> Wire:
        """The wire of a piece that arranges others, so that its hooks run around their calls."""
        call = call or (lambda *args, **kwargs: inner.call(*args, **kwargs))
        takes_value = piece._kind is Kind.OP and scope.level is Level.BY_HAND
        self.attach(piece, "_call", functools.partial(_with_value, call) if takes_value else call)
        wire = self.direct(piece, scope, call)
        wire.finish, wire.aside, wire.whole = inner.finish, inner.aside, True
        wire.accumulates, wire.detached = inner.accumulates, inner.detached
        return wire

    def _choose(self, wire: Wire, shortcut: Call, scope: Scope) -> None:
        call = wire.piece if has_hooks(wire.piece) else shortcut
        wire.call = call if isinstance(wire.piece, Composite) else self.timed(call, wire.piece._label(), scope)

    def rehook(self) -> None:
        """Honour the hooks that were registered since the start."""
        for shortcut in self._shortcuts:
            self._choose(*shortcut)

    def stretch(self, pieces: Sequence[Piece], scope: Scope) -> Wire:
        """The wire of consecutive pieces. The last driver among them calls all before it."""
        pieces = list(pieces)
        for index in reversed(range(len(pieces))):
            if isinstance(driver := pieces[index], Driver):
                return driver._wire_between(self, scope, pieces[:index], pieces[index + 1 :])
        if pieces[0]._kind is Kind.OP or (pieces[0]._kind is Kind.ASIDE and not scope.calls_stages):
            return self.ops(pieces, scope)
        return self.then(pieces[0]._wire(self, scope), pieces[1:], scope)

    def then(self, head: Wire, pieces: Sequence[Piece], scope: Scope) -> Wire:
        """The wire of a step or stage and the ops that follow it."""
        if not pieces:
            return head
        tail = self.ops(pieces, scope.but(level=Level.STAGE_OPS) if scope.calls_stages else scope)
        return Wire(head.piece, lambda *args, **kwargs: tail.call(head.call(*args, **kwargs)), aside=head.aside)

    def ops(self, pieces: Sequence[Piece], scope: Scope) -> Wire:
        """The wire of a row of ops. It takes one value."""
        wires = [piece._wire(self, scope) for piece in pieces]
        if scope.level is Level.RECORD:
            return Wire(pieces[0], _record_chain(wires), aside=_merged_asides(wires), whole=True)
        if len(wires) == 1 and isinstance(pieces[0], Composite):
            return wires[0]
        wire = Wire(pieces[0], _chain(wires), whole=True, accumulates=any(wire.accumulates for wire in wires))
        if any(wire.finish for wire in wires):
            wire.finish = _finish_chain(wires)
        if any(wire.aside for wire in wires):
            wire.aside = _aside_chain(wires)
        return wire

    def resumable(self, driver: Wire, body: Wire) -> tuple[Wire, Wire]:
        """Number the calls that a driver makes to its stages, so that a resume does not repeat finished ones."""
        calls = itertools.count()

        def enter() -> Any:
            nonlocal calls
            calls = itertools.count()
            return driver.call()

        counted = Wire(body.piece, lambda: running.context._once(str(next(calls)), body.call))
        return Wire(driver.piece, enter, aside=driver.aside), counted


def _with_value(call: Call, *args: Any, **kwargs: Any) -> Any:
    return call(args[0] if len(args) == 1 and not kwargs else Args(*args, **kwargs))


def _chain(wires: Sequence[Wire]) -> Call:
    def call(value: Any) -> Any:
        for wire in wires:
            if wire.whole:
                result = wire.call(value)
            elif value is NOTHING:
                continue
            elif type(value) is Args:
                result = wire.call(*value.args, **value.kwargs)
            else:
                result = wire.call(value)
            if result is not None:
                value = result
            elif wire.absorbs:
                value = NOTHING
        return value

    return call


def _record_chain(wires: Sequence[Wire]) -> Call:
    def call(record: Record) -> Record:
        context = running.context
        for wire in wires:
            result = wire.call(record)
            if result is not record and isinstance(result, Mapping):
                record = record._with(result)
            if context._logged:
                record, context._logged = record._with(context._logged), {}
        return record

    return call


def _merge(values: Sequence[Any]) -> Any:
    """Several results that left one row of ops at once."""
    emitted = [value for value in values if value is not NOTHING and value is not None]
    if len(emitted) <= 1:
        return emitted[0] if emitted else NOTHING
    merged = Named()
    for value in emitted:
        merged.include("", value)
    return merged


def _finish_chain(wires: Sequence[Wire]) -> Call:
    rests = [(wire.finish, _chain(wires[index + 1 :])) for index, wire in enumerate(wires) if wire.finish]

    def finish() -> Any:
        return _merge([rest(value) for end, rest in rests if (value := end()) is not NOTHING and value is not None])

    return finish


def _aside_chain(wires: Sequence[Wire]) -> Call:
    def one(aside: Call, rest: Call) -> Any:
        value = aside()
        return value if value is NOTHING else rest(value)

    calls = [functools.partial(one, wire.aside, _chain(wires[i + 1 :])) for i, wire in enumerate(wires) if wire.aside]
    if len(calls) == 1:
        return calls[0]
    return lambda: _merge([running.context._once(str(index), call) for index, call in enumerate(calls)])


def _merged_asides(wires: Sequence[Wire]) -> Call | None:
    asides = [wire.aside for wire in wires if wire.aside]
    return (lambda: _merge([aside() for aside in asides])) if asides else None

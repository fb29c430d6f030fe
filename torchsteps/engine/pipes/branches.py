"""A dict in a pipe, and the pieces that any operand of ``|`` stands for."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from ...results.values import NOTHING, Named, Outputs, Record, as_named
from ...support import devices
from ...support.errors import PipeError, did_you_mean
from ..context.context import running
from ..context.place import Level, Scope
from ..pieces import tree
from ..pieces.copying import copy_for_pipe
from ..pieces.piece import Piece
from ..pieces.slot import PieceKind, kind_of, slot_of
from ..running.lasting import lasting
from ..running.wiring import Wiring
from ..wire import Wire
from .adapters import adapt, is_mistaken_composition
from .composite import Composite


class Branches(Composite):
    """Gives each branch the same input, in order, and emits their outputs by name. A dict in a pipe becomes this.

    >>> both = ts.Branches({"double": lambda x: 2 * x, "more": {"square": lambda x: x * x}})
    >>> both(3)
    {'double': 6, 'more/square': 9}
    """

    def __init__(self, branches: Mapping[str, Any]) -> None:
        super().__init__()
        if not isinstance(branches, Mapping) or not branches:
            raise PipeError(f"Branches need a dict with at least one name and piece, not {branches!r}.")
        slot_of(self).branches = tuple(branches)
        for name, part in branches.items():
            if not isinstance(name, str):
                raise PipeError(f"The name of a branch must be a string, not {name!r}. Write {str(name)!r}.")
            self.add_module(_key(name), copy_for_pipe(to_piece(part)))
        slot_of(self).kind = _common_kind(tree.branches(self))

    def __getitem__(self, name: str) -> Any:
        branches = tree.branches(self)
        if name not in branches:
            raise KeyError(f"There is no branch {name!r}. {did_you_mean(name, branches)}")
        return branches[name]

    def wire_into(self, wiring: Wiring, scope: Scope) -> Wire:
        wiring.place(self, scope)
        level = Level.RECORD_BRANCH if scope.level is Level.RECORD else scope.level
        wires = {
            name: wiring.wire_row([piece], scope.but(level=level, path=(*scope.path, name)))
            for name, piece in tree.branches(self).items()
        }
        if kind_of(self) is PieceKind.STEP:
            call = _each_turn(wires, Outputs)
        elif kind_of(self) is not PieceKind.OP and scope.level is Level.STAGE:
            call = _in_order(wires, lambda wire: wire.call, resumable=True)
        elif kind_of(self) is PieceKind.NESTED_STAGE and level is Level.STREAM:
            call = _named_only
        else:
            call = _each_turn(wires, Named)
        inner = Wire(self, call)
        inner.finish = _in_order(wires, lambda wire: wire.finish)
        inner.nested = _in_order(wires, lambda wire: wire.nested, resumable=True)
        inner.accumulates = any(wire.accumulates for wire in wires.values())
        inner.detached = all(wire.detached for wire in wires.values())
        return wiring.composite(self, scope, inner, call)


def to_pieces(part: Any) -> list[Piece]:
    """The pieces that an operand of ``|`` stands for."""
    if isinstance(part, Composite):
        return part.as_operand()
    if is_mistaken_composition(part):
        return to_pieces(part.metric_a) + to_pieces(part.metric_b)
    return [Branches(part) if isinstance(part, Mapping) and not isinstance(part, nn.Module) else adapt(part)]


def to_piece(part: Any) -> Piece:
    """The one piece that a branch, or the argument of ``Every``, stands for."""
    return part if isinstance(part, Composite) else functools.reduce(Piece.__or__, to_pieces(part))


def _key(name: str) -> str:
    # nn.Module takes neither a dot nor the name of one of its attributes, such as "train".
    escaped = name.replace("%", "%25").replace(".", "%2E")
    return f"[{escaped}]"


def _common_kind(branches: dict[str, Piece]) -> PieceKind:
    examples = {kind_of(piece): name for name, piece in reversed(branches.items())}
    cures = {PieceKind.DRIVER: "Start it with a step.", PieceKind.RUN: "Put one Epoch after the dict, not inside it."}
    for kind, cure in cures.items():
        if kind in examples:
            raise PipeError(f"The branch {examples[kind]!r} is {kind.value}. {cure}")
    if PieceKind.NESTED_STAGE in examples and (PieceKind.OP in examples or PieceKind.STAGE in examples):
        del examples[PieceKind.NESTED_STAGE]
    if len(examples) > 1:
        found = " and ".join(f"{name!r} is {kind.value}" for kind, name in reversed(examples.items()))
        raise PipeError(
            f"A dict mixes kinds of piece: {found}. All branches get the same input, so steps go in a dict before "
            "Iteration, and ops in a dict after it. There, another iteration can run under ts.Every(n, iteration)."
        )
    return next(iter(examples))


def _each_turn(wires: dict[str, Wire], container: type[Named]) -> Callable[..., Any]:
    names, items = tuple(wires), list(wires.items())
    followed = set(names[:-1]) if container is Outputs and devices.accelerator() else None  # by another step

    def call(*args: Any, **kwargs: Any) -> Any:
        result = None
        for name, wire in items:
            value = wire.call(*args, **kwargs)
            if followed and name in followed:
                value = lasting(value)
            # A record that comes back has only passed through.
            if value is not NOTHING and type(value) is not Record:
                if result is None:
                    result = container()
                    result.declared = names
                result.include(name, value)
        return NOTHING if result is None else result

    return call


def _named_only(value: Any = NOTHING, *args: Any, **kwargs: Any) -> Any:
    """Iterations take no input, so what the pieces on their left have reported goes by."""
    return value if type(value) is Named else NOTHING


def _in_order(wires: dict[str, Wire], which: Callable[[Wire], Any], resumable: bool = False) -> Any:
    """Makes one of the wires' calls that take no input, for all branches that have it."""
    chosen = {name: wire for name, wire in wires.items() if which(wire)}

    def one(wire: Wire) -> Any:
        value = which(wire)()
        return NOTHING if value is None else as_named(value)

    def call() -> Any:
        result = Named()
        result.declared = tuple(wires)
        for name, wire in chosen.items():
            own = functools.partial(one, wire)
            result.include(name, running.run.finished_stages.run_or_recall(name, own) if resumable else own())
        return result or NOTHING

    return call if chosen else None

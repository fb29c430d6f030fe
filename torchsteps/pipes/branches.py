"""A dict in a pipe."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from ..base.errors import PipeError, offer
from ..core.context.context import running
from ..core.engine.wiring import Level, Scope, Wire, Wiring
from ..core.piece.copying import Composite, placed
from ..core.piece.piece import Kind, Piece
from ..core.results.values import NOTHING, Named, Outputs, Record, as_named
from .adapters import to_piece
from .text import layout


class Branches(Composite):
    """Gives each branch the same input, in order, and emits their outputs by name. A dict in a pipe becomes this.

    >>> both = ts.Branches({"double": lambda x: 2 * x, "more": {"square": lambda x: x * x}})
    >>> both(3)
    {'double': 6, 'more/square': 9}
    """

    def __init__(self, branches: Mapping[str, Any]) -> None:
        super().__init__()
        self._given = ()
        if not isinstance(branches, Mapping) or not branches:
            raise PipeError(f"Branches need a dict with at least one name and piece, not {branches!r}.")
        self._names = tuple(branches)
        for name, part in branches.items():
            if not isinstance(name, str):
                raise PipeError(f"The name of a branch must be a string, not {name!r}. Write {str(name)!r}.")
            self._modules[_key(name)] = placed(to_piece(part))
        self._kind = _common_kind(self._items())

    def _items(self) -> dict[str, Piece]:
        return dict(zip(self._names, self._modules.values(), strict=True))  # type: ignore[arg-type]

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(f"There is no branch {name!r}. {offer(name, self._names)}")
        return self._modules[_key(name)]

    def __repr__(self) -> str:
        return layout(self)

    def _wire(self, wiring: Wiring, scope: Scope) -> Wire:
        wiring.place(self, scope)
        level = Level.RECORD_BRANCH if scope.level is Level.RECORD else scope.level
        wires = {
            name: wiring.stretch([piece], scope.but(level=level, path=(*scope.path, name)))
            for name, piece in self._items().items()
        }
        if self._kind is Kind.STEP:
            call = _each_turn(wires, Outputs)
        elif self._kind is not Kind.OP and scope.calls_stages:
            call = _in_order(wires, "call", resumable=True)
        else:
            call = _each_turn(wires, Named)
        inner = Wire(self, call, _in_order(wires, "finish"), _in_order(wires, "aside", resumable=True))
        inner.accumulates = any(wire.accumulates for wire in wires.values())
        inner.detached = all(wire.detached for wire in wires.values())
        return wiring.composite(self, scope, inner, call)


def _key(name: str) -> str:
    # nn.Module takes neither a dot nor the name of one of its attributes, such as "train".
    return f"[{name.replace('%', '%25').replace('.', '%2E')}]"


def _common_kind(branches: dict[str, Piece]) -> Kind:
    examples = {piece._kind: name for name, piece in reversed(branches.items())}
    for kind in (Kind.DRIVER, Kind.RUN):
        if kind in examples:
            cure = "Start it with a step." if kind is Kind.DRIVER else "Put one Epoch after the dict, not inside it."
            raise PipeError(f"The branch {examples[kind]!r} is {kind.value}. {cure}")
    if Kind.ASIDE in examples and (Kind.OP in examples or Kind.STAGE in examples):
        del examples[Kind.ASIDE]
    if len(examples) > 1:
        found = " and ".join(f"{name!r} is {kind.value}" for kind, name in reversed(examples.items()))
        raise PipeError(
            f"A dict mixes kinds of piece: {found}. All branches get the same input, so steps go in a dict before "
            "Iteration, and ops in a dict after it. There, another iteration can run under ts.Every(n, iteration)."
        )
    return next(iter(examples))


def _each_turn(wires: dict[str, Wire], container: type[Named]) -> Callable[..., Any]:
    names, items = tuple(wires), list(wires.items())

    def call(*args: Any, **kwargs: Any) -> Any:
        result = None
        for name, wire in items:
            value = wire.call(*args, **kwargs)
            # A record that comes back has only passed through.
            if value is not NOTHING and type(value) is not Record:
                if result is None:
                    result = container()
                    result.declared = names
                result.include(name, value)
        return NOTHING if result is None else result

    return call


def _in_order(wires: dict[str, Wire], which: str, resumable: bool = False) -> Any:
    """Makes one of the wires' calls that take no input, for all branches that have it."""
    chosen = {name: wire for name, wire in wires.items() if getattr(wire, which)}

    def one(wire: Wire) -> Any:
        value = getattr(wire, which)()
        return NOTHING if value is None else as_named(value)

    def call() -> Any:
        result = Named()
        result.declared = tuple(wires)
        for name, wire in chosen.items():
            result.include(name, running.context._once(name, functools.partial(one, wire)) if resumable else one(wire))
        return result or NOTHING

    return call if chosen else None

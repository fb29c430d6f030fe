"""Copying a piece into a new place: what it was handed stays shared, what it made for itself is fresh."""

import collections
import copy
import dataclasses
from collections.abc import Iterator
from typing import Any, ClassVar, TypeVar

from torch import Tensor, nn

from ...base import randomness
from ...base.modules import is_metric
from ...pipes.diagram import diagram
from ...progress import LoopProgress
from . import attached_state
from .piece import Driver, Kind, Piece

P = TypeVar("P", bound=Piece)
_HOOKS = [name for name, value in vars(nn.Module()).items() if "hooks" in name and isinstance(value, dict)]


class _Hooks(collections.ChainMap[int, Any]):
    """The hooks of a copy: its own, and those that the pieces it was copied from have at any time."""

    def move_to_end(self, key: int, last: bool = True) -> None:
        self.maps[0].move_to_end(key, last)  # type: ignore[attr-defined]


def placed(piece: P, everything: bool = False) -> P:
    """The piece as it stands in a new pipeline. With ``everything``, plain ops are copied too."""
    if piece._shared or not (piece._per_place or everything):
        return piece
    return _copy_of(piece, everything)


def keep_template(piece: Piece) -> None:
    """Call this before a piece gains state. Later copies are then made from the piece as it is now."""
    if "_placed_with" in vars(piece) and "_template" not in vars(piece):
        vars(piece)["_template"] = _copy_of(piece, vars(piece)["_placed_with"])


def _copy_of(piece: P, everything: bool) -> P:
    source: P = vars(piece).get("_template", piece)
    new = object.__new__(type(piece))
    copier = _Copier(source, new, everything)
    for name, value in source.__getstate__().items():
        if name in _HOOKS:
            inherited = vars(piece)[name]
            vars(new)[name] = _Hooks(collections.OrderedDict(), *getattr(inherited, "maps", [inherited]))
        elif name == "_buffers":
            vars(new)[name] = {key: copier.tensor(buffer) for key, buffer in value.items()}
        else:
            vars(new)[name] = value if name == "_given" else copier.copy(value)
    if not isinstance(piece, Composite):
        vars(new)["_placed_with"] = everything
    new._renew()
    return new


class Composite(Piece):
    """A piece that only arranges other pieces. In a run its ``forward`` calls what was worked out at the start."""

    _per_place = True
    _transient: ClassVar[tuple[str, ...]] = ("_call",)
    _call: Any = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        from ..engine.wiring import Wiring

        if self._call is None:
            Wiring.for_calls_by_hand(self)
        return self._call(*args, **kwargs)

    @property
    def progress(self) -> LoopProgress:
        """The counts of the iteration here; of the first, if there are several."""
        for piece in arranged(self):
            if isinstance(piece, Driver) and piece._makes is Kind.STAGE:
                return piece.progress  # type: ignore[return-value]
        raise AttributeError("progress")

    def _repr_html_(self) -> str:
        return diagram(self)


class _Copier:
    def __init__(self, source: Piece, new: Piece, everything: bool) -> None:
        self.source, self.new, self.everything = source, new, everything
        self.given = {id(value) for value in source._given}
        self.memo: dict[int, Any] = {id(source): new}

    def tensor(self, value: Any) -> Any:
        return value if value is None or value.requires_grad or isinstance(value, nn.Parameter) else value.clone()

    def copy(self, value: Any) -> Any:
        if id(value) not in self.memo:
            self.memo[id(value)] = self._copy(value)
        return self.memo[id(value)]

    def _copy(self, value: Any) -> Any:
        if isinstance(value, Piece):
            return placed(value, self.everything)
        if is_metric(value):
            # Shared networks, and shortcuts for what deepcopy is slow at.
            known: dict[int, Any] = {id(parameter): parameter for parameter in value.parameters()}
            for item in (*vars(value).values(), *getattr(value, "_defaults", {}).values()):
                if type(item) is Tensor or (isinstance(item, (dict, set)) and not item):
                    known[id(item)] = item.detach().clone() if isinstance(item, Tensor) else item.copy()
            metric = copy.deepcopy(value, known)
            metric.reset()
            return metric
        if id(value) in self.given:
            return value
        if isinstance(value, Tensor):
            return self.tensor(value)
        if isinstance(value, dict):
            result = copy.copy(value)
            for key, item in value.items():
                result[key] = self.copy(item)
            return result
        if type(value) in (list, tuple):
            return type(value)(map(self.copy, value))
        if type(value) in (nn.ModuleList, nn.ModuleDict):
            holder = copy.copy(value)
            holder._modules = self.copy(value._modules)
            return holder
        if getattr(value, "__self__", None) is self.source:
            return value.__func__.__get__(self.new)
        if dataclasses.is_dataclass(value) and hasattr(value, "__dict__") and not isinstance(value, (type, nn.Module)):
            fields = copy.copy(value)
            vars(fields).update(self.copy(vars(value)))
            return fields
        if isinstance(value, (set, collections.deque, bytearray)) or type(value).__name__ == "ndarray":
            return copy.copy(value)
        return copy.deepcopy(value) if randomness.is_generator(value) else value


def inside(piece: Piece) -> Iterator[tuple[str, Piece]]:
    """The pieces that this one holds, by name."""

    def search(name: str, value: Any) -> Iterator[tuple[str, Piece]]:
        if isinstance(value, Piece):
            yield name, value
        elif isinstance(value, (nn.ModuleList, nn.ModuleDict)):
            for key, child in value.named_children():
                yield from search(f"{name}/{key}", child)

    for name, value in attached_state.held(piece).items():
        yield from search(name, value)


def all_pieces(piece: Piece) -> Iterator[Piece]:
    """This piece and all inside it."""
    yield piece
    for _, child in inside(piece):
        yield from all_pieces(child)


def arranged(piece: Piece) -> Iterator[Piece]:
    """The pieces that stand in the pipe here, without those that a step or an op holds for itself."""
    if isinstance(piece, Composite):
        for child in piece._modules.values():
            yield from arranged(child)  # type: ignore[arg-type]
    else:
        yield piece

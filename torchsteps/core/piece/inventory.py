"""Everything in a pipeline that has state, each thing once, under names that outlast small changes to the pipe."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ...base.modules import is_metric, plain_namer, unwrap
from ..results.values import join
from . import attached_state
from .copying import Composite, inside
from .piece import Piece


class Inventory:
    """A name is made of the branches above a piece and its class, so stateless ops come and go freely.

    Attributes:
        pieces: The pieces with parameters, buffers or extra state of their own.
        modules: The models, criteria and other plain modules, without compile or data-parallel wrappers.
        metrics: The torchmetrics, and the modules that hold some.
        objects: All else with a ``state_dict``: optimizers, schedulers, and whatever users' pieces hold.
    """

    def __init__(self, root: Piece) -> None:
        self.pieces: dict[str, Piece] = {}
        self.modules: dict[str, nn.Module] = {}
        self.metrics: dict[str, nn.Module] = {}
        self.objects: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        self._taken: set[str] = set()
        found = list(_walk(root, ""))
        # An iteration names its own module, even if a step holds that module too.
        for path, piece in sorted(found, key=lambda item: not item[1]._goes_first):
            self._add(path, piece)

    def name_of(self, thing: Any) -> str | None:
        return self._names.get(id(unwrap(thing) if isinstance(thing, nn.Module) else thing))

    def weights(self, keep_vars: bool = False) -> Iterator[tuple[str, str, Any]]:
        """The owner, name and value of every entry of the modules' state, and of the pieces' own parameters."""
        for owner, module in self.modules.items():
            rename = plain_namer(module)
            for name, value in module.state_dict(keep_vars=keep_vars).items():
                yield owner, rename(name), value
        for owner, piece in self.pieces.items():
            for name, parameter in piece.named_parameters(recurse=False):
                yield owner, name, parameter if keep_vars else parameter.detach()

    def tensors(self) -> dict[str, Tensor]:
        """Each tensor among the weights once."""
        unique = {id(value): (f"{owner}:{name}", value) for owner, name, value in self.weights(keep_vars=True)}
        return {name: value for name, value in unique.values() if isinstance(value, Tensor) and not is_lazy(value)}

    def _add(self, path: str, piece: Piece) -> None:
        if id(piece) in self._names:
            return
        pieces = [child for _, child in inside(piece)]
        held = {
            name: unwrap(item) if isinstance(item, nn.Module) else item
            for name, item in attached_state.held(piece).items()
            if not isinstance(item, Piece) and not (isinstance(item, nn.Module) and _holds_any(item, pieces))
        }
        held = {name: item for name, item in held.items() if id(item) not in self._names and _has_state(item)}
        has_own = bool(piece._parameters or piece._buffers) or type(piece).get_extra_state is not Piece.get_extra_state
        if isinstance(piece, Composite) or not (held or has_own):
            return
        key = self._claim(join(path, piece._label() if piece._per_place else type(piece).__name__), piece)
        if has_own:
            self.pieces[key] = piece
        for name, item in held.items():
            if id(item) in self._names:
                continue
            name = self._claim(join(path, name) if piece._goes_first else join(key, name), item)
            if not isinstance(item, nn.Module):
                self.objects[name] = item
                continue
            if attached_state.metric_states(item):
                self.metrics[name] = item
            if not is_metric(item):
                self.modules[name] = item

    def _claim(self, name: str, thing: Any) -> str:
        key, count = name, 1
        while key in self._taken:
            count += 1
            key = f"{name}#{count}"
        self._taken.add(key)
        self._names[id(thing)] = key
        return key


def _walk(piece: Piece, path: str) -> Iterator[tuple[str, Piece]]:
    yield path, piece
    if hasattr(piece, "_items"):
        children = [(join(path, name), child) for name, child in piece._items().items()]  # type: ignore[operator]
    else:
        children = [
            (path if isinstance(piece, Composite) else join(path, name), child) for name, child in inside(piece)
        ]
    for name, child in children:
        yield from _walk(child, name)


def _holds_any(module: nn.Module, pieces: list[Piece]) -> bool:
    return (
        bool(pieces)
        and all(any(child is piece for piece in pieces) for child in module.children())
        and (isinstance(module, (nn.ModuleList, nn.ModuleDict)))
    )


def _has_state(item: Any) -> bool:
    return not isinstance(item, nn.Module) or bool(item.state_dict() or attached_state.metric_states(item))

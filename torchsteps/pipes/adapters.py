"""Turning what stands beside a ``|`` into pieces."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from ..base.errors import PipeError
from ..base.modules import is_metric
from ..core.engine.wiring import Scope, Wire, Wiring
from ..core.piece.piece import Op, Piece
from .metric import Metric


class Function(Op):
    """A plain function, or any other callable, as an op."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def _label(self) -> str:
        function = self.function.func if isinstance(self.function, functools.partial) else self.function
        return str(getattr(function, "__name__", type(function).__name__))

    __repr__ = _label

    def _wire(self, wiring: Wiring, scope: Scope) -> Wire:
        wiring.place(self, scope)
        return wiring.direct(self, scope, self.function)


def to_pieces(part: Any) -> list[Piece]:
    """The pieces that an operand of ``|`` stands for."""
    from .branches import Branches
    from .pipeline import Pipeline

    if type(part) is Pipeline:
        return list(part._modules.values())  # type: ignore[arg-type]
    if isinstance(part, Piece):
        if "_modules" not in vars(part):
            raise PipeError(f"{type(part).__name__}.__init__ must call super().__init__(), as in any nn.Module.")
        return [part]
    if _is_mistaken_composition(part):
        return to_pieces(part.metric_a) + to_pieces(part.metric_b)
    if is_metric(part):
        return [Metric(part)]
    if isinstance(part, Mapping):
        return [Branches(part)]
    if inspect.isclass(part) and issubclass(part, nn.Module):
        name = part.__name__
        raise PipeError(f"{name} is a class, and a pipe needs an instance of it. Write {name}(...) in place of {name}.")
    if callable(part):
        return [Function(part)]
    raise PipeError(f"An object of type {type(part).__name__} cannot stand in a pipe. {_cure(part)}")


def to_piece(part: Any) -> Piece:
    """The one piece that a branch, or the argument of ``Every``, stands for."""
    from .pipeline import Pipeline

    pieces = [part] if type(part) is Pipeline else to_pieces(part)
    return pieces[0] if len(pieces) == 1 else Pipeline(*pieces)


def _is_mistaken_composition(part: Any) -> bool:
    """Whether torchmetrics took a ``|`` for its own bitwise or, as in ``function | metric``."""
    if not is_metric(part) or getattr(part, "op", None) is not torch.bitwise_or:
        return False
    return any(
        _is_mistaken_composition(side) or (not is_metric(side) and (callable(side) or isinstance(side, Mapping)))
        for side in (part.metric_a, part.metric_b)
    )


def _cure(part: Any) -> str:
    if isinstance(part, torch.optim.Optimizer):
        return "Write ts.Optimize(optimizer)."
    if isinstance(part, torch.optim.lr_scheduler.LRScheduler):
        return "Write ts.Optimize(optimizer, scheduler=scheduler), or ts.Schedule(scheduler) after Epoch."
    if isinstance(part, torch.utils.data.DataLoader):
        return "Write ts.Iteration(module, loader)."
    if isinstance(part, (list, tuple, set)):
        return "Use a dict for branches, or ts.pipe(a, b, ...) for one piece after another."
    return "A pipe takes steps, drivers, ops, functions, torchmetrics, and dicts of those."

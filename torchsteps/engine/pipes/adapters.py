"""Turning functions and torchmetrics beside a ``|`` into pieces."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from ...support.errors import PipeError
from ...support.modules import is_metric
from ..context.place import Scope
from ..pieces.piece import Op, Piece
from ..pieces.slot import label_of, role, slot_of
from ..running.wiring import WiresItself, Wiring
from ..wire import Wire
from .metric import Metric


@role(saved_as="Function")
class Function(Op, WiresItself):
    """A plain function, or any other callable, as an op."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function
        named = function.func if isinstance(function, functools.partial) else function
        slot_of(self).label = str(getattr(named, "__name__", type(named).__name__))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return label_of(self)

    def wire_into(self, wiring: Wiring, scope: Scope) -> Wire:
        wiring.place(self, scope)
        return wiring.direct(self, scope, self.function)


def adapt(part: Any) -> Piece:
    """The piece that an operand of ``|`` stands for, if it is neither a dict nor a row."""
    if isinstance(part, Piece):
        if "training" not in vars(part):
            raise PipeError(f"{type(part).__name__}.__init__ must call super().__init__(), as in any nn.Module.")
        return part
    if is_metric(part):
        return Metric(part)
    if inspect.isclass(part) and issubclass(part, nn.Module):
        name = part.__name__
        raise PipeError(f"{name} is a class, and a pipe needs an instance of it. Write {name}(...) in place of {name}.")
    if is_metric(part, ("MetricTracker",)):
        return Metric(next(part.children()))  # The history does the tracking.
    if callable(part):
        return Function(part)
    raise PipeError(f"An object of type {type(part).__name__} cannot stand in a pipe. {_cure(part)}")


def is_mistaken_composition(part: Any) -> bool:
    """Whether torchmetrics took a ``|`` for its own bitwise or, as in ``function | metric``."""
    if not is_metric(part) or getattr(part, "op", None) is not torch.bitwise_or:
        return False
    return any(
        is_mistaken_composition(side) or (not is_metric(side) and (callable(side) or isinstance(side, Mapping)))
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

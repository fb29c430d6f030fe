"""How the collections, wrappers and arithmetic of torchmetrics hand on the results of other metrics."""

import sys
from typing import Any

import torch

_ARITHMETIC = (torch.add, torch.sub, torch.mul, torch.true_divide)


def named_members(metric: Any) -> dict[str, Any]:
    """Those of a metric that gives each member's result under a name."""
    library = sys.modules["torchmetrics"]
    if isinstance(metric, library.MetricCollection):
        return dict(zip(metric.keys(), metric.children(), strict=True))  # Its items() would copy their states.
    if isinstance(metric, library.wrappers.MultitaskWrapper):
        return dict(metric.items(flatten=False))
    return {}


def is_wrapper(metric: Any) -> bool:
    return isinstance(metric, sys.modules["torchmetrics"].wrappers.abstract.WrapperMetric)


def is_spread(metric: Any, key: str) -> bool:
    """Whether this entry of its result tells how much another metric varies."""
    return key == "std" and isinstance(metric, sys.modules["torchmetrics"].wrappers.BootStrapper)


def rises_with_its_metric(metric: Any) -> bool | None:
    """For arithmetic on one metric and a number, such as ``1 - accuracy``. None for any other metric."""
    if getattr(metric, "op", None) not in _ARITHMETIC:
        return None
    sides = metric.metric_a, metric.metric_b
    if not any(isinstance(side, (int, float)) or getattr(side, "ndim", None) == 0 for side in sides):
        return None
    tried = [torch.tensor([1.0, 2.0]) if isinstance(side, torch.nn.Module) else float(side) for side in sides]
    results = metric.op(*tried)
    return bool(results[1] > results[0])

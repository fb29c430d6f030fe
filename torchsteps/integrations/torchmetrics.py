"""What torchmetrics does not say in public. Whoever has a metric has imported the library."""

import sys
from typing import Any, NamedTuple

from torch import Tensor


class MetricState(NamedTuple):
    """The running state of one metric, which its ``state_dict`` leaves out."""

    updates: int
    state: dict[str, Any]


def set_update_count(metric: Any, count: int) -> None:
    metric._update_count = count


def defaults(metric: Any) -> dict[str, Any]:
    """What each state is after a reset."""
    return metric._defaults  # type: ignore[no-any-return]


def reduction_of(metric: Any, key: str) -> Any:
    """The function that joins the stacked states of several ranks, or None."""
    return metric._reductions[key]


def is_summed(metric: Any, key: str) -> bool:
    return reduction_of(metric, key) is sys.modules["torchmetrics.utilities.data"].dim_zero_sum


def grows(metric: Any, key: str) -> bool:
    """Whether a state keeps an entry for each sample or batch."""
    default: Tensor | list[Any] = defaults(metric)[key]
    if isinstance(default, list):
        return True
    concatenate = sys.modules["torchmetrics.utilities.data"].dim_zero_cat
    return not default.numel() and reduction_of(metric, key) in (concatenate, None)


def counts_samples(metric: Any) -> bool:
    """Whether the metric's state is whole-number counts to which each sample adds on its own.

    Binary and multilabel metrics are not: they decide for each call whether they were given logits.
    """
    library = sys.modules["torchmetrics.classification"]
    counting = library.MulticlassStatScores.update, library.MulticlassConfusionMatrix.update
    return type(metric).update in counting and not any(isinstance(item, list) for item in metric.metric_state.values())

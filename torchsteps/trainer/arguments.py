"""Turning a ``Trainer``'s arguments into the parts of a pipe."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from ..data import inspection
from ..data.batches import Batches, is_plain_tensor_dataset
from ..engine.pieces.piece import Piece
from ..engine.pieces.slot import role
from ..engine.pipes.pipeline import pipe
from ..ops.select import Select
from ..ops.totals import Mean
from ..ranks import launch
from ..results.values import join
from ..steps import Step
from ..support import devices
from ..support.argument_checks import as_builtin, available, check_count, check_device
from ..support.errors import PipeError, did_you_mean
from ..support.modules import is_metric
from ..support.tensors import describe
from .samples import are_samples

BATCH_SIZE = 64


class TrainerStep(Step):
    """Calls a trainer's ``step``."""

    def __init__(self, compute: Callable[..., Any], criterion: Any, gradient: bool, device: torch.device) -> None:
        super().__init__(criterion, gradient, device)
        self.compute = compute

    def extra_repr(self) -> str:
        return "" if self.criterion is None else getattr(self.criterion, "__name__", type(self.criterion).__name__)

    def forward(self, module: Any, batch: Any) -> Any:
        return self.compute(module, self.criterion, batch)


@role(saved_as="TrainStep")
class TrainStep(TrainerStep):
    """With gradients."""


@role(saved_as="EvalStep")
class EvalStep(TrainerStep):
    """Without gradients."""


@role(saved_as="SearchStep")
class SearchStep(TrainerStep):
    """The step of gradient-free training. It puts the model in train mode as any training step does."""

    def forward(self, module: Any, batch: Any) -> Any:
        with torch.no_grad():
            return self.compute(module, self.criterion, batch)


class PredictStep(TrainerStep):
    """Calls a trainer's ``predict_step``."""

    def forward(self, module: Any, batch: Any) -> Any:
        return self.compute(module, batch)


def choose_device(asked: torch.device | str | int | None) -> torch.device:
    if asked is None:
        best = launch.local_device() or devices.accelerator()
        if best and launch.launched()[1] > 1 and devices.backend(best) == "gloo":  # It may have no collectives.
            best = launch.join().device
        return available(best or devices.CPU)
    device, own = check_device("torch_device", asked), launch.local_device()
    return available(own if own and device == torch.device(own.type) else device)


def check_model(model: Any, *loss_fn: Any) -> None:
    order = "The order is model, loss_fn, data." if loss_fn else "The order is model, data."
    if not isinstance(model, nn.Module):
        raise PipeError(f"The model must be an nn.Module, not {describe(model)}. {order}")
    if not all(map(callable, loss_fn)):
        raise PipeError(f"loss_fn must be a function (outputs, targets), not {describe(*loss_fn)}. {order}")


def batches_of(data: Any, model: nn.Module, batch_size: int | None, shuffle: bool) -> Any:
    """A loader for a dataset or for tensors. Anything else yields batches already."""
    size = BATCH_SIZE if batch_size is None else check_count("batch_size", batch_size)
    if data is None:
        raise PipeError("There is no data. Give a dataset, a tuple of tensors, or a loader.")
    if (
        isinstance(data, Tensor)
        or is_plain_tensor_dataset(data)
        or (isinstance(data, dict) and _tensors(data.values()))
    ):
        return Batches(data, batch_size=size, shuffle=shuffle)
    if isinstance(data, tuple) and _tensors(data):
        return Batches(*data, batch_size=size, shuffle=shuffle)
    if isinstance(data, IterableDataset):
        return DataLoader(data, size)
    holds_samples = isinstance(data, list) and batch_size is not None
    holds_samples |= isinstance(data, (list, tuple)) and are_samples(data, model)
    if holds_samples or inspection.is_map_style(data):
        if not len(data):
            raise PipeError(f"The dataset ({type(data).__name__}) is empty. Check how it was made.")
        return DataLoader(data, size, shuffle=shuffle)
    return data


def _tensors(items: Any) -> bool:
    return bool(items) and all(isinstance(item, Tensor) for item in items)


def metric_branches(metrics: Any) -> dict[str, Any]:
    """The loss and the metrics as branches, or none if there is only the loss, which an iteration reports itself."""
    if metrics is None:
        return {}
    metrics = as_builtin(metrics)
    if is_metric(metrics, ("MetricCollection",)):
        metrics = {"": metrics}
    elif not isinstance(metrics, Mapping):
        several = metrics if isinstance(metrics, (list, tuple)) else [metrics]
        metrics = {getattr(metric, "__name__", type(metric).__name__): metric for metric in several}
        if len(metrics) < len(several):
            raise PipeError('Two of the metrics have the same name. Name them in a dict: {"accuracy": metric, ...}.')
    return {"loss": Select(0) | Mean(), **{name: _branch(metric) for name, metric in metrics.items()}}


def _branch(metric: Any) -> Any:
    if isinstance(metric, (Piece, Mapping)) and not is_metric(metric):
        return metric
    if is_metric(metric, ("Metric", "MetricCollection", "MetricTracker")):
        return pipe(Select(1, 2), metric)
    return pipe(Select(1, 2), metric, Mean())


def check_watched(name: str, stages: Mapping[str, Any]) -> None:
    """Refuse a name that no stage can report. ``stages`` holds the names of each one's branches."""
    names = [join(stage, branch) for stage, branches in stages.items() for branch in branches or ["loss"]]
    if not any(f"{name}/".startswith(f"{known}/") for known in names):
        raise PipeError(f"The config watches {name!r}, which this run does not report. {did_you_mean(name, names)}")

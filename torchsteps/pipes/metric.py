"""A torchmetrics metric or collection as an accumulator."""

import sys
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from ..base import keys
from ..base.errors import PipeError, signature_of
from ..base.modules import is_metric
from ..base.tensors import describe
from ..core.context.context import running
from ..core.piece.piece import Accumulator
from ..core.piece.slot import label_of, role, slot_of
from ..core.results.values import NOTHING, Named

_BUFFER_BYTES = 2**18
_BUFFER_BATCHES = 128
# In deterministic mode and on some devices, torchmetrics counts with a matrix of samples by classes squared.
_MOST_CELLS = 2**18
_gathered: dict[int, Any] = {}  # while a metric is computed: what all ranks have for each of its states


@role(saved_as=keys.Piece.METRIC, must_report=True)
class Metric(Accumulator):
    """Updates the metric with each batch and computes it when the pass ends.

    An update has a high fixed cost, so small batches are joined first where that cannot change the result.
    """

    def __init__(self, metric: Any) -> None:
        super().__init__()
        self.metric, slot_of(self).label = metric, type(metric).__name__
        self._needs = max((_required_arguments(member) for member in self._members()), default=0)
        self._joinable = all(map(_counts_samples, self._members()))
        self._cells = max(((getattr(member, "num_classes", 1) or 1) ** 2 for member in self._members()), default=1)
        self._held = _Held()

    @override
    def after_copy(self) -> None:
        self._held = _Held()
        for member in self.metric.modules():
            if is_metric(member, ("Metric",)):
                member.distributed_available_fn = _has_ranks
                member.dist_sync_fn = member.dist_sync_fn or _gather

    def _members(self) -> list[Any]:
        return list(self.metric.children()) if is_metric(self.metric, ("MetricCollection",)) else [self.metric]

    def __repr__(self) -> str:
        return f"{label_of(self)}()"

    def forward(self, *args: Any, **kwargs: Any) -> None:
        held = self._held
        if len(args) == 1 and not kwargs and self._needs > 1:
            args, kwargs = self._spread(args[0])
        if held.layout is not None and _layout(args, kwargs) == held.layout:
            preds, target = args or (kwargs["preds"], kwargs["target"])
            held.size += preds.nbytes + target.nbytes
            held.cells += target.numel() * self._cells
            is_small = held.cells <= _MOST_CELLS or (target.is_cpu and not torch.are_deterministic_algorithms_enabled())
            if is_small and held.size <= _BUFFER_BYTES and len(held.batches) < _BUFFER_BATCHES:
                # Copies, as the batch's own tensors may change, and must not outlive it.
                held.batches.append((preds.clone(), target.clone(), running.run.loop.batches_done))
                return
        self._flush()
        if not held.placed:
            held.placed = True
            tensor = next((item for item in (*args, *kwargs.values()) if isinstance(item, Tensor)), None)
            self.metric.to(self.context.device if tensor is None else tensor.device)
        # The first batch of a kind always comes here, so a wrong shape fails at once.
        self.metric.update(*args, **kwargs)
        held.layout = _layout(args, kwargs) if self._joinable else None

    def _spread(self, value: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if isinstance(value, (tuple, list)) and len(value) == self._needs:
            return tuple(value), {}
        raise PipeError(
            f"{label_of(self)} takes {self._needs} arguments, but got {describe(value)}. Put a Select before it "
            "that picks them from the step's output, such as ts.Select(1, 2) for (loss, logits, labels)."
        )

    def _flush(self) -> None:
        batches, self._held.batches, self._held.size, self._held.cells = self._held.batches, [], 0, 0
        if not batches:
            return
        before = [(member, dict(member.metric_state), member.update_count) for member in self._members()]
        before = [(member, {k: v.clone() for k, v in state.items()}, count) for member, state, count in before]
        try:
            self.metric.update(torch.cat([batch[0] for batch in batches]), torch.cat([batch[1] for batch in batches]))
            return
        except (RuntimeError, ValueError, IndexError):
            # One by one, to find the batch at fault.
            for member, state, count in before:
                vars(member).update(state, _update_count=count)
        for preds, target, index in batches:
            try:
                self.metric.update(preds, target)
            except Exception as error:
                error.add_note(f"{label_of(self)} failed on batch {index}, which it had held back to join with others.")
                raise

    def _was_updated(self) -> bool:
        """A wrapper does not count its updates."""
        return self._held.placed or any(member.update_called for member in self._members())

    def finish(self) -> Any:
        self._flush()
        was_updated, self._held = self._was_updated(), _Held()
        states = []
        if self.context.world_size > 1:
            self.metric.to(self.context.device)
            # Counts travel with the flag, and not in a round trip each.
            if self._joinable and is_metric(self.metric, ("Metric",)):
                states = list(self.metric.metric_state.values())
        updated, shares = zip(*self.context.gather((was_updated, states)), strict=True)
        if not any(updated):
            return NOTHING
        _gathered.update(zip(map(id, states), zip(*shares, strict=True), strict=True))
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The ``compute`` method")  # This rank may have had no batch.
                result = self.metric.compute()
        finally:
            for state in states:
                del _gathered[id(state)]
        self.metric.reset()
        return Named(result) if isinstance(result, Mapping) else result

    def get_extra_state(self) -> Any:
        is_hidden = self._held.placed and not any(member.update_called for member in self._members())
        return keys.METRIC.pack(list(self._held.batches)) | ({keys.METRIC_UPDATED: True} if is_hidden else {})

    def set_extra_state(self, state: Any) -> None:
        device = self.context.device if self.context.root else self._members()[0].device
        self.metric.to(device)
        self._held = _Held()
        self._held.placed = state.get(keys.METRIC_UPDATED, False)
        (batches,) = keys.METRIC.unpack(state)
        self._held.batches = [(preds.to(device), target.to(device), index) for preds, target, index in batches]
        self._held.cells = sum(target.numel() for _, target, _ in batches) * self._cells


class _Held:
    def __init__(self) -> None:
        self.batches: list[tuple[Tensor, Tensor, int]] = []
        self.size = self.cells = 0
        self.layout: Any = None
        self.placed = False


def _layout(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What two batches must have in common to be joined; None if this one cannot be."""
    if kwargs:
        args = (kwargs["preds"], kwargs["target"]) if not args and kwargs.keys() == {"preds", "target"} else ()
    if len(args) != 2:
        return None
    preds, target = args
    if type(preds) is not Tensor or type(target) is not Tensor:
        return None
    shape, target_shape = preds.shape, target.shape
    if not shape or not target_shape or shape[0] != target_shape[0]:
        return None
    return shape[1:], target_shape[1:], preds.dtype, target.dtype


def _counts_samples(metric: Any) -> bool:
    """Whether the metric's state is whole-number counts to which each sample adds on its own.

    Binary and multilabel metrics are not: they decide for each call whether they were given logits.
    """
    library = sys.modules["torchmetrics.classification"]
    counting = library.MulticlassStatScores.update, library.MulticlassConfusionMatrix.update
    return type(metric).update in counting and not any(isinstance(item, list) for item in metric.metric_state.values())


def _required_arguments(metric: Any) -> int:
    parameters = signature_of(metric.update).parameters.values()
    if all(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):  # A wrapper hands them on.
        inner = [part for part in metric.modules() if part is not metric and is_metric(part, ("Metric",))]
        return max(map(_required_arguments, inner), default=0)
    return sum(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)


def _has_ranks() -> bool:
    return running.context.world_size > 1


def _gather(tensor: Tensor, group: Any = None) -> list[Tensor]:
    """Unlike torchmetrics' own gather, this copes with a rank that has no batch and so knows no shape or dtype."""
    parts = _gathered.get(id(tensor)) or running.context.gather(tensor)
    return [part.to(tensor.device) for part in parts if part.numel()] or [tensor]

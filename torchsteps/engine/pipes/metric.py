"""A torchmetrics metric or collection as an accumulator."""

import warnings
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import override

from ...integrations import torchmetrics
from ...results.values import NOTHING, Named
from ...support.argument_checks import signature_of
from ...support.errors import PipeError
from ...support.modules import is_metric
from ...support.precision import widened, works_in_16_bits
from ...support.tensors import describe
from ..context.context import running
from ..pieces.attached_state import metric_states
from ..pieces.piece import Accumulator
from ..pieces.slot import label_of, role, slot_of
from ..protocols import EXTRA_STATE, METRIC_STATES, MergesRanks
from .metric_merging import Growth, Share, growing_states, joined, moved, parts_of, share_of

_BUFFER_BYTES = 2**18
_BUFFER_BATCHES = 128
# In deterministic mode and on some devices, torchmetrics counts with a matrix of samples by classes squared.
_MOST_CELLS = 2**18


@role(saved_as="Metric", must_report=True, takes_16_bits=True)
class Metric(Accumulator, MergesRanks):
    """Updates the metric with each batch and computes it when the pass ends.

    An update has a high fixed cost, so small batches are joined first where that cannot change the result.
    """

    def __init__(self, metric: Any) -> None:
        super().__init__()
        self.metric = metric
        slot_of(self).label = type(metric).__name__
        self._needs = max((_required_arguments(member) for member in self._members()), default=0)
        self._joinable = all(map(torchmetrics.counts_samples, self._members()))
        self._cells = max(((getattr(member, "num_classes", 1) or 1) ** 2 for member in self._members()), default=1)
        self._widens = not works_in_16_bits(metric)
        self._growing = growing_states(metric)
        self._held = _PassSoFar()

    @override
    def after_copy(self) -> None:
        self._held = _PassSoFar()
        ours = parts_of(self.metric)
        for name, part in self.metric.named_modules():
            if is_metric(part, ("Metric",)):
                # torchmetrics' own exchange needs as many entries, of one dtype, on every rank.
                part.distributed_available_fn = _never if name in ours else _has_ranks

    def _members(self) -> list[Any]:
        return list(self.metric.children()) if is_metric(self.metric, ("MetricCollection",)) else [self.metric]

    def __repr__(self) -> str:
        return f"{label_of(self)}()"

    def forward(self, *args: Any, **kwargs: Any) -> None:
        held = self._held
        if len(args) == 1 and not kwargs and self._needs > 1:
            args = self._spread(args[0])
        is_like_the_last = held.layout is not None and _layout(args, kwargs) == held.layout
        if self._widens and not is_like_the_last:  # The last had been widened.
            args, kwargs = widened(args), widened(kwargs)
            is_like_the_last = held.layout is not None and _layout(args, kwargs) == held.layout
        if is_like_the_last:
            preds, target = args or (kwargs["preds"], kwargs["target"])
            held.size += preds.nbytes + target.nbytes
            held.cells += target.numel() * self._cells
            is_small = held.cells <= _MOST_CELLS or (target.is_cpu and not torch.are_deterministic_algorithms_enabled())
            if is_small and held.size <= _BUFFER_BYTES and len(held.batches) < _BUFFER_BATCHES:
                # Copies, as the batch's own tensors may change, and must not outlive it.
                held.batches.append((preds.clone(), target.clone(), running.run.loop.batches_done))
                return
        self._update(args, kwargs)

    def _update(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        held = self._held
        self._flush()
        if not held.placed:
            held.placed = True
            tensor = next((item for item in (*args, *kwargs.values()) if isinstance(item, Tensor)), None)
            self._move_to(self.context.device if tensor is None else tensor.device)
        # The first batch of a kind always comes here, so a wrong shape fails at once.
        self.metric.update(*args, **kwargs)
        held.layout = _layout(args, kwargs) if self._joinable else None
        if self._growing:
            self._note_growth()

    def _move_to(self, device: torch.device) -> None:
        """Only where needed, as torchmetrics cannot move a state that holds text."""
        parts = [part for part in self.metric.modules() if is_metric(part, ("Metric",))]
        if any(thing.device != device for thing in (*parts, *self.metric.parameters())):
            self.metric.to(device)

    def _note_growth(self) -> None:
        turn = running.run.loop.batches_done
        for name, key in self._growing:
            growth = self._held.growth.setdefault((name, key), [])
            length = len(getattr(self.metric.get_submodule(name), key))
            if length > (growth[-1][1] if growth else 0):
                growth.append((turn, length))

    def _spread(self, value: Any) -> tuple[Any, ...]:
        if isinstance(value, (tuple, list)) and len(value) == self._needs:
            return tuple(value)
        raise PipeError(
            f"{label_of(self)} takes {self._needs} arguments, but got {describe(value)}. Put a Select before it "
            "that picks them from the step's output, such as ts.Select(1, 2) for (loss, logits, labels)."
        )

    def _flush(self) -> None:
        held = self._held
        batches, held.batches = held.batches, []
        held.size = held.cells = 0
        if not batches:
            return
        before = [
            (member, {key: state.clone() for key, state in member.metric_state.items()}, member.update_count)
            for member in self._members()
        ]
        try:
            self.metric.update(torch.cat([batch[0] for batch in batches]), torch.cat([batch[1] for batch in batches]))
            return
        except (RuntimeError, ValueError, IndexError):
            # One by one, to find the batch at fault.
            for member, state, count in before:
                vars(member).update(state)
                torchmetrics.set_update_count(member, count)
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
        was_updated = self._was_updated()
        held, self._held = self._held, _PassSoFar()
        if self.context.world_size > 1 or held.earlier:
            result = self._compute_for_all_ranks(was_updated, held)
        else:
            result = self._compute() if was_updated else NOTHING
        if result is not NOTHING:
            self.metric.reset()
        return Named(result) if isinstance(result, Mapping) else result

    def _compute(self) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The ``compute`` method")  # This rank may have had no batch.
            return self.metric.compute()

    def _compute_for_all_ranks(self, was_updated: bool, held: "_PassSoFar") -> Any:
        context = self.context
        self._move_to(context.device)
        own = share_of(self.metric, metric_states(self.metric), held.growth)
        updated, earlier, shares = zip(*context.gather((was_updated, held.earlier, own)), strict=True)
        if not any(updated) and not earlier[0]:
            return NOTHING
        # A metric may learn from its first batch how many classes there are, so a rank with none is told the result.
        needs_help = any(updated) and not was_updated
        result = None
        with suppress(Exception) if needs_help else nullcontext(), joined(self.metric, [*earlier[0], *shares]):
            result = self._compute()
        if any(updated) and not all(updated):
            first = updated.index(True)
            told = context.gather(result if running.run.mesh.data.rank == first else None)[first]
            if needs_help:
                result = moved(told, context.device)
        return result

    def get_extra_state(self) -> Any:
        held = self._held
        saved = _SavedMetricPass(
            held=list(held.batches),
            updated=held.placed and not any(member.update_called for member in self._members()),
            growth={name: list(growth) for name, growth in held.growth.items()},
            earlier=list(held.earlier),
        )
        return saved._asdict()

    def set_extra_state(self, state: Any) -> None:
        saved = _SavedMetricPass(**state)
        self._held = _PassSoFar()
        self._held.placed = saved.updated
        self._held.growth = {name: list(growth) for name, growth in saved.growth.items()}
        self._hold_again(saved)

    def take_over(self, saved: list[dict[str, Any]]) -> None:
        for state in saved:
            extra = _SavedMetricPass(**state[EXTRA_STATE])
            self._hold_again(extra)
            if share := share_of(self.metric, state.get(METRIC_STATES, {}), extra.growth):
                self._held.earlier.append(share)

    def _hold_again(self, saved: "_SavedMetricPass") -> None:
        device = self.context.device if self.context.root else self._members()[0].device
        self._move_to(device)
        self._held.batches += [(preds.to(device), target.to(device), index) for preds, target, index in saved.held]
        self._held.cells += sum(target.numel() for _, target, _ in saved.held) * self._cells
        self._held.earlier += saved.earlier


class _SavedMetricPass(NamedTuple):
    """The extra state of a ``Metric``."""

    held: list[tuple[Tensor, Tensor, int]]
    updated: bool = False  # though the metric does not say so
    growth: dict[tuple[str, str], Growth] = {}
    earlier: list[Share] = []


class _PassSoFar:
    """What a ``Metric`` keeps beside the metric's own states."""

    def __init__(self) -> None:
        self.batches: list[tuple[Tensor, Tensor, int]] = []  # held back, each with its number
        self.size = self.cells = 0
        self.layout: Any = None  # of the batches that may be held back
        self.placed = False  # the metric has had a batch, and is on its device
        self.growth: dict[tuple[str, str], Growth] = {}
        self.earlier: list[Share] = []  # of the ranks that began this pass, if it has resumed on another number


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
    return (*shape,)[1:], (*target_shape,)[1:], preds.dtype, target.dtype  # Slicing a torch.Size is slow.


def _required_arguments(metric: Any) -> int:
    parameters = signature_of(metric.update).parameters.values()
    if all(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):  # A wrapper hands them on.
        inner = [part for part in metric.modules() if part is not metric and is_metric(part, ("Metric",))]
        return max(map(_required_arguments, inner), default=0)
    return sum(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)


def _has_ranks() -> bool:
    return running.context.world_size > 1


def _never() -> bool:
    return False

"""A traced step, ready to be replayed and to be held against the real one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ..drivers.optimize.window import Plan
from ..engine.context.context import running
from ..results.values import loss_of
from ..support import torch_private
from ..support.containers import map_leaves
from ..support.loss_counts import LossCount
from .evaluation import Evaluation, Output, StepTrace, seeds_for
from .guards import Guards
from .programs import Program, in_python
from .tensor_copies import TensorCopies, same_bits
from .watching import NO_CURE, Refusal

_FIRST_AUDITS, _LONGEST_GAP = 2, 256


class Recording:
    """The real step runs beside its first replays, and then ever more seldom: that is an audit.

    Attributes:
        exact: The program that gives the real step's bits.
        compiled: The one that takes its place in a batch, if there is one.
        unaudited: How many batches were replayed since the latest audit.
    """

    def __init__(self, trace: StepTrace, guards: Guards, on_device: bool) -> None:
        self.trace, self.guards, self._on_device = trace, guards, on_device
        self.exact: Program = in_python(trace.graph)
        self.compiled: Program | None = None
        self.unaudited = self.until_audit = self._audits = 0
        graph = trace.graph
        self._generators = [torch.default_generator, *graph.generators] if graph.draws else []
        self._build = _builder(trace.template)
        self._has_batch_leaves = any(isinstance(leaf, int) for leaf in trace.leaves)

    def note_audit(self) -> None:
        self._audits += 1
        self.unaudited = 0
        self.until_audit = 0 if self._audits < _FIRST_AUDITS else min(4 ** (self._audits - 1), _LONGEST_GAP)

    def inputs(self, batch: list[Tensor], plan: Plan | None) -> list[Tensor]:
        trace = self.trace
        inputs = (
            batch + [running.context.by_step(schedule) for schedule in trace.schedules] if trace.schedules else batch
        )
        if plan is None or trace.loss is None:
            return inputs + trace.graph.lasting
        return inputs + seeds_for(plan, trace.count, *trace.loss) + trace.graph.lasting

    def copies(self, inputs: list[Tensor]) -> TensorCopies:
        """Of all that a replay changes."""
        graph = self.trace.graph
        return TensorCopies(
            [inputs[number] for number in graph.written], self._generators, self._on_device and graph.draws
        )

    def replay(self, program: Program, inputs: list[Tensor]) -> Evaluation | Refusal:
        """If it cannot be done for this batch, nothing has changed."""
        trace = self.trace
        before = self.copies(inputs) if trace.graph.assumptions else None
        try:
            with torch_private.without_autograd():
                outputs = program(*inputs)
        except (RuntimeError, IndexError, ValueError) as error:  # The real step will raise it, at the user's line.
            if (refusal := self._after_error(error, before)) is None:
                raise
            return refusal
        if trace.graph.written:
            increment_version([inputs[number] for number in trace.graph.written])
        if before is not None and (refusal := self._broken_assumption(outputs)) is not None:
            before.restore()
            return refusal
        output, logged = self._build(outputs)
        counts = running.run.loop.counts
        for number, noted, divisor in trace.counts:
            noted = noted if divisor is None else LossCount(noted.kind, counts.number(outputs[divisor]))
            counts.note_settled(outputs[number], noted)
        if trace.loss is None:
            return Evaluation(output, logged)
        leaves: Any = trace.leaves
        if self._has_batch_leaves:
            leaves = [inputs[leaf] if isinstance(leaf, int) else leaf for leaf in leaves]
        count = counts.of(loss_of(output))
        return Evaluation(output, logged, outputs[trace.slots], leaves, outputs[trace.slots + 1 :], count)

    def _after_error(self, error: Exception, before: TensorCopies | None) -> Refusal | None:
        """Undo a replay that has failed. Returns None if it may have changed what cannot be put back."""
        graph = self.trace.graph
        if before is not None:
            before.restore()
            return graph.assumptions[0].refusal
        if graph.written or graph.draws:
            return None
        last_line = str(error).strip().rpartition("\n")[2]
        return Refusal(f"fails in a replay ({last_line})", NO_CURE)

    def _broken_assumption(self, outputs: Sequence[Tensor]) -> Refusal | None:
        assumptions = self.trace.graph.assumptions
        for assumption, output in zip(assumptions, outputs[-len(assumptions) :], strict=True):
            if assumption.read(output) != assumption.value:
                return assumption.refusal
        return None


def _builder(template: Any) -> Callable[[Sequence[Tensor]], tuple[Any, dict[str, Any]]]:
    """A function from the graph's outputs to the step's output and logged values."""
    output, logged = template
    if not logged and type(output) is Output:
        return lambda outputs: (outputs[0], {})
    if not logged and type(output) is tuple and all(type(item) is Output for item in output):
        count = len(output)
        return lambda outputs: (tuple(outputs[:count]), {})
    return lambda outputs: map_leaves(lambda leaf: outputs[leaf.number] if type(leaf) is Output else leaf, template)  # type: ignore[no-any-return]


def difference(
    replayed: Evaluation, real: Evaluation, states: tuple[TensorCopies, TensorCopies], tolerance: float
) -> str | None:
    """In what a replay differs from the real step. A tolerance of 0 asks for the same bits."""
    gradients = dict(zip(map(id, real.leaves or ()), real.gradients, strict=True))
    parts = {
        "output": (replayed.output, real.output),
        "logged values": (replayed.logged, real.logged),
        "gradients": (
            list(replayed.gradients[: len(replayed.leaves or ())]),
            [gradients.get(id(leaf)) for leaf in replayed.leaves or ()],
        ),
        "buffers or random numbers": (states[0].values(), states[1].values()),
    }
    return next((name for name, pair in parts.items() if not _alike(*pair, tolerance)), None)


def _alike(a: Any, b: Any, tolerance: float) -> bool:
    (form, tensors), (other_form, others) = _take_apart(a), _take_apart(b)
    if form != other_form:
        return False
    pairs = [(x.detach(), y.detach()) for x, y in zip(tensors, others, strict=True) if not same_bits(x, y)]
    if not pairs:
        return True
    if not tolerance or not all(_is_inexact(x) for x, _ in pairs):
        return False
    largest = max(float(y.abs().nan_to_num(0, 0, 0).max()) for y in others if y.numel() and _is_inexact(y))
    return all(bool(torch.isclose(x, y, 0, tolerance * largest, equal_nan=True).all()) for x, y in pairs)


def _take_apart(value: Any) -> tuple[str, list[Tensor]]:
    """All of a value but the numbers in its tensors, and those tensors."""
    tensors: list[Tensor] = []

    def describe(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        tensors.append(leaf)
        return leaf.shape, leaf.dtype

    return repr(map_leaves(describe, value)), tensors


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()

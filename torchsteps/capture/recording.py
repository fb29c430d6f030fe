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
from ..support.loss_counts import LossCount
from ..support.tensors import map_leaves
from .evaluation import Evaluation, Output, Snapshot, Trace, seeds_for
from .guards import Guards
from .programs import Program, in_python
from .watching import NO_CURE, Refusal

_FIRST_AUDITS, _LONGEST_GAP = 2, 256


class Recording:
    """The real step runs beside its first replays, and then ever more seldom: that is an audit.

    Attributes:
        exact: The program that gives the real step's bits.
        compiled: The one that takes its place in a batch, if there is one.
        unaudited: How many batches were replayed since the latest audit.
    """

    def __init__(self, trace: Trace, guards: Guards, on_device: bool) -> None:
        self.trace, self.guards, self._on_device = trace, guards, on_device
        self.exact: Program = in_python(trace.graph)
        self.compiled: Program | None = None
        self.unaudited, self.until_audit, self._audits = 0, 0, 0
        graph = trace.graph
        self._generators = [torch.default_generator, *graph.generators] if graph.draws else []
        self._build = _builder(trace.template)
        self._has_batch_leaves = any(isinstance(leaf, int) for leaf in trace.leaves)

    def note_audit(self) -> None:
        self._audits, self.unaudited = self._audits + 1, 0
        self.until_audit = 0 if self._audits < _FIRST_AUDITS else min(4 ** (self._audits - 1), _LONGEST_GAP)

    def inputs(self, batch: list[Tensor], plan: Plan | None) -> list[Tensor]:
        trace = self.trace
        inputs = (
            batch + [running.context.by_step(schedule) for schedule in trace.schedules] if trace.schedules else batch
        )
        if plan is None or trace.loss is None:
            return inputs + trace.graph.lasting
        return inputs + seeds_for(plan, trace.count, *trace.loss) + trace.graph.lasting

    def snapshot(self, inputs: list[Tensor]) -> Snapshot:
        """Of all that a replay changes."""
        graph = self.trace.graph
        return Snapshot([inputs[number] for number in graph.written], self._generators, self._on_device and graph.draws)

    def replay(self, program: Program, inputs: list[Tensor]) -> Evaluation | Refusal:
        """If it cannot be done for this batch, nothing has changed."""
        trace, assumptions = self.trace, self.trace.graph.assumptions
        before = self.snapshot(inputs) if assumptions else None
        try:
            with torch_private.without_autograd():
                outputs = program(*inputs)
        except (RuntimeError, IndexError, ValueError) as error:  # The real step will raise it, at the user's line.
            refusal = Refusal(f"fails in a replay ({str(error).strip().rpartition(chr(10))[2]})", NO_CURE)
            if assumptions or not (trace.graph.written or trace.graph.draws):
                return self._undone(before, assumptions[0].refusal if assumptions else refusal)
            raise
        if trace.graph.written:
            increment_version([inputs[number] for number in trace.graph.written])
        for number, assumption in enumerate(assumptions, len(outputs) - len(assumptions)):
            if assumption.read(outputs[number]) != assumption.value:
                return self._undone(before, assumption.refusal)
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

    @staticmethod
    def _undone(before: Snapshot | None, refusal: Refusal) -> Refusal:
        if before is not None:
            before.restore()
        return refusal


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
    replayed: Evaluation, real: Evaluation, states: tuple[Snapshot, Snapshot], tolerance: float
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
    found: tuple[list[Tensor], list[Tensor]] = [], []
    shapes = [
        repr(map_leaves(lambda x, own=own: own.append(x) or (x.shape, x.dtype) if isinstance(x, Tensor) else x, value))  # type: ignore[misc]
        for value, own in zip((a, b), found, strict=True)
    ]
    if shapes[0] != shapes[1]:
        return False
    pairs = [(x.detach(), y.detach()) for x, y in zip(*found, strict=True) if not same_bits(x, y)]
    if not pairs or not tolerance or not all(x.is_floating_point() or x.is_complex() for x, _ in pairs):
        return not pairs
    numbers = (y for y in found[1] if y.numel() and (y.is_floating_point() or y.is_complex()))
    largest = max(float(y.abs().nan_to_num(0, 0, 0).max()) for y in numbers)
    return all(bool(torch.isclose(x, y, 0, tolerance * largest, equal_nan=True).all()) for x, y in pairs)


def same_bits(a: Tensor, b: Tensor) -> bool:
    if torch.equal(a, b):
        return True
    return a.is_floating_point() and a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())

"""One call of a step with its backward pass: the real one, and the one that is traced."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..drivers.optimize.accumulation import ALONE
from ..drivers.optimize.refusals import loss_in
from ..drivers.optimize.window import Plan, divided, divisor_from
from ..engine.context.context import running
from ..integrations.tensordict import is_tensordict
from ..results.values import NOTHING, loss_of
from ..state import packages
from ..support import torch_private
from ..support.containers import detach, map_leaves, named_items
from ..support.devices import widest_float
from ..support.loss_counts import LossCount, Number
from .graph import Graph, Tracer, is_plain, memory_of, tensors_in
from .tensor_copies import overwrite
from .watching import CodeWatch, Refusal

_MAKES = re.compile(r"(as_|new_)?tensor|asarray|new|\w*Tensor")
_NUMBERS = {"__float__", "__int__", "__index__", "__bool__"}
_ATOMS = (int, float, bool, str, type(None), torch.Size, torch.dtype, torch.device)


@dataclass(slots=True)
class Evaluation:
    """Without ``leaves`` no backward pass has been made, and the output is as the step has left it."""

    output: Any
    logged: dict[str, Any]
    loss: Tensor | None = None
    leaves: Sequence[Tensor] | None = None
    gradients: Sequence[Any] = ()
    count: LossCount | None = None  # of the loss

    def backward(self, _: Tensor) -> None:
        """Add the gradients, as a backward pass would."""
        for leaf, gradient in zip(self.leaves or (), self.gradients):  # noqa: B905 - the check takes time
            if (old := leaf.grad) is None:
                leaf.grad = gradient
            elif gradient is not None:
                leaf.grad = gradient + old if old.is_sparse and not gradient.is_sparse else old.add_(gradient)


def signature(value: Any, tensors: list[Tensor]) -> Any:
    """What a batch must have in common with another to share its recording. Its tensors are added to the list."""
    kind = type(value)
    if kind is Tensor and value.layout is torch.strided and not value.is_nested:
        tensors.append(value)
        return value.shape, value.dtype, value.stride(), value.requires_grad, value.device
    if isinstance(value, (list, tuple)) and not isinstance(value, torch.nn.utils.rnn.PackedSequence):
        return kind, *[signature(item, tensors) for item in value]
    if kind in _ATOMS:
        return kind, repr(value)
    if (items := named_items(value)) is not None and not is_tensordict(value):
        return kind, *[(key, signature(item, tensors)) for key, item in items.items()]
    raise Refusal(f"gets a batch that holds a {kind.__name__}", "Make it of tensors, in tuples, lists or dicts")


def seeds_for(plan: Plan, count: LossCount | None, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """The gradient that reaches the loss. If that depends on the batch's values, the terms to compute it from."""
    if plan is ALONE:
        return [_seed_of(1, dtype, device)]
    if count is None or count.source is None:
        return [seed_of(plan.divisor(count), dtype, device)]
    terms = plan.terms(count)
    return [x if isinstance(x, Tensor) else torch.full((), x, dtype=widest_float(device), device=device) for x in terms]


def seed_of(divisor: Number, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The gradient that reaches a loss which is divided by that number."""
    if isinstance(divisor, Tensor):
        wide = torch.promote_types(dtype, torch.float32)
        return divided(torch.ones((), dtype=wide, device=device), divisor).to(dtype)
    return _seed_of(divisor, dtype, device)


@functools.lru_cache(maxsize=256)
def _seed_of(divisor: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False), torch.enable_grad():
        loss = torch.ones((), dtype=dtype, device=device, requires_grad=True)
        return torch.autograd.grad(loss / divisor, loss)[0]


def _leaves_of(loss: Tensor) -> list[Tensor]:
    """The tensors that would get a gradient."""
    leaves = [loss] if loss.is_leaf else []
    nodes, seen = [loss.grad_fn], set()
    for node in nodes:
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [after for after, _ in node.next_functions]
            if node.name().endswith("AccumulateGrad"):
                leaves.append(node.variable)  # type: ignore[attr-defined]
            if node.name() == "CheckpointFunctionBackward":
                raise Refusal("uses reentrant activation checkpointing", "Pass use_reentrant=False")
    if any(map(torch_private.acts_on_gradient, leaves)):
        raise Refusal("reaches a parameter with a hook that runs once it has its gradient", "Do that in Optimize.clip")
    return leaves


@contextmanager
def _logging_apart() -> Iterator[dict[str, Any]]:
    records = running.run.records
    outer, records.logged = records.logged, {}
    try:
        yield records.logged
    finally:
        records.logged = outer


def real(call: Callable[..., Any], args: tuple[Any, ...], plan: Plan | None, watch: CodeWatch | None) -> Evaluation:
    """The step as it is. With a plan also its backward pass, unless the watch has already seen enough."""
    watching = watch.on if watch else nullcontext
    watch = watch or CodeWatch()
    counts = running.run.loop.counts
    with _logging_apart() as logged:
        with watching():
            output = call(*args)
        counts.settle(loss_of, output)
        if plan is None or output is NOTHING or watch.refusal is not None:
            return Evaluation(output, logged)
        if _has_left_gradients():
            watch.refusal = Refusal("gives parameters their gradients itself", "Return the loss")
            return Evaluation(output, logged)
        loss = loss_in(output)
        try:
            leaves = _leaves_of(loss)
        except Refusal as refusal:
            watch.refusal = refusal
            return Evaluation(output, logged)
        count = counts.of(loss)
        seed = seed_of(1 if plan is ALONE else plan.divisor(count), loss.dtype, loss.device).clone()
        earlier = [leaf.grad for leaf in leaves]
        try:
            for leaf in leaves:
                leaf.grad = None
            with watching():
                torch.autograd.backward(loss, seed)
            gradients = [leaf.grad for leaf in leaves]
        finally:
            for leaf, gradient in zip(leaves, earlier, strict=True):
                leaf.grad = gradient
    return Evaluation(detach(output), logged, loss.detach(), leaves, gradients, count)


def _has_left_gradients() -> bool:
    found = [pair for take in running.run.gradient_owners.get(running.run.loop, ()) for pair in take()]
    for parameter, gradient in found:
        parameter.grad = gradient
    return bool(found)


class Output:
    """Stands for one of the graph's outputs in the step's output."""

    def __init__(self, number: int) -> None:
        self.number = number


class _HiddenReads(TorchFunctionMode):
    """For functions that read a tensor's values by themselves. torch takes other paths under any such mode."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tracer = tracer

    @staticmethod
    def is_needed(watch: CodeWatch) -> bool:
        codes = (code for code, own in watch.codes.items() if not packages.is_given(own.get("__name__")))
        return any(name == "one_hot" or _MAKES.fullmatch(name) for code in codes for name in code.co_names)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, assumed = getattr(function, "__name__", ""), len(self._tracer.graph.assumptions)
        lists = [value for value in args if isinstance(value, (list, tuple))] if _MAKES.fullmatch(name) else []
        if name in _NUMBERS or tensors_in(lists):
            result = function(*args, **kwargs or {})
            if len(self._tracer.graph.assumptions) == assumed:
                self._tracer.refuse("makes a tensor from a list of tensors", "Use torch.stack")
            return result
        # torch's one_hot reads the smallest and the largest label, only to check them. So does scatter_.
        classes = (kwargs or {}).get("num_classes", args[-1]) if function is nn.functional.one_hot and args else None
        if type(classes) is int and classes > 0:
            return args[0].new_zeros(*args[0].shape, classes).scatter_(-1, args[0].unsqueeze(-1), 1)
        return function(*args, **kwargs or {})


@dataclass
class StepTrace:
    """The graph's inputs are the batch's tensors, the values of schedules, the seeds, and the tensors that last.

    Its outputs are those of ``template``, the divisors of ``counts``, the loss, the gradients of ``leaves``, and those
    of its assumptions.
    """

    graph: Graph
    template: Any  # of the output and the logged values
    slots: int
    schedules: list[Callable[[int], float]]
    leaves: list[Tensor | int]  # A number is that of a tensor of the batch.
    loss: tuple[torch.dtype, torch.device] | None
    count: LossCount | None  # of the loss
    counts: list[tuple[int, LossCount, int | None]]  # an output, its count, and the output that has its divisor


def traced(
    call: Callable[..., Any], args: tuple[Any, ...], flags: list[bool], plan: Plan | None, watch: CodeWatch
) -> StepTrace:
    """Call the step once more, to see its kernels. What they write is undone; the random numbers are not.

    Args:
        call: The step.
        args: The module, and what makes up the batch.
        flags: Whether each of the batch's tensors required a gradient when it came.
        plan: That of the batch, or None for no backward pass.
        watch: That of the real call.
    """
    tracer, run = Tracer(), running.run
    schedules: list[Callable[[int], float]] = []
    given: list[Tensor] = []

    def twin(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            leaf = tracer.give(leaf.detach().requires_grad_(flags[len(given)]))
            given.append(leaf)
        return leaf

    def schedule(function: Callable[[int], float], make: Callable[[float], Tensor]) -> Tensor:
        tracer.is_in_schedule = True
        try:
            value = function(run.state.step)
        finally:
            tracer.is_in_schedule = False
        schedules.append(function)
        with tracer.paused():
            return tracer.give(make(value))

    args = args[0], *map_leaves(twin, args[1:])
    outputs: list[Tensor] = []
    leaves: list[Any] = []
    run.on_schedule = schedule
    counts = run.loop.counts
    counts.is_traced = True
    try:
        with (
            _logging_apart() as logged,
            torch.autograd.set_multithreading_enabled(False),
            torch_private.kernels_through(tracer.call),
            _HiddenReads(tracer) if _HiddenReads.is_needed(watch) else nullcontext(),
        ):
            output = call(*args)
            counts.settle(loss_of, output)
            template = map_leaves(functools.partial(_slot, outputs), (detach(output), logged))
            counted = _counts_among(outputs)
            slots = len(outputs)
            loss = None if plan is None else loss_in(output)
            count = counts.of(loss)
            if loss is not None and plan is not None:
                outputs.append(loss.detach())
                unasked = [x for x, had in zip(given, flags, strict=True) if not had]
                leaves = _backward(tracer, loss, _seed(tracer, plan, count, loss), outputs, unasked)
        graph = tracer.finish(outputs)
    finally:
        run.on_schedule = None
        counts.is_traced = False
        for tensor, original in reversed(tracer.originals):
            overwrite(tensor, original)
    if graph.draws and watch.rewinds is not None:
        raise watch.rewinds
    places = {id(tensor): number for number, tensor in enumerate(given)}
    leaves = [places.get(id(leaf), leaf) for leaf in leaves]
    form = None if loss is None else (loss.dtype, loss.device)
    return StepTrace(graph, template, slots, schedules, leaves, form, count, counted)


def _counts_among(outputs: list[Tensor]) -> list[tuple[int, LossCount, int | None]]:
    """The outputs that are losses. Divisors that depend on the batch's values become further outputs."""
    counted = []
    for number, output in enumerate(list(outputs)):
        if (count := running.run.loop.counts.of(output)) is not None:
            counted.append((number, count, None if count.source is None else _slot(outputs, count.divisor).number))
    return counted


def _seed(tracer: Tracer, plan: Plan, count: LossCount | None, loss: Tensor) -> Tensor:
    with tracer.paused():
        seeds = [tracer.give(seed.clone()) for seed in seeds_for(plan, count, loss.dtype, loss.device)]
    if len(seeds) == 1:
        return seeds[0]
    assert count is not None and isinstance(count.divisor, Tensor)
    return seed_of(divisor_from(seeds[0], seeds[1], count.divisor.to(seeds[0].dtype)), loss.dtype, loss.device)


def _slot(outputs: list[Tensor], leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        outputs.append(leaf)
        return Output(len(outputs) - 1)
    if leaf is NOTHING or isinstance(leaf, _ATOMS):
        return leaf
    raise Refusal(f"returns or logs a {type(leaf).__name__}", "Return tensors, in tuples, lists, dicts or dataclasses")


def _backward(tracer: Tracer, loss: Tensor, seed: Tensor, outputs: list[Tensor], unasked: list[Tensor]) -> list[Tensor]:
    """Add the gradients to the outputs, and return whose they are. Those of ``unasked`` would go nowhere."""
    found, leaves = _leaves_of(loss), []
    for leaf, gradient in zip(found, torch.autograd.grad(loss, found, seed, allow_unused=True), strict=True):
        if gradient is not None and tracer.is_input(leaf) and not any(leaf is other for other in unasked):
            if not is_plain(gradient):
                raise Refusal("has a sparse gradient", "Build the Embedding with sparse=False")
            # As autograd does it: a gradient has its own memory, which is laid out like its tensor's.
            is_shared = tracer.is_in_input(gradient) or any(memory_of(gradient) == memory_of(x) for x in outputs)
            sizes = zip(leaf.shape, gradient.stride(), leaf.stride(), strict=True)
            if is_shared or any(size > 1 and own != wanted for size, own, wanted in sizes):
                gradient = torch.empty_like(leaf).copy_(gradient)
            leaves.append(leaf)
            outputs.append(gradient)
    return leaves

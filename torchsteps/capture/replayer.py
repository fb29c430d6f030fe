"""Deciding, batch by batch, whether a step is replayed, recorded, audited or run as it is."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..drivers.optimize.accumulation import ALONE
from ..drivers.optimize.window import Plan
from ..engine.context.context import running
from ..results.values import NOTHING
from ..support.errors import PipeError, warn
from ..support.tensors import map_leaves
from . import evaluation, programs
from .compiler import Compiler
from .evaluation import Evaluation, Snapshot, signature
from .graph import is_plain
from .guards import Guards
from .recording import Recording, difference, same_bits
from .surroundings import Surroundings
from .watching import NO_CURE, Refusal, Watch

MOST_KINDS = 8  # of batches
_MOST_EACH, _MOST_STRIKES = 4, 3
_FREE_MISSES, _REPLAYS_PER_MISS = 12, 30  # A recording costs about as much as so many replays save.
_SPARE_BYTES = 2**25
_HIDDEN = (
    "It goes by something that no guard can see, such as a global of a library, a compiled object, or state in the "
    "function of by_step. Keep that in an attribute of the step"
)


class Tally:
    """How often the steps of one batch were called, and how many of those calls were not replayed."""

    calls = real_calls = 0


class Replayer:
    """Stands in for one step. Its recordings last from run to run."""

    def __init__(self, compiler: Compiler | None) -> None:
        self._compiler = compiler
        self._recordings: dict[Any, list[Recording]] = {}  # by the kind of batch; the one used last comes first
        self._variables: list[tuple[dict[str, Any], str]] = []
        self._told: set[str] = set()

    def begin(self, call: Callable[..., Any], pieces: list[Any], tally: Tally) -> None:
        self._call, self._pieces, self._tally = call, pieces, tally
        self._misses = self._replays = self._strikes = 0
        self._is_aside, self._by_steps = False, running.run.stops.steps is not None
        for recording in (recording for recordings in self._recordings.values() for recording in recordings):
            recording.guards.distrust()

    def end(self) -> None:
        del self._call, self._pieces

    def __call__(self, args: tuple[Any, ...], plan: Plan | None) -> Evaluation:
        """``args`` are the module and the batch. With a plan for the loss, there may be gradients too."""
        self._tally.calls += 1
        if self._is_aside or not args:
            self._tally.real_calls += 1
            return Evaluation(self._call(*args), {})
        batch: list[Tensor] = []
        try:
            kind = id(args[0]), plan is ALONE, *[signature(part, batch) for part in args[1:]]
        except Refusal as refusal:
            return self._without(args, refusal, for_good=True)
        recordings, miss, loop = self._recordings.get(kind, ()), None, running.run.loop
        for recording in recordings:
            is_late = loop.batches_left in (0, 1) or self._by_steps
            is_due = not recording.until_audit or (is_late and recording.unaudited > 4 and _is_at_the_end())
            result: Evaluation | Refusal | None = recording.guards.broken(thoroughly=is_due)
            if result is None:
                inputs = recording.inputs(batch, plan)
                if not is_due:
                    result = recording.replay(recording.compiled or recording.exact, inputs)
                    recording.until_audit -= 1
                    recording.unaudited += type(result) is Evaluation
                else:
                    result = self._audit(recording, args, inputs, plan)
                if isinstance(result, Evaluation):
                    self._replays += 1
                    if miss is not None and recording in recordings:
                        self._recordings[kind].sort(key=lambda other: other is not recording)
                    return result
            miss = miss or result
        return self._miss(kind, args, batch, plan, miss)

    def _miss(self, kind: Any, args: tuple[Any, ...], batch: list[Tensor], plan: Plan | None, miss: Any) -> Evaluation:
        if kind not in self._recordings and len(self._recordings) >= MOST_KINDS:
            cause = f"gets more than {MOST_KINDS} kinds of batch, which differ in shapes, or in numbers or strings"
            cure = "Pad the batches to a few shapes, and keep only tensors in them"
            return self._without(args, Refusal(cause, cure), for_good=False)
        self._misses += miss is not None
        if miss is not None and self._misses > _FREE_MISSES + self._replays / _REPLAYS_PER_MISS:
            return self._without(args, miss, for_good=True)
        result, found = self._record(args, batch, plan)
        if isinstance(found, Recording):
            if self._strikes and self._compiler is not None:
                self._compiler.note_uncompiled_batch()
            self._recordings[kind], self._strikes = [found, *self._recordings.get(kind, [])[: _MOST_EACH - 1]], 0
        elif found is not None:
            self._strikes += 1  # A first call may fill a cache, or make a layer.
            if self._strikes >= _MOST_STRIKES:
                self._step_aside(found, for_good=True)
        return result

    def _without(self, args: tuple[Any, ...], refusal: Refusal, for_good: bool) -> Evaluation:
        self._step_aside(refusal, for_good)
        self._tally.real_calls += 1
        return Evaluation(self._call(*args), {})

    def _step_aside(self, refusal: Refusal, for_good: bool) -> None:
        self._is_aside |= for_good
        if refusal.cause not in self._told:
            self._told.add(refusal.cause)
            where = f" ({refusal.line})" if refusal.line else ""
            what = "its step" if for_good else "the further ones"
            rounding = self._compiler is not None and self._compiler.has_compiled and running.run.saver is not None
            warn(
                f"In stage {running.run.loop.stage!r} the step {refusal.cause}{where}, so Capture runs {what} without "
                f"a replay. That is right, but no faster. {refusal.cure}."
                + " As it has compiled other batches, a resume is exact only up to rounding."
                * rounding
            )

    def _record(
        self, args: tuple[Any, ...], batch: list[Tensor], plan: Plan | None
    ) -> tuple[Evaluation, Recording | Refusal | None]:
        """Run the real step. If it has changed nothing but tensors, go back, trace it, and compare a replay."""
        surroundings, watch = Surroundings([args[0], *self._pieces], self._variables), Watch()
        on_device, flags = running.run.loop.device.type != "cpu", [tensor.requires_grad for tensor in batch]
        generators = [torch.default_generator, *surroundings.generators]
        before, kind = Snapshot(batch + _smallest(surroundings.tensors), generators, on_device), _containers(args[1:])
        real = evaluation.real(self._call, args, plan, watch)
        self._tally.real_calls += 1
        if real.output is NOTHING and plan is not None:
            return real, watch.refusal
        try:
            if watch.refusal is not None:
                raise watch.refusal
            if kind != _containers(args[1:]):
                raise Refusal("changes the list or dict that it gets as its batch", "Make a new one")
            if any(tensor.grad_fn for tensor in batch) or (plan is None and _has_graph(real.output)):
                raise Refusal("gets or gives tensors with an autograd graph, for later use", "Detach them")
            self._variables = (guards := Guards(watch)).variables
            surroundings.require_unchanged(guards, watch)
        except Exception as error:
            return real, _as_refusal(error)
        copied = {id(tensor) for tensor, _ in before.copies}
        before.copies = [(tensor, copy) for tensor, copy in before.copies if not same_bits(tensor, copy)]
        after = Snapshot([tensor for tensor, _ in before.copies], generators, on_device)
        try:
            before.restore()
            trace = evaluation.traced(self._call, args, flags, plan, watch)
            guards.seal(trace.graph.found)
            recording = Recording(trace, guards, on_device)
            inputs = recording.inputs(batch, plan)
            if any(id(inputs[number]) not in copied for number in trace.graph.written):
                raise Refusal("changes a large tensor in place, or one that Capture cannot find", "Do that in an op")
            after.restore()
            expected = recording.snapshot(inputs)
            before.restore()
            self._choose_program(recording, inputs, real, expected)
            if self._compiler is not None and self._compiler.compile(recording, inputs, real, expected):
                result = recording.replay(recording.compiled or recording.exact, inputs)
                assert isinstance(result, Evaluation)
                self._tally.real_calls -= 1
                return result, recording
        except Exception as error:
            after.restore()
            return real, _as_refusal(error)
        after.restore()
        return real, recording

    def _choose_program(self, recording: Recording, inputs: list[Tensor], real: Evaluation, expected: Snapshot) -> None:
        before, python = recording.snapshot(inputs), recording.exact
        script = programs.in_interpreter(recording.trace.graph)
        for recording.exact in [script, python] if script else [python]:
            try:
                result, state = recording.replay(recording.exact, inputs), recording.snapshot(inputs)
            except RuntimeError as error:
                result = Refusal(f"fails in a replay ({error})", NO_CURE)
            before.restore()
            if isinstance(result, Evaluation):
                if (part := difference(result, real, (state, expected), _tolerance())) is None:
                    return
                result = Refusal(f"gives other {part} in a replay", _HIDDEN)
        raise result  # type: ignore[misc]

    def _audit(
        self, recording: Recording, args: tuple[Any, ...], inputs: list[Tensor], plan: Plan | None
    ) -> Evaluation | Refusal:
        before = recording.snapshot(inputs)
        replayed, state = recording.replay(recording.exact, inputs), recording.snapshot(inputs)
        if isinstance(replayed, Refusal):
            return replayed
        before.restore()
        real = evaluation.real(self._call, args, plan, None)
        if part := difference(replayed, real, (state, recording.snapshot(inputs)), _tolerance()):
            self._recordings.clear()
            if recording.unaudited:
                raise PipeError(
                    f"In stage {running.run.loop.stage!r} the real step has just given other {part} than Capture's "
                    f"replay, so up to {recording.unaudited} batches before this one may have been wrong. {_HIDDEN}. "
                    "Or take Capture out of the pipe."
                )
            self._step_aside(Refusal(f"gives other {part} in a replay", _HIDDEN), for_good=True)
        recording.note_audit()
        if recording.compiled is None or part:
            self._tally.real_calls += 1
            return real
        before.restore()  # The result must not depend on when the audits come.
        return recording.replay(recording.compiled, inputs)


def _as_refusal(error: Exception) -> Refusal:
    return error if isinstance(error, Refusal) else Refusal(f"cannot be recorded ({error!r})", NO_CURE)


def _is_at_the_end() -> bool:
    run, steps = running.run, running.run.stops.steps
    return run.state.step + 1 >= steps if steps and run.loop.updates else run.stops.is_last_epoch


def _tolerance() -> float:
    """A device may add in another order each time."""
    repeats = running.run.loop.device.type == "cpu" or torch.are_deterministic_algorithms_enabled()
    return 0 if repeats else 1e-3


def _smallest(tensors: list[Tensor]) -> list[Tensor]:
    """As many as there is room to copy."""
    room, chosen = _SPARE_BYTES, []
    for tensor in sorted(filter(is_plain, tensors), key=lambda tensor: tensor.nbytes):
        room -= tensor.nbytes
        chosen += [tensor] if room >= 0 else []
    return chosen


def _containers(batch: Any) -> Any:
    return repr(map_leaves(id, batch))


def _has_graph(output: Any) -> bool:
    found: list[Any] = []
    map_leaves(found.append, output)
    return running.run.streaming and any(getattr(leaf, "grad_fn", None) for leaf in found)

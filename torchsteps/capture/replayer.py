"""Deciding, batch by batch, whether a step is replayed, recorded, audited or run as it is."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..drivers.optimize.accumulation import ALONE
from ..drivers.optimize.window import Plan
from ..engine.context.context import running
from ..results.values import NOTHING
from ..support.containers import map_leaves
from ..support.errors import PipeError, warn
from . import evaluation, programs
from .compiler import Compiler
from .evaluation import Evaluation, signature
from .graph import is_plain
from .guards import Guards
from .reads import Variable
from .recording import Recording, difference
from .surroundings import Surroundings
from .tensor_copies import TensorCopies
from .watching import NO_CURE, CodeWatch, Refusal

MOST_KINDS = 8  # of batches
_MOST_EACH, _MOST_STRIKES = 4, 3
_FREE_MISSES, _REPLAYS_PER_MISS = 12, 30  # A recording costs about as much as so many replays save.
_FEW_UNAUDITED = 4
_SPARE_BYTES = 2**25
_HIDDEN = (
    "It goes by something that no guard can see, such as a global of torch or Python, a compiled object, or state in "
    "the function of by_step. Keep that in an attribute of the step"
)


class Tally:
    """How often the steps of one batch were called, and how many of those calls were not replayed."""

    calls = real_calls = 0


class Replayer:
    """Stands in for one step. Its recordings last from run to run."""

    def __init__(self, compiler: Compiler | None) -> None:
        self._compiler = compiler
        self._recordings: dict[Any, list[Recording]] = {}  # by the kind of batch; the one used last comes first
        self._variables: list[Variable] = []
        self._told: set[str] = set()

    def begin(self, call: Callable[..., Any], pieces: list[Any], tally: Tally) -> None:
        self._call, self._pieces, self._tally = call, pieces, tally
        self._misses = self._replays = self._strikes = 0
        self._is_aside = False
        self._by_steps = running.run.stops.steps is not None
        for recordings in self._recordings.values():
            for recording in recordings:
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
        is_late = self._by_steps or running.run.loop.batches_left in (0, 1)
        miss = None  # why the first recording of this kind could not be used
        for recording in self._recordings.get(kind, ()):
            is_due = not recording.until_audit or (is_late and _needs_last_audit(recording))
            result: Evaluation | Refusal | None = recording.guards.broken(thoroughly=is_due)
            if result is None:
                inputs = recording.inputs(batch, plan)
                if is_due:
                    result = self._audit(recording, args, inputs, plan)
                else:
                    result = recording.replay(recording.compiled or recording.exact, inputs)
                    recording.until_audit -= 1
                    recording.unaudited += type(result) is Evaluation
            if isinstance(result, Evaluation):
                self._replays += 1
                if miss is not None:
                    self._put_first(kind, recording)
                return result
            miss = miss or result
        return self._miss(kind, args, batch, plan, miss)

    def _put_first(self, kind: Any, recording: Recording) -> None:
        self._recordings.get(kind, []).sort(key=lambda other: other is not recording)  # An audit may have cleared all.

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
            self._recordings[kind] = [found, *self._recordings.get(kind, [])[: _MOST_EACH - 1]]
            self._strikes = 0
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
            words = (
                f"In stage {running.run.loop.stage!r} the step {refusal.cause}{where}, so Capture runs {what} without "
                f"a replay. That is right, but no faster. {refusal.cure}."
            )
            if self._compiler is not None and self._compiler.has_compiled and running.run.saver is not None:
                words += " As it has compiled other batches, a resume is exact only up to rounding."
            warn(words)

    def _record(
        self, args: tuple[Any, ...], batch: list[Tensor], plan: Plan | None
    ) -> tuple[Evaluation, Recording | Refusal | None]:
        """Run the real step. If it has changed nothing but tensors, go back, trace it, and compare a replay."""
        surroundings = Surroundings([args[0], *self._pieces], self._variables)
        generators = [torch.default_generator, *surroundings.generators]
        on_device = running.run.loop.device.type != "cpu"
        before = TensorCopies(batch + _smallest(surroundings.tensors), generators, on_device)
        flags = [tensor.requires_grad for tensor in batch]
        containers = _containers(args[1:])
        watch = CodeWatch()
        real = evaluation.real(self._call, args, plan, watch)
        self._tally.real_calls += 1
        if watch.refusal is not None or (real.output is NOTHING and plan is not None):
            return real, watch.refusal
        try:
            if containers != _containers(args[1:]):
                raise Refusal("changes the list or dict that it gets as its batch", "Make a new one")
            _require_no_graph(batch, real.output if plan is None else None)
            guards = Guards(watch)
            self._variables = guards.variables
            surroundings.require_unchanged(guards, watch)
        except Exception as error:
            return real, _as_refusal(error)
        copied = before.tensors()
        before.drop_unchanged()
        after = TensorCopies(before.tensors(), generators, on_device)
        try:
            before.restore()
            trace = evaluation.traced(self._call, args, flags, plan, watch)
            guards.seal(trace.graph.found)
            recording = Recording(trace, guards, on_device)
            inputs = recording.inputs(batch, plan)
            _require_copies([inputs[number] for number in trace.graph.written], copied)
            after.restore()
            expected = recording.copies(inputs)
            before.restore()
            _choose_program(recording, inputs, real, expected)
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

    def _audit(
        self, recording: Recording, args: tuple[Any, ...], inputs: list[Tensor], plan: Plan | None
    ) -> Evaluation | Refusal:
        before = recording.copies(inputs)
        replayed, state = recording.replay(recording.exact, inputs), recording.copies(inputs)
        if isinstance(replayed, Refusal):
            return replayed
        before.restore()
        real = evaluation.real(self._call, args, plan, None)
        if part := difference(replayed, real, (state, recording.copies(inputs)), _tolerance()):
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


def _require_no_graph(batch: list[Tensor], output: Any) -> None:
    """A replay has none. Only a caller who streams the outputs could use theirs."""
    leaves: list[Any] = list(batch)
    if running.run.streaming:
        map_leaves(leaves.append, output)
    if any(getattr(leaf, "grad_fn", None) for leaf in leaves):
        raise Refusal("gets or gives tensors with an autograd graph, for later use", "Detach them")


def _require_copies(written: list[Tensor], copied: list[Tensor]) -> None:
    if not set(map(id, written)) <= set(map(id, copied)):
        raise Refusal("changes a large tensor in place, or one that Capture cannot find", "Do that in an op")


def _choose_program(recording: Recording, inputs: list[Tensor], real: Evaluation, expected: TensorCopies) -> None:
    """Give the recording the quickest program that has the real step's results."""
    before = recording.copies(inputs)
    for program in filter(None, [programs.in_interpreter(recording.trace.graph), recording.exact]):
        try:
            result, state = recording.replay(program, inputs), recording.copies(inputs)
        except RuntimeError as error:
            result = Refusal(f"fails in a replay ({error})", NO_CURE)
        before.restore()
        if isinstance(result, Refusal):
            refusal = result
        elif part := difference(result, real, (state, expected), _tolerance()):
            refusal = Refusal(f"gives other {part} in a replay", _HIDDEN)
        else:
            recording.exact = program
            return
    raise refusal


def _as_refusal(error: Exception) -> Refusal:
    return error if isinstance(error, Refusal) else Refusal(f"cannot be recorded ({error!r})", NO_CURE)


def _needs_last_audit(recording: Recording) -> bool:
    """Whether the run is about to end with more than a few batches unaudited."""
    if recording.unaudited <= _FEW_UNAUDITED:
        return False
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
        if room < 0:
            break
        chosen.append(tensor)
    return chosen


def _containers(batch: Any) -> Any:
    return repr(map_leaves(id, batch))

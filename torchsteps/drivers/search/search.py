"""The driver that trains without gradients."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from ...engine.context.context import running
from ...engine.pieces.slot import role
from ...engine.pieces.updater import Updater, counts_of, name_in_loop, scope_of
from ...engine.running.lasting import lasting
from ...results.values import NOTHING, loss_of
from ...state.find_modules import members
from ...steps import Step
from ...support import devices, randomness, torch_private
from ...support.containers import detach, map_leaves
from ...support.errors import PipeError
from ...support.loss_counts import SUMMED
from ...support.loss_weights import Unit, is_empty
from ...support.modules import parameters_of
from ...support.scalars import is_scalar
from ...support.tensors import describe
from ..iteration.iteration import Iteration
from ..run_length import total_steps
from .searcher import Searcher


@role(detaches=True, takes_idle_turns=True)
class Search(Updater):
    """Goes where ``Optimize`` would, and improves the weights by comparing losses alone.

    For each batch it calls the step once with the weights as they are, and emits that output. Then the optimizer
    tries its candidates on the same batch, with the same random numbers and buffers. They leave no trace but the
    new weights, which are the best estimate and never a probe. A loss that is not finite counts as worst.

    Args:
        optimizer: A ``ts.Nevergrad``, ``ts.SPSA`` or ``ts.AskTell``.

    >>> def errors(logits, labels):
    ...     return (logits.argmax(dim=1) != labels).float().mean()
    >>> search = ts.Search(ts.Nevergrad(model.parameters(), "CMA"))
    >>> run = Check(errors) | search | ts.Iteration(model, [dataset.tensors]) | ts.Epoch(10)
    >>> losses = run.run(verbose=False).history["loss"]
    >>> losses[-1] < losses[0]
    True
    """

    run_only = ("__name", "__steps", "__modules_of")
    __name = ""  # among the updaters of its loop
    __steps: tuple[Step, ...] = ()
    __modules_of: tuple[Any, list[nn.Module]] = None, []  # what the step gets first, and the modules in that

    def __init__(self, optimizer: Searcher) -> None:
        super().__init__()
        if not isinstance(optimizer, Searcher):
            raise PipeError(f"Search takes a gradient-free optimizer, not {describe(optimizer)}. {_cure(optimizer)}")
        self.optimizer = optimizer

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the step, and search on its batch."""
        context, records, holder = self.context, running.run.records, args[0] if args else None
        if holder is not self.__modules_of[0] or context.root is None or not running.run.loop.batches_done:
            self.__modules_of = holder, [item for _, item in members(holder) if isinstance(item, nn.Module)]
        modules = [*self.__modules_of[1], *self.__steps]

        def call() -> Any:
            devices.restart_rnn_dropout()  # So each call gets the same masks.
            # A step may change its batch in place.
            return detach(self.body(*args[:1], *map_leaves(_clone, args[1:]), **map_leaves(_clone, kwargs)))

        before = _Surroundings(modules)
        output = call()
        loss, skipped = self.__loss(output)
        if loss is None:
            return NOTHING if skipped else output
        output = lasting(output)
        after, logged = _Surroundings(modules), records.logged

        def probe() -> float:
            before.restore()
            records.logged = {}
            value, _ = self.__loss(call())
            return math.nan if value is None else value

        counts = counts_of(context.progress, self.__name).step
        counts.increment_ready()
        try:
            self.step(probe, loss)
        finally:
            after.restore()
            records.logged = logged
        context.count_step(loss)
        counts.increment_completed()
        return output

    def step(self, closure: Callable[[], float], loss: float) -> None:
        """Step the optimizer. ``loss`` is what ``closure`` gives for the weights as they are."""
        self.optimizer.step(closure, loss)

    def __loss(self, output: Any) -> tuple[float | None, bool]:
        """The loss over all ranks, or None if the batch does not count; and whether a rank has skipped it."""
        loop = running.run.loop
        skips = output is NOTHING and not loop.idle
        samples, count = 0 if output is NOTHING else loop.weight, None
        if loop.counts.is_used:
            loop.counts.settle(loss_of, output)
            count = loop.counts.of(loss_of(output))
        own = None
        if samples and not is_empty(count):
            unit = Unit.of(count, samples)
            own = _number(output), float(unit.first), samples, unit.kind
        shares, skipped = zip(*self.context.gather((own, skips)), strict=True)
        shares = tuple(share for share in shares if share is not None)
        if any(skipped) or not shares:
            return None, any(skipped)
        losses, counted, sizes, kinds = zip(*shares, strict=True)
        if set(kinds) == {SUMMED.kind}:
            return sum(losses), False
        weights = counted if len(set(kinds)) == 1 else sizes
        return sum(loss * (weight / sum(weights)) for loss, weight in zip(losses, weights, strict=True)), False

    def setup(self) -> None:
        """Check the optimizer against the pipe, and tell it how long the run is."""
        context, scope = self.context, scope_of(self)
        if running.run.holders.has_others_elsewhere:
            raise PipeError("Search cannot move a model that is spread over ranks. Give every rank the whole model.")
        self.__name = name_in_loop(scope)
        counts_of(context.progress, self.__name)
        here = [place.piece for place in running.run.places if place.scope.loop is scope.loop]
        self.__steps = tuple(dict.fromkeys(piece for piece in here if isinstance(piece, Step)))
        holders = [item for piece in here if isinstance(piece, Iteration) for _, item in members(piece.module)]
        known = {id(p) for item in (*holders, *self.__steps) for p in _parameters(item)}
        if not any(id(parameter) in known for parameter in self.trained_parameters()):
            raise PipeError(
                "The optimizer of Search holds none of the parameters of this iteration's module or step, so they "
                "would not be trained. Build it from that module, and hand bare tensors to Iteration."
            )
        self.optimizer.require_trainable()
        if running.run.mode.is_check:  # Work on a copy: the inside of another library's optimizer cannot be put back.
            self.optimizer.rebuild()
        try:
            self.optimizer.planned_steps = total_steps(scope.around, 1)
        except PipeError:
            self.optimizer.planned_steps = None

    @override
    def before_batches(self) -> None:
        # By now a trainer has seeded the run, and the ranks have not yet got random numbers of their own.
        if self.optimizer.seed is None:
            seed = randomness.derive(torch.get_rng_state().tolist(), self.__name)
            self.optimizer.seed = running.run.mesh.world.first(seed)

    @override
    def trained_parameters(self) -> list[Tensor]:
        return parameters_of([self.optimizer])

    def extra_repr(self) -> str:
        return str(self.optimizer.defaults.get("algorithm", type(self.optimizer).__name__))


class _Surroundings:
    """What a call of the step reads and changes, besides its batch: random generators and buffers."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.random = randomness.capture()
        self.buffers = [
            (part, name, buffer, None if buffer is None else buffer.detach().clone())
            for part in dict.fromkeys(part for module in modules for part in module.modules())
            for name, buffer in torch_private.buffers(part).items()
            if buffer is None or not nn.parameter.is_lazy(buffer)
        ]

    def restore(self) -> None:
        randomness.restore(self.random)
        for part, name, buffer, value in self.buffers:
            if buffer is not None and value is not None:
                buffer.detach().copy_(value)
            if getattr(part, name) is not buffer:
                setattr(part, name, buffer)


def _clone(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf


def _parameters(item: nn.Module | Tensor) -> Iterable[Tensor]:
    return [item] if isinstance(item, Tensor) else item.parameters()


def _number(output: Any) -> float:
    loss = output if is_scalar(output) else loss_of(output)
    if is_scalar(loss) or (isinstance(loss, Tensor) and loss.numel() == 1 and not loss.is_complex()):
        return float(loss)
    raise PipeError(
        f"Search needs one real number as the loss, but finds {describe(loss)} in the step's output. Return the loss "
        'itself, a tuple that starts with it, or something with a "loss" key; or ts.NOTHING to skip a batch.'
    )


def _cure(given: Any) -> str:
    if isinstance(given, torch.optim.Optimizer):
        return "One that uses gradients goes to ts.Optimize."
    if hasattr(given, "ask") and hasattr(given, "tell"):
        return "Hand over a function that builds it: ts.AskTell(model.parameters(), lambda start, seed: ...)."
    if hasattr(given, "get_optimizer"):
        return "Write ts.Search(descent.get_optimizer(model.parameters()))."
    return 'Write ts.Search(ts.Nevergrad(model.parameters(), "CMA")) or ts.Search(ts.SPSA(model.parameters())).'

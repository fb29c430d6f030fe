"""The driver that trains without gradients."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ...base import randomness
from ...base.errors import PipeError
from ...base.modules import members, parameters_of
from ...base.tensors import describe, detach, is_scalar, map_leaves
from ...core.piece.updater import Updater
from ...core.results.values import NOTHING, loss_of
from ...steps import Step
from ..iteration.iteration import Iteration
from ..optimize.schedulers import total_steps
from .base import Searcher


class Search(Updater):
    """Stands where ``Optimize`` would, and improves the weights by comparing losses alone.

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

    _transient = ("_body", "_steps")
    _steps: tuple[Step, ...] = ()

    def __init__(self, optimizer: Searcher) -> None:
        super().__init__()
        if not isinstance(optimizer, Searcher):
            raise PipeError(f"Search takes a gradient-free optimizer, not {describe(optimizer)}. {_cure(optimizer)}")
        self.optimizer = optimizer

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the step, and search on its batch."""
        context = self.context
        modules = [item for _, item in members(args[0] if args else None) if isinstance(item, nn.Module)]
        modules += self._steps

        def call() -> Any:
            # A step may change its batch in place.
            return detach(self.body(*args[:1], *map_leaves(_clone, args[1:]), **map_leaves(_clone, kwargs)))

        before = _Surroundings(modules)
        output = call()
        loss, skipped = self._loss(output)
        if loss is None:
            return NOTHING if skipped else output
        after, logged = _Surroundings(modules), context._logged

        def probe() -> float:
            before.restore()
            context._logged = {}
            value, _ = self._loss(call())
            return math.nan if value is None else value

        counts = self._counts().step
        counts.increment_ready()
        try:
            self.step(probe, loss)
        finally:
            after.restore()
            context._logged = logged
        context.count_step(loss)
        counts.increment_completed()
        return output

    def step(self, closure: Callable[[], float], loss: float) -> None:
        """Step the optimizer. ``loss`` is what ``closure`` gives for the weights as they are."""
        self.optimizer.step(closure, loss)

    def _loss(self, output: Any) -> tuple[float | None, bool]:
        """The loss over all ranks, or None if the batch does not count; and whether a rank has skipped it."""
        loop = self.context._loop
        skips = output is NOTHING and not loop.idle
        weight = 0 if output is NOTHING else loop.weight
        shares = self.context.gather((_number(output) if weight else 0.0, weight, skips))
        skipped, total = any(share[2] for share in shares), sum(share[1] for share in shares)
        if skipped or not total:
            return None, skipped
        return sum(loss * (weight / total) for loss, weight, _ in shares), False

    def setup(self) -> None:
        """Check the optimizer against the pipe, and tell it how long the run is."""
        context, scope = self.context, self._place().scope
        self._take_name()
        self._counts()
        here = [place.piece for place in context._places if place.scope.loop is scope.loop]
        vars(self)["_steps"] = tuple(dict.fromkeys(piece for piece in here if isinstance(piece, Step)))
        holders = [item for piece in here if isinstance(piece, Iteration) for _, item in members(piece.module)]
        known = {id(p) for item in (*holders, *self._steps) for p in _parameters(item)}
        if not any(id(parameter) in known for parameter in self._trained()):
            raise PipeError(
                "The optimizer of Search holds none of the parameters of this iteration's module or step, so they "
                "would not be trained. Build it from that module, and hand bare tensors to Iteration."
            )
        self.optimizer.require_trainable()
        if context.dry:  # Work on a copy: the inside of another library's optimizer cannot be put back.
            self.optimizer._recall(self.optimizer._memory())
        try:
            self.optimizer.planned_steps = total_steps(context, scope.around, 1)
        except PipeError:
            self.optimizer.planned_steps = None

    def _wake(self) -> None:
        # By now a trainer has seeded the run, and the ranks have not yet got random numbers of their own.
        if self.optimizer.seed is None:
            seed = randomness.derive(torch.get_rng_state().tolist(), self._name)
            self.optimizer.seed = self.context._ranks.first(seed)

    def teardown(self) -> None:
        """Let go of the steps."""
        vars(self).pop("_steps", None)

    def _trained(self) -> list[Tensor]:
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
            for name, buffer in part._buffers.items()
            if buffer is None or not nn.parameter.is_lazy(buffer)
        ]

    def restore(self) -> None:
        randomness.restore(self.random)
        for part, name, buffer, value in self.buffers:
            if buffer is not None and value is not None:
                buffer.detach().copy_(value)
            part._buffers[name] = buffer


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

"""A moving average of a model's weights."""

import copy
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NotRequired, Self, TypedDict

from torch import Tensor, nn

from ..drivers.every import Every
from ..drivers.iteration.iteration import Iteration
from ..drivers.iteration.participants import all_optimizers_of
from ..engine.context.context import running
from ..engine.pieces.piece import Op
from ..engine.pieces.slot import PieceKind, kind_of
from ..state.find_modules import members
from ..support import torch_private_ranks
from ..support.argument_checks import check_count, check_flag, check_positive
from ..support.errors import PipeError
from ..support.modules import (
    around_steps,
    hookable_parts,
    is_fully_sharded,
    parameters_of,
    refuse_flat_shards,
    reshard,
    takes_hooks,
    unwrap,
)
from ..support.tensors import describe
from .averaging import Averager


class _SavedEMA(TypedDict):
    steps: int
    precise: NotRequired[dict[int, Tensor]]  # as in Averager


@dataclass
class _TrainedModel:
    """Keeps the model out of the piece's children, so that it is not saved or moved a second time."""

    model: nn.Module
    sharded: list[nn.Module] = field(default_factory=list)  # FSDP's modules, in it and in the average
    steps: int = 0
    averager: Averager = field(default_factory=Averager)


class EMA(Op):
    """Keeps an exponential moving average of a model's weights, with the numbers of ``torch.optim.swa_utils``.

    Put it anywhere in the pipe: it updates right after each step of the optimizer that trains ``model``. Hand it,
    or its ``module``, to a validation stage. Calling it calls the averaged model. Weights in 16 bits are averaged in
    float32.

    Args:
        model: The module to follow.
        decay: How much of the average an update keeps. The first update copies the weights.
        every: Update on every nth step only.
        buffers: Whether buffers, such as BatchNorm's statistics, are averaged too. If not, they are copied.

    Attributes:
        module: The averaged copy of the model, in eval mode.

    >>> ema = ts.EMA(model, decay=0.9)
    >>> stages = {"train": train | ema, "valid": Check(criterion) | ts.Iteration(ema.module, loader)}
    >>> report = (stages | ts.Epoch(2)).run(verbose=False)
    >>> ema.updates
    8
    """

    placement = "shared"
    watches_only = True
    run_only = ("_hooks",)
    _hooks: ExitStack

    def __init__(self, model: nn.Module, decay: float = 0.999, *, every: int = 1, buffers: bool = False) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise PipeError(f"EMA takes the module to follow first, not {describe(model)}: ts.EMA(model, decay=0.999).")
        if check_positive("decay", decay, or_zero=True) > 1:
            raise PipeError(f"decay must lie between 0 and 1, not {decay!r}.")
        if any(map(nn.parameter.is_lazy, model.parameters())):
            raise PipeError("EMA cannot copy a lazy module that has no weights yet. Call the model on one batch first.")
        refuse_flat_shards(model, "average")
        self.decay = float(decay)
        self.every = check_count("every", every)
        self.average_buffers = check_flag("buffers", buffers)
        self._source = _TrainedModel(unwrap(model))
        self.module = _copy_of(self._source.model).requires_grad_(False).eval()
        self._source.sharded = list(filter(is_fully_sharded, [*model.modules(), *self.module.modules()]))

    @property
    def updates(self) -> int:
        """How many times the average has been updated."""
        return self._source.steps // self.every

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the averaged model."""
        return self.module(*args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        """The averaged model stays in eval mode."""
        self.training = check_flag("mode", mode)
        return self

    def update(self) -> None:
        """Count one optimizer step, and take in the model's weights. A run does this by itself."""
        source = self._source
        source.steps += 1
        if source.steps % self.every:
            return
        reshard(source.sharded)
        source.averager.update(
            self.module, source.model, self.decay if self.updates > 1 else None, self.average_buffers
        )

    def setup(self) -> None:
        """Follow the model to its device, and listen to the optimizers that train it."""
        self._hooks = ExitStack()
        own_places = [place for place in running.run.places if place.piece is self and place.owner is None]
        for around in (place.scope.around for place in own_places):
            if around and isinstance(around[-1], Every) and kind_of(around[-1].piece) is PieceKind.OP:
                raise PipeError(
                    "EMA goes by its optimizer's steps, which Every does not change. Write EMA(..., every=n)."
                )
        model = self._source.model
        optimizers = _optimizers_that_train(model)
        if (own_places and not optimizers) or not all(map(takes_hooks, optimizers)):
            raise PipeError(
                f"EMA follows a {type(model).__name__} that no torch optimizer of this pipe trains, so it would "
                "never be updated. Give it the module that is trained; or leave it out, and call its update() yourself."
            )
        self._follow()
        for optimizer in optimizers:
            self._hooks.enter_context(around_steps(optimizer, lambda: None, self.update))

    def teardown(self) -> None:
        self._hooks.close()

    def _follow(self) -> None:
        devices = {parameter.device for parameter in self._source.model.parameters()}
        if len(devices) != 1 or devices == {parameter.device for parameter in self.module.parameters()}:
            return
        self.module.to(devices.pop())
        for piece in dict.fromkeys(place.piece for place in running.run.places):
            # It chose its device by where the average was. If its step names a device, the average goes back there.
            if isinstance(piece, Iteration) and any(x is self or x is self.module for _, x in members(piece.module)):
                piece.teardown()
                piece.setup()

    def get_extra_state(self) -> Any:
        state = _SavedEMA(steps=self._source.steps)
        if self._source.averager.precise:
            state["precise"] = self._source.averager.precise
        return state

    def set_extra_state(self, state: _SavedEMA) -> None:
        self._source.steps = state["steps"]
        self._source.averager = Averager({key: value.clone() for key, value in state.get("precise", {}).items()})

    def extra_repr(self) -> str:
        every = f", every={self.every}" if self.every > 1 else ""
        return f"{type(self.module).__name__}, decay={self.decay}{every}"


def _copy_of(model: nn.Module) -> nn.Module:
    """It is sharded as the model is."""
    if not any(map(is_fully_sharded, model.modules())):
        return copy.deepcopy(model)
    reshard(model.modules())
    return torch_private_ranks.copy_fully_sharded(model)


def _optimizers_that_train(model: nn.Module) -> list[Any]:
    """One for each piece of the run, as several optimizers in one piece make one update together."""
    own = set(map(id, model.parameters()))
    found = []
    for place in running.run.places:
        held = all_optimizers_of(place.piece)
        found += [optimizer for optimizer in held if not own.isdisjoint(map(id, parameters_of([optimizer])))][-1:]
    # The steps of an optimizer inside a wrapper are counted with the wrapper's.
    wrapped = {part for optimizer in found for part in hookable_parts(optimizer) if part is not optimizer}
    return [optimizer for optimizer in dict.fromkeys(found) if optimizer not in wrapped]

"""A moving average of a model's weights."""

import copy
from dataclasses import dataclass, field
from typing import Any, Self

from torch import nn

from ..drivers.every import Every
from ..drivers.iteration.iteration import Iteration
from ..drivers.iteration.participants import optimizers_of
from ..engine.context.context import running
from ..engine.pieces.piece import Op
from ..engine.pieces.slot import Kind, kind_of
from ..state.members import members
from ..support import keys
from ..support.errors import PipeError, check_count, check_flag, check_positive
from ..support.modules import hookable_parts, parameters_of, takes_hooks, unwrap
from ..support.tensors import describe, is_sharded
from .averaging import Averager


@dataclass
class _Source:
    """Keeps the model out of the piece's children, so that it is not saved or moved a second time."""

    model: nn.Module
    steps: int = 0
    depth: int = 0  # an optimizer that calls its parent class's step runs the hooks twice
    hooks: list[Any] = field(default_factory=list)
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

    def __init__(self, model: nn.Module, decay: float = 0.999, *, every: int = 1, buffers: bool = False) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise PipeError(f"EMA takes the module to follow first, not {describe(model)}: ts.EMA(model, decay=0.999).")
        if check_positive("decay", decay, or_zero=True) > 1:
            raise PipeError(f"decay must lie between 0 and 1, not {decay!r}.")
        if any(map(nn.parameter.is_lazy, model.parameters())):
            raise PipeError("EMA cannot copy a lazy module that has no weights yet. Call the model on one batch first.")
        if any(map(is_sharded, model.parameters())):
            raise PipeError("EMA cannot copy a sharded model, as torch does not copy those. Leave out fully_shard.")
        self.decay, self.every = float(decay), check_count("every", every)
        self.average_buffers = check_flag("buffers", buffers)
        self._source = _Source(unwrap(model))
        self.module = copy.deepcopy(self._source.model).requires_grad_(False).eval()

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
        source.averager.update(
            self.module, source.model, self.decay if self.updates > 1 else None, self.average_buffers
        )

    def setup(self) -> None:
        """Follow the model to its device, and listen to the optimizers that train it."""
        places, source = running.run.places, self._source
        for around in (place.scope.around for place in places if place.piece is self and place.owner is None):
            if around and isinstance(around[-1], Every) and kind_of(around[-1].piece) is Kind.OP:
                raise PipeError(
                    "EMA goes by its optimizer's steps, which Every does not change. Write EMA(..., every=n)."
                )
        own = set(map(id, source.model.parameters()))
        optimizers = []
        for place in places:
            # Several optimizers in one piece make one update together.
            held = [*optimizers_of(place.piece, near=False).values(), *optimizers_of(place.piece).values()]
            optimizers += [item for item in held if not own.isdisjoint(map(id, parameters_of([item])))][-1:]
        in_pipe = any(place.piece is self and place.owner is None for place in places)
        if (in_pipe and not optimizers) or not all(map(takes_hooks, optimizers)):
            raise PipeError(
                f"EMA follows a {type(source.model).__name__} that no torch optimizer of this pipe trains, so it would "
                "never be updated. Give it the module that is trained; or leave it out, and call its update() yourself."
            )
        self._follow()
        source.depth = 0
        for optimizer in dict.fromkeys(part for held in optimizers for part in hookable_parts(held)):
            source.hooks += [
                optimizer.register_step_pre_hook(self._before_step),
                optimizer.register_step_post_hook(self._after_step),
            ]

    def teardown(self) -> None:
        while self._source.hooks:
            self._source.hooks.pop().remove()

    def _before_step(self, *args: Any) -> None:
        self._source.depth += 1

    def _after_step(self, *args: Any) -> None:
        self._source.depth -= 1
        if not self._source.depth:
            self.update()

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
        precise = self._source.averager.precise
        return keys.EMA.pack(self._source.steps) | ({keys.EMA_PRECISE: precise} if precise else {})

    def set_extra_state(self, state: Any) -> None:
        (self._source.steps,) = keys.EMA.unpack(state)
        self._source.averager = Averager({key: value.clone() for key, value in state.get(keys.EMA_PRECISE, {}).items()})

    def needs_format_2(self) -> bool:
        """:meta private:"""
        return bool(self._source.averager.precise)

    def extra_repr(self) -> str:
        every = f", every={self.every}" if self.every > 1 else ""
        return f"{type(self.module).__name__}, decay={self.decay}{every}"

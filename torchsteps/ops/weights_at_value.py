"""Keeping the weights that gave a value, as they may have changed by the time its record comes."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

from ..drivers.iteration.iteration import Iteration
from ..engine.context.context import running
from ..engine.context.place import Level
from ..engine.pieces.slot import role_of
from ..engine.pipes.metric import Metric
from ..results.run_state import Loop
from ..results.values import Named, as_named, join
from ..support.scalars import as_scalar, is_scalar
from . import direction, watch
from .kept_weights import Weights
from .select import Select


class WitnessState(NamedTuple):
    """What is saved of a ``Witness``."""

    step: int | None
    weights: Weights


class Witness:
    """Follows the stage that gives one name.

    A training stage measures each batch before it learns from it. So a value that spans one update was given by the
    weights from before that update. Any other goes with the weights as its pass ended.
    """

    def __init__(self) -> None:
        self.weights: Weights = {}
        self.step: int | None = None  # at which they were copied, until the pass has given its value

    def hold(self, weights: Weights, step: int | None = None) -> None:
        self.weights = weights
        self.step = step

    def listen(
        self,
        name: str,
        copy: Callable[[], Weights],
        improves: Callable[[float, Mapping[str, Any]], bool],
        hooks: ExitStack,
    ) -> None:
        """Until ``hooks`` is closed. Call this after every ``setup``, to be inside the hooks that others add there."""

        def before_pass(iteration: Iteration, args: Any) -> None:
            if not iteration.loop_position.loop.in_pass:
                self.hold(copy(), running.run.state.step)

        def after_pass(iteration: Iteration, args: Any, result: Any) -> None:
            values = Named()
            values.include(iteration.loop_position.loop.prefix, as_named(result))
            value = as_scalar(values.get(name))
            if not is_scalar(value):
                if self.step is not None:
                    self.hold({})
            elif running.run.mesh.world.size > 1 or improves(float(value), values):  # Another rank's value may count.
                self.hold(self._before_the_only_update() or copy())
            else:
                self.hold({})

        for iteration in _iterations_of(name):
            hooks.enter_context(iteration.register_forward_hook(after_pass, prepend=True))
            loop = iteration.loop_position.loop
            if loop.updates and _comes_from_the_step(name, loop):
                hooks.enter_context(iteration.register_forward_pre_hook(before_pass))

    def hand_over(self, copy: Callable[[], Weights]) -> Weights:
        """Call this for each value. Returns the weights that gave it, or none if those are the present ones."""
        if self.step is None:
            weights = self.weights
            self.hold({})
            return weights
        weights = self._before_the_only_update()  # The value has come in mid-pass, and the next one starts here.
        self.hold(copy(), running.run.state.step)
        return weights

    def is_needed(self) -> bool:
        """Whether a value that is yet to come may go with the weights that it holds."""
        return bool(self.weights) and (self.step is None or running.run.state.step <= self.step + 1)

    def _before_the_only_update(self) -> Weights:
        return self.weights if self.step is not None and running.run.state.step == self.step + 1 else {}


def _iterations_of(name: str) -> list[Iteration]:
    loops = watch.loops_of(name)
    pieces = dict.fromkeys(place.piece for place in running.run.places)
    return [piece for piece in pieces if isinstance(piece, Iteration) and piece.loop_position.loop in loops]


def _comes_from_the_step(name: str, loop: Loop) -> bool:
    """A user's op that picks nothing from the step's output may well measure the model itself, after the update."""
    ops = [
        place.piece
        for place in running.run.places
        if place.scope.loop is loop and place.scope.level is Level.STREAM and not role_of(place.piece).arranges
        if not place.scope.path or f"{name}/".startswith(f"{join(*place.scope.path)}/")
    ]
    return any(isinstance(op, (Select, Metric)) for op in ops) or all(map(direction.keeps_direction, ops))

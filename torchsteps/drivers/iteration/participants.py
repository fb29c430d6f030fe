"""The steps, modules and optimizers that work in one iteration."""

import functools
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...engine.context.context import running
from ...engine.context.place import Place
from ...engine.pieces.attached_state import stateful_attributes
from ...engine.pieces.piece import Driver, Piece
from ...engine.pieces.slot import is_piece, slot_of
from ...engine.pieces.updater import Updater, trained_by
from ...progress import OptimizerProgress
from ...results.run_state import Loop
from ...state.members import find_members, members
from ...steps import Step
from ...support.errors import PipeError
from ...support.modules import around_steps, is_metric, is_optimizer, parameters_of
from ...support.tensors import available


def optimizers_of(piece: Piece, near: bool = True) -> dict[str, Optimizer]:
    """Those that the piece holds itself, or else those in its helper objects."""
    return {name: item for name, item, is_near in stateful_attributes(piece) if is_optimizer(item) and is_near is near}


class Participants:
    """Everything on the left of an iteration, sorted by its job."""

    def __init__(self, module: Any, places: list[Place]) -> None:
        self.module, self.places = module, places
        pieces = list(dict.fromkeys(place.piece for place in places))
        self.steps = [piece for piece in pieces if isinstance(piece, Step)]
        self.drivers = [piece for piece in pieces if isinstance(piece, Driver)]
        self.updaters = [piece for piece in pieces if isinstance(piece, Updater)]
        self.has_gradients = any(step.gradient for step in self.steps)
        held = {piece: optimizers_of(piece) for piece in pieces}
        ours = [optimizer for piece in self.updaters for optimizer in held[piece].values()]
        # Optimizers that a user's step or driver calls by itself.
        self.user_optimizers = {
            name: optimizer
            for piece in pieces
            for name, optimizer in held[piece].items()
            if self.has_gradients and optimizer not in ours
        }
        self.optimizers = list(dict.fromkeys([*ours, *self.user_optimizers.values()]))
        self.updates = bool(self.updaters or self.user_optimizers)
        self.stepped_by_hand = False

    def count_steps_by_hand(self, loop: Loop, cleanup: ExitStack) -> None:
        """Until ``cleanup``, count the steps that the user's own pieces make in this loop."""

        def count(name: str) -> None:
            if running.run.loop is loop:
                self.stepped_by_hand = True
                running.run.clear_gradients()  # The backward pass was for this optimizer, wherever else it has reached.
                steps = loop.progress.optimizers.setdefault(name, OptimizerProgress()).step
                steps.increment_ready()
                steps.increment_completed()

        distant = {name: item for step in self.steps for name, item in optimizers_of(step, near=False).items()}
        others = {name: item for name, item in distant.items() if self.has_gradients and item not in self.optimizers}
        for name, optimizer in {**others, **self.user_optimizers}.items():
            cleanup.enter_context(around_steps(optimizer, lambda: None, functools.partial(count, name)))

    def modules(self) -> tuple[list[nn.Module], list[nn.Module]]:
        """The iteration's modules and those that its steps hold; and apart from them, the bystanders.

        Those are in helper objects and not trained here, so they may have nothing to do with this stage.
        """
        held: list[tuple[Any, bool]] = [(member, found.is_near) for found, member in find_members(self.module)]
        held += [(item, is_near) for step in self.steps for _, item, is_near in stateful_attributes(step)]
        held = [(x, near) for x, near in held if isinstance(x, nn.Module) and not (is_piece(x) or is_metric(x))]
        trained = self.trained() if not all(is_near for _, is_near in held) else set()
        own: Any = dict.fromkeys(x for x, near in held if near or not trained.isdisjoint(map(id, x.parameters())))
        return list(own), list(dict.fromkeys(module for module, _ in held if module not in own))

    def tensors(self) -> list[Tensor]:
        """The parameters that are updated here."""
        ours = [parameter for updater in self.updaters for parameter in trained_by(updater)]
        return ours + parameters_of(self.user_optimizers.values())

    def trained(self) -> set[int]:
        return set(map(id, self.tensors()))

    def move_if_asked(self) -> None:
        if any(slot_of(step).device is not None for step in self.steps):
            self.move_to_device(None)

    def move_to_device(self, default: torch.device | None) -> torch.device:
        """Choose the device, and move the modules and steps there."""
        asked = {available(device) for step in self.steps if (device := slot_of(step).device) is not None}
        if len(asked) > 1:
            raise PipeError(
                f"The steps of one iteration ask for different devices: {', '.join(sorted(map(str, asked)))}. "
                "They share each batch, so give them the same device."
            )
        own = [member for _, member in members(self.module)]
        found = next((tensor.device for member in (*own, *self.steps) for tensor in _tensors(member)), None)
        places = {tensor.device for member in own for tensor in _tensors(member)}
        # model.cuda() before the run has put each rank's model on the first device.
        is_unplaced = found is None or found.type == "cpu" or (default and places == {torch.device(default.type, 0)})
        device = asked.pop() if asked else default if is_unplaced else None
        if device is not None:
            moved = [*own, *self.steps]
        else:
            # The module stays as it is, for it may be spread over devices. Criteria follow it.
            device = found or torch.device("cpu")
            parts = {part for member in own if isinstance(member, nn.Module) for part in member.modules()}
            moved = [step for step in self.steps if parts.isdisjoint(step.modules())]
        for module in moved:
            if isinstance(module, nn.Module) and any(tensor.device != device for tensor in _tensors(module)):
                module.to(device)
        return device


def _tensors(member: nn.Module | Tensor) -> list[Tensor]:
    return [member] if isinstance(member, Tensor) else [*member.parameters(), *member.buffers()]

"""The steps, modules and optimizers that work in one iteration."""

import functools
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...engine.context.context import running
from ...engine.context.place import Place
from ...engine.pieces.attached_state import Held, own_attributes, stateful_attributes
from ...engine.pieces.piece import Driver, Piece
from ...engine.pieces.slot import is_piece, slot_of
from ...engine.pieces.updater import Updater, trained_by
from ...engine.protocols import StageMembers
from ...engine.running.find_mesh import pipeline_stages_of
from ...progress import OptimizerProgress
from ...results.run_state import Loop
from ...state.cached_search import CachedSearch
from ...state.find_modules import find_members, members
from ...steps import Step
from ...support.argument_checks import available
from ...support.errors import PipeError
from ...support.modules import around_steps, is_metric, is_optimizer, parameters_of
from ...support.tensors import device_of, is_sharded


def all_optimizers_of(piece: Piece) -> list[Optimizer]:
    """Those in its helper objects, and then those that the piece holds itself."""
    held = stateful_attributes(piece)
    return [*_optimizers(held, in_helper=True).values(), *_optimizers(held, in_helper=False).values()]


def _optimizers(held: list[Held], in_helper: bool) -> dict[str, Optimizer]:
    return {entry.name: entry.item for entry in held if is_optimizer(entry.item) and entry.is_in_helper == in_helper}


def _is_module_class(kind: type) -> bool:
    return issubclass(kind, nn.Module)


class StageModules(NamedTuple):
    own: list[nn.Module]  # The script has handed them to the stage, a step holds them, or they are trained here.
    bystanders: list[nn.Module]  # A helper object refers to them, so they may have nothing to do with this stage.


class Participants(StageMembers):
    """Everything on the left of an iteration, sorted by its job."""

    def __init__(self, module: Any, places: list[Place]) -> None:
        self.module, self.places = module, places
        pieces = list(dict.fromkeys(place.piece for place in places))
        self.steps = [piece for piece in pieces if isinstance(piece, Step)]
        self.drivers = [piece for piece in pieces if isinstance(piece, Driver)]
        self.updaters = [piece for piece in pieces if isinstance(piece, Updater)]
        self.has_gradients = any(step.gradient for step in self.steps)
        self._searches = {piece: CachedSearch[list[Held]](_is_module_class) for piece in pieces}
        self._members = CachedSearch[list[tuple[Any, bool]]](_is_module_class)
        ours = [item for piece in self.updaters for item in _optimizers(self._held_by(piece), in_helper=False).values()]
        # Optimizers that a user's step or driver calls by itself.
        self.user_optimizers = self._users_optimizers(pieces, in_helper=False, without=ours)
        self.optimizers = list(dict.fromkeys([*ours, *self.user_optimizers.values()]))
        self.updates = bool(self.updaters or self.user_optimizers)
        self.stepped_by_hand = False
        self._pipeline_stages: dict[Any, list[Any]] | None = None

    def _held_by(self, piece: Piece) -> list[Held]:
        roots = [*piece.children(), *own_attributes(piece).values()]
        return self._searches[piece].result(roots, lambda: stateful_attributes(piece))

    def _users_optimizers(
        self, pieces: Sequence[Piece], in_helper: bool, without: list[Optimizer]
    ) -> dict[str, Optimizer]:
        if not self.has_gradients:
            return {}
        found = (pair for piece in pieces for pair in _optimizers(self._held_by(piece), in_helper).items())
        return {name: optimizer for name, optimizer in found if optimizer not in without}

    def count_steps_by_hand(self, loop: Loop, cleanup: ExitStack) -> None:
        """Until ``cleanup``, count the steps that the user's own pieces make in this loop."""

        def count(name: str) -> None:
            if running.run.loop is loop:
                self.stepped_by_hand = True
                running.run.clear_gradients()  # The backward pass was for this optimizer, wherever else it has reached.
                steps = loop.progress.optimizers.setdefault(name, OptimizerProgress()).step
                steps.increment_ready()
                steps.increment_completed()

        in_helpers = self._users_optimizers(self.steps, in_helper=True, without=self.optimizers)
        for name, optimizer in (in_helpers | self.user_optimizers).items():
            cleanup.enter_context(around_steps(optimizer, lambda: None, functools.partial(count, name)))

    def modules(self) -> StageModules:
        """Those in the iteration's module and in its steps."""
        found = self._modules_found()
        trained = self.trained() if any(in_helper for _, in_helper in found) else set()
        own = dict.fromkeys(
            module for module, in_helper in found if not in_helper or trained.intersection(map(id, module.parameters()))
        )
        return StageModules(list(own), list(dict.fromkeys(module for module, _ in found if module not in own)))

    def own_modules(self) -> list[nn.Module]:
        return self.modules().own

    def pipeline_stages(self) -> dict[Any, list[Any]]:
        if self._pipeline_stages is None:
            self._pipeline_stages = {step: pipeline_stages_of([step, self.module]) for step in self.steps}
        return self._pipeline_stages

    def _modules_found(self) -> list[tuple[nn.Module, bool]]:
        """Each with whether it is in a helper object."""

        def search() -> list[tuple[Any, bool]]:
            return [(member, found.is_in_helper) for found, member in find_members(self.module)]

        given = self._members.result([self.module], search)
        held = [(entry.item, entry.is_in_helper) for step in self.steps for entry in self._held_by(step)]
        return [(item, in_helper) for item, in_helper in given + held if _is_network(item)]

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
        own = [member for _, member in members(self.module)]
        found = next((device_of(tensor) for member in (*own, *self.steps) for tensor in _tensors(member)), None)
        device = self._asked_device()
        if device is None and _is_unplaced(own, found, default):
            device = default
        if device is not None:
            _move([*own, *self.steps], device)
            return device
        # The module stays as it is, for it may be spread over devices. Criteria follow it.
        device = found or torch.device("cpu")
        parts = {part for member in own if isinstance(member, nn.Module) for part in member.modules()}
        _move([step for step in self.steps if parts.isdisjoint(step.modules())], device)
        return device

    def _asked_device(self) -> torch.device | None:
        asked = {available(device) for step in self.steps if (device := slot_of(step).device) is not None}
        if len(asked) > 1:
            raise PipeError(
                f"The steps of one iteration ask for different devices: {', '.join(sorted(map(str, asked)))}. "
                "They share each batch, so give them the same device."
            )
        return asked.pop() if asked else None


def _is_network(item: Any) -> bool:
    return isinstance(item, nn.Module) and not (is_piece(item) or is_metric(item))


def _is_unplaced(own: list[nn.Module | Tensor], found: torch.device | None, default: torch.device | None) -> bool:
    if any(is_sharded(tensor) for member in own for tensor in _tensors(member)):  # Its mesh has placed it.
        return False
    if found is None or found.type == "cpu":
        return True
    # model.cuda() before the run has put each rank's model on the first device.
    places = {tensor.device for member in own for tensor in _tensors(member)}
    return default is not None and places == {torch.device(default.type, 0)}


def _move(moved: Sequence[nn.Module | Tensor], device: torch.device) -> None:
    for module in moved:
        if isinstance(module, nn.Module) and any(device_of(tensor) != device for tensor in _tensors(module)):
            module.to(device)


def _tensors(member: nn.Module | Tensor) -> list[Tensor]:
    return [member] if isinstance(member, Tensor) else [*member.parameters(), *member.buffers()]

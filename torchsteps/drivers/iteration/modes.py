"""Train and eval mode for the length of a pass."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from ...base import torch_private
from ...base.errors import warn
from ...base.modules import has_modes
from ...core.context.active_run import ActiveRun
from ...core.piece.updater import Updater, trained_by
from .participants import Participants


def networks(modules: Sequence[nn.Module]) -> list[nn.Module]:
    """The modules, with a bare ModuleDict or ModuleList taken as the several networks that it holds."""
    found: list[nn.Module] = []
    for module in modules:
        found += networks(list(module.children())) if type(module) in (nn.ModuleDict, nn.ModuleList) else [module]
    return list(dict.fromkeys(found))


def _is_trained(module: nn.Module, trained: set[int]) -> bool:
    return any(id(parameter) in trained and parameter.requires_grad for parameter in module.parameters())


def _depends_on_mode(module: Any) -> bool:
    if isinstance(module, torch_private.BATCH_NORMS):
        return bool(module.track_running_stats)
    return isinstance(module, torch_private.DROPOUTS) and module.p > 0


@contextmanager
def of_pass(participants: Participants, mode: str | None, run: ActiveRun) -> Iterator[None]:
    """Set the modes of a pass, and give every submodule its own mode back afterwards.

    Args:
        participants: Their optimizers with modes go to training mode, and all others to eval mode.
        mode: ``"train"``, ``"eval"``, or None to go by the steps.
        run: It records what is switched.
    """
    (modules, bystanders), trained = participants.modules(), participants.trained()
    if mode is None and not participants.has_gradients:
        mode = "eval"
    modules += bystanders if mode == "eval" else []
    before = {part: part.training for module in modules for part in module.modules()}
    first_here = [part for part in before if part not in run.modes_at_rest]
    nested, optimizers_before = bool(run.modes_at_rest), run.training_optimizers
    run.modes_at_rest.update({part: before[part] for part in first_here})
    try:
        for network in networks(modules):
            if mode is not None:
                network.train(mode == "train")
            elif not any(part.training for part in network.modules()) and _is_trained(network, trained):
                network.train()
        _switch_optimizers(run, list(filter(has_modes, participants.optimizers)))
        yield
        if nested:
            _switch_optimizers(run, optimizers_before)
    finally:
        # Parents first, through train(), as some modules do more in it than set a flag.
        for part, training in before.items():
            if part.training != training:
                part.train(training)
                part.training = training
        for part in first_here:
            del run.modes_at_rest[part]


def _switch_optimizers(run: ActiveRun, training: list[Any]) -> None:
    # Each switch rounds the weights, so there are no more of them than the plain loop makes.
    for optimizer in run.training_optimizers:
        if optimizer not in training:
            optimizer.eval()
    for optimizer in training:
        if optimizer not in run.training_optimizers:
            optimizer.train()
    run.training_optimizers = training


def warn_of_surprise(participants: Participants, run: ActiveRun) -> None:
    if participants.has_gradients and run.ranks.rank == 0:
        updaters = [place.piece for place in run.places if isinstance(place.piece, Updater)]
        elsewhere = {id(parameter) for updater in updaters for parameter in trained_by(updater)}
        if words := _surprise(participants.modules()[0], participants.trained(), elsewhere):
            warn(f"In stage {run.loop.stage!r}, {words}")


def _surprise(modules: Sequence[nn.Module], trained: set[int], trained_elsewhere: set[int]) -> str | None:
    """Words on a Dropout or BatchNorm whose mode in this training pass is probably not what the user wants."""
    for network in networks(modules):
        name = type(network).__name__
        if _is_trained(network, trained):
            # A single layer in eval mode was put there on purpose; a whole trained block rarely was.
            for path, block in network.named_modules():
                asleep = not any(part.training for part in block.modules()) and _is_trained(block, trained)
                if asleep and any(_depends_on_mode(part) for part in block.modules() if part is not block):
                    return (
                        f"{name}.{path} is trained, but is in eval mode, so its Dropout is off and its BatchNorm "
                        'frozen. Call .train() on it or pass mode="train" to Iteration, unless that is meant.'
                    )
        elif not _is_trained(network, trained_elsewhere):
            if any(part.training and _depends_on_mode(part) for part in network.modules()) and trained:
                return (
                    f"{name} is not trained here, but is in train mode, so its Dropout is on and its BatchNorm keeps "
                    'learning. Call .eval() on it, or pass mode="train" to Iteration if that is meant.'
                )
    return None

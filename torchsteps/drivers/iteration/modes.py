"""Train and eval mode for the length of a pass."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from ...base.errors import warn
from ...base.modules import has_modes
from ...core.context.context import Context, Modes
from ...core.piece.updater import Updater
from .participants import Crew


def networks(modules: Sequence[nn.Module]) -> list[nn.Module]:
    """The modules, with a bare ModuleDict or ModuleList taken as the several networks that it holds."""
    found: list[nn.Module] = []
    for module in modules:
        found += networks(list(module.children())) if type(module) in (nn.ModuleDict, nn.ModuleList) else [module]
    return list(dict.fromkeys(found))


def _is_trained(module: nn.Module, trained: set[int]) -> bool:
    return any(id(parameter) in trained and parameter.requires_grad for parameter in module.parameters())


def _depends_on_mode(module: nn.Module) -> bool:
    if isinstance(module, _BatchNorm):
        return module.track_running_stats
    return isinstance(module, _DropoutNd) and module.p > 0


@contextmanager
def of_pass(crew: Crew, mode: str | None, modes: Modes) -> Iterator[None]:
    """Set the modes of a pass, and give every submodule its own mode back afterwards.

    Args:
        crew: What works in the pass. Its optimizers with modes go to training mode, and all others to eval mode.
        mode: ``"train"``, ``"eval"``, or None to go by the steps.
        modes: The run's record of what is switched.
    """
    modules, trained = crew.modules(), crew.trained()
    if mode is None and not crew.has_gradients:
        mode = "eval"
    before = {part: part.training for module in modules for part in module.modules()}
    first_here = [part for part in before if part not in modes.resting]
    nested, optimizers_before = bool(modes.resting), modes.training
    modes.resting.update({part: before[part] for part in first_here})
    try:
        for network in networks(modules):
            if mode is not None:
                network.train(mode == "train")
            elif not any(part.training for part in network.modules()) and _is_trained(network, trained):
                network.train()
        _switch_optimizers(modes, list(filter(has_modes, crew.optimizers)))
        yield
        if nested:
            _switch_optimizers(modes, optimizers_before)
    finally:
        # Parents first, through train(), as some modules do more in it than set a flag.
        for part, training in before.items():
            if part.training != training:
                part.train(training)
                part.training = training
        for part in first_here:
            del modes.resting[part]


def _switch_optimizers(modes: Modes, training: list[Any]) -> None:
    # Each switch rounds the weights, so there are no more of them than the plain loop makes.
    for optimizer in modes.training:
        if optimizer not in training:
            optimizer.eval()
    for optimizer in training:
        if optimizer not in modes.training:
            optimizer.train()
    modes.training = training


def warn_of_surprise(crew: Crew, context: Context) -> None:
    if crew.has_gradients and context.rank == 0:
        updaters = [place.piece for place in context._places if isinstance(place.piece, Updater)]
        elsewhere = {id(parameter) for updater in updaters for parameter in updater._trained()}
        if words := _surprise(crew.modules(), crew.trained(), elsewhere):
            warn(f"In stage {context.stage!r}, {words}")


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

"""Train and eval mode for the length of a pass."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from ...base import torch_private
from ...base.errors import warn
from ...base.modules import has_modes
from ...base.tensors import checksum, is_dense, spread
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
            else:
                _wake_pretrained(network, trained, run)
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


def _is_pretrained(module: nn.Module) -> bool:
    """``from_pretrained`` leaves such a model in eval mode, which so tells nothing of what the user wants."""
    maker = next((base for base in type(module).__mro__ if "from_pretrained" in vars(base)), None)
    return maker is not None and not maker.__module__.startswith("torch.")


def _wake_pretrained(module: nn.Module, trained: set[int], run: ActiveRun, in_adapter: bool = False) -> None:
    """Call ``train()`` on each outermost such model that is trained and has never been told to."""
    if not (in_adapter or _is_trained(module, trained)):
        return
    is_adapter = type(module).__module__.startswith("peft.")
    if is_adapter or not _is_pretrained(module):
        for child in module.children():
            _wake_pretrained(child, trained, run, is_adapter)
    elif not module.training:
        norms = [part for part in module.modules() if isinstance(part, torch_private.BATCH_NORMS)]
        frozen = [part for part in norms if _depends_on_mode(part) and not _is_trained(part, trained)]
        module.train()
        if frozen and run.ranks.rank == 0 and not run.loop.batches_begun:
            warn(
                f"In stage {run.loop.stage!r}, {type(module).__name__} is in eval mode, as from_pretrained leaves it, "
                "and trains as after train(). So its frozen BatchNorm layers learn new statistics. Call train() on "
                "the model yourself, and then eval() on those that are to keep theirs."
            )


@contextmanager
def expecting_updates(participants: Participants, run: ActiveRun) -> Iterator[None]:
    """Around a pass with gradients: warn if it turns out to be a validation in train mode."""
    modules = participants.modules()[0] if participants.has_gradients and not participants.updates else []
    awake = [part for module in modules for part in module.modules() if part.training and _depends_on_mode(part)]
    # The caller of a stream may update the weights, and a check may end before an update by hand is due.
    is_unclear = run.streaming or (run.dry and not any(isinstance(place.piece, Updater) for place in run.places))
    if not awake or is_unclear or run.ranks.rank:
        yield
        return

    def sample() -> list[int]:
        weights = (tensor for module in modules for tensor in module.parameters() if is_dense(tensor))
        return [checksum(spread(tensor, 256)) for tensor in weights]

    before, step = sample(), run.state.step
    yield
    if run.state.step == step and sample() == before:
        has_norm = any(isinstance(part, torch_private.BATCH_NORMS) for part in awake)
        warn(
            f"Stage {run.loop.stage!r} updates no weights, but its step has gradients on, so its module was left in "
            f"train mode, and {'BatchNorm has learnt from its data' if has_norm else 'Dropout was on'}. Pass "
            'mode="eval" to Iteration, or mode="train" if that is meant.'
        )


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

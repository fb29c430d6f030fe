"""Train and eval mode for the length of a pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from ...engine.context.active_run import ActiveRun
from ...engine.context.stops import OutOfSteps, Stopped
from ...engine.pieces.updater import Updater, trained_by
from ...integrations import pretrained
from ...support.modules import has_modes, plain_namer
from .participants import Participants

Modes = dict[nn.Module, bool]


def networks(modules: Sequence[nn.Module]) -> list[nn.Module]:
    """The modules, with a bare ModuleDict or ModuleList taken as the several networks that it holds."""
    found: list[nn.Module] = []
    for module in modules:
        if type(module) in (nn.ModuleDict, nn.ModuleList):
            found += networks(list(module.children()))
        else:
            found.append(module)
    return list(dict.fromkeys(found))


def is_trained(module: nn.Module, trained: set[int]) -> bool:
    return any(id(parameter) in trained and parameter.requires_grad for parameter in module.parameters())


def trained_in(run: ActiveRun) -> set[int]:
    """The ids of the parameters that any stage updates."""
    updaters = [place.piece for place in run.places if isinstance(place.piece, Updater)]
    return {id(parameter) for updater in updaters for parameter in trained_by(updater)}


def _modes_of(modules: Sequence[nn.Module]) -> Modes:
    return {part: part.training for module in modules for part in module.modules()}


@contextmanager
def of_pass(participants: Participants, mode: str | None, switched: dict[str, bool], run: ActiveRun) -> Iterator[None]:
    """Set the modes of a pass, and give every submodule its own mode back afterwards.

    Args:
        participants: Their optimizers with modes go to training mode, and all others to eval mode.
        mode: ``"train"``, ``"eval"``, or None to go by the steps.
        switched: The modes that the steps have set in this pass so far. This keeps it up to date for a save.
        run: It records what is switched.
    """
    modules, bystanders = participants.modules()
    trained = participants.trained()
    if mode is None and (not participants.has_gradients or validates(participants, run)):
        mode = "eval"
    if mode == "eval":
        modules += bystanders
    before = _modes_of(modules)
    first_here = [part for part in before if part not in run.modes_at_rest]
    nested = bool(run.modes_at_rest)
    optimizers_before, note_outer = run.training_optimizers, run.note_switched_modes
    note_outer()
    run.modes_at_rest.update({part: before[part] for part in first_here})
    try:
        for network in networks(modules):
            if mode is None:
                _begin_training(network, trained)
            elif mode == "train":
                network.train()
            else:
                network.eval()
        run.note_switched_modes = _follow_switches(modules, switched)
        _switch_optimizers(run, list(filter(has_modes, participants.optimizers)))
        yield
        if nested:
            _switch_optimizers(run, optimizers_before)
    except (Stopped, OutOfSteps):
        run.note_switched_modes()
        raise
    finally:
        run.note_switched_modes = note_outer
        _restore(before)
        for part in first_here:
            del run.modes_at_rest[part]


def _follow_switches(modules: Sequence[nn.Module], switched: dict[str, bool]) -> Callable[[], None]:
    """Make the switches of a resumed pass again. Returns a function that notes which there are by then."""
    began = _modes_of(modules)
    if switched:
        _restore({part: switched.get(name, part.training) for part, name in _names_of(modules).items()})

    def note() -> None:
        switched.clear()
        if parts := {part for part, training in began.items() if part.training != training}:
            switched.update({name: part.training for part, name in _names_of(modules).items() if part in parts})

    return note


def _names_of(modules: Sequence[nn.Module]) -> dict[nn.Module, str]:
    names: dict[nn.Module, str] = {}
    for number, module in enumerate(modules):
        rename = plain_namer(module)
        for path, part in module.named_modules():
            names.setdefault(part, f"{number}:{rename(f'{path}.')}")
    return names


def validates(participants: Participants, run: ActiveRun) -> bool:
    """Whether a stage with gradients only looks at what another one trains, as under an attack."""
    if participants.updates or not participants.has_gradients:
        return False
    elsewhere = trained_in(run)
    return any(is_trained(module, elsewhere) for module in participants.modules().own)


def _restore(modes: Modes) -> None:
    # Parents first, through train(), as some modules do more in it than set a flag.
    for part, training in modes.items():
        if part.training != training:
            part.train(training)
            part.training = training


def _begin_training(network: nn.Module, trained: set[int]) -> None:
    """Call the network's own ``train()``, and then again make the exceptions that the user has made by hand."""
    wanted = _modes_of([network])
    if not network.training and is_trained(network, trained) and _is_as_eval_leaves_it(network):
        network.train()
        return
    for model in _loaded_models(network, trained):
        wanted.update(dict.fromkeys(model.modules(), True))
    network.train(wanted[network])
    for parent in wanted:
        for child in parent.children():
            if child in wanted and wanted[child] != wanted[parent]:
                child.train(wanted[child])


def _is_as_eval_leaves_it(network: nn.Module) -> bool:
    """Its own ``train()`` may keep parts in train mode, as for Monte Carlo dropout."""
    before = _modes_of([network])
    if any(before.values()):
        network.eval()
    return _modes_of([network]) == before


def _loaded_models(module: nn.Module, trained: set[int], in_adapter: bool = False) -> Iterator[nn.Module]:
    """Each outermost model from ``from_pretrained`` that is trained and is still in eval mode."""
    if not (in_adapter or is_trained(module, trained)):
        return
    is_adapter = pretrained.is_adapter(module)
    if is_adapter or not pretrained.is_pretrained(module):
        for child in module.children():
            yield from _loaded_models(child, trained, is_adapter)
    elif not module.training:
        yield module


def _switch_optimizers(run: ActiveRun, training: list[Any]) -> None:
    # Each switch rounds the weights, so there are no more of them than the plain loop makes.
    for optimizer in run.training_optimizers:
        if optimizer not in training:
            optimizer.eval()
    for optimizer in training:
        if optimizer not in run.training_optimizers:
            optimizer.train()
    run.training_optimizers = training

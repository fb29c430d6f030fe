"""Saved weights for a plain module, with no pipeline."""

from typing import Any, TypeVar

from torch import nn

from ..state.members import find_members, members
from ..storage import store
from ..support import keys
from ..support.errors import CheckpointError, as_builtin, check_flag, did_you_mean, warn
from ..support.keys import Manifest, State
from ..support.modules import unwrap
from ..support.tensors import describe
from . import saved_weights
from .best import has_part

M = TypeVar("M")


def load(folder: store.PathLike, module: M, best: bool = False, *, stage: str | None = None) -> M:
    """Put a run's saved weights into a module, and return it. If they do not fit, it stays as it was.

    Args:
        folder: The folder or URL of a run, or of one checkpoint in it.
        module: A module, or a tuple or dict of them laid out as it was for ``Iteration``. Leave out what you do not
            need: a key of the dict, or None in the tuple.
        best: Take the weights that gave the best value, and not the newest.
        stage: The stage whose modules to take, if the stages have different ones. The default is the first that fits,
            and with ``best`` the one that gave the value.

    >>> report = (train | ts.Epoch(2) | ts.Checkpoint("runs/load")).run(verbose=False)
    >>> trained = ts.load("runs/load", torch.nn.Linear(4, 3))
    >>> torch.equal(trained.weight, model.weight)
    True
    """
    best, stage = check_flag("best", best), as_builtin(stage)
    if not isinstance(stage, str | None):
        raise CheckpointError(f'stage must be the name of a stage, such as "train", not {stage!r}.')
    targets = {path: unwrap(member) for path, member in members(module) if isinstance(member, nn.Module)}
    if not targets:
        raise CheckpointError(f"load needs a module, or a tuple or dict of modules, not {describe(module)}.")
    saved = store.require(folder, best)
    stages: dict[str, dict[str, str]] = saved.manifest[Manifest.STAGES]
    for path in [found.name() for found, _ in find_members(module) if not found.is_near]:
        if path in targets and targets[path].state_dict() and not any(path in layout for layout in stages.values()):
            del targets[path]  # An early release did not look that far.
            warn(f"{saved.place} holds no weights for {path}, which stays as it is.")
    if stage is not None and stage not in stages:
        raise CheckpointError(f"{saved.place} has no stage {stage!r}. {did_you_mean(stage, stages)}")
    shards = saved_weights.Shards(saved, (p for target in targets.values() for p in target.parameters()))
    in_state = any(keys.MODULE_ENTRY.unpack(entry)[-1] for entry in saved.manifest[Manifest.MODULES].values())
    has_others = best and has_part(saved, State.BEST_WEIGHTS)
    content = saved.read(shard=shards) if in_state or has_others else {}
    rest, measured = content.get(State.MODULES, {}), content[State.BEST_WEIGHTS] if has_others else {}
    faults, other_base = list[str](), list[str]()
    for layout in [stages[stage]] if stage is not None else _in_order(stages, saved, best):
        fitting = []
        for names in _candidates(targets, layout):
            bases = {path: saved_weights.of_the_base(saved, name, targets[path]) for path, name in names.items()}
            states = {path: bases[path][0] | _read(saved, name, rest, measured) for path, name in names.items()}
            found = [
                f"{names[path]}: {m}"
                for path, state in states.items()
                for m in saved_weights.misfits(targets[path], state)
            ]
            other = [line for _, lines in bases.values() for line in lines]
            other_base = other_base or ([] if found else other)
            fitting += [] if found or other else [states]
            faults = faults or found
        if len(fitting) > 1:
            raise CheckpointError(
                f"Several modules in {saved.place} fit this one. Say which, by passing a tuple or dict laid out as it "
                f"was for Iteration, whose parts are {list(layout)}."
            )
        if fitting:
            shards.fill(value for state in fitting[0].values() for value in state.values())
            for path, state in fitting[0].items():
                saved_weights.put(targets[path], state)
            return module
    if other_base:
        raise saved_weights.other_base(saved, other_base)
    if not faults:
        layouts = "; ".join(f"stage {name!r} has {_parts(layout)}" for name, layout in stages.items())
        faults = [f"it has {_parts(targets)}, and {layouts}"]
    lines = "".join(f"\n  - {fault}" for fault in faults[:12]) + "\n  - and more" * (len(faults) > 12)
    raise CheckpointError(f"The weights in {saved.place} do not fit this module. Build it as it was trained:{lines}")


def _in_order(stages: dict[str, dict[str, str]], saved: store.Saved, best: bool) -> list[dict[str, str]]:
    """For the best weights, the stage that gave the value comes first. It may have an average of the trained module."""
    watched = store.best_of(saved) if best else None
    own = [stage for stage in stages if watched and f"{watched[0]}/".startswith(f"{stage}/")]
    return [stages[stage] for stage in dict.fromkeys([*sorted(own, key=len, reverse=True), *stages])]


def _read(saved: store.Saved, name: str, rest: dict[str, Any], measured: dict[str, Any]) -> dict[str, Any]:
    """A module's state, with what it held when the best value was measured."""
    return {key: measured.get(f"{name}:{key}", value) for key, value in saved_weights.read(saved, name, rest).items()}


def _candidates(targets: dict[str, nn.Module], layout: dict[str, str]) -> list[dict[str, str]]:
    """The ways to pair the given modules with those of a stage."""
    wanted = [path for path, target in targets.items() if path in layout or target.state_dict()]
    if wanted and all(path in layout for path in wanted):
        return [{path: layout[path] for path in wanted}]
    return [{"": name} for name in dict.fromkeys(layout.values())] if wanted == [""] else []


def _parts(layout: dict[str, Any]) -> str:
    return "one module" if list(layout) == [""] else f"the parts {list(layout)}"

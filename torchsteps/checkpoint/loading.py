"""Saved weights for a plain module, with no pipeline."""

from typing import Any, NamedTuple, TypeVar

from torch import nn

from ..state.find_modules import members
from ..storage import opening, store
from ..support.argument_checks import as_builtin, check_flag
from ..support.errors import CheckpointError, did_you_mean, warn
from ..support.modules import unwrap
from ..support.tensors import describe
from . import saved_weights
from .saved_state import SavedState

M = TypeVar("M")
Layout = dict[str, str]  # for each place in a tuple or dict of modules, the name of the saved one
_SHOWN = 12


def load(folder: opening.PathLike, module: M, best: bool = False, *, stage: str | None = None) -> M:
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
    best = check_flag("best", best)
    stage = as_builtin(stage)
    if not isinstance(stage, str | None):
        raise CheckpointError(f'stage must be the name of a stage, such as "train", not {stage!r}.')
    targets = {path: unwrap(member) for path, member in members(module) if isinstance(member, nn.Module)}
    if not targets:
        raise CheckpointError(f"load needs a module, or a tuple or dict of modules, not {describe(module)}.")
    saved = opening.require(folder, best)
    if not saved.manifest.has_all_modules:
        targets = _those_it_holds(saved, targets)
    _WeightLoader(saved, targets, best).load(_layouts(saved, stage, best))
    return module


def _those_it_holds(saved: store.Saved, targets: dict[str, nn.Module]) -> dict[str, nn.Module]:
    held = {path for layout in saved.manifest.stages.values() for path in layout}
    if held.isdisjoint(targets):
        return targets
    for path, target in targets.items():
        if path not in held and target.state_dict():
            warn(f"{saved.place} holds no weights for {path}, which stays as it is.")
    return {path: target for path, target in targets.items() if path in held}


def _layouts(saved: store.Saved, stage: str | None, best: bool) -> list[Layout]:
    """For the best weights, the stage that gave the value comes first. It may have an average of the trained module."""
    stages = saved.manifest.stages
    if stage is not None:
        if stage not in stages:
            raise CheckpointError(f"{saved.place} has no stage {stage!r}. {did_you_mean(stage, stages)}")
        return [stages[stage]]
    own = []
    if best and saved.manifest.best is not None:
        own = [name for name in stages if f"{saved.manifest.best.name}/".startswith(f"{name}/")]
    return [stages[name] for name in dict.fromkeys([*sorted(own, key=len, reverse=True), *stages])]


class _Pairing(NamedTuple):
    """The saved states for the given modules, if those are paired in one way, and why they do not fit."""

    states: dict[str, dict[str, Any]]
    misfits: list[str]
    other_base: list[str]


class _WeightLoader:
    def __init__(self, saved: store.Saved, targets: dict[str, nn.Module], best: bool) -> None:
        self._saved = saved
        self._targets = targets
        self._shards = saved_weights.Shards(saved, (p for target in targets.values() for p in target.parameters()))
        has_others = best and "best_weights" in saved.manifest.other_weights
        state = SavedState()
        if has_others or any(entry.in_state for entry in saved.manifest.modules.values()):
            state = SavedState.of(saved.read(shard=self._shards))
        self._rest = state.modules
        self._measured = state.best_weights if has_others else {}  # what the modules held when they gave the value

    def load(self, layouts: list[Layout]) -> None:
        misfits: list[str] = []
        other_base: list[str] = []
        for layout in layouts:
            fitting = []
            for pairing in map(self._pair, self._candidates(layout)):
                if pairing.misfits:
                    misfits = misfits or pairing.misfits
                elif pairing.other_base:
                    other_base = other_base or pairing.other_base
                else:
                    fitting.append(pairing.states)
            if len(fitting) > 1:
                raise CheckpointError(
                    f"Several modules in {self._saved.place} fit this one. Say which, by passing a tuple or dict laid "
                    f"out as it was for Iteration, whose parts are {list(layout)}."
                )
            if fitting:
                self._put(fitting[0])
                return
        raise saved_weights.other_base(self._saved, other_base) if other_base else self._refusal(misfits)

    def _candidates(self, layout: Layout) -> list[Layout]:
        """The ways to pair the given modules with those of a stage."""
        wanted = [path for path, target in self._targets.items() if path in layout or target.state_dict()]
        if wanted and all(path in layout for path in wanted):
            return [{path: layout[path] for path in wanted}]
        return [{"": name} for name in dict.fromkeys(layout.values())] if wanted == [""] else []

    def _pair(self, names: Layout) -> _Pairing:
        pairing = _Pairing({}, [], [])
        for path, name in names.items():
            target = self._targets[path]
            state, other_base = saved_weights.whole_state(self._saved, name, target, self._rest, {})
            pairing.states[path] = {key: self._measured.get(f"{name}:{key}", value) for key, value in state.items()}
            pairing.misfits.extend(f"{name}: {line}" for line in saved_weights.misfits(target, pairing.states[path]))
            pairing.other_base.extend(other_base)
        return pairing

    def _put(self, states: dict[str, dict[str, Any]]) -> None:
        self._shards.fill(value for state in states.values() for value in state.values())
        for path, state in states.items():
            saved_weights.resize_buffers(self._targets[path], state)
            saved_weights.put(self._targets[path], state)

    def _refusal(self, misfits: list[str]) -> CheckpointError:
        if not misfits:
            stages = self._saved.manifest.stages
            layouts = "; ".join(f"stage {name!r} has {_parts(layout)}" for name, layout in stages.items())
            misfits = [f"it has {_parts(self._targets)}, and {layouts}"]
        if len(misfits) > _SHOWN:
            misfits = [*misfits[:_SHOWN], "and more"]
        lines = "".join(f"\n  - {line}" for line in misfits)
        return CheckpointError(
            f"The weights in {self._saved.place} do not fit this module. Build it as it was trained:{lines}"
        )


def _parts(layout: dict[str, Any]) -> str:
    return "one module" if list(layout) == [""] else f"the parts {list(layout)}"

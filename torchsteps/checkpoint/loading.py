"""Saved weights for a module, with no pipeline."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from torch import nn

from ..ranks import launch
from ..state.find_modules import members
from ..storage import opening, store
from ..support.argument_checks import as_builtin, check_flag
from ..support.errors import CheckpointError, warn
from ..support.modules import layers_of, reshard, unwrap
from ..support.tensors import describe, is_sharded
from . import parts, saved_weights, unloaded_modules
from .module_files import module_state
from .whole_model import Layout, SavedModules

M = TypeVar("M")
T = TypeVar("T")
Pairs = dict[str, tuple[str, ...]]  # for each given module, the saved one, or the saved parts of it
_SHOWN = 12


def load(folder: opening.PathLike, module: M, best: bool = False, *, stage: str | None = None) -> M:
    """Put a run's saved weights into a module, and return it. If they do not fit, it stays as it was.

    The module may be on the meta device, or sharded in any way. Each rank then reads only its own part.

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
    reshard(layers_of(targets.values()))
    with_weights_of(folder, best, lambda saved: _WeightLoader(saved, targets, best).load(stage))
    return module


def with_weights_of(folder: opening.PathLike, best: bool, use: Callable[[store.Saved], T]) -> T:
    """Of the shards, only those are fetched and checked that ``use`` reads. If one is damaged, it is called again."""
    try:
        return use(opening.require(folder, best, on_demand=True))
    except store.Damaged:
        return use(opening.require(folder, best))


def _those_it_holds(saved: store.Saved, targets: dict[str, nn.Module]) -> dict[str, nn.Module]:
    held = {path for layout in saved.manifest.stages.values() for path in layout}
    if held.isdisjoint(targets):
        return targets
    for path, target in targets.items():
        if path not in held and target.state_dict():
            warn(f"{saved.place} holds no weights for {path}, which stays as it is.")
    return {path: target for path, target in targets.items() if path in held}


class _Pairing(NamedTuple):
    """The saved states for the given modules, if those are paired in one way, and why they do not fit."""

    names: Pairs
    states: dict[str, dict[str, Any]]
    misfits: list[str]
    other_base: list[str]


class _WeightLoader:
    def __init__(self, saved: store.Saved, targets: dict[str, nn.Module], best: bool) -> None:
        self._saved = saved
        self._targets = targets if saved.manifest.has_all_modules else _those_it_holds(saved, targets)
        rank, size = launch.launched()
        then = saved.manifest.mesh_or_copies()
        self._modules = SavedModules(
            saved, best, parts.endings_for(saved, rank, then.parts) if size == saved.manifest.ranks else ()
        )
        self._may_be_a_part = size > 1 and self._modules.are_parts

    def load(self, stage: str | None) -> None:
        misfits: list[str] = []
        other_base: list[str] = []
        for layout, candidates in self._choices(stage):
            fitting = []
            for pairing in map(self._pair, candidates):
                if pairing.misfits:
                    misfits = misfits or pairing.misfits
                elif pairing.other_base:
                    other_base = other_base or pairing.other_base
                else:
                    fitting.append(pairing)
            if len(fitting) > 1:
                raise CheckpointError(
                    f"Several modules in {self._saved.place} fit this one. Say which, by passing a tuple or dict laid "
                    f"out as it was for Iteration, whose parts are {list(layout)}."
                )
            if fitting:
                self._put(fitting[0])
                return
        raise saved_weights.other_base(self._saved, other_base) if other_base else self._refusal(misfits)

    def _choices(self, stage: str | None) -> Iterator[tuple[Layout, list[Pairs]]]:
        """If the modules of a stage do not fit one by one, they may be parts of a pipeline that was cut elsewhere."""
        for layout in self._modules.layouts(stage):
            yield layout, self._candidates(layout)
            if self._modules.are_parts and layout:
                yield layout, [dict.fromkeys(self._targets, tuple(dict.fromkeys(layout.values())))]

    def _candidates(self, layout: Layout) -> list[Pairs]:
        """The ways to pair the given modules with those of a stage."""
        wanted = [path for path, target in self._targets.items() if path in layout or target.state_dict()]
        if wanted and all(path in layout for path in wanted):
            return [{path: (layout[path],) for path in wanted}]
        if wanted != [""]:
            return []
        return [{"": (name,)} for name in dict.fromkeys(layout.values())]

    def _pair(self, pairs: Pairs) -> _Pairing:
        pairing = _Pairing(pairs, {}, [], [])
        for path, names in pairs.items():
            target = self._targets[path]
            is_unloaded = unloaded_modules.is_unloaded(target)
            weights = self._modules.weights(names, is_for_later=any(map(is_sharded, target.parameters())))
            if self._may_be_a_part:
                weights = {key: weights[key] for key in weights.keys() & module_state(target)}
            state, other_base = saved_weights.completed(self._saved, names[0], target, weights, {})
            lines = parts.clashes(state) or saved_weights.misfits(target, state)
            if is_unloaded:
                lines += unloaded_modules.misfits(target, self._modules.derived_buffers(names))
            pairing.states[path] = state
            pairing.misfits.extend(f"{names[0]}: {line}" for line in lines)
            pairing.other_base.extend(other_base)
        return pairing

    def _put(self, pairing: _Pairing) -> None:
        empty = {path for path in pairing.names if unloaded_modules.is_unloaded(self._targets[path])}
        for path, names in pairing.names.items():
            if path in empty:
                unloaded_modules.give_memory(self._targets[path], self._modules.derived_buffers(names))
        states = {
            path: saved_weights.read_for(self._targets[path], state, in_place=path in empty)
            for path, state in pairing.states.items()
        }
        for path, state in states.items():
            saved_weights.resize_buffers(self._targets[path], state)
            saved_weights.put(self._targets[path], state)

    def _refusal(self, misfits: list[str]) -> CheckpointError:
        if not misfits:
            stages = self._modules.stages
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

"""The modules of a checkpoint, each put together from all the ranks that have held a part of it."""

from collections.abc import Iterable
from typing import Any, TypeAlias

from ..storage import store
from ..support.errors import CheckpointError, did_you_mean
from . import parts, saved_weights
from .parts import SavedPart
from .saved_state import SavedState
from .stored_tensors import ShardReader

Layout: TypeAlias = dict[str, str]  # for each place in a tuple or dict of modules, the name of the saved one


class SavedModules:
    """Nothing that is among the shards is read here.

    Args:
        best: Whether to take the weights that gave the best value.
        endings: Of the keys to take, where several ranks have a tensor of their own under one name.
    """

    def __init__(self, saved: store.Saved, best: bool, endings: Iterable[str] = ()) -> None:
        self.saved = saved
        self._best = best
        self._endings = list(endings)
        self.are_parts = saved.manifest.mesh_or_copies().modules_differ
        reader = ShardReader(saved)
        ranks = parts.describers(saved) if self.are_parts else [0]
        self._parts = [parts.read_modules(saved, rank, reader) for rank in ranks]
        self._measured: dict[str, Any] = {}  # what the modules held when they gave the value
        if best:
            self._measured = parts.merged((part.state.best_weights for part in self._parts), self._endings)
        self.stages: dict[str, Layout] = {}
        for part in self._parts:
            for stage, layout in part.manifest.stages.items():
                self.stages[stage] = layout | self.stages.get(stage, {})

    def layouts(self, stage: str | None) -> list[Layout]:
        """For the best weights, the stage that gave the value comes first. It may have an averaged model."""
        stages, best = self.stages, self.saved.manifest.best
        if stage is not None:
            if stage not in stages:
                raise CheckpointError(f"{self.saved.place} has no stage {stage!r}. {did_you_mean(stage, stages)}")
            return [stages[stage]]
        own = []
        if self._best and best is not None:
            own = [name for name in stages if f"{best.name}/".startswith(f"{name}/")]
        return [stages[name] for name in dict.fromkeys([*sorted(own, key=len, reverse=True), *stages])]

    def weights(self, names: Iterable[str], is_for_later: bool) -> dict[str, Any]:
        """The state of a module, or of several that are parts of one. With ``is_for_later``, none is read yet."""
        found = []
        for name in names:
            own = parts.merged((self._in_part(part, name, is_for_later) for part in self._parts), self._endings)
            found.append({key: self._measured.get(f"{name}:{key}", value) for key, value in own.items()})
        return found[0] if len(found) == 1 else parts.merged(found)

    def _in_part(self, part: SavedPart, name: str, is_for_later: bool) -> dict[str, Any]:
        if name not in part.manifest.modules:
            return {}
        return saved_weights.stored(self.saved, part.manifest, name, part.state.modules, is_for_later)

    def derived_buffers(self, names: Iterable[str]) -> dict[str, Any]:
        return parts.merged(state.derived_buffers.get(name, {}) for state in self._states() for name in names)

    def descriptions(self, names: Iterable[str]) -> dict[str, str]:
        """The files that tell a library how to build the model, by their names."""
        return parts.merged(state.descriptions.get(name, {}) for state in self._states() for name in names)

    def _states(self) -> list[SavedState]:
        return [part.state for part in self._parts]

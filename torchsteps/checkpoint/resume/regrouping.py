"""Picking this rank's modules and optimizers, by their names, from the parts of a checkpoint of another mesh."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from ...engine.context.context import running
from ...engine.pieces.inventory import Inventory
from ...state.digest import digest
from ...storage import store
from ...storage.manifest import Manifest, ModuleEntry
from .. import parts, saved_weights
from ..module_files import module_state
from ..module_structure import plain_layers
from ..parameter_names import Groups, ParameterNames
from ..parts import Clash, SavedPart
from ..saved_state import SavedState
from ..traits.experiment import TENSORS


def join_optimizers(own: SavedPart, of_all: list[SavedPart]) -> None:
    """Where all ranks have had the same parameters, and each the state of some."""
    for name, saved in own.state.objects.items():
        if parts.has_state_by_parameter(saved):
            for other in of_all:
                saved["state"] |= other.state.objects.get(name, saved)["state"]


def joined_state(of_all: Iterable[Any]) -> Any:
    """An optimizer's, from that of each rank. None if two of them have kept different things for one parameter."""
    joined = None
    for saved in of_all:
        if not parts.has_state_by_parameter(saved):
            return None
        joined = joined or saved | {"state": {}}
        for number, entry in saved["state"].items():
            if entry and digest(joined["state"].setdefault(number, entry)) != digest(entry):
                return None
    return joined


class Regrouping:
    """Whatever no rank has a place for is given to all, and so is found not to fit.

    Args:
        of_all: The parts. The first is the one that is most like this rank's.

    Attributes:
        misfits: A line for each tensor that cannot be picked.
    """

    def __init__(
        self, saved: store.Saved, of_all: list[SavedPart], inventory: Inventory, names: ParameterNames
    ) -> None:
        mesh = running.run.mesh
        self._saved, self._of_all, self._inventory, self._names = saved, of_all, inventory, names
        self._states = [part.state for part in of_all]
        self._endings = parts.endings_for(saved, mesh.world.rank, mesh.parts)
        self._here = {name: set(module_state(module)) for name, module in inventory.modules.items()}
        self._elsewhere: dict[str, set[str]] = {}
        for theirs in mesh.world.gather(self._here):
            for name, keys in theirs.items():
                self._elsewhere.setdefault(name, set()).update(keys - self._here.get(name, set()))
        self.misfits: list[str] = []

    def own_part(self) -> SavedPart:
        states, endings = self._states, self._endings
        state = dataclasses.replace(states[0], objects=dict(states[0].objects), parameters=dict(states[0].parameters))
        state.modules = self._modules()
        state.forms = self._forms()
        state.switches = {key: value for own in states for key, value in own.switches.items()}
        state.best_weights = parts.merged((own.best_weights for own in states), endings)
        state.kept_weights = parts.merged_by_name([own.kept_weights for own in states], endings)
        if state.witness:
            weights = parts.merged((own.witness.get("weights", {}) for own in states), endings)
            state.witness = state.witness | {"weights": weights}
        for name, optimizer in self._inventory.optimizers.items():
            if parts.has_state_by_parameter(state.objects.get(name)):
                state.objects[name], state.parameters[name] = self._optimizer(name, self._names.of(optimizer))
        return SavedPart(self._of_all[0].rank, self._manifest(state), state)

    def _is_for_others(self, name: str, key: str | None = None) -> bool:
        if key is None:
            return name in self._elsewhere and name not in self._here
        return key in self._elsewhere.get(name, ())

    def _modules(self) -> dict[str, dict[str, Any]]:
        stored = [saved_weights.all_stored(self._saved, part.manifest, part.state.modules) for part in self._of_all]
        found = {}
        for name, entries in parts.merged_by_name(stored, self._endings).items():
            if not self._is_for_others(name):
                own = {key: value for key, value in entries.items() if not self._is_for_others(name, key)}
                self.misfits += [f"{name}: {line}" for line in parts.clashes(own)]
                found[name] = {key: value for key, value in own.items() if not isinstance(value, Clash)}
        return found

    def _forms(self) -> dict[str, dict[str, Any]]:
        found = {}
        for name, forms in parts.merged_by_name([own.forms for own in self._states], ()).items():
            if name in self._inventory.modules:
                layers = {prefix for prefix, _ in plain_layers(self._inventory.modules[name])}
                found[name] = {key: form for key, form in forms.items() if key[: key.rfind(".") + 1] in layers}
        return found

    def _optimizer(self, name: str, live: Groups) -> tuple[dict[str, Any], Groups]:
        """Its state and its parameters' names, as if it had always had those that it has now."""
        entries, settings = [], dict[str, dict[str, Any]]()
        for own in self._states:
            saved, groups = own.objects.get(name), own.parameters.get(name, [])
            if saved is None:
                continue
            names = parts.names_by_number(saved, groups)
            entries.append({names[number]: entry for number, entry in saved["state"].items() if number in names})
            for group, its_names in zip(saved["param_groups"], groups, strict=True):
                settings = dict.fromkeys(its_names, group) | settings
        known = [[parameter for parameter in group if parameter in settings] for group in live]
        numbers = {parameter: number for number, parameter in enumerate(x for group in known for x in group)}
        by_name = parts.merged(entries, self._endings)
        state = {numbers[x]: entry for x, entry in by_name.items() if x in numbers and not isinstance(entry, Clash)}
        return {"state": state, "param_groups": self._groups(name, known, settings, numbers)}, known

    def _groups(
        self, name: str, known: Groups, settings: dict[str, dict[str, Any]], numbers: dict[str, int]
    ) -> list[dict[str, Any]]:
        """Each has the settings that its first parameter had."""
        saved = self._states[0].objects[name]["param_groups"]
        found = []
        for number, group in enumerate(known):
            own = settings[group[0]] if group else saved[min(number, len(saved) - 1)]
            found.append(own | {"params": [numbers[parameter] for parameter in group]})
        return found

    def _manifest(self, state: SavedState) -> Manifest:
        """Without the traits that follow from where the model is cut. Its weights are still compared by name."""
        manifest = self._of_all[0].manifest
        modules = {name for part in self._of_all for name in part.manifest.modules}
        frozen = {
            name: {key: digest for key, digest in digests.items() if not self._is_for_others(name, key)}
            for name, digests in manifest.frozen.items()
        }

        def uncut(traits: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
            others = {name: own for name, own in traits.items() if name not in modules}
            return {name: {key: x for key, x in own.items() if TENSORS not in key} for name, own in others.items()}

        return dataclasses.replace(
            manifest,
            modules=dict.fromkeys(state.modules, ModuleEntry(None, {}, True)),
            frozen=frozen,
            experiment=uncut(manifest.experiment),
            settings=uncut(manifest.settings),
            layers={name: layers for name, layers in manifest.layers.items() if name not in modules},
        )

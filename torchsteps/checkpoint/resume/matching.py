"""A checkpoint, read and held against the live objects. Nothing here changes them."""

from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from ...engine.context.context import running
from ...engine.pieces import attached_state
from ...engine.pieces.inventory import Inventory
from ...storage.saved_devices import Devices, SavedDevices
from ...support.tensors import is_sharded
from .. import module_structure, saved_weights
from ..between_runs import Memory
from ..parameter_names import Groups, ParameterNames
from ..traits import experiment
from . import optimizer_state
from .this_rank import RankView


class Fitting:
    """How the saved state fits.

    Attributes:
        is_ahead: Whether what the run has done to the live objects since the checkpoint is to be undone.
        weights: The state of each module.
        forms: What to change about the modules before that is loaded.
        other_base: A line for each tensor that ``frozen=False`` has left out, and that is another here.
        held: The names of the modules, metrics and objects in the checkpoint.
        optional: The names of live things that it need not hold.
    """

    def __init__(self, view: RankView, inventory: Inventory, memory: Memory, is_ahead: bool) -> None:
        run, manifest, state = running.run, view.saved.manifest, view.state
        self.view = view
        self.saved = view.saved
        self.state = state
        self.inventory = inventory
        self._keeper = memory.keeper
        self.is_ahead = is_ahead
        self.devices = Devices(SavedDevices(**state.devices).home if state.devices else None, run.between_stages.device)
        self.held = {*manifest.modules, *state.objects, *state.metrics}
        self.optional = (
            inventory.incidental if manifest.has_all_modules else {*inventory.incidental, *inventory.modules}
        )
        self.forms = memory.first.forms.to_go_back(inventory, state.forms) if self.is_ahead else state.forms
        self.plan = memory.keeper.plan(state.attributes, inventory, self.devices, view.same_shares)
        self.weights: dict[str, dict[str, Any]] = {}
        self.other_base: list[str] = []
        self.module_misfits: dict[str, list[str]] = {}
        for name, module in inventory.modules.items():
            if name in manifest.modules:
                self._read_module(name, module, memory.frozen.copies if memory.frozen else {})
        self.newly_trained: list[str] = []
        self.optimizer_misfits = self._optimizer_misfits()

    def _read_module(self, name: str, module: nn.Module, copies: dict[str, Tensor]) -> None:
        is_for_later = any(map(is_sharded, module.parameters()))
        weights = saved_weights.stored(self.saved, self.saved.manifest, name, self.state.modules, is_for_later)
        weights = saved_weights.read_for(module, weights) | self.state.own_buffers.get(name, {})
        weights, other_base = saved_weights.completed(self.saved, name, module, weights, copies)
        own = self.forms.get(name, {})
        weights = {key: weights[key] for key in own if key in weights} | weights  # A file has them sorted.
        self.weights[name] = weights
        self.other_base += other_base
        buffers = module_structure.buffers_in(module, own) | self._new_buffers_in(module)
        self.module_misfits[name] = saved_weights.misfits(module, weights, buffers)
        self.module_misfits[name] += module_structure.misfits(module, own)

    def _new_buffers_in(self, module: nn.Module) -> set[str]:
        new = self.plan.new_buffers
        layers = module_structure.plain_layers(module) if new else []
        return {prefix + key for prefix, layer in layers for key in new.get(layer, ())}

    def _optimizer_misfits(self) -> dict[str, list[str]]:
        names = ParameterNames(self.inventory, self.inventory.tensors())
        found = {}
        for name, optimizer in self.inventory.optimizers.items():
            if saved := self.state.parameters.get(name):
                live = self._without_newly_trained(names.of(optimizer), saved)
                found[name] = optimizer_state.misfits(live, saved, names.tensors, self.is_ahead)
        return found

    def _without_newly_trained(self, live: Groups, saved: Groups) -> Groups:
        """The manifest may name parameters that an optimizer is free to gain."""
        new = set(self.saved.manifest.optional_parameters).difference(*saved)
        self.newly_trained += [name for group in live for name in group if name in new]
        return [[name for name in group if name not in new] for group in live]

    def fitting_weights(self) -> experiment.Traits:
        return {
            name: {key: experiment.trait_of(value) for key, value in saved.items() if isinstance(value, Tensor)}
            for name, saved in self.weights.items()
            if not self.module_misfits[name]
        }

    def unknown(self) -> list[str]:
        """What the checkpoint holds, and the pipe lacks."""
        known = {*self.inventory.modules, *self.inventory.objects, *self.state.metrics}
        return sorted(name for name in self.held - known if not self._keeper.is_ignored(name))

    def made_by_the_run(self) -> list[str]:
        """Those of them that the saved run did not have at its start."""
        manifest = self.saved.manifest
        described = {*manifest.modules, *manifest.settings} - manifest.experiment.keys()
        return [name for name in self.unknown() if name in described]

    def misfits(self, changed: Collection[str]) -> list[str]:
        """Where the saved state and the live objects do not fit, apart from the things that are known to differ."""
        found = dict(self.module_misfits)
        found |= {name: ["it is only in the checkpoint"] for name in self.made_by_the_run()}
        for name, piece in self.inventory.pieces.items():
            if name in self.state.pieces:
                new = self.plan.new_buffers.get(piece, ())
                own = {key: value for key, value in self.state.pieces[name].items() if key not in new}
                found[name] = attached_state.own_misfits(piece, own)
        if not changed and not any(found.values()):  # Otherwise these would only repeat the cause.
            found |= self.optimizer_misfits
        lines = [f"{name}: {line}" for name, own in found.items() if name not in changed for line in own]
        return self.view.misfits + lines + self.plan.misfits

    def reshaped(self) -> set[str]:
        """The parameters that have another shape than the saved ones."""
        found = set()
        for name, tensor in self.inventory.tensors().items():
            owner, _, key = name.rpartition(":")
            saved = (self.weights.get(owner) or self.state.pieces.get(owner, {})).get(key)
            if isinstance(tensor, nn.Parameter) and isinstance(saved, Tensor) and saved.shape != tensor.shape:
                found.add(name)
        return found

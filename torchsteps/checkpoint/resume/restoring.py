"""Putting a checkpoint's state back into a pipeline, once the resume is allowed."""

import functools
from typing import Any

from ...engine.context.context import running
from ...engine.pieces import attached_state
from ...engine.pieces.slot import role_of
from ...engine.protocols import EXTRA_STATE, KeepsWeights, Resumable, SavedPiece
from ...integrations import tensordict
from ...support import torch_private
from ...support.errors import warn
from ...support.modules import is_optimizer, state_of
from .. import modes_and_freezing, module_structure, other_weights, saved_weights, unsaveable
from ..between_runs import Memory
from ..module_files import module_state
from ..parameter_names import ParameterNames
from ..traits import layers, schedules
from ..traits.experiment import CLASS, TENSORS
from .edits import Edits
from .matching import Fitting
from .new_schedules import NewSchedules
from .optimizer_state import KnownLayout, OptimizerLoader, put_gradients
from .other_ranks import hand_over


class Restorer:
    """Loads whatever fits, and keeps the settings in which the script differs."""

    def __init__(self, fitting: Fitting, edits: Edits, memory: Memory, is_new_branch: bool, is_forced: bool) -> None:
        self._fitting = fitting
        self._inventory = fitting.inventory
        self._state = fitting.state
        self._manifest = fitting.saved.manifest
        self._edits = edits
        self._memory = memory
        self._is_new_branch = is_new_branch
        self._is_forced = is_forced

        self._reshaped = fitting.reshaped() | {f"{name}:{key}" for name, key in edits.changes}
        self._changed: dict[str, set[str]] = {name: {""} for name, lines in fitting.module_misfits.items() if lines}
        for name in fitting.reshaped():
            self._changed.setdefault(name.rpartition(":")[0], set())
        for name, key in edits.changes:
            self._changed.setdefault(name, set()).add(key)

    def restore(self, goes_back: bool) -> None:
        """``goes_back`` is true if ``Recover`` or ``seek`` takes objects back that have trained."""
        run, fitting, state = running.run, self._fitting, self._state
        changed_schedules = [name for name, keys in self._changed.items() if schedules.RATES in keys]
        new_schedules = NewSchedules(schedules.find(self._inventory), changed_schedules)
        fitting.plan.register_buffers()
        self._load_modules()
        self._load_optimizers()  # before the schedulers: one that is built again for a longer run reads them
        for name, item in self._inventory.objects.items():
            if self._can_load(name) and not is_optimizer(item) and name not in new_schedules.schedulers:
                self._load_object(name, item)
        self._memory.keeper.take_back(fitting.plan, fitting.held, fitting.saved.place, goes_back)
        self._load_pieces()
        self._memory.keeper.put(fitting.plan, fitting.held, fitting.saved.place)
        if state.draws:
            is_edited = bool(self._edits.all_lines()) or not fitting.view.same_mesh
            self._memory.keeper.put_draws(state.draws, fitting.saved.place, is_edited)
        if run.mesh.is_leader:
            self._warn_of_gaps()
        run.state.load_state_dict(fitting.saved.run_state(state.run))
        run.state.resumed_from = fitting.saved.place
        new_schedules.move_on(state.objects)
        for name in sorted(self._edits.restarted):
            stage: Any = self._inventory.pieces[name]
            type(stage).restart_pass(stage)
        self._memory.first.forms.note_loaded(state.forms)

    def _load_modules(self) -> None:
        fitting = self._fitting
        edited = layers.tensors_among(self._inventory, self._edits.other_settings)
        while fitting.weights:  # Each is freed as soon as it is loaded.
            name, saved = fitting.weights.popitem()
            module = self._inventory.modules[name]
            if edited:  # such as the weights of a loss's classes
                saved = saved | {key: live for key, live in module_state(module).items() if id(live) in edited}
            if name not in self._changed:
                module_structure.put(module, fitting.forms.get(name, {}), fitting.devices)
                saved_weights.resize_buffers(module, saved)
            saved_weights.put(module, saved)
        first = self._memory.first.switches if fitting.is_ahead else {}
        modes_and_freezing.put(self._inventory, first | self._state.switches)

    def _can_load(self, name: str) -> bool:
        return name in self._state.objects and self._changed.get(name, set()).isdisjoint((CLASS, ""))

    def _load_optimizers(self) -> None:
        fitting, manifest = self._fitting, self._manifest
        names = ParameterNames(self._inventory, self._inventory.tensors())  # Lazy modules have theirs only now.
        known = KnownLayout(bool(self._state.devices) and fitting.devices.are_alike, manifest.has_strides)
        for name, optimizer in self._inventory.optimizers.items():
            if not self._can_load(name):
                continue
            state = unsaveable.filled(self._state.objects[name], functools.partial(state_of, optimizer))
            loader = OptimizerLoader(optimizer, names, self._state.parameters[name], self._changed.get(name, ()))
            if fitting.is_ahead:
                loader.take_back_groups(state)
            loader.arrange_groups()
            if manifest.step:
                setattr(optimizer, torch_private.STEPPED, True)
            loader.load(state, self._reshaped, manifest.experiment.get(name, {}), known)
            gradients = self._state.gradients.get(name, {}) if self._gradients_fit() else {}
            if gradients or fitting.is_ahead:
                put_gradients(optimizer, gradients)

    def _gradients_fit(self) -> bool:
        """Saved gradients fit new rates and the like, but no other parameters, data or mesh."""
        if not self._fitting.view.same_mesh:
            return False
        if any(self._fitting.optimizer_misfits.values()) or not self._changed.keys() <= self._inventory.objects.keys():
            return False
        return not any(not key or TENSORS in key for keys in self._changed.values() for key in keys)

    def _load_object(self, name: str, item: Any) -> None:
        state = unsaveable.filled(self._state.objects[name], item.state_dict)
        kept = set(self._changed.get(name, ()))
        has_new_rates = schedules.RATES in kept or any(key.split()[:1] == ["lr"] for _, key in self._edits.changes)
        if has_new_rates:
            kept |= {"base_lrs", "original"}
        if kept and isinstance(state, dict):
            current = item.state_dict()
            state = state | {key: current[key] for key in kept if key in current}
            if has_new_rates and "original" in state:
                state["total"] = None  # A planned scheduler is then built again, and moved on to its step.
        tensordict.load_state(item, state)

    def _load_pieces(self) -> None:
        fitting, run = self._fitting, running.run
        for name in self._edits.not_loaded:
            self._state.pieces.pop(name, None)
            self._state.metrics.pop(name, None)
        for name, piece in self._inventory.pieces.items():
            # An accumulator holds what one rank of the old number had seen.
            if name in self._state.pieces and (fitting.view.same_shares or not role_of(piece).accumulates):
                with run.at(run.place_of(piece)):
                    self._load_piece(name, piece)
        if fitting.view.same_shares:
            for name, module in self._inventory.metrics.items():
                attached_state.load_metric_states(module, self._state.metrics.get(name, {}))
        elif run.mesh.data.rank == 0:
            hand_over(self._inventory, fitting.saved, self._state)

    def _load_piece(self, name: str, piece: Any) -> None:
        state = dict(self._state.pieces[name])
        if isinstance(piece, KeepsWeights):
            state[EXTRA_STATE] = type(piece).with_weights(piece, state[EXTRA_STATE], self._weights_kept_by(name))
        if self._manifest.has_strides and not self._changed:
            module_structure.put_own_buffers(piece, state)
        if isinstance(piece, Resumable):
            saved = SavedPiece(
                state=state.pop(EXTRA_STATE),
                settings=self._manifest.experiment.get(name, {}),
                ranks=self._manifest.mesh_or_copies().data_ranks,
                changed=frozenset(self._changed.get(name, ())),
                batch_sizes=self._edits.batch_sizes.get(name),
                gradients_fit=self._gradients_fit(),
                has_other_modules=self._fitting.view.is_regrouped,
                is_new_branch=self._is_new_branch,
                is_forced=self._is_forced,
            )
            type(piece).adapt(piece, saved)
        attached_state.load_own_state(piece, state, running.run.loop.device)

    def _weights_kept_by(self, name: str) -> dict[str, Any]:
        found = {}
        for label, weights in self._state.kept_weights.items():
            owner, _, kind = label.rpartition("#")
            if owner == name:
                found[kind] = other_weights.for_this_rank(weights)
        return found

    def _warn_of_gaps(self) -> None:
        fitting, inventory, place = self._fitting, self._inventory, self._fitting.saved.place
        expected = {*self._changed, *self._edits.added, *self._edits.not_loaded, *fitting.made_by_the_run()}
        for name in inventory.pieces:
            if name not in self._state.pieces and name not in expected:
                warn(f"{place} holds no state for {name}, which starts anew.")
        for name in sorted(fitting.optional - inventory.incidental - fitting.held - expected):
            warn(f"{place} holds no state for {name}. It starts anew, but for parameters that an Optimize has saved.")
        if unknown := [name for name in fitting.unknown() if name not in expected]:
            warn(
                f"{place} holds state for {', '.join(unknown)}, which this pipe lacks. If the run has made that as it "
                "went, make it before run(), or the resume is not exact."
            )
        if fitting.newly_trained:
            warn(f"The run in {place} has not trained its loss function's parameters. From here on it does.")

"""Copying a run's state to host memory, which is all that training waits for."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..engine.context.context import running
from ..engine.context.place import Level
from ..engine.pieces import attached_state
from ..engine.pieces.inventory import Inventory
from ..engine.pieces.slot import slot_of
from ..engine.pieces.updater import Updater, trained_by
from ..state import codec
from ..state.find_modules import members
from ..storage import saved_devices
from ..storage.journal import Journal
from ..storage.manifest import Manifest
from ..support import secrets
from ..support.modules import is_optimizer, parameters_of
from ..support.tensors import is_dense, is_sharded, local
from . import modes_and_freezing
from .attributes.save_changes import Unsaved
from .between_runs import Memory
from .host_buffers import HostBuffers
from .module_files import ModuleFiles, module_state
from .parameter_names import ParameterNames
from .saved_state import SavedState
from .saved_weights import add_shard
from .stage_names import stages_in

_MOST_VALUES = 4096  # A longer history goes to the journal, as saving all of it each time would slow the run down.
_OWN_PARTS_OF_THE_RUN = ("random", "done")  # on each rank


@dataclass
class Staged:
    """What one rank has to write."""

    manifest: Manifest = field(default_factory=Manifest)
    state: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, dict[str, Tensor]] = field(default_factory=dict)  # by file
    blocks: dict[str, Tensor] = field(default_factory=dict)  # of the history; they never change
    journal: tuple[list[int], list[Tensor]] | None = None  # the values that are new to it
    losses: list[Unsaved] = field(default_factory=list)  # what this rank cannot save
    shards: dict[str, Tensor] = field(default_factory=dict)  # not copied: torch.distributed.checkpoint does that
    finite: list[Tensor] = field(default_factory=list)  # these must be finite
    not_nan: list[Tensor] = field(default_factory=list)  # buffers, which may hold infinite masks and bounds


class Staging:
    """The making of one ``Staged``."""

    def __init__(self, memory: Memory, buffers: HostBuffers) -> None:
        self._memory = memory
        self._buffers = buffers
        self._is_first_rank = running.run.mesh.is_leader
        self._staged = Staged()
        self._state = SavedState()
        self._changed_entries: list[str] = []  # of state_dicts; they cannot be saved

        self._inventory = memory.keeper.inventory()
        self._state.attributes, self._left_out, self._staged.losses, self._draws = memory.keeper.take(self._inventory)
        self._tensors = self._inventory.tensors()
        self._switches = modes_and_freezing.describe(self._inventory)  # also of modules whose weights are left out
        self._inventory.leave_out(self._left_out)
        self._is_sharded = any(map(is_sharded, self._tensors.values()))

    def take(self, journal: Journal) -> Staged:
        run = running.run
        try:
            self._take_run(journal)
            self._take_own_parts()
            if run.training_optimizers:  # Their weights are about to change.
                self._buffers.forget()
            with run.evaluation_weights():
                self._take_shared_parts()
            self._note_devices()
        finally:
            self._buffers.done()
        self._memory.best.stage(self._state, self._staged.shards)
        if self._is_first_rank:
            self._take_structure()
            self._fill_manifest()
        self._note_changed_entries()
        self._staged.state = self._state.stored()
        return self._staged

    def _own(self, state: Any) -> Any:
        """Encode what each rank writes for itself."""
        return codec.encode(state, "The state", self._buffers.copy)

    def _shared_tensor(self, tensor: Tensor) -> Any:
        """Rank 0 writes it, unless it is sharded."""
        if is_sharded(tensor):
            return add_shard(self._staged.shards, tensor.detach())
        return self._buffers.copy(tensor) if self._is_first_rank else None

    def _saveable(self, name: str, state: Any) -> Any:
        return self._memory.first.unsaveable.leave_out(name, state, self._changed_entries)

    def _take_run(self, journal: Journal) -> None:
        running.run.note_random()
        state = running.run.state
        is_long = sum(state.history.counts()) > _MOST_VALUES
        saved = state.state_dict(with_values=self._is_first_rank and not is_long)
        if not self._is_first_rank:
            self._state.run = self._own({name: saved[name] for name in _OWN_PARTS_OF_THE_RUN})
            return
        if is_long:
            self._staged.journal = state.history.since(journal.counts)
            journal.counts = state.history.counts()
        self._staged.blocks = saved["history"].pop("blocks")
        self._state.run = self._own(saved)

    def _take_own_parts(self) -> None:
        inventory, state = self._inventory, self._state
        pieces = inventory.pieces
        if not self._is_first_rank and not self._is_sharded:
            # The ops after Epoch see the same records on every rank. A buffer or an environment is each rank's own.
            alike = {id(place.piece) for place in running.run.places if place.scope.level is Level.RECORD}
            pieces = {name: piece for name, piece in pieces.items() if id(piece) not in alike}
            objects = {name: item for name, item in inventory.objects.items() if not _is_alike_on_ranks(item)}
            state.objects = self._own({name: self._saveable(name, x.state_dict()) for name, x in objects.items()})
        state.pieces = self._own({name: attached_state.own_state(piece) for name, piece in pieces.items()})
        state.metrics = self._own({name: attached_state.metric_states(x) for name, x in inventory.metrics.items()})
        state.imports = self._own(self._memory.keeper.late_imports())
        state.draws = self._own(self._draws)
        state.gradients = self._own(_waiting_gradients(inventory))

    def _take_shared_parts(self) -> None:
        inventory, memory, staged = self._inventory, self._memory, self._staged
        objects = {name: self._saveable(name, item.state_dict()) for name, item in inventory.objects.items()}
        objects = codec.encode(objects, "The state", self._shared_tensor)
        frozen = memory.frozen.unchanged(inventory) if memory.frozen and self._is_first_rank else None
        files = ModuleFiles(self._shared_tensor, frozen)
        for name, module in inventory.modules.items():
            files.add(name, self._saveable(name, module_state(module)))
        self._note_what_must_be_finite(files.tensors)
        if self._is_first_rank:
            self._state.objects = objects
            self._state.modules = files.rest
            staged.weights = files.weights
            staged.manifest.modules = files.entries
            staged.manifest.frozen = files.digests

    def _note_what_must_be_finite(self, stored: list[tuple[Tensor, Any]]) -> None:
        """``stored`` has each tensor of the modules, and what is written for it."""
        staged = self._staged
        excused = {id(self._tensors[name]) for name in self._memory.first.never_finite & self._tensors.keys()}
        for tensor, written in stored:
            checked = staged.finite if isinstance(tensor, nn.Parameter) else staged.not_nan
            if id(tensor) not in excused:
                checked += _to_check(tensor, written)
        if running.run.may_go_back:  # It must not go back to an optimizer that is ruined.
            for tensor in _optimizer_tensors(self._inventory, excused):
                staged.finite += _to_check(tensor, None if is_sharded(tensor) else self._shared_tensor(tensor))

    def _note_devices(self) -> None:
        home, origins = running.run.between_stages.device, self._buffers.origins
        if home.type != "cpu" or origins:
            parts = {"pieces": self._state.pieces, "objects": self._state.objects}
            places = {name: saved_devices.places(part, origins) for name, part in parts.items()}
            self._state.devices = saved_devices.SavedDevices(str(home), places)._asdict()

    def _take_structure(self) -> None:
        inventory, state, first = self._inventory, self._state, self._memory.first
        names = ParameterNames(inventory, self._tensors)
        state.parameters = {name: names.of(optimizer) for name, optimizer in inventory.optimizers.items()}
        state.switches = modes_and_freezing.changed(first.switches, self._switches)
        state.forms = first.forms.changes(inventory)
        state.progress = codec.encode({loop.stage: loop.progress.state_dict() for loop in running.run.loops})

    def _fill_manifest(self) -> None:
        run, manifest, inventory = running.run, self._staged.manifest, self._inventory
        manifest.run_id = run.state.run_id
        manifest.ranks = run.mesh.world.size
        manifest.epoch = run.state.epoch
        manifest.step = run.state.step
        manifest.turn = run.turn if run.may_go_back else None
        manifest.metrics = {name: x if math.isfinite(x) else str(x) for name, x in run.state.history.last().items()}
        manifest.stop_reason = run.stops.reason and secrets.masked(run.stops.reason)
        manifest.finished = run.stops.finished
        manifest.parent = self._memory.parent
        manifest.added_stages = list(slot_of(run.root).late)
        manifest.other_weights = [part for part in ("best_weights", "witness") if getattr(self._state, part)]
        for stage in stages_in(inventory):
            found = {path: inventory.name_of(member) for path, member in members(stage.piece.module)}
            manifest.stages[stage.loop.stage] = {path: name for path, name in found.items() if name}
        self._memory.traits.write_into(manifest, inventory, self._left_out)

    def _note_changed_entries(self) -> None:
        cure = "Keep it in tensors, arrays, numbers, strings, and lists or dicts of those"
        for name in self._changed_entries:
            if not self._memory.keeper.is_ignored(name):
                self._staged.losses.append(
                    Unsaved(name, "is in a state_dict, and cannot be saved without pickle", cure)
                )


def _is_alike_on_ranks(item: Any) -> bool:
    return is_optimizer(item) or hasattr(item, "optimizer")


def _to_check(tensor: Tensor, written: Any) -> list[Tensor]:
    if is_sharded(tensor):
        return [local(tensor.detach()).sum(dtype=torch.float32).cpu()]
    return [written] if isinstance(written, Tensor) else []


def _optimizer_tensors(inventory: Inventory, excused: set[int]) -> list[Tensor]:
    """Those in the state of each parameter, but for the parameters with these ids."""
    values: list[Any] = []
    for optimizer in inventory.optimizers.values():
        for parameter, state in getattr(optimizer, "state", {}).items():
            if id(parameter) not in excused and isinstance(state, dict):
                values += state.values()
    return [value for value in values if isinstance(value, Tensor) and is_dense(value)]


def _waiting_gradients(inventory: Inventory) -> dict[str, dict[int, Tensor]]:
    """Those of the optimizers that no ``Optimize`` has. Between batches, they may wait on their parameters."""
    updaters = [place.piece for place in running.run.places if isinstance(place.piece, Updater)]
    ours = {id(tensor) for updater in updaters for tensor in trained_by(updater)}
    found = {}
    for name, optimizer in inventory.optimizers.items():
        parameters = parameters_of([optimizer])
        gradients = {number: local(p.grad) for number, p in enumerate(parameters) if p.grad is not None}
        if gradients and ours.isdisjoint(map(id, parameters)):
            found[name] = gradients
    return found

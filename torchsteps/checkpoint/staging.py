"""Copying a run's state to host memory, so that training can go on while it is written."""

import dataclasses
import functools
import math
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from ..engine.context.context import running
from ..engine.context.place import Level
from ..engine.pieces import attached_state
from ..engine.pieces.inventory import Inventory
from ..engine.pieces.slot import slot_of
from ..engine.pieces.updater import Updater, trained_by
from ..engine.protocols import EXTRA_STATE, KeepsWeights
from ..ranks.group import Ranks
from ..state import codec
from ..state.find_modules import members
from ..storage import saved_devices
from ..storage.journal import Journal
from ..storage.manifest import Manifest
from ..storage.shard_writing import Chunk
from ..support import secrets
from ..support.modules import is_optimizer, is_redundancy_free, parameters_of, state_of
from ..support.tensors import is_dense, is_sharded, local
from . import modes_and_freezing, other_weights, own_optimizers, parts
from .attributes.save_changes import Unsaved
from .between_runs import Memory
from .host_buffers import HostBuffers
from .module_files import ModuleFiles, module_state
from .parameter_names import ParameterNames
from .saved_state import SavedState
from .spread import ShardStager, Spread
from .stage_names import stages_in
from .unloaded_modules import derived_buffers

OTHER_WEIGHTS = ("best_weights", "witness")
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
    part: dict[str, Any] = field(default_factory=dict)  # the modules and optimizers in which it differs from rank 0
    chunks: dict[str, Chunk] | None = None  # None if the checkpoint has no shards
    other_weights: list[str] = field(default_factory=list)  # which of those kinds it has
    finite: list[Tensor] = field(default_factory=list)  # these must be finite
    not_nan: list[Tensor] = field(default_factory=list)  # buffers, which may hold infinite masks and bounds

    @property
    def has_live_chunks(self) -> bool:
        return any(chunk.is_live for chunk in (self.chunks or {}).values())


class Staging:
    """The making of one ``Staged``. ``ranks`` are all ranks, or None if this one must not wait for the others."""

    def __init__(self, memory: Memory, buffers: HostBuffers, ranks: Ranks | None) -> None:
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
        self._spread = Spread(self._inventory, self._tensors)
        are_switched = bool(running.run.training_optimizers)  # Their tensors are as they are saved only in take().
        self._shards = ShardStager(self._spread, buffers, may_lend=ranks is not None and not are_switched)
        rank, describers = running.run.mesh.world.rank, self._spread.describers()
        self._describes = self._is_first_rank or rank in describers
        self._part = self._state if self._is_first_rank else SavedState()  # It gets the modules and optimizers.
        self._names = ParameterNames(self._inventory, self._tensors)
        self._own_optimizers = own_optimizers.find(self._inventory, self._names, self._spread.own, ranks)
        self._is_in_window = any(loop.is_in_window for loop in running.run.loops)

    def take(self, journal: Journal) -> Staged:
        run, staged = running.run, self._staged
        try:
            run.note_random()
            self._take_own_parts()
            if run.training_optimizers:  # Their weights are about to change.
                self._buffers.forget()
            with run.evaluation_weights():
                self._take_objects()
                self._take_modules()
            self._read_history()
            self._take_run(journal)
            self._note_devices()
        finally:
            self._buffers.done()
        self._memory.best.stage(self._part, self._shards)
        staged.other_weights = [kind for kind in OTHER_WEIGHTS if getattr(self._part, kind)]
        if self._describes:
            self._take_structure()
            self._fill_manifest()
        self._note_changed_entries()
        staged.state = self._state.stored()
        if self._describes and not self._is_first_rank:
            staged.part = self._stored_part()
        if self._spread.is_model_spread or self._spread.optimizers_differ:
            staged.chunks = self._shards.chunks
        return staged

    def _stored_part(self) -> dict[str, Any]:
        part = self._part
        if not self._spread.modules_differ:
            return SavedState(objects=part.objects, parameters=part.parameters, devices=part.devices).stored()
        return dataclasses.replace(part, manifest=self._staged.manifest.to_json()).stored()

    def _own(self, state: Any) -> Any:
        """Encode what each rank writes for itself."""
        return codec.encode(state, "The state", self._own_tensor)

    def _own_tensor(self, tensor: Tensor) -> Any:
        if not (is_sharded(tensor) and self._spread.is_model_spread):
            return self._buffers.copy(tensor)
        # Copies of a model that have other batches may have other values in it.
        return self._shards.add(f"state of the mesh of rank {int(tensor.device_mesh.mesh.min())}", tensor)  # type: ignore[attr-defined]

    def _weight(self, name: str, tensor: Tensor) -> Any:
        """Rank 0 writes it, unless it is spread."""
        if self._shards.takes(tensor, self._spread.modules_differ):
            return self._shards.add(name, tensor, is_weight=True)
        return self._buffers.copy(tensor) if self._is_first_rank or self._spread.modules_differ else None

    def _of_an_optimizer(self, name: str, parameter: Tensor | None, tensor: Tensor) -> Any:
        """The same. ``parameter`` is the one that it belongs to, if that is known."""
        if self._shards.takes(tensor, self._spread.optimizers_differ and parameter is not None):
            return self._shards.add(name, tensor, owner=parameter)
        return self._buffers.copy(tensor) if self._describes else None

    def _saveable(self, name: str, state: Any) -> Any:
        return self._memory.first.unsaveable.leave_out(name, state, self._changed_entries)

    def _read_history(self) -> None:
        """Its latest numbers come from their device with all else, so this is the one wait of a save."""
        history, buffers = running.run.state.history, self._buffers
        for tensor in history.on_devices():
            buffers.copy(tensor)
        buffers.wait()
        history.read_from(buffers.copy)

    def _take_run(self, journal: Journal) -> None:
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
        if not self._is_first_rank and not self._spread.is_model_spread:
            # The ops after Epoch see the same records on every rank.
            alike = {id(place.piece) for place in running.run.places if place.scope.level is Level.RECORD}
            pieces = {name: piece for name, piece in pieces.items() if id(piece) not in alike}
        state.pieces = self._own({name: self._state_of_piece(name, piece) for name, piece in pieces.items()})
        state.metrics = self._own({name: attached_state.metric_states(x) for name, x in inventory.metrics.items()})
        state.imports = self._own(self._memory.keeper.late_imports())
        state.draws = self._own(self._draws)
        state.gradients = self._own(_waiting_gradients(inventory))
        if not self._is_first_rank and (self._spread.own or self._is_in_window):
            state.own_buffers = self._own({name: self._own_buffers(x) for name, x in inventory.modules.items()})

    def _state_of_piece(self, name: str, piece: Any) -> dict[str, Any]:
        """Copies of a model that is spread go among the shards, so that another mesh can have them."""
        state = attached_state.own_state(piece)
        if self._spread.is_model_spread and isinstance(piece, KeepsWeights):
            state[EXTRA_STATE], sets = type(piece).without_weights(piece, state[EXTRA_STATE])
            for kind, weights in sets.items():
                label = f"{name}#{kind}"
                self._part.kept_weights[label] = other_weights.stage(weights, label, self._shards) if weights else {}
        return state

    def _own_buffers(self, module: nn.Module) -> dict[str, Tensor]:
        """The others are made equal after each update."""
        buffers = {id(buffer) for buffer in module.buffers() if not is_sharded(buffer)}
        own = buffers if self._is_in_window else buffers & self._spread.own
        return {key: value for key, value in module_state(module).items() if id(value) in own} if own else {}

    def _take_objects(self) -> None:
        """A buffer or an environment is each rank's own."""
        for name, item in self._inventory.objects.items():
            state = self._saveable(name, state_of(item))
            if name in self._own_optimizers or not _is_alike_on_ranks(item):
                self._state.objects |= self._own({name: state})
            elif self._describes or self._spread.is_model_spread:
                self._part.objects[name] = self._encoded_optimizer(name, item, state)

    def _encoded_optimizer(self, name: str, item: Any, state: Any) -> Any:
        where = f"The state[{name!r}]"
        if not (is_optimizer(item) and parts.has_state_by_parameter(state) and self._spread.saved_mesh()):
            return codec.encode(state, where, functools.partial(self._of_an_optimizer, name, None))
        rest = codec.encode(state | {"state": {}}, where, functools.partial(self._of_an_optimizer, name, None))
        names = parts.names_by_number(state, self._names.of(item))
        parameters = dict(zip(names, parameters_of([item]), strict=False))
        for number, entry in state["state"].items():
            stage = functools.partial(
                self._of_an_optimizer, f"{name}:{names.get(number, number)}", parameters.get(number)
            )
            rest["state"][number] = codec.encode(entry, where, stage)
        return rest

    def _take_modules(self) -> None:
        inventory, memory, staged = self._inventory, self._memory, self._staged
        frozen = memory.frozen.unchanged(inventory) if memory.frozen and self._is_first_rank else None
        files = ModuleFiles(self._weight, frozen)
        for name, module in inventory.modules.items():
            files.add(name, self._saveable(name, module_state(module)))
        self._note_what_must_be_finite(files.tensors)
        if not (self._is_first_rank or (self._describes and self._spread.modules_differ)):
            return
        self._part.modules = files.rest
        staged.weights = files.weights
        staged.manifest.modules = files.entries
        staged.manifest.frozen = files.digests
        derived = {name: derived_buffers(module) for name, module in inventory.modules.items()}
        self._part.derived_buffers = self._own({name: buffers for name, buffers in derived.items() if buffers})
        self._part.descriptions = memory.first.descriptions

    def _note_what_must_be_finite(self, stored: list[tuple[Tensor, Any]]) -> None:
        """``stored`` has each tensor of the modules, and what is written for it."""
        staged = self._staged
        excused = {id(self._tensors[name]) for name in self._memory.first.never_finite & self._tensors.keys()}
        for tensor, written in stored:
            checked = staged.finite if isinstance(tensor, nn.Parameter) else staged.not_nan
            values = written if isinstance(written, Tensor) else self._shards.values_of(tensor)
            if id(tensor) not in excused and values is not None:
                checked.append(values)
        if running.run.may_go_back:  # It must not go back to an optimizer that is ruined.
            for tensor in _optimizer_tensors(self._inventory, excused):
                if (values := self._shards.values_of(tensor)) is not None:
                    staged.finite.append(values)
                elif self._describes or is_sharded(tensor) or self._own_optimizers:
                    staged.finite.append(self._buffers.copy(tensor))  # That is the copy which is written.

    def _note_devices(self) -> None:
        home, origins = running.run.between_stages.device, self._buffers.origins
        if home.type == "cpu" and not origins:
            return
        for state in (self._state, self._part):
            sections = {"pieces": state.pieces, "objects": state.objects}
            places = {name: saved_devices.places(section, origins) for name, section in sections.items()}
            state.devices = saved_devices.SavedDevices(str(home), places)._asdict()

    def _take_structure(self) -> None:
        inventory, state, first = self._inventory, self._part, self._memory.first
        state.parameters = {name: self._names.of(optimizer) for name, optimizer in inventory.optimizers.items()}
        state.switches = modes_and_freezing.changed(first.switches, self._switches)
        state.forms = first.forms.changes(inventory)
        state.progress = codec.encode({loop.stage: loop.progress.state_dict() for loop in running.run.loops})

    def _fill_manifest(self) -> None:
        run, manifest, inventory = running.run, self._staged.manifest, self._inventory
        manifest.run_id = run.state.run_id
        manifest.ranks = run.mesh.world.size
        manifest.mesh = self._spread.saved_mesh()
        manifest.own_optimizers = self._own_optimizers
        manifest.epoch = run.state.epoch
        manifest.step = run.state.step
        manifest.turn = run.turn if run.may_go_back else None
        manifest.metrics = {name: x if math.isfinite(x) else str(x) for name, x in run.state.history.last().items()}
        manifest.stop_reason = run.stops.reason and secrets.masked(run.stops.reason)
        manifest.finished = run.stops.finished
        manifest.parent = self._memory.parent
        manifest.added_stages = list(slot_of(run.root).late)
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


def _optimizer_tensors(inventory: Inventory, excused: set[int]) -> list[Tensor]:
    """Those in the state of each parameter, but for the parameters with these ids."""
    values: list[Any] = []
    for optimizer in inventory.optimizers.values():
        holder = optimizer.optim if is_redundancy_free(optimizer) else optimizer
        for parameter, state in getattr(holder, "state", {}).items():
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

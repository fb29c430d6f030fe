"""How a script differs from the saved run, and which of that leaves its training as it was."""

from dataclasses import dataclass, field
from typing import Any

from ...engine.context.context import running
from ...engine.context.stops import Stops
from ...engine.pieces.inventory import Inventory
from ...engine.protocols import EXTRA_STATE, Resumable, SavedPiece
from ...results.run_state import RunState
from ...storage import store
from ...storage.manifest import Manifest
from ..saved_state import SavedState
from ..stage_names import NamedStage, stages_in
from ..traits import layers
from ..traits.experiment import BATCH_SIZE, CLASS, LENGTHS, Changes


@dataclass
class Edits:
    """What rank 0 has found. ``lines`` gives what makes another experiment, and the rest is harmless."""

    changes: Changes = field(default_factory=dict)  # the script's settings that a load must keep
    other_layers: Changes = field(default_factory=dict)  # these do not affect what is loaded
    other_settings: Changes = field(default_factory=dict)  # of layers; they win while there is training left
    other_values: list[str] = field(default_factory=list)  # first values of attributes, on any rank
    other_data: list[str] = field(default_factory=list)  # the indices and tensors of stages
    added: set[str] = field(default_factory=set)  # the things of new stages
    accepted: set[str] = field(default_factory=set)  # pieces with other settings that they have accepted
    batch_sizes: dict[str, tuple[int, int]] = field(default_factory=dict)  # of those that train with another one
    restarted: set[str] = field(default_factory=set)  # validations that cut their data in another way
    not_loaded: set[str] = field(default_factory=set)  # accumulators whose saved result is of another kind
    remeasured: set[str] = field(default_factory=set)  # names and prefixes whose values now mean something else

    def lines(self) -> list[str]:
        return [*self.changes.values(), *self.other_layers.values(), *self.other_values, *self.other_data]

    def all_lines(self) -> list[str]:
        return list(dict.fromkeys([*self.lines(), *self.other_settings.values()]))

    def unfit_for_a_branch(self, inventory: Inventory) -> list[str]:
        """The lines of those that are more than new settings."""
        found = [line for (name, key), line in self.changes.items() if name in inventory.modules or not key]
        return found + [x for (name, key), x in self.other_layers.items() if name in inventory.modules and key == CLASS]


def added_stages(manifest: Manifest) -> list[str]:
    """Those that the saved run lacks, and that train nothing."""
    return [x.prefix for x in running.run.loops if x.prefix and not x.trains and x.stage not in manifest.stages]


class EditSorter:
    """Takes what is harmless out of the changes, and notes what follows from the others."""

    def __init__(self, edits: Edits, inventory: Inventory, saved: store.Saved, state: SavedState) -> None:
        self._edits = edits
        self._inventory = inventory
        self._saved = saved
        self._manifest = saved.manifest
        self._data_ranks = saved.manifest.mesh_or_copies().data_ranks
        self._state = state

    def sort(self) -> None:
        self._allow_new_stages()
        for stage in stages_in(self._inventory):
            if self._is_saved(stage.name):
                self._ask_pieces(stage)
            if not self._changed(stage.name).isdisjoint(LENGTHS):
                self._edits.remeasured.add(stage.loop.prefix)
        self._note_other_measures()
        self._let_settings_win()

    def _allow_new_stages(self) -> None:
        inventory = self._inventory
        prefixes = tuple(f"{stage}/" for stage in added_stages(self._manifest))
        for name in (*inventory.pieces, *inventory.comparable, *inventory.modules, *inventory.objects):
            if name.startswith(prefixes) and name not in self._manifest.experiment and name not in self._state.pieces:
                self._edits.added.add(name)
                self._edits.changes.pop((name, ""), None)

    def _is_saved(self, name: str) -> bool:
        return name in self._manifest.experiment and name in self._state.pieces

    def _changed(self, name: str) -> frozenset[str]:
        return frozenset(key for thing, key in self._edits.changes if thing == name)

    def _ask_pieces(self, stage: NamedStage) -> None:
        sizes = self._batch_sizes(stage)
        if sizes is not None:  # The settings lack it if the data has no length.
            old, new = sizes
            self._edits.changes[stage.name, BATCH_SIZE] = f"{stage.name}: {BATCH_SIZE} was {old}, and is now {new}"
        if not stage.loop.trains:
            self._ask_validation(stage, sizes)
        elif sizes is not None:
            self._ask_training(stage, sizes)

    def _batch_sizes(self, stage: NamedStage) -> tuple[int, int] | None:
        """The old and the new one, if they differ."""
        old = type(stage.piece).batch_size_in(stage.piece, self._state.pieces[stage.name][EXTRA_STATE])
        new = getattr(stage.piece.data, "batch_size", None)
        if type(old) is int and type(new) is int and old != new and self._data_ranks == running.run.mesh.data.size:
            return old, new
        return None

    def _accepted_by(self, name: str, piece: Any, sizes: tuple[int, int] | None) -> set[str]:
        if not self._is_saved(name):
            return set()
        state, settings = self._state.pieces[name][EXTRA_STATE], self._manifest.experiment[name]
        saved = SavedPiece(state, settings, self._data_ranks, self._changed(name), sizes)
        return set(type(piece).accepts(piece, saved))

    def _accept(self, name: str, settings: set[str]) -> None:
        self._edits.accepted.add(name)
        for key in settings:
            self._edits.changes.pop((name, key), None)

    def _ask_validation(self, stage: NamedStage, sizes: tuple[int, int] | None) -> None:
        if settings := self._accepted_by(stage.name, stage.piece, sizes):
            self._accept(stage.name, settings)
            self._edits.restarted.add(stage.name)
            if settings != {BATCH_SIZE} or stage.piece.batches or stage.piece.limit:  # It sees other samples.
                self._edits.remeasured.add(stage.loop.prefix)

    def _ask_training(self, stage: NamedStage, sizes: tuple[int, int]) -> None:
        """Another batch size needs a piece that makes up for it, and the consent of all."""
        answers = {}
        for place in running.run.places:
            if place.scope.loop is stage.loop and isinstance(place.piece, Resumable):
                name = str(self._inventory.name_of(place.piece))
                answers[name] = self._accepted_by(name, place.piece, sizes)
        if len(answers) > 1 and all(answers.values()):
            for name, settings in answers.items():
                self._accept(name, settings)
                self._edits.batch_sizes[name] = sizes

    def _note_other_measures(self) -> None:
        changed = {name for name, _ in self._edits.other_layers}
        for name, subject in layers.subjects(self._inventory).items():
            if name not in changed or subject.gives is None:
                continue
            self._edits.remeasured.add(subject.gives)
            if subject.piece is not None:
                names = map(self._inventory.name_of, (subject.piece, *subject.piece.children()))
                self._edits.not_loaded.update(filter(None, names))

    def _let_settings_win(self) -> None:
        """Such as a dropout rate. A run with no training left would hand the edited script the old results."""
        edits, subjects = self._edits, layers.subjects(self._inventory)
        for (name, key), line in edits.other_layers.items():
            if key != CLASS and subjects[name].piece is None:
                edits.other_settings[name, key] = line
        if edits.other_settings and not self._is_finished():
            for setting in edits.other_settings:
                del edits.other_layers[setting]

    def _is_finished(self) -> bool:
        """Whether the saved run has reached the end that this script gives it."""
        run, state = running.run, RunState()
        state.load_state_dict(self._saved.run_state(self._state.run))
        stops = Stops(state, run.mesh.world)
        stops.epochs = run.stops.epochs
        stops.steps = run.stops.steps
        stops.reopen_if_extended()
        return stops.finished or stops.out_of_steps

"""Choosing the checkpoint to resume from, and the order in which it is compared and loaded."""

import itertools
from contextlib import ExitStack
from typing import Any

from ...data import inspection
from ...engine.context.context import running
from ...engine.pieces.inventory import Inventory
from ...engine.pieces.slot import slot_of
from ...engine.protocols import EXTRA_STATE, GathersBatches, ReadsData
from ...ops.kept_weights import Weights
from ...storage import choosing, file_names, store
from ...support.errors import warn
from .. import best, modes_and_freezing, other_weights, saved_weights
from ..between_runs import Memory
from ..disk.run_folder import RunFolder
from ..first_state import FirstState
from ..traits import experiment, layers, schedules, twins
from ..traits.script import ScriptTraits
from . import branching, refusing
from .edits import Edits, EditSorter, added_stages
from .matching import Fitting
from .restoring import Restorer
from .this_rank import view_of


class Resumer:
    """Serves one ``run()``. ``settings`` is the ``Checkpoint``, for its arguments."""

    def __init__(self, settings: Any, memory: Memory, place: RunFolder, cleanup: ExitStack) -> None:
        self._settings = settings
        self._memory = memory
        self._cleanup = cleanup
        self._has_user_edits = False  # since an error ended the last run()
        self._best_weights: dict[str, Any] = {}
        self.place = place

    def resume(self) -> store.Saved | None:
        """Load the newest checkpoint, unless the pipeline is already there or further on. Returns it."""
        names = self._checkpoint_names()
        if not names:
            self._start()
            return None
        if self._is_at(names[0]):
            self.survey(None)
            return None
        place, start_from = self.place, self._settings.start_from
        saved, damaged = choosing.choose(place.store, running.run.mesh.world)
        assert saved is not None
        if start_from is not None:
            place.on_first_rank(lambda: branching.require_child(saved, start_from))
        self._load(saved, self.survey(saved))
        if damaged:
            place.set_aside(damaged, "damaged")
        self._memory.latest = names[0]
        return saved

    def take_best_weights(self) -> Weights:
        """For ``on_save``: those that gave the best value of the loaded checkpoint, where it has others."""
        stored, self._best_weights = self._best_weights, {}
        return other_weights.for_this_rank(stored) if stored else {}

    def _checkpoint_names(self) -> list[str]:
        """Those to resume from, the newest first."""
        memory, place = self._memory, self.place
        # After an error, the ranks may not all have begun the same save.
        names, memory.latest, memory.serial = running.run.mesh.world.first(
            (place.store.names(), memory.latest, memory.serial)
        )
        if names and not self._settings.resume and memory.latest is None:
            place.set_aside(names, "earlier-run")
            names = []
        memory.serial = max(memory.serial, *map(file_names.serial_of, names), place.last_serial)
        return names

    def _start(self) -> None:
        """In a folder with no checkpoint."""
        run, start_from = running.run, self._settings.start_from
        if self._settings.resume and not run.state.has_begun:
            run.state.run_id = run.mesh.world.first(self.place.store.unsaved_run()) or run.state.run_id
        if start_from is None or self._memory.latest is not None:
            self.survey(None)
            return
        with branching.pinned(start_from, self.place) as parent:
            self._load(parent, self.survey(parent), is_branch=True)

    def _is_at(self, newest: str) -> bool:
        """Whether the pipeline has the state of that checkpoint or a later one, and continues from what it has."""
        latest, run = self._memory.latest, running.run
        if latest is None or file_names.serial_of(latest) < file_names.serial_of(newest):
            return False
        data = (place.piece.data for place in run.places if isinstance(place.piece, ReadsData))
        return not run.state.failed_mid_batch or any(map(inspection.reads_once, data))

    def survey(self, saved: store.Saved | None, seeks: bool = False) -> Inventory:
        """Take note of how the script has made things, under the names that they have in ``saved``."""
        memory, run = self._memory, running.run
        if saved is not None and memory.latest is None:
            late = [*saved.manifest.added_stages, *added_stages(saved.manifest)]
            slot_of(run.root).late = tuple(dict.fromkeys(late))
        inventory = memory.keeper.begin(self._cleanup)
        self._has_user_edits = bool(memory.left_by_an_error) and memory.left_by_an_error != _arrangement(inventory)
        memory.left_by_an_error = None
        self._cleanup.callback(self._note_an_error, inventory)
        if memory.latest is None:
            memory.traits = ScriptTraits(inventory)
            memory.first = FirstState(inventory)
            memory.best.begin(inventory)
            if memory.frozen is not None:
                memory.frozen.begin(inventory)
        may_go_back = seeks or run.may_go_back
        if may_go_back:
            memory.first.forms.keep_layers(inventory)
        if memory.frozen is not None:
            memory.frozen.keep_copies(inventory, may_go_back)
        return inventory

    def _note_an_error(self, inventory: Inventory) -> None:
        """The next ``run()`` goes back, but must not undo what the user does before it, such as freezing a layer."""
        if running.run.error is not None:
            self._memory.left_by_an_error = _arrangement(inventory)

    def go_back(self, saved: store.Saved) -> None:
        """Load a checkpoint into objects that may be further on."""
        self._load(saved, self._memory.keeper.inventory(), goes_back=running.run.state.has_begun)
        self._memory.latest = saved.name

    def _load(self, saved: store.Saved, inventory: Inventory, is_branch: bool = False, goes_back: bool = False) -> None:
        memory, run = self._memory, running.run
        refusing.require_same_run(saved, str(self.place.given), is_branch)
        view = view_of(saved, inventory)
        saved, state = view.saved, view.state
        if state.imports:
            inventory = memory.keeper.import_again(state.imports)
        inventory.take_in([*state.pieces, *saved.manifest.modules])
        is_ahead = goes_back or (run.state.has_begun and not self._has_user_edits)
        if is_ahead:
            memory.first.forms.put_layers_back(state.forms)
        fitting = Fitting(view, inventory, memory, is_ahead)
        is_first_load = memory.latest is None
        # The manifest describes the first rank of a part, and another rank's own data may well have another length.
        ranks = run.mesh.alike
        edits = ranks.first(self._compare(fitting) if is_first_load and ranks.rank == 0 else Edits())
        self._allow(fitting, edits, is_branch)
        other_seed = run.mesh.world.first(self._other_seed(fitting) if is_first_load else None)
        run_id = run.state.run_id

        is_new_branch = is_branch and (bool(edits.all_lines()) or other_seed is not None)
        Restorer(fitting, edits, memory, is_new_branch, is_forced=self._settings.resume == "force").restore(goes_back)
        memory.parent = saved.manifest.parent
        if is_first_load:
            self._take_over_traits(fitting, edits)
        if is_branch:
            self._branch(saved, run_id, edits.all_lines(), other_seed)
        elif other_seed is not None and run.mesh.is_leader:
            warn(
                f"The run in {self.place.given} began with the seed {saved.manifest.seed}, and this script has "
                f"{other_seed}. The resume goes on with the saved run's weights and random numbers. For a new run, "
                "use another folder."
            )
        self._best_weights = state.best_weights if memory.given.on_save else {}
        memory.best.resume(saved, state, self._settings.best, self._settings.mode)

    def _compare(self, fitting: Fitting) -> Edits:
        traits, manifest, inventory = self._memory.traits, fitting.saved.manifest, fitting.inventory
        edits = Edits()
        edits.changes = schedules.differences(
            manifest.schedules, traits.schedules, schedules.find(inventory), fitting.state.objects
        )
        edits.changes |= experiment.differences(
            manifest, traits.experiment, running.run.mesh.data.size, fitting.optional, fitting.fitting_weights()
        )
        edits.other_layers = layers.differences(manifest.layers, traits.layers)
        edits.other_data = traits.data.differences(manifest.data_contents, inventory)
        edits.remeasured.update(self._memory.best.other_data(fitting.saved, inventory))
        EditSorter(edits, inventory, fitting.saved, fitting.state).sort()
        edits.other_layers |= twins.differences(manifest.twins, traits.twins)
        return edits

    def _allow(self, fitting: Fitting, edits: Edits, is_branch: bool) -> None:
        """Raise on all ranks if the load is not allowed, and else warn of what differs."""
        saved, ranks = fitting.saved, running.run.mesh.world
        own_misfits = fitting.misfits({name for name, _ in edits.changes})
        shares, other_bases, values = zip(
            *ranks.gather((own_misfits, fitting.other_base, fitting.plan.edits)), strict=True
        )
        misfits = [line for share in shares for line in share]
        if not misfits:  # Another structure has other attributes too, and is the cause to name.
            edits.other_values = [line for share in values for line in share]
        own = edits.unfit_for_a_branch(fitting.inventory) if is_branch else edits.lines()
        of_parts = ranks.gather((own, edits.other_data)) if running.run.mesh.has_parts else [(own, edits.other_data)]
        changes, other_data = ([*dict.fromkeys(itertools.chain(*lines))] for lines in zip(*of_parts, strict=True))
        if self._settings.resume != "force":
            if other_bases[0]:
                raise saved_weights.other_base(saved, other_bases[0])
            if changes == other_data:
                refusing.require_same_data(str(self.place.given), changes)
            refusing.require_no_differences(saved, str(self.place.given), changes, misfits, is_branch)
        if ranks.rank == 0:
            refusing.warn_of_differences(saved, [*changes, *misfits, *other_bases[0]], _drops_window(fitting))

    def _other_seed(self, fitting: Fitting) -> int | None:
        """The script's, if it is known not to be that of the saved run."""
        now, before = self._memory.traits.seed, fitting.saved.manifest.seed
        return None if before is None or now in (before, fitting.state.run["seed"]) else now

    def _take_over_traits(self, fitting: Fitting, edits: Edits) -> None:
        memory, saved = self._memory, fitting.saved
        memory.traits.seed = saved.manifest.seed
        if not edits.lines() and fitting.view.same_shares and not fitting.view.is_regrouped:
            memory.traits.take_over(saved.manifest, fitting.optional, edits.added | edits.accepted)

        memory.best.start_again(saved, fitting.inventory, sorted(edits.remeasured), memory.serial + 1)
        best.follow_new_monitors(saved, fitting.inventory)

    def _branch(self, parent: store.Saved, run_id: str, changes: list[str], other_seed: int | None) -> None:
        memory, state = self._memory, running.run.state
        state.run_id = run_id
        state.ended = None
        memory.due_at = 0  # The parent may move on, so it saves at once.
        if other_seed is not None:  # It continues with the generators as the script has left them.
            changes = [*changes, f"the seed was {parent.manifest.seed}, and is now {other_seed}"]
            memory.traits.seed = state.seed = other_seed
            state.random = None
        memory.parent = branching.origin(parent, changes)


def _drops_window(fitting: Fitting) -> bool:
    if fitting.view.same_mesh:
        return False
    states, pieces = fitting.state.pieces, fitting.inventory.pieces
    windows = {name: piece for name, piece in pieces.items() if name in states and isinstance(piece, GathersBatches)}
    return any(type(piece).has_open_window(piece, states[name][EXTRA_STATE]) for name, piece in windows.items())


def _arrangement(inventory: Inventory) -> Any:
    groups = [group for optimizer in inventory.optimizers.values() for group in optimizer.param_groups]
    return modes_and_freezing.describe(inventory), [list(map(id, group["params"])) for group in groups]

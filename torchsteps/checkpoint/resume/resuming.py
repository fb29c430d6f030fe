"""Choosing the checkpoint to go on from, and deciding whether the script may."""

from contextlib import ExitStack
from typing import Any

from ...data import inspection
from ...drivers.iteration.iteration import Iteration, position_of
from ...drivers.iteration.position import Position
from ...engine.context.context import running
from ...engine.pieces.inventory import Inventory
from ...engine.pieces.slot import slot_of
from ...ops.early_stop import EarlyStop
from ...storage import store
from ...support import keys
from ...support.errors import CheckpointError, warn
from ...support.keys import Manifest, Setting, State
from .. import experiment, forms, saved_weights, schedules, staging
from ..disk import folder
from ..disk.run_folder import RunFolder
from ..memory import Memory
from . import branching, edits
from .edits import Changes, Edits
from .restoring import Resume


def positions(inventory: Inventory) -> dict[str, Position]:
    return {name: position_of(piece) for name, piece in inventory.pieces.items() if isinstance(piece, Iteration)}


class Resumer:
    """Serves one ``run()``. ``settings`` is the ``Checkpoint``, for its arguments."""

    def __init__(self, settings: Any, memory: Memory, place: RunFolder, cleanup: ExitStack) -> None:
        self._settings, self._memory, self.place, self._cleanup = settings, memory, place, cleanup

    def resume(self) -> store.Saved | None:
        """Load the newest checkpoint, unless the pipeline is already there or further on. Returns it."""
        memory, place, run = self._memory, self.place, running.run
        start_from = self._settings.start_from
        # After an error, the ranks may not all have begun the same save.
        names, memory.latest, memory.serial = run.ranks.first(
            (store.names_in(place.path), memory.latest, memory.serial)
        )
        if names and not self._settings.resume and memory.latest is None:
            place.set_aside(names, "earlier-run")
            names = []
        memory.serial = max(memory.serial, *map(store.serial_of, names), place.last_serial)
        if not names:
            if self._settings.resume and not run.state.has_begun:
                run.state.run_id = run.ranks.first(folder.unsaved_run(place.path)) or run.state.run_id
            if start_from is not None and memory.latest is None:
                with branching.pinned(start_from, place) as parent:
                    self._load(parent, self.survey(parent), is_branch=True)
            else:
                self.survey(None)
            return None
        once = any(inspection.reads_once(position.cursor.data) for position in positions(Inventory(run.root)).values())
        is_there = memory.latest and store.serial_of(memory.latest) >= store.serial_of(names[0])
        if is_there and (once or not run.state.failed_mid_batch):
            self.survey(None)
            return None
        saved, damaged = store.choose(place.path, run.ranks)
        assert saved is not None
        if start_from is not None:
            place.on_first_rank(lambda: branching.require_child(saved, start_from), pushes=False)
        self._load(saved, self.survey(saved))
        if damaged:
            place.set_aside([path.name for path in damaged], "damaged")
        memory.latest = names[0]
        return saved

    def survey(self, saved: store.Saved | None) -> Inventory:
        """Take note of how the script has made things, under the names that they have in ``saved``."""
        memory, run = self._memory, running.run
        if saved is not None and memory.latest is None:
            late = [*saved.manifest.get(Manifest.ADDED_STAGES, ()), *edits.added_stages(saved.manifest)]
            slot_of(run.root).late = tuple(dict.fromkeys(late))
        inventory = memory.keeper.begin(self._cleanup)
        if memory.latest is None:
            memory.experiment, memory.switches = experiment.describe(inventory), staging.switches(inventory)
            memory.forms, memory.seed = forms.describe(inventory), run.state.chosen_seed
            memory.schedules = {name: schedules.describe(held) for name, held in schedules.find(inventory).items()}
            memory.best.begin(positions(inventory))
            if memory.frozen is not None:
                memory.frozen.begin(inventory)
        return inventory

    def go_back(self, saved: store.Saved) -> None:
        """Load a checkpoint into objects that may be further on."""
        memory = self._memory
        self._load(saved, memory.keeper.tracker.inventory(), goes_back=running.run.state.has_begun)
        memory.latest = saved.path.name

    def _load(self, saved: store.Saved, inventory: Inventory, is_branch: bool = False, goes_back: bool = False) -> None:
        memory, run, manifest = self._memory, running.run, saved.manifest
        resume, held, run_id = Resume(inventory, saved, memory.keeper), schedules.find(inventory), run.state.run_id
        # The manifest describes rank 0, and another rank's own data may well have another length.
        compares = not memory.latest and run.ranks.rank == 0
        changes, edited = run.ranks.first(self._compare(saved, resume, inventory, held) if compares else ({}, Edits()))
        misfits, other_base = zip(*run.ranks.gather((resume.misfits(changes), resume.other_base)), strict=True)
        if other_base[0] and self._settings.resume != "force":
            raise saved_weights.other_base(saved, other_base[0])
        lines = [line for share in (*misfits, other_base[0]) for line in share]
        self._allow(saved, branching.unfit(changes, inventory) if is_branch else changes, lines, is_branch)
        edited.before_loading(inventory, resume.state)
        resume.apply(changes, held, edited.added, memory.switches if goes_back else None)
        edited.after_loading(inventory)
        forms.note_loaded(memory.forms, resume.forms)
        memory.parent = manifest.get(Manifest.PARENT)
        if not memory.latest:
            self._compare_seeds(saved, is_branch, changes)
            others = {*changes, *((name, Setting.LENGTH_IN_SAMPLES) for name in edited.other_samples)}
            memory.best.note_data(saved, positions(inventory), others, memory.serial + 1)
        if not changes and manifest[Manifest.RANKS] == run.ranks.size:
            own = {name: traits for name, traits in memory.experiment.items() if name in inventory.distant}
            new = {name: traits for name, traits in memory.experiment.items() if name in edited.names}
            memory.experiment = own | manifest[Manifest.EXPERIMENT] | new
            memory.schedules |= manifest.get(Manifest.SCHEDULES, {})
        if is_branch:
            run.state.run_id, memory.due_at = run_id, 0  # The parent may move on, so it saves at once.
            run.state.ended = None
            for piece in [place.piece for place in run.places if changes and isinstance(place.piece, EarlyStop)]:
                piece.forget_best()  # Or the parent's weights could come out as the result of the new settings.
            memory.parent = branching.origin(saved, changes)
        memory.best.resume(saved, self._settings.best, self._settings.mode)

    def _compare(
        self, saved: store.Saved, resume: Resume, inventory: Inventory, held: dict[str, schedules.Held]
    ) -> tuple[Changes, Edits]:
        memory, manifest, edited = self._memory, saved.manifest, Edits()
        now = memory.experiment, running.run.ranks.size, inventory.distant, resume.fitting_weights()
        began = manifest.get(Manifest.SCHEDULES, {})
        changes = schedules.differences(began, memory.schedules, held, resume.state[State.OBJECTS])
        changes |= experiment.differences(manifest, *now)
        for name in resume.with_new_losses():
            changes = {key: x for key, x in changes.items() if key[0] != name or Setting.TENSORS not in key[1]}
            warn(f"The run in {self.place.given} has not trained its loss function's parameters. From here on it does.")
        edited.take_from(changes, inventory, manifest, resume.state)
        return changes, edited

    def _compare_seeds(self, saved: store.Saved, is_branch: bool, changes: Changes) -> None:
        memory, state = self._memory, running.run.state
        # An early checkpoint has no seed but the run's, which a Trainer may have drawn.
        has_drawn = any(slot_of(place.piece).seeds for place in running.run.places)
        now, before = memory.seed, saved.manifest.get(Manifest.SEED, None if has_drawn else state.seed)
        memory.seed, differs = before, None not in (now, before) and now not in (before, state.seed)
        if differs and is_branch:  # It goes on with the generators as the script has left them.
            memory.seed, state.seed, state.random = now, now, None
            changes[keys.CONFIG_SEED, ""] = f"the seed was {before}, and is now {now}"
        elif differs and running.run.ranks.rank == 0:
            warn(
                f"The run in {self.place.given} began with the seed {before}, and this script has {now}. The resume "
                "goes on with the saved run's weights and random numbers. For a new run, use another folder."
            )

    def _allow(self, saved: store.Saved, changes: Changes, misfits: list[str], is_branch: bool) -> None:
        context, ranks, given = running.context, saved.manifest[Manifest.RANKS], self.place.given
        if running.run.state.has_begun and (is_branch or context.run_id != saved.manifest[Manifest.RUN_ID]):
            raise CheckpointError(
                f"This pipeline has already trained, and {saved.place if is_branch else given} holds another run. Give "
                "it another folder, or build the pipe anew to go on from that run."
            )
        differences, is_forced = experiment.in_words([*changes.values(), *misfits]), self._settings.resume == "force"
        if differences and is_branch and not is_forced:
            raise CheckpointError(
                f"{saved.place} does not fit this script, so nothing was loaded:{differences}\nA branch needs the same "
                'modules and stages. To go on with whatever fits, pass resume="force".'
            )
        if misfits and not changes and not is_forced:
            raise CheckpointError(
                f"The saved state in {saved.place} does not fit the live objects, so nothing was loaded:{differences}\n"
                "If the run has pruned, parametrized, grown or made these, have the script build the same structure "
                "before run(); ts.Report.load(folder) tells how far the run has come. Or go on with whatever fits, "
                'with Checkpoint(..., resume="force"); or start anew, with resume=False.'
            )
        if changes and not is_forced:
            raise CheckpointError(
                f"{given} holds another experiment:{differences}\nUse another folder. Or go on "
                'from it with the new settings, with Checkpoint(..., resume="force"); or start anew, with resume=False.'
            )
        if differences and context.rank == 0:
            warn(f"Going on from {saved.place} with whatever fits, although:{differences}")
        if ranks != context.world_size and context.rank == 0:
            warn(
                f"{saved.place} was written by {ranks} rank{'s' * (ranks > 1)}, and there are now "
                f"{context.world_size}. Weights, optimizers and the place in the data are kept, but the run is no "
                "longer exact: an unfinished accumulation window is dropped, and accumulators of your own cover only "
                "the rest of this pass."
            )

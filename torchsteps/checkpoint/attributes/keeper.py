"""Saves and loads all that a run changes outside a ``state_dict``. ``Checkpoint`` uses this folder through it alone."""

import math
import sys
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import nn

from ...data import components, inspection
from ...data.loaders import tap
from ...drivers.iteration.iteration import Iteration
from ...engine.context.context import running
from ...engine.pieces.inventory import Inventory, free_name
from ...engine.pieces.slot import is_piece
from ...ops.recovery.recover import Recover
from ...results.values import join
from ...state import codec, late_imports
from ...state.addresses import shown
from ...state.nodes import Change
from ...state.random_generators import Generators
from ...state.undo import undo
from ...storage.saved_devices import Devices
from ...support import read_ahead, torch_private_ranks
from ...support.errors import warn
from ...support.modules import parameters_of
from . import function_caches, owners, start_values
from .data_rewind import DataRewind
from .load_changes import LoadPlan
from .outside_state_dicts import Incidentals
from .run_snapshot import Earlier, RunSnapshot, matcher
from .save_changes import Saving, Unsaved
from .start_draws import StartDraws
from .under_way import UnderWay
from .when_changed import WhenChanged

_ROOM_FOR_COPIES = 2**26  # bytes, of how things began. Only going back needs them, so with Recover there is no limit.
_SHOWN = 20


class Kept(NamedTuple):
    pack: dict[str, Any] | None  # None if nothing has changed
    left_out: set[str]  # of the inventory
    losses: list[Unsaved]
    draws: dict[str, Any]


class _Attributes(NamedTuple):
    pack: dict[str, Any] | None
    left_out: set[str]
    losses: list[Unsaved]
    changes: list[Change]


class _Run(NamedTuple):
    snapshot: RunSnapshot
    when: WhenChanged
    caches: function_caches.FunctionCaches
    used: set[int]
    with_state: set[str]  # the names of the modules and objects that the script has made
    draws: StartDraws


def iterations_by_name() -> dict[str, Iteration]:
    """Those of the running pipe, by the name of their data."""
    iterations: dict[str, Iteration] = {}
    for place in running.run.places:
        if isinstance(place.piece, Iteration):
            iterations[free_name(join(*place.scope.path, components.ROOT), iterations)] = place.piece
    return iterations


def _states_of_hooks() -> dict[str, Any]:
    """A communication hook of DDP's may learn as it goes, and no code of the script leads to what it has learned."""
    states = [state for wrapper in running.run.holders.wrappers for state in torch_private_ranks.hook_states(wrapper)]
    return {f"communication hook {number}": x for number, x in enumerate(states)}


class Keeper:
    """Lasts from one ``run()`` of a pipeline to the next."""

    def __init__(self, also: Mapping[str, Any], ignore: tuple[str, ...]) -> None:
        self._also, self._ignore = also, ignore
        self._incidentals = Incidentals()
        self._earlier: dict[tuple[Any, str], Earlier] = {}
        self._built: set[str | None] = set()
        self._warned: set[str] = set()
        self._now: _Run | None = None
        self._early: _Attributes | None = None

    def __getstate__(self) -> dict[str, Any]:
        earlier = {place: Earlier(old.keys, None) for place, old in self._earlier.items() if old.keys}
        return {**vars(self), "_earlier": earlier, "_now": None, "_early": None}

    @property
    def _run(self) -> _Run:
        assert self._now is not None
        return self._now

    def inventory(self) -> Inventory:
        return self._run.snapshot.inventory()

    def is_ignored(self, name: str) -> bool:
        return matcher(self._ignore)(name)

    def _snapshot(self, earlier: Mapping[tuple[Any, str], Earlier] | None, room: float) -> RunSnapshot:
        data = {name: iteration.data for name, iteration in iterations_by_name().items()}
        also = {**_states_of_hooks(), **self._also}
        snapshot = RunSnapshot(running.run.root, data, also, self._ignore, earlier)
        snapshot.finish(room)
        return snapshot

    def begin(self, cleanup: ExitStack) -> Inventory:
        """Take note of how the script has made things. Returns the inventory with what is outside the pipe."""
        goes_back = any(isinstance(place.piece, Recover) for place in running.run.places)
        room = math.inf if goes_back else _ROOM_FOR_COPIES
        for iteration in iterations_by_name().values():
            tap.tap_begun_passes(iteration.loop_position.cursor.rewinder)
        snapshot = self._snapshot(self._earlier, room)
        inventory = snapshot.inventory()
        caches, used = function_caches.FunctionCaches(snapshot), start_values.used_things()
        with_state = {*inventory.modules, *inventory.metrics, *inventory.objects}
        draws = StartDraws(snapshot, self._incidentals)
        self._now = _Run(snapshot, WhenChanged(snapshot, inventory, self._built), caches, used, with_state, draws)
        cleanup.callback(self._end)
        self._serve_the_data(inventory, cleanup)
        self._incidentals.begin(inventory, room)
        cleanup.enter_context(snapshot.watching_imports(then=self._note_imported))
        return inventory

    def _note_imported(self) -> None:
        inventory = self.inventory()
        new = inventory.incidental.intersection(self._run.snapshot.outside) - self._run.with_state
        self._run.with_state.update(new)
        self._incidentals.note_start(inventory, new)
        self._run.draws.look_again()

    def _serve_the_data(self, inventory: Inventory, cleanup: ExitStack) -> None:
        snapshot, home, tensors = self._run.snapshot, running.run.between_stages.device, inventory.tensors()
        groups = {side.node.group for side in snapshot.sides}
        cursors = {name: iteration.loop_position.cursor for name, iteration in iterations_by_name().items()}
        for name, cursor in cursors.items():
            rewinder = cursor.rewinder
            if inspection.is_factory(cursor.data):
                rewinder.of_the_function = Generators(cursor.data)
                cleanup.callback(setattr, rewinder, "of_the_function", None)
            if name in groups:
                others = [other for other in cursors.values() if other is not cursor]
                under_way = UnderWay(snapshot, name, cursor, others, self._run.when.first_loaded)
                rewinder.under_way = self._run.when.under_way[name] = under_way
                cleanup.callback(setattr, rewinder, "under_way", None)
                served = snapshot, self._run.when, tensors, Devices(str(home), home)
                rewinder.attributes = DataRewind(name, *served, lambda: self._snapshot(None, _ROOM_FOR_COPIES))
                cleanup.callback(setattr, rewinder, "attributes", None)

    def _end(self) -> None:
        snapshot = self._run.snapshot
        if running.run.state.has_begun:
            start_values.note_used(snapshot)
        self._built = {change.name for change in self._run.when.new_buffers()}
        self._earlier, self._now, self._early = snapshot.for_the_next_run(), None, None

    def between_batches(self) -> None:
        self._run.when.between_batches()

    # Saving

    def take_early(self) -> None:
        """What a ``teardown`` does to attributes is no state to resume with, so the last save takes them before."""
        self._early = self._take_attributes(self.inventory())

    def take(self, inventory: Inventory) -> Kept:
        kept, self._early = self._early or self._take_attributes(inventory), None
        data = [iteration.data for iteration in iterations_by_name().values()]
        # A loader that is a stage's data is saved as that.
        left_out = {name for name, thing in inventory.objects.items() if any(thing is source for source in data)}
        left_out = (left_out | set(filter(self.is_ignored, inventory.incidental))) & inventory.incidental
        left_out |= kept.left_out
        unchanged, unsaveable = self._incidentals.sort(inventory, inventory.incidental - left_out)
        cure = "Keep its state in tensors, arrays, numbers, strings, and lists or dicts of those"
        losses = [Unsaved(name, "has a state_dict that cannot be saved without pickle", cure) for name in unsaveable]
        draws = self._run.draws.to_save(inventory, kept.changes)
        return Kept(kept.pack, left_out | unchanged, kept.losses + losses, draws)

    def late_imports(self) -> dict[str, Any]:
        """The modules that the script's code has imported as it ran. A resume needs them before it puts state back."""
        snapshot = self._run.snapshot
        loaded = {name for name in snapshot.imports if name in sys.modules and snapshot.reach.is_helper(name)}
        return {name: generators for name, generators in late_imports.seen.items() if name in loaded}

    def _take_attributes(self, inventory: Inventory) -> _Attributes:
        read_ahead.settle()
        snapshot, when, stops = self._run.snapshot, self._run.when, running.run.stops
        new = snapshot.name_owners(inventory)
        by_value = self._made_whole(new, inventory)
        named = {name: thing for name, thing in new.items() if id(thing) not in by_value}
        tensors = {name: tensor for name, tensor in inventory.tensors().items() if id(tensor) not in by_value}
        changes = list(snapshot.wanted_changes(thoroughly=stops.agreed is not None or stops.finished))
        when.look(changes)
        saving = Saving(snapshot, when, named | tensors)
        saving.add(changes)
        saving.add_new_buffers()
        left_out = {name for name, thing in new.items() if self.is_ignored(name) or saving.packer.has_packed(thing)}
        for name, thing in new.items():
            if isinstance(thing, nn.Module) and name not in left_out:
                saving.add_numbers_of(name, thing)
        return _Attributes(saving.result(), left_out, self._losses(saving), changes)

    def _losses(self, saving: Saving) -> list[Unsaved]:
        losses = list(saving.losses)
        for node in self._run.caches.with_state():
            losses.append(Unsaved(str(node.address), function_caches.CAUSE, function_caches.CURE))
        return losses

    def _made_whole(self, new: dict[str, Any], inventory: Inventory) -> set[int]:
        """The ids of the modules and objects that the run has made, and that a resume makes again from their values."""
        trained = set(map(id, parameters_of(inventory.optimizers.values())))
        found: set[int] = set()
        for name, thing in inventory.owners().items():
            if name not in new or name in self._run.with_state or is_piece(thing):
                continue
            if owners.is_taken_at_its_word(thing):
                found.add(id(thing))
            elif isinstance(thing, nn.Module) and trained.isdisjoint(map(id, thing.parameters())):
                parts = (*thing.modules(), *thing.parameters(), *thing.buffers())
                found.update(id(part) for part in parts if not self._run.snapshot.is_the_scripts(part))
        return found

    def words_on(self, losses: Iterable[Unsaved]) -> str | None:
        """A warning of those that none has named yet."""
        new = list({loss.name: loss for loss in losses if loss.name not in self._warned}.values())
        self._warned.update(loss.name for loss in new)
        new = [x for x in new if not any(x.name.startswith(f"{y.name}.") and x.cure == y.cure for y in new)]
        if not new:
            return None
        lines = [f"\n  - {shown(loss.name)} {loss.cause}. {loss.cure}." for loss in new[:_SHOWN]]
        if len(new) > _SHOWN:
            lines.append(f"\n  - and {', '.join(shown(loss.name) for loss in new[_SHOWN:])}.")
        return (
            f"The run changes state that its checkpoints do not hold, so a resume may not be exact:{''.join(lines)}\n"
            f"If it does not matter for training, say so: Checkpoint(..., ignore={[shown(x.name) for x in new]}). "
            "A TrainConfig has checkpoint_also and checkpoint_ignore."
        )

    # Loading

    def import_again(self, saved: Mapping[str, Any]) -> Inventory:
        """A checkpoint may only choose among the modules that the script's code imports."""
        for name, generators in codec.decode(saved).items():
            if name in self._run.snapshot.imports:
                late_imports.import_again(name, generators)
        return self.inventory()

    def plan(
        self, saved: Mapping[str, Any] | None, inventory: Inventory, devices: Devices, same_ranks: bool
    ) -> LoadPlan:
        snapshot = self._run.snapshot
        named = snapshot.name_owners(inventory) | inventory.tensors()
        looks_for_edits = same_ranks and not running.run.state.has_begun
        return LoadPlan(saved, snapshot, named, devices, self._run.used if looks_for_edits else None, same_ranks)

    def take_back(self, plan: LoadPlan, held: Collection[str], source: str, goes_back: bool) -> None:
        """Undo what the run has changed. ``held`` names the modules and objects that the checkpoint holds."""
        is_ahead = goes_back or running.run.state.failed_mid_batch
        if is_ahead and (stay := self._undo_all(plan, held)):
            warn(
                f"The run goes back to {source}, but {_listed(stay)} changed only after that save, and stays as it is "
                "now. For an exact resume, build the pipe anew."
            )

    def put(self, plan: LoadPlan, held: Collection[str], source: str) -> None:
        """Apply a plan, once the pieces have loaded their own state."""
        plan.apply(self._run.when)
        self._incidentals.note_loaded(held)
        if plan.homeless and running.run.mesh.is_leader:
            warn(
                f"{source} holds values for {_listed(plan.homeless)}, which this script lacks, so the resume goes on "
                "without them. If they have another name now, give them the old one back."
            )
        if plan.made_again and running.run.mesh.is_leader:
            warn(
                f"The script has another {_listed(plan.made_again.values())} than the saved run. So the run makes "
                f"{_listed(plan.made_again)} again, which it made once in its first batch."
            )

    def put_draws(self, saved: Mapping[str, Any], source: str, is_edited: bool) -> None:
        drawn = self._run.draws.load(codec.decode(saved), self.inventory(), is_edited)
        if drawn and running.run.mesh.is_leader:
            warn(
                f"The script has another {_listed(drawn)} than the run in {source}. That may be an edit, so it stays. "
                "If it is drawn at random, the resume is not exact: call ts.seed(0) first, or keep it in a buffer or a "
                "module of a step."
            )

    def _undo_all(self, plan: LoadPlan, held: Collection[str]) -> list[str]:
        """Make all as the script made it, but for what could not be saved. Returns what is too large for that."""
        snapshot, inventory = self._run.snapshot, self.inventory()
        saving = Saving(snapshot, self._run.when, snapshot.name_owners(inventory) | inventory.tensors())
        saving.add(list(snapshot.wanted_changes(thoroughly=True)))
        unknown = [x for x in undo(saving.changes, snapshot.modules) if (x.side, x.key) not in plan.places]
        others = {name for name in inventory.incidental if name not in held and not self.is_ignored(name)}
        return [str(change.name) for change in unknown] + self._incidentals.put_back(inventory, others)


def _listed(names: Iterable[str]) -> str:
    listed = sorted(set(map(shown, names)))
    more = f" and {len(listed) - _SHOWN} more" if len(listed) > _SHOWN else ""
    return ", ".join(listed[:_SHOWN]) + more

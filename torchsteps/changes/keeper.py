"""What a ``Checkpoint`` keeps beyond the ``state_dict`` of the pipe's own parts, and its words on what it cannot."""

import numbers
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from torch import nn

from ..data import inspection
from ..drivers.iteration.iteration import Iteration, position_of
from ..engine.context.context import running
from ..engine.pieces.inventory import Inventory, free_name
from ..engine.pieces.slot import Kind, is_piece, kind_of
from ..results.values import join
from ..state.generators import Generators
from ..storage.saved_devices import Devices
from ..support import keys
from ..support.errors import PipeError, warn
from ..support.tensors import describe
from .incidental import Incidentals
from .putting import DataMemory, Plan, undo_all_but
from .tracker import Found, Loss, Names, Tracker, shown

_SHOWN = 20


def check_also(argument: str, also: Any) -> dict[str, Any]:
    if not isinstance(also, Mapping | None) or not all(isinstance(name, str) and name for name in also or ()):
        raise PipeError(
            f'{argument} must be a dict from names to objects, such as {{"env": env}}, not {describe(also)}.'
        )
    for name, thing in (also or {}).items():
        if _cannot_change(thing):
            raise PipeError(
                f"{argument}[{name!r}] is {thing!r}, which a resume cannot change in place. Keep it in a dict, a list "
                "or an attribute of some object, and name that."
            )
    return dict(also or {})


def _cannot_change(thing: Any) -> bool:
    if isinstance(thing, (tuple, frozenset)):
        return all(map(_cannot_change, thing))
    return thing is None or isinstance(thing, (numbers.Number, str, bytes, type))


def check_ignore(argument: str, ignore: Any) -> tuple[str, ...]:
    names = tuple(ignore) if isinstance(ignore, Iterable) and not isinstance(ignore, str) else (ignore,)
    if not all(isinstance(name, str) and name for name in names):
        raise PipeError(
            f'{argument} must be a list of names as a warning gives them, such as ["Learn.cache"], not {ignore!r}.'
        )
    return names


def iterations_by_name() -> dict[str, Iteration]:
    """Those of the running pipe, by the name of their data."""
    iterations: dict[str, Iteration] = {}
    for place in running.run.places:
        if isinstance(place.piece, Iteration):
            iterations[free_name(join(*place.scope.path, keys.DATA), iterations)] = place.piece
    return iterations


class Keeper:
    """Lasts from one ``run()`` of a pipeline to the next."""

    def __init__(self, also: Mapping[str, Any], ignore: tuple[str, ...]) -> None:
        self._also, self._ignore = also, ignore
        self._incidentals = Incidentals()
        self._changed: set[str] = set()
        self._changed_before: set[str] = set()  # the tracker has not seen what those were at first
        self._warned: set[str] = set()
        self._tracker: Tracker | None = None
        self._early: Found | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_tracker": None, "_early": None}

    @property
    def tracker(self) -> Tracker:
        assert self._tracker is not None
        return self._tracker

    def inventory(self) -> Inventory:
        return self.tracker.inventory()

    def is_ignored(self, name: str) -> bool:
        return self.tracker.is_ignored(name)

    def begin(self, cleanup: ExitStack) -> Inventory:
        """Take note of how the script has made things. Returns the inventory with what is outside the pipe."""
        run, iterations = running.run, iterations_by_name()
        if self._tracker is None or not run.state.failed_mid_batch:
            data = {name: iteration.data for name, iteration in iterations.items()}
            self._tracker = Tracker(run.root, data, self._also, self._ignore, self._changed)
            self._changed_before = set(self._changed)
        else:
            self._tracker.forget_variables()
        cleanup.callback(self._end)
        inventory = self.tracker.inventory()
        names, devices = self.tracker.names(inventory), Devices(str(home := run.between_stages.device), home)
        for name, iteration in iterations.items():
            if inspection.is_factory(iteration.data):
                position_of(iteration).cursor.of_the_function = Generators(iteration.data)
                cleanup.callback(setattr, position_of(iteration).cursor, "of_the_function", None)
            if name in self.tracker.baseline.in_data:
                position_of(iteration).cursor.attributes = DataMemory(self.tracker, names, name, devices)
                cleanup.callback(setattr, position_of(iteration).cursor, "attributes", None)
        self._incidentals.begin(inventory)
        return inventory

    def _end(self) -> None:
        self._changed, self._early = self.tracker.changed, None
        if not running.run.state.failed_mid_batch:  # If it has, the next run goes back to a checkpoint of this one.
            self._tracker = None

    def take_early(self) -> None:
        """What a ``teardown`` does to attributes is no state to resume with, so the last save takes them before."""
        self._early = self.tracker.find(self.tracker.names())

    def take(self, inventory: Inventory) -> tuple[dict[str, Any] | None, set[str], list[Loss]]:
        """What to save of plain attributes, the names to leave out of the inventory, and what is lost."""
        names = self.tracker.names(inventory)
        found, self._early = self._early or self.tracker.find(names), None
        left_out, unsaveable = self._incidentals.to_leave_out(inventory, self.tracker.is_ignored)
        made = (name for name, thing in names.owners.items() if id(thing) not in self.tracker.baseline.owners)
        left_out.update(filter(self.tracker.is_ignored, made))
        cure = "Keep its state in tensors, arrays, numbers, strings, and lists or dicts of those"
        losses = [Loss(name, "has a state_dict that cannot be saved without pickle", cure) for name in unsaveable]
        cycles = {name: position_of(iteration).cursor.cycle for name, iteration in iterations_by_name().items()}
        losses = [loss for loss in found.losses if loss.stage is None or cycles.get(loss.stage)] + losses
        pieces = [name for name, thing in names.owners.items() if is_piece(thing)]
        logs = (change.item for change in found.changes if change.item.unit and change.item.unit.is_outside)
        pieces += sorted({str(names.of(log.owner)) for log in logs})  # A log may leave the script as freely.
        return found.pack and keys.ATTRIBUTE_STATE.pack(found.pack, pieces), left_out, losses

    def words_on(self, losses: Iterable[Loss]) -> str | None:
        """A warning of those that none has named yet."""
        new = list({loss.name: loss for loss in losses if loss.name not in self._warned}.values())
        self._warned.update(loss.name for loss in new)
        new = [x for x in new if not any(x.name.startswith(f"{y.name}.") and x.cure == y.cure for y in new)]
        if not new:
            return None
        lines = [f"\n  - {shown(loss.name)} {loss.cause}. {loss.cure}." for loss in new[:_SHOWN]]
        lines += [f"\n  - and {', '.join(shown(loss.name) for loss in new[_SHOWN:])}."] * (len(new) > _SHOWN)
        return (
            f"The run changes state that its checkpoints do not hold, so a resume may not be exact:{''.join(lines)}\n"
            f"If it does not matter for training, say so: Checkpoint(..., ignore={[shown(x.name) for x in new]}). "
            "A TrainConfig has checkpoint_also and checkpoint_ignore."
        )

    def plan(self, saved: Mapping[str, Any] | None, inventory: Inventory, devices: Devices, same_ranks: bool) -> Plan:
        pack, pieces = keys.ATTRIBUTE_STATE.unpack(saved) if saved else (None, [])
        names = self.tracker.names(inventory)
        plan = Plan(pack, self.tracker, names, devices, same_ranks)
        plan.homeless = {
            owner: lost
            for owner, lost in plan.homeless.items()
            if owner in names.owners or owner not in pieces or _has_heir(owner, lost, pieces, names)
        }
        return plan

    def put(self, plan: Plan, held: Iterable[str], source: str, goes_back: bool) -> None:
        """Apply a plan. ``held`` names the modules and objects that the checkpoint holds."""
        if goes_back:
            since = undo_all_but(plan.names, self.tracker) | (self._changed_before - plan.names)
        else:
            is_ahead = running.run.state.failed_mid_batch
            since = self.tracker.find(self.tracker.names()).names - plan.names if is_ahead else set()
        plan.apply()
        self.tracker.note_loaded(plan.names)
        self._incidentals.note_loaded(held)
        homeless = [name for names in plan.homeless.values() for name in names]
        if homeless and running.run.ranks.rank == 0:
            warn(
                f"{source} holds values for {_listed(homeless)}, which this script lacks, so the resume goes on "
                "without them. If they have another name now, give them the old one back."
            )
        if since:
            warn(
                f"The run goes back to {source}, but {_listed(since)} changed only after that save, and stays as it is "
                "now. For an exact resume, build the pipe anew."
            )


def _listed(names: Iterable[str]) -> str:
    listed = sorted({shown(name).removesuffix("[...]") for name in names})
    return ", ".join(listed[:_SHOWN]) + f" and {len(listed) - _SHOWN} more" * (len(listed) > _SHOWN)


def _has_heir(owner: str, lost: list[str], pieces: list[str], names: Names) -> bool:
    """Whether a piece that has left the pipe may only have been renamed. Any other is free to go."""
    attributes = {name[len(owner) + 1 :].replace("[", ".").partition(".")[0] for name in lost}
    newcomers: list[nn.Module] = [x for name, x in names.owners.items() if is_piece(x) and name not in pieces]
    return any(kind_of(piece) is Kind.STEP or not attributes.isdisjoint(dir(piece)) for piece in newcomers)

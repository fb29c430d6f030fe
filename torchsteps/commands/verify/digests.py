"""All the state of a run as small digests, which two processes can compare."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from ...checkpoint.attributes import owners
from ...checkpoint.attributes.run_snapshot import RunSnapshot, matcher
from ...checkpoint.attributes.when_changed import is_set_up
from ...data.batches import Batches
from ...drivers.iteration.iteration import Iteration
from ...engine.context.active_run import ActiveRun
from ...engine.pieces import attached_state
from ...engine.pieces.inventory import Inventory
from ...engine.pieces.slot import role_of
from ...engine.protocols import EXTRA_STATE
from ...results.history import Column
from ...results.values import join
from ...state import hooks, kinds, walk
from ...state.addresses import shown
from ...state.digest import digest
from ...state.kind_bases import ABSENT, Leaf, Sealed, values_of
from ...state.nodes import WHOLE, Side, is_name
from ...steps import Step
from ...support import randomness
from ...support.modules import layers_of, plain_namer, state_of
from .trace import Sort, ValueName, Values

GENERATORS = {
    "torch": "torch's generator",
    "devices": "the device's generator",
    "numpy": "NumPy's global generator",
    "python": "the generator of Python's random module",
}
_MOST_SAMPLES = 256


def digest_of(value: Any) -> bytes:
    """Modules, optimizers and data are read by themselves, so here only their class counts."""
    return digest(value, lambda thing: owners.is_owner(thing) or issubclass(type(thing), (*walk.DATA, Batches)))


class StateReader:
    """Reads a run's state. Make it before a checkpoint is loaded.

    Attributes:
        first: The plain attributes as the script has made them.
    """

    def __init__(self, run: ActiveRun, data: Mapping[str, Any], also: Mapping[str, Any], ignore: tuple[str, ...]):
        self._run = run
        self._data = data
        self._is_ignored = matcher(ignore)
        self._snapshot = RunSnapshot(run.root, data, also)
        self._snapshot.finish(room=0)
        self._sides = [side for side in self._snapshot.sides if not (side.node.unit and side.node.unit.is_tool)]
        self._rows_read: dict[ValueName, int] | None = None
        self.first: Values = {}
        for side in self._sides:
            self.first |= self._entries(side)

    def inventory(self) -> Inventory:
        return self._snapshot.inventory()

    def read(self, inventory: Inventory) -> Values:
        states = randomness.capture()
        values = {ValueName(Sort.GENERATOR, GENERATORS[key]): digest(states[key]) for key in GENERATORS.keys() & states}
        values |= self._history()
        for loop in self._run.loops:
            values[ValueName(Sort.STATE, f"the progress of stage {loop.stage!r}")] = digest(loop.progress.state_dict())
        for sort, name, state in (*self._module_states(inventory), *self._other_states(inventory)):
            values[self._name(sort, name)] = digest_of(state)
        self._snapshot.name_owners(inventory)
        for side in self._sides:
            if side.changes(thoroughly=False):
                values |= self._entries(side)
        return values

    def _history(self) -> Values:
        history = self._run.state.history
        tables: dict[ValueName, Sequence[Column]] = {ValueName(Sort.HISTORY, "the loss of each step"): [history.losses]}
        timed = [join(*place.scope.path) for place in self._run.places if role_of(place.piece).reads_clock]
        for name, columns in history.columns.items():
            is_timed = any(name in (path, join(path, "value")) for path in timed)
            tables[self._name(Sort.HISTORY, name)] = columns[1:3] if is_timed else columns[:3]
        if self._run.mesh.is_leader:
            return {name: digest([column.tensor() for column in table]) for name, table in tables.items()}
        return self._new_rows(tables)

    def _new_rows(self, tables: dict[ValueName, Sequence[Column]]) -> Values:
        """A resume gives all ranks the history of the first. So of the others, only what they add counts."""
        before, self._rows_read = self._rows_read, {name: table[0].count for name, table in tables.items()}
        if before is None:
            return {}
        values = {}
        for name, table in tables.items():
            first_new = before.get(name, 0)
            if table[0].count > first_new:
                values[name] = digest([column.tensor()[first_new:] for column in table])
        return values

    def _borrowed_buffers(self) -> set[int]:
        """The ids of those that this rank gets from another after each update, and so need not get from a resume."""
        run = self._run
        steps = (place.piece for place in run.places if isinstance(place.piece, Step))
        modules = (module for stage in run.stages for module in stage.own_modules())
        buffers = (buffer for part in layers_of([*modules, *steps]) for buffer in part.buffers(recurse=False))
        return {id(buffer) for buffer in buffers if run.holders.of(buffer).copies.rank > 0}

    def _name(self, sort: Sort, name: str) -> ValueName:
        return ValueName(Sort.IGNORED if sort is not Sort.WEIGHTS and self._is_ignored(name) else sort, shown(name))

    def _module_states(self, inventory: Inventory) -> Iterator[tuple[Sort, str, Any]]:
        borrowed = self._borrowed_buffers()
        for name, module in inventory.modules.items():
            sort, rename = Sort.STATE if name in inventory.incidental else Sort.WEIGHTS, plain_namer(module)
            buffers = _buffers_among(borrowed, module)
            for key, value in module.state_dict().items():
                yield Sort.BUFFER if key in buffers else sort, f"{name}.{rename(key)}", value
        for name, piece in inventory.pieces.items():
            # An iteration's place in the data shows in the batches.
            if not isinstance(piece, Iteration) and not role_of(piece).reads_clock:
                for key, value in attached_state.own_state(piece).items():
                    sort = Sort.BUFFER if key in _buffers_among(borrowed, piece) else Sort.STATE
                    yield sort, name if key == EXTRA_STATE else f"{name}.{key}", value

    def _other_states(self, inventory: Inventory) -> Iterator[tuple[Sort, str, Any]]:
        for name, module in inventory.metrics.items():
            yield Sort.STATE, name, attached_state.metric_states(module)
        for name, thing in inventory.objects.items():
            if not any(thing is data for data in self._data.values()):
                yield Sort.STATE, name, _in_order(state_of(thing))

    def _entries(self, side: Side) -> Values:
        node = side.node
        sort = Sort.GENERATOR if isinstance(side.kind, kinds.Generator) else Sort.STATE
        found = {}
        for key, value in self._parts(side).items():
            if name := node.name_of(key, side.keys_are_names):
                found[self._name(Sort.DATA if node.group else sort, name)] = digest(value, self._has_its_own_name)
        return found

    def _has_its_own_name(self, thing: Any) -> bool:
        node = self._snapshot.nodes.get(id(thing))
        is_watched = node is not None and bool(node.sides) and not walk.is_container(thing)
        return is_watched or owners.is_owner(thing) or is_set_up(thing, self._snapshot)

    def _parts(self, side: Side) -> dict[Any, Any]:
        """The new entries of a container have one name, as their keys may be times."""
        if isinstance(side.kind, Leaf):
            return {WHOLE: _contents(side)}
        now = side.parts()
        if side.kind is hooks.HOOKS:
            return {"<hooks>": list(values_of(now))}
        if side.is_heap and side.node.holds_samples:
            return {WHOLE: (len(now), list(values_of(now))[:: len(now) // _MOST_SAMPLES + 1])}
        if isinstance(now, list) or side.is_heap:
            return {WHOLE: side.thing}
        named = {key: now.get(key, ABSENT) for key in side.before if is_name(key)}
        new = {key: value for key, value in now.items() if key not in named}
        return named | (new if side.keys_are_names else {WHOLE: new})


def _buffers_among(ids: set[int], module: nn.Module) -> set[str]:
    return {name for name, buffer in module.named_buffers(remove_duplicate=False) if id(buffer) in ids}


def _contents(side: Side) -> Any:
    if not side.node.holds_samples and not isinstance(side.kind, Sealed):
        return digest(side.thing)
    mark = side.mark(briefly=True)
    if type(mark) is object or isinstance(side.kind, kinds.Queue):  # It does not show its place.
        return None
    # That of a tensor also counts its changes, which differs from process to process.
    return mark[-1] if isinstance(side.kind, kinds.Dense) and isinstance(mark, tuple) else repr(mark)


def _in_order(state: Any) -> Any:
    """A ``state_dict`` that was loaded may have its keys in another order."""
    if isinstance(state, dict):
        return {key: _in_order(state[key]) for key in sorted(state, key=str)}
    return list(map(_in_order, state)) if type(state) is list else state

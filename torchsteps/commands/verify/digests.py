"""All the state of a run as small digests, which two processes can compare."""

import collections
import enum
import hashlib
import numbers
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ...changes import kinds
from ...changes.items import WHOLE, Contents, Entries, Item, Items
from ...changes.logs import Logs
from ...changes.sealed import Sealed
from ...changes.tracker import Names, Tracker, matcher, shown
from ...drivers.iteration.iteration import Iteration
from ...engine.context.active_run import ActiveRun
from ...engine.pieces import attached_state
from ...engine.pieces.inventory import Inventory
from ...engine.pieces.slot import slot_of
from ...integrations import pandas_tables
from ...results.values import join
from ...state import marks
from ...support import keys, randomness
from ...support.modules import plain_namer
from ...support.tensors import checksum, is_array
from .trace import Name, Sort, Values

GENERATORS = {
    keys.Random.TORCH: "torch's generator",
    keys.Random.DEVICES: "the device's generator",
    keys.Random.NUMPY: "NumPy's global generator",
    keys.Random.PYTHON: "the generator of Python's random module",
}
_MOST_DEPTH, _MOST_NAMES = 50, 100
_GONE = "no longer there"


def digest(value: Any) -> bytes:
    """The same for equal values, whichever process has made them and however."""
    return _hash(_text(value, {}))


def _hash(text: Any) -> bytes:
    return hashlib.blake2b(repr(text).encode(errors="replace"), digest_size=8).digest()


def _text(value: Any, above: dict[int, Any]) -> Any:
    kind = type(value)
    if isinstance(value, Tensor):
        has_values = not (torch.nn.parameter.is_lazy(value) or value.is_meta or value.is_nested)
        return has_values and (tuple(value.shape), value.dtype, checksum(value))
    if value is None or isinstance(value, (numbers.Number, str, bytes, enum.Enum, torch.dtype, torch.device)):
        return value
    if id(value) in above or len(above) > _MOST_DEPTH:
        return kind.__name__
    above = {**above, id(value): value}
    if is_array(value):
        return value.shape, _text(value.tolist(), above) if value.dtype.hasobject else marks.mark(value.copy())
    if pandas_tables.is_table(value):
        return _text(pandas_tables.take_apart(value), above)
    if isinstance(value, (Sealed, range)):
        return value if isinstance(value, range) else value.mark()
    if kinds.has_contents(value):
        return marks.mark(value)
    if isinstance(value, Mapping) and not kinds.is_machinery(value):
        return _hash([(_text(key, above), _text(item, above)) for key, item in value.items()])
    if isinstance(value, (list, tuple, collections.deque, set, frozenset)):
        parts = [_text(item, above) for item in value]
        return _hash(sorted(map(repr, parts)) if isinstance(value, (set, frozenset)) else parts)
    if isinstance(value, types.ModuleType):
        return value.__name__
    if isinstance(value, kinds.CODE):
        return getattr(value, "__qualname__", kind.__name__)
    if kinds.is_owner(value) or kinds.is_dataset(value) or kinds.is_machinery(value) or isinstance(value, Iterator):
        return kind.__name__
    return kind.__name__, _text(dict(sorted(kinds.entries_of(value, kinds.left_out_of(value)).items())), above)


class Reader:
    """Reads a run's state. Make it before a checkpoint is loaded.

    Attributes:
        first: The plain attributes as the script has made them.
    """

    def __init__(self, run: ActiveRun, data: Mapping[str, Any], also: Mapping[str, Any], ignore: tuple[str, ...]):
        self._run, self._data, self._is_ignored, self._logs = run, data, matcher(ignore), Logs()
        self._tracker = Tracker(run.root, data, also, ())
        names = self._tracker.names()
        self.first: Values = {}
        for item in self._tracker.baseline.items:
            self.first |= self._entries(item, names, None)

    def read(self) -> Values:
        inventory, history = self._tracker.inventory(), self._run.state.history
        values = {Name(Sort.GENERATOR, GENERATORS[key]): digest(state) for key, state in randomness.capture().items()}
        values[Name(Sort.HISTORY, "the loss of each step")] = digest(history.losses.tensor())
        timed = [join(*place.scope.path) for place in self._run.places if slot_of(place.piece).reads_clock]
        for name, columns in history.columns.items():
            is_timed = any(name in (path, join(path, "value")) for path in timed)
            values[self._name(Sort.HISTORY, name)] = digest([column.tensor() for column in columns[is_timed:3]])
        for loop in self._run.loops:
            values[Name(Sort.STATE, f"the progress of stage {loop.stage!r}")] = digest(loop.progress.state_dict())
        values |= {self._name(sort, name): digest(state) for sort, name, state in self._states(inventory)}
        names = self._tracker.names(inventory)
        for item in self._tracker.baseline.items:
            if changes := list(item.changes()):
                may_be_log = item.unit is not None and item.unit.is_outside and not item.unit.is_read
                is_log = may_be_log and all(map(self._logs.is_logging, changes))
                found = self._entries(item, names, {change.key for change in changes})
                values |= {Name(Sort.LOG, name.text) if is_log else name: value for name, value in found.items()}
        return values

    def _name(self, sort: Sort, name: str) -> Name:
        return Name(Sort.IGNORED if sort is not Sort.WEIGHTS and self._is_ignored(name) else sort, shown(name))

    def _states(self, inventory: Inventory) -> Iterator[tuple[Sort, str, Any]]:
        for name, module in inventory.modules.items():
            sort, rename = Sort.STATE if name in inventory.incidental else Sort.WEIGHTS, plain_namer(module)
            yield from ((sort, f"{name}.{rename(key)}", value) for key, value in module.state_dict().items())
        for name, piece in inventory.pieces.items():
            # An iteration's place in the data shows in the batches.
            if not isinstance(piece, Iteration) and not slot_of(piece).reads_clock:
                for key, value in attached_state.own_state(piece).items():
                    yield Sort.STATE, name if key == keys.EXTRA_STATE else f"{name}.{key}", value
        for name, module in inventory.metrics.items():
            yield Sort.STATE, name, attached_state.metric_states(module)
        for name, thing in inventory.objects.items():
            if not any(thing is data for data in self._data.values()):
                yield Sort.STATE, name, _in_order(thing.state_dict())

    def _entries(self, item: Item, names: Names, changed: set[Any] | None) -> Values:
        if isinstance(item, Contents):
            is_brief = item.briefly and not pandas_tables.is_table(item.thing)
            found = {WHOLE: marks.mark(item.thing, briefly=True) if is_brief else item.thing}
        elif isinstance(item, Items):
            by_key = isinstance(item.thing, dict) and len(item.before) <= _MOST_NAMES
            found = {key: item.thing.get(key, _GONE) for key in item.before} if by_key else {}
            found[WHOLE] = {k: v for k, v in item.thing.items() if k not in found} if by_key else item.thing
        elif isinstance(item, Entries):
            now = item.read()
            found = {key: now.get(key, _GONE) for key in (now if changed is None else changed)}
        else:
            return {}
        sort = Sort.DATA if item.stage else Sort.GENERATOR if randomness.is_generator(item.thing) else Sort.STATE
        return {
            self._name(sort, name): digest(value)
            for key, value in found.items()
            if (name := names.of(item.owner, item.path_of(key)))
        }


def _in_order(state: Any) -> Any:
    """A ``state_dict`` that was loaded may have its keys in another order."""
    if isinstance(state, dict):
        return {key: _in_order(state[key]) for key in sorted(state, key=str)}
    return list(map(_in_order, state)) if type(state) is list else state

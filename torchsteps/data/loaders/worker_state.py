"""What a loader's worker remembers: generators, and what loading has changed in the dataset and its transforms."""

import itertools
import operator
import os
import pickle
import random
from collections.abc import Iterator, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from ...integrations import numpy
from ...state import kinds, walk
from ...state.undo import Backup
from ...support import randomness
from ...support.tensors import raw_bytes
from .. import inspection, nearby
from ..own_datasets import FILE, OwnDatasets
from ..small_values import MUTABLE, can_be_carried

Changes = dict[str, bytes | None]  # pickled values by name, or None for one that is no longer carried
# These begin the names, which are stored.
_GENERATOR, _ATTRIBUTE, _ITEMS = "generator ", "attribute ", "items "
WARMS_UP = "warms up"  # Its first load has made things that cannot be carried, such as an open file.
_ABSENT = object()


class WorkerState(Mapping[str, Any]):
    """It never changes. The values stay pickled until a checkpoint or a new worker needs them."""

    def __init__(self, pickled: Mapping[str, bytes] | None = None) -> None:
        self.pickled = pickled or {}

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        if isinstance(values, cls):
            return values
        return cls({name: pickle.dumps(value) for name, value in values.items()})

    def changed(self, changes: Changes) -> "WorkerState":
        if not changes:
            return self
        return WorkerState({name: value for name, value in {**self.pickled, **changes}.items() if value is not None})

    def __getitem__(self, name: str) -> Any:
        return pickle.loads(self.pickled[name])

    def __contains__(self, name: object) -> bool:
        return name in self.pickled

    def __iter__(self) -> Iterator[str]:
        return iter(self.pickled)

    def __len__(self) -> int:
        return len(self.pickled)


class _Watched:
    """The attributes of an object, or the items of a container."""

    def __init__(self, name: str, contents: Any, has_attributes: bool) -> None:
        self.name, self.contents, self.has_attributes = name, contents, has_attributes
        self.values = contents.values() if isinstance(contents, dict) else contents  # It stays up to date.
        self.is_short = has_attributes or len(contents) <= nearby.LONG
        self.size = len(contents)
        self.seen: Any = dict(contents) if has_attributes else list(self.values if self.is_short else ())
        self.changed: set[str] = set()  # the attributes that have ever changed

    def values_seen(self) -> Any:
        return self.seen.values() if self.has_attributes else self.seen

    def has_moved(self) -> bool:
        return len(self.contents) != self.size or not all(map(operator.is_, self.values, self.values_seen()))


class WorkerTracker:
    """Lives in a worker. All that it does for each batch takes a few microseconds for each generator.

    Args:
        parts: The dataset and the function that collates.
        is_trusted: Whether the dataset tells its own state, so that only its generators are carried.

    Attributes:
        datasets: The map-style ones. A stream finds its place in a file of its own by reading.
        has_left_out: Whether the latest look has seen a change that cannot be carried, such as a cache that fills.
        made: What it has found new in attributes, and that cannot be carried.
    """

    def __init__(self, parts: list[Any], is_trusted: bool = False) -> None:
        self._parts, self._is_trusted = parts, is_trusted
        self.datasets = OwnDatasets(parts[:1] if inspection.is_map_style(parts[0]) else nearby.map_style_near(parts[0]))
        self.has_left_out = False
        self.made: list[Any] = []
        self.known: dict[int, Any] = {}
        self._generators: dict[str, Any] = {}  # but for those in attributes, which may be replaced
        self._slots: dict[str, tuple[dict[str, Any], str]] = {}
        self._watched: dict[str, _Watched] = {}
        self._moving: list[_Watched] = []
        self._first_pids: set[str] | None = None  # the attributes in which the first load has noted this process
        self._of_numpy: tuple[bytes | None, Any] = None, None  # its latest words and state
        self.search()
        self._blank = [x for x in self.known.values() if type(x) is list and len(x) > nearby.LONG and _is_blank(x)]
        self._has_filled_blanks = False

    def search(self) -> None:
        things = nearby.things_near(self._parts)
        for name, thing in things.items():
            if id(thing) not in self.known:
                self.known[id(thing)] = thing
                self._watch(name, thing)
        for watched in self._watched.values():
            if watched.has_attributes:
                self._note_slots(watched)
        in_slots = {id(contents.get(key)) for contents, key in self._slots.values()}
        own = {name: x for name, x in things.items() if randomness.is_own_generator(x) and id(x) not in in_slots}
        self._generators = {_GENERATOR + name: generator for name, generator in own.items()}
        self._settle()

    def _watch(self, name: str, thing: Any) -> None:
        """A container that loading has made is carried as the attribute that holds it."""
        if not issubclass(type(thing), MUTABLE):
            if (attributes := _attributes_in(thing)) is not None:
                self._watched.setdefault(name, _Watched(name, attributes, has_attributes=True))
        elif self._first_pids is None:
            self._watched[name] = _Watched(name, thing, has_attributes=False)

    def _note_slots(self, holder: _Watched) -> None:
        for key, value in holder.contents.items():
            if randomness.is_own_generator(value):
                self._slots[f"{_GENERATOR}{holder.name}/{key}"] = holder.contents, key

    def _settle(self) -> None:
        """All that has not moved so far is looked at in one go."""
        self._still = [x for x in self._watched.values() if x not in self._moving and not self._is_trusted]
        self._contents = [watched.contents for watched in self._still]
        self._sizes = [watched.size for watched in self._still]
        self._views = [watched.values for watched in self._still if watched.is_short]
        self._values = [value for watched in self._still for value in watched.values_seen()]

    def _all_generators(self) -> dict[str, Any]:
        in_slots = {name: contents.get(key) for name, (contents, key) in self._slots.items()}
        return self._generators | {name: value for name, value in in_slots.items() if randomness.is_generator(value)}

    def generator_states(self) -> dict[str, Any]:
        states = {randomness.PYTHON: random.getstate(), randomness.TORCH: _state_of(torch.default_generator)}
        if generator := numpy.global_generator():
            words, (earlier, state) = numpy.words_of_global_generator(), self._of_numpy
            if words is None or words != earlier or state["has_gauss"]:  # A normal that it has kept takes no draw.
                state = _without_arrays(numpy.generator_state(generator))
            self._of_numpy = words, state
            states[randomness.NUMPY] = state
        return states | {name: _state_of(generator) for name, generator in self._all_generators().items()}

    def own_state(self) -> WorkerState:
        """Without the global generators."""
        return WorkerState.of(self.look() | {name: _state_of(x) for name, x in self._all_generators().items()})

    def after_first_load(self) -> None:
        """That may have made generators, and noted which process has made them."""
        self._first_pids = set()
        names = set(self._all_generators())
        self.search()
        self.datasets.look()
        self._has_filled_blanks = not all(map(_is_blank, self._blank))  # They are too long to look at in each batch.
        self._first_pids = {name for name, value in self.look().items() if _is_pid(value)}
        self.has_left_out |= bool(self._first_pids or self._all_generators().keys() - names)

    def look(self) -> dict[str, Any]:
        """The attributes and containers that have changed since the worker began, as far as they can be carried."""
        self.has_left_out, self.made = self._has_filled_blanks, []
        values = itertools.chain.from_iterable(self._views)
        if list(map(len, self._contents)) != self._sizes or not all(map(operator.is_, values, self._values)):
            self._moving += [watched for watched in self._still if watched.has_moved()]
            self._settle()
        found: dict[str, Any] = {}
        for watched in self._moving:
            if watched.has_attributes:
                found |= self._attributes_of(watched)
            elif can_be_carried(watched.contents):
                found[_ITEMS + watched.name] = _plain_copy(watched.contents)
            else:
                self.has_left_out = True
        if self.has_left_out and self.datasets.files:  # It may have gone on to another.
            self.datasets.look()
        return found | self.datasets.state()

    def _attributes_of(self, holder: _Watched) -> dict[str, Any]:
        new = {key for key, value in holder.contents.items() if value is not holder.seen.get(key, _ABSENT)}
        holder.seen = dict(holder.contents)
        holder.changed |= new
        self._note_slots(holder)
        found = {}
        for key in holder.changed & holder.contents.keys():
            name, value = f"{_ATTRIBUTE}{holder.name}/{key}", holder.contents[key]
            if can_be_carried(value):
                if not (_is_pid(value) and name in (self._first_pids or ())):
                    found[name] = value
            elif not randomness.is_generator(value):
                self.has_left_out |= key in new or walk.is_container(value)
                self.made += [value] if key in new else []
        return found

    def all_values(self) -> dict[str, Any]:
        """As if all had changed."""
        self._moving = list(self._watched.values())
        for watched in self._moving:
            watched.changed = set(watched.contents) if watched.has_attributes else set()
        return {name: value for name, value in self.look().items() if not _is_pid(value)}

    def lacks_generators_of(self, state: WorkerState) -> bool:
        own = self._all_generators()
        return any(name.startswith(_GENERATOR) and name not in own for name in state)

    def put(self, state: WorkerState) -> None:
        self.datasets.put(state)
        with self.datasets.shards_kept():
            self._put_values(state)

    def fill_caches(self, state: WorkerState) -> bool:
        """Before any load. Returns whether the datasets have loaded the samples that they had cached in that state."""
        cached = self.datasets.cached
        if not cached or any(cached.indices()):
            return False
        backup = Backup(self._parts, values=False)
        self._put_values(state)
        wanted = cached.indices()
        backup.put_back()
        return cached.fill(wanted)

    def _put_values(self, state: WorkerState) -> None:
        if randomness.TORCH in state:
            _set_state(torch.default_generator, state[randomness.TORCH])
        if randomness.PYTHON in state:
            random.setstate(state[randomness.PYTHON])
        if randomness.NUMPY in state and (generator := numpy.global_generator()):
            _set_state(generator, state[randomness.NUMPY])
            self._of_numpy = None, None
        for name, generator in self._all_generators().items():
            if name in state:
                _set_state(generator, state[name])
        for name in state:
            if name.startswith(_ATTRIBUTE):
                holder, _, key = name.removeprefix(_ATTRIBUTE).rpartition("/")
                if holder in self._watched:
                    self._watched[holder].contents[key] = state[name]
                    self._keep_watching(self._watched[holder]).changed.add(key)
            elif name.startswith(_ITEMS) and name.removeprefix(_ITEMS) in self._watched:
                _fill(self._keep_watching(self._watched[name.removeprefix(_ITEMS)]).contents, state[name])

    def _keep_watching(self, watched: _Watched) -> _Watched:
        if watched not in self._moving:
            self._moving.append(watched)
            self._settle()
        return watched


def whole_state(parts: list[Any]) -> dict[str, bytes]:
    """Asked of a worker that was started without us, so that nobody knows what has changed in it."""
    tracker = WorkerTracker(parts)
    return dict(WorkerState.of(tracker.all_values() | tracker.generator_states()).pickled)


def beyond(parts: list[Any], states: list[dict[str, bytes]]) -> list[WorkerState]:
    """Those of :func:`whole_state`, without the values that this process has too."""
    own = WorkerState.of(WorkerTracker(parts).all_values()).pickled
    changed = [{name: x for name, x in state.items() if own.get(name) != x} for state in states]
    unknown = {WARMS_UP: pickle.dumps(True)}  # The values may go with anything.
    return [WorkerState(state | unknown if holds_values(state) else state) for state in changed]


def holds_values(state: Mapping[str, Any]) -> bool:
    return any(name.startswith((_ATTRIBUTE, _ITEMS, FILE)) for name in state)


def _attributes_in(thing: Any) -> dict[str, Any] | None:
    """The very dict that holds them. No code of the thing's runs."""
    is_object = kinds.kind_of_class(type(thing)) is kinds.ATTRIBUTES or issubclass(type(thing), walk.DATA)
    if not is_object or not type(thing).__dictoffset__ or walk.is_at_work(thing):
        return None
    attributes = object.__getattribute__(thing, "__dict__")
    return attributes if type(attributes) is dict else None


def _is_blank(items: list[Any]) -> bool:
    return all(item is None for item in items)


def _is_pid(value: Any) -> bool:
    return type(value) is int and value == os.getpid()


def _plain_copy(container: Any) -> Any:
    return list(container.items()) if isinstance(container, dict) else list(container)


def _fill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in items:
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def _state_of(generator: Any) -> Any:
    """As a value that is quick to compare and to pickle."""
    state = randomness.get_state(generator)
    return bytes(raw_bytes(state)) if isinstance(state, Tensor) else _without_arrays(state)


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return [state.dtype.str, state.tobytes()] if numpy.is_array(state) else state


def _with_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _with_arrays(value) for key, value in state.items()}
    return numpy.array_of(*state) if isinstance(state, list) else state


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(state, bytes):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    else:
        randomness.set_state(generator, _with_arrays(state))

"""When the run has changed things. That tells a cache from state, which no look at its code could."""

import itertools
import operator
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from ...data.iterator_memory import Unseen
from ...engine.context.context import running
from ...engine.pieces.inventory import Inventory
from ...integrations.numpy import is_array
from ...results.run_state import Loop
from ...state import heaps, hooks, kinds, packages, variables
from ...state.digest import digest
from ...state.kind_bases import ABSENT, Container, Leaf, pairs, values_of
from ...state.nodes import WHOLE, Change, Side, same
from ...support import randomness, torch_private
from . import setting_traces
from .owners import MODULE_ATTRIBUTES
from .run_snapshot import RunSnapshot
from .under_way import UnderWay

_LOADS_WATCHED = 2  # The first also draws the seed of a shuffle.
Place = tuple[Side, Any]  # and a key


class _FirstValue(NamedTuple):
    mark: Any
    loop: Loop | None
    batches: int


def is_set_up(value: Any, snapshot: RunSnapshot) -> bool:
    """Whether it is a file, a bar or the like, which is no state: the next process makes its own."""
    cls = type(value)
    items = values_of(value) if cls in (list, tuple, dict) and value else [value]
    if all(issubclass(type(item), Unseen) for item in items):
        return True
    if isinstance(kinds.kind_of_class(cls), (kinds.Constant, kinds.Queue)):
        return cls.__module__ == "logging" or variables.is_module(value) or bool(packages.ties_in(value))
    if kinds.kind_of_class(cls) is not kinds.ATTRIBUTES or value is ABSENT or id(value) in snapshot.nodes:
        return False
    module = str(cls.__module__)
    if module.startswith("torchsteps.") and not module.startswith(("torchsteps.results", "torchsteps.data")):
        return not hasattr(value, "forward")
    return not snapshot.reach.is_own(module) and bool(packages.ties_in(value))


class WhenChanged:
    """Looks as the batches begin, after the first batch of each stage, and around the first loads of its data.

    Args:
        built: The names of the buffers that earlier runs of the pipeline have made.

    Attributes:
        under_way: That of each stage's data, by its name.
    """

    def __init__(self, snapshot: RunSnapshot, inventory: Inventory, built: Collection[str | None]) -> None:
        self._snapshot = snapshot
        self.under_way: dict[str | None, UnderWay] = {}
        self._looks = 0
        self._first_seen: dict[Place, int] = {}
        self._first_batches: set[int] = set()  # the numbers of those looks
        self._made_once: dict[Place, _FirstValue] = {}
        self._traces: dict[Place, set[setting_traces.Trace]] = {}  # those that each look has seen
        self._settings_behind: dict[Place, dict[str, str]] = {}
        self._usual_sizes = setting_traces.usual_sizes(snapshot, inventory)
        self._first_buffers = {
            side: {key for key in _buffers_of(side) if not built or side.node.name_of(key) not in built}
            for side in snapshot.sides
            if side.kind is MODULE_ATTRIBUTES
        }
        self._loops = list(running.run.loops)
        self._batches: dict[Loop, int] = {}
        self._has_begun = False
        self._logs: dict[int, tuple[list[Any], list[Any]]] = {}
        self._loads_left: dict[str, int] = {}
        self._loaded: dict[Place, Any] = {}  # what loading has left there
        self._loaded_without_chance: set[Place] = set()
        self._replaced: set[Place] = set()  # where loading has found something already

    @property
    def _holders(self) -> list[Side]:
        return [side for side in self._snapshot.sides if not isinstance(side.kind, Leaf) and not side.is_heap]

    def between_batches(self) -> None:
        if not self._has_begun:
            self._begin()
        elif self._loops and (loop := running.run.loop) in self._loops and loop.batches_begun > self._batches[loop]:
            self._loops.remove(loop)
            self._after_first_batch(loop)

    def _begin(self) -> None:
        """What ``before_batches`` has set up, it sets up in each process."""
        self._has_begun = True
        self._batches = {loop: loop.batches_begun for loop in self._loops}
        for side in self._holders:
            if side.kind is hooks.HOOKS:
                side.thing.leave_the_new_alone()
        changes = list(self._snapshot.changes(self._holders))
        self.look(changes)

    def _after_first_batch(self, loop: Loop) -> None:
        changes = [x for x in self._snapshot.wanted_changes(self._holders) if (x.side, x.key) not in self._first_seen]
        self.look(changes)
        self._first_batches.add(self._looks)
        changes = [change for change in changes if change.key is not WHOLE and not change.unit.is_tool]
        filled = {change.side for change in changes if _was_empty(change.first) and type(change.value) is not bool}
        for change in changes:
            if change.side in filled and (_was_empty(change.first) or type(change.value) is bool):
                self.note_made_once(change, loop)

    def look(self, changes: Iterable[Change]) -> None:
        self._looks += 1
        for change in changes:
            self._first_seen.setdefault((change.side, change.key), self._looks)
            if change.key is not WHOLE and _was_empty(change.first) and not change.unit.is_tool:
                self._note_traces(change)
        for change in self.new_buffers():
            self._note_traces(change)

    def new_buffers(self) -> Iterator[Change]:
        """Those that the run has filled or registered, and that their module's ``state_dict`` holds."""
        for side, first in self._first_buffers.items():
            yield from (Change(side, name, item) for name, item in _buffers_of(side).items() if name not in first)

    def _note_traces(self, change: Change) -> None:
        place = change.side, change.key
        if self._traces.get(place) != set() and not _was_empty(change.value):
            now = {x for x in setting_traces.traces_in(change.value, self._snapshot) if x.size not in self._usual_sizes}
            if not self._traces.setdefault(place, now) <= now:
                self._traces[place] &= now
                self._settings_behind.pop(place, None)

    def settings_behind(self, change: Change) -> dict[str, str]:
        """Those that have left their trace in something that the run has made."""
        place, maker = (change.side, change.key), change.side.node.nearest_object
        if self._traces.get(place) and place not in self._settings_behind:
            self._settings_behind[place] = setting_traces.settings_with(self._traces[place], maker, self._snapshot)
        return self._settings_behind.get(place, {})

    def came_together(self, a: Change, b: Change) -> bool:
        return self._first_seen.get((a.side, a.key)) == self._first_seen.get((b.side, b.key))

    def came_with_a_first_batch(self, change: Change) -> bool:
        return self._first_seen.get((change.side, change.key)) in self._first_batches

    def note_made_once(self, change: Change, loop: Loop | None = None) -> None:
        value = self._mark(change.value)
        self._made_once[change.side, change.key] = _FirstValue(value, loop, loop.batches_begun if loop else 0)

    def is_made_once(self, change: Change) -> bool:
        """Whether a first batch has made it, and later batches have left it so. It may follow from settings."""
        first = self._made_once.get((change.side, change.key))
        if first is None or (first.loop is not None and first.loop.batches_begun <= first.batches):
            return False
        if self._mark(change.value) != first.mark:
            del self._made_once[change.side, change.key]
            return False
        return True

    def _mark(self, value: Any) -> Any:
        objects = heaps.probe([value], most=heaps.LARGE).objects
        return (id(value), objects) if objects > heaps.LARGE else digest(value, self._snapshot.is_the_scripts)

    def has_only_grown(self, log: list[Any]) -> bool:
        """Since the last time that this was asked."""
        before = self._logs.get(id(log), (log, []))[1]
        self._logs[id(log)] = log, list(log)
        return len(log) >= len(before) and all(map(operator.is_, log, before))

    # Loading

    def watch_loads(self, group: str, batches: Iterator[Any]) -> Iterator[Any]:
        sides = self._caches_of(group)
        if not sides or not self._loads_left.setdefault(group, _LOADS_WATCHED):
            return batches
        return itertools.chain(self._first_loads(group, sides, batches), batches)

    def _first_loads(self, group: str, sides: list[Side], batches: Iterator[Any]) -> Iterator[Any]:
        while self._loads_left[group]:
            before = self._before_loading(sides)
            batch = list(itertools.islice(batches, 1))
            if not batch:
                return
            self._loads_left[group] -= 1
            self._note_loading(*before)
            yield batch.pop()

    @contextmanager
    def setting_up(self, group: str) -> Iterator[None]:
        """Around the loads of a resume's own. However many there are, they count as one that came before the run's."""
        looks, drawn = self._before_loading(self._caches_of(group))
        yield
        for side, then in looks.items():
            for key, _ in _differences(side, then):
                if key is not WHOLE and (_was_empty(then.get(key)) or then[key] is self._loaded.get((side, key))):
                    self._loaded.pop((side, key), None)
                    then.pop(key, None)
        self._note_loading(looks, drawn)

    def _caches_of(self, group: str) -> list[Side]:
        return [side for side in self._snapshot.sides if side.node.group == group and _may_be_a_cache(side)]

    def _before_loading(self, sides: list[Side]) -> tuple[dict[Side, Any], list[Any]]:
        return {side: _quick_look(side) for side in sides}, self._drawn()

    def _drawn(self) -> list[Any]:
        generators = [side.thing for side in self._snapshot.sides if isinstance(side.kind, kinds.Generator)]
        return [randomness.capture(devices=False), *map(randomness.get_state, generators)]

    def _note_loading(self, looks: dict[Side, Any], drawn: list[Any]) -> None:
        has_drawn = not randomness.same(drawn, self._drawn())
        for side, then in looks.items():
            for key, value in _differences(side, then):
                if key is not WHOLE and not _was_empty(then.get(key)):  # A resume may have put that there.
                    self._replaced.add((side, key))
                self._loaded.setdefault((side, key), value)
                if not has_drawn:
                    self._loaded_without_chance.add((side, key))

    def _place_in_loading(self, change: Change) -> Place:
        return change.side, WHOLE if isinstance(change.side.kind, Container) else change.key

    def is_by_loading(self, change: Change) -> bool:
        return self._place_in_loading(change) in self._loaded

    def first_loaded(self, change: Change) -> Any:
        return self._loaded.get((change.side, change.key))

    def is_filled_by_loading(self, change: Change) -> bool:
        """Whether loading has only filled what was empty, and with more than counts."""
        place = self._place_in_loading(change)
        if place not in self._loaded or place in self._replaced or isinstance(change.side.kind, Leaf):
            return False
        if place[1] is not WHOLE:
            return _was_empty(change.first) and change.value is self._loaded[place] and not _is_number(change.value)
        side, now = change.side, change.side.parts()
        if isinstance(side.kind, kinds.Set) or (isinstance(now, list) and len(now) != len(side.before)):
            return False
        now = dict(pairs(now))
        is_intact = all(old is None or now.get(key, ABSENT) is old for key, old in pairs(side.before))
        return is_intact and not all(_is_number(x) or x is None for x in values_of(now))

    def is_left_by_a_cycle(self, change: Change) -> bool:
        """Whether it is an iterator or a queue in the data, which a resume makes again as it reads."""
        under_way = self.under_way.get(change.side.node.group)
        return under_way is not None and under_way.has(change)

    def is_filled_without_chance(self, change: Change) -> bool:
        """Then loading again gives the same."""
        return self._place_in_loading(change) in self._loaded_without_chance and self.is_filled_by_loading(change)


def _buffers_of(side: Side) -> dict[str, Any]:
    passing = torch_private.unsaved_buffers(side.thing)
    return {name: x for name, x in torch_private.buffers(side.thing).items() if x is not None and name not in passing}


def _was_empty(value: Any) -> bool:
    return value is ABSENT or value is None


def _is_number(value: Any) -> bool:
    return type(value) in (int, float, bool)


def is_flag(value: Any) -> bool:
    """Whether it may say that something else has been made."""
    if isinstance(value, Tensor) or is_array(value):
        return "bool" in str(value.dtype)
    return value is True or (type(value) is list and True in map(same, value, itertools.repeat(True)))


def _may_be_a_cache(side: Side) -> bool:
    if isinstance(side.kind, Leaf):
        return side.node.holds_samples and is_flag(side.thing)
    is_in_reach = side.node.holds_samples or side.node.is_outside
    return is_in_reach and side.kind is not kinds.TRAINING and not isinstance(side.kind, kinds.FunctionAttributes)


def _quick_look(side: Side) -> Any:
    if isinstance(side.kind, Leaf):
        return side.mark(briefly=False)
    return len(side.thing) if side.is_heap and not isinstance(side.kind, kinds.List) else side.parts()


def _differences(side: Side, then: Any) -> list[tuple[Any, Any]]:
    now = _quick_look(side)
    if isinstance(side.kind, Leaf) or type(now) is int:
        return [] if now == then else [(WHOLE, None)]
    if isinstance(side.kind, Container):
        is_same = len(now) == len(then) and all(map(same, values_of(now), values_of(then)))
        return [] if is_same else [(WHOLE, None)]
    return [(key, value) for key, value in now.items() if not same(value, then.get(key, ABSENT))]

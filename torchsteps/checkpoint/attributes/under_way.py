"""The iterators and queues that are under way in one stage's data. No checkpoint holds them: a resume reads again."""

import inspect
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.utils.data import DataLoader

from ...data import inspection
from ...data.cursor import DataCursor
from ...data.iterator_memory import Unseen
from ...data.leftovers import QUEUES
from ...data.open_files import is_being_read
from ...state import kinds, packages, walk
from ...state.kind_bases import ABSENT, Holder, Leaf, pairs, values_of
from ...state.nodes import WHOLE, Change, Node, Side
from ...support import torch_private
from .run_snapshot import RunSnapshot


class UnderWay:
    """Serves one run.

    Args:
        group: The name of the data in the snapshot.
        others: The cursors of the other stages.
        first_loaded: What the first loads have left in the place of a change.
    """

    def __init__(
        self,
        snapshot: RunSnapshot,
        group: str,
        cursor: DataCursor,
        others: list[DataCursor],
        first_loaded: Callable[[Change], Any],
    ) -> None:
        self._snapshot, self._leftovers, self._earlier = snapshot, cursor.rewinder.leftovers, cursor.earlier
        self._others, self._files, self._first_loaded = others, cursor.rewinder.files, first_loaded
        self._begun = [(x, name) for x, name, it in self._leftovers.iterators() if torch_private.is_of_a_loader(it)]
        self._sides: dict[Side, None] = {}  # those that a resume reads again in this process
        self._in_workers: set[Side] = set()
        self._in_lasting_streams: list[Any] = []  # iterators, of which each persistent worker goes on with a copy
        loaded_here = set(map(id, cursor.rewinder.own_datasets.datasets))  # No resume loads their samples again.
        for side in snapshot.sides:
            is_its_own = side.node.group == group and not side.is_heap and not _is_of_a_tool(side.node)
            if is_its_own and loaded_here.isdisjoint(_ids_above(side.node)):
                self._sort(side, _loaders_of_dataset(side.node, cursor.rewinder.loaders))

    def _sort(self, side: Side, loaders: list[DataLoader[Any]]) -> None:
        """No resume loads the samples of a map-style dataset again."""
        is_map_style = any(map(inspection.has_sampler, loaders))
        if any(map(inspection.workers_of, loaders)):
            self._in_workers.add(side)
            is_lasting = not is_map_style and any(map(inspection.has_persistent_workers, loaders))
            if is_lasting and isinstance(side.kind, kinds.Stream):
                self._in_lasting_streams.append(side.thing)
        elif not is_map_style and isinstance(side.kind, (Holder, kinds.Stream, kinds.Queue)):
            self._sides[side] = None

    def _is_shared(self, thing: Any) -> bool:
        return any(id(thing) in other.rewinder.known for other in self._others)

    def has(self, change: Change) -> bool:
        """Whether a resume makes that change again. It cannot if two stages take turns with one iterator."""
        if change.side in self._in_workers:
            return isinstance(change.side.kind, kinds.Stream)
        if change.side not in self._sides or (self._earlier.has_seen_one_last and self._is_shared(change.side.thing)):
            return False
        return self._is_under_way(change)

    def _is_under_way(self, change: Change) -> bool:
        return any(map(self._runs, self._values(change))) or self._is_a_later_shard(change)

    def _is_a_later_shard(self, change: Change) -> bool:
        """Whether a dataset has put one open thing in the place of another, and may have noted which it has now."""
        side, value = change.side, change.value
        if side.kind is not kinds.ATTRIBUTES or not side.node.holds_samples or issubclass(type(value), Iterator):
            return False
        if packages.keeps_its_own_state(type(side.thing)) or not packages.ties_in(value):
            return False
        earlier = [x for x in (change.first, self._first_loaded(change)) if x is not value and type(x) is type(value)]
        has_notes = any(type(other.value) in (int, str) for other in side.changes(thoroughly=False))
        return has_notes and bool(earlier or self._earlier.cycles)

    def _values(self, change: Change) -> list[Any]:
        if isinstance(change.side.kind, Leaf):
            return [change.value]
        values = values_of(change.value) if change.key is WHOLE else [change.value]
        is_lost_with_them = change.key is WHOLE  # A container is saved whole or not at all.
        return [x for x in values if x is not ABSENT and (is_lost_with_them or id(x) not in self._snapshot.nodes)]

    def _runs(self, value: Any) -> bool:
        """Whether it is or holds one. A tap, or a list of them, looks after its own place."""
        if type(value) in kinds.ATOMS:
            return False
        return any(map(self._cannot_be_saved, walk.search(value, self._is_entered)))

    def _cannot_be_saved(self, found: walk.Found) -> bool:
        thing, leftovers = found.thing, self._leftovers
        if isinstance(thing, Unseen):
            return any(step.is_attribute for step in found.path())
        if issubclass(type(thing), QUEUES):
            return bool(leftovers.has_own_threads or leftovers.has_lasting_thread or thing.empty())
        if is_being_read(thing) and not any(step.is_attribute for step in found.path()):
            return not self._snapshot.is_the_scripts(thing)
        if _is_opaque_iterator(thing):
            return True
        is_in_an_iterator = found.holder is not None and issubclass(type(found.holder.thing), Iterator)
        return is_in_an_iterator and walk.is_live(thing) and not self._snapshot.is_the_scripts(thing)

    def _is_entered(self, found: walk.Found) -> bool:
        thing = found.thing
        return not (self._snapshot.is_the_scripts(thing) or isinstance(thing, Unseen)) and walk.is_open(found)

    def _changes(self) -> list[Change]:
        changes = list(self._snapshot.wanted_changes(list(self._sides)))
        dropped = {id(x) for change in changes for x in _replaced_by(change)}
        return [x for x in changes if id(x.side.thing) not in dropped and self._is_under_way(x)]

    def things(self) -> dict[str, Any]:
        """By name, those that have not ended. The snapshot does not see all that the script has begun."""
        found = {
            f"{change.name} {number}": value
            for change in self._changes()
            for number, value in enumerate(self._values(change))
            if not self._is_spent(value)
        }
        others = [*self._out_of_sight(), *self._files.untold()]
        return found | {f"begun {number}": thing for number, thing in enumerate(others)}

    def _is_spent(self, thing: Any) -> bool:
        """A generator of the script's is not: the next process has it with all its items."""
        if type(thing) is types.GeneratorType:
            return thing.gi_frame is None and not self._snapshot.is_the_scripts(thing)
        if issubclass(type(thing), threading.Thread):
            queues = [part for part in kinds.attributes(thing).values() if issubclass(type(part), QUEUES)]
            return not thing.is_alive() and all(map(self._is_spent, queues))
        return issubclass(type(thing), QUEUES) and thing.empty()

    def _out_of_sight(self) -> list[Any]:
        """The next process has a pass of the script's own in an attribute, whatever has taken its place here."""
        return [*(kinds.attributes(holder).get(name) for holder, name in self._begun), *self._elsewhere()]

    def _elsewhere(self) -> list[Any]:
        leftovers = self._leftovers
        threads = [x for x in leftovers.threads if leftovers.has_lasting_thread or isinstance(x, Iterator)]
        return [*(thread for thread in threads if thread.is_alive()), *self._in_lasting_streams]

    # Whether a cycle goes on with them

    def places(self) -> list[Any] | None:
        """The attributes, variables and items that hold those things. None if another could not stand in for one."""
        changes = [change for change in self._changes() if not all(map(self._is_spent, self._values(change)))]
        places = [(change.side, change.key) for change in changes]
        attributes = {id(side.thing): side for side in self._sides if side.kind is kinds.ATTRIBUTES}
        for holder, name in self._begun:
            if id(holder) not in attributes:
                return None
            places.append((attributes[id(holder)], name))
        if self._elsewhere() or self._files.untold() or any(key is WHOLE for _, key in places):
            return None
        return [(_name_of(side), key) for side, key in places]

    @contextmanager
    def replaced(self, places: list[Any], make: Callable[[], Any]) -> Iterator[None]:
        """Inside, each of :meth:`places` holds a thing that ``make`` gives."""
        sides = {_name_of(side): side for side in self._sides}
        with ExitStack() as stack:
            for name, key in places:
                side = sides[name]
                stack.callback(side.put, key, dict(pairs(side.parts())).get(key, ABSENT))
                side.put(key, make())
            yield

    # Another attempt

    def can_begin_anew(self) -> bool:
        """Whether all could be made as the script made it, after it has been read."""
        if self._out_of_sight() or self._leftovers.has_lasting_thread or not self._files.can_go_back:
            return False
        if not all(each.empty() for each in self._leftovers.queues):
            return False
        return all(self._snapshot.maker_of(x) and not self._is_shared(x.thing) for x in self._of_the_script())

    def _of_the_script(self) -> list[Node]:
        return [side.node for side in self._sides if isinstance(side.kind, kinds.Stream)]

    def begin_anew(self) -> None:
        """Only if that can be done."""
        for change in self._changes():
            if not isinstance(change.side.kind, Leaf):
                change.undo()
        for node in self._of_the_script():
            if inspect.getgeneratorstate(node.thing) != inspect.GEN_CREATED:
                self._make_again(node)

    def _make_again(self, node: Node) -> None:
        """The snapshot takes the new generator for the script's."""
        make = self._snapshot.maker_of(node)
        assert make is not None
        old, new = node.thing, make()
        for side, key in self._snapshot.places_of(old):
            side.put(key, new)
            side.before[key] = new
        self._snapshot.nodes[id(new)] = self._snapshot.nodes.pop(id(old))
        node.thing = node.sides[0].thing = new
        old.close()


def _name_of(side: Side) -> str:
    return f"{side.node.address} {side.kind.name}"


def _loaders_of_dataset(node: Node, loaders: list[DataLoader[Any]]) -> list[DataLoader[Any]]:
    """Those whose dataset it is a part of."""
    above = _ids_above(node)
    return [loader for loader in loaders if id(loader.dataset) in above]


def _ids_above(node: Node) -> set[int]:
    return {id(step.thing) for step in (node.root, *node.path())}


def _is_of_a_tool(node: Node) -> bool:
    """What a library counts in a variable of its own is none of the data's."""
    return node.is_outside and node.root.unit is not None and node.root.unit.is_tool


def _replaced_by(change: Change) -> list[Any]:
    if isinstance(change.side.kind, Leaf):
        return []
    if change.key is WHOLE:
        return list(values_of(change.side.before))
    return [] if change.first is change.value else [change.first]


def _is_opaque_iterator(thing: Any) -> bool:
    cls = type(thing)
    if isinstance(kinds.kind_of_class(cls), kinds.Stream) or torch_private.is_of_a_loader(thing):
        return True
    return issubclass(cls, threading.Thread) and issubclass(cls, Iterator)

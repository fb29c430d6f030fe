"""The settings that show in what a run has built, as the size of a buffer does, or the decay in a helper.

If the run has changed that thing since, it can be neither kept nor built again once such a setting is edited.
"""

import collections
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader

from ...data.batches import Batches
from ...engine.pieces.inventory import Inventory
from ...state import kinds, walk
from ...state.nodes import Node
from . import start_values
from .run_snapshot import RunSnapshot

_MOST_PARTS = 50


class Trace(NamedTuple):
    text: str  # as a setting has it
    size: int = 0  # if it is one
    helper: type | None = None  # the class of an object in it, which may have read the setting


def traces_in(value: Any, snapshot: RunSnapshot) -> set[Trace]:
    """The sizes in something that the run has made, and the numbers that its objects hold."""

    def enters(found: walk.Found) -> bool:
        if walk.is_container(found.thing):
            return len(found.thing) <= _MOST_PARTS
        return not snapshot.is_the_scripts(found.thing) and (
            walk.is_helper(found) or isinstance(found.thing, nn.Module)
        )

    traces: set[Trace] = set()
    for found in itertools.islice(walk.search(value, enters), _MOST_PARTS):
        if snapshot.is_the_scripts(found.thing):
            continue
        traces.update(Trace(str(size), size) for size in _sizes_of(found.thing))
        if found.entered and not walk.is_container(found.thing):
            numbers = [part for part in kinds.attributes(found.thing).values() if type(part) in (int, float)]
            traces.update(Trace(repr(number)) for number in numbers if number not in (0, 1))
            traces.add(Trace("", helper=type(found.thing)))
    return {trace for trace in traces if trace.size != 1}


def usual_sizes(snapshot: RunSnapshot, inventory: Inventory) -> set[int]:
    """Those that need no setting to explain them: of a batch, and of what a model puts out. A resume compares both."""
    things = [node.thing for node in snapshot.nodes.values()]
    sizes = {thing.batch_size for thing in things if issubclass(type(thing), (DataLoader, Batches))}
    for module in inventory.modules.values():
        for last in list(module.parameters())[-1:]:
            sizes.update(() if is_lazy(last) else last.shape[:1])
    return set(filter(None, sizes))


def _sizes_of(thing: Any) -> Iterator[int]:
    kind = kinds.kinds_of(thing)[0]
    if isinstance(kind, (kinds.Dense, kinds.Array)):
        yield from filter(None, kind.form(thing) or ())
    elif isinstance(thing, collections.deque) and thing.maxlen:
        yield thing.maxlen
    elif type(thing) is list and thing:
        yield len(thing)


def settings_with(traces: set[Trace], maker: Node, snapshot: RunSnapshot) -> dict[str, str]:
    """Of the settings that the maker's code can read, those with such a value. A size may also follow from one."""
    settings = start_values.settings_in(maker, snapshot, read_by=[trace.helper for trace in traces if trace.helper])
    texts = {trace.text for trace in traces}
    unexplained = [trace.size for trace in traces if trace.size and trace.text not in settings.values()]
    counts = {int(text) for text in settings.values() if text.isdigit()} - {0, 1}
    texts |= {str(count) for count in counts if any(_may_give(count, size, counts) for size in unexplained)}
    return {name: text for name, text in settings.items() if text in texts}


def _may_give(count: int, size: int, others: set[int]) -> bool:
    """With one to spare, doubled, or times another setting."""
    return size == count + 1 or (size % count == 0 and size // count in {2, *others})

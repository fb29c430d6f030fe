"""Putting objects back, in place, as they were."""

import collections
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from ..support import randomness, torch_private
from ..support.errors import warn
from . import hooks, kinds, packages, variables, walk
from .kind_bases import ABSENT, Kind, Leaf, Sealed, values_of
from .nodes import WHOLE, Change, Node, SaveUnit, Side
from .snapshot import Snapshot

_SMALL_BYTES = 2**16
_SPARE_BYTES = 2**28  # for copies of the tensors and arrays that no module or optimizer holds, which may be data


class Backup(Snapshot):
    """All of the things, with their weights and their insides."""

    long = 10_000

    def __init__(self, root: Any, values: bool) -> None:
        pieces = root.modules() if isinstance(root, nn.Module) else ()
        super().__init__(filter(packages.is_ours, pieces))
        self._values = values
        self.add("run", root)
        self.finish(_SPARE_BYTES, marks=False)

    def sides_of(self, node: Node, own_kinds: tuple[Kind, ...]) -> list[Side]:
        thing, sides = node.thing, []
        for side in super().sides_of(node, own_kinds):
            is_skipped = isinstance(side.kind, Leaf) and not self._values and not _is_small(side)
            if not is_skipped and not isinstance(side.kind, Sealed):
                sides.append(side)
        if issubclass(type(thing), nn.Module):
            sides.insert(0, Side(node, kinds.OWN_CLASS, thing))
        elif issubclass(type(thing), Tensor) and thing.requires_grad:
            sides.append(Side(node, hooks.HOOKS, hooks.HookSet(thing)))
        return sides

    def admit(self, node: Node) -> bool:
        holder = node.holder.thing if node.holder else None
        return not (issubclass(type(holder), DataLoader) and node.key in walk.running_workers(holder))  # type: ignore[arg-type]

    def is_dataset(self, node: Node) -> bool:
        return super().is_dataset(node) and not issubclass(type(node.thing), nn.Module)

    def must_keep(self, side: Side) -> bool:
        """Weights, gradients, buffers, the tensors of layers, and what optimizers keep."""
        if issubclass(type(side.thing), nn.Parameter) or side.node.key == "grad":
            return True
        holder = side.node.holder
        owner = None if holder is None else holder.nearest_object.thing
        if holder is None or not issubclass(type(owner), nn.Module):
            return issubclass(type(owner), Optimizer)
        is_buffer = holder.thing is torch_private.buffers(owner)  # type: ignore[arg-type]
        return is_buffer or (holder.thing is owner and not packages.is_ours(owner))

    def put_back(self) -> list[Change]:
        """Returns the changes that could not be undone."""
        copied = [side for side in self.sides if side.kept is not None]
        others = [side for side in self.sides if side.kept is None]
        changes = [Change(side, WHOLE, side.thing) for side in copied] + list(self.changes(others, thoroughly=True))
        return undo(changes, self.modules)


def _is_small(side: Side) -> bool:
    assert isinstance(side.kind, Leaf)
    return side.kind.size(side.thing) <= _SMALL_BYTES and not issubclass(type(side.thing), nn.Parameter)


@contextmanager
def undone(root: Any, who: str, *, values: bool = True) -> Iterator[None]:
    """Whatever happens inside to the random generators, and to all that ``root`` leads to, is undone afterwards.

    What is too large to copy is only watched, and if it has changed, a warning names ``who`` as the cause. Without
    ``values``, weights and all larger tensors and arrays are neither copied nor watched.
    """
    backup = Backup(root, values)
    for node in backup.nodes.values():
        if issubclass(type(node.thing), DataLoader):  # Its workers have a random state.
            walk.drop_running_workers(node.thing)
        elif (make := backup.maker_of(node)) is not None:  # A generator cannot be put back, so another stands in.
            other = make()
            for side, key in backup.places_of(node.thing):
                side.put(key, other)
    try:
        with randomness.preserved(), backup.watching_imports():
            yield
    finally:
        for change in backup.put_back():
            warn(
                f"{who} has changed something in {_where(change.side.node)}, which is too large to put back. Build it "
                "again before the real run, or have your code change a copy."
            )


def undo(changes: Iterable[Change], modules_before: set[str]) -> list[Change]:
    """Returns those that could not be undone. A tool that has set itself up stays so, as it may not do that twice."""
    by_unit: dict[SaveUnit, list[Change]] = collections.defaultdict(list)
    changes = _without_datasets_that_moved_on(list(changes))
    for change in changes:
        by_unit[change.unit].append(change)
    set_up = {unit for unit, own in by_unit.items() if unit.is_tool and _has_set_itself_up(own, modules_before)}
    failed = [change for change in changes if change.unit not in set_up and not change.undo()]
    return [change for change in failed if not change.unit.is_tool]


def _without_datasets_that_moved_on(changes: list[Change]) -> list[Change]:
    """One that has gone on to another file or the like may have closed the first, so it stays as it is."""
    in_datasets = [x for x in changes if x.side.node.holds_samples and not isinstance(x.side.kind, Leaf)]
    moved_on = {change.side.node.nearest_object for change in in_datasets if _drops_something_open(change)}
    stay = {id(change) for change in in_datasets if change.side.node.nearest_object in moved_on}
    return [change for change in changes if id(change) not in stay]


def _drops_something_open(change: Change) -> bool:
    if change.key is not WHOLE:
        return bool(packages.ties_in(change.first))
    now = set(map(id, values_of(change.value)))
    return any(id(old) not in now and packages.ties_in(old) for old in values_of(change.side.before))


def _has_set_itself_up(changes: list[Change], modules_before: set[str]) -> bool:
    """Whether it has gained a file, a thread or the like, or code from a module that was imported meanwhile."""
    gained: list[Any] = []
    for change in changes:
        if not isinstance(change.side.kind, Leaf) and change.value is not ABSENT:
            gained += values_of(change.value) if change.key is WHOLE else [change.value]
    for found in walk.search(gained, lambda found: walk.is_container(found.thing)):
        thing = found.thing
        if variables.is_module(thing):
            return True
        module = thing.__module__ if issubclass(type(thing), variables.CODE) else type(thing).__module__
        if module not in modules_before or (not walk.is_container(thing) and packages.ties_in(thing)):
            return True
    return False


def _where(node: Node) -> str:
    """The nearest attribute or variable that leads to it."""
    step = next((step for step in reversed(node.path()) if step.is_attribute and step.holder), None)
    if step is None or step.holder is None:
        return str(node.root.key).rpartition("/")[2]
    return f"{type(step.holder.thing).__name__}.{step.key}"

"""Putting saved changes into what the script has made."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ..engine.pieces.slot import is_piece
from ..integrations import pandas_tables
from ..state import walk
from ..storage.saved_devices import Devices
from ..support import torch_private
from ..support.keys import Packed
from ..support.tensors import is_array
from . import kinds, unpacking
from .items import WHOLE, Change, Contents, Entries, Item, Items, Samples
from .packing import CONTAINERS
from .tracker import Names, Tracker, shown
from .unpacking import Misfit, Unpacker


class Plan:
    """Saved changes, matched to the live objects. Making it changes nothing.

    Attributes:
        misfits: A line for each that contradicts what the script has made.
        homeless: The names of those that the script has nothing for, by their owners.
        names: Those of all that it holds.
    """

    def __init__(
        self,
        pack: Mapping[str, Any] | None,
        tracker: Tracker,
        names: Names,
        device: Devices,
        same_ranks: bool = True,
    ) -> None:
        self.misfits: list[str] = []
        self.homeless: dict[str, list[str]] = {}
        self.names: set[str] = set()
        self._changes: list[Change] = []
        if pack is None:
            return
        unpacker = Unpacker(pack, names.thing, tracker.baseline.classes, device)
        for owner, path, kind, is_per_rank, what, key, was, packed in unpacker.top:
            item = names.items.get(owner + path)
            key = WHOLE if what == Packed.FILL else key
            own_path = item.path_of(key) if item else _path_of(path, kind, key)
            if tracker.is_ignored(name := owner + own_path) or (is_per_rank and not same_ranks):
                continue
            try:
                if item is None or (was is True and what != Packed.DELETE and key not in item.before):
                    self.homeless.setdefault(owner, []).extend([] if what == Packed.OPTIONAL else [name])
                    continue
                _require_fit(item, kind, what, was)
                value, old = unpacker.unpack(packed), item.before.get(key)
                if what == Packed.FILL and type(was) is int:
                    value = _in_order(item, was, value.tolist())
                if what == Packed.FILL and pandas_tables.is_table(value):
                    value = pandas_tables.Refill(value, was)
                if not device.are_alike and type(value) is torch.Tensor and isinstance(old, torch.Tensor):
                    value = value.to(old.device)
                self._changes.append(Change(item, what, key, value))
                self.names.add(f"{name}[...]" if key is WHOLE else name)
            except Misfit as misfit:
                self.misfits.append(f"{shown(name)}: {misfit}")

    def apply(self) -> None:
        for change in self._changes:
            _put(change)
            change.item.note(change.key)


def _path_of(path: str, kind: str, key: Any) -> str:
    """For a thing that the script lacks."""
    return path if key is WHOLE else f"{path}[{key!r}]" if kind in CONTAINERS else f"{path}.{key}"


def _require_fit(item: Item, kind: str, what: str, shape: Any) -> None:
    thing = item.thing
    is_holder = isinstance(thing, kinds.MUTABLE)
    fits = isinstance(item, (Contents, Items) if what == Packed.FILL else Entries) or is_holder
    if not fits or (kind != type(thing).__name__ and (is_holder or kinds.has_contents(thing))):
        raise Misfit(f"it was a {kind}, and is a {type(thing).__name__} here")
    if what == Packed.FILL and shape is not None and (isinstance(thing, torch.Tensor) or is_array(thing)):
        if tuple(shape) != tuple(item.shape):
            raise Misfit(f"it began with the shape {tuple(shape)}, and has {tuple(item.shape)} here")


def _in_order(item: Item, length: int, order: list[int]) -> list[Any]:
    if not (isinstance(item, Samples) and item.is_the_scripts and len(item.first) == length):
        raise Misfit(f"it began as a list of {length} samples, which the run has put in another order")
    return [item.first[number] for number in order]


def _put(change: Change) -> None:
    item, what, key, value = change
    thing = item.thing
    if what == Packed.FILL:
        unpacking.fill(thing, value)
    elif isinstance(item, (Items, Contents)):
        if what == Packed.DELETE:
            thing.pop(key, None)
        else:
            thing[key] = value
    elif what == Packed.DELETE:
        if key in vars(thing) if hasattr(thing, "__dict__") else hasattr(thing, key):
            object.__delattr__(thing, key)
    elif isinstance(thing, nn.Module):
        is_registered = key in torch_private.buffers(thing) or key in torch_private.children(thing)
        if what == Packed.BUFFER and not is_registered:
            vars(thing).pop(key, None)
            thing.register_buffer(key, value, persistent=False)
        elif is_registered or (isinstance(value, nn.Module) and is_piece(thing)):
            nn.Module.__setattr__(thing, key, value)
        else:
            unpacking.set_attribute(thing, key, value)
    else:
        unpacking.set_attribute(thing, key, value)


class DataMemory:
    """The attributes of one stage's samplers and other data, which go back to the start of a cycle to read it again."""

    def __init__(self, tracker: Tracker, names: Names, stage: str, device: Devices) -> None:
        self._tracker, self._names, self._stage, self._device = tracker, names, stage, device

    def capture(self) -> Any:
        return self._tracker.find(self._names, self._stage).pack

    def restore(self, pack: Any) -> None:
        plan = Plan(pack, self._tracker, self._names, self._device)
        for change in self._tracker.find(self._names, self._stage).changes:
            _undo(change)
        plan.apply()

    @contextmanager
    def others_kept(self) -> Iterator[None]:
        """What reading does to the rest of the pipe, the saved run has already had done."""
        tracker = self._tracker.from_now()
        try:
            yield
        finally:
            for change in tracker.find(tracker.names()).changes:
                # The data may go on using an object that it has just made.
                is_new_object = change.what != Packed.FILL and type(change.value) not in walk.ATOMS
                if change.item.stage is None and change.what != Packed.OPTIONAL:
                    if isinstance(change.item, Items) or not is_new_object:
                        _undo(change)


def undo_all_but(kept: set[str], tracker: Tracker) -> set[str]:
    """Put back what the run has changed. Returns the names of that whose first contents are not known."""
    names, left = tracker.names(), set()
    for change in tracker.find(names).changes:
        name = str(names.of(change.item.owner, change.item.path_of(change.key))) + "[...]" * (change.key is WHOLE)
        if name in kept or change.what == Packed.OPTIONAL:
            continue
        if isinstance(change.item, Contents) and change.item.put_back is None:
            left.add(name)
        else:
            _undo(change)
    return left


def _undo(change: Change) -> None:
    item, what, key, _ = change
    if isinstance(item, Contents):
        if item.put_back is not None:
            item.put_back()
    elif what == Packed.FILL:
        unpacking.fill(item.thing, item.before if isinstance(item.thing, dict) else list(item.before.values()))
    else:
        _put(Change(item, Packed.SET if key in item.before else Packed.DELETE, key, item.before.get(key)))

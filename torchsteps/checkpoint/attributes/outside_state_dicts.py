"""What has a ``state_dict`` and is reached only through a helper object or a variable, such as a target network.

Such a thing is saved once the run has changed it. Until then it is the script's, and a resume leaves it alone.
"""

import copy
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from torch import Tensor

from ...engine.pieces import attached_state
from ...engine.pieces.inventory import Inventory
from ...integrations import tensordict
from ...state import codec
from ...state.digest import digest
from ...support.containers import map_leaves
from ...support.modules import is_optimizer, parameters_of, state_of
from ...support.tensors import is_dense, is_sharded


class _Start(NamedTuple):
    digest: bytes
    state: Any  # an encoded copy, if there was room


class Incidentals:
    """Tells which of these a run has changed. It lasts from one ``run()`` of a pipeline to the next."""

    def __init__(self) -> None:
        self._starts: dict[str, _Start] = {}
        self._changed: set[str] = set()
        self._room = 0.0

    def begin(self, inventory: Inventory, room: float) -> None:
        """``room`` is how many bytes the copies for going back may take."""
        self._room = room
        self.note_start(inventory, inventory.incidental - self._changed)

    def note_start(self, inventory: Inventory, names: Iterable[str]) -> None:
        for name in sorted(names):
            state = _state_of(inventory, name)
            size, kept = _size_of(state), None
            if size <= self._room and codec.is_plain(state):
                kept = codec.encode(state, tensor=_on_the_host)
                self._room -= size
            self._starts[name] = _Start(digest(state), kept)

    def marks(self) -> dict[str, str]:
        """How those began that the run has left alone."""
        return {name: start.digest.hex() for name, start in self._starts.items() if name not in self._changed}

    def note_loaded(self, names: Iterable[str]) -> None:
        self._changed.update(names)

    def _has_changed(self, inventory: Inventory, name: str) -> bool:
        start = self._starts.get(name)
        if name not in self._changed and (start is None or digest(_state_of(inventory, name)) != start.digest):
            self._changed.add(name)
        return name in self._changed

    def sort(self, inventory: Inventory, names: Collection[str]) -> tuple[set[str], list[str]]:
        """Of these, the ones to leave out of a checkpoint, and those among them that have changed."""
        changed = [name for name in sorted(names) if self._has_changed(inventory, name)]
        unsaveable = [name for name in changed if not codec.is_plain(_state_of(inventory, name))]
        return {*names} - {*changed} | {*unsaveable}, unsaveable

    def put_back(self, inventory: Inventory, names: Collection[str]) -> list[str]:
        """Make these as the script made them. Returns those for which that is not known."""
        unknown = []
        for name in sorted(names):
            if name not in self._starts or not self._has_changed(inventory, name):
                continue
            if self._starts[name].state is None:
                unknown.append(name)
            else:
                _load(inventory, name, codec.decode(copy.deepcopy(self._starts[name].state)))
        return unknown


def _thing(inventory: Inventory, name: str) -> Any:
    return (inventory.modules | inventory.metrics | inventory.objects)[name]


def _state_of(inventory: Inventory, name: str) -> tuple[Any, Any, Any]:
    thing = _thing(inventory, name)
    metrics = attached_state.metric_states(thing) if name in inventory.metrics else None
    gradients = [tensor.grad for tensor in parameters_of([thing])] if is_optimizer(thing) else None  # of its next step
    return state_of(thing), metrics, gradients


def _load(inventory: Inventory, name: str, state: tuple[Any, Any, Any]) -> None:
    thing, (own, metrics, gradients) = _thing(inventory, name), state
    if gradients is not None:
        del thing.param_groups[len(own.get("param_groups", thing.param_groups)) :]
        for tensor, gradient in zip(parameters_of([thing]), gradients, strict=False):
            tensor.grad = None if gradient is None else gradient.to(tensor.device)
    tensordict.load_state(thing, own)
    if metrics is not None:
        attached_state.load_metric_states(thing, metrics)


def _size_of(state: Any) -> int:
    leaves: list[Any] = []
    map_leaves(leaves.append, state)
    return sum(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor) and is_dense(leaf))


def _on_the_host(leaf: Tensor) -> Tensor:
    if not is_dense(leaf):
        return leaf
    return leaf.detach().clone() if is_sharded(leaf) else leaf.detach().to("cpu", copy=True)

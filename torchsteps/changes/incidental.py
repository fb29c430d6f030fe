"""What a piece reaches only through a helper object or a variable, such as all the models of an experiment.

Such a thing is saved once the run has changed it. Until then it is the script's, and a resume leaves it alone.
"""

import hashlib
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from ..drivers.iteration.iteration import Iteration, position_of
from ..engine.pieces import attached_state
from ..engine.pieces.inventory import Inventory
from ..state import codec
from ..support.errors import CheckpointError
from ..support.modules import is_optimizer, parameters_of
from ..support.tensors import checksum, map_leaves


class Incidentals:
    """Tells which incidental things a run has changed."""

    def __init__(self) -> None:
        self._first: dict[str, bytes | None] = {}
        self._changed: set[str] = set()

    def begin(self, inventory: Inventory) -> None:
        self._first = {name: fingerprint(inventory, name) for name in inventory.incidental}

    def note_loaded(self, names: Iterable[str]) -> None:
        self._changed.update(names)

    def to_leave_out(self, inventory: Inventory, is_ignored: Callable[[str], bool]) -> tuple[set[str], list[str]]:
        """Their names, and those among them whose state cannot be saved."""
        unsaveable = []
        # A loader that is a stage's data is saved as that.
        data = [position_of(piece).cursor.data for piece in inventory.pieces.values() if isinstance(piece, Iteration)]
        left_out = {name for name in inventory.incidental if any(inventory.objects.get(name, self) is x for x in data)}
        left_out |= set(filter(is_ignored, inventory.incidental))
        for name in sorted(inventory.incidental - left_out):
            if name in self._changed and name not in inventory.objects:
                continue
            now = fingerprint(inventory, name, values=name not in self._changed)
            unsaveable += [name] if now is None else []
            if now is not None and now != self._first.get(name):
                self._changed.add(name)
            if now is None or name not in self._changed:
                left_out.add(name)
        return left_out, unsaveable


def _as_bytes(encoded: Any) -> bytes:
    """Arrays have become tensors, whose repr leaves out the middle."""
    return repr(map_leaves(lambda leaf: checksum(leaf) if isinstance(leaf, Tensor) else leaf, encoded)).encode()


def fingerprint(inventory: Inventory, name: str, values: bool = True) -> bytes | None:
    """None if the state cannot be saved."""
    thing: Any = (inventory.modules | inventory.metrics | inventory.objects)[name]
    state = thing.state_dict(), attached_state.metric_states(thing) if name in inventory.metrics else None
    gradients = [tensor.grad for tensor in parameters_of([thing])] if is_optimizer(thing) else None  # of its next step

    def mark(tensor: Tensor) -> Any:
        return values and not (tensor.is_meta or nn.parameter.is_lazy(tensor)) and checksum(tensor)

    try:
        return hashlib.sha256(_as_bytes(codec.encode((state, gradients), tensor=mark))).digest()
    except CheckpointError:
        return None

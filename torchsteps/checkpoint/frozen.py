"""The weights that a run leaves as the script has made them, which ``frozen=False`` keeps out of checkpoints."""

import hashlib
from typing import Any

from torch import Tensor, nn

from ..engine.context.context import running
from ..engine.pieces.inventory import Inventory
from ..engine.pieces.updater import Updater, trained_by
from ..support.errors import warn
from ..support.modules import parameters_of
from ..support.tensors import checksum, is_dense, is_sharded, raw_bytes

_LEAST_BUFFER = 4096  # A smaller one is saved, as another machine may compute it with other rounding.


def _mark(tensor: Tensor) -> Any:
    """It is made on the device, in less time than a copy takes."""
    return tuple(tensor.shape), tensor.dtype, checksum(tensor)


def digest(tensor: Tensor) -> str:
    """The same on every machine."""
    values = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    content = hashlib.sha256(f"{tuple(tensor.shape)} {tensor.dtype}".encode())
    content.update(raw_bytes(values) if values.numel() else b"")
    return content.hexdigest()


class Frozen:
    """Each save looks at the values, as an average or a teacher changes with no optimizer and no trace."""

    def __init__(self) -> None:
        self._first: dict[str, tuple[Any, str]] = {}

    def begin(self, inventory: Inventory) -> None:
        """Call this before anything is loaded."""
        found = _candidates(inventory)
        if running.run.ranks.rank == 0 and any(map(is_sharded, found.values())):
            warn("Checkpoint(frozen=False) cannot leave out sharded weights, and saves them all.")
        self._first = {name: (_mark(x), digest(x)) for name, x in found.items() if not is_sharded(x)}

    def unchanged(self, inventory: Inventory) -> dict[int, str]:
        """The digests of those that are still so, by the id of the tensor."""
        now = {name: tensor for name, tensor in _candidates(inventory).items() if name in self._first}
        return {id(x): self._first[name][1] for name, x in now.items() if _mark(x) == self._first[name][0]}


def _candidates(inventory: Inventory) -> dict[str, Tensor]:
    updaters = (place.piece for place in running.run.places if isinstance(place.piece, Updater))
    held = [*parameters_of(inventory.optimizers.values()), *(x for piece in updaters for x in trained_by(piece))]
    trained = {id(tensor) for tensor in held if tensor.requires_grad}
    return {
        name: tensor
        for name, tensor in inventory.tensors().items()
        if id(tensor) not in trained and is_dense(tensor) and name.rpartition(":")[0] in inventory.modules
        if isinstance(tensor, nn.Parameter) or tensor.numel() >= _LEAST_BUFFER
    }

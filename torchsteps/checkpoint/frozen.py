"""The weights that a run leaves as the script has made them, which ``frozen=False`` keeps out of checkpoints."""

import hashlib
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..engine.context.context import running
from ..engine.pieces.inventory import Inventory
from ..engine.pieces.updater import Updater, trained_by
from ..support.errors import warn
from ..support.modules import parameters_of
from ..support.tensors import checksum, is_dense, is_sharded, raw_bytes

_LEAST_BUFFER = 4096  # A smaller one is saved, as another machine may compute it with other rounding.
_ALWAYS_COPIED = 2**28  # So many bytes of them are copied even if the run is not known to go back.


class _AtFirst(NamedTuple):
    mark: Any
    digest: str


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
    """Each save looks at the values, as an average or a teacher changes with no optimizer and no trace.

    Attributes:
        copies: The first values, by their digest. Going back needs them for a weight that has changed since.
    """

    def __init__(self) -> None:
        self._first: dict[str, _AtFirst] = {}
        self.copies: dict[str, Tensor] = {}

    def begin(self, inventory: Inventory) -> None:
        """Call this before anything is loaded."""
        found = _candidates(inventory)
        run = running.run
        differ = run.mesh.has_parts or run.holders.has_own
        whole = {name: tensor for name, tensor in found.items() if not (differ or is_sharded(tensor))}
        if run.mesh.is_leader and len(whole) < len(found):
            warn("Checkpoint(frozen=False) cannot leave out weights that are spread over ranks, and saves them all.")
        self._first = {name: _AtFirst(_mark(tensor), digest(tensor)) for name, tensor in whole.items()}

    def keep_copies(self, inventory: Inventory, may_go_back: bool) -> None:
        tensors = self._unchanged(inventory)
        if may_go_back or sum(tensor.nbytes for tensor in tensors.values()) <= _ALWAYS_COPIED:
            for name, tensor in tensors.items():
                if self._first[name].digest not in self.copies:
                    self.copies[self._first[name].digest] = tensor.detach().to("cpu", copy=True)

    def unchanged(self, inventory: Inventory) -> dict[int, str]:
        """The digests of those that are still as the script has made them, by the id of the tensor."""
        return {id(tensor): self._first[name].digest for name, tensor in self._unchanged(inventory).items()}

    def _unchanged(self, inventory: Inventory) -> dict[str, Tensor]:
        found = _candidates(inventory)
        return {name: x for name, x in found.items() if name in self._first and _mark(x) == self._first[name].mark}


def _candidates(inventory: Inventory) -> dict[str, Tensor]:
    held = parameters_of(inventory.optimizers.values())
    for place in running.run.places:
        if isinstance(place.piece, Updater):
            held += trained_by(place.piece)
    trained = {id(tensor) for tensor in held if tensor.requires_grad}
    return {
        name: tensor
        for name, tensor in inventory.tensors().items()
        if id(tensor) not in trained and is_dense(tensor) and name.rpartition(":")[0] in inventory.modules
        if isinstance(tensor, nn.Parameter) or tensor.numel() >= _LEAST_BUFFER
    }

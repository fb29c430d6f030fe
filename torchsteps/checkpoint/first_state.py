"""How the script has made the pipe's modules, before anything is loaded or trained."""

import torch
from torch import Tensor

from ..engine.pieces.inventory import Inventory
from ..integrations import pretrained
from ..support.tensors import is_dense, local
from . import modes_and_freezing
from .module_structure import FirstForms
from .unsaveable import UnsaveableEntries


class FirstState:
    """A save holds what differs from this, and going back starts from it.

    Attributes:
        never_finite: The names of the tensors that hold NaN or infinity from the start, as a mask may.
        descriptions: For each module, the files from which its library can build it.
    """

    def __init__(self, inventory: Inventory) -> None:
        self.switches = modes_and_freezing.describe(inventory)
        self.forms = FirstForms(inventory)
        self.unsaveable = UnsaveableEntries(inventory)
        described = {name: pretrained.descriptions_of(module) for name, module in inventory.modules.items()}
        self.descriptions = {name: files for name, files in described.items() if files}
        self.never_finite = {name for name, tensor in inventory.tensors().items() if not _is_finite(tensor)}


def _is_finite(tensor: Tensor) -> bool:
    tensor = local(tensor.detach())
    if type(tensor) is not Tensor or not is_dense(tensor):
        return True
    if not tensor.is_floating_point() or not tensor.numel() or tensor.element_size() == 1:
        return True
    return bool(torch.stack(tensor.aminmax()).isfinite().all())

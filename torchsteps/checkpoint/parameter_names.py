"""The names by which the parameters of an optimizer find their saved state."""

from typing import Any

from torch import Tensor

from ..engine.pieces.inventory import Inventory
from ..state.find_modules import members
from .stage_names import stages_in

Groups = list[list[str]]


def is_unnamed(name: str) -> bool:
    """A tensor that nothing but its optimizer holds goes by its place there."""
    return name.startswith("#")


class ParameterNames:
    """``tensors`` are those of the inventory. A tensor that an iteration has in place of a module gets a name too."""

    def __init__(self, inventory: Inventory, tensors: dict[str, Tensor]) -> None:
        self.tensors = {
            f"{stage.name}:#{path}": member
            for stage in stages_in(inventory)
            for path, member in members(stage.piece.module)
            if isinstance(member, Tensor) and stage.loop.trains
        } | tensors
        self._names = {id(tensor): name for name, tensor in self.tensors.items()}

    def of(self, optimizer: Any) -> Groups:
        return [
            [self._names.get(id(parameter), f"#{number}.{index}") for index, parameter in enumerate(group["params"])]
            for number, group in enumerate(optimizer.param_groups)
        ]

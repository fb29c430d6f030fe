"""The stages of the running pipe, by the names that their state has."""

from typing import Any, NamedTuple

from ..engine.context.context import running
from ..engine.pieces.inventory import Inventory
from ..engine.protocols import ReadsData
from ..results.run_state import Loop


class NamedStage(NamedTuple):
    name: str
    piece: Any  # a ReadsData
    loop: Loop


def stages_in(inventory: Inventory) -> list[NamedStage]:
    return [
        NamedStage(str(inventory.name_of(place.piece)), place.piece, place.scope.loop)
        for place in running.run.places
        if isinstance(place.piece, ReadsData) and place.scope.loop is not None
    ]

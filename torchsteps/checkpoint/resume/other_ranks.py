"""Keeping what a pass has gathered, when it resumes on another number of ranks."""

from typing import Any

from ...engine.context.context import running
from ...engine.pieces.inventory import Inventory
from ...engine.protocols import METRIC_STATES, MergesRanks
from ...storage import file_names, store
from ..saved_state import SavedState


def hand_over(inventory: Inventory, saved: store.Saved, first: SavedState) -> None:
    """Give the first rank of a data group the partial results of the saved one. ``first`` is of its first rank."""
    mesh = saved.manifest.mesh_or_copies()
    others = [mesh.shares.index(share) for share in range(1, mesh.data_ranks)]
    states = [first, *(SavedState.of(saved.read(file_names.RANK.format(rank))) for rank in others)]
    for name, piece in inventory.pieces.items():
        if isinstance(piece, MergesRanks) and all(name in state.pieces for state in states):
            metrics = [inventory.name_of(child) for child in piece.children()]
            with running.run.at(running.run.place_of(piece)):
                type(piece).take_over(piece, [_of_one_rank(state, name, metrics) for state in states])


def _of_one_rank(state: SavedState, name: str, metrics: list[str | None]) -> dict[str, Any]:
    own = dict(state.pieces[name])
    for metric in metrics:
        if metric in state.metrics:
            own[METRIC_STATES] = state.metrics[metric]
    return own

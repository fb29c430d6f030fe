"""Keeping what a pass has gathered, when it resumes on another number of ranks."""

from typing import Any

from ...engine.context.context import running
from ...engine.pieces.inventory import Inventory
from ...engine.pieces.slot import declared
from ...storage import store
from ...support import keys
from ...support.keys import File, Manifest, State


def hand_over(inventory: Inventory, saved: store.Saved, first: dict[str, Any]) -> None:
    """Give rank 0 the partial results of all the earlier ranks. ``first`` is the state of the earlier rank 0."""
    run, before = running.run, saved.manifest[Manifest.RANKS]
    if run.ranks.rank or before == run.ranks.size:
        return
    states = [first, *(saved.read(File.RANK.format(rank)) for rank in range(1, before))]
    for name, piece in inventory.pieces.items():
        take_over = declared(piece, "take_over")
        if take_over is None or not all(name in state[State.PIECES] for state in states):
            continue
        held = [dict(state[State.PIECES][name]) for state in states]
        for child in piece.children():
            if (metric := inventory.name_of(child)) in inventory.metrics:
                for own, state in zip(held, states, strict=True):
                    own[keys.METRIC_STATES] = state[State.METRICS].get(metric, {})
        with run.at(run.place_of(piece)):
            take_over(held)

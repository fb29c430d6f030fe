"""Which of a run's checkpoints to load."""

import os
from collections.abc import Callable, Iterator

from ..ranks.group import Ranks
from ..support.errors import CheckpointError, warn
from .manifest import Damaged, Manifest
from .store import Saved, Store


class _Pruned(Exception):
    """A live run has removed a checkpoint since the names were read, so it has a newer one."""


def choose(
    store: Store, ranks: Ranks, best: bool = False, with_weights: bool = True, on_demand: bool = False
) -> tuple[Saved | None, list[str]]:
    """The checkpoint to resume from, and the names of the damaged ones that are newer than it.

    That is the newest sound one whose weights are finite, or if there is none, the newest sound one.
    """
    damaged: dict[str, str] = {}
    newest = finite = None
    try:
        for saved in _sound(store, ranks, best, lambda saved: saved.verify(ranks, with_weights, on_demand), damaged):
            newest = newest or saved
            if _is_finite(saved.manifest, best):
                finite = saved
                break
    except _Pruned:
        return choose(store, ranks, best, with_weights, on_demand)
    chosen = finite or newest
    if damaged:
        _tell_of_damage(store, damaged, chosen, best, ranks)
    if newest and finite and finite is not newest and ranks.rank == 0:
        warn(f"The weights in {newest.place} are not finite. Using {finite.name}, the last finite one.")
    return chosen, list(damaged)


def _sound(
    store: Store, ranks: Ranks, best: bool, verify: Callable[[Saved], None], damaged: dict[str, str]
) -> Iterator[Saved]:
    """The newest first. The faults of those that it passes over go into ``damaged``."""
    watched = None
    for name in ranks.first(store.names()):
        try:
            saved = store.open(name)
            watched = watched or saved.manifest.watched  # Earlier starts of the run may have watched other values.
            if best and not (saved.manifest.is_best and saved.manifest.watched == watched):
                continue
            verify(saved)
        except Damaged as fault:
            if ranks.size == 1 and name and not os.path.lexists(store.path / name):
                raise _Pruned from None
            damaged[name] = str(fault)
        else:
            yield saved


def _is_finite(manifest: Manifest, best: bool) -> bool:
    """The update that followed the best value may have ruined only the weights to resume with."""
    return manifest.finite or (best and "best_weights" in manifest.other_weights)


def _tell_of_damage(store: Store, damaged: dict[str, str], chosen: Saved | None, best: bool, ranks: Ranks) -> None:
    faults = "; ".join(f"{(store.path / name).name}: {fault}" for name, fault in damaged.items())
    if chosen is None:
        which = "best checkpoint" if best else "checkpoint"
        raise CheckpointError(
            f"Every {which} in {store.shown()} is damaged ({faults}). Restore one from a backup, or start anew with "
            "Checkpoint(..., resume=False) or in another folder."
        )
    if ranks.rank == 0:
        warn(f"A checkpoint in {store.shown()} is damaged ({faults}). Using {chosen.name}.")

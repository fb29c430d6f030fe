"""Several passes over one loader, one after the other, on ranks that begin them in different turns."""

from typing import Any

from torch.utils.data import DataLoader

from ...ranks.group import Ranks
from ...support import randomness
from .. import inspection

Lap = tuple[int, int]  # the seed of the cycle in which the first began, and the number of this one


class Laps:
    """Counts them in one cycle, by the number of their loader. After a pass that has lasted, the count goes on."""

    def __init__(self, seed: int) -> None:
        self._first: Lap = seed, 0
        self._next: dict[int, Lap] = {}

    def begin(self, loader: int, known: Lap | None) -> Lap:
        seed, number = known or self._next.get(loader, self._first)
        self._next[loader] = seed, number + 1
        return seed, number

    def has_begun(self, loader: int) -> bool:
        return loader in self._next

    def forget(self, loader: int) -> None:
        self._next.pop(loader, None)


def reads_in_a_row(wrapper: Any, loaders: list[DataLoader[Any]]) -> bool:
    """Whether it is as long as its loaders together, and dealing them leaves out no batch."""
    lengths = [inspection.length_of(loader) or 0 for loader in loaders]
    if len(loaders) < 2 or not all(lengths) or any(map(inspection.drops_last, loaders)):
        return False
    return inspection.length_of(wrapper) == sum(lengths)


def after(batches: int, ranks: Ranks) -> Ranks:
    """For a pass that begins with the rank after the one that got the last of so many batches."""
    return Ranks((ranks.rank - batches) % ranks.size, ranks.size)


def share_for(loader: DataLoader[Any], loader_number: int, lap: Lap, ranks: Ranks, dealt: int) -> Ranks:
    """Those among which the keys of that lap are dealt. Keys that ranks draw in different turns have their own seed.

    Args:
        dealt: The batches whose turns it goes on from.
    """
    seed, number = lap
    if not number and not dealt and not inspection.length_of_lap(loader):
        return ranks
    share = after(dealt, ranks)
    with randomness.seeded(randomness.derive(seed, loader_number, number)):
        share.shared_random = randomness.capture(devices=False)
    return share

"""Which source reads some data."""

from typing import Any

from .. import inspection
from ..cursor_state import Place
from ..loaders.taps import Taps
from ..reading import Reading
from .endless import Endless
from .indexed import Indexed, InMemory
from .replayed import Replayed
from .source import Source
from .stateful import InWorkers, Stateful


def source_of(iterable: Any, reading: Reading, taps: Taps, place: Place) -> Source:
    """``place`` is the one that it is to begin at, if any."""
    return _kind_of(iterable, reading, place)(iterable, reading, taps)


def _kind_of(iterable: Any, reading: Reading, place: Place) -> type[Source]:
    if iterable is None or inspection.is_sequence(iterable) or inspection.is_batches(iterable):
        return InMemory
    if _was_saved_by_its_state(iterable, reading, place):
        return Stateful
    tells_place = inspection.position_keeper(iterable, reading.options.reread) is not None
    follows_workers = inspection.workers_of(iterable) > 0 and (reading.is_saved or "loader" in place)
    if inspection.is_indexed_loader(iterable):
        return _kind_of_loader(reading, goes_by_its_state=tells_place and not follows_workers)
    if follows_workers and inspection.reads_as_torch_does(iterable):
        return InWorkers
    if reading.options.is_endless:
        return Endless
    return Stateful if tells_place else Replayed


def _kind_of_loader(reading: Reading, goes_by_its_state: bool) -> type[Source]:
    if reading.share.size > 1:
        return Replayed if reading.rewinder.reads_on else Indexed
    return Stateful if goes_by_its_state else Indexed


def _was_saved_by_its_state(iterable: Any, reading: Reading, place: Place) -> bool:
    """Then that is the way back for this cycle, also where another source would be chosen now."""
    if not reading.done or "position" not in place or reading.options.reread:
        return False
    return inspection.position_keeper(iterable, reread=False) is not None

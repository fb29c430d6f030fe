"""Data whose batches can be had by their number, so that a resume jumps to the next."""

import itertools
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

from ...state import walk
from .. import inspection
from ..batches import share_of
from ..cursor_state import Place
from ..draws import Draws
from ..loaders.load_witness import LoadWitness, Notes
from ..loaders.loader_pass import LoaderPass
from ..ranks.dealing import dealt
from ..reading import Way
from .source import REREAD_DIFFERS, Source


class InMemory(Source):
    """A list, ``Batches``, or no data at all."""

    deals = True

    def open(self, place: Place, way: Way) -> Iterator[Any]:
        data, start, share = self.iterable, self.reading.done, self.reading.share
        if data is None:
            return itertools.repeat(None)
        if inspection.is_sequence(data):
            if start or share.size > 1:
                return map(data.__getitem__, range(start + share.rank, len(data), share.size))
        elif start or self.reading.seeds or share.size > 1:
            return share_of(data, start, share, dealt)
        return iter(data)  # type: ignore[no-any-return]


class Indexed(Source):
    """A ``DataLoader`` of a map-style dataset."""

    deals = True
    _pass: LoaderPass | None = None
    _witness: LoadWitness | None = None
    _turns_skipped = 0

    def open(self, place: Place, way: Way) -> Iterator[Any] | None:
        loader, reading = self.iterable, self.reading
        if (reading.is_saved or "loads" in place) and inspection.loads_with_own_code(loader) and not loader.num_workers:
            self._witness = LoadWitness(loader)
        elif self._needs_nothing():
            return iter(loader)  # type: ignore[no-any-return]  # Just what the plain loop does.
        self._pass = batches = LoaderPass(loader, reading, reading.share, reading.seeds, witness=self._witness)
        if way is Way.JUMP:
            return batches if self._jump(batches, place) else None
        has_run = reading.cycle > 0 and loader in reading.rewinder.loaders
        if inspection.can_skip_blindly(loader, is_seeded=reading.seeds is not None) and "loader" not in place:
            self._turns_skipped = reading.turns
            batches.open(reading.done, has_run)
            return batches
        batches.open(reading.before, has_run)
        if reading.turns:
            self._read_again(batches, place)
        return batches

    def _jump(self, batches: LoaderPass, place: Place) -> bool:
        """Returns whether that has led to the place."""
        reading = self.reading
        if not reading.turns or "loader" not in place:
            return False
        self._turns_skipped = (place["loader"]["first"] - reading.before) // reading.share.size
        return batches.resume(place["loader"]) and self._repeats(_notes_in(place))

    def _read_again(self, batches: LoaderPass, place: Place) -> None:
        reading = self.reading
        draws = Draws(reading.rewinder.generators(), place.get("marks"))
        if self._witness:
            self._witness.expect(_notes_in(place))
        reading.read_again(reading.rewinder.watch_loads(batches), reading.turns, draws.prepare_for)
        is_other = self._witness and not self._witness.has_read_as_expected()
        if is_other or ("loader" in place and not batches.has_read_as(place["loader"])):
            reading.warn_inexact(REREAD_DIFFERS.format(reading.turns))

    def _repeats(self, notes: Notes) -> bool:
        rewinder = self.reading.rewinder
        if self._witness is None or not any(notes):
            return True
        with nullcontext() if rewinder.attributes is None else rewinder.attributes.setting_up():
            return self._witness.repeat(notes, rewinder.own_datasets)

    def _needs_nothing(self) -> bool:
        loader, reading = self.iterable, self.reading
        if reading.done or reading.seeds or reading.share.size > 1:
            return False
        if inspection.has_persistent_workers(loader):
            is_first = not reading.cycle or walk.running_workers(loader) or loader not in reading.rewinder.loaders
            return bool(is_first) and not reading.is_saved and reading.rewinder.crews.of(loader).base_seed is None
        return not reading.is_saved or inspection.can_skip_blindly(loader, is_seeded=False)

    def place(self, turns: int) -> Place:
        batches = self._pass
        back = 0 if batches is None else max(0, self._turns_skipped + batches.handed - turns)
        if batches is None or not batches.can_go_back(back):
            return {}
        place = {"ways": [Way.JUMP.value], "loader": batches.place(back)}
        return place | {"loads": self._witness.notes(back)} if self._witness else place

    def close(self, abandons: bool = False) -> None:
        if self._pass is not None:
            self._pass.close(abandons)


def _notes_in(place: Place) -> Notes:
    return Notes.of(place.get("loads", ()))

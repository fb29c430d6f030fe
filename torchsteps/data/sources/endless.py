"""A stream that draws each batch at random, as the script has said: a resume starts it again."""

import itertools
from collections.abc import Iterator
from typing import Any

from ...support.errors import warn
from .. import inspection
from ..cursor_state import Place
from ..fingerprints import fingerprint
from ..reading import Way
from .source import Source


class Endless(Source):
    """Its place is in the random generators, which the run saves anyway."""

    _first_two: list[int]  # fingerprints of batches

    def open(self, place: Place, way: Way) -> Iterator[Any]:
        self._first_two = list(place.get("first_two", ()))
        with self.seeded(-1):
            batches = iter(self.iterable)
        self._start = self.reading.done
        return map(self._checked, itertools.count(self._start), self.numbered(batches, self._start))

    def _checked(self, number: int, batch: Any) -> Any:
        if self.reading.is_saved and number in (self._start, 1):
            self._look_at(number, batch)
        return batch

    def _look_at(self, number: int, batch: Any) -> None:
        stage, mark = self.reading.loop.stage, fingerprint(batch)
        if number == len(self._first_two) < 2:
            self._first_two.append(mark)
        elif self._first_two[:1] == [mark] and self._first_two[1:] != [mark]:
            warn(
                f'Stage {stage!r} has reread="never", and after this resume its data has given its first batch '
                "again, so the run repeats what it has seen. Let the stream draw from the global generators, or "
                'from one that is made outside it; or leave reread="never" out.'
            )
        if not number and not self.reading.cycle and inspection.is_reading_a_loader(self.iterable):
            warn(
                f'A resume of stage {stage!r} may not be exact: its stream goes through a loader, which reread="never" '
                'starts again. Leave reread="never" out: a resume finds its place in the loader.'
            )

    def place(self, turns: int) -> Place:
        return {"first_two": list(self._first_two)}

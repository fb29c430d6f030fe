"""A map-style dataset may open a shard at one sample, and read the following ones from that, whatever their indices.

No checkpoint holds an open shard. With no workers, a resume repeats the load that has opened it, and the latest batch
shows whether it is the right one.
"""

import collections
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Self

from torch.utils.data import DataLoader

from ...state import codec, packages
from ..fingerprints import fingerprint
from ..own_datasets import OwnDatasets
from .carrier import Carrier, Load
from .worker_state import WorkerState


class _Noted(NamedTuple):
    """A load. It is stored, as the following class is."""

    key: Any
    seed: int | None
    before: Mapping[str, Any]  # empty if it was the first to open something, and not the first of the pass
    print: int | None = None  # of its batch, if that must come again
    opens: bool = True


class Notes(NamedTuple):
    opening: _Noted | None = None  # the last before the latest that has opened something; of a first batch, one sample
    latest: _Noted | None = None  # None until a later batch than the first has opened something

    @classmethod
    def of(cls, saved: tuple[Any, ...]) -> Self:
        return cls(*(noted and _Noted(*noted) for noted in saved))


class LoadWitness(Carrier):
    """Loads in the run's own process. Until the dataset opens something, it only looks whether that has happened."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader, base_seed=0, carries=False)
        self._history = collections.deque([Notes()], maxlen=2)
        self._expected = Notes()

    def notes(self, back: int) -> Notes:
        """For the place before so many of the latest batches."""
        notes = self._history[0 if back else -1]
        return notes if all(codec.is_plain(noted.key) for noted in notes if noted) else Notes()

    def _load(self, order: Load) -> list[Any]:
        if order.cycle < 0:  # It is none of the pass's.
            return super()._load(order)
        self._put_expected_state(order)
        (opening, latest), is_first = self._history[-1], not self._has_loaded
        before = self.state_in_process() if is_first or latest or (opening and opening.opens) else {}
        batches = super()._load(order)
        if is_first:
            self._note_first_load()
        else:
            self._tracker.look()
        made = self._tracker.made
        opens = any(map(packages.ties_in, made))
        self._warms_up |= opens
        if latest or (opens and not is_first):
            opening = latest if latest and latest.opens else opening
            latest = _Noted(order.key, order.seed, before, fingerprint(batches) if before else None, opens)
        elif is_first and made:
            opening = _Noted(self._first_sample_of(order), order.seed, before, opens=opens)
        self._history.append(Notes(opening, latest))
        return batches

    def repeat(self, notes: Notes, datasets: OwnDatasets) -> bool:
        """Returns whether the dataset is where it was. Most find their shard by the index, and need only the latest."""
        opening, latest = notes
        has_arrived = latest is not None and self._repeat(latest, datasets)
        if opening and not has_arrived:
            self._repeat(opening, datasets)
            has_arrived = latest is None or self._repeat(latest, datasets)
        self._note_first_load()
        self._tracker.look()
        self._history.append(notes)
        return has_arrived

    def _repeat(self, noted: _Noted, datasets: OwnDatasets) -> bool:
        load = Load(noted.key, noted.seed, cycle=-1)
        with suppress(Exception):  # It may begin in a shard that is not open, and one sample may be too few to collate.
            self.put_in_process(WorkerState.of(noted.before), load, datasets)
            return noted.print in (fingerprint(self._load(load)), None)
        return False

    def expect(self, notes: Notes) -> None:
        """Before the cycle is loaded again. Those loads then get the random numbers that they had."""
        self._expected = notes

    def _put_expected_state(self, order: Load) -> None:
        for noted in filter(None, self._expected):
            if fingerprint(noted.key) == fingerprint(order.key):
                self._tracker.put(WorkerState.of(noted.before))

    def has_read_as_expected(self) -> bool:
        then, now, self._expected = self._expected.latest, self._history[-1].latest, Notes()
        return then is None or now is None or None in (then.print, now.print) or then.print == now.print

"""The best value of a run so far, which starts again when the data that gives it has changed."""

import math
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from ..base import keys
from ..base.errors import CheckpointError, warn
from ..base.keys import Manifest, Setting
from ..core.context.context import running
from ..core.piece.slot import declared
from ..data import inspection
from ..drivers.iteration.position import Position
from ..ops import watch
from ..storage import store

_LENGTHS = (Setting.LENGTH_IN_BATCHES, Setting.LENGTH_IN_SAMPLES)


class Best:
    def __init__(self) -> None:
        self.value: float | None = None
        self.is_new = False  # the weights that gave it are not yet saved
        self._samples: dict[str, Any] = {}  # of the data of each stage that does not train
        self._new_data: dict[str, int] = {}  # for the prefix of a stage, the first checkpoint with its present data

    def begin(self, positions: dict[str, Position]) -> None:
        self._samples = {
            name: inspection.sample_of(x.cursor.data) for name, x in positions.items() if not x.loop.trains
        }

    def look(self, name: str, mode: str) -> None:
        """Not at the record on its way past: an op further on may have added the name."""
        value = running.run.records.news.pop(name, None)
        if value is not None and watch.improves(value, self.value, mode):
            self.value, self.is_new = value, True

    def manifest(self, name: str | None, mode: str) -> dict[str, Any]:
        optional = {
            Manifest.DATA_SAMPLES: {stage: sample for stage, sample in self._samples.items() if sample},
            Manifest.NEW_DATA: self._new_data,
            Manifest.BEST_SINCE: name and self._since(name),
        }
        best = None if self.value is None else keys.BEST.pack(name, mode, repr(self.value))
        return {Manifest.BEST: best, Manifest.IS_BEST: self.is_new} | {key: x for key, x in optional.items() if x}

    def _since(self, name: str) -> int:
        return max((serial for prefix, serial in self._new_data.items() if _is_from(prefix, name)), default=0)

    def note_data(
        self, saved: store.Saved, positions: dict[str, Position], changes: Collection[tuple[str, str]], serial: int
    ) -> None:
        """Find the stages with other data than in the checkpoint, and have all who watch them forget their best."""
        run, samples = running.run, saved.manifest.get(Manifest.DATA_SAMPLES, {})
        other = [
            position.loop.prefix
            for name, position in positions.items()
            if any((name, key) in changes for key in _LENGTHS) or _differ(samples.get(name), self._samples.get(name))
        ]
        other = run.ranks.first(other)
        self._new_data = saved.manifest.get(Manifest.NEW_DATA, {}) | dict.fromkeys(other, serial)
        stale = sorted(name for name in run.records.watched if any(_is_from(prefix, name) for prefix in other))
        for place in run.places:
            if (forget := declared(place.piece, "forget_best")) and vars(place.piece).get("monitor") in stale:
                forget()
        if stale and run.ranks.rank == 0:
            warn(
                f"The data that gives {' and '.join(map(repr, stale))} is not that of {saved.place}, so the best value "
                "starts again. The checkpoint that was best on the old data is kept."
            )

    def resume(self, saved: store.Saved, name: str | None, mode: str) -> None:
        """Starts of the run in between may have watched another value, or none."""
        self.value, self.is_new = None, False
        for path in store.checkpoints(saved.path.parent) if name is not None else []:
            with suppress(store.Damaged, CheckpointError):
                other = store.Saved.open(path)
                is_before = store.serial_of(path) <= store.serial_of(saved.path)
                is_this_run = other.manifest[Manifest.RUN_ID] == running.run.state.run_id
                if is_before and is_this_run and store.best_of(other) == (name, mode, self._since(str(name))):
                    self.value = float(keys.BEST.unpack(other.manifest[Manifest.BEST])[-1])
                    return


def _is_from(prefix: str, name: str) -> bool:
    if prefix:
        return name.startswith(f"{prefix}/")
    return not any(loop.prefix and name.startswith(f"{loop.prefix}/") for loop in running.run.loops)


def _differ(old: list[float] | None, new: list[float] | None) -> bool:
    """Another machine may round otherwise as it prepares the same data."""
    if old is None or new is None or len(old) != len(new):
        return False
    return not all(math.isclose(a, b, rel_tol=1e-4, abs_tol=1e-2) for a, b in zip(old, new, strict=True))

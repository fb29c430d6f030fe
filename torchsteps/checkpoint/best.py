"""The best value of a run so far, which starts again when the data that gives it has changed."""

import math
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from typing import Any

from torch import Tensor

from ..data import inspection
from ..drivers.iteration.position import Position
from ..engine.context.context import running
from ..engine.pieces.slot import declared
from ..ops import direction, watch
from ..ops.kept_weights import Weights
from ..ops.witness import Witness
from ..storage import store
from ..support import keys
from ..support.errors import CheckpointError, warn
from ..support.keys import Manifest, Setting, State
from . import other_weights

_LENGTHS = (Setting.LENGTH_IN_BATCHES, Setting.LENGTH_IN_SAMPLES)


class Best:
    def __init__(self) -> None:
        self.value: float | None = None
        self.is_new = False  # the weights that gave it are not yet saved
        self.weights: Weights = {}  # those of them that the run no longer has, until they are saved
        self._mode: str | None = None  # known once the name has had a value
        self._has_turned = False  # the run that is resumed has looked for its best the other way
        self._witness = Witness()
        self._samples: dict[str, Any] = {}  # of the data of each stage that does not train
        self._new_data: dict[str, int] = {}  # for the prefix of a stage, the first checkpoint with its present data

    def begin(self, positions: dict[str, Position]) -> None:
        self._samples = {
            name: inspection.sample_of(x.cursor.data) for name, x in positions.items() if not x.loop.trains
        }

    def before_batches(self, name: str, mode: str | None, hooks: ExitStack) -> None:
        if self._has_turned and self.value is None:  # Or the worst checkpoint would pass for the best a while longer.
            self.value = watch.latest(name)
            self.is_new = self.value is not None
        self._has_turned = False

        def improves(value: float, record: Mapping[str, Any]) -> bool:
            return watch.improves(value, self.value, self._settle(name, mode, record))

        self._witness.listen(name, other_weights.copy, improves, hooks)

    def _settle(self, name: str, mode: str | None, record: Mapping[str, Any]) -> str:
        self._mode = mode or self._mode or direction.mode_of("Checkpoint", name, record)
        return self._mode

    def look(self, name: str, mode: str | None) -> None:
        """Not at the record on its way past: an op further on may have added the name."""
        value = running.run.records.news.pop(name, None)
        if value is None:
            return
        weights = self._witness.hand_over(other_weights.copy)
        if watch.improves(value, self.value, self._settle(name, mode, {})):
            self.value, self.is_new = value, True
            self.weights = other_weights.differing(weights) if weights else {}

    def state(self, shards: dict[str, Tensor]) -> dict[str, Any]:
        """The weights that gave the new best value, and those that a value which is yet to come may need."""
        parts: dict[str, Any] = {}
        if self.weights:
            parts[State.BEST_WEIGHTS] = other_weights.stage(self.weights, shards)
        if self._witness.is_needed():
            staged = other_weights.stage(self._witness.weights, shards)
            parts[State.WITNESS] = keys.WITNESS.pack(self._witness.step, staged)
        return parts

    def manifest(self, name: str | None) -> dict[str, Any]:
        optional = {
            Manifest.DATA_SAMPLES: {stage: sample for stage, sample in self._samples.items() if sample},
            Manifest.NEW_DATA: self._new_data,
            Manifest.BEST_SINCE: name and self._since(name),
        }
        best = None if self.value is None else keys.BEST.pack(name, self._mode, repr(self.value))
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

    def resume(self, saved: store.Saved, name: str | None, mode: str | None) -> None:
        """Starts of the run in between may have watched another value, or none, or this one the other way."""
        self.value, self.is_new, self.weights = None, False, {}
        self._witness.step, self._witness.weights = None, {}
        if name is None:
            return
        latest = store.best_of(saved)
        if has_part(saved, State.WITNESS) and (latest is None or latest[0] == name):
            self._witness.step, stored = keys.WITNESS.unpack(other_weights.read(saved, State.WITNESS))
            self._witness.weights = other_weights.for_this_rank(stored)
        if name not in running.run.state.history.columns:
            return
        watched = name, self._settle(name, mode, {}), self._since(name)
        self.value = _best_up_to(saved, watched)
        self._has_turned = latest is not None and latest[0] == name and latest[1] != self._mode


def has_part(saved: store.Saved, part: str) -> bool:
    return part in saved.manifest.get(Manifest.OTHER_WEIGHTS, ())


def weights_in(saved: store.Saved) -> Weights:
    """Those that gave its best value, where they are not the ones to resume with."""
    if not has_part(saved, State.BEST_WEIGHTS):
        return {}
    return other_weights.for_this_rank(other_weights.read(saved, State.BEST_WEIGHTS))


def _best_up_to(saved: store.Saved, watched: tuple[str, str, int]) -> float | None:
    for path in store.checkpoints(saved.path.parent):
        with suppress(store.Damaged, CheckpointError):
            other = store.Saved.open(path)
            is_before = store.serial_of(path) <= store.serial_of(saved.path)
            is_this_run = other.manifest[Manifest.RUN_ID] == running.run.state.run_id
            if is_before and is_this_run and store.best_of(other) == watched:
                return float(keys.BEST.unpack(other.manifest[Manifest.BEST])[-1])
    return None


def _is_from(prefix: str, name: str) -> bool:
    if prefix:
        return name.startswith(f"{prefix}/")
    return not any(loop.prefix and name.startswith(f"{loop.prefix}/") for loop in running.run.loops)


def _differ(old: list[float] | None, new: list[float] | None) -> bool:
    """Another machine may round otherwise as it prepares the same data."""
    if old is None or new is None or len(old) != len(new):
        return False
    return not all(math.isclose(a, b, rel_tol=1e-4, abs_tol=1e-2) for a, b in zip(old, new, strict=True))

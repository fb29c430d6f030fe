"""The best value of a run so far, which starts again when the data or the metric that gives it has changed."""

import math
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from typing import Any

from ..data import inspection
from ..engine.context.context import running
from ..engine.pieces.inventory import Inventory
from ..ops import direction, watch
from ..ops.kept_weights import Weights
from ..ops.weights_at_value import Witness, WitnessState
from ..storage import file_names, store
from ..storage.manifest import BestValue, Manifest
from ..support.errors import CheckpointError, warn
from . import other_weights
from .saved_state import SavedState
from .spread import ShardStager
from .stage_names import stages_in
from .traits.script import best_keepers


class Best:
    def __init__(self) -> None:
        self.value: float | None = None
        self.is_new = False  # the weights that gave it are not yet saved
        self.weights: Weights = {}  # those of them that the run no longer has, until they are saved
        self._mode: str | None = None  # known once the name has had a value
        self._has_turned = False  # the run that is resumed has looked for its best the other way
        self._witness = Witness()
        self._samples: dict[str, Any] = {}  # of the data of each stage that does not train
        self._new_data: dict[str, int] = {}  # for a name or a prefix, the first checkpoint that measures it as now

    def begin(self, inventory: Inventory) -> None:
        self._samples = {x.name: inspection.sample_of(x.piece.data) for x in stages_in(inventory) if not x.loop.trains}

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
            self.value = value
            self.is_new = True
            self.weights = other_weights.differing(weights) if weights else {}

    def stage(self, state: SavedState, shards: ShardStager) -> None:
        """Add the weights that gave the new best value, and those that a value which is yet to come may need."""
        if self.weights:
            state.best_weights = other_weights.stage(self.weights, "best", shards)
        if self._witness.is_needed():
            weights = other_weights.stage(self._witness.weights, "witness", shards)
            state.witness = WitnessState(self._witness.step, weights)._asdict()

    def write_into(self, manifest: Manifest, name: str | None) -> None:
        manifest.is_best = self.is_new
        manifest.data_samples = {stage: sample for stage, sample in self._samples.items() if sample}
        manifest.new_data = self._new_data
        if name is not None:
            manifest.best_since = self._since(name)
            if self.value is not None:
                manifest.best = BestValue(name, str(self._mode), repr(self.value))

    def _since(self, name: str) -> int:
        return max((serial for prefix, serial in self._new_data.items() if _is_from(prefix, name)), default=0)

    def other_data(self, saved: store.Saved, inventory: Inventory) -> list[str]:
        """The prefixes of the stages whose data has other values than in the checkpoint."""
        then, now = saved.manifest.data_samples, self._samples
        return [x.loop.prefix for x in stages_in(inventory) if _differ(then.get(x.name), now.get(x.name))]

    def start_again(self, saved: store.Saved, inventory: Inventory, prefixes: Collection[str], serial: int) -> None:
        """Have all who watch a name with one of these prefixes forget their best."""
        run = running.run
        self._new_data = saved.manifest.new_data | dict.fromkeys(prefixes, serial)
        stale = sorted(name for name in run.records.watched if any(_is_from(prefix, name) for prefix in prefixes))
        for piece in best_keepers(inventory).values():
            if piece.monitor in stale:
                type(piece).forget_best(piece)
        if stale and run.mesh.is_leader:
            warn(
                f"The data or the metric that gives {' and '.join(map(repr, stale))} is not that of {saved.place}, so "
                "the best value starts again. The checkpoint that was best until now is kept."
            )

    def resume(self, saved: store.Saved, state: SavedState, name: str | None, mode: str | None) -> None:
        """Starts of the run in between may have watched another value, or none, or this one the other way."""
        self.value = None
        self.is_new = False
        self.weights = {}
        self._witness.hold({})
        if name is None:
            return
        latest = saved.manifest.best
        if state.witness and (latest is None or latest.name == name):
            stored = WitnessState(**state.witness)
            self._witness.hold(other_weights.for_this_rank(stored.weights), stored.step)
        if name not in running.run.state.history.columns:
            return
        self.value = _best_up_to(saved, (name, self._settle(name, mode, {}), self._since(name)))
        self._has_turned = latest is not None and latest.name == name and latest.mode != self._mode


def follow_new_monitors(saved: store.Saved, inventory: Inventory) -> None:
    """A piece that now watches another name forgets its best, and what it has decided by that."""
    run = running.run
    for name, piece in best_keepers(inventory).items():
        before = saved.manifest.monitors.get(name, piece.monitor)
        if before == piece.monitor:
            continue
        type(piece).forget_best(piece)
        run.state.ended = None
        if run.mesh.is_leader:
            warn(f"{name} has watched {before!r} so far, and now watches {piece.monitor!r}. Its best starts again.")


def _best_up_to(saved: store.Saved, watched: tuple[str, str, int]) -> float | None:
    for name in saved.store.names():
        if file_names.serial_of(name) > file_names.serial_of(saved.name):
            continue
        with suppress(store.Damaged, CheckpointError):
            other = saved.store.open(name).manifest
            if other.best is not None and other.watched == watched and other.run_id == running.run.state.run_id:
                return float(other.best.value)
    return None


def _is_from(prefix: str, name: str) -> bool:
    if prefix:
        return f"{name}/".startswith(f"{prefix}/")
    return not any(loop.prefix and name.startswith(f"{loop.prefix}/") for loop in running.run.loops)


def _differ(old: list[float] | None, new: list[float] | None) -> bool:
    """Another machine may round otherwise as it prepares the same data."""
    if old is None or new is None or len(old) != len(new):
        return False
    return not all(math.isclose(a, b, rel_tol=1e-4, abs_tol=1e-2) for a, b in zip(old, new, strict=True))

"""Going to any step of a saved run, to look at it."""

import itertools
import math
from typing import Any

from ...drivers.optimize.schedulers import PlannedScheduler, PlannedState
from ...engine.context.context import running
from ...engine.pieces.inventory import Inventory
from ...engine.pieces.piece import Op
from ...engine.protocols import EXTRA_STATE, GathersBatches
from ...results.run_state import RunState
from ...storage import choosing, store
from ...support.errors import CheckpointError, PipeError, warn
from ...support.transfers import mover
from ..stage_names import stages_in
from .resuming import Resumer

_ROUNDING = 1e-3
_CAUSES = (
    "The script, its data or its seed may have changed, or a schedule was planned for another length; "
    "`python -m torchsteps verify` finds state that a resume lacks"
)


class Seeker(Op):
    """Joins a run that writes nothing, holds its losses against the saved ones, and stops it before a batch."""

    def __init__(self, step: int) -> None:
        super().__init__()
        self.step = step
        self.batch: Any = None
        self._stored = RunState()  # that of the newest checkpoint
        self._checked = 0  # the step up to which the losses are the stored ones
        self._source = "the start"
        self._extended_at = 0
        self._later_lengths: list[tuple[PlannedScheduler, int]] = []  # to plan for from that step on

    def forward(self, record: Any) -> None:
        """It has no use for records."""

    def setup(self) -> None:
        training = [stage for stage in stages_in(Inventory(running.run.root)) if stage.loop.trains]
        if not training:
            raise PipeError("seek goes to an optimizer step, and no stage of this pipe trains.")
        updating = [stage for stage in training if stage.loop.updates]
        for stage in updating or training:
            type(stage.piece).watch_batches(stage.piece, self._see)

    def load(self, resumer: Resumer) -> None:
        """The ``Checkpoint`` calls this in place of a resume."""
        folder, run = resumer.place.store, running.run
        folder.refresh()
        newest, _ = choosing.choose(folder, run.mesh.world, with_weights=False)
        if newest is None:
            raise folder.no_checkpoint()
        self._stored.load_state_dict(newest.run_state(newest.peek("run")))
        saved = self._nearest(folder)
        resumer.survey(saved, seeks=True)
        if saved is not None:
            resumer.go_back(saved)
            self._source = saved.place
        else:
            self._require_the_start(newest)
            run.state.run_id = self._stored.run_id
        run.state.recovery = self._stored.recovery
        self._checked = run.state.step
        self._plan_as_then(saved, self._extensions(folder))

    def _extensions(self, folder: store.Store) -> list[int]:
        """The steps at which a start has changed the length of the run."""
        starts = [start for start in folder.starts() if start.run_id == self._stored.run_id]
        return [new.step for old, new in itertools.pairwise(starts) if old.length != new.length]

    def _plan_as_then(self, saved: store.Saved | None, extensions: list[int]) -> None:
        """A run that was extended has made its earlier steps under a shorter schedule."""
        run = running.run
        planned = {name: x for name, x in Inventory(run.root).objects.items() if isinstance(x, PlannedScheduler)}
        ahead = [step for step in extensions if step > run.state.step]
        if not planned or not ahead:
            return
        if saved is not None and run.state.step not in extensions:
            self._plan_as_saved(planned, saved, until=ahead.pop(0))
            if self.step <= self._extended_at:
                return
        if ahead and self.step > run.state.step and run.mesh.is_leader:
            warn(
                f"The run was extended at step {ahead[0]}, and no checkpoint tells how its schedule was planned on the "
                f"way to step {self.step}. So the model may not be that of the run. keep_every= keeps more of them."
            )

    def _plan_as_saved(self, planned: dict[str, PlannedScheduler], saved: store.Saved, until: int) -> None:
        states = saved.peek("objects")
        self._extended_at = until
        for name, scheduler in planned.items():
            self._later_lengths.append((scheduler, scheduler.total or 1))
            scheduler.plan(PlannedState(**states[name]).total or 1)

    def _nearest(self, folder: store.Store) -> store.Saved | None:
        ranks = running.run.mesh.world
        for name in ranks.first(folder.names()):
            try:
                saved = folder.open(name)
                if saved.manifest.run_id == self._stored.run_id and saved.manifest.step <= self.step:
                    saved.verify(ranks)
                    if saved.manifest.step < self.step or not _has_open_window(saved):
                        return saved
            except store.Damaged as fault:
                if ranks.rank == 0 and name in folder.names():  # If not, a live run has pruned it.
                    warn(f"seek passes over {name}, which is damaged: {fault}.")
        return None

    def _require_the_start(self, newest: store.Saved) -> None:
        cure = "Checkpoint(keep_every=n) keeps earlier ones"
        if parent := newest.manifest.parent:
            cure = f"This run has branched from {parent.folder} at step {parent.step}. {cure}"
        elif running.run.state.has_begun:
            cure = f"Build the model and the pipe anew, and seek trains from the start. {cure}"
        else:
            return
        raise CheckpointError(f"The run has no checkpoint at or before step {self.step}. {cure}.")

    def between_batches(self) -> None:
        state = running.run.state
        while self._later_lengths and state.step >= self._extended_at:
            scheduler, total = self._later_lengths.pop()
            scheduler.plan(total)
        if self._checked < min(state.step, self._stored.step):
            self._check_losses(state)

    def _check_losses(self, state: RunState) -> None:
        then = self._stored.history.losses_between(self._checked, state.step)
        now = state.history.losses_between(self._checked, state.step)
        for step, (old, new) in enumerate(zip(then, now, strict=False), self._checked + 1):
            if old != new and not (math.isnan(old) and math.isnan(new)):
                self._differs(step, old, new)
                return
        self._checked = state.step

    def _differs(self, step: int, old: float, new: float) -> None:
        words = f"On its way from {self._source}, seek got the loss {new!r} in step {step}, where the run had {old!r}."
        if not math.isclose(old, new, rel_tol=_ROUNDING):
            raise CheckpointError(f"{words} So this is not that run. {_CAUSES}.")
        self._checked = self._stored.step
        if self.context.rank == 0:
            warn(
                f"{words} The model is then not that of the run, bit for bit. That may be rounding, as on another "
                f"machine or on a GPU without torch.use_deterministic_algorithms(True). {_CAUSES}."
            )

    def _see(self, batch: Any) -> None:
        run = running.run
        if run.state.step >= self.step:
            self.batch = None if run.loop.idle else mover(run.loop.device)(batch)
            run.loop.idle = False
            run.stop_here()

    def teardown(self) -> None:
        run = running.run
        run.state.failed_mid_batch = True  # The user may do anything to the model now, so run() loads a checkpoint.
        if run.error is None and not run.stops.signal and run.state.step < self.step:
            raise PipeError(f"The run ends at step {run.state.step}, so seek cannot get to step {self.step}.")


def _has_open_window(saved: store.Saved) -> bool:
    """If so, the batch that followed the step has already been used."""
    states = saved.peek("pieces")
    return any(
        isinstance(piece, GathersBatches) and type(piece).has_open_window(piece, states[name][EXTRA_STATE])
        for name, piece in Inventory(running.run.root).pieces.items()
        if name in states
    )

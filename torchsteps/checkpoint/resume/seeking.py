"""Going to any step of a saved run, to look at it."""

import itertools
import math
from typing import Any

from ...drivers.iteration.iteration import Iteration, position_of, watch_batches
from ...drivers.optimize.schedulers import PlannedScheduler
from ...engine.context.context import running
from ...engine.pieces.inventory import Inventory
from ...engine.pieces.piece import Op
from ...results.run_state import RunState
from ...storage import store
from ...storage.own_files import saved_starts
from ...support import keys
from ...support.errors import CheckpointError, PipeError, warn
from ...support.keys import Manifest, State
from ...support.transfers import mover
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
        self._replan: tuple[int, list[tuple[PlannedScheduler, int]]] = 0, []  # from which step, for which lengths
        self._stored, self._checked, self._source = RunState(), 0, "the start"

    def forward(self, record: Any) -> None:
        """It has no use for records."""

    def setup(self) -> None:
        run = running.run
        run.stops.heeds_requests = False
        iterations = [place.piece for place in run.places if isinstance(place.piece, Iteration)]
        if not (training := [piece for piece in iterations if position_of(piece).loop.trains]):
            raise PipeError("seek goes to an optimizer step, and no stage of this pipe trains.")
        for iteration in [piece for piece in training if position_of(piece).loop.updates] or training:
            watch_batches(iteration, self._see)

    def load(self, resumer: Resumer) -> None:
        """The ``Checkpoint`` calls this in place of a resume."""
        place, run = resumer.place, running.run
        if place.mirror is not None:
            place.mirror.pull()
        newest, _ = store.choose(place.path, run.ranks, with_weights=False)
        if newest is None:
            raise store.no_checkpoint(place.path)
        self._stored.load_state_dict(newest.run_state(newest.peek(State.RUN)))
        saved = self._nearest(newest)
        resumer.survey(saved)
        if saved is not None:
            resumer.go_back(saved)
            self._source = saved.place
        else:
            self._require_the_start(newest)
            run.state.run_id = self._stored.run_id
        run.state.recovery, self._checked = self._stored.recovery, run.state.step
        self._plan_as_then(saved, newest)

    def _plan_as_then(self, saved: store.Saved | None, newest: store.Saved) -> None:
        """A run that was extended has made its earlier steps under a shorter schedule."""
        run = running.run
        planned = {name: x for name, x in Inventory(run.root).objects.items() if isinstance(x, PlannedScheduler)}
        starts = [x for x in saved_starts(newest.path.parent)[1] if x[Manifest.RUN_ID] == self._stored.run_id]
        lengths = [keys.START.unpack(start)[2:4] for start in starts]
        changed = [step for (_, old), (step, new) in itertools.pairwise(lengths) if old != new]
        ahead = [step for step in changed if step > run.state.step]
        if planned and ahead and saved is not None and run.state.step not in changed:
            states = saved.peek(State.OBJECTS)
            self._replan = ahead[0], [(scheduler, scheduler.total or 1) for scheduler in planned.values()]
            for name, scheduler in planned.items():
                scheduler.plan(states[name][keys.SCHEDULE_TOTAL])
            ahead = ahead[1:] if self.step > ahead[0] else []
        if planned and ahead and self.step > run.state.step and run.ranks.rank == 0:
            warn(
                f"The run was extended at step {ahead[0]}, and no checkpoint tells how its schedule was planned on the "
                f"way to step {self.step}. So the model may not be that of the run. keep_every= keeps more of them."
            )

    def _nearest(self, newest: store.Saved) -> store.Saved | None:
        ranks, folder = running.run.ranks, newest.path.parent
        for name in ranks.first(store.names_in(folder)):
            try:
                saved = store.Saved.open(folder / name)
                step, is_this_run = (
                    saved.manifest[Manifest.STEP],
                    saved.manifest[Manifest.RUN_ID] == self._stored.run_id,
                )
                if is_this_run and step <= self.step:
                    saved.verify(ranks)
                    if step < self.step or not _has_open_window(saved):
                        return saved
            except store.Damaged as fault:
                if ranks.rank == 0 and (folder / name).exists():  # If not, a live run has pruned it.
                    warn(f"seek passes over {name}, which is damaged: {fault}.")
        return None

    def _require_the_start(self, newest: store.Saved) -> None:
        cure = "Checkpoint(keep_every=n) keeps earlier ones"
        if parent := newest.manifest.get(Manifest.PARENT):
            folder, _, _, step, _ = keys.PARENT.unpack(parent)
            cure = f"This run has branched from {folder} at step {step}. {cure}"
        elif running.run.state.has_begun:
            cure = f"Build the model and the pipe anew, and seek trains from the start. {cure}"
        else:
            return
        raise CheckpointError(f"The run has no checkpoint at or before step {self.step}. {cure}.")

    def between_batches(self) -> None:
        state = running.run.state
        if state.step >= self._replan[0]:
            while self._replan[1]:
                PlannedScheduler.plan(*self._replan[1].pop())
        if self._checked < min(state.step, self._stored.step):
            then, now = (x.history.losses_between(self._checked, state.step) for x in (self._stored, state))
            for step, (old, new) in enumerate(zip(then, now, strict=False), self._checked + 1):
                if old != new and not (math.isnan(old) and math.isnan(new)):
                    return self._differs(step, old, new)
            self._checked = state.step
        return None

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
            self.batch, run.loop.idle = None if run.loop.idle else mover(run.loop.device)(batch), False
            run.stop_here()

    def teardown(self) -> None:
        run = running.run
        run.state.failed_mid_batch = True  # The user may do anything to the model now, so run() loads a checkpoint.
        if run.error is None and not run.stops.signal and run.state.step < self.step:
            raise PipeError(f"The run ends at step {run.state.step}, so seek cannot get to step {self.step}.")


def _has_open_window(saved: store.Saved) -> bool:
    """If so, the batch that followed the step has already been used."""
    states = (state.get(keys.EXTRA_STATE) for state in saved.peek(State.PIECES).values())
    windows = (state.get(keys.OPTIMIZE_WINDOW) for state in states if isinstance(state, dict))
    return any(isinstance(window, dict) and window.get(keys.WINDOW.names[0]) for window in windows)

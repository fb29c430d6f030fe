"""The op that leaves bad updates out, and takes a run that has diverged back to a checkpoint."""

import functools
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer
from typing_extensions import override

from ...drivers.optimize.optimize import Optimize
from ...engine.context.context import running
from ...engine.pieces.piece import Op
from ...engine.pieces.slot import label_of, role
from ...engine.pieces.updater import Updater, name_in_loop, scope_of
from ...results.values import join
from ...support.argument_checks import check_count, check_positive
from ...support.errors import PipeError
from . import health
from .going_back import WENT_BACK, Divergence, go_back
from .guard import GuardState, UpdateGuard

_GROWTH = 10  # After a surge, the largest weight has exploded if it has grown by this factor.
_NAN_IN_BUFFER = "a buffer holds NaN"


@role(same_on_ranks=("spike", "patience", "tries"), only_observes=True)
class Recover(Op):
    """Keeps a run alive. It leaves out an update whose loss or gradient is not finite.

    If the run diverges all the same, it goes back to the last good checkpoint, and leaves out the batches at fault.
    It does not let a run finish with weights or optimizer state that training has ruined.
    Each action goes to the logger ``"torchsteps"`` and into ``report.recoveries``. A healthy run has the same bits.

    Args:
        spike: Also leave out an update whose loss is over this many times the highest of the last 32.
        patience: After so many updates in a row that were left out, the run counts as diverged.
        tries: How often to go back without getting further, before it gives up with an error.

    >>> batches = [(torch.full((8, 4), value), torch.zeros(8).long()) for value in (1.0, float("nan"), 2.0)]
    >>> stage = Learn(criterion) | ts.Optimize(optimizer) | ts.Iteration(model, batches)
    >>> report = (stage | ts.Epoch(1) | ts.Recover()).run(verbose=False)
    >>> len(report.state_loss_map), report.recoveries[0]["cause"]
    (2, 'its loss is nan')
    """

    placement = "copied"
    needs_records = True
    run_only = ("_guarded",)
    _guarded: dict[str, Optimize]  # by name

    def __init__(self, *, spike: float | None = None, patience: int = 10, tries: int = 4) -> None:
        super().__init__()
        self.spike = None if spike is None else check_positive("spike", spike)
        if self.spike is not None and self.spike <= 1:
            raise PipeError(
                f"spike is how many times the recent losses one may be, so it must be above 1, not {spike}."
            )
        self.patience, self.tries = check_count("patience", patience), check_count("tries", tries)
        Recover.after_copy(self)

    @override
    def after_copy(self) -> None:
        self._guard = UpdateGuard(self.spike, self.patience)
        self._soundness = health.Soundness()

    def forward(self, record: Mapping[str, Any]) -> None:
        """Let the record pass."""

    def setup(self) -> None:
        run = running.run
        if any(isinstance(place.piece, Recover) and place.piece is not self for place in run.places):
            raise PipeError("This pipe has two Recover. Keep one.")
        self._guard.run, self._guarded = run, {}
        optimizes = _require_optimizes()
        if run.mode.is_check:
            return
        for optimize in optimizes:
            scope = scope_of(optimize)
            name = join(scope.loop.stage if scope.loop else "", name_in_loop(scope))
            self._guarded[f"{name}#{len(self._guarded)}" if name in self._guarded else name] = optimize
        for name, optimize in self._guarded.items():
            Optimize.wrap_update(optimize, functools.partial(self._guard.wrap, name, optimize))
        if not (self._soundness.has_baseline and run.state.interrupted):
            self._soundness.take_baseline(self._optimizers())  # as the script gives them, before any resume
        run.may_go_back = True
        run.before_final_stop = functools.partial(self._look, after_refusal=False)  # A later piece may ask for one.

    def teardown(self) -> None:
        self._guard.run = self._guard.arguments = None

    @override
    def before_batches(self) -> None:
        if not self._guard.turns and not self._guard.settled and running.run.state.step:  # It was added on a resume.
            self._guard.settled = running.run.turn
        self._guard.buffers.find()

    def between_batches(self) -> None:
        """Go back, if the run has diverged."""
        guard = self._guard
        run, guard.arguments = guard.run, None
        if guard.buffers.places and guard.settled == run.turn:
            guard.buffers.keep()
        if guard.has_refused:
            guard.has_refused = False
            self._look(after_refusal=True)
        elif not run.loop.stage or (run.stops.steps == run.state.step and run.loop.updates):
            self._look(after_refusal=False)  # No batch may follow that would show it.
        elif run.stops.agreed is not None and run.stops.agreed.final:
            self._look(after_refusal=False)  # Otherwise a Checkpoint would save the run as finished.
        elif guard.surge is not None and run.state.step == guard.surge.step + 1 + self.patience:
            self._look(after_refusal=False)

    def _look(self, after_refusal: bool) -> None:
        """This waits for the device, and asks all ranks."""
        run = running.run
        if not self._guarded or not (after_refusal or run.state.step):
            return
        is_final = run.stops.agreed is not None and run.stops.agreed.final
        is_end = run.mode.heeds_stops and (is_final or run.stops.complete or run.stops.out_of_steps)
        divergence = self._diagnose(after_refusal, is_end)
        if divergence is not None:
            go_back(divergence, list(self._guard.turns), self.patience, self.tries)

    def _diagnose(self, after_refusal: bool, is_end: bool) -> Divergence | None:
        guard, run = self._guard, running.run
        name, (count, first) = max(guard.rows.items(), key=lambda row: row[1][0], default=("", (0, run.turn + 1)))
        name = name or next(loop.stage for loop in run.loops if loop.updates)
        shown_at = first if guard.surge is None else min(first, guard.surge.turn + 1)
        if cause := self._soundness.ruin_in(self._optimizers()):
            return Divergence(name, cause, shown_at)
        if after_refusal and self._soundness.has_new_nan_in_buffers(but=guard.buffers.covered()):
            return Divergence(name, _NAN_IN_BUFFER, first, blames_the_row=True)
        if (after_refusal and count >= self.patience) or (is_end and self._ends_in_a_row()):
            return Divergence(name, f"{count} updates in a row were left out", shown_at)
        if cause := self._explosion(is_end):
            return Divergence(name, cause, shown_at)
        return self._unmended() if is_end else None

    def _ends_in_a_row(self) -> bool:
        """Whether the last two updates were left out, and nothing in their batches explains that."""
        shares = running.run.mesh.world.gather(self._guard.unexplained)
        return any(min(share.get(name, 0) for share in shares) >= 2 for name in self._guard.rows)

    def _explosion(self, is_end: bool) -> str | None:
        """What a surge has done to the weights, once it is time to judge that."""
        run, surge = running.run, self._guard.surge
        if surge is None or not (is_end or run.state.step > surge.step + self.patience):
            return None
        optimize = self._guarded.get(surge.name)  # A resumed script may lack it.
        largest = health.largest_weight(optimize.optimizers) if optimize else 0.0
        if largest <= _GROWTH * max(surge.largest_weight, 1):
            if not is_end:  # A longer run would still be waiting.
                self._guard.surge = None
            return None
        if run.saver is None and not is_end:  # It cannot go back, and the weights may yet shrink again.
            return None
        return f"the largest weight has grown from {surge.largest_weight:.3g} to {largest:.3g}"

    def _unmended(self) -> Divergence | None:
        """The latest divergence, if going back could undo no update and none has been made since."""
        state = running.run.state
        returns = [action for action in state.recovery.actions if action["action"] == WENT_BACK]
        if not returns or returns[-1]["cause"] == _NAN_IN_BUFFER or returns[-1]["step"] != state.step:
            return None
        first = returns[-1]["batches"][0]
        if any(turn >= first for turn in self._guard.turns):
            return None
        return Divergence(returns[-1]["stage"], returns[-1]["cause"], first, is_hopeless=True)

    def _optimizers(self) -> list[Optimizer]:
        return [optimizer for optimize in self._guarded.values() for optimizer in optimize.optimizers]

    def get_extra_state(self) -> Any:
        return self._guard.save()._asdict()

    def set_extra_state(self, state: Any) -> None:
        self._guard.load(GuardState(**state))


def _require_optimizes() -> list[Optimize]:
    """Each one of the pipe. Nothing else may change weights."""
    run = running.run
    places = [place for place in run.places if isinstance(place.piece, Updater)]
    others = [label_of(place.piece) for place in places if not isinstance(place.piece, Optimize)]
    for loop in run.loops:
        if loop.updates and all(place.scope.loop is not loop for place in places):
            others.append(f"stage {loop.stage!r}")
    if others or not places:
        cause = f"{others[0]} changes weights without one" if others else "this pipe has none"
        raise PipeError(f"Recover guards the updates of ts.Optimize, and {cause}. Use Optimize, or StopOnNaN.")
    return list(dict.fromkeys(place.piece for place in places if isinstance(place.piece, Optimize)))

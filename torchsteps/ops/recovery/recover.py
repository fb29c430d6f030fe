"""The op that leaves bad updates out, and takes a run that has diverged back to a checkpoint."""

from collections.abc import Mapping
from typing import Any, NoReturn

from typing_extensions import override

from ...drivers.optimize.optimize import Optimize
from ...engine.context.context import running
from ...engine.context.stops import GoBack
from ...engine.pieces.inventory import Inventory
from ...engine.pieces.piece import Op
from ...engine.pieces.slot import label_of, role
from ...engine.pieces.updater import Updater, trained_by
from ...support.errors import PipeError, check_count, check_positive
from .guard import Guard, note
from .health import has_nan

_WIDTHS = (1, 4, 16, 64)  # the updates that each try leaves out; their sum is within the run's reach


@role(same_on_ranks=("spike", "patience", "tries"), only_observes=True)
class Recover(Op):
    """Keeps a run alive. It leaves out an update whose loss or gradient is not finite.

    If the run diverges all the same, it goes back to the last good checkpoint, and leaves out the batches at fault.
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
        self._guard = Guard(self.spike, self.patience)

    def forward(self, record: Mapping[str, Any]) -> None:
        """Let the record pass."""

    def setup(self) -> None:
        run = running.run
        if run.guard is not None:
            raise PipeError("This pipe has two Recover. Keep one.")
        updaters = [place for place in run.places if isinstance(place.piece, Updater)]
        others = [label_of(place.piece) for place in updaters if not isinstance(place.piece, Optimize)]
        others += [
            f"stage {x.stage!r}" for x in run.loops if x.updates and all(p.scope.loop is not x for p in updaters)
        ]
        if others or not updaters:
            cause = f"{others[0]} changes weights without one" if others else "this pipe has none"
            raise PipeError(f"Recover guards the updates of ts.Optimize, and {cause}. Use Optimize, or StopOnNaN.")
        run.guard, self._guard.run = None if run.dry else self._guard, run

    def teardown(self) -> None:
        self._guard.run = None

    @override
    def before_batches(self) -> None:
        if not self._guard.turns and not self._guard.settled and running.run.state.step:  # It was added on a resume.
            self._guard.settled = running.run.turn
        self._guard.buffers.find()

    def between_batches(self) -> None:
        """Go back, if the run has diverged."""
        guard = self._guard
        run = guard.run
        if guard.buffers.places and guard.settled == run.turn:
            guard.buffers.keep()
        if guard.has_refused:
            guard.has_refused = False
            self._look(after_refusal=True)
        elif (
            (not run.loop.stage or (run.stops.steps == run.state.step and run.loop.updates))
            and run.state.step
            and run.guard
        ):
            self._look(after_refusal=False)  # No batch may follow that would show it.

    def _look(self, after_refusal: bool) -> None:
        run, rows = running.run, self._guard.rows
        if run.state.ended:
            return
        name, (count, first) = max(rows.items(), key=lambda row: row[1][0], default=("", (0, run.turn + 1)))
        name = name or next(loop.stage for loop in run.loops if loop.updates)
        trained = [x for place in run.places if isinstance(place.piece, Updater) for x in trained_by(place.piece)]
        modules = Inventory(run.root).modules.values() if after_refusal else ()
        if has_nan([tensor for tensor in trained if tensor.requires_grad]):
            self._go_back(name, "the weights hold NaN", first)
        if after_refusal and has_nan([buffer for module in modules for buffer in module.buffers()]):
            self._go_back(name, "a buffer holds NaN", first, blames_the_row=True)
        if after_refusal and count >= self.patience:
            self._go_back(name, f"{count} updates in a row were left out", first)

    def _go_back(self, stage: str, cause: str, row: int, blames_the_row: bool = False) -> NoReturn:
        """``row`` is the turn in which the trouble first showed. It was brought by the updates before that."""
        run, recovery = running.run, running.run.state.recovery
        step, saver = run.state.step, run.saver
        tries = 0 if step > recovery.furthest + self.patience else recovery.tries
        what = f"The run has diverged after step {step}, as {cause}"
        if saver is None and not run.stops.heeds_requests:
            raise PipeError(f"{what}, so seek gets no further. Seek that step or an earlier one.")
        if saver is None:
            raise PipeError(
                f"{what}. To have Recover go back, add | ts.Checkpoint(folder), and run(); or lower the rate."
            )
        good, saved = [0, *(turn for turn in self._guard.turns if turn < row)], saver.turns_saved()
        width = 0 if blames_the_row and not tries else _WIDTHS[min(tries, len(_WIDTHS) - 1)]
        first = max(good[max(0, len(good) - 1 - width)], min(saved, default=row)) + 1
        last = run.turn if tries or blames_the_row else good[-1]
        if first > last and saved:  # No update before the row can be undone, so the row itself is blamed.
            last = run.turn
        if tries >= self.tries or first > last or not saved:
            why = (
                f"has gone back {tries} times without getting further"
                if tries
                else "has no checkpoint from before that"
            )
            raise PipeError(
                f"{what}. Recover {why}, and gives up. Look at the batches with run.seek({max(0, step - 1)}), or "
                "branch with a lower rate or with clipping: Checkpoint(new_folder, start_from=a_checkpoint)."
            )
        turn, records = max(turn for turn in saved if turn < first), run.state.history.records
        note("went back, and left out the batches", cause, stage, first, last)
        recovery.gaps.append((first, last, records))
        recovery.tries, recovery.furthest = tries + 1, max(step, recovery.furthest if tries else 0)

        def load() -> None:
            run.records.logged, run.records.news, run.training_optimizers = {}, {}, []
            saver.go_back(turn)
            run.state.recovery, run.records.returns = recovery, run.records.returns + 1

        raise GoBack(load)

    def get_extra_state(self) -> Any:
        return self._guard.save()

    def set_extra_state(self, state: Any) -> None:
        self._guard.load(state)

    def needs_format_2(self) -> bool:
        """:meta private:"""
        return True

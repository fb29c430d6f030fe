"""One pass over the data. :meth:`Pass.turn` is what happens to one batch."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

from torch import Tensor

from ...engine.context.active_run import ActiveRun
from ...engine.context.context import running
from ...engine.context.stops import OutOfSteps
from ...engine.pieces.updater import Updater
from ...engine.running import error_notes
from ...engine.wire import Wire
from ...results.stage_results import StageKey
from ...results.values import NOTHING, Named, Outputs, as_named, loss_of
from ...support import devices
from ...support.containers import detach
from ...support.errors import PipeError
from ...support.transfers import mover
from ..compile import Compile
from . import dry, loss_functions, modes, placing
from .batch_loading import END, INTERRUPTED, Loading
from .lockstep import Lockstep
from .participants import Participants
from .position import Position
from .step_losses import Losses
from .weighing import weigher
from .wrong_modes import ForgottenEval, expecting_no_update


class Pass:
    """Makes an iteration's passes during one ``run()``. Entering it begins a pass, or resumes one.

    Args:
        settings: The ``Iteration``, for its ``module``, ``batches``, ``weight`` and ``mode``.
        step: The wire of all on its left.
        ops: The wire of all on its right.
    """

    def __init__(
        self,
        settings: Any,
        position: Position,
        run: ActiveRun,
        participants: Participants,
        step: Wire,
        ops: Wire | None,
    ) -> None:
        self.settings, self.position, self.run, self.participants = settings, position, run, participants
        self.step, self.ops = step, ops
        self.nested = ops.nested if ops else None
        self.loop, self.cursor = position.loop, position.cursor
        self.records = run.records
        self.module = settings.module
        self.weigh = weigher(settings.weight, position)
        self.move: Callable[[Any], Any] | None = None
        self.loading = Loading(run, self.loop, self.cursor)
        self.lockstep = (
            Lockstep(run, participants, bool(self.cursor.options.sharded)) if run.mesh.world.size > 1 else None
        )
        self.forgotten_eval: ForgottenEval | None = None
        run.stages.append(participants)

        # Only a caller who streams the outputs of a step with no optimizer has a use for their graph.
        self.detaches = not step.detached and (participants.updates or not run.streaming)
        self.accumulates = ops is not None and ops.accumulates  # If not, the pass reports its mean loss.
        self.notes_loss = not (self.accumulates and step.shows_loss)
        self.has_more_to_do = bool(self.nested or self.lockstep)  # after each batch
        self.counts_steps = participants.updates and run.stops.steps is not None and not run.mode.is_check
        self.left_out = False  # of a check

        # For one pass.
        self.shares_records = False  # All ranks make a record if one does.
        self.ending = False  # It has had all its batches.
        self.limit: float = math.inf  # its batches
        self.last: int | None = None  # the batch with which the data or the run ends

    def turn(self) -> Any:
        """Take one batch through the pipe. Returns what comes out at its end, or ``END`` if the pass is over."""
        # 1. Load it.
        batch = self._next_batch()
        if batch is END:
            return END
        loop = self.loop
        counts, loss_counts = loop.progress.batches, loop.counts
        total, current = counts.total, counts.current  # The methods for these cost 4% of an empty turn.
        total.ready += 1
        current.ready += 1
        loop.batches_begun += 1
        loop.stepped = False

        # 2. Call the step and its drivers.
        try:
            loop.weight = self.weigh(batch)
            moved = batch if self.move is None else self.move(batch)
            total.started += 1
            current.started += 1
            loss_counts.follows = True
            output = self.step.call(self.module, moved)
        except BaseException as error:
            self._take_back(batch, error)
            raise
        del batch, moved
        loss_counts.follows = False
        if loss_counts.is_used:
            loss_counts.settle(loss_of, output)
        loop.batches_done += 1
        if output is not None:
            output = self._take_output(output)
        if self.participants.stepped_by_hand:
            self._count_users_step()
        if loop.batches_left == 0:
            self._finish_drivers()  # The last update, if accumulation has left one.
        counts.increment_processed()

        # 3. Call the ops after Iteration.
        if self.ops is not None:
            output = self.ops.call(output)
        if loss_counts.is_used:
            loss_counts.clear()
        counts.increment_completed()

        # 4. Send what they report, and what was logged, to the ops after Epoch. Then run the nested stages.
        is_reported = type(output) is Named or (self.accumulates and output is not NOTHING)
        if is_reported or self.records.logged or self.has_more_to_do:
            output = self._publish(output)
            self._nested_passes_and_votes()

        # 5. The batch boundary: between_batches is called, and a stop takes effect.
        self.run.batch_boundary()
        return output

    def _take_output(self, output: Any) -> Any:
        """Note the step's loss. Returns the output as the ops get it."""
        loop, losses = self.loop, self.position.losses
        if type(output) is Tensor and not output.requires_grad:
            mean, weight = losses.by_samples, loop.weight
            if mean is not None and weight and not loop.counts.is_used and mean.add_one_more(output, weight):
                loop.loss = output
                return output
        elif self.detaches:
            output = detach(output)
        if self.notes_loss and loop.weight:
            if type(output) is Outputs:
                losses.note_branches(output, loop, not self.accumulates)
            else:
                losses.note(output, loop, not self.accumulates)
        return output

    def _publish(self, output: Any) -> Any:
        """Returns the output only if it is streamed, so that it is freed before a nested pass."""
        if type(output) is Named or (self.accumulates and output is not NOTHING and type(output) is not Outputs):
            self.records.publish(self.loop.prefix, output, shared=self.shares_records)
        elif self.records.logged or self.shares_records:
            self.records.publish(self.loop.prefix, shared=self.shares_records)
        return output if self.run.streaming else None

    def _take_back(self, batch: Any, error: BaseException) -> None:
        """The next ``run()`` tries this batch again."""
        error_notes.add_note(error, self.run, self.loop.batches_done + 1, "Iteration")
        self._forget_losses()
        self.loop.batches_begun -= 1
        self.cursor.give_back(batch)

    def _forget_losses(self) -> None:
        self.loop.counts.follows = False
        self.loop.counts.settle(loss_of, None)
        self.loop.counts.clear()

    def _count_users_step(self) -> None:
        self.participants.stepped_by_hand = False
        running.context.count_step(self.loop.loss)

    def _nested_passes_and_votes(self) -> None:
        if self.nested is not None:
            self._nested_passes()
        if self.lockstep is not None:
            self.lockstep.end_turn()

    def _next_batch(self) -> Any:
        """The next batch. With ``batches=`` the data starts again when it runs out."""
        cursor, loop = self.cursor, self.loop
        while loop.batches_done < self.limit:
            if self.counts_steps and self._is_out_of_steps():
                break
            if self.lockstep is not None:
                self.lockstep.before_load()
            if cursor.iterator is None:
                self._open()
            try:
                batch = self.loading.next(cursor.iterator, END)
            except BaseException as error:
                if not self.loading.is_interruption(error):
                    error_notes.add_note(error, self.run, loop.batches_done + 1, "the data")
                    cursor.lose_iterator()
                    raise
                batch = INTERRUPTED
            if self.lockstep is not None:
                is_even = cursor.taken < cursor.even_turns
                batch = self.lockstep.begin_turn(batch, is_even, self.loading.may_be_interrupted)
            if batch is INTERRUPTED:
                self.loading.undo()
            elif batch is not END:
                cursor.taken += 1
                number = loop.batches_done + 1
                if self.last is not None:
                    loop.batches_left = left = self.last - number
                    if left < 0 and self._gives_back_surplus(batch):
                        continue
                if number == loop.batches_in_pass:
                    loop.progress.batches.is_last_batch = True
                return batch
            elif self._data_ended():
                break
        return END

    def _gives_back_surplus(self, batch: Any) -> bool:
        """Data may yield more batches than its length says. They are used, unless the run is out of steps."""
        self.loop.batches_left = None
        if not (self.counts_steps and self.run.stops.out_of_steps):
            return False
        self.cursor.give_back(batch)
        self.cursor.length = None
        return True

    def _is_out_of_steps(self) -> bool:
        """Data that ends with the last step ends its pass as usual. If not, this leaves the epoch where it can."""
        cursor = self.cursor
        if not self.run.stops.out_of_steps:
            return False
        if cursor.iterator is None and not cursor.yielded_nothing:
            self._open()
        if cursor.taken == cursor.length and self.settings.batches is None:
            return False
        if self.run.records.in_record:
            return True
        raise OutOfSteps

    def _open(self) -> None:
        self.loading.open()
        self._plan()

    def _plan(self) -> None:
        """Work out how long the pass is, and after which of its batches the data or the run ends."""
        run, loop, cursor, batches = self.run, self.loop, self.cursor, self.settings.batches
        data_end = None if cursor.length is None else loop.batches_done + cursor.length - cursor.taken
        loop.batches_in_pass = batches or data_end
        self.position.counter.begin(cursor.iterable)
        most = _least(batches, run.mode.most_batches)
        self.limit = 0 if self.position.data_over else most or math.inf
        last_epoch = not run.streaming and not loop.is_nested and run.stops.epochs == run.state.epoch + 1
        run_end = most if run.mode.is_check or last_epoch else None
        self.last = _least(data_end, run_end)
        loop.batches_left = None
        loop.is_split_by_script = cursor.is_split_by_script
        loop.began = time.monotonic(), loop.batches_done

    def _data_ended(self) -> bool:
        """Close a cycle. Returns whether that ends the pass."""
        run, loop, cursor = self.run, self.loop, self.cursor
        if cursor.yielded_nothing:
            cursor.lose_iterator()
            raise PipeError(f"The data of stage {loop.stage!r} yields no batch: {cursor.why_empty()}")
        cursor.close()
        over = self.position.data_over = self.settings.batches is None
        # Where the length was unknown, only now is it clear that a window must end.
        loop.stepped = loop.in_turn = False
        self._finish_drivers()
        if loop.stepped:
            self.records.publish(self.loop.prefix)
            self._nested_passes()
            run.batch_boundary()
        loop.in_turn = True
        return over

    def _finish_drivers(self) -> None:
        for driver in self.participants.drivers:
            driver.finish()

    def _nested_passes(self, is_resumed: bool = False) -> None:
        if self.nested is not None:
            self.position.nested_due = True
            passes = self.run.passes_begun
            began = time.monotonic()
            value = self.run.finished_stages.run_or_recall(StageKey.NESTED, self.nested)
            self.position.nested_due = False
            self.run.finished_stages.forget_inner()
            has_run = self.run.passes_begun != passes  # Unlike the value, that is the same on all ranks.
            if has_run or is_resumed or value is not NOTHING:
                self.records.publish(self.loop.prefix, value, shared=has_run or is_resumed)
            if has_run:
                self.loop.origin += time.monotonic() - began
                self.run.stops.sync()

    def _last_nested_passes(self, nested: Callable[[], Any]) -> None:
        """Those under ``Every(last=True)``."""
        run, began = self.run, time.monotonic()
        outer, run.only_last = run.only_last, True
        try:
            value = run.at_the_end(nested)
        finally:
            run.only_last = outer
        run.finished_stages.forget_inner()
        self.records.publish(self.loop.prefix, value)
        self.loop.origin += time.monotonic() - began

    def finish(self) -> Any:
        """End the pass, and return what the accumulators emit."""
        epochs = self.loop.progress.epochs
        self._before_the_results()
        epochs.increment_processed()
        value = self._results()
        self.position.end_pass()
        epochs.increment_completed()
        return value

    def results_so_far(self) -> Any:
        """For the last record of a run by steps. If the pass goes on later, its results cover the rest of it."""
        if not (self.loop.in_pass and self.loop.batches_done):
            return NOTHING
        with self:
            self._before_the_results()
            value = self._results()
            self.position.losses = Losses()
            return value

    def _before_the_results(self) -> None:
        run = self.run
        self.ending = True
        is_last = run.has_last and run.stops.is_last_epoch and not self.loop.is_nested and not run.streaming
        if self.nested is not None and (is_last or run.finished_stages.has_begun(StageKey.LAST)):
            self._last_nested_passes(self.nested)
        if self.lockstep is not None:
            self.lockstep.align()

    def _results(self) -> Any:
        value = as_named(self.ops.finish()) if self.ops and self.ops.finish else NOTHING
        if not self.accumulates:
            value = self.position.losses.means(self.run.mesh.data)
        self.records.publish(self.loop.prefix)
        return NOTHING if isinstance(value, Named) and not value else value

    def abandon(self) -> None:
        """Forget a pass that the caller broke out of. As with a DataLoader, the next one starts at the beginning."""
        if self.settings.batches is None:
            self.cursor.close()
        if self.ops and self.ops.finish and self.lockstep is None:
            self.ops.finish()
        self.position.end_pass()

    def prepare(self, cleanup: ExitStack) -> None:
        """Once for each ``run()``."""
        device = self.loop.device = self.participants.move_to_device(self.run.mesh.world.device)
        if device.type != "cpu" or devices.accelerator():
            cursor = self.cursor
            self.move = mover(device, source=lambda: cursor.rewinder.iterable)
        if device.type != "cpu":
            placing.require_collectives(device, self.run)
            placing.move_users_pieces(self.loop, self.run)
        if self.run.mode.is_check:
            self.move = dry.copying(self.move)
            self.left_out = dry.must_leave_out(self.settings, self.participants.steps, self.run)
        if self.run.between_stages.progress is self.loop.progress:
            self.run.between_stages.device = device
        if not self.loop.trains:
            self.cursor.sharer.judge.may_reorder = not (self.settings.batches or self.settings.limit)
        self.loading.prepare(cleanup)
        self.participants.count_steps_by_hand(self.loop, cleanup)
        self.loop.counts.is_on = self.settings.weight is None
        if self.loop.counts.is_on:
            compiles = any(isinstance(driver, Compile) for driver in self.participants.drivers)
            cleanup.enter_context(loss_functions.observed(compiles))
        if any(place.owner and isinstance(place.piece, Updater) for place in self.participants.places):
            self.step = _with_clear_gradients(self.step, self.run)
        cleanup.callback(self._judge_modes)
        if self.lockstep is not None:
            self.step, self.ops = self.lockstep.prepare(self.step, self.ops, cleanup)
            weigh = self.weigh
            self.weigh = lambda batch: 0 if self.loop.idle else weigh(batch)

    def _judge_modes(self) -> None:
        if self.forgotten_eval is not None and self.run.error is None and not self.loop.in_pass:
            self.forgotten_eval.judge()

    def __enter__(self) -> Self:
        run, loop, position = self.run, self.loop, self.position
        with ExitStack() as stack:
            stack.callback(run.clear_gradients)
            stack.callback(self._forget_losses)
            stack.callback(setattr, run, "loop", run.loop)
            stack.callback(setattr, run, "only_last", run.only_last)
            run.loop = loop
            self.ending = run.only_last = False
            stack.push(self._note_error)
            run.passes_begun += 1
            self.shares_records = self.records.may_be_watched(loop.prefix, (other.prefix for other in run.loops))
            self.loading.begin_pass()
            if self.lockstep is not None:
                self.lockstep.align(is_resumed=loop.in_pass)
            if not loop.in_pass:
                position.switched_modes.clear()
            stack.enter_context(modes.of_pass(self.participants, self.settings.mode, position.switched_modes, run))
            run.clear_gradients()
            self._judge_modes()
            if not position.has_checked_modes and self.settings.mode is None and not loop.in_pass:
                position.has_checked_modes = True
                self.forgotten_eval = ForgottenEval(self.participants, run)
                stack.enter_context(expecting_no_update(self.participants, run))
            loop.entries += 1
            loop.origin = time.monotonic()
            if loop.in_pass:
                position.resume_pass()
            else:
                position.begin_pass()
            self._plan()
            if position.nested_due and self.nested is not None:
                self._nested_passes(is_resumed=True)
                run.batch_boundary()
            loop.in_turn = True
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._exit.__exit__(*error)

    def _note_error(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if error is not None:
            error_notes.add_note(error, self.run, None if self.ending else self.loop.batches_done or None)


def _least(*counts: int | None) -> int | None:
    return min((count for count in counts if count is not None), default=None)


def _with_clear_gradients(step: Wire, run: ActiveRun) -> Wire:
    """An ``Optimize`` that the step holds takes all gradients that it finds for the step's own."""

    def call(module: Any, batch: Any) -> Any:
        run.clear_gradients()
        return step.call(module, batch)

    return Wire(step.piece, call, detached=step.detached, shows_loss=step.shows_loss)

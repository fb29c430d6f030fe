"""One pass over the data. :meth:`Pass.turn` is what happens to one batch."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Final, Self

import torch

from ...base.errors import PipeError
from ...base.tensors import count_samples, detach, mover, to_python
from ...core.context.context import Context
from ...core.engine import error_notes
from ...core.engine.wiring import Wire
from ...core.results.state import Stopped
from ...core.results.values import NOTHING, Named, Outputs, as_named
from . import dry, modes
from .lockstep import Lockstep
from .participants import Crew

if TYPE_CHECKING:
    from .iteration import Iteration

END: Final = object()


class Pass:
    """Makes an iteration's passes during one ``run()``. Entering it begins a pass, or takes one up again."""

    def __init__(self, iteration: "Iteration", context: Context, crew: Crew, body: Wire, after: Wire | None) -> None:
        self.iteration, self.context, self.crew, self.body, self.after = iteration, context, crew, body, after
        self.position = iteration._position
        self.loop, self.feed, self.module = self.position.loop, self.position.feed, iteration.module
        self.weigh = count_samples if iteration.weight is None else _checked(iteration.weight)
        self.move: Callable[[Any], Any] | None = None
        self.aside = after.aside if after else None
        # Only a caller who streams the outputs of a step with no optimizer has a use for their graph.
        self.detaches = not body.detached and (crew.updates or context._ends_run)
        self.reports_loss = not (after and after.accumulates)
        # An Optimize at the end of the body has already shown its loss on the loop.
        self.notes_loss = self.reports_loss or not (body.detached and hasattr(body.piece, "_gatherer"))
        self.lockstep = Lockstep(context, crew) if context.world_size > 1 else None
        self.next: Callable[..., Any] = next
        self.open: Callable[..., None] = self.feed.open
        if profiler := context._profiler:
            self.next, self.open = (profiler.wrap(call, self.loop.prefix, "data") for call in (self.next, self.open))
        self.ending = False  # the pass is through with its batches
        self.left_out = False  # of a dry run
        self.limit: float = math.inf  # batches in this pass
        self.last: int | None = None  # the batch of this pass with which the data or the run ends

    def turn(self) -> Any:
        """Take one batch through the pipe. Returns what comes out at its end, or ``END`` if the pass is over."""
        loop = self.loop
        batch = self._fetch() if loop.done < self.limit else END
        if batch is END:
            return END
        counts = loop.progress.batches
        counts.increment_ready()
        loop.turn += 1
        loop.stepped = False
        try:
            loop.weight = 0 if loop.idle else self.weigh(batch)
            moved = batch if self.move is None else self.move(batch)
            counts.increment_started()
            output = self.body.call(self.module, moved)
        except BaseException as error:
            error_notes.add_note(error, self.context, loop.done + 1, "Iteration")
            loop.turn -= 1
            self.feed.give_back(batch)
            raise
        del batch, moved
        loop.done += 1
        if output is not None:
            if self.detaches:
                output = detach(output)
            if self.notes_loss and loop.weight:
                self.position.losses.note(output, loop, self.reports_loss)
        if self.crew.stepped_by_hand:
            self.crew.stepped_by_hand = False
            self.context.count_step(loop.loss)
        if loop.left == 0:
            self._finish_drivers()
        counts.increment_processed()
        if self.after is not None:
            output = self.after.call(output)
        counts.increment_completed()
        if type(output) is Named or (not self.reports_loss and output is not NOTHING and type(output) is not Outputs):
            self.context._publish(output)
        elif self.context._logged:
            self.context._publish()
        if self.aside is not None:
            output = NOTHING if self.context._ends_run else output  # Free it for the nested pass.
            self._nested_passes()
        if self.lockstep is not None:
            self.lockstep.end_turn()
        self.context._boundary()
        return output

    def _fetch(self) -> Any:
        """The next batch. With ``batches=`` the data starts again when it runs out."""
        feed, loop = self.feed, self.loop
        while True:
            iterator = self._open() if feed.iterator is None else feed.iterator
            try:
                batch = self.next(iterator, END)
            except BaseException as error:
                error_notes.add_note(error, self.context, loop.done + 1, "the data")
                feed.lose_iterator()
                if self.context._stop and self.context._stop.signal and self.feed.has_workers:
                    raise Stopped from None  # The signal has ended the workers too.
                raise
            if self.lockstep is not None:
                batch = self.lockstep.begin_turn(batch, END, known=feed.length is not None and feed.taken < feed.length)
            if batch is not END:
                feed.taken += 1
                if self.last is not None:
                    # Data may yield more batches than its length says.
                    loop.left = self.last - loop.done - 1 if loop.done < self.last else None
                if loop.done + 1 == loop.total:
                    loop.progress.batches.is_last_batch = True
                return batch
            if self._data_ended():
                return END

    def _open(self) -> Any:
        self.open(self.context._ranks, self.loop, watched=self.context._saved)
        self._plan()
        return self.feed.iterator

    def _plan(self) -> None:
        """Work out how long the pass is, and after which of its batches the data or the run ends."""
        context, loop, feed, batches = self.context, self.loop, self.feed, self.iteration.batches
        data_end = None if feed.length is None else loop.done + feed.length - feed.taken
        loop.total = batches or data_end
        most = min(batches or dry.BATCHES, dry.BATCHES) if context.dry else batches
        self.limit = 0 if self.position.data_over else most or math.inf
        last_epoch = context._ends_run and not loop.nested and context.epochs == context.epoch + 1
        run_end = most if context.dry or last_epoch else None
        self.last = min((end for end in (data_end, run_end) if end is not None), default=None)
        loop.left, loop.began = None, (time.monotonic(), loop.done)

    def _data_ended(self) -> bool:
        """Close a cycle. Returns whether that ends the pass."""
        context, loop, feed = self.context, self.loop, self.feed
        if feed.yielded_nothing:
            feed.lose_iterator()
            raise PipeError(f"The data of stage {loop.stage!r} yields no batch: {feed.why_empty()}")
        feed.close()
        over = self.position.data_over = self.iteration.batches is None
        # Where the length was unknown, only now is it clear that a window must end.
        loop.stepped = loop.in_turn = False
        self._finish_drivers()
        if loop.stepped:
            context._publish()
            self._nested_passes()
            context._boundary()
        loop.in_turn = True
        return over

    def _finish_drivers(self) -> None:
        for driver in self.crew.drivers:
            driver.finish()

    def _nested_passes(self) -> None:
        if self.aside is not None:
            self.position.aside_due = True
            value = self.context._once("aside", self.aside)
            self.position.aside_due = False
            self.context._forget()
            if value is not NOTHING:
                self.context._publish(value)
                self.context._agree()

    def finish(self) -> Any:
        """End the pass, and return what the accumulators emit."""
        context, position, epochs = self.context, self.position, self.loop.progress.epochs
        self.ending = True
        if self.lockstep is not None:
            self.lockstep.align()
        epochs.increment_processed()
        value = as_named(self.after.finish()) if self.after and self.after.finish else NOTHING
        if self.reports_loss:
            value = position.losses.means(context)
        context._publish()
        position.end_pass()
        epochs.increment_completed()
        return NOTHING if isinstance(value, Named) and not value else value

    def abandon(self) -> None:
        """Forget a pass that the caller broke out of. As with a DataLoader, the next one starts at the beginning."""
        if self.iteration.batches is None:
            self.feed.close()
        if self.after and self.after.finish and self.lockstep is None:
            self.after.finish()
        self.position.end_pass()

    def prepare(self, cleanup: ExitStack) -> None:
        """Once for each ``run()``."""
        device = self.loop.device = self.crew.settle(self.context._ranks.device)
        if device.type != "cpu" or torch.accelerator.is_available():
            self.move = mover(device)
        if self.context.dry:
            self.move = dry.copying(self.move)
            self.left_out = dry.must_leave_out(self.iteration, self.crew, self.context)
        if self.context._outside.progress is self.loop.progress:
            self.context._outside.device = device
        self.crew.count_steps_by_hand(self.loop, cleanup)
        if self.lockstep is not None:
            self.body = self.lockstep.prepare(self.body, cleanup)

    def __enter__(self) -> Self:
        context, loop, position = self.context, self.loop, self.position
        with ExitStack() as stack:
            stack.callback(setattr, context, "_loop", context._loop)
            context._loop, self.ending = loop, False
            stack.push(self._blame)
            if self.lockstep is not None:
                self.lockstep.align()
            stack.enter_context(modes.of_pass(self.crew, self.iteration.mode, context._modes))
            if not position.warned and self.iteration.mode is None:
                position.warned = True
                modes.warn_of_surprise(self.crew, context)
            if position.in_pass:
                position.take_up_pass()
            else:
                position.begin_pass()
            self._plan()
            if position.aside_due and self.aside is not None:
                self._nested_passes()
                context._boundary()
            loop.in_turn = True
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._exit.__exit__(*error)

    def _blame(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if error is not None:
            error_notes.add_note(error, self.context, self.loop.done if self.loop.done and not self.ending else None)


def _checked(weight: Callable[[Any], Any]) -> Callable[[Any], float]:
    def weigh(batch: Any) -> float:
        given = weight(batch)
        value = to_python(given)
        if not isinstance(value, (int, float)) or not 0 <= value < math.inf:
            raise PipeError(f"The weight of a batch must be one number of 0 or more, but weight(batch) gave {given!r}.")
        return value

    return weigh

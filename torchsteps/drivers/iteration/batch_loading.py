"""Getting the next batch, also when a signal has killed the loader's workers."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Final

from ...data import inspection
from ...data.cursor import Bookmark, DataCursor
from ...data.loaders import tap
from ...data.loaders.crews import Crews
from ...data.reading import GaveUp
from ...engine.context.active_run import ActiveRun
from ...results.run_state import Loop
from ...support import torch_private

END: Final = object()  # in place of a batch: the data has no more
INTERRUPTED: Final = object()  # a signal has kept this rank, or another, from loading one
_GRACE_SECONDS = 1.0


class Loading:
    """Reads from a cursor. A load that a signal interrupts is undone, so that the run can be saved as it was before.

    Attributes:
        next: Takes the cursor's iterator and ``END``. For data without workers it is Python's own.
        may_be_interrupted: Whether the latest load could have been, on any rank. They must then wait for each other
            before they use their batches.
    """

    def __init__(self, run: ActiveRun, loop: Loop, cursor: DataCursor) -> None:
        self.run, self.loop, self.cursor = run, loop, cursor
        self.next = self._plain_next = run.timed(next, loop.prefix, "data")
        self.may_be_interrupted = False
        self._open = run.timed(cursor.open, loop.prefix, "data")
        self._mark: Bookmark | None = None
        self._guarded = False  # The data may have workers, which a signal may kill.
        self._marks = False  # Each load needs a bookmark, as another rank's may be interrupted.
        self._retried = False
        self._is_prepared = False

    def prepare(self, cleanup: ExitStack) -> None:
        run, cursor = self.run, self.cursor
        cleanup.callback(self._drop_dead_workers)
        if run.mode.is_undone:
            cursor.rewinder.crews = Crews(are_apart=True)
        if cursor.may_wrap_loaders:
            cleanup.enter_context(tap.tapping())

    def begin_pass(self) -> None:
        """An iterator may be left from an earlier ``run()``. If one rank has lost its own, all must open again."""
        if not self._is_prepared:
            self._is_prepared = True
            if not any(self.run.mesh.world.gather(self.cursor.iterator is None)):
                self._choose(opened=False)
            elif self.cursor.iterator is not None:
                self.cursor.drop_workers()

    def open(self) -> None:
        """Begin a cycle, or find the place in one."""
        run = self.run
        self._mark = self.cursor.bookmark(run.mesh.data, with_position=run.saver is not None, opens=True)
        if run.saver is not None and self.cursor.may_have_workers:
            torch_private.report_dead_workers()  # Before they start, or one could die before we have its error in hand.
            run.signals.watch_workers()
        arguments = run.mesh.data, self.loop, run.saver is not None, self._gives_up
        if self.cursor.may_have_workers and not self._retried:
            run.signals.from_workers(self._open, *arguments)
        else:
            self._open(*arguments)
        self._choose(opened=True)

    def _choose(self, opened: bool) -> None:
        self._guarded = self.cursor.may_have_workers
        ranks, is_saved = self.run.mesh.world, self.run.saver is not None
        self._marks = is_saved and ranks.size > 1 and any(ranks.gather(self._guarded))
        self.may_be_interrupted = opened or self._marks
        self.next = self._first_next if opened else self._next_chosen()

    def _next_chosen(self) -> Callable[..., Any]:
        return self._guarded_next if self._guarded or self._marks else self._plain_next

    def _first_next(self, iterator: Any, end: Any) -> Any:
        self.next = self._second_next
        try:
            return self._checked_next(iterator, end)
        finally:
            if self._guarded:
                self.run.signals.watch_workers()  # Only now has a generator surely started them.

    def _second_next(self, iterator: Any, end: Any) -> Any:
        self._mark = None
        self.may_be_interrupted = self._marks
        self.next = self._next_chosen()
        return self.next(iterator, end)

    def _guarded_next(self, iterator: Any, end: Any) -> Any:
        if self._marks:
            self._mark = self.cursor.bookmark(self.run.mesh.data, with_position=True)
        return self._checked_next(iterator, end)

    def _checked_next(self, iterator: Any, end: Any) -> Any:
        if self._guarded and not self._retried:  # Otherwise those that have died are another stage's.
            return self.run.signals.from_workers(self._next_unless_they_died, iterator, end)
        return self._plain_next(iterator, end)

    def _next_unless_they_died(self, iterator: Any, end: Any) -> Any:
        self.run.signals.raise_if_workers_died()
        return self._plain_next(iterator, end)

    def _can_stop(self) -> bool:
        return not (self.run.records.in_record or self.run.is_inner)

    def _gives_up(self) -> bool:
        return self._can_stop() and self.run.stops.signal is not None

    def is_interruption(self, error: BaseException) -> bool:
        """Whether a signal is the cause of an error in loading, and the load can be undone."""
        run = self.run
        can_undo = self.may_be_interrupted or (self._guarded and run.mesh.world.size == 1)
        if not (isinstance(error, Exception) and can_undo) or self._retried:
            return False
        has_died = inspection.is_death_of_workers(error)
        patience = _GRACE_SECONDS if has_died else 0  # The workers may get the signal before this process does.
        return isinstance(error, GaveUp) or (self._guarded and run.signals.has_come(patience))

    def undo(self) -> None:
        """All ranks call this after an interruption. It stops the run, or where none can stop, has the load redone."""
        self.cursor.rewind(self.run.mesh.data, self._mark)
        self._retried = True  # With new workers, another error is the data's own.
        if self._can_stop():
            self.run.stops.sync()
            self.run.stop_here()

    def _drop_dead_workers(self) -> None:
        if self._guarded and self.run.signals.ends_the_process:
            self.cursor.drop_workers()

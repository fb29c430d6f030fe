"""How far an iteration has come."""

import copy
import math
from typing import Any, NamedTuple

from torch import Tensor

from ...data.counting import SampleCounter
from ...data.cursor import DataCursor
from ...data.cursor_state import CursorState
from ...engine.context.context import running
from ...results.run_state import Loop
from .step_losses import Losses


class IterationState(NamedTuple):
    """The saved state of an ``Iteration``. The names are stored, so they cannot change."""

    in_pass: bool
    data_over: bool
    aside_due: bool  # Position.nested_due
    turn: int  # batches begun, in all passes
    done: int  # batches finished in this pass
    stepped: bool
    in_turn: bool
    progress: dict[str, Any]
    feed: dict[str, Any]  # a CursorState
    losses: dict[str, Any]
    tensors: dict[str, Tensor]  # those that are trained in place of a module
    layout: str | None = None  # see SampleCounter
    switched_modes: dict[str, bool] | None = None
    bucket_orders: dict[int, list[int]] | None = None

    @classmethod
    def of(cls, saved: dict[str, Any]) -> "IterationState":
        """A subclass of ``Iteration`` may have added entries of its own."""
        return cls(**{name: saved[name] for name in cls._fields if name in saved})

    def rebatched(self, old_size: int, new_size: int, length: int | None) -> "IterationState":
        """The same place, counted in batches of the new size. The data now has ``length`` of those."""
        cursor = CursorState.of(self.feed).rebatched(old_size, new_size, length)
        return self._replace(done=math.ceil(self.done * old_size / new_size), feed=cursor._asdict())


class Position:
    """All that an iteration must remember to resume from any batch boundary."""

    def __init__(self, cursor: DataCursor, loop: Loop, given_progress: Any) -> None:
        self.cursor = cursor
        self.loop = loop
        self.given_progress = given_progress  # a LoopProgress, or its class
        self.data_over = False  # the pass has had its last batch
        self.nested_due = False  # the iterations nested in this one have not yet had the latest turn
        self.losses = Losses()
        self.counter = SampleCounter()
        self.has_checked_modes = False
        self.switched_modes: dict[str, bool] = {}  # by the steps, in this pass

    def begin_pass(self) -> None:
        loop = self.loop
        self.data_over = False
        self.nested_due = loop.batches_begun == 0
        loop.in_pass = True
        loop.batches_done = 0
        loop.stepped = False
        loop.loss = None
        loop.progress.begin_pass()

    def resume_pass(self) -> None:
        counts = self.loop.progress.batches.current
        counts.ready = counts.started = counts.processed  # A batch that failed is not in this pass yet.

    def restart_pass(self) -> None:
        if not self.cursor.yielded_nothing:
            self.cursor.close()
        if self.loop.in_pass:
            self.losses = Losses()
            self.data_over = False
            self.loop.batches_done = 0
            self.switched_modes.clear()

    def end_pass(self) -> None:
        self.loop.in_pass = False
        self.losses = Losses()

    def save(self, tensors: dict[str, Tensor]) -> IterationState:
        loop = self.loop
        running.run.note_switched_modes()
        return IterationState(
            in_pass=loop.in_pass,
            data_over=self.data_over,
            aside_due=self.nested_due,
            turn=loop.batches_begun,
            done=loop.batches_done,
            stepped=loop.stepped,
            in_turn=loop.in_turn,
            progress=loop.progress.state_dict(),
            feed=self.cursor.state_dict(),
            losses=self.losses.save(),
            tensors=tensors,
            layout=self.counter.layout,
            switched_modes=dict(self.switched_modes) if loop.in_pass else None,
            bucket_orders=dict(loop.bucket_orders) or None,
        )

    def load(self, state: IterationState) -> None:
        loop = self.loop
        loop.in_pass = state.in_pass
        loop.batches_begun = state.turn
        loop.batches_done = state.done
        loop.stepped = state.stepped
        loop.in_turn = state.in_turn
        loop.progress.load_state_dict(copy.deepcopy(state.progress))
        loop.bucket_orders = dict(state.bucket_orders or {})
        self.data_over = state.data_over
        self.nested_due = state.aside_due
        self.cursor.load_state_dict(state.feed)
        self.losses.load(state.losses, loop.device if running.run.root else None)
        self.counter.layout = state.layout
        self.switched_modes = dict(state.switched_modes or {})

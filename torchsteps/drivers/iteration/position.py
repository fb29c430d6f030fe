"""How far an iteration has come."""

import copy
from typing import Any

from ...data.counting import Counter
from ...data.cursor import DataCursor
from ...engine.context.context import running
from ...results.run_state import Loop
from ...support import keys
from .step_losses import Losses


class Position:
    """All that an iteration must remember to resume from any batch boundary."""

    def __init__(self, cursor: DataCursor, loop: Loop, counting: Any) -> None:
        self.cursor, self.loop, self.counting = cursor, loop, counting
        self.data_over = False  # the pass has had its last batch
        self.nested_due = False  # the iterations nested in this one have not yet had the latest turn
        self.losses, self.counter = Losses(), Counter()
        self.warned = False

    def begin_pass(self) -> None:
        loop = self.loop
        loop.in_pass, self.data_over, self.nested_due = True, False, loop.batches_begun == 0
        loop.batches_done, loop.stepped, loop.loss = 0, False, None
        loop.progress.begin_pass()

    def resume_pass(self) -> None:
        counts = self.loop.progress.batches.current
        counts.ready = counts.started = counts.processed  # A batch that failed is not in this pass yet.

    def end_pass(self) -> None:
        self.loop.in_pass, self.losses = False, Losses()

    def save(self) -> dict[str, Any]:
        loop, flags = self.loop, (self.loop.in_pass, self.data_over, self.nested_due)
        counts = loop.batches_begun, loop.batches_done, loop.stepped, loop.in_turn
        parts = loop.progress.state_dict(), self.cursor.state_dict(), self.losses.save()
        layout = {keys.Layout.KEY: self.counter.layout} if self.counter.layout else {}
        return keys.POSITION.pack(*flags, *counts, *parts) | layout

    def load(self, state: dict[str, Any]) -> None:
        loop = self.loop
        loop.in_pass, self.data_over, self.nested_due, *counts, progress, cursor, losses = keys.POSITION.unpack(state)
        loop.batches_begun, loop.batches_done, loop.stepped, loop.in_turn = counts
        loop.progress.load_state_dict(copy.deepcopy(progress))
        self.cursor.load_state_dict(cursor)
        self.losses.load(losses, loop.device if running.run.root else None)
        self.counter.layout = state.get(keys.Layout.KEY)

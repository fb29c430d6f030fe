"""Where an iteration stands."""

import copy
from typing import Any

from ...core.results.state import Loop
from ...data.cursor import Feed
from .losses import Losses

_FLAGS = ("in_pass", "data_over", "aside_due")
_COUNTS = ("turn", "done", "stepped", "in_turn")


class Position:
    """All that an iteration must remember to go on from any batch boundary."""

    def __init__(self, feed: Feed, loop: Loop, counting: Any) -> None:
        self.feed, self.loop, self.counting = feed, loop, counting
        self.in_pass = False
        self.data_over = False  # the pass has had its last batch
        self.aside_due = False  # the iterations nested in this one are not through with the latest turn
        self.losses = Losses()
        self.warned = False

    def begin_pass(self) -> None:
        loop = self.loop
        self.in_pass, self.data_over, self.aside_due = True, False, loop.turn == 0
        loop.done, loop.stepped, loop.loss = 0, False, None
        loop.progress.begin_pass()

    def take_up_pass(self) -> None:
        counts = self.loop.progress.batches.current
        counts.ready = counts.started = counts.processed  # A batch that failed is not in this pass yet.

    def end_pass(self) -> None:
        self.in_pass, self.losses = False, Losses()

    def save(self) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in _FLAGS},
            **{name: getattr(self.loop, name) for name in _COUNTS},
            "progress": self.loop.progress.state_dict(),
            "feed": self.feed.state_dict(),
            "losses": self.losses.save(),
        }

    def load(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in _FLAGS})
        vars(self.loop).update({name: state[name] for name in _COUNTS})
        self.loop.progress.load_state_dict(copy.deepcopy(state["progress"]))
        self.feed.load_state_dict(state["feed"])
        self.losses.load(state["losses"], self.loop.device)

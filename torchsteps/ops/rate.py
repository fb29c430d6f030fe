"""How fast a stage works."""

import itertools
import numbers
import time
from typing import Any

from torch import Tensor
from typing_extensions import override

from ..engine.context.context import running
from ..engine.context.place import Level
from ..engine.pieces.slot import role, role_of
from ..engine.protocols import EXTRA_STATE
from ..results.values import NOTHING, Named
from .totals import Total


@role(reads_clock=True, only_observes=True)
class Rate(Total):
    """Samples or tokens a second, of all ranks together. The time of other stages does not count.

    By itself it counts the weight of each batch: its samples, unless ``Iteration`` has a ``weight``. If an op before
    it in its branch hands it a number or a tensor, it counts the sum of that. ``every`` and ``unit`` are those of
    :class:`Mean`.

    >>> stage = train | {"samples/s": ts.Rate(), "numbers/s": ts.Select(1) | torch.numel | ts.Rate()}
    >>> last = stage.run(verbose=False).last
    >>> list(last), last["samples/s"] > 0
    (['samples/s', 'numbers/s'], True)
    """

    run_only = ("_follows_an_op", "_seen")
    _follows_an_op = False
    _seconds = 0.0  # of this window
    _seen: tuple[int, float] = 0, 0.0  # the latest call: in which entry into a pass, and how long after that

    @override
    def after_copy(self) -> None:
        super().after_copy()
        self._seconds = 0.0

    def setup(self) -> None:
        super().setup()
        self._seen = 0, 0.0
        ops = [place for place in running.run.places if not role_of(place.piece).arranges and not place.owner]
        for before, own in itertools.pairwise(ops):
            if own.piece is self:
                self._follows_an_op = before.scope.level is Level.STREAM and before.scope.path == own.scope.path

    def forward(self, value: Any, *more: Any) -> Any:
        """Count one batch."""
        loop = running.run.loop
        entry, since = self._seen
        self._seen = loop.entries, time.monotonic() - loop.origin
        self._seconds += self._seen[1] - (since if entry == loop.entries else 0.0)
        if value is not NOTHING:
            is_count = _is_whole_number(value) or (self._follows_an_op and not isinstance(value, (tuple, Named)))
            self._add(value if is_count else loop.weight, 1)
        return None if self.every is None else self._end_turn(self.every)

    def finish(self) -> Any:
        """Return the rate, and start again."""
        count = super().finish()
        seconds = max(*self.context.gather(self._seconds), 1e-9)
        self._seconds = 0.0
        if isinstance(count, Named):
            return Named({name: item / seconds for name, item in count.items()})
        return NOTHING if count is NOTHING else count / seconds

    def get_extra_state(self) -> Any:
        return {**super().get_extra_state(), "seconds": self._seconds}

    def set_extra_state(self, state: Any) -> None:
        super().set_extra_state(state)
        self._seconds = state["seconds"]

    def take_over(self, saved: list[dict[str, Any]]) -> None:
        """:meta private:"""
        super().take_over(saved)
        self._seconds = max(state[EXTRA_STATE]["seconds"] for state in saved)


def _is_whole_number(value: Any) -> bool:
    if isinstance(value, Tensor):
        return not (value.ndim or value.is_floating_point())
    return isinstance(value, numbers.Integral)

"""How reported values become records, pass the ops after ``Epoch``, and reach the history."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ...ranks.group import Ranks
from ...results.run_state import Loop, RunState
from ...results.value_parts import numbers_of_result
from ...results.values import NOTHING, Named, Record, join, with_values
from ...support.errors import PipeError, warn
from ...support.scalars import as_scalar, is_scalar, to_python
from .stops import Stops


class Records:
    """With several ranks, each has records of its own. But they must decide alike by the values that pieces watch.

    So a record that may hold such a value is shared: if any rank has it, all do.
    """

    def __init__(self, state: RunState, stops: Stops, ranks: Ranks) -> None:
        self._state, self._stops, self._ranks = state, stops, ranks
        self.logged: dict[str, Any] = {}  # since the latest record
        self.ops: Callable[[Record], Record] | None = None
        self.first_values: Callable[[], Any] | None = None  # what those ops report before the first epoch
        self.returns = 0  # how often the run has gone back to a checkpoint
        self.in_record = False  # some of the ops have seen a record, and others have not
        self.ends_epoch = False  # that record does
        self.not_yet_run: dict[Any, str] = {}  # pieces that have not had a turn, and the prefixes of their names
        self.mute: dict[Any, tuple[str, Loop]] = {}  # accumulators that have not yet emitted, and their names
        self.metrics: set[str] = set()  # names whose values, or those below them, may have a number for each class
        self.watched: set[str] = set()
        self.news: dict[str, float] = {}  # the latest watched values, the same on all ranks, until they are taken
        self._shared = True  # whether the record that is under way is

    def may_be_watched(self, prefix: str, prefixes: Iterable[str]) -> bool:
        """Whether the ranks must share the records of each batch, in the loop with this of the loops' prefixes."""
        stages = tuple(f"{other}/" for other in prefixes)
        mine = (not prefix or name.startswith(f"{prefix}/") or not name.startswith(stages) for name in self.watched)
        return self._ranks.size > 1 and any(mine)

    def publish(self, prefix: str, value: Any = NOTHING, *, ends_epoch: bool = False, shared: bool = True) -> None:
        """Make a record of what leaves a loop, and of what was logged. If ``shared``, all ranks are calling this."""
        state, values = self._state, Named()
        values.include(prefix, value)
        if self.metrics:
            values.update(self._numbers_in_metrics(values))
        if self.logged:
            values.update({join(prefix, name): item for name, item in self.logged.items()})
            self.logged = {}
        exists = bool(values or ends_epoch)
        if shared and self.watched and self._ranks.size > 1 and not ends_epoch:
            exists = self._share(values)
        if not exists:
            return
        record = Record(values, state.epoch, state.step, ends_epoch, state.history.records)
        before = self.in_record, self.ends_epoch, self._shared
        self.in_record, self.ends_epoch, self._shared = True, ends_epoch, shared
        try:
            if self.ops is not None:
                record = self.ops(record)
            if self.watched and (news := self.agree_on(self.watched, record)):
                self.news.update(news)
                record = with_values(record, {name: item for name, item in news.items() if name not in record})
        finally:
            self.in_record, self.ends_epoch, self._shared = before
        state.history.add(record)
        self._stops.remember_if_final()

    def _numbers_in_metrics(self, values: Named) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, value in values.items():
            if not is_scalar(value) and any(not own or f"{name}/".startswith(f"{own}/") for own in self.metrics):
                found.update(numbers_of_result(name, value))
        return {name: number for name, number in found.items() if name not in values}

    def _share(self, values: Named) -> bool:
        """Whether any rank has values. One that has none takes the numbers of the first that has."""
        scalars = {name: as_scalar(item) for name, item in values.items()}
        own = {name: to_python(item) for name, item in scalars.items() if is_scalar(item)} if values else None
        shares = [share for share in self._ranks.gather(own) if share is not None]
        if shares and not values:
            values.update(shares[0])
        return bool(shares)

    def agree_on(self, names: Iterable[str], record: Mapping[str, Any]) -> dict[str, float]:
        """Those of the names that the record holds as a number on any rank, with the value on the first such rank."""
        held = {name: as_scalar(record[name]) for name in names if name in record}
        own = {name: float(value) for name, value in held.items() if is_scalar(value)}
        if own and not self._shared and self._ranks.size > 1:
            raise PipeError(
                f"{next(iter(own))!r} is watched, but comes in a record that another stage has made during its pass, "
                "which other ranks may lack. Give the value a name that does not begin with that of a stage."
            )
        if not self._shared or self._ranks.size == 1:
            return own
        # With a vote, so that a stop which follows from a watched value comes as soon as in one process.
        shares, requests, clocks = zip(*self._ranks.gather((own, *self._stops.vote())), strict=True)
        self._stops.count_votes(sum(requests), sum(clocks))
        return {name: value for share in reversed(shares) for name, value in share.items()}

    def before_first_epoch(self) -> Any:
        self.in_record = True
        try:
            return self.first_values() if self.first_values else NOTHING
        finally:
            self.in_record = False

    def explain_missing(self) -> None:
        """At the end of a run, say why a branch has given no value."""
        if self._ranks.rank != 0:
            return
        names = self._state.history.names()
        for piece, (name, loop) in self.mute.items():
            if loop.batches_begun and not any(f"{known}/".startswith(f"{name}/") for known in names):
                warn(
                    f"{name!r} has no value, as no batch has counted in its {piece!r}. Look for a Select that picks "
                    "None, a step or an op that always gives ts.NOTHING, or a weight of 0."
                )

    def expects(self, name: str, seen: Mapping[str, Any]) -> bool:
        """Whether ``name`` has come before, or may yet come from a piece that has not had a turn."""
        if name in seen or name in self._state.history:
            return True
        return any(not prefix or f"{name}/".startswith(f"{prefix}/") for prefix in self.not_yet_run.values())

    def release(self) -> None:
        """Let go of the pieces."""
        self.ops = self.first_values = None
        self.mute = {}
        self.not_yet_run = {}

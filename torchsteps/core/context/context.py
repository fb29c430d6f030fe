"""What a piece knows of the run that it is in."""

import copy
import math
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ...base import randomness
from ...base.errors import PipeError
from ...base.ranks import Ranks
from ...progress import LoopProgress
from ..results.report import Report
from ..results.state import Loop, RunState, Stop, Stopped
from ..results.values import NOTHING, Named, Record, join

if TYPE_CHECKING:
    from ...pipes.pipeline import Pipeline
    from ..engine.wiring import Place, Wire
    from .profile import Profiler

T = TypeVar("T")


@dataclass(eq=False)
class Modes:
    """What the passes under way have switched."""

    resting: dict[torch.nn.Module, bool]  # the modes that modules have outside all passes
    training: list[Any]  # optimizers with modes that are now in training mode


class Context:
    """A piece's view of the run: ``self.context``. Outside a run it holds defaults.

    Attributes:
        root: The pipeline that is running, or None.
        epochs: How many epochs the run is to make, or None if it has no end.
        error: In ``teardown``, the exception that is ending the run, or None.
        dry: True under ``run.check()``. A piece that writes anything should then not.

    >>> class Anneal(ts.steps.Train):
    ...     def forward(self, module, batch):
    ...         beta = min(1.0, self.context.step / 8)
    ...         self.context.log("beta", beta)
    ...         return beta * module(batch[0]).square().mean()
    >>> stage = Anneal() | ts.Optimize(optimizer) | ts.Iteration(model, loader)
    >>> stage.run(verbose=False).history["beta"]
    [0.0, 0.125, 0.25, 0.375]
    """

    def __init__(self, root: "Pipeline | None" = None, state: RunState | None = None, ranks: Ranks | None = None):
        self.root = root
        self.epochs: int | None = None
        self.error: BaseException | None = None
        self.dry = False

        self._state = state or RunState()
        self._ranks = ranks or Ranks()
        self._outside = self._loop = Loop()
        self._loops: list[Loop] = []
        self._places: list[Place] = []
        self._modes = Modes({}, [])
        self._logged: dict[str, Any] = {}
        self._record_ops: Wire | None = None
        self._watchers: list[Callable[[], None]] = []
        self._rehook: Callable[[], None] = lambda: None
        self._hooks_seen = RemovableHandle.next_id
        self._silent: dict[Any, str] = {}  # pieces that have not yet had their turn, and the names they stand under
        self._profiler: Profiler | None = None

        self._wish: Stop | None = None
        self._stop: Stop | None = None  # the wish, once all ranks know it
        self._started = time.monotonic()
        self._agreed_elapsed = 0.0
        self._someone_wishes = False
        self._key = ""
        self._in_record = self._ends_epoch = False
        self._saved = False  # some piece saves the run, so keeping track of the data's randomness pays
        self._ends_run = True  # false for a pass that is called or iterated over by hand
        self._live = False  # the generators' states are the run's own

    @property
    def epoch(self) -> int:
        """The epoch under way, counted from 0, which is the number of epochs finished."""
        return self._state.epoch

    @property
    def step(self) -> int:
        """The optimizer steps made so far. A batch in which several optimizers step counts once."""
        return self._state.step

    @property
    def stepped(self) -> bool:
        """Whether an optimizer has stepped in this batch."""
        return self._loop.stepped

    @property
    def stage(self) -> str:
        """The name of the running stage, as in ``report.progress``. Empty between stages and after ``Epoch``."""
        return self._loop.stage

    @property
    def progress(self) -> LoopProgress:
        """The counts of the running loop; between stages, those of the first one that trains."""
        return self._loop.progress

    @property
    def weight(self) -> float:
        """How much this batch counts in means and accumulation."""
        return self._loop.weight

    @property
    def loss(self) -> Any:
        """The loss of the latest batch, detached and still on its device, or None."""
        return self._loop.loss

    @property
    def device(self) -> torch.device:
        """The device of the running loop."""
        return self._loop.device

    @property
    def rank(self) -> int:
        """This process's number among the ranks."""
        return self._ranks.rank

    @property
    def world_size(self) -> int:
        """The number of ranks."""
        return self._ranks.size

    @property
    def elapsed(self) -> float:
        """The seconds since ``run()`` was called. All ranks see the same value."""
        return self._agreed_elapsed if self._ranks.size > 1 else time.monotonic() - self._started

    @property
    def run_id(self) -> str:
        """A name for this run that a resume keeps."""
        return self._state.run_id

    @property
    def records(self) -> int:
        """How many records have passed the whole pipe, which is the ``index`` of the next one."""
        return self._state.history.records

    @property
    def finished(self) -> bool:
        """Whether the run has made all its epochs or was stopped for good."""
        return self._state.ended is not None or self._complete

    @property
    def _complete(self) -> bool:
        return self.epochs is not None and self._state.epoch >= self.epochs

    def report(self) -> Report:
        """The report of the run so far. Making it reads the whole history."""
        return Report._of(
            self._state,
            progress={loop.stage: copy.deepcopy(loop.progress) for loop in self._loops},
            stop_reason=self._stop_reason(),
            profile=self._profiler.result() if self._profiler else None,
        )

    def log(self, name: str, value: Any) -> None:
        """Report a value under the stage's name. It comes as a record after this batch."""
        if not isinstance(name, str):
            raise PipeError(f"context.log takes a name and then a value, but its first argument is {name!r}.")
        if self.root is not None and not self._loop.idle:
            self._logged[name] = value.detach() if isinstance(value, Tensor) else value

    def stop(self, reason: str = "stopped", *, final: bool = False) -> None:
        """End the run at the next batch boundary.

        ``run()`` then goes on from there, unless the stop is ``final``: such a run counts as finished.
        """
        self._ask_to_stop(Stop(str(reason), final))

    def count_step(self, loss: Any = None) -> None:
        """Tell the run that weights were updated in this batch.

        Only a driver that changes weights without a torch optimizer needs this.
        """
        if self.root is None or self._loop.stepped:
            return
        self._loop.stepped = True
        self._state.step += 1
        self._state.history.losses.append(math.nan if loss is None else loss)

    def gather(self, value: T) -> list[T]:
        """The ``value`` of every rank. All ranks must call this at the same point, as in ``finish``."""
        return self._ranks.gather(value)

    def _release(self) -> None:
        """Let go of the pieces, so that a model's memory is free as soon as the user drops it."""
        self.root = self._record_ops = None
        self._places, self._watchers, self._silent, self._rehook = [], [], {}, lambda: None

    def _stop_reason(self) -> str | None:
        if self._complete:
            return None
        return self._state.ended[0] if self._state.ended else self._stop.reason if self._stop else None

    def _ask_to_stop(self, wish: Stop) -> None:
        if self.root is None:
            return
        if old := self._wish:
            # A stop for good must be remembered, and a signal must still end the process.
            reason = wish.reason if wish.final and not old.final else old.reason
            wish = Stop(reason, old.final or wish.final, old.signal or wish.signal)
        self._wish = wish
        if self._ranks.size == 1:
            self._stop = wish

    def _ballot(self) -> tuple[float, float]:
        """This rank's wish to stop and rank 0's clock, to be summed over the ranks along with something else."""
        return self._wish is not None, time.monotonic() - self._started if self._ranks.rank == 0 else 0.0

    def _count_ballots(self, wishes: float, elapsed: float) -> None:
        self._someone_wishes, self._agreed_elapsed = wishes > 0, elapsed

    def _agree(self) -> None:
        """Let all ranks learn of each other's wish to stop. This blocks."""
        if self._ranks.size > 1:
            votes = self.gather((self._wish, time.monotonic() - self._started))
            self._agreed_elapsed, self._wish = votes[0][1], None if any(vote[0] for vote in votes) else self._wish
            for wish, _ in votes:
                if wish:
                    self._ask_to_stop(wish)
                    self._stop = self._wish

    def _boundary(self) -> None:
        """The moment between two batches, at which the state of the run is whole."""
        if RemovableHandle.next_id != self._hooks_seen:
            self._hooks_seen = RemovableHandle.next_id
            self._rehook()
        if self._in_record:  # half of the record's ops have seen it, and a checkpoint could not say which
            return
        for watcher in self._watchers:
            watcher()
        if self._stop is not None:
            raise Stopped

    def _once(self, name: str, call: Callable[[], Any]) -> Any:
        """Call a stage, or recall its result if it finished before the run was stopped."""
        done, outer = self._state.done, self._key
        key = self._key = f"{outer}\n{name}"
        try:
            if key not in done:
                value = call()
                self._forget()
                done[key] = value
            return done[key]
        finally:
            self._key = outer

    def _forget(self) -> None:
        """Drop the results of the stages inside the one that is running."""
        done = self._state.done
        for key in [key for key in done if key.startswith(f"{self._key}\n")]:
            del done[key]

    def _publish(self, value: Any = NOTHING, *, ends_epoch: bool = False) -> None:
        """Send what leaves the running loop, and what was logged, through the ops after ``Epoch``."""
        loop, state, values = self._loop, self._state, Named()
        values.include(loop.prefix, value)
        if self._logged:
            values.update({join(loop.prefix, name): item for name, item in self._logged.items()})
            self._logged = {}
        if not (values or ends_epoch):
            return
        record = Record(values, state.epoch, state.step, ends_epoch, state.history.records)
        if self._record_ops is not None:
            before = self._in_record, self._ends_epoch
            self._in_record, self._ends_epoch, self._loop = True, ends_epoch, self._outside
            try:
                record = self._record_ops.call(record)
            finally:
                (self._in_record, self._ends_epoch), self._loop = before, loop
        state.history.add(record)
        if self._stop and self._stop.final:
            state.ended = self._stop.reason, self.epochs

    def _awaits(self, name: str, seen: Mapping[str, Any]) -> bool:
        """Whether ``name`` has come before, or may yet come from a piece that has not had its turn."""
        if name in seen or name in self._state.history:
            return True
        return any(not prefix or f"{name}/".startswith(f"{prefix}/") for prefix in self._silent.values())

    def _random(self) -> dict[str, Any]:
        return {"own": randomness.capture(), "shared": self._ranks.shared_random, "ranks": self._ranks.size}


class _Running(threading.local):
    def __init__(self) -> None:
        self.context = Context()


running = _Running()

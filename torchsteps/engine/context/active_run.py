"""What the engine and the built-in pieces share during one call of ``run()``."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, NoReturn

from torch import nn

from ...ranks.group import Ranks
from ...ranks.holders import Holders
from ...ranks.mesh import Mesh
from ...results.run_state import Loop, RunState, SavedRandom
from ...results.stage_results import StageKey
from ...state.random_generators import Generators
from ...support import randomness, read_ahead, run_mode
from ...support.modules import evaluation_weights
from ...support.torch_private import hook_counter
from ..protocols import Saver, StageMembers
from .finished_stages import FinishedStages
from .place import Place
from .profile import Profiler
from .records import Records
from .signals import Signals
from .stops import Stopped, Stops

REACH = 128  # the most steps by which a run may need to go back


def _no_generators() -> Generators:
    return Generators(None)


class ActiveRun:
    """Built-in pieces reach it as ``running.run``. Users' pieces see it through ``Context``."""

    def __init__(self, root: Any, state: RunState, ranks: Ranks) -> None:
        self.mode = run_mode.RUN
        self.root, self.state = root, state  # Outside a run, root is None.
        self.mesh = Mesh.of_copies(ranks)  # until the modules have been looked at
        self.holders = Holders(self.mesh)
        self.stops = Stops(state, ranks)
        self.signals = Signals(self.stops)
        self.records = Records(state, self.stops, ranks)
        self.finished_stages = FinishedStages(state)
        self.profiler: Profiler | None = None
        self.error: BaseException | None = None

        self.places: list[Place] = []
        self.loops: list[Loop] = []
        self.loop = self.between_stages = Loop()  # the one that is running
        self.modes_at_rest: dict[nn.Module, bool] = {}  # what modules go back to after the passes under way
        self.note_switched_modes: Callable[[], None] = lambda: None  # for the innermost of those passes
        self.training_optimizers: list[Any] = []  # those with modes that are now in training mode

        self.stages: list[StageMembers] = []
        self.gradient_owners: dict[Loop | None, list[Callable[[], Any]]] = {}  # each takes them off its parameters

        self.owns_random = False  # the generators' states are the run's own
        self.streaming = False  # one pass that is called or iterated over by hand, so more may follow

        self.is_inner = False  # a piece of another run has started it
        self.at_rest = False  # it has ended between two batches, so it is safe to save whatever fails now
        self.passes_begun = 0
        self.is_closing = False  # The stages run once more, as the steps have ended inside an epoch.
        self.has_last = False  # Some Every has last=True.
        self.only_last = False  # Nested stages are asked for at the end of the run.

        self.before_gather: Callable[[str, dict[str, Any]], None] | None = None  # may refuse context.gather
        self.replayed: dict[str, int] = {}  # the batches of each stage that has a Capture
        self.on_schedule: Callable[..., Any] | None = None  # takes the place of context.by_step while a step is traced
        self.saver: Saver | None = None
        self.may_go_back = False  # A Recover is in the pipe, so checkpoints to go back to are needed.
        self.before_final_stop: Callable[[], None] | None = None  # It may raise GoBack.
        self.watchers: list[Callable[[], None]] = []  # the pieces' between_batches
        self.last_waits: list[tuple[Any, Callable[[], None]]] = []  # a piece, and what it waits for after all teardowns
        self.find_generators: Callable[[], Generators] = _no_generators  # those of the stages' steps, data and ops
        self.rehook: Callable[[], None] = lambda: None
        self._hooks_seen = hook_counter.next_id

    def random_now(self) -> SavedRandom:
        read_ahead.settle()
        return SavedRandom(randomness.capture(), self.mesh.data.shared_random, self.mesh.data.size)

    def note_random(self) -> None:
        """Put the present states of the global generators into ``state``."""
        if self.owns_random:
            self.state.random = self.random_now()._asdict()

    @property
    def turn(self) -> int:
        """The training batches that have been begun, in all stages."""
        turn = 0
        for loop in self.loops:  # Recover asks in each batch, and sum() takes three times as long.
            turn += loop.batches_begun * loop.updates
        return turn

    def batch_boundary(self) -> None:
        """The moment between two batches: it is safe to save, and a stop takes effect."""
        if hook_counter.next_id != self._hooks_seen:
            self._hooks_seen = hook_counter.next_id
            self.rehook()
        # While a record is under way, a checkpoint could not say which ops have seen it.
        if (self.watchers or self.stops.agreed) and not self.records.in_record:
            try:
                for watcher in self.watchers:
                    watcher()
            except Exception:
                self.at_rest = self.stops.agreed is not None
                if self.saver is not None:
                    with suppress(Exception):  # The error may be its own.
                        self.saver.save_if_due()
                raise
            if self.stops.agreed is not None:
                if self.stops.agreed.final and self.before_final_stop is not None:
                    self.before_final_stop()
                self.stop_here()

    def at_the_end(self, call: Callable[[], Any]) -> Any:
        """Run stages that a longer run would not run here. It goes on with the random numbers that it would have."""
        stages, ranks = self.finished_stages, self.mesh.data

        def apart() -> Any:
            users = self.find_generators()
            now = self.random_now()._asdict(), users.capture()
            of_globals, of_users = stages.run_or_recall(StageKey.GENERATORS, lambda: now)
            value = stages.run_or_recall(StageKey.RESULT, call)
            before = SavedRandom(**of_globals)
            if before.ranks == ranks.size:
                users.restore(of_users)
                randomness.restore(before.own)
                ranks.shared_random = before.shared
            return value

        return stages.run_or_recall(StageKey.LAST, apart)

    def clear_gradients(self) -> None:
        """Those that other stages have left on the parameters of the running one."""
        for clear in self.gradient_owners.get(self.loop, ()):
            clear()

    def stop_here(self) -> NoReturn:
        self.at_rest = True
        raise Stopped

    def place_of(self, piece: nn.Module) -> Place | None:
        return next((place for place in self.places if place.piece is piece), None)

    @contextmanager
    def at(self, place: Place | None) -> Iterator[None]:
        """Inside, the context is that of a piece in this place."""
        outer = self.loop
        self.loop = place.scope.loop if place and place.scope.loop else self.between_stages
        try:
            yield
        finally:
            self.loop = outer

    def timed(self, call: Callable[..., Any], path: str, label: str) -> Callable[..., Any]:
        return self.profiler.wrap(call, path, label) if self.profiler else call

    def evaluation_weights(self) -> AbstractContextManager[None]:
        return evaluation_weights(self.training_optimizers)

    def release(self) -> None:
        """Let go of the pieces, so that a model's memory is free as soon as the user drops it."""
        self.root = self.saver = self.before_final_stop = None
        self.places = []
        self.stages = []
        self.holders = Holders(self.mesh)
        self.watchers = []
        self.gradient_owners = {}
        self.find_generators = _no_generators
        self.rehook = lambda: None
        self.records.release()

"""The piece that joins the script's run: it keeps passes short, notes the state, and stops where it is told."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from ...checkpoint.attributes.keeper import iterations_by_name
from ...data import inspection
from ...drivers.iteration.iteration import Iteration
from ...engine.context.context import running
from ...engine.pieces.piece import Op
from ...results.run_state import Loop
from .copies import read_copies
from .digests import StateReader, digest_of
from .trace import Key, Moment, Order, ProcessTrace, Sort, ValueName, Values

_EPOCHS = 2.5  # that the steps are spread over, if the run has as many
_LEAST_BATCHES = 8  # in a pass that does not train


class Probe(Op):
    """All that it decides follows from the run's counts, so every start and every rank is cut short alike."""

    def __init__(self, order: Order, trace: ProcessTrace, also: Mapping[str, Any], ignore: tuple[str, ...]) -> None:
        super().__init__()
        self._order = order
        self._trace = trace
        self._also = also
        self._ignore = ignore
        self._seen: Values = {}  # the batches and losses of each stage, since the latest moment
        self._step = 0
        self._mark: Any = None
        trace.steps_in_pass = dict(order.steps_in_pass)

    def forward(self, record: Any) -> None:
        """It gets no records."""

    def setup(self) -> None:
        run = running.run
        named = iterations_by_name()
        self._iterations = {iteration.loop_position.loop: iteration for iteration in named.values()}
        data = {name: iteration.data for name, iteration in named.items()}
        self._reader = StateReader(run, data, self._also, self._ignore)
        self._trace.first = self._reader.first
        self._trace.stages = [loop.stage for loop in run.loops]
        for loop, iteration in self._iterations.items():
            Iteration.watch_batches(iteration, partial(self._see, ValueName(Sort.BATCHES, loop.stage)))

    def _see(self, name: ValueName, value: Any) -> None:
        self._seen[name] = digest_of((self._seen.get(name), value))

    def between_batches(self) -> None:
        run, loop = running.run, running.run.loop
        is_cut = False
        if loop in self._iterations:
            self._see(ValueName(Sort.LOSSES, loop.stage), loop.loss)
            this_pass = loop.stage, loop.progress.epochs.total.completed
            steps = self._trace.steps_in_pass.get(this_pass, 0) + run.state.step - self._step
            self._trace.steps_in_pass[this_pass] = steps
            is_cut = self._has_had_its_share(loop, steps) and self._cut(loop)
        self._step = run.state.step
        key = self._key()
        mark = run.state.epoch, run.state.step, [other.progress.epochs.total.completed for other in run.loops]
        is_new = not self._trace.moments or key != self._trace.moments[-1].key
        # Reading is slow, and a run may make many batches before its first step.
        is_early = loop.batches_done.bit_count() == 1 or (loop.trains and run.state.step == 1)
        if is_new and (mark != self._mark or is_cut or is_early):
            self._mark = mark
            self._note(key)
        last_step = self._order.steps
        if run.stops.epochs == 1:  # A lone epoch is to reach its end.
            last_step += len(run.loops)
        if key == self._order.stop or run.state.step >= last_step:
            self.context.stop("verify")
            run.stops.sync()  # Or the ranks would learn of it only with the next batch.

    def teardown(self) -> None:
        """The end of a run may change weights too, as ``EarlyStop`` does."""
        if self.context.error is None and self.context.finished:
            self._note((*self._key(), 0), is_end=True)

    def _key(self) -> Key:
        state, loops = running.run.state, running.run.loops
        passes = (loop.progress.epochs.total.completed for loop in loops)
        return state.epoch, state.step, *(loop.batches_begun for loop in loops), *passes

    def _note(self, key: Key, is_end: bool = False) -> None:
        state, loop = running.run.state, running.run.loop
        inventory = self._reader.inventory()
        values = self._reader.read(inventory) | self._seen
        copies = {running.run.mesh.world.rank: read_copies(running.run, inventory)}
        self._seen = {}
        where = loop.stage if loop in self._iterations else "", loop.batches_done, loop.trains, loop.stepped
        self._trace.moments.append(Moment(key, state.step, state.epoch, *where, values, is_end, copies))

    def _has_had_its_share(self, loop: Loop, steps: int) -> bool:
        run = running.run
        if loop.trains:
            shares = min(run.stops.epochs or _EPOCHS, _EPOCHS) * sum(other.trains for other in run.loops)
            return steps >= math.ceil(self._order.steps / shares)
        # With batches=, it may be a rollout that has to fill a buffer.
        is_whole = self._iterations[loop].batches is not None
        return not is_whole and loop.batches_done >= max(_LEAST_BATCHES, self._order.steps // 4)

    def _cut(self, loop: Loop) -> bool:
        """End the pass, unless it is over on all ranks. Their data may differ in length and in kind."""
        world, iteration = running.run.mesh.world, self._iterations[loop]
        position = iteration.loop_position
        if all(world.gather(position.data_over or loop.batches_done == loop.batches_in_pass)):
            return False
        # Data that knows its own place need not begin anew when it is left in the middle.
        keeper = inspection.position_keeper(iteration.data, position.cursor.options.reread)
        can_be_left = not inspection.reads_once(iteration.data) and (keeper is None or isinstance(keeper, DataLoader))
        Iteration.end_pass(iteration)
        if iteration.batches is None and all(world.gather(can_be_left)):
            position.cursor.close()
        self._trace.cut.add(loop.stage)
        return True

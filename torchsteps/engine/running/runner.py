"""One call of ``run()``: everything that happens before the first batch and after the last."""

import os
import signal
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from ...ranks import group, launch
from ...results.values import NOTHING, Record
from ...state import walk
from ...state.generators import Generators
from ...support import devices, keys, randomness, run_mode, transfers
from ...support.errors import PipeError, warn
from ...support.run_mode import Mode
from ...support.torch_private import profiler_enabled
from ..context import signals
from ..context.active_run import ActiveRun
from ..context.context import Context, running
from ..context.place import Level, Place, Scope
from ..context.profile import Profiler
from ..context.stops import GoBack, Stopped
from ..pieces import tree
from ..pieces.piece import Piece
from ..pieces.slot import Kind, Slot, declared, is_piece, kind_of, label_of, slot_of
from . import error_notes
from .chains import Wire
from .epochs import check_length, plan_steps, run_epochs
from .same_pipes import compare_pipes, compare_places
from .wiring import Wiring


class Runner:
    """Sets a pipeline up, runs it, and puts everything back.

    Args:
        root: The pipeline.
        epochs: In place of the length that its ``Epoch`` has.
        steps: The same.
        observer: An op that sees each record after all others, such as the display.
        by_hand: Whether the pipeline is being called or iterated over, in place of ``run()``.
        mode: How it differs from a plain run.
    """

    def __init__(
        self,
        root: Any,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        observer: Piece | None = None,
        profile: bool = False,
        alone: bool = False,
        by_hand: bool = False,
        mode: Mode = run_mode.RUN,
        is_trial: bool = False,
    ) -> None:
        slot = self._slot = slot_of(root)
        if slot.runner is not None:
            raise PipeError("This pipeline is already running. Finish or close that loop over it first.")
        self._length = check_length(epochs, steps)
        if any(self._length) and slot.kind is not Kind.RUN:
            raise PipeError("This pipe has no Epoch, so run() makes one pass. For more, add | ts.Epoch(n).")
        self._observer, self._by_hand, self._fresh = observer, by_hand, slot.run_state is None
        self.context = Context(root, slot.run_state, group.Ranks() if alone else launch.join())
        self._run = run = self.context._run
        run.mode = (run_mode.FIND_LR if is_trial else mode).within(run_mode.of_process())
        run.stops.heeds_requests = run.mode.heeds_stops
        run.streaming = by_hand and slot.kind is not Kind.RUN
        if profile or profiler_enabled():
            run.profiler = Profiler(timing=profile)
        self._wiring, self._outer = Wiring(run), running.context
        run.is_inner, self._process = self._outer.root is not None, os.getpid()
        self._set_up: list[Place] = []
        self._first_random: tuple[Any, Any] | None = None  # with several ranks: this one's, and the shared
        self._must_move_on = False
        self._home = randomness.home.index

    def execute(self) -> Any:
        """Run to the end, or to a stop."""
        run, value = self._run, NOTHING
        with run.signals, walk.remembering(), self._until_the_end():
            if not run.is_inner:  # The outer run can stop at a boundary of its own.
                run.signals.hold(signal.SIGINT)
            wire = self._begin()
            if run.stops.finished:
                self._warn_finished()
            else:
                value = self._train(wire)
                if not (run.dry or self._by_hand or run.state.resumed_from):
                    run.records.explain_missing()
            run.at_rest = True
        if run.stops.signal:
            signals.deliver(run.stops.signal)
        return value

    def _train(self, wire: Wire) -> Any:
        run = self._run
        while True:
            try:
                run.batch_boundary()
                return wire.call() if self._slot.kind is Kind.RUN else run_epochs(run, wire)
            except GoBack as request:
                load = request.load
            load()
            self._before_batches()

    def stream(self, one_pass: Callable[[], Generator[Any, None, None]]) -> Iterator[Any]:
        """Make one pass, and hand the caller's context back around each value."""
        with walk.remembering(), self._until_the_end(), suppress(GeneratorExit):
            self._begin()
            self._run.state.has_begun = True
            with closing(one_pass()) as values:
                for value in values:
                    running.switch_to(self._outer)
                    try:
                        yield value
                    finally:
                        self._outer = running.context
                        running.switch_to(self.context)
                    del value

    @contextmanager
    def _until_the_end(self) -> Iterator[None]:
        try:
            yield
        except Stopped:
            pass
        except BaseException as error:
            self._fail(error)
            raise
        finally:
            self._end()

    def _begin(self) -> Wire:
        run, state = self._run, self._run.state
        self._outer, self._slot.run_state, self._slot.runner = running.context, state, run
        running.switch_to(self.context)
        wire = self._wire()
        order = _in_order(run.places)
        run.watchers = [
            self._wiring.timed(place.piece.between_batches, place.piece, place.scope)
            for place in order
            if type(place.piece).between_batches is not Piece.between_batches
        ]
        if run.ranks.size > 1:
            compare_pipes(run)
        for move in run.moves:  # Another stage may share the module, and follows it.
            move()
        for place in order:
            with run.at(place):
                randomness.home.index = run.between_stages.device.index
                place.piece.setup()  # A Checkpoint goes last, and resumes here.
            self._set_up.append(place)
        if state.failed_mid_batch and run.ranks.size > 1:
            compare_places(run)
        randomness.home.index = run.between_stages.device.index
        run.stops.reopen_if_extended()
        self._before_batches()
        return wire

    def _before_batches(self) -> None:
        run = self._run
        for place in [] if run.stops.finished else _in_order(run.places):
            with run.at(place):
                declared(place.piece, "before_batches")()
        self._take_over_random()

    def _wire(self) -> Wire:
        run, root, wiring = self._run, self._run.root, self._wiring
        if kind_of(root) is Kind.RUN:
            epoch: Any = next(piece for piece in tree.parts(root) if slot_of(piece).makes is Kind.RUN)
            if any(self._length):
                epoch.epochs, epoch.steps = self._length
            run.stops.epochs, run.stops.steps = epoch.epochs, epoch.steps
        else:
            run.stops.epochs, run.state.ended = run.state.epoch + 1, None
        run.places, run.rehook = wiring.places, wiring.rehook
        run.find_generators = lambda: Generators(
            [x.piece for x in run.places if x.scope.loop], but=_is_no_part_of_a_stage
        )
        wire = wiring.wire_piece(root, Scope(Level.STAGE))
        if self._by_hand and self._slot.call:  # The call has already gone through the hooks.
            wire = Wire(root, self._slot.call, nested=wire.nested)
        for guest in (*self._guests(), *([] if self._observer is None else [self._observer])):
            wiring.place(guest, Scope(Level.RECORD))
        if wiring.record_ops or self._observer is not None:
            run.records.ops = self._pass_record
            run.records.first_values = wiring.record_ops.nested if wiring.record_ops else None
        if run.stops.steps is not None:
            plan_steps(run)
        main = next((loop for loop in run.loops if loop.trains), run.loops[0])
        run.between_stages.progress, run.between_stages.device = main.progress, main.device
        return wire

    def _guests(self) -> list[Piece]:
        supervisor = self._run.mode.supervisor
        if supervisor is None and run_mode.VERIFY_VARIABLE in os.environ:
            raise PipeError("torchsteps verify follows only the script's own process, and this is one that it started.")
        return supervisor.join(self._run) if supervisor else []

    def _pass_record(self, record: Record) -> Record:
        run, ops = self._run, self._wiring.record_ops
        loop, run.loop = run.loop, run.between_stages
        try:
            record = ops.call(record) if ops else record
            if self._observer is not None:
                self._observer.forward(record)
            return record
        finally:
            run.loop = loop

    def _take_over_random(self) -> None:
        state, group = self._run.state, self._run.ranks
        saved: list[Any] = keys.GENERATORS.unpack(state.random) if state.interrupted and state.random else [{}, {}, 0]
        own, shared, size = saved
        if size == group.size:
            randomness.restore(own)
            group.shared_random = shared
        else:
            randomness.restore(shared or own)
            if group.size > 1:
                # One stream for the shuffle, as one process would have it, and one of its own for each rank.
                group.shared_random = group.first(randomness.capture(devices=False))
                seed = randomness.derive(group.shared_random[keys.Random.TORCH].tolist(), group.rank)
                randomness.seed_host(seed)
                if group.device or self._run.between_stages.device.type != "cpu":
                    devices.seed(seed)
        self._run.owns_random = True
        self._first_random = (randomness.capture(), group.shared_random) if group.size > 1 else None

    def _warn_finished(self) -> None:
        state, stops = self._run.state, self._run.stops
        unit, done, length = (
            ("steps", state.step, stops.steps) if stops.steps else ("epochs", state.epoch, stops.epochs)
        )
        how = f"it stopped for good ({state.ended[0]})" if state.ended else f"it has made {done} of {length} {unit}"
        where = f" (resumed from {state.resumed_from})" if state.resumed_from else ""
        if self._run.ranks.rank == 0 and stops.heeds_requests:
            more = 2 * max(stops.steps, done) if stops.steps else (length or done) + 10
            warn(f"This run is already finished{where}: {how}. To train on, give it more {unit}: run({unit}={more}).")

    def _fail(self, error: BaseException) -> None:
        run = self._run
        if self._run.owns_random:
            run.state.failed_mid_batch |= not run.at_rest
            error_notes.add_note(error, run)
        self._leave_the_ranks(error)

    def _leave_the_ranks(self, error: BaseException) -> None:
        run = self._run
        run.error = error
        if run.ranks.size > 1 and os.getpid() == self._process:
            if run.saver is not None:
                run.saver.wait_for_other_ranks(2)  # They may still be in the exchange that came before it.
            if cause := run.ranks.abandon(error):
                error.add_note(f"torchsteps: this followed from an error elsewhere: {cause}")

    def _end(self) -> None:
        run = self._run
        run.stops.remember_if_final()
        run.note_random()
        had_begun, self._run.owns_random = self._run.owns_random, False
        if had_begun:
            # After a stop, the next run() continues with the generators where this one left them.
            run.state.interrupted = not run.stops.finished and not (self._by_hand and run.stops.agreed is None)
        first = run.error
        if os.getpid() == self._process:  # A child that a piece has forked leaves the files and the ranks alone.
            self._tear_down()
        if had_begun and run.ranks.size > 1:
            randomness.restore(run.ranks.shared_random)
            if self._must_move_on:
                randomness.move_on()
        randomness.home.index = self._home
        if not run.is_inner:
            transfers.release_uploads()
        for place in run.places:
            _drop_run_only(place.piece)
        self._wiring.release()
        self._slot.runner = None
        running.switch_to(self._outer)
        run.release()
        if self._fresh and not had_begun:
            self._slot.run_state = None
        last, run.error = run.error, None
        if run.mode.supervisor is not None:
            run.mode.supervisor.leave(run, last)
        if last is not first and last is not None:
            raise last

    def _tear_down(self) -> None:
        run = self._run
        for place in self._set_up:
            if run.saver is not None and place.piece is run.saver:
                self._call_at_the_end(place, run.saver.before_teardowns)
        for place in self._set_up:
            self._call_at_the_end(place, place.piece.teardown)
        while run.last_waits:
            piece, wait = run.last_waits.pop(0)
            self._call_at_the_end(next(place for place in self._set_up if place.piece is piece), wait)
        if run.error is None:
            try:
                if self._first_random is not None:
                    self._must_move_on = self._has_drawn_only_its_own(*self._first_random)
                if not run.streaming:
                    run.stops.sync()  # All ranks end alike, or they could not run again together.
            except Exception as error:
                self._leave_the_ranks(error)
        if run.error is not None:
            run.ranks.abandon_saving()

    def _call_at_the_end(self, place: Place, call: Callable[[], None]) -> None:
        """Its error keeps no other piece from its teardown."""
        run = self._run
        try:
            with run.at(place):
                call()
        except BaseException as error:
            if run.error is None:
                self._leave_the_ranks(error)
            else:
                run.error.add_note(f"torchsteps: then {label_of(place.piece)}.teardown raised {error!r}")

    def _has_drawn_only_its_own(self, own: Any, shared: Any) -> bool:
        """The ranks' seeds follow from the shared stream, so the next run would then draw the same numbers."""
        group = self._run.ranks
        has_drawn = not randomness.same(own, randomness.capture())
        has_drawn = has_drawn if self._run.streaming else any(group.gather(has_drawn))  # A loop may end on one rank.
        return has_drawn and randomness.same(shared[keys.Random.TORCH], group.shared_random[keys.Random.TORCH])


def _is_no_part_of_a_stage(thing: Any) -> bool:
    """Threads work on some of that, as a checkpoint is written."""
    return isinstance(thing, (Slot, ActiveRun)) or (is_piece(thing) and slot_of(thing).only_observes)


def _in_order(places: list[Place]) -> list[Place]:
    """Each piece once, in the order of the pipe."""
    unique = {id(place.piece): place for place in reversed(places)}
    ordered = [place for place in places if unique[id(place.piece)] is place]
    return sorted(ordered, key=lambda place: place.piece.goes_last - slot_of(place.piece).goes_first)


def _drop_run_only(piece: Piece) -> None:
    for name in slot_of(piece).run_only:
        with suppress(AttributeError):
            delattr(piece, name)
    vars(piece).update(slot_of(piece).initial)

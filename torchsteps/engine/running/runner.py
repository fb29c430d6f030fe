"""One call of ``run()``: everything that happens before the first batch and after the last."""

import functools
import os
import signal
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from ...ranks import failures, group, launch, parallelism
from ...ranks.holders import Holders
from ...results.values import NOTHING, Record
from ...state import heaps
from ...state.random_generators import Generators
from ...support import randomness, run_mode, transfers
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
from ..pieces.slot import PieceKind, label_of, role_of, slot_of
from ..wire import Wire
from . import error_notes
from .epochs import check_length, plan_steps, run_epochs
from .find_mesh import find_mesh, is_no_part_of_a_stage, own_beside_wrappers, refuse_a_part_alone
from .run_random import RunRandom
from .same_pipes import compare_pipes, compare_places
from .wiring import Wiring


class Runner:
    """Sets a pipeline up, runs it, and puts everything back. The methods are in that order.

    Args:
        root: The pipeline.
        epochs: In place of the length that its ``Epoch`` has.
        steps: The same.
        observer: An op that sees each record after all others, such as the display.
        profile: Whether to time each piece.
        alone: Whether to leave out the other ranks.
        mesh: The ``DeviceMesh`` that the user has given.
        by_hand: Whether the pipeline is being called or iterated over, in place of ``run()``.
        mode: How it differs from a plain run.
    """

    def __init__(
        self,
        root: Piece,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        observer: Piece | None = None,
        profile: bool = False,
        alone: bool = False,
        mesh: Any = None,
        by_hand: bool = False,
        mode: Mode = run_mode.RUN,
    ) -> None:
        slot = self._slot = slot_of(root)
        if slot.runner is not None:
            raise PipeError("This pipeline is already running. Finish or close that loop over it first.")
        self._length = check_length(epochs, steps)
        self._has_epoch = slot.kind is PieceKind.RUN
        if any(self._length) and not self._has_epoch:
            raise PipeError("This pipe has no Epoch, so run() makes one pass. For more, add | ts.Epoch(n).")
        self._observer = observer
        self._by_hand = by_hand
        self._is_alone = alone
        self._given_mesh = parallelism.check_mesh(mesh)
        self._lookout: failures.Lookout | None = None
        self._have_all_come = False
        self._is_first_run = slot.run_state is None
        self._outer = running.context
        self._outer_home = randomness.home.index
        self._process = os.getpid()
        self._set_up: list[Place] = []  # the pieces whose setup has returned

        ranks = group.Ranks() if alone else launch.join()
        self.context = Context(root, slot.run_state, ranks)
        run = self._run = self.context._run
        run.mode = mode.within(run_mode.of_process())
        run.streaming = by_hand and not self._has_epoch
        run.is_inner = self._outer.root is not None
        if profile or profiler_enabled():
            run.profiler = Profiler(timing=profile)
        self._wiring = Wiring(run)
        self._random = RunRandom(run)

    def execute(self) -> Any:
        """Run to the end, or to a stop."""
        run, value = self._run, NOTHING
        with run.signals, heaps.remembering(), self._until_the_end():
            if not run.is_inner:  # The outer run can stop at a boundary of its own.
                run.signals.hold(signal.SIGINT)
            wire = self._begin()
            if run.stops.finished:
                _warn_finished(run)
            else:
                value = self._train(wire)
                if not (run.mode.is_check or self._by_hand or run.state.resumed_from):
                    run.records.explain_missing()
            run.at_rest = True
        if run.stops.signal:
            signals.deliver(run.stops.signal)
        return value

    def stream(self, one_pass: Callable[[], Generator[Any, None, None]]) -> Iterator[Any]:
        """Make one pass, and hand the caller's context back around each value."""
        with self._until_the_end(), suppress(GeneratorExit):
            with heaps.remembering():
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
            if self._run.owns_random:
                self._run.state.failed_mid_batch |= not self._run.at_rest
                error_notes.add_note(error, self._run)
            self._fail(error)
            raise
        finally:
            self._end()

    # Before the first batch

    def _begin(self) -> Wire:
        run = self._run
        self._outer = running.context
        self._slot.run_state = run.state
        self._slot.runner = run
        running.switch_to(self.context)
        self._set_length()
        wire = self._wire()
        if run.mesh.world.size > 1:
            self._meet_other_ranks()
        elif self._is_alone:
            refuse_a_part_alone(run)
        for stage in run.stages:  # Another stage may share the module, and follows it.
            stage.move_if_asked()
        self._set_up_pieces()
        if run.state.failed_mid_batch and run.mesh.world.size > 1:
            compare_places(run)
        run.stops.reopen_if_extended()
        self._before_batches()
        return wire

    def _meet_other_ranks(self) -> None:
        run, world = self._run, self._run.mesh.world
        compare_pipes(run)
        self._have_all_come = True
        run.mesh, scripts_groups = find_mesh(run, world, self._given_mesh)
        run.holders = Holders(run.mesh, own_beside_wrappers(run))
        self._lookout = failures.Lookout(world, scripts_groups)

    def _set_length(self) -> None:
        run = self._run
        if self._has_epoch:
            epoch: Any = next(piece for piece in tree.parts(run.root) if role_of(piece).makes is PieceKind.RUN)
            if any(self._length):
                epoch.epochs, epoch.steps = self._length
            run.stops.epochs, run.stops.steps = epoch.epochs, epoch.steps
        else:
            run.stops.epochs = run.state.epoch + 1
            run.state.ended = None

    def _wire(self) -> Wire:
        run, wiring = self._run, self._wiring
        run.places = wiring.places
        run.rehook = wiring.rehook
        run.find_generators = functools.partial(_generators_of_stages, run.places)
        wire = wiring.wire_piece(run.root, Scope(Level.STAGE))
        if self._by_hand and self._slot.call:  # The call has already gone through the hooks.
            wire = Wire(run.root, self._slot.call, nested=wire.nested)
        for guest in self._guests():
            wiring.place(guest, Scope(Level.RECORD))

        if wiring.record_ops is not None:
            run.records.first_values = wiring.record_ops.nested
        if wiring.record_ops is not None or self._observer is not None:
            run.records.ops = self._pass_record
        for place in _in_order(run.places):
            if type(place.piece).between_batches is not Piece.between_batches:
                run.watchers.append(wiring.timed(place.piece.between_batches, place.piece, place.scope))
        if run.stops.steps is not None:
            plan_steps(run)
        main = next((loop for loop in run.loops if loop.trains), run.loops[0])
        run.between_stages.progress = main.progress
        run.between_stages.device = main.device
        return wire

    def _guests(self) -> list[Piece]:
        """The pieces that take part in the run and are not in the pipe."""
        guests = []
        if supervisor := self._run.mode.supervisor:
            guests += supervisor.join(self._run)
        elif run_mode.VERIFY_VARIABLE in os.environ:
            raise PipeError("torchsteps verify follows only the script's own process, and this is one that it started.")
        if self._observer is not None:
            guests.append(self._observer)
        return guests

    def _set_up_pieces(self) -> None:
        run = self._run
        for place in _in_order(run.places):
            with run.at(place):
                randomness.home.index = run.between_stages.device.index  # A setup may have moved the model.
                place.piece.setup()  # A Checkpoint goes last, and resumes here.
            self._set_up.append(place)
        randomness.home.index = run.between_stages.device.index

    def _before_batches(self) -> None:
        run = self._run
        if not run.stops.finished:
            for place in self._set_up:
                with run.at(place):
                    type(place.piece).before_batches(place.piece)
        self._random.take_over()

    # The batches

    def _train(self, wire: Wire) -> Any:
        run = self._run
        while True:
            try:
                run.batch_boundary()
                return wire.call() if self._has_epoch else run_epochs(run, wire)
            except GoBack as request:
                load = request.load
            load()
            self._before_batches()

    def _pass_record(self, record: Record) -> Record:
        run, ops = self._run, self._wiring.record_ops
        loop, run.loop = run.loop, run.between_stages
        try:
            if ops is not None:
                record = ops.call(record)
            if self._observer is not None:
                self._observer.forward(record)
            return record
        finally:
            run.loop = loop

    # After the last batch

    def _fail(self, error: BaseException) -> None:
        """Make this the error that ends the run, and tell the other ranks."""
        run = self._run
        run.error = error
        if run.mesh.world.size > 1 and os.getpid() == self._process:
            if run.saver is not None:
                # They may still be in the exchange that came before the save.
                run.saver.wait_for_other_ranks(failures.SECONDS_TO_JOIN)
            was_freed = self._lookout is not None and self._lookout.end()
            if note := failures.abandon(run.mesh.world, error, was_freed, self._have_all_come):
                error.add_note(f"torchsteps: {note}")

    def _end(self) -> None:
        run = self._run
        run.stops.remember_if_final()
        run.note_random()
        had_begun, run.owns_random = run.owns_random, False
        if had_begun:
            # After a stop, the next run() continues with the generators where this one left them.
            was_left_by_hand = self._by_hand and run.stops.agreed is None
            run.state.interrupted = not (run.stops.finished or was_left_by_hand)
        first_error = run.error
        if os.getpid() == self._process:  # A child that a piece has forked leaves the files and the ranks alone.
            self._tear_down()
            self._end_with_other_ranks()
        self._random.hand_back()
        self._release()
        if self._is_first_run and not had_begun:
            self._slot.run_state = None
        error, run.error = run.error, None
        if run.mode.supervisor is not None:
            run.mode.supervisor.leave(run, error)
        if error is not None and error is not first_error:
            raise error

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

    def _call_at_the_end(self, place: Place, call: Callable[[], None]) -> None:
        """Its error keeps no other piece from its teardown."""
        run = self._run
        try:
            with run.at(place):
                call()
        except BaseException as error:
            if run.error is None:
                self._fail(error)
            else:
                run.error.add_note(f"torchsteps: then {label_of(place.piece)}.teardown raised {error!r}")

    def _end_with_other_ranks(self) -> None:
        run = self._run
        if run.error is None:
            try:
                self._random.compare_with_start()
                if not run.streaming:
                    run.stops.sync()  # All ranks end alike, or they could not run again together.
            except Exception as error:
                self._fail(error)
        if run.error is not None:
            failures.abandon_saving(run.mesh.world)

    def _release(self) -> None:
        run = self._run
        if self._lookout is not None:
            self._lookout.end()
        randomness.home.index = self._outer_home
        if not run.is_inner:
            transfers.release_uploads()
        for place in run.places:
            _drop_run_only(place.piece)
        self._wiring.release()
        self._slot.runner = None
        running.switch_to(self._outer)
        run.release()


def _warn_finished(run: ActiveRun) -> None:
    state, stops = run.state, run.stops
    if not run.mesh.is_leader or not run.mode.heeds_stops:
        return
    if stops.steps:
        unit, more = "steps", 2 * max(stops.steps, state.step)
        how = f"it has made {state.step} of {stops.steps} steps"
    else:
        unit, more = "epochs", (stops.epochs or state.epoch) + 10
        how = f"it has made {state.epoch} of {stops.epochs} epochs"
    if state.ended:
        how = f"it stopped for good ({state.ended[0]})"
    where = f" (resumed from {state.resumed_from})" if state.resumed_from else ""
    warn(f"This run is already finished{where}: {how}. To train on, give it more {unit}: run({unit}={more}).")


def _generators_of_stages(places: list[Place]) -> Generators:
    return Generators([place.piece for place in places if place.scope.loop], but=is_no_part_of_a_stage)


def _in_order(places: list[Place]) -> list[Place]:
    """Each piece once, in the order of the pipe, but for those that go first or last."""
    first_places: dict[int, Place] = {}
    for place in places:
        first_places.setdefault(id(place.piece), place)
    return sorted(first_places.values(), key=lambda place: (place.piece.goes_last, not role_of(place.piece).goes_first))


def _drop_run_only(piece: Piece) -> None:
    for name in role_of(piece).run_only:
        with suppress(AttributeError):
            delattr(piece, name)
    vars(piece).update(slot_of(piece).initial)

"""One call of ``run()``: everything that happens before the first batch and after the last."""

import signal
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from ...base import randomness, ranks
from ...base.errors import PipeError, check_count, warn
from ..context import stops
from ..context.context import Context, running
from ..context.profile import Profiler
from ..piece.piece import Driver, Kind, Piece
from ..results.state import Stopped
from ..results.values import NOTHING, Named, as_named
from . import error_notes
from .wiring import Level, Place, Scope, Wire, Wiring

if TYPE_CHECKING:
    from ...pipes.pipeline import Pipeline


def run_epochs(context: Context, stages: Wire) -> Any:
    """Make the epochs that are left. Returns what the stages emitted in the last one."""
    state, value = context._state, NOTHING
    if not state.opened:
        context._publish(_before_first_epoch(context, stages))
        state.opened = True
        state.done.clear()
    while not context.finished:
        value = context._once("epoch", stages.call)
        end_epoch(context, value)
    return value


def _before_first_epoch(context: Context, stages: Wire) -> Named:
    values = Named()
    if stages.aside:
        values.include("", context._once("first", stages.aside))
    if context._record_ops and context._record_ops.aside:
        context._in_record = True
        try:
            values.include("", context._record_ops.aside())
        finally:
            context._in_record = False
    return values


def end_epoch(context: Context, value: Any) -> None:
    state = context._state
    if context._ends_run and context.epochs == state.epoch + 1:
        _finish_drivers(context)
    context._publish(as_named(NOTHING if value is None else value), ends_epoch=True)
    state.epoch, state.step_at_epoch = state.epoch + 1, state.step
    state.done.clear()
    context._agree()
    context._boundary()


def _finish_drivers(context: Context) -> None:
    """A stage that had no turn in the last epoch may still hold work."""
    outer = context._loop
    try:
        for place in context._places:
            if isinstance(place.piece, Driver) and place.scope.level is Level.STEP and place.scope.loop:
                context._loop = place.scope.loop
                context._loop.stepped = False
                place.piece.finish()
    finally:
        context._loop = outer


class Run:
    """Sets a pipeline up, runs it, and puts everything back."""

    def __init__(
        self,
        root: "Pipeline",
        *,
        epochs: int | None = None,
        display: Piece | None = None,
        profile: bool = False,
        alone: bool = False,
        by_hand: bool = False,
        dry: bool = False,
    ) -> None:
        if root._run is not None:
            raise PipeError("This pipeline is already running. Finish or close that loop over it first.")
        if epochs is not None:
            if root._kind is not Kind.RUN:
                raise PipeError("This pipe has no Epoch, so run() makes one pass. For more, add | ts.Epoch(n).")
            check_count("epochs", epochs)
        self.root, self._epochs, self._display, self._by_hand = root, epochs, display, by_hand
        self._fresh = root._state is None
        self.context = context = Context(root, root._state, ranks.Ranks() if alone else ranks.join())
        context.dry, context._ends_run = dry, not by_hand or root._kind is Kind.RUN
        if profile or torch._C._autograd._profiler_enabled():
            context._profiler = Profiler(timing=profile)
        self._wiring = Wiring(context)
        self._set_up: list[Place] = []
        self._outer = running.context

    def execute(self) -> Any:
        """Run to the end, or to a stop."""
        context, value = self.context, NOTHING
        # A run inside another leaves Ctrl-C to the outer one, which can stop at a boundary of its own.
        interrupt = stops.Deferred(context, *([] if self._outer.root else [signal.SIGINT]))
        try:
            wire = self._begin()
            if context.finished:
                self._warn_finished()
            else:
                context._boundary()
                value = wire.call() if self.root._kind is Kind.RUN else run_epochs(context, wire)
        except Stopped:
            pass
        except BaseException as error:
            self._fail(error)
            raise
        finally:
            try:
                self._end()
            finally:
                interrupt.restore()
        wish = context._stop if context._stop and context._stop.signal else context._wish
        if wish and wish.signal:
            stops.deliver(wish.signal)
        return value

    def stream(self, iteration: Any) -> Iterator[Any]:
        """Make one pass, and hand the caller's context back around each value."""
        context = self.context
        try:
            self._begin()
            context._state.opened = True
            values = iteration._stream()
            try:
                for value in values:
                    running.context = self._outer
                    try:
                        yield value
                    finally:
                        self._outer, running.context = running.context, context
                    del value
            finally:
                values.close()
        except (Stopped, GeneratorExit):
            pass
        except BaseException as error:
            self._fail(error)
            raise
        finally:
            self._end()

    def _begin(self) -> Wire:
        context, root = self.context, self.root
        self._outer, running.context = running.context, context
        root._state, root._run = context._state, self
        wire = self._wire()
        self._order = _in_order(self._wiring.places)
        context._watchers = [
            self._wiring.timed(place.piece.between_batches, place.piece._label(), place.scope)
            for place in self._order
            if type(place.piece).between_batches is not Piece.between_batches
        ]
        if self._fresh:
            context._state.run_id, context._state.seed = context._ranks.first((context.run_id, context._state.seed))
        for place in self._order:
            self._in_place(place, place.piece.setup)
            self._set_up.append(place)
        state = context._state
        if state.ended and _more(context.epochs, state.ended[1]):
            state.ended = None
        for place in [] if context.finished else reversed(self._order):
            place.piece._wake()
        self._take_up_random()
        return wire

    def _wire(self) -> Wire:
        context, root, wiring = self.context, self.root, self._wiring
        if root._kind is Kind.RUN:
            epoch: Any = next(p for p in root._pieces() if isinstance(p, Driver) and p._makes is Kind.RUN)
            epoch.epochs = self._epochs or epoch.epochs
            context.epochs = epoch.epochs
        else:
            context.epochs, context._state.ended = context.epoch + 1, None
        wire = root._wire(wiring, Scope(Level.STAGE))
        if self._by_hand:  # The call has already gone through the hooks.
            wire = Wire(root, root._call, aside=wire.aside)
        if self._display is not None:
            wiring.place(self._display, Scope(Level.RECORD))
            ops, show = context._record_ops, self._display.forward

            def shown(record: Any) -> Any:
                record = ops.call(record) if ops else record
                show(record)
                return record

            context._record_ops = Wire(self._display, shown, aside=ops.aside if ops else None)
        context._places, context._rehook = wiring.places, wiring.rehook
        main = next((loop for loop in context._loops if loop.trains), context._loops[0])
        context._outside.progress, context._outside.device = main.progress, main.device
        return wire

    def _in_place(self, place: Place, method: Callable[[], None]) -> None:
        self.context._loop = place.scope.loop or self.context._outside
        try:
            method()
        finally:
            self.context._loop = self.context._outside

    def _take_up_random(self) -> None:
        context, state, group = self.context, self.context._state, self.context._ranks
        saved = state.random if state.interrupted else None
        if saved and saved["ranks"] == group.size:
            randomness.restore(saved["own"])
            group.shared_random = saved["shared"]
        else:
            if saved:
                randomness.restore(saved["shared"] or saved["own"])
            if group.size > 1:
                # One stream for the shuffle, as one process would have it, and one of its own for each rank.
                group.shared_random = group.first(randomness.capture(devices=False))
                mark = group.shared_random["torch"].tolist()
                seed = randomness.derive(mark, group.rank)
                randomness.seed_host(seed)
                if group.device:
                    torch.cuda.manual_seed(seed)
        context._live = True

    def note_random(self) -> None:
        if self.context._live:
            self.context._state.random = self.context._random()

    def _warn_finished(self) -> None:
        context, ended = self.context, self.context._state.ended
        how = (
            f"it stopped for good ({ended[0]})" if ended else f"it has made {context.epoch} of {context.epochs} epochs"
        )
        where = f" (resumed from {context._state.resumed_from})" if context._state.resumed_from else ""
        if context.rank == 0:
            more = (context.epochs or context.epoch) + 10
            warn(f"This run is already finished{where}: {how}. To train on, give it more epochs: run(epochs={more}).")

    def _fail(self, error: BaseException) -> None:
        context = self.context
        context.error = error
        if context._live:
            context._state.spoiled = True
            error_notes.add_note(error, context)
        if cause := context._ranks.abandon(error):
            error.add_note(f"torchsteps: this followed from an error elsewhere: {cause}")

    def _end(self) -> None:
        context, state = self.context, self.context._state
        if context._stop and context._stop.final:
            state.ended = context._stop.reason, context.epochs
        self.note_random()
        was_live, context._live = context._live, False
        if was_live:
            # After a stop the next run() takes up the generators where this one left them.
            state.interrupted = not context.finished and not (self._by_hand and context._stop is None)
        first = context.error
        for place in self._set_up:
            try:
                self._in_place(place, place.piece.teardown)
            except BaseException as error:
                if context.error is None:
                    context.error = error
                    context._ranks.abandon(error)
                else:
                    context.error.add_note(f"torchsteps: then {place.piece._label()}.teardown raised {error!r}")
        if was_live and context.world_size > 1:
            randomness.restore(context._ranks.shared_random)
        self._wiring.release()
        self.root._run, running.context = None, self._outer
        context._release()
        if self._fresh and not was_live:
            self.root._state = None
        last, context.error = context.error, None
        if last is not first and last is not None:
            raise last


def _in_order(places: list[Place]) -> list[Place]:
    """Each piece once, in the order of the pipe."""
    unique = {id(place.piece): place for place in reversed(places)}
    ordered = [place for place in places if unique[id(place.piece)] is place]
    return sorted(ordered, key=lambda place: place.piece.goes_last - place.piece._goes_first)


def _more(epochs: int | None, before: int | None) -> bool:
    return epochs != before and (epochs is None or before is None or epochs > before)

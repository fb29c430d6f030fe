"""Calling writers and callbacks at the named points of a run."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from ..drivers.iteration.iteration import Iteration
from ..engine.context.context import running
from ..engine.pieces.piece import Op, Piece
from ..engine.pieces.slot import body_of
from ..results.run_state import Loop
from ..results.values import Named, Record, as_named, join
from ..support.argument_checks import as_list, check_choice, check_count, signature_of
from ..support.errors import PipeError
from ..support.tensors import describe

POINTS = tuple(f"{what}_{when}" for what in ("run", "epoch", "batch", "validation") for when in ("start", "end"))


@dataclass(frozen=True)
class Callback:
    """A function, and when a ``Logger`` calls it.

    Args:
        function: Takes a ``ts.Record``, and the run's context too if it has a second argument.
        on: ``"run_start"``, ``"run_end"``, ``"epoch_start"``, ``"epoch_end"``, ``"batch_start"``, ``"batch_end"``,
            ``"validation_start"`` or ``"validation_end"``. The batches are those of training, and a validation is
            a pass that trains nothing.
        every: Call it for the nth, 2nth, ... epoch, batch or validation, counted over the whole run.

    >>> callback = ts.Callback(lambda record: print("step", record.step), on="batch_end", every=3)
    >>> report = (train | ts.Epoch(2) | ts.Logger(callbacks=[callback])).run(verbose=False)
    step 3
    step 6
    """

    function: Callable[..., Any]
    on: str = "epoch_end"
    every: int = 1

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise PipeError(f"A callback is a function or a ts.Callback(function, on=...), not {self.function!r}.")
        check_choice("on", self.on, POINTS)
        if check_count("every", self.every) > 1 and self.on.startswith("run"):
            raise PipeError(f"{self.on!r} comes once in a run, so every={self.every} would never be due. Leave it out.")
        if _arguments(self.function) not in (1, 2):
            raise PipeError(f"The callback {self.function!r} must take (record) or (record, context).")


class Logger(Op):
    """Owns writers and callbacks. It goes after ``Epoch``.

    Writers get every record, and are closed when the run ends. Callbacks run on every rank, and their cadences continue
    after a resume. ``"run_start"`` and ``"run_end"`` come once in each ``run()``, the latter unless it fails.

    Args:
        writers: Any of ``ts.writers``.
        callbacks: Each a ``ts.Callback``, or a function to call at the end of every epoch.

    >>> def show(record):
    ...     print(record.epoch, list(record))
    >>> logger = ts.Logger(callbacks=[ts.Callback(show, on="validation_end", every=2)])
    >>> report = ({"train": train, "valid": valid} | ts.Epoch(4) | logger).run(verbose=False)
    1 ['valid/loss']
    3 ['valid/loss']
    """

    placement = "copied"
    needs_records = True
    run_only = ("_live",)
    _live: "_LoggerRun"

    def __init__(self, writers: Iterable[Piece] = (), callbacks: Iterable[Callback | Callable[..., Any]] = ()) -> None:
        super().__init__()
        writers = [writers] if isinstance(writers, Piece) else as_list(writers)
        for writer in writers:
            if not isinstance(writer, Op):
                raise PipeError(f'A writer is an op such as ts.writers.CSV("log.csv"), not {describe(writer)}.')
        self.writers = nn.ModuleList(writers)
        self.callbacks = as_callbacks(callbacks)

    def setup(self) -> None:
        """Listen to the iterations, but only for the points that have a callback."""
        self._live = live = _LoggerRun()
        if running.run.mode.is_check:
            return
        for callback in self.callbacks:
            live.calls.setdefault(callback.on, []).append((callback, _arguments(callback.function)))
        for piece in dict.fromkeys(place.piece for place in running.run.places):
            if isinstance(piece, Iteration):
                self._listen_to(piece)

    def _listen_to(self, iteration: Iteration) -> None:
        live, loop = self._live, iteration.loop_position.loop
        if "epoch_start" in live.calls or "validation_start" in live.calls:
            live.hooks.enter_context(iteration.register_forward_pre_hook(self._before_pass))
        if "validation_end" in live.calls and not loop.trains:
            live.hooks.enter_context(iteration.register_forward_hook(self._after_validation))
        if "batch_start" in live.calls and loop.trains:
            # The outermost piece on the iteration's left is the first to be called in each batch.
            body = body_of(iteration).piece
            live.hooks.enter_context(body.register_forward_pre_hook(partial(self._before_batch, loop)))

    def between_batches(self) -> None:
        """Notice the start of the run, which follows the loading of a checkpoint, and the end of a batch."""
        live = self._live
        if not live.started:
            live.started = True
            live.ended = {loop: loop.batches_begun for loop in running.run.loops}
            self._call("run_start")
        elif "batch_end" in live.calls:
            loop = running.run.loop
            if loop.trains and live.ended[loop] != loop.batches_begun:
                live.ended[loop] = loop.batches_begun
                self._call(
                    "batch_end", loop.batches_begun, {} if loop.loss is None else {join(loop.prefix, "loss"): loop.loss}
                )

    def forward(self, record: Record) -> None:
        """Hand the record to the writers, and call back if it ends an epoch."""
        for writer in self.writers:
            writer(record)
        if record.ends_epoch:
            self._call("epoch_end", record.epoch + 1, record)

    def teardown(self) -> None:
        """Stop listening, and call back with the latest values. The run closes the writers."""
        self._live.hooks.close()
        if self._live.started and self.context.error is None and "run_end" in self._live.calls:
            self._call("run_end", 1, self.context.report().last)

    def _before_pass(self, iteration: Any, args: Any) -> None:
        loop, state = iteration.loop_position.loop, running.run.state
        if loop.in_pass or (loop.updates and running.run.is_closing):  # It was begun before, or will not be.
            return
        if state.has_begun and not state.finished_stages and not loop.is_nested:
            self._call("epoch_start", state.epoch + 1)
        if not loop.trains:
            self._call("validation_start", loop.progress.epochs.total.completed + 1)

    def _after_validation(self, iteration: Any, args: Any, result: Any) -> None:
        values = Named()
        values.include(iteration.loop_position.loop.prefix, as_named(result))
        self._call("validation_end", iteration.progress.epochs.total.completed, values)

    def _before_batch(self, loop: Loop, piece: Piece, args: Any) -> None:
        # A step may serve other loops too, and be called several times for one batch.
        if running.run.loop is loop and self._live.begun != (loop, loop.batches_begun):
            self._live.begun = loop, loop.batches_begun
            self._call("batch_start", loop.batches_begun)

    def _call(self, point: str, count: int = 1, values: Mapping[str, Any] | None = None) -> None:
        context = self.context
        for callback, arguments in self._live.calls.get(point, ()):
            if count % callback.every == 0:
                if not isinstance(values, Record):
                    values = Record(values or {}, context.epoch, context.step, False, context.records)
                callback.function(*(values, context)[:arguments])

    def extra_repr(self) -> str:
        return ", ".join([*map(repr, self.writers), *(callback.on for callback in self.callbacks)])


class _LoggerRun:
    """What a logger keeps for the length of one ``run()``."""

    def __init__(self) -> None:
        self.calls: dict[str, list[tuple[Callback, int]]] = {}
        self.hooks = ExitStack()
        self.started = False
        self.begun: tuple[Loop, int] | None = None
        self.ended: dict[Loop, int] = {}


def as_callbacks(given: Any) -> tuple[Callback, ...]:
    return tuple(item if isinstance(item, Callback) else Callback(item) for item in as_list(given))


def _arguments(function: Callable[..., Any]) -> int:
    """The fewest arguments, from one up, that the function can be called with; 0 if neither one nor two."""
    try:
        signature = signature_of(function)
    except ValueError:  # a built-in
        return 1
    for count in (1, 2):
        try:
            signature.bind(*range(count))
        except TypeError:
            continue
        return count
    return 0

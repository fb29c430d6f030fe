"""What a run shows: a live bar, and one line an epoch."""

import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TextIO

from ...results.run_state import Loop
from ...results.value_parts import is_number, whole_of
from ...results.values import Record, to_number, unread
from ...support.readable import format_seconds, format_value, format_values
from ...support.scalars import as_scalar
from ...support.terminal import message, printable
from ...support.transfers import Arrivals, is_remote
from ..context.active_run import ActiveRun
from ..context.context import running
from ..pieces.piece import Op
from ..pieces.slot import PieceKind, kind_of
from .console import Console

_BAR_SECONDS = 0.2
_PLAIN_SECONDS = 30.0
_MOST_LINES = 100  # of values from mid-pass, in a run by steps


class Display(Op):
    """Draws from a thread of its own, which looks at the run's counters, so that no batch waits for the screen.

    That thread never touches a device. The training thread sends for the values, and hands them on when they are there.
    """

    goes_last = True
    run_only = ("_screen",)
    _screen: "_Screen | None" = None

    def setup(self) -> None:
        if self.context.rank == 0 and sys.stdout is not None:
            self._screen = _Screen(running.run, sys.stdout)

    def before_batches(self) -> None:
        if self._screen is not None and any(loop.device.type != "cpu" for loop in running.run.loops):
            running.run.watchers = [watcher for watcher in running.run.watchers if watcher != self._screen.fetch]
            running.run.watchers.append(self._screen.fetch)

    def forward(self, record: Record) -> None:
        if self._screen is not None:
            self._screen.take(record)

    def teardown(self) -> None:
        if self._screen is not None:
            self._screen.close()


class _RateOrigin(NamedTuple):
    """A time, and the count at that time. A rate is measured from there."""

    time: float
    count_then: int


class _Screen:
    """The training thread puts lines into a queue. The display's thread prints them, and draws the bar meanwhile."""

    def __init__(self, run: ActiveRun, stream: TextIO) -> None:
        self._run = run
        self._console = Console(stream)
        self._live = self._console.live
        self._lines: SimpleQueue[Any] = SimpleQueue()
        self._latest: dict[str, Any] = {}  # values from mid-pass
        self._unprinted: dict[str, Any] = {}  # those that no line has shown
        self._printed_at = run.state.step
        self._coming = Arrivals[Any]()  # such values by name, losses by their loop, and steps that are due a line
        self._losses: dict[Any, float] = {}
        self._wants_loss = True
        self._epoch_started = self._plain_at = time.monotonic()
        self._run_start = _RateOrigin(time.monotonic(), run.state.step)
        self._pass_start = _RateOrigin(0.0, 0)
        self._pass: Any = None  # the one that has started then
        if run.state.resumed_from and not run.stops.finished:
            self._lines.put(f"resuming from {_short(run.state.resumed_from)}")
        self._thread = threading.Thread(target=self._draw, name="torchsteps-display", daemon=True)
        self._thread.start()

    def take(self, record: Record) -> None:
        values = unread(record)
        scalars = {name: as_scalar(value) for name, value in values.items() if not whole_of(name, values)}
        scalars = {name: value for name, value in scalars.items() if is_number(value)}
        if record.ends_epoch:
            self._end_epoch(record, scalars)
        elif not scalars:
            return
        elif record.step == 0 and not any(loop.batches_begun for loop in self._run.loops if loop.trains):
            self._lines.put(("at the start", _on_host(scalars), ""))
        elif self._is_from_nested_pass(scalars):
            self._lines.put((self._step(record.step), _on_host(scalars), ""))
        else:
            self._take_from_mid_pass(record, scalars)

    def _end_epoch(self, record: Record, scalars: dict[str, Any]) -> None:
        now = time.monotonic()
        took = format_seconds(now - self._epoch_started)
        self._epoch_started = self._plain_at = now
        self._receive(wait=True)
        values = _on_host(scalars) or self._latest
        if self._run.stops.steps:
            values = self._unprinted | values
            took = f"epoch {record.epoch + 1}, {took}"
        self._latest, self._unprinted = {}, {}
        self._lines.put((self._epoch() if self._counts_epochs() else "", values, f"({took})"))

    def _is_from_nested_pass(self, scalars: dict[str, Any]) -> bool:
        prefixes = tuple(f"{loop.prefix}/" for loop in self._run.loops if loop.is_nested)
        return any(f"{name}/".startswith(prefixes) for name in scalars)

    def _take_from_mid_pass(self, record: Record, scalars: dict[str, Any]) -> None:
        for name, value in scalars.items():
            self._coming.send(name, value)
        steps = self._run.stops.steps
        if steps and (record.step - self._printed_at) * _MOST_LINES >= steps:
            self._printed_at = record.step
            self._coming.send(record.step, 0)
        self._receive(wait=False)

    def fetch(self) -> None:
        loop = self._run.loop
        if self._wants_loss and is_remote(loop.loss):
            self._wants_loss = False
            self._coming.send(loop, loop.loss)
        if self._coming:
            self._receive(wait=False)

    def _receive(self, wait: bool) -> None:
        for key, value in self._coming.take(wait):
            if isinstance(key, str):
                self._latest = {**self._latest, key: value}  # A new dict, as the other thread may be reading it.
                self._unprinted[key] = value
            elif isinstance(key, int):
                self._lines.put((self._step(key), self._unprinted, ""))
                self._unprinted = {}
                self._plain_at = time.monotonic()
            else:
                self._losses[key] = value

    def close(self) -> None:
        run = self._run
        if run.stops.agreed and run.error is None and not run.stops.complete:
            self._lines.put(message(f"stopped at step {run.state.step}: {run.stops.agreed.reason}"))
        self._lines.put(None)
        try:
            self._thread.join()
        finally:
            self._console.close()

    def _counts_epochs(self) -> bool:
        return self._run.root is not None and kind_of(self._run.root) is PieceKind.RUN

    def _step(self, number: int) -> str:
        total = self._run.stops.steps
        return f"step {number}" if total is None else f"step {number:>{len(str(total))}}/{total}"

    def _epoch(self) -> str:
        if self._run.stops.steps is not None:
            return self._step(self._run.state.step)
        number, total = self._run.state.epoch + 1, self._run.stops.epochs
        return f"epoch {number}" if total is None else f"epoch {number:>{len(str(total))}}/{total}"

    def _draw(self) -> None:
        # A closed pipe or file ends the display, and not the training.
        with suppress(OSError, ValueError):
            while True:
                try:
                    line = self._lines.get(timeout=_BAR_SECONDS if self._live else min(1.0, _PLAIN_SECONDS))
                except Empty:
                    self._show_progress()
                    continue
                if line is None:
                    return
                parts = [line] if isinstance(line, str) else [line[0], format_values(line[1]), line[2]]
                self._console.line("  ".join(filter(None, parts)))

    def _show_progress(self) -> None:
        loop, now = self._run.loop, time.monotonic()
        if not loop.stage:
            self._console.bar("")  # An op after Epoch may show a picture, above which the bar would stay.
            return
        self._wants_loss = True
        self._note_pass(loop, now)
        if self._live:
            self._console.bar(self._progress_of(loop, now))
        elif now - self._plain_at >= _PLAIN_SECONDS:
            self._plain_at = now
            self._console.line(self._progress_of(loop, now))

    def _note_pass(self, loop: Loop, now: float) -> None:
        replayed = loop.replayed
        this_pass = loop, loop.progress.epochs.total.started, bool(replayed)
        if this_pass != self._pass:
            self._pass = this_pass
            self._pass_start = _RateOrigin(now, replayed[0]) if replayed else _RateOrigin(*loop.began)

    def _progress_of(self, loop: Loop, now: float) -> str:
        run, replayed = self._run, loop.replayed
        title = printable(loop.stage)
        values = self._values_of(loop, with_loss=not replayed)
        if run.stops.steps and loop.updates and not replayed:
            return self._meter(title, run.state.step, run.stops.steps, self._run_start, now, ("step", "steps"), values)
        done, total = replayed or (loop.batches_done, loop.batches_in_pass)
        if self._counts_epochs():
            title = f"{self._epoch()} {title}"
        if replayed:
            title += " (finding its place)"
        return self._meter(title, done, total, self._pass_start, now, ("batch", "batches"), values)

    def _values_of(self, loop: Loop, with_loss: bool) -> dict[str, Any]:
        values = {}
        loss = loop.loss if loop.device.type == "cpu" else self._losses.get(loop)
        if with_loss and loss is not None and not is_remote(loss):
            values["loss"] = loss
        prefix = f"{loop.prefix}/" if loop.prefix else ""
        own = [(name.removeprefix(prefix), item) for name, item in self._latest.items() if name.startswith(prefix)]
        values.update(own[:2] if self._live else own)
        return values

    def _meter(
        self,
        title: str,
        done: int,
        total: int | None,
        start: _RateOrigin,
        now: float,
        units: tuple[str, str],
        values: dict[str, Any],
    ) -> str:
        from tqdm import tqdm

        if not total:
            shape = "{desc} {n_fmt} batches, {rate_fmt}"
        elif self._live:
            shape = "{desc} {percentage:3.0f}% |{bar}| {n_fmt}/{total_fmt}, {rate_fmt}, {remaining} left"
        else:
            shape = "{desc} {percentage:3.0f}% {n_fmt}/{total_fmt}, {rate_fmt}, {remaining} left"
        singular, plural = units
        seconds = now - start.time
        is_slow = done - start.count_then < seconds  # tqdm then gives the seconds for each.
        return tqdm.format_meter(
            done,
            total or 0,  # tqdm takes that for no length
            seconds,
            ncols=self._console.width if self._live else None,
            prefix=title,
            ascii=not self._console.unicode,
            unit=singular if is_slow else f" {plural}",
            bar_format=shape + "{postfix}",
            postfix=", ".join(f"{printable(name)} {format_value(value)}" for name, value in values.items()),
            initial=start.count_then,
        )


def _on_host(scalars: dict[str, Any]) -> dict[str, Any]:
    return {name: to_number(value) for name, value in scalars.items()}


def _short(path: str) -> str:
    """The path from the working folder, if it lies in there."""
    with suppress(ValueError, OSError):
        return str(Path(path).relative_to(Path.cwd()))
    return path

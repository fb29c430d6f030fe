"""What a run shows: a live bar, and one line an epoch."""

import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, TextIO

from ...results.value_parts import is_number, whole_of
from ...results.values import Record, to_number, unread
from ...support.readable import format_seconds, format_value, format_values
from ...support.tensors import as_scalar
from ...support.terminal import message, printable
from ...support.transfers import Arrivals, is_remote
from ..context.active_run import ActiveRun
from ..context.context import running
from ..pieces.piece import Op
from ..pieces.slot import Kind, kind_of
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


class _Screen:
    def __init__(self, run: ActiveRun, stream: TextIO) -> None:
        self._run, self._console = run, Console(stream)
        self._live = self._console.live
        self._lines: SimpleQueue[Any] = SimpleQueue()
        self._latest: dict[str, Any] = {}  # values from mid-pass
        self._unprinted: dict[str, Any] = {}  # those that no line has shown
        self._printed_at = run.state.step
        self._coming = Arrivals[Any]()  # such values by name, losses by their loop, and steps that are due a line
        self._losses: dict[Any, float] = {}
        self._wants_loss = True
        self._epoch_started = self._plain_at = time.monotonic()
        self._mark: tuple[Any, float, int] = None, 0.0, 0  # a pass, and the time and count when it was first seen
        self._first = None, time.monotonic(), run.state.step
        if run.state.resumed_from and not run.stops.finished:
            self._lines.put(f"resuming from {_short(run.state.resumed_from)}")
        self._thread = threading.Thread(target=self._draw, name="torchsteps-display", daemon=True)
        self._thread.start()

    def take(self, record: Record) -> None:
        run = self._run
        values = (
            (name, as_scalar(value)) for name, value in unread(record).items() if not whole_of(name, unread(record))
        )
        scalars = {name: value for name, value in values if is_number(value)}
        nested = [loop.prefix for loop in run.loops if loop.is_nested]
        if record.ends_epoch:
            now = time.monotonic()
            seconds, self._epoch_started, self._plain_at = now - self._epoch_started, now, now
            self._receive(wait=True)
            scalars = _on_host(scalars) or self._latest
            scalars = {**self._unprinted, **scalars} if run.stops.steps else scalars
            self._latest, self._unprinted = {}, {}
            head = self._epoch() if self._counts_epochs() else ""
            epoch = f"epoch {record.epoch + 1}, " * bool(run.stops.steps)
            self._lines.put((head, scalars, f"({epoch}{format_seconds(seconds)})"))
        elif not scalars:
            return
        elif record.step == 0 and not any(loop.batches_begun for loop in run.loops if loop.trains):
            self._lines.put(("at the start", _on_host(scalars), ""))
        elif any(name == prefix or name.startswith(f"{prefix}/") for name in scalars for prefix in nested):
            self._lines.put((self._step(record.step), _on_host(scalars), ""))
        else:
            for name, value in scalars.items():
                self._coming.send(name, value)
            if run.stops.steps and (record.step - self._printed_at) * _MOST_LINES >= run.stops.steps:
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
                self._latest, self._unprinted[key] = {**self._latest, key: value}, value
            elif isinstance(key, int):
                self._lines.put((self._step(key), self._unprinted, ""))
                self._unprinted, self._plain_at = {}, time.monotonic()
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
        return self._run.root is not None and kind_of(self._run.root) is Kind.RUN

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
        from tqdm import tqdm

        run, now = self._run, time.monotonic()
        loop = run.loop
        if not loop.stage:
            self._console.bar("")  # An op after Epoch may show a picture, above which the bar would stay.
            return
        replayed, self._wants_loss = loop.replayed, True
        loss = loop.loss if loop.device.type == "cpu" else self._losses.get(loop)
        loss = None if is_remote(loss) else loss
        done, total = replayed or (loop.batches_done, loop.batches_in_pass)
        key = loop, loop.progress.epochs.total.started, bool(replayed)
        if by_steps := bool(run.stops.steps and loop.updates and not replayed):
            done, total, self._mark = run.state.step, run.stops.steps, self._first
        elif key != self._mark[0]:
            self._mark = key, *((now, done) if replayed else loop.began)
        if not self._live and now - self._plain_at < _PLAIN_SECONDS:
            return
        _, since, first = self._mark
        values = {} if loss is None or replayed else {"loss": loss}
        prefix = f"{loop.prefix}/" if loop.prefix else ""
        own = [(name.removeprefix(prefix), item) for name, item in self._latest.items() if name.startswith(prefix)]
        values.update(own[:2] if self._live else own)
        title = (
            f"{self._epoch()} " * (self._counts_epochs() and not by_steps)
            + printable(loop.stage)
            + " (finding its place)" * bool(replayed)
        )
        shape = "{desc} {percentage:3.0f}%" + (" |{bar}|" if self._live else "") + " {n_fmt}/{total_fmt}"
        shape = shape + ", {rate_fmt}, {remaining} left" if total else "{desc} {n_fmt} batches, {rate_fmt}"
        text = tqdm.format_meter(
            done,
            total or 0,  # tqdm takes that for no length
            now - since,
            ncols=self._console.width if self._live else None,
            prefix=title,
            ascii=not self._console.unicode,
            unit=((" batches", "batch"), (" steps", "step"))[by_steps][done - first < now - since],
            bar_format=shape + "{postfix}",
            postfix=", ".join(f"{printable(name)} {format_value(value)}" for name, value in values.items()),
            initial=first,
        )
        if self._live:
            self._console.bar(text)
        else:
            self._plain_at = now
            self._console.line(text)


def _on_host(scalars: dict[str, Any]) -> dict[str, Any]:
    return {name: to_number(value) for name, value in scalars.items()}


def _short(path: str) -> str:
    """The path from the working folder, if it lies in there."""
    with suppress(ValueError, OSError):
        return str(Path(path).relative_to(Path.cwd()))
    return path

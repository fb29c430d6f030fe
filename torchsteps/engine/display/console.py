"""A stream with one line that is drawn again and again, beneath whatever else is printed."""

import logging
import os
import shutil
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, TextIO

from ...support.terminal import printable
from ..context.signals import ipython


class Console:
    """Lines, and on a terminal or in a notebook a bar. Until it is closed, other output takes the bar away first.

    Attributes:
        live: Whether a bar can be drawn.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._notebook = hasattr(ipython(), "kernel")
        self.live = self._notebook or (_is_terminal(stream) and os.environ.get("TERM") != "dumb")
        self.unicode = str(getattr(stream, "encoding", "")).lower().startswith("utf")
        self._lock = threading.RLock()
        self._process = os.getpid()
        self._bar_width = 0
        self._mid_line = False  # somebody's line is not finished
        self._replaced: list[tuple[Any, str, _DivertedStream]] = []
        if self.live:
            self._divert()

    @property
    def width(self) -> int:
        """The room for a bar."""
        if self._notebook:
            return 100
        try:
            columns = os.get_terminal_size(self._stream.fileno()).columns
        except (AttributeError, OSError, ValueError):
            columns = 0
        return min(110, (columns or shutil.get_terminal_size().columns) - 1)

    def line(self, text: str) -> None:
        text = printable(text)
        if not self.unicode:
            text = text.encode("ascii", "backslashreplace").decode()
        with self._lock:
            self.write(self._stream, f"\n{text}\n" if self._mid_line else f"{text}\n")
            self._stream.flush()

    def bar(self, text: str) -> None:
        """Draw the bar, or with no text take it away."""
        with self._lock:
            if (text or self._bar_width) and not self._mid_line:
                # The cursor goes back to the start, so that output that we cannot see does not land behind the bar.
                self._stream.write(f"\r{text:{self._bar_width}}\r")
                self._stream.flush()
                self._bar_width = len(text)

    def write(self, stream: TextIO, text: str) -> int:
        if os.getpid() != self._process or not text:  # A forked worker may have been given the lock while it was held.
            return stream.write(text)
        with self._lock:
            self.bar("")
            count = stream.write(text)
            self._mid_line = not text.endswith("\n")
            return count

    def close(self) -> None:
        for holder, name, diverted in self._replaced:
            if getattr(holder, name) is diverted:
                setattr(holder, name, diverted._stream)
        with suppress(OSError, ValueError):
            self.bar("")

    def _divert(self) -> None:
        loggers = [logging.root, *logging.root.manager.loggerDict.values()]
        handlers = [handler for logger in loggers for handler in getattr(logger, "handlers", ())]
        on_screen = [stream for stream in (sys.stdout, sys.stderr) if self._notebook or _is_terminal(stream)]
        for holder, name in [(sys, "stdout"), (sys, "stderr"), *((handler, "stream") for handler in handlers)]:
            stream = vars(holder).get(name)
            if stream is not None and any(stream is other for other in on_screen):
                diverted = _DivertedStream(self, stream)
                setattr(holder, name, diverted)
                self._replaced.append((holder, name, diverted))


class _DivertedStream:
    """Stands in for a stream that shares the screen with the bar."""

    def __init__(self, console: Console, stream: TextIO) -> None:
        self._console, self._stream = console, stream

    def write(self, text: str) -> int:
        return self._console.write(self._stream, text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stream"), name)


def _is_terminal(stream: Any) -> bool:
    try:
        return bool(stream.isatty())
    except (AttributeError, ValueError):
        return False

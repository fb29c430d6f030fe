"""Turning a signal into a stop at the next batch boundary."""

import signal
import sys
import threading
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

from .stops import Stop, Stops


class _Interrupt(KeyboardInterrupt, SystemExit):
    """Ctrl-C in a script: ``except KeyboardInterrupt`` catches it, and if none does the status is 130."""


def ipython() -> Any:
    """The IPython shell that runs this code, if one does."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def _interactive() -> bool:
    return ipython() is not None or hasattr(sys, "ps1") or bool(sys.flags.inspect)


class Deferred(AbstractContextManager[Any]):
    """Inside, the given signals are held back for :func:`deliver`. A second Ctrl-C raises at once."""

    def __init__(self, stops: Stops, *numbers: int) -> None:
        self._stops = stops
        self._interrupted = False
        self._previous: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():  # No other thread may set a handler.
            for number in numbers:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            if self._interrupted:
                raise KeyboardInterrupt
            self._interrupted = True
        # The signal may have gone to a loader's workers too, and torch raises wherever we are when one dies.
        child = getattr(signal, "SIGCHLD", None)
        if child and child not in self._previous and callable(signal.getsignal(child)):
            self._previous[child] = signal.signal(child, lambda *_: None)
        name = "Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name
        self._stops.ask(Stop(name, signal=number))

    def __exit__(self, *error: Any) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        self._previous = {}


def deliver(number: int) -> None:
    """Call the user's own handler of a signal that was held back, and end as that signal would."""
    handler = signal.getsignal(number)
    if callable(handler) and handler is not signal.default_int_handler:
        handler(number, sys._getframe())
    if number != signal.SIGINT:
        raise SystemExit(128 + number)
    if _interactive():
        raise KeyboardInterrupt("stopped between two batches; run() goes on from here")
    interrupt = _Interrupt()
    interrupt.code = 128 + number
    raise interrupt

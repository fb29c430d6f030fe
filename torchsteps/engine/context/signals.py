"""Turning a signal into a stop at the next batch boundary."""

import gc
import inspect
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

from ...support import read_ahead
from .stops import Stop, Stops

T = TypeVar("T")
LAST_SECONDS = 5.0  # how long trackers get to close their logs after a signal
_CHILD = getattr(signal, "SIGCHLD", None)
_BLOCKED_SECONDS, _LOCKED_SECONDS, _CALL_SECONDS, _LOAD_SECONDS = 0.1, 1.0, 1.0, 1.0
_LOADERS = r"torch.*dataloader"  # the modules of torch's and torchdata's
_LIBRARIES = {"torch", *sys.stdlib_module_names}
_holders: list["Signals"] = []  # of the runs that are under way in the main thread, from the outermost
_forking = threading.local()


class _Interrupt(KeyboardInterrupt, SystemExit):
    """Ctrl-C in a script: ``except KeyboardInterrupt`` catches it, and if none does the status is 130."""


class CutShort(BaseException):
    """Ends a call that has passed its time limit. No client's ``except Exception`` tries that call again."""


def received() -> int | None:
    """The signal that is ending a run of this process, if one is. Any thread may ask."""
    return next((holder._stops.signal for holder in list(_holders) if holder._stops.signal), None)


def ipython() -> Any:
    """The IPython shell that runs this code, if one does."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


class Signals:
    """Holds signals back for the length of a run, and leaves a request with its ``Stops`` in their place."""

    def __init__(self, stops: Stops) -> None:
        self._stops = stops
        self._previous: dict[int, Any] = {}
        self._interrupted = self._leaving = False
        self._spot: Any = None  # where the latest Ctrl-C found our code
        self._timer: threading.Timer | None = None
        self._worker_error: RuntimeError | None = None
        self._load_began: float | None = None
        self._reminder: threading.Timer | None = None
        self._waits_since: float | None = None
        self._has_limit = self._is_overdue = False  # of the call that is under way
        self._alarm: threading.Timer | None = None

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():  # No other thread may set a handler.
            _holders.append(self)

    def hold(self, *numbers: int) -> None:
        if self not in _holders:
            return
        for number in numbers:
            if not _is_left_alone(number):
                self._previous[number] = signal.signal(number, self._handle)

    def __exit__(self, *error: Any) -> None:
        self._leaving = True
        for timer in (self._timer, self._alarm, self._reminder):
            if timer is not None:
                timer.cancel()
                timer.join()
        if self in _holders:
            if self.ends_the_process:  # More workers may yet die, which must not change the exit status.
                self._previous.pop(_CHILD or 0, None)
            self._restore()
            _holders.remove(self)

    def _restore(self) -> None:
        for number, handler in reversed(self._previous.items()):
            signal.signal(number, handler)

    @property
    def ends_the_process(self) -> bool:
        return self._stops.signal not in (None, signal.SIGINT)

    def time_waited(self) -> float:
        """The seconds since the first call, so that all who wait after a signal share one limit."""
        if self._waits_since is None:
            self._waits_since = time.monotonic()
        return time.monotonic() - self._waits_since

    def with_time_limit(self, function: Callable[[Any], T], argument: Any, is_last: bool) -> T:
        """Call a tracker's code. Once a signal has told the process to end, that has little time.

        Raises:
            CutShort: If its time is over.
        """
        try:
            self._has_limit = True
            if self._stops.request or self._stops.agreed:
                self._set_alarm(LAST_SECONDS if is_last else _CALL_SECONDS)
            return function(argument)
        finally:
            self._has_limit = False
            if self._alarm is not None:
                self._alarm.cancel()
                self._alarm.join()
                self._alarm = None
                self._is_overdue = False

    def _set_alarm(self, seconds: float) -> None:
        """It sends the signal again, as only a signal wakes a call that waits."""
        number = self._stops.signal

        def ring() -> None:
            self._is_overdue = True
            _send(number or 0)

        if self._alarm is None and self.ends_the_process and number in self._previous:
            self._alarm = threading.Timer(seconds, ring)
            self._alarm.start()

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._is_overdue and self._has_limit:
            self._has_limit = False
            raise CutShort
        if number == signal.SIGINT and self._interrupted:
            self._interrupt(frame)
            return
        self._interrupted |= number == signal.SIGINT
        self.watch_workers()
        self._stops.ask(Stop("Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name, signal=number))
        if number != signal.SIGINT:
            _unlock_loaders()
        if self._has_limit:
            self._set_alarm(_CALL_SECONDS)

    def _interrupt(self, frame: FrameType | None) -> None:
        """A second Ctrl-C raises at once, but not in the middle of our own bookkeeping, unless that is blocked."""
        frame = next((caller for caller in _stack(frame) if not _is_bystander(caller)), None)
        spot = frame and (id(frame), frame.f_lasti)
        if self._leaving:
            return
        if frame is None or _package(frame) != "torchsteps" or spot == self._spot:
            self._spot = None
            raise KeyboardInterrupt
        if self._timer is not None:
            self._timer.cancel()
        self._spot = spot
        self._timer = threading.Timer(_BLOCKED_SECONDS, _send, [signal.SIGINT])
        self._timer.start()

    def watch_workers(self) -> None:
        """torch raises wherever we are when a loader's worker dies. Keep that error for the next load of a batch.

        A scheduler's signal kills the workers too, and the batch that is under way must still get to its end.
        """
        holder = _holders[0] if self in _holders else None
        if holder and _CHILD and _CHILD not in holder._previous and callable(signal.getsignal(_CHILD)):
            holder._previous[_CHILD] = theirs = signal.getsignal(_CHILD)
            signal.signal(_CHILD, lambda number, frame: holder._on_child(theirs, number, frame))

    def _on_child(self, theirs: Any, number: int, frame: FrameType | None) -> None:
        if _is_in_a_handler(frame):  # An error there would lose its signal, or leave a loader locked.
            self._send_again(number)
            return
        if self.ends_the_process:
            _unlock_loaders()
        try:
            theirs(number, frame)
        except RuntimeError as error:
            if any(caller.f_code.co_name == "__next__" and _starts_workers(caller) for caller in _stack(frame)):
                raise  # It could wait for ever, for the rest of a batch.
            self._worker_error = error
        if self._load_began is not None and (self._worker_error or self.ends_the_process):
            self._end_load_if_stuck(number, frame, self._load_began)

    def _end_load_if_stuck(self, number: int, frame: FrameType | None, began: float) -> None:
        if time.monotonic() - began > _LOAD_SECONDS and _is_in_users_code(frame):
            self.raise_if_workers_died()
            read_ahead.of_this_thread().raise_if_workers_died()  # They exit with 0 if their parent sent the signal.
        self._send_again(number)

    def _send_again(self, number: int) -> None:
        if self._reminder is not None:
            self._reminder.cancel()
        self._reminder = reminder = threading.Timer(_BLOCKED_SECONDS, _send, [number])
        reminder.start()  # Another signal may have replaced the attribute already.

    def from_workers(self, load: Callable[..., T], *arguments: Any) -> T:
        """A wrapper may wait for a thread that has died with its workers. After a while it gets their error."""
        holder = _holders[0] if self in _holders else self
        try:
            holder._load_began = time.monotonic()
            return load(*arguments)
        finally:
            holder._load_began = None

    def raise_if_workers_died(self) -> None:
        if _holders and (error := _holders[0]._worker_error) and self in _holders:
            _holders[0]._worker_error = None
            raise error

    def has_come(self, within: float = 0) -> bool:
        """Whether this run or one around it has got a signal. Workers may get theirs a moment before we do."""
        deadline = time.monotonic() + within
        while not (found := any(holder._stops.signal for holder in (self, *_holders))) and time.monotonic() < deadline:
            time.sleep(0.01)
        return found


def _is_left_alone(number: int) -> bool:
    """Whether code outside Python handles this signal, or this process was meant to ignore it.

    A batch script ignores a scheduler's signal in order to outlive its commands, and they only inherit that.
    """
    handler = signal.getsignal(number)
    if handler != signal.SIG_IGN:
        return handler is None
    return number == signal.SIGINT or not _parent_ignores(number)  # Ctrl-C is not for jobs in the background.


def _parent_ignores(number: int) -> bool:
    try:
        status = Path(f"/proc/{os.getppid()}/status").read_bytes()
    except OSError:
        return False
    ignored = re.search(rb"^SigIgn:\s*(\w+)", status, re.MULTILINE)
    return ignored is not None and bool(int(ignored[1], 16) & (1 << (number - 1)))


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_bystander(frame: FrameType) -> bool:
    """Whether it is a library's, or that of a function which traces its caller."""
    tracers = sys.gettrace(), frame.f_back and frame.f_back.f_trace
    return _package(frame) in _LIBRARIES or any(frame.f_code is getattr(each, "__code__", None) for each in tracers)


def _is_in_users_code(frame: FrameType | None) -> bool:
    """Or in a library that it has called."""
    caller = next((caller for caller in _stack(frame) if not _is_bystander(caller)), None)
    return caller is not None and _package(caller) != "torchsteps"


def _is_in_a_handler(frame: FrameType | None) -> bool:
    handlers = Signals._handle.__code__, Signals._on_child.__code__
    return any(caller.f_code in handlers for caller in _stack(frame))


def _starts_workers(frame: FrameType) -> bool:
    """Whether this is a method of the iterator of a DataLoader with workers."""
    is_loader = str(frame.f_globals.get("__name__")).endswith("dataloader")
    return is_loader and "MultiProcessing" in type(frame.f_locals.get("self")).__name__


def _unlock_loaders() -> None:
    """A worker that is killed as it looks at its loader's event leaves that locked, and closing would then hang."""
    synchronize = sys.modules.get("multiprocessing.synchronize")
    event_class = getattr(synchronize, "Event", None)  # The signal may have come during its import.
    if event_class is None:
        return
    for iterator in _iterators_with_workers():
        for item in list(vars(iterator).values()):
            if type(item) is event_class:
                _unlock(item)


def _iterators_with_workers() -> list[Any]:
    classes = []
    for name, module in sys.modules.copy().items():
        if re.fullmatch(_LOADERS, name):
            classes += [item for key, item in vars(module).items() if "MultiProcessing" in key]
    return [thing for thing in gc.get_referrers(*classes) if any(type(thing) is kind for kind in classes)]


def _unlock(event: Any) -> None:
    with suppress(AttributeError, ValueError):
        lock = event._cond._lock
        if not lock._semlock._is_mine():
            lock.acquire(timeout=_LOCKED_SECONDS)
            lock.release()
            lock._semlock._after_fork()  # It has counted that release as one of our own.


def _send(number: int) -> None:
    if hasattr(signal, "pthread_kill"):
        signal.pthread_kill(threading.main_thread().ident or 0, number)
    else:
        signal.raise_signal(number)


def _before_fork() -> None:
    # Or a signal that reaches the child at once would be lost.
    held = [number for holder in _holders for number in holder._previous]
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, held) if held else None


def _after_fork() -> None:
    if _forking.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    """A child gets the handlers that it would have had without us. Only a loader's workers sit out what they can."""
    is_worker = bool(_holders) and any(map(_starts_workers, _stack(inspect.currentframe())))
    while _holders:
        holder = _holders.pop()
        holder._restore()
        if is_worker:
            for number in holder._previous.keys() - {signal.SIGTERM, _CHILD}:
                signal.signal(number, lambda *_: None)
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)


def deliver(number: int) -> None:
    """Call the user's own handler of a signal that was held back, and end as that signal would."""
    handler = signal.getsignal(number)
    if callable(handler) and handler is not signal.default_int_handler:
        handler(number, inspect.currentframe())
    if number != signal.SIGINT:
        raise SystemExit(128 + number)
    if ipython() is not None or hasattr(sys, "ps1") or sys.flags.inspect:
        raise KeyboardInterrupt("stopped between two batches; run() resumes from here")
    interrupt = _Interrupt()
    interrupt.code = 128 + number
    raise interrupt

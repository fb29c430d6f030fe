"""The threads in which a script's data reads ahead, and waiting until they have read as far as they may.

Such a thread draws random numbers and changes the data's attributes while the steps run. Only at rest is it at the
same point in every process, so only then may those be saved or put back.
"""

import collections
import itertools
import sys
import threading
import time
import weakref
from collections.abc import Container, Iterable, Iterator
from concurrent.futures import thread as pool_threads
from contextlib import contextmanager
from types import CodeType, FrameType

from .containers import going_on
from .errors import warn

MOST_SECONDS = 30.0
_QUIET_SECONDS = 0.5
_MOMENT_SECONDS = 0.1
_Spot = tuple[CodeType, int]  # an instruction


class ReadAhead:
    """Those that work for one thread, which runs the steps.

    Attributes:
        is_at_rest: Whether they have come to rest since the data's code last ran.
        death_of_workers: The error that one of them has got. A wrapper may take its end for that of the data.
    """

    def __init__(self) -> None:
        self.is_at_rest = True
        self.death_of_workers: Exception | None = None
        self._is_loading = weakref.WeakKeyDictionary[threading.Thread, bool]()
        self._restless = weakref.WeakSet[threading.Thread]()
        self._resting_spots: set[_Spot] = set()
        self._loads = 0
        self._turns = threading.Condition()
        self._pauses = 0
        self._reader = threading.get_ident()

    def add(self, threads: Iterable[threading.Thread]) -> None:
        for thread in threads:
            self._is_loading.setdefault(thread, False)
            self.is_at_rest = False

    @contextmanager
    def loading(self) -> Iterator[None]:
        """For such a thread, while it is in a loader."""
        thread = threading.current_thread()
        self._is_loading[thread] = True
        try:
            yield
        finally:
            self._loads += 1
            self._is_loading[thread] = False

    @contextmanager
    def between_steps(self) -> Iterator[None]:
        """For such a thread, while it has other states in the global generators. It waits until no step can draw."""
        with self._turns:
            self._turns.wait_for(lambda: self._pauses, MOST_SECONDS)
            yield

    def wait_for_reader(self) -> None:
        """For such a thread, before it puts attributes back. The code that has started it may be setting some."""
        deadline = time.monotonic() + _MOMENT_SECONDS
        while time.monotonic() < deadline and (frame := sys._current_frames().get(self._reader)):
            if _waits_for_another(frame):
                return
            time.sleep(0.001)

    @contextmanager
    def with_no_step(self) -> Iterator[None]:
        """For the thread that runs the steps, wherever it may wait for the others."""
        with self._turns:
            self._pauses += 1
            self._turns.notify_all()
        try:
            yield
        finally:
            with self._turns:
                self._pauses -= 1

    def settle(self, in_haste: bool = False) -> float:
        """Wait until each has ended, waits for a queue or the like, or has done nothing new for a while.

        Returns the seconds for which they were seen at work.

        Args:
            in_haste: Whether a thread is taken to rest as soon as it is where one has rested before.
        """
        if self.is_at_rest or not self._is_loading:
            return 0.0
        with self.with_no_step():
            seconds = self._wait(in_haste)
        self.is_at_rest = not in_haste
        return seconds

    def _wait(self, in_haste: bool) -> float:
        began = moved = now = time.monotonic()
        seen: set[_Spot | int] = set()
        while moving := self._moving():
            now, spots = time.monotonic(), {(frame.f_code, frame.f_lasti) for frame in moving.values()}
            is_loading = any(self._is_loading[thread] for thread in moving)
            may_rest = (in_haste and spots <= self._resting_spots) or all(map(_is_idle_in_a_pool, moving.values()))
            if may_rest and not is_loading and spots <= seen:  # They have had a moment to wake.
                break
            if is_loading or not seen >= {*spots, self._loads}:
                seen |= {*spots, self._loads}
                moved = now
            if now - moved > _QUIET_SECONDS:
                self._resting_spots |= spots
                return moved - began
            if now - began > MOST_SECONDS:
                self._restless.update(moving)
                warn(
                    f"A thread of the data was still reading ahead after {MOST_SECONDS:.0f} seconds. If it draws "
                    "random numbers, a resume may not be exact. Give its queue a smaller size."
                )
                break
            time.sleep(0.001)
        return now - began

    def _moving(self) -> dict[threading.Thread, FrameType]:
        """Those that are not known to rest, each with its innermost frame."""
        frames, moving = sys._current_frames(), {}
        del frames[threading.get_ident()]  # This frame would keep itself, and all that its callers hold.
        for thread in filter(None, [reference() for reference in self._is_loading.keyrefs()]):
            frame = frames.get(thread.ident or 0)
            if frame is None or not thread.is_alive() or thread in self._restless:
                continue
            if self._is_loading[thread] or not _waits_for_another(frame):
                moving[thread] = frame
        return moving

    def raise_if_workers_died(self) -> None:
        error, self.death_of_workers = self.death_of_workers, None
        if error is not None:
            raise error

    def release(self, before: Container[threading.Thread], batches: Iterator[object], length: int | None) -> None:
        """For data that we have begun and will not use. Python would wait for a thread that waits for its reader.

        Args:
            before: The threads that ran before it was begun.
        """
        self.settle()
        waiting = {thread for thread in threads_since(before) if thread in self._is_loading} - {*self._moving()}
        if not all(thread.daemon for thread in waiting):
            collections.deque(itertools.islice(going_on(batches), (length or 0) + 1), maxlen=0)


def _waits_for_another(frame: FrameType) -> bool:
    """A thread that has been woken, but has not run yet, is still in that function."""
    if frame.f_code is not threading.Condition.wait.__code__:
        return False
    variables = frame.f_locals
    return "self" in variables and variables.get("waiter") in variables["self"]._waiters


def _is_idle_in_a_pool(frame: FrameType) -> bool:
    if frame.f_code is not pool_threads._worker.__code__:
        return False
    return "work_item" not in frame.f_locals and bool(frame.f_locals["work_queue"].empty())


class _OfThisThread(threading.local):
    def __init__(self) -> None:
        self.read_ahead = ReadAhead()


_own = _OfThisThread()


def of_this_thread() -> ReadAhead:
    return _own.read_ahead


def threads_since(before: Container[threading.Thread]) -> list[threading.Thread]:
    return [thread for thread in threading.enumerate() if thread not in before]


def settle(in_haste: bool = False) -> None:
    _own.read_ahead.settle(in_haste)

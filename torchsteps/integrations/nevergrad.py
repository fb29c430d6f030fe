"""Nevergrad, which runs SciPy's methods in threads that wait for their next loss."""

import functools
import threading


@functools.cache
def end_threads_at_exit() -> None:
    """Otherwise they would keep Python from ending."""

    def end() -> None:
        for thread in threading.enumerate():
            if type(thread).__module__.startswith("nevergrad.") and hasattr(thread, "stop"):
                thread.stop()

    threading._register_atexit(end)  # type: ignore[attr-defined]  # atexit's functions come after the wait for threads.

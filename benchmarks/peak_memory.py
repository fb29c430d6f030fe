"""The peak of this process's resident memory over a stretch of its life. This needs Linux and glibc."""

import ctypes
import gc
import os
import platform
from pathlib import Path

from . import machine

_CLEAR_REFS = Path("/proc/self/clear_refs")
_RESET_THE_PEAK = "5"


def is_measurable():
    return platform.libc_ver()[0] == "glibc" and os.access(_CLEAR_REFS, os.W_OK)


class Meter:
    """Its readings are in bytes above what was resident when it was made."""

    def __init__(self):
        self._baseline = self._at_start = _start_again()

    def start(self):
        self._at_start = _start_again()

    def lap(self):
        """What was resident as this stretch began, and its peak. The next stretch begins."""
        reading = {"before": self._at_start - self._baseline, "peak": machine.peak_bytes() - self._baseline}
        self.start()
        return reading


def _start_again():
    """Make the kernel forget the peak so far, and return what is resident."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # What malloc has kept of earlier work must neither count nor be used unseen.
    _CLEAR_REFS.write_text(_RESET_THE_PEAK)
    return machine.resident_bytes()

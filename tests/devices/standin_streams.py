"""The stand-in's streams and events. Each device has one stream, whose clock counts its ops."""

import collections
import sys
import threading

import torch

NAME = "standin"
LATENCY = 150  # ops, after which a copy that does not block is made
waits = []  # the thread, and the innermost line outside torch, of each wait for a device
touches = set()  # the index of each device that has been given work or waited for, with the thread


class _Current(threading.local):
    index = 0  # As with CUDA, a new thread is on device 0, whatever thread has started it.


current = _Current()


def line():
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("torch.", "tests.devices.standin")):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


class Stream:
    def __init__(self, device_index):
        self.device_index = device_index
        self.clock = 0
        self._copies = collections.deque()  # each after the time at which it is made

    @property
    def device(self):
        return torch.device(NAME, self.device_index)

    def _touch(self):
        touches.add((self.device_index, threading.current_thread().name))

    def count_op(self):
        self._touch()
        self._go_to(self.clock + 1)

    def end(self):
        """When all that it has been given so far is done."""
        self._touch()
        return self.clock + LATENCY

    def later(self, copy):
        self._copies.append((self.end(), copy))

    def wait_until(self, time):
        waits.append((threading.current_thread().name, line()))
        self._go_to(max(self.clock, time))

    def synchronize(self):
        self.wait_until(self.end())

    def _go_to(self, time):
        self.clock = time
        while self._copies and self._copies[0][0] <= time:
            _, copy = self._copies.popleft()
            with torch.inference_mode():
                copy()


_streams = [Stream(0), Stream(1)]


def stream_of(device=None):
    """That of a device or an index, or else of this thread's device."""
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return _streams[current.index if index is None else index]


def set_device(device):
    current.index = stream_of(device).device_index


class Event:
    def __init__(self, device):
        self._stream = self._due = None

    def record(self, stream=None):
        self._stream = stream or stream_of()
        self._due = self._stream.end()

    def query(self):
        return self._stream.clock >= self._due

    def synchronize(self):
        self._stream.wait_until(self._due)


def install():
    """torch's own would ask the backend in C++, which knows of one device and no streams."""
    torch.Event = Event
    torch.accelerator.current_stream = stream_of
    torch.accelerator.current_device_index = lambda: current.index
    torch.accelerator.set_device_index = set_device
    torch.accelerator.synchronize = lambda device=None: stream_of(device).synchronize()

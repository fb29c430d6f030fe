"""Times and races that all ranks agree on."""

import time

import torch
import torch.distributed as dist

from .timing import race, timed


def timed_together(function, *args):
    """The clock starts when both ranks are ready, and stops when both are done."""

    def together():
        dist.barrier()
        start = time.perf_counter()
        result = function(*args)
        dist.barrier()
        return time.perf_counter() - start, result

    return timed(together)[1]


def race_together(contestants, settings, seconds):
    return race(contestants, settings, seconds, clock=_shared_clock)


def _shared_clock():
    now = torch.tensor(time.monotonic(), dtype=torch.float64)
    dist.broadcast(now, 0)
    return now.item()

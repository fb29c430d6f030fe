"""The data parallelism of the plain loops, written by hand.

One process is no oracle for two ranks where BatchNorm, dropout or augmentation take part. So the plain loop itself runs
on two ranks, and averages its gradients. Which random numbers a rank draws is the pipe's own choice, so each rank is
given the batches that it had in the pipe, and its generators as they were at each. That those batches are the right
ones is checked apart, against one process.
"""

import math
import random
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist


class Turn(NamedTuple):
    """A batch, and the global generators as its step found them."""

    batch: Any
    generators: tuple

    @classmethod
    def now(cls, batch):
        return cls(batch, (torch.get_rng_state(), random.getstate(), np.random.get_state()))

    def begin(self):
        of_torch, of_python, of_numpy = self.generators
        torch.set_rng_state(of_torch)
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        return self.batch


class OneProcess:
    """Changes nothing, and notes the samples of each pass."""

    def __init__(self, samples):
        self.samples, self.passes = samples, []

    def share(self, data, in_step=True):
        """This rank's batches of one pass. Unless ``in_step``, a library keeps the ranks together."""
        self.passes.append(seen := [])
        for batch in data:
            seen.append(self.samples(batch))
            yield batch

    def length(self, data):
        """The turns of one pass."""
        return len(data)

    def average(self, optimizer, count):
        """Average the gradients over the ranks. Those of this rank are the mean over ``count`` samples or tokens."""

    def gather(self, values):
        """Given a value for each of this rank's batches in the last pass, those of all batches, in order."""
        return values

    def mean(self, pairs):
        """The mean over the last pass, from a value and a count for each batch."""
        counted = [(float(value), count) for value, count in self.gather(pairs) if count]
        return sum(value * count for value, count in counted) / sum(count for _, count in counted)


class TwoRanks(OneProcess):
    def __init__(self, passes, modules):
        self.passes, self.modules = iter(passes), modules
        self.batches, self.is_idle = 0, False

    def share(self, data, in_step=True):
        turns = next(self.passes)
        self.batches = len(turns)
        for number in range(max(_from_all(self.batches)) if in_step else self.batches):
            # A rank that has run out repeats its last batch, which then counts for nothing.
            self.is_idle = number >= self.batches
            yield turns[min(number, self.batches - 1)].begin()
            for module in self.modules:
                for buffer in module.buffers():  # as DDP does
                    dist.broadcast(buffer, 0)

    def length(self, data):
        return math.ceil(len(data) / 2)

    def average(self, optimizer, count):
        count = 0 if self.is_idle else count
        share = count / sum(_from_all(count))
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    dist.all_reduce(parameter.grad.mul_(share))

    def gather(self, values):
        return in_turns(_from_all(values[: self.batches]))


def in_turns(by_rank):
    """The first item of each rank, then the second of each, and so on."""
    return [items[turn] for turn in range(max(map(len, by_rank))) for items in by_rank if turn < len(items)]


def _from_all(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values

"""A classifier that trains by steps, its plain loop, and ways to spoil and to kill it."""

import math
import os
import signal

import torch
from torch import nn

import torchsteps as ts
from tests.resuming import Check, Learn, loader, metrics, network, tensors
from torchsteps.engine.pieces.slot import role


def cosine(optimizer, total):
    return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total)


def build(steps=14, data=loader, lr=0.01, valid=True, seed=0, **options):
    """Six batches an epoch, with dropout and BatchNorm. Returns the pipe and its module."""
    ts.seed(seed)
    model = network()
    optimize = ts.Optimize(torch.optim.Adam(model.parameters(), lr), **options)
    stages = {"train": Learn() | optimize | ts.Iteration(model, data()) | metrics()}
    if valid:
        stages["valid"] = Check() | ts.Iteration(model, loader(9))
    return stages | ts.Epoch(steps=steps), model


def weights(model):
    return {name: value.tolist() for name, value in model.state_dict().items()}


def go(run, **options):
    return run.run(verbose=False, **options)


def spoiled(count=40, **values):
    """Batches of 8 samples. ``b7=x`` fills the inputs of the seventh with x."""
    inputs, labels = tensors(8 * count)
    batches = list(zip(inputs.split(8), labels.split(8), strict=True))
    for name, value in values.items():
        batches[int(name[1:]) - 1][0].fill_(value)
    return batches


class Poisoned(Learn):
    """A batch of sevens has an ordinary loss, and a gradient that throws the weights far off."""

    def forward(self, module, batch):
        loss, *rest = super().forward(module, batch)
        total = sum(parameter.sum() for parameter in module.parameters())
        return loss + 1e25 * (total - total.detach()) * (batch[0] == 7).all(), *rest


def diverging(batches=None, epochs=1, **options):
    ts.seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 3))
    optimize = ts.Optimize(torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), **options)
    stage = Poisoned() | optimize | ts.Iteration(model, batches or spoiled(b13=7, b5=math.nan))
    return stage | {"loss": ts.Select(0) | ts.Mean(every=2)} | ts.Epoch(epochs), model


@role(only_observes=True)
class KillAt(ts.Op):
    """Kills the last rank at the nth batch boundary of this run()."""

    def __init__(self, n):
        super().__init__()
        self.left = n

    def between_batches(self):
        self.left -= 1
        if self.left < 0 and self.context.rank == self.context.world_size - 1:
            os.kill(os.getpid(), signal.SIGKILL)

"""Bootstrap your own latent: an online network predicts what a moving average of itself makes of another view."""

import copy
import math

import torch
from torch import nn
from torch.nn.functional import cosine_similarity
from torch.utils.data import DataLoader

import torchsteps as ts
from tests.zoo.program import Program
from tests.zoo.programs.common import Learn, train

EPOCHS = 3


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, outputs))


def augment(images):
    return images * (torch.rand_like(images) > 0.2) + 0.1 * torch.randn_like(images)


class MovingAverage:
    """Its decay rises to 1 along a cosine."""

    def __init__(self, base, total_steps):
        self.base, self.total_steps = base, total_steps
        self.tau, self.steps = base, 0

    @torch.no_grad()
    def update(self, target, online):
        for old, new in zip(target.parameters(), online.parameters(), strict=True):
            old.lerp_(new, 1 - self.tau)
        self.steps += 1
        self.tau = 1 - (1 - self.base) * (math.cos(math.pi * self.steps / self.total_steps) + 1) / 2


class BYOL(nn.Module):
    def __init__(self, total_steps):
        super().__init__()
        backbone = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Flatten())
        self.online, self.predictor = nn.Sequential(backbone, mlp(32, 8)), mlp(8, 8)
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.average = MovingAverage(0.9, total_steps)

    def forward(self, one, other):
        with torch.no_grad():
            projection = self.target(other)
        return 2 - 2 * cosine_similarity(self.predictor(self.online(one)), projection).mean()

    def update_target(self):
        self.average.update(self.target, self.online)


def both_ways(model, images):
    one, other = augment(images), augment(images)
    return model(one, other) + model(other, one), len(images)


def build():
    loader = DataLoader(torch.rand(24, 1, 6, 6), batch_size=4, shuffle=True)
    model = BYOL(EPOCHS * len(loader))
    optimizer = torch.optim.SGD([*model.online.parameters(), *model.predictor.parameters()], lr=0.1, momentum=0.9)

    def warm_up_and_decay(optimizer, total_steps):
        schedulers = torch.optim.lr_scheduler
        parts = [
            schedulers.LinearLR(optimizer, 0.1, total_iters=4),
            schedulers.CosineAnnealingLR(optimizer, total_steps),
        ]
        return schedulers.SequentialLR(optimizer, parts, milestones=[4])

    def plain(ranks):
        scheduler = warm_up_and_decay(optimizer, EPOCHS * ranks.length(loader))

        def after_update():
            scheduler.step()
            model.update_target()

        for _ in range(EPOCHS):
            yield {"loss": train(ranks, model, loader, optimizer, both_ways, after_update)}

    def pipe(iterate):
        def update_target(loss):
            model.update_target()

        learn = Learn(both_ways) | ts.Optimize(optimizer, scheduler=warm_up_and_decay)
        return learn | iterate(model, loader) | update_target | ts.Epoch(EPOCHS)

    return Program(plain, pipe, lambda: {"model": model, "optimizer": optimizer, "average": vars(model.average)})

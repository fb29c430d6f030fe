"""A GAN with lazy regularisation, as in StyleGAN2. Each penalty has an update of its own, in every few batches."""

import copy

import torch
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader

import torchsteps as ts
from tests.zoo.program import Program

EPOCHS, R1_EVERY, PATH_EVERY, LATENTS = 2, 4, 2, 4


def discriminator_loss(generator, discriminator, real):
    with torch.no_grad():
        fake = generator(torch.randn(len(real), LATENTS))
    return softplus(-discriminator(real)).mean() + softplus(discriminator(fake)).mean()


def generator_loss(generator, discriminator, real):
    return softplus(-discriminator(generator(torch.randn(len(real), LATENTS)))).mean()


def r1_penalty(generator, discriminator, real):
    real = real.detach().requires_grad_()
    (slope,) = torch.autograd.grad(discriminator(real).sum(), real, create_graph=True)
    return 5 * R1_EVERY * slope.square().flatten(1).sum(dim=1).mean()


class PathPenalty(nn.Module):
    """Keeps the length of the generator's gradient near its running mean."""

    def __init__(self):
        super().__init__()
        self.mean_length = 0.0

    def forward(self, generator, discriminator, real):
        latents = torch.randn(len(real), LATENTS, requires_grad=True)
        fake = generator(latents)
        (slope,) = torch.autograd.grad((fake * torch.randn_like(fake)).sum() / 4, latents, create_graph=True)
        lengths = slope.norm(dim=1)
        self.mean_length = self.mean_length + 0.01 * (lengths.mean().detach() - self.mean_length)
        return 2 * PATH_EVERY * (lengths - self.mean_length).square().mean()


@torch.no_grad()
def follow(average, generator):
    for old, new in zip(average.parameters(), generator.parameters(), strict=True):
        old.lerp_(new, 0.1)


class Phase(ts.steps.Train):
    def __init__(self, criterion, every):
        super().__init__(criterion)
        self.every = every

    def forward(self, networks, real):
        if self.context.progress.total_batches_processed % self.every:
            return ts.NOTHING
        return self.criterion(*networks, real)


def lazy_adam(network, every):
    share = every / (every + 1)
    return torch.optim.Adam(network.parameters(), lr=0.002 * share, betas=(0.0, 0.99**share))


def build():
    data = DataLoader(torch.rand(24, 1, 4, 4), batch_size=4, shuffle=True, drop_last=True)
    generator = nn.Sequential(nn.Linear(LATENTS, 16), nn.LeakyReLU(0.2), nn.Linear(16, 16), nn.Unflatten(1, (1, 4, 4)))
    discriminator = nn.Sequential(nn.Conv2d(1, 4, 3), nn.LeakyReLU(0.2), nn.Flatten(), nn.Linear(16, 1))
    average, path_penalty = copy.deepcopy(generator), PathPenalty()
    g_optimizer, d_optimizer = lazy_adam(generator, PATH_EVERY), lazy_adam(discriminator, R1_EVERY)
    phases = {
        "d": (discriminator_loss, d_optimizer, 1),
        "r1": (r1_penalty, d_optimizer, R1_EVERY),
        "g": (generator_loss, g_optimizer, 1),
        "path": (path_penalty, g_optimizer, PATH_EVERY),
    }

    def plain(ranks):
        batches = 0
        for _ in range(EPOCHS):
            losses = {name: [] for name in phases}
            for real in ranks.share(data):
                for name, (criterion, optimizer, every) in phases.items():
                    if batches % every:
                        losses[name].append((0, 0))
                        continue
                    optimizer.zero_grad()
                    loss = criterion(generator, discriminator, real)
                    loss.backward()
                    ranks.average(optimizer, len(real))
                    optimizer.step()
                    losses[name].append((loss.item(), len(real)))
                follow(average, generator)
                batches += 1
            yield {name: ranks.mean(values) for name, values in losses.items()}

    def pipe(iterate):
        def update_average(losses):
            follow(average, generator)

        steps = {
            name: Phase(criterion, every) | ts.Optimize(optimizer)
            for name, (criterion, optimizer, every) in phases.items()
        }
        means = {name: ts.Select(name) | ts.Mean() for name in phases}
        return steps | iterate((generator, discriminator), data) | update_average | means | ts.Epoch(EPOCHS)

    def state():
        networks = {"generator": generator, "discriminator": discriminator, "average": average}
        return {**networks, "optimizers": [g_optimizer, d_optimizer], "mean_length": path_penalty.mean_length}

    return Program(plain, pipe, state)

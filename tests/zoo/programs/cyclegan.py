"""CycleGAN: two generators, and two discriminators that also see earlier fakes from a pool."""

import itertools
import random

import torch
from torch import nn
from torch.nn.functional import l1_loss
from torch.utils.data import DataLoader, Dataset

import torchsteps as ts
from tests.zoo.program import Program

EPOCHS = 3


class Unaligned(Dataset):
    def __init__(self, a, b):
        self.a, self.b = a, b

    def __len__(self):
        return max(len(self.a), len(self.b))

    def __getitem__(self, index):
        return {"real_a": self.a[index % len(self.a)], "real_b": self.b[random.randrange(len(self.b))]}


class ImagePool:
    def __init__(self, size):
        self.size = size
        self.count, self.images = 0, []

    def query(self, images):
        chosen = []
        for image in images:
            image = image.data.unsqueeze(0)
            if self.count < self.size:
                self.count += 1
                self.images.append(image)
            elif random.random() > 0.5:
                index = random.randrange(self.size)
                image, self.images[index] = self.images[index].clone(), image
            chosen.append(image)
        return torch.cat(chosen)


def generator():
    return nn.Sequential(
        nn.Conv2d(1, 4, 3, padding=1), nn.InstanceNorm2d(4), nn.ReLU(), nn.Conv2d(4, 1, 3, padding=1), nn.Tanh()
    )


def discriminator():
    return nn.Sequential(nn.Conv2d(1, 4, 4, stride=2, padding=1), nn.LeakyReLU(0.2), nn.Conv2d(4, 1, 3))


def gan_loss(prediction, is_real):
    return (prediction - float(is_real)).square().mean()


def generators_loss(nets, real_a, real_b, fake_a, fake_b):
    to_a, to_b, judge_a, judge_b = nets
    for judge in (judge_a, judge_b):
        judge.requires_grad_(False)
    fooling = gan_loss(judge_a(fake_a), True) + gan_loss(judge_b(fake_b), True)
    cycle = l1_loss(to_a(fake_b), real_a) + l1_loss(to_b(fake_a), real_b)
    identity = l1_loss(to_a(real_a), real_a) + l1_loss(to_b(real_b), real_b)
    return fooling + 10 * cycle + 5 * identity


def judge_loss(judge, real, fake):
    judge.requires_grad_(True)
    return gan_loss(judge(real), True) + gan_loss(judge(fake), False)


class CycleGAN(ts.steps.Train):
    def __init__(self, g_optimizer, d_optimizer, pool_a, pool_b):
        super().__init__()
        self.g, self.d = ts.Optimize(g_optimizer), ts.Optimize(d_optimizer)
        self.pool_a, self.pool_b = pool_a, pool_b

    def forward(self, nets, real_a, real_b):
        to_a, to_b, judge_a, judge_b = nets
        self.fake_a, self.fake_b = to_a(real_b), to_b(real_a)
        self.g.update(g_loss := generators_loss(nets, real_a, real_b, self.fake_a, self.fake_b))
        d_loss = judge_loss(judge_a, real_a, self.pool_a.query(self.fake_a))
        d_loss += judge_loss(judge_b, real_b, self.pool_b.query(self.fake_b))
        self.d.update(d_loss / 2)
        return {"g_loss": g_loss, "d_loss": d_loss}


def build():
    loader = DataLoader(Unaligned(torch.rand(12, 1, 8, 8), -torch.rand(9, 1, 8, 8)), batch_size=2, shuffle=True)
    nets = to_a, to_b, judge_a, judge_b = generator(), generator(), discriminator(), discriminator()
    optimizers = g_optimizer, d_optimizer = [
        torch.optim.Adam(itertools.chain(one.parameters(), other.parameters()), lr=0.002, betas=(0.5, 0.999))
        for one, other in (nets[:2], nets[2:])
    ]
    g_decay, d_decay = (torch.optim.lr_scheduler.LambdaLR(x, lambda epoch: 1 - epoch / EPOCHS) for x in optimizers)
    pool_a, pool_b = ImagePool(7), ImagePool(7)

    def plain(ranks):
        def update(optimizer, loss):
            optimizer.zero_grad()
            loss.backward()
            ranks.average(optimizer, 2)
            optimizer.step()

        for _ in range(EPOCHS):
            g_losses, d_losses = [], []
            for batch in ranks.share(loader):
                real_a, real_b = batch["real_a"], batch["real_b"]
                fake_a, fake_b = to_a(real_b), to_b(real_a)
                update(g_optimizer, g_loss := generators_loss(nets, real_a, real_b, fake_a, fake_b))
                d_loss = judge_loss(judge_a, real_a, pool_a.query(fake_a))
                d_loss += judge_loss(judge_b, real_b, pool_b.query(fake_b))
                update(d_optimizer, d_loss / 2)
                g_losses.append((g_loss.item(), 2))
                d_losses.append((d_loss.item(), 2))
            yield {"g_loss": ranks.mean(g_losses), "d_loss": ranks.mean(d_losses)}
            g_decay.step()
            d_decay.step()

    def pipe(iterate):
        losses = {name: ts.Select(name) | ts.Mean() for name in ("g_loss", "d_loss")}
        train = CycleGAN(g_optimizer, d_optimizer, pool_a, pool_b) | iterate(nets, loader) | losses
        return train | ts.Epoch(EPOCHS) | ts.Schedule(g_decay) | ts.Schedule(d_decay)

    def state():
        return {"nets": nets, "optimizers": optimizers, "pools": [vars(pool_a), vars(pool_b)]}

    return Program(plain, pipe, state, lambda batch: batch["real_a"].tolist())

"""A DCGAN whose discriminator gets one ``backward()`` for the real images and another for the fakes."""

import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

import torchsteps as ts
from tests.zoo.program import Program
from tests.zoo.programs.common import labels_of
from tests.zoo.programs.pictures import picture_folder

EPOCHS, LATENTS = 2, 6


def networks():
    generator = nn.Sequential(
        *(nn.ConvTranspose2d(LATENTS, 8, 4, bias=False), nn.BatchNorm2d(8), nn.ReLU(True)),
        *(nn.ConvTranspose2d(8, 3, 4, 2, 1, bias=False), nn.Tanh()),
    )
    discriminator = nn.Sequential(
        *(nn.Conv2d(3, 8, 4, 2, 1, bias=False), nn.BatchNorm2d(8), nn.LeakyReLU(0.2, True)),
        *(nn.Conv2d(8, 1, 4, bias=False), nn.Sigmoid(), nn.Flatten(0)),
    )
    return generator, discriminator


def judged(discriminator, images, label):
    return nn.functional.binary_cross_entropy(discriminator(images), torch.full((len(images),), label))


def noise(count):
    return torch.randn(count, LATENTS, 1, 1)


class WithOptimize(ts.steps.Train):
    def __init__(self, g_optimizer, d_optimizer):
        super().__init__()
        self.g, self.d = ts.Optimize(g_optimizer), ts.Optimize(d_optimizer)

    def forward(self, networks, real, _):
        generator, discriminator = networks
        on_real = judged(discriminator, real, 1.0)
        on_real.backward()
        fake = generator(noise(len(real)))
        on_fake = judged(discriminator, fake.detach(), 0.0)
        self.d.update(on_fake)
        g_loss = judged(discriminator, fake, 1.0)
        self.g.update(g_loss)
        return {"d_loss": on_real + on_fake, "g_loss": g_loss}


class WithOptimizers(ts.steps.Train):
    """The body of the plain loop, left as it is."""

    def __init__(self, g_optimizer, d_optimizer):
        super().__init__()
        self.g_optimizer, self.d_optimizer = g_optimizer, d_optimizer

    def forward(self, networks, real, _):
        generator, discriminator = networks
        discriminator.zero_grad()
        on_real = judged(discriminator, real, 1.0)
        on_real.backward()
        fake = generator(noise(len(real)))
        on_fake = judged(discriminator, fake.detach(), 0.0)
        on_fake.backward()
        self.d_optimizer.step()
        generator.zero_grad()
        g_loss = judged(discriminator, fake, 1.0)
        g_loss.backward()
        self.g_optimizer.step()
        return {"d_loss": on_real + on_fake, "g_loss": g_loss}


def build(steps_by_hand):
    prepare = [transforms.Resize(8), transforms.CenterCrop(8), transforms.ToTensor(), transforms.Normalize(0.5, 0.5)]
    pictures = ImageFolder(picture_folder("train", 14), transforms.Compose(prepare))
    data = DataLoader(pictures, batch_size=4, shuffle=True, num_workers=2)
    generator, discriminator = networks()
    g_optimizer = torch.optim.Adam(generator.parameters(), lr=2e-4, betas=(0.5, 0.999))
    d_optimizer = torch.optim.Adam(discriminator.parameters(), lr=2e-4, betas=(0.5, 0.999))

    def plain(ranks):
        for _ in range(EPOCHS):
            d_losses, g_losses = [], []
            for real, _ in ranks.share(data):
                discriminator.zero_grad()
                on_real = judged(discriminator, real, 1.0)
                on_real.backward()
                fake = generator(noise(len(real)))
                on_fake = judged(discriminator, fake.detach(), 0.0)
                on_fake.backward()
                ranks.average(d_optimizer, len(real))
                d_optimizer.step()
                generator.zero_grad()
                g_loss = judged(discriminator, fake, 1.0)
                g_loss.backward()
                ranks.average(g_optimizer, len(real))
                g_optimizer.step()
                d_losses.append(((on_real + on_fake).item(), len(real)))
                g_losses.append((g_loss.item(), len(real)))
            yield {"d_loss": ranks.mean(d_losses), "g_loss": ranks.mean(g_losses)}

    def pipe(iterate):
        step = (WithOptimizers if steps_by_hand else WithOptimize)(g_optimizer, d_optimizer)
        means = {name: ts.Select(name) | ts.Mean() for name in ("d_loss", "g_loss")}
        return step | iterate((generator, discriminator), data) | means | ts.Epoch(EPOCHS)

    def state():
        return {"generator": generator, "discriminator": discriminator, "optimizers": [g_optimizer, d_optimizer]}

    return Program(plain, pipe, state, labels_of)

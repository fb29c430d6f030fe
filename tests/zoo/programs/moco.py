"""Momentum contrast: a query encoder learns against a queue of keys from a slowly moving copy of itself."""

import copy
import random

import torch
from torch import nn
from torch.nn.functional import normalize
from torch.utils.data import DataLoader, Dataset

import torchsteps as ts
from tests.zoo.program import Program
from tests.zoo.programs.common import train


class TwoCrops(Dataset):
    def __init__(self, images):
        self.images = images

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.augment(self.images[index]), self.augment(self.images[index]), index

    def augment(self, image):
        top, left = random.randrange(3), random.randrange(3)
        crop = image[:, top : top + 6, left : left + 6]
        return crop.flip(-1) if torch.rand(()) < 0.5 else crop


class MoCo(nn.Module):
    def __init__(self, dim=8, size=32, momentum=0.9, temperature=0.2):
        super().__init__()
        self.momentum, self.temperature = momentum, temperature
        self.encoder_q = nn.Sequential(
            nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, dim)
        )
        self.encoder_k = copy.deepcopy(self.encoder_q).requires_grad_(False)
        self.queue = normalize(torch.randn(dim, size), dim=0)
        self.pointer = 0

    def forward(self, query_images, key_images):
        queries = normalize(self.encoder_q(query_images))
        with torch.no_grad():
            for query, key in zip(self.encoder_q.parameters(), self.encoder_k.parameters(), strict=True):
                key.data = key.data * self.momentum + query.data * (1 - self.momentum)
            order = torch.randperm(len(key_images))
            keys = normalize(self.encoder_k(key_images[order]))[order.argsort()]
        positive = (queries * keys).sum(dim=1, keepdim=True)
        logits = torch.cat([positive, queries @ self.queue.clone()], dim=1) / self.temperature
        self.queue[:, self.pointer : self.pointer + len(keys)] = keys.T
        self.pointer = (self.pointer + len(keys)) % self.queue.shape[1]
        return logits


class Learn(ts.steps.Train):
    def forward(self, model, query_images, key_images, _):
        logits = model(query_images, key_images)
        return self.criterion(logits, torch.zeros(len(logits), dtype=torch.long))


def build():
    loader = DataLoader(TwoCrops(torch.rand(24, 1, 8, 8)), batch_size=4, shuffle=True, drop_last=True)
    model = MoCo()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9, weight_decay=1e-4)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3)

    criterion = nn.CrossEntropyLoss()

    def forward(model, batch):
        logits = model(*batch[:2])
        return criterion(logits, torch.zeros(len(logits), dtype=torch.long)), len(logits)

    def plain(ranks):
        for _ in range(3):
            yield {"loss": train(ranks, model, loader, optimizer, forward)}
            cosine.step()

    def pipe(iterate):
        return Learn(criterion) | ts.Optimize(optimizer) | iterate(model, loader) | ts.Epoch(3) | ts.Schedule(cosine)

    def state():
        return {"model": model, "optimizer": optimizer, "queue": model.queue, "pointer": model.pointer}

    return Program(plain, pipe, state, lambda batch: batch[2].tolist())

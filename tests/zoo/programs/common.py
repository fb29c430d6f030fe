"""The usual epoch of a plain loop, and the steps that go with it.

A ``forward`` takes the model and a batch. It gives the mean loss, and how many samples or tokens that is the mean of.
"""

import torch
from torch import nn

import torchsteps as ts


def cross_entropy(model, batch):
    inputs, labels = batch
    return nn.functional.cross_entropy(model(inputs), labels), len(labels)


def train(ranks, model, data, optimizer, forward=cross_entropy, after_update=None, clip_norm=None):
    """One epoch, and its mean loss."""
    model.train()
    losses = []
    for batch in ranks.share(data):
        optimizer.zero_grad()
        loss, count = forward(model, batch)
        loss.backward()
        ranks.average(optimizer, count)
        if clip_norm:
            nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
        optimizer.step()
        if after_update:
            after_update()
        losses.append((loss.item(), count))
    return ranks.mean(losses)


@torch.no_grad()
def evaluate(ranks, model, data, forward=cross_entropy):
    model.eval()
    return ranks.mean([forward(model, batch) for batch in ranks.share(data)])


class Learn(ts.steps.Train):
    def __init__(self, forward=cross_entropy):
        super().__init__(forward)

    def forward(self, model, batch):
        return self.criterion(model, batch)[0]


class Validate(ts.steps.Eval):
    def __init__(self, forward=cross_entropy):
        super().__init__(forward)

    forward = Learn.forward


def network():
    """With BatchNorm and dropout. A bias before BatchNorm would get only rounding errors, which Adam magnifies."""
    return nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 3))


def labels_of(batch):
    return batch[1].tolist()

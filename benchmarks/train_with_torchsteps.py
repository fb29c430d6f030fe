"""Training with torchsteps. Each function trains a model on a task, and returns the last epoch's metrics."""

from contextlib import redirect_stdout

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
from torchmetrics.classification import MulticlassAccuracy

import torchsteps as ts

from .tasks import CLASSES, SEED


class Learn(ts.steps.Train):
    def forward(self, module, batch):
        inputs, labels = batch
        logits = module(inputs)
        return self.criterion(logits, labels), logits, labels


def pipe(model, task, *, batches=False, fused=None, screen=None, device="cpu"):
    """With no options, this has the hand loop's DataLoader and optimizer. The bar goes to ``screen``."""
    data = ts.Batches(task.dataset, batch_size=task.batch_size, shuffle=True) if batches else task.loader()
    run = _build(model, task, data, fused, device)
    if screen is None:
        return run.run(verbose=False).last
    with redirect_stdout(screen):
        return run.run().last


def pipe_with_sampler(model, task):
    loader = DataLoader(task.dataset, task.batch_size, sampler=DistributedSampler(task.dataset))
    return _build(model, task, loader, None).run(verbose=False).last


def trainer(model, task, *, screen):
    """Nothing is set for speed, so the bar is on."""
    with redirect_stdout(screen):
        coach = ts.Trainer(torch_device="cpu", config=ts.TrainConfig(epochs=task.epochs, seed=SEED))
        return {"loss": coach.train(model, nn.CrossEntropyLoss(), task.dataset, task.batch_size).last["train/loss"]}


def metrics():
    return {
        "loss": ts.Select(0) | ts.Mean(),
        "accuracy": ts.Select(1, 2) | MulticlassAccuracy(CLASSES, average="micro"),
    }


def _build(model, task, data, fused, device="cpu"):
    return (
        Learn(nn.CrossEntropyLoss(), device=device)
        | ts.Optimize(torch.optim.Adam(model.parameters(), fused=fused))
        | ts.Iteration(model, data)
        | metrics()
        | ts.Epoch(task.epochs)
    )

"""The training script that kill_stress.py signals."""

import dataclasses
import hashlib
import os
import random
import signal
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

import torchsteps as ts

STEPS = {1: 32, 2: 16}  # by the number of ranks


class Learn(ts.steps.Train):
    def forward(self, module, batch):
        images, labels = batch
        logits = module(images + torch.randn_like(images) / 10)
        return nn.functional.cross_entropy(logits, labels), logits, labels


class Check(ts.steps.Eval):
    forward = Learn.forward


class Noisy(TensorDataset):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image * random.uniform(0.9, 1.1) + torch.randn_like(image) / 20 + np.random.rand() / 20, label


def build(folder, note):
    ts.seed(0)
    images, labels = load_digits(return_X_y=True)
    images, labels = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    model = nn.Sequential(nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))
    optimize = ts.Optimize(
        torch.optim.Adam(model.parameters()),
        accumulate=3,
        clip_norm=1.0,
        scheduler=lambda optimizer, total: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=total),
    )
    metrics = {"loss": ts.Select(0) | ts.Mean(), "accuracy": ts.Select(1, 2) | MulticlassAccuracy(10)}
    seen = Noisy(images[:364], labels[:364])  # uneven on two ranks
    learn = DataLoader(seen, 16, shuffle=True, num_workers=2, persistent_workers=True)
    valid = Check() | ts.Iteration(model, DataLoader(TensorDataset(images[-80:], labels[-80:]), 32)) | metrics
    during = {"check": ts.Every(5, valid), "recent": ts.Select(0) | ts.Mean(2)}
    count = lambda output: note("step", ts.Op().context.step)  # noqa: E731
    train = Learn() | optimize | ts.Iteration(model, learn) | ts.EMA(model, 0.9) | count | (metrics | during)
    logs = ts.writers.CSV(folder / "log.csv") | ts.writers.JSONL(folder / "log.jsonl")
    run = {"train": train, "valid": valid} | ts.Epoch(4) | ts.EarlyStop("valid/loss", 9, restore=True) | logs
    return run | ts.Checkpoint(folder, every=2, best="valid/loss"), model


def main(folder, notes):
    def note(name, value):
        draft = notes / f"draft-{rank}"
        draft.write_text(str(value))
        draft.replace(notes / f"{name}-{rank}")

    rank = int(os.environ.get("RANK", 0))
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A rank that torchrun has forked has torchrun's handler.
    torch.set_num_threads(1)
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", "This run is already finished|This DataLoader will create")
    run, model = build(folder, note)
    note("pid", os.getpid())
    try:
        report = run.run(verbose=False)
    except SystemExit as stop:
        note("status", stop.code)
        raise
    except Exception as error:
        says_why = "has died or was killed" in "".join([str(error), *getattr(error, "__notes__", ())])
        note("status", "peer" if says_why else repr(error))
        raise
    outcome = [tensor.tolist() for tensor in model.state_dict().values()]
    if rank == 0:
        progress = {stage: dataclasses.asdict(counts) for stage, counts in report.progress.items()}
        outcome += report.history, dict(report.state_loss_map), progress
    note("result", hashlib.sha256(repr(outcome).encode()).hexdigest())
    note("status", 0)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

"""A user's script: ``script.py job folder [step at which it is killed]``. Each rank saves what it ends with."""

import os
import random
import signal
import sys
from pathlib import Path

import torch
from sklearn.datasets import load_iris
from torch import nn
from torch.utils.data import TensorDataset

import torchsteps as ts

DESCENTS = {"Adam": lambda: ts.descent.Adam(0.05), "SPSA": lambda: ts.descent.GradientFree("SPSA")}


def iris():
    features, labels = (torch.as_tensor(array) for array in load_iris(return_X_y=True))
    return TensorDataset((features - features.mean(0)) / features.std(0), labels)


def errors(outputs, targets):
    return (outputs.argmax(dim=1) != targets).double().mean()


def train(name, loss_fn, batch_size, **settings):
    torch.manual_seed(0)
    model = nn.Linear(4, 3).double()
    descent = DESCENTS[name]() if name in DESCENTS else ts.descent.GradientFree(name)
    trainer = ts.Trainer(descent, "cpu", config=ts.TrainConfig(verbose=False, **settings))
    found = torch.get_rng_state(), random.getstate()
    report = trainer.train(model, loss_fn, iris(), batch_size)
    trainer.test(model, loss_fn, iris())
    assert torch.equal(torch.get_rng_state(), found[0]) and random.getstate() == found[1]
    return {"weights": model.state_dict(), "losses": list(report.state_loss_map.values()), "seed": report.seed}


def zero_one(folder=None, kill_at=None):
    def kill(record):
        if record.step == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    return train("CMA", errors, 64, epochs=12, folder=folder, callbacks=[ts.Callback(kill, "batch_end")])


def on_ranks(batch_size, folder=None):
    """With batches of 37 on two ranks, the last of an epoch has two samples, and rank 1 has none."""
    settings = {name: {"folder": folder / name, "trackers": ["csv"]} if folder else {} for name in (*DESCENTS, "CMA")}
    return {name: train(name, nn.CrossEntropyLoss(), batch_size, epochs=2, **settings[name]) for name in settings}


if __name__ == "__main__":
    torch.set_num_threads(1)
    job, folder = sys.argv[1], Path(sys.argv[2])
    result = on_ranks(37, folder) if job == "ranks" else zero_one(folder / "run", *map(int, sys.argv[3:]))
    torch.save(result, folder / f"result-{os.environ.get('RANK', 0)}.pt")

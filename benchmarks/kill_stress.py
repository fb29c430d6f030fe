"""Send SIGKILL to a training process at random moments, and check that nothing is ever lost.

After each kill, every checkpoint in the folder must be sound and the newest no older than before. Each run that
gets to its end must have the weights, history and progress of a run that was never killed.
"""

import argparse
import dataclasses
import hashlib
import multiprocessing
import random
import tempfile
import time
import warnings
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

import torchsteps as ts
from torchsteps.base.ranks import Ranks
from torchsteps.storage import store


class Learn(ts.steps.Train):
    def forward(self, module, batch):
        images, labels = batch
        logits = module(images + torch.randn_like(images) / 10)
        return nn.functional.cross_entropy(logits, labels), logits, labels


class Check(ts.steps.Eval):
    forward = Learn.forward


def train(folder, results):
    warnings.filterwarnings("ignore", "This run is already finished")
    ts.seed(0)
    images, labels = load_digits(return_X_y=True)
    images, labels = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    model = nn.Sequential(nn.Linear(64, 512), nn.BatchNorm1d(512), nn.ReLU(), nn.Dropout(0.2), nn.Linear(512, 10))
    optimize = ts.Optimize(
        torch.optim.Adam(model.parameters()),
        accumulate=3,
        scheduler=lambda optimizer, total: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=total),
    )
    metrics = {"loss": ts.Select(0) | ts.Mean(), "accuracy": ts.Select(1, 2) | MulticlassAccuracy(10)}
    learn = DataLoader(TensorDataset(images[:1500], labels[:1500]), 64, shuffle=True)
    check = DataLoader(TensorDataset(images[1500:], labels[1500:]), 64)
    stages = {
        "train": Learn() | optimize | ts.Iteration(model, learn) | metrics,
        "valid": Check() | ts.Iteration(model, check) | metrics,
    }
    report = (stages | ts.Epoch(5) | ts.Checkpoint(folder, every=1, best="valid/loss")).run(verbose=False)
    weights = [tensor.tolist() for tensor in model.state_dict().values()]
    progress = {stage: dataclasses.asdict(counts) for stage, counts in report.progress.items()}
    outcome = weights, report.history, dict(report.state_loss_map), progress
    results.send(hashlib.sha256(repr(outcome).encode()).hexdigest())


def attempt(folder, seconds):
    """Run in a new process. Returns the result, or None if the process was killed first."""
    # A fork, as importing torch anew would take far longer than the run.
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=train, args=(folder, sender))
    process.start()
    process.join(seconds)
    if process.exitcode is None:
        process.kill()
        process.join()
        return None
    if process.exitcode:
        raise SystemExit(f"The run failed in {folder}.")
    return receiver.recv()


def newest_step(folder):
    saved = [store.Saved.open(path) for path in store.checkpoints(folder)]
    for checkpoint in saved:
        checkpoint.verify(Ranks())
    return saved[0].manifest["step"] if saved else -1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.optim.Adam([torch.zeros(1)])  # The first optimizer imports much of torch.
    choose, kills, mid_write, runs = random.Random(arguments.seed), 0, 0, 0
    with tempfile.TemporaryDirectory() as temporary:
        start = time.monotonic()
        expected = attempt(Path(temporary, "unbroken"), None)
        duration = time.monotonic() - start
        while kills < arguments.kills:
            runs += 1
            folder, step, result = Path(temporary, str(runs)), -1, None
            while result is None:
                result = attempt(folder, choose.uniform(0, duration / 3) if kills < arguments.kills else None)
                if result is None:
                    kills += 1
                    mid_write += any(folder.glob(".partial-checkpoint-*"))
                    step, before = newest_step(folder), step
                    if step < before:
                        raise SystemExit(f"A checkpoint was lost: step {before} was saved, and now step {step} is.")
            if result != expected:
                raise SystemExit(f"Run {runs} ended on other numbers than the unbroken run.")
    print(f"{kills} kills, {mid_write} of them mid-write, in {runs} runs: no checkpoint lost, all results identical")


if __name__ == "__main__":
    main()

"""What ``Recover`` costs a healthy run: python -m benchmarks.recover_cost"""

import statistics
from functools import partial

import torch
from torch import nn

import torchsteps as ts

from . import tasks
from .settings import Settings
from .timing import race, ratios, timed
from .train_with_torchsteps import Learn, metrics


def train(task, is_quick, *ops):
    model = task.model()
    data = ts.Batches(task.dataset, batch_size=task.batch_size, shuffle=True) if is_quick else task.loader()
    optimize = ts.Optimize(torch.optim.Adam(model.parameters(), fused=is_quick))
    run = ts.pipe(Learn(nn.CrossEntropyLoss()), optimize, ts.Iteration(model, data), metrics(), ts.Epoch(1), *ops)
    took, report = timed(run.run, task.epochs, False)
    assert not report.recoveries
    return took


if __name__ == "__main__":
    torch.set_num_threads(1)
    for task in (tasks.mnist_cnn(False), tasks.mnist_mlp(False), tasks.digits_mlp(False)):
        for is_quick in (False, True):
            plain = partial(train, task, is_quick)
            variants = {"plain": plain, "control": plain, "Recover": partial(plain, ts.Recover(spike=10))}
            rounds = race(variants, Settings(rounds=31), seconds=0)
            print(f"{task}{', Batches and fused Adam' * is_quick}")
            for name in ("control", "Recover"):
                low, middle, high = statistics.quantiles(ratios(rounds, name, "plain"))
                print(f"  {name:8} {middle:.3f} ({low:.3f} to {high:.3f})")

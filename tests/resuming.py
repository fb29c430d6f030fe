"""Small experiments that can be built again and again, and a way to stop them anywhere."""

import dataclasses
import random
import warnings

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import torchsteps as ts
from torchsteps.engine.pieces.slot import role


class Learn(ts.steps.Train):
    def forward(self, module, batch):
        inputs, labels = batch
        logits = module(inputs)
        return nn.functional.cross_entropy(logits, labels), logits, labels


class Check(ts.steps.Eval):
    forward = Learn.forward


@role(only_observes=True)  # It stands for a signal, so a resume must not bring its count back.
class StopAt(ts.Op):
    """Stops at the nth batch boundary of this run(), and counts them all in ``seen``."""

    def __init__(self, n, seen=None):
        super().__init__()
        self.n, self.seen = n, [] if seen is None else seen

    def between_batches(self):
        self.seen.append(self.context.stage)
        if self.n is not None and len(self.seen) == self.n + 1:
            self.context.stop("test")


def tensors(n, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(n, 4, generator=generator), torch.randint(3, (n,), generator=generator)


class Noisy(Dataset):
    """Augments with all three global generators, and counts what it loads."""

    def __init__(self, n):
        self.inputs, self.labels = tensors(n)
        self.loaded = 0

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        self.loaded += 1
        return self.inputs[index] + torch.randn(4) / 10 + random.random() / 10 + np.random.rand() / 10, self.labels[
            index
        ]


def network(width=8):
    return nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.3), nn.Linear(width, 3))


def loader(n=22, batch_size=4, **options):
    return DataLoader(TensorDataset(*tensors(n)), batch_size, shuffle=True, **options)


def metrics():
    from torchmetrics.classification import MulticlassAccuracy  # It takes seconds, and most jobs have no metric.

    return {"loss": ts.Select(0) | ts.Mean(), "accuracy": ts.Select(1, 2) | MulticlassAccuracy(3, average="micro")}


def simple(data=loader, epochs=2, width=8, lr=0.01, **options):
    """A classifier with dropout. Returns its pipe and its module."""
    ts.seed(0)
    model = network(width)
    optimize = ts.Optimize(torch.optim.Adam(model.parameters(), lr))
    return Learn() | optimize | ts.Iteration(model, data(), **options) | ts.Epoch(epochs), model


def outcome(report, module):
    """All that a resumed run must share with the unbroken one."""
    modules = module if isinstance(module, tuple) else (module,)
    return {
        "weights": [{name: value.tolist() for name, value in item.state_dict().items()} for item in modules],
        "history": report.history,
        "steps": report.steps,
        "losses": dict(report.state_loss_map),
        "progress": {stage: dataclasses.asdict(progress) for stage, progress in report.progress.items()},
        "stop_reason": report.stop_reason,
    }


def unbroken(build):
    """The outcome of a run that never stops, and the number of its batch boundaries."""
    run, module = build()
    seen = []
    return outcome((run | StopAt(None, seen)).run(verbose=False), module), len(seen)


def with_stops(build, folder, stops, **options):
    """Build the experiment anew for each stop, as a restarted script would, and then let it end."""
    for number, stop in enumerate([*stops, None]):
        run, module = build()
        if number:
            ts.seed(1000 + number)  # A resume must not lean on the script's own seed.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*began with the seed")
            report = (run | StopAt(stop) | ts.Checkpoint(folder, **options)).run(verbose=False)
        if report.stop_reason != "test":
            break
    return outcome(report, module)


def assert_exact_at_every_stop(build, tmp_path, step=1):
    expected, boundaries = unbroken(build)
    assert boundaries > 4
    for stop in range(1, boundaries, step):
        assert with_stops(build, tmp_path / str(stop), [stop]) == expected, f"stopped at boundary {stop}"

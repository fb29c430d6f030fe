"""Small models, data and steps that many tests share."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchsteps as ts
from tests.devices.chosen import DEVICE


class Learn(ts.steps.Train):
    def forward(self, module, batch):
        inputs, labels = batch
        logits = module(inputs)
        return self.criterion(logits, labels), logits, labels


class Check(ts.steps.Eval):
    forward = Learn.forward


class Echo(ts.steps.Eval):
    """Emits the batch."""

    def forward(self, module, batch):
        return batch


def train_step(function, **options):
    """A training step whose forward is ``function(module, batch)``."""

    class Custom(ts.steps.Train):
        def forward(self, module, batch):
            return function(module, batch)

    return Custom(**options)


def eval_step(function, **options):
    class Custom(ts.steps.Eval):
        def forward(self, module, batch):
            return function(module, batch)

    return Custom(**options)


def over(data, **options):
    """An iteration that emits the batches of ``data``."""
    return Echo() | ts.Iteration(None, data, **options)


def classifier():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 3))


def dataset(samples=22, seed=1):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(samples, 4, generator=generator)
    return TensorDataset(inputs.to(DEVICE), torch.randint(3, (samples,), generator=generator).to(DEVICE))


def loader(samples=22, batch_size=4, **options):
    return DataLoader(dataset(samples), batch_size=batch_size, **options)


class Kit:
    """A seeded classifier with its optimizer and data: six batches, the last of them short."""

    def __init__(self, make_model=classifier, make_optimizer=None, data=None):
        ts.seed(0)
        self.model = make_model().to(DEVICE)
        self.optimizer = (make_optimizer or (lambda p: torch.optim.Adam(p, lr=0.01)))(self.model.parameters())
        self.criterion = nn.CrossEntropyLoss()
        self.data = loader(shuffle=True) if data is None else data
        self.held_out = loader(9)

    def train(self, *, batches=None, **options):
        learn = Learn(self.criterion) | ts.Optimize(self.optimizer, **options)
        return learn | ts.Iteration(self.model, self.data, batches=batches)

    def valid(self):
        return Check(self.criterion) | ts.Iteration(self.model, self.held_out)

    def loss(self, batch):
        return self.criterion(self.model(batch[0]), batch[1])


def linear():
    return nn.Linear(4, 3)


def quiet(pipe, **options):
    return pipe.run(verbose=DEVICE.type != "cpu", **options)  # The display has more to do on a device.


def weights(*modules):
    return [tensor.clone() for module in modules for tensor in module.state_dict().values()]


def assert_same(actual, expected):
    """Bit for bit."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class StopAt(ts.Op):
    """Stops the run at the given batch boundaries, counted over all runs."""

    def __init__(self, *boundaries):
        super().__init__()
        self.boundaries, self.seen = boundaries, 0

    def between_batches(self):
        self.seen += 1
        if self.seen in self.boundaries:
            self.context.stop("asked to")

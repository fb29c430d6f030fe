"""Differentially private SGD with Opacus. Nothing in the pipe refers to the engine, which counts the budget."""

import torch
from opacus import PrivacyEngine
from opacus.utils.batch_memory_manager import wrap_data_loader
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchsteps as ts


class Learn(ts.steps.Train):
    def forward(self, model, inputs, labels):
        return self.criterion(model(inputs), labels)


def build(batch_size=8, physical_batch_size=None):
    ts.seed(0)
    loader = DataLoader(TensorDataset(torch.randn(48, 4), torch.randint(3, (48,))), batch_size)
    model = nn.Sequential(nn.Linear(4, 8), nn.GroupNorm(2, 8), nn.ReLU(), nn.Linear(8, 3))
    engine = PrivacyEngine(accountant="rdp")
    model, optimizer, loader = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
        data_loader=loader,
        noise_multiplier=1.1,
        max_grad_norm=1.0,
        poisson_sampling=True,
    )
    if physical_batch_size:  # as BatchMemoryManager does
        loader = wrap_data_loader(data_loader=loader, max_batch_size=physical_batch_size, optimizer=optimizer)

    def state():
        budget = {"epsilon": engine.get_epsilon(delta=1e-3), "history": engine.accountant.history}
        return {"model": model, "optimizer": optimizer, "budget": budget}

    return Learn(nn.CrossEntropyLoss()) | ts.Optimize(optimizer) | ts.Iteration(model, loader) | ts.Epoch(3), state

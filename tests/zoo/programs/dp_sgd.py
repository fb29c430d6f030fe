"""Differentially private SGD with Opacus. Its batches are drawn by Poisson sampling, so some may be empty."""

import os
from datetime import timedelta

import torch
from opacus import PrivacyEngine
from opacus.distributed import DifferentiallyPrivateDistributedDataParallel
from opacus.utils.batch_memory_manager import wrap_data_loader
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchsteps as ts
from tests.zoo.program import Program
from tests.zoo.programs.common import Learn, cross_entropy


def build(batch_size=8, physical_batch_size=None, reports_budget=False):
    """Unless it reports the budget, nothing in the pipe refers to the engine, which counts that."""
    loader = DataLoader(TensorDataset(torch.randn(48, 4), torch.randint(3, (48,))), batch_size)
    model = nn.Sequential(nn.Linear(4, 8), nn.GroupNorm(2, 8), nn.ReLU(), nn.Linear(8, 3))
    if "RANK" in os.environ:  # Opacus then shares out the samples and adds up the clipped gradients itself.
        if not torch.distributed.is_initialized():
            torch.distributed.init_process_group("gloo", timeout=timedelta(seconds=10 if physical_batch_size else 100))
        model = DifferentiallyPrivateDistributedDataParallel(model)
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

    def budget(record=None):
        return {"epsilon": engine.get_epsilon(delta=1e-3)}

    def plain(ranks):
        for _ in range(3):
            losses = []
            for batch in ranks.share(loader, in_step=False):
                optimizer.zero_grad()
                loss, count = cross_entropy(model, batch)
                loss.backward()
                optimizer.step()
                losses.append((loss.item(), count))
            yield {"loss": ranks.mean(losses)}
            if reports_budget:
                yield budget()

    def pipe(iterate):
        run = Learn() | ts.Optimize(optimizer) | iterate(model, loader) | ts.Epoch(3)
        return run | budget if reports_budget else run

    def state():
        return {"model": model, "optimizer": optimizer, "budget": engine.accountant.history}

    return Program(plain, pipe, state, samples=None)

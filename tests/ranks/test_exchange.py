"""Gradients go in one message if they are few, and through DDP if not. Both give the numbers of one process."""

import pytest
import torch
from torch import nn

import torchsteps as ts
from tests.common import quiet, train_step, weights
from tests.forking import on_ranks


def train(width, batch_size, accumulate):
    ts.seed(0)
    model = nn.ModuleDict({name: nn.Linear(4, width).double() for name in ("always", "seldom", "never")})
    data = torch.randn(22, 4, dtype=torch.float64), torch.arange(22) % 8 == 0

    def forward(module, batch):
        inputs, is_rare = batch
        rare = module["seldom"](inputs[is_rare]).square().mean(1).sum() if is_rare.any() else 0
        return (module["always"](inputs).square().mean(1).sum() + rare) / len(inputs)

    optimize = ts.Optimize(torch.optim.AdamW(model.parameters(), 0.01), accumulate=accumulate)
    report = quiet(train_step(forward) | optimize | ts.Iteration(model, ts.Batches(*data, batch_size=batch_size)))
    return weights(model), report.last


def all_cases(batch_size):
    return [train(width, batch_size, accumulate) for width in (3, 4_000, 20_000) for accumulate in (1, 2)]


@pytest.mark.slow
def test_small_and_large_models_with_unused_parameters_and_an_idle_rank():
    for found in on_ranks(2, all_cases, 2):
        torch.testing.assert_close(found, all_cases(4))

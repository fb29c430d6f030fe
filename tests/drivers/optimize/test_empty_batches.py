"""An empty batch is learned from as in the plain loop."""

import pytest
import torch
from torch import nn

import torchsteps as ts
from tests.common import assert_same, quiet, train_step, weights
from tests.forking import on_ranks

pytestmark = pytest.mark.filterwarnings("error")


def with_empty_batches(accumulate, by_hand=False, sizes=(2, 0, 0, 0, 0, 3), **options):
    ts.seed(0)
    model, data = nn.Linear(2, 1), [torch.randn(size, 2) for size in sizes]
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    if not by_hand:
        step = train_step(lambda module, batch: module(batch).mean()) | ts.Optimize(optimizer, accumulate=accumulate)
        report = quiet(step | ts.Iteration(model, data, **options))
        return weights(model), len(report.state_loss_map), report.last["loss"]
    total = 0
    for start in range(0, len(data), accumulate):
        loss = model(batch := torch.cat(data[start : start + accumulate])).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total += loss.item() * len(batch) if len(batch) else 0
    return weights(model), len(data) // accumulate, total / sum(sizes)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_an_empty_batch_makes_the_plain_loops_update(accumulate):
    torch.testing.assert_close(with_empty_batches(accumulate), with_empty_batches(accumulate, by_hand=True))
    assert_same(with_empty_batches(1)[0], with_empty_batches(1, by_hand=True)[0])


def test_a_weight_of_zero_still_leaves_a_batch_out():
    assert with_empty_batches(1, weight=len)[1] == 2


@pytest.mark.slow
def test_empty_batches_on_two_ranks_are_as_in_one_process():
    for outcome in on_ranks(2, with_empty_batches, 1):
        torch.testing.assert_close(outcome, with_empty_batches(2, by_hand=True))

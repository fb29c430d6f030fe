"""The short way to Adam's step gives the bits of torch's own."""

import random

import pytest
import torch

from tests.common import assert_same
from torchsteps.drivers.optimize import stepping


@pytest.mark.parametrize("seed", range(20))
def test_random_options(seed):
    def train(step):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        tensors = [torch.randn(rng.choice([(), (5,), (33, 7)])).t().requires_grad_() for _ in range(4)]
        options = {"betas": (rng.random(), rng.random()), "weight_decay": rng.choice([0, 0.1]), "fused": seed % 3 == 0}
        kind = rng.choice([torch.optim.Adam, torch.optim.AdamW])
        optimizer = kind([{"params": tensors[:3]}, {"params": tensors[3:], "lr": 0.5}], eps=rng.random(), **options)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        for number in range(30):
            for tensor in tensors:
                tensor.grad = None if number and rng.random() < 0.1 else torch.randn_like(tensor)
            step(optimizer, number)
            scheduler.step()
        return tensors, optimizer.state_dict()["state"]

    def short(optimizer, number):
        assert stepping.adam(optimizer) if number else stepping.step(optimizer) is None

    assert_same(train(short), train(lambda optimizer, number: optimizer.step()))


def test_this_torch_is_trusted():
    assert stepping._is_torchs_own()

"""tests/programs has more stops, and BatchMemoryManager."""

import torch
from opacus import PrivacyEngine
from torch import nn

import torchsteps as ts
from tests import resuming
from tests.ecosystem.harness import Classify, check, cross_entropy, train


def test_private_training_with_empty_batches(tmp_path):
    sizes = []

    def forward(model, batch):
        sizes.append(len(batch[1]))
        return cross_entropy(model, batch)

    def script():
        model, engine = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)), PrivacyEngine(accountant="rdp")
        model, optimizer, data = engine.make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
            data_loader=resuming.loader(8, batch_size=1),
            noise_multiplier=1.1,
            max_grad_norm=1.0,
        )

        def budget(record):
            return {"epsilon": engine.get_epsilon(delta=1e-3)}

        def plain():
            for _ in range(2):
                yield {"loss": train(model, data, optimizer, forward), **budget(None)}

        return Classify() | ts.Optimize(optimizer) | ts.Iteration(model, data) | ts.Epoch(2) | budget, model, plain

    check(script, tmp_path)
    assert {0, 1, 2} <= set(sizes)

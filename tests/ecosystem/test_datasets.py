import datasets
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import torchsteps as ts
from tests import resuming
from tests.ecosystem.harness import check, train


def forward(model, batch):
    return nn.functional.cross_entropy(model(batch["features"]), batch["label"]), len(batch["label"])


class Learn(ts.steps.Train):
    def forward(self, module, batch):
        return forward(module, batch)[0]


def table():
    features, labels = resuming.tensors(14)
    names = [f"row {i}" for i in range(14)]
    return datasets.Dataset.from_dict({"name": names, "features": features.tolist(), "label": labels.tolist()})


def jitter(rows):
    features = torch.tensor(rows["features"])
    return {**rows, "features": features + torch.randn_like(features) / 10}


@pytest.mark.parametrize("kind", ["with_format", "with_transform", "stream"])
def test_a_dataset_in_a_loader(tmp_path, kind):
    def script():
        if kind == "stream":
            dataset = table().to_iterable_dataset(num_shards=2).shuffle(seed=0, buffer_size=5).with_format("torch")
        else:
            dataset = table().with_format("torch") if kind == "with_format" else table().with_transform(jitter)
        model, data = resuming.network(), DataLoader(dataset, batch_size=4, shuffle=kind != "stream")
        optimizer = torch.optim.Adam(model.parameters(), lr=0.05)

        def plain():
            for epoch in range(2):
                if kind == "stream":
                    dataset.set_epoch(epoch)
                yield {"loss": train(model, data, optimizer, forward)}

        return Learn() | ts.Optimize(optimizer) | ts.Iteration(model, data) | ts.Epoch(2), model, plain

    check(script, tmp_path)

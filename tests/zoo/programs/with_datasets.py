"""A table of Hugging Face's datasets in a ``DataLoader``."""

import datasets
import torch
from torch import nn
from torch.utils.data import DataLoader

import torchsteps as ts
from tests import resuming
from tests.zoo.program import Program
from tests.zoo.programs.common import Learn, network, train


def forward(model, batch):
    return nn.functional.cross_entropy(model(batch["features"]), batch["label"]), len(batch["label"])


def jitter(rows):
    features = torch.tensor(rows["features"])
    return {**rows, "features": features + torch.randn_like(features) / 10}


def build(kind):
    features, labels = resuming.tensors(14)
    names = [f"row {i}" for i in range(14)]
    table = datasets.Dataset.from_dict({"name": names, "features": features.tolist(), "label": labels.tolist()})
    if kind == "stream":
        dataset = table.to_iterable_dataset(num_shards=2).shuffle(seed=0, buffer_size=5).with_format("torch")
    else:
        dataset = table.with_format("torch") if kind == "with_format" else table.with_transform(jitter)
    model, data = network(), DataLoader(dataset, batch_size=4, shuffle=kind != "stream")
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)

    def plain(ranks):
        for epoch in range(3):
            if kind == "stream":
                dataset.set_epoch(epoch)
            yield {"loss": train(ranks, model, data, optimizer, forward)}

    def pipe(iterate):
        return Learn(forward) | ts.Optimize(optimizer) | iterate(model, data) | ts.Epoch(3)

    return Program(plain, pipe, lambda: {"model": model, "optimizer": optimizer}, lambda batch: batch["name"])

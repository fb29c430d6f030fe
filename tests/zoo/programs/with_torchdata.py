"""torchdata's loaders, which keep their own place. The dataset augments with all three global generators."""

import torch
from torch.utils.data import BatchSampler, RandomSampler, default_collate
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

import torchsteps as ts
from tests import resuming
from tests.zoo.program import Program
from tests.zoo.programs.common import Learn, labels_of, network, train

SAMPLES = 22


def stateful(workers):
    return classify(StatefulDataLoader(resuming.Noisy(SAMPLES), batch_size=4, shuffle=True, num_workers=workers))


def of_nodes():
    dataset = resuming.Noisy(SAMPLES)

    def load(chosen):
        return default_collate([dataset[index] for index in chosen])

    indices = nodes.SamplerWrapper(BatchSampler(RandomSampler(dataset), batch_size=4, drop_last=False))
    return classify(nodes.Loader(nodes.Mapper(indices, load)))


def classify(data):
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)

    def plain(ranks):
        for _ in range(3):
            yield {"loss": train(ranks, model, data, optimizer)}

    def pipe(iterate):
        return Learn() | ts.Optimize(optimizer) | iterate(model, data) | ts.Epoch(3)

    return Program(plain, pipe, lambda: {"model": model, "optimizer": optimizer}, labels_of)

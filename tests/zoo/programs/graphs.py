"""Classifying graphs, and the nodes of one graph, with torch_geometric."""

import torch
from torch import nn
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader, DynamicBatchSampler
from torch_geometric.nn import GCNConv, global_mean_pool

import torchsteps as ts
from tests.zoo.program import Program
from tests.zoo.programs.common import Learn, Validate, evaluate, train


class GCN(nn.Module):
    def __init__(self, cached=False):
        super().__init__()
        self.first, self.second = GCNConv(4, 8, cached=cached), GCNConv(8, 3, cached=cached)

    def forward(self, x, edge_index):
        x = nn.functional.dropout(self.first(x, edge_index).relu(), training=self.training)
        return self.second(x, edge_index)


def graph(nodes, labels):
    return Data(x=torch.randn(nodes, 4), edge_index=torch.randint(nodes, (2, 2 * nodes)), y=torch.randint(3, (labels,)))


def of_graphs(model, data):
    logits = global_mean_pool(model(data.x, data.edge_index), data.batch)
    return nn.functional.cross_entropy(logits, data.y), data.num_graphs


def of_nodes(model, data):
    mask = data.train_mask if model.training else data.val_mask
    return nn.functional.cross_entropy(model(data.x, data.edge_index)[mask], data.y[mask]), int(mask.sum())


def whole_graphs(most_nodes=None, **sampler_options):
    model, graphs = GCN(), [graph(3 + i % 7, 1) for i in range(14)]
    if most_nodes:
        sampler = DynamicBatchSampler(graphs, most_nodes, shuffle=True, **sampler_options)
        data = DataLoader(graphs, batch_sampler=sampler)
    else:
        data = DataLoader(graphs, batch_size=4, shuffle=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)

    def plain(ranks):
        for _ in range(2):
            yield {"loss": train(ranks, model, data, optimizer, of_graphs)}

    def pipe(iterate):
        return Learn(of_graphs) | ts.Optimize(optimizer) | iterate(model, data) | ts.Epoch(2)

    def first_nodes(batch):
        # With num_steps, each pass takes some of the graphs at random.
        return [] if sampler_options else batch.x[batch.ptr[:-1]].tolist()

    return Program(plain, pipe, lambda: {"model": model, "optimizer": optimizer}, first_nodes)


def nodes():
    model, data = GCN(cached=True), graph(20, 20)
    data.train_mask = torch.arange(20) < 12
    data.val_mask = ~data.train_mask
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05, weight_decay=5e-4)

    def plain(ranks):
        for _ in range(8):
            yield {"train/loss": train(ranks, model, [data], optimizer, of_nodes)}
            yield {"valid/loss": evaluate(ranks, model, [data], of_nodes)}

    def pipe(iterate):
        stages = {
            "train": Learn(of_nodes) | ts.Optimize(optimizer) | iterate(model, [data]),
            "valid": Validate(of_nodes) | iterate(model, [data]),
        }
        return stages | ts.Epoch(8)

    return Program(plain, pipe, lambda: {"model": model, "optimizer": optimizer}, lambda batch: batch.y.tolist())

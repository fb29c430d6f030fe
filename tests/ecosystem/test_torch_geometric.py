import pytest
import torch
from torch import nn

try:
    from torch_geometric.data import Data
except AttributeError as error:
    if "torch.jit" not in str(error):
        raise
    pytest.skip("this torch_geometric needs torch.jit.script, which this torch no longer has", allow_module_level=True)
from torch_geometric.loader import DataLoader, DynamicBatchSampler
from torch_geometric.nn import GCNConv, global_mean_pool

import torchsteps as ts
from tests.common import over
from tests.ecosystem.harness import check, evaluate, train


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
    return nn.functional.cross_entropy(model(data.x, data.edge_index)[mask], data.y[mask]), 1


class Step(ts.steps.Step):
    def forward(self, module, batch):
        return self.criterion(module, batch)[0]


LOADERS = {
    "DataLoader": lambda graphs: DataLoader(graphs, batch_size=4, shuffle=True),
    "DynamicBatchSampler": lambda graphs: DataLoader(
        graphs, batch_sampler=DynamicBatchSampler(graphs, 20, shuffle=True)
    ),
    "num_steps": lambda graphs: DataLoader(
        graphs, batch_sampler=DynamicBatchSampler(graphs, 20, shuffle=True, num_steps=3)
    ),
}


@pytest.mark.parametrize("loader", LOADERS)
def test_graph_classification_counts_graphs(tmp_path, loader):
    def script():
        model, data = GCN(), LOADERS[loader]([graph(3 + i % 7, 1) for i in range(14)])
        optimizer = torch.optim.Adam(model.parameters(), lr=0.05)

        def plain():
            for _ in range(2):
                yield {"loss": train(model, data, optimizer, of_graphs)}

        stage = Step(of_graphs, gradient=True) | ts.Optimize(optimizer) | ts.Iteration(model, data)
        return stage | ts.Epoch(2), model, plain

    check(script, tmp_path)


def test_node_classification_on_the_whole_graph(tmp_path):
    def script():
        model, data = GCN(cached=True), graph(20, 20)
        data.train_mask = torch.arange(20) < 12
        data.val_mask = ~data.train_mask
        optimizer = torch.optim.Adam(model.parameters(), lr=0.05, weight_decay=5e-4)

        def plain():
            for _ in range(4):
                loss = train(model, [data], optimizer, of_nodes)
                yield {"train/loss": loss, "valid/loss": evaluate(model, [data], of_nodes)}

        stages = {
            "train": Step(of_nodes, gradient=True) | ts.Optimize(optimizer) | ts.Iteration(model, [data]),
            "valid": Step(of_nodes, gradient=False) | ts.Iteration(model, [data]),
        }
        return stages | ts.Epoch(4), model, plain

    check(script, tmp_path)


def test_stacked_graphs_and_events_are_counted():
    from torch_geometric.data import Data, TemporalData
    from torch_geometric.loader import DenseDataLoader, TemporalDataLoader

    graphs = [Data(x=torch.zeros(5, 4), adj=torch.zeros(5, 5), y=torch.zeros(1)) for _ in range(9)]
    events = TemporalData(src=torch.arange(9), dst=torch.arange(9) + 3, t=torch.arange(9), msg=torch.zeros(9, 4))
    for loader in (DenseDataLoader(graphs, 4), TemporalDataLoader(events, 4)):
        assert list(over(loader) | (lambda batch: ts.Op().context.weight)) == [4, 4, 1]

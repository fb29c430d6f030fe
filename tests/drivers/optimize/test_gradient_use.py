"""Clipping has the plain loop's bits whatever the optimizer's groups, and a second-order optimizer gets its graph."""

import pytest
import torch
from torch import nn

import torchsteps as ts
from tests.common import assert_same, quiet, train_step, weights

pytestmark = pytest.mark.filterwarnings("error")


def loss_of(modules, batch):
    return (nn.Sequential(*modules)(batch) - batch).square().mean()


def grouped():
    ts.seed(0)
    nets = [nn.Sequential(*(x for _ in range(3) for x in (nn.Linear(16, 16), nn.LayerNorm(16)))) for _ in range(2)]
    parameters = [parameter for net in nets for parameter in net.parameters()]
    groups = [
        {"params": [p for p in parameters if p.ndim == ndim], "weight_decay": 0.1 * (ndim - 1)} for ndim in (1, 2)
    ]
    return nets, parameters, torch.optim.AdamW(groups, 0.01), list(torch.randn(30, 8, 16))


@pytest.mark.parametrize("holder", [lambda nets: nn.Sequential(*nets), tuple])
def test_the_norm_is_summed_in_the_models_order(holder):
    plain, parameters, optimizer, data = grouped()
    norms = []
    for batch in data:
        loss_of(plain, batch).backward()
        norms.append(nn.utils.clip_grad_norm_(parameters, 0.1).item())
        optimizer.step()
        optimizer.zero_grad()
    nets, _, optimizer, data = grouped()
    optimize = ts.Optimize(optimizer, clip_norm=0.1, log=["grad_norm"])
    report = quiet(train_step(loss_of) | optimize | ts.Iteration(holder(nets), data))
    assert_same(weights(*nets), weights(*plain))
    assert report.history["grad_norm"] == norms


class Newton(torch.optim.Optimizer):
    """For one weight."""

    is_second_order = True

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self, closure=None):
        (weight,) = self.param_groups[0]["params"]
        weight -= weight.grad / torch.autograd.grad(weight.grad, weight, torch.ones_like(weight))[0]


def fit_line(*drivers, after=(), **options):
    model = nn.Linear(1, 1, bias=False)
    data = [(torch.tensor([[1.0]]), 1.0), (torch.tensor([[2.0], [2.0]]), 8.0)]
    step = train_step(lambda module, batch: (module(batch[0]) - batch[1]).square().mean())
    optimize = ts.Optimize(Newton(model.parameters()), **options)
    quiet(ts.pipe(step, *drivers, optimize, ts.Iteration(model, data), ts.Epoch(1), *after))
    return model.weight.item()


def test_a_second_order_optimizer_gets_the_graph():
    assert fit_line() == pytest.approx(8 / 2)
    assert fit_line(accumulate=2) == pytest.approx((1 + 16 + 16) / (1 + 4 + 4))


def test_it_is_refused_where_the_graph_would_be_wrong(tmp_path):
    with pytest.raises(ts.PipeError, match=r"Newton needs the graph.*float16"):
        fit_line(ts.Autocast(torch.float16))
    with pytest.raises(ts.PipeError, match=r"Newton needs the graph.*Drop accumulate"):
        fit_line(after=[ts.Checkpoint(tmp_path)], accumulate=2)

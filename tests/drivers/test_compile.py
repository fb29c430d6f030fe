import pytest
import torch
from torch import nn

import torchsteps as ts
from tests import resuming
from tests.resuming import loader, network

pytestmark = pytest.mark.slow


class Annealed(ts.steps.Train):
    def forward(self, module, batch):
        context = self.context
        logits = module(batch[0].to(self.device))
        penalty = logits.square().mean() * min(1.0, context.step / 10) * (context.epoch + 1) / context.weight
        context.log("penalty", penalty)
        context.log("seen", context.progress.total_batches_processed)
        return self.criterion(logits, batch[1]) + penalty, logits


class Judged(ts.steps.Eval):
    forward = Annealed.forward


def train(*compile, epochs=4):
    ts.seed(0)
    model, criterion = network(), nn.CrossEntropyLoss()
    optimize = ts.Optimize(torch.optim.SGD(model.parameters(), 0.1), accumulate=2)
    stages = {
        "train": ts.pipe(Annealed(criterion), *compile, optimize, ts.Iteration(model, loader(24))),
        "valid": ts.pipe(Judged(criterion), *compile, ts.Iteration(model, loader(8))),
    }
    run = stages | ts.Epoch(epochs - 1)
    run.run(verbose=False)
    return run.run(epochs, verbose=False), model


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("before", [(), (ts.Autocast(torch.bfloat16),)], ids=["plain", "autocast"])
def test_one_graph_for_each_step_with_its_loss_and_the_same_numbers(before):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph.forward

    report, model = train(*before, ts.Compile(backend=backend, fullgraph=True))
    # There are two steps and two calls of run(), for each of which an older torch compiles anew.
    assert len(graphs) in ((2,) if torch.__version__ >= "2.13" else (2, 4))
    assert all("cross_entropy" in code for code in graphs)
    expected_report, expected = train(*before)
    assert report.history == expected_report.history
    assert all(map(torch.equal, model.state_dict().values(), expected.state_dict().values()))


def test_compile_after_optimize_is_refused():
    with pytest.raises(ts.PipeError, match="Compile follows Optimize"):
        Annealed() | ts.Optimize(torch.optim.SGD(network().parameters())) | ts.Compile()


@pytest.mark.filterwarnings("error:The run changes state")
def test_a_checkpoint_finds_nothing_in_it_to_warn_of(tmp_path):
    step = resuming.Learn() | ts.Compile(backend="eager")
    model = resuming.network()
    stage = step | ts.Optimize(torch.optim.SGD(model.parameters())) | ts.Iteration(model, resuming.loader(8))
    run = stage | ts.Epoch(2) | ts.Checkpoint(tmp_path)
    run.check()
    run.run(verbose=False)

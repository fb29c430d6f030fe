"""Under CUDA graphs, a call takes back the memory of the outputs and the gradients of the calls before it."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

import torchsteps as ts
from tests import resuming
from tests.common import eval_step, quiet, weights
from tests.devices import standin_graphs
from tests.devices.chosen import DEVICE, IS_STANDIN

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*_pool holds")  # The stand-in's graphs are Python.
GRAPHS = {"backend": standin_graphs.backend} if IS_STANDIN else {"mode": "reduce-overhead"}
BATCHES = [resuming.tensors(4, seed) for seed in range(6)]
for number, (_, labels) in enumerate(BATCHES):
    labels[: number % 3] = -100  # So the batches count differently.


@pytest.fixture(autouse=True)
def _afresh():
    torch.compiler.reset()


def assert_close(actual, expected):
    """Real graphs come from a compiler, which rounds otherwise."""
    tolerance = 1e-6 if IS_STANDIN else 1e-3
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def network():
    ts.seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)).to(DEVICE)


def loss_of(model, *batches):
    inputs, labels = (torch.cat(parts).to(DEVICE) for parts in zip(*batches, strict=True))
    return nn.functional.cross_entropy(model(inputs), labels)


def test_the_plain_loop_cannot_accumulate():
    """The fact that the other tests rest on."""
    model = torch.compile(network(), **GRAPHS)
    has_graphs = IS_STANDIN or DEVICE.type == "cuda"
    with pytest.raises(RuntimeError, match="overwritten") if has_graphs else nullcontext():
        for batch in BATCHES:
            loss_of(model, batch).backward()


@pytest.mark.parametrize("who", ["the pipe", "the script"])
def test_accumulation_gives_the_update_of_one_large_batch(who, tmp_path):
    expected = network()
    optimizer = torch.optim.SGD(expected.parameters(), 0.1)
    for window in (BATCHES[:3], BATCHES[3:]):
        optimizer.zero_grad()
        loss_of(expected, *window).backward()
        optimizer.step()

    model = network()
    if who == "the pipe":
        step, module = resuming.Learn() | ts.Compile(**GRAPHS), model
    else:
        step, module = resuming.Learn(), torch.compile(model, **GRAPHS)
    optimize = ts.Optimize(torch.optim.SGD(model.parameters(), 0.1), accumulate=3)
    quiet(step | optimize | ts.Iteration(module, BATCHES) | ts.Epoch(1) | ts.Checkpoint(tmp_path))
    assert_close(weights(model), weights(expected))


class Logging(resuming.Learn):
    def forward(self, module, batch):
        loss, logits, labels = super().forward(module, batch)
        self.context.log(self.label, logits.detach().mean())
        self.context.log(f"{self.label} range", (logits.detach().min(), logits.detach().max()))
        return loss, logits, labels


def logging(label):
    step = Logging()
    step.label = label
    return step


def two_optimizers(model, compiled):
    optimizers = {name: torch.optim.SGD(model[index].parameters(), 0.1) for name, index in (("a", 0), ("b", 2))}
    steps = {name: compiled(logging(f"mean {name}")) | ts.Optimize(item) for name, item in optimizers.items()}
    return steps | ts.Iteration(model, BATCHES) | ts.Select("a")


def two_evaluations(model, compiled):
    logits = eval_step(lambda module, batch: module(batch[0]))
    return {"a": compiled(resuming.Check()), "b": compiled(logits)} | ts.Iteration(model, BATCHES) | ts.Select("a")


def closure(model, compiled):
    optimize = ts.Optimize(torch.optim.LBFGS(model.parameters(), 0.1, max_iter=2, history_size=1))
    return compiled(logging("mean")) | optimize | ts.Iteration(model, BATCHES)


def search(model, compiled):
    return compiled(resuming.Check()) | ts.Search(ts.SPSA(model.parameters())) | ts.Iteration(model, BATCHES)


@pytest.mark.parametrize("build", [two_optimizers, two_evaluations, closure, search])
def test_an_output_lasts_while_a_step_is_called_again(build):
    def history(**options):
        stage = build(network(), lambda step: step | ts.Compile(**options))
        ops = {"loss": ts.Select(0) | ts.Mean(), "logits": ts.Select(1) | torch.mean | ts.Mean()}
        return dict(quiet(stage | ops).history)

    assert_close(history(**GRAPHS), history(backend="eager"))


def test_what_was_logged_can_be_saved_after_later_calls(tmp_path):
    model = network()
    train = logging("mean") | ts.Compile(**GRAPHS) | ts.Optimize(torch.optim.SGD(model.parameters(), 0.1))
    valid = resuming.Check() | ts.Compile(**GRAPHS) | ts.Iteration(model, BATCHES)
    stages = {"train": train | ts.Iteration(model, BATCHES), "valid": valid}
    low, high = quiet(stages | ts.Epoch(1) | ts.Checkpoint(tmp_path)).last["train/mean range"]
    assert low.item() < high.item()

"""EMA with 16-bit weights, and with buffers that change their form."""

import copy

import pytest
import torch
from torch import nn

import torchsteps as ts
from tests.common import assert_same, quiet, train_step
from tests.resuming import assert_exact_at_every_stop

pytestmark = pytest.mark.filterwarnings("error")


def pulled(dtype, batches, epochs=1):
    ts.seed(0)
    model, seen = nn.Linear(3, 1, bias=False).to(dtype), []
    ema = ts.EMA(model, 0.999)
    step = train_step(lambda module, batch: (module.weight.float() - 2).square().sum())
    stage = step | ts.Optimize(torch.optim.SGD(model.parameters(), 0.1)) | ts.Iteration(model, None, batches=batches)
    return stage | ema | (lambda _: seen.append(model.weight.float())) | ts.Epoch(epochs), ema.module, seen


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_average_is_that_of_float32_rounded_once(dtype):
    run, averaged, seen = pulled(dtype, 300)
    quiet(run)
    average = seen[0]
    for weight in seen[1:]:
        average = average.lerp(weight, 1 - 0.999)

    assert_same(averaged.weight, average.to(dtype))


def test_it_resumes_exactly(tmp_path):
    assert_exact_at_every_stop(lambda: pulled(torch.bfloat16, 9, 3)[:2], tmp_path, step=4)


def test_weights_that_are_loaded_into_the_average_count():
    ema = (run := pulled(torch.bfloat16, 3)[0])[ts.EMA]
    quiet(run)
    ema.module.load_state_dict({"weight": torch.full((1, 3), 64.0)})
    ema.update()
    assert (ema.module.weight - 64).abs().max() < 0.3


class Caching(nn.Linear):
    def __init__(self, persistent):
        super().__init__(1, 1)
        self.length = 0
        self.register_buffer("table", None, persistent)

    def forward(self, inputs):
        if len(inputs) > self.length:
            self.length, self.table = len(inputs), torch.arange(float(len(inputs)))
        return super().forward(inputs + self.table[: len(inputs), None])


@pytest.mark.parametrize("buffers", [False, True])
@pytest.mark.parametrize("persistent", [False, True])
def test_it_follows_a_buffer_that_starts_as_none_and_grows(persistent, buffers, tmp_path):
    def build():
        ts.seed(0)
        ema = ts.EMA(model := Caching(persistent), 0.5, buffers=buffers)
        step = train_step(lambda module, batch: module(batch).mean()) | ts.Optimize(torch.optim.SGD(model.parameters()))
        valid = train_step(lambda module, batch: module(batch).mean()) | ts.Iteration(ema.module, [torch.ones(6, 1)])
        train = step | ts.Iteration(model, [torch.ones(length, 1) for length in (2, 5, 3)]) | ema
        return {"valid": valid, "train": train} | ts.Epoch(2), ema.module

    run, averaged = build()
    quiet(run)
    assert (averaged.table.tolist(), averaged.length) == ([0, 1, 2, 3, 4], 5)
    assert_exact_at_every_stop(build, tmp_path)


def test_a_model_that_has_grown_is_named():
    ema = ts.EMA(model := nn.Sequential(nn.Linear(1, 1)))
    model.append(copy.deepcopy(model[0]))
    with pytest.raises(ts.PipeError, match="no longer those that EMA has copied"):
        ema.update()

"""Metrics get 16-bit outputs in float32, and complex values stay complex."""

import csv
import dataclasses
import json
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torchmetrics import Metric
from torchmetrics.classification import BinaryAUROC

import torchsteps as ts
from tests.common import over, quiet
from tests.resuming import StopAt

HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


@dataclasses.dataclass
class Output:
    logits: torch.Tensor


class Copies(TorchDispatchMode):
    """Notes the sizes of the tensors that change their dtype."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, function, kinds, args=(), kwargs=None):
        if function is torch.ops.aten._to_copy.default:
            self.sizes.append(args[0].numel())
        return function(*args, **kwargs or {})


@HALVES
def test_a_metric_ranks_confident_logits(dtype):
    logits, labels = torch.tensor([9.0, 10, 11, 12], dtype=dtype), torch.tensor([0, 0, 1, 1])
    assert len(logits.sigmoid().unique()) == 1
    branches = {"by position": BinaryAUROC(), "by name": ts.Select(preds=0, target=1) | BinaryAUROC()}
    assert (over([(logits, labels)]) | branches)() == {"by position": 1, "by name": 1}


@HALVES
def test_sums_and_means_are_not_rounded_to_16_bits(dtype):
    values = torch.cat([torch.full((70,), 1024.0), torch.ones(10)]).to(dtype)  # The sum is too large for float16.
    last = quiet(over([values]) | {"sum": ts.Sum(), "mean": ts.Mean()}).last
    assert last == {"sum": 71690, "mean": 896.125}


def test_an_array_in_16_bits_is_not_summed_in_16_bits():
    assert quiet(over([np.full(70, 1024, np.float16)]) | {"sum": ts.Sum()}).last == {"sum": 71680}


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda x: x, lambda out: out),
        (lambda x: ([{"scores": x}], "text"), lambda out: out[0][0]["scores"]),
        (Output, lambda out: out.logits),
        (lambda x: types.SimpleNamespace(logits=x), lambda out: out.logits),
        (lambda x: nn.utils.rnn.pack_sequence([x]), lambda out: out.data),
    ],
)
def test_functions_and_ops_get_float32_at_any_depth(pack, unpack):
    seen = []

    class Own(ts.Accumulator):
        def forward(self, output):
            seen.append(unpack(output).dtype)

        def finish(self):
            return 0

    output = pack(torch.tensor([1.0, 2.0], dtype=torch.bfloat16))
    branches = {"mean": ts.pipe(lambda out: unpack(out).numpy(), ts.Mean()), "own": Own()}
    assert (over([output]) | branches)()["mean"] == 1.5
    assert seen == [torch.float32] and unpack(output).dtype is torch.bfloat16


def test_collect_keeps_16_bits_and_what_follows_it_gets_32():
    stage = over([torch.ones(2, dtype=torch.bfloat16)] * 2)
    result = (stage | {"all": ts.Collect(), "sum": ts.Collect() | (lambda x: x.numpy().sum())})()
    assert result["all"].dtype is torch.bfloat16 and result["sum"] == 4


def test_the_trainer_hands_its_metrics_float32():
    model, inputs = nn.Linear(1, 1), torch.arange(4.0)[:, None]
    trainer = ts.Trainer(config=ts.TrainConfig(precision="bfloat16", verbose=False))
    metrics = {"top": lambda outputs, targets: outputs.cpu().numpy().max()}
    report = trainer.test(model, lambda outputs, targets: outputs.mean(), (inputs, inputs), metrics)
    assert report.last["test/top"] == trainer.predict(model, inputs).max().item()


def test_a_logged_tensor_is_float32():
    class Logs(ts.steps.Eval):
        def forward(self, module, batch):
            self.context.log("nested", {"scores": batch})
            self.context.log("scores", batch)

    last = quiet(Logs() | ts.Iteration(None, [torch.ones(3, dtype=torch.bfloat16)])).last
    assert last["scores"].dtype is last["nested"]["scores"].dtype is torch.float32


def test_an_output_that_no_metric_reads_is_not_copied():
    output = torch.ones(3, dtype=torch.bfloat16), torch.ones(3, 1000, dtype=torch.bfloat16)
    branches = {"loss": ts.StopOnNaN() | ts.Select(0) | ts.Mean(), "size": ts.Select(0) | torch.abs | ts.Sum()}
    with Copies() as copies:
        quiet(over([output]) | ts.Log() | branches)
        (streamed,) = over([output]) | (lambda out: out[1])
    assert 3 in copies.sizes and 3000 not in copies.sizes and streamed is output[1]


def test_float32_outputs_are_handed_on_as_they_are():
    output, seen = [torch.ones(2), {"names": ["a", "b"]}], []
    quiet(over([output]) | ts.pipe(seen.append, lambda out: seen.append(out), ts.Select(0), ts.Mean()))
    assert seen[0] is seen[1]


def test_a_network_in_16_bits_gets_16_bits():
    network = nn.Linear(2, 1).bfloat16().requires_grad_(False)

    class Features(Metric):
        def __init__(self):
            super().__init__()
            self.network = network
            self.add_state("total", torch.zeros(()), "sum")

        def update(self, images):
            self.total += self.network(images).sum()

        def compute(self):
            return self.total

    images = torch.ones(1, 2, dtype=torch.bfloat16)
    result = (over([images]) | {"op": ts.pipe(network, ts.Sum()), "metric": Features()})()
    assert result == dict.fromkeys(["op", "metric"], network(images).item())


@pytest.mark.parametrize("kind", [torch.tensor, np.array, lambda values: sum(values) / len(values)])
def test_a_mean_of_complex_values_is_complex(kind):
    batches = [kind([1 + 2j, 3 + 4j]), kind([5 + 6j, 7 + 8j])]
    result = (over(batches) | {"mean": ts.Mean()})()
    assert result == {"mean": 4 + 5j} and type(result["mean"]) is complex


def test_a_sum_takes_real_and_complex_values_in_any_order():
    batches = [torch.tensor(1), torch.tensor(2j).conj(), torch.tensor(0.5), 4j, torch.tensor([1 + 1j, 1])]
    assert (over(batches) | {"sum": ts.Sum()})() == {"sum": 3.5 + 3j}


@pytest.mark.parametrize("stop", [None, 2, 5])
def test_complex_values_reach_the_history_and_the_writers(tmp_path, stop):
    def run(stop):
        stage = over([torch.tensor([1 + 2j]), torch.tensor([3 - 6j]), torch.tensor([2 + 1j])]) | {"e": ts.Mean()}
        writers = ts.writers.CSV(tmp_path / "log.csv") | ts.writers.JSONL(tmp_path / "log.jsonl")
        return quiet(stage | ts.Epoch(2) | writers | StopAt(stop) | ts.Checkpoint(tmp_path / "run"))

    report = run(stop)
    report = run(None) if stop else report
    assert (report.history, report.epochs, report.last) == ({"e": [2 - 1j] * 2}, {"e": [0, 1]}, {"e": 2 - 1j})
    assert ts.Report.load(tmp_path / "run").history == report.history
    assert "2.0000-1.0000j" in repr(report)
    with (tmp_path / "log.csv").open() as file:
        assert [(row["e/real"], row["e/imag"]) for row in csv.DictReader(file)] == [("2.0", "-1.0")] * 2
    assert json.loads((tmp_path / "log.jsonl").read_text().splitlines()[-1])["e/imag"] == -1


def test_a_name_may_be_real_at_first_and_complex_later():
    report = quiet(over([1, 2j, 3]) | {"root": lambda value: value})
    assert report.history == {"root": [1, 2j, 3]} and report.last == {"root": 3}


def test_a_complex_nan_stops_the_run():
    run = over([torch.tensor([complex(1, float("nan"))])]) | {"e": ts.Mean()} | ts.Epoch(2) | ts.StopOnNaN()
    assert "'e' is nan" in quiet(run).stop_reason

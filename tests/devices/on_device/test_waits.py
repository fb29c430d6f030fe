"""What only the stand-in can show: who waits for it, which memory is gone, and what its second device gets."""

import csv
import io
import sys
import time
from pathlib import Path

import pytest
import torch
from torchmetrics.classification import MulticlassAccuracy

import torchsteps as ts
from tests import forking, resuming
from tests.common import Check, Kit, Learn, classifier, linear, quiet
from tests.devices import standin
from tests.devices.chosen import DEVICE

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
PACKAGE = str(Path(ts.__file__).parent)


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Waits(ts.Op):
    """Notes the waits of all batches but the first and the last of a pass."""

    goes_last = True

    def __init__(self, lines):
        super().__init__()
        self.lines = lines

    def between_batches(self):
        batches = self.context.progress.batches
        if self.context.stage and batches.current.completed > 1 and not batches.is_last_batch:
            self.lines += [line for _, line in standin.waits]
        standin.waits.clear()


@pytest.mark.parametrize("where", ["cpu", DEVICE])
def test_no_batch_waits_but_in_the_users_metric(where, tmp_path):
    model, criterion, lines = classifier().to(DEVICE), torch.nn.CrossEntropyLoss(), []
    data = ts.Batches(*(tensor.to(where) for tensor in resuming.tensors(280)), batch_size=2, shuffle=True)
    optimize = ts.Optimize(torch.optim.AdamW(model.parameters(), fused=True), clip_norm=1.0, log=["lr", "grad_norm"])
    metrics = {"loss": ts.Select(0) | ts.Mean(), "accuracy": ts.Select(1, 2) | MulticlassAccuracy(3, average="micro")}
    train = Learn(criterion) | optimize | ts.Iteration(model, data) | ts.EMA(model)
    stages = {
        "train": train | {**metrics, "running": ts.Select(0) | ts.Mean(every=7)},
        "valid": Check(criterion) | ts.Iteration(model, resuming.loader()) | metrics,
    }
    standin.freed_early.clear()
    report = quiet(stages | ts.Epoch(1) | ts.StopOnNaN() | ts.writers.CSV(tmp_path / "log.csv") | Waits(lines))
    rows = list(csv.DictReader((tmp_path / "log.csv").read_text().splitlines()))

    assert all("torchmetrics" in line for line in lines), set(lines)
    assert [line for line in standin.freed_early if line.startswith(PACKAGE)] == []
    assert [float(row["train/grad_norm"]) for row in rows[:-1]] == report.history["train/grad_norm"]


def test_counting_the_targets_of_a_window_waits_for_nothing():
    kit, lines = Kit(), []
    kit.criterion = torch.nn.CrossEntropyLoss(torch.tensor([1.0, 2.5, 4.0]), ignore_index=1)
    quiet(kit.train(accumulate=2) | Waits(lines))
    quiet(kit.valid() | {"loss": ts.Select(0) | ts.Mean()} | Waits(lines))
    assert lines == []


def test_a_step_that_reads_its_loss_is_seen_to_wait():
    kit, lines = Kit(), []
    quiet(kit.train() | (lambda output: output[0].item()) | Waits(lines))
    assert len(lines) == 4 and __file__ in lines[0]


def test_only_the_training_thread_reads_and_no_output_is_kept_past_the_next_call(monkeypatch):
    class Graphed(Learn):
        run_only = ("last",)
        last = ()

        def forward(self, module, batch):
            for tensor in self.last:
                standin.overwrite(tensor)
            time.sleep(0.06)
            self.last = super().forward(module, batch)[:2]
            self.context.log("logits", self.last[1])
            return ts.NOTHING if self.context.progress.batches.current.ready == 3 else self.last

    kit = Kit()
    step = Graphed(kit.criterion)
    valid = step | ts.Iteration(kit.model, resuming.loader(4), mode="eval")
    train = step | ts.Optimize(kit.optimizer) | ts.Iteration(kit.model, kit.data)
    monkeypatch.setattr(sys, "stdout", Terminal())
    standin.waits.clear()
    report = quiet(train | {"valid": ts.Every(6, valid)} | ts.Epoch(3) | ts.StopOnNaN())

    assert {thread for thread, _ in standin.waits} == {"MainThread"}
    assert "epoch 3/3" in sys.stdout.getvalue() and ", loss " in sys.stdout.getvalue()
    assert report.last["logits"].isfinite().all()


def first_use_of_the_device(checks):
    ts.seed(0)
    model = classifier()
    learn = resuming.Learn(device=DEVICE) | ts.Optimize(torch.optim.SGD(model.parameters()))
    stage = learn | ts.Iteration(model, resuming.loader(8))
    assert not torch.standin.is_initialized()
    for _ in range(checks):
        stage.check()
    return stage.run().history


def test_a_check_that_starts_the_device_leaves_no_trace_in_its_generator():
    histories = [forking.alone(first_use_of_the_device, checks) for checks in (0, 1)]
    assert histories[0] == histories[1] and list(histories[0]) == ["loss"]


def test_a_resume_on_another_device_is_exact(tmp_path):
    class Noisy(ts.steps.Eval):
        def forward(self, module, batch):
            self.noise = getattr(self, "noise", 0) + torch.randn(3, device=self.device)
            return (module(batch[0]) + self.noise).square().mean()

    def build():
        ts.seed(0)
        model = linear().to(torch.device(DEVICE.type, indices.pop(0)))
        return Noisy() | ts.Search(ts.SPSA(model.parameters())) | ts.Iteration(model, resuming.loader()) | ts.Epoch(
            2
        ), model

    indices = [0, 0, 1, 0]
    assert resuming.unbroken(build)[0] == resuming.with_stops(build, tmp_path, [3, 4])

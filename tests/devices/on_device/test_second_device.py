"""A run on device 1 leaves device 0 alone. With CUDA, each process that touches a GPU takes memory on it."""

import threading

import pytest
import torch

import torchsteps as ts
from tests import resuming
from tests.common import quiet
from tests.devices import standin
from tests.devices.chosen import DEVICE
from tests.writers import logs
from tests.writers.conftest import database, empty_database, folder, kind  # noqa: F401
from torchsteps.support import transfers

SECOND = torch.device(DEVICE.type, 1)


@pytest.fixture(autouse=True)
def _afresh():
    transfers.release_uploads()  # Those of other tests would be waited for at the end of a run.
    standin.touches.clear()
    with torch.autograd.set_multithreading_enabled(False):
        yield
    torch.accelerator.set_device_index(0)


def test_a_new_thread_is_on_device_0():
    torch.accelerator.set_device_index(1)
    torch.ones(1, device=DEVICE.type)
    thread = threading.Thread(target=lambda: torch.accelerator.current_stream().synchronize(), name="new")
    thread.start()
    thread.join()
    assert standin.touches == {(1, "MainThread"), (0, "new")}


class Showing(resuming.Learn):
    def forward(self, module, batch):
        loss, logits, labels = super().forward(module, batch)
        self.context.log("logits", logits)
        return loss, logits, labels


class AsIfRemote(ts.writers.JSONL):
    """It works in a thread, as a tracker with a server does."""

    def has_server(self):
        return True


def train(current, watchers):
    torch.accelerator.set_device_index(current)
    ts.seed(0)
    model = resuming.network()
    optimize = ts.Optimize(torch.optim.Adam(model.parameters()), accumulate=2, log=["grad_norm"])
    stage = Showing(device=SECOND) | optimize | ts.Iteration(model, resuming.loader(12)) | resuming.metrics()
    return quiet(stage | ts.Epoch(2) | ts.StopOnNaN() | ts.EarlyStop("loss", 5) | watchers, profile=True)


@pytest.mark.parametrize("current", [0, 1])
def test_saving_and_resuming_touch_no_other_device(current, tmp_path):
    for stop in (4, None):
        saver = ts.Checkpoint(tmp_path / "run", best="loss")
        report = train(current, resuming.StopAt(stop) | AsIfRemote(tmp_path / "log.jsonl") | saver)

    assert len(report.history["loss"]) == 2 and (tmp_path / "log.jsonl").read_text()
    assert standin.touches == {(1, "MainThread")}


def test_a_writer_touches_no_other_device(kind, folder):  # noqa: F811
    train(1, logs.writer(kind, folder) | ts.Checkpoint(folder / "run"))
    assert standin.touches == {(1, "MainThread")}

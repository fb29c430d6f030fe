"""What only the stand-in can show of pinned memory: how much there is, and the waits that it spares."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchsteps as ts
from tests import resuming
from tests.common import Echo, assert_same, eval_step, quiet, train_step
from tests.devices import standin, standin_pinning
from tests.devices.chosen import DEVICE, IS_LIKE_MPS
from torchsteps.checkpoint import first_state, host_buffers
from torchsteps.checkpoint.staging import Staging
from torchsteps.support import transfers

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def _afresh():
    transfers.release_uploads()
    torch.accelerator.synchronize()
    for record in (standin.waits, standin.freed_early, standin_pinning.totals):
        record.clear()


def waits_in(module):
    return [line for _, line in standin.waits if line.startswith(module.__file__)]


def test_the_standin_reads_pinned_memory_late_and_waits_for_other_memory():
    buffer = torch.ones(2).pin_memory()
    sent = buffer.to(DEVICE, non_blocking=True)
    buffer.fill_(2)
    assert standin.waits == []
    buffer.clone().to(DEVICE, non_blocking=True)
    assert len(standin.waits) == (0 if IS_LIKE_MPS else 1)
    assert sent.tolist() == ([1, 1] if IS_LIKE_MPS else [2, 2])


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("pins", [False, True])
def test_a_batch_is_copied_into_pinned_memory_once_and_waits_for_nothing(pins, workers):
    data = DataLoader(TensorDataset(torch.arange(10.0)), 2, pin_memory=pins, num_workers=workers)
    arrived = [batch[0] for batch in Echo(device=DEVICE) | ts.Iteration(None, data)]

    assert waits_in(transfers) == []
    assert len(standin_pinning.totals) == (5 if pins or not IS_LIKE_MPS else 0)
    assert torch.cat(arrived).tolist() == list(range(10))


@pytest.mark.parametrize("pins", [False, True])
def test_the_host_goes_only_so_far_ahead_of_the_device(pins, monkeypatch):
    monkeypatch.setattr(transfers, "MOST_BYTES_UNDER_WAY", 2**16)
    data = DataLoader(TensorDataset(torch.ones(64, 2**11)), pin_memory=pins)
    quiet(eval_step(lambda module, batch: None, device=DEVICE) | ts.Iteration(None, data))

    batch_bytes = 2**13
    assert max(standin_pinning.totals, default=0) <= 2**16 + batch_bytes
    assert 0 < len(waits_in(transfers)) < 64 and standin.freed_early == []


def test_a_huge_batch_is_not_pinned(monkeypatch):
    monkeypatch.setattr(transfers, "MOST_BYTES_UNDER_WAY", 2**10)
    (batch,) = Echo(device=DEVICE) | ts.Iteration(None, [torch.ones(2**10)])
    assert standin_pinning.totals == [] and batch.sum().item() == 2**10


def saved_run(folder, layers, epochs=1):
    """Returns the weights that were saved, and those of the model."""
    model, saved = (nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers))) for _ in range(2))
    optimize = ts.Optimize(torch.optim.Adam(model.to(DEVICE).parameters()))
    data = [tuple(tensor.to(DEVICE) for tensor in resuming.tensors(4))]
    standin.waits.clear()
    run = resuming.Learn() | optimize | ts.Iteration(model, data) | ts.Epoch(epochs) | ts.Checkpoint(folder)
    run.run(verbose=False)
    ts.load(folder, saved)
    return saved.state_dict(), model.state_dict()


def test_a_save_waits_once_for_all_its_tensors_and_uses_its_buffers_again(tmp_path):
    saved_run(tmp_path / "once", layers=5)
    allocations, tensors = len(standin_pinning.totals), 5 * 2 * 3 + 1  # One has the losses.
    assert len(waits_in(host_buffers)) == (tensors if IS_LIKE_MPS else 1)

    standin_pinning.totals.clear()
    saved_run(tmp_path / "thrice", layers=5, epochs=3)
    assert len(waits_in(host_buffers)) == 3 * (tensors if IS_LIKE_MPS else 1)
    assert len(standin_pinning.totals) < allocations + tensors


def test_a_save_waits_once_whatever_the_history_holds(tmp_path, monkeypatch):
    def take(staging, journal):
        standin.waits.clear()
        staged = original(staging, journal)
        waits.append(len(standin.waits))
        return staged

    def forward(module, batch):
        loss = module(batch).square().mean()
        step.context.log("twice", 2 * loss.detach())
        step.context.log("thrice", 3 * loss.detach())
        losses.append(loss.detach().clone())
        return loss

    original, waits, losses = Staging.take, [], []
    monkeypatch.setattr(Staging, "take", take)
    model, step = nn.Linear(4, 4).to(DEVICE), train_step(forward)
    stage = step | ts.Optimize(torch.optim.SGD(model.parameters(), 0.1)) | ts.Iteration(model, [torch.ones(4)] * 3)
    quiet(stage | ts.Epoch(2) | ts.Checkpoint(tmp_path, every=2))

    assert IS_LIKE_MPS or waits == [1] * len(waits) != []
    saved = ts.Report.load(tmp_path)
    assert list(saved.state_loss_map.values()) == torch.stack(losses).tolist()
    assert saved.history["thrice"] == (3 * torch.stack(losses)).tolist()


def test_the_waits_for_the_best_weights_do_not_grow_with_the_model(tmp_path):
    def waits(layers):
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers))).to(DEVICE)
        optimize = ts.Optimize(torch.optim.SGD(model.parameters(), 0.1))
        stage = resuming.Learn() | optimize | ts.Iteration(model, [resuming.tensors(4)])
        first = {name: value.cpu() for name, value in model.state_dict().items()}
        standin.waits.clear()
        quiet(stage | ts.Epoch(1) | ts.EarlyStop("loss", 1) | ts.Checkpoint(tmp_path / str(layers), best="loss"))
        count = len(standin.waits) - len(waits_in(first_state))  # That is as the run starts.
        assert_same(ts.load(tmp_path / str(layers), model.cpu(), best=True).state_dict(), first)
        return count

    few, many = waits(layers=2), waits(layers=8)
    assert few < many if IS_LIKE_MPS else few == many  # With no pinned memory, each copy waits.


def test_a_download_of_any_size_and_layout_has_the_values(monkeypatch):
    monkeypatch.setattr(transfers, "MOST_BYTES_UNDER_WAY", 64)
    grid = torch.arange(24.0).view(4, 6)
    views = {"whole": lambda x: x, "gaps": lambda x: x[:, ::2], "turned": lambda x: x[:2].T, "row": lambda x: x[1]}
    found = transfers.downloaded({name: view(grid.to(DEVICE)) for name, view in views.items()})
    assert_same(found, {name: view(grid) for name, view in views.items()})
    assert not any(tensor.is_pinned() for tensor in found.values())


def test_a_save_pins_only_so_much(tmp_path, monkeypatch):
    monkeypatch.setattr(host_buffers, "MOST_PINNED_BYTES", 256)
    saved, live = saved_run(tmp_path, layers=20, epochs=2)
    assert max(standin_pinning.totals, default=0) < 2 * 256
    assert_same(saved, {name: value.cpu() for name, value in live.items()})


def test_all_goes_on_where_no_memory_can_be_pinned(tmp_path, monkeypatch):
    def empty_like(tensor, pin_memory=False, **options):
        if pin_memory:
            raise RuntimeError("out of memory")
        return standin_pinning.empty_like(tensor, **options)

    monkeypatch.setattr(torch, "empty_like", empty_like)
    saved, live = saved_run(tmp_path, layers=2)
    assert_same(saved, {name: value.cpu() for name, value in live.items()})
    assert transfers.upload(torch.ones(2), DEVICE).tolist() == [1, 1]

"""cuDNN keeps a state of its own for the dropout of RNNs, and starts it again whenever a generator is set."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchsteps as ts
from tests import resuming
from tests.common import assert_same, eval_step, quiet, train_step, weights
from tests.devices.chosen import DEVICE, IS_LIKE_MPS
from torchsteps.writers import open_log

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def loss_of(module, batch):
    outputs, _ = module(batch[0].to(DEVICE))
    return nn.functional.dropout(outputs, 0.2).square().mean()


def parts():
    ts.seed(0)
    model = nn.RNN(3, 4, num_layers=2, dropout=0.5, batch_first=True).to(DEVICE)
    return model, torch.optim.SGD(model.parameters(), 0.1), DataLoader(TensorDataset(torch.randn(6, 2, 3)), 2, True)


def by_hand():
    model, optimizer, data = parts()
    for _ in range(3):
        for batch in data:
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()
    return weights(model)


def piped():
    model, optimizer, data = parts()
    return train_step(loss_of) | ts.Optimize(optimizer, log=["lr"]) | ts.Iteration(model, data) | ts.Epoch(3), model


def sample(*_):
    torch.rand(3, device=DEVICE)


class Sampling(ts.writers.Writer):
    write = sample


WATCHERS = {
    "CSV": lambda folder: ts.writers.CSV(folder / "log.csv"),
    "a writer that draws on the device": lambda folder: Sampling(),
    "Checkpoint": lambda folder: ts.Checkpoint(folder, every=2),
    "an on_save that draws on the device": lambda folder: ts.Checkpoint(folder, on_save=sample),
}


@pytest.mark.parametrize("name", WATCHERS)
def test_a_piece_that_only_watches_leaves_the_plain_loops_weights(name, tmp_path, monkeypatch):
    monkeypatch.setattr(open_log, "FLUSH_SECONDS", 0)
    expected = by_hand()
    run, model = piped()
    quiet(run | WATCHERS[name](tmp_path))
    assert_same(weights(model), expected)


def test_a_check_leaves_no_trace():
    expected = by_hand()
    run, model = piped()
    run.check()
    quiet(run)
    assert_same(weights(model), expected)


def test_a_stopped_run_goes_on_exactly_in_its_process():
    expected = by_hand()
    for stop in range(1, 9):
        run, model = piped()
        run = run | resuming.StopAt(stop)
        assert quiet(run).stop_reason == "test"
        quiet(run)
        assert_same(weights(model), expected)


def test_a_search_gives_each_try_at_a_batch_the_same_masks():
    def forward(module, batch):
        masks.append((fixed(batch[0])[0]).detach().cpu())
        return loss_of(module, batch)

    (model, _, _), (fixed, _, _), masks = parts(), parts(), []
    data = [(torch.ones(2, 2, 3),)] * 2
    quiet(eval_step(forward) | ts.Search(ts.SPSA(model.parameters())) | ts.Iteration(model, data))

    first, second = masks[: len(masks) // 2], masks[len(masks) // 2 :]
    assert_same(first, first[:1] * len(first))
    assert_same(second, second[:1] * len(second))
    assert len(first) > 1 and not torch.equal(first[0], second[0])


def test_setting_the_generator_to_its_own_state_changes_the_masks():
    """The fact that the tests above rest on."""

    def second_output(sets):
        model, _, data = parts()
        inputs = data.dataset.tensors[0].to(DEVICE)
        model(inputs)
        if sets:
            module.set_rng_state(module.get_rng_state())
        return model(inputs)[0].cpu()

    module = torch.get_device_module(DEVICE) if DEVICE.type != "cpu" else torch
    has_own_state = DEVICE.type in ("cuda", "standin") and not IS_LIKE_MPS
    assert torch.equal(second_output(False), second_output(True)) != has_own_state

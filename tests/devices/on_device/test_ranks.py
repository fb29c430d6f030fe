"""Two ranks, each with the stand-in."""

import os

import torch
from torch import nn

import torchsteps as ts
from tests import forking, resuming
from tests.common import Echo, quiet, train_step
from tests.devices.chosen import DEVICE, IS_LIKE_MPS
from tests.drivers.iteration import test_loss_counts as counts
from torchsteps.ranks import launch
from torchsteps.ranks.group import Ranks


def train(batch_size, device=None):
    os.environ.update({"LOCAL_RANK": "0"} if "RANK" in os.environ else {})  # as on two nodes
    ts.seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
    step = resuming.Learn(device=device) | ts.Optimize(torch.optim.SGD(model.parameters(), 0.1), clip_norm=1)
    report = quiet(step | ts.Iteration(model, resuming.loader(22, batch_size)) | resuming.metrics() | ts.Epoch(2))
    return model[0].weight.device.type, model.cpu().state_dict(), report.history


def test_two_ranks_equal_one_process_on_the_device_or_without_collectives_on_the_cpu():
    _, *expected = train(4, "cpu")
    for kind, *found in forking.on_ranks(2, train, 2):
        assert kind == ("cpu" if IS_LIKE_MPS else DEVICE.type)
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)


def count_losses(names):
    os.environ["LOCAL_RANK"] = "0"
    return [([weight.cpu() for weight in found], losses) for found, losses in counts.on_each_rank(names, 2)]


def test_counts_that_lie_on_the_device_reach_the_other_rank():
    names = ["class weights", "a sum"]
    for outcomes in forking.on_ranks(2, count_losses, names):
        if IS_LIKE_MPS:
            assert "no collectives" in outcomes.text
            continue
        for name, (found, losses) in zip(names, outcomes, strict=True):
            counts.assert_as_one_large_batch(([weight.to(DEVICE) for weight in found], losses), name)


def where_it_runs():
    os.environ["LOCAL_RANK"] = os.environ["RANK"]
    model = nn.Linear(4, 3).to(DEVICE)
    (batch,) = Echo() | ts.Iteration(model, [torch.ones(1)] * 2)
    return str(model.weight.device), str(batch.device)


def test_a_model_that_the_script_has_moved_goes_to_the_ranks_own_device_or_is_refused():
    found = forking.on_ranks(2, where_it_runs)
    if IS_LIKE_MPS:
        assert all("no collectives for it. Leave the model on the CPU" in error.text for error in found), found
    else:
        assert found == [("standin:0",) * 2, ("standin:1",) * 2]


def test_processes_that_a_slurm_task_spawns_get_devices_of_their_own(monkeypatch):
    task = {"SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "RANK": "1", "WORLD_SIZE": "2"}
    for name, value in task.items():
        monkeypatch.setenv(name, value)
    assert launch.local_device().index == 1
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    monkeypatch.setenv("SLURM_PROCID", "1")
    assert launch.local_device().index == 0


def facts_arrive_during_backward():
    """Counts the hosts' messages that are sent before a backward pass, and the waits for any that is sent after."""
    os.environ["LOCAL_RANK"] = "0"
    events, start_sum = [], Ranks.start_sum

    def noting(ranks, values):
        finish, is_early = start_sum(ranks, values), events[-1] == "forward"
        return lambda: events.append("early" if is_early else "late") or finish()

    def forward(module, batch):
        events.append("forward")
        (loss := module(batch).sum()).register_hook(lambda gradient: events.append("backward"))
        return loss

    Ranks.start_sum, model = noting, nn.Linear(4, 3)
    step = train_step(forward) | ts.Optimize(torch.optim.SGD(model.parameters(), 0.1))
    quiet(step | ts.Iteration(model, [torch.ones(2, 4)] * 6))
    return events


def test_an_update_on_a_device_makes_no_round_trip_between_the_hosts():
    for events in forking.on_ranks(2, facts_arrive_during_backward):
        assert events == ["forward", "backward", "late" if IS_LIKE_MPS else "early"] * 3  # That one trains on the CPU.

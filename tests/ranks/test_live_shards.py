"""A save copies only half of the shards that are in host memory. The others are written from where they are."""

import os
import signal
import time

import pytest
import schedulefree
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageWriter
from torch.distributed.fsdp import fully_shard

import torchsteps as ts
from tests.common import quiet, train_step
from tests.forking import Raised
from tests.ranks.meshes import assert_equal, mesh_of, results, whole_state
from torchsteps.checkpoint.host_buffers import HostBuffers
from torchsteps.ranks import failures
from torchsteps.support.tensors import local

pytestmark = pytest.mark.slow
WIDTH, STEPS = 128, 3
OPTIMIZERS = {"SGD": torch.optim.SGD, "Adam": torch.optim.Adam, "schedule-free": schedulefree.AdamWScheduleFree}


def wide():
    ts.seed(0)
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3)))


def built(name="Adam", batches=1):
    model = fully_shard(wide(), mesh=mesh_of(("dp", 2)))
    optimizer = OPTIMIZERS[name](model.parameters(), lr=0.01)
    step = train_step(lambda module, batch: module(batch).square().mean())
    return step | ts.Optimize(optimizer) | ts.Iteration(model, [torch.eye(WIDTH)] * 2 * batches), model, optimizer


def before_each_file(monkeypatch, action):
    write = HuggingFaceStorageWriter.write_data
    monkeypatch.setattr(HuggingFaceStorageWriter, "write_data", lambda *args: (action(), write(*args))[1])


def train_on_during_slow_writes(name, folder):
    """The weights that were saved in the middle of a pass, and the last ones of a run that goes on from there."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        before_each_file(monkeypatch, lambda: time.sleep(0.05))
        stage, model, _ = built(name, batches=4)
        quiet(stage | ts.Epoch(1) | ts.Checkpoint(folder / name, keep_every=2))
    (middle,) = (folder / name).glob("checkpoint-*-step-2")
    stage, resumed, _ = built(name, batches=4)
    quiet(stage | ts.Epoch(1) | ts.Checkpoint(folder / f"{name} again", start_from=middle))
    stage, shorter, _ = built(name, batches=2)
    quiet(stage)
    return [ts.load(middle, wide()).state_dict(), whole_state(resumed)], [whole_state(shorter), whole_state(model)]


def test_a_checkpoint_has_the_values_of_its_step_however_slowly_it_is_written(tmp_path):
    for name, of_ranks in results(2, train_on_during_slow_writes, OPTIMIZERS, tmp_path).items():
        for found, expected in of_ranks:
            assert_equal(found, expected, name)


def copied_and_held(name, folder):
    def noting(buffers, tensor):
        copy = original(buffers, tensor)
        if copy.shape == (WIDTH // 2, WIDTH):
            copies[id(copy)] = copy
        return copy

    original, copies = HostBuffers.copy, {}
    stage, model, optimizer = built(name)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(HostBuffers, "copy", noting)
        quiet(stage | ts.Epoch(STEPS) | ts.Recover() | ts.Checkpoint(folder / name))
    moments = [value for state in optimizer.state.values() for value in state.values() if value.ndim]
    return len(copies), len([*model.parameters(), *moments])


def test_all_saves_of_a_run_together_have_buffers_for_half_of_the_shards(tmp_path):
    assert results(2, copied_and_held, ["SGD", "Adam"], tmp_path) == {"SGD": [(1, 3)] * 2, "Adam": [(4, 9)] * 2}


def interrupted_in_the_second_save(_, folder):
    def interrupt():
        if len(saved) == 2 and not changed:
            os.kill(os.getpid(), signal.SIGALRM)
            while not changed:
                time.sleep(0.01)

    def give_up(*_):
        raise TimeoutError

    class Spoil(ts.Op):
        def forward(self, record):
            saved.append(whole_state(model))

        def teardown(self):
            for parameter in model.parameters():
                local(parameter.detach()).zero_()
            changed.append(True)

    stage, model, _ = built()
    saved, changed = [], []
    signal.signal(signal.SIGALRM, give_up)
    with pytest.MonkeyPatch.context() as monkeypatch, pytest.raises(TimeoutError):
        before_each_file(monkeypatch, interrupt)
        quiet(stage | ts.Epoch(STEPS) | Spoil() | ts.Checkpoint(folder))
    return saved[0]


def test_a_save_is_not_kept_if_the_wait_for_it_was_interrupted(tmp_path):
    first, _ = results(2, interrupted_in_the_second_save, [""], tmp_path)[""]
    assert_equal(ts.load(tmp_path, wide()).state_dict(), first, "the first save")


class Fails(ts.Op):
    def __init__(self, where):
        super().__init__()
        self.where = where

    def fail(self, where, epochs_done):
        if (where, epochs_done, self.context.rank) == (self.where, 2, 1):
            raise KeyError("planted")

    def forward(self, record):
        self.fail("before the save", self.context.epoch + 1)

    def between_batches(self):
        self.fail("at the boundary", self.context.epoch)
        self.context.gather(0)  # The other rank waits here, and not yet in the save.


def fails(name, folder):
    failures.SECONDS_TO_JOIN = 0.2
    where, _, announces = name.partition(", ")
    checkpoint = ts.Checkpoint(folder / name, on_save=(lambda path, is_best: None) if announces else None)
    try:
        quiet(built()[0] | ts.Epoch(STEPS) | Fails(where) | checkpoint)
    except Exception as error:
        dist.barrier()  # A rank that ended would free the other by that.
        return Raised(error)


def test_no_rank_waits_in_a_save_for_one_that_has_failed(tmp_path):
    names = ["before the save", "at the boundary", "at the boundary, with on_save"]
    for name, of_ranks in results(2, fails, names, tmp_path).items():
        assert all("planted" in raised.text for raised in of_ranks), (name, of_ranks)
    assert [len(ts.Report.load(tmp_path / name).state_loss_map) for name in names] == [1, 2, 2]

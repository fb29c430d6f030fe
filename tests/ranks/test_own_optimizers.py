"""Optimizers of the script's of whose state each rank keeps another part."""

import shutil
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import torchsteps as ts
from tests.common import quiet, train_step
from tests.forking import Raised
from tests.ranks.meshes import assert_equal, mesh_of, results, whole_state
from tests.resuming import StopAt
from torchsteps.ranks import failures

pytestmark = pytest.mark.slow
ROWS = torch.randn(24, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


class Momentum(torch.optim.Optimizer):
    """SGD with a momentum of a half. ``kind`` says which part of that a rank keeps."""

    def __init__(self, parameters, kind):
        super().__init__(parameters, {"lr": 0.1})
        self.kind = kind

    def change(self, parameter, gradient):
        momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(gradient))
        return self.param_groups[0]["lr"] * momentum.mul_(0.5).add_(gradient)

    @torch.no_grad()
    def step(self):
        rank, ranks = dist.get_rank(), dist.get_world_size()
        for number, parameter in enumerate(self.param_groups[0]["params"]):
            if self.kind == "some matrices":
                if number % ranks == rank:
                    parameter -= self.change(parameter, parameter.grad)
                dist.broadcast(parameter, number % ranks)
            elif self.kind == "some rows":
                rows = parameter.chunk(ranks)
                dist.all_gather(list(rows), rows[rank] - self.change(parameter, parameter.grad.chunk(ranks)[rank]))
            elif self.kind == "plain shards":
                parameter.to_local().sub_(self.change(parameter, parameter.grad.to_local()))
            else:
                parameter -= self.change(parameter, parameter.grad)


def layers():
    ts.seed(0)
    return nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(3))).double()


def loss_of(module, batch):
    return module(batch).square().mean()


def by_hand(forgets_after=None):
    model = layers()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for done, batch in enumerate(ROWS.split(4)):
        if done == forgets_after:
            optimizer.state.clear()
        loss_of(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return whole_state(model)


def trained(kind, folder, *more, **options):
    model, ranks = layers(), dist.get_world_size()
    if "shards" in kind:
        fully_shard(model, mesh=mesh_of(("dp", ranks)))
    optimizer = Momentum(model.parameters(), kind)
    optimize = ts.Optimize(optimizer, scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9))
    stage = train_step(loss_of) | optimize | ts.Iteration(model, ts.Batches(ROWS, batch_size=4 // ranks))
    quiet(ts.pipe(stage, ts.Epoch(1), *more, ts.Checkpoint(folder / kind, **options)))
    return whole_state(model)


class FailsAtABoundary(ts.Op):
    def between_batches(self):
        if (self.context.step, self.context.rank) == (3, 1):
            raise KeyError("planted")


def stopped_and_resumed(kind, folder):
    failures.SECONDS_TO_JOIN = 0.2
    trained(kind, folder, StopAt(2))  # The ranks agree on it in the third batch.
    if dist.get_rank() == 0:
        shutil.copytree(folder / kind, folder / "stopped" / kind)
    with pytest.raises((KeyError, RuntimeError)):
        trained(kind, folder / "failed", FailsAtABoundary(), every=3)
    assert len(ts.Report.load(folder / "failed" / kind).state_loss_map) == 3
    return trained(kind, folder / "unbroken"), trained(kind, folder), trained(kind, folder / "failed")


def on_other_ranks(kind, folder):
    """The refusal, if there is one, and the weights."""
    warnings.filterwarnings("ignore", ".*and there are now|Going on from")
    try:
        return None, trained(kind, folder)
    except ts.CheckpointError as error:
        return Raised(error), trained(kind, folder, resume="force")


def test_each_rank_gets_its_state_back_and_other_ranks_get_it_if_it_can_be_put_together(tmp_path):
    can_be_joined = {"all": True, "shards": True, "some matrices": True, "some rows": False, "plain shards": False}
    for kind, of_ranks in results(2, stopped_and_resumed, can_be_joined, tmp_path).items():
        for unbroken, *resumed in of_ranks:
            assert_equal(unbroken, by_hand(), kind, 1e-12)
            assert_equal(resumed, [unbroken] * 2, kind)
    for kind, of_ranks in results(4, on_other_ranks, can_be_joined, tmp_path / "stopped").items():
        for refusal, weights in of_ranks:
            assert refusal is None if can_be_joined[kind] else "each kept their own state" in refusal.text
            assert_equal(weights, by_hand(forgets_after=None if can_be_joined[kind] else 3), kind, 1e-12)

"""Going back puts back all that the run has changed since the checkpoint, also what that does not hold."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import torchsteps as ts
from tests.long_runs.kit import go, spoiled, weights
from tests.resuming import StopAt
from tests.state.trials import listening

pytestmark = pytest.mark.filterwarnings("error")


class Learn(ts.steps.Train):
    """It makes its change in step 4. A batch of sevens throws the weights far off."""

    def __init__(self, change):
        super().__init__()
        self.change = change

    def forward(self, module, batch):
        model, target = module
        loss = nn.functional.cross_entropy(model(batch[0]) + target(batch[0]), batch[1])
        total = sum(parameter.sum() for parameter in model.parameters())
        return loss + 1e30 * (total - total.detach()) * (batch[0] == 7).all()

    def between_batches(self):
        if self.context.step == 4 and self.context.stage:
            self.change()


def sync(model, target, optimizer):
    target.load_state_dict(model.state_dict())


def unfreeze(model, target, optimizer):
    model[0].requires_grad_(True)
    optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.02})


def widen_the_group(model, target, optimizer):
    optimizer.param_groups[0]["params"] += model[0].requires_grad_(True).parameters()


def deepen(model, target, optimizer):
    model.append(nn.Linear(3, 3))
    optimizer.add_param_group({"params": model[3].parameters()})


CHANGES = {
    "target network": sync,
    "new group": unfreeze,
    "larger group": widen_the_group,
    "new layer": deepen,
    "other layer": lambda model, *_: model.__setitem__(1, nn.Tanh()),
    "new buffer": lambda model, *_: model[2].register_buffer("mask", torch.ones(3)),
    "layout": lambda model, *_: setattr(model[0].weight, "data", model[0].weight.T.contiguous().T),
}


def build(change, batches, folder, *ops, **options):
    ts.seed(0)
    model = nn.Sequential(nn.Linear(4, 8).requires_grad_(False), nn.ReLU(), nn.Linear(8, 3))
    target = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.SGD(model[2].parameters(), 0.1, momentum=0.9)
    step = Learn(lambda: change(model, target, optimizer))
    stage = step | ts.Optimize(optimizer) | ts.Iteration((model, target), batches)
    return ts.pipe(stage, ts.Epoch(1), *ops, ts.Checkpoint(folder, **options)), model, target, optimizer


def state_of(model, target, optimizer):
    flags = [(parameter.requires_grad, parameter.stride()) for parameter in model.parameters()]
    momenta = [state["momentum_buffer"].tolist() for state in optimizer.state.values()]
    return weights(model), weights(target), str(model), flags, optimizer.state_dict()["param_groups"], momenta


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("kind", CHANGES)
def test_recover_gives_the_run_that_never_had_the_bad_batch(kind, frozen, tmp_path):
    batches = spoiled(14, b7=7)
    run, *parts = build(CHANGES[kind], batches, tmp_path / "recovered", ts.Recover(patience=2), frozen=frozen)
    report = go(run)
    (back,) = [action for action in report.recoveries if action["action"].startswith("went back")]
    first, last = back["batches"]
    clean, *expected = build(CHANGES[kind], batches[: first - 1] + batches[last:], tmp_path / "clean")
    assert report.state_loss_map == go(clean).state_loss_map
    assert state_of(*parts) == state_of(*expected)


@pytest.mark.parametrize("kind", CHANGES)
def test_seek_goes_back_in_a_pipe_that_has_sought_a_later_step(kind, tmp_path):
    def script():
        return build(CHANGES[kind], spoiled(6), tmp_path, keep_every=3, frozen=False)

    go(script()[0])
    fresh, *expected = script()
    fresh.seek(3)
    run, *parts = script()
    run.seek(5)
    run.seek(3)
    assert state_of(*parts) == state_of(*expected)


class FailsOnce(list):
    """It fails as it gives the sixth batch for the first time."""

    failures = 1

    def __iter__(self):
        for number, batch in enumerate(super().__iter__()):
            if number == 5 and self.failures:
                self.failures -= 1
                raise OSError("The disk is gone.")
            yield batch


def test_a_run_after_an_error_takes_back_the_group_that_the_run_had_added(tmp_path):
    whole, *expected = build(unfreeze, spoiled(8), tmp_path / "whole")
    go(whole)
    run, *parts = build(unfreeze, FailsOnce(spoiled(8)), tmp_path / "failed", every=3, ignore=["data"])
    with pytest.raises(OSError, match="disk"):
        go(run)
    go(run)
    assert state_of(*parts) == state_of(*expected)


def test_it_does_not_undo_what_the_user_has_frozen_after_the_error(tmp_path):
    run, model, *_ = build(sync, FailsOnce(spoiled(8)), tmp_path, every=3, ignore=["data"])
    with pytest.raises(OSError, match="disk"):
        go(run)
    model[2].bias.requires_grad_(False)
    go(run)
    assert not model[2].bias.requires_grad


def test_going_back_to_before_a_layer_was_pruned_is_refused(tmp_path):
    def prune_it(model, *_):
        prune.l1_unstructured(model[2], "weight", 0.5)

    with pytest.raises(ts.CheckpointError, match="nothing was loaded"), listening():
        go(build(prune_it, spoiled(14, b7=7), tmp_path, ts.Recover(patience=2))[0])


def test_a_resume_adds_the_parameters_that_the_run_had_added_to_a_group(tmp_path):
    whole, *expected = build(widen_the_group, spoiled(8), tmp_path / "whole")
    go(whole)
    go(build(widen_the_group, spoiled(8), tmp_path / "cut", StopAt(6))[0])
    run, *parts = build(widen_the_group, spoiled(8), tmp_path / "cut")
    go(run)
    assert state_of(*parts) == state_of(*expected)


def test_seek_puts_back_a_target_network_that_frozen_false_has_left_out(tmp_path):
    run, _, target, _ = build(sync, spoiled(6), tmp_path, keep_every=2, frozen=False)
    first = weights(target)
    go(run)
    assert weights(target) != first
    run.seek(2)
    assert weights(target) == first


def test_a_mask_that_was_never_finite_leaves_checkpoints_to_go_back_to(tmp_path):
    run, model, *_ = build(unfreeze, spoiled(14, b7=7), tmp_path, ts.Recover(patience=2))
    model.mask = nn.Parameter(torch.tensor([-math.inf]), requires_grad=False)
    model.register_buffer("unknown", torch.tensor([math.nan]))
    model.parameters = model[2].parameters
    assert any(action["action"].startswith("went back") for action in go(run).recoveries)
    assert all('"finite": true' in path.read_text() for path in tmp_path.glob("checkpoint-*/manifest.json"))

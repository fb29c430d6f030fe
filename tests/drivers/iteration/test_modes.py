import collections
import types

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import torchsteps as ts
from tests import resuming
from tests.common import Check, Kit, Learn, assert_same, classifier, dataset, eval_step, quiet, train_step, weights

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def modes(model):
    return [part.training for part in model.modules()]


def watch(layer):
    """The modes in which the layer is called, with gradients and without."""
    seen = set()
    layer.register_forward_hook(lambda module, *_: seen.add((torch.is_grad_enabled(), module.training)))
    return seen


@pytest.mark.parametrize("nested", [False, True])
def test_frozen_batch_norm_stays_frozen(nested):
    kit = Kit()
    kit.model[1].eval()
    before, norm, dropout = modes(kit.model), watch(kit.model[1]), watch(kit.model[3])
    stages = kit.train() | {"v": ts.Every(2, kit.valid())} if nested else {"t": kit.train(), "v": kit.valid()}
    quiet(stages | ts.Epoch(2))
    assert norm == {(True, False), (False, False)} and dropout == {(True, True), (False, False)}
    assert modes(kit.model) == before and kit.model[1].num_batches_tracked == 0


def test_a_model_wholly_in_eval_mode_trains_with_dropout_on():
    kit = Kit()
    dropout = watch(kit.model.eval()[3])
    quiet(kit.train() | {"v": ts.Every(2, kit.valid())} | ts.Epoch(2))
    assert dropout == {(True, True), (False, False)} and not any(modes(kit.model))


def test_mode_overrides():
    kit = Kit()
    dropout = watch(kit.model[3])
    quiet(Learn(kit.criterion) | ts.Optimize(kit.optimizer) | ts.Iteration(kit.model, kit.data, mode="eval"))
    quiet(Check(kit.criterion) | ts.Iteration(kit.model.eval(), kit.data, mode="train"))
    assert dropout == {(True, False), (False, True)} and not any(modes(kit.model))


@pytest.mark.parametrize("holder", [tuple, list, nn.ModuleList])
def test_a_teacher_is_left_alone(holder):
    kit, teacher = Kit(), classifier().eval()
    student_saw, teacher_saw = watch(kit.model.eval()), watch(teacher)
    step = train_step(lambda nets, batch: (nets[0](batch[0]) - nets[1](batch[0])).square().mean())
    quiet(step | ts.Optimize(kit.optimizer) | ts.Iteration(holder([kit.model, teacher]), kit.data))
    assert (student_saw, teacher_saw) == ({(True, True)}, {(True, False)})


def test_a_teacher_in_train_mode_is_warned_of_once():
    kit = Kit()
    step = train_step(lambda nets, batch: kit.loss(batch)) | ts.Optimize(kit.optimizer)
    with pytest.warns(UserWarning, match=r"nothing changes the weights of Sequential.*\.eval\(\)") as caught:
        quiet(step | ts.Iteration((kit.model, classifier()), kit.data) | ts.Epoch(3))
    assert [warning.filename.endswith("common.py") for warning in caught] == [True]


@pytest.mark.parametrize("where", ["step", "batch", "epoch"])
def test_a_momentum_teacher_is_not(where):
    kit, teacher = Kit(), classifier().requires_grad_(False)

    def follow(*_):
        for theirs, ours in zip(teacher.parameters(), kit.model.parameters(), strict=True):
            theirs.lerp_(ours.detach(), 0.01)

    def forward(nets, batch):
        if where == "step":
            follow()
        return (nets[0](batch[0]) - nets[1](batch[0])).square().mean()

    stage = train_step(forward) | ts.Optimize(kit.optimizer) | ts.Iteration((kit.model, teacher), kit.data)
    quiet(ts.pipe(stage, *[follow] * (where == "batch"), ts.Epoch(2), *[follow] * (where == "epoch")))
    assert teacher[1].num_batches_tracked == 12


def test_a_block_that_was_put_in_eval_mode_stays_there():
    kit = Kit(lambda: nn.Sequential(classifier().eval(), nn.Linear(3, 3)))
    kit.model[0][3].train()
    norm, dropout = watch(kit.model[0][1]), watch(kit.model[0][3])
    quiet(kit.train() | ts.Epoch(2))
    assert (norm, dropout) == ({(True, False)}, {(True, True)})


class FrozenNorm(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[1].eval()
        return self


class AlwaysDropping(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[3].train()
        return self


class FrozenNormWeights(nn.Sequential):
    def train(self, mode=True):
        self[1].requires_grad_(False)
        return super().train(mode)


class OwnEval(nn.Sequential):
    def eval(self):
        self[0].bias.data.add_(1)
        return super().eval()


@pytest.mark.parametrize("kind", [FrozenNorm, AlwaysDropping, FrozenNormWeights, OwnEval])
@pytest.mark.parametrize("is_inner", [False, True])
@pytest.mark.parametrize("begins_in_eval", [False, True])
def test_a_modules_own_train_and_eval_are_called_as_in_the_plain_loop(kind, is_inner, begins_in_eval):
    def make():
        model = nn.Sequential(kind(*classifier())) if is_inner else kind(*classifier())
        return model.eval() if begins_in_eval else model

    plain = Kit(make)
    for _ in range(2):
        plain.model.train()
        for batch in plain.data:
            plain.loss(batch).backward()
            plain.optimizer.step()
            plain.optimizer.zero_grad()
        plain.model.eval()
        with torch.no_grad():
            losses = [plain.loss(batch).item() * len(batch[1]) for batch in plain.held_out]
    kit = Kit(make)
    report = quiet({"train": kit.train(), "valid": kit.valid()} | ts.Epoch(2))
    assert_same(weights(kit.model), weights(plain.model))
    assert report.last["valid/loss"] == pytest.approx(sum(losses) / 9)


def test_a_mode_set_by_hand_stays_beside_those_of_train():
    kit = Kit(lambda: FrozenNorm(*classifier()))
    kit.model[3].eval()
    before, norm, dropout = modes(kit.model), watch(kit.model[1]), watch(kit.model[3])
    quiet(kit.train() | ts.Epoch(2))
    assert norm == dropout == {(True, False)} and modes(kit.model) == before


def test_modes_come_back_after_an_error():
    kit = Kit()
    kit.model[1].eval()
    before = modes(kit.model)
    with pytest.raises(ZeroDivisionError):
        quiet(kit.train() | {"v": ts.Every(2, eval_step(lambda m, b: 1 / 0) | ts.Iteration(kit.model, [1]))})
    assert modes(kit.model) == before and torch.is_grad_enabled()


def test_a_module_that_the_step_holds_is_switched_too():
    class Holder(ts.steps.Eval):
        def __init__(self):
            super().__init__()
            self.head = nn.Dropout()

        def forward(self, module, batch):
            return self.head.training

    step = Holder()
    assert list(step | ts.Iteration(None, [1])) == [False] and step.head.training


@pytest.mark.parametrize("holder", ["the module", "the step"])
def test_a_module_deep_in_containers_gets_the_mode_and_one_in_a_helper_object_does_not(holder):
    deep, referred = nn.Dropout().eval(), nn.Dropout().eval()
    held = {"a": [{"b": [[deep]]}], "helper": types.SimpleNamespace(other=referred)}
    step = train_step(lambda module, batch: (deep.training, referred.training))
    step.held = held if holder == "the step" else None
    assert list(step | ts.Iteration(held if holder == "the module" else None, [1], mode="train")) == [(True, False)]


def test_a_module_that_a_step_gets_during_the_run_is_switched_too():
    step, seen = eval_step(lambda module, batch: seen.extend(x.training for x in step.helper.modules) or 0.0), []
    step.helper = types.SimpleNamespace(modules=[])
    quiet(step | ts.Iteration(None, [1]) | ts.Epoch(3) | (lambda _: step.helper.modules.append(nn.Dropout())))
    assert seen == [False] * 3


class Index(collections.UserDict):
    """Counts how often it is searched."""

    searches = 0

    def items(self):
        Index.searches += 1
        return super().items()


@pytest.mark.parametrize("holder", ["the step", "the module", "the dataset"])
def test_more_epochs_make_no_more_searches(holder):
    def searches(epochs):
        Index.searches = 0
        step, data, index = eval_step(lambda module, batch: 0.0), dataset(4), Index(first=nn.Identity())
        helper = types.SimpleNamespace(index=index)
        step.helper = helper if holder == "the step" else None
        data.helper = helper if holder == "the dataset" else None
        quiet(step | ts.Iteration(helper if holder == "the module" else None, DataLoader(data)) | ts.Epoch(epochs))
        return Index.searches

    assert searches(5) == searches(1) > 0


@pytest.mark.parametrize("nested", [False, True])
def test_a_mode_that_a_step_sets_lasts_for_the_pass_also_across_a_resume(nested, tmp_path):
    class Freezing(Learn):
        def forward(self, module, batch):
            if self.context.step == 2:
                module[1].eval()
            return super().forward(module, batch)

    def build():
        ts.seed(0)
        kit = Kit()
        train = Freezing(nn.CrossEntropyLoss()) | ts.Optimize(kit.optimizer) | ts.Iteration(kit.model, kit.data)
        return (train | {"valid": ts.Every(2, kit.valid())} if nested else train) | ts.Epoch(2), kit.model

    run, model = build()
    quiet(run | ts.Checkpoint(tmp_path / "whole", every=1, keep=99))
    assert model[1].num_batches_tracked == 2 + 6
    for step in 3, 4, 5:
        resumed, other = build()
        (saved,) = sorted((tmp_path / "whole").glob(f"checkpoint-*-step-{step}"))[:1]
        quiet(resumed | ts.Checkpoint(tmp_path / f"from-{step}", start_from=saved))
        assert_same(weights(other), weights(model))
    resuming.assert_exact_at_every_stop(build, tmp_path)

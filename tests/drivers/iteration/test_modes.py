import pytest
import torch
from torch import nn

import torchsteps as ts
from tests.common import Check, Kit, Learn, classifier, eval_step, quiet, train_step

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
    with pytest.warns(UserWarning, match=r"not trained here, but is in train mode.*\.eval\(\)") as caught:
        quiet(step | ts.Iteration((kit.model, classifier()), kit.data) | ts.Epoch(3))
    assert [warning.filename.endswith("common.py") for warning in caught] == [True]


def test_a_trained_block_in_eval_mode_is_warned_of():
    kit = Kit(lambda: nn.Sequential(classifier().eval(), nn.Linear(3, 3)))
    with pytest.warns(UserWarning, match=r"Sequential\.0 is trained, but is in eval mode"):
        quiet(kit.train())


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

"""Modes that the user did not choose: those of a loaded model, and of a validation that has gradients."""

import pytest
import torch
from torch import nn

import torchsteps as ts
from tests.common import Kit, Learn, assert_same, classifier, loader, quiet, train_step, weights

pytestmark = pytest.mark.filterwarnings("error")


class Loaded(nn.Sequential):
    @classmethod
    def from_pretrained(cls):
        return cls(*classifier()).eval()


def wrapped():
    return nn.Sequential(Loaded.from_pretrained(), nn.BatchNorm1d(3).eval(), nn.Linear(3, 3))


def test_a_loaded_part_trains_as_after_train_and_a_frozen_norm_stays_frozen():
    plain = Kit(wrapped)
    plain.model.train()[1].eval()
    for batch in plain.data:
        plain.loss(batch).backward()
        plain.optimizer.step()
        plain.optimizer.zero_grad()
    kit = Kit(wrapped)
    quiet(kit.train())

    assert_same(weights(kit.model), weights(plain.model))
    assert not any(part.training for part in kit.model[0].modules())


@pytest.mark.parametrize(
    "freeze", [lambda base: base.requires_grad_(False), lambda base: base.train()[1].eval()], ids=["all", "its norm"]
)
def test_what_the_user_has_frozen_in_it_stays_frozen(freeze):
    kit = Kit(wrapped)
    freeze(kit.model[0])
    quiet(kit.train())
    assert kit.model[0][1].num_batches_tracked == 0


def test_a_norm_whose_weights_alone_are_frozen_learns_statistics_as_after_train():
    kit = Kit(wrapped)
    kit.model[0][1].requires_grad_(False)
    quiet(kit.train() | ts.Epoch(2))
    assert kit.model[0][1].num_batches_tracked == 12


def test_a_loaded_part_that_its_holder_keeps_in_eval_mode_stays_there():
    class Holder(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[0].eval()
            return self

    kit = Kit(lambda: Holder(*wrapped()))
    quiet(kit.train())
    assert kit.model[0][1].num_batches_tracked == 0


def test_a_validation_with_gradients_is_in_eval_mode():
    def run(**options):
        kit = Kit()
        valid = Learn(kit.criterion) | ts.Iteration(kit.model, loader(12), **options)
        quiet({"train": kit.train(), "valid": valid} | ts.Epoch(2))
        return kit.model[1].num_batches_tracked

    assert (run(), run(mode="train")) == (12, 18)


def test_one_that_turns_out_to_update_by_hand_is_named():
    kit = Kit()

    def forward(module, batch):
        kit.loss(batch).backward()
        module[0].weight.data -= module[0].weight.grad

    with pytest.warns(UserWarning, match="'more' changes the weights.*ran in eval mode"):
        quiet({"train": kit.train(), "more": train_step(forward) | ts.Iteration(kit.model, kit.data)} | ts.Epoch(2))


def test_a_lone_pass_with_gradients_does_not_teach_batch_norm_unnoticed():
    kit = Kit()
    with pytest.warns(UserWarning, match="nothing changes the weights.*BatchNorm keeps learning.*mode=") as said:
        quiet(Learn(kit.criterion) | ts.Iteration(kit.model, loader(12)) | ts.Epoch(3))
    assert len(said) == 1


def test_a_step_that_updates_by_itself_is_no_validation():
    kit = Kit()

    def forward(module, batch):
        kit.loss(batch).backward()
        for parameter in module.parameters():
            parameter.data -= parameter.grad

    quiet(train_step(forward) | ts.Iteration(kit.model, kit.data))
    for loss, *_ in Learn(kit.criterion) | ts.Iteration(kit.model, kit.data):
        assert torch.isfinite(loss)
    assert kit.model[1].num_batches_tracked == 12

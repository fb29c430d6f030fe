"""Places where a wrong guess would cost the user something without a word."""

import warnings

import pytest
import torch

import torchsteps as ts
from tests.common import Echo, Kit, StopAt, eval_step, linear, quiet


def test_steps_by_hand_of_a_wrapped_optimizer_are_counted():
    class Wrapper:
        def __init__(self, inner):
            self.inner, self.param_groups = inner, inner.param_groups
            self.state_dict, self.load_state_dict = inner.state_dict, inner.load_state_dict

        def step(self):
            self.inner.step()

    class ByHand(ts.steps.Train):
        def forward(self, module, batch):
            kit.loss(batch).backward()
            self.optimizer.step()

    kit, step = Kit(linear), ByHand()
    step.optimizer = Wrapper(kit.optimizer)
    assert len(quiet(step | ts.Iteration(kit.model, kit.data)).state_loss_map) == 6


def test_a_resume_names_the_values_of_a_finished_stage_that_it_lacks(tmp_path):
    def run(*stops):
        shown = Echo() | ts.Iteration(None, [1.0]) | ts.Mean() | {"mean": float, "figure": lambda mean: object()}
        stages = {"show": shown, "train": Kit(linear).train()}
        return quiet(stages | ts.Epoch(2) | StopAt(*stops) | ts.Checkpoint(tmp_path))

    with warnings.catch_warnings(action="error", category=UserWarning):
        run(4)
    with pytest.warns(UserWarning, match="'show' had finished.*'figure' could not be saved") as caught:
        report = run()
    assert len(caught) == 1 and report.history["show/mean"] == [1.0, 1.0]


def test_run_only_may_be_any_collection():
    class Opens(ts.Op):
        run_only = frozenset({"file"})

        def setup(self):
            self.file = object()

    quiet(Kit(linear).train() | (op := Opens()))
    assert not hasattr(op, "file")


def test_a_nan_of_shape_one_in_a_dict_of_steps_stops_the_run():
    steps = {"a": eval_step(lambda *_: torch.ones(())), "b": eval_step(lambda *_: torch.full((1,), torch.nan))}
    assert "'b' is nan" in quiet(steps | ts.Iteration(None, [1, 2]) | ts.StopOnNaN() | ts.Epoch(2)).stop_reason

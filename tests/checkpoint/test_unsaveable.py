"""A save that succeeds can be loaded: functions in a state_dict come from the script, and subclasses are plain."""

import argparse
import threading

import pytest
import torch
from torch import nn

import torchsteps as ts
from tests.state.trials import Fit, assert_exact, go, pairs, run_of

pytestmark = pytest.mark.filterwarnings("error")


class Operator(nn.Linear):
    """Its state has a count, among things that cannot be saved."""

    def __init__(self, options=None):
        super().__init__(4, 2)
        self.calls = 0
        self.activation = lambda x: x.tanh()
        self.options = options or argparse.Namespace(width=2, layer=nn.GELU())

    def forward(self, inputs):
        self.calls += 1
        return self.activation(super().forward(inputs)) * (1 + self.calls % 3)

    def get_extra_state(self):
        return {"calls": self.calls, "parts": [self.activation, self.options]}

    def set_extra_state(self, state):
        self.calls = state["calls"]
        self.activation, self.options = state["parts"]


class Decay:
    def __init__(self, optimizer):
        self.optimizer, self.rule, self.count = optimizer, lambda count: 0.1 / count, 0

    def step(self):
        self.count += 1
        self.optimizer.param_groups[0]["lr"] = self.rule(self.count)

    def state_dict(self):
        return {"rule": self.rule, "count": self.count}

    def load_state_dict(self, state):
        self.rule, self.count = state["rule"], state["count"]


def test_what_the_run_leaves_alone_comes_from_the_script_in_a_resume_and_in_load(tmp_path):
    def build():
        model = Operator()
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        return run_of(Fit(), model, optimizer=optimizer, scheduler=Decay(optimizer))[0], nn.ParameterList(
            model.parameters()
        )

    assert_exact(build, tmp_path)
    fresh = Operator()
    activation = fresh.activation
    assert ts.load(tmp_path, fresh).calls == 9 and fresh.activation is activation


def test_an_entry_that_the_run_has_changed_is_named(tmp_path):
    class Noting(Operator):
        def get_extra_state(self):
            return {**super().get_extra_state(), "notes": argparse.Namespace(calls=self.calls, rule=len)}

    with pytest.warns(UserWarning, match=r"module\._extra_state\.notes is in a state_dict"):
        go(run_of(Fit(), Noting())[0], tmp_path / "named")
    go(run_of(Fit(), Noting())[0], tmp_path / "ignored", ignore=["module._extra_state.notes"])


def test_one_whose_changes_cannot_be_seen_is_refused_before_any_training(tmp_path):
    model = Operator(threading.Lock())
    with pytest.raises(ts.CheckpointError, match="cannot be saved"):
        go(run_of(Fit(), model)[0], tmp_path)
    assert model.calls == 0


class Scan(torch.Tensor):
    pass


def test_tensors_of_a_subclass_are_saved_as_their_values(tmp_path):
    def build():
        model = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2))
        model[1].running_mean = model[1].running_mean.as_subclass(Scan)
        data = [tuple(tensor.as_subclass(Scan) for tensor in pairs(seed=seed)) for seed in range(3)]
        return run_of(Fit(), model, data, accumulate=2)[0] | ts.EarlyStop("loss", 9, restore=True), model

    assert_exact(build, tmp_path / "exact")
    run, model = build()
    go(run, tmp_path / "best", best="loss")
    loaded = ts.load(tmp_path / "best", build()[1], best=True)
    assert type(loaded[1].running_mean) is Scan and torch.equal(loaded[1].running_mean, model[1].running_mean)

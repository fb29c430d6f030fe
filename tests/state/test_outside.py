"""What the pipe reaches only through a closure or a global, and what ``also`` names."""

import collections
import copy
import functools
import random
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.swa_utils import SWALR, AveragedModel
from torchmetrics import MeanMetric

import torchsteps as ts
from tests.resuming import unbroken, with_stops
from tests.state.trials import Fit, assert_exact, go, listening, pairs, run_of, seeded

pytestmark = pytest.mark.filterwarnings("error")


class Accountant:
    """Its state_dict has all of its state."""

    def __init__(self):
        self.spent = 0

    def __call__(self):
        self.spent += 1
        return self.spent

    def state_dict(self):
        return {"spent": self.spent}

    def load_state_dict(self, state):
        self.spent = state["spent"]


def use(accountant, step=None):
    return accountant()


def by_closure(thing):
    return lambda step: thing()


def by_inner_function(thing):
    def inner():
        return thing()

    return lambda step: inner()


def by_decorator(thing):
    return torch.no_grad()(by_closure(thing))


def by_container(thing):
    things = {"all": [types.SimpleNamespace(one=thing)]}
    return lambda step: things["all"][0].one()


def by_class_attribute(thing):
    class Shared:
        one = thing

    return lambda step: Shared.one()


def by_global(thing, code="lambda step: thing()"):
    return eval(code, {"__name__": "__main__", "thing": thing})


def by_module(thing):
    module = types.ModuleType("settings")
    module.accountant = thing
    return by_global(module, "lambda step: thing.accountant()")


def by_comprehension(thing):
    return by_global(thing, "lambda step: sum(thing() for _ in 'a')")


def by_default(thing):
    return lambda step, thing=thing: thing()


def by_partial(thing):
    return functools.partial(use, thing)


def by_bound_method(thing):
    return types.MethodType(use, thing)


WAYS = [function for name, function in globals().items() if name.startswith("by_")]


@pytest.mark.parametrize("way", WAYS)
def test_each_way_from_a_step_to_something_with_a_state_dict(way, tmp_path):
    assert_exact(lambda: run_of(Fit(way(Accountant()))), tmp_path, stops=[2])


def test_the_methods_of_a_step_and_of_a_module_lead_there_too(tmp_path):
    def build():
        first, second = Accountant(), Accountant()

        class Step(Fit):
            def forward(self, module, inputs, targets):
                return super().forward(module, inputs, targets) / self.divisor

            @property
            def divisor(self):
                return first()

        class Model(nn.Linear):
            def forward(self, inputs):
                return super().forward(inputs) / second()

        return run_of(Step(), Model(4, 2))

    assert_exact(build, tmp_path)


def swa():
    model = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2))
    optimizer, average = torch.optim.SGD(model.parameters(), 0.05), AveragedModel(model)
    scheduler = SWALR(optimizer, 0.01, anneal_epochs=2)

    def fold(record):
        average.update_parameters(model)
        scheduler.step()

    return run_of(Fit(), model, optimizer=optimizer)[0] | fold, (model, average)


def teacher():
    model = nn.Linear(4, 2)
    target = copy.deepcopy(model).requires_grad_(False)

    def follow(step):
        target.weight.data.lerp_(model.weight.data, 0.5)
        return target.weight.sum()

    return run_of(Fit(follow), model)[0], (model, target)


def side_training(every=1):
    probe = nn.Linear(4, 2)
    optimizer = torch.optim.Adam(probe.parameters(), 0.1)

    def train(step):
        (loss := probe(torch.randn(4)).square().sum()).backward()
        if step.context.step % every == every - 1:
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    return run_of(Fit(train))


def temperature():
    log_alpha = torch.zeros((), requires_grad=True)
    optimizer = torch.optim.Adam([log_alpha], 0.1)

    def tune(step):
        optimizer.zero_grad()
        (log_alpha - torch.rand(())).square().backward()
        optimizer.step()
        return log_alpha.detach()

    return run_of(Fit(tune))


def trained_tensor():
    class Scaled(Fit):
        def forward(self, module, inputs, targets):
            return super().forward(module, inputs * scale, targets)

    model, scale = nn.Linear(4, 2), torch.ones(4, requires_grad=True)
    return run_of(Scaled(), model, optimizer=torch.optim.Adam([*model.parameters(), scale], 0.1))


def generators():
    first, second, third = random.Random(1), np.random.default_rng(2), torch.Generator()
    return run_of(Fit(lambda step: first.random() + second.random() + torch.rand((), generator=third)))


def activations():
    model, kept = nn.Linear(4, 2), {}
    model.register_forward_hook(lambda module, inputs, output: kept.update(last=output))
    return run_of(Fit(lambda step: kept["last"].detach().sum() if kept else 0), model)


def metric():
    mean = MeanMetric()

    def smooth(step):
        mean.update(torch.rand(()))
        return mean.compute()

    return run_of(Fit(smooth))


def scaler():
    own = torch.amp.GradScaler("cpu", init_scale=2.0, growth_interval=2)
    optimizer = torch.optim.SGD([weight := torch.ones((), requires_grad=True)], 0.1)

    def train(step):
        optimizer.zero_grad()
        own.scale(weight.square()).backward()
        own.step(optimizer)
        own.update()
        return own.get_scale()

    return run_of(Fit(train))


def counting_module():
    class Noise(nn.Module):
        calls = 0

        def forward(self):
            self.calls += 1
            return self.calls

    noise = Noise()
    return run_of(Fit(lambda step: noise()))


def hook_of_an_optimizer():
    def follow(*_):
        average.update_parameters(model)

    average = AveragedModel(model := nn.Linear(4, 2))
    (optimizer := torch.optim.SGD(model.parameters(), 0.05)).register_step_post_hook(follow)
    return run_of(Fit(), model, optimizer=optimizer)[0], (model, average)


def hook_of_a_parameter():
    model, accountant = nn.Linear(4, 2), Accountant()
    model.weight.register_hook(lambda gradient: gradient / accountant())
    return run_of(Fit(), model)


def waiting_gradients():
    return side_training(every=3)


UNASKED = [swa, teacher, side_training, waiting_gradients, temperature, trained_tensor]
UNASKED += [generators, activations, metric, scaler, counting_module, hook_of_an_optimizer, hook_of_a_parameter]


@pytest.mark.parametrize("build", UNASKED)
def test_what_is_saved_unasked(build, tmp_path):
    assert_exact(build, tmp_path)


def test_a_module_that_the_run_only_reads_stays_the_scripts_and_takes_no_room(tmp_path):
    for value in 1.0, 2.0:
        frozen = nn.Linear(300, 300).requires_grad_(False)
        frozen.bias.fill_(value)
        go(run_of(Fit(lambda step, frozen=frozen: frozen.bias[0]))[0], tmp_path, stop=2)
    assert frozen.bias[0] == 2
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < frozen.weight.nbytes


def test_two_variables_of_one_name_are_told_apart(tmp_path):
    def build():
        first, second = by_closure(Accountant()), by_closure(Accountant())
        return run_of(Fit(lambda step: first(step) * first(step) + second(step)))

    assert_exact(build, tmp_path)


def test_state_of_a_variable_that_was_renamed_is_not_dropped_in_silence(tmp_path):
    go(run_of(Fit(by_closure(Accountant())))[0], tmp_path, stop=2)
    renamed = Accountant()
    with listening() as said:
        go(run_of(Fit(lambda step: renamed()))[0], tmp_path, stop=2)
    assert len(said) == 1 and "thing" in said[0]


class World:
    def __init__(self):
        self.place, self.rng = np.zeros(2), np.random.default_rng(0)

    def move(self):
        self.place = self.place + self.rng.random(2)
        return self.place.sum()


def bump(thing):
    thing[0] += 1
    return thing[0]


NAMED = {
    "an object": (World, World.move),
    "a state_dict": (Accountant, use),
    "a module": (lambda: nn.BatchNorm1d(1), lambda norm: norm(torch.rand(2, 1)) is None or norm.running_mean[0]),
    "a dict": (lambda: {0: 0}, bump),
    "a list that grows": (list, lambda log: log.append(0) or len(log)),
    "a deque": (lambda: collections.deque([0], 2), bump),
    "a tuple of things": (lambda: ([0], World()), lambda pair: bump(pair[0]) + pair[1].move()),
    "a tensor": (lambda: torch.zeros(2), bump),
    "an array": (lambda: np.zeros(2), bump),
    "a generator": (lambda: random.Random(0), random.Random.random),
}


@pytest.mark.parametrize(("kind", "is_hidden"), [*((x, False) for x in NAMED), ("an object", True), ("a module", True)])
def test_also_saves_what_it_names_whether_the_pipe_leads_to_it_or_not(kind, is_hidden, tmp_path, monkeypatch):
    make, function = NAMED[kind]
    also = {}

    @seeded
    def build():
        thing = also["thing"] = make()
        monkeypatch.setattr(sys, "hidden_thing", thing, raising=False)
        return run_of(Fit((lambda step: function(sys.hidden_thing)) if is_hidden else (lambda step: function(thing))))

    assert with_stops(build, tmp_path, [2, 3], also=also) == unbroken(build)[0]


def test_a_named_thing_keeps_its_state_when_its_variable_is_renamed(tmp_path):
    old, new = Accountant(), Accountant()
    go(run_of(Fit(lambda step: old()))[0], tmp_path, stop=2, also={"budget": old})
    go(run_of(Fit(lambda step: new()))[0], tmp_path, also={"budget": new})
    assert new.spent == 9


def test_a_stage_that_a_function_runs_by_itself_has_its_weights_saved(tmp_path):
    def build():
        probe = nn.Linear(4, 2)
        inner = Fit() | ts.Optimize(torch.optim.Adam(probe.parameters())) | ts.Iteration(probe, [pairs()])
        run, model = run_of(Fit())
        return run | (lambda record: {**record, "probe": inner.run(verbose=False).last["loss"]}), (model, probe)

    assert_exact(build, tmp_path)

"""A model whose structure the run has changed is never loaded in part, and resumes exactly once it is rebuilt."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import torchsteps as ts
from tests.common import assert_same, weights
from tests.resuming import StopAt, outcome, unbroken
from tests.state.trials import Fit, go, run_of, seeded

pytestmark = pytest.mark.filterwarnings("error")


class Halved(nn.Module):
    def forward(self, weight):
        return weight / 2


def retrained(change):
    def both(model, optimizer):
        change(model)
        for parameter in set(optimizer.state) - set(model.parameters()):
            del optimizer.state[parameter]
        optimizer.param_groups[0]["params"] = list(model.parameters())

    return both


def widen(model):
    model[0], model[2] = nn.Linear(4, 9), nn.Linear(9, 2)


def deepen(model, optimizer):
    model.append(nn.Linear(2, 2))
    optimizer.add_param_group({"params": model[3].parameters(), "lr": 0.02})


def add_parameter(model, optimizer):
    model[0].gain = nn.Parameter(torch.ones(2))
    optimizer.add_param_group({"params": [model[0].gain]})


# What the run does after its first epoch, and a difference that the refusal names.
CHANGES = {
    "pruned": (lambda model, _: prune.l1_unstructured(model[0], "weight", 0.5), "0.weight_orig is only in the"),
    "parametrized": (
        lambda model, _: parametrize.register_parametrization(model[0], "weight", Halved()),
        "0.parametrizations.weight.original is only in the",
    ),
    "spectral norm": (lambda model, _: parametrizations.spectral_norm(model[0]), "0.weight is not in the"),
    "weight norm": (retrained(lambda model: parametrizations.weight_norm(model[0])), "0.weight is not in the"),
    "deeper": (deepen, "3.weight is only in the"),
    "wider": (retrained(widen), "0.weight was saved as (9, 4), and is (8, 4) here"),
    "shallower": (retrained(lambda model: model.pop(2) and model.append(nn.AdaptiveAvgPool1d(2))), "2.weight"),
    "a new parameter": (add_parameter, "0.gain is only in the"),
    "another activation": (lambda model, _: model.__setitem__(1, nn.ReLU()), "1 is a ReLU in the checkpoint"),
}


@seeded
def build(change, is_rebuilt=False, **options):
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    if is_rebuilt:
        change(model, optimizer)

    def restructure(record):
        if record.epoch == 0:
            change(model, optimizer)

    step = Fit(lambda step: setattr(step, "count", step.count + 1) or step.count, count=0)
    return run_of(step, model, optimizer=optimizer, clip_norm=0.5, **options)[0] | restructure, model


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.mark.parametrize("kind", CHANGES)
def test_it_is_refused_before_anything_changes_and_is_exact_when_rebuilt(kind, tmp_path):
    change, difference = CHANGES[kind]
    expected = unbroken(lambda: build(change))[0]
    go(build(change)[0], tmp_path, stop=5)
    run, model = build(change)
    before, saved, random_state = weights(model), files(tmp_path), torch.get_rng_state()
    with pytest.raises(ts.CheckpointError, match="nothing was loaded") as refusal:
        go(run, tmp_path)
    assert difference in str(refusal.value) and "build the same structure before run()" in str(refusal.value)
    assert_same(weights(model), before)
    assert run[Fit].count == 0 and not run[ts.Optimize].optimizer.state
    assert files(tmp_path) == saved and torch.equal(torch.get_rng_state(), random_state)
    go(build(change, is_rebuilt=True)[0], tmp_path, stop=1)
    with pytest.raises(ts.CheckpointError, match="nothing was loaded"):
        go(build(change)[0], tmp_path)
    run, model = build(change, is_rebuilt=True)
    assert outcome(go(run, tmp_path), model) == expected


@pytest.mark.parametrize("kind", ["pruned", "parametrized", "deeper", "wider"])
def test_a_structure_that_is_rebuilt_too_early_is_refused(kind, tmp_path):
    change = CHANGES[kind][0]
    go(build(change)[0], tmp_path, stop=2)
    with pytest.raises(ts.CheckpointError):
        go(build(change, is_rebuilt=True)[0], tmp_path)


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("kind", ["pruned", "deeper", "wider"])
def test_force_loads_what_fits_and_says_what_does_not(kind, accumulate, tmp_path):
    change, difference = CHANGES[kind]
    first, saved = build(change, accumulate=accumulate)
    go(first, tmp_path, stop=5)
    run, model = build(change, accumulate=accumulate)
    with pytest.warns(UserWarning, match="whatever fits") as said:
        (run := run | StopAt(0) | ts.Checkpoint(tmp_path, resume="force")).run(verbose=False)
    assert difference in str(said[0].message) and torch.equal(model[2].bias, saved[2].bias)
    assert len(run.run(verbose=False).state_loss_map) == 9 // accumulate


def test_a_module_that_a_step_makes_on_the_way_is_made_again(tmp_path):
    def function(step):
        if not hasattr(step, "probe"):
            step.probe = nn.Linear(1, 1)
        return step.probe.bias.data.add_(1)[0]

    expected = unbroken(seeded(lambda: run_of(Fit(function))))[0]
    go(seeded(lambda: run_of(Fit(function)))()[0], tmp_path, stop=2)
    run, model = seeded(lambda: run_of(Fit(function)))()
    assert outcome(go(run, tmp_path), model) == expected


@pytest.mark.parametrize(
    ("value", "words"), [(torch.zeros(3), r"shape \(2,\), and has \(3,\)"), ([0, 0], "was a Tensor, and is a list")]
)
def test_an_attribute_that_no_longer_fits_is_refused(value, words, tmp_path):
    go(run_of(Fit(lambda step: step.queue.add_(1)[0], queue=torch.zeros(2)))[0], tmp_path, stop=2)
    with pytest.raises(ts.CheckpointError, match=f"(?s)nothing was loaded.*Fit.queue: .*{words}"):
        go(run_of(Fit(queue=value))[0], tmp_path)


def test_a_module_outside_the_pipe_is_not_loaded_in_part_either(tmp_path):
    def run():
        side = nn.Linear(2, 2)
        return run_of(Fit())[0] | (lambda record: prune.l1_unstructured(side, "weight", 1) and None)

    go(run(), tmp_path, stop=5)
    with pytest.raises(ts.CheckpointError, match="side: weight_orig is only in the checkpoint"):
        go(run(), tmp_path)

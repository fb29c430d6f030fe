import subprocess
import sys

import pytest
import torch
from torch import nn

import torchsteps as ts
from tests.common import assert_same, dataset, linear, weights
from torchsteps.support import randomness

D = ts.descent


def fused(descent, params):
    return descent.get_optimizer(params).param_groups[0].get("fused")


@pytest.mark.parametrize("name", ["Adam", "AdamW", "SGD", "LBFGS"])
def test_builds_torchs_optimizer_with_its_defaults(name):
    kind, parameters = getattr(torch.optim, name), list(linear().parameters())
    built = getattr(D, name)().get_optimizer(iter(parameters))
    assert type(built) is kind
    assert {**built.defaults, "fused": None} == {**kind(parameters).defaults, "fused": None}
    assert getattr(D, name)(0.25).get_optimizer(parameters).param_groups[0]["lr"] == 0.25


def test_wraps_any_class_and_builds_a_new_optimizer_each_time():
    descent, model = D.Torch(torch.optim.RMSprop, lr=0.5, alpha=0.8), linear()
    first, second = descent.get_optimizer(model.parameters()), descent.get_optimizer(model.parameters())
    assert first is not second and type(first) is torch.optim.RMSprop and first.defaults["alpha"] == 0.8
    assert repr(descent) == "Torch(RMSprop, lr=0.5, alpha=0.8)"


def test_groups_keep_their_settings_and_the_callers_dicts_stay_as_they_were():
    model = linear()
    groups = [{"params": [model.weight]}, {"params": [model.bias], "lr": 0.5}]
    built = D.Adam(0.1).get_optimizer(groups)
    assert [(group["lr"], group["fused"]) for group in built.param_groups] == [(0.1, True), (0.5, True)]
    assert [set(group) for group in groups] == [{"params"}, {"params", "lr"}]
    assert D.Adam().get_optimizer(model.named_parameters()).param_groups[0]["param_names"] == ["weight", "bias"]


@pytest.mark.parametrize("descent", [D.Adam(), D.AdamW(), D.SGD(), D.Torch(torch.optim.Adagrad)], ids=repr)
def test_fused_only_where_it_is_safe(descent):
    assert fused(descent, linear().parameters()) and fused(descent, linear().double().parameters())
    unsafe = torch.zeros(2, dtype=torch.cfloat), torch.zeros(2).bfloat16(), torch.zeros(2, device="meta")
    for tensor in (*unsafe, torch.zeros(4, 4)[:, ::2]):
        assert not fused(descent, [nn.Parameter(torch.zeros(2)), nn.Parameter(tensor)])


def test_the_users_choice_of_kernel_stands():
    assert fused(D.Adam(fused=False), linear().parameters()) is False
    for options in {"foreach": True}, {"foreach": False}, {"differentiable": True}:
        assert fused(D.Adam(**options), linear().parameters()) is None


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adagrad])
def test_sparse_gradients_train(kind):
    results = []
    for build in D.Torch(kind, lr=0.1).get_optimizer, lambda params: kind(params, lr=0.1):
        ts.seed(0)
        table = nn.Embedding(5, 2, sparse=True)
        optimizer = build(table.parameters())
        table(torch.tensor([1, 3])).square().sum().backward()
        optimizer.step()
        results.append(weights(table))
    assert_same(*results)


def test_momentum_for_a_weight_that_gets_its_first_gradient_late():
    early, late = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))
    optimizer = D.SGD(1.0, momentum=0.5).get_optimizer([early, late])
    for loss in lambda: early.sum(), lambda: (early + late).sum():
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    assert (early.item(), late.item()) == (-2.5, -1.0)


def test_lazy_modules_train():
    model = nn.LazyLinear(3)
    report = ts.Trainer(config=ts.TrainConfig(verbose=False)).train(model, nn.CrossEntropyLoss(), dataset(), 8)
    assert len(report.state_loss_map) == 3 and model.weight.shape == (3, 4)


def test_gradient_free_builds_the_named_search():
    assert type(D.GradientFree("SPSA", lr=0.5).get_optimizer(linear().parameters())) is ts.SPSA
    built = D.GradientFree("DE", sigma=2).get_optimizer(linear().parameters())
    assert type(built) is ts.Nevergrad and (built.defaults["algorithm"], built.defaults["sigma"]) == ("DE", 2)


def test_making_a_descent_draws_no_random_number():
    before = randomness.capture()
    D.Adam(), D.GradientFree("CMA"), D.GradientFree("SPSA")
    assert randomness.same(before, randomness.capture())


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: D.Adam(learning_rate=1), "no option 'learning_rate'.*'lr', 'betas'"),
        (lambda: D.Adam(lr=-1), "Invalid learning rate"),
        (lambda: D.SGD(nesterov=True), "momentum"),
        (lambda: D.Torch("Adam"), "optimizer's class"),
        (lambda: D.Torch(torch.optim.SGD(linear().parameters())), "optimizer's class"),
        (lambda: D.Adam().get_optimizer(linear()), r"model.parameters\(\)"),
        (lambda: D.GradientFree("cma"), "Did you mean 'CMA'.*'SPSA'.*'OnePlusOne'"),
        (lambda: D.GradientFree("CMA", lr=0.1), "no option 'lr'.*'sigma'"),
        (lambda: D.GradientFree("SPSA", perturbation=0), "perturbation must be a number above 0"),
    ],
)
def test_mistakes_fail_at_once(make, words):
    with pytest.raises(ts.PipeError, match=words):
        make()


def test_a_missing_nevergrad_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "nevergrad", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[search\]"'):
        D.GradientFree("CMA")
    assert repr(D.GradientFree("SPSA")) == "GradientFree('SPSA')"


@pytest.mark.slow
def test_a_script_ends_although_its_search_runs_in_a_thread():
    script = (
        "import torch, torchsteps as ts\n"
        "weight = torch.ones(3, requires_grad=True)\n"
        "optimizer = ts.descent.GradientFree('Powell').get_optimizer([weight])\n"
        "optimizer.step(lambda: weight.square().sum())\n"
    )
    assert subprocess.run([sys.executable, "-c", script], timeout=120).returncode == 0

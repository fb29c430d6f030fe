"""An edited script wins, or is refused: layers, criteria, metrics, watched names, and the order of things."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim import SGD, Adam, lr_scheduler
from torchmetrics import MeanAbsoluteError, MeanSquaredError

import torchsteps as ts
from tests.resuming import outcome, unbroken
from tests.state.trials import go, listening, pairs, seeded

pytestmark = pytest.mark.filterwarnings("error")


class Learn(ts.steps.Train):
    def forward(self, module, inputs, targets):
        outputs = module(inputs)
        return self.criterion(outputs, targets), outputs, targets


@seeded
def script(*ops, layer=None, criterion=functional.mse_loss, metric=None, model=None, epochs=2, ema=None):
    model = model or nn.Sequential(nn.Linear(4, 4), nn.ReLU() if layer is None else layer, nn.Linear(4, 2))
    stage = Learn(criterion) | ts.Optimize(SGD(model.parameters(), 0.05)) | ts.Iteration(model, [pairs()] * 3)
    if ema is not None:
        stage = stage | ts.EMA(model, ema)
    if metric is not None:
        stage = stage | {"score": metric}
    return ts.pipe(stage, ts.Epoch(epochs), *ops)


def of_outputs(metric):
    return ts.Select(1, 2) | metric


def pool(stride):
    return nn.Sequential(nn.MaxPool1d(3, stride, 1), nn.AdaptiveAvgPool1d(4))


# The argument, its old and its new value, and what the refusal says.
EDITS = {
    "activation": ("layer", nn.ReLU, nn.Tanh, "layer 1 was ReLU, and is now Tanh"),
    "one more layer": ("layer", nn.Sequential, lambda: nn.Sequential(nn.ReLU()), "1.0 was absent, and is now ReLU"),
    "dropout": ("layer", lambda: nn.Dropout(0.1), lambda: nn.Dropout(0.2), "p was 0.1, and is now 0.2"),
    "stride": ("layer", lambda: pool(1), lambda: pool(2), "stride was 1, and is now 2"),
    "criterion": ("criterion", nn.MSELoss, nn.L1Loss, "criterion was MSELoss, and is now L1Loss"),
    "its setting": ("criterion", nn.HuberLoss, lambda: nn.HuberLoss(delta=2.0), "delta was 1.0, and is now 2.0"),
    "its weights": (
        "criterion",
        lambda: nn.BCEWithLogitsLoss(torch.ones(2)),
        lambda: nn.BCEWithLogitsLoss(torch.tensor([1.0, 3.0])),
        "weight was [1, 1], and is now [1, 3]",
    ),
    "function": ("criterion", lambda: functional.mse_loss, lambda: functional.l1_loss, "was mse_loss, and is now l1"),
    "partial": (
        "criterion",
        lambda: functools.partial(functional.huber_loss, delta=1),
        lambda: functools.partial(functional.huber_loss, delta=2),
        "delta was 1, and is now 2",
    ),
    "metric": (
        "metric",
        lambda: of_outputs(MeanSquaredError()),
        lambda: of_outputs(MeanAbsoluteError()),
        "score was MeanSquaredError, and is now MeanAbsoluteError",
    ),
    "its option": (
        "metric",
        lambda: of_outputs(MeanSquaredError()),
        lambda: of_outputs(MeanSquaredError(squared=False)),
        "squared was True, and is now False",
    ),
    "a sum": ("metric", lambda: ts.Select(0) | ts.Mean(), lambda: ts.Select(0) | ts.Sum(), "was Mean, and is now Sum"),
    "decay": ("ema", lambda: 0.9, lambda: 0.5, "decay was 0.9, and is now 0.5"),
}


SETTINGS = ["dropout", "stride", "its setting", "its weights", "partial", "decay"]


@pytest.mark.parametrize("kind", SETTINGS)
def test_a_setting_wins_while_there_is_training_left_and_never_gets_the_old_result(kind, tmp_path):
    argument, old, new, words = EDITS[kind]
    go(script(**{argument: old()}), tmp_path)
    with pytest.raises(ts.CheckpointError, match="another experiment") as refusal:
        go(script(**{argument: new()}), tmp_path)
    assert words in str(refusal.value)
    assert len(go(script(**{argument: new()}, epochs=3), tmp_path).state_loss_map) == 9
    with pytest.raises(ts.CheckpointError, match="another experiment"):
        go(script(**{argument: old()}, epochs=3), tmp_path)


def test_edited_weights_of_a_loss_are_not_overwritten_by_the_saved_ones(tmp_path):
    go(script(criterion=nn.BCEWithLogitsLoss(torch.ones(2))), tmp_path, stop=2)
    go(script(criterion=(edited := nn.BCEWithLogitsLoss(torch.tensor([1.0, 3.0])))), tmp_path)
    assert edited.weight.tolist() == [1, 3]


@pytest.mark.parametrize("kind", [kind for kind in EDITS if kind not in SETTINGS])
def test_it_is_refused_the_same_script_is_not_and_force_makes_it_the_experiment(kind, tmp_path):
    argument, old, new, words = EDITS[kind]
    go(script(**{argument: old()}), tmp_path, stop=1)
    go(script(**{argument: old()}), tmp_path, stop=1)
    with pytest.raises(ts.CheckpointError, match="another experiment") as refusal:
        go(script(**{argument: new()}), tmp_path)
    assert words in str(refusal.value)
    with pytest.warns(UserWarning, match="whatever fits"):
        go(script(**{argument: new()}), tmp_path, stop=1, resume="force")
    assert len(go(script(**{argument: new()}), tmp_path).state_loss_map) == 6


def test_a_branch_takes_another_dropout_rate_and_refuses_another_layer(tmp_path):
    go(script(layer=nn.Dropout(0.1)), tmp_path / "parent", stop=2)
    assert len(go(script(layer=nn.Dropout(0.2)), tmp_path / "a", start_from=tmp_path / "parent").state_loss_map) == 6
    with pytest.raises(ts.CheckpointError, match="was Dropout, and is now Tanh"):
        go(script(layer=nn.Tanh()), tmp_path / "b", start_from=tmp_path / "parent")


def test_what_leaves_the_numbers_alone_is_no_other_experiment(tmp_path):
    expected = script().run(verbose=False).history
    go(script(), tmp_path, stop=2)
    assert go(script(layer=nn.DataParallel(nn.ReLU(inplace=True))), tmp_path).history == expected


def test_a_setting_that_another_torch_lacks_or_adds_is_not_compared(tmp_path):
    older = nn.LeakyReLU(0.5)
    older.forward = functional.leaky_relu
    del older.negative_slope
    go(script(layer=older), tmp_path, stop=2)
    assert len(go(script(layer=nn.LeakyReLU()), tmp_path).state_loss_map) == 6


@pytest.mark.parametrize("is_notebook", [False, True])
def test_the_runs_own_changes_and_lazy_layers_are_no_edit(is_notebook, tmp_path):
    @seeded
    def build(model=None):
        model = model or nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.Dropout(0.5), nn.Linear(4, 2))

        def anneal(record):
            model[2].p /= 2

        return script(anneal, model=model, epochs=3), model

    expected = unbroken(build)[0]
    run, model = build()
    go(run, tmp_path, stop=5)
    run, model = build(model if is_notebook else None)
    assert outcome(go(run, tmp_path), model) == expected


def two_values(record):
    return {"low": -record.epoch, "high": 100 - record.epoch, "flat": 1}


@pytest.mark.parametrize(("before", "epochs_before"), [("low", 3), ("flat", 2)])
def test_early_stop_with_another_monitor_starts_again_even_if_it_had_ended_the_run(before, epochs_before, tmp_path):
    first = go(script(two_values, ts.EarlyStop(before, 1), epochs=6), tmp_path, stop=12)
    assert len(first.history["high"]) == epochs_before
    with pytest.warns(UserWarning, match=f"watched '{before}' so far, and now watches 'high'"):
        report = go(script(two_values, ts.EarlyStop("high", 1), epochs=6), tmp_path)
    assert report.stop_reason is None and len(report.history["high"]) == 6


def test_a_plateau_schedule_with_another_monitor_starts_again(tmp_path):
    def rate_after(monitor, epochs):
        run = script(two_values, epochs=epochs)
        optimizer = run[ts.Optimize].optimizer
        go(run | ts.Schedule(lr_scheduler.ReduceLROnPlateau(optimizer, patience=0), monitor), tmp_path)
        return optimizer.param_groups[0]["lr"]

    rate_after("low", 2)
    with pytest.warns(UserWarning, match="now watches 'high'"):
        assert rate_after("high", 4) == 0.05


def test_early_stop_that_went_by_the_lowest_value_notices_another_mode(tmp_path):
    go(script(two_values, ts.EarlyStop("high", 9)), tmp_path)
    with pytest.warns(UserWarning, match="gone by mode='min'"):
        go(script(two_values, ts.EarlyStop("high", 9, "max"), epochs=3), tmp_path)


def test_a_forced_metric_does_not_compete_with_the_best_of_the_old_one(tmp_path):
    def run(accumulator, epochs, **options):
        pipe = script(ts.EarlyStop("score", 1), metric=ts.Select(0) | accumulator, epochs=epochs)
        return go(pipe, tmp_path, best="score", **options)

    run(ts.Mean(), 2)
    with listening() as said:
        assert run(ts.Sum(), 4, resume="force").stop_reason is None
    assert any("the best value starts again" in text for text in said)


@pytest.mark.parametrize("now", [(3, 2), (3,), (5, 2, 3)])
def test_a_piece_never_gets_the_state_of_its_twin(now, tmp_path):
    def run(*windows):
        return script(metric=ts.pipe(ts.Select(0), *(ts.Mean(every=n) for n in windows)))

    go(run(2, 3), tmp_path, stop=1)
    go(run(2, 3), tmp_path, stop=1)
    with pytest.raises(ts.CheckpointError, match=r"Mean\(every=3\) was score/Mean#2, and is now"):
        go(run(*now), tmp_path)


class Distance(ts.steps.Train):
    def forward(self, points, batch):
        return (points["a"] - 1).square().sum() + (points["b"] * points["a"] + 5).square().sum()


@seeded
def of_points(optimize):
    points = {name: torch.randn(2, requires_grad=True) for name in "ab"}
    return Distance() | optimize(**points) | ts.Iteration(points, None, batches=6) | ts.Epoch(1)


def test_tensors_with_no_module_find_their_state_in_any_order(tmp_path):
    def run(order):
        return of_points(lambda **points: ts.Optimize(Adam([points[name] for name in order], 0.1), accumulate=2))

    expected = run("ab").run(verbose=False).state_loss_map
    go(run("ab"), tmp_path, stop=3)
    assert go(run("ba"), tmp_path).state_loss_map == expected


def two_schedules(a, b, is_swapped):
    first, second = Adam([a]), Adam([b])
    stepped, decaying = (second, first) if is_swapped else (first, second)
    schedulers = [lr_scheduler.StepLR(stepped, 2), lr_scheduler.ExponentialLR(decaying, 0.5)]
    return ts.Optimize([first, second], scheduler=schedulers)


SWAPS = {
    "groups": lambda a, b, is_swapped: ts.Optimize(Adam([{"params": [x]} for x in ([b, a] if is_swapped else [a, b])])),
    "optimizers": lambda a, b, is_swapped: ts.Optimize([Adam([x]) for x in ([b, a] if is_swapped else [a, b])]),
    "schedulers": two_schedules,
}


@pytest.mark.parametrize("kind", SWAPS)
def test_things_that_have_changed_places_are_refused(kind, tmp_path):
    go(of_points(functools.partial(SWAPS[kind], is_swapped=False)), tmp_path, stop=3)
    with pytest.raises(ts.CheckpointError, match=r"is in its group|optimizer was"):
        go(of_points(functools.partial(SWAPS[kind], is_swapped=True)), tmp_path)

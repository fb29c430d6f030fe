"""Which way a watched value gets better, where no mode says so."""

import shutil
import warnings

import pytest
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torchmetrics import MeanMetric, MetricCollection, wrappers
from torchmetrics.classification import BinaryAccuracy, BinaryHammingDistance, MulticlassAccuracy

import torchsteps as ts
from tests.common import Kit, assert_same, linear, over, quiet, weights

HITS = (2, 4, 1, 3)  # of five, in each epoch


def valid():
    return over([(torch.tensor([1] * n + [0] * (5 - n)), torch.ones(5, dtype=int)) for n in HITS], batches=1)


def both():
    return {"up": BinaryAccuracy(), "down": BinaryHammingDistance()}


def share(pair):
    return pair[0].float().mean()


def marked(pair):
    return share(pair)


marked.higher_is_better = True


def by_task(pair):
    return ts.Args(*(dict.fromkeys(("up", "down"), part) for part in pair))


def classwise():
    return wrappers.ClasswiseWrapper(MulticlassAccuracy(2, average=None), prefix="class")


def logs(record):
    return {"v/extra": record["v"]}


def plateau(mode):
    return ReduceLROnPlateau(Kit(linear).optimizer, mode)


PIPES = {
    "dict": (lambda: valid() | both(), "v/up", max),
    "lower": (lambda: valid() | both(), "v/down", min),
    "the name says nothing": (lambda: valid() | {"loss": ts.Select(0, 1) | BinaryAccuracy()}, "v/loss", max),
    "nor does this": (lambda: valid() | {"accuracy": share | ts.Mean()}, "v/accuracy", min),
    "bare": (lambda: valid() | BinaryAccuracy(), "v", max),
    "nested, and under Every": (lambda: ts.Every(1, valid() | {"a": {"b": BinaryAccuracy()}}), "v/a/b", max),
    "renamed": (lambda: valid() | both() | {"down": ts.Select("up")}, "v/down", max),
    "collection": (lambda: valid() | MetricCollection(both(), prefix="x_"), "v/x_up", max),
    "its other member": (lambda: valid() | {"all": MetricCollection(both())}, "v/all/down", min),
    "picked": (lambda: valid() | {"one": ts.pipe(MetricCollection(both()), ts.Select("up"))}, "v/one", max),
    "beside one": (lambda: valid() | {"": classwise(), "mean": share | ts.Mean()}, "v/mean", min),
    "a member's dict": (lambda: valid() | MetricCollection([classwise(), BinaryHammingDistance()]), "v/class1", max),
    "wrapper": (lambda: valid() | {"m": wrappers.MinMaxMetric(BinaryAccuracy())}, "v/m/raw", max),
    "tasks": (lambda: valid() | by_task | wrappers.MultitaskWrapper(both()), "v/up", max),
    "percent": (lambda: valid() | {"x": 100 * BinaryAccuracy()}, "v/x", max),
    "errors": (lambda: valid() | {"x": (1 - BinaryAccuracy()) / 2}, "v/x", min),
    "no opinion": (lambda: valid() | share | MeanMetric(), "v", min),
    "function": (lambda: valid() | {"f": marked | ts.Mean()}, "v/f", max),
    "an op that looks": (lambda: valid() | both() | (lambda values: None), "v/up", max),
}


@pytest.mark.parametrize("case", PIPES)
def test_the_metric_that_gives_the_name_tells(case):
    build, name, best = PIPES[case]
    run = {"v": build()} | ts.Epoch(4) | ts.EarlyStop(name, 9)
    values = quiet(run).history[name]
    assert run[ts.EarlyStop].best == best(values) and min(values) < max(values)


def test_ops_after_epoch_may_rename_a_value_or_add_their_own():
    for op, name, best in ({"score": ts.Select("v")}, "score", 0.8), (logs, "v/extra", 0.2):
        run = {"v": valid() | BinaryAccuracy()} | ts.Epoch(4) | op | ts.EarlyStop(name, 9)
        quiet(run)
        assert run[ts.EarlyStop].best == pytest.approx(best)


@pytest.mark.parametrize(
    ("metric", "other", "best"),
    [
        (lambda: share | ts.Mean(), lambda folder: ts.Checkpoint(folder, best="v", mode="max"), 0.8),
        (lambda: share | ts.Mean(), lambda folder: ts.Schedule(plateau("max"), "v"), 0.8),
        (BinaryAccuracy, lambda folder: ts.Checkpoint(folder, best="v", mode="min"), 0.2),
    ],
)
def test_another_piece_that_watches_the_name_tells(metric, other, best, tmp_path):
    run = {"v": valid() | metric()} | ts.Epoch(4) | ts.EarlyStop("v", 9) | other(tmp_path)
    quiet(run)
    assert run[ts.EarlyStop].best == pytest.approx(best)


def test_a_plateau_scheduler_keeps_its_mode_and_is_told_if_that_is_the_wrong_way():
    scheduler = plateau("min")
    run = {"v": valid() | BinaryAccuracy()} | ts.Epoch(4) | ts.Schedule(scheduler, "v") | ts.EarlyStop("v", 9)
    with pytest.warns(UserWarning, match="Build it with mode='max'") as caught:
        quiet(run)
    assert len(caught) == 1 and (scheduler.best, run[ts.EarlyStop].best) == pytest.approx((0.2, 0.8))


@pytest.mark.parametrize(
    "metric", [lambda: ts.pipe(BinaryAccuracy(), lambda x: 1 - x), lambda: BinaryAccuracy() - BinaryAccuracy()]
)
def test_a_value_that_is_computed_from_an_accuracy_needs_a_mode(metric):
    stage = valid() | {"x": metric()}
    with pytest.raises(ts.PipeError, match=r"cannot tell which way 'x' gets better.*Give mode="):
        quiet(run := stage | ts.Epoch(4) | ts.EarlyStop("x", 9))
    assert run[ts.Iteration].progress.total_batches_processed == 0


def saved_run(folder, epochs, mode=None):
    kit, seen = Kit(linear), []
    stages = {"t": kit.train(), "v": valid() | BinaryAccuracy()}
    run = stages | ts.Epoch(epochs) | ts.EarlyStop("v", 9, mode, restore=True) | ts.Checkpoint(folder, best="v")
    quiet(run | (lambda record: seen.append(weights(kit.model))))
    return kit.model, seen


def test_a_run_that_has_gone_the_wrong_way_is_resumed_the_right_way(tmp_path):
    """The second epoch is the best, and is where the first start ends."""
    _, seen = saved_run(tmp_path / "whole", 4)
    assert_same(weights(ts.load(tmp_path / "whole", linear(), best=True)), seen[1])
    saved_run(tmp_path / "run", 2, "min")
    shutil.copytree(tmp_path / "run", tmp_path / "finished")
    with pytest.warns(UserWarning, match="mode='min' for 'v', and now it is 'max'"):
        saved_run(tmp_path / "run", 3)
    with warnings.catch_warnings(action="error"):
        model, _ = saved_run(tmp_path / "run", 4)
    assert_same(weights(model, ts.load(tmp_path / "run", linear(), best=True)), seen[1] * 2)
    with pytest.warns(UserWarning, match="already finished"), pytest.warns(UserWarning, match="is not the best"):
        saved_run(tmp_path / "finished", 2)


def test_a_plain_function_that_rises_as_the_loss_falls_is_not_minimized_in_silence():
    def fit(sign):
        ts.seed(0)
        inputs = torch.randn(64, 2)
        config = ts.TrainConfig(epochs=9, watch="valid/score", patience=4, verbose=False)
        data, metrics = (inputs, inputs.sum(1, True)), {"score": lambda a, b: sign * (a - b).abs().mean()}
        ts.Trainer(ts.descent.SGD(lr=0.1), config=config).fit(
            torch.nn.Linear(2, 1), torch.nn.MSELoss(), data, data, metrics
        )

    with pytest.warns(UserWarning, match="has risen as 'valid/loss' fell"):
        fit(-1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fit(1)

"""A metric with a value for each class has a name for each."""

import csv

import numpy as np
import pytest
import torch
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassRecall

import torchsteps as ts
from tests.common import over, quiet
from tests.resuming import StopAt

# Class 0 is found once in two, class 1 always, and class 2 never.
PAIRS = [(torch.tensor([0, 1]), torch.tensor([0, 0])), (torch.tensor([1, 0]), torch.tensor([1, 2]))]
RECALLS = [0.5, 1.0, 0.0]


def recall(classes=3):
    return MulticlassRecall(classes, average=None)


def by_hand(pair):
    return [float((pair[0][pair[1] == label] == label).float().mean()) for label in range(3)]


def columns(name, times=1):
    return {f"{name}/{label}": [value] * times for label, value in enumerate(RECALLS)}


@pytest.mark.parametrize(
    ("ops", "name"),
    [
        (recall, "value"),
        (lambda: {"recall": recall()}, "recall"),
        (lambda: {"all": MetricCollection({"recall": recall()})}, "all/recall"),
        (lambda: {"list": ts.Collect() | by_hand}, "list"),
        (lambda: ts.Collect() | {"array": lambda pair: np.array(by_hand(pair))}, "array"),
        (lambda: {"dict": ts.Collect() | (lambda pair: {"recall": torch.tensor(by_hand(pair))})}, "dict/recall"),
    ],
)
def test_each_class_is_in_the_history(ops, name):
    assert quiet(over(PAIRS) | ops() | ts.Epoch(2)).history == columns(name, 2)


def test_a_nested_stage_has_them_too():
    stage = over([1, 2]) | {"loss": ts.Mean(), "valid": ts.Every(1, over(PAIRS) | {"recall": recall()})}
    assert quiet({"train": stage} | ts.Epoch(1)).history == {**columns("train/valid/recall", 2), "train/loss": [1.5]}


def test_samples_are_no_classes():
    stage = over(PAIRS) | {"labels": ts.Select(1) | ts.Collect(), "each": ts.Select(0), "n": ts.Select(0) | ts.Sum()}
    assert list(quiet(stage).history) == ["n"]


@pytest.mark.parametrize(("classes", "names"), [(256, 256), (257, 0)])
def test_the_number_of_classes_has_a_limit(classes, names):
    report = quiet(over(PAIRS) | {"recall": recall(classes)})
    assert len(report.history) == names and len(report.last["recall"]) == classes


@pytest.mark.parametrize("stop", range(1, 8))
def test_they_reach_the_writers_and_outlast_a_resume(tmp_path, stop):
    def run(stop, *writers):
        stages = {"first": over(PAIRS) | {"recall": recall()}, "second": over([1])}
        return quiet(ts.pipe(stages, ts.Epoch(2), *writers, StopAt(stop), ts.Checkpoint(tmp_path / "run")))

    run(stop)
    report = run(None, ts.writers.CSV(tmp_path / "log.csv"))
    for found in (report, ts.Report.load(tmp_path / "run")):
        assert found.history == columns("first/recall", 2) and found.last["first/recall"].tolist() == RECALLS
    with (tmp_path / "log.csv").open() as file:
        rows = [[float(row[name]) for name in columns("first/recall")] for row in csv.DictReader(file)]
    assert rows == [RECALLS] * 2


def test_one_class_can_be_watched():
    run = over(PAIRS) | {"recall": recall()} | ts.Epoch(9) | ts.EarlyStop("recall/0", patience=1, mode="max")
    assert quiet(run).stop_reason and run[ts.EarlyStop].best == 0.5


def test_the_classes_share_a_panel_and_stay_out_of_the_printed_lines(tmp_path, capsys):
    stage = over(PAIRS) | {"recall": recall(), "e": ts.Select(0) | (lambda x: x * 1j) | ts.Mean()}
    report = ({"valid": stage} | ts.Epoch(2)).run()
    printed = "".join(capsys.readouterr())
    assert "valid/e 0.0000+0.5000j" in printed and "recall/0" not in printed + repr(report)

    def drawn(*names):
        figure = report.plot(*names, path=tmp_path / "curves.png")
        return {axes.get_title(loc="left"): [line.get_ydata()[0] for line in axes.lines] for axes in figure.axes}

    assert drawn() == {"e": [0, 0.5], "valid/recall": RECALLS}
    assert drawn("recall") == {"valid/recall": RECALLS}

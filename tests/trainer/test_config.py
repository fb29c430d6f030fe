import csv
import dataclasses
import json
import sys

import pytest
from torch import nn

import torchsteps as ts
from tests.common import assert_same, classifier, dataset, weights


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def config(**settings):
    return ts.TrainConfig(**{"epochs": 2, "verbose": False, **settings})


def fit(config, model=None, seed=0, descent=None):
    ts.seed(seed)
    model = classifier() if model is None else model
    report = ts.Trainer(descent, config=config).fit(model, nn.CrossEntropyLoss(), dataset(), dataset(9), batch_size=4)
    return report, model


def rows(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def test_is_frozen_and_nothing_is_written_until_the_run(tmp_path):
    trackers = ["csv", "jsonl"]
    made = config(folder="run", trackers=trackers)
    trackers.clear()
    assert made.trackers == ("csv", "jsonl") and made == config(folder="run", trackers=("csv", "jsonl"))
    with pytest.raises(dataclasses.FrozenInstanceError):
        made.epochs = 3
    ts.Trainer(config=made).pipeline(classifier(), nn.CrossEntropyLoss(), dataset()).check()
    fit(config())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"epochs": 0}, "epochs must be a whole number of 1 or more"),
        ({"epochs": 2.5}, "epochs must be"),
        ({"seed": -1}, "seed must be"),
        ({"seed": 2**64}, "below 2"),
        ({"accumulate": None}, "accumulate must be"),
        ({"clip_norm": float("nan")}, "clip_norm must be a number above 0"),
        ({"precision": 16}, "one of 'float32', 'bfloat16', 'float16'"),
        ({"mode": "minimum"}, "one of 'min', 'max'"),
        ({"mode": "max"}, "Name the value"),
        ({"resume": "yes"}, "one of True, False, 'force'"),
        ({"folder": 3}, "must be a path"),
        ({"folder": ""}, "must be a path"),
        ({"scheduler": "cosine"}, "total_steps"),
        ({"trackers": "excel"}, "one of 'csv', 'jsonl', 'tensorboard', 'mlflow', 'wandb'"),
        ({"trackers": ["csv", "csv"]}, "twice"),
        ({"trackers": ["csv"], "folder": None}, "Add folder"),
        ({"checkpoint_every": 5, "folder": None}, "Add folder"),
        ({"restore_best": True}, "Add patience"),
        ({"callbacks": [3]}, "A callback is a function"),
        ({"watch": "val/loss"}, "Did you mean 'valid/loss'"),
    ],
)
def test_a_wrong_value_fails_before_anything_is_written(settings, words, tmp_path):
    with pytest.raises(ts.PipeError, match=words):
        fit(config(**{"folder": "run", **settings}))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["tensorboard", "mlflow", "wandb"])
def test_a_missing_extra_fails_before_anything_is_written(name, monkeypatch, tmp_path):
    for module in [name, *(module for module in sys.modules if module.startswith(f"{name}."))]:
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf'pip install "\.\[{name}\]"'):
        fit(config(folder="run", trackers=["csv", name]))
    assert not list(tmp_path.iterdir())


def test_the_folder_holds_the_config_the_logs_and_the_checkpoints(tmp_path):
    own = ts.writers.JSONL("own.jsonl")
    report, model = fit(
        config(folder="run", clip_norm=1, trackers=["csv", "tensorboard", own], checkpoint_every=5, keep=9)
    )
    saved = json.loads((tmp_path / "run/config.json").read_text())
    assert (saved["seed"], saved["clip_norm"], saved["descent"]) == (report.seed, 1, "Adam()")
    assert saved["trackers"] == ["csv", "tensorboard", "JSONL"]
    assert [float(row["valid/loss"]) for row in rows("run/metrics.csv")] == report.history["valid/loss"]
    assert json.loads((tmp_path / "run/metrics.csv.json").read_text())["hyperparameters"]["seed"] == report.seed
    assert len((tmp_path / "own.jsonl").read_text().splitlines()) == 2
    assert list(tmp_path.glob("run/tensorboard/events*")) and len(list(tmp_path.glob("run/checkpoint-*"))) == 4
    assert_same(weights(ts.load("run", classifier())), weights(model))
    assert ts.load("run", classifier(), best=True) and ts.Report.load("run").history == report.history


def test_a_validation_that_never_comes_is_not_waited_for():
    assert list(fit(config(folder="run", validate_every=5))[0].history) == ["train/loss"]


def test_a_failed_run_closes_its_logs_and_resumes_exactly_with_its_first_seed(tmp_path):
    failures = [OSError("mine")]

    def fail(record):
        if failures and record.step == 9:
            raise failures.pop()

    expected, whole = fit(config(folder="whole", trackers=["csv"]))
    shared = config(folder="run", trackers=["csv"], checkpoint_every=2, callbacks=[ts.Callback(fail, "batch_end")])
    with pytest.raises(OSError, match="mine"):
        fit(shared)
    assert len(rows("run/metrics.csv")) == 1
    report, model = fit(shared, seed=99)
    assert report.resumed_from and (report.seed, report.history) == (expected.seed, expected.history)
    assert_same(weights(model), weights(whole))
    assert rows("run/metrics.csv") == rows("whole/metrics.csv")
    assert json.loads((tmp_path / "run/config.json").read_text())["seed"] == expected.seed


def test_one_config_serves_two_runs():
    shared = config(seed=3, patience=5)
    (first, one), (second, two) = fit(shared), fit(shared)
    assert first.history == second.history and shared == config(seed=3, patience=5)
    assert_same(weights(one), weights(two))


def test_a_second_model_under_one_config_gets_a_folder_of_its_own():
    shared = config(folder="run", trackers=["csv"])
    first, one = fit(shared)
    with pytest.warns(UserWarning, match="goes to .*run-2"):
        second, two = fit(shared, seed=1)
    assert second.resumed_from is None and second.history != first.history
    assert_same(weights(ts.load("run", classifier()), ts.load("run-2", classifier())), weights(one, two))

    longer, _ = fit(dataclasses.replace(shared, epochs=3), two)
    assert "run-2" in longer.resumed_from and (len(rows("run/metrics.csv")), len(rows("run-2/metrics.csv"))) == (2, 3)


def test_a_script_that_is_started_again_finds_its_run():
    first, one = fit(config(folder="run"))
    with pytest.warns(UserWarning, match="already finished"):
        again, two = fit(config(folder="run"), seed=1)
    assert (again.history, again.seed) == (first.history, first.seed)
    assert_same(weights(two), weights(one))
    assert fit(config(folder="run", resume=False), seed=1)[0].resumed_from is None


def test_another_experiment_is_refused_and_leaves_the_saved_config(tmp_path):
    fit(config(folder="run", seed=1))
    before = (tmp_path / "run/config.json").read_text()
    with pytest.raises(ts.CheckpointError, match="seed was 1, and is now 2"):
        fit(config(folder="run", seed=2))
    with pytest.raises(ts.CheckpointError, match="lr was"):
        fit(config(folder="run", seed=1, epochs=5), descent=ts.descent.Adam(0.5))
    assert (tmp_path / "run/config.json").read_text() == before

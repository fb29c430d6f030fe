"""A ``config.json`` that its user has edited or typed."""

import json
from pathlib import Path

import pytest
import torch

import torchsteps as ts

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("run").mkdir()
    return Path("run/config.json")


def fit(epochs):
    config, x = ts.TrainConfig(epochs=epochs, folder="run", verbose=False), torch.ones(4, 1)
    ts.Trainer(config=config).train(torch.nn.Linear(1, 1), torch.nn.MSELoss(), (x, x))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('"epochs": 9,', "line 3, column 12: No comma may follow"),
        ('"epochs": 9\n"keep": 1', "line 3, column 12: A comma is missing"),
        ("'epochs': 9", "line 3.*straight double quotes"),
        ('"verbose": False', "line 3.*true, false and null"),
        ('"epochs": 9 // more', "line 3.*no comments"),
        ('"folder": "C:\\data"', r"line 3.*Write / or"),
        ('"seed": 2', "line 3: 'seed' is given more than once"),
        ('"epochs": "9"', "line 3: epochs must be a whole number"),
        ('"trackers": ["tensorbord"]', "not 'tensorbord'"),
        ('"folder": "größe"', "line 3: this is not UTF-8"),
    ],
)
def test_a_mistake_gets_its_line_and_cause(line, words, file):
    file.write_bytes(f'{{\n"seed": 1,\n{line}\n}}'.encode("cp1252"))
    with pytest.raises(ts.PipeError, match=words):
        ts.TrainConfig.load("run")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_short_file_loads(encoding, file):
    file.write_text('{"steps": 1e3,\r\n"trackers": "csv", "folder": "größe"}', encoding=encoding)
    expected = ts.TrainConfig(steps=1000, trackers=["csv"], folder="größe")
    assert ts.TrainConfig.load("run") == ts.TrainConfig.load(file) == expected


def test_a_short_file_stays_the_config_of_its_folder_and_no_key_is_passed_over_in_silence(file):
    file.write_text('{"epochs": 9, "seed": 1,\n"lr": 0.1}')
    fit(1)
    with pytest.warns(UserWarning, match="line 2 has 'lr', which is no setting"):
        assert ts.TrainConfig.load("run").epochs == 9


def test_a_models_config_is_not_taken_for_the_runs(file):
    file.write_text('{"hidden_size": 8, "vocab_size": 9}')
    with pytest.raises(ts.PipeError, match="none of its keys is a setting"):
        ts.TrainConfig.load("run")
    fit(2)
    assert ts.TrainConfig.load("run").epochs == 2


def test_a_broken_edit_outlasts_a_start_and_loads_once_it_is_fixed(file):
    fit(1)
    edited = file.read_text().replace('"epochs": 1', '"epochs": 9')
    file.write_text(broken := edited.replace("\n}", ",\n}"))
    fit(2)
    assert file.read_text() == broken
    with pytest.raises(ts.PipeError, match=rf"line {broken.count(chr(10)) - 1},.*torchsteps-config.json"):
        ts.TrainConfig.load("run")
    file.write_text(edited)
    assert ts.TrainConfig.load("run").epochs == 9


def test_a_valid_edit_is_kept_when_a_start_has_other_settings(file):
    fit(1)
    file.write_text(edited := json.dumps({**json.loads(file.read_text()), "epochs": 9, "note": "mine"}))
    fit(2)
    assert Path("run/config.earlier-1.json").read_text() == edited and ts.TrainConfig.load("run").epochs == 2

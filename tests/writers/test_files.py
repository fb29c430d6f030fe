import csv
import json

import pandas
import pytest

import torchsteps as ts
from tests.writers import logs

both = pytest.mark.parametrize("kind", ["CSV", "JSONL"])


def at_epoch_end(values):
    return lambda record: values if record.ends_epoch else None


def test_a_late_name_gets_its_column(folder):
    (logs.stages(3) | logs.add_media | logs.writer("CSV", folder)).run(verbose=False)
    table = pandas.read_csv("log.csv")
    assert list(table) == [
        *("record", "epoch", "step", "train/batch", "valid/batch", "train/loss", "valid/loss", "note", "late")
    ]
    assert table["late"].dropna().to_dict() == {20: 0.5}
    assert table["note"].dropna().tolist() == ["epoch\n0", "epoch\n1", "epoch\n2"]
    assert all(None not in row.values() for row in logs.rows("CSV", folder))


def test_a_long_text_with_any_characters_survives_a_resume_and_a_new_column(folder):
    def add(record):
        return {"note": text, f"epoch{record.epoch}": 1} if record.ends_epoch else None

    text, limit = 'a\r"b",\r\n\n\0' * 20_000, csv.field_size_limit()
    run = logs.stages(1) | add | logs.writer("CSV", folder)
    run.run(verbose=False)
    run.run(epochs=2, verbose=False)
    content = (folder / "log.csv").read_bytes().decode()
    assert content.count(text.replace('"', '""')) == 2 and csv.field_size_limit() == limit


def test_names_and_text_stay_text_in_a_spreadsheet(folder):
    names = ["=1+1", "+a", "-a", "@a", "\t=a", " =a", "'=1+1"]
    values = {**dict.fromkeys(names, -1), 'a,"b"\nc': 2, "größe": "=SUM(A1)"}
    run = logs.stages(1) | at_epoch_end(values) | logs.writer("CSV", folder)
    run.run(verbose=False)
    run.run(epochs=2, verbose=False)
    expected = {**{f"'{name}": "-1" for name in names}, 'a,"b"\nc': "2", "größe": "'=SUM(A1)"}
    assert dict(list(logs.rows("CSV", folder)[-1].items())[7:]) == expected


@both
def test_a_value_named_step_does_not_replace_the_step(kind, folder):
    (logs.stages(1) | at_epoch_end({"step": 70, "step_": 80}) | logs.writer(kind, folder)).run(verbose=False)
    row = logs.rows(kind, folder)[-1]
    assert [int(row[name]) for name in ("step", "step_", "step__")] == [4, 70, 80]


@both
@pytest.mark.filterwarnings("ignore:.*cut short")
@pytest.mark.parametrize("cut", [1, 3, 5, 30, 200, 10**6])
def test_a_torn_end_is_mended(kind, folder, cut):
    def run(epochs):
        pipe = logs.stages(epochs) | at_epoch_end({"note": 'a\n"b'}) | logs.writer(kind, folder) | ts.Checkpoint("run")
        return pipe.run(verbose=False)

    run(1)
    path = folder / f"log.{kind.lower()}"
    path.write_bytes(path.read_bytes()[:-cut])
    assert logs.agrees(kind, folder, run(2))


@both
def test_another_runs_log_is_moved_aside_and_comes_back_with_its_run(kind, folder):
    path = folder / f"log.{kind.lower()}"
    path.write_text("my notes")
    with pytest.warns(UserWarning, match="it is now log.old"):
        first = logs.stages(1) | logs.add_media | logs.writer(kind, folder)
        first.run(verbose=False)
    before = path.read_bytes()
    with pytest.warns(UserWarning, match="not written by this run"):
        assert logs.agrees(kind, folder, (logs.stages(3) | logs.writer(kind, folder)).run(verbose=False))
    second = path.read_bytes()
    with pytest.warns(UserWarning, match="not written by this run"):
        assert logs.agrees(kind, folder, first.run(epochs=2, verbose=False))
    assert path.read_bytes().startswith(before)
    assert {other.read_bytes() for other in folder.glob(f"log.*{path.suffix}")} == {b"my notes", second}


def test_a_run_whose_path_is_taken_while_it_runs_does_not_touch_the_new_log(folder):
    reports = []

    def intrude(record):
        if record.index == 1:
            reports.append((logs.stages(2) | logs.writer("CSV", folder)).run(verbose=False))

    with pytest.warns(UserWarning, match="not written by this run"):
        (logs.stages(1) | intrude | logs.writer("CSV", folder)).run(verbose=False)
    assert logs.agrees("CSV", folder, reports[0])
    assert [pandas.read_csv(path).shape for path in folder.glob("log.*.csv")] == [(7, 7)]


@both
def test_hyperparameters_lie_beside_the_file(kind, folder):
    (logs.stages(1) | logs.writer(kind, folder / "a/b", hyperparameters=logs.HYPERPARAMETERS)).run(verbose=False)
    label = json.loads((folder / f"a/b/log.{kind.lower()}.json").read_text())
    assert label["hyperparameters"] == {"lr": 0.1, "net/width": 4, "net/act": "relu"}


def test_jsonl_holds_text_and_histograms(folder):
    (logs.stages(1) | logs.add_media | logs.writer("JSONL", folder)).run(verbose=False)
    row = logs.rows("JSONL", folder)[-1]
    assert (row["note"], sum(row["spread"]["counts"]), row["spread"]["edges"][::64]) == ("epoch\n0", 4, [0, 3])
    assert "picture" not in row

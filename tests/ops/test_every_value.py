"""Every named branch gives a value or an explanation, and no samples are joined."""

import csv

import pytest
import torch
from torch import nn
from torchmetrics import MeanSquaredError
from torchmetrics.classification import MulticlassF1Score
from torchmetrics.wrappers import MinMaxMetric

import torchsteps as ts
from tests.common import Kit, eval_step, linear, over, quiet
from tests.resuming import StopAt, assert_exact_at_every_stop

pytestmark = pytest.mark.filterwarnings("error")


def stage_of(function, samples, size):
    return eval_step(lambda module, ids: function(ids)) | ts.Iteration(
        None, ts.Batches(torch.arange(samples), batch_size=size)
    )


def test_a_vector_of_one_number_is_a_number_too(tmp_path):
    stage = over([torch.ones(2)]) | {"one": ts.Sum() | (lambda total: total.reshape(1))}
    report = quiet(stage | ts.Epoch(5) | ts.EarlyStop("one", 1) | ts.writers.CSV(tmp_path / "log.csv"))

    assert report.history == {"one": [2, 2]} and report.last["one"].shape == (1,)
    assert [row["one"] for row in csv.DictReader((tmp_path / "log.csv").read_text().splitlines())] == ["2.0", "2.0"]


@pytest.mark.parametrize(("samples", "size"), [(5, 2), (3, 1)])
def test_a_loss_of_that_shape_is_reported_in_validation(samples, size):
    report = quiet(stage_of(lambda ids: ids.double().mean(0, keepdim=True), samples, size))
    assert report.last == {"loss": (samples - 1) / 2}


def test_the_prediction_for_a_last_batch_of_one_is_no_loss():
    assert quiet(stage_of(lambda ids: ids.double(), 5, 2)).last == {}


def test_a_wrapper_of_torchmetrics_reports_after_any_stop(tmp_path):
    def build():
        pairs = [(torch.full((2,), float(n)), torch.zeros(2)) for n in range(3)]
        return over(pairs) | {"error": MinMaxMetric(MeanSquaredError())} | ts.Epoch(2), nn.Identity()

    assert quiet(build()[0]).history["error/max"] == pytest.approx([5 / 3] * 2)
    assert_exact_at_every_stop(build, tmp_path)


@pytest.mark.parametrize("accumulator", [ts.Mean, ts.Sum, ts.Collect])
def test_a_branch_that_no_batch_reaches_is_explained(accumulator):
    branches = {name: ts.Select(name) | accumulator() for name in ("never", "once")}
    data = iter([{"never": None, "once": None}] * 2 + [{"never": None, "once": 1.0}])
    with pytest.warns(UserWarning, match="'never' has no value, as no batch has counted") as said:
        quiet(over(data, batches=1) | branches | ts.Epoch(3))
    assert len(said) == 1


def test_a_nested_stage_lets_earlier_values_go_by():
    kit = Kit(linear)
    stage = (
        kit.train()
        | {"loss": ts.Select(0) | ts.Mean()}
        | {"a": ts.Every(2, kit.valid())}
        | {"b": ts.Every(3, kit.valid())}
    )
    assert quiet(stage).steps == {"a/loss": [2, 4, 6], "b/loss": [3, 6], "loss": [6]}


def test_a_list_of_strings_is_text():
    assert ts.writers.Entry({"samples": ["one", "two"]}).texts == {"samples": "one\ntwo"}


PER_SAMPLE = {
    "ragged": lambda n: torch.full((n + 1,), n),
    "alike": lambda n: torch.full((7, 2), n),
    "dicts": lambda n: {"boxes": torch.full((n + 1, 4), n)},
}


@pytest.mark.parametrize("samples", [1, 4, 5, 6])
@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("container", [list, tuple])
@pytest.mark.parametrize("name", PER_SAMPLE)
def test_collect_keeps_samples_apart_whatever_the_last_batch(name, container, size, samples):
    got = (stage_of(lambda ids: container(map(PER_SAMPLE[name], ids.tolist())), samples, size) | ts.Collect())()
    torch.testing.assert_close(list(got), list(map(PER_SAMPLE[name], range(samples))))


@pytest.mark.parametrize("size", [2, 3])
def test_fields_stay_fields(size):
    for fields in (lambda ids: (ids, -ids), lambda ids: [ids, ids.double()]):
        torch.testing.assert_close((stage_of(fields, 6, size) | ts.Collect())(), fields(torch.arange(6)))


def test_what_could_be_either_warns():
    with pytest.warns(UserWarning, match="cannot tell whether each of these 2 items"):
        (stage_of(lambda ids: [ids, -ids], 4, 2) | ts.Collect())()


def test_samples_stay_apart_after_a_resume_at_the_last_batch(tmp_path):
    def run(stop):
        stage = stage_of(lambda ids: list(map(PER_SAMPLE["alike"], ids.tolist())), 4, 2) | {"all": ts.Collect() | len}
        return quiet(stage | ts.Epoch(1) | StopAt(stop) | ts.Checkpoint(tmp_path))

    assert (run(2).last, run(None).last) == ({}, {"all": 4})


def test_collect_warns_of_time_first():
    with pytest.warns(UserWarning, match="whose second has the batch's 4 samples"):
        (stage_of(lambda ids: torch.zeros(5, len(ids), 2), 8, 4) | ts.Collect())()


def test_a_table_explains_a_metric_that_it_has_no_column_for(tmp_path):
    pairs = [(torch.tensor([0, 1]), torch.tensor([0, 0]))]
    stage = over(pairs) | {"f1": MulticlassF1Score(257, average=None), "all": ts.Select(0) | ts.Collect()}
    with pytest.warns(UserWarning, match="no column for 'f1'.*ClasswiseWrapper") as said:
        quiet(stage | ts.Epoch(2) | ts.writers.CSV(tmp_path / "log.csv"))
    assert len(said) == 1

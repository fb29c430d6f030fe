"""A long history lies in one file that only grows."""

import shutil
from pathlib import Path

import pytest

import torchsteps as ts
from tests.checkpoint.fixtures.make import long_history
from tests.common import quiet
from tests.resuming import StopAt, outcome, unbroken, with_stops

pytestmark = pytest.mark.filterwarnings("error")
JOURNAL = "history/journal.f64"


def checkpoints(folder):
    return sorted(folder.glob("checkpoint-*"))


def with_a_journal(folder):
    return [(path / JOURNAL).exists() for path in checkpoints(folder)]


@pytest.mark.parametrize("stops", [[3], [8], [11], [4, 4, 2, 2], [17]])
def test_a_resume_is_exact_before_and_after_the_history_has_grown_long(stops, tmp_path):
    assert with_stops(long_history, tmp_path, stops, every=2) == unbroken(long_history)[0]
    assert with_a_journal(tmp_path) == [True, True]


def test_each_checkpoint_has_its_own_part_of_the_shared_file(tmp_path):
    report = quiet(long_history()[0] | ts.Checkpoint(tmp_path / "run", every=4, keep=9))
    assert with_a_journal(tmp_path / "run") == [False] * 3 + [True] * 4
    assert (checkpoints(tmp_path / "run")[-1] / JOURNAL).stat().st_nlink == 4
    for path, step in zip(checkpoints(tmp_path / "run"), [4, 6, 8, 12, 12, 16, 18], strict=True):
        history = ts.Report.load(shutil.copytree(path, tmp_path / path.name)).history
        assert history["x0"] == report.history["x0"][:step] and history.get("late", []) == [1.0] * (step - 14)


def test_a_resume_never_changes_a_file_that_earlier_checkpoints_share(tmp_path):
    quiet(long_history()[0] | StopAt(15) | ts.Checkpoint(tmp_path, keep=9))
    path = checkpoints(tmp_path)[-1] / JOURNAL
    before = path.read_bytes()
    quiet(long_history()[0] | ts.Checkpoint(tmp_path, keep=9))
    assert path.read_bytes() == before


def test_a_journal_that_is_deleted_during_the_run_is_written_again(tmp_path):
    def delete(record):
        if record.ends_epoch and record.step == 18:
            shutil.rmtree(checkpoints(tmp_path)[-1])

    report = quiet(long_history()[0] | delete | ts.Checkpoint(tmp_path))
    assert ts.Report.load(tmp_path).history == report.history


def test_damage_is_noticed(tmp_path):
    quiet(long_history()[0] | ts.Checkpoint(tmp_path))
    path = checkpoints(tmp_path)[-1] / JOURNAL
    with path.open("r+b") as file:
        file.truncate(path.stat().st_size - 8)
    run, model = long_history()
    with pytest.warns(UserWarning, match="journal"):
        report = quiet(run | ts.Checkpoint(tmp_path))
    assert report.resumed_from.endswith("step-12") and outcome(report, model) == unbroken(long_history)[0]


def test_the_stored_checkpoint_of_format_2_resumes(tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "fixtures/format-2.tar.xz", tmp_path)
    report = quiet(long_history()[0] | ts.Checkpoint(tmp_path))
    assert report.resumed_from.endswith("step-13")
    assert report.history["x7"] == [step + 7.0 for step in range(1, 19)] and report.steps["x7"] == [*range(1, 19)]
    assert report.history["loss"] == pytest.approx(unbroken(long_history)[0]["history"]["loss"], rel=1e-4)

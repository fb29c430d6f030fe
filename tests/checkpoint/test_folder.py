"""In a run's folder, nothing is destroyed that we did not write, and nothing that is still needed."""

import json
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch

import torchsteps as ts
from tests.common import quiet
from tests.forking import alone
from tests.resuming import StopAt, loader, network, outcome, simple, unbroken

pytestmark = pytest.mark.filterwarnings("error")


def train(folder, epochs, *ops, **options):
    """Six steps an epoch. "down" is best in the last epoch, and "valley" in the second."""
    values = lambda record: {"down": -record.epoch, "valley": abs(record.step - 12)}  # noqa: E731
    return quiet(ts.pipe(simple(epochs=epochs)[0], values, *ops, ts.Checkpoint(folder, **options)))


def steps(folder):
    return [int(path.name.rpartition("-")[2]) for path in sorted(folder.glob("checkpoint-*"))]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def newest(folder):
    return max(folder.glob("checkpoint-*"))


def run_id(folder):
    return json.loads((newest(folder) / "manifest.json").read_text())["run_id"]


def test_pruning_does_not_follow_a_checkpoint_that_is_a_link(tmp_path):
    train(tmp_path / "run", 1)
    first = newest(tmp_path / "run")
    first.symlink_to(first.rename(tmp_path / "archive"))
    before = contents(tmp_path / "archive")
    assert train(tmp_path / "run", 4, keep=1).resumed_from == str(first)
    assert contents(tmp_path / "archive") == before and steps(tmp_path / "run") == [6, 24]


def test_a_checkpoint_that_the_user_has_linked_to_stays(tmp_path):
    train(tmp_path, 1)
    (tmp_path / "for-the-paper").symlink_to(newest(tmp_path).name)
    train(tmp_path, 4, keep=1)
    assert steps(tmp_path) == [6, 24]


def test_what_the_user_has_put_into_a_checkpoint_outlives_it(tmp_path):
    train(tmp_path / "run", 1)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/rows.txt").write_text("rows")
    (newest(tmp_path / "run") / "data").symlink_to(tmp_path / "data")
    (newest(tmp_path / "run") / "notes.txt").write_text("notes")
    train(tmp_path / "run", 3, keep=1)
    (left,) = (tmp_path / "run").glob("left-in-*")
    assert steps(tmp_path / "run") == [18] and sorted(os.listdir(left)) == ["data", "notes.txt"]
    assert (tmp_path / "data/rows.txt").read_text() == "rows"


def test_a_prune_that_fails_warns_once_and_is_tried_again(tmp_path):
    obstacle = tmp_path / ".partial-checkpoint-000001-step-6"

    def block(record):
        if record.step == 12:
            while steps(tmp_path) != [6]:  # Until then its draft has the obstacle's name.
                time.sleep(0.01)
            (obstacle / "in the way").mkdir(parents=True)
        if record.step == 30:
            while steps(tmp_path) != [6, 24]:
                time.sleep(0.01)
            shutil.rmtree(obstacle)

    with pytest.warns(UserWarning, match="could not prune .*step-6") as caught:
        train(tmp_path, 5, block, keep=1)
    assert len(caught) == 1 and steps(tmp_path) == [30]


@pytest.mark.parametrize("content", ['{"run_id": "mine", "format": 1, "lr": 0.1}', "[1, 2]", "not JSON"])
@pytest.mark.parametrize("name", ["manifest.json", "run.json", "config.json"])
def test_the_users_own_files_are_neither_overwritten_nor_read(name, content, tmp_path):
    def fit(epochs):
        ts.seed(0)
        config = ts.TrainConfig(epochs=epochs, folder=tmp_path, verbose=False)
        return ts.Trainer(config=config).train(network(), torch.nn.CrossEntropyLoss(), loader())

    (tmp_path / name).write_text(content)
    fit(1)
    first, second = run_id(tmp_path), fit(2)
    assert (tmp_path / name).read_text() == content and run_id(tmp_path) == first
    assert second.resumed_from.endswith("step-6") and ts.Report.load(tmp_path).history == second.history


@pytest.mark.parametrize("between", [{}, {"best": "down"}, {"best": "valley", "mode": "max"}])
def test_the_best_survives_a_resume_that_watches_something_else(between, tmp_path):
    train(tmp_path, 3, best="valley", keep=1)
    train(tmp_path, 5, keep=1, **between)
    assert steps(tmp_path) == [12, 30]
    train(tmp_path, 6, best="valley", keep=1)
    assert steps(tmp_path) == [12, *[30] * bool(between), 36]


def test_a_run_that_trains_nothing_saves_and_prunes_nothing(tmp_path):
    train(tmp_path, 4, keep=4)
    before = contents(tmp_path)
    with pytest.warns(UserWarning, match="already finished"):
        train(tmp_path, 4, keep=1)
    assert contents(tmp_path) == before
    train(tmp_path, 9, StopAt(0), keep=1)
    assert [path.name for path, content in contents(tmp_path).items() ^ before.items()] == ["starts.json"] * 2


def test_a_folder_without_its_checkpoints_starts_a_new_run_and_keeps_the_logs(tmp_path):
    train(tmp_path, 3, ts.writers.CSV(tmp_path / "log.csv"))
    first, log = run_id(tmp_path), (tmp_path / "log.csv").read_bytes()
    for path in tmp_path.glob("checkpoint-*"):
        shutil.rmtree(path)
    with pytest.warns(UserWarning, match="not written by this run"):
        train(tmp_path, 1, ts.writers.CSV(tmp_path / "log.csv"))
    assert run_id(tmp_path) != first and (tmp_path / f"log.{first[:8]}.csv").read_bytes() == log
    assert len((tmp_path / "log.csv").read_text().splitlines()) == 2


def test_one_checkpoint_is_refused_as_the_folder(tmp_path):
    train(tmp_path, 1)
    before = contents(tmp_path)
    with pytest.raises(ts.CheckpointError, match=f"is one checkpoint.*give it {tmp_path}"):
        train(newest(tmp_path), 2)
    assert contents(tmp_path) == before


def test_a_url_that_has_been_through_a_path_is_refused():
    with pytest.raises(ts.PipeError, match="URL that has lost a slash"):
        ts.Checkpoint(Path("memory://name/run"))


def second_run(folder):
    train(folder, 9)


@pytest.mark.slow
@pytest.mark.parametrize("deletes", [False, True], ids=["copied", "deleted"])
def test_the_lock_survives_a_backup(deletes, tmp_path):
    def meddle(record):
        if record.step == 6:
            shutil.copytree(tmp_path / "run", tmp_path / "backup")
            if deletes:
                (tmp_path / "run/.lock").unlink()
        if record.step == 18:
            found.append(alone(second_run, tmp_path / "run"))

    found = []
    train(tmp_path / "run", 3, meddle)
    assert "Another live run" in found[0].text
    assert len(train(tmp_path / "backup", 1).history["down"]) == 1


def leaves_a_child(folder):
    def fork_and_die(record):
        if record.step == 12:
            time.sleep(60) if os.fork() == 0 else os.kill(os.getpid(), signal.SIGKILL)

    if (child := os.fork()) == 0:
        train(folder, 3, fork_and_die)
    os.waitpid(child, 0)
    return len(train(folder, 3).history["down"])


@pytest.mark.slow
def test_a_child_that_outlives_a_killed_run_does_not_keep_its_lock(tmp_path):
    assert alone(leaves_a_child, tmp_path) == 3


def test_a_folder_that_is_deleted_during_the_run_is_made_again(tmp_path):
    def delete(record):
        if record.step == 6:
            shutil.rmtree(tmp_path / "run")

    with pytest.warns(UserWarning, match="removed or renamed"):
        quiet(simple()[0] | delete | StopAt(9) | ts.Checkpoint(tmp_path / "run"))
    run, model = simple()
    report = quiet(run | ts.Checkpoint(tmp_path / "run"))
    assert report.resumed_from and outcome(report, model) == unbroken(simple)[0]
    assert json.loads((tmp_path / "run/run.json").read_text())["run_id"] == run_id(tmp_path / "run")


@pytest.mark.parametrize(("damage", "words"), [(False, "step-6 is still whole"), (True, "no earlier one")])
def test_a_failed_save_looks_before_it_calls_anything_whole(damage, words, tmp_path):
    def spoil(record):
        if record.step == 12:
            for serial in (2, 3):
                (tmp_path / f".partial-checkpoint-00000{serial}-step-12").write_text("in the way")
            if damage:
                (newest(tmp_path) / "state.pt").write_bytes(b"")

    train(tmp_path, 1)
    with pytest.warns(UserWarning, match="Trying again"), pytest.raises(ts.CheckpointError, match=words):
        train(tmp_path, 2, spoil)

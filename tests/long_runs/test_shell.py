"""``torchsteps show`` and ``torchsteps compare``."""

import json
import shutil
import statistics
from pathlib import Path

import pytest

import torchsteps as ts
from tests.long_runs.kit import build, diverging, go
from tests.long_runs.test_saving import contents, newest
from tests.resuming import StopAt
from torchsteps.__main__ import main
from torchsteps.storage import weight_files

FIXTURES = Path(__file__).parents[1] / "checkpoint" / "fixtures"


@pytest.fixture
def command(capsys, monkeypatch):
    def call(*words):
        capsys.readouterr()
        with monkeypatch.context() as patch:
            patch.setattr(weight_files, "read", lambda path: read(path) if "history" in path.parts else 1 / 0)
            assert main(list(map(str, words))) == 0
        text = capsys.readouterr().out
        return json.loads(text, parse_constant=lambda name: 1 / 0) if "--json" in words else text

    read = weight_files.read
    return call


def test_show_tells_the_state_the_values_the_checkpoints_and_the_origin(command, tmp_path):
    parent, child = tmp_path / "parent", tmp_path / "child"
    go(build()[0] | StopAt(4) | ts.Checkpoint(parent))
    report = go(build(lr=0.1)[0] | ts.Checkpoint(child, start_from=parent, best="valid/loss", keep_every=5))
    (next(child.glob("*step-5")) / "train.module.safetensors").write_bytes(b"x")
    before, found, losses = contents(tmp_path), command("show", child, "--json"), report.history["valid/loss"]
    assert (found["state"], found["step"], found["parent"]["step"], len(found["starts"])) == ("finished", 14, 4, 1)
    assert found["best"]["value"] == found["values"]["valid/loss"]["min"] == min(losses)
    assert found["values"]["valid/loss"]["last"] == losses[-1]
    assert [x["step"] for x in found["checkpoints"] if x["health"] != "ok"] == [5]
    assert [x["step"] for x in found["checkpoints"] if "milestone" in x["tags"]] == [10, 5, 4]
    text = command("show", child)
    assert all(words in text for words in ("lr was 0.01", "does not match its checksum", f"{min(losses):.4f}"))
    assert command("show", parent, "--json")["state"] == "stopped (test)"
    assert command("show", newest(parent), "--json")["step"] == 4 and contents(tmp_path) == before


def test_show_looks_at_a_live_run_and_at_one_that_has_failed(command, tmp_path):
    def look(record):
        seen.append(command("show", tmp_path, "--json"))
        if record.step > 6:
            raise OSError

    seen = []
    with pytest.raises(OSError):
        go(build()[0] | look | ts.Checkpoint(tmp_path, on_save=lambda *_: None, ignore=["seen", "command"]))
    assert [(x["state"], x["step"]) for x in seen] == [("running", 0), ("running", 6)]
    assert command("show", tmp_path, "--json")["state"] == "interrupted"


def test_show_lists_recoveries(command, tmp_path):
    go(diverging()[0] | ts.Recover(patience=2) | ts.Checkpoint(tmp_path))
    assert "went back" in command("show", tmp_path)


def test_both_read_format_1(command, tmp_path):
    folder = shutil.copytree(FIXTURES / "format-1", tmp_path / "old")
    last = ts.Report.load(folder).history["train/loss"][-1]
    assert command("show", folder, "--json")["values"]["train/loss"]["last"] == last
    go(build()[0] | ts.Checkpoint(tmp_path / "new"))
    assert f"{last:.4f}" in command("compare", folder, tmp_path / "new") and "ok" in command("show", folder)


def test_compare_gives_the_settings_that_differ_and_the_spread_over_seeds(command, tmp_path):
    losses = {}
    for lr, seed in [(0.1, 0), (0.1, 1), (0.1, 2), (0.01, 0)]:
        folder = tmp_path / f"{lr}-{seed}"
        saver = ts.Checkpoint(folder, config={"out": folder, "seed": seed, "same": 1})
        losses[folder] = go(build(6, lr=lr, seed=seed)[0] | saver).last["valid/loss"]
    found, alike = command("compare", *losses, "--json", "--value", "valid/loss"), list(losses.values())[:3]
    assert found["settings"] == ["seed", "train/Optimize/optimizers/0: lr"]
    assert [run["last"] for run in found["runs"]] == [{"valid/loss": loss} for loss in losses.values()]
    [group] = found["groups"]
    assert group["mean"] == {"valid/loss": sum(alike) / 3} and group["std"] == {"valid/loss": statistics.stdev(alike)}
    text = command("compare", *losses, "--plot", tmp_path / "runs.png")
    assert f"+- {statistics.stdev(alike):.4f}" in text and (tmp_path / "runs.png").read_bytes().startswith(b"\x89PNG")


def test_runs_with_other_pieces_are_not_taken_together(command, tmp_path):
    go(build(2, seed=0)[0] | ts.Checkpoint(tmp_path / "a"))
    go(build(2, seed=1)[0] | ts.Recover(spike=4) | ts.Checkpoint(tmp_path / "b"))
    found = command("compare", tmp_path / "a", tmp_path / "b", "--json")
    assert found["runs"][1]["settings"] == {"seed": 1, "Recover": "Recover(spike=4)"} and not found["groups"]


def test_a_setting_that_the_folder_is_named_after_is_still_one(command, tmp_path):
    for name in ("mnist", "digits"):
        go(build(2)[0] | ts.Checkpoint(tmp_path / name, config={"data": name, "run_name": name}))
    assert command("compare", tmp_path / "mnist", tmp_path / "digits", "--json")["settings"] == ["data"]


def test_a_wrong_path_or_name_gets_a_clear_error(tmp_path, capsys):
    go(build(2)[0] | ts.Checkpoint(tmp_path / "a"))
    for words, said in [
        (["show", tmp_path / "b"], "is no folder"),
        (["show", tmp_path], "The runs in it are: a."),
        (["compare", tmp_path / "a", "--value", "valid/los"], "Did you mean 'valid/loss'"),
    ]:
        assert main(list(map(str, words))) == 2 and said in capsys.readouterr().err

"""``frozen=False``, milestones, ``on_save``, branches, and the record of each start."""

import argparse
import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import torchsteps as ts
from tests.long_runs.kit import build, cosine, go, weights
from tests.resuming import Check, Learn, StopAt, loader, outcome, unbroken, with_stops
from torchsteps.support import secrets

pytestmark = pytest.mark.filterwarnings("error")


def steps_in(folder):
    return [int(path.name.rpartition("-")[2]) for path in sorted(folder.glob("checkpoint-*"))]


def newest(folder):
    return max(folder.glob("checkpoint-*"))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def adapted(base_seed=0):
    torch.manual_seed(base_seed)
    model = nn.Sequential(nn.Linear(4, 512), nn.Linear(512, 512), nn.BatchNorm1d(512), nn.Linear(512, 3))
    model[:3].requires_grad_(False)
    return model


def tuning(*ops):
    model = adapted()
    ts.seed(0)
    stages = {
        "train": Learn() | ts.Optimize(torch.optim.Adam(model.parameters())) | ts.Iteration(model, loader()),
        "valid": Check() | ts.Iteration(model, loader(9)),
    }
    return ts.pipe(stages, ts.Epoch(3), *(op(model) for op in ops)), model


def test_frozen_weights_are_left_out_and_the_resume_is_exact(tmp_path):
    def make():
        return tuning(lambda model: ts.EarlyStop("valid/loss", 9, restore=True))

    expected = unbroken(make)[0]
    assert with_stops(make, tmp_path, [4, 9], frozen=False) == expected
    assert sum(map(len, contents(newest(tmp_path)).values())) < 100_000  # The base alone has a million bytes.
    assert [weights(ts.load(tmp_path, adapted()))] == expected["weights"]
    saved = safetensors.torch.load_file(newest(tmp_path) / "train.module.safetensors")
    assert {key.partition(".")[0] for key in saved} == {"2", "3"} and "2.weight" not in saved


def test_a_frozen_weight_that_changes_without_a_trace_is_saved(tmp_path):
    def make():
        return tuning(lambda model: lambda record: model[1].weight.data[3, 5].add_(1).numel() and None)

    assert with_stops(make, tmp_path, [12], frozen=False) == unbroken(make)[0]


def test_another_base_model_is_refused(tmp_path):
    go(tuning()[0] | StopAt(3) | ts.Checkpoint(tmp_path, frozen=False))
    run, model = tuning()
    model[1].weight[7, 7] += 1e-6
    before = weights(model)
    for load in (
        lambda: go(run | ts.Checkpoint(tmp_path)),
        lambda: go(run | ts.Checkpoint(tmp_path / "branch", start_from=tmp_path)),
        lambda: ts.load(tmp_path, model),
    ):
        with pytest.raises(ts.CheckpointError, match=r"(?s)another base model.*1\.weight differs"):
            load()
    assert weights(model) == before


def test_tied_weights_are_written_once(tmp_path):
    def tied():
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        model[1].weight = model[0].weight
        return model

    model, other = tied(), tied()
    stage = Learn() | ts.Optimize(torch.optim.SGD(model.parameters(), 0.1)) | ts.Iteration(model, loader())
    go(stage | ts.Epoch(1) | ts.Checkpoint(tmp_path, frozen=False))
    saved = safetensors.torch.load_file(newest(tmp_path) / "module.safetensors")
    other.load_state_dict(saved, strict=False)
    assert "1.weight" not in saved and weights(other) == weights(model) == weights(ts.load(tmp_path, tied()))


def test_milestones_stay_and_epochs_need_no_save(tmp_path):
    go(build(14)[0] | ts.Checkpoint(tmp_path, keep_every=5, keep=1, each_epoch=False))
    assert steps_in(tmp_path) == [5, 10, 14] and newest(tmp_path).name.startswith("checkpoint-000003")
    go(build(20)[0] | ts.Checkpoint(tmp_path, keep=1))
    assert steps_in(tmp_path) == [5, 10, 20]


def test_on_save_sees_the_saved_model_and_changes_nothing(tmp_path):
    def export(path, is_best):
        assert weights(ts.load(path, build()[1])) == weights(model.eval())
        calls.append((path.name, is_best))

    (run, model), calls = build(), []
    report = go(run | ts.Checkpoint(tmp_path, every=4, best="valid/loss", on_save=export))
    assert outcome(report, model) == unbroken(build)[0]
    losses = report.history["valid/loss"]
    assert sum(is_best for _, is_best in calls) == sum(x == min(losses[: n + 1]) for n, x in enumerate(losses))
    assert [name[-1] for name, _ in calls][:3] == ["4", "6", "8"] and calls[-1][0] == newest(tmp_path).name


def test_an_export_that_was_cut_short_is_made_after_the_resume(tmp_path):
    calls = []
    with pytest.raises(ZeroDivisionError):
        go(build()[0] | ts.Checkpoint(tmp_path, on_save=lambda path, best: 1 / 0))
    for _ in range(2):
        go(build()[0] | StopAt(0) | ts.Checkpoint(tmp_path, on_save=lambda path, best: calls.append(path.name)))
    assert calls == ["checkpoint-000001-step-6"]


def branch(tmp_path, start, stop=None, **options):
    run, model = build(**options)
    log = ts.writers.CSV(tmp_path / "child" / "log.csv")
    return outcome(go(run | StopAt(stop) | log | ts.Checkpoint(tmp_path / "child", start_from=start)), model)


@pytest.mark.parametrize("is_one", [False, True])
def test_a_branch_with_the_same_settings_is_exact_and_then_resumes_by_itself(is_one, tmp_path):
    options, parent = {"accumulate": 2, "scheduler": cosine}, tmp_path / "parent"
    go(build(**options)[0] | StopAt(13) | ts.Checkpoint(parent, keep_every=2))
    start, before = next(parent.glob("*-step-2")) if is_one else parent, contents(parent)
    branch(tmp_path, start, 0, **options)
    assert contents(parent) == before
    go(build(**options)[0] | ts.Checkpoint(parent))
    branch(tmp_path, start, 3, **options)
    assert ts.Report.load(tmp_path / "child").stop_reason == "test"
    assert branch(tmp_path, start, **options) == (expected := unbroken(lambda: build(**options))[0])
    own, theirs = (json.loads((newest(x) / "manifest.json").read_text()) for x in (tmp_path / "child", parent))
    assert own["parent"]["run_id"] == theirs["run_id"] != own["run_id"] and own["parent"]["changes"] == []
    rows = csv.DictReader((tmp_path / "child" / "log.csv").read_text().splitlines())
    assert [float(row["valid/loss"]) for row in rows] == expected["history"]["valid/loss"]


def test_a_branch_takes_the_new_settings_and_keeps_an_open_window(tmp_path):
    go(build(accumulate=2)[0] | StopAt(3) | ts.Checkpoint(tmp_path / "parent"))
    found = branch(tmp_path, tmp_path / "parent", accumulate=2, lr=0.5)
    run, by_hand = build(accumulate=2)
    go(run := run | StopAt(3))
    run[ts.Optimize].optimizer.param_groups[0]["lr"] = 0.5
    assert found == outcome(go(run), by_hand)
    changes = json.loads((newest(tmp_path / "child") / "manifest.json").read_text())["parent"]["changes"]
    assert changes == ["train/Optimize/optimizers/0: lr was 0.01, and is now 0.5"]


def test_a_branch_with_another_seed_draws_other_numbers(tmp_path):
    go(build()[0] | StopAt(3) | ts.Checkpoint(tmp_path / "parent"))
    found, expected = branch(tmp_path, tmp_path / "parent", seed=1)["losses"], unbroken(build)[0]["losses"]
    assert found[3] == expected[3] and found[4] != expected[4] and ts.Report.load(tmp_path / "child").seed == 1


def test_a_branch_with_new_settings_keeps_its_schedule_and_not_its_parents_best(tmp_path):
    def script(lr, **options):
        run, model = build(60, lr=lr)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer := run[ts.Optimize].optimizer, "min", 0.5, 0)
        ops = lambda record: {"flat": 1.0}, ts.Schedule(plateau, "flat"), ts.EarlyStop("flat", 2, restore=True)
        report = go(ts.pipe(run, *ops, ts.Checkpoint(tmp_path / str(lr), keep_every=50, keep=1, **options)))
        return len(report.state_loss_map), optimizer.param_groups[0]["lr"], weights(model)

    parent, child = script(0.08), script(0.04, start_from=tmp_path / "0.08")
    assert parent[:2] == (18, 0.08 / 4) and child[:2] == (36, 0.04 / 32) and child[2] != parent[2]
    assert steps_in(tmp_path / "0.04") == [18, 36]


def test_mistaken_branches_are_refused(tmp_path):
    for name in ("a", "b"):
        go(build(3)[0] | ts.Checkpoint(tmp_path / name))
    branch(tmp_path, tmp_path / "a")
    with pytest.raises(ts.CheckpointError, match="belongs to a branch from"):
        branch(tmp_path, tmp_path / "b")
    with pytest.raises(ts.CheckpointError, match="no branch"):
        go(build()[0] | ts.Checkpoint(tmp_path / "b", start_from=tmp_path / "a"))
    with pytest.raises(ts.CheckpointError, match="is no folder"):
        go(build()[0] | ts.Checkpoint(tmp_path / "c", start_from=tmp_path / "typo"))
    with pytest.raises(ts.CheckpointError, match="needs the same modules"):
        go(tuning()[0] | ts.Checkpoint(tmp_path / "c", start_from=tmp_path / "a"))
    with pytest.raises(ts.PipeError, match="folder of its own"):
        ts.Checkpoint(tmp_path / "a", start_from=newest(tmp_path / "a"))


SCRIPT = """
import sys, torchsteps as ts
from tests.long_runs.kit import build
(build(4)[0] | ts.Checkpoint(sys.argv[1], config={"lr": 0.1, "hub": {"token": "SECRET"}})).run()
"""


@pytest.mark.slow
def test_a_start_is_recorded_without_secrets(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    git = ["git", "-C", str(tmp_path), "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "First"]):
        subprocess.run([*git, *words], check=True)
    (tmp_path / "train.py").write_text(SCRIPT + "\n")
    command = [sys.executable, str(tmp_path / "train.py"), str(tmp_path / "run"), "--max-tokens", "5", "--hf-token"]
    variables = {**os.environ, "ANY": "SECRET", "PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run([*command, "SECRET"], check=True, env=variables)
    [start] = json.loads((tmp_path / "run" / "starts.json").read_text())["starts"]
    commit = subprocess.run([*git, "rev-parse", "HEAD"], check=True, capture_output=True, text=True).stdout.strip()
    assert start["command"] == [*command, "***"] and start["git"] == {"commit": commit, "dirty": True}
    assert start["config"] == {"lr": 0.1, "hub": {"token": "***"}} and start["versions"]["torch"] == torch.__version__
    assert not any(b"SECRET" in content for content in contents(tmp_path / "run").values())


def test_each_start_adds_a_record(tmp_path):
    for steps in (3, 5):
        go(build(steps)[0] | ts.Checkpoint(tmp_path, config=argparse.Namespace(out=Path("a"), kind=nn.ReLU)))
    starts = json.loads((tmp_path / "starts.json").read_text())["starts"]
    assert [(x["step"], x["length"]["steps"], x["device"]) for x in starts] == [(0, 3, "cpu"), (3, 5, "cpu")]
    assert starts[0]["config"] == {"out": "a", "kind": "ReLU"}
    with pytest.raises(ts.PipeError, match="environment"):
        ts.Checkpoint(tmp_path, config=os.environ)


@pytest.mark.parametrize(
    "text",
    [
        "--password X",
        "--wandb-api-key=X",
        "--hfToken X",
        "+db.password=X",
        "sftp://user:X@localhost/run",
        "https://X@localhost/repo",
        "--data=s3://key:X/X@bucket/run",
        "https://localhost/a?sv=1&sig=X&b=2",
        "https://localhost/a?X-Amz-Signature=X",
        '{"secret_key":"X","lr":1}',
    ],
)
def test_secrets_are_masked(text):
    found = " ".join(secrets.masked_arguments(text.replace("X", "hunter2").replace("hunter2-Amz", "X-Amz").split()))
    assert "hunter2" not in found and "***" in found


@pytest.mark.parametrize(
    "text",
    ["--max-tokens 5 --tokenizer gpt2", "--pad-token=x lr=0.1", "s3://bucket/a@b/c", "--use-auth --lr 3", "host:80"],
)
def test_other_arguments_stay(text):
    assert secrets.masked_arguments(text.split()) == text.split()

"""The files of a checkpoint, and ``ts.load``."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import torchsteps as ts
from tests.checkpoint.fixtures.make import EXPECTED, experiment, long_run, plain_state
from tests.long_runs.kit import spoiled
from tests.resuming import Check, Learn, loader, network
from torchsteps.results import history

FIXTURES = Path(__file__).parent / "fixtures"


class Idle(ts.steps.Eval):
    def forward(self, module, batch):
        return None


def save(folder, **modules):
    stages = {name: Idle() | ts.Iteration(module, [0]) for name, module in modules.items()}
    (stages | ts.Epoch(1) | ts.Checkpoint(folder)).run(verbose=False)
    return max(folder.glob("checkpoint-*"))


def same(a, b):
    a, b = a.state_dict(), b.state_dict()
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


def tied():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5)).to(torch.bfloat16)
    model[1].weight = model[0].weight
    model.register_buffer("mask", torch.rand(3, 4).T > 0.5)
    model.register_buffer("nothing", torch.empty(0, 2))
    return model


def test_the_files_open_without_torchsteps(tmp_path):
    model = tied()
    path = save(tmp_path, train=model)
    manifest = json.loads((path / "manifest.json").read_text())
    assert (manifest["format"], manifest["epoch"], manifest["step"]) == (3, 1, 0)
    assert sorted(manifest["files"]) == ["state.pt", "train.module.safetensors"]
    for name, entry in manifest["files"].items():
        assert hashlib.sha256((path / name).read_bytes()).hexdigest() == entry["sha256"]
    other = tied()
    other.load_state_dict(safetensors.torch.load_file(path / "train.module.safetensors"))
    assert same(other, model)
    assert torch.load(path / "state.pt", weights_only=True)["run"]["epoch"] == 1


def test_each_module_is_stored_once(tmp_path):
    model = network()
    path = save(
        tmp_path, train=model, valid=torch.compile(model), part=model[0], wrapped=nn.Sequential(model, nn.ReLU())
    )
    assert [file.name for file in path.glob("*.safetensors")] == ["train.module.safetensors"]
    assert same(ts.load(tmp_path, nn.Linear(4, 8), stage="part"), model[0])
    assert same(ts.load(tmp_path, nn.Sequential(network(), nn.ReLU()))[0], model)


def test_wrappers_inside_a_module_leave_no_prefixes(tmp_path):
    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    save(tmp_path, train=nn.ModuleDict({"a": torch.compile(first), "b": nn.DataParallel(torch.compile(second))}))
    plain = ts.load(tmp_path, nn.ModuleDict({"a": nn.Linear(2, 2), "b": nn.Linear(2, 2)}))
    assert same(plain["a"], first) and same(plain["b"], second)


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, dtype=torch.complex128))
        self.register_buffer("late", None)
        self.note = None

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]


def test_what_safetensors_cannot_hold_is_kept_too(tmp_path):
    model = Odd()
    model.note, model.late = "kept", torch.ones(3)
    save(tmp_path, train=model)
    loaded = ts.load(tmp_path, Odd())
    assert torch.equal(loaded.weight, model.weight) and loaded.note == "kept" and loaded.late.tolist() == [1, 1, 1]


def test_load_fills_tuples_dicts_and_parts_of_them(tmp_path):
    a, b, c = nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 3)
    save(tmp_path / "tuple", train=(a, b, c))
    save(tmp_path / "dict", train={"student": a, "teacher": b})
    loaded = ts.load(tmp_path / "tuple", (nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 3)))
    assert all(map(same, loaded, (a, b, c)))
    assert same(ts.load(tmp_path / "tuple", (None, nn.Linear(2, 2)))[1], b)
    assert same(ts.load(tmp_path / "tuple", nn.Linear(2, 3)), c)
    assert same(ts.load(tmp_path / "dict", {"teacher": nn.Linear(2, 2)})["teacher"], b)
    with pytest.raises(ts.CheckpointError, match=r"Several modules.*'student', 'teacher'"):
        ts.load(tmp_path / "dict", nn.Linear(2, 2))
    with pytest.raises(ts.CheckpointError, match=r"\['pupil'\].*\['student', 'teacher'\]"):
        ts.load(tmp_path / "dict", {"pupil": nn.Linear(2, 2)})


def test_load_names_every_misfit_and_changes_nothing(tmp_path):
    save(tmp_path, train=network())
    wider = network(9)
    before = wider[4].bias.clone()
    with pytest.raises(ts.CheckpointError, match=r"(?s)0.weight was saved as \(8, 4\), and is \(9, 4\).*4.weight"):
        ts.load(tmp_path, wider)
    assert torch.equal(wider[4].bias, before)
    with pytest.raises(ts.CheckpointError, match="no best checkpoint"):
        ts.load(tmp_path, network(), best=True)
    with pytest.raises(ts.CheckpointError, match="no stage 'valid'"):
        ts.load(tmp_path, network(), stage="valid")


def test_collected_tensors_stay_out_of_a_checkpoint(tmp_path):
    def size(folder, ops):
        stage = Check() | ts.Iteration(network(), loader(4000, 500)) | ops
        (stage | ts.Epoch(1) | ts.Checkpoint(folder)).run(verbose=False)
        return next(folder.glob("*/state.pt")).stat().st_size

    assert (
        size(tmp_path / "a", {"x": ts.Select(1) | ts.Collect()})
        < size(tmp_path / "b", {"x": ts.Select(0) | ts.Mean()}) + 2000
    )


def test_full_blocks_of_the_history_are_written_once(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "BLOCK", 8)

    def run(epochs):
        ts.seed(0)
        model = network()
        stage = Learn() | ts.Optimize(torch.optim.SGD(model.parameters(), 0.1)) | ts.Iteration(model, loader())
        return stage | ts.Epoch(epochs)

    for epochs in (3, 4):
        report = (run(epochs) | ts.Checkpoint(tmp_path)).run(verbose=False)
    older, newer = (path.stat().st_ino for path in sorted(tmp_path.glob("*/history/losses-1.safetensors")))
    assert older == newer
    assert report.state_loss_map == run(4).run(verbose=False).state_loss_map


def test_a_checkpoint_of_format_1_opens_and_resumes(tmp_path):
    """The fixture was stopped inside a nested validation, in the middle of an accumulation window."""
    folder = shutil.copytree(FIXTURES / "format-1", tmp_path / "run")
    expected = json.loads((FIXTURES / EXPECTED).read_text())
    run, model = experiment()
    assert ts.load(folder, model)[0].weight.tolist() == expected["saved weight"]
    assert ts.Report.load(folder).history["train/loss"] == expected["history"]["train/loss"][:1]
    report = (run | ts.Checkpoint(folder, best="valid/loss")).run(verbose=False)
    assert report.history.keys() == expected["history"].keys()
    for name, values in expected["history"].items():
        assert report.history[name] == pytest.approx(values, rel=1e-4), name


def test_the_stored_attributes_of_format_2_resume(tmp_path):
    shutil.unpack_archive(FIXTURES / "format-2-attributes.tar.xz", tmp_path)
    run, also = plain_state()
    resumed, unbroken = (
        (run | ts.Checkpoint(tmp_path, also=also)).run(verbose=False),
        plain_state()[0].run(verbose=False),
    )

    assert resumed.resumed_from.endswith("step-8")
    assert all(resumed.history[name] == unbroken.history[name] for name in ("state", "drawn"))


@pytest.mark.filterwarnings("ignore:On its way from .* may be rounding")  # Another processor may have made the fixture.
@pytest.mark.filterwarnings("error::UserWarning")
def test_the_stored_long_run_of_format_2_resumes_and_can_be_sought_in(tmp_path):
    shutil.unpack_archive(FIXTURES / "format-2-long-run.tar.xz", stored := tmp_path / "stored")
    expected = (long_run()[0] | ts.Checkpoint(tmp_path / "new")).run(verbose=False)
    assert torch.equal((long_run()[0] | ts.Checkpoint(stored)).seek(8)[0], spoiled()[8][0])
    resumed = (long_run()[0] | ts.Checkpoint(stored, frozen=False)).run(verbose=False)

    assert resumed.resumed_from.endswith("step-21") and resumed.steps == expected.steps
    assert resumed.recoveries == expected.recoveries and "went back" in str(resumed.recoveries)
    assert resumed.last == pytest.approx(expected.last, rel=1e-4)
    manifest = json.loads((max(stored.glob("checkpoint-*")) / "manifest.json").read_text())
    assert manifest["parent"]["step"] == 4 and list(manifest["frozen"]["train/module"]) == ["0.weight"]

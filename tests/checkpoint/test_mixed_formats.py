"""A run that began in an earlier format goes on in the present one, and all that reads its folder takes both."""

import json
import shutil

import pytest
import torch

import torchsteps as ts
from tests.checkpoint.fixtures.make import experiment
from tests.checkpoint.fixtures.released import running, scenarios
from tests.checkpoint.fixtures.released.pieces import StopAfter
from tests.checkpoint.meddling import Watched
from tests.common import quiet
from torchsteps.__main__ import main
from torchsteps.storage.manifest import seal

pytestmark = [
    pytest.mark.filterwarnings("error"),
    pytest.mark.filterwarnings("ignore:On its way from .* may be rounding"),  # Another processor made the fixtures.
]


@pytest.fixture
def command(capsys):
    def call(*words):
        capsys.readouterr()
        assert main([*map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return call


def formats_by_step(shown):
    return {entry["step"]: entry["format"] for entry in shown["checkpoints"]}


def close(a, b):
    return all(torch.allclose(x, y, atol=1e-5) for x, y in zip(a.parameters(), b.parameters(), strict=True))


def rewrite(checkpoint, change):
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    change(manifest)
    (checkpoint / "manifest.json").write_text(json.dumps({**manifest, "sha256": seal(manifest)}))


@pytest.mark.parametrize("kind", ["folder", "url"])
def test_after_format_1_the_old_best_stays_until_a_better_one_comes(kind, command, tmp_path):
    folder = shutil.copytree(running.FIXTURES / "format-1", tmp_path / "run")
    if kind == "url":
        Watched().put(str(folder), folder := f"watched://{tmp_path.name}", recursive=True)
    best = ts.load(folder, experiment()[1], best=True)

    quiet(experiment()[0] | StopAfter("train", 9) | ts.Checkpoint(folder, best="valid/loss", keep=1))
    shown = command("show", folder)
    assert formats_by_step(shown) == {5: 3, 3: 1} and shown["checkpoints"][1]["tags"] == ["best"]
    assert close(ts.load(folder, experiment()[1], best=True), best)

    report = quiet(experiment()[0] | ts.Checkpoint(folder, best="valid/loss", keep=1))
    assert min(report.history["valid/loss"]) < report.history["valid/loss"][0]
    assert set(formats_by_step(command("show", folder)).values()) == {3}
    assert ts.Report.load(folder).history == report.history


def test_after_format_2_a_run_can_be_sought_in_loaded_and_compared(command, monkeypatch, tmp_path):
    name = "frozen-left-out"
    (tmp_path / "new").mkdir()
    running.unbroken(name, tmp_path / "new")
    outcome = running.resume(name, running.unpack(name, tmp_path / "mixed"))
    new, mixed = tmp_path / "new/run", tmp_path / "mixed/run"

    found = formats_by_step(command("show", mixed))
    assert {step: found[step] for step in (3, 6, 9, 12, 14)} == {3: 2, 6: 2, 9: 3, 12: 3, 14: 3} and 7 not in found
    assert running.summary(ts.Report.load(mixed)) == outcome["report"]
    for best in (False, True):
        assert close(*(ts.load(folder, scenarios.on_a_base(), best) for folder in (mixed, new)))
    assert set(command("compare", mixed, new)["settings"]) <= {"commit"}

    def after(step, place):
        monkeypatch.chdir(place)
        built = running.assemble(name, 0)
        built.pipeline.seek(step)
        return built.weights["model"]

    for step in (5, 10):
        assert close(after(step, mixed.parent), after(step, new.parent))


def test_a_branch_from_the_first_release_knows_its_seed(tmp_path):
    def losses(seed):
        run, _ = experiment()
        ts.seed(seed)
        saver = ts.Checkpoint(tmp_path / str(seed), start_from=running.FIXTURES / "format-1")
        return quiet(run | saver).history["train/loss"]

    unbroken = pytest.approx(quiet(experiment()[0]).history["train/loss"], rel=1e-4)
    assert losses(0) == unbroken and losses(1) != unbroken


def test_a_secret_in_an_early_manifest_is_neither_shown_nor_saved_again(command, tmp_path):
    class Reporting(ts.Op):
        def forward(self, record):
            pass

        def resume_settings(self):
            return {"api_key": "hunter2-hunter2"}

    def unmask(manifest):
        manifest["experiment"]["Reporting"]["api_key"] = "hunter2-hunter2"
        manifest |= {"format": 1, "stop_reason": "https://me:hunter2@example.org failed"}

    quiet(experiment()[0] | Reporting() | StopAfter("train", 2) | ts.Checkpoint(tmp_path, keep=1))
    rewrite(next(tmp_path.glob("checkpoint-*")), unmask)
    assert "hunter2" not in str(command("show", tmp_path))
    quiet(experiment()[0] | Reporting() | ts.Checkpoint(tmp_path, keep=1))
    assert "hunter2" not in next(tmp_path.glob("checkpoint-*/manifest.json")).read_text()

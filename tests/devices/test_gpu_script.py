"""What scripts/gpu runs once it has installed. On the stand-in its times mean nothing."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import device, outcomes, tasks
from benchmarks.settings import Settings
from tests.devices import standin

ROOT = Path(__file__).parents[2]
ON_STANDIN = "import runpy, tests.devices.chosen; runpy.run_path('scripts/gpu_report.py', run_name='__main__')"


def python(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.skipif(not standin.IS_POSSIBLE, reason=standin.WHY_NOT)
@pytest.mark.parametrize(("kind", "tests", "status"), [("standin", "-k clip", 0), ("standin-like-mps", "--wrong", 1)])
def test_the_report_has_the_machine_the_tests_and_the_ratios(tmp_path, kind, tests, status):
    path = tmp_path / "report.md"
    done = python("-c", ON_STANDIN, "--quick", "--report", path, TORCHSTEPS_DEVICE=kind, PYTEST_ADDOPTS=tests)
    assert done.returncode == status, done.stdout + done.stderr

    report = path.read_text(encoding="utf-8")
    assert "on standin" in report and f"torch {torch.__version__.partition('+')[0]}" in report
    assert ("FAILED" if status else " passed, ") in report and all(label in report for label in device.LABELS.values())
    results = json.loads(path.with_suffix(".json").read_text())["parts"]["device"]
    verdicts = {case: result["verdicts"] for case, result in results.items()}
    assert verdicts == dict.fromkeys(device.CASES, dict.fromkeys(device.LABELS, "identical"))


@pytest.mark.slow
@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine with no GPU")
def test_with_no_gpu_nothing_is_run(tmp_path):
    script = python("scripts/gpu_report.py", "--report", tmp_path / "report.md")
    benchmark = python("-m", "benchmarks", "device", "--json", tmp_path / "results.json")

    assert (script.returncode, benchmark.returncode, list(tmp_path.iterdir())) == (2, 2, [])
    assert "finds no GPU" in script.stderr and "needs a GPU" in benchmark.stderr


def test_a_contestant_that_trains_otherwise_is_caught():
    def nudged(model, task, where):
        metrics = device.hand(model, task, where)
        model[0].bias.data[0] += 1e-6
        return metrics

    contestants = {**device.LOOPS, "nudged": nudged}
    result = device.compare(tasks.digits_mlp(quick=True), contestants, Settings(rounds=1), torch.device("cpu"))

    assert [name for name, text in result["verdicts"].items() if text.startswith(outcomes.DIFFERENT)] == ["nudged"]

"""Runs the tests that take a device: on the stand-in in its two forms, and on a real one if there is one."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.devices import standin

ROOT = Path(__file__).parents[2]
REAL = [torch.accelerator.current_accelerator().type] if torch.accelerator.is_available() else []
TESTS = ["tests/test_contract.py", "tests/drivers/test_plain_loop.py", "tests/devices/on_device/test_paths.py"]
TESTS += [f"tests/devices/on_device/test_{name}.py" for name in ("counts", "copies", "graphs", "rnn_dropout")]
ON_STANDIN = [f"tests/devices/on_device/test_{name}.py" for name in ("waits", "pinning", "second_device", "ranks")]


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("kind", ["standin", "standin-like-mps", *REAL])
def test_on(kind):
    if kind not in REAL and not standin.IS_POSSIBLE:
        pytest.skip(standin.WHY_NOT)
    own = [] if kind in REAL else ON_STANDIN
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *TESTS, *own]
    if kind == "standin-like-mps":  # It only lacks some dtypes and kernels, which the tests that are left meet too.
        command += ["-k", "not (test_a_copy_gives or test_forward_hooks or test_a_run_leaves_no or test_it_prints)"]
    done = subprocess.run(
        command, cwd=ROOT, env={**os.environ, "TORCHSTEPS_DEVICE": kind}, capture_output=True, text=True
    )

    assert done.returncode == 0 and "skipped" not in done.stdout.splitlines()[-1], done.stdout + done.stderr


def test_only_one_folder_names_a_kind_of_device():
    named = re.compile(r"torch\.(cuda|mps|xpu)\b|\bis_(cuda|mps)\b|[\"'](cuda|mps|nccl)\b")
    files = [path for path in (ROOT / "torchsteps").rglob("*.py") if named.search(path.read_text(encoding="utf-8"))]

    assert [path.relative_to(ROOT).as_posix() for path in files] == ["torchsteps/support/devices.py"]

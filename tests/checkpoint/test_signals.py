"""Real processes that get real signals."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torchsteps as ts
from tests.resuming import Noisy, outcome, simple, unbroken

ROOT = Path(__file__).parents[2]


def job(folder, name, count=1, workers=0):
    command = [sys.executable, "-m", "tests.checkpoint.job", str(folder), name, str(count), str(workers)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, start_new_session=True, timeout=200)


def assert_resumes_exactly(folder, workers=0):
    def build():
        return simple(lambda: torch.utils.data.DataLoader(Noisy(22), 4, shuffle=True, num_workers=workers))

    run, model = build()
    assert outcome((run | ts.Checkpoint(folder)).run(verbose=False), model) == unbroken(build)[0]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "workers", "status"), [("SIGTERM", 1, 143), ("SIGUSR1", 0, 138), ("SIGINT", 0, 130)])
def test_a_signal_saves_at_the_next_boundary_and_ends_the_process(name, workers, status, tmp_path):
    result = job(tmp_path, name, workers=workers)
    assert result.returncode == status, result.stderr
    handled = [] if name == "SIGINT" else ["handler sees checkpoint-000002-step-9"]
    assert result.stdout.splitlines() == [*handled, "put back: True"]
    assert max(tmp_path.glob("checkpoint-*")).name == "checkpoint-000002-step-9"
    assert_resumes_exactly(tmp_path, workers)


SIGNALS_ITSELF = """
import signal, sys, torchsteps as ts
from tests.resuming import simple

number = getattr(signal, sys.argv[2])
run, model = simple()
send = ts.Every(8, lambda output: signal.raise_signal(number))
try:
    (run[0] | run[1] | run[2] | send | ts.Epoch(2) | ts.Checkpoint(sys.argv[1])).run(verbose=False)
finally:
    print("ignored afterwards:", signal.getsignal(number) == signal.SIG_IGN)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize(
    ("name", "shell", "status", "step"),
    [
        ("SIGTERM", """trap '' TERM; "$@"; exit""", 143, 8),
        ("SIGTERM", """(trap '' TERM; exec "$@"); exit""", 0, 12),
        ("SIGINT", """trap '' INT; "$@"; exit""", 0, 12),
    ],
    ids=["for the shell's sake", "for Python alone", "Ctrl-C in the background"],
)
def test_an_ignored_signal_saves_if_a_shell_ignores_it_for_its_own_sake(name, shell, status, step, tmp_path):
    command = ["bash", "-c", shell, "bash", sys.executable, "-c", SIGNALS_ITSELF, str(tmp_path), name]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=200)
    assert (result.returncode, result.stdout) == (status, "ignored afterwards: True\n"), result.stderr
    assert max(tmp_path.glob("checkpoint-*")).name.endswith(f"-step-{step}")


@pytest.mark.slow
def test_a_worker_that_dies_with_its_loaders_lock_does_not_hang_the_run(tmp_path):
    command = [sys.executable, "-m", "tests.checkpoint.locked_job", str(tmp_path)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, start_new_session=True, timeout=100)
    assert (result.returncode, result.stderr) == (143, "")
    assert max(tmp_path.glob("checkpoint-*")).name == "checkpoint-000001-step-3"
    assert_resumes_exactly(tmp_path, workers=1)


@pytest.mark.slow
def test_a_second_ctrl_c_raises_at_once_and_saves_nothing_half_made(tmp_path):
    result = job(tmp_path, "SIGINT", count=2)
    assert result.returncode != 0 and result.stderr.rstrip().endswith("KeyboardInterrupt")
    assert max(tmp_path.glob("checkpoint-*")).name == "checkpoint-000001-step-6"
    assert_resumes_exactly(tmp_path)


@pytest.mark.slow
def test_ctrl_c_in_a_notebook_ends_only_the_cell(tmp_path):
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel(cwd=str(ROOT))
    try:

        def cell(code):
            return client.execute_interactive(code, timeout=200, output_hook=lambda message: None)["content"]

        first = cell(
            "import signal, torchsteps as ts\n"
            "from tests.resuming import outcome, simple, unbroken\n"
            "run, model = simple()\n"
            "interrupt = ts.Every(8, lambda output: signal.raise_signal(signal.SIGINT))\n"
            f"run = run[0] | run[1] | run[2] | interrupt | ts.Epoch(2) | ts.Checkpoint({str(tmp_path)!r})\n"
            "run.run()"
        )
        assert first["ename"] == "KeyboardInterrupt"
        assert max(tmp_path.glob("checkpoint-*")).name == "checkpoint-000002-step-8"
        assert cell("assert outcome(run.run(), model) == unbroken(simple)[0]")["status"] == "ok"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.slow
def test_sigkill_at_random_moments_loses_nothing():
    command = [sys.executable, "benchmarks/kill_stress.py", "--kills", "8"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "8 kills" in result.stdout and "identical" in result.stdout

"""A run that is killed and resumed reads back from each log as the unbroken run does."""

import signal
import subprocess
import sys

import pytest

from tests.writers import logs
from torchsteps.writers.open_log import FLUSH_SECONDS

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def test_killed_twice(folder, database, monkeypatch):
    monkeypatch.delenv("WANDB_SERVICE", raising=False)  # Or the children would use this process's, which outlives them.
    # First before any checkpoint, with MLflow's buffer sent. Then with the buffers behind the checkpoint.
    for kill_at, pause in (5, FLUSH_SECONDS + 0.1), (23, 0):
        command = [sys.executable, logs.__file__, folder, str(kill_at), str(pause)]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == -signal.SIGKILL, result.stderr
        assert "failed" not in result.stderr
        assert len(logs.read("MLflow", folder)["train/batch"]) >= 4
    assert logs.logged_run(folder).resumed_from is not None

    whole = folder / "whole"
    unbroken = logs.stages(5) | logs.add_media | logs.writer("CSV", whole) | logs.writer("JSONL", whole)
    report = unbroken.run(verbose=False)
    for kind in logs.KINDS:
        assert logs.agrees(kind, folder, report)
    for name in "log.csv", "log.jsonl":
        assert (folder / name).read_bytes() == (whole / name).read_bytes()
    assert [row["record"] for row in logs.rows("WandB", folder)] == list(range(35))
    assert len({path.name for path in folder.glob("wandb/offline-run-*/*.wandb")}) == 1
    assert not list(folder.glob("wandb/torchsteps-*"))
    assert [run.info.status for run in logs.mlflow_runs(folder)[1]] == ["FINISHED"]
    for kind in "TensorBoard", "MLflow", "WandB":
        assert logs.media(kind, folder) == (
            [(4 * epoch + 4, f"epoch\n{epoch}") for epoch in range(5)],
            [(4 * epoch + 4, ((8, 6), epoch)) for epoch in range(5)],
            [(step, step) for step in range(4, 24, 4)],
        ), kind

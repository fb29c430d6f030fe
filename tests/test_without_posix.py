"""Importing, training and checkpointing need nothing that only POSIX has. The test runs this file as a script."""

import importlib
import os
import pkgutil
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="imitates Windows with POSIX's calls")
def test_runs_stop_and_resume_exactly_in_a_process_that_behaves_like_windows(tmp_path):
    command = [sys.executable, "-X", "warn_default_encoding", __file__]
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1]), "PYTHONIOENCODING": "cp1252"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, encoding="cp1252")

    assert done.returncode == 0 and done.stdout.endswith("all exact\n"), done.stdout + done.stderr


def the_imitation_refuses():
    Path("folder").mkdir()
    Path("other").touch()
    with open("folder/file", "wb"), open("other", "rb") as readable:
        for refused in [
            lambda: importlib.import_module("fcntl"),
            lambda: signal.SIGUSR1,
            lambda: os.fork,
            lambda: os.open("folder", os.O_RDONLY),
            lambda: os.fsync(readable.fileno()),
            lambda: Path("folder").rename("moved"),
            lambda: Path("other").unlink(),
            lambda: Path("a:b").touch(),
        ]:
            with pytest.raises((ImportError, AttributeError, OSError)):
                refused()
    with pytest.raises(FileExistsError):
        Path("other").rename("folder/file")


def logs(folder):
    return [Path(folder, name).read_bytes() for name in ("metrics.csv", "metrics.jsonl")]


def a_pipe_resumes(ts, resuming):
    """Windows keeps the name "aux" for a device, and its default encoding has no Greek."""

    def run(folder, *more, **options):
        ts.seed(0)
        model = resuming.network()
        train = resuming.Learn() | ts.Optimize(torch.optim.Adam(model.parameters()))
        train = train | ts.Iteration(model, resuming.loader()) | {"λ": ts.Select(0) | ts.Mean(every=2)}
        valid = resuming.Check() | ts.Iteration(model, resuming.loader(8)) | resuming.metrics()
        pipe = {"aux": train, "valid": valid} | ts.Epoch(3)
        for op in (*more, ts.writers.CSV(f"{folder}/metrics.csv"), ts.writers.JSONL(f"{folder}/metrics.jsonl")):
            pipe = pipe | op
        report = (pipe | ts.Checkpoint(folder, every=4, best="valid/loss", **options)).run()
        return report, resuming.outcome(report, model)

    class Rival(ts.Op):
        def teardown(self):
            with pytest.raises(ts.CheckpointError, match="Another live run"):
                (resuming.simple()[0] | ts.Checkpoint("stopped")).run(verbose=False)

    _, expected = run("unbroken")
    assert run("stopped", resuming.StopAt(3))[0].stop_reason == "test"
    assert run("stopped", resuming.StopAt(9))[0].stop_reason == "test"
    report, found = run("stopped")
    assert report.resumed_from and found == expected and logs("stopped") == logs("unbroken")
    assert len(list(Path("stopped").glob("*checkpoint-*"))) <= 3  # The rest were pruned.

    with pytest.warns(UserWarning, match="not written by this run"):
        report, found = run("stopped", resume=False)
    assert not report.resumed_from and found == expected and logs("stopped") == logs("unbroken")


def a_trainer_resumes_after_a_signal(ts, resuming):
    def fit(folder, number=None):
        def interrupt(*_):
            calls.append(None)
            if number and len(calls) % 9 == 0:
                signal.raise_signal(number)

        torch.manual_seed(0)
        model, calls = resuming.network(), []
        model.register_forward_hook(interrupt)
        config = ts.TrainConfig(epochs=4, seed=0, folder=folder, trackers=["csv", "jsonl"])
        train, valid = (TensorDataset(*resuming.tensors(n)) for n in (22, 8))
        report = ts.Trainer(config=config).fit(model, nn.CrossEntropyLoss(), train, valid, batch_size=4)
        return report, resuming.outcome(report, model)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    _, expected = fit("whole")
    for number in (signal.SIGINT, signal.SIGTERM):
        with pytest.raises(SystemExit) as ended:
            fit("signalled", number)
        assert ended.value.code == 128 + number
    report, found = fit("signalled")
    assert report.resumed_from and found == expected and logs("signalled") == logs("whole")


def main():
    # The libraries choose their code by the platform as they load, and only its POSIX half is here.
    importlib.import_module("filelock")
    importlib.import_module("torchmetrics")
    torch.optim.Adam([nn.Parameter(torch.zeros(1))]).step()
    importlib.import_module("tests.like_windows").install()
    the_imitation_refuses()

    warnings.filterwarnings("error", category=UserWarning)  # A log or a prune that fails only warns.
    warnings.filterwarnings("error", category=EncodingWarning, module="torchsteps")
    assert "torchsteps" not in sys.modules
    ts, resuming = map(importlib.import_module, ("torchsteps", "tests.resuming"))
    for module in pkgutil.walk_packages(ts.__path__, "torchsteps."):
        importlib.import_module(module.name)
    a_pipe_resumes(ts, resuming)
    a_trainer_resumes_after_a_signal(ts, resuming)
    print("all exact")


if __name__ == "__main__":
    main()

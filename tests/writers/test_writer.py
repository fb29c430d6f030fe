"""The base class, as a user extends it."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torchsteps as ts
from tests import common
from tests.writers import logs
from torchsteps.writers import open_log


class Keep(ts.writers.Writer):
    def __init__(self, calls, down=(), **options):
        super().__init__(**options)
        self.calls, self.down = calls, down

    def open(self):
        self.calls.append("open")
        return max((call + 1 for call in self.calls if isinstance(call, int)), default=0)

    def write(self, entry):
        torch.rand(3)
        if self.context.step in self.down:
            raise ConnectionError("no route")
        self.calls.append(entry.index)

    def flush(self):
        self.calls.append("flush")

    def close(self):
        self.calls.append("close")


def test_the_order_of_calls_and_the_random_numbers():
    calls = []
    report = (logs.stages(1) | Keep(calls)).run(verbose=False)
    assert [call for call in calls[:-2] if call != "flush"] + calls[-2:] == ["open", *range(7), "flush", "close"]
    assert report.history == logs.stages(1).run(verbose=False).history


def test_a_subclass_of_a_built_in_writer_may_draw_too(folder):
    class Sampled(ts.writers.CSV):
        def write(self, entry):
            if torch.rand(()) < 0.5:
                super().write(entry)

    report = (logs.stages(1) | Sampled("log.csv")).run(verbose=False)
    assert report.history == logs.stages(1).run(verbose=False).history


def test_what_is_buffered_is_flushed_between_batches(monkeypatch):
    monkeypatch.setattr(open_log, "FLUSH_SECONDS", 0)
    calls = []
    (logs.stages(1) | Keep(calls)).run(verbose=False)
    assert calls[:5] == ["open", 0, "flush", 1, "flush"]


@pytest.mark.parametrize("wait", [0, 1000])
def test_an_outage_warns_once_and_loses_no_number(monkeypatch, wait):
    monkeypatch.setattr(open_log, "RETRY_SECONDS", wait)
    calls = []
    with pytest.warns(UserWarning, match=r"Keep.* failed \(ConnectionError: no route\)") as caught:
        (logs.stages(2) | Keep(calls, down=(2, 3))).run(verbose=False)
    assert len(caught) == 1
    assert [call for call in calls if isinstance(call, int)] == list(range(14))
    assert calls.count("open") == calls.count("close")
    assert (calls.count("open") == 2) == (wait > 0)


def test_an_error_in_the_run_closes_the_log():
    calls = []
    with pytest.raises(KeyError):
        (logs.stages(1) | Keep(calls) | (lambda record: record["nothing"])).run(verbose=False)
    assert calls == ["open", 0, "flush", "close"]


def test_what_every_leaves_out_is_not_made_up():
    calls = []
    run = logs.stages(3) | ts.Every(2, Keep(calls))
    run.run(verbose=False)
    run.run(epochs=4, verbose=False)
    assert [call for call in calls if isinstance(call, int)] == [13, 27]


def test_a_refused_resume_leaves_the_log_alone(folder):
    (logs.stages(1) | ts.writers.CSV("log.csv") | ts.Checkpoint("run")).run(verbose=False)
    before = {path: path.read_bytes() for path in folder.glob("log*")}
    with pytest.raises(ts.CheckpointError):
        (common.over([1]) | ts.Epoch(1) | ts.writers.CSV("log.csv") | ts.Checkpoint("run")).run(verbose=False)
    assert {path: path.read_bytes() for path in folder.glob("log*")} == before


def test_it_must_stand_right_after_epoch():
    with pytest.raises(ts.PipeError, match="must come after Epoch"):
        (common.over([1]) | Keep([])).run(verbose=False)
    with pytest.raises(ts.PipeError, match="takes whole records"):
        (logs.stages(1) | {"log": ts.pipe(len) | Keep([])}).run(verbose=False)


def test_hyperparameters_become_flat_and_plain():
    given = {"a": {"b": torch.tensor(2), 3: None}, "path": Path("x"), "sizes": (1, 2), "limit": float("inf")}
    expected = {"a/b": 2, "a/3": None, "path": "x", "sizes": "(1, 2)", "limit": "inf"}
    assert Keep([], hyperparameters=given).hyperparameters == expected


def test_a_value_of_no_known_kind_warns_once(folder):
    with pytest.warns(UserWarning, match="JSONL leaves out 'odd', which is an object of type set") as caught:
        report = (logs.stages(1) | (lambda record: {"odd": {1}}) | logs.writer("JSONL", folder)).run(verbose=False)
    assert len(caught) == 1
    assert logs.agrees("JSONL", folder, report)


RANKS = """
import sys, torch, torchsteps as ts
from tests.writers import logs

class Rank(ts.writers.Writer):
    def write(self, entry):
        open(f"{sys.argv[1]}/rank{self.context.rank}of{self.context.world_size}", "w").close()

torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}/store", rank=int(sys.argv[2]), world_size=2)
(logs.stages(1) | Rank() | logs.writer("CSV", sys.argv[1])).run(verbose=False)
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_only_the_first_rank_writes(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    root = Path(__file__).parents[2]
    ranks = [subprocess.Popen([sys.executable, "-c", RANKS, tmp_path, rank], cwd=root) for rank in "01"]
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    assert [path.name for path in tmp_path.glob("rank*")] == ["rank0of2"]
    assert len(logs.read("CSV", tmp_path)["valid/loss"]) == 1

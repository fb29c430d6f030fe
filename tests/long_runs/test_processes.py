"""The same features after real kills, on two ranks, and beside a live run."""

import threading
import warnings

import pytest

import torchsteps as ts
from tests.forking import alone, on_ranks
from tests.long_runs import test_edits, test_saving, test_steps
from tests.long_runs.kit import KillAt, build, diverging, go, weights
from tests.resuming import StopAt, outcome, unbroken
from torchsteps.__main__ import main

pytestmark = pytest.mark.slow


def recovering():
    run, model = diverging()
    return run | ts.Recover(patience=2), model


def frozen_and_recovering():
    return test_saving.tuning(lambda model: ts.Recover(spike=5))


RUNS = {
    "steps": test_steps.everything,
    "stream": lambda: test_steps.endless([]),
    "frozen": frozen_and_recovering,
    "recover": recovering,
}


def start(name, folder, kill):
    warnings.filterwarnings("error", category=UserWarning)
    run, model = RUNS[name]()
    saver = ts.Checkpoint(folder, every=2, keep=1, frozen=False, ignore=["made"])
    report = go(run | KillAt(kill) | saver)
    return outcome(report, model), report.recoveries


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", RUNS)
def test_a_killed_run_resumes_exactly(name, ranks, tmp_path):
    expected = on_ranks(ranks, start, name, tmp_path / "whole", 999)
    assert isinstance(expected[0], tuple) and len({str(x[0]["weights"]) + str(x[1]) for x in expected}) == 1, expected
    for kill in (16 // ranks + 1, 3) if name == "recover" else (10,):  # The first comes just after it has gone back.
        assert on_ranks(ranks, start, name, tmp_path / "killed", kill)[-1] == "exit status -9"
    assert on_ranks(ranks, start, name, tmp_path / "killed", 999) == expected


def on_two_ranks(folder):
    warnings.filterwarnings("error", category=UserWarning)
    expected, calls = unbroken(build)[0], []
    go(build(5)[0] | ts.Checkpoint(folder / "a", keep_every=4, on_save=lambda path, best: calls.append(path)))
    run, model = build()
    go(run | ts.Checkpoint(folder / "b", start_from=folder / "a", keep_every=7))
    assert [weights(model)] == expected["weights"]

    run, sought = build()
    inputs, _ = (run | ts.Checkpoint(folder / "b")).seek(9)
    run, model = build(9)
    go(run)
    assert weights(sought) == weights(model)

    seen, whole = [], []
    go(test_edits.rebatched("loader", 8, 1, whole)[0])
    go(test_edits.rebatched("loader", 8, 1, seen)[0] | StopAt(2) | ts.Checkpoint(folder / "c", ignore=["seen"]))
    go(test_edits.rebatched("loader", 4, 2, seen)[0] | ts.Checkpoint(folder / "c", ignore=["seen"]))
    go(test_edits.script()[0] | StopAt(6) | ts.Checkpoint(folder / "d"))
    go(test_edits.script(size=5, first=True)[0] | ts.Checkpoint(folder / "d"))
    return len(calls), len(inputs), len(seen), len(whole)


def test_two_ranks_extend_branch_seek_and_take_edits(tmp_path):
    results = on_ranks(2, on_two_ranks, tmp_path)
    assert all(isinstance(result, tuple) for result in results), results
    calls, sizes, seen, whole = zip(*results, strict=True)
    assert calls == (3, 0) and sizes == (4, 4) and sum(seen) == sum(whole)


def parent(folder):
    class UntilTold(ts.Op):
        def between_batches(self):
            if (folder / "enough").exists():
                self.context.stop()

    run, model = build(10**6)
    return len(go(run | UntilTold() | ts.Checkpoint(folder, every=2)).state_loss_map), weights(model)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_live_run_that_prunes_all_the_time_can_be_branched_and_shown(tmp_path):
    folder, results = tmp_path / "parent", []
    thread = threading.Thread(target=lambda: results.append(alone(parent, folder)))
    thread.start()
    try:
        while thread.is_alive() and not list(folder.glob("checkpoint-*")):
            thread.join(0.05)
        for number in range(8):
            go(build(10**6)[0] | StopAt(1) | ts.Checkpoint(tmp_path / str(number), start_from=folder))
            assert main(["show", str(folder)]) == 0 and ts.Report.load(folder).state_loss_map
    finally:
        (folder / "enough").touch()
        thread.join()
    steps, expected = results[0]
    run, model = build(steps + 1)
    (run | ts.Checkpoint(tmp_path / "7")).seek(steps)
    assert weights(model) == expected

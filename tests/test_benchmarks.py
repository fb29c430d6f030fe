"""The benchmarks run at a tiny size without the peers, and notice a contestant that does other work."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks import empty, outcomes, peak_memory, small, tasks, timing, train_by_hand
from benchmarks.settings import Settings

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal and fork")
ONCE = Settings(rounds=1, quick=True, peers=False)


def command(*arguments):
    line = [sys.executable, "-m", "benchmarks", *map(str, arguments)]
    return subprocess.run(line, cwd=Path(__file__).parents[1], capture_output=True, text=True)


@pytest.mark.slow
def test_every_part_runs_and_its_results_can_be_shown_again(tmp_path):
    path, chart = tmp_path / "results.json", tmp_path / "chart.svg"
    cases = "none,tensor,A,B,P,cnn,fsdp,tp,saves,memory,long,import,jpeg,tokens,resume,count"  # all with no download
    done = command("--quick", "--rounds=1", "--no-peers", f"--cases={cases}", "--json", path)
    assert done.returncode == 0, done.stderr
    parts = json.loads(path.read_text())["parts"]
    assert set(parts) == {"empty", "small", "capture", "large", "flat", "ranks", "resume", "promises"}
    assert parts["small"]["A"]["verdicts"]["ts-bar"] == parts["large"]["cnn"]["verdicts"]["ts"] == "identical"
    assert parts["capture"]["P"]["verdicts"]["ts-capture"] == "the bits of the row above"
    assert set(parts["ranks"]["B"]["rounds"][0]) == {"hand", "control", "ts", "ts-sampler"}
    assert parts["ranks"]["fsdp"]["verdicts"]["ts-sampler"] == "identical"
    assert set(parts["ranks"]["tp"]["rounds"][0]) == {"hand", "control", "ts"}
    assert set(parts["ranks"]["saves"]["rounds"][0]) == {"hand", "async", "ts"}
    if peak_memory.is_measurable():
        checked = [parts["ranks"]["memory"]["verdicts"][f"small, {work}"] for work in ("reshard", "load", "export")]
        assert checked == ["identical"] * 3
    assert parts["promises"]["resume"]["found"] == {"ts": {"same_weights": True, "samples": 320, "batches": 30}}
    assert [parts["resume"][case]["sizes"]["8"]["ts"]["is_exact"] for case in ("jpeg", "tokens")] == [True, True]
    assert parts["promises"]["count"]["found"] == {"ts": 101}

    again = command("--load", path, "--chart", chart)
    assert (again.returncode, again.stdout) == (0, done.stdout)
    assert "<svg" in chart.read_text()

    saved = json.loads(path.read_text())
    saved["parts"]["small"]["B"]["verdicts"]["ts"] = outcomes.DIFFERENT
    path.write_text(json.dumps(saved))
    assert command("--load", path).returncode == 1


def test_a_contestant_that_trains_otherwise_is_caught():
    def nudged(model, task):
        metrics = train_by_hand.ordinary(model, task)
        model[0].bias.data[0] += 1e-6
        return metrics

    contestants = {
        "hand": train_by_hand.ordinary,
        "lazy": lambda model, task: train_by_hand.ordinary(model, replace(task, epochs=2)),
        "boastful": lambda model, task: {**train_by_hand.ordinary(model, task), "accuracy": 1.0},
        "nudged": nudged,
    }
    result = small.compare(tasks.digits_mlp(quick=True), contestants, ONCE, seconds=0)
    assert result["verdicts"]["hand"] == "identical"
    assert len(outcomes.failures({"small": {"B": result}})) == 3


@pytest.mark.parametrize(("scale", "word"), [(1, "identical"), (1.0001, "close"), (1.1, "DIF"), (torch.nan, "DIF")])
def test_rounding_is_told_from_a_difference(scale, word):
    reference, outcome = outcomes.Outcome(torch.ones(3), {}), outcomes.Outcome(torch.ones(3) * scale, {})
    assert outcomes.verdict(outcome, reference, exact=False).startswith(word)


def test_a_loop_that_skips_calls_is_caught():
    loops = {"hand": empty.by_hand, "lazy": lambda data, output, functions: empty.by_hand(data, output, functions[1:])}
    assert len(outcomes.failures({"empty": {"none": empty.compare(loops, None, ONCE)}})) == 1


@pytest.mark.skipif(not peak_memory.is_measurable(), reason="needs Linux and glibc")
def test_the_meter_sees_memory_that_was_freed_and_forgets_it_in_the_next_lap():
    meter, size = peak_memory.Meter(), 2**27
    torch.ones(size, dtype=torch.uint8)
    assert meter.lap()["peak"] == pytest.approx(size, rel=0.25)
    assert meter.lap()["peak"] < size / 4


def test_a_race_drops_the_warm_up_and_pairs_times_by_round():
    hand, other = iter([99, 1, 10, 100, 1, 1]), iter([99, 2, 20, 200, 2, 2])
    rounds = timing.race({"hand": hand.__next__, "other": other.__next__}, Settings(rounds=5), seconds=0)
    assert timing.ratios(rounds, "other", "hand") == [2] * 5
    assert len({tuple(each) for each in rounds}) == 2  # both orders

"""``torchsteps verify`` passes scripts that resume exactly, and says what is wrong with the others."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.commands.verify.scripts import files, script
from torchsteps.__main__ import main
from torchsteps.commands.verify import command

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[3]


def run_for_real(text):
    Path("real.py").write_text(text)
    runpy.run_path("real.py")


EXACT = {
    "attributes": {"in_step": "self.n = getattr(self, 'n', 0) + 1\nloss = loss * self.n"},
    "a Python module in a dict": {
        "before": "kit = {'F': torch.nn.functional}",
        "in_step": "loss = kit['F'].relu(loss)",
    },
    "windows": {"before": "accumulate = 3"},
    "workers": {"before": "data = DataLoader(TensorDataset(inputs, targets), 4, shuffle=True, num_workers=1)"},
    "one epoch": {"before": "epochs = 1"},
    "short epochs": {"before": "data = held_out = [(inputs, targets)]"},
    "no Epoch": {"run": "train.run()"},
    "only torch is seeded": {"seed": "torch.manual_seed(0)"},
    "a variable": {"before": "n = 0", "in_step": "global n\nn += 1\nloss = loss * n"},
    "a log": {"before": "losses = []", "in_step": "losses.append(loss.item())"},
    "a list that is read": {"before": "seen = []", "in_step": "seen.append(1)\nloss = loss * sum(seen)"},
    "ignored": {"before": "n = 0\noptions = {'ignore': ['n']}", "in_step": "global n\nn += 1"},
    "named": {"before": "n = [0]\noptions = {'also': {'n': n}}", "in_step": "n[0] += 1\nloss = loss * n[0]"},
    "an endless generator": {"before": "data = ((torch.randn(4, 4), torch.randn(4, 1)) for _ in itertools.count())"},
    "other runs first": {"run": "run.check()\nts.find_lr(train, steps=5)\nvalid.run()\nrun.run()"},
    "nested": {"run": "(train | {'valid': ts.Every(2, valid)} | ts.Epoch(5) | ts.Checkpoint('a')).run()"},
    "an early stop": {"run": "(run | ts.EarlyStop('valid/loss', 1, min_delta=9, restore=True)).run()"},
}


@pytest.mark.parametrize("name", EXACT)
def test_an_exact_script_passes_and_leaves_nothing(name, verify):
    status, output = verify(script(**EXACT[name]))

    assert (status, "have warned" in output, "left out" in output) == (0, False, False), output
    assert output.count("Resumed run") >= 3
    assert os.listdir() == ["train.py"]


def test_it_stops_in_a_window_in_validation_at_the_end_of_an_epoch_and_in_a_later_one(verify):
    _, output = verify(script(before="accumulate = 3"))

    assert [line.partition("up to ")[2] for line in output.splitlines() if "up to" in line] == [
        "step 1 (epoch 1, batch 4 of stage 'train')",
        "step 4 (epoch 1, batch 1 of stage 'valid')",
        "step 4 (the end of epoch 1)",
        "step 6 (epoch 2, batch 6 of stage 'train')",
        "step 10 (epoch 3, batch 6 of stage 'train')",
    ]


HIDDEN_DATA = """
    def data():
        import numpy.random as hidden
        hidden.mine = getattr(hidden, "mine", None) or hidden.default_rng(0)
        for _ in range(20):
            yield torch.tensor(hidden.mine.normal(size=(4, 4)), dtype=torch.float32), targets[:4]
"""
COUNT = "global n\nn += 1\n"
LOST = {
    "a late effect": (
        {"before": "n = itertools.count()", "in_step": "next(n)"},
        "not yet changed the weights",
        "cause: n does not come",
    ),
    "wrongly ignored": (
        {"before": "n = 0\noptions = {'ignore': ['n']}", "in_step": COUNT + "loss = loss * n"},
        "at step 4 ",
        "n, which ignore= keeps",
    ),
    "an iterator": (
        {"before": "scales = itertools.cycle([1, 2])", "in_step": "loss = loss * next(scales)"},
        "at step 4 ",
        "scales is an iterator",
    ),
    "data": ({"before": HIDDEN_DATA}, "at step 5 ", "the batches of stage train are not the same"),
}


@pytest.mark.parametrize("name", LOST)
def test_a_resume_that_loses_something_is_told_with_its_step_and_cause(name, verify):
    parts, where, cause = LOST[name]
    status, output = verify(script(**parts))

    assert status == 1, output
    assert all(text in output for text in ("a resume loses something", where, cause)), output


UNSTEADY = {
    "no seed": ({"seed": ""}, "at step 0 (the start), in the weights", "ts.seed(0)"),
    "NumPy": ({"seed": "torch.manual_seed(0)", "in_step": "loss = loss * np.random.rand()"}, "step 1 ", "NumPy's"),
    "an own generator": (
        {"before": "rng = np.random.default_rng()", "in_step": "loss = loss * rng.random()"},
        "at step 1 ",
        "cause: rng has no seed",
    ),
    "data": (
        {"before": "data = lambda: [(inputs * np.random.default_rng().random(), targets)]"},
        "at step 1 ",
        "the batches of stage train",
    ),
    "a validation's loss": ({"in_check": "loss = loss + os.getpid()"}, "the losses of a stage (valid)", "Look for"),
    "a metric, whatever its name": (
        {"before": "rng = np.random.default_rng()", "in_check": "self.context.log('sentiment_acc', rng.random())"},
        "the history (valid/sentiment_acc)",
        "cause: rng has no seed",
    ),
}


@pytest.mark.parametrize("name", UNSTEADY)
def test_a_script_that_does_not_repeat_is_told_from_that(name, verify):
    parts, where, cause = UNSTEADY[name]
    status, output = verify(script(**parts))

    assert status == 1, output
    assert all(text in output for text in ("does not repeat", where, cause)), output


def test_times_are_left_out_and_named_whatever_they_are_called(verify):
    in_step = """
        self.began = time.time()
        laps.append(self.began)
        self.context.log('loss_clock', self.began)
    """
    status, output = verify(script(before="laps = []", in_step=in_step))

    assert (status, "Likely cause" in output) == (0, False), output
    left_out = output.partition("were left out:")[2]
    assert all(name in left_out for name in ("laps", "train/Learn.began", "train/loss_clock")), output


def test_so_are_times_in_what_also_names(verify):
    before = "own = []\noptions = {'also': {'own': own}}"
    status, output = verify(script(before=before, in_step="own.append(time.time())"))
    assert status == 0 and "own" in output.partition("were left out:")[2], output


def test_a_resume_that_is_refused_is_a_difference_and_a_rebuilt_structure_is_none(verify):
    before = "import torch.nn.utils.prune as pruning\nprune = lambda: pruning.l1_unstructured(model[0], 'weight', 0.5)"
    run = "(run | (lambda record: prune() if record.epoch == 0 else None)).run()"
    rebuild = "with suppress(ts.CheckpointError, KeyError):\n    ts.Report.load('runs/a').last['train/loss'], prune()\n"
    status, output = verify(script(before=before, run=run))
    assert status == 1
    assert "resume at step 4 (the end of epoch 1) fails" in output and "weight_orig" in output, output

    run_for_real(script(before=before + "\nepochs = 2", run=run, after=""))
    status, output = verify(script(before=before, run=rebuild + run))
    assert status == 0, output


UNKNOWN = {
    "an error before the run": ({"before": "1 / 0"}, "ZeroDivisionError"),
    "an error in it": ({"in_step": "1 / 0", "run": "try:\n    run.run()\nexcept Exception:\n    pass"}, "ZeroDivision"),
    "an exit": ({"before": "sys.exit('no data')"}, "no data"),
    "a crash": ({"in_step": "os._exit(7)"}, "status 7"),
    "no run": ({"run": "valid.run()", "after": ""}, "without a run() that trains"),
    "by hand": ({"run": "for epoch in range(9):\n    train()"}, "calling or looping over a pipe"),
    "one step": ({"before": "epochs, data = 1, [(inputs, targets)]", "run": "train.run()"}, "too short"),
    "another process": (
        {"run": "import multiprocessing as mp\np = mp.Process(target=run.run)\np.start()\np.join()", "after": ""},
        "only the script's own process",
    ),
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_it_says_when_it_cannot_tell(name, verify):
    parts, text = UNKNOWN[name]
    status, output = verify(script(**parts))

    assert (status, "COULD NOT TELL" in output, text in output) == (2, True, True), output
    assert os.listdir() == ["train.py"]


def test_what_limits_the_proof_is_noted(verify):
    run = (
        "({'train': train, 'valid': ts.Every(9, valid)} | ts.Epoch(99) | ts.Checkpoint(str(os.getpid()), resume=False))"
    )
    status, output = verify(
        script(before="assert sys.argv[1:] == ['--steps', '5']", run=run + ".run()"), "--steps", "5"
    )

    assert status == 0, output
    for note in ("the script's own", "resume=False", "another folder each time", "were not tested: valid", "cut short"):
        assert note in output


TRAINER = """
    config = ts.TrainConfig(epochs=3, seed=1, folder="runs/t", trackers=["csv", "jsonl"], verbose=False)
    ts.Trainer(config=config).fit(model, nn.MSELoss(), data, held_out)
"""
OWN_FILES = """
    import safetensors.torch
    log = open("log.txt", "a")
    def keep(record):
        print(record.epoch, file=log, flush=True)
        torch.save(model.state_dict(), "best.pt")
        safetensors.torch.save_file(model.state_dict(), filename="best.safetensors")
        torch.save(model.state_dict(), "last.tmp")
        os.replace("last.tmp", "last.pt")
        assert torch.equal(torch.load("best.pt")["0.weight"], model[0].weight)
    (run | keep | ts.writers.CSV("runs/a/log.csv")).run(epochs=3, verbose=False)
    log.close()
"""


@pytest.mark.parametrize("run", [TRAINER, OWN_FILES], ids=["Trainer", "pipe"])
def test_a_real_run_and_its_files_are_untouched(run, verify):
    run_for_real(script(run=run, after=""))
    before = files(".")
    status, output = verify(script(run=run))

    assert status == 0, output
    assert len(before) > 5 and files(".") == before


def test_files_that_the_run_makes_are_removed_and_earlier_ones_are_named(verify):
    status, output = verify(script(run=OWN_FILES))

    assert status == 0, output
    assert "still there: log.txt." in output and sorted(os.listdir()) == ["log.txt", "train.py"]


def test_a_script_is_stopped_before_it_writes_past_the_scratch_folder(verify):
    Path("a").write_text("mine")
    status, output = verify(script(before="import io; io.FileIO('a', 'w')"))

    assert (status, Path("a").read_text()) == (2, "mine")
    assert "was about to change a in a way" in output


RELOADS = """
    import shutil; shutil.rmtree("out", ignore_errors=True); assert not os.path.exists("out")
    from os import listdir
    from torch import load, save
    def go_back(record):
        if "first.pt" not in listdir():
            save(model.state_dict(), "first.pt")
        model.load_state_dict(load("first.pt"))
    (run | go_back).run(epochs=3, verbose=False)
"""


def test_a_resumed_process_finds_the_files_of_the_one_before_and_none_is_really_removed(verify):
    Path("out").mkdir()
    Path("out/a").write_text("mine")
    status, output = verify(script(run=RELOADS))

    assert (status, "have warned" in output, "left out" in output) == (0, False, False), output
    assert sorted(os.listdir()) == ["out", "train.py"] and Path("out/a").read_text() == "mine"


@pytest.mark.parametrize("words", [[], ["verify"], ["verify", "--steps", "1", "a.py"], ["verify", "--steps=x", "a.py"]])
def test_bad_arguments_give_the_usage(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(words)
    assert "usage: torchsteps" in capsys.readouterr().err


def test_a_missing_script_and_a_launcher_are_refused(verify, monkeypatch, capsys):
    assert command.verify("none.py", [], 10) == 2
    assert "no file none.py" in capsys.readouterr().out
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "without a launcher, as verify --ranks 2" in verify(script())[1]


def test_the_quickstart_passes(verify):
    quickstart = runpy.run_path(str(ROOT / "scripts" / "run_readme.py"))["first_block"]()[0]
    status, output = verify(quickstart, steps=36)

    assert (status, "have warned" in output, "was given one" in output) == (0, False, True), output


def test_the_script_for_torchrun_passes(verify):
    status, output = verify((ROOT / "tutorials" / "train_digits.py").read_text(), "runs/a", steps=36)

    assert (status, "EXACT" in output, os.listdir()) == (0, True, ["train.py"]), output


@pytest.mark.parametrize(
    "start", [[sys.executable, "-m", "torchsteps"], [Path(sys.executable).with_name("torchsteps")]]
)
def test_it_runs_as_a_module_and_as_a_command(start, tmp_path):
    """The tutorial on resuming takes it to a verdict in fresh processes."""
    (tmp_path / "helper.py").write_text("raise SystemExit('from beside the script')")
    (tmp_path / "train.py").write_text("import helper")
    done = subprocess.run([*start, "verify", tmp_path / "train.py"], capture_output=True, text=True)

    assert (done.returncode, "from beside the script" in done.stdout) == (2, True), done.stdout + done.stderr

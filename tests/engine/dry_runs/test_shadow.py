"""``seek`` and ``check`` let the user's code write, and change none of the user's files."""

import functools
import os
import random
import shutil
import tempfile
import threading
import warnings
from os import remove
from pathlib import Path

import numpy
import pytest
import torch
from torch import load, nn, save

import torchsteps as ts
from torchsteps.engine.dry_runs.file_redirects import files_shadowed

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def seen(folder="."):
    def content(path):
        return os.readlink(path) if path.is_symlink() else path.read_bytes() if path.is_file() else None

    paths = [Path(top, name) for top, folders, files in os.walk(folder) for name in folders + files]
    return {str(path.relative_to(folder)): content(path) for path in paths}


def append(path, text):
    with open(path, "a") as file:
        file.write(text)


def create(path, text):
    with open(path, "x") as file:
        file.write(text)


ACTIONS = [
    lambda a, b: Path(a).write_text(b),
    lambda a, b: append(os.path.abspath(a), b),
    lambda a, b: create(a, b),
    lambda a, b: Path(a).read_text(),
    lambda a, b: remove(a),
    lambda a, b: os.replace(a, b),
    lambda a, b: os.makedirs(a),
    lambda a, b: os.rmdir(a),
    lambda a, b: shutil.rmtree(a),
    lambda a, b: shutil.copy2(a, b),
    lambda a, b: os.truncate(a, 1),
    lambda a, b: os.symlink("x", a),
    lambda a, b: sorted(os.listdir(a)),
    lambda a, b: sorted(map(str, Path(a).glob("*"))),
]
PATHS = ["x", "y", "new", "link", "d", "d/x", "d/new", "d/e", "d/e/x", "new/x", "./y"]


def play(seed):
    dice, results = random.Random(seed), []
    for _ in range(25):
        action, a, b = dice.choice(ACTIONS), dice.choice(PATHS), dice.choice(PATHS)
        try:
            results.append((ACTIONS.index(action), a, b, action(a, b), seen()))
        except OSError:
            results.append((ACTIONS.index(action), a, b, "fails", seen()))
    return results


@pytest.mark.parametrize("seed", range(12))
def test_any_changes_look_as_on_a_real_disk_and_leave_no_trace(seed, tmp_path, monkeypatch):
    for name in ("real", "shadowed"):
        (tmp_path / name / "d/e").mkdir(parents=True)
        for file in ("x", "y", "d/x", "d/e/x"):
            (tmp_path / name / file).write_text(f"old {file}")
        (tmp_path / name / "link").symlink_to("d/x")
    monkeypatch.chdir(tmp_path / "real")
    expected = play(seed)
    monkeypatch.chdir(tmp_path / "shadowed")
    before = seen()
    with files_shadowed():
        got = play(seed)
    for step, right in zip(got, expected, strict=True):
        assert step == right
    assert seen() == before


def script(*ops):
    ts.seed(0)
    model = nn.Linear(4, 2)

    class Learn(ts.steps.Train):
        def forward(self, module, inputs):
            return module(inputs).square().mean()

    stage = Learn() | ts.Optimize(torch.optim.SGD(model.parameters(), 0.05))
    stage |= ts.Iteration(model, list(torch.randn(2, 8, 4)))
    return ts.pipe(stage, ts.Epoch(6), *(op(model) for op in ops), ts.Checkpoint("run")), model


def halving(model):
    """Exports in several ways, and changes the weights by way of its file."""

    def export(record):
        save({name: value / 2 for name, value in model.state_dict().items()}, "last.tmp")
        os.replace("last.tmp", "last.pt")
        save(record.epoch, Path("epoch.pt").absolute())
        append("log.txt", f"{record.epoch}\n")
        model.load_state_dict(load("last.pt", mmap=True))

    return export


def test_seek_replays_an_op_that_needs_its_own_file_and_overwrites_nothing():
    script(halving)[0].run(verbose=False)
    before, (run, model) = seen(), script(halving)
    run.seek(5)

    ts.seed(0)
    plain = nn.Linear(4, 2)
    optimizer, batches = torch.optim.SGD(plain.parameters(), 0.05), torch.randn(2, 8, 4)
    for step in range(5):
        optimizer.zero_grad()
        plain(batches[step % 2]).square().mean().backward()
        optimizer.step()
        if step % 2:
            plain.load_state_dict({name: value / 2 for name, value in plain.state_dict().items()})
    assert torch.equal(model.weight, plain.weight) and seen() == before

    run.run(epochs=7, verbose=False)
    assert torch.load("epoch.pt") == 6 and Path("log.txt").read_text().split() == list("0123456")


def test_check_overwrites_nothing():
    Path("last.pt").write_text("mine")
    script(halving)[0].check(verbose=False)
    assert seen() == {"last.pt": b"mine"}


@pytest.mark.slow
def test_save_pretrained_and_parquet_are_led_aside():
    transformers, parquet = pytest.importorskip("transformers"), pytest.importorskip("pyarrow.parquet")
    config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    old, new = transformers.GPT2Model(config), transformers.GPT2Model(config)
    table, pandas = pytest.importorskip("pyarrow").table, pytest.importorskip("pandas")
    old.save_pretrained("model", max_shard_size="2KB")
    parquet.write_table(table({"a": [1]}), "a.parquet")
    before = seen()
    with files_shadowed():
        new.save_pretrained("model")
        parquet.write_table(table({"a": [2]}), "a.parquet")
        assert torch.equal(transformers.GPT2Model.from_pretrained("model").wte.weight, new.wte.weight)
        assert parquet.read_table("a.parquet").to_pydict() == {"a": [2]}
        pandas.DataFrame({"a": [3]}).to_parquet("a.parquet")
        assert pandas.read_parquet("a.parquet")["a"].tolist() == [3]
    assert seen() == before


def test_a_function_that_was_stored_before_is_refused():
    Path("a").write_text("mine")
    for stored in (functools.partial(open, mode="w"), functools.partial(os.remove)):
        with pytest.raises(ts.PipeError, match="about to change a"), files_shadowed():
            stored("a")
    assert seen() == {"a": b"mine"}


def test_numpy_and_torchscript_are_led_aside():
    def export(value):
        numpy.savetxt("a.txt", [value])
        with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated.
            torch.jit.save(torch.jit.trace(lambda x: x + value, torch.zeros(())), "a.pt")
            return float(numpy.loadtxt("a.txt")), float(torch.jit.load("a.pt")(torch.zeros(())))

    export(1)
    before = seen()
    with files_shadowed():
        assert export(2) == (2, 2)
    assert seen() == before


def test_new_threads_are_followed_and_older_ones_write_for_real():
    turn = threading.Event()
    older = threading.Thread(target=lambda: turn.wait() and Path("older").write_text("real"))
    older.start()
    with files_shadowed():
        (newer := threading.Thread(target=Path("newer").write_text, args=("tried",))).start()
        turn.set()
        older.join()
        newer.join()
    assert seen() == {"older": b"real"}


def test_what_is_still_in_use_afterwards_keeps_working():
    Path("log.txt").write_text("old\n")
    real = open, os.stat, remove, torch.load
    with pytest.raises(KeyError), files_shadowed():
        log, temporary = open("log.txt", "w"), tempfile.TemporaryDirectory()  # noqa: SIM115
        log.write("tried\n")
        raise KeyError
    with log, temporary:
        log.write("later\n")
        assert os.path.isdir(temporary.name)
    assert seen() == {"log.txt": b"old\nlater\n"}
    assert all(a is b for a, b in zip(real, (open, os.stat, remove, torch.load), strict=True))

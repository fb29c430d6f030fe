import contextlib
import io
import logging
import os
import re
import select
import sys
import threading
import time
import types

import pytest
import torch

import torchsteps as ts
from tests.common import Kit, eval_step, over
from torchsteps.engine.display import bar as display


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def without_times(lines):
    return [re.sub(r"\s*\(\d[\d.ms]*\)$", "", line.rstrip()) for line in lines if line.strip()]


class Terminal:
    """A real pseudo-terminal, and what its screen shows."""

    def __init__(self, columns):
        pyte, termios = pytest.importorskip("pyte"), pytest.importorskip("termios")
        self.master, slave = os.openpty()
        termios.tcsetwinsize(slave, (24, columns))
        self.file = os.fdopen(slave, "w", buffering=1, encoding="utf-8")
        self.screen = pyte.Screen(columns, 24)
        self.parser = pyte.ByteStream(self.screen)

    def lines(self):
        while select.select([self.master], [], [], 0.05)[0]:
            self.parser.feed(os.read(self.master, 65536))
        return without_times(self.screen.display)

    def bar(self, pattern):
        return wait_for(lambda: next((line for line in self.lines() if re.search(pattern, line)), None))


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")

    @contextlib.contextmanager
    def attach(columns=100):
        terminal = Terminal(columns)
        with terminal.file, contextlib.redirect_stdout(terminal.file), contextlib.redirect_stderr(terminal.file):
            yield terminal
            assert sys.stdout is sys.stderr is terminal.file
        os.close(terminal.master)

    return attach


def pausing(action, data=(0.5, 1.5, 2.5, 3.5)):
    """A stage that calls ``action`` in its third batch."""

    def forward(module, batch):
        if batch == 2.5:
            action()
        return torch.tensor(batch)

    return eval_step(forward) | ts.Iteration(None, data)


def test_the_bar_shows_all_and_leaves_one_line_an_epoch(terminal):
    bars = []
    with terminal() as screen:
        ({"train": pausing(lambda: bars.append(screen.bar("2/4"))), "valid": over([1.0])} | ts.Epoch(2)).run()
        assert screen.lines() == [f"epoch {n}/2  train/loss 2.0000  valid/loss 1.0000" for n in (1, 2)]
    assert re.fullmatch(r"epoch 2/2 train  50% \|█+.? +\| 2/4, +[\d.]+ ?\S+, \d\d:\d\d left, loss 1.5000", bars[1])


def test_data_with_no_length(terminal):
    with terminal() as screen:
        pausing(lambda: screen.bar(r"^eval 2 batches, .*loss 1.5000$"), lambda: iter([0.5, 1.5, 2.5])).run()
        assert screen.lines() == ["loss 1.5000"]


def test_an_escape_code_in_a_name_is_spelt_out(terminal):
    with terminal() as screen:
        ({"a\x1b[2J": pausing(lambda: screen.bar(r"a\\x1b\[2J +50%"))} | ts.Epoch(1)).run()
        assert screen.lines() == [r"epoch 1/1  a\x1b[2J/loss 2.0000"]


def test_the_bar_never_wraps(terminal):
    with terminal(columns=30) as screen:
        (pausing(lambda: screen.bar("50%")) | ts.Epoch(1)).run()
        assert screen.lines() == ["epoch 1/1  loss 2.0000"]


def test_prints_and_logs_do_not_mix_with_the_bar(terminal):
    def chatter():
        for say in (print, lambda text: print(text, file=sys.stderr), logger.warning):
            screen.bar("2/4")
            say("hello")
        screen.bar("2/4")
        print("unfinished", end="", flush=True)

    with terminal() as screen:
        logger, handler = logging.getLogger("test_display"), logging.StreamHandler()
        logger.addHandler(handler)
        try:
            pausing(chatter).run()
        finally:
            logger.removeHandler(handler)
        assert screen.lines() == ["hello"] * 3 + ["unfinished", "loss 2.0000"] and handler.stream is screen.file


def test_after_an_error_the_bar_and_its_thread_are_gone(terminal):
    with terminal() as screen:
        with pytest.raises(ZeroDivisionError):
            pausing(lambda: screen.bar("2/4") and 1 / 0).run()
        assert screen.lines() == []
    assert not any(thread.name == "torchsteps-display" for thread in threading.enumerate())


def test_a_notebook_gets_a_bar_with_no_escape_codes(monkeypatch):
    shell = types.SimpleNamespace(kernel=None)
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    with contextlib.redirect_stdout(io.StringIO()) as cell:
        pausing(lambda: wait_for(lambda: "2/4" in cell.getvalue())).run()
    assert "\x1b" not in cell.getvalue() and without_times(cell.getvalue().split("\r")[-1:]) == ["loss 2.0000"]


def test_a_log_file_gets_plain_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(display, "_PLAIN_SECONDS", 0.05)
    path = tmp_path / "log"
    with path.open("w", encoding="ascii") as file, contextlib.redirect_stdout(file):
        (pausing(lambda: wait_for(lambda: "2/4" in path.read_text())) | {"größe": ts.Mean()} | ts.Epoch(1)).run()
    text = path.read_bytes().decode()
    assert text.replace("\n", "").isprintable() and re.search(r"epoch 1/1 eval  50% 2/4, .* left, loss 1.5000\n", text)
    assert without_times(text.splitlines())[-1] == r"epoch 1/1  gr\xf6\xdfe 2.0000"


def test_lines_for_nested_passes_and_for_a_stop(capsys):
    run = Kit().train() | {"v": ts.Every(4, over([1.0]), first=True)} | ts.Epoch(None) | ts.EarlyStop("v/loss", 2)
    run.run()
    lines = without_times(capsys.readouterr().out.splitlines())
    assert lines[:2] + lines[3:4] == ["at the start  v/loss 1.0000", "step 4  v/loss 1.0000", "step 8  v/loss 1.0000"]
    assert lines[2].startswith("epoch 1  loss ") and lines[4].startswith("stopped at step 8: EarlyStop")


def test_a_resume_is_announced_with_a_short_path(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for epochs in (1, 2):
        (Kit().train() | ts.Epoch(epochs) | ts.Checkpoint("runs")).run(verbose=epochs == 2)
    assert capsys.readouterr().out.startswith("resuming from runs")


def test_verbose_false_prints_nothing(capfd):
    (Kit().train() | ts.Epoch(2)).run(verbose=False)
    assert capfd.readouterr() == ("", "")


def test_a_batch_never_waits_for_the_screen():
    released = threading.Event()

    class Stuck(io.StringIO):
        def write(self, text):
            assert released.wait(60)
            return super().write(text)

    with contextlib.redirect_stdout(Stuck()) as out:
        (over([1.0]) | ts.Epoch(3) | (lambda record: released.set() if record.epoch == 2 else None)).run()
    assert len(out.getvalue().splitlines()) == 3


def test_a_closed_stream_does_not_end_the_run():
    with contextlib.redirect_stdout(io.StringIO()) as out:
        out.close()
        assert (over([1.0]) | ts.Epoch(2)).run().history == {"loss": [1, 1]}

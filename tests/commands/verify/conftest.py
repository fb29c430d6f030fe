from pathlib import Path

import pytest

from tests.commands.verify.scripts import run_processes_quickly
from torchsteps.commands.verify import command, processes


@pytest.fixture
def verify(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(processes, "run_processes", run_processes_quickly)

    def verify(text, *arguments, steps=10, ranks=None):
        Path("train.py").write_text(text)
        return command.verify("train.py", list(arguments), steps, ranks), capsys.readouterr().out

    return verify

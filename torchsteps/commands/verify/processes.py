"""Starting the processes of the script, and leaving none behind."""

import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from typing import NamedTuple

from ...support import run_mode
from .trace import Order

_LAST_SECONDS = 5


class Ending(NamedTuple):
    """How a start has ended."""

    status: int  # of the process that the command has started
    statuses: dict[int, int]  # of the ranks that torchrun has seen fail, from the first
    output: str  # what was printed outside the script


def run_script(order: Order) -> Ending:
    shutil.rmtree(order.start_folder, ignore_errors=True)
    order.start_folder.mkdir(exist_ok=True)
    order.file.write_bytes(pickle.dumps(order))
    return run_processes(order, {"WANDB_MODE": "disabled", **os.environ, run_mode.VERIFY_VARIABLE: str(order.file)})


def run_processes(order: Order, environment: dict[str, str]) -> Ending:
    command = [sys.executable, "-m", f"{__package__}.{'torchrun' if order.ranks else 'child'}"]
    output = order.start_folder / "output"
    with output.open("w") as file:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=environment, start_new_session=True
        )
    try:
        status = process.wait()
    finally:
        _end_all(order, process)
    statuses = json.loads(order.statuses_file.read_text()) if order.statuses_file.exists() else []
    return Ending(status, dict(statuses), output.read_text(errors="replace"))


def _end_all(order: Order, process: "subprocess.Popen[bytes]") -> None:
    order.file.unlink(missing_ok=True)  # A process that is still starting will miss it, and end.
    ranks = [order.files_of(rank) for rank in range(order.ranks or 1)]
    try:
        for files in ranks:  # torchrun gives each a session of its own.
            with suppress(FileNotFoundError, ValueError):
                _kill_group(int(files.pid.read_text()))
        if order.ranks:
            _let_torchrun_end(process)
    finally:
        _kill_group(process.pid)
        process.kill()
        process.wait()
        for files in ranks:
            with suppress(FileNotFoundError):
                shutil.rmtree(os.fsdecode(files.temporary.read_bytes()), ignore_errors=True)


def _let_torchrun_end(process: "subprocess.Popen[bytes]") -> None:
    """It ends with its ranks. A signal comes second, as torchrun would forget those that it is just starting."""
    try:
        process.wait(_LAST_SECONDS)
    except subprocess.TimeoutExpired:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_LAST_SECONDS)


def _kill_group(leader: int) -> None:
    """A loader's workers go too."""
    if hasattr(os, "killpg"):
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, signal.SIGKILL)

"""What SLURM tells a task."""

import os
import re
import signal
import sys
from pathlib import Path
from typing import NamedTuple

_SPECIAL_STEPS = 0xFFFFFFF0  # SLURM numbers its batch and interactive steps from here on.


class _Process(NamedTuple):
    command: bytes
    parent: int
    group: int
    has_terminal: bool


def task() -> tuple[int, int] | None:
    """This process's rank and the number of tasks, if srun has started it together with the others.

    Only srun sets these variables, but a shell or a batch script may have them too, for which no other rank will come.
    """
    env = os.environ
    if "SLURM_STEP_NUM_TASKS" not in env or "SLURM_PROCID" not in env:
        return None
    if int(env.get("SLURM_STEP_ID", "0")) >= _SPECIAL_STEPS:
        return None
    # Any variable may be left over from an outer step, but this one is set anew for each task and batch script.
    started = _look_at(env.get("SLURM_TASK_PID", ""))
    if _is_batch_script(started) or _was_typed(started):
        return None
    return int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"])


def _look_at(process: int | str) -> _Process | None:
    try:
        command = Path(f"/proc/{int(process)}/cmdline").read_bytes()
        status = Path(f"/proc/{int(process)}/stat").read_bytes()
    except (OSError, ValueError):
        return None
    _, parent, group, _, terminal = status.rpartition(b")")[2].split()[:5]
    return _Process(command, int(parent), int(group), has_terminal=int(terminal) != 0)


def _is_batch_script(started: _Process | None) -> bool:
    """The script's name is gone after an ``exec``, and some clusters hide SLURM's own processes. So look at both."""
    if started is None:
        return False
    if b"/slurm_script\0" in started.command:
        return True
    daemon = _look_at(started.parent)
    return daemon is not None and re.match(rb"slurmstepd: \[\S+\.batch\b", daemon.command) is not None


def _was_typed(started: _Process | None) -> bool:
    """Whether this runs at the prompt of ``srun --pty``, which only the first task has."""
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    if started is None:  # A container may hide it.
        own = _look_at(os.getpid())
        return own is not None and own.has_terminal
    if not started.has_terminal:
        return False
    # A shell gives each command a process group of its own, or else, as in $(...), turns its job control off.
    is_command = os.getpgrp() != started.group or signal.getsignal(signal.SIGTTOU) == signal.SIG_IGN
    return is_command or hasattr(sys, "ps1")


def first_host(nodes: str) -> str:
    """The first name in a node list such as ``gpu[03-05,9],cpu1``."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]


def port() -> int:
    """Two steps of one job may run on one node at the same time."""
    job, step = (int(os.environ.get(name, "0")) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    return 15000 + (job + 997 * step) % 15000


def set_meeting_place() -> None:
    """Tell torch where the tasks of this step meet, unless the script has."""
    env = os.environ
    if "SLURM_STEP_NODELIST" in env:
        env.setdefault("MASTER_ADDR", first_host(env["SLURM_STEP_NODELIST"]))
        env.setdefault("MASTER_PORT", str(port()))

"""What SLURM tells a task."""

import os
import re

_SPECIAL_STEPS = 0xFFFFFFF0  # SLURM numbers its batch and interactive steps from here on.


def task() -> tuple[int, int] | None:
    """Only srun sets these. It does so for an interactive shell too, for which no other rank will come."""
    env = os.environ
    is_shell = "SLURM_PTY_PORT" in env or int(env.get("SLURM_STEP_ID", "0")) >= _SPECIAL_STEPS
    if is_shell or "SLURM_STEP_NUM_TASKS" not in env or "SLURM_PROCID" not in env:
        return None
    return int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"])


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

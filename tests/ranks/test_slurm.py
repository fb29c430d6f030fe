"""Which processes are SLURM's tasks. Each is started as SLURM starts it; scripts/slurm has the real thing."""

import os
import shlex
import subprocess
import sys

import pytest

from torchsteps.ranks import slurm

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")

STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0"}
FROM_A_SHELL = {"SLURM_PTY_PORT": "4000"}
ALONE, RANK = "None", "(0, 4)"
# The file is run by itself, as importing torch would take most of the time.
CODE = f"import runpy; open('answer', 'w').write(str(runpy.run_path({slurm.__file__!r})['task']()))"
PYTHON = shlex.quote(sys.executable)
ASK = f"{PYTHON} -c {shlex.quote(CODE)}"
TASK = "export SLURM_TASK_PID=$$; "
HIDDEN_TASK = "export SLURM_TASK_PID=99999999; "


def without_a_terminal(command, folder, variables):
    subprocess.run(command, cwd=folder, env=os.environ | STEP | variables, start_new_session=True, check=True)
    return (folder / "answer").read_text()


def on_a_terminal(command, keys, folder):
    keyboard, terminal = os.openpty()
    try:
        os.write(keyboard, keys.encode())
        environment = os.environ | STEP | FROM_A_SHELL | {"HISTFILE": os.devnull}
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
        subprocess.run(["setsid", "--ctty", "bash", "-c", command], cwd=folder, env=environment, timeout=60, **streams)
    finally:
        os.close(keyboard)
        os.close(terminal)
    return (folder / "answer").read_text()


@pytest.mark.parametrize("command", [f"{TASK}exec {ASK}", f"{TASK}{ASK}; exit", HIDDEN_TASK + ASK])
def test_a_task_that_was_started_from_a_shell_is_a_rank(command, tmp_path):
    assert without_a_terminal(["bash", "-c", command], tmp_path, FROM_A_SHELL) == RANK


@pytest.mark.parametrize("command", [f"{TASK}exec {ASK}", f"{TASK}{ASK}; exit"])
def test_a_task_with_a_terminal_is_a_rank(command, tmp_path):
    assert on_a_terminal(command, "", tmp_path) == RANK


@pytest.mark.parametrize("line", [ASK, f"setsid --wait {ASK} </dev/null &>/dev/null", f"output=$({ASK})"])
def test_what_is_typed_into_a_shell_runs_alone(line, tmp_path):
    assert on_a_terminal(f"{TASK}exec bash --norc", f"{line}; exit\n", tmp_path) == ALONE


def test_what_is_typed_into_a_shell_in_a_container_runs_alone(tmp_path):
    assert on_a_terminal(f"{HIDDEN_TASK}exec bash --norc", f"{ASK}; exit\n", tmp_path) == ALONE


def test_what_is_typed_into_python_runs_alone(tmp_path):
    assert on_a_terminal(f"{TASK}exec env TERM=dumb {PYTHON} -I", f"{CODE}; exit()\n", tmp_path) == ALONE


@pytest.mark.parametrize(
    ("daemon", "command"), [("hidden", f"{ASK}; exit"), ("slurmstepd: [8.batch]", f"exec {ASK}")], ids=["call", "exec"]
)
def test_a_batch_script_runs_alone_though_a_task_has_submitted_it(daemon, command, tmp_path):
    (tmp_path / "slurm_script").write_text(TASK + command)
    start = f"exec -a '{daemon}' bash -c 'bash ./slurm_script; exit'"
    assert without_a_terminal(["bash", "-c", start], tmp_path, {}) == ALONE

"""What scripts/slurm checks. It starts itself again for each cluster, and the clusters run side by side."""

import functools
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path

from slurm_cluster import ISOLATED, call, cancel_all, cluster
from slurm_job import CheckFailed, Job, expect

SCRIPTS = Path(__file__).resolve().parent
MANUAL = SCRIPTS.parent / "docs" / "slurm.md"
TRACKINGS = ["cgroup", "linuxproc"]  # The first signals only a job's tasks, and the second all its processes.
SIZES = {"nodes": 1, "ntasks-per-node": 2, "cpus-per-task": 2, "nproc-per-node": 1}
SHELL, ALLOCATION = "srun --ntasks=2 --pty bash --norc", "salloc --ntasks=2"


def from_the_manual(heading: str) -> str:
    """The first block of bash under a heading, with the sizes of our cluster."""
    section = MANUAL.read_text().split(f"\n## {heading}\n")[1]
    script = section.split("```bash\n")[1].split("```")[0]
    for option, size in SIZES.items():
        script = re.sub(rf"--{option}=\d+", f"--{option}={size}", script)
    return re.sub(r" --gpus-per-node=\d+", "", script)


def replaced(script: str, pattern: str, text: str) -> str:
    changed, count = re.subn(pattern, lambda match: text, script, flags=re.MULTILINE)
    expect(count, 1, f"lines like {pattern} in the manual's script")
    return changed


@functools.cache
def unbroken(ranks: int, is_sharded: bool) -> str:
    """The checksum of the weights from a run that SLURM has no part in."""
    with tempfile.TemporaryDirectory(dir=".") as folder, chdir(folder):
        if is_sharded:
            Path("sharded").touch()
        launcher = ["torchrun", "--standalone", f"--nproc-per-node={ranks}"] if ranks > 1 else ["python"]
        call(*launcher, SCRIPTS / "slurm_train.py")
        return Path("weights").read_text()


def compare_weights(ranks: int) -> str:
    expect(Path("weights").exists(), True, "the run has ended")
    weights = Path("weights").read_text()
    expect(weights, unbroken(ranks, Path("sharded").exists()), "the weights")
    return f"weights {weights}, as unbroken on {ranks} rank{'s' * (ranks > 1)}"


def through_everything(script: str) -> str:
    job = Job(script)
    job.preempt(grace=600)
    job.run_out_of_time()
    job.preempt(grace=0)
    job.cancel()
    job.submit()
    expect(job.finish(), 0, "batches trained twice")
    return compare_weights(2)


def batch_script() -> str:
    return through_everything(from_the_manual("The batch script"))


def sharded_model() -> str:
    Path("sharded").touch()
    return batch_script()


def torchrun() -> str:
    return through_everything(replaced(from_the_manual("The batch script"), "^srun .*\n", from_the_manual("torchrun")))


def without_srun() -> str:
    job = Job(from_the_manual("Without srun"))
    job.preempt(grace=10)
    job.set_time_limit("2:00")
    job.wait_for_the_end("FAILED")
    job.submit()
    job.preempt(grace=0)
    job.cancel()
    job.submit()
    expect(job.finish(), 0, "batches trained twice")
    return compare_weights(1)


def ignored_signal() -> str:
    job = Job(replaced(from_the_manual("Without srun"), "^exec ", "trap '' TERM\n"))
    job.preempt(grace=0)
    lost = job.finish()
    if "proctrack/cgroup" not in call("scontrol", "show", "config"):  # There Python gets only SIGKILL.
        expect(lost, 0, "batches trained twice")
    return f"{compare_weights(1)}; {lost} batches trained twice"


def crash() -> str:
    """It follows a preemption, and SLURM ends the other task with SIGTERM. Neither may cause another requeue."""
    script = from_the_manual("The batch script")
    job = Job(replaced(script, "^srun ", "SLURM_KILL_BAD_EXIT=1 srun "))
    Path("crash").touch()
    job.give_way(grace=600)
    job.wait_for_the_end("FAILED")
    return "not requeued"


def typed(shell: str, command: str, ranks: int) -> str:
    Path("job.sh").write_text(from_the_manual("The batch script"))
    with open("terminal.out", "w") as screen:
        terminal = ["script", "--quiet", "--command", shell, os.devnull]
        keys = f"{command}; exit\n" if command else ""
        subprocess.run(terminal, input=keys, text=True, stdout=screen, stderr=screen, timeout=120)
    return compare_weights(ranks)


def checks() -> dict[str, Callable[[], str]]:
    found = {check.__name__: check for check in (batch_script, sharded_model, torchrun, without_srun)}
    found |= {check.__name__: check for check in (ignored_signal, crash)}
    for name, shell, command, ranks in [
        ("shell_python", SHELL, "python train.py", 1),
        ("shell_srun", SHELL, "srun --overlap python train.py", 2),
        ("shell_sbatch", SHELL, "sbatch --wait job.sh", 2),
        ("shell_sbatch_srun", SHELL, "sbatch --wait --ntasks=2 --wrap='srun python train.py'", 2),
        ("shell_sbatch_python", SHELL, "sbatch --wait --wrap='exec python train.py'", 1),
        ("salloc_python", ALLOCATION, "python train.py", 1),
        ("salloc_srun", ALLOCATION, "srun python train.py", 2),
        ("salloc_local_python", f"{ALLOCATION} bash --norc", "python train.py", 1),
        ("salloc_local_srun", f"{ALLOCATION} bash --norc", "srun python train.py", 2),
        ("pty_python", "srun --ntasks=2 --pty python train.py", "", 2),
    ]:
        found[name] = functools.partial(typed, shell, command, ranks)
    return found


def passes(name: str, tracking: str, folder: Path) -> bool:
    folder.mkdir()
    shutil.copy(SCRIPTS / "slurm_train.py", folder / "train.py")
    began = time.monotonic()
    try:
        with chdir(folder):
            result = checks()[name]()
    except (CheckFailed, TimeoutError, subprocess.SubprocessError) as error:
        logs = "".join(path.read_text()[-4000:] for path in sorted(folder.glob("*.out")))
        print(f"{tracking:10}{name:20} FAILED: {error}\n{logs}", flush=True)
        cancel_all()
        return False
    print(f"{tracking:10}{name:20} passed in {time.monotonic() - began:3.0f} s: {result}", flush=True)
    return True


def on_one_cluster(tracking: str, folder: Path, names: list[str]) -> bool:
    folder.mkdir()
    with cluster(folder, tracking):
        results = [passes(name, tracking, folder / name) for name in names]
    return all(results)


def on_all_clusters(words: list[str]) -> bool:
    names = [name for name in checks() if not words or any(word in name for word in words)]
    if not names:
        sys.exit(f"No check has such a name. There are: {', '.join(checks())}.")
    print(call("slurmd", "-V"), flush=True)
    # Nothing of a real cluster or launcher may reach ours.
    foreign = ("SLURM", "SBATCH", "SRUN", "SALLOC", "SCANCEL", "SQUEUE", "SINFO", "MASTER_", "RANK", "WORLD_SIZE")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder:
        environment |= {"SHELL": "/bin/bash", "HISTFILE": os.devnull, "TMPDIR": folder}
        runners = []
        try:
            for tracking in TRACKINGS:
                command = [*ISOLATED, sys.executable, __file__, "--isolated", tracking, f"{folder}/{tracking}", *names]
                runners.append(subprocess.Popen(command, env=environment, start_new_session=True))
            statuses = [runner.wait() for runner in runners]
        finally:
            end(runners)
    return not any(statuses)


def end(runners: list[subprocess.Popen[bytes]]) -> None:
    for runner in runners:
        if runner.poll() is None:
            os.killpg(runner.pid, signal.SIGTERM)
    for runner in runners:
        runner.wait()


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda number, frame: sys.exit(128 + number))
    if sys.argv[1:2] == ["--isolated"]:
        is_right = on_one_cluster(sys.argv[2], Path(sys.argv[3]), sys.argv[4:])
    else:
        is_right = on_all_clusters(sys.argv[1:])
    sys.exit(0 if is_right else 1)

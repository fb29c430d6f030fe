"""Send SIGKILL and SIGTERM to a training job at random moments, and check that nothing is lost and nothing hangs.

The job has persistent workers that augment, and most features, and runs alone or on two ranks under torchrun. A
signal goes to the training process, to its whole group or to torchrun. After each one:

- every process ends, with the right exit status;
- every checkpoint in the folder is sound, and the newest is no older than before;
- after SIGTERM, the newest holds every step that was made.

Each run that gets to its end must have the weights, history, progress and logs of a run that was never signalled.
"""

import argparse
import collections
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed.run

from torchsteps.ranks.group import Ranks
from torchsteps.storage.folder_store import FolderStore

sys.path.insert(0, str(Path(__file__).parent))
import kill_stress_job

PATIENCE = 60  # seconds, after which a job counts as hung
TARGETS = {1: ("process", "group"), 2: ("process", "group", "torchrun")}


class Failure(SystemExit):
    pass


def launch(folder, notes, ranks, fresh):
    """In a fork, as importing torch anew takes far longer than the run. ``fresh`` ranks do so all the same."""
    os.setsid()
    output = os.open(notes / "output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for descriptor in (1, 2):
        os.dup2(output, descriptor)
    if ranks == 1:
        return kill_stress_job.main(folder, notes)
    os.environ |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    options = f"--nproc-per-node {ranks} --standalone --local-addr 127.0.0.1 --monitor-interval 0.02".split()
    options += ["--log-dir", str(notes)] + ([] if fresh else ["--run-path", "--start-method", "fork"])
    torch.distributed.run.main([*options, kill_stress_job.__file__, str(folder), str(notes)])


class Job:
    """One start of the script. Each rank leaves notes: its process id, how far it got, and how it ended."""

    def __init__(self, folder, ranks, fresh=False):
        self.folder, self.ranks, self.notes = folder, ranks, Path(tempfile.mkdtemp(dir=folder.parent))
        self.process = multiprocessing.get_context("fork").Process(
            target=launch, args=(folder, self.notes, ranks, fresh)
        )
        self.process.start()
        self.wait_until(lambda: all(self.note("pid", rank) for rank in range(ranks)) or not self.process.is_alive())
        self.require(self.note("pid"), "The job did not start.")
        self.pids, self.began = [int(self.note("pid", rank)) for rank in range(ranks)], time.monotonic()

    def note(self, name, rank=0):
        path = self.notes / f"{name}-{rank}"
        return path.read_text() if path.exists() else ""

    def require(self, condition, fault):
        if not condition:
            self.clean_up()
            raise Failure(f"{fault}\n{(self.notes / 'output').read_text()[-4000:]}")

    def wait_until(self, is_done):
        deadline = time.monotonic() + PATIENCE
        while not is_done():
            self.require(time.monotonic() < deadline, "The job hangs.")
            time.sleep(0.005)

    def finish(self):
        self.wait_until(lambda: not self.process.is_alive() and not any(map(is_running, self.pids)))
        self.clean_up()

    def clean_up(self):
        """Workers outlive a process that was killed by itself."""
        for group in {self.process.pid, *getattr(self, "pids", ())}:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(group, signal.SIGKILL)

    def send(self, number, target, rank):
        """Returns whether the run was still under way."""
        if any(self.note("status", other) for other in range(self.ranks)):
            return False
        with suppress(ProcessLookupError):
            if target == "group":  # As a scheduler does: each process of the job.
                for group in {self.process.pid, *map(os.getpgid, self.pids)}:
                    os.killpg(group, number)
            elif target == "torchrun" and number == signal.SIGTERM:
                os.kill(self.process.pid, number)
            elif target == "torchrun":  # It can pass no SIGKILL on, so the ranks' end is a scheduler's second step.
                for pid in (self.process.pid, *self.pids):
                    os.kill(pid, number)
            else:
                os.kill(self.pids[rank], number)
        return True

    def check(self, number, step_before):
        """Returns the newest saved step."""
        store = FolderStore(self.folder)
        saved = [store.open(name) for name in store.names()]
        for checkpoint in saved:
            checkpoint.verify(Ranks())
        step, made = saved[0].manifest.step if saved else -1, int(self.note("step") or -1)
        self.require(step >= step_before, f"A checkpoint was lost: step {step_before} was saved, and now {step} is.")
        statuses, status = [self.note("status", rank) for rank in range(self.ranks)], self.process.exitcode
        if number == signal.SIGTERM:
            self.require(step >= made, f"SIGTERM came after step {made}, but only step {step} is saved.")
            # Outside run() the signal kills a rank, as in any script, and its peer then says so.
            is_outside = made < 0 or self.is_complete(step)
            allowed = {"143", *(("", "0", "peer") if is_outside else ())}
            self.require({*statuses} <= allowed, f"After SIGTERM the ranks ended with {statuses}.")
            right = {143, *((-number, 0) if is_outside else ())} if self.ranks == 1 else {1, -number, *[0] * is_outside}
        else:
            self.require({*statuses} <= {"", "0", "143", "peer"}, f"After SIGKILL the ranks ended with {statuses}.")
            right = {-number, *[1] * (self.ranks > 1), *[0] * self.is_complete(step)}
        self.require(status in right, f"After {number.name} the exit status is {status}.")
        return step

    def is_complete(self, step):
        return step == kill_stress_job.STEPS[self.ranks]

    def result(self):
        logs = [(self.folder / name).read_bytes() for name in ("log.csv", "log.jsonl")]
        return [self.note("result", rank) for rank in range(self.ranks)], logs


def is_running(pid):
    with suppress(ProcessLookupError, FileNotFoundError):
        os.kill(pid, 0)
        return sys.platform != "linux" or ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    return False


def stress(root, ranks, signals, fresh, choose, counts):
    """Returns the number of runs."""
    job = Job(Path(tempfile.mkdtemp(dir=root), "run"), ranks)
    job.wait_until(lambda: job.note("status") or not job.process.is_alive())
    duration = time.monotonic() - job.began
    job.finish()
    job.require(job.process.exitcode == 0, "The unbroken run failed.")
    expected, runs = job.result(), 0
    while signals:
        folder, step, runs = Path(tempfile.mkdtemp(dir=root), "run"), -1, runs + 1
        while True:
            job = Job(folder, ranks, fresh=0 < signals <= fresh)
            number, target = choose.choice([signal.SIGKILL, signal.SIGTERM]), choose.choice(TARGETS[ranks])
            time.sleep(choose.uniform(0, duration / 3))
            was_sent = signals and job.send(number, target, choose.randrange(ranks))
            job.finish()
            if not was_sent:
                break
            signals -= 1
            counts[ranks, number.name, target] += 1
            counts["mid-write"] += any(folder.glob(".partial-checkpoint-*"))
            step = job.check(number, step)
        job.require(job.process.exitcode == 0, f"A run ended with status {job.process.exitcode}.")
        job.require(job.result() == expected, "A run ended on other numbers or logs than the unbroken run.")
    return runs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--torchrun", type=float, default=0.25, help="the share of them for jobs of two ranks")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.optim.Adam([torch.zeros(1)])  # The first optimizer imports much of torch.
    choose, counts, on_two = (
        random.Random(arguments.seed),
        collections.Counter(),
        int(arguments.kills * arguments.torchrun),
    )
    with tempfile.TemporaryDirectory() as root:
        plan = [(2, on_two, on_two // 30), (1, arguments.kills - on_two, 0)]
        runs = sum(stress(root, *part, choose, counts) for part in plan if part[1])
    mid_write = counts.pop("mid-write", 0)
    for (ranks, name, target), count in sorted(counts.items()):
        print(f"{count:5} {name} to {target:8} with {ranks} rank{'s' * (ranks > 1)}")
    print(f"{counts.total()} kills, {mid_write} mid-write, in {runs} runs: nothing lost, weights and logs identical")


if __name__ == "__main__":
    main()

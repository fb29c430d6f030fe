"""A batch job of scripts/slurm, and what can happen to it."""

import re
from pathlib import Path

from slurm_cluster import call, wait_until


class CheckFailed(Exception):
    pass


def expect(found: object, wanted: object, what: str) -> None:
    if found != wanted:
        raise CheckFailed(f"{what}: {found}, and not {wanted}")


class Job:
    """It runs in the current folder, and trains slowly until it is told to finish."""

    def __init__(self, script: str) -> None:
        Path("job.sh").write_text(script)
        Path("slow").touch()
        Path("batches").touch()
        self.submit()

    def submit(self) -> None:
        self.id = call("sbatch", "--parsable", "job.sh")
        self.restarts = 0
        self.wait_for_training()

    def field(self, name: str) -> str:
        return str(re.findall(rf"\b{name}=(\S+)", call("scontrol", "show", "job", self.id))[0])

    def has_left_the_queue(self) -> bool:
        return self.id not in call("squeue", "--noheader", "--format=%i").split()

    def batches(self) -> list[tuple[int, int]]:
        """The step of each batch that has begun, and how often its job had been requeued."""
        lines = map(str.split, Path("batches").read_text().splitlines())
        return [(int(step), int(restarts)) for step, restarts in lines]

    def wait_for_training(self) -> None:
        before = len(self.batches())

        def trains() -> bool:
            return any(restarts == self.restarts for _, restarts in self.batches()[before:])

        wait_until(lambda: trains() or self.has_left_the_queue(), "a batch")
        expect(self.field("JobState"), "RUNNING", "the job's state")

    def wait_for_the_end(self, state: str) -> None:
        wait_until(lambda: self.has_left_the_queue() or int(self.field("Restarts")) > self.restarts, "the job to end")
        expect(int(self.field("Restarts")), self.restarts, "requeues")
        expect(self.field("JobState"), state, "the job's state")

    def wait_for_the_requeue(self) -> None:
        self.restarts += 1
        wait_until(lambda: self.has_left_the_queue() or int(self.field("Restarts")) >= self.restarts, "a requeue")
        expect(int(self.field("Restarts")), self.restarts, "requeues")

    def give_way(self, grace: int) -> None:
        call("scontrol", "update", "PartitionName=plain", f"GraceTime={grace}")
        call("sbatch", "--partition=urgent", "--exclusive", "--output=/dev/null", "--wrap=true")
        self.wait_for_the_requeue()

    def preempt(self, grace: int) -> None:
        self.give_way(grace)
        self.wait_for_training()

    def set_time_limit(self, limit: str) -> None:
        call("scontrol", "update", f"JobId={self.id}", f"TimeLimit={limit}")

    def run_out_of_time(self) -> None:
        limit = self.field("TimeLimit")
        self.set_time_limit("3:00")
        self.wait_for_the_requeue()
        self.set_time_limit(limit)
        self.wait_for_training()

    def cancel(self) -> None:
        call("scancel", self.id)
        self.wait_for_the_end("CANCELLED")

    def finish(self) -> int:
        """Returns how many batches were trained twice."""
        Path("slow").unlink()
        self.wait_for_the_end("COMPLETED")
        steps = [step for step, _ in self.batches()]
        return len(steps) - len(set(steps))

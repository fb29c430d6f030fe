"""A SLURM of one node. It listens on every interface, so start it only under ``ISOLATED``."""

import os
import secrets
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

# Put before a command, this gives it a network of its own, and lets none of its processes or mounts outlive it.
# SLURM resolves no name unless some interface besides loopback has an address. The shell stays, to reap orphans.
_NETWORK = """set -e
hostname localhost
ip link set lo up
ip link add name unused0 type veth peer name unused1
ip address add 192.0.2.1/32 dev unused0
"$@" || exit
"""
ISOLATED = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child", "bash", "-c", _NETWORK, "bash"]

# All that concerns signals has SLURM's default. cred_expire shortens the wait of a requeued job.
CONFIGURATION = """
ClusterName=one
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/{tracking}
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
LaunchParameters=use_interactive_step
InteractiveStepOptions="--interactive --preserve-env --pty bash --norc"
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=localhost NodeAddr=127.0.0.1 CPUs=16
PartitionName=DEFAULT Nodes=localhost State=UP
PartitionName=plain Default=YES
PartitionName=urgent PriorityTier=2
"""


def call(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=200).stdout.strip()


def wait_until(condition: Callable[[], object], what: str, seconds: float = 200) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds} seconds for {what}.")
        time.sleep(0.2)


@contextmanager
def daemon(folder: Path, name: str, *arguments: str) -> Iterator[None]:
    with open(folder / f"{name}.log", "w") as log:
        process = subprocess.Popen([name, *arguments], stdout=log, stderr=log, start_new_session=True)
    try:
        yield
    finally:
        process.terminate()
        try:
            process.wait(timeout=10)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


@contextmanager
def own_cgroup(folder: Path) -> Iterator[None]:
    """SLURM gets a new branch of the freezer's cgroups, which limit nothing, and sees no other."""
    everything, visible = folder / "freezer", folder / "cgroup" / "freezer"
    everything.mkdir()
    visible.mkdir(parents=True)
    (folder / "cgroup.conf").write_text(f"CgroupPlugin=cgroup/v1\nCgroupMountpoint={visible.parent}\n")
    call("mount", "-t", "cgroup", "-o", "freezer", "none", everything)
    branch = everything / f"torchsteps-{secrets.token_hex(4)}"
    branch.mkdir()
    try:
        call("mount", "--bind", branch, visible)
        yield
    finally:
        wait_until(lambda: not any(path.read_text() for path in branch.rglob("tasks")), "empty cgroups", 30)
        for path, _, _ in os.walk(branch, topdown=False):
            os.rmdir(path)


@contextmanager
def cluster(folder: Path, tracking: str) -> Iterator[None]:
    """Inside, SLURM's commands talk to a cluster that keeps all its files in the folder."""
    for name in ("state", "spool"):
        (folder / name).mkdir()
    key, socket, configuration = folder / "munge.key", folder / "munge.socket", folder / "slurm.conf"
    key.touch(0o600)
    key.write_bytes(secrets.token_bytes(128))
    configuration.write_text(CONFIGURATION.format(folder=folder, tracking=tracking))
    os.environ["SLURM_CONF"] = str(configuration)
    files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
    with ExitStack() as daemons:
        if tracking == "cgroup":
            daemons.enter_context(own_cgroup(folder))
        daemons.enter_context(daemon(folder, "munged", "--foreground", "--force", f"--socket={socket}", *files))
        wait_until(socket.exists, "munged", 30)
        daemons.enter_context(daemon(folder, "slurmctld", "-D", "-c"))
        daemons.enter_context(daemon(folder, "slurmd", "-D"))
        wait_until(is_idle, "the node", 60)
        daemons.callback(cancel_all)
        yield


def cancel_all() -> None:
    call("scancel", "--me")
    wait_until(lambda: not call("squeue", "--noheader"), "the jobs to end", 60)


def is_idle() -> bool:
    return call("sinfo", "--noheader", "--partition=plain", "--format=%T") == "idle"

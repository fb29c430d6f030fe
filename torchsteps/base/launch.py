"""Finding out how this process was started, and joining the others."""

import atexit
import os
import re
import stat
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from .errors import PipeError
from .ranks import Ranks

_joined: tuple[Any, Ranks] | None = None
_ours: set[tuple[int, int]] = set()  # the sockets of our groups


def launched() -> tuple[int, int]:
    """This process's rank and the number of ranks, without connecting to the others."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        return int(env["RANK"]), int(env["WORLD_SIZE"])
    # Only srun sets this. A batch script has SLURM_NTASKS too, but is one process.
    if "SLURM_STEP_NUM_TASKS" in env and "SLURM_PROCID" in env:
        return int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"])
    return 0, 1


def first_host(nodes: str) -> str:
    """The first name in a SLURM node list such as ``gpu[03-05,9],cpu1``."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]


def local_device() -> torch.device | None:
    """The GPU of this process under a launcher."""
    if launched()[1] == 1 or not torch.cuda.is_available():
        return None
    index = os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID"))
    return torch.device(
        "cuda", torch.cuda.current_device() if index is None else int(index) % torch.cuda.device_count()
    )


def _start_group(rank: int, size: int, device: torch.device | None) -> None:
    env = os.environ
    if "SLURM_STEP_NODELIST" in env:
        env.setdefault("MASTER_ADDR", first_host(env["SLURM_STEP_NODELIST"]))
        env.setdefault("MASTER_PORT", str(15000 + int(env.get("SLURM_JOB_ID", "0")) % 15000))
    if "MASTER_ADDR" not in env or "MASTER_PORT" not in env:
        raise PipeError(
            f"The environment says that this is rank {rank} of {size}, but MASTER_ADDR and MASTER_PORT are not set. "
            "Start the script with torchrun or srun, set them yourself, or unset RANK and WORLD_SIZE."
        )
    store, _, _ = next(dist.rendezvous("env://", rank, size))  # type: ignore[attr-defined]
    # torchrun's store outlives a restart, and still holds the addresses of the dead processes.
    store = dist.PrefixStore(f"attempt{env.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)  # type: ignore[attr-defined]
    dist.init_process_group("cpu:gloo,cuda:nccl" if device else "gloo", store=store, rank=rank, world_size=size)
    atexit.register(_end_group)


def _end_group() -> None:
    global _joined
    if _joined:
        _joined[1].control = _joined[1].group = _joined[1].saving = None
    _joined = None
    if dist.is_initialized():
        dist.destroy_process_group()


def join() -> Ranks:
    """The ranks of this job. Under a launcher this joins the process group, or starts it."""
    global _joined
    rank, size = launched()
    if size == 1:
        return Ranks()
    if _joined is None or _joined[0] is not dist.group.WORLD or _joined[1].control is None:
        ranks = Ranks(rank, size)
        ranks.device = local_device()
        if ranks.device:
            torch.cuda.set_device(ranks.device)
        if not dist.is_initialized():
            _start_group(rank, size, ranks.device)
        # Groups of our own can be closed after an error without harm to the user's.
        before = _sockets()
        ranks.control, ranks.group = dist.new_group(backend="gloo"), dist.new_group()
        ranks.saving = dist.new_group(backend="gloo")
        _joined = dist.group.WORLD, ranks
        _ours.update(_sockets() - before)
    return _joined[1]


def _sockets() -> set[tuple[int, int]]:
    """The descriptor and the inode of each socket that this process has open."""
    found = set()
    for descriptor in map(int, os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ()):
        with suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                found.add((descriptor, status.st_ino))
    return found


def _let_go_in_child() -> None:
    """A loader's workers would hold our connections open, and no other rank would notice that this one has ended."""
    for descriptor, _ in _ours & _sockets() if _ours else ():
        os.dup2(nothing := os.open(os.devnull, os.O_RDWR), descriptor)
        os.close(nothing)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_in_child)

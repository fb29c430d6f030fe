"""Finding out how this process was started, and joining the others."""

import atexit
import os
import stat
import time
import uuid
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from ..support import devices, torch_private
from ..support.errors import PipeError
from . import slurm
from .group import Ranks

_joined: tuple[Any, Ranks] | None = None
_ours: set[tuple[int, int]] = set()  # the sockets of our groups


def launched() -> tuple[int, int]:
    """This process's rank and the number of ranks, without connecting to the others."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        return int(env["RANK"]), int(env["WORLD_SIZE"])
    return slurm.task() or (0, 1)


def local_device() -> torch.device | None:
    """The accelerator of this process under a launcher."""
    rank, size = launched()
    kind, env = devices.accelerator(), os.environ
    if size == 1 or kind is None:
        return None
    if "LOCAL_RANK" in env:
        index = int(env["LOCAL_RANK"])
    elif "SLURM_LOCALID" in env and slurm.task() == (rank, size):  # Processes that a task spawns inherit its number.
        index = int(env["SLURM_LOCALID"])
    else:
        index = (devices.started() and devices.current_index()) or rank
    return torch.device(kind.type, index % devices.count())


def _start_group(rank: int, size: int, device: torch.device | None) -> None:
    env = os.environ
    slurm.set_meeting_place()
    if "MASTER_ADDR" not in env or "MASTER_PORT" not in env:
        raise PipeError(
            f"The environment says that this is rank {rank} of {size}, but MASTER_ADDR and MASTER_PORT are not set. "
            "Start the script with torchrun or srun, set them yourself, or unset RANK and WORLD_SIZE."
        )
    store, _, _ = next(dist.rendezvous("env://", rank, size))  # type: ignore[attr-defined]
    store = dist.PrefixStore(_agree_on_attempt(store, rank, size), store)  # type: ignore[attr-defined]
    dist.init_process_group(devices.backend(device), store=store, rank=rank, world_size=size)
    atexit.register(_end_group)


def _agree_on_attempt(store: Any, rank: int, size: int) -> str:
    """A new name for this start of the job, the same on every rank.

    torchrun's store outlives a restart, and still holds the addresses of the dead processes. Its count of restarts is
    of no use, as a node counts only the failures that it has seen itself. So each rank asks rank 0 under a new name.
    """
    own = uuid.uuid4().hex
    if rank:
        store.set(f"torchsteps/asks/{rank}", own)
        attempt: str = store.get(f"torchsteps/answer/{own}").decode()
        store.set(f"{attempt}/knows/{rank}", "")
        return attempt
    missing = list(range(1, size))
    deadline = time.monotonic() + store.timeout.total_seconds()
    while missing := [other for other in missing if not store.check([f"{own}/knows/{other}"])]:
        if time.monotonic() > deadline:
            raise PipeError(f"Rank {missing[0]} has not joined in {store.timeout}. Every rank must call run().")
        for key in (f"torchsteps/asks/{other}" for other in missing):
            if store.check([key]):  # The question may be a dead process's, and is then asked again.
                store.set(f"torchsteps/answer/{store.get(key).decode()}", own)
        time.sleep(0.005)
    return own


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
            devices.make_current(ranks.device)
        if not dist.is_initialized():
            _start_group(rank, size, ranks.device)
        # Groups of our own can be closed after an error without harm to the user's.
        before = _sockets()
        timeout = torch_private.group_timeout(dist.group.WORLD, ranks.device)
        ranks.control, ranks.group, ranks.saving = (
            dist.new_group(backend=backend, timeout=timeout) for backend in ("gloo", None, "gloo")
        )
        if ranks.device and not devices.has_collectives(ranks.device, ranks.group):
            ranks.device = None
            ranks.device_has_collectives = False
        _joined = dist.group.WORLD, ranks
        _ours.update(_sockets() - before)
    return _joined[1]


def _sockets() -> set[tuple[int, int]]:
    """The descriptor and the inode of each socket that this process has open."""
    found: set[tuple[int, int]] = set()
    if not os.path.isdir("/dev/fd"):
        return found
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                found.add((descriptor, status.st_ino))
    return found


def _let_go_in_child() -> None:
    """A loader's workers would hold our connections open, and no other rank would notice that this one has ended."""
    if not _ours:
        return
    for descriptor, _ in _ours & _sockets():
        nothing = os.open(os.devnull, os.O_RDWR)
        os.dup2(nothing, descriptor)
        os.close(nothing)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_in_child)

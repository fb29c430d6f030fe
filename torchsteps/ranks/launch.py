"""Finding out how this process was started, and joining the others."""

import atexit
import os
import time
import uuid
from typing import Any

import torch
import torch.distributed as dist

from ..support import devices, torch_private_ranks
from ..support.errors import PipeError
from . import slurm, sockets
from .failures import EVERY_RANK
from .group import Ranks

_joined: tuple[Any, Ranks] | None = None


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
    backend = devices.backend(device)
    if device is not None and backend != "gloo" and _any_share_a_device(store, rank, size, device):
        backend = "gloo"  # NCCL refuses two ranks on one GPU.
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    atexit.register(_end_group)


def _any_share_a_device(store: Any, rank: int, size: int, device: torch.device) -> bool:
    """Their numbers do not tell, as each rank may be shown only its own."""
    properties = getattr(torch.get_device_module(device), "get_device_properties", None)
    identity = getattr(properties(device), "uuid", None) if properties else None
    store.set(f"device/{rank}", f"rank {rank}" if identity is None else str(identity))
    return len({store.get(f"device/{other}") for other in range(size)}) < size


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
            raise PipeError(f"Rank {missing[0]} has not joined in {store.timeout}. {EVERY_RANK}")
        for key in (f"torchsteps/asks/{other}" for other in missing):
            if store.check([key]):  # The question may be a dead process's, and is then asked again.
                store.set(f"torchsteps/answer/{store.get(key).decode()}", own)
        time.sleep(0.005)
    return own


def _end_group() -> None:
    global _joined
    if _joined:
        for ranks in _joined[1].with_subgroups():
            ranks.control = ranks.group = ranks.saving = None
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
        try:
            ranks = _connect(rank, size)
        except RuntimeError as error:
            error.add_note(f"torchsteps: the ranks could not meet. {EVERY_RANK}")
            raise
        _joined = dist.group.WORLD, ranks
    return _joined[1]


def _connect(rank: int, size: int) -> Ranks:
    ranks = Ranks(rank, size)
    ranks.device = local_device()
    if ranks.device:
        devices.make_current(ranks.device)
    if not dist.is_initialized():
        _start_group(rank, size, ranks.device)
    ranks.timeout = torch_private_ranks.group_timeout(dist.group.WORLD, ranks.device)
    ranks.control, ranks.group, opened = ranks.connect()
    ranks.sockets = sockets.to_other_ranks(opened, ranks.gather)
    with sockets.noting():
        ranks.saving = dist.new_group(backend="gloo", timeout=ranks.timeout)
    if ranks.device and not devices.has_collectives(ranks.device, ranks.group):
        ranks.device = None
        ranks.device_has_collectives = False
    return ranks

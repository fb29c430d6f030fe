"""The processes of a run, and the few ways in which they talk."""

import atexit
import datetime
import io
import os
import pickle
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from . import randomness, torch_private
from .errors import PipeError
from .tensors import is_sharded

T = TypeVar("T")
_NEVER_SENT = 0x7570
_SMALL = 1024


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Tensor:
            return NotImplemented
        if value.numel() <= 64 and value.layout is torch.strided:  # torch's own way takes a millisecond.
            return _small_tensor, (value.reshape(-1).tolist(), value.dtype, tuple(value.shape))
        return value.detach().to("cpu", copy=True).__reduce_ex__(pickle.DEFAULT_PROTOCOL)


def _small_tensor(values: list[Any], dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu").reshape(shape)


def _pickled(value: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


class Ranks:
    """One process on its own, or all the processes of a launcher.

    Flags and small values go through ``control``, a gloo group on the CPU, so that they never wait for an
    accelerator. Gradients and weights go through ``group``. ``saving`` is for the thread that writes checkpoints.
    """

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size
        self.control: Any = None
        self.group: Any = None
        self.saving: Any = None
        self.device: torch.device | None = None
        self.shared_random: randomness.RandomState = {}

    def gather(self, value: T) -> list[T]:
        """The ``value`` of every rank, in the order of the ranks, with its tensors on the CPU."""
        if self.size == 1:
            return [value]
        if self.control is None:
            raise RuntimeError("The ranks have parted after an error, so they cannot exchange values in this run.")
        # Unlike all_gather_object, this takes one round trip for a small value, and not two.
        message = _pickled(value)
        heads = self._gather_bytes(len(message).to_bytes(8, "little") + message[:_SMALL], 8 + _SMALL)
        lengths = [int.from_bytes(head[:8], "little") for head in heads]
        bodies = [head[8:] for head in heads] if max(lengths) <= _SMALL else self._gather_bytes(message, max(lengths))
        return [pickle.loads(body) for body in bodies]  # Pickle ignores the padding.

    def _gather_bytes(self, message: bytes, size: int) -> list[bytearray]:
        parts = [bytearray(size) for _ in range(self.size)]
        own = torch.frombuffer(bytearray(message.ljust(size, b"\0")), dtype=torch.uint8)
        dist.all_gather([torch.frombuffer(part, dtype=torch.uint8) for part in parts], own, group=self.control)
        return parts

    def first(self, value: T) -> T:
        """The ``value`` of rank 0."""
        return self.gather(value if self.rank == 0 else None)[0]  # type: ignore[return-value]

    def in_background(self) -> "Ranks":
        """The same ranks, for a thread that must not cross the main thread's messages."""
        ranks = Ranks(self.rank, self.size)
        ranks.control = self.saving
        return ranks

    def start_sum(self, values: Tensor) -> Any:
        """Begin to sum a CPU tensor over the ranks, in place. The result has ``wait()``."""
        return dist.all_reduce(values, group=self.control, async_op=True)

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Give every rank the values that rank 0 has. Small tensors travel together."""
        bundles: dict[Any, list[Tensor]] = {}
        for tensor in tensors:
            if not is_sharded(tensor) and not torch.nn.parameter.is_lazy(tensor):
                alone = id(tensor) if tensor.numel() > 2**16 else None
                bundles.setdefault((tensor.device, tensor.dtype, alone), []).append(tensor.data)
        for bundle in bundles.values():
            flat = torch.cat([tensor.reshape(-1) for tensor in bundle])
            dist.broadcast(flat, 0, group=self.control if flat.is_cpu else self.group)
            for tensor, part in zip(bundle, flat.split([tensor.numel() for tensor in bundle]), strict=True):
                tensor.copy_(part.view(tensor.shape))

    @contextmanager
    def in_unison(self) -> Iterator[None]:
        """Inside, all ranks draw the same random numbers: those that one process would draw."""
        if self.size == 1:
            yield
            return
        with randomness.preserved(devices=False):
            randomness.restore(self.shared_random)
            yield
            self.shared_random = randomness.capture(devices=False)

    def abandon(self, error: BaseException) -> str | None:
        """Close our connections, so that no rank waits for this one. Returns what failed first on another rank."""
        global _joined
        if self.control is None:
            return None
        _joined = None
        first, mine = None, f"rank {self.rank} failed with {type(error).__name__}: {error}"
        with suppress(RuntimeError):  # The store is gone if the process that held it is.
            store = torch_private.shared_store(self.control)
            first = store.compare_set(f"torchsteps/failure/{self.control.group_name}", "", mine).decode()
        for group in (self.control, self.group, self.saving):
            # gloo has no call that closes its connections, but does so when a receive times out.
            with suppress(RuntimeError, ValueError):
                nothing = group.recv([torch.empty(1, device="cpu")], (self.rank + 1) % self.size, _NEVER_SENT)
                nothing.wait(datetime.timedelta(milliseconds=1))
            with suppress(RuntimeError, ValueError):
                group.abort()
                dist.destroy_process_group(group)
        self.control = self.group = self.saving = None
        return None if first == mine else first


_joined: tuple[Any, Ranks] | None = None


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
    if _joined is None or _joined[0] is not dist.group.WORLD:
        ranks = Ranks(rank, size)
        ranks.device = local_device()
        if ranks.device:
            torch.cuda.set_device(ranks.device)
        if not dist.is_initialized():
            _start_group(rank, size, ranks.device)
        # Groups of our own can be closed after an error without harm to the user's.
        ranks.control, ranks.group = dist.new_group(backend="gloo"), dist.new_group()
        ranks.saving = dist.new_group(backend="gloo")
        _joined = dist.group.WORLD, ranks
    return _joined[1]

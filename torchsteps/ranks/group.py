"""The processes of a run, and the few ways in which they talk."""

import datetime
import io
import pickle
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ..support import randomness, torch_private
from ..support.errors import PipeError
from ..support.tensors import is_dense, is_sharded, raw_bytes

T = TypeVar("T")
_NEVER_SENT = 0x7570  # the tag of a message
_TOPIC, _SMALL = 32, 1024  # the bytes of a first message for its topic, and for its value
_FEW_BYTES = 2**18  # Up to so many are summed sooner by gathering them.
_LOST = re.compile(r"gloo/transport|Connection (closed|reset)|Broken pipe|pair closure|NCCL")


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Tensor:
            return NotImplemented
        if not is_dense(value):
            return value.detach().to("cpu", copy=True).__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        # torch's own way takes a millisecond, and a metric may hold thousands of tensors.
        dense = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
        return _tensor, (bytes(raw_bytes(dense)), value.dtype, tuple(value.shape))


def _tensor(content: bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    raw_bytes(tensor).raw = content
    return tensor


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
        self.device_has_collectives = True
        self.shared_random: randomness.RandomState = {}
        self._is_in_unison = False

    def gather(self, value: T) -> list[T]:
        """The ``value`` of every rank, in the order of the ranks, with its tensors on the CPU."""
        return [value] if self.size == 1 else self.start_gather(value, sys._getframe(1).f_code.co_name)()

    def first(self, value: T) -> T:
        """The ``value`` of rank 0."""
        if self.size == 1:
            return value
        return self.start_gather(None if self.rank else value, sys._getframe(1).f_code.co_name)()[0]  # type: ignore[return-value]

    def start_gather(self, value: T, topic: str) -> Callable[[], list[T]]:
        """Begin to gather. The result waits for the values, and raises if another rank has given another topic."""
        if self.control is None:
            raise RuntimeError("The ranks have parted after an error, so they cannot exchange values in this run.")
        # All first messages have one size, so that any two match. Unlike all_gather_object's, most need no second.
        message = _pickled(value)
        head = len(message).to_bytes(8, "little") + topic.encode()[:_TOPIC].ljust(_TOPIC) + message[:_SMALL]
        heads, work = self._start_bytes(head, 8 + _TOPIC + _SMALL)

        def finish() -> list[T]:
            work.wait()
            topics = [head[8 : 8 + _TOPIC].decode().strip(" _") for head in heads]
            if len(set(topics)) > 1:
                raise _out_of_step(topics)
            longest = max(int.from_bytes(head[:8], "little") for head in heads)
            bodies = [head[8 + _TOPIC :] for head in heads]
            if longest > _SMALL:
                bodies, rest = self._start_bytes(message, longest)
                rest.wait()
            return [pickle.loads(body) for body in bodies]  # Pickle ignores the padding.

        return finish

    def _start_bytes(self, message: bytes, size: int) -> tuple[list[bytearray], Any]:
        parts = [bytearray(size) for _ in range(self.size)]
        own = torch.frombuffer(bytearray(message.ljust(size, b"\0")), dtype=torch.uint8)
        views = [torch.frombuffer(part, dtype=torch.uint8) for part in parts]
        return parts, self.control.allgather([views], [own])

    def in_background(self) -> "Ranks":
        """The same ranks, for a thread that must not cross the main thread's messages."""
        ranks = Ranks(self.rank, self.size)
        ranks.control = self.saving
        return ranks

    def start_sum(self, values: Tensor) -> Any:
        """Begin to sum a CPU tensor over the ranks, in place. The result has ``wait()``."""
        return self.control.allreduce([values])

    def sum(self, values: Tensor) -> Tensor:
        """The sum of a CPU tensor over the ranks, which may use its memory."""
        if self.size > 2 and values.nbytes * self.size > _FEW_BYTES:
            self.start_sum(values).wait()
            return values
        total, *others = parts = [torch.empty_like(values) for _ in range(self.size)]
        self.control.allgather([parts], [values]).wait()  # It takes half as many hops as gloo's sum.
        for other in others:
            total += other
        return total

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
        if self.size == 1 or self._is_in_unison:
            yield
            return
        with randomness.preserved(devices=False):
            randomness.restore(self.shared_random)
            self._is_in_unison = True
            try:
                yield
            finally:
                self._is_in_unison = False
            self.shared_random = randomness.capture(devices=False)

    def abandon(self, error: BaseException) -> str | None:
        """Close our connections, so that no rank waits for this one. Returns what went wrong first on another rank.

        Only the training thread may call this. ``saving`` stays open for a checkpoint that is being written.
        """
        control, group = self.control, self.group
        self.control = self.group = None
        if control is None:
            return None
        key = f"torchsteps/failure/{control.group_name}"
        lost = _is_lost_connection(error)
        mine = f"rank {self.rank} failed with {type(error).__name__}: {error}"
        first = ""  # the failure that was reported first
        store = None
        with suppress(RuntimeError):  # The store is gone if the process that held it is.
            store = torch_private.shared_store()
            store.set(f"{key}/{self.rank}", "alive")
            first = store.compare_set(key, "", "" if lost else mine).decode()
        for connections in (control, group):
            self._close(connections)
        if lost and not first:
            return f"{self._missing(store, key)} has died or was killed"
        return None if first in ("", mine) else first

    def _missing(self, store: Any, key: str) -> str:
        """Who has not reported by now. Those that live notice the closed connections, and do."""
        missing = self._others()
        deadline = time.monotonic() + 1
        with suppress(RuntimeError):
            while len(missing) > 1 and store is not None and time.monotonic() < deadline:
                time.sleep(0.02)
                missing = [rank for rank in missing if not store.check([f"{key}/{rank}"])]
        return f"rank {' or '.join(map(str, missing))}" if missing else "another rank"

    def abandon_saving(self) -> None:
        saving, self.saving = self.saving, None
        self._close(saving)

    def _close(self, group: Any) -> None:
        """gloo has no call that closes its connections, but closes them all when a receive times out.

        A receive from a rank that has gone fails at once and closes nothing, so every rank is tried.
        """
        if group is None:
            return
        for peer in self._others():
            with suppress(RuntimeError, ValueError):
                group.recv([torch.empty(1, device="cpu")], peer, _NEVER_SENT).wait(datetime.timedelta(milliseconds=1))
        with suppress(RuntimeError, ValueError):
            group.abort()
            dist.destroy_process_group(group)

    def _others(self) -> list[int]:
        return [rank for rank in range(self.size) if rank != self.rank]


def _is_lost_connection(error: BaseException | None) -> bool:
    while error is not None and not (isinstance(error, RuntimeError) and _LOST.search(str(error))):
        error = error.__cause__
    return error is not None


def _out_of_step(topics: list[str]) -> PipeError:
    places = "; ".join(f"rank {topics.index(topic)} is in {topic}" for topic in dict.fromkeys(topics))
    return PipeError(
        f"The ranks are out of step: {places}. Every rank must call run(), context.gather and the step of your own "
        "optimizers at the same points, so none of those may depend on the rank or on its batch. To run a pipe on one "
        "rank only, pass alone=True."
    )

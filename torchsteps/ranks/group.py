"""The processes of a run, and the few ways in which they talk."""

import collections
import datetime
import functools
import io
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ..support import randomness
from ..support.errors import PipeError
from ..support.tensors import is_dense, raw_bytes
from . import sockets

T = TypeVar("T")
Members = tuple[int, ...]  # of a group of ranks, by their numbers among all processes, in ascending order
_TOPIC, _SMALL = 32, 1024  # the bytes of a first message for its topic, and for its value
_FEW_BYTES = 2**18  # Up to so many are summed sooner by gathering them.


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


_latest: collections.deque[Any] = collections.deque(maxlen=8)


def _held(work: Any) -> Any:
    """If gloo's thread were the last to let go of a message, it would enter Python to free it. A loader's worker that
    is forked at that moment can hang, before Python 3.11.10."""
    _latest.append(work)
    return work


class Ranks:
    """One process on its own, all the processes of a launcher, or some of them.

    Flags and small values go through ``control``, a gloo group on the CPU, so that they never wait for an
    accelerator. Gradients and weights go through ``group``. ``saving`` is for the thread that writes checkpoints.

    Attributes:
        rank: The place of this process among them.
        members: Their numbers among all processes.
        sockets: Those by which ``control`` reaches the others.
    """

    def __init__(self, rank: int = 0, size: int = 1, members: Members | None = None) -> None:
        self.rank, self.size = rank, size
        self.members = members or tuple(range(size))
        self.control: Any = None
        self.group: Any = None
        self.saving: Any = None
        self.sockets: set[sockets.Socket] = set()
        self.timeout: datetime.timedelta | None = None
        self.device: torch.device | None = None
        self.device_has_collectives = True
        self.shared_random: randomness.RandomState = {}
        self._is_in_unison = False
        self._subgroups: dict[Members, Ranks | None] = {}  # None for those that this process is not in

    def connect(self, members: Members | None = None) -> tuple[Any, Any, set[sockets.Socket]]:
        """A new ``control`` and ``group``, and the sockets of the first. Only our own groups can be closed."""
        with sockets.noting() as of_control:
            control = dist.new_group(members, self.timeout, "gloo")
        with sockets.noting():
            group = dist.new_group(members, self.timeout)
        return control, group, of_control

    def subgroups(self, wanted: Iterable[Members]) -> dict[Members, "Ranks"]:
        """Those of them that this process is in. All processes call this, with the same groups."""
        found = {}
        for members in sorted(wanted):
            if len(members) == self.size:
                found[members] = self
                continue
            if members not in self._subgroups:
                self._subgroups[members] = self._new_subgroup(members)
            if (ranks := self._subgroups[members]) is not None:
                found[members] = ranks
        return found

    def _new_subgroup(self, members: Members) -> "Ranks | None":
        control, group, _ = self.connect(members) if len(members) > 1 else (None, None, None)
        if self.rank not in members:
            return None
        ranks = Ranks(members.index(self.rank), len(members), members)
        ranks.control, ranks.group = control, group
        return ranks

    def split(self, partition: Iterable[Members]) -> "Ranks":
        """The one of those groups that this process is in."""
        [own] = self.subgroups(partition).values()
        return own

    def with_subgroups(self) -> list["Ranks"]:
        return [self, *filter(None, self._subgroups.values())]

    def gather(self, value: T) -> list[T]:
        """The ``value`` of every rank, in the order of the ranks, with its tensors on the CPU."""
        return [value] if self.size == 1 else self.start_gather(value, sys._getframe(1).f_code.co_name)()

    def first(self, value: T) -> T:
        """The ``value`` of the first rank."""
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
        return parts, _held(self.control.allgather([views], [own]))

    def in_background(self) -> "Ranks":
        """The same ranks, for a thread that must not cross the main thread's messages."""
        ranks = Ranks(self.rank, self.size)
        ranks.control = self.saving
        return ranks

    def start_sum(self, values: Tensor) -> Callable[[], Tensor]:
        """Begin to sum a CPU tensor over the ranks. The result waits for the sum, which may use its memory."""
        if self.size > 2 and values.nbytes * self.size > _FEW_BYTES:
            parts = [values]
            work = _held(self.control.allreduce(parts))
        else:  # This takes half as many hops.
            parts = [torch.empty_like(values) for _ in range(self.size)]
            work = _held(self.control.allgather([parts], [values]))

        def finish() -> Tensor:
            work.wait()
            return functools.reduce(Tensor.add_, parts)

        return finish

    def broadcast(self, tensors: Iterable[Tensor], source: int = 0) -> None:
        """Give every rank the values that one has. Small tensors travel together."""
        if self.size == 1:
            return
        bundles: dict[Any, list[Tensor]] = {}
        for tensor in tensors:
            alone = id(tensor) if tensor.numel() > 2**16 else None
            bundles.setdefault((tensor.device, tensor.dtype, alone), []).append(tensor.data)
        for bundle in bundles.values():
            flat = torch.cat([tensor.reshape(-1) for tensor in bundle])
            dist.broadcast(flat, self.members[source], group=self.group_for(flat))
            for tensor, part in zip(bundle, flat.split([tensor.numel() for tensor in bundle]), strict=True):
                tensor.copy_(part.view(tensor.shape))

    def group_for(self, tensor: Tensor) -> Any:
        return self.control if tensor.is_cpu else self.group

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


def _out_of_step(topics: list[str]) -> PipeError:
    places = "; ".join(f"rank {topics.index(topic)} is in {topic}" for topic in dict.fromkeys(topics))
    return PipeError(
        f"The ranks are out of step: {places}. Every rank must call run(), context.gather and the step of your own "
        "optimizers at the same points, so none of those may depend on the rank or on its batch. To run a pipe on one "
        "rank only, pass alone=True."
    )

"""Shuffling a stream through a buffer, so that a resume reads little again."""

import collections
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info

from ..support import randomness, torch_private
from ..support.argument_checks import check_count, check_takes
from ..support.errors import PipeError
from . import inspection
from .batches import draw_seed
from .stream_places import SlowToSeek, StreamPlace

_BLOCKS = 4  # in the buffer


class Shuffled(IterableDataset[Any]):
    """An iterable dataset with the samples of a stream, shuffled through a buffer, anew in each pass.

    The order follows from torch's global generator, as that of a shuffled ``DataLoader`` does. With workers, each
    sample comes once: a stream that does not split itself among them is split here. If the stream is a sequence or
    has a ``state_dict``, as one of Hugging Face's has, a resume reads a buffer or two again. If not, it reads all.

    Args:
        stream: An iterable of samples, or a function that returns one.
        buffer: How many samples are held in each worker, and so how far one can move.

    >>> ts.seed(0)
    >>> samples = list(ts.Shuffled(range(100), buffer=20))
    >>> samples != list(range(100)), sorted(samples) == list(range(100))
    (True, True)
    """

    def __init__(self, stream: Iterable[Any] | Callable[[], Iterable[Any]], buffer: int = 10_000) -> None:
        self.buffer = check_count("buffer", buffer)
        if inspection.reads_once(stream):
            raise PipeError(
                f"A {type(stream).__name__} can be read only once, and Shuffled reads its stream in each pass. Hand it "
                "the function that makes the stream: `make_samples`, not `make_samples()`."
            )
        if callable(stream) and inspection.is_factory(stream):
            check_takes("A function that makes the stream", stream)
        elif not _has_samples(stream):
            raise PipeError(
                f"Shuffled takes an iterable of samples, or a function that returns one, not a {type(stream).__name__}."
            )
        self._stream: Any = stream
        self._is_set_up_by_worker = False
        self._passes = 0  # in this worker

    @property
    def stream(self) -> Any:
        """What was given. A ``worker_init_fn`` that asks for it is taken to split it among the workers."""
        self._is_set_up_by_worker |= get_worker_info() is not None
        return self._stream

    def set_epoch(self, epoch: int) -> None:
        """Tell the stream, if it wants to know. The shuffle does not need it."""
        if callable(getattr(self._stream, "set_epoch", None)):
            self._stream.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self._stream)

    def __iter__(self) -> Iterator[Any]:
        own = alike = draw_seed(None)
        if info := get_worker_info():
            self._passes += 1
            alike = randomness.derive(info.seed - info.id, self._passes)
        return _ShuffledPass(self._stream, self.buffer, own, alike, self._is_set_up_by_worker)

    def __repr__(self) -> str:
        return f"Shuffled({getattr(self._stream, '__name__', type(self._stream).__name__)}, buffer={self.buffer})"


def _has_samples(stream: Any) -> bool:
    if isinstance(stream, (str, bytes, Mapping)) or getattr(stream, "ndim", None) == 0:
        return False
    return isinstance(stream, Iterable) or _has_indices(stream)


def _has_indices(stream: Any) -> bool:
    return isinstance(stream, (list, tuple, range, Tensor)) or inspection.is_map_style(stream)


class _WorkerInfoSpy:
    """Stands in for the worker's info, and notes whether a stream looks at which worker it is in."""

    def __init__(self, info: Any) -> None:
        self._info, self.has_looked = info, False

    def __getattr__(self, name: str) -> Any:
        self.has_looked |= name == "id"
        return getattr(self._info, name)


class _ShuffledPass(SlowToSeek):
    """The stream is read in blocks, and each sample is put off by a random number of them.

    So the samples that are held follow from the few latest blocks, and from nothing before.

    Args:
        own: The seed of this worker.
        alike: One that all workers have. Those that take turns at one stream must all see the same.
    """

    def __init__(self, stream: Any, buffer: int, own: int, alike: int, splits_itself: bool) -> None:
        self._stream, self._own, self._alike = stream, own, alike
        self._blocks = min(_BLOCKS, buffer)
        self._size = buffer // self._blocks
        info = get_worker_info()
        self._worker, self._workers = (info.id, info.num_workers) if info and not splits_itself else (0, 1)
        self._place: StreamPlace | None = None
        self._samples: Iterator[Any] | None = None
        self._number = 0  # of the next block
        self._starts = collections.deque[Any](maxlen=self._blocks)  # the stream's place before each of the latest
        self._later: dict[int, list[Any]] = {}  # by the block after which they are given
        self._now: list[Any] = []
        self._given = 0  # of those
        self._has_ended = False
        self._to_load: Mapping[str, Any] | None = None

    @property
    def is_slow_to_seek(self) -> bool:  # type: ignore[override]
        return not _has_indices(self._stream) and not (self._starts and self._starts[-1]) and self._number > 1

    def __iter__(self) -> "_ShuffledPass":
        return self

    def __next__(self) -> Any:
        if self._to_load is not None:
            self._seek(self._to_load)
        while not self._now:
            if self._has_ended:
                raise StopIteration
            self._next_round(self._blocks if not self._number else 1)
        self._given += 1
        return self._now.pop()

    def _next_round(self, blocks: int) -> None:
        for _ in range(blocks):
            if not self._has_ended:
                self._read_block()
        first = self._number - 1 if self._number > self._blocks else 0
        due = [x for x in sorted(self._later) if x >= first and (x < self._number or self._has_ended)]
        self._now = [sample for number in due for sample in self._later[number]]
        self._later = {
            number: samples for number, samples in self._later.items() if number > max(due, default=first - 1)
        }
        random.Random(randomness.derive(self._own, "round", self._number)).shuffle(self._now)
        self._given = 0

    def _read_block(self, keeps: bool = True) -> None:
        number = self._number
        is_alike = self._workers > 1 or not number
        with randomness.seeded(randomness.derive(self._alike if is_alike else self._own, number)):
            if self._samples is None:
                self._starts.append(self._loaded_start if number else {})
                self._samples = self._open(self._starts[-1])
            else:
                self._starts.append({} if self._place is None else self._place.read())
            block = list(itertools.islice(self._samples, self._size * self._stride))
        self._has_ended = len(block) < self._size * self._stride
        self._number += 1
        chance = random.Random(randomness.derive(self._own, "block", number))
        own = block[self._worker if self._stride > 1 else 0 :: self._stride] if keeps else []
        for sample, delay in zip(own, chance.choices(range(self._blocks), k=len(own)), strict=True):
            self._later.setdefault(number + delay, []).append(sample)

    @property
    def _stride(self) -> int:
        return 1 if _has_indices(self._stream) else self._workers

    def _open(self, start: dict[str, Any]) -> Iterator[Any]:
        stream = self._stream
        if _has_indices(stream):
            first = self._worker + self._number * self._size * self._workers
            return map(stream.__getitem__, range(first, len(stream), self._workers))
        spy = _WorkerInfoSpy(get_worker_info())
        with torch_private.as_worker_info(spy if self._workers > 1 else get_worker_info()):
            self._place = StreamPlace(stream() if inspection.is_factory(stream) else stream)
            samples = self._place.open_at(start)
            first_sample = list(itertools.islice(samples, 1))
        if spy.has_looked:
            self._worker, self._workers = 0, 1
        return itertools.chain(first_sample, samples)

    def state_dict(self) -> dict[str, Any]:
        if self._to_load is not None:
            return dict(self._to_load)
        return {
            "seeds": (self._own, self._alike),
            "workers": (self._worker, self._workers),
            "blocks": self._number,
            "start": self._starts[0] if self._starts else {},
            "given": self._given,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._to_load = state

    def _seek(self, state: Mapping[str, Any]) -> None:
        self._to_load = None
        self._own, self._alike = state["seeds"]
        oldest = max(0, state["blocks"] - self._blocks)
        if oldest and (state["start"] or _has_indices(self._stream)):
            self._number, self._loaded_start = oldest, state["start"]
            self._worker, self._workers = state["workers"]
        while self._number < oldest and not self._has_ended:
            self._read_block(keeps=False)
        if state["blocks"]:
            self._next_round(state["blocks"] - oldest)
            self._given = state["given"]
            del self._now[max(0, len(self._now) - self._given) :]

"""Streams that are told their place: by a ``state_dict`` of their own, or in each of their workers."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from ...integrations import hf_datasets, torchdata_loaders
from ...ranks.group import Ranks
from ...support import randomness, read_ahead, torch_private
from .. import components, inspection
from ..cursor_state import Place
from ..loaders.loader_pass import LoaderPass
from ..reading import Way
from ..stream_places import has_state
from .fed_by_threads import DrawsAhead
from .source import REREAD_DIFFERS, Source


class _Told(NamedTuple):
    """An attribute that loading a place has set. The sampler may look at it only when it is next read."""

    sampler: Any
    name: str
    before: Any
    value: Any


class Stateful(Source):
    """The data, or the dataset of a loader with no workers, has a ``state_dict``, which is taken at its word."""

    _raw: Any = None
    _told: Sequence[_Told] = ()
    _draws_ahead: DrawsAhead | None = None
    _has_ended = _has_loaded = False

    @property
    def _keeper(self) -> Any:
        return inspection.position_keeper(self.iterable, reread=False)

    @property
    def _is_behind_its_threads(self) -> bool:
        """Then the cycle must be read again."""
        return self._draws_ahead is not None and not (self._draws_ahead.is_ruled_out or self._has_loaded)

    def open(self, place: Place, way: Way) -> Iterator[Any]:
        done = self.reading.done
        self._start: Place = {}
        self._has_loaded = bool(done) and "position" in place
        key = "position" if self._has_loaded else "start"
        with self.seeded(-1):
            self._raw = self._open_at(place[key]) if done and key in place else iter(self.iterable)
        if self.reading.is_saved or self.reading.split.is_ours or done:
            self._draws_ahead = DrawsAhead(self.taps, self._raw)
        if self._is_behind_its_threads:  # The state may count the cycles.
            self._start = {"start": copy.deepcopy(self._keeper.state_dict())}
        self._has_ended = self._has_loaded and place.get("has_ended", False)
        batches = iter(()) if self._has_ended else self._batches(done if self._has_loaded else 0)
        if not self._has_loaded:
            self.reading.read_again(batches, done)
        if done:
            read_ahead.settle()
        return batches

    def _open_at(self, position: Any) -> Iterator[Any]:
        if torchdata_loaders.is_of_nodes(self.iterable):
            return torchdata_loaders.open_nodes_at(self.iterable, position)
        samplers = [(x, dict(vars(x))) for _, x in components.samplers_of(self.iterable) if has_state(x)]
        self._keeper.load_state_dict(position)
        batches = iter(self.iterable)
        self._told = [
            _Told(sampler, name, before.get(name), value)
            for sampler, before in samplers
            for name, value in vars(sampler).items()
            if before.get(name) is not value
        ]
        return batches  # type: ignore[no-any-return]

    @contextmanager
    def while_generators_come_back(self) -> Iterator[None]:
        yield
        for told in self._told:
            vars(told.sampler)[told.name] = told.value

    def _batches(self, start: int) -> Iterator[Any]:
        self._told = ()
        batches = self.numbered(self._raw, start)
        yield from batches if self._draws_ahead is None else self._draws_ahead.watch(batches)
        self._has_ended = True

    def place(self, turns: int) -> Place:
        if self._draws_ahead is not None and self._is_behind_its_threads and not self._has_ended:
            self.reading.note_time_to_read_again(self._draws_ahead.seconds * turns)
            return self._start
        fetcher = torch_private.fetcher_in_process(self._raw)  # A short batch has seen the end, and the state is new.
        return {"position": self._keeper.state_dict(), "has_ended": self._has_ended or bool(fetcher and fetcher.ended)}

    def close(self, abandons: bool = False) -> None:
        for told in self._told:  # No batch was read, and the next cycle must not begin at that place.
            vars(told.sampler)[told.name] = told.before
        stream = inspection.stream_in(self.iterable)
        if self._has_loaded and hf_datasets.is_stream(stream):
            hf_datasets.forget_place(stream)


@contextmanager
def streams_kept(data: Any) -> Iterator[None]:
    """A stream that keeps its own place would otherwise go on from where a look at it has ended."""
    streams: list[Any] = [part for _, part in components.parts_of(data) if isinstance(part, IterableDataset)]
    # One of Hugging Face starts anew by itself, unless it is given a state.
    states = [(x, copy.deepcopy(x.state_dict())) for x in streams if has_state(x) and not hf_datasets.is_stream(x)]
    try:
        yield
    finally:
        for stream, state in states:
            stream.load_state_dict(state)


def counts_cycles(data: Any, reread: Any) -> Any:
    """What has a state that also matters between cycles, or None. A loader would only learn that it is at its end."""
    keeper = inspection.position_keeper(data, reread)
    return None if isinstance(keeper, DataLoader) or hf_datasets.is_stream(keeper) else keeper


def load_between_cycles(keeper: Any, position: Any) -> None:
    if torchdata_loaders.is_of_nodes(keeper):
        with randomness.preserved():
            torchdata_loaders.open_nodes_at(keeper, position)  # Its next pass follows that one.
    else:
        keeper.load_state_dict(position)


class InWorkers(Source):
    """A loader of a stream, with workers. Each sends its place home, and proves on a resume that it is back there."""

    _pass: LoaderPass | None = None

    def open(self, place: Place, way: Way) -> Iterator[Any] | None:
        loader, reading = self.iterable, self.reading
        self._pass = batches = LoaderPass(loader, reading, Ranks())
        with self.seeded(-1):
            if way is Way.JUMP:
                is_there = "loader" in place and (place["has_ended"] or place["loader"]["handed"] == reading.done)
                return batches if is_there and batches.resume(place["loader"]) else None
            batches.open(has_run=reading.cycle > 0 and loader in reading.rewinder.loaders)
        if reading.done and not reading.options.is_endless:
            reading.read_again(batches, reading.done)
            saved = place.get("loader")
            if saved and saved["handed"] == reading.done and not batches.has_read_as(saved):
                reading.warn_inexact(REREAD_DIFFERS.format(reading.done))
        return batches

    def place(self, turns: int) -> Place:
        assert self._pass is not None
        batches, place = self._pass, self._pass.place()
        ways = [Way.JUMP.value] if batches.can_go_back(0) else []
        if not ways:
            self.reading.note_time_to_read_again(batches.seconds)
        return {"ways": ways, "count": batches.handed, "loader": place, "has_ended": batches.has_ended}

    @property
    def seconds(self) -> float:  # type: ignore[override]
        return 0.0 if self._pass is None else self._pass.seconds

    def close(self, abandons: bool = False) -> None:
        if self._pass is not None:
            self._pass.close(abandons)

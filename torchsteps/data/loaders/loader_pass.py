"""One pass over a ``DataLoader`` that draws the random numbers of the plain one, and can begin at any batch."""

import collections
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from ...ranks.group import Ranks
from ...state import walk
from ...support import randomness, torch_private
from .. import inspection
from ..batches import draw_seed
from ..draws import Draws
from ..ranks import padding
from ..ranks.dealing import dealt, own_count
from ..reading import Reading, Seeds
from . import carrier, worker_state
from .carrier import Carrier, Load, Resume, WorkerPlace
from .crews import Workers
from .keys import SamplerKeys
from .worker_state import WorkerState

MOST_STEPS_BACK = 64  # batches; a wrapper may be ahead of the step by so many
_passes = itertools.count()


class _Progress(NamedTuple):
    turn: int  # the worker whose batch comes next
    workers: tuple[WorkerPlace, ...]


class LoaderPass:
    """Each batch brings its worker's state home, so reading ahead never moves the place that is saved.

    Args:
        share: The ranks among which the keys are dealt.
        seeds: Those of ``seed_batches``.
        begun: A pass of torch's own that the script has begun, and that this one goes on with.
        witness: It does the loading, if there are no workers.

    Attributes:
        handed: The batches that have been handed out, also before a resume.
        seconds: How long the busiest worker has worked in this process.
    """

    def __init__(
        self,
        loader: DataLoader[Any],
        reading: Reading,
        share: Ranks,
        seeds: Seeds | None = None,
        begun: Any = None,
        witness: Carrier | None = None,
    ) -> None:
        self._crew = reading.rewinder.crews.of(loader)
        if self._crew.reader is not None:  # The wrapper has left that pass, and kept its iterator.
            self._crew.reader.close()
        self._loader = padding.in_order(loader) if reading.is_in_order else loader
        self._reading, self._share, self._seeds = reading, share, seeds
        self._witness = witness
        self._count = loader.num_workers
        self._lap = inspection.length_of_lap(self._loader) if share.size > 1 else None
        self._lasts = inspection.has_persistent_workers(loader)
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        self._trusts = self._is_stream and reading.options.trusts_streams
        self._handover = None if begun is None else torch_private.end_pass(begun, worker_state.whole_state)
        if self._handover is not None:
            walk.drop_running_workers(loader)  # Ours take their place.
            self._crew.workers, self._crew.base_seed = None, self._handover.base_seed
            self._crew.states = worker_state.beyond([loader.dataset, loader.collate_fn], self._handover.answers)
        elif self._lasts and (self._is_stream or reading.share.size == 1):
            # Ranks that share the batches start new ones, or those with seeds of their own would seem to have others.
            self._crew.take_over_from(loader)
        self.carries = self._must_carry()
        self._workers: Workers | None = None
        self._number = next(_passes)
        self._first = self.handed = 0
        self._starts_workers = self._crew.base_seed is None
        self._keys: SamplerKeys | None = None
        self._answers: Iterator[Any] = iter(())
        self._is_closed = self._is_only_way = self._has_failed = self.has_ended = False
        self._answered, self._most_loads = 0, math.inf
        self._seconds = [0.0] * self._count
        self._history = collections.deque[_Progress](maxlen=MOST_STEPS_BACK + 1)

    def _must_carry(self) -> bool:
        """Ranks may begin a wrapper's cycle twice, and persistent workers must then be put back too."""
        loader, reading = self._loader, self._reading
        if not self._count or not inspection.is_in_order(loader) or inspection.loads_without_chance(loader):
            return False
        is_wrapped_on_ranks = reading.ranks.size > 1 and not inspection.has_numbered_batches(reading.rewinder.iterable)
        return bool(reading.is_saved or self._crew.states or self._is_stream or (self._lasts and is_wrapped_on_ranks))

    @property
    def seconds(self) -> float:
        return max(self._seconds, default=0.0)

    @property
    def prefetched(self) -> list[Any]:
        """The batches of the script's own pass, which come before these."""
        return [] if self._handover is None else self._handover.batches

    @property
    def is_used_up(self) -> bool:
        """Whether it is known to have no further batch."""
        keys = inspection.length_of(inspection.index_sampler(self._loader))
        return keys is not None and self.handed >= own_count(keys, self._share, inspection.drops_last(self._loader))

    @property
    def has_workers(self) -> bool:
        return self._count > 0

    @property
    def may_draw_keys(self) -> bool:
        return self._keys is not None and self._keys.may_draw

    @property
    def _ahead(self) -> int:
        return self._count * (self._loader.prefetch_factor or 0)

    def open(self, first: int = 0, has_run: bool = False) -> None:
        """Begin with the loader's batch number ``first``, and with the workers as they are.

        Args:
            has_run: Whether the unbroken run has started the persistent workers in an earlier pass.
        """
        self._first, self._is_only_way = first, True
        self._starts_workers &= not (self._lasts and has_run)
        self._go_to(self._progress_between_passes(), {})

    def first_batch(self) -> Any:
        """In place of the pass. Nothing is prefetched, but for a stream, whose first worker may have no batch."""
        self._most_loads = math.inf if self._is_stream else 1
        self.open()
        batch = next(self)
        self.close(abandons=True)
        return batch

    def resume(self, place: Mapping[str, Any], is_only_way: bool = False) -> bool:
        """Returns whether the workers have got to their places. If this is the only way, a miss is only warned of."""
        self._is_only_way = is_only_way
        crew, workers = self._crew, tuple(map(WorkerPlace.of, place["workers"]))
        if self._is_stream and len(workers) != self._count:
            return False
        self._first, self.handed, self._starts_workers = place["first"], place["handed"], place["starts_workers"]
        self.carries |= bool(workers and self._count)
        crew.workers, crew.base_seed, crew.birth = None, place["base_seed"], place["birth"]
        has_as_many = len(workers) == self._count
        progress = _Progress(place["turn"], workers) if has_as_many else self._progress_between_passes()
        return self._go_to(progress, place["keys"])

    def _progress_between_passes(self) -> _Progress:
        states = self._crew.states if len(self._crew.states) == self._count else [WorkerState()] * self._count
        turn = self._handover.turn if self._handover and self.carries else 0
        return _Progress(turn, tuple(WorkerPlace(state, state) for state in states if self.carries))

    def _go_to(self, progress: _Progress, place_of_keys: Mapping[str, Any]) -> bool:
        crew, start = self._crew, self._key_after(self.handed)
        sampler = self._begin_as_torch_does()
        self._now = progress
        self._history.append(progress)
        self._states = [worker.after for worker in progress.workers]
        crew.reader, crew.states = self, self._states
        needs_states = crew.workers is None and any(crew.states)
        is_resumed = needs_states or start > 0
        workers = self._workers = crew.workers or self._start_workers(at_once=is_resumed)
        if not self._is_stream:
            self._begin_keys(sampler, start, place_of_keys, draws_ahead=is_resumed or bool(place_of_keys))
        if needs_states and not self._hand_out_states(workers):
            return False
        fillers = [None] * progress.turn  # torch gives its first order to the first worker.
        answers = workers.answers(itertools.chain(fillers, self._up_to_the_last(self._loads(start))))
        self._answers = filter(None, answers)
        return True

    def _key_after(self, batches: int) -> int:
        """The number of the first key of the round that follows so many batches of this rank's."""
        if not self._lap:
            return self._first + batches * self._share.size
        laps, rounds = divmod(batches, self._own_in_lap or 1)
        return laps * self._lap + rounds * self._share.size

    @property
    def _own_in_lap(self) -> int:
        return own_count(self._lap or 0, self._share, inspection.drops_last(self._loader))

    def _hand_out_states(self, workers: Workers) -> bool:
        load = Load(self._stream_key if self._keys is None else self._keys.any_key, None, self._number)
        have_arrived = all(list(workers.answers(Resume(worker, load) for worker in self._now.workers)))
        if self._is_only_way and not have_arrived:
            self._reading.warn_inexact(
                "its workers remember something that cannot be saved, and have not come back to their places. "
                "Keep what the dataset remembers in numbers and short lists."
            )
        return have_arrived or self._is_only_way

    def _begin_as_torch_does(self) -> Iterator[Any]:
        """Returns the sampler's iterator. A loader that starts workers asks for that twice."""
        loader, crew = self._loader, self._crew
        sampler = inspection.index_sampler(loader)
        with self._share.in_unison():
            iterator = iter(sampler) if self._handover is None else self._handover.keys
            if self._starts_workers:
                crew.base_seed = draw_seed(loader.generator)
                iterator = iter(sampler) if self._count else iterator
        if crew.base_seed is None or (self._starts_workers and (self._seeds or self._share.size > 1)):
            drawn = self._reading.seed if crew.base_seed is None else crew.base_seed
            own = randomness.derive(drawn, self._share.rank)
            crew.base_seed = draw_seed(torch.Generator().manual_seed(own))
        if self._lasts and self.carries and crew.birth is None:
            crew.birth = self._reading.rewinder.data_now()
        return iterator  # type: ignore[no-any-return]

    def _start_workers(self, at_once: bool) -> Workers:
        """``at_once``: before the sampler goes on, and from the data as the run's first workers found it."""
        crew = self._crew
        assert crew.base_seed is not None
        dataset = self._carrier = self._witness or Carrier(self._loader, crew.base_seed, self.carries, self._trusts)
        workers = Workers(self._loader, dataset, lasts=self._lasts or at_once)
        if self._count and at_once:
            with self._reading.rewinder.data_as(None if self._starts_workers else crew.birth):
                workers.answers(())
        if self._lasts:
            crew.workers = workers
            self._reading.rewinder.crews.keep_alive(crew, workers)
        return workers

    def _begin_keys(self, sampler: Iterator[Any], start: int, place: Mapping[str, Any], draws_ahead: bool) -> None:
        rewinder, size = self._reading.rewinder, self._share.size
        draws = None
        if self._reading.is_saved or "marks" in place:
            draws = Draws(rewinder.generators(), place.get("marks"), place.get("is_complete", True))
        kept = self._key_after(self._ahead + MOST_STEPS_BACK + 2) - self._first + size
        self._keys = SamplerKeys(self._loader, sampler, self._share, draws, rewinder, kept)
        if draws_ahead and not self._keys.seek(start, place.get("drawn", start + self._ahead * size), place):
            self._reading.warn_inexact(
                "its sampler was read again to find the place, and what it gives is not the batch that the run had. If "
                "it has a random generator, seed that and keep it in an attribute."
            )

    @property
    def _stream_key(self) -> Any:
        return None if self._loader.batch_size is None else [None] * self._loader.batch_size

    def _loads(self, start: int) -> Iterator[Load]:
        if self._keys is None:
            load = Load(self._stream_key, None, self._number)
            while not all(worker.is_done for worker in self._now.workers):
                yield load
            return
        is_watched = self._share.size > 1 and self._reading.rewinder.reads_on is None
        for number, key in self._own_keys(enumerate(self._keys, start), start):
            yield Load(key, None if self._seeds is None else self._seeds(number), self._number, is_watched)
            is_watched = False

    def _own_keys(self, keys: Iterator[Any], start: int) -> Iterator[Any]:
        """Each lap of an endless sampler is dealt as a pass of its own would be."""
        drop_last = inspection.drops_last(self._loader)
        if not self._lap:
            yield from dealt(keys, self._share, drop_last)
            return
        left = self._lap - start % self._lap
        while self._own_in_lap and (first := list(itertools.islice(keys, 1))):
            yield from dealt(itertools.chain(first, itertools.islice(keys, left - 1)), self._share, drop_last)
            left = self._lap

    def _up_to_the_last(self, loads: Iterator[Load]) -> Iterator[Load]:
        for number in itertools.count():
            if number >= self._most_loads or (load := next(loads, None)) is None:
                return
            yield load

    def state_in_process(self) -> WorkerState:
        """With no workers: what a worker would have sent home by now."""
        return self._carrier.state_in_process()

    def put_in_process(self, state: WorkerState) -> None:
        assert self._keys is not None
        load = Load(self._keys.any_key, None, self._number)
        self._carrier.put_in_process(state, load, self._reading.rewinder.own_datasets)

    def look_ahead(self) -> None:
        """With no workers, draw the next batch's key now, so that only its loading is left."""
        if self._keys is not None:
            self._keys.look_ahead()

    def __iter__(self) -> "LoaderPass":
        return self

    def __next__(self) -> Any:
        if self._has_failed:  # A wrapper may catch the error of a batch, and go on with the next.
            self._hand_out(self._take([None], {}, 0.0, False))
        self._has_failed = True
        for answer in self._answers:
            if batches := self._take(*answer):
                return self._hand_out(batches)
        self._has_failed = False
        self.has_ended |= not self._is_closed
        self._let_go()
        raise StopIteration

    def _hand_out(self, batches: list[Any]) -> Any:
        self._has_failed = False
        self.handed += 1
        self._history.append(self._now)
        return batches.pop()

    def _take(self, batches: list[Any], changes: Any, seconds: float, has_changed_dataset: bool) -> list[Any]:
        self._reading.rewinder.is_changed_by_loading |= has_changed_dataset
        self._answered += 1
        if self.carries:
            turn, workers = self._now
            worker = workers[turn]
            if not worker.is_done:
                after = self._states[turn] = worker.after.changed(changes)
                worker = WorkerPlace(worker.after, after, worker.batches + len(batches), is_done=not batches)
                self._seconds[turn] += seconds
            self._now = _Progress((turn + 1) % self._count, (*workers[:turn], worker, *workers[turn + 1 :]))
        return batches

    def close(self, abandons: bool = False) -> None:
        """``abandons``: with no word to the workers, which may be dead."""
        self._is_closed = True
        if self._crew.reader is self and (abandons or not self._take_rest()):
            self._crew.workers = None
        self._let_go()

    def _take_rest(self) -> bool:
        """Persistent workers load all that they have been asked for, and go on from there. False if one fails."""
        if not (self._lasts and self.carries and self._crew.workers):
            return True
        self._most_loads = self._answered + self._ahead
        try:
            for answer in self._answers:
                self._take(*answer)
        except Exception:  # The plain loop would never have seen it.
            return False
        return True

    def _let_go(self) -> None:
        self._is_closed = True
        self._answers = iter(())
        if self._workers is not None and self._crew.reader is self:
            self._workers.orders = iter(())
        if self._workers is not None and not self._lasts:
            self._workers.dismiss()
        self._workers = None
        if self._crew.reader is self:
            self._crew.reader = None

    def can_go_back(self, batches: int) -> bool:
        """Whether a resume can get to the place before so many of the latest batches, and load none before them."""
        if batches >= len(self._history):
            return False
        if not self._is_stream:
            has_no_state = not self._count or inspection.loads_without_chance(self._loader)
            return self.carries or has_no_state or self._seeds is not None
        under_way = [x.after for x in self._history[-1 - batches].workers if x.batches and not x.is_done]
        enough = {carrier.PLACE} if self._reading.options.reread is False else {carrier.PLACE, carrier.MEMORY}
        is_told = self._reading.options.is_endless or not any(map(enough.isdisjoint, under_way))
        return self.carries and self._reading.options.reread is not True and is_told

    def place(self, back: int = 0) -> dict[str, Any]:
        """As it was before so many of the latest batches."""
        progress, handed = self._history[-1 - back], self.handed - back
        return {
            "first": self._first,
            "handed": handed,
            "starts_workers": self._starts_workers,
            "base_seed": self._crew.base_seed,
            "birth": self._crew.birth,
            "turn": progress.turn,
            "workers": list(progress.workers),
            "keys": {} if self._keys is None else self._keys.place(self._key_after(handed)),
        }

    def has_read_as(self, place: Mapping[str, Any]) -> bool:
        """After reading again: whether the workers' latest batches are those of a saved place."""
        now = [worker.after.get(carrier.PRINT) for worker in self._now.workers]
        then = [after.get(carrier.PRINT) for _, after, *_ in place["workers"]]
        return len(now) != len(then) or all(
            None in prints or prints[0] == prints[1] for prints in zip(now, then, strict=True)
        )

"""The dataset that we give a loader in place of the user's. It makes whole batches, and sends its state home."""

import gc
import pickle
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Dataset, IterableDataset

from ...state import codec
from ...support import randomness, torch_private
from ..fingerprints import fingerprint
from ..iterator_memory import IteratorMemory
from ..own_datasets import OwnDatasets
from ..stream_places import StreamPlace
from .worker_state import WARMS_UP, Changes, WorkerState, WorkerTracker, holds_values

# Entries of a worker's state, as they are stored.
PRINT = "print"  # of its latest batch, where a resume has to make that again to be sure
KEY = "key"  # and the seed, of that batch
FIRST = "first"  # the same for its first sample, if all that cannot be carried has come with the first batch
PLACE = "place"  # in its stream
MEMORY = "memory"  # of the iterator of a stream that tells no place
ENDED = "ended"  # Its stream has.


class WorkerPlace(NamedTuple):
    """How far one worker has come in a pass."""

    before: WorkerState  # its latest batch
    after: WorkerState
    batches: int = 0
    is_done: bool = False

    @classmethod
    def of(cls, saved: tuple[Any, ...]) -> "WorkerPlace":
        before, after, batches, is_done = saved
        return cls(WorkerState.of(before), WorkerState.of(after), batches, is_done)


class Load(NamedTuple):
    key: Any
    seed: int | None
    cycle: int  # Another number begins another pass over a stream.
    is_watched: bool = False  # The answer is to tell whether it has changed the dataset.


class Resume(NamedTuple):
    """For a new worker. It answers whether it has got to that place."""

    place: WorkerPlace
    load: Load  # any of this pass


class Carrier(Dataset[Any]):
    """Its keys are orders: a ``Load``, a ``Resume``, or None, which only passes the turn to the next worker.

    The answer to a ``Load`` is a list of one batch, or of none at the end of a stream; what has changed in the worker's
    state; the seconds that it took; and whether it was seen to change the dataset.

    Args:
        carries: Whether the state is sent home.
        trusts: Whether a stream goes on from its state with no check.
    """

    def __init__(self, loader: DataLoader[Any], base_seed: int, carries: bool, trusts: bool = False) -> None:
        self._dataset, self._collate = loader.dataset, loader.collate_fn
        self._is_batched, self._drop_last = loader.batch_sampler is not None, loader.drop_last
        self._init: Callable[[int], None] | None = loader.worker_init_fn
        self._base_seed, self._carries, self._trusts = base_seed, carries, trusts
        self._is_stream = isinstance(self._dataset, IterableDataset)
        self._stream = StreamPlace(self._dataset, takes_lossy=trusts)
        self._tells_place = self._may_forget = self._is_stream
        self._fetcher: Any = None
        self._cycle: int | None = None
        self._finished_cycle: int | None = None  # by the worker that this one follows
        self._has_loaded = self._is_set_up = self._warms_up = self._is_unsure = False
        self._first: tuple[Any, int | None] | None = None
        self._sent: dict[str, bytes] = {}
        self._generators_sent: dict[str, Any] = {}

    def start_worker(self, number: int) -> None:
        """The ``worker_init_fn``."""
        gc.freeze()  # The parent's garbage may hold the workers of another loader, which are not for this one to end.
        torch_private.become_worker(self._dataset, self._base_seed)
        if self._init is not None:
            self._init(number)

    @cached_property
    def _tracker(self) -> WorkerTracker:
        """It is made before the first load, in the process that loads."""
        return WorkerTracker([self._dataset, self._collate], is_trusted=self._is_stream and self._stream.stream_tells)

    def __getitem__(self, order: Load | Resume | None) -> Any:
        if not isinstance(order, Load):
            return None if order is None else self._resume(*order)
        if order.cycle == self._finished_cycle:
            return [], {}, 0.0, False
        began, tracker = time.perf_counter(), self._tracker if self._carries else None
        before = self._tracker.own_state() if order.is_watched else None
        batches = self._load(order)
        changes = {} if tracker is None else self._changes(order, batches)
        seconds = time.perf_counter() - began
        return batches, changes, seconds, before is not None and self._has_changed_since(before)

    def _has_changed_since(self, before: WorkerState) -> bool:
        self._note_first_load()
        return self._tracker.own_state().pickled != before.pickled or self._warms_up

    def _load(self, order: Load) -> list[Any]:
        if order.cycle != self._cycle:
            self._begin(order.cycle, {})
        try:
            with randomness.seeded(order.seed):
                return [self._fetcher.fetch(order.key)]
        except StopIteration:
            if not self._is_stream:
                raise
            return []
        finally:
            if self._is_stream:
                self._stream.end_loading()

    def _begin(self, cycle: int, place: dict[str, Any]) -> None:
        self._cycle = cycle
        if self._is_stream:
            self._stream.load_before_iter(place)
        self._fetcher = torch_private.fetcher(self._dataset, self._is_batched, self._collate, self._drop_last)
        if self._is_stream:
            self._stream.load_after_iter(place, self._fetcher.dataset_iter)

    def _changes(self, order: Load, batches: list[Any]) -> Changes:
        self._first = self._first or (self._first_sample_of(order), order.seed)
        self._note_first_load()
        values = self._tracker.look()
        self._is_unsure |= self._tracker.has_left_out
        if self._is_stream:
            values |= self._place_in_stream(batches)
        elif (self._is_unsure or (self._warms_up and holds_values(values))) and codec.is_plain(order.key):
            values |= {KEY: (order.key, order.seed), PRINT: fingerprint(batches)}
        elif self._warms_up and codec.is_plain(self._first):
            values[FIRST] = self._first
        if self._warms_up:
            values[WARMS_UP] = True
        return self._not_yet_sent(values)

    def _not_yet_sent(self, values: dict[str, Any]) -> Changes:
        """Of these and the generators."""
        pickled = {name: pickle.dumps(value) for name, value in values.items()}
        for name, state in self._tracker.generator_states().items():
            is_same = name in self._generators_sent and state == self._generators_sent[name]
            pickled[name] = self._sent[name] if is_same else pickle.dumps(state)
            self._generators_sent[name] = state
        sent, self._sent = self._sent, pickled
        return {name: pickled.get(name) for name in sent | pickled if sent.get(name) != pickled.get(name)}

    def _first_sample_of(self, order: Load) -> Any:
        return order.key[:1] if self._is_batched and isinstance(order.key, list) else order.key

    def _note_first_load(self) -> None:
        if not self._has_loaded:
            self._has_loaded = True
            self._tracker.after_first_load()
            self._warms_up = self._tracker.has_left_out
            self._tells_place = self._is_stream and codec.is_plain(self._stream.read())

    def _place_in_stream(self, batches: list[Any]) -> dict[str, Any]:
        found: dict[str, Any] = {ENDED: True} if self._fetcher.ended else {}
        found[PRINT] = fingerprint(batches)
        if self._tells_place and (place := self._stream.read()):
            found[PLACE] = place
        elif self._may_forget and batches:
            memory = IteratorMemory(self._fetcher.dataset_iter, self._tracker.known)
            self._may_forget = memory.is_complete and not (memory.has_place or memory.has_threads)
            if self._may_forget:
                found[MEMORY] = memory.fingerprint()
        return found

    def _resume(self, place: WorkerPlace, load: Load) -> bool:
        after, tracker = place.after, self._tracker
        is_under_way = bool(place.batches) and not place.is_done
        must_prove = is_under_way and PRINT in after and not self._trusts
        needed = place.before if must_prove else after
        self._set_up_for(needed, load)
        if tracker.datasets.have_lost_a_place(needed, put_back=lambda: tracker.put(needed)):
            return False
        self._is_unsure = KEY in after  # Or the batch that is made again would have no fingerprint to compare.
        has_arrived = True
        if must_prove:
            has_arrived = self._load_again(place, load)
        elif is_under_way and self._is_stream:
            self._put(after, load.cycle)
            self._fetcher.ended = ENDED in after
        else:
            self._put(after, None)
            self._finished_cycle = load.cycle if place.is_done else None
        self._sent = dict(after.pickled)
        return has_arrived

    def _set_up_for(self, state: WorkerState, load: Load) -> None:
        """Have loading make what the state's values go with: generators, open files and the like."""
        tracker = self._tracker
        is_partial = _is_partial(state) and not self._is_set_up
        has_loaded = False
        if is_partial:
            self._is_set_up = True
            has_loaded = tracker.fill_caches(state) or tracker.datasets.set_up()
        elif FIRST in state and not self._has_loaded:
            has_loaded = True
            self._load_first_sample(*state[FIRST])
        if has_loaded and not self._is_stream:
            self._note_first_load()
        needs_a_batch = (is_partial and (self._is_stream or not has_loaded)) or tracker.lacks_generators_of(state)
        if needs_a_batch and (load.key is not None or self._is_stream):
            self._load(load._replace(cycle=-1))
            self._note_first_load()

    def _load_first_sample(self, key: Any, seed: int | None) -> None:
        self._first = key, seed
        with suppress(Exception):  # One sample may be too few to collate.
            self._load(Load(key, seed, cycle=-1))

    def _put(self, state: WorkerState, cycle: int | None) -> None:
        """``cycle`` is None if the state is from before a pass."""
        if PLACE in state and cycle is None:
            self._stream.load_between_passes(state[PLACE])
        elif self._is_stream and cycle is not None:
            self._tracker.put(state)
            self._begin(cycle, state.get(PLACE, {}))
        self._tracker.put(state)

    def state_in_process(self) -> WorkerState:
        if self._cycle is not None:
            self._note_first_load()
        values = self._tracker.look() | self._tracker.generator_states()
        self._warms_up |= self._tracker.has_left_out
        return WorkerState.of(values | {WARMS_UP: True} if self._warms_up else values)

    def put_in_process(self, state: WorkerState, load: Load, datasets: OwnDatasets) -> None:
        """``datasets`` may have seen more of what goes with a shard, as fewer were open then."""
        self._set_up_for(state, load)
        datasets.cached.are_stale = True
        with datasets.shards_kept():
            self._tracker.put(state)

    def _load_again(self, place: WorkerPlace, load: Load) -> bool:
        """Whether the state before the latest batch leads to that batch, and to the state after it."""
        self._put(place.before, load.cycle if place.batches > 1 else None)
        if KEY in place.after:
            key, seed = place.after[KEY]
            load = Load(key, seed, load.cycle)
        try:
            self._changes(load, self._load(load))
        except Exception:  # It may need what an earlier batch has opened.
            return False
        now = WorkerState(self._sent)
        return all(now.get(name) == place.after.get(name) for name in (PRINT, MEMORY, *self._generators_sent))


def _is_partial(state: WorkerState) -> bool:
    """Whether its values may go with something that could not be carried."""
    return (WARMS_UP in state or KEY in state) and holds_values(state)

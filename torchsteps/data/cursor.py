"""An iteration's place in its data."""

import itertools
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

import torch

from ..integrations import hf_datasets
from ..ranks.group import Ranks
from ..results.run_state import Loop
from ..state import codec, walk
from ..state.random_generators import Generators
from ..support import randomness
from ..support.errors import CheckpointError, warn
from . import components, inspection, samplers
from .components import Components
from .cursor_state import CursorState, CycleStart, SourceState
from .draws import Draws
from .fingerprints import Fingerprints
from .reading import BatchReader, Request, can_skip

BATCH_SIZE = "batch size"  # a setting, as it is stored
_OF_DEVICES = (randomness.DEVICES, randomness.HOME)
_NO_BATCH = object()


class GaveUp(Exception):
    """A signal has come while the cursor was looking for its place."""


class Options(NamedTuple):
    """The arguments of ``Iteration`` that say how the data is read."""

    seeded: bool
    sharded: bool | None
    reread: bool | str | None
    set_epoch: bool
    limit: int | None = None

    @property
    def is_endless(self) -> bool:
        """Whether a resume starts the data again, as it draws each batch at random."""
        return self.reread == "never"


class Attributes(Protocol):
    """What a saved run has changed in the plain attributes of the data."""

    def capture(self) -> Any: ...

    def restore(self, pack: Any) -> None: ...

    def watch_loads(self, batches: Iterator[Any]) -> Iterator[Any]: ...

    def others_kept(self) -> AbstractContextManager[None]: ...


class Bookmark(NamedTuple):
    """What is needed to undo the reading that follows."""

    generators: CycleStart
    source: SourceState
    was_opened: bool


class DataCursor:
    """Reads the data cycle after cycle, and can get back to any batch from its saved state.

    The way back is to put the random generators where they were when the cycle began, to skip or read again the
    batches that are done, and to put the generators where they were when the state was saved.
    """

    def __init__(self, data: Any, options: Options) -> None:
        self.data, self.options = data, options
        self.attributes: Attributes | None = None
        self.of_the_function: Generators | None = None  # Another stage may draw from them too.

        self.iterator: Iterator[Any] | None = None
        self.length: int | None = None  # turns in this cycle, counted like `taken`
        self.last_of_data: int | None = None  # the turn in which this rank gets the data's last batch, or 0 if never
        self.even_turns = 0  # those in which every rank is known to get a full batch

        # What is saved; see CursorState.
        self.cycle = 0
        self.taken = 0
        self._before = 0
        self._stride = 1
        self._saved_batch_size: int | None = None
        self._seed: int | None = None
        self._opening: CycleStart | None = None
        self._draws = Draws()
        self._prints = Fingerprints()
        self._to_load: SourceState = {}  # for when the source has been made

        self._source: Any = None if inspection.is_factory(data) else data
        self._components = Components()
        self._reader = BatchReader()
        self._loaded_stream: Any = None  # one of Hugging Face's, that has been given a place
        self._may_reorder: bool | None = None  # see read_each_sample_once
        self._was_opened = False  # in this process
        self._anchor: list[Any] = []  # see _keep_workers_alive

    def __getstate__(self) -> dict[str, Any]:
        source = None if inspection.is_factory(self.data) else self._source
        return {
            **vars(self),
            "iterator": None,
            "attributes": None,
            "of_the_function": None,
            "_components": self._components.for_a_copy(),
            "_reader": BatchReader(),
            "_anchor": [],
            "_source": source,
            "_to_load": self._source_state(),
        }

    def read_each_sample_once(self, ranks: Ranks, may_reorder: bool) -> None:
        """For a stage that does not train: do without a distributed sampler's padding. All ranks must call this."""
        if self.options.sharded:
            return
        self._may_reorder = may_reorder
        if not inspection.is_factory(self.data):
            source = samplers.each_sample_once(self.data, ranks, may_reorder)
            if source is self.data or self._source is self.data:  # The copy of an earlier run() may have workers.
                self._source = source

    def sharing(self, ranks: Ranks) -> Ranks:
        """The ranks among which we share the data out."""
        is_done = self.options.sharded
        if is_done is None:
            is_done = self._components.is_shared_out(self._source, ranks.size)
        return Ranks() if is_done or self.data is None else ranks

    def whole_cycle(self, ranks: Ranks) -> int | None:
        """The turns in a cycle, if that can be known. With several ranks, all must ask."""
        lengths = self._lengths(ranks, 0)
        return max(lengths) if lengths else None

    def _lengths(self, ranks: Ranks, without: int, stage: str | None = None) -> list[int]:
        """The turns of each rank. With the name of the stage, it warns of data that cannot be the same on all."""
        whole = batches = inspection.length_of(self._source)
        size = self.sharing(ranks).size
        if batches is not None:
            drops = getattr(getattr(self._source, "batch_sampler", None) or self._source, "drop_last", False)
            batches = max(0, batches - without + (0 if drops else size - 1)) // size
            if self.options.limit:
                batches = min(batches, self._turns_allowed(size, without))
        lengths, wholes = zip(*ranks.gather((batches, whole)), strict=True)
        if stage and size > 1 and len(set(wholes)) > 1 and ranks.rank == 0:
            warn(
                f"The ranks share out the data of stage {stage!r}, but it has {list(wholes)} batches on them, so some "
                "are never seen. If each rank has its own data, pass sharded=True to Iteration."
            )
        return [] if None in lengths else list(lengths)

    def _turns_allowed(self, sharers: int, without: int) -> int:
        return max(0, (self.options.limit or 0) - without // sharers)

    def open(self, ranks: Ranks, loop: Loop, watched: bool, gives_up: Callable[[], bool]) -> Exception | None:
        """Begin a cycle, or get back into the one that was under way.

        Args:
            watched: Whether the run is saved, so that keeping track of the data's random numbers pays.
            gives_up: Asked before each batch that is read again.

        Returns:
            What reading has raised. That is not raised here, as the other ranks wait to hear of the length.
        """
        if self._seed is None:
            self._seed = ranks.first(randomness.derive(torch.initial_seed(), loop.stage))
        if self._opening is None or self.yielded_nothing:
            failure = self._begin_cycle(ranks, loop, watched, gives_up)
        else:
            failure = self._resume_cycle(self._opening, ranks, loop, watched, gives_up)
        if watched and not self._was_opened and inspection.is_factory(self.data):
            self.warn_if_inexact(loop.stage)
        self._measure_cycle(ranks, loop.stage)
        self._to_load = {}
        self._was_opened = True
        return failure

    def _begin_cycle(self, ranks: Ranks, loop: Loop, watched: bool, gives_up: Callable[[], bool]) -> Exception | None:
        self._opening = self._generators(ranks)
        self._draws = Draws()
        self._prints = Fingerprints()
        failure = _error_of(self._start_persistent_workers, ranks)
        self._make_source(ranks)
        self._load_between_cycles()
        return failure or _error_of(self._read, ranks, loop, watched, gives_up)

    def _resume_cycle(
        self, opening: CycleStart, ranks: Ranks, loop: Loop, watched: bool, gives_up: Callable[[], bool]
    ) -> Exception | None:
        if self._was_opened and inspection.reads_once(self.data) and not self.options.is_endless:
            raise CheckpointError(
                f"Stage {loop.stage!r} cannot go back in its data: a {type(self.data).__name__} can be read only "
                "once. Hand Iteration the function that makes it, or build the pipe anew."
            )

        def read_again() -> None:
            with self.attributes.others_kept() if self.attributes else nullcontext():
                self._read(ranks, loop, watched, gives_up)

        now = self._generators(ranks)
        failure = _error_of(self._start_persistent_workers, ranks)
        try:
            self._put_back(opening, ranks)
            self._make_source(ranks)
            return failure or _error_of(read_again)
        finally:
            self._put_back(now, ranks)

    def _measure_cycle(self, ranks: Ranks, stage: str) -> None:
        lengths = self._lengths(ranks, self._before, None if self._was_opened else stage)
        if lengths:
            self.length = max(lengths)
            self.even_turns = min(lengths) - 1
            self.last_of_data = self._turn_of_last_batch(self.sharing(ranks))
        else:
            self.length = self.last_of_data = None
            self.even_turns = 0

    def _turn_of_last_batch(self, sharing: Ranks) -> int:
        turn, rank = divmod((inspection.length_of(self._source) or 0) - self._before - 1, sharing.size)
        return turn + 1 if rank == sharing.rank else 0

    def bookmark(self, ranks: Ranks, with_position: bool, opens: bool = False) -> Bookmark:
        """What :meth:`rewind` needs to undo the reading that comes next."""
        source = self._source_state(with_data=False) if with_position else self._to_load.copy()
        return Bookmark(self._generators(ranks, with_attributes=opens), source, self._was_opened)

    def rewind(self, ranks: Ranks, bookmark: Bookmark | None) -> None:
        """Be as before the latest batch was asked for. With no bookmark, only the iterator has changed."""
        self.drop_workers()
        self.iterator = None
        if bookmark is not None:
            self._put_back(bookmark.generators, ranks)
            self._to_load = bookmark.source
            self._was_opened = bookmark.was_opened or inspection.reads_once(self.data)

    def drop_workers(self) -> None:
        """Let go of workers that may be dead. The next batch then finds its place again, as after a resume."""
        if not inspection.reads_once(self.data):
            self._to_load = self._source_state()
            self.iterator = None
            self._anchor.clear()
            self._reader.forget_workers()
            if isinstance(self._source, torch.utils.data.DataLoader):
                vars(self._source).update(dict.fromkeys(walk.running_workers(self._source)))

    def warn_if_inexact(self, stage: str) -> None:
        cause = inspection.why_inexact(self._source, self.options.seeded, self.options.reread)
        if cause:
            warn(f"A resume of stage {stage!r} may not be exact: {cause}")

    def _warning_of_a_loader(self, batches: Iterator[Any], stage: str) -> Iterator[Any]:
        """Only a stream that has begun shows what it reads from."""
        first = list(itertools.islice(batches, 1))
        if inspection.is_reading_a_loader(self._source):
            warn(
                f'A resume of stage {stage!r} may not be exact: its stream goes through a loader, which reread="never" '
                "starts again. Hand Iteration the loader itself, which it repeats and finds its place in."
            )
        while first:
            yield first.pop()

    def settings(self) -> dict[str, Any]:
        """What tells this data from other data, as far as that can be seen without reading it."""
        samples = inspection.samples_of(self.data)
        if samples is None:
            return {"data length in batches": inspection.length_of(self.data)}
        return {"data length in samples": samples, BATCH_SIZE: self.data.batch_size}

    def close(self) -> None:
        """End the cycle."""
        self.iterator = self._opening = self.length = None
        self.cycle += 1
        self.taken = self._before = 0
        self._draws = Draws()
        self._prints = Fingerprints()
        if self._loaded_stream is not None:
            hf_datasets.forget_place(self._loaded_stream)
            self._loaded_stream = None

    def _keeper(self, source: Any) -> Any:
        return inspection.position_keeper(source, self.options.reread)

    @property
    def source(self) -> Any:
        """The data, or what its function has returned."""
        return self._source

    @property
    def yielded_nothing(self) -> bool:
        return not (self.taken or self._before)

    @property
    def has_workers(self) -> bool:
        return bool(inspection.workers_of(self._source))

    @property
    def may_have_workers(self) -> bool:
        return inspection.may_have_workers(self._source)

    def why_empty(self) -> str:
        return inspection.why_empty(self.data, self._source, self.cycle)

    def give_back(self, batch: Any) -> None:
        """Make ``batch``, which was not processed, the next one again."""
        self.taken -= 1
        self.iterator = itertools.chain([batch], () if self.iterator is None else self.iterator)

    def lose_iterator(self) -> None:
        """After an error in the data, find the place again where that is possible."""
        if not inspection.reads_once(self.data):
            self.iterator = None
            self._to_load = {}

    def _make_source(self, ranks: Ranks) -> None:
        if inspection.is_factory(self.data):
            self._call_data_function(ranks)
        if ranks.size > 1 and self.sharing(ranks) is ranks and not self._was_opened:
            # The ranks must draw one shuffle, whatever seed each has given its sampler.
            of_rank_0 = ranks.first(components.order_of(self._source))
            self._components.load_state(self._source, of_rank_0, with_counters=False)
            if self._opening:
                self._opening["data"] = self._data_state()
                if self.attributes is not None:
                    self._opening["attributes"] = self.attributes.capture()
        if self.options.set_epoch:
            components.tell_epoch(self._source, self._epoch_of_data)

    def _call_data_function(self, ranks: Ranks) -> None:
        self._components.note_new_source()
        with (Ranks() if self.options.sharded else ranks).in_unison():
            self._source = self.data()
        if self._source is None or inspection.is_factory(self._source):
            raise TypeError(f"The data function returned {self._source!r}. It must return or yield the batches.")
        inspection.check_data(self._source)
        if self._may_reorder is not None:
            self._source = samplers.each_sample_once(self._source, ranks, self._may_reorder)

    @property
    def _epoch_of_data(self) -> int:
        """With a limit, each cycle is to have the same batches."""
        return 0 if self.options.limit else self.cycle

    def _read(self, ranks: Ranks, loop: Loop, watched: bool, gives_up: Callable[[], bool]) -> None:
        """Make the iterator, and bring it to the next batch."""
        sharing = self.sharing(ranks)
        self._stride = sharing.size
        skipped, replayed = self._way_back()
        request = Request(skipped, sharing, self._batch_seeds(ranks, sharing), first_cycle=self.cycle == 0)
        iterator = self._reader.read(self._source, request)
        if self.attributes is not None and not self.has_workers:
            iterator = self.attributes.watch_loads(iterator)
        try:
            self._replay(iterator, replayed, loop, ranks, gives_up)
        finally:
            loop.replayed = None
        if self.options.is_endless and self._batches_read:
            iterator = self._prints.expect_new(iterator, loop.stage)
        if self.options.is_endless and watched and not self._was_opened and inspection.is_factory(self.data):
            iterator = itertools.chain(self._warning_of_a_loader(iterator, loop.stage), iterator)
        if watched and self._keeper(self._source) is None and not can_skip(self._source, self.options.seeded):
            iterator = self._prepare_replay(iterator, loop.stage)
        if self.options.limit:
            iterator = itertools.islice(iterator, max(0, self._turns_allowed(sharing.size, self._before) - self.taken))
        self.iterator = iterator
        if self.has_workers:
            self._keep_workers_alive()

    @property
    def _batches_read(self) -> int:
        """In this cycle, by all ranks."""
        return self._before + self.taken * self._stride

    def _way_back(self) -> tuple[int, int]:
        """How many batches to skip, and how many turns to read again. Data that can load its place does so here."""
        if self.options.is_endless:
            return 0, 0
        keeper = self._keeper(self._source)
        if keeper is not None and not self.yielded_nothing and "position" in self._to_load:
            self._loaded_stream = hf_datasets.stream_in(self._source)
            keeper.load_state_dict(self._to_load.pop("position"))
            return 0, 0
        if can_skip(self._source, self.options.seeded):
            return self._batches_read, 0
        return self._before, self.taken

    def _batch_seeds(self, ranks: Ranks, sharing: Ranks) -> Callable[[int], int] | None:
        """With ``seed_batches``, the seed of each batch by its number. Number -1 is the start of the iterator."""
        if not self.options.seeded:
            return None
        cycle = self._seed, self._epoch_of_data, None if sharing is ranks else ranks.rank
        first = self._batches_read if self.options.is_endless else 0
        return lambda number: randomness.derive(*cycle, number if number < 0 else first + number)

    def _replay(
        self, iterator: Iterator[Any], turns: int, loop: Loop, ranks: Ranks, gives_up: Callable[[], bool]
    ) -> None:
        for number in range(turns):
            if gives_up():
                raise GaveUp
            loop.replayed = number, turns
            self._draws.before_replaying(number, self.of_the_function)
            batch = next(iterator, _NO_BATCH)
            if batch is _NO_BATCH and ranks.size == 1:
                raise CheckpointError(
                    f"The data of stage {loop.stage!r} ended after {number} batches, but the saved run had read "
                    f"{turns}. Resume with the same data, or start anew in another folder."
                )
            if batch is not _NO_BATCH and not self._draws.overflowed:
                self._prints.compare(number, batch, loop.stage)

    def _prepare_replay(self, iterator: Iterator[Any], stage: str) -> Iterator[Any]:
        """For data that a resume has to read again: note what it draws, and what its batches look like."""
        is_alone, is_steady = self._stride == 1, inspection.has_steady_sampler(self._source)
        if is_alone and not is_steady and not self.options.is_endless:
            iterator = self._draws.watch(iterator, self.taken, stage, self.of_the_function)
        # On ranks, a loader without workers draws between the step's own draws, which are not kept.
        if self.has_workers or (not is_steady and (is_alone or not inspection.is_indexed_loader(self._source))):
            iterator = self._prints.watch(iterator, self.taken)
        return iterator

    def _keep_workers_alive(self) -> None:
        """The cycle collector would close the workers' pipes before the iterator that must shut them down."""
        if not self._anchor:
            weakref.finalize(self, self._anchor.clear)
        self._anchor[:] = self._source, self.iterator, self._reader

    def _start_persistent_workers(self, ranks: Ranks) -> None:
        """A loader draws a seed when it starts its workers. The unbroken run did so in its first cycle only."""
        source = self._source
        if not self.cycle or not inspection.has_persistent_workers(source) or walk.running_workers(source):
            return
        is_read_through_copy = self.options.seeded or self.sharing(ranks).size > 1
        if not (inspection.is_indexed_loader(source) and is_read_through_copy):
            now = self._generators(ranks)
            iter(source)
            self._put_back(now, ranks)

    @property
    def _needs_generators(self) -> bool:
        return self.data is not None and not inspection.is_sequence(self.data)

    def _generators(self, ranks: Ranks, with_attributes: bool = True) -> CycleStart:
        if not self._needs_generators:
            return {}
        shared = ranks.shared_random if ranks.size > 1 else None
        state = CycleStart(own=randomness.capture(), shared=shared, data=self._data_state())
        if with_attributes and self.attributes is not None:
            state["attributes"] = self.attributes.capture()
        if self.of_the_function is not None and (states := self.of_the_function.capture()):
            state["generators"] = states
        return state

    def _put_back(self, state: CycleStart, ranks: Ranks) -> None:
        if not state or not self._needs_generators:
            return
        # Whichever generator gave the shuffle must give it again, on any number of ranks.
        shuffle = state["shared"] or state["own"]
        randomness.restore(state["own"] if ranks.size > 1 else shuffle)
        ranks.shared_random = {name: item for name, item in shuffle.items() if name not in _OF_DEVICES}
        if "attributes" in state and self.attributes is not None:
            self.attributes.restore(state["attributes"])
        self._load_data_state(state["data"])
        if self.of_the_function is not None:
            self.of_the_function.restore(state.get("generators", {}))

    def _data_state(self) -> dict[str, Any]:
        """In a saved run, the counters are among the attributes."""
        return self._components.state(self._source, with_counters=self.attributes is None)

    def _load_data_state(self, state: dict[str, Any]) -> None:
        self._components.load_state(self._source, state, with_counters=self.attributes is None)

    def _source_state(self, with_data: bool = True) -> SourceState:
        state: SourceState = {"data": self._data_state()} if with_data else {}
        if "position" in self._to_load:
            return {**self._to_load, **state}
        keeper = self._keeper(self._source)
        if keeper is not None and self._was_opened:  # Asking a loader that has not begun would start it.
            state["position"] = keeper.state_dict()
        return state

    def _load_between_cycles(self) -> None:
        """Data with a state of its own may count its cycles. A DataLoader would only learn that it is at its end."""
        keeper = self._keeper(self.data)
        if keeper is None or "position" not in self._to_load:
            return
        if not isinstance(keeper, torch.utils.data.DataLoader) and hf_datasets.stream_in(keeper) is None:
            keeper.load_state_dict(self._to_load["position"])

    def state_dict(self) -> dict[str, Any]:
        state = CursorState(
            cycle=self.cycle,
            taken=self.taken,
            before=self._before,
            stride=self._stride,
            batch_size=getattr(self._source, "batch_size", None),
            seed=self._seed,
            opening=self._opening,
            marks=self._draws.marks,
            source=self._source_state(),
            prints=None if self._draws.overflowed else self._prints.state_dict(),
        )
        return codec.encode(state._asdict(), "The state of the data")  # type: ignore[no-any-return]

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        state = CursorState(**codec.decode(saved))
        self.iterator = None
        self.cycle = state.cycle
        self.taken = state.taken
        self._before = state.before
        self._stride = state.stride
        self._saved_batch_size = state.batch_size
        self._seed = state.seed
        self._opening = state.opening
        self._draws = Draws(state.marks)
        self._prints = Fingerprints(state.prints)
        self._to_load = state.source
        self._load_data_state(state.source["data"])

    def change_ranks(self, before: int, ranks: Ranks) -> None:
        """Keep the place in the data, which ``before`` ranks had reached."""
        if self.data is None:
            return
        size = getattr(self._source, "batch_size", None)
        scale = self._saved_batch_size / size if size and self._saved_batch_size else 1
        batches = self._batches_read
        if (ranks.size > 1 and self.sharing(ranks).size == 1) or (before > 1 and self._stride == 1):
            batches = batches * before // ranks.size  # The user shares the data out.
        self._before = int(batches * scale)
        self.taken = 0
        self._prints = Fingerprints()


def _error_of(call: Callable[..., None], *args: Any) -> Exception | None:
    try:
        call(*args)
    except Exception as error:
        return error
    return None

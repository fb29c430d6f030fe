"""An iteration's place in its data."""

import itertools
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

import torch

from ..ranks.group import Ranks
from ..results.run_state import Loop
from ..state import codec, walk
from ..state.generators import Generators
from ..support import keys, randomness
from ..support.errors import CheckpointError, warn
from ..support.keys import Setting
from . import components, inspection, samplers
from .draws import Draws
from .prints import Prints
from .reading import Reader, Request, can_skip

_OF_DEVICES = (keys.Random.DEVICES, keys.Random.HOME)


class GaveUp(Exception):
    """A signal has come while the cursor was looking for its place."""


class Options(NamedTuple):
    """The arguments of ``Iteration`` that say how the data is read."""

    seeded: bool
    sharded: bool | None
    reread: bool | str | None
    set_epoch: bool
    limit: int | None = None


class Attributes(Protocol):
    """What a saved run has changed in the plain attributes of the data."""

    def capture(self) -> Any: ...

    def restore(self, pack: Any) -> None: ...

    def others_kept(self) -> AbstractContextManager[None]: ...


class Mark(NamedTuple):
    generators: dict[str, Any]
    position: dict[str, Any]
    touched: bool


class DataCursor:
    """Reads the data cycle after cycle, and can get back to any batch from its saved state.

    The way back is to put the random generators where they were when the cycle began, to skip or read again the
    batches that are done, and to put the generators where they were when the state was saved.
    """

    def __init__(self, data: Any, options: Options) -> None:
        self.data, self.options, self.seeded, self.sharded = data, options, options.seeded, options.sharded
        self.attributes: Attributes | None = None
        self.of_the_function: Generators | None = None  # Another stage may draw from them too.
        self.iterator: Iterator[Any] | None = None
        self.length: int | None = None  # turns in this cycle, counted like `taken`
        self.last_of_data: int | None = None  # the turn in which this rank gets the data's last batch, or 0 if never
        self.even_turns = 0  # those in which every rank is known to get a full batch
        self.cycle = 0
        self.taken = 0  # turns made in this cycle
        self._before = 0  # batches of this cycle that were read with another number of ranks
        self._stride = 1  # batches that the ranks together take in a turn
        self._opening: dict[str, Any] | None = None  # the generators as this cycle began
        self._seed: int | None = None
        self._draws, self._prints = Draws(), Prints()
        self._loaded_stream: Any = None  # one of Hugging Face's, that has been given a place
        self._source: Any = None if inspection.is_factory(data) else data
        self._may_reorder: bool | None = None  # see read_each_sample_once
        self._to_load: dict[str, Any] = {}  # state of the source, for when it has been made
        self._reader = Reader()
        self._touched = False
        self._anchor: list[Any] = []
        self._saved_batch_size: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        source = None if inspection.is_factory(self.data) else self._source
        return {
            **vars(self),
            "iterator": None,
            "attributes": None,
            "of_the_function": None,
            "_reader": Reader(),
            "_anchor": [],
            "_source": source,
            "_to_load": self._source_state(),
        }

    def read_each_sample_once(self, ranks: Ranks, may_reorder: bool) -> None:
        """For a stage that does not train: do without a distributed sampler's padding. All ranks must call this."""
        if self.sharded:
            return
        self._may_reorder = may_reorder
        if not inspection.is_factory(self.data):
            source = samplers.each_sample_once(self.data, ranks, may_reorder)
            if source is self.data or self._source is self.data:  # The copy of an earlier run() may have workers.
                self._source = source

    def sharing(self, ranks: Ranks) -> Ranks:
        """The ranks among which we share the data out."""
        done = components.is_shared_out(self._source, ranks.size) if self.sharded is None else self.sharded
        return Ranks() if done or self.data is None else ranks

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
            batches = min(batches, self._turns_allowed(size, without)) if self.options.limit else batches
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
        resumes = self._opening is not None and not self.yielded_nothing
        if resumes and self._touched and inspection.reads_once(self.data) and self.options.reread != "never":
            raise CheckpointError(
                f"Stage {loop.stage!r} cannot go back in its data: a {type(self.data).__name__} can be read only "
                "once. Hand Iteration the function that makes it, or build the pipe anew."
            )
        failure, now = None, self._generators(ranks)
        try:
            self._start_persistent_workers(ranks)
        except Exception as error:
            failure = error
        if not resumes:
            self._opening, self._draws, self._prints = now, Draws(), Prints()
        try:
            self._put_back((self._opening or {}) if resumes else {}, ranks)
            self._make_source(ranks)
            if not resumes:
                self._load_between_cycles()
            try:
                if failure is None:
                    with self.attributes.others_kept() if resumes and self.attributes else nullcontext():
                        self._read(ranks, loop, watched, gives_up)
            except Exception as error:
                failure = error
        finally:
            self._put_back(now if resumes else {}, ranks)
        if watched and not self._touched and inspection.is_factory(self.data):
            self.warn_if_inexact(loop.stage)
        lengths = self._lengths(ranks, self._before, None if self._touched else loop.stage)
        self._to_load, self._touched = {}, True
        self.length, self.even_turns = (max(lengths), min(lengths) - 1) if lengths else (None, 0)
        self.last_of_data = self._turn_of_last_batch(self.sharing(ranks)) if lengths else None
        return failure

    def _turn_of_last_batch(self, sharing: Ranks) -> int:
        turn, rank = divmod((inspection.length_of(self._source) or 0) - self._before - 1, sharing.size)
        return turn + 1 if rank == sharing.rank else 0

    def mark(self, ranks: Ranks, with_position: bool, opens: bool = False) -> Mark:
        """What :meth:`rewind` needs to undo the reading that comes next."""
        position = self._source_state(with_data=False) if with_position else dict(self._to_load)
        return Mark(self._generators(ranks, with_attributes=opens), position, self._touched)

    def rewind(self, ranks: Ranks, mark: Mark | None) -> None:
        """Be as before the latest batch was asked for. With no mark, that has left no trace but in the iterator."""
        self.drop_workers()
        self.iterator = None
        if mark is not None:
            self._put_back(mark.generators, ranks)
            self._to_load, self._touched = mark.position, mark.touched or inspection.reads_once(self.data)

    def drop_workers(self) -> None:
        """Let go of workers that may be dead. The next batch then finds its place again, as after a resume."""
        if not inspection.reads_once(self.data):
            self._to_load, self.iterator = self._source_state(), None
            self._anchor.clear()
            self._reader.forget_workers()
            if isinstance(self._source, torch.utils.data.DataLoader):
                vars(self._source).update(dict.fromkeys(walk.running_workers(self._source)))

    def warn_if_inexact(self, stage: str) -> None:
        cause = inspection.why_inexact(self._source, self.seeded, self.options.reread)
        if self.options.reread == "never" and self._source is not None and inspection.has_a_loader(self.data):
            cause = cause or (
                'its stream goes through a loader, which reread="never" starts again. Hand Iteration the loader '
                "itself, which it repeats and finds its place in."
            )
        if cause:
            warn(f"A resume of stage {stage!r} may not be exact: {cause}")

    def settings(self) -> dict[str, Any]:
        """What tells this data from other data, as far as that can be seen without reading it."""
        samples = inspection.samples_of(self.data)
        if samples is None:
            return {Setting.LENGTH_IN_BATCHES: inspection.length_of(self.data)}
        return {Setting.LENGTH_IN_SAMPLES: samples, Setting.BATCH_SIZE: self.data.batch_size}

    def close(self) -> None:
        """End the cycle."""
        self.iterator = self._opening = self.length = None
        self.cycle, self.taken, self._before, self._draws = self.cycle + 1, 0, 0, Draws()
        self._prints = Prints()
        if self._loaded_stream is not None:  # It would begin each later cycle at that place.
            self._loaded_stream.load_state_dict({})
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
            self.iterator, self._to_load = None, {}

    def _make_source(self, ranks: Ranks) -> None:
        if inspection.is_factory(self.data):
            with (Ranks() if self.sharded else ranks).in_unison():
                self._source = self.data()
            if self._source is None or inspection.is_factory(self._source):
                raise TypeError(f"The data function returned {self._source!r}. It must return or yield the batches.")
            inspection.check_data(self._source)
            if self._may_reorder is not None:
                self._source = samplers.each_sample_once(self._source, ranks, self._may_reorder)
        if ranks.size > 1 and self.sharing(ranks) is ranks and not self._touched:
            components.load_own_state(self._source, ranks.first(components.own_state(self._source, helpers=False)))
            if self._opening:
                self._opening[keys.DATA] = components.own_state(self._source)
        if self.options.set_epoch:
            components.tell_epoch(self._source, 0 if self.options.limit else self.cycle)

    def _read(self, ranks: Ranks, loop: Loop, watched: bool, gives_up: Callable[[], bool]) -> None:
        source, sharing = self._source, self.sharing(ranks)
        self._stride = sharing.size
        start, replay, passed = self._before, self.taken, 0
        keeper = self._keeper(source)
        is_endless = self.options.reread == "never"
        if is_endless:
            start, replay, passed = 0, 0, start + replay * sharing.size
        elif keeper is not None and (start or replay) and keys.DATA_POSITION in self._to_load:
            self._loaded_stream = inspection.hugging_face_stream(source)
            keeper.load_state_dict(self._to_load.pop(keys.DATA_POSITION))
            start = replay = 0
        elif can_skip(source, self.seeded):
            start, replay = start + replay * sharing.size, 0
        cycle = self._seed, 0 if self.options.limit else self.cycle, None if sharing is ranks else ranks.rank
        seed = (lambda number: randomness.derive(*cycle, number + passed * (number >= 0))) if self.seeded else None
        iterator = self._reader.read(source, Request(start, sharing, seed, self.cycle == 0))
        try:
            for number in range(replay):
                if gives_up():
                    raise GaveUp
                loop.replayed = number, replay
                self._draws.before_replaying(number, self.of_the_function)
                if (batch := next(iterator, self)) is not self and not self._draws.overflowed:
                    self._prints.compare(number, batch, loop.stage)
                elif batch is self and ranks.size == 1:
                    raise CheckpointError(
                        f"The data of stage {loop.stage!r} ended after {number} batches, but the saved run had read "
                        f"{replay}. Resume with the same data, or start anew in another folder."
                    )
        finally:
            loop.replayed = None
        skips = can_skip(source, self.seeded) or (
            inspection.is_indexed_loader(source) and inspection.has_steady_sampler(source)
        )
        if is_endless and passed:
            iterator = self._prints.expect_new(iterator, loop.stage)
        if watched and keeper is None and sharing.size == 1 and not skips and not is_endless:
            iterator = self._draws.watch(iterator, self.taken, loop.stage, self.of_the_function)
        # On ranks, a loader without workers draws between the step's own draws, which are not kept.
        repeats = sharing.size == 1 or self.has_workers or not inspection.is_indexed_loader(source)
        repeats &= self.has_workers or not skips
        if watched and keeper is None and repeats and not can_skip(source, self.seeded):
            iterator = self._prints.watch(iterator, self.taken)
        if self.options.limit:
            iterator = itertools.islice(iterator, max(0, self._turns_allowed(sharing.size, self._before) - self.taken))
        self.iterator = iterator
        if self.has_workers:
            # The cycle collector would close the workers' pipes before the iterator that must shut them down.
            if not self._anchor:
                weakref.finalize(self, self._anchor.clear)
            self._anchor[:] = source, iterator, self._reader

    def _start_persistent_workers(self, ranks: Ranks) -> None:
        """A loader draws a seed when it starts its workers. The unbroken run did so in its first cycle only."""
        source = self._source
        if self.cycle and inspection.has_persistent_workers(source) and not walk.running_workers(source):
            if not (inspection.is_indexed_loader(source) and (self.seeded or self.sharing(ranks).size > 1)):
                now = self._generators(ranks)
                iter(source)
                self._put_back(now, ranks)

    def _generators(self, ranks: Ranks, with_attributes: bool = True) -> dict[str, Any]:
        if inspection.is_sequence(self.data) or self.data is None:
            return {}
        shared = ranks.shared_random if ranks.size > 1 else None
        state = keys.CYCLE_START.pack(randomness.capture(), shared, components.own_state(self._source))
        if with_attributes and self.attributes is not None:
            state[keys.DATA_ATTRIBUTES] = self.attributes.capture()
        if self.of_the_function is not None and (states := self.of_the_function.capture()):
            state[keys.OF_THE_FUNCTION] = states
        return state

    def _put_back(self, state: dict[str, Any], ranks: Ranks) -> None:
        if len(state) > 1:  # A list needs no generators, but on ranks early checkpoints hold an empty entry for it.
            # Whichever generator gave the shuffle must give it again, on any number of ranks.
            own, shared, data = keys.CYCLE_START.unpack(state)
            shuffle = shared or own
            randomness.restore(own if ranks.size > 1 else shuffle)
            ranks.shared_random = {name: item for name, item in shuffle.items() if name not in _OF_DEVICES}
            if keys.DATA_ATTRIBUTES in state and self.attributes is not None:
                self.attributes.restore(state[keys.DATA_ATTRIBUTES])
            components.load_own_state(self._source, data)
            if self.of_the_function is not None:
                self.of_the_function.restore(state.get(keys.OF_THE_FUNCTION, {}))

    def _source_state(self, with_data: bool = True) -> dict[str, Any]:
        state = {keys.DATA: components.own_state(self._source)} if with_data else {}
        if keys.DATA_POSITION in self._to_load:
            return {**self._to_load, **state}
        keeper = self._keeper(self._source)
        if keeper is not None and self._touched:  # Asking a loader that has not begun would start it.
            state[keys.DATA_POSITION] = keeper.state_dict()
        return state

    def _load_between_cycles(self) -> None:
        """Data with a state of its own may count its cycles. A DataLoader would only learn that it is at its end."""
        keeper = self._keeper(self.data)
        if (
            keeper is not None
            and keys.DATA_POSITION in self._to_load
            and not isinstance(keeper, torch.utils.data.DataLoader)
            and inspection.hugging_face_stream(keeper) is None
        ):
            keeper.load_state_dict(self._to_load[keys.DATA_POSITION])

    def state_dict(self) -> dict[str, Any]:
        counts = self.cycle, self.taken, self._before, self._stride, getattr(self._source, "batch_size", None)
        state = keys.CURSOR.pack(*counts, self._seed, self._opening, self._draws.marks, self._source_state())
        if not self._draws.overflowed and (prints := self._prints.state_dict()):
            state[keys.BATCH_PRINTS] = prints
        return codec.encode(state, "The state of the data")  # type: ignore[no-any-return]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._draws, self._prints, self.iterator = Draws(), Prints(state.get(keys.BATCH_PRINTS)), None
        *counts, self._seed, self._opening, self._draws.marks, self._to_load = keys.CURSOR.unpack(codec.decode(state))
        self.cycle, self.taken, self._before, self._stride, self._saved_batch_size = counts
        components.load_own_state(self._source, self._to_load[keys.DATA])

    def change_ranks(self, before: int, ranks: Ranks) -> None:
        """Keep the place in the data, which ``before`` ranks had reached."""
        if self.data is None:
            return
        size = getattr(self._source, "batch_size", None)
        scale = self._saved_batch_size / size if size and self._saved_batch_size else 1
        batches = self._before + self.taken * self._stride
        if (ranks.size > 1 and self.sharing(ranks).size == 1) or (before > 1 and self._stride == 1):
            batches = batches * before // ranks.size  # The user shares the data out.
        self._before, self.taken, self._prints = int(batches * scale), 0, Prints()

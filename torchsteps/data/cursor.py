"""An iteration's place in its data."""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ..ranks.group import Ranks
from ..results.run_state import Loop
from ..state import codec, walk
from ..support import randomness, read_ahead
from ..support.containers import after_the_first
from ..support.errors import CheckpointError, warn
from . import inspection, lengths
from .cursor_state import CursorState, CycleStart, Place
from .earlier_cycles import Cycle, EarlierCycles
from .opener import Opener, raising
from .ranks import padding
from .ranks.dealing import Split
from .ranks.judge import SplitVerdict
from .ranks.sharing import Sharer
from .reading import Options, Reading
from .rewinder import Rewinder
from .sources import stateful
from .way_back import WayBack, goes_on_from

BATCH_SIZE = "batch size"  # a setting, as it is stored
_PLACE_IN_FILE_LOST = (
    "its map-style dataset reads on in a file or an iterator, and the place in that cannot be found again. Make it "
    "an IterableDataset."
)


class Bookmark(NamedTuple):
    """What is needed to undo the reading that follows."""

    generators: CycleStart
    place: Place
    was_opened: bool


class DataCursor:
    """Reads the data cycle after cycle, and can get back to any batch from its saved state.

    The way back is to put the random generators where they were when the cycle began, to have the data's source find
    its place, and to put the generators where they were when the state was saved.
    """

    def __init__(self, data: Any, options: Options) -> None:
        self.data, self.options = data, options
        self.rewinder = Rewinder(data)
        self.sharer = Sharer()
        self.earlier = EarlierCycles()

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
        self._split: Split | None = None
        self._is_in_order = False
        self._counted_on: int | None = None
        self._lasting: dict[int, Any] = {}
        self._to_load: Place = {}  # the place, while no source is open

        self._opener: Opener | None = None
        self._is_restored = False  # No pass over a loader is left from the last cycle.
        self._not_resumed: dict[int, Any] = {}  # see Taps
        self._is_forced = False
        self._has_new_state = False  # One has been loaded since the data was last opened.
        self._was_opened = False  # in this process
        self._anchor: list[Any] = []  # see _keep_workers_alive

    def __getstate__(self) -> dict[str, Any]:
        passing: dict[str, Any] = {"iterator": None, "_opener": None, "_anchor": [], "_is_restored": True}
        return {**vars(self), **passing, "_to_load": self._place()}

    @property
    def iterable(self) -> Any:
        """The data, or what its function has returned, as it is read."""
        iterable = self.rewinder.iterable
        return padding.in_order(iterable) if self._is_in_order and inspection.is_indexed_loader(iterable) else iterable

    @property
    def yielded_nothing(self) -> bool:
        return not (self.taken or self._before)

    @property
    def may_have_workers(self) -> bool:
        return inspection.may_have_workers(self.rewinder.iterable)

    @property
    def may_wrap_loaders(self) -> bool:
        return self.data is not None and not inspection.has_numbered_batches(self.data)

    def why_empty(self) -> str:
        return inspection.why_empty(self.data, self.rewinder.iterable, self.cycle)

    def warn_if_inexact(self, stage: str) -> None:
        if cause := inspection.why_inexact(self.rewinder.iterable, self.options.reread):
            warn(f"A resume of stage {stage!r} may not be exact: {cause}")

    def settings(self) -> dict[str, Any]:
        """What tells this data from other data, as far as that can be seen without reading it."""
        samples = inspection.samples_of(self.data)
        if samples is None:
            return {"data length in batches": inspection.length_of(self.data)}
        return {"data length in samples": samples, BATCH_SIZE: inspection.batch_size_of(self.data)}

    # Opening

    @property
    def is_split_by_script(self) -> bool:
        """In the cycle that is open."""
        return self._split is None or not self._split.is_ours

    def _is_the_scripts(self, ranks: Ranks) -> bool:
        """Whether there is nothing to share out."""
        return ranks.size == 1 or self.data is None or bool(self.options.sharded)

    def whole_cycle(self, ranks: Ranks) -> int | None:
        """The turns in a cycle, if that can be known. With several ranks, all must ask."""
        if None in ranks.gather(inspection.length_of(self.rewinder.iterable)):
            return None
        verdict = SplitVerdict(self._split or Split.SCRIPT, self._is_in_order)
        if self._is_the_scripts(ranks):
            verdict = SplitVerdict(Split.SCRIPT)
        elif self.options.sharded is False:
            verdict = SplitVerdict(Split.BATCHES)
        elif self._split is None or self._counted_on:
            verdict = self.sharer.foresee(self.rewinder, ranks)
        return lengths.measure(self.rewinder, verdict, ranks, self.options.limit).length

    def open(self, ranks: Ranks, loop: Loop, is_saved: bool, gives_up: Callable[[], bool]) -> None:
        """Begin a cycle, or get back into the one that was under way.

        What reading raises waits for the first batch, as the other ranks wait to hear of the length.

        Args:
            is_saved: Whether the run is, so that keeping track of the place pays.
            gives_up: Asked before each batch that is read again.
        """
        if self._seed is None:
            self._seed = ranks.first(randomness.derive(torch.initial_seed(), loop.stage))
        rewinder = self.rewinder
        reading = Reading(self.options, ranks, loop, rewinder, self.earlier, is_saved, gives_up, self.cycle, seed=0)
        self._give_seeds(reading)
        has_new_state, self._has_new_state = self._has_new_state, False
        saved = CycleStart(data=rewinder.data_state()) if has_new_state else CycleStart()  # It names the files.
        if has_new_state and not rewinder.resume_datasets():
            reading.warn_inexact(_PLACE_IN_FILE_LOST)
        if self._is_restored and not self._was_opened and not self._is_the_scripts(ranks):
            self.sharer.prepare_to_resume(rewinder, ranks)
        try:
            self._set_stream_up(reading)
            if self._opening is None or self.yielded_nothing:
                self._begin_cycle(reading)
            else:
                self._resume_cycle(reading, self._opening, saved)
        finally:
            reading.gives_up = None  # It leads to this cursor, which its iterator must not keep alive.
        self._split, self._is_in_order, self._stride = reading.split, reading.is_in_order, reading.share.size
        if is_saved and not self._was_opened and inspection.is_factory(self.data):
            self.warn_if_inexact(loop.stage)
        verdict, stage = SplitVerdict(reading.split, reading.is_in_order), None if self._was_opened else loop.stage
        measures = lengths.measure(rewinder, verdict, ranks, self.options.limit, self._before, stage)
        self.length, self.last_of_data, self.even_turns = measures
        self._was_opened = True

    def _set_stream_up(self, reading: Reading) -> None:
        """Its saved attributes may say that it has opened something, so a new process has it do that as it did."""
        first = self.earlier.first
        if first is None or self._was_opened or self.earlier.cycles or reading.has_one_attempt:
            return
        with self.rewinder.files.places_kept():
            self._go_back(dataclasses.replace(reading, gives_up=None), [first], self.rewinder.capture(reading.ranks))
        self._abandon()

    def _begin_cycle(self, reading: Reading) -> None:
        self._abandon()
        failure = self._catch_up(reading)
        keeper = stateful.counts_cycles(self.data, self.options.reread)
        if keeper is not None and "position" in self._to_load:
            stateful.load_between_cycles(keeper, self._to_load["position"])
        self._to_load, self._counted_on = {}, None
        attempt, self._opening = self._opening or {}, self.rewinder.capture(reading.ranks)
        if reading.is_saved or reading.ranks.size > 1:
            self.rewinder.files.put(attempt.get("files", {}))  # One that has given no batch may have read ahead.
            self._opening["files"] = self.rewinder.files.places()
        if self._lasting:
            self._opening["lasting"] = self._lasting
        opener = self._opener = Opener(reading, self._opening, None if self._is_restored else self._not_resumed)
        self.earlier.before_beginning(reading.things_under_way())
        if self._is_the_scripts(reading.ranks):
            opener.make()
            batches = opener.begin()
        else:
            batches = self.sharer.begin(opener, self._split)
        if failure is None and opener.is_open:
            self.earlier.after_beginning(reading.things_under_way())
            if self.earlier.cycles:
                batches = after_the_first(batches, reading.after_first_batch)
        self._use(opener, batches if failure is None else failure)

    def _catch_up(self, reading: Reading) -> Iterator[Any] | None:
        """Bring the data's iterators to where the last cycle has left them. An error waits in the result."""
        cycles = self._cycles_to_read_again(reading, opening=None)
        if not cycles:
            if self.earlier.is_behind:
                self.rewinder.begin_anew()
            self.earlier.is_behind = False
            return None
        now = self.rewinder.capture(reading.ranks)
        batches = self._go_back(reading, cycles, now)
        assert self._opener is not None
        if not self._opener.is_open:
            self._abandon()
            return batches
        del batches
        opener, self._opener = self._opener, None
        self._is_restored, self._not_resumed = False, opener.not_resumed
        opener.close()
        return None

    def _cycles_to_read_again(self, reading: Reading, opening: CycleStart | None) -> list[Cycle]:
        """Before the one that has begun so, or that is about to begin."""
        if not (self.earlier.is_behind and self.earlier.cycles) or self.options.trusts_streams:
            return []
        if not goes_on_from(self.earlier.cycles[-1], reading, opening):
            self.earlier.forget()
            return []
        if self._was_opened and not self.rewinder.can_begin_anew():
            self.earlier.is_behind = False
            reading.warn_inexact("its data keeps an iterator that has been read further. Build the pipe anew.")
            return []
        return self.earlier.cycles

    def _go_back(self, reading: Reading, cycles: list[Cycle], now: CycleStart) -> Iterator[Any]:
        """To the place in the last of those. An error waits in the result."""
        way_back = WayBack(cycles, functools.partial(self._reading_of, reading), now)
        try:
            with self.rewinder.others_kept():
                batches = way_back.batches()
            self.earlier.is_behind = False
            return batches
        except Exception as error:
            return raising(error)
        finally:
            self._opener = way_back.opener
            self._opener.put_back(now)

    def _reading_of(self, like: Reading, cycle: Cycle) -> Reading:
        reading = dataclasses.replace(like, cycle=cycle.number, before=cycle.before, turns=cycle.turns)
        reading.split, reading.is_in_order = Split(cycle.split), cycle.is_in_order
        self._give_seeds(reading)
        if not self._is_the_scripts(reading.ranks):
            self.sharer.resume(reading, cycle.place)
        return reading

    def _this_cycle(self, opening: CycleStart, place: Place) -> Cycle:
        split = (self._split or Split.SCRIPT).value
        return Cycle(self.cycle, opening, place, self._before, self.taken, split, self._is_in_order)

    def _resume_cycle(self, reading: Reading, opening: CycleStart, saved: CycleStart) -> None:
        if self._was_opened and inspection.reads_once(self.data) and not self.options.is_endless:
            raise CheckpointError(
                f"Stage {reading.loop.stage!r} cannot go back in its data: a {type(self.data).__name__} can be read "
                "only once. Hand Iteration the function that makes it, or build the pipe anew."
            )
        self._abandon()
        now = self.rewinder.capture(reading.ranks) | saved
        reading.split, reading.is_in_order = self._split or Split.SCRIPT, self._is_in_order
        if self._counted_on:
            opener = Opener(reading, opening, None)
            try:
                with self.rewinder.others_kept(), stateful.streams_kept(self.rewinder.iterable):
                    self._count_anew(opener)
            finally:
                opener.give_up()
                opener.put_back(now)
            self._split, self._is_in_order = reading.split, reading.is_in_order
        cycles = [*self._cycles_to_read_again(reading, opening), self._this_cycle(opening, self._to_load)]
        batches = self._go_back(reading, cycles, now)
        assert self._opener is not None
        self._use(self._opener, batches)

    def _use(self, opener: Opener, batches: Iterator[Any]) -> None:
        reading = opener.reading
        if self.rewinder.attributes is not None:
            batches = opener.noting_end(batches)
        if self.options.limit:
            allowed = lengths.turns_allowed(self.options.limit, reading.share.size, self._before)
            batches = itertools.islice(batches, max(0, allowed - self.taken))
        self.iterator = batches
        if self.may_have_workers:
            self._keep_workers_alive()

    def _give_seeds(self, reading: Reading) -> None:
        """With a limit, the batches of each cycle have the same."""
        reading.seed = randomness.derive(self._seed, reading.cycle)
        cycle = self._seed, 0 if self.options.limit else reading.cycle

        def seed_of(number: int) -> int:
            is_alike = reading.split is Split.BATCHES or (reading.split is Split.SCRIPT_IN_UNISON and number <= 0)
            is_own = not is_alike and (reading.ranks.size > 1 or reading.options.sharded)
            return randomness.derive(*cycle, reading.ranks.rank if is_own else None, number)

        reading.seeds = seed_of if self.options.seeded else None

    def _keep_workers_alive(self) -> None:
        """The cycle collector would close the workers' pipes before the iterator that must shut them down."""
        if not self._anchor:
            weakref.finalize(self, _let_go, self._anchor).atexit = False
        self._anchor[:] = self.rewinder.iterable, self.iterator, self._opener

    # Closing

    def close(self) -> None:
        """End the cycle."""
        self._keep_for_a_resume()
        self.iterator = self._opening = self.length = None
        self._anchor[:] = [x for x in self._anchor[:1] if not isinstance(x, Iterator)]  # That would keep its passes.
        opener, self._opener, self._to_load = self._opener, None, {}
        self._is_restored = bool(opener and opener.taps and opener.taps.left_by_saved_run)
        self._not_resumed = {} if opener is None else opener.not_resumed
        self._lasting = {} if opener is None else opener.close()
        self.cycle += 1
        self.taken = self._before = 0

    def _keep_for_a_resume(self) -> None:
        """Before the cycle ends, if it leaves something under way."""
        opener, earlier = self._opener, self.earlier
        if self._opening is None:
            return
        if earlier.first is None and self.rewinder.saves_streams_in_part():
            earlier.first = self._this_cycle(self._opening, {})._replace(before=0, turns=1)
        if opener is not None and opener.is_open:
            if opener.reading.is_saved:
                read_ahead.settle()
            if not opener.reading.is_gone_on_from():
                return
        place = self._place()
        if "under_way" in place:
            cycle = self._this_cycle(self._opening, place)
            earlier.add(cycle.with_no_quick_way() if place.get("has_threads") else cycle)  # A thread has one attempt.
            earlier.seconds += 0.0 if opener is None else opener.seconds

    def _abandon(self) -> None:
        if self._opener is not None:
            self._opener.abandon()
            self._is_restored = self.earlier.is_behind = True
        self._opener = self.iterator = None

    def give_back(self, batch: Any) -> None:
        """Make ``batch``, which was not processed, the next one again."""
        self.taken -= 1
        self.iterator = itertools.chain([batch], () if self.iterator is None else self.iterator)

    def lose_iterator(self) -> None:
        """After an error in the data, find the place again where that is possible."""
        if not inspection.reads_once(self.data):
            self._to_load = {key: value for key, value in self._place().items() if key != "position"}
            self._abandon()

    def bookmark(self, ranks: Ranks, with_position: bool, opens: bool = False) -> Bookmark:
        """What :meth:`rewind` needs to undo the reading that comes next."""
        place = self._place() if with_position else self._to_load
        return Bookmark(self.rewinder.capture(ranks, with_attributes=opens), place, self._was_opened)

    def rewind(self, ranks: Ranks, bookmark: Bookmark | None) -> None:
        """Be as before the latest batch was asked for. With no bookmark, only the iterator has changed."""
        self.drop_workers()
        self.iterator = None
        if bookmark is not None:
            self.rewinder.put_back(bookmark.generators, ranks)
            self._to_load = bookmark.place
            self._was_opened = bookmark.was_opened or inspection.reads_once(self.data)

    def drop_workers(self) -> None:
        """Let go of workers that may be dead. The next batch then finds its place again, as after a resume."""
        if not inspection.reads_once(self.data):
            read_ahead.settle()
            self._to_load = self._place()
            self._abandon()
            self._anchor.clear()
            self.rewinder.crews.dismiss()
            for loader in inspection.loaders_among([self.rewinder.iterable, *self.rewinder.loaders]):
                walk.drop_running_workers(loader)

    # State

    def _place(self) -> Place:
        if self._opener is not None and self._opener.is_open:
            return self._opener.place(self.taken)
        if self._to_load or not self._was_opened:  # Asking data that has not begun would start it.
            return self._to_load
        keeper = stateful.counts_cycles(self.data, self.options.reread)
        return {} if keeper is None or not self.yielded_nothing else {"position": keeper.state_dict()}

    def state_dict(self) -> dict[str, Any]:
        read_ahead.settle()
        rewinder, place = self.rewinder, self._place()
        source = {key: value for key, value in place.items() if key != "marks"}
        source |= {"data": rewinder.data_state(), "workers": rewinder.crews.records(rewinder.loaders)}
        state = CursorState(
            cycle=self.cycle,
            taken=self.taken,
            before=self._before,
            stride=self._stride,
            batch_size=inspection.batch_size_of(rewinder.iterable),
            seed=self._seed,
            opening=self._opening,
            marks=place.get("marks", {}),
            source=source | {"lasting": self._lasting, "open_files": rewinder.files.places()},
            split=self._split and self._split.value,
            is_in_order=self._is_in_order,
            reads_on=rewinder.reads_on,
            counted_on=self._counted_on,
            earlier=self.earlier.state_dict(),
        )
        return codec.encode(state._asdict(), "The state of the data")  # type: ignore[no-any-return]

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        state, rewinder = CursorState.of(codec.decode(saved)), self.rewinder
        self._abandon()
        self._is_restored = self._has_new_state = True
        self.earlier.is_behind |= not self._was_opened or self.cycle != state.cycle or state.opening is not None
        self.earlier.load_state_dict(state.earlier)
        self.cycle = state.cycle
        self.taken = state.taken
        self._before = state.before
        self._stride = state.stride
        self._saved_batch_size = state.batch_size
        self._seed = state.seed
        self._opening = state.opening
        self._split = Split(state.split) if state.split else None
        if self._split is None and state.stride > 1:  # Formats 1 and 2 tell it only by that.
            self._split = Split.BATCHES
        self._is_in_order = state.is_in_order
        self._counted_on = state.counted_on
        rewinder.reads_on = state.reads_on
        place = dict(state.source)
        rewinder.load_data_state(place.pop("data"))
        rewinder.crews.put(rewinder.loaders, place.pop("workers", {}))
        self._lasting, files = place.pop("lasting", {}), place.pop("open_files", {})
        if rewinder.files.can_go_back or not (state.opening or self.earlier.cycles):
            rewinder.files.put(files)
        self._to_load = place | {"marks": state.marks} if state.marks else place

    # Another number of ranks

    def change_ranks(self, before: int, now: int, stage: str | None, is_forced: bool) -> None:
        """Keep the place in the data, which ``before`` ranks had reached. The workers of each are new."""
        if not (
            self.earlier.count_for(now, before) or inspection.all_have_samplers(self.rewinder.loaders) or is_forced
        ):
            raise _split_by_the_script(stage, before, now)
        self.rewinder.crews.forget(self.rewinder.loaders)
        self._lasting, self._is_forced = {}, is_forced
        for key in ("workers", "lasting", "order", "stream"):
            (self._opening or {}).pop(key, None)  # type: ignore[misc]
        if self.data is None or self.yielded_nothing:
            self._split = None
            return
        is_of_one_rank = not (self._counted_on or (self._split or Split.SCRIPT).is_ours)
        self._count_in_batches(before if is_of_one_rank else 1)
        self._counted_on = self._counted_on or before

    def _count_in_batches(self, readers: int) -> None:
        """Those of all ranks, in place of the turns of each of so many readers. They may have another size now."""
        batches = (self._before + self.taken * self._stride) * readers
        size = inspection.batch_size_of(self.rewinder.iterable)
        if size and self._saved_batch_size and size != self._saved_batch_size:
            batches = max(1, batches * self._saved_batch_size // size)
            self._to_load = {key: value for key, value in self._to_load.items() if key == "position"}
        elif self._to_load.get("taps"):
            self._to_load = {}
        self._before, self.taken = batches, 0

    def _count_anew(self, opener: Opener) -> None:
        """Find out who splits the data now, and what the saved count means then."""
        reading, ranks, before = opener.reading, opener.reading.ranks, self._counted_on or 1
        was_split = before > 1 and not reading.split.is_ours
        reading.split, reading.is_in_order = Split.SCRIPT, False
        if not self._is_the_scripts(ranks):
            self.sharer.judge_anew(opener, was_split)
        is_split = ranks.size > 1 and not reading.split.is_ours
        if was_split or is_split:
            if not (self._is_forced or self.options.is_endless or opener.has_numbered_batches()):
                raise _split_by_the_script(reading.loop.stage, before, ranks.size)
            self._before //= ranks.size if is_split else 1
            self._to_load = {}
        self._counted_on = None


def _split_by_the_script(stage: str | None, ranks_before: int, ranks: int) -> CheckpointError:
    return CheckpointError(
        f"The script splits the stream of stage {stage!r} among the ranks, and the saved run had {ranks_before} of "
        f"them, not {ranks}. So its place cannot be kept: some samples would come twice, and others never. Resume on "
        f'{ranks_before}; or go on all the same, with Checkpoint(..., resume="force").'
    )


def _let_go(anchor: list[Any]) -> None:
    """An open pass is part of a cycle of references, which would take the loader's own workers with it."""
    for opener in anchor[2:]:
        opener.abandon(waits=False)
    anchor.clear()

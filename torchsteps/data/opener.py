"""Beginning a cycle, and trying the ways back into one."""

import functools
import itertools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from ..ranks.group import Ranks
from ..support import iterators, read_ahead
from ..support.containers import going_on
from . import inspection
from .cursor_state import CycleStart, Place, without_marks
from .draws import Draws
from .iterator_memory import IteratorMemory, watch_feeders
from .leftovers import Leftovers
from .loaders.rehearsal import Rehearsal
from .loaders.tap import drop_begun_passes
from .loaders.taps import Taps
from .ranks import orders
from .ranks.dealing import Split, dealt, each_inside, own_kept_apart
from .ranks.unseeded import CommonSeeds
from .reading import Reading, Way
from .sources.kinds_of_data import source_of
from .sources.source import Source


class Opener:
    """Serves one cycle.

    Args:
        not_resumed: See ``Taps``. None if a state has been loaded, so that no pass is left from the last cycle.
    """

    def __init__(self, reading: Reading, opening: CycleStart, not_resumed: dict[int, Any] | None) -> None:
        self.reading, self.opening = reading, opening
        self._is_restored, self._not_resumed = not_resumed is None, not_resumed or {}
        self.rewinder = reading.rewinder
        self.source: Source | None = None
        self.taps: Taps | None = None
        self.is_open = False  # The source has got to its place.
        self._end: list[bool] = []  # It gets an item as this rank's batches end.
        self._leftovers = self.rewinder.leftovers if reading.is_saved or reading.ranks.size > 1 else Leftovers({})
        self._leftovers.begin_cycle()

    def make(self, place: Place | None = None, way: Way = Way.REREAD) -> None:
        """Have the data ready to be read: call its function, and tell it the epoch."""
        reading, rewinder = self.reading, self.rewinder
        if self.opening.get("drops_begun"):
            drop_begun_passes(rewinder)
        lasting = self._kept_passes(way)
        self._told: list[Any] = []
        vars(self).pop("common_seeds", None)
        self.taps = Taps(reading, (place or {}).get("taps"), way, lasting)
        order = self.opening.get("order", {})
        if order:
            orders.put(order, self._ordered_things(is_made=False))
        if inspection.is_factory(rewinder.data):
            self._tell_epoch(*rewinder.named_here_only)
            rewinder.components.note_new_source()
            with (Ranks() if reading.options.sharded else reading.ranks).in_unison(), self.taps:
                made = rewinder.iterable = rewinder.data()
                is_compared = reading.ranks.size > 1 and isinstance(made, Iterator)  # with other states in generators
                if is_compared and watch_feeders(made, rewinder.known, self.taps.threads_before):
                    read_ahead.settle()
            if made is None or inspection.is_factory(made):
                raise TypeError(f"The data function returned {made!r}. It must return or yield the batches.")
            inspection.check_data(made)
            if order:
                orders.put(order, self._ordered_things(is_made=True))
        if "stream" in self.opening:
            Draws(rewinder.generators()).restore(self.opening["stream"])
        if self._is_restored and not inspection.is_sequence(rewinder.iterable):
            rewinder.claim_generators()
        self._tell_epoch(rewinder.iterable)

    def _kept_passes(self, way: Way) -> dict[int, Any]:
        """A wrapper may go on with those, or begin others. For a quick way into one loader it does not matter."""
        if not self._is_restored:
            return self._not_resumed
        kept: dict[int, Any] = self.opening.get("lasting", {})
        if self.reading.is_a_trial or all(place["has_lasted"] for place in kept.values()):
            return {number: place | {"has_lasted": True} for number, place in kept.items()}
        if way is not Way.REREAD and len(self.rewinder.loaders) == 1:
            return {number: place for number, place in kept.items() if place["has_lasted"]}
        return self._as_rehearsed(kept)

    def _as_rehearsed(self, kept: dict[int, Any]) -> dict[int, Any]:
        loaders = self.rewinder.loaders
        unsure = {loader for number, loader in enumerate(loaders) if number in kept and not kept[number]["has_lasted"]}
        going_on = Rehearsal(self.reading).loaders_that_last(unsure)
        self.rewinder.begin_anew()
        self.rewinder.put_back(self.opening, self.reading.ranks)
        numbers = [number for number, loader in enumerate(loaders) if loader in going_on]
        return kept | {number: kept[number] | {"has_lasted": True} for number in kept.keys() & numbers}

    def _tell_epoch(self, *things: Any) -> None:
        self._told += self.reading.tell_epoch(*things, but=self._told)

    def things_in_use(self) -> dict[str, Any]:
        """Those of :meth:`_ordered_things` that this cycle may read."""
        if not inspection.is_factory(self.rewinder.data):
            return self._ordered_things(is_made=False)
        made = self._ordered_things(is_made=True)
        if inspection.has_numbered_batches(self.rewinder.iterable):
            return made
        return made | self._ordered_things(is_made=False)

    def _ordered_things(self, is_made: bool) -> dict[str, Any]:
        """The loaders and the like whose batches have numbers, by name: the data's, or those that its function made."""
        rewinder = self.rewinder
        if not is_made:
            things = [rewinder.data] if inspection.has_numbered_batches(rewinder.data) else rewinder.loaders
        elif inspection.has_numbered_batches(rewinder.iterable):
            things = [rewinder.iterable]
        else:
            things = [loader for loader in rewinder.loaders_in_use() if loader not in rewinder.loaders]
        return {f"{'made' if is_made else 'given'} {number}": thing for number, thing in enumerate(things)}

    def has_numbered_batches(self) -> bool:
        """Whether the data has, or all the loaders that it holds have. If not, it is a stream."""
        rewinder = self.rewinder
        if rewinder.iterable is None and inspection.is_factory(rewinder.data):
            self.make_again()
        return inspection.has_numbered_batches(rewinder.iterable) or inspection.all_have_samplers(
            rewinder.loaders_in_use()
        )

    def close(self) -> dict[int, Any]:
        """End the cycle. Returns what :meth:`Taps.close` does."""
        if self.source is not None:
            with read_ahead.of_this_thread().with_no_step():  # A wrapper may wait for its thread to end.
                self.source.close()
        self.source, self.is_open = None, False
        self._leftovers.end_cycle()
        if inspection.is_factory(self.rewinder.data) and isinstance(self.rewinder.iterable, Iterator):
            self.rewinder.iterable = iter(())  # It may hold a pass over a loader, which is over now.
        if self.taps is None:
            return {}
        lasting = self._unread_passes(self.taps) | self.taps.close()
        return {} if self._leftovers.has_lasting_thread else lasting  # Its queue is not saved with their places.

    @property
    def not_resumed(self) -> dict[int, Any]:
        """See ``Taps``."""
        return {} if self.taps is None else self.taps.not_resumed

    def _unread_passes(self, taps: Taps) -> dict[int, Any]:
        """A wrapper that chooses among its loaders may leave one out for a whole cycle."""
        return {number: place for number, place in self.opening.get("lasting", {}).items() if not taps.has_read(number)}

    def make_again(self, place: Place | None = None, way: Way = Way.REREAD) -> None:
        self.give_up()
        rewinder = self.rewinder
        rewinder.put_back(self.opening, self.reading.ranks)
        rewinder.files.put(self.opening.get("files", {}))
        has_begun = inspection.reads_once(rewinder.data) and iterators.call_that_made(rewinder.iterable) is None
        if has_begun and not self.reading.has_one_attempt:
            rewinder.iterable = rewinder.template()
        self.make(place, way)

    def give_up(self) -> None:
        """End an attempt that another will follow."""
        if self.source is not None:
            self.source.let_threads_end()
        self.abandon()

    def abandon(self, waits: bool = True) -> None:
        """``waits``: for the data's threads, which must not run on into the next attempt."""
        if self.source is not None:
            with read_ahead.of_this_thread().with_no_step():
                self.source.close(abandons=True)
        if waits and self.taps is not None:
            read_ahead.settle()
        if self.taps is not None:
            self._is_restored = True
            self.taps.close(abandons=True)
            if waits:
                self._leftovers.has_own_threads |= self.taps.has_own_threads
                self._leftovers.empty_queues()
        self.source = self.taps = None
        self.is_open = False

    def _open(self, place: Place, way: Way) -> Iterator[Any] | None:
        """The source's batches. :meth:`own_part` is yet to be taken."""
        assert self.taps is not None
        reading = self.reading
        source = self.source = source_of(self.rewinder.iterable, reading, self.taps, place)
        is_in_unison = reading.split is Split.SCRIPT_IN_UNISON or self._is_dealt_here
        with self.in_unison() if is_in_unison else nullcontext():
            batches = source.open(place, way)
        return None if batches is None else self.rewinder.watch_loads(batches)

    @functools.cached_property
    def common_seeds(self) -> CommonSeeds:
        """Those of this attempt."""
        return CommonSeeds(self.reading.seed)

    @contextmanager
    def in_unison(self) -> Iterator[None]:
        """Inside, all ranks have the same random numbers. The data's threads read ahead before it ends."""
        is_shared = self.reading.split is Split.BATCHES and self.reading.ranks.size > 1
        with self.reading.ranks.in_unison(), self.common_seeds.in_force() if is_shared else nullcontext():
            yield
            if self.reading.ranks.size > 1:
                read_ahead.settle(in_haste=True)

    @property
    def _is_dealt_here(self) -> bool:
        return self.reading.split is Split.BATCHES and self.source is not None and not self.source.deals

    def own_part(self, batches: Iterator[Any]) -> Iterator[Any]:
        if not self._is_dealt_here:
            return batches
        batches = own_kept_apart(each_inside(batches, self.in_unison), self.reading.ranks)
        return dealt(batches, self.reading.ranks, inspection.drops_last(self.rewinder.iterable))

    def begin(self) -> Iterator[Any]:
        """An error waits in the result until its first batch is asked for."""
        try:
            batches = self._open({}, Way.REREAD)
        except Exception as error:
            return raising(error)
        assert batches is not None
        self.is_open = True
        return batches

    def resume(self, place: Place) -> Iterator[Any]:
        """This rank's batches. The generators and the data's attributes are left anywhere."""
        attempts, batches, follows_a_cycle = self._attempts(place), None, not self._is_restored
        while batches is None:
            self.give_up()
            if not follows_a_cycle:
                self.rewinder.begin_anew()
            self.make_again(*(attempt := next(attempts)))
            batches = self._open(*attempt)
        self.is_open = True
        return self.own_part(batches)

    def _attempts(self, place: Place) -> Iterator[tuple[Place, Way]]:
        yield from ((place, Way(way)) for way in place.get("ways", ()))
        if place.get("has_threads") and place.get("marks"):
            yield without_marks(place) | {"may_fail": not self.reading.has_one_attempt}, Way.REREAD
        yield place, Way.REREAD

    def put_back(self, saved: CycleStart) -> None:
        """After :meth:`resume`. Workers stay if it is reading them, or if their streams hold what it has read again."""
        with nullcontext() if self.source is None else self.source.while_generators_come_back():
            in_use = [] if self.taps is None else [line.loader for line in self.taps.lines]
            if self.is_open and self.reading.earlier.cycles and not self._can_begin_anew:
                in_use += [loader for loader in self.rewinder.loaders if not inspection.has_sampler(loader)]
            self.rewinder.put_back(saved, self.reading.ranks, but_workers_of=in_use)

    def place(self, turns: int) -> Place:
        assert self.source is not None
        place, reading = self.source.place(turns), self.reading
        if not reading.is_gone_on_from():
            return place
        remembered = self.what_is_remembered()
        if reading.earlier.seem_needed and (remembered is None or not self._can_begin_anew):
            reading.note_time_to_read_again(reading.earlier.seconds + self.seconds)
        return place | {"under_way": remembered, "left_in": self._left_in(place), "is_at_end": bool(self._end)}

    def _left_in(self, place: Place) -> list[Any] | None:
        """None if a thread may read one of the iterators. A stand-in would end it, and leave its reader waiting."""
        under_way, known = self.rewinder.under_way, self.rewinder.known
        if under_way is None:
            return None
        if place.get("has_threads") and not all(IteratorMemory(x, known).is_fed for x in under_way.things().values()):
            return None
        return under_way.places()

    @functools.cached_property
    def _can_begin_anew(self) -> bool:
        return self.rewinder.can_begin_anew()

    @property
    def seconds(self) -> float:
        return 0.0 if self.source is None else self.source.seconds

    def what_is_remembered(self) -> dict[str, int | None] | None:
        """By the iterators that the data holds. None unless a late cycle could lead new ones to the same."""
        assert self.source is not None
        remembered = self.source.what_is_remembered()
        return None if None in remembered.values() else remembered

    def noting_end(self, batches: Iterator[Any]) -> Iterator[Any]:
        return itertools.chain(going_on(batches), iter(functools.partial(self._end.append, True), None))


def raising(error: Exception) -> Iterator[Any]:
    yield from ()
    raise error

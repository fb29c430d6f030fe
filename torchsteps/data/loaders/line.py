"""One pass over a loader, as a wrapper has pulled it."""

import collections
import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from torch.utils.data import DataLoader

from ...ranks.group import Ranks
from ...support.errors import CheckpointError
from ...support.randomness import RandomState
from .. import inspection
from ..draws import Draws
from ..ranks import orders
from ..reading import Reading, Way
from .calls import Calls
from .laps import Lap
from .loader_pass import MOST_STEPS_BACK, LoaderPass
from .worker_state import WorkerState

END = object()


class Missed(CheckpointError):
    def __str__(self) -> str:
        return "The data does not get back to its saved place. Resume with the same data and number of workers."


class Line:
    """A resume has the wrapper make its latest batch again, so the place is before the batches that went into that.

    Attributes:
        pulls: With the one that has found the end.
        most_pulls: For one batch of the wrapper's.
        was_begun: Whether it goes on with a pass that the script has begun, whose sampler cannot start again.
        has_lasted: Whether it has gone on from one cycle into the next.
        is_threaded: Whether a thread of the wrapper's reads it ahead. Each batch is then taken to make one of the
            wrapper's, and that thread notes the place before each.
    """

    def __init__(
        self, loader: DataLoader[Any], reading: Reading, share: Ranks, calls: Calls, lap: Lap, begun: Any = None
    ) -> None:
        self.lap = lap
        self.loader_pass = LoaderPass(loader, reading, share, begun=begun)
        self.was_begun, self._share = begun is not None, share
        self._own_random: RandomState = {}  # as it began, if its keys are not drawn from those of the ranks
        self._prefetched_given = 0
        self.tap: Callable[[], Any] = lambda: None  # a weak reference to what the wrapper holds
        self.pulls = 0
        self.most_pulls = self._first_pulls = 1
        self._is_in_first_call, self._has_resumed = True, False
        self.has_ended = self.has_lasted = False
        self.is_threaded = calls.is_in_other_thread
        self.loader, self._reading = loader, reading
        self._order: dict[str, Any] = {}
        self._opening: Any = None
        self._draws = Draws(reading.rewinder.generators())
        self._follows_dataset = not (loader.num_workers or inspection.loads_without_chance(loader))
        self._states = collections.deque[Any](maxlen=MOST_STEPS_BACK)  # of the generators and the dataset, in each pull
        self._to_restore: dict[int, Any] = {}
        self._real_from = 0
        self._first_real: list[Any] = []  # the batch, and the generators after it
        self.join(calls)

    def join(self, calls: Calls) -> None:
        """Begin a cycle."""
        self._calls = calls
        self._first_call = self._latest_call = calls.first_of_new_pass(self.loader)
        self._places_ahead: dict[int, dict[str, Any] | None] = {}  # by the call that gets the batch
        self._pulls_in_call = 0
        self._pulls_before, self._prefetched_before = self.pulls, self._prefetched_given

    @property
    def is_idle(self) -> bool:
        """Whether the wrapper's latest batch has taken none of these."""
        return self._latest_call != self._calls.count and not self.is_threaded

    @property
    def is_over(self) -> bool:
        return self.tap() is None or self.has_ended

    @property
    def next_call(self) -> int:
        """The one that will get the next batch that a thread takes."""
        return self._first_call + self.batches_in_cycle

    @property
    def is_behind(self) -> bool:
        """Whether it is over, and none of its batches is still in a queue."""
        return self.is_over and (not self.is_threaded or self.next_call <= self._calls.count)

    @property
    def is_to_come(self) -> bool:
        """Whether a thread has begun it after all the batches that have come out of the wrapper."""
        return self._first_call > max(self._calls.count, 1)

    @property
    def batches_in_cycle(self) -> int:
        return self.loader_pass.handed - self._pulls_before + self._prefetched_given - self._prefetched_before

    def begin(self, first: int) -> None:
        if self._reading.is_saved:
            self._opening = self._reading.rewinder.capture(self._reading.ranks, with_attributes=not self.is_threaded)
            self._own_random = {} if self._share is self._reading.ranks else self._share.shared_random
            self._order = orders.state_of(self.loader, with_integers=True)  # The data may not lead to this loader.
        self.loader_pass.open(first)

    def resume(self, place: Mapping[str, Any], way: Way, more_stand_ins: int = 0) -> None:
        rewinder, ranks = self._reading.rewinder, self._reading.ranks
        self._opening, self.most_pulls, self.has_lasted = place["opening"], place["most_pulls"], place["has_lasted"]
        self._first_pulls, self._has_resumed = place["first_pulls"], True
        self._pulls_before, self._order = place["pulls_before"], place["order"]
        self._prefetched_before = self._prefetched_given = place["prefetched_before"]
        self.pulls = start = place["pass"]["handed"]
        now = rewinder.capture(ranks, with_attributes=way is Way.REREAD)
        rewinder.put_back(self._opening, ranks)
        orders.put_into(self.loader, self._order)
        self._own_random = place["own_random"]
        self._share.shared_random = self._own_random or self._share.shared_random
        if not self.loader_pass.resume(place["pass"], is_only_way=self.was_begun or way is Way.REREAD):
            raise Missed
        self._to_restore = dict(enumerate(place["generators"], start))
        if way is Way.STAND_INS and place["is_threaded"]:
            self.is_threaded, self._first_call = True, place["first_call"]
        self._draws = Draws(rewinder.generators_for(self.loader))
        if way is Way.STAND_INS and start > self._pulls_before - more_stand_ins:
            self._first_real = [self._pull(), self._draws.capture()]
            self._real_from, self.pulls = start, self._pulls_before - more_stand_ins
        elif way is Way.JUMP:
            while self.pulls < place["needed_from"]:
                with suppress(Exception):  # The wrapper has dealt with that one.
                    self._pull()
        rewinder.put_back(now, ranks)

    def close(self, abandons: bool = False) -> None:
        self.loader_pass.close(abandons)

    @property
    def draws_in_thread(self) -> bool:
        return self.is_threaded and self._follows_dataset

    @property
    def swaps_generators(self) -> bool:
        """Whether the next batch needs keys that ranks draw from the generators they share."""
        return self._share.size > 1 and self.loader_pass.may_draw_keys

    def take(self) -> Any:
        """The next batch, or ``END``."""
        if self._prefetched_given < len(self.loader_pass.prefetched):
            self._prefetched_given += 1
            return self.loader_pass.prefetched[self._prefetched_given - 1]
        if self._calls.is_in_other_thread:
            self.is_threaded = True
            self._calls.note_reading(self)
        elif not self.is_threaded:
            self._count_pull()
        if not self._first_real:
            return END if self.has_ended else self._pull()
        self.pulls += 1
        if self.pulls <= self._real_from:
            return copy.deepcopy(self._first_real[0])
        (batch, generators), self._first_real = self._first_real, []
        self._draws.restore(generators)
        return batch

    def _count_pull(self) -> None:
        if self._latest_call != max(self._calls.count, 1):
            self._latest_call, self._pulls_in_call = self._calls.count, 0
            self._is_in_first_call = False
        self._pulls_in_call += not self.has_ended
        self.most_pulls = max(self.most_pulls, self._pulls_in_call)
        if self._is_in_first_call and not self._has_resumed:
            self._first_pulls = max(self._first_pulls, self._pulls_in_call)

    def _pull(self) -> Any:
        """The generators are noted once the keys are drawn, as a resume has those already."""
        if not self.loader_pass.has_workers:
            self.loader_pass.look_ahead()
            self._note_generators()
        try:
            batch = next(self.loader_pass, END)
        finally:
            if self.loader_pass.has_workers:
                self._note_generators()
            self.pulls += 1
        self.has_ended = batch is END
        if self.is_threaded and self._reading.is_saved and not self.has_ended:
            self._note_place_ahead()
        return batch

    def _note_place_ahead(self) -> None:
        for call in [call for call in self._places_ahead if call < self._calls.count]:
            del self._places_ahead[call]
        self._places_ahead[self.next_call - 1] = self._place_at(self.loader_pass.handed - 1)

    def _note_generators(self) -> None:
        if not (self._reading.is_saved or self._to_restore):
            return
        if (saved := self._to_restore.pop(self.pulls, None)) is not None:
            generators, of_dataset = saved
            self._draws.restore(generators)
            if of_dataset is not None:  # Last, as it follows a generator that a resume has replaced in its attribute.
                self.loader_pass.put_in_process(WorkerState.of(of_dataset))
        of_dataset = self.loader_pass.state_in_process() if self._follows_dataset else None
        self._states.append((self._draws.capture(), of_dataset))

    @property
    def noted_generators(self) -> list[RandomState]:
        """Their states at the latest pulls."""
        return [generators for generators, _ in list(self._states)]

    def place(self) -> dict[str, Any] | None:
        """None if the wrapper is further ahead than can be followed."""
        if self.is_threaded:
            return self._places_ahead.get(self._calls.count)
        start = self.pulls - self.most_pulls
        place = self._place_at(max(self._pulls_before, min(start, self.loader_pass.handed - 1)))  # One is to copy.
        return place and place | {"needed_from": self.pulls - self._pulls_for_latest()}

    def _pulls_for_latest(self) -> int:
        """How many a new iterator of the wrapper's takes for that batch. Its first shows how far it reads ahead."""
        if self.is_idle:
            return 0
        return self._pulls_in_call if self._is_in_first_call else max(self._pulls_in_call, self._first_pulls)

    def place_for_next_cycle(self) -> dict[str, Any] | None:
        place = self._place_at(self.pulls)
        if place is None:
            return None
        place |= {"pulls_before": self.pulls, "prefetched_before": self._prefetched_given}
        return place | {"is_used_up": self.loader_pass.is_used_up}

    def _place_at(self, start: int) -> dict[str, Any] | None:
        back, pulled_since = self.loader_pass.handed - start, self.pulls - start
        if not self.loader_pass.can_go_back(back) or pulled_since > len(self._states):
            return None
        return {
            "opening": self._opening,
            "order": self._order,
            "pass": self.loader_pass.place(back),
            "pulls": self.pulls,
            "is_threaded": self.is_threaded,
            "first_call": self._first_call,
            "pulls_before": self._pulls_before,
            "was_begun": self.was_begun,
            "is_dealt": self._share.size > 1,
            "own_random": self._own_random,
            "lap": self.lap,
            "prefetched_before": self._prefetched_before,
            "first_pulls": self._first_pulls,
            "most_pulls": self.most_pulls,
            "has_lasted": self.has_lasted,
            "generators": [self._states[-number] for number in range(pulled_since, 0, -1)],
        }

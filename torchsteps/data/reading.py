"""How one cycle is to be read."""

import enum
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..ranks.group import Ranks
from ..results.run_state import Loop
from ..support.errors import CheckpointError, warn
from . import components, inspection
from .cursor_state import CycleStart
from .earlier_cycles import EarlierCycles
from .iterator_memory import IteratorMemory
from .ranks.dealing import Split
from .rewinder import Rewinder

Seeds = Callable[[int], int]  # the seed of each batch, by its number. Number -1 is the start of the iterator.
LONG_SECONDS = 60.0
_SECONDS_TO_JUDGE_BY = 1.0
_END = object()
_GIVE_IT_A_STATE = (
    "Give the stream a state_dict and a load_state_dict, and shuffle it with ts.Shuffled in place of a buffer of its "
    "own."
)
_MAKE_IT_ANEW = (
    "It keeps an iterator from cycle to cycle: make that anew in each, or hand it to Iteration itself, with batches=."
)


class GaveUp(Exception):
    """A signal has come while the cursor was looking for its place."""


class Way(enum.StrEnum):
    """Back into a cycle, the quickest first. The values are stored."""

    JUMP = "jump"
    STAND_INS = "stand-ins"  # A wrapper runs from its start, but its loaders give it copies of one batch.
    REREAD = "reread"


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

    @property
    def trusts_streams(self) -> bool:
        return self.reread is False or self.is_endless


@dataclass
class Reading:
    """What the source of a cycle is told."""

    options: Options
    ranks: Ranks
    loop: Loop
    rewinder: Rewinder
    earlier: EarlierCycles
    is_saved: bool  # so that keeping track of the place pays
    gives_up: Callable[[], bool] | None  # asked before each batch that is read again, while the cycle is being opened
    cycle: int
    seed: int  # the same on all ranks, and another in each cycle
    seeds: Seeds | None = None
    split: Split = Split.SCRIPT
    is_in_order: bool = False  # A loader is read in the order of its dataset, and not by its sampler.
    before: int = 0  # batches that were read with another number of ranks, or another batch size
    turns: int = 0  # made since
    data_at_save: CycleStart = field(default_factory=CycleStart)  # type: ignore[assignment]  # in a resume
    is_a_trial: bool = False  # Another way back will follow if this one is not exact.
    has_missed: bool = False  # in a trial

    @property
    def share(self) -> Ranks:
        """The ranks among which we deal the batches."""
        return self.ranks if self.split.is_ours else Ranks()

    @property
    def done(self) -> int:
        """How many of the data's batches lie behind. A wrapper of loaders that we deal gives only this rank's."""
        return self.before + self.turns * (self.ranks.size if self.split is Split.BATCHES else 1)

    @property
    def has_one_attempt(self) -> bool:
        """Whether the data can be read only once, and no other can be made that begins as this cycle did."""
        rewinder = self.rewinder
        if rewinder.leftovers.has_lasting_thread or not rewinder.files.can_go_back:
            return True
        return inspection.reads_once(rewinder.data) and (rewinder.template is rewinder.data or self.cycle > 0)

    def tell_epoch(self, *things: Any, but: list[Any]) -> list[Any]:
        """Returns the parts that have been told. With a limit, each cycle is to have the same batches."""
        if not self.options.set_epoch:
            return []
        return components.tell_epoch(things, 0 if self.options.limit else self.cycle, but)

    def things_under_way(self) -> dict[str, Any]:
        """Those that a resume has to bring to their places."""
        return {} if self.options.trusts_streams else self.rewinder.things_under_way()

    def after_first_batch(self) -> None:
        self.earlier.after_first_batch(self.things_under_way())

    def what_is_remembered(self, known: Collection[int]) -> dict[str, int | None]:
        """A fingerprint of each of those, by its name. None for one that cannot be seen whole."""
        things = self.things_under_way()
        return {name: IteratorMemory(thing, known).whole_fingerprint() for name, thing in things.items()}

    def is_gone_on_from(self) -> bool:
        """Whether the next cycle may go on with what this one leaves in the data."""
        return bool(self.earlier.cycles or self.things_under_way())

    def read_again(self, iterator: Iterator[Any], count: int, before_each: Callable[[int], None] | None = None) -> None:
        """Read so many batches and drop them, under a bar."""
        began = None
        try:
            for number in range(count):
                if self.gives_up is not None and self.gives_up():
                    raise GaveUp
                self.loop.replayed = number, count
                if before_each is not None:
                    before_each(number)
                if next(iterator, _END) is _END:
                    return self._ended_early(number, count)
                began = began or time.monotonic()  # The first batch may have had to wait for workers.
                if (seconds := time.monotonic() - began) > _SECONDS_TO_JUDGE_BY:
                    self.note_time_to_read_again(seconds * count / number)
        finally:
            self.loop.replayed = None

    def _ended_early(self, number: int, count: int) -> None:
        """A rank may have gone without a batch in some turns, and a count in other batches may be rounded up."""
        if self.ranks.size == 1 and not self.before:
            raise CheckpointError(
                f"The data of stage {self.loop.stage!r} ended after {number} batches, but the saved run had read "
                f"{count}. Resume with the same data, or start anew in another folder."
            )

    def note_time_to_read_again(self, seconds: float) -> None:
        """It warns once for each stage."""
        if seconds > LONG_SECONDS and self.ranks.rank == 0 and not self.earlier.has_warned_of_time:
            self.earlier.has_warned_of_time = True
            cure = _MAKE_IT_ANEW if self.earlier.seem_needed else _GIVE_IT_A_STATE
            warn(
                f"To resume stage {self.loop.stage!r} from here, its data has to be read again from the start, which "
                f"takes about {seconds:.0f} seconds, and longer as it goes on. {cure}"
            )

    def warn_inexact(self, cause: str) -> None:
        self.has_missed = True
        if not self.is_a_trial:
            warn(f"The resume of stage {self.loop.stage!r} may not be exact: {cause}")

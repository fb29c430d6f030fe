"""What the command tells each process of the script, and what that tells it back."""

import enum
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple


class Sort(enum.IntEnum):
    """What a value is, in the order in which it is suspected of a difference."""

    WEIGHTS = enum.auto()
    STATE = enum.auto()
    GENERATOR = enum.auto()
    # A difference in these four may explain another, but is none by itself.
    IGNORED = enum.auto()
    BUFFER = enum.auto()  # one that the next update replaces with that of another rank
    DATA = enum.auto()
    BATCHES = enum.auto()
    LOSSES = enum.auto()  # of a stage's batches
    HISTORY = enum.auto()


class ValueName(NamedTuple):
    sort: Sort
    text: str
    rank: int | None = None  # in a trace of several ranks


Values = dict[ValueName, bytes]  # digests


class Copy(NamedTuple):
    """One rank's copy of a weight, or of a shard of it."""

    name: str
    ranks: tuple[int, ...]  # all that should have the same values
    digest: bytes


Key = tuple[int, ...]  # tells one batch boundary of a run from all others


@dataclass
class Moment:
    """A batch boundary."""

    key: Key
    step: int
    epoch: int
    stage: str  # empty between stages
    batch: int
    trains: bool
    stepped: bool
    values: Values  # of attributes, only those that are no longer as the script made them
    is_end: bool = False  # After its last boundary, the run has finished.
    copies: dict[int, list[Copy]] = field(default_factory=dict)  # by rank

    def __str__(self) -> str:
        if not self.stage:
            where = f"the end of epoch {self.epoch}" if self.epoch else "the start"
            return f"step {self.step} ({where})"
        return f"step {self.step} (epoch {self.epoch + 1}, batch {self.batch} of stage {self.stage!r})"


@dataclass
class Order:
    script: str
    arguments: list[str]
    steps: int
    scratch: Path
    ranks: int | None = None  # None for no launcher
    folder: Path | None = None  # the one that the script gives its Checkpoint, once that is known
    stop: Key | None = None
    steps_in_pass: dict[tuple[str, int], int] = field(default_factory=dict)  # so far, by stage and pass

    @property
    def run_folder(self) -> Path:
        return self.scratch / "run"

    @property
    def start_folder(self) -> Path:
        """It is emptied for each start of the script."""
        return self.scratch / "start"

    @property
    def file(self) -> Path:
        return self.start_folder / "order"

    @property
    def statuses_file(self) -> Path:
        return self.start_folder / "statuses"

    def files_of(self, rank: int) -> "RankFiles":
        return RankFiles.beside(self.file, rank)


class RankFiles(NamedTuple):
    pid: Path
    output: Path
    trace: Path
    temporary: Path  # It names the folder that multiprocessing removes only at a normal exit.

    @classmethod
    def beside(cls, order_file: Path, rank: int) -> "RankFiles":
        return cls(*(order_file.with_name(f"{name}-{rank}") for name in cls._fields))


@dataclass
class ProcessTrace:
    """What one process has seen, or all the ranks of one start."""

    line: str = ""  # where the script calls run()
    first: Values = field(default_factory=dict)  # the attributes as the script made them
    moments: list[Moment] = field(default_factory=list)  # The first is before any batch, and after a resume.
    steps_in_pass: dict[tuple[str, int], int] = field(default_factory=dict)
    folder: Path | None = None
    has_read_folder: bool = False  # before it was known to be the run's
    stages: list[str] = field(default_factory=list)
    cut: set[str] = field(default_factory=set)  # the stages whose passes were ended early
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    failed: bool = False  # with an error, which is in the output
    follows_another: bool = False  # Its error only says that another rank has failed.
    lacks_launcher: bool = False  # Its error looks like that.
    ended_at: float = 0.0
    obstacle: str | None = None  # why the script cannot be verified

    def value(self, moment: Moment, name: ValueName) -> bytes | None:
        return moment.values.get(name, self.first.get(name))

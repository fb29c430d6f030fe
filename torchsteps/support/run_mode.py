"""How a run differs from a plain ``run()``: under ``check()``, ``find_lr``, ``seek()`` and ``torchsteps verify``."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

VERIFY_VARIABLE = "TORCHSTEPS_REHEARSAL"  # Set for a script under verify, so that the processes it starts know too.


class Supervisor(Protocol):
    """Has a say in each run of the process. ``torchsteps verify`` has one."""

    def join(self, run: Any) -> list[Any]:
        """More pieces for an ``ActiveRun`` that has been wired."""

    def leave(self, run: Any, error: BaseException | None) -> None:
        """Called when the run has been torn down."""

    def to_write(self, folder: Path) -> Path:
        """Where a run's folder really is."""

    def to_read(self, folder: Path) -> Path:
        """Where a folder that the script reads really is."""


@dataclass(frozen=True)
class Mode:
    """Each run has one, as ``run.mode``."""

    writes: bool = True  # whether pieces may write files and logs
    is_undone: bool = False  # whether all that the run does is put back afterwards
    most_batches: int | None = None  # of each pass
    heeds_stops: bool = True  # If not, only a signal or a final stop ends the run.
    supervisor: Supervisor | None = None

    @property
    def is_check(self) -> bool:
        """Whether the run is too short to mean anything, and only shows what would fail."""
        return self.most_batches is not None

    def within(self, outer: "Mode") -> "Mode":
        """This mode, for a run that starts where ``outer`` holds."""
        return replace(self, writes=self.writes and outer.writes, supervisor=outer.supervisor)


RUN = Mode()
CHECK = Mode(writes=False, is_undone=True, most_batches=2)
FIND_LR = Mode(is_undone=True)
SEEK = Mode(writes=False, heeds_stops=False)
VERIFY = Mode(writes=False)

_of_process = RUN


def of_process() -> Mode:
    """The mode that all runs of this process are within."""
    return _of_process


def verify_process(supervisor: Supervisor) -> None:
    """Put all later runs of this process under ``torchsteps verify``. The script starts them, so no argument can."""
    global _of_process
    _of_process = replace(VERIFY, supervisor=supervisor)

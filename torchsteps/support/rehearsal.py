"""What the package does otherwise in a process that ``torchsteps verify`` has started."""

import os
from pathlib import Path
from typing import Any

from .errors import PipeError

VARIABLE = "TORCHSTEPS_REHEARSAL"  # Set for the script, so that the processes which it starts know too.


class Director:
    """Has a say in each run. This one changes nothing; ``verify`` puts its own in ``director``."""

    is_rehearsal = False

    def join(self, run: Any) -> list[Any]:
        """More pieces for a run that has been wired."""
        if VARIABLE in os.environ:
            raise PipeError("torchsteps verify follows only the script's own process, and this is one that it started.")
        return []

    def leave(self, run: Any, error: BaseException | None) -> None:
        """Called when the run has been torn down."""

    def to_write(self, folder: Path) -> Path:
        """Where a run's folder really is."""
        return folder

    def to_read(self, folder: Path) -> Path:
        return folder


director = Director()

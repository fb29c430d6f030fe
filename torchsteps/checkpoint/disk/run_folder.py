"""The store of the run that is under way, as all its ranks use it together."""

from collections.abc import Callable, Collection
from pathlib import Path
from threading import Event
from typing import Any, TypeVar

from ...engine.context.context import running
from ...storage import file_names, opening
from ...storage.client import Url
from ...storage.store import Saved
from ...support.errors import CheckpointError
from . import starts
from .pruning import Pruner
from .writing import CheckpointWriter

T = TypeVar("T")


class RunFolder:
    """Rank 0 alone changes it.

    Attributes:
        last_serial: The highest that an earlier start has begun to write. It may be alive, so that is not used again.
    """

    def __init__(self, given: Path | Url) -> None:
        self.given = given
        self.store = opening.store_to_write(given)
        self.last_serial = 0

    def take(self) -> None:
        unfinished = self.on_first_rank(self._lock)
        self.last_serial = max(map(file_names.serial_of, unfinished), default=0)
        self.refresh()

    def _lock(self) -> Collection[str]:
        self.store.refresh()
        if self.store.is_checkpoint():
            to_resume = ""
            if file_names.serial_of(self.store.path):
                to_resume = f"To resume from the newest checkpoint, give it {Path(str(self.given)).parent}. "
            raise CheckpointError(
                f"{self.given} is one checkpoint, and Checkpoint needs the folder of a run. {to_resume}To go on from "
                "this one, give it a new folder, and this path as start_from=."
            )
        return self.store.lock()

    def refresh(self) -> None:
        """Let the other ranks see what rank 0 has done."""
        if not running.run.mesh.is_leader:
            self.store.refresh()

    def on_first_rank(self, action: Callable[[], T]) -> T:
        """Change the folder on rank 0. All ranks get the result, or the error."""
        result: Any = None
        if running.run.mesh.is_leader:
            try:
                result = action()
            except CheckpointError as error:
                result = error
            except OSError as error:
                result = CheckpointError(
                    f"Checkpoint cannot use {self.given}: {error}. Give it a folder that it can write to."
                )
        result = running.run.mesh.world.first(result)
        if isinstance(result, CheckpointError):
            raise result
        return result  # type: ignore[no-any-return]

    def record_start(self, config: dict[str, Any] | None, is_saved: bool) -> None:
        """Write down whose folder this is, and unless the run is finished, that it starts."""

        def record() -> None:
            self.store.name_run(running.run.state.run_id, is_saved)
            if not running.run.stops.finished:
                starts.record(self.store, config)

        self.on_first_rank(record)

    def set_aside(self, names: list[str], label: str) -> None:
        self.on_first_rank(lambda: self.store.set_aside(names, label))

    def writer(self, keep: int, latest: Saved | None) -> CheckpointWriter:
        pruner = Pruner(self.store, keep, running.run.state.run_id)
        return CheckpointWriter(self.store, pruner, running.run.mesh.world, latest)

    def release(self, after: Event | None = None) -> None:
        """``after`` is set once nothing is being written."""
        self.store.unlock(after)

"""The folder of the run that is under way, on a disk or at a URL."""

from collections.abc import Callable
from pathlib import Path
from threading import Event
from typing import Any, TypeVar

from ...engine.context.context import running
from ...storage import store
from ...storage.client import Url
from ...storage.url_folder import Mirror
from ...support import rehearsal
from ...support.errors import CheckpointError
from ...support.keys import File
from . import folder, removing
from .lock import Lock
from .pruning import Pruner
from .writing import Uploader, Writer

T = TypeVar("T")


class RunFolder:
    """Rank 0 alone changes it. For a URL, ``path`` is this rank's mirror.

    Attributes:
        last_serial: The highest that an earlier start has begun to write. It may be alive, so that is not used again.
    """

    def __init__(self, given: Path | Url) -> None:
        self.given = given
        self._lock: Lock | None = None
        self.last_serial = 0
        self.mirror = Mirror(given) if isinstance(given, Url) and not rehearsal.director.is_rehearsal else None
        self.path = self.mirror.path if self.mirror else rehearsal.director.to_write(Path(str(given)).absolute())

    def take(self) -> None:
        unfinished = self.on_first_rank(self._take, pushes=False)
        self.last_serial = max(map(store.serial_of, unfinished), default=0)
        self.refresh()

    def refresh(self) -> None:
        """Let the other ranks see what rank 0 does."""
        if self.mirror is not None and running.run.ranks.rank:
            self.mirror.pull()

    def _take(self) -> list[str]:
        """Returns the names of the checkpoints that were begun and not finished."""
        if self.mirror is not None:
            self.mirror.pull()
        if store.is_checkpoint(self.path):
            is_in_run = isinstance(self.given, Path) and store.serial_of(self.path)
            newest = f"To resume from the newest checkpoint, give it {Path(str(self.given)).parent}. " * bool(is_in_run)
            raise CheckpointError(
                f"{self.given} is one checkpoint, and Checkpoint needs the folder of a run. {newest}To go on from "
                "this one, give it a new folder, and this path as start_from=."
            )
        if self.mirror is not None:
            self.mirror.take()
            return list(self.mirror.unfinished)
        self.path.mkdir(parents=True, exist_ok=True)
        for path in (self.path / File.LOCK, self.path / File.UNANNOUNCED):
            if path.is_symlink() or path.is_fifo():  # The folder may be someone else's, and we write to these.
                path.unlink()
        self._lock = Lock(self.path)
        return removing.clear_drafts(self.path)

    def on_first_rank(self, action: Callable[[], T], pushes: bool = True) -> T:
        """Change the folder on rank 0. All ranks get the result, or the error."""
        result: Any = None
        if running.run.ranks.rank == 0:
            try:
                result = action()
                if self.mirror is not None and pushes:
                    self.mirror.push()
            except CheckpointError as error:
                result = error
            except OSError as error:
                result = CheckpointError(
                    f"Checkpoint cannot use {self.given}: {error}. Give it a folder that it can write to."
                )
        result = running.run.ranks.first(result)
        if isinstance(result, CheckpointError):
            raise result
        return result  # type: ignore[no-any-return]

    def set_aside(self, names: list[str], label: str) -> None:
        self.on_first_rank(lambda: folder.set_aside(self.path, [self.path / name for name in names], label))

    def writer(self, keep: int, latest: store.Saved | None) -> Writer:
        rest = Pruner(self.path, keep, running.run.state.run_id), running.run.ranks, latest
        return Uploader(self.mirror, *rest) if self.mirror else Writer(self.path, self._lock, *rest)

    def release(self, after: Event | None = None) -> None:
        """``after`` is set once nothing is being written."""
        if self._lock is not None:
            self._lock.release(after)
        if self.mirror is not None and (after is None or after.is_set()):
            self.mirror.give_back()
            self.mirror.close()

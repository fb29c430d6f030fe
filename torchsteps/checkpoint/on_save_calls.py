"""Calling ``on_save``, also for the checkpoint after which a kill has come."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from ..engine.context.context import running
from ..engine.pieces.inventory import Inventory
from ..ranks import failures
from ..ranks.group import Ranks
from ..storage.store import Saved
from ..support import randomness
from ..support.argument_checks import check_takes
from ..support.errors import PipeError
from .disk.run_folder import RunFolder
from .disk.writing import CheckpointWriter

OnSave: TypeAlias = Callable[[Path, bool], Any] | None


def check(on_save: Any) -> OnSave:
    if on_save is not None:
        if not callable(on_save):
            raise PipeError(f"on_save must be a function (path, is_best), not {on_save!r}.")
        check_takes("on_save", on_save, "path", "is_best")
    return on_save  # type: ignore[no-any-return]


def _callers(on_save: OnSave) -> Ranks | None:
    """The ranks that call it, if this is one. It takes all of them to gather a model that is spread."""
    run = running.run
    if on_save is None or running.context.dry:
        return None
    if run.mesh.has_parts or run.holders.has_own or run.holders.has_shards:
        return run.mesh.world
    return Ranks() if run.mesh.is_leader else None


def _note_unannounced(place: RunFolder, name: str | None) -> None:
    if running.run.mesh.is_leader:
        place.store.note_unannounced(name)


@contextmanager
def around(
    on_save: OnSave, place: RunFolder, name: str, is_best: bool, writer: CheckpointWriter, may_wait: bool
) -> Iterator[None]:
    """Around the start of a write. If that fails, the next batch boundary says so.

    Without ``may_wait``, the call is left to the next start unless all ranks soon begin to write.
    """
    if _callers(on_save) is None:
        yield
        return
    _note_unannounced(place, name)
    yield
    if not (may_wait or writer.joined.wait(failures.SECONDS_TO_JOIN)):
        return
    writer.wait_until_done()
    if writer.error is None:
        _call(on_save, place, name, is_best)


def catch_up(on_save: OnSave, place: RunFolder, saved: Saved) -> None:
    """After a resume."""
    ranks = _callers(on_save)
    if ranks is not None and ranks.first(place.store.is_unannounced(saved.name)):
        _call(on_save, place, saved.name, saved.manifest.is_best)


def _call(on_save: Any, place: RunFolder, name: str, is_best: bool) -> None:
    run = running.run
    modes = {part: part.training for module in Inventory(run.root).modules.values() for part in module.modules()}
    try:
        with randomness.preserved(mid_training=True), run.evaluation_weights():
            on_save(place.store.path / name, is_best)
    finally:
        for part, is_training in modes.items():  # An export may call eval().
            part.training = is_training
    _note_unannounced(place, None)

"""Calling ``on_save``, also for the checkpoint after which a kill has come."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from ..engine.context.context import running
from ..engine.pieces.inventory import Inventory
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


def _is_wanted(on_save: OnSave) -> bool:
    return on_save is not None and running.context.rank == 0 and not running.context.dry


@contextmanager
def around(on_save: OnSave, place: RunFolder, name: str, is_best: bool, writer: CheckpointWriter) -> Iterator[None]:
    """Around the start of a write. If that fails, the next batch boundary says so."""
    if _is_wanted(on_save):
        place.store.note_unannounced(name)
    yield
    if not _is_wanted(on_save):
        return
    writer.wait_until_done()
    if writer.error is None:
        _call(on_save, place, name, is_best)


def catch_up(on_save: OnSave, place: RunFolder, saved: Saved) -> None:
    """After a resume."""
    if _is_wanted(on_save) and place.store.is_unannounced(saved.name):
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
    place.store.note_unannounced(None)

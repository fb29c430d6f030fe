"""Starting a run from a checkpoint of another, which may be live."""

import dataclasses
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from ...engine.context.context import running
from ...storage import choosing, file_names, opening, store
from ...storage.client import Url
from ...storage.folder_store import FolderStore
from ...storage.manifest import Parent
from ...support.errors import CheckpointError, PipeError
from ..disk.run_folder import RunFolder

_TRIES = 20


def check_start(start_from: Any, own: Path | Url) -> Path | Url:
    parent = opening.check_place("start_from", start_from)
    inside, outside = (place.resolve() if isinstance(place, Path) else Path(str(place)) for place in (parent, own))
    if inside == outside or (inside.parent == outside and file_names.serial_of(inside)):
        raise PipeError(f"A branch needs a folder of its own, and {own} is that of its parent. Give it another.")
    return parent


@contextmanager
def pinned(start_from: Path | Url, place: RunFolder) -> Iterator[store.Saved]:
    """The parent's checkpoint, in a copy that the parent cannot prune."""
    ranks = running.run.mesh.world
    if isinstance(start_from, Url) and place.on_first_rank(lambda: _is_spread(start_from)):  # A copy would be whole.
        parent = opening.store_to_read(start_from)
        saved, _ = choosing.choose(parent, ranks)
        if saved is None:
            raise parent.no_checkpoint()
        yield saved
        return
    copy = file_names.partial(place.store.path / "checkpoint-of-the-parent")
    has_own = ranks.rank == 0 or not place.store.is_shared
    try:
        name, shown = place.on_first_rank(lambda: _pin(start_from, copy))
        if ranks.rank and has_own:
            _pin(start_from / name if name else start_from, copy)
        yield dataclasses.replace(FolderStore(copy).open(""), place=shown)
        ranks.gather(None)  # The others may still be reading it.
    finally:
        if has_own:
            shutil.rmtree(copy, ignore_errors=True)


def _is_spread(start_from: Url) -> bool:
    return opening.require(start_from, with_weights=False).manifest.mesh is not None


def _pin(start_from: Path | Url, copy: Path) -> tuple[str, str]:
    """Returns the checkpoint's name in the parent's folder, and its place."""
    if isinstance(start_from, Path):
        start_from = start_from.absolute()
    for _ in range(_TRIES):
        saved = opening.require(start_from)
        shutil.rmtree(copy, ignore_errors=True)
        with suppress(FileNotFoundError):
            _copy_files(saved, copy)
            return saved.name, saved.place
    raise CheckpointError(f"{start_from} prunes its checkpoints faster than one can be read. Give one that it keeps.")


def _copy_files(saved: store.Saved, copy: Path) -> None:
    """Each is linked or opened first, which is quick. From then on it lasts, even if the parent deletes it."""
    with ExitStack() as stack:
        opened = {}
        for name in (file_names.MANIFEST, *saved.manifest.files):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link((saved.path / name).resolve(), copy / name)
            except OSError:
                opened[name] = stack.enter_context((saved.path / name).open("rb"))
        for name, source in opened.items():
            with (copy / name).open("wb") as target:
                shutil.copyfileobj(source, target)


def origin(parent: store.Saved, changes: list[str]) -> Parent:
    folder, _, name = parent.place.replace(os.sep, "/").rpartition("/")
    return Parent(folder, name, parent.manifest.run_id, parent.manifest.step, list(filter(None, changes)))


def require_child(saved: store.Saved, start_from: Path | Url) -> None:
    """A script that is started again resumes its own run, even if the parent has moved on or gone."""
    parent = saved.manifest.parent
    if parent is not None and _may_be(parent, start_from):
        return
    what = f"a branch from {parent.folder}/{parent.checkpoint}" if parent else "a run that is no branch"
    raise CheckpointError(
        f"{saved.place} belongs to {what}, and this script has start_from={str(start_from)!r}. Use another folder, "
        "or start anew with resume=False."
    )


def _may_be(parent: Parent, start_from: Path | Url) -> bool:
    try:
        folder = opening.store_to_read(start_from)
        given = folder.open(folder.names()[0]).manifest
    except (IndexError, store.Damaged, CheckpointError):
        return True
    return given.run_id == parent.run_id and (not folder.is_checkpoint() or given.step == parent.step)

"""Starting a run from a checkpoint of another, which may be live."""

import dataclasses
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from ...engine.context.context import running
from ...engine.pieces.inventory import Inventory
from ...storage import store
from ...storage.client import Url
from ...support import keys
from ...support.errors import CheckpointError, PipeError
from ...support.keys import File, Manifest
from ..disk import folder
from ..disk.run_folder import RunFolder
from .edits import Changes

_TRIES = 20


def check_start(start_from: Any, own: Path | Url) -> Path | Url:
    parent = store.check_place("start_from", start_from)
    inside, outside = (place.resolve() if isinstance(place, Path) else Path(str(place)) for place in (parent, own))
    if inside == outside or (inside.parent == outside and store.serial_of(inside)):
        raise PipeError(f"A branch needs a folder of its own, and {own} is that of its parent. Give it another.")
    return parent


@contextmanager
def pinned(start_from: Path | Url, place: RunFolder) -> Iterator[store.Saved]:
    """The parent's checkpoint, in a copy that the parent cannot prune."""
    copy, ranks = folder.partial(place.path / "checkpoint-of-the-parent"), running.run.ranks
    has_own = ranks.rank == 0 or place.mirror is not None
    try:
        name, shown = place.on_first_rank(lambda: _pin(start_from, copy), pushes=False)
        if ranks.rank and has_own:
            _pin(start_from / name if name else start_from, copy)
        yield dataclasses.replace(store.Saved.open(copy), place=shown)
        ranks.gather(None)  # The others may still be reading it.
    finally:
        if has_own:
            shutil.rmtree(copy, ignore_errors=True)


def _pin(start_from: Path | Url, copy: Path) -> tuple[str, str]:
    """Returns the checkpoint's name in the parent's folder, and its place."""
    for _ in range(_TRIES):
        saved = store.require(start_from.absolute() if isinstance(start_from, Path) else start_from)
        shutil.rmtree(copy, ignore_errors=True)
        with suppress(FileNotFoundError), ExitStack() as stack:
            unlinked = {}
            for name in (File.MANIFEST, *saved.manifest[Manifest.FILES]):
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                try:
                    os.link((saved.path / name).resolve(), copy / name)
                except OSError:  # An open file lasts as well, on another disk.
                    unlinked[name] = stack.enter_context((saved.path / name).open("rb"))
            for name, source in unlinked.items():
                with (copy / name).open("wb") as target:
                    shutil.copyfileobj(source, target)
            is_given = saved.place == str(start_from.absolute() if isinstance(start_from, Path) else start_from)
            return "" if is_given else saved.path.name, saved.place
    raise CheckpointError(f"{start_from} prunes its checkpoints faster than one can be read. Give one that it keeps.")


def unfit(changes: Changes, inventory: Inventory) -> Changes:
    """Those that are more than new settings."""
    return {(name, key): line for (name, key), line in changes.items() if name in inventory.modules or not key}


def origin(parent: store.Saved, changes: Changes) -> dict[str, Any]:
    place, _, name = parent.place.replace(os.sep, "/").rpartition("/")
    facts = parent.manifest[Manifest.RUN_ID], parent.manifest[Manifest.STEP]
    return keys.PARENT.pack(place, name, *facts, list(filter(None, changes.values())))


def require_child(saved: store.Saved, start_from: Path | Url) -> None:
    """A script that is started again resumes its own run, even if the parent has moved on or gone."""
    if (parent := saved.manifest.get(Manifest.PARENT)) is not None:
        place, name, run_id, step, _ = keys.PARENT.unpack(parent)
        try:
            path, _mirror = store.to_read(start_from)
            given = store.Saved.open(path / store.names_in(path)[0]).manifest
        except (IndexError, store.Damaged, CheckpointError):
            return
        if given[Manifest.RUN_ID] == run_id and (not store.is_checkpoint(path) or given[Manifest.STEP] == step):
            return
    what = f"a branch from {place}/{name}" if parent else "a run that is no branch"
    raise CheckpointError(
        f"{saved.place} belongs to {what}, and this script has start_from={str(start_from)!r}. Use another folder, "
        "or start anew with resume=False."
    )

"""From the folder or URL that a user gives, to its ``Store``."""

import os
import re
from pathlib import Path
from typing import Any

from ..ranks.group import Ranks
from ..support import run_mode
from ..support.errors import CheckpointError, PipeError
from .choosing import choose
from .client import Url
from .folder_store import FolderStore
from .store import Saved, Store
from .url_store import UrlStore

PathLike = str | os.PathLike[str]


def check_place(name: str, folder: Any) -> Path | Url:
    """A run's folder or its URL, as an argument."""
    if isinstance(folder, Url):
        return folder
    if not isinstance(folder, (str, os.PathLike)) or not os.fspath(folder):
        raise PipeError(f'{name} needs the path of a folder, such as "runs/a", not {folder!r}.')
    text = os.fspath(folder).removeprefix("file://")
    if not (url := re.match(r"([\w+.-]+::)*[A-Za-z][\w+.-]+:/(/?)", text)):
        return Path(text).expanduser()
    if not url[2]:
        raise PipeError(f"{name} got {Url(text)}, which is a URL that has lost a slash, as in a Path. Give it as text.")
    return Url(text.rstrip("/") if url.end() < len(text) else text)


def check_folder(name: str, folder: Any) -> Path:
    if isinstance(place := check_place(name, folder), Url):
        raise PipeError(
            f"{name} needs a folder on a local or mounted disk, and {place} is a URL. Only ts.Checkpoint takes one: "
            "pipe that after trainer.pipeline(...)."
        )
    return place


def store_to_write(place: Path | Url) -> Store:
    """The store of a run that is about to begin. Under ``torchsteps verify``, that is a folder in its stead."""
    if (supervisor := run_mode.of_process().supervisor) is not None:
        return FolderStore(supervisor.to_write(Path(str(place)).absolute()))
    return UrlStore(place) if isinstance(place, Url) else FolderStore(place.absolute())


def store_to_read(folder: PathLike | Url) -> Store:
    try:
        place = check_place("This", folder)
        if isinstance(place, Url):
            store = UrlStore(place)
            store.refresh()
            return store
    except PipeError as error:
        raise CheckpointError(str(error)) from None
    supervisor = run_mode.of_process().supervisor
    return FolderStore(place if supervisor is None else supervisor.to_read(place))


def require(folder: PathLike | Url, best: bool = False, with_weights: bool = True, on_demand: bool = False) -> Saved:
    """The newest sound checkpoint, or the best one, for one process to read. No weights are downloaded in vain."""
    store = store_to_read(folder)
    saved, _ = choose(store, Ranks(), best, with_weights or store.is_shared, on_demand)
    if saved is not None:
        return saved
    if best and store.names():
        raise CheckpointError(
            f"{store.shown()} holds no best checkpoint. If you have renamed or moved that one, give its own "
            'path. If not, train with Checkpoint(..., best="valid/loss"), or leave best=False.'
        )
    raise store.no_checkpoint()

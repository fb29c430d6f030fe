"""The map-style datasets that this process loads, and what they have opened."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, Protocol

from torch.utils.data import ConcatDataset, StackDataset, Subset

from ..support import randomness
from . import inspection, nearby
from .cached_samples import CachedSamples
from .fingerprints import whole_prints
from .open_files import OpenFiles, hides_its_place, is_being_read
from .open_shards import OpenShards

_PASS_ON = (Subset, ConcatDataset, StackDataset)

# These are stored.
FILE = "file "  # begins the name of each place
_SAVED_IN_PART = "datasets are saved in part"  # Loading has changed both what can be saved and what cannot.


class KnownChanges(Protocol):
    """What a saved run knows of the changes in its data."""

    def saves_datasets_in_part(self) -> bool: ...

    def undo_loading(self) -> None: ...

    def watch_loads(self, batches: Iterator[Any]) -> Iterator[Any]: ...

    def setting_up(self) -> AbstractContextManager[None]: ...


class OwnDatasets:
    """Serves one stage, or one worker. A dataset may open its files only as it loads, and may go on to others.

    Attributes:
        files: Those that the latest :meth:`look` has found.
        owed: What they are yet to take of a checkpoint. They must be set up for that.
    """

    def __init__(self, datasets: list[Any]) -> None:
        self.datasets = datasets
        self.owed: dict[str, Any] = {}
        inside = {id(x): x for root in datasets for x in (root, *nearby.map_style_near(root))}
        self._loading = [x for x in inside.values() if type(x) not in _PASS_ON]
        self.cached = CachedSamples(self._loading)
        self._shards: OpenShards | None = None  # None until they have been set up once
        self._is_set_up = False
        self.look()

    def look(self, changes: KnownChanges | None = None) -> None:
        near = nearby.things_near(self.datasets) if self.datasets else {}
        self.files = OpenFiles({_name_of(way, thing): thing for way, thing in near.items() if is_being_read(thing)})
        self._iterators = [_name_of(way, thing) for way, thing in near.items() if hides_its_place(thing)]
        self._is_saved_in_part = bool(self.datasets and changes and changes.saves_datasets_in_part())

    def state(self) -> dict[str, Any]:
        """The place is None for an iterator, and for a file that does not tell it."""
        places = _places_in(self.owed) or dict.fromkeys([*self.files.names, *self._iterators]) | self.files.places()
        return places | ({_SAVED_IN_PART: True} if self._is_partial(self.owed) else {})

    def owe(self, state: Mapping[str, Any]) -> None:
        self.owed = {name: state[name] for name in state if name.startswith(FILE) or name == _SAVED_IN_PART}

    def put(self, state: Mapping[str, Any]) -> None:
        self.files.put({name: state[name] for name in self.files.names if state.get(name) is not None})

    # Setting up

    def prepare_for(self, state: Mapping[str, Any], changes: KnownChanges, put: Callable[[], None]) -> None:
        """Have them open and cache what they had in that state, and no more. ``put`` gives them its values."""
        self.look(changes)
        if any(name not in state for name in self.files.names):
            self.undo_loading(changes)
        would_use_some_up = self._iterators or self.files.untold()
        places = _places_in(state)
        lacks_a_file = not set(places) <= set(self.files.names)
        has_loaded_up_to_there = self._shards is not None and places and not lacks_a_file
        if self._is_set_up or has_loaded_up_to_there or would_use_some_up:
            return
        if self.cached and self._is_partial(state) and self._fill_caches(changes, put):
            return
        if self._is_partial(state) or lacks_a_file:
            self._watched(changes, self.set_up)

    def _is_partial(self, state: Mapping[str, Any]) -> bool:
        return self._is_saved_in_part or _SAVED_IN_PART in state

    def _fill_caches(self, changes: KnownChanges, put: Callable[[], None]) -> bool:
        """If that fails, they are as the script made them."""
        cached = self.cached.indices()
        put()
        wanted = self.cached.indices()
        if any(wanted) and wanted == cached and not self.cached.are_stale:
            return True
        self.undo_loading(changes)
        return any(wanted) and self._watched(changes, lambda: self.cached.fill(wanted))

    def _watched(self, changes: KnownChanges, load: Callable[[], bool]) -> bool:
        """The run must see what is done by loading, to tell it from state."""
        with randomness.preserved(devices=False), changes.setting_up():
            has_worked = load()
        self.look(changes)
        return has_worked

    def undo_loading(self, changes: KnownChanges) -> None:
        changes.undo_loading()
        self._is_set_up = False
        self.look(changes)

    def set_up(self) -> bool:
        """By loading, which may change anything in them. Returns whether that has worked."""
        self._shards = OpenShards(list(filter(inspection.length_of, self._loading)))
        self._is_set_up = True
        return self._shards.has_loaded

    def shards_kept(self) -> AbstractContextManager[None]:
        return nullcontext() if self._shards is None else self._shards.kept()

    def have_lost_a_place(self, state: Mapping[str, Any], put_back: Callable[[], None]) -> bool:
        """Whether a file cannot be at the place that it has in the state, and that changes the samples."""
        if all(place is not None and name in self.files.names for name, place in _places_in(state).items()):
            return False
        prints = []
        for _ in range(2):
            put_back()
            prints.append(self._load_one_of_each())
        put_back()
        return prints[0] != prints[1]

    def _load_one_of_each(self) -> list[list[int]]:
        prints = []
        for dataset in self.datasets:
            with randomness.seeded(0), suppress(Exception):  # Its keys may be no numbers.
                prints.append(whole_prints(dataset[inspection.some_indices(dataset, 1)[0]]))
        return prints


def _places_in(state: Mapping[str, Any]) -> dict[str, int | None]:
    return {name: state[name] for name in state if name.startswith(FILE)}


def _name_of(way: str, file: Any) -> str:
    """A path counts by its last part, as the data may have moved."""
    path = getattr(file, "name", None)
    return f"{FILE}{way} {os.path.basename(path) if isinstance(path, (str, os.PathLike)) else ''}"

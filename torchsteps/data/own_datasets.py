"""The map-style datasets that this process loads, and what they have opened. No resume loads their samples again."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from ..support import randomness
from . import inspection, nearby
from .fingerprints import whole_prints
from .open_files import OpenFiles, hides_its_place, is_being_read
from .open_shards import OpenShards

# These are stored.
FILE = "file "  # begins the name of each place
_ARE_SET_UP = "datasets are set up"


class OwnDatasets:
    """Serves one stage, or one worker. A dataset may open its files only as it loads, and may go on to others.

    Attributes:
        files: Those that the latest :meth:`look` has found.
    """

    def __init__(self, datasets: list[Any]) -> None:
        self.datasets = datasets
        self._shards: list[OpenShards] | None = None  # None until they are set up
        self._owed: dict[str, Any] = {}  # of a state that has been put, what they cannot take until then
        self.look()

    def __bool__(self) -> bool:
        return bool(self.datasets)

    def look(self, are_set_up: bool = False) -> None:
        """``are_set_up``: whether loading has changed both what can be saved and what cannot."""
        near = nearby.things_near(self.datasets)
        self.files = OpenFiles({_name_of(way, thing): thing for way, thing in near.items() if is_being_read(thing)})
        self._hidden = [_name_of(way, thing) for way, thing in near.items() if hides_its_place(thing)]
        self._are_set_up = are_set_up

    def state(self) -> dict[str, Any]:
        """The place is None for an iterator, and for a file that does not tell it."""
        state = dict.fromkeys([*self.files.names, *self._hidden]) | self.files.places()
        return state | ({_ARE_SET_UP: True} if self._are_set_up else {}) | self._owed

    def put(self, state: Mapping[str, Any]) -> None:
        own = {name: state[name] for name in state if name.startswith(FILE) or name == _ARE_SET_UP}
        told = {name: place for name, place in own.items() if place is not None and name in self.files.names}
        self.files.put(told)
        self._owed = {name: value for name, value in own.items() if name not in told}

    def have_opened_others(self, state: Mapping[str, Any]) -> bool:
        """Whether loading has opened files that it had not then."""
        return any(name not in state for name in self.files.names)

    # Setting up

    def forget_set_up(self) -> None:
        self._shards = None

    def need_setting_up(self, state: Mapping[str, Any]) -> bool:
        """Before that state is put. It would use up what hides its place."""
        if self._shards is not None or self._hidden or self.files.untold():
            return False
        lacks_a_file = any(name.startswith(FILE) and name not in self.files.names for name in state)
        return lacks_a_file or self._are_set_up or _ARE_SET_UP in state

    def set_up(self) -> None:
        """By loading, which may change anything in them."""
        self._shards = list(map(OpenShards, self.datasets))

    @contextmanager
    def shards_kept(self) -> Iterator[None]:
        with ExitStack() as stack:
            for shards in self._shards or ():
                stack.enter_context(shards.kept())
            yield

    def have_lost_a_place(self, put_back: Callable[[], None]) -> bool:
        """Whether a file is not at the place that was put, and that changes the samples. It is then let be."""
        prints = []
        if self._owed.keys() - {_ARE_SET_UP}:
            for _ in range(2):
                put_back()
                prints.append(self._load_one_of_each())
            put_back()
        self._owed = {}
        return prints[:1] != prints[1:]

    def _load_one_of_each(self) -> list[list[int]]:
        prints = []
        for dataset in self.datasets:
            with randomness.seeded(0), suppress(Exception):  # Its keys may be no numbers.
                prints.append(whole_prints(dataset[inspection.some_indices(dataset, 1)[0]]))
        return prints


def _name_of(way: str, file: Any) -> str:
    """A path counts by its last part, as the data may have moved."""
    path = getattr(file, "name", None)
    return f"{FILE}{way} {os.path.basename(path) if isinstance(path, (str, os.PathLike)) else ''}"

"""The open files of some data, which it goes on reading from cycle to cycle."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..state import kinds
from ..support import torch_private


class OpenFiles:
    """Serves one stage, from before it reads.

    Args:
        things: By name, what the data leads to.

    Attributes:
        can_go_back: Whether each told its place as the script had left it.
    """

    def __init__(self, things: Mapping[str, Any]) -> None:
        self._files = {name: thing for name, thing in things.items() if is_being_read(thing)}
        self.can_go_back = not self.untold()

    def __bool__(self) -> bool:
        return bool(self._files)

    @property
    def names(self) -> list[str]:
        return [name for name, file in self._files.items() if not file.closed]

    def places(self) -> dict[str, int]:
        told = {name: _place_in(file) for name, file in self._files.items() if not file.closed}
        return {name: place for name, place in told.items() if place is not None}

    def untold(self) -> list[Any]:
        """Those whose place only reading again can find."""
        return [file for file in self._files.values() if not file.closed and _place_in(file) is None]

    def put(self, places: Mapping[str, int]) -> None:
        for name, file in self._files.items():
            if name in places and not file.closed and _place_in(file) != places[name]:
                file.seek(places[name])

    @contextmanager
    def places_kept(self) -> Iterator[None]:
        places = self.places()
        try:
            yield
        finally:
            self.put(places)


def is_being_read(thing: Any) -> bool:
    """Whether it is an open file that is only read. A log is none, and neither is a pipe."""
    if not issubclass(type(thing), io.IOBase) or thing.closed:
        return False
    return bool(thing.readable() and thing.seekable() and not thing.writable())


def hides_its_place(thing: Any) -> bool:
    """Whether it is an iterator that is no file, and that nothing can put back."""
    if issubclass(type(thing), io.IOBase):
        return False
    return isinstance(kinds.kind_of_class(type(thing)), kinds.Stream) or torch_private.is_of_a_loader(thing)


def how_far(file: Any) -> int:
    """Its place, or that of the block which it is in."""
    place = _place_in(file)
    return int(file.buffer.tell()) if place is None else place


def _place_in(file: Any) -> int | None:
    """A text file does not tell it in the middle of a ``for`` loop."""
    try:
        return int(file.tell())
    except OSError:
        return None

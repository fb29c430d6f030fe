"""Streams that tell their own place, through a ``state_dict`` of theirs or of their iterator's."""

import itertools
from collections.abc import Iterator
from typing import Any

from ..integrations import accelerate_loaders, hf_datasets
from ..support.containers import going_on

OF_DATA, OF_ITERATOR = "data", "iterator"  # as they are stored


class SlowToSeek:
    """An iterator whose ``state_dict`` may lead back only by reading all again."""

    is_slow_to_seek = True


def has_state(thing: Any) -> bool:
    has_methods = all(callable(getattr(thing, name, None)) for name in ("state_dict", "load_state_dict"))
    return has_methods and not accelerate_loaders.lacks_state(thing)


def is_lossy(stream: Any) -> bool:
    """Whether its ``state_dict`` is known to leave something out."""
    return hf_datasets.is_stream(stream) and hf_datasets.has_shuffle_buffer(stream)


class StreamPlace:
    """Reads and loads the place of one pass over a stream.

    Attributes:
        iterator: That of the pass, once it has begun.
        stream_tells: Whether the stream has a ``state_dict`` that can be used.
    """

    def __init__(self, stream: Any, takes_lossy: bool = False) -> None:
        self.stream = stream
        self.iterator: Any = None
        self._has_loaded = False
        self.stream_tells = has_state(stream) and (takes_lossy or not is_lossy(stream))

    def read(self) -> dict[str, Any]:
        """It is empty if the place cannot be told."""
        place, iterator = {}, self.iterator
        if self.stream_tells:
            place[OF_DATA] = self.stream.state_dict()
        is_slow = isinstance(iterator, SlowToSeek) and iterator.is_slow_to_seek
        if iterator is not self.stream and has_state(iterator) and not is_slow:
            place[OF_ITERATOR] = iterator.state_dict()
        return place

    def load_before_iter(self, place: dict[str, Any]) -> None:
        if OF_DATA in place:
            self.stream.load_state_dict(place[OF_DATA])
            self._has_loaded = True

    def load_between_passes(self, place: dict[str, Any]) -> None:
        """A stream may count its passes."""
        self.load_before_iter(place)
        self.end_loading()

    def load_after_iter(self, place: dict[str, Any], iterator: Any) -> None:
        self.iterator = iterator
        if OF_ITERATOR in place:
            iterator.load_state_dict(place[OF_ITERATOR])

    def end_loading(self) -> None:
        """Once the pass has read an item. One of Hugging Face's would begin each later pass at the loaded place."""
        if self._has_loaded and hf_datasets.is_stream(self.stream):
            hf_datasets.forget_place(self.stream)
        self._has_loaded = False

    def open_at(self, place: dict[str, Any]) -> Iterator[Any]:
        """The items from there on."""
        self.load_before_iter(place)
        self.load_after_iter(place, iter(self.stream))
        items = going_on(self.iterator)
        if not place:
            return items
        first = list(itertools.islice(items, 1))
        self.end_loading()
        return itertools.chain(first, items)

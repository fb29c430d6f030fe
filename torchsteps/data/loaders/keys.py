"""The keys that a loader's sampler gives in one pass, and the way back to any of them."""

import collections
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from ...ranks.group import Ranks
from ...state import codec
from ...state.digest import digest
from .. import inspection
from ..draws import Draws
from ..fingerprints import fingerprint, leaves_of
from ..iterator_memory import IteratorMemory
from ..ranks.dealing import copy_of
from ..rewinder import Rewinder

CHUNK = 256  # keys that ranks draw at a time, as changing to the shared generators is slow
_END = object()


class SamplerKeys:
    """A loader draws keys ahead of its batches. A resume draws as many again, and loads none that is done.

    Args:
        iterator: That of the sampler.
        share: The ranks that draw the same keys.
        draws: Notes the random numbers that the sampler draws. None if the run is not saved.
        kept: How many of the latest keys may be needed again.
    """

    def __init__(
        self,
        loader: DataLoader[Any],
        iterator: Iterator[Any],
        share: Ranks,
        draws: Draws | None,
        rewinder: Rewinder,
        kept: int,
    ) -> None:
        self._iterator, self._share, self._draws, self._rewinder = iterator, share, draws, rewinder
        self._is_steady = inspection.has_steady_sampler(loader)
        self._drawn = 0  # with the one that found the end
        self._has_ended = False
        self._first: int | None = None
        self._are_plain = self._have_tensors = False
        self._ahead = collections.deque[Any]()
        self._latest = collections.deque[Any](maxlen=kept + CHUNK)

    def __iter__(self) -> "SamplerKeys":
        return self

    def __next__(self) -> Any:
        self.look_ahead()
        if not self._ahead:
            raise StopIteration
        return self._ahead.popleft()

    @property
    def may_draw(self) -> bool:
        """Whether the sampler may draw random numbers for the next round of keys."""
        if self._has_ended or (self._is_steady and self._drawn):
            return False
        return len(self._ahead) <= self._share.size

    def look_ahead(self) -> None:
        if self._ahead or self._has_ended:
            return
        if self._share.size == 1:
            self._draw()
        else:
            self.draw_up_to(self._drawn + 1)

    def draw_up_to(self, count: int, is_again: bool = False) -> None:
        if self._share.size > 1:
            count += -count % CHUNK
        draws_no_more = self._is_steady and self._drawn > 0
        with nullcontext() if draws_no_more else self._share.in_unison():
            while self._drawn < count and not self._has_ended:
                if is_again and self._draws is not None:
                    self._draws.prepare_for(self._drawn)
                self._draw()

    def _draw(self) -> None:
        number = self._drawn
        try:
            if self._draws is None or (self._is_steady and number):
                key = next(self._iterator)
            else:
                key = self._draws.next(self._iterator, number)
        except StopIteration:
            self._has_ended = True
        else:
            key = key.copy() if type(key) is list else key  # A sampler may fill the same list again.
            self._ahead.append(key)
            if not number and self._draws is not None and not self._is_steady:
                self._first, self._are_plain = fingerprint(key), codec.is_plain(key)
                self._have_tensors = any(isinstance(leaf, Tensor) for leaf in leaves_of(key))
            self._latest.append(self._to_keep(key))
        self._drawn += 1

    def _to_keep(self, key: Any) -> Any:
        """A dataset's ``index += 1`` changes a tensor, and from a worker too."""
        return copy_of(key) if self._have_tensors else key

    @property
    def any_key(self) -> Any:
        return self._to_keep(self._latest[-1]) if self._latest else None

    def place(self, start: int) -> dict[str, Any]:
        """For a pass that goes on with key number ``start``."""
        place: dict[str, Any] = {"drawn": self._drawn, "first": self._first}
        if self._draws is not None:
            place |= {"marks": dict(self._draws.marks), "is_complete": self._draws.is_complete}
            if not self._draws.is_complete:
                place["memory"] = self._memory()
        if self._are_plain:  # The sampler may go by things that have changed since, such as the losses.
            count = self._drawn - self._has_ended - start
            place["ahead"] = list(self._latest)[-count:] if count > 0 else []
        return place

    def seek(self, start: int, drawn: int, place: Mapping[str, Any]) -> bool:
        """Returns whether the sampler is seen to give the keys that it gave before."""
        draws = self._draws or Draws({})
        if start:
            with self._share.in_unison():
                draws.prepare_for(0)
                self._draw()
                draws.skip(self._iterator, 1, start)
            self._drawn = start
            self._ahead.clear()
            draws.lose_track()
        self.draw_up_to(drawn, is_again=True)
        for number, key in enumerate(place.get("ahead", [])[: len(self._ahead)]):
            if digest(key) != digest(self._ahead[number]):
                self._latest[number - len(self._ahead)], self._ahead[number] = key, self._to_keep(key)
        if place.get("first") not in (None, self._first):
            return False
        return "memory" not in place or place["memory"] in (None, self._memory())

    def _memory(self) -> int | None:
        return IteratorMemory(self._iterator, self._rewinder.known).fingerprint()

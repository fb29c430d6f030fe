"""Keeping track of the random numbers that a stream draws between the steps' own draws."""

from collections.abc import Iterator
from typing import Any

from ..state.random_generators import Generators
from ..support import randomness
from ..support.errors import warn

LIMIT = 1000


class Draws:
    """The states of the generators before each batch that a replay would not reach by itself.

    A replay runs no steps. So if a step has drawn numbers (dropout) and the stream then draws too (a new
    shuffle, a shuffle buffer), the stream would get other numbers than it did the first time. The same goes for the
    ``own`` generators of a data function, which another stage may draw from.
    """

    def __init__(self, marks: dict[int, randomness.RandomState] | None = None) -> None:
        self.marks = marks or {}
        self.overflowed = False

    def before_replaying(self, number: int, own: Generators | None) -> None:
        _restore(self.marks.get(number, {}), own)

    def watch(self, iterator: Iterator[Any], number: int, stage: str, own: Generators | None) -> Iterator[Any]:
        """``iterator``, watched from its batch ``number`` on. The generators must be as a replay leaves them."""
        return self._watched(iterator, number, stage, _capture(own), own)

    def _watched(
        self, iterator: Iterator[Any], number: int, stage: str, replayed: dict[str, Any], own: Generators | None
    ) -> Iterator[Any]:
        while not self.overflowed:
            before = _capture(own)
            try:
                batch = [next(iterator)]
            except StopIteration:
                return
            except BaseException:
                _restore(before, own)  # The batch will be asked for again.
                raise
            after = _capture(own)
            drawn = [name for name in before if not randomness.same(before[name], after[name])]
            if mark := {name: before[name] for name in drawn if not randomness.same(before[name], replayed[name])}:
                self.marks[number] = mark
            replayed.update({name: after[name] for name in drawn})
            number += 1
            if len(self.marks) > LIMIT:
                self.marks = {}
                self.overflowed = True
                warn(
                    f"From here on a resume of stage {stage!r} may not be exact: its data and its step both draw from "
                    "the same random generators in every batch. Pass seed_batches=True to Iteration, or give the "
                    "data a generator of its own."
                )
            yield batch.pop()
        yield from iterator


def _capture(own: Generators | None) -> dict[str, Any]:
    return randomness.capture(devices=False) | (own.capture() if own else {})


def _restore(states: dict[str, Any], own: Generators | None) -> None:
    randomness.restore(states)
    if own:
        own.restore(states)

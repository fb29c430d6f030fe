"""Keeping a trial of some data away from what could not be put back: the iterators and the queues that it holds."""

import functools
import queue
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ...state import kinds
from ..rewinder import Rewinder


def can_have_other_queues(rewinder: Rewinder) -> bool:
    """True if it has none. A trial would wait for ever for what others are to put in one."""
    leftovers = rewinder.leftovers
    own = {id(each) for each in _queues_in(rewinder.template).values() if each.empty()}
    return own.issuperset(map(id, leftovers.queues)) and not leftovers.has_lasting_thread


@contextmanager
def data_for_a_trial(rewinder: Rewinder) -> Iterator[Any]:
    """It fails if it goes on with an iterator that it holds. It has other queues, as a thread may outlast the trial."""
    leftovers, data = rewinder.leftovers, rewinder.template
    held = leftovers.iterators()
    for holder, name, _ in held:
        kinds.ATTRIBUTES.put(holder, name, failing(functools.partial(setattr, leftovers, "was_asked_for", True)))
    try:
        with rewinder.files.places_kept(), rewinder.own_datasets.files.places_kept():
            yield _with_other_queues(data) if leftovers.queues and can_have_other_queues(rewinder) else data
    finally:
        for holder, name, value in held:
            kinds.ATTRIBUTES.put(holder, name, value)


def failing(tell: Callable[[], None]) -> Iterator[Any]:
    """It tells if it is asked, as the wrapper may catch any error, and make another."""
    tell()
    yield from ()
    raise RuntimeError("The data goes on with an iterator that it holds.")


def _queues_in(data: Any) -> dict[str, Any]:
    return {name: value for name, value in kinds.attributes(data).items() if type(value) is queue.Queue}


def _with_other_queues(data: Any) -> Any:
    """``copy.copy`` would ask a wrapper's ``__getattr__`` before that has a loader to pass the question on to."""
    other = object.__new__(type(data))
    new_queues = {name: queue.Queue[Any](old.maxsize) for name, old in _queues_in(data).items()}
    for name, value in (kinds.attributes(data) | new_queues).items():
        kinds.ATTRIBUTES.put(other, name, value)
    return other

"""A cache of ``functools`` cannot be filled from outside. It is no state, unless a resume would get other results."""

import gc
import itertools
from collections.abc import Iterator
from typing import Any

from torch import nn

from ...engine.dry_runs.file_redirects import files_shadowed
from ...state import heaps, kinds, walk
from ...state.digest import digest
from ...state.kind_bases import Leaf
from ...state.nodes import Node
from ...state.undo import undone
from ...support.call_watching import calls_told_to
from .run_snapshot import RunSnapshot

CAUSE = "is a cache of results that go by random numbers or by the weights, or that the run changes"
CURE = "Keep them in a dict on a step or an op"
_MOST_BYTES, _MOST_CALLS = 2**20, 5000  # What is larger or slower is not worked out again.


class _TooSlow(BaseException):
    pass


class FunctionCaches:
    """Tries one entry of each cache of the script, at the first save after the run has filled it."""

    def __init__(self, snapshot: RunSnapshot) -> None:
        nodes = [node for node in snapshot.nodes.values() if type(node.thing) is kinds.CACHED and node.group is None]
        own = [node for node in nodes if snapshot.reach.is_own(node.thing.__module__) or not _is_in_a_tool(node)]
        self._misses = {node: node.thing.cache_info().misses for node in own}
        self._with_state: list[Node] = []

    def with_state(self) -> list[Node]:
        for node, misses in list(self._misses.items()):
            if node.thing.cache_info().misses != misses:
                del self._misses[node]
                if _would_give_another_result(node.thing):
                    self._with_state.append(node)
        return self._with_state


def _is_in_a_tool(node: Node) -> bool:
    return node.unit is not None and node.unit.is_tool


def _entries(cache: Any) -> Iterator[tuple[Any, Any]]:
    """A cache shows its keys and results only to the garbage collector."""
    held = [part for part in gc.get_referents(cache) if part is not vars(cache)]
    table = next(part for part in reversed(held) if type(part) is dict)
    if cache.cache_parameters()["maxsize"] is None:
        yield from table.items()
    else:
        keys = set(map(id, table))
        yield from ((key, result) for key, result in itertools.pairwise(held) if id(key) in keys)


def _would_give_another_result(cache: Any) -> bool:
    for key, result in _entries(cache):
        if _is_small(result) and not cache.cache_parameters()["typed"]:
            args, keywords = _arguments(key)
            again = _call_briefly(cache.__wrapped__, args, keywords)
            return again is not None and again != digest(result)
        break
    return False


def _arguments(key: Any) -> tuple[list[Any], dict[str, Any]]:
    """In a key, a plain ``object`` stands before the keywords."""
    parts = list(key) if type(key) is tuple else [key]
    end = next((number for number, part in enumerate(parts) if type(part) is object), len(parts))
    return parts[:end], dict(zip(parts[end + 1 :: 2], parts[end + 2 :: 2], strict=True))


def _is_small(result: Any) -> bool:
    if not heaps.probe([result], most=heaps.LARGE).objects <= heaps.LARGE:
        return False
    size = 0
    for found in walk.search([result], lambda found: isinstance(found.thing, nn.Module) or walk.is_helper(found)):
        kind = kinds.kinds_of(found.thing)[0]
        size += kind.size(found.thing) if isinstance(kind, Leaf) else 0
        if size > _MOST_BYTES or walk.is_live(found.thing) or (kind is kinds.CONSTANT and found.holder is not None):
            return False
    return True


def _call_briefly(function: Any, args: list[Any], keywords: dict[str, Any]) -> bytes | None:
    calls = 0

    def count(*_: Any) -> None:
        nonlocal calls
        calls += 1
        if calls > _MOST_CALLS:
            raise _TooSlow

    with undone([function, args], "Trying a cache", values=False), files_shadowed():
        try:
            with calls_told_to(count):
                result = function(*args, **keywords)
        except (Exception, _TooSlow):  # Then nothing is known.
            return None
        return digest(result)

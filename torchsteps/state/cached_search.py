"""A search of the user's objects that is made once, and again only when a quick look sees a change."""

import gc
import operator
import types
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from . import kinds, walk

T = TypeVar("T")
_MOST_THINGS, _LONGEST = 1000, 200
_CODE = (type, types.ModuleType, types.FunctionType, types.GeneratorType)


class CachedSearch(Generic[T]):
    """A full search may take seconds, as through a trie or the index of a dataset. The quick look is bounded.

    Args:
        is_sought: Whether objects of a class are what the search looks for.
    """

    def __init__(self, is_sought: Callable[[type], bool]) -> None:
        self._is_sought = is_sought
        self._seen: list[Any] | None = None
        self._result: T

    def result(self, roots: Iterable[Any], search: Callable[[], T]) -> T:
        """What ``search`` gave last time, unless other sought objects are near the roots now."""
        seen = self._nearby(roots)
        if self._seen is None or len(seen) != len(self._seen) or not all(map(operator.is_, seen, self._seen)):
            self._result = search()
            self._seen = seen
        return self._result

    def forget(self) -> None:
        self._seen = None
        vars(self).pop("_result", None)

    def _nearby(self, roots: Iterable[Any]) -> list[Any]:
        """The sought objects among the first things that the roots lead to, breadth first. No user code runs."""
        things, sought = list(roots), []
        visited = set(map(id, things))
        for thing in things:
            kind = type(thing)
            if self._is_sought(kind):
                sought.append(thing)
            elif len(things) < _MOST_THINGS and not issubclass(kind, _CODE) and not _is_long(thing):
                parts = [x for x in gc.get_referents(thing) if type(x) not in kinds.ATOMS and id(x) not in visited]
                visited.update(map(id, parts))
                things += parts
        return sorted(sought, key=id)


def _is_long(thing: Any) -> bool:
    kind: Any = next((kind for kind in walk.CONTAINERS if issubclass(type(thing), kind)), None)
    return kind is not None and kind.__len__(thing) > _LONGEST

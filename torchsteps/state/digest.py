"""A value as a few bytes, which are the same for equal values, whichever process has made them and however."""

import hashlib
from collections.abc import Callable
from typing import Any

from . import kinds, packages, variables
from .kind_bases import Holder, Leaf, Sealed, Unsaveable, pairs

_MOST_DEPTH = 50


def digest(value: Any, is_apart: Callable[[Any], bool] = lambda thing: False) -> bytes:
    """Of the things that ``is_apart`` is true of, only the class counts."""
    return _hash(_Describer(is_apart).describe(value, 0))


def _hash(text: Any) -> bytes:
    return hashlib.blake2b(repr(text).encode(errors="replace"), digest_size=8).digest()


class _Describer:
    def __init__(self, is_apart: Callable[[Any], bool]) -> None:
        self._is_apart = is_apart
        self._done: dict[int, tuple[Any, Any]] = {}

    def describe(self, value: Any, depth: int) -> Any:
        cls = type(value)
        if cls in (int, float, bool, str, bytes, type(None)):
            return value
        if issubclass(cls, variables.CODE):
            return value.__qualname__
        if depth > _MOST_DEPTH or variables.is_module(value) or self._is_apart(value):
            return cls.__name__
        if id(value) not in self._done:
            self._done[id(value)] = value, cls.__name__  # for a way back to it
            self._done[id(value)] = value, _hash(self._sides(value, depth + 1))
        return self._done[id(value)][1]

    def _sides(self, value: Any, depth: int) -> list[Any]:
        main, *others = kinds.kinds_of(value)
        if isinstance(main, kinds.Scalar):
            return [value.tobytes()]
        if isinstance(main, kinds.Array) and not value.dtype.hasobject:
            return [main.mark(value.copy(), briefly=False)]  # whether it is read-only or not
        if isinstance(main, Sealed):
            return [type(value).__name__]
        if isinstance(main, Leaf) and not isinstance(main, (kinds.Array, kinds.Table)):
            return [main.mark(value, briefly=False)]
        if isinstance(main, Holder):
            if main is kinds.ATTRIBUTES and packages.ties_in(value):
                return [type(value).__name__]
            return [self._parts(kind, value, depth) for kind in (main, *others) if isinstance(kind, Holder)]
        try:
            return [self.describe(main.take_apart(value), depth)]
        except Unsaveable:
            return [type(value).__name__]

    def _parts(self, kind: Holder, value: Any, depth: int) -> Any:
        parts = [(self.describe(key, depth), self.describe(part, depth)) for key, part in pairs(kind.parts(value))]
        if issubclass(type(value), (set, frozenset)):
            return sorted(repr(part) for _, part in parts)
        return sorted(parts, key=repr) if kind is kinds.ATTRIBUTES else parts

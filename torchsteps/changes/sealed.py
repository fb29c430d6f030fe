"""Things whose state cannot be saved, and of which we can only tell that it has changed."""

import functools
import pickle
import re
import types
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..base import search
from ..base.contents import marks
from . import kinds

WRAP = "Keep it in an object whose state_dict and load_state_dict save it in some way"
CACHED = type(functools.cache(id))
_DRAWS = re.compile(r"rand.*|r?sample|shuffle|choices?|permutation|integers|(normal|uniform|bernoulli)_?|multinomial")


class Sealed(NamedTuple):
    """Stands for such a thing. ``mark`` gives another value once it has changed."""

    mark: Callable[[], Any]
    cause: str
    cure: str = WRAP


def environment(thing: Any) -> Sealed:
    """It is taken to have moved on."""
    cure = "Run it in this process, as SyncVectorEnv does" if kinds.is_remote(thing) else WRAP
    return Sealed(object, f"is an environment ({type(thing).__name__}) that cannot be looked into", cure)


def cache(function: Any) -> Sealed | None:
    """A cache is no state, unless what it holds was drawn at random."""
    code = getattr(function.__wrapped__, "__code__", None)
    names = (item.argval for item in search.instructions(code)) if code else ()
    if not any(type(name) is str and name in code.co_names and _DRAWS.fullmatch(name) for name in names):  # type: ignore[union-attr]
        return None
    cause = "is a cache of a function that draws random numbers"
    return Sealed(lambda: function.cache_info().misses, cause, "Keep its results in a dict on a step or an op")


def library_object(thing: Any) -> Sealed:
    """One that is compiled, or that holds a lock or a file."""
    cause = f"is a {type(thing).__name__}, whose state cannot be saved without pickle"
    return Sealed(functools.partial(_digest, thing), cause)


class _Summing(pickle.Pickler):
    """Pickle is the one way in which compiled objects show their state. Only a sum of the bytes is kept."""

    def __init__(self) -> None:
        self.sum = 0
        super().__init__(types.SimpleNamespace(write=self._add), protocol=4)

    def _add(self, data: bytes) -> None:
        self.sum = zlib.crc32(data, self.sum)

    def persistent_id(self, thing: Any) -> Any:
        if type(thing) in search.ATOMS or type(thing) in search.CONTAINERS:
            return None
        if isinstance(thing, Tensor) or type(thing).__name__ == "ndarray":
            return None if thing.dtype == object else repr(marks.mark(thing))
        is_number = type(thing).__module__.startswith("numpy")
        is_apart = isinstance(thing, (*kinds.CODE, types.ModuleType, nn.Module)) or kinds.is_machinery(thing)
        return type(thing).__name__ if is_apart and not is_number else None

    def reducer_override(self, thing: Any) -> Any:
        if attributes := search.attributes(thing):  # Its own way may well refuse, for the sake of a lock.
            return dict, (), None, None, iter(attributes.items())
        return NotImplemented


def _digest(thing: Any) -> int:
    summing = _Summing()
    try:
        summing.dump(thing)
    except Exception:
        return 0  # It does not show its state.
    return summing.sum

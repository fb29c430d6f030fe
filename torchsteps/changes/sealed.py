"""Things whose state cannot be saved, and of which we can only tell that it has changed."""

import functools
import gc
import pickle
import re
import types
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..state import marks, walk
from ..support.tensors import is_array
from . import kinds

WRAP = "Keep it in an object whose state_dict and load_state_dict save it in some way"
CACHED = type(functools.cache(id))
_LOADS, _MOST_RESULTS, _LONG = ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD"), 64, 100
_WEIGHTS = (nn.Module, nn.Parameter)
_SEEDS = {"default_rng", "RandomState", "Random", "manual_seed", "seed"}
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


def cache(function: Any, trained: set[int]) -> Sealed:
    """A cache is no state, unless a resume would fill it with other values. ``trained`` holds the ids of weights."""
    first, seen = function.cache_info().misses, dict[int, Any]()

    def is_state() -> bool:
        if function.cache_info().misses == first and not seen:
            return False
        held = [found.thing for found in walk.search(gc.get_referents(function), _is_in_cache, code=True)]
        results = [x for x in held if isinstance(x, Tensor) or is_array(x)]
        has_changed = [seen.setdefault(id(x), (x, marks.mark(x)))[1] != marks.mark(x) for x in results[:_MOST_RESULTS]]
        return any(has_changed) or _goes_by_the_run(function.__wrapped__, held, trained)

    cause = "is a cache of results that go by random numbers or by the weights, or that the run changes"
    return Sealed(is_state, cause, "Keep them in a dict on a step or an op")


def _is_in_cache(found: walk.Found) -> bool:
    return isinstance(found.thing, walk.CONTAINERS)


def _goes_by_the_run(function: types.FunctionType, held: list[Any], trained: set[int]) -> bool:
    """As far as its code shows. ``held`` are the cache's arguments and results."""
    functions, modules, names, keys = list[Any]([function]), list[Any](), set[str](), set[str]()
    for own in functions:
        code = list(walk.instructions(own.__code__))
        names |= {item.argval for item in code if item.opname.startswith(_LOADS)}
        keys |= {item.argval for item in code if isinstance(item.argval, str)}
        cells = (value for cell in own.__closure__ or () for value in gc.get_referents(cell))
        members = (getattr(thing, name, None) for thing in held if isinstance(thing, nn.Module) for name in names)
        helpers = (x for x in held if walk.is_users(type(x).__module__) and not isinstance(x, nn.Module))
        for value in _reached([*walk.globals_of(own).values(), *cells, *members, *helpers], keys):
            value = getattr(value, "__func__", value)
            functions += [value] if kinds.is_users_function(value) and value not in functions else []
            modules += [value] if isinstance(value, _WEIGHTS) else []
    weights = (x for module in modules for x in (module.parameters() if isinstance(module, nn.Module) else [module]))
    makes_layers = any(isinstance(x, nn.Module) and type(x).__name__ in names and [*x.parameters()] for x in held)
    draws = any(map(_DRAWS.fullmatch, names)) and _SEEDS.isdisjoint(names)
    return draws or makes_layers or not trained.isdisjoint(map(id, weights))


def _reached(values: list[Any], keys: set[str]) -> Iterator[Any]:
    """Those, and what code that has these names and strings may take out of them."""

    def enters(found: walk.Found) -> bool:
        if isinstance(thing := found.thing, walk.CONTAINERS) and found.holder and len(thing) > _LONG:
            first = next(iter(thing.values() if isinstance(thing, dict) else thing))
            return is_used(found) and isinstance(first, _WEIGHTS)  # If not, they are samples.
        return is_used(found) and not callable(thing) and not kinds.is_machinery(thing)

    def is_used(found: walk.Found) -> bool:
        holder = found.holder.thing if found.holder else None
        is_mixed = isinstance(holder, dict) and not all(isinstance(x, _WEIGHTS) for x in holder.values())
        return found.key in keys or not (found.is_attribute or is_mixed)

    return (found.thing for found in walk.search(values, enters) if is_used(found))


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
        if type(thing) in walk.ATOMS or type(thing) in walk.CONTAINERS:
            return None
        if isinstance(thing, Tensor) or type(thing).__name__ == "ndarray":
            return None if thing.dtype == object else repr(marks.mark(thing))
        is_number = type(thing).__module__.startswith("numpy")
        is_apart = isinstance(thing, (*kinds.CODE, types.ModuleType, nn.Module)) or kinds.is_machinery(thing)
        return type(thing).__name__ if is_apart and not is_number else None

    def reducer_override(self, thing: Any) -> Any:
        if attributes := walk.attributes(thing):  # Its own way may well refuse, for the sake of a lock.
            return dict, (), None, None, iter(attributes.items())
        return NotImplemented


def _digest(thing: Any) -> int:
    summing = _Summing()
    try:
        summing.dump(thing)
    except Exception:
        return 0  # It does not show its state.
    return summing.sum

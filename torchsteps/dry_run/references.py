"""Finding all that a run could change, by following attributes, containers and what functions refer to."""

import collections
import dis
import functools
import io
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler

from ..base import randomness

CONTAINERS = (dict, list, set, collections.deque)
_ATOMS = frozenset({int, float, bool, str, bytes, type(None)})
_LONGEST = 10_000  # a longer container is data, and is not searched
_KNOWN = (nn.Module, Optimizer, DataLoader, Dataset, Sampler, types.SimpleNamespace, collections.UserDict)


@functools.cache
def _is_users(module: str | None) -> bool:
    """Whether a module is neither installed nor part of Python."""
    package = str(module).partition(".")[0]
    if package == "torchsteps" or package in sys.stdlib_module_names:
        return False
    files = (getattr(sys.modules.get(name), "__file__", None) for name in (str(module), package))
    # A script is the user's even where a launcher or a kernel stands in for it.
    return package == "__main__" or not any("-packages" in path for path in files if path)


def is_open(thing: Any) -> bool:
    """Whether to look into an object. Loggers, files, trackers and other libraries' machinery stay closed."""
    if isinstance(thing, (type, types.ModuleType)):
        return False
    kind = type(thing)
    if isinstance(thing, _KNOWN) or str(kind.__module__).startswith("torchsteps") or _is_users(kind.__module__):
        return True
    return hasattr(kind, "load_state_dict") or any(map(randomness.is_generator, _vars(thing).values()))


def _vars(thing: Any) -> dict[str, Any]:
    found = getattr(thing, "__dict__", None)
    return found if isinstance(found, dict) else {}


def slots_of(thing: Any) -> dict[str, Any]:
    members = (item for kind in type(thing).__mro__ for item in vars(kind).values())
    names = [member.__name__ for member in members if isinstance(member, types.MemberDescriptorType)]
    return {name: getattr(thing, name) for name in names if not name.startswith("__") and hasattr(thing, name)}


def globals_of(function: types.FunctionType) -> dict[str, Any]:
    """The global variables that a user's function names."""
    if not _is_users(function.__module__):
        return {}
    names, codes = set(), [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
        names |= {item.argval for item in dis.get_instructions(code) if item.opname.endswith("_GLOBAL")}
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


def _parts(thing: Any) -> Iterator[Any]:
    if isinstance(thing, (*CONTAINERS, tuple)) and len(thing) <= _LONGEST:
        yield from thing.values() if isinstance(thing, dict) else thing
    if isinstance(thing, types.FunctionType):
        yield from (*(thing.__closure__ or ()), thing.__defaults__, *globals_of(thing).values())
    elif isinstance(thing, types.CellType):
        yield None if thing == types.CellType() else thing.cell_contents
    elif isinstance(thing, (types.MethodType, types.BuiltinMethodType)):
        yield from (thing.__self__, getattr(thing, "__func__", None))
    elif isinstance(thing, functools.partial):
        yield from (thing.func, thing.args, thing.keywords)
    elif isinstance(thing, collections.ChainMap):
        yield from thing.maps
    elif is_open(thing):
        # A loader's own iterator belongs to its workers.
        left_out = "_iterator" if isinstance(thing, DataLoader) else None
        yield from (item for name, item in _vars(thing).items() if name != left_out)
        yield from slots_of(thing).values()
        for kind in type(thing).__mro__:
            if _is_users(kind.__module__):
                yield from (item for name, item in vars(kind).items() if name != "__annotations__")
        if isinstance(thing, Optimizer):
            yield from thing.state.values()


def reachable(roots: Iterable[Any], but: type | tuple[type, ...] = ()) -> Iterator[Any]:
    """The roots and all that they lead to, each once, without what is of the type ``but``."""
    seen: dict[int, Any] = {}
    pending = list(roots)
    while pending:
        thing = pending.pop()
        if type(thing) not in _ATOMS and id(thing) not in seen and not isinstance(thing, but):
            seen[id(thing)] = thing
            yield thing
            pending.extend(_parts(thing))


def iterator_in(roots: Iterable[Any], but: type | tuple[type, ...] = ()) -> Any:
    """An iterator that the roots lead to, or None. Nothing can put back what is read from one."""
    roots = list(roots)
    found = (thing for thing in reachable(roots, but) if isinstance(thing, Iterator))
    # A file that is merely held is mostly written to, or read by position.
    return next((item for item in found if not isinstance(item, io.IOBase) or any(item is r for r in roots)), None)

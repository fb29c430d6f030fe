"""What the classes of objects tell: which package they are of, and whether they are tied to the world outside.

Nothing here goes by where a package is installed, and no code of an object runs.
"""

import collections
import enum
import functools
import gc
import importlib.machinery
import itertools
import sys
import traceback
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch import nn

from ..integrations.tensordict import is_tensordict_class

T = TypeVar("T")
_GIVEN = frozenset({*sys.stdlib_module_names, "torch", "torchsteps"})
_COMPILED_FILES = tuple(importlib.machinery.EXTENSION_SUFFIXES)
_METHODS = (types.MethodType, types.BuiltinMethodType)
_LARGE_PACKAGE = 40  # modules that are loaded
_MOST_ITEMS, _MOST_OBJECTS = 20, 500  # How far to look for ties. The items of a long container are alike.


class Tie(enum.IntEnum):
    NONE = 0
    HANDLE = 1  # a file or a lock: it cannot be saved, and the next process makes its own
    PARTNER = 2  # a thread, a process or a connection, which may act at any time


_HANDLES = ("io", "thread", "weakref", "tempfile", "mmap", "multiprocessing.synchronize", "torchsteps.engine.context")
_PARTNERS = ("socket", "ssl", "queue", "subprocess", "sqlite3", "asyncio", "concurrent", "multiprocessing")


def package_of(module: str | None) -> str:
    return str(module).partition(".")[0]


def is_pythons(module: str | None) -> bool:
    return package_of(module) in sys.stdlib_module_names


def is_given(module: str | None) -> bool:
    """Whether a module of this name is Python's, torch's or ours."""
    return package_of(module) in _GIVEN


def is_followed(module: str | None) -> bool:
    """Whether the variables of a module count as state.

    Those of a package with compiled parts, such as NumPy or Pillow, do not. They go with state that Python cannot see,
    so putting back only them would break it.
    """
    return not is_given(module) and not _is_compiled(package_of(module), len(sys.modules))


def is_library(module: str | None) -> bool:
    """Whether it is of a package that is too large or too compiled to be a script's helper."""
    return not is_followed(module) or _is_large_library(package_of(module), len(sys.modules))


@functools.lru_cache(maxsize=256)
def _is_large_library(package: str, modules_loaded: int) -> bool:
    """A package that uses torchsteps is a user's project, however large it is."""
    modules = _modules_of(package)
    if len(modules) < _LARGE_PACKAGE:
        return False
    return not any(_is_import_of_ours(value) for module in modules for value in list(own_dict(module).values()))


def _is_import_of_ours(value: Any) -> bool:
    if type(value) is types.ModuleType:
        return package_of(own_dict(value).get("__name__")) == "torchsteps"
    return issubclass(type(value), type) and package_of(own_dict(value).get("__module__")) == "torchsteps"


@functools.lru_cache(maxsize=1024)
def _is_compiled(package: str, modules_loaded: int) -> bool:
    files = (own_dict(module).get("__file__") for module in _modules_of(package))
    return any(type(file) is str and file.endswith(_COMPILED_FILES) for file in files)


def _modules_of(package: str) -> list[Any]:
    return [sys.modules.get(name) for name in _module_names(len(sys.modules)).get(package, ())]


@functools.lru_cache(maxsize=1)
def _module_names(modules_loaded: int) -> dict[str, list[str]]:
    """By package. It looks into no module, as there are thousands and few are ever asked about."""
    names = collections.defaultdict(list)
    for name in list(sys.modules):
        names[package_of(name)].append(name)
    return names


class Reach:
    """How far code is followed.

    The script's own packages are ``__main__``, that of the code which has called us, and those that define the pieces.
    A module that is in no package, such as a ``utils.py``, counts as its own too.
    """

    def __init__(self, pieces: Iterable[Any]) -> None:
        callers = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe()))
        modules = ["__main__", next((name for name in callers if not is_given(name)), "__main__")]
        for piece in filter(is_ours, pieces):
            modules += [base.__module__ for base in type(piece).__mro__ if issubclass(base, nn.Module)]
        self._own = {package_of(module) for module in modules if not is_given(module)}

    def is_own(self, module: str | None) -> bool:
        if package_of(module) in self._own:
            return True
        loaded = sys.modules.get(str(module))
        is_one_file = loaded is not None and "." not in str(module) and "__path__" not in own_dict(loaded)
        return is_one_file and is_followed(module)

    def own_modules(self) -> list[Any]:
        packages = filter(self.is_own, _module_names(len(sys.modules)))
        return [module for package in packages for module in _modules_of(package)]

    def is_followed(self, module: str | None) -> bool:
        return self.is_own(module) or is_followed(module)

    def is_large(self, module: str | None) -> bool:
        """Whether it is of a large package that is not the script's. Its code leads to half of all that is loaded."""
        return not self.is_own(module) and _is_large_library(package_of(module), len(sys.modules))

    def is_helper(self, module: str) -> bool:
        """Whether it is the script's, or of a small package in plain Python."""
        return self.is_followed(module) and not self.is_large(module)

    def leads(self, source: str | None, module: str | None) -> bool:
        """Whether code of one module is followed into another."""
        is_left = self.is_large(source) and package_of(source) != package_of(module)
        return not is_left or self.is_own(module)


def own_dict(thing: Any) -> Any:
    """``vars(thing)``, or an empty dict. A lazy module or a proxy does not notice."""
    try:
        return object.__getattribute__(thing, "__dict__")
    except AttributeError:
        return {}


def by_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """A cache that lets go of a class, as a class that a function has made may hold a whole model."""
    results: dict[int, T] = {}

    def cached(cls: type) -> T:
        try:
            return results[id(cls)]
        except KeyError:
            weakref.finalize(cls, results.pop, id(cls), None).atexit = False
            return results.setdefault(id(cls), function(cls))

    return cached


def defines(cls: type, *names: str) -> bool:
    """Like ``hasattr`` for each name, which would run the code of a metaclass."""
    return all(any(name in vars(base) for base in cls.__mro__) for name in names)


def keeps_its_own_state(cls: type) -> bool:
    """Whether it has a ``state_dict``, and is more than data that has one."""
    return defines(cls, "state_dict", "load_state_dict") and not is_tensordict_class(cls)


def is_ours(thing: Any) -> bool:
    """Whether the thing is of a class of torchsteps, or of a subclass."""
    return any(package_of(base.__module__) == "torchsteps" for base in type(thing).__mro__)


@by_class
def tie_of(cls: type) -> Tie:
    """What the objects of this class are themselves."""
    for base in cls.__mro__[:-1]:
        module = str(base.__module__).lstrip("_")
        if module == "threading" or base.__name__ == "_local":
            return Tie.PARTNER if base.__name__ in ("Thread", "_local") else Tie.HANDLE
        if module == "multiprocessing.sharedctypes":
            return Tie.NONE
        if module.startswith(_HANDLES) and is_given(base.__module__):
            return Tie.HANDLE
        if package_of(module) in _PARTNERS:
            return Tie.PARTNER
    return Tie.NONE


def ties_in(thing: Any) -> Tie:
    """The strongest tie in a thing, its containers, and the objects of its own package that it holds."""
    packages = {package_of(base.__module__).lstrip("_") for base in type(thing).__mro__} - {"builtins"}
    strongest, seen, pending = Tie.NONE, {id(thing)}, [thing]
    for part in itertools.islice(pending, _MOST_OBJECTS):
        cls = type(part)
        strongest = max(strongest, tie := tie_of(cls))
        if tie is not Tie.NONE:
            continue
        if issubclass(cls, (dict, list, tuple, set)):
            inner = gc.get_referents(part)[: None if issubclass(cls, dict) and len(part) < 500 else _MOST_ITEMS]
        elif cls in _METHODS or package_of(cls.__module__).lstrip("_") in packages:
            inner = gc.get_referents(part)
        else:
            continue
        for item in inner:
            if id(item) not in seen and not issubclass(type(item), (type, str, int, float)):
                seen.add(id(item))
                pending.append(item)
    return strongest

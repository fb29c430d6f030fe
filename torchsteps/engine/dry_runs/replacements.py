"""Replacing functions under every name that a module has for them, as after ``from os import remove``."""

import functools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

Handler = Callable[..., Any]  # It takes the real function, and then the arguments.
_OF_THE_IMPORT_SYSTEM = ("posix", "nt", "_io")
_identity = object.__hash__  # Like id(), which would call each audit hook, for each variable of each module.


class Replacements:
    """A call of a replaced function goes to its handler whenever ``applies()``, and else to the real function."""

    def __init__(self, applies: Callable[[], bool]) -> None:
        self.applies = applies
        self._functions: dict[int, _Replacement] = {}  # by the identity of the real function
        self._methods: dict[tuple[type, str], Any] = {}  # the real ones

    def add(self, module: str, name: str, handler: Handler) -> None:
        """``name`` may have dots. A method is replaced at once, and a function by :meth:`install`."""
        try:
            real = operator.attrgetter(name)(sys.modules[module])
        except (KeyError, AttributeError):  # It is not imported, or not on this system.
            return
        path, _, last = name.rpartition(".")
        owner = operator.attrgetter(path)(sys.modules[module]) if path else None
        if isinstance(owner, type):
            if (owner, last) not in self._methods:
                self._methods[owner, last] = vars(owner)[last]
                replacement = _Replacement(self, handler, real)
                setattr(owner, last, lambda *args, **kwargs: replacement(*args, **kwargs))
        elif not (isinstance(real, _Replacement) and real.owner is self):
            self._functions.setdefault(_identity(real), _Replacement(self, handler, real))

    def install(self) -> None:
        _rebind(self._functions)

    def uninstall(self) -> None:
        _rebind({_identity(replacement): replacement.real for replacement in self._functions.values()})
        for (owner, name), real in self._methods.items():
            setattr(owner, name, real)


class _Replacement:
    """Stands for a function. Like a built-in one, it does not become a method in a class."""

    def __init__(self, owner: Replacements, handler: Handler, real: Any) -> None:
        self.owner, self._handler, self.real = owner, handler, real
        functools.update_wrapper(self, real, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.owner.applies():
            return self._handler(self.real, *args, **kwargs)
        return self.real(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or bool(self.real == other)  # for sets such as os.supports_dir_fd

    def __hash__(self) -> int:
        return hash(self.real)

    def __reduce__(self) -> str:
        return str(self.real.__name__)


def _rebind(new: dict[int, Any]) -> None:
    """In all modules, replace the objects that have these identities."""
    for name, module in sys.modules.copy().items():
        if name in _OF_THE_IMPORT_SYSTEM or not issubclass(type(module), types.ModuleType):
            continue
        variables = object.__getattribute__(module, "__dict__")  # This sets off no lazy import.
        if not new.keys().isdisjoint(map(_identity, list(variables.values()))):
            for key, value in list(variables.items()):
                if _identity(value) in new:
                    variables[key] = new[_identity(value)]

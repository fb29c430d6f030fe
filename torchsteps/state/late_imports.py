"""Modules that code imports only as it runs. Their variables begin as the import leaves them, so that is watched."""

import importlib
import sys
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ..support import randomness

# Those that this process has imported under watch. For one that drew random numbers: the generators before that.
seen: dict[str, randomness.RandomState | None] = {}


@contextmanager
def watched(awaited: Container[str], then: Callable[[], None]) -> Iterator[None]:
    """Call ``then`` right after each import of a module that is awaited."""
    finder = _Finder(awaited, then)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        with suppress(ValueError):  # The script may have put back an earlier list.
            sys.meta_path.remove(finder)


def import_again(name: str, generators: randomness.RandomState | None) -> None:
    """As another process did. If that fails here, the code that needs the module says why."""
    with randomness.preserved(), suppress(ImportError):
        randomness.restore(generators or {})
        importlib.import_module(name)


class _Finder:
    def __init__(self, awaited: Container[str], then: Callable[[], None]) -> None:
        self._awaited, self._then = awaited, then
        self._unfinished = 0

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self._awaited:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if (spec := finder.find_spec(name, path, target)) is not None:
                if spec.loader is not None:
                    spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
                return spec
        return None

    def execute(self, module: ModuleType, loader: Any) -> None:
        name, before = module.__name__, randomness.capture()
        self._unfinished += 1
        try:
            loader.exec_module(module)
        finally:
            self._unfinished -= 1
        seen[name] = None if randomness.same(before, randomness.capture()) else before
        if not self._unfinished:
            self._then()


class _Loader:
    """Stands in for the real one until the module runs."""

    def __init__(self, real: Any, finder: _Finder) -> None:
        self._real, self._finder = real, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._real
        self._finder.execute(module, self._real)

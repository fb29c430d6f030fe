"""The hooks of a module, an optimizer or a tensor, under keys that are the same in the next process.

torch numbers all hooks of a process in one row. Here, those that were there at the start go by their place among
them. One that the run has added gets a negative number, which torch never gives out.
"""

import collections
import functools
import types
from typing import Any

from torch import Tensor, nn

from ..support import torch_private
from . import packages, variables
from .kind_bases import Container, Parts

_OF_A_MODULE = [name for name, table in vars(nn.Module()).items() if isinstance(table, collections.OrderedDict)]


def tables_of(owner: Any) -> dict[str, Any]:
    if isinstance(owner, Tensor):
        return torch_private.gradient_hook_tables(owner)
    own = packages.own_dict(owner)
    if isinstance(owner, nn.Module):
        return {name: own[name] for name in _OF_A_MODULE if "hooks" in name and name in own}
    return {name: table for name, table in own.items() if type(table) is collections.OrderedDict and "hooks" in name}


def module_of(hook: Any) -> str:
    """Where its code is from."""
    while type(hook) in (functools.partial, types.MethodType):
        hook = hook.func if type(hook) is functools.partial else hook.__func__
    return variables.module_of(hook) if type(hook) is types.FunctionType else type(hook).__module__


def _is_given(hook: Any) -> bool:
    """Only a script registers a function such as ``torch.sign``."""
    return callable(hook) and type(hook) is not types.BuiltinFunctionType and packages.is_given(module_of(hook))


class HookSet:
    """The hooks of one owner. Those of torch and our own, such as a lazy layer's, are left alone."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self._left_alone: set[int] = set()
        self._first = sorted({number for _, number, _ in self._watched()})

    def _watched(self) -> list[tuple[str, int, Any]]:
        tables = tables_of(self.owner).items()
        found = [(name, number, hook) for name, table in tables if table for number, hook in table.items()]
        given = {number for _, number, hook in found if _is_given(hook)}
        return [entry for entry in found if entry[1] not in given and entry[1] not in self._left_alone]

    def leave_the_new_alone(self) -> None:
        self._left_alone |= {number for _, number, _ in self._watched() if number >= 0} - set(self._first)

    def entries(self) -> dict[tuple[str, int], Any]:
        return {(name, self._key(number)): hook for name, number, hook in self._watched()}

    def _key(self, number: int) -> int:
        return self._first.index(number) if number in self._first else min(number, -1 - number)

    def replace(self, entries: dict[tuple[str, int], Any]) -> None:
        if isinstance(self.owner, Tensor) and entries:
            torch_private.make_gradient_hook_tables(self.owner)
        tables, watched = tables_of(self.owner), self.entries()
        for name, chain in tables.items():
            for table in getattr(chain, "maps", [chain]):  # A copy of a piece also has the hooks of the original.
                for number in [number for number in table if (name, self._key(number)) in watched]:
                    del table[number]
        for (name, key), hook in entries.items():
            tables[name][self._first[key] if key >= 0 else key] = hook

    def form(self) -> int:
        return len(self._first)


class Hooks(Container):
    has_keys = False

    def parts(self, thing: Any) -> Parts:
        return thing.entries()  # type: ignore[no-any-return]

    def fill(self, thing: Any, parts: Any) -> None:
        thing.replace(parts)


HOOKS = Hooks()

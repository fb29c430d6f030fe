"""Finding the modules and tensors inside whatever a user hands over."""

import types
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from . import packages, walk


def find_members(holder: Any) -> Iterator[tuple[walk.Found, nn.Module | Tensor]]:
    """The modules and bare tensors in a module, a container or an object, at any depth. A method gives its module."""

    def enters(found: walk.Found) -> bool:
        return walk.is_helper(found) if found.holder else not isinstance(holder, (nn.Module, Tensor, Optimizer))

    for found in walk.search(holder, enters):
        thing: Any = found.thing.__self__ if isinstance(found.thing, types.MethodType) else found.thing
        is_member = isinstance(thing, nn.Module) or isinstance(found.thing, Tensor)
        if is_member and not (found.is_in_helper and packages.is_ours(thing)):
            yield found, thing


def members(holder: Any) -> list[tuple[str, nn.Module | Tensor]]:
    return [(found.name(), member) for found, member in find_members(holder)]

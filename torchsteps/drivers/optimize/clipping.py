"""The order in which the norm of the gradients is summed."""

import functools
from collections.abc import Callable

from torch import Tensor, nn
from torch.optim import Optimizer

from ...support.modules import parameters_of


class ModelOrder:
    """Puts parameters in the order of ``model.parameters()``, as the plain loop clips them.

    An optimizer's groups have another order, and a sum of floats depends on its order. Several optimizers follow
    each other, and so do the modules in one optimizer.
    """

    def __init__(self, find_modules: Callable[[], list[nn.Module]]) -> None:
        self._modules = functools.cache(find_modules)  # Only a run that clips pays for the search.
        self._ids: list[int] = []
        self._ordered: list[Tensor] = []

    def __call__(self, optimizers: list[Optimizer]) -> list[Tensor]:
        ids = list(map(id, parameters_of(optimizers)))
        if ids != self._ids:  # A run may add parameters.
            self._ids = ids
            self._ordered = [x for optimizer in optimizers for x in self._sorted(parameters_of([optimizer]))]
        return self._ordered

    def _sorted(self, parameters: list[Tensor]) -> list[Tensor]:
        places: dict[int, tuple[int, int]] = {}
        contents = [list(module.parameters()) for module in self._modules()]
        for held in sorted(contents, key=len, reverse=True):  # A whole model comes before a part of it.
            for number, parameter in enumerate(held):
                places.setdefault(id(parameter), (id(held), number))
        first_seen: dict[int, int] = {}

        def place(parameter: Tensor) -> tuple[int, int]:
            holder, number = places.get(id(parameter), (id(parameter), 0))
            return first_seen.setdefault(holder, len(first_seen)), number

        return sorted(parameters, key=place)

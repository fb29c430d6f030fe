"""Averaging the gradients of the optimizers that a user's piece steps by itself."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from ...engine.context.context import running
from ...support import torch_private_ranks
from ...support.modules import around_steps, parameters_of
from .adding_up import add_up, settle_placements
from .buckets import ScriptsBuckets
from .routes import Routes


class OwnSteps:
    """Just before each step, the gradients are averaged by the weights of the ranks' batches.

    Where the script has set up all of the data parallelism, its DDP works as it does in a plain loop.
    """

    def __init__(self, optimizers: list[Any], wrappers: list[Any], cleanup: ExitStack) -> None:
        trained = set(map(id, parameters_of(optimizers)))
        self._wrappers = [x for x in wrappers if trained.issuperset(map(id, torch_private_ranks.exchanged_by(x)))]
        self._left_alone: set[int] = set()
        self._of_wrappers = {id(parameter) for wrapper in self._wrappers for parameter in wrapper.parameters()}
        self._buckets = [ScriptsBuckets(wrapper, running.run.holders) for wrapper in self._wrappers]
        for buckets in self._buckets:
            cleanup.callback(buckets.close)
        for optimizer in optimizers:
            routes = Routes(running.run.holders)
            cleanup.callback(routes.close)
            average = functools.partial(self._average, optimizer, routes)
            cleanup.enter_context(around_steps(optimizer, average, lambda: None))

    def begin_turn(self, are_any_idle: Callable[[], Any]) -> None:
        if not self._wrappers:
            return
        is_the_scripts = running.run.loop.is_split_by_script and not are_any_idle()
        for buckets in self._buckets:
            buckets.catch_up()
        self._left_alone = self._of_wrappers if is_the_scripts else set()
        for wrapper in self._wrappers:
            wrapper.require_backward_grad_sync = is_the_scripts

    def _average(self, optimizer: Any, routes: Routes) -> None:
        run = running.run
        parameters = [x for x in parameters_of([optimizer]) if x.requires_grad and id(x) not in self._left_alone]
        for buckets in self._buckets:
            if buckets.has_been_reached:
                buckets.note_order()
        settle_placements(parameters)
        if run.mesh.data.size == 1:
            return
        if not routes.fits(parameters):
            routes.sort(parameters)
        own = run.loop.weight, [parameter.grad is not None for parameter in routes.wrapped]
        weights, reached = zip(*running.context.gather(own), strict=True)
        if not sum(weights):
            return
        _weigh(parameters, run.loop.weight * len(weights) / sum(weights))
        routes.finish_wrapped()
        for parameter, on_ranks in zip(routes.wrapped, zip(*reached, strict=True), strict=True):
            if not any(on_ranks):
                parameter.grad = None
        add_up(routes.plain, run.holders)
        routes.finish_others()


def _weigh(parameters: list[Tensor], factor: float) -> None:
    """The gradients of shards and of a rank's own parameters may already hold those of other ranks' batches."""
    holders = running.run.holders
    for parameter in parameters:
        if parameter.grad is not None and factor != 1 and not holders.is_mixed(parameter):
            parameter.grad = parameter.grad * factor if factor else parameter.grad.zero_()

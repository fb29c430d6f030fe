"""Weighting the gradients of a step that makes its own backward pass through FSDP."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from ...engine.context.context import running
from ...support.modules import is_fully_sharded


class StepWeights:
    """FSDP averages such gradients at once, with no weights. So where the ranks' batches count differently, each
    rank's are multiplied by its share before that.

    That takes a round trip in each batch, so it ends once a step has left the backward pass to ``Optimize``.
    """

    def __init__(self, parts: list[nn.Module]) -> None:
        self._modules = list(filter(is_fully_sharded, parts))
        self._known = {id(parameter) for part in parts for parameter in part.parameters(recurse=False)}

    @contextmanager
    def in_force(self) -> Iterator[None]:
        loop = running.run.loop
        weights = running.context.gather(loop.weight)
        if len(set(weights)) == 1:
            yield
            return
        loop.step_factor = loop.weight * len(weights) / sum(weights)
        hooked = set(self._known)

        def weigh(gradient: Tensor) -> Tensor:
            return gradient if loop.step_factor is None else gradient * loop.step_factor

        def hook_whole_parameters(module: nn.Module, arguments: Any) -> None:
            for parameter in module.parameters():
                if parameter.requires_grad and id(parameter) not in hooked:
                    hooked.add(id(parameter))
                    hooks.enter_context(parameter.register_hook(weigh))  # type: ignore[no-untyped-call]

        with ExitStack() as hooks:
            hooks.callback(setattr, loop, "step_factor", None)
            for module in self._modules:
                hooks.enter_context(module.register_forward_pre_hook(hook_whole_parameters))
            yield

"""Modules inside their wrappers, and what optimizers hold and do."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from . import torch_private


def unwrap(module: nn.Module) -> nn.Module:
    """The user's own module inside ``torch.compile`` and data-parallel wrappers."""
    while True:
        if isinstance(module, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
            module = module.module
        elif (inner := torch_private.compiled_module(module)) is not None:
            module = inner
        else:
            return module


def plain_namer(module: nn.Module) -> Callable[[str], str]:
    """A function from a name in the module's state to the name that it has when no part is wrapped."""
    wrappers = [
        f"{path}.{next(part.named_children())[0]}.".lstrip(".")
        for path, part in module.named_modules(remove_duplicate=False)
        if unwrap(part) is not part
    ]

    def rename(name: str) -> str:
        for prefix in reversed(wrappers):  # The innermost first, as that leaves the outer prefixes whole.
            if name.startswith(prefix):
                name = prefix[: prefix.rfind(".", 0, -1) + 1] + name[len(prefix) :]
        return name

    return rename


def parameters_of(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    parameters: list[Tensor] = []
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            parameters += group["params"]
    return parameters


def is_metric(value: Any, kinds: tuple[str, ...] = ("Metric", "MetricCollection")) -> bool:
    """Whether this is a torchmetrics object. Importing torchmetrics is slow, and whoever has one has done it."""
    library = sys.modules.get("torchmetrics")
    is_module = library is not None and isinstance(value, nn.Module)
    return is_module and isinstance(value, tuple(getattr(library, kind) for kind in kinds))


def is_optimizer(value: Any) -> bool:
    return hasattr(value, "param_groups")


def takes_hooks(optimizer: Any) -> bool:
    """A wrapper around an optimizer may lack the means for step hooks."""
    try:
        optimizer.register_step_post_hook(print).remove()
    except AttributeError:
        return False
    return True


def hookable_parts(optimizer: Any) -> list[Any]:
    """It and the optimizer inside it, as far as they take hooks. A wrapper such as SAM steps that by other methods."""
    inside = [item for item in getattr(optimizer, "__dict__", {}).values() if isinstance(item, Optimizer)]
    return [part for part in dict.fromkeys([optimizer, *inside[:1]]) if takes_hooks(part)]


@contextmanager
def around_steps(optimizer: Any, before: Callable[[], None], after: Callable[[], None]) -> Iterator[None]:
    """Inside, these are called once for each step, whether it goes through a wrapper or past it."""
    depth = 0

    def enter(*_: Any) -> None:
        nonlocal depth
        depth += 1
        if depth == 1:
            before()

    def leave(*_: Any) -> None:
        nonlocal depth
        depth -= 1
        if not depth:
            after()

    with ExitStack() as hooks:
        for part in hookable_parts(optimizer):
            hooks.enter_context(part.register_step_pre_hook(enter))
            hooks.enter_context(part.register_step_post_hook(leave))
        yield


def is_second_order(optimizer: Any) -> bool:
    """Whether the optimizer differentiates the gradients again, as timm's Adahessian says that it does."""
    return bool(getattr(optimizer, "is_second_order", False))


def has_modes(optimizer: Any) -> bool:
    """Whether the optimizer keeps other weights for evaluation than for training, as schedule-free ones do."""
    return callable(getattr(optimizer, "train", None)) and callable(getattr(optimizer, "eval", None))


class TrainingWeights:
    """Switches optimizers with modes to evaluation, and back without the rounding of ``eval()``, ``train()``."""

    def __init__(self, optimizers: Iterable[Any], values: list[Tensor] | None = None) -> None:
        """With ``values``, the training weights of an earlier switch, nothing is switched."""
        self.optimizers = list(optimizers)
        self.values = [tensor.detach().clone() for tensor in values or parameters_of(self.optimizers)]
        if not values:
            for optimizer in self.optimizers:
                optimizer.eval()

    def put_back(self) -> None:
        for optimizer in self.optimizers:
            optimizer.train()
        with torch.no_grad():
            for parameter, value in zip(parameters_of(self.optimizers), self.values, strict=True):
                parameter.copy_(value)


@contextmanager
def evaluation_weights(optimizers: Iterable[Any]) -> Iterator[None]:
    """Inside, the parameters of these optimizers, which are in training mode, are the ones to evaluate and keep."""
    weights = TrainingWeights(optimizers)
    try:
        yield
    finally:
        weights.put_back()

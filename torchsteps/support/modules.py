"""Modules inside their wrappers, and what optimizers hold and do."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from . import torch_private, torch_private_ranks
from .errors import PipeError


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
        return torch_private.without_activation_wrappers(name)

    return rename


def layers_of(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """They and all modules inside them, each once."""
    return list(dict.fromkeys(part for module in modules for part in module.modules()))


def is_fully_sharded(module: Any) -> bool:
    """Whether it has been through ``fully_shard``."""
    library = sys.modules.get("torch.distributed.fsdp")
    return library is not None and isinstance(module, library.FSDPModule)


def is_flat_sharded(module: Any) -> bool:
    """Whether it is a ``FullyShardedDataParallel``, whose shards look like whole tensors."""
    library = sys.modules.get("torch.distributed.fsdp")
    return library is not None and isinstance(module, library.FullyShardedDataParallel)


def refuse_flat_shards(module: nn.Module, action: str) -> None:
    if "torch.distributed.fsdp" in sys.modules and any(map(is_flat_sharded, module.modules())):
        raise PipeError(
            f"torchsteps cannot {action} a FullyShardedDataParallel model, which keeps its shards in flat tensors of "
            "its own. Use torch.distributed.fsdp.fully_shard in its place."
        )


def reshard(parts: Iterable[Any]) -> None:
    """After a forward pass with no backward pass, FSDP leaves whole parameters in place of some shards."""
    for part in filter(is_fully_sharded, parts):
        part.reshard()


def own_tensors(parts: Iterable[nn.Module]) -> set[int]:
    """The ids of the parameters and buffers that the script has told DDP to leave to each rank."""
    found: set[int] = set()
    for part in parts:
        if names := vars(part).get(torch_private_ranks.IGNORED_BY_DDP):
            named = *part.named_parameters(remove_duplicate=False), *part.named_buffers(remove_duplicate=False)
            found.update(id(tensor) for name, tensor in named if name in names)
        if isinstance(part, nn.parallel.DistributedDataParallel) and not part.broadcast_buffers:
            found.update(map(id, part.buffers()))
    return found


def is_redundancy_free(optimizer: Any) -> bool:
    """Whether this is a ``ZeroRedundancyOptimizer``, of whose state each rank has a part."""
    library = sys.modules.get("torch.distributed.optim")
    return library is not None and isinstance(optimizer, library.ZeroRedundancyOptimizer)


def state_of(thing: Any) -> Any:
    """Its ``state_dict``, as far as this rank has it."""
    if not is_redundancy_free(thing):
        return thing.state_dict()
    held = thing.optim.state
    state = {number: held[x] for number, x in enumerate(parameters_of([thing])) if x in held}
    return Optimizer.state_dict(thing) | {"state": state}


def load_state(thing: Any, state: Any) -> None:
    """Put back what :func:`state_of` has given."""
    if not is_redundancy_free(thing):
        thing.load_state_dict(state)
        return
    thing.optim.state.clear()
    thing.load_state_dict({**state, "state": dict(state["state"])})
    thing.state.clear()  # It would hold on to a copy that it never uses.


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

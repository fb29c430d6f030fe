"""Reading the gradients on parameters, and taking them off."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from torch import Tensor
from torch.nn.utils import get_total_norm

from ...support.tensors import is_sharded

Gradients: TypeAlias = list[tuple[Tensor, Tensor]]  # each after its parameter


def gradients_of(parameters: list[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def gradient_norm(parameters: list[Tensor], order: float = 2.0) -> Tensor:
    """The norm of all gradients together, whether they are dense, sparse or sharded."""
    dense = [g.coalesce().values() if g.is_sparse else g for g in gradients_of(parameters)]
    norm: Any = get_total_norm(dense, order)
    return norm.full_tensor() if is_sharded(norm) else norm  # type: ignore[no-any-return]


def take_from_others(owners: Sequence[Callable[[], Gradients]], own: Callable[[], Gradients]) -> Gradients:
    """Those of the other optimizers of a stage."""
    return [pair for take in owners if take != own for pair in take()]

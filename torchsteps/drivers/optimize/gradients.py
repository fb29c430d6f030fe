"""Reading the gradients on parameters, and taking them off."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from torch import Tensor

Gradients: TypeAlias = list[tuple[Tensor, Tensor]]  # each after its parameter


def gradients_of(parameters: list[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def take_from_others(owners: Sequence[Callable[[], Gradients]], own: Callable[[], Gradients]) -> Gradients:
    """Those of the other optimizers of a stage."""
    return [pair for take in owners if take != own for pair in take()]

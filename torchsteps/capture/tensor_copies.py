"""Copies of the tensors and generators that a step changes, so that it can be called again."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..support import randomness
from ..support.tensors import copy_into


def same_bits(a: Tensor, b: Tensor) -> bool:
    if torch.equal(a, b):
        return True
    return a.is_floating_point() and a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Autograd does not notice, so use it only to put back what was there."""
    with torch.inference_mode(tensor.is_inference()):
        copy_into(tensor.data, values.data)


class TensorCopies:
    """Some tensors, and torch's generators, to go back to."""

    def __init__(self, tensors: Sequence[Tensor], generators: Sequence[torch.Generator], on_device: bool) -> None:
        self._copies = [(tensor, tensor.detach().clone()) for tensor in tensors]
        self._states = [(generator, generator.get_state()) for generator in generators]
        self._random = randomness.capture() if on_device else {}

    def tensors(self) -> list[Tensor]:
        return [tensor for tensor, _ in self._copies]

    def drop_unchanged(self) -> None:
        self._copies = [(tensor, copy) for tensor, copy in self._copies if not same_bits(tensor, copy)]

    def restore(self) -> None:
        for tensor, copy in self._copies:
            overwrite(tensor, copy)
        for generator, state in self._states:
            generator.set_state(state)
        randomness.restore(self._random)

    def values(self) -> list[Tensor]:
        on_device = self._random.get(randomness.DEVICES, [])
        return [*(copy for _, copy in self._copies), *(state for _, state in self._states), *on_device]

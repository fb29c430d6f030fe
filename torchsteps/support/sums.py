"""Keeping and summing scalars without reading them from their device."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .devices import widest_float
from .scalars import to_python
from .transfers import upload

_BUFFER_SIZE = 128


def is_whole(tensor: Tensor) -> bool:
    """Whether it holds integers or booleans."""
    return not (tensor.is_floating_point() or tensor.is_complex())


class ScalarBuffer:
    """Room for a few scalar tensors.

    Copying a value in is cheaper than arithmetic, keeps nothing of its batch alive, and is safe
    against a later change in place.
    """

    def __init__(self) -> None:
        self.count = 0
        self._dtype: torch.dtype | None = None
        self._buffer = torch.empty(0)
        self._is_cpu = True
        self._slots: list[Tensor] = []

    def put(self, value: Tensor) -> bool:
        """Copy ``value`` in. False if the buffer has to be emptied first."""
        count = self.count
        if count == 0:
            if value.dtype is not self._dtype or value.device != self._buffer.device:
                with torch.inference_mode(False):
                    self._buffer = torch.zeros(_BUFFER_SIZE, dtype=value.dtype, device=value.device)
                    self._slots, self._dtype = list(self._buffer.unbind()), value.dtype
                    self._is_cpu = value.is_cpu
        elif count == _BUFFER_SIZE or value.dtype is not self._dtype or value.is_cpu is not self._is_cpu:
            return False
        self._slots[count].copy_(value.detach() if value.requires_grad else value)
        self.count = count + 1
        return True

    def peek(self) -> Tensor:
        return self._buffer[: self.count].clone()

    def take(self) -> Tensor:
        values, self.count = self.peek(), 0
        return values

    def __getstate__(self) -> dict[str, Tensor]:
        # Pickle would turn the slots into tensors of their own.
        return {"values": self.peek()}

    def __setstate__(self, state: dict[str, Tensor]) -> None:
        ScalarBuffer.__init__(self)
        for value in state["values"]:
            self.put(value)


class SumState(NamedTuple):
    """A saved :class:`WeightedSum`."""

    sum: Any
    weight: Any
    values: Tensor  # those that are not yet in the sum
    weights: list[Any]  # theirs


class WeightedSum:
    """A weighted sum in double precision, and the sum of the weights. A weight may be a tensor on a device."""

    def __init__(self) -> None:
        self._pending = ScalarBuffer()
        self.clear()

    def clear(self) -> None:
        self.weight: Any = 0
        self._sum: Any = 0
        self._weights: list[Any] = []
        self._pending.count = 0

    def add(self, value: Any, weight: float | Tensor = 1) -> None:
        """Count a Python number or a tensor with no dimensions."""
        self.weight = self.weight + weight
        if not isinstance(value, Tensor):
            self._sum = self._sum + value * weight
            return
        if not self._pending.put(value):
            self._fold()
            self._pending.put(value)
        self._weights.append(weight)

    def add_one_more(self, value: Tensor, weight: float) -> bool:
        """:meth:`add` in few calls, for a tensor with no graph. False if it is not like the CPU scalars before it."""
        pending = self._pending
        count = pending.count
        if (
            0 < count < _BUFFER_SIZE
            and value.dtype is pending._dtype
            and pending._is_cpu
            and value.is_cpu
            and not value.ndim
        ):
            pending._slots[count].copy_(value)
            pending.count, self.weight = count + 1, self.weight + weight
            self._weights.append(weight)
            return True
        return False

    def total(self) -> Any:
        self._fold()
        return self._sum

    def _fold(self) -> None:
        if not self._pending.count:
            return
        values = self._pending.take()
        wide = widest_float(values.device)
        if is_whole(values) and all(type(weight) is int for weight in self._weights):
            wide = torch.int64
        values = values.to(wide.to_complex() if values.is_complex() else wide)
        if isinstance(self.weight, Tensor):
            weights = torch.stack([_on(values.device, wide, weight) for weight in self._weights])
            terms = torch.where(weights > 0, values * weights, 0)  # A loss that has counted nothing is NaN.
        else:
            terms = values * upload(torch.tensor(self._weights, dtype=wide, device="cpu"), values.device)
        self._weights = []
        if terms.is_cpu and not is_whole(terms):
            # From left to right, so that the bits are those of `total += loss.item() * n`.
            self._sum = torch.cat([terms[:1] + self._sum, terms[1:]]).cumsum(0)[-1]
        else:
            self._sum = terms.sum() + self._sum

    def state_dict(self) -> dict[str, Any]:
        # Not folded: saving must not change the order of the additions.
        return SumState(self._sum, self.weight, self._pending.peek(), list(self._weights))._asdict()

    def load_state_dict(self, state: dict[str, Any], device: torch.device | None = None) -> None:
        self.clear()
        saved = SumState(*(state[name] for name in SumState._fields))  # A subclass adds entries.
        for value, weight in zip(saved.values.to(device), saved.weights, strict=True):
            self.add(value if weight else torch.zeros_like(value), to_python(weight))
        self._sum, self.weight = saved.sum, to_python(saved.weight)


def _on(device: torch.device, dtype: torch.dtype, number: float | Tensor) -> Tensor:
    return (
        number.to(device, dtype) if isinstance(number, Tensor) else torch.full((), number, dtype=dtype, device=device)
    )

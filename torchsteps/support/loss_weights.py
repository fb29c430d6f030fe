"""From the counts of losses to the weights of their batches, and to means."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from .loss_counts import SUMMED, LossCount, Number
from .scalars import to_python
from .sums import WeightedSum

SAMPLES = ""  # the kind of a value that shows no count
UNKNOWN = "stored"  # that of a saved mean which names none; the next batch tells it


class Unit(NamedTuple):
    """What the batches of one mean are counted in. The first of them decides it.

    Tokens cannot be added to pixels or to samples. So a batch whose loss is of another kind counts by its samples,
    each worth as much as a sample of the first batch.
    """

    kind: str
    first: Number  # the weight of the first batch
    samples: float  # its samples

    @classmethod
    def of(cls, count: LossCount | None, samples: float) -> Self:
        if count is None:
            return cls(SAMPLES, samples, samples)
        if count is SUMMED:
            return cls(count.kind, samples, samples)
        if isinstance(count.divisor, Tensor):
            return cls(count.kind, torch.where(count.divisor > 0, count.divisor, samples), samples)
        return cls(count.kind, count.divisor or samples, samples)

    @classmethod
    def after(cls, unit: Self | None, count: LossCount | None, samples: float) -> Self:
        """The unit of a mean once this batch has joined it."""
        if unit is None:
            return cls.of(count, samples)
        if unit.kind != UNKNOWN or not samples:
            return unit
        # It was counted by samples or by targets. Take the one that fits the weight of a saved batch.
        counted, saved = cls.of(count, samples), unit.first
        is_closer = abs(math.log(float(counted.first) / saved)) <= abs(math.log(samples / saved))
        if counted.kind != SUMMED.kind and (is_closer or type(saved) is float):
            return cls(counted.kind, saved, samples)
        return cls(SAMPLES, saved, samples)

    def weigh(self, count: LossCount | None, samples: float) -> Number:
        if count is not None and count.kind == self.kind and count is not SUMMED:
            return count.divisor
        if self.kind in (SAMPLES, SUMMED.kind):
            return samples
        return self.first * (samples / self.samples)

    def save(self) -> tuple[str, Number, float]:
        return self.kind, self.first, self.samples

    @classmethod
    def load(cls, saved: Sequence[Any] | None, weight: float) -> Self | None:
        """``weight`` is that of a batch in the saved mean, or 0 if it has none."""
        if saved is None:
            return cls(UNKNOWN, weight, weight) if weight else None
        kind, first, samples = saved
        return cls(kind, to_python(first), samples)


def is_empty(count: LossCount | None) -> bool:
    """Whether the loss is known to have counted nothing, as when all its targets are ignored."""
    return count is not None and not isinstance(count.divisor, Tensor) and not count.divisor


def quotient(a: Number, b: Number) -> Number:
    """``a / b``, and infinity if ``b`` is 0."""
    if isinstance(b, Tensor):
        # torch divides a Python number by a tensor through the reciprocal, which rounds twice.
        return torch.where(b > 0, (torch.zeros_like(b) + a) / b, math.inf)
    return a / b if b else math.inf


class Share(NamedTuple):
    """One rank's part of a mean."""

    total: Any
    weight: Any
    samples: float
    kind: str


class _Counted(NamedTuple):
    """What a saved :class:`BatchMean` holds beside its sum."""

    counted_in: Any  # the fields of its Unit, or None
    samples: float


class BatchMean(WeightedSum):
    """The sum behind a mean over batches. A loss counts as it counts itself, and any other value by its samples.

    A summed loss gives the mean for each sample.
    """

    def clear(self) -> None:
        super().clear()
        self.unit: Unit | None = None
        self._samples: float = 0

    @property
    def is_in_samples(self) -> bool:
        """If so, :meth:`add` takes a value that shows no count."""
        return self.unit is not None and self.unit.kind == SAMPLES

    @property
    def samples(self) -> float:
        return self.weight if self.is_in_samples else self._samples  # type: ignore[no-any-return]

    def add_batch(self, value: Any, count: LossCount | None, samples: float) -> None:
        if count is not None and type(count.divisor) is not Tensor and not count.divisor:
            return
        unit = self.unit
        if unit is None or unit.kind == UNKNOWN:
            unit = self.unit = Unit.after(unit, count, samples)
        self._samples += samples
        if count is None or count.kind != unit.kind:
            weight = unit.weigh(None, samples)
        else:
            weight = samples if count is SUMMED else count.divisor
        if count is not SUMMED:
            self.add(value, weight)
            return
        before = self.weight
        self.add(value, weight / samples)
        self.weight = before + weight

    def share(self) -> Share:
        return Share(self.total(), self.weight, self.samples, self.unit.kind if self.unit else SAMPLES)

    def state_dict(self) -> dict[str, Any]:
        counted = _Counted(self.unit and self.unit.save(), self.samples)
        return super().state_dict() | counted._asdict()

    def load_state_dict(self, state: dict[str, Any], device: torch.device | None = None) -> None:
        super().load_state_dict(state, device)
        counted = _Counted(state.get("counted_in"), state.get("samples", self.weight))
        self._samples = counted.samples
        self.unit = Unit.load(counted.counted_in, self._weights[-1] if self._weights else self.weight)

    def add_saved(self, state: dict[str, Any]) -> None:
        """Count all that another rank's mean held when it was saved."""
        other = BatchMean()
        other.load_state_dict(state)
        if other.unit is None:
            return
        self.unit = self.unit or other.unit
        total, weight = other.total(), other.weight
        if weight and other.unit.kind != self.unit.kind:
            weight = self.unit.weigh(None, other.samples)
            total = total * (weight / other.weight)
        # As a Python number, it can be added to a tensor on any device.
        self._sum = self._sum + (total.item() if isinstance(total, Tensor) else total)
        self.weight, self._samples = self.weight + weight, self._samples + other.samples


def joined(shares: Sequence[Share]) -> tuple[Any, Any]:
    """The total and the weight of all ranks. If their units differ, each rank counts by its samples."""
    if len({share.kind for share in shares}) > 1:
        shares = [Share(x.total * (x.samples / x.weight), x.samples, x.samples, SAMPLES) for x in shares if x.weight]
    totals, weights = [share.total for share in shares], [share.weight for share in shares]
    return sum(totals[1:], totals[0]), sum(weights)

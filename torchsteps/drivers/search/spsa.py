"""Simultaneous perturbation stochastic approximation."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ...support import devices, randomness
from ...support.argument_checks import check_count, check_positive
from ...support.transfers import upload
from .searcher import Closure, Searcher, as_real


class SPSAState(NamedTuple):
    """What :class:`SPSA` remembers."""

    drawn: int
    last: list[tuple[int, list[float]]]


class SPSA(Searcher):
    """Estimates the slope along a random direction from two losses, and steps down it.

    The weights move in place and each direction is made again from its seed, so the only extra memory is one
    tensor of the size of the largest parameter. Coming back from a probe is exact only up to rounding.

    Args:
        params: The parameters, or groups of them. Those with ``requires_grad`` move.
        lr: The learning rate. A torch scheduler can change it.
        perturbation: How far a probe moves each weight. A loss with flat steps needs one that crosses them.
        directions: How many directions to average in one step. Each costs two calls.
        seed: The seed of the directions. The default follows from torch's generator.

    >>> search = ts.Search(ts.SPSA(model.parameters(), lr=0.05))
    >>> losses = (Check(criterion) | search | ts.Iteration(model, loader) | ts.Epoch(20)).run(verbose=False).history
    >>> losses["loss"][-1] < losses["loss"][0]
    True
    """

    _drawn: int  # directions so far
    _last: list[tuple[int, list[float]]]  # the moves of the latest step

    def __init__(
        self, params: Any, lr: float = 0.01, perturbation: float = 0.01, directions: int = 1, seed: int | None = None
    ) -> None:
        settings = {
            "lr": check_positive("lr", lr, or_zero=True),
            "perturbation": check_positive("perturbation", perturbation),
            "directions": check_count("directions", directions),
        }
        super().__init__(params, settings, seed)
        self._recall(SPSAState(drawn=0, last=[])._asdict())

    def _search(self, closure: Closure, loss: float) -> None:
        count = self.param_groups[0]["directions"]
        if not math.isfinite(loss) and self._last:
            # The latest step has led to the worst of places, and no slope leads out of those.
            for direction, sizes in self._last:
                self._move(direction, [-size for size in sizes])
            self._last = []
            return
        moves = []
        for direction in range(self._drawn, self._drawn + count):
            size = _step_size(loss, *self._probe(direction, closure))
            moves.append((direction, [size(group) / count for group in self.param_groups]))
        for direction, sizes in moves:
            self._move(direction, sizes)
        self._drawn += count
        self._last = moves if math.isfinite(loss) else []

    def _probe(self, direction: int, closure: Closure) -> list[float]:
        """The losses ahead and behind."""
        at, losses = 0, []
        try:
            for side in (1, -1):
                self._move(direction, [(side - at) * group["perturbation"] for group in self.param_groups])
                at = side
                losses.append(closure())
        finally:
            self._move(direction, [-at * group["perturbation"] for group in self.param_groups])
        return losses

    def _move(self, direction: int, sizes: list[float]) -> None:
        """Add to each weight its group's size, with the sign that it has in this direction."""
        if not any(sizes):
            return
        generators: dict[torch.device, torch.Generator] = {}
        for group, size in zip(self.param_groups, sizes, strict=False):
            for weights in (as_real(parameter) for parameter in group["params"] if parameter.requires_grad):
                if (device := weights.device) not in generators:
                    seed = randomness.derive(self.seed, direction, len(generators))
                    generators[device] = devices.generator(device).manual_seed(seed)
                bits = weights.new_empty(weights.shape, device=generators[device].device)
                bits = upload(bits.random_(2, generator=generators[device]), device)
                weights.add_(bits.sub_(0.5), alpha=2 * size)

    def _memory(self) -> dict[str, Any]:
        return SPSAState(self._drawn, list(self._last))._asdict()

    def _recall(self, memory: dict[str, Any]) -> None:
        self._drawn, last = SPSAState(**memory)
        self._last = list(last)


def _step_size(here: float, ahead: float, behind: float) -> Callable[[dict[str, Any]], float]:
    """How far a group goes ahead. It never goes towards a loss that is not finite."""
    if math.isfinite(ahead) and math.isfinite(behind):
        fall = (behind - ahead) / 2
    elif not (math.isfinite(ahead) or math.isfinite(behind)):
        fall = 0.0
    elif not math.isfinite(here):
        return lambda group: group["perturbation"] * (1.0 if math.isfinite(ahead) else -1.0)  # type: ignore[no-any-return]
    else:
        fall = max(here - ahead, 0) if math.isfinite(ahead) else -max(here - behind, 0)
    return lambda group: float(group["lr"] * fall / group["perturbation"])

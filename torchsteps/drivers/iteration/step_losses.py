"""The losses that an iteration finds in its step's outputs."""

from typing import Any

import torch
from torch import Tensor

from ...ranks.group import Ranks
from ...results.run_state import Loop
from ...results.values import NOTHING, Named, Outputs, join, loss_of
from ...support.loss_weights import BatchMean, is_empty, joined
from ...support.tensors import to_python
from ...support.transfers import kept


class Losses:
    """The mean loss of a pass, for each branch of steps.

    Attributes:
        by_samples: That of a single step, once it is known to count by samples.
    """

    def __init__(self) -> None:
        self._sums: dict[str, BatchMean] = {}
        self.by_samples: BatchMean | None = None

    def note(self, output: Any, loop: Loop, add: bool, name: str = "") -> None:
        """Show the output's loss on the loop, if it has one, and with ``add`` count it."""
        if type(output) is Outputs:
            for branch, item in reversed(output.items()):  # The first branch's loss is the one left on the loop.
                self.note(item, loop, add, branch)
            return
        loss = output if type(output) is Tensor else None if output is NOTHING else loss_of(output)
        shown = loss
        if isinstance(loss, Tensor):
            if loss.ndim:
                if loss.numel() != 1 or not (
                    loop.trains or loop.samples > 1 or loop.batches_done == 1 or name in self._sums
                ):
                    if not loop.trains:  # What looked like a loss was the prediction for a batch of one.
                        self._sums.pop(name, None)
                        self.by_samples = None
                    return
                loss = loss.squeeze()
            if not loss.dtype.is_floating_point:
                return
            if loss.requires_grad or not loss.is_cpu:
                loss = kept(loss)
        elif not isinstance(loss, float):
            return
        count = loop.counts.of(shown) if loop.counts.is_used else None
        if count is None or not is_empty(count):
            loop.loss = loss
        if add:
            total = self._sums.get(name) or self._sums.setdefault(name, BatchMean())
            total.add_batch(loss, count, loop.weight)
            if self.by_samples is None and not name and total.is_in_samples:
                self.by_samples = total

    def means(self, ranks: Ranks) -> Named:
        """The means over all ranks."""
        own = {name: total.share() for name, total in self._sums.items() if total.samples}
        shares, means = ranks.gather(own), Named()
        for name in sorted({name for share in shares for name in share}):
            total, weight = map(to_python, joined([share[name] for share in shares if name in share]))
            if weight:
                means[join(name, "loss")] = total / weight
        return means

    def add_saved(self, state: dict[str, Any]) -> None:
        for name, part in state.items():
            self._sums.setdefault(name, BatchMean()).add_saved(part)

    def save(self) -> dict[str, Any]:
        return {name: total.state_dict() for name, total in self._sums.items()}

    def load(self, state: dict[str, Any], device: torch.device | None) -> None:
        self._sums, self.by_samples = {name: BatchMean() for name in state}, None
        for name, total in self._sums.items():
            total.load_state_dict(state[name], device)

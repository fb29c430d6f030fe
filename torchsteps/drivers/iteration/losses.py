"""The losses that an iteration finds in its step's outputs."""

from typing import Any

import torch
from torch import Tensor

from ...base.hardware.transfers import kept
from ...base.ranks import Ranks
from ...base.sums import WeightedSum
from ...base.tensors import to_python
from ...core.results.state import Loop
from ...core.results.values import NOTHING, Named, Outputs, join, loss_of


class Losses:
    """The mean loss of a pass, for each branch of steps."""

    def __init__(self) -> None:
        self._sums: dict[str, WeightedSum] = {}

    def note(self, output: Any, loop: Loop, add: bool, name: str = "", is_plain: bool = False) -> None:
        """Show the output's loss on the loop, if it has one, and with ``add`` count it.

        ``is_plain`` says that the output is a tensor with no graph.
        """
        if is_plain and (total := self._sums.get(name)) and total.add_one_more(output, loop.weight * loop.loss_share):
            loop.loss = output
            return
        if type(output) is Outputs:
            for branch, item in reversed(output.items()):  # The first branch's loss is the one left on the loop.
                self.note(item, loop, add, branch)
            return
        loss = output if type(output) is Tensor else None if output is NOTHING else loss_of(output)
        if isinstance(loss, Tensor):
            if loss.ndim:
                if loss.numel() != 1 or not (
                    loop.trains or loop.samples > 1 or loop.batches_done == 1 or name in self._sums
                ):
                    if not loop.trains:  # What looked like a loss was the prediction for a batch of one.
                        self._sums.pop(name, None)
                    return
                loss = loss.reshape(())
            if not loss.dtype.is_floating_point:
                return
            if loss.requires_grad or not loss.is_cpu:
                loss = kept(loss)
        elif not isinstance(loss, float):
            return
        loop.loss = loss
        if add:
            total = self._sums.get(name) or self._sums.setdefault(name, WeightedSum())
            total.add(loss, loop.weight * loop.loss_share)

    def means(self, ranks: Ranks) -> Named:
        """The means over all ranks."""
        own = {name: (to_python(total.total()), total.weight) for name, total in self._sums.items()}
        shares, means = ranks.gather(own), Named()
        for name in sorted({name for share in shares for name in share}):
            totals, weights = zip(*(share[name] for share in shares if name in share), strict=True)
            means[join(name, "loss")] = sum(totals) / sum(weights)
        return means

    def save(self) -> dict[str, Any]:
        return {name: total.state_dict() for name, total in self._sums.items()}

    def load(self, state: dict[str, Any], device: torch.device | None) -> None:
        self._sums = {name: WeightedSum() for name in state}
        for name, total in self._sums.items():
            total.load_state_dict(state[name], device)

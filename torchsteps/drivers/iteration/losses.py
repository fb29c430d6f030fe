"""The losses that an iteration finds in its step's outputs."""

from typing import Any

import torch
from torch import Tensor

from ...base.sums import Tally
from ...base.tensors import to_python
from ...core.context.context import Context
from ...core.results.state import Loop
from ...core.results.values import NOTHING, Named, Outputs, join, loss_of


class Losses:
    """The mean loss of a pass, for each branch of steps."""

    def __init__(self) -> None:
        self._tallies: dict[str, Tally] = {}

    def note(self, output: Any, loop: Loop, add: bool, name: str = "") -> None:
        """Show the output's loss on the loop, if it has one, and with ``add`` count it."""
        if type(output) is Outputs:
            for branch, item in reversed(output.items()):  # The first branch's loss is the one left on the loop.
                self.note(item, loop, add, branch)
            return
        loss = output if type(output) is Tensor else None if output is NOTHING else loss_of(output)
        if isinstance(loss, Tensor):
            if loss.ndim:
                if not loop.trains or loss.numel() != 1:
                    return
                loss = loss.reshape(())
            if not loss.dtype.is_floating_point:
                return
            if loss.requires_grad:
                loss = loss.detach()
        elif not isinstance(loss, float):
            return
        loop.loss = loss
        if add:
            if name not in self._tallies:
                self._tallies[name] = Tally()
            self._tallies[name].add(loss, loop.weight)

    def means(self, context: Context) -> Named:
        """The means over all ranks."""
        own = {name: (to_python(tally.total()), tally.weight) for name, tally in self._tallies.items()}
        shares, means = context.gather(own), Named()
        for name in sorted({name for share in shares for name in share}):
            totals, weights = zip(*(share[name] for share in shares if name in share), strict=True)
            means[join(name, "loss")] = sum(totals) / sum(weights)
        return means

    def save(self) -> dict[str, Any]:
        return {name: tally.state_dict() for name, tally in self._tallies.items()}

    def load(self, state: dict[str, Any], device: torch.device) -> None:
        self._tallies = {name: Tally() for name in state}
        for name, tally in self._tallies.items():
            tally.load_state_dict(state[name], device)

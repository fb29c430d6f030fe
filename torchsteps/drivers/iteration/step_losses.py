"""The losses that an iteration finds in its step's outputs."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from ...ranks.group import Ranks
from ...results.run_state import Loop
from ...results.values import Named, Outputs, join, loss_of
from ...support.loss_weights import BatchMean, is_empty, joined
from ...support.scalars import to_python
from ...support.transfers import kept


class Losses:
    """The mean loss of a pass, for each branch of steps.

    Attributes:
        by_samples: That of a single step, once it is known to count by samples.
    """

    def __init__(self) -> None:
        self._sums: dict[str, BatchMean] = defaultdict(BatchMean)
        self.by_samples: BatchMean | None = None

    def note_branches(self, outputs: Outputs, loop: Loop, add: bool) -> None:
        """:meth:`note` for each step of a dict. The first branch's loss is the one left on the loop."""
        for branch, output in reversed(outputs.items()):
            if type(output) is Outputs:
                self.note_branches(output, loop, add)
            else:
                self.note(output, loop, add, branch)

    def note(self, output: Any, loop: Loop, add: bool, name: str = "") -> None:
        """Show the output's loss on the loop, if it has one, and with ``add`` count it."""
        shown = loss = output if type(output) is Tensor else loss_of(output)
        if isinstance(loss, Tensor):
            if loss.ndim or not loss.dtype.is_floating_point:
                loss = self._as_scalar(loss, loop, name)
                if loss is None:
                    return
            if loss.requires_grad or not loss.is_cpu:
                loss = kept(loss)
        elif not isinstance(loss, float):
            return
        count = loop.counts.of(shown) if loop.counts.is_used else None
        if count is None or not is_empty(count):
            loop.loss = loss
        if add:
            total = self._sums[name]
            total.add_batch(loss, count, loop.weight)
            if not name and total.is_in_samples:
                self.by_samples = total

    def _as_scalar(self, tensor: Tensor, loop: Loop, name: str) -> Tensor | None:
        """A tensor with one element may be a loss, or the prediction for a batch of one."""
        may_be_loss = loop.trains or loop.samples > 1 or loop.batches_done == 1 or name in self._sums
        if tensor.numel() == 1 and may_be_loss:
            return tensor.squeeze() if tensor.dtype.is_floating_point else None
        if tensor.ndim and not loop.trains:  # What looked like a loss in earlier batches was none.
            self._sums.pop(name, None)
            self.by_samples = None
        return None

    def means(self, ranks: Ranks) -> Named:
        """The means over all ranks."""
        own = {name: total.share() for name, total in self._sums.items() if total.samples}
        shares = ranks.gather(own)
        means = Named()
        for name in sorted({name for share in shares for name in share}):
            total, weight = map(to_python, joined([share[name] for share in shares if name in share]))
            if weight:
                means[join(name, "loss")] = total / weight
        return means

    def add_saved(self, state: dict[str, Any]) -> None:
        for name, part in state.items():
            self._sums[name].add_saved(part)

    def save(self) -> dict[str, Any]:
        return {name: total.state_dict() for name, total in self._sums.items()}

    def load(self, state: dict[str, Any], device: torch.device | None) -> None:
        self._sums.clear()
        self.by_samples = None
        for name, part in state.items():
            self._sums[name].load_state_dict(part, device)

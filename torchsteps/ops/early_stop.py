"""Ending a run that no longer improves."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from ..base import keys
from ..base.errors import check_choice, check_count, check_flag, check_positive, warn
from ..base.tensors import local
from ..core.context.context import running
from ..core.piece.inventory import Inventory
from ..core.piece.piece import Op
from ..core.piece.slot import role
from . import watch


@role(same_on_ranks=("monitor", "patience", "mode", "min_delta"))
class EarlyStop(Op):
    """Ends the run permanently once ``patience`` values of ``monitor`` in a row have brought no improvement.

    Args:
        monitor: The name to watch. Only records that hold it count.
        patience: How many such values to sit through.
        mode: ``"min"`` or ``"max"``: which way is better.
        min_delta: By how much a value must beat the best to count as better.
        restore: Whether the finished run leaves the weights that gave the best value.

    Attributes:
        best: The best value so far, or None.

    >>> run = {"valid": valid} | ts.Epoch(None) | ts.EarlyStop("valid/loss", patience=2)
    >>> len(run.run(verbose=False).history["valid/loss"])
    3
    """

    placement = "copied"
    needs_records = True

    def __init__(
        self, monitor: str, patience: int, mode: str = "min", min_delta: float = 0, restore: bool = False
    ) -> None:
        super().__init__()
        check_choice("mode", mode, ("min", "max"))
        self.monitor, self.patience = watch.check_name("monitor", monitor), check_count("patience", patience)
        self.mode, self.restore = str(mode), check_flag("restore", restore)
        self.min_delta = check_positive("min_delta", min_delta, or_zero=True)
        self.best: float | None = None
        self._waited = 0
        self._best_weights: dict[str, Tensor] = {}
        self._last_weights: dict[str, Tensor] = {}  # so that more epochs continue from the last weights

    def setup(self) -> None:
        watch.begin(self.monitor)

    def forward(self, record: Mapping[str, Any]) -> None:
        """Count the record, if it holds the name."""
        value = watch.read(self, self.monitor, record)
        if value is None or running.run.dry:
            return
        if watch.improves(value, self.best, self.mode, self.min_delta):
            self.best, self._waited = value, 0
            if self.restore:
                with running.run.evaluation_weights():
                    self._best_weights = self._copy_weights()
            return
        if running.run.is_closing:  # A longer run has no record here.
            return
        self._waited += 1
        if self._waited >= self.patience:
            self._waited = 0
            values = "value" if self.patience == 1 else f"{self.patience} values"
            best = "was no number" if self.best is None else f"did not beat {self.best:.4g}"
            weights = "; the best weights are put back" if self._best_weights else ""
            self.context.stop(f"EarlyStop: {self.monitor} {best} in its last {values}{weights}", final=True)

    def teardown(self) -> None:
        """Raise if ``monitor`` never came, and put the best weights in place."""
        watch.require_seen(self, self.monitor)
        if self._best_weights and self.context.finished and not self._last_weights:
            self._last_weights = self._copy_weights()
            self._put(self._best_weights)

    @override
    def before_batches(self) -> None:
        if self._last_weights:
            with running.run.evaluation_weights():  # Those are what it kept.
                self._put(self._last_weights)
            self._last_weights = {}

    def forget_best(self) -> None:
        self.best, self._waited, self._best_weights = None, 0, {}

    def _tensors(self) -> dict[str, Tensor]:
        root = self.context.root
        tensors, saver = Inventory(root).tensors() if root else {}, running.run.saver
        frozen = saver.left_out() if saver else ()  # Or each checkpoint would hold them after all.
        return {name: local(tensor.detach()) for name, tensor in tensors.items() if id(tensor) not in frozen}

    def _copy_weights(self) -> dict[str, Tensor]:
        return {name: tensor.to("cpu", copy=True) for name, tensor in self._tensors().items()}

    def _put(self, weights: dict[str, Tensor]) -> None:
        distant = Inventory(running.run.root).distant  # An early release did not look that far.
        tensors = {k: v for k, v in self._tensors().items() if k in weights or k.partition(":")[0] not in distant}
        if any(name not in weights or weights[name].shape != tensor.shape for name, tensor in tensors.items()):
            warn("EarlyStop cannot put back the weights that it kept: the modules have changed since.")
            return
        with torch.no_grad():
            for name, tensor in tensors.items():
                tensor.copy_(weights[name])

    def get_extra_state(self) -> Any:
        return keys.EARLY_STOP.pack(self.best, self._waited, self._best_weights, self._last_weights)

    def set_extra_state(self, state: Any) -> None:
        self.best, self._waited, self._best_weights, self._last_weights = keys.EARLY_STOP.unpack(state)

    def extra_repr(self) -> str:
        options = (", mode='max'" if self.mode == "max" else "") + (", restore=True" if self.restore else "")
        return f"{self.monitor!r}, patience={self.patience}{options}"

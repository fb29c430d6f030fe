"""Ending a run that no longer improves."""

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import nn
from typing_extensions import override

from ..engine.context.context import running
from ..engine.pieces.inventory import Inventory
from ..engine.pieces.piece import Op, Piece
from ..engine.pieces.slot import role
from ..engine.protocols import KeepsBest, KeepsWeights, Resumable, SavedPiece, StatedMode, WatchesValue
from ..support.argument_checks import check_count, check_flag, check_positive
from ..support.errors import warn
from . import direction, kept_weights, watch
from .kept_weights import Weights
from .weights_at_value import Witness, WitnessState


class EarlyStopState(NamedTuple):
    """What is saved of an ``EarlyStop``."""

    best: float | None
    waited: int
    best_weights: Weights
    last_weights: Weights
    mode: str | None = None  # by which ``best`` is the best
    witness: dict[str, Any] | None = None  # a WitnessState


@role(same_on_ranks=("monitor", "patience", "mode", "min_delta"))
class EarlyStop(Op, WatchesValue, KeepsBest, KeepsWeights, Resumable):
    """Ends the run permanently once ``patience`` values of ``monitor`` in a row have brought no improvement.

    Args:
        monitor: The name to watch. Only records that hold it count.
        patience: How many such values to sit through.
        mode: ``"min"`` or ``"max"``: which way is better. By default that of another piece that watches the name, or
            what the ``higher_is_better`` of its metric says, or else ``"min"``.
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
    run_only = ("_hooks", "_found_mode")
    _hooks: ExitStack
    _found_mode: str | None = None

    def __init__(
        self, monitor: str, patience: int, mode: str | None = None, min_delta: float = 0, restore: bool = False
    ) -> None:
        super().__init__()
        self.monitor = watch.check_name("monitor", monitor)
        self.patience = check_count("patience", patience)
        self.mode = watch.check_mode(mode)
        self.restore = check_flag("restore", restore)
        self.min_delta = check_positive("min_delta", min_delta, or_zero=True)
        self.best: float | None = None
        self._best_by = "min"  # the mode by which it is the best
        self._waited = 0
        self._best_weights: Weights = {}
        self._last_weights: Weights = {}  # so that more epochs continue from the last weights
        self._witness = Witness()

    @override
    def after_copy(self) -> None:
        self._witness = Witness()

    def stated_mode(self) -> StatedMode:
        """:meta private:"""
        return StatedMode(self.monitor, self.mode)

    def setup(self) -> None:
        watch.begin(self.monitor)
        if self.mode is None:
            direction.mode_of("EarlyStop", self.monitor, {})  # If it must refuse, then before any training.
        self._hooks = ExitStack()

    @override
    def before_batches(self) -> None:
        if self._last_weights:
            with running.run.evaluation_weights():  # Those are what it kept.
                self._put(self._last_weights, running.run.root)
            self._last_weights = {}
        self._best_weights = _with_frozen(self._best_weights)
        self._witness.weights = _with_frozen(self._witness.weights)
        if self._has_turned():
            self.forget_best()
            if (value := watch.latest(self.monitor)) is not None:
                self._count(value, {}, {})
        self._hooks.close()
        if self.restore and not running.run.mode.is_check:
            self._witness.listen(self.monitor, self._copy_weights, self._improves, self._hooks)

    def forward(self, record: Mapping[str, Any]) -> None:
        """Count the record, if it holds the name."""
        value = watch.read(self, self.monitor, record)
        if value is None:
            return
        self._mode(record)  # A dry run finds a mode that cannot be told.
        if not running.run.mode.is_check:
            self._count(value, record, self._witness.hand_over(self._copy_weights))

    def _count(self, value: float, record: Mapping[str, Any], weights: Weights) -> None:
        if self._improves(value, record):
            self.best = value
            self._best_by = self._mode(record)
            self._waited = 0
            if self.restore:
                is_whole = weights and self._best_weights  # A lazy layer has none before its first batch.
                self._best_weights = weights if is_whole else self._copy_weights(known=weights)
            return
        if running.run.is_closing:  # A longer run has no record here.
            return
        self._waited += 1
        if self._waited >= self.patience:
            self._waited = 0
            values = "value" if self.patience == 1 else f"{self.patience} values"
            best = "was no number" if self.best is None else f"did not beat {self.best:.4g}"
            restored = "; the best weights are put back" if self._best_weights else ""
            self.context.stop(f"EarlyStop: {self.monitor} {best} in its last {values}{restored}", final=True)

    def _mode(self, record: Mapping[str, Any]) -> str:
        """Call this once the name has had a value."""
        self._found_mode = self.mode or self._found_mode or direction.mode_of("EarlyStop", self.monitor, record)
        return self._found_mode

    def _improves(self, value: float, record: Mapping[str, Any]) -> bool:
        return watch.improves(value, self.best, self._mode(record), self.min_delta)

    def _has_turned(self) -> bool:
        """Whether the run that is resumed has looked for its best the other way. If so, this warns."""
        if self.best is None or self._best_by == self._mode({}):
            return False
        if self.context.rank == 0:
            warn(
                f"So far this run has gone by mode={self._best_by!r} for {self.monitor!r}, and now it is "
                f"{self._mode({})!r}. What EarlyStop has kept is not the best, so that starts again as the run goes on."
            )
        return True

    def teardown(self) -> None:
        """Raise if ``monitor`` never came, and put the best weights in place."""
        self._hooks.close()
        watch.require_seen(self, self.monitor)
        if self.context.finished:
            direction.doubt_assumed_mode(self.monitor)
            self._has_turned()
            self.put_best(running.run.root)

    def put_best(self, root: Piece) -> None:
        """Also after the run of ``root``. If that goes on, it does so from its last weights.

        :meta private:
        """
        if self._best_weights and not self._last_weights:
            tensors = kept_weights.live(Inventory(root), root)
            self._last_weights = kept_weights.copy(tensors, but=kept_weights.frozen_names(tensors))
            self._put(self._best_weights, root)

    def forget_best(self) -> None:
        """:meta private:"""
        self.best = None
        self._waited = 0
        self._best_weights = {}

    def _copy_weights(self, known: Weights | None = None) -> Weights:
        with running.run.evaluation_weights():
            tensors = kept_weights.of_the_run()
            unchanged = kept_weights.frozen_names(tensors) & self._best_weights.keys()
            known = {name: self._best_weights[name] for name in unchanged} | (known or {})
            return kept_weights.copy(tensors, but=known) | known

    def _put(self, weights: Weights, root: Piece) -> None:
        inventory = Inventory(root)
        tensors = kept_weights.live(inventory, root)
        owners = inventory.modules.keys() - inventory.incidental
        needed = {
            name for name, x in tensors.items() if isinstance(x, nn.Parameter) and name.rpartition(":")[0] in owners
        }
        lacking = needed - weights.keys() - kept_weights.frozen_names(tensors)
        if lacking or not all(kept_weights.fits(weights[name], tensors[name]) for name in weights.keys() & tensors):
            warn("EarlyStop cannot put back the weights that it kept: the modules have changed since.")
        else:
            kept_weights.put(weights, tensors)

    def get_extra_state(self) -> Any:
        witnessed = self._witness.weights if running.run.root is None or self._witness.is_needed() else {}
        witness = WitnessState(self._witness.step, _without_frozen(witnessed))._asdict()
        best_weights = _without_frozen(self._best_weights)
        return EarlyStopState(
            self.best, self._waited, best_weights, self._last_weights, self._best_by, witness
        )._asdict()

    def set_extra_state(self, state: Any) -> None:
        saved = EarlyStopState(**state)
        self.best = saved.best
        self._best_by = saved.mode or self.mode or "min"
        self._waited = saved.waited
        self._best_weights = saved.best_weights
        self._last_weights = saved.last_weights
        witness = WitnessState(**saved.witness) if saved.witness else WitnessState(None, {})
        self._witness.hold(witness.weights, witness.step)

    def without_weights(self, state: Any) -> tuple[Any, dict[str, Weights]]:
        """:meta private:"""
        sets = {"best": state["best_weights"], "last": state["last_weights"], "witness": state["witness"]["weights"]}
        return EarlyStop.with_weights(self, state, {kind: {} for kind in sets}), sets

    def with_weights(self, state: Any, sets: Mapping[str, Weights]) -> Any:
        """:meta private:"""
        if not sets:
            return state
        witness = state["witness"] | {"weights": sets["witness"]}
        return state | {"best_weights": sets["best"], "last_weights": sets["last"], "witness": witness}

    def accepts(self, saved: SavedPiece) -> Collection[str]:
        """:meta private:"""
        return ()

    def adapt(self, saved: SavedPiece) -> None:
        """:meta private:"""
        self.set_extra_state(saved.state)
        if saved.is_new_branch:  # Or the parent's weights could come out as the result of the new settings.
            EarlyStop.forget_best(self)

    def extra_repr(self) -> str:
        options = [repr(self.monitor), f"patience={self.patience}"]
        if self.mode:
            options.append(f"mode={self.mode!r}")
        if self.restore:
            options.append("restore=True")
        return ", ".join(options)


def _without_frozen(weights: Weights) -> Weights:
    """With ``Checkpoint(frozen=False)``, each checkpoint would otherwise hold them after all."""
    if not weights or running.run.saver is None:
        return weights
    frozen = kept_weights.frozen_names(kept_weights.of_the_run())
    return {name: value for name, value in weights.items() if name not in frozen}


def _with_frozen(weights: Weights) -> Weights:
    """A checkpoint may lack the frozen tensors, and the run may yet train them."""
    if not weights:
        return weights
    tensors = kept_weights.of_the_run()
    lacking = kept_weights.frozen_names(tensors) - weights.keys()
    return weights | kept_weights.copy({name: tensors[name] for name in lacking})

"""Means and sums over a pass, or over windows of it."""

from typing import Any, TypedDict

import torch
from torch import Tensor
from typing_extensions import override

from ..engine.context.context import running
from ..engine.pieces.piece import Accumulator
from ..engine.pieces.slot import label_of, role
from ..engine.protocols import EXTRA_STATE, MergesRanks
from ..integrations.numpy import is_array
from ..results.value_parts import is_complex
from ..results.values import NOTHING, Named, to_number
from ..support.argument_checks import check_choice, check_count
from ..support.devices import widest_float
from ..support.errors import PipeError
from ..support.loss_counts import LossCounts
from ..support.loss_weights import BatchMean, joined
from ..support.precision import widened
from ..support.scalars import is_scalar
from ..support.sums import is_whole
from ..support.tensors import describe


class _SavedTotal(TypedDict):
    tallies: dict[str, Any]  # the state of each name's sum
    turns: int


class _Sums:
    def __init__(self) -> None:
        self.by_name: dict[str, BatchMean] = {}
        self.turns = 0


@role(must_report=True, takes_16_bits=True, same_on_ranks=("every", "unit"))
class Total(Accumulator, MergesRanks):
    """Adds up scalars, or named scalars each by itself."""

    def __init__(self, every: int | None = None, *, unit: str = "batch") -> None:
        super().__init__()
        self.every = None if every is None else check_count("every", every)
        self.unit = check_choice("unit", unit, ("batch", "step"))
        self.every_turn = every is not None
        if unit == "step" and every is None:
            raise PipeError('unit="step" says what every= counts. Add every=n.')
        self._sums = _Sums()

    @override
    def after_copy(self) -> None:
        self._sums = _Sums()

    def setup(self) -> None:
        if self.unit == "step" and not running.run.loop.updates:
            raise PipeError(f'{self!r} counts optimizer steps, and its stage makes none. Leave unit="step" out.')

    def extra_repr(self) -> str:
        if self.every is None:
            return ""
        return f"every={self.every}, unit='step'" if self.unit == "step" else f"every={self.every}"

    def _reduce(self, value: Tensor) -> Tensor:
        return value.sum()

    def _result(self, total: Any, weight: float) -> Any:
        return total

    def _end_turn(self, every: int) -> Any:
        """The result, if this batch ends a window."""
        sums, run = self._sums, running.run
        if self.unit == "batch":
            sums.turns += 1
            return self.finish() if sums.turns >= every else None
        sums.turns = sums.turns or run.state.step - run.loop.stepped + 1  # the first step of the window
        return self.finish() if run.state.step // every > (sums.turns - 1) // every else None

    def _add(self, value: Any, weight: float, counts: LossCounts | None = None, name: str = "") -> None:
        """With ``counts``, a value that is a loss counts as they say."""
        count = None if counts is None else counts.of(value)
        if isinstance(value, Tensor):
            if value.ndim:
                value = self._reduce(widened(value))
        elif isinstance(value, dict) and not name:
            for key, item in value.items():
                self._add(item, weight, counts, str(key))
            return
        elif is_scalar(value) or is_complex(value):
            value = to_number(value)
        elif is_array(value):
            value = self._reduce(widened(torch.from_numpy(value.copy())))
        else:
            cure = "the step returned nothing" if value is None else "put a Select before it, such as ts.Select(0)"
            raise PipeError(f"{label_of(self)} takes a number or a tensor, but got {describe(value)}: {cure}.")
        sums = self._sums.by_name
        if name not in sums:
            sums[name] = BatchMean()
        sums[name].add_batch(value, count, weight)

    def finish(self) -> Any:
        """Return the result, over all ranks, and start again."""
        own = {name: total.share() for name, total in self._sums.by_name.items() if total.samples}
        for total in self._sums.by_name.values():
            total.clear()
        self._sums.turns = 0
        shares = self.context.gather(own)
        results = Named()
        for name in dict.fromkeys(name for share in shares for name in share):
            results[name] = self._result(*joined([share[name] for share in shares if name in share]))
        return results.get("", results) if results else NOTHING

    def get_extra_state(self) -> Any:
        sums = {name: total.state_dict() for name, total in self._sums.by_name.items()}
        return _SavedTotal(tallies=sums, turns=self._sums.turns)

    def set_extra_state(self, state: _SavedTotal) -> None:
        self._sums = _Sums()
        device = self.context.device if self.context.root else None  # Outside a run, it is not known.
        self._sums.turns = state["turns"]
        for name, saved in state["tallies"].items():
            self._sums.by_name.setdefault(name, BatchMean()).load_state_dict(saved, device)

    def take_over(self, saved: list[dict[str, Any]]) -> None:
        """:meta private:"""
        for state in saved:
            for name, part in state[EXTRA_STATE]["tallies"].items():
                self._sums.by_name.setdefault(name, BatchMean()).add_saved(part)


class Mean(Total):
    """The mean over a pass, in which each batch counts by its weight. A tensor counts as the mean of its entries.

    A loss counts by what it divides by, such as its target tokens, and any other value by the batch's samples.

    Args:
        every: Emit the mean of each ``every`` batches as they pass, and that of the rest when the pass ends.
        unit: With ``"step"``, a window ends at every ``every``-th optimizer step of the run.

    >>> stage = train | {"loss": ts.Select(0) | ts.Mean(), "running": ts.Select(0) | ts.Mean(every=2)}
    >>> stage.run(verbose=False).steps
    {'running': [2, 4], 'loss': [4]}
    """

    def forward(self, value: Any, *more: Any) -> Any:
        """Take in one batch's value."""
        loop = running.run.loop
        if value is not NOTHING and loop.weight:
            self._add((value, *more) if more else value, loop.weight, loop.counts if loop.counts.is_used else None)
        return None if self.every is None else self._end_turn(self.every)

    def _reduce(self, value: Tensor) -> Tensor:
        return value.float().mean() if is_whole(value) else value.mean()

    def _result(self, total: Any, weight: float) -> Any:
        if isinstance(total, Tensor) and is_whole(total):
            total = total.to(widest_float(total.device))
        return total / weight


class Sum(Total):
    """The sum over a pass, with no weights. A tensor counts as the sum of its entries.

    ``every`` and ``unit`` are those of :class:`Mean`.

    >>> count = ts.Select(2) | ts.pipe(len) | ts.Sum()
    >>> (valid | {"samples": count}).run(verbose=False).last
    {'samples': 32}
    """

    def forward(self, value: Any, *more: Any) -> Any:
        """Take in one batch's value."""
        if value is not NOTHING:
            self._add((value, *more) if more else value, 1)
        return None if self.every is None else self._end_turn(self.every)

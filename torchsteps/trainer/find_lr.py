"""Finding a learning rate."""

import contextvars
import math
from dataclasses import dataclass
from typing import Any

from ..data import inspection
from ..drivers.epoch import Epoch
from ..drivers.iteration.iteration import Iteration
from ..drivers.optimize.optimize import Optimize
from ..engine.context.context import running
from ..engine.dry_runs.file_redirects import files_shadowed
from ..engine.pieces import tree
from ..engine.pieces.piece import Op
from ..engine.pieces.tree import all_pieces
from ..engine.pipes.pipeline import Pipeline, pipe
from ..engine.running.runner import Runner
from ..state.undo import undone
from ..support import run_mode
from ..support.argument_checks import check_count, check_positive
from ..support.errors import PipeError, require

_DIVERGED = 4  # times the size of the first loss above the lowest


@dataclass(repr=False)
class Sweep:
    """What ``ts.find_lr`` returns.

    Attributes:
        lrs: The learning rate of each step.
        losses: The loss of each step's batch.
        smoothed: Their moving average.
        suggestion: A tenth of the rate with the lowest smoothed loss, or None if the loss never fell.
    """

    lrs: list[float]
    losses: list[float]
    smoothed: list[float]
    suggestion: float | None

    def plot(self, ax: Any = None) -> Any:
        """Draw the loss against the learning rate, and return the figure. It needs the extra ``plot``."""
        if ax is None:
            pyplot = require("matplotlib.pyplot", "plot")
            from ..results.plot import Curves

            ax = pyplot.figure(figsize=(6, 3.5), layout="constrained", FigureClass=Curves).add_subplot()
        ax.plot(self.lrs, self.losses, color="C0", alpha=0.3, label="loss")
        ax.plot(self.lrs, self.smoothed, color="C0", label="smoothed")
        if self.suggestion is not None:
            ax.axvline(self.suggestion, color="C3", linestyle="--", label=f"suggestion: {self.suggestion:.2g}")
            low, first = min(loss for loss in self.losses if math.isfinite(loss)), self.smoothed[0]
            ax.set_ylim(low - (first - low) / 10, first + (first - low))  # The blow-up would flatten the rest.
        ax.set(xscale="log", xlabel="learning rate", ylabel="loss")
        ax.legend(frameon=False)
        return ax.figure

    def __repr__(self) -> str:
        suggestion = "None" if self.suggestion is None else f"{self.suggestion:.2g}"
        return f"Sweep({len(self.lrs)} steps, suggestion={suggestion})"


def find_lr(stage: Pipeline, start: float = 1e-6, end: float = 10.0, steps: int = 100) -> Sweep:
    """Train with a learning rate that grows from ``start`` to ``end``, until the loss blows up.

    The model, the optimizer, the stage's place in its data and the random generators are left as they were.
    Schedulers and the ops after ``Iteration`` take no part. Parameter groups keep the ratios of their rates, and
    the rate that is reported is the largest.

    Args:
        stage: ``step | Optimize | Iteration``, with or without more on its right.
        start: The first learning rate.
        end: The last.
        steps: The optimizer steps from one to the other.

    >>> sweep = ts.find_lr(train)
    >>> optimizer.param_groups[0]["lr"], 0.001 < sweep.suggestion <= 1
    (0.1, True)
    """
    if check_positive("start", start) >= check_positive("end", end):
        raise PipeError(f"start must be below end, but they are {start!r} and {end!r}.")
    if math.isinf(end):
        raise PipeError("end must be a finite learning rate, such as 10.")
    start, end = float(start), float(end)
    steps = check_count("steps", steps, least=2)
    lrs = [start * (end / start) ** (step / (steps - 1)) for step in range(steps)]
    trial = pipe(*_training_pieces(stage), Epoch(None), _RaiseRate(lrs))
    with undone(trial, "find_lr"), files_shadowed():
        trial[Optimize].schedulers = []
        runner = Runner(trial, mode=run_mode.FIND_LR)
        contextvars.copy_context().run(runner.execute)
        losses = list(runner.context.report().state_loss_map.values())[:steps]
    smoothed = _smooth(losses)
    finite = [index for index, loss in enumerate(smoothed) if math.isfinite(loss)]
    lowest = min(finite, key=smoothed.__getitem__, default=0)
    fell = lowest > 0 and smoothed[lowest] < smoothed[0] - 1e-6 * abs(smoothed[0])
    return Sweep(lrs[: len(losses)], losses, smoothed, lrs[lowest] / 10 if fell else None)


class _RaiseRate(Op):
    """Sets the rate of the next step, and ends the sweep."""

    def __init__(self, lrs: list[float]) -> None:
        super().__init__()
        self.lrs = lrs
        self.losses: list[float] = []

    def setup(self) -> None:
        optimize = next(place.piece for place in running.run.places if isinstance(place.piece, Optimize))
        groups = [group for optimizer in optimize.optimizers for group in optimizer.param_groups]
        rates = [float(group.get("initial_lr", group["lr"])) for group in groups]  # A warm-up starts at 0.
        self.groups = [
            (group, rate / max(rates) if max(rates) else 1) for group, rate in zip(groups, rates, strict=True)
        ]
        self.most_batches = 10 * optimize.accumulate * len(self.lrs)  # for a step that skips them all

    def between_batches(self) -> None:
        context, losses = self.context, self.losses
        losses += running.run.state.history.losses_since(len(losses))
        over = len(losses) >= len(self.lrs) or context.progress.total_batches_processed >= self.most_batches
        if over or (losses and not losses[-1] <= min(losses) + _DIVERGED * (abs(losses[0]) or 1)):
            context.stop("the sweep is over", final=True)
            return
        for group, ratio in self.groups:
            group["lr"] = self.lrs[len(losses)] * ratio


def _smooth(losses: list[float]) -> list[float]:
    """A centred mean, as one that looks only back would put the lowest point at too high a rate."""
    reach = max(1, len(losses) // 20)
    windows = (losses[max(0, index - reach) : index + reach + 1] for index in range(len(losses)))
    return [sum(window) / len(window) for window in windows]


def _training_pieces(stage: Any) -> list[Any]:
    pieces = tree.parts(stage) if isinstance(stage, Pipeline) else []
    end = next((index for index, piece in enumerate(pieces) if isinstance(piece, Iteration)), -1)
    pieces = pieces[: end + 1]
    found = [inner for piece in pieces for inner in all_pieces(piece) if isinstance(inner, Optimize)]
    if len(found) != 1:
        raise PipeError(
            f"find_lr takes a stage with one Optimize, step | Optimize | Iteration, and here it finds {len(found)}. "
            'From a run with named stages, pick one: find_lr(run["train"]).'
        )
    if inspection.reads_once(pieces[-1].data):
        raise PipeError(
            "find_lr would use up data that can be read only once. Give Iteration a function that makes it."
        )
    return pieces

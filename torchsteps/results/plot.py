"""A report as curves. This is imported late, as it needs matplotlib."""

import io
import math
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..support.argument_checks import check_choice
from ..support.errors import PipeError, did_you_mean
from .report_table import Results
from .value_parts import IMAGINARY, REAL, whole_of
from .values import join

_PANEL = (4.4, 3.2)  # inches
_MARKED = 30  # a curve of up to so many values shows each as a dot
_LABELLED = 12  # a panel with more curves has no legend
_POINTS = 1000  # the loss of each step is averaged down to about so many


class Curves(Figure):
    """A figure that a notebook shows once: as a cell's result, or else at the cell's end, as pyplot's."""

    def _repr_mimebundle_(self, **options: Any) -> dict[str, bytes]:
        backend = matplotlib.get_backend().lower()
        if "inline" in backend:
            pyplot.close(self)
        elif backend == "agg":  # Nothing else would draw it.
            self.savefig(png := io.BytesIO(), format="png")
            return {"image/png": png.getvalue()}
        return {}


def plot(
    report: Results, names: Sequence[str], x: str | None, log: bool, path: str | os.PathLike[str] | None
) -> Figure:
    check_choice("x", x, ("step", "epoch", None))
    if x is None:
        x = "step" if report.state_loss_map or any(map(any, report.steps.values())) else "epoch"
    panels = _panels(report, names)
    with_steps = x == "step" and bool(report.state_loss_map) and (not names or "loss" in names)
    if not panels:
        if not with_steps:
            raise PipeError("This report holds no numbers to draw. Pipe metrics after the Iteration, or return a loss.")
        panels["loss"] = {}

    figure = _figure_with(len(panels))
    colors = _colors(report, panels)
    for axes, (metric, curves) in zip(figure.axes, panels.items(), strict=True):
        _draw_panel(axes, report, curves, colors, x, with_steps and metric == "loss")
        dress(axes, metric, x, log)
    if path is not None:
        pyplot.close(figure)  # A script that saves many would otherwise keep them all.
        file = Path(path).expanduser()
        file.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(file, dpi=150)
    return figure


def _figure_with(panels: int) -> Figure:
    columns = 2 if panels == 4 else min(panels, 3)
    rows = math.ceil(panels / columns)
    scale = 1.35 if panels == 1 else 1
    size = _PANEL[0] * columns * scale, _PANEL[1] * rows * scale
    figure = pyplot.figure(figsize=size, layout="constrained", FigureClass=Curves)
    first = figure.add_subplot(rows, columns, 1)
    for number in range(2, panels + 1):
        figure.add_subplot(rows, columns, number, sharex=first)
    return figure


def _colors(report: Results, panels: dict[str, dict[str, str]]) -> dict[str, str]:
    """One for each stage that is drawn, in the order of the pipe."""
    drawn = [stage for curves in panels.values() for stage in curves]
    stages = dict.fromkeys([*(stage for stage in report.progress if stage in drawn), *drawn])
    return {stage: f"C{number}" for number, stage in enumerate(stages)}


def _draw_panel(
    axes: Axes, report: Results, curves: dict[str, str], colors: dict[str, str], x: str, with_steps: bool
) -> None:
    labels = []
    for stage, name in curves.items():
        values, positions = report.history[name], _positions(report, name, x)
        style, width = (".-", 1.6) if len(values) <= _MARKED else ("-", 1.2)
        options: dict[str, Any] = {"color": colors[stage], "linewidth": width}
        if any(isinstance(value, complex) for value in values):
            axes.plot(positions, [value.real for value in values], style, label=f"{name}/{REAL}", **options)
            axes.plot(positions, [value.imag for value in values], ".--", label=f"{name}/{IMAGINARY}", **options)
            labels += [join(stage, REAL), join(stage, IMAGINARY)]
        else:
            axes.plot(positions, values, style, label=name, **options)
            labels.append(stage or name)
    if with_steps:
        labels.append(_draw_steps(axes, list(report.state_loss_map.values())))
    if (list(curves) != [""] or len(labels) > 1) and len(labels) <= _LABELLED:
        axes.legend(axes.lines, map(literal, labels), frameon=False, fontsize="small")


def _panels(report: Results, wanted: Sequence[str]) -> dict[str, dict[str, str]]:
    """For each metric, the whole name that each stage has for it."""
    stages = list(report.progress)
    split: dict[str, tuple[str, str]] = {}  # the curve and the panel of each name
    called: dict[str, tuple[str, ...]] = {}  # the words that choose each name
    for name in report.history:
        if whole := whole_of(name, report.last):  # The classes of a metric share a panel, in place of its stages.
            split[name] = name.rpartition("/")[2], whole
            called[name] = name, whole, _split(whole, stages)[1]
        else:
            split[name] = _split(name, stages)
            called[name] = name, split[name][1]
    chosen = [] if wanted else list(split)
    for word in wanted:
        matches = [name for name in split if word in called[name]]
        if not matches and not (word == "loss" and report.state_loss_map):
            hint = " To save the picture, pass path=." if str(word).endswith((".png", ".pdf", ".svg")) else ""
            raise PipeError(f"This report has no numbers named {word!r}. {did_you_mean(word, split)}{hint}")
        chosen += matches
    if not wanted:  # The loss leads, then what several stages measure.
        shared = Counter(metric for name, (_, metric) in split.items() if not whole_of(name, report.last))
        chosen.sort(key=lambda name: (split[name][1] != "loss", -shared[split[name][1]]))
    panels: dict[str, dict[str, str]] = {}
    for name in chosen:
        stage, metric = split[name]
        panels.setdefault(metric, {})[stage] = name
    return panels


def _split(name: str, stages: list[str]) -> tuple[str, str]:
    """A name's stage and metric."""
    stage = max((stage for stage in stages if name.startswith(f"{stage}/")), key=len, default=name.rpartition("/")[0])
    return stage, name[len(stage) + 1 :] if stage else name


def _positions(report: Results, name: str, x: str) -> Sequence[float]:
    """A value stands where its epoch ends, several share the epoch evenly, and one from before training is at 0."""
    steps = report.steps[name]
    if x == "step":
        return steps
    early = steps.count(0) if report.state_loss_map else 0
    epochs = report.epochs[name][early:]
    totals, seen = Counter(epochs), Counter[int]()
    positions = [0.0] * early
    for epoch in epochs:
        seen[epoch] += 1
        positions.append(epoch + seen[epoch] / totals[epoch])
    return positions


def _draw_steps(axes: Axes, losses: list[float]) -> str:
    size = math.ceil(len(losses) / _POINTS)
    starts = range(0, len(losses), size)
    parts = ([loss for loss in losses[start : start + size] if not math.isnan(loss)] for start in starts)
    means = [sum(part) / len(part) if part else math.nan for part in parts]
    label = "per step" if size == 1 else f"per step (mean of {size})"
    ends = [min(start + size, len(losses)) for start in starts]
    axes.plot(ends, means, color="gray", alpha=0.45, linewidth=0.8, zorder=1.8, label=label)
    return label


def dress(axes: Axes, metric: str, x: str, log: bool) -> None:
    axes.set_title(literal(metric), loc="left", fontweight="bold")
    axes.set_xlabel(x)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25, linewidth=0.6)
    if log and axes.dataLim.ymin >= 0 and axes.dataLim.ymax > 0:
        axes.set_yscale("log")


def literal(words: str) -> str:
    """matplotlib reads what stands between dollar signs as a formula."""
    return words.replace("$", r"\$")

"""What a run returns."""

import copy
import os
from collections import Counter
from typing import TYPE_CHECKING, Any, Literal

from ..progress import LoopProgress
from ..storage import opening
from ..support.argument_checks import check_flag
from ..support.errors import PipeError, require
from . import report_table
from .history import LossMap
from .run_state import RunState

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


class Report(report_table.Results):
    """What ``run()`` returns. Scalars are Python numbers. It prints as a table, also in Jupyter.

    Attributes:
        history: For each name, all its scalar values in order. The classes of a metric are ``name/0``, ``name/1``, ...
        steps: For each name, the optimizer step at which each of those values came.
        epochs: For each name, the epoch, from 0, in which each of those values came.
        last: For each name, its latest value. Images and collected tensors are only here.
        state_loss_map: The loss of each optimizer step, by its number from 1. With several optimizers it is the
            loss of the first that stepped.
        progress: The counts of each stage. A lone iteration is called ``"train"`` or ``"eval"``.
        seed: What ``ts.seed`` was given before the run began, or None.
        stop_reason: Why the run stopped, or None if it ran to its end.
        resumed_from: The checkpoint that the run resumed from, or None.
        profile: With ``run(profile=True)``, the seconds that each part took. It prints as a table.
        replayed: For each stage with a ``Capture``, how many batches it has replayed in this call of ``run()``.
        recoveries: What ``Recover`` has done, as dicts of ``step``, ``stage``, ``batches``, ``action`` and ``cause``.

    >>> report = ({"train": train, "valid": valid} | ts.Epoch(3)).run(verbose=False)
    >>> len(report.history["valid/loss"]), report.steps["valid/loss"], report.stop_reason
    (3, [4, 8, 12], None)
    """

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "Report":
        """The report of a run as of the newest checkpoint in its folder or URL. This needs no model and no pipe.

        >>> report = ({"train": train} | ts.Epoch(2) | ts.Checkpoint("runs/saved")).run(verbose=False)
        >>> ts.Report.load("runs/saved").history == report.history
        True
        """
        saved = opening.require(folder, with_weights=False)
        content = saved.read()
        state = RunState()
        state.load_state_dict(saved.run_state(content["run"]))
        progress = {stage: LoopProgress() for stage in content["progress"]}
        for stage, counts in progress.items():
            counts.load_state_dict(content["progress"][stage])
        return cls._of(state, progress=progress, stop_reason=saved.manifest.stop_reason)

    def plot(
        self,
        *names: str,
        x: Literal["step", "epoch"] | None = None,
        log: bool = False,
        path: str | os.PathLike[str] | None = None,
    ) -> "Figure":
        """Draw the curves, with one panel for each metric, which its stages share. Needs the ``plot`` extra.

        Args:
            names: What to draw: whole names such as ``"valid/loss"``, or metrics such as ``"loss"``. By default, all.
            x: What runs along the bottom. The default is steps, if the run made any.
            log: Whether the values get a logarithmic scale, in the panels where none is negative.
            path: A file to save the picture to, in the format that its suffix names.

        >>> report = ({"train": train, "valid": valid} | ts.Epoch(3)).run(verbose=False)
        >>> figure = report.plot(path="curves.png")
        >>> [panel.get_title(loc="left") for panel in figure.axes]
        ['loss']
        """
        log = check_flag("log", log)
        if not all(isinstance(name, str) for name in names):
            raise PipeError(f'plot takes names, one in each argument, as in plot("loss", "accuracy"), not {names!r}.')
        if not isinstance(path, str | os.PathLike | None):
            raise PipeError(f'path must name a file, such as "curves.png", not {path!r}.')
        require("matplotlib", "plot")
        from .plot import plot

        return plot(self, names, x, log, path)

    def to_pandas(self) -> "DataFrame":
        """The history as a table with the columns ``epoch``, ``step`` and one for each name.

        Values of one epoch and step share a row. A name that came several times there takes as many rows. Needs the
        ``pandas`` extra.

        >>> report = ({"train": train, "valid": valid} | ts.Epoch(2)).run(verbose=False)
        >>> table = report.to_pandas()
        >>> list(table.columns), table["step"].tolist()
        (['epoch', 'step', 'train/loss', 'valid/loss'], [4, 8])
        """
        pandas = require("pandas", "pandas")
        rows: dict[tuple[int, int, int], dict[str, Any]] = {}
        columns = ["epoch", "step"]
        for name, values in self.history.items():
            columns.append(column := f"{name}_" if name.rstrip("_") in ("epoch", "step") else name)
            seen: Counter[tuple[int, int]] = Counter()
            for epoch, step, value in zip(self.epochs[name], self.steps[name], values, strict=True):
                seen[epoch, step] += 1
                rows.setdefault((epoch, step, seen[epoch, step]), {"epoch": epoch, "step": step})[column] = value
        frame: DataFrame = pandas.DataFrame([rows[key] for key in sorted(rows)], columns=columns)
        return frame

    def __repr__(self) -> str:
        return report_table.text(self)

    def _repr_html_(self) -> str:
        return report_table.markup(self)

    @classmethod
    def _of(cls, state: RunState, **rest: Any) -> "Report":
        kept = state.history
        history = kept.read_whole("values")
        others = {name: value for name, value in kept.others.items() if value is not None}
        return cls(
            history=history,
            steps=kept.read_whole("steps"),
            epochs=kept.read_whole("epochs"),
            last={**{name: values[-1] for name, values in history.items()}, **others},
            state_loss_map=LossMap(kept.losses.tensor()),
            seed=state.seed,
            resumed_from=state.resumed_from,
            recoveries=copy.deepcopy(state.recovery.actions),
            **rest,
        )

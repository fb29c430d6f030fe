"""Weights & Biases."""

import html
import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..base import keys
from ..base.errors import PipeError, check_choice, did_you_mean
from .entry import Entry
from .wandb_files import Journal, steps
from .writer import Writer, check_path, check_text, need, unreserved

_OURS = ("config", "dir", "fork_from", "id", "reinit", "resume", "resume_from")


class WandB(Writer):
    """Writes numbers, text, images, histograms and hyperparameters to Weights & Biases.

    Needs the ``wandb`` extra. The W&B run has the id ``context.run_id``. Its own ``_step`` is the record's number,
    and the charts run over ``step``, the optimizer's.

    Args:
        project: The project. The default is W&B's own.
        name: The name of the run.
        folder: Where W&B makes its ``wandb`` folder.
        mode: ``"online"``, ``"offline"`` or ``"disabled"``. The default is W&B's own.
        hyperparameters: The run's config.
        options: More arguments for ``wandb.init``, such as ``entity``, ``group`` and ``tags``.

    >>> writer = ts.writers.WandB("digits", mode="offline", hyperparameters={"lr": 0.1})
    >>> run = {"train": train, "valid": valid} | ts.Epoch(2) | writer
    >>> run[ts.writers.WandB]
    WandB('digits')
    """

    run_only = ("_tracker", "_journal")
    _tracker: Any
    _journal: Journal | None = None

    def __init__(
        self,
        project: str | None = None,
        *,
        name: str | None = None,
        folder: str | os.PathLike[str] | None = None,
        mode: str | None = None,
        hyperparameters: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(hyperparameters=hyperparameters)
        self.project, self.name = check_text("project", project), check_text("name", name)
        self.folder = None if folder is None else check_path("folder", folder)
        check_choice("mode", mode, ("online", "offline", "disabled", None))
        self.mode, self.options = mode, options
        need("wandb", "wandb", "PIL")
        _check_options(options)

    def extra_repr(self) -> str:
        return repr(self.project) if self.project else ""

    def has_server(self) -> bool:
        """:meta private:"""
        return (self.mode or os.environ.get("WANDB_MODE")) not in ("offline", "dryrun", "disabled")

    def open(self) -> int | None:
        """Start or resume the W&B run."""
        import wandb

        if self.folder:
            self.folder.mkdir(parents=True, exist_ok=True)
        run_id = self.context.run_id
        options: dict[str, Any] = {"project": self.project, "name": self.name, "mode": self.mode, **self.options}
        self._tracker = run = wandb.init(
            id=run_id, resume="allow", reinit="create_new", dir=self.folder, config=self.hyperparameters, **options
        )
        if run.disabled:
            return None
        run.define_metric("step", hidden=True)
        run.define_metric("*", step_metric="step")
        home = Path(run.dir).parents[1]
        if run.offline:  # With no server to ask, only the files of the earlier starts know how far they came.
            paths = home.glob(f"offline-run-*/run-{run_id}.wandb")
            held = max((step + 1 for path in paths for step in steps(path)), default=0)
        else:
            held = run.step
        self._journal = Journal(home / keys.WANDB_JOURNAL.format(run_id), range(held, self.context.records))
        return held

    def write(self, entry: Entry) -> None:
        """Add a row to the run's history."""
        if self._journal is None:
            return
        self._journal.keep(entry)
        media = entry
        for lost in self._journal.recover(entry.index):
            if lost.index < entry.index:
                self._log({}, lost)
            else:
                media = lost
        self._log(entry.scalars, media)

    def flush(self) -> None:
        """Add the lost records that held no numbers. W&B sends its rows by itself."""
        for lost in self._journal.recover(self.context.records) if self._journal else ():
            self._log({}, lost)

    def close(self) -> None:
        """Finish the W&B run."""
        run, journal = (vars(self).pop(name, None) for name in ("_tracker", "_journal"))
        if run:
            run.finish(exit_code=int(self.context.error is not None))
        if journal:
            journal.discard()

    def _log(self, scalars: Mapping[str, float], entry: Entry) -> None:
        import wandb

        bars: dict[str, Any] = {name: (bars.counts, bars.edges) for name, bars in entry.histograms.items()}
        values = {
            **scalars,
            **{name: wandb.Html(f"<pre>{html.escape(text)}</pre>") for name, text in entry.texts.items()},
            **{name: wandb.Image(image) for name, image in entry.images.items()},
            **{name: wandb.Histogram(np_histogram=pair) for name, pair in bars.items()},
        }
        if values:
            row = {unreserved(name): value for name, value in values.items()}
            self._tracker.log({"epoch": entry.epoch, "step": entry.step, **row}, step=entry.index, commit=True)


def _check_options(options: Mapping[str, Any]) -> None:
    import wandb

    known = [name for name in inspect.signature(wandb.init).parameters if name not in _OURS]
    for name in options:
        if name in _OURS:
            raise PipeError(
                f"WandB sets {name} itself, so that a resumed run goes on in the same W&B run. Leave it out; "
                "hyperparameters= gives the config, and folder= the dir."
            )
        if name not in known:
            raise PipeError(f"wandb.init has no argument {name!r}. {did_you_mean(name, known)}")

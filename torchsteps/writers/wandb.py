"""Weights & Biases."""

import html
import os
import signal
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..engine.context import signals
from ..support import secrets
from ..support.argument_checks import check_choice, check_options, signature_of
from ..support.errors import PipeError, did_you_mean
from .entry import Entry
from .wandb_journal import MediaJournal
from .wandb_offline import earlier_starts
from .wandb_shared import SharedRun
from .writer import Writer, check_path, check_text, need, reads_only_its_entry, unreserved

_KILLED = 255  # the exit code that W&B itself reports after Ctrl-C
_OURS = ("config", "dir", "fork_from", "id", "reinit", "resume", "resume_from")


class WandB(Writer):
    """Writes numbers, text, images, histograms and hyperparameters to Weights & Biases.

    Needs the ``wandb`` extra. The W&B run has the id ``context.run_id``. Its own ``_step`` is the record's number,
    and the charts run over ``step``, the optimizer's.

    If the script has opened a run with ``wandb.init``, as in a sweep, the writer logs to that one and leaves it open.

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

    run_only = ("_tracker", "_journal", "_shared")
    _tracker: Any
    _journal: MediaJournal | None = None
    _shared: SharedRun | None = None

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
        self.mode = check_choice("mode", mode, ("online", "offline", "disabled", None))
        need("wandb", "wandb", "PIL")
        self.options = _check_options(options)

    def extra_repr(self) -> str:
        return repr(self.project) if self.project else ""

    def has_server(self) -> bool:
        """:meta private:"""
        is_online = (self.mode or os.environ.get("WANDB_MODE")) not in ("offline", "dryrun", "disabled")
        return is_online and self._run_to_join() is None  # That is connected, and our rows must keep their turn in it.

    def _run_to_join(self) -> Any:
        import wandb

        run = wandb.run
        if run is None or self.mode == "disabled":
            return None
        if _is_trial():  # It can have no second run.
            return run
        mode = "disabled" if run.disabled else "offline" if run.offline else "online"
        asked = (self.project, run.project), (self.options.get("entity"), run.entity), (self.mode, mode)
        return run if all(ours in (None, theirs) for ours, theirs in asked) else None

    def open(self) -> int | None:
        """Join the script's W&B run, or else start or resume one."""
        run_id, joined = self.context.run_id, self._run_to_join()
        run = self._start() if joined is None else joined
        if run.disabled:
            return None
        if joined is not None:
            run.config.setdefaults(self.hyperparameters)
        if run.id != run_id or joined is not None:
            self._shared = SharedRun(run, run_id, is_joined=joined is not None)
            held = self._shared.held()
        else:
            run.define_metric("step", hidden=True)
            run.define_metric("*", step_metric="step")
            held = max((start.next_step for start in earlier_starts(run)), default=0) if run.offline else run.step
        self._journal = MediaJournal(Path(run.dir).parents[1], run_id, range(held, self.context.records))
        return held

    def _start(self) -> Any:
        import wandb

        if self.folder:
            self.folder.mkdir(parents=True, exist_ok=True)
        options: dict[str, Any] = {"project": self.project, "name": self.name, "mode": self.mode, **self.options}
        options |= {"project": None, "entity": None} if _is_trial() else {"id": self.context.run_id}
        if secrets.masked_arguments(sys.argv) != sys.argv:  # W&B would store the command line as it is.
            given = options.get("settings") or {}
            given = given if isinstance(given, dict) else given.model_dump(include=given.model_fields_set)
            options["settings"] = {**given, "x_disable_meta": True}
        options |= secrets.masked_values({name: options[name] for name in ("notes", "tags") if name in options})
        self._tracker = wandb.init(
            resume="allow", reinit="create_new", dir=self.folder, config=self.hyperparameters, **options
        )
        return self._tracker

    @reads_only_its_entry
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
        if self._journal is not None:
            for lost in self._journal.recover(self.context.records):
                self._log({}, lost)

    def close(self) -> None:
        """Finish the W&B run, unless it is the script's."""
        run, journal, shared = (vars(self).pop(name, None) for name in ("_tracker", "_journal", "_shared"))
        if shared:
            shared.leave()
        if run:
            self._finish(run)
        if journal:
            journal.discard()

    def _finish(self, run: Any) -> None:
        number = signals.received()
        if self.context.error is not None or number is None or self.context.finished:
            run.finish(exit_code=int(self.context.error is not None))
        elif number == signal.SIGINT:
            run.finish(exit_code=_KILLED)
        else:
            run.mark_preempting()  # A sweep then gives the trial out again.
            run.finish(exit_code=128 + number)

    def _log(self, scalars: Mapping[str, float], entry: Entry) -> None:
        import wandb

        bars: dict[str, Any] = {name: (bars.counts, bars.edges) for name, bars in entry.histograms.items()}
        values = {
            **scalars,
            **{name: wandb.Html(f"<pre>{html.escape(text)}</pre>") for name, text in entry.texts.items()},
            **{name: wandb.Image(image) for name, image in entry.images.items()},
            **{name: wandb.Histogram(np_histogram=pair) for name, pair in bars.items()},
        }
        row = {unreserved(name): value for name, value in values.items()}
        if row and self._shared:
            self._shared.log(row, entry)
        elif row:
            self._tracker.log({"epoch": entry.epoch, "step": entry.step, **row}, step=entry.index, commit=True)


def _is_trial() -> bool:
    """Whether an agent has chosen the run's id and project, for a sweep or a launch."""
    return bool(os.environ.get("WANDB_SWEEP_ID")) or os.environ.get("WANDB_LAUNCH", "").lower() in ("true", "1")


def _check_options(options: Mapping[str, Any]) -> dict[str, Any]:
    import wandb

    known = [name for name in signature_of(wandb.init).parameters if name not in _OURS]
    for name in options:
        if name in _OURS:
            raise PipeError(
                f"WandB sets {name} itself, so that a resumed run goes on in the same W&B run. Leave it out; "
                "hyperparameters= gives the config, and folder= the dir."
            )
        if name not in known:
            raise PipeError(f"wandb.init has no argument {name!r}. {did_you_mean(name, known)}")
    return check_options(wandb.init, options, is_known=True)

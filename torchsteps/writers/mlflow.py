"""MLflow's tracking store."""

import hashlib
import json
import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..support import secrets
from ..support.argument_checks import as_builtin
from ..support.errors import PipeError
from .entry import Entry
from .writer import Writer, check_text, need, reads_only_its_entry

# MLflow's limits for one request
_METRICS = 1000
_PARAMS = 100
_NAME = 250
_VALUE = 6000
_FILE_NAME = 255  # bytes
_RUN_TAG = "torchsteps.run_id"
_SENT_TAG = "torchsteps.sent"


class _SentNote(NamedTuple):
    """Metrics and a tag cannot be stored as one. So this tag goes first, and says how to tell whether they arrived."""

    before: int  # the records in the store if they did not
    after: int  # and if they did
    proof: tuple[str, int, int]  # the name, step and timestamp of the last of them


@dataclass
class _MLflowLink:
    client: Any
    run: str
    sent: int  # the records below this number are in the store
    written: int = 0  # those below this one are there or in the buffer
    buffer: list[Any] = field(default_factory=list)
    latest: tuple[int, int] = (-1, 0)  # a step and a timestamp


class MLflow(Writer):
    """Writes numbers as metrics, hyperparameters as parameters, and text, images and histograms as artifacts.

    Needs the ``mlflow`` extra. The run is found again by its tag ``torchsteps.run_id``; MLflow's active run is left
    alone, and becomes its parent.

    Args:
        experiment: Its name; it is made if need be. The default is ``$MLFLOW_EXPERIMENT_NAME`` or ``"torchsteps"``.
        name: The name of the run. The default is one that MLflow makes up.
        tracking_uri: The server or database. The default is MLflow's own.
        tags: Tags for the run.
        hyperparameters: The run's parameters.

    >>> writer = ts.writers.MLflow("digits", tracking_uri="sqlite:///mlflow.db", hyperparameters={"lr": 0.1})
    >>> run = {"train": train, "valid": valid} | ts.Epoch(2) | writer
    >>> run[ts.writers.MLflow]
    MLflow('digits')
    """

    run_only = ("_link",)
    _link: _MLflowLink
    _parent: str | None = None

    def __init__(
        self,
        experiment: str | None = None,
        *,
        name: str | None = None,
        tracking_uri: str | None = None,
        tags: Mapping[str, Any] | None = None,
        hyperparameters: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(hyperparameters=hyperparameters)
        self.experiment, self.name = check_text("experiment", experiment), check_text("name", name)
        self.tracking_uri = check_text("tracking_uri", tracking_uri)
        if not isinstance(tags, Mapping | None):
            raise PipeError(f"tags must be a mapping of names to values, not {tags!r}.")
        masked = secrets.masked_values(as_builtin(tags) or {})
        self.tags = {_legal(str(key)): str(value) for key, value in masked.items()}
        need("mlflow", "mlflow", "PIL")

    def extra_repr(self) -> str:
        return repr(self.experiment) if self.experiment else ""

    def has_server(self) -> bool:
        """:meta private:"""
        import mlflow

        uri = self.tracking_uri or mlflow.get_tracking_uri()
        return uri.startswith("databricks") or ("://" in uri and not uri.startswith(("file:", "sqlite:")))

    def setup(self) -> None:
        """Note the run that the script or ``mlflow run`` has started. Only this thread can see it."""
        import mlflow

        active = mlflow.active_run()
        parent = active.info.run_id if active else os.environ.get("MLFLOW_RUN_ID")
        self._parent = parent if parent and self.tracking_uri in (None, mlflow.get_tracking_uri()) else None
        super().setup()

    def open(self) -> int:
        """Find this run in the store, or make it."""
        from mlflow import MlflowClient

        client, run_id = MlflowClient(self.tracking_uri), self.context.run_id
        experiment = _experiment(client, self.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "torchsteps")
        if found := client.search_runs([experiment], f"tags.`{_RUN_TAG}` = '{run_id}'", max_results=1):
            run = found[0]
            client.update_run(run.info.run_id, status="RUNNING")
        else:
            tags = ({"mlflow.parentRunId": self._parent} if self._parent else {}) | self.tags
            run = client.create_run(experiment, tags={**tags, _RUN_TAG: run_id}, run_name=self.name)
        self._link = _MLflowLink(client, run.info.run_id, _sent(client, run))
        self._write_hyperparameters(run.data.params)
        return self._link.sent

    @reads_only_its_entry
    def write(self, entry: Entry) -> None:
        """Store the artifacts, and buffer the metrics."""
        from mlflow.entities import Metric

        link = self._link
        # The paths depend on the record alone, so what comes again after a kill replaces itself.
        leaf = f"step-{entry.step:08d}-record-{entry.index}"
        for name, text in entry.texts.items():
            link.client.log_text(link.run, text, f"texts/{_legal(name)}/{leaf}.txt")
        for name, image in entry.images.items():
            link.client.log_image(link.run, image, f"images/{_legal(name)}/{leaf}.png")
        for name, bars in entry.histograms.items():
            table = {"counts": bars.counts, "edges": bars.edges}
            link.client.log_dict(link.run, table, f"histograms/{_legal(name)}/{leaf}.json")
        if len(link.buffer) + len(entry.scalars) > _METRICS:
            self.flush()
        # MLflow takes equal values of one step and one millisecond for the same, and orders a step's by their time.
        now = max(time.time_ns() // 10**6, link.latest[1] + 1 if link.latest[0] == entry.step else 0)
        link.buffer += [Metric(_legal(name), float(x), now, entry.step) for name, x in entry.scalars.items()]
        link.latest = entry.step, now
        link.written = entry.index + 1

    def flush(self) -> None:
        """Send the buffered metrics."""
        link = self._link
        if not link.buffer:
            return
        last = link.buffer[-1]
        note = _SentNote(link.sent, link.written, (last.key, last.step, last.timestamp))
        link.client.set_tag(link.run, _SENT_TAG, json.dumps(note._asdict()), synchronous=True)
        for start in range(0, len(link.buffer), _METRICS):
            link.client.log_batch(link.run, metrics=link.buffer[start : start + _METRICS], synchronous=True)
        link.buffer = []
        link.sent = link.written

    def close(self) -> None:
        """Mark the run as finished, failed, or killed if it was stopped and can be resumed."""
        if link := vars(self).pop("_link", None):
            context = self.context
            link.client.set_terminated(
                link.run, "FAILED" if context.error else "FINISHED" if context.finished else "KILLED"
            )

    def _write_hyperparameters(self, stored: Mapping[str, str]) -> None:
        from mlflow.entities import Param

        link = self._link
        new = []
        for name, value in self.hyperparameters.items():
            key, text = _legal(name), str(value)[:_VALUE]
            if key not in stored:
                new.append(Param(key, text))
            elif stored[key] != text:  # MLflow lets no parameter change.
                link.client.set_tag(link.run, _legal(f"resumed/{key}"), text, synchronous=True)
        for start in range(0, len(new), _PARAMS):
            link.client.log_batch(link.run, params=new[start : start + _PARAMS], synchronous=True)


def _experiment(client: Any, name: str) -> str:
    from mlflow.exceptions import MlflowException

    if (found := client.get_experiment_by_name(name)) is None:
        try:
            return str(client.create_experiment(name))
        except MlflowException:  # Another run of a sweep may have been quicker.
            if (found := client.get_experiment_by_name(name)) is None:
                raise
    return str(found.experiment_id)


def _sent(client: Any, run: Any) -> int:
    if _SENT_TAG not in run.data.tags:
        return 0
    note = _SentNote(**json.loads(run.data.tags[_SENT_TAG]))
    name, step, timestamp = note.proof
    metrics = client.get_metric_history(run.info.run_id, name)
    arrived = any(metric.step == step and metric.timestamp == timestamp for metric in metrics)
    return note.after if arrived else note.before


def _legal(name: str) -> str:
    """A name that MLflow takes, as a key and as a path. One that had to change gets a hash, to stay its own."""
    parts = re.sub(r"[^\w.\- /]", "_", name).split("/")
    legal = "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)
    if legal == name and len(name) <= _NAME and all(len(part.encode()) <= _FILE_NAME for part in parts):
        return name
    # MLflow counts characters, and a file system the bytes of each part.
    parts = legal[: _NAME - 5].split("/")
    legal = "/".join(part.encode()[: _FILE_NAME - 5].decode(errors="ignore") for part in parts)
    return f"{legal}_{hashlib.sha256(name.encode()).hexdigest()[:4]}"

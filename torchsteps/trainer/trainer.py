"""The builder of everyday pipes."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..capture.capture import Capture
from ..descent import Adam, Descent
from ..drivers.autocast import Autocast
from ..drivers.epoch import Epoch
from ..drivers.every import Every
from ..drivers.iteration.iteration import Iteration
from ..drivers.optimize.optimize import Optimize
from ..drivers.search.search import Search
from ..drivers.search.searcher import Searcher
from ..engine.display.bar import Display
from ..engine.pieces.piece import Piece
from ..engine.pieces.tree import all_pieces
from ..engine.pipes.pipeline import Pipeline, pipe
from ..engine.running.runner import Runner
from ..ops.collect import Collect
from ..ops.early_stop import EarlyStop
from ..ops.select import Select
from ..ops.totals import Mean
from ..progress import LoopProgress
from ..results.report import Report
from ..results.values import Record
from ..support.argument_checks import check_flag
from ..support.errors import PipeError, warn
from ..support.tensors import describe
from . import arguments, global_generators, loss_parameters
from .config import PRECISIONS, TrainConfig
from .config_handler import ConfigHandler
from .monitor import Monitor

Weight = Callable[[Any], Any] | None


class Trainer:
    """Builds and runs the pipe for a model, a loss and data. It has no loop of its own.

    Data is a dataset, a tuple of tensors, or anything that yields batches. The first two are cut into batches of
    ``batch_size``, 64 by default, and shuffled for training. A list holds samples if their shapes show that, or if
    there is a ``batch_size``; otherwise batches. Each metric is a torchmetrics metric, a function
    ``(outputs, targets)`` whose mean is taken, or ops for the whole output of :meth:`step`. ``weight`` says how much a
    batch counts, as in ``ts.Iteration``. The loss function's own parameters are trained with the model's.

    Args:
        descent: How to update the weights. The default is ``ts.descent.Adam()``.
        torch_device: Where to train. The default is the accelerator, if there is one.
        monitor: A ``ts.Monitor`` to watch the training.
        config: A ``ts.TrainConfig``. The default is one epoch, with nothing written.

    Attributes:
        progress: The counts of the latest ``"train"``, ``"valid"``, ``"test"`` and ``"predict"`` stage.
        folder: The folder of the latest pipeline, or None.
        report: The report of the latest :meth:`fit`, also if Ctrl-C has ended it, or None.

    >>> trainer = ts.Trainer(ts.descent.SGD(lr=0.1), config=ts.TrainConfig(epochs=3, verbose=False))
    >>> report = trainer.train(model, criterion, dataset, batch_size=8)
    >>> len(report.state_loss_map), trainer.predict(model, dataset).shape
    (12, torch.Size([32, 3]))
    """

    def __init__(
        self,
        descent: Descent | None = None,
        torch_device: torch.device | str | int | None = None,
        monitor: Monitor | None = None,
        config: TrainConfig | None = None,
    ) -> None:
        _check("descent", descent, Descent, "ts.descent.Adam(lr=1e-3) or ts.descent.Torch(torch.optim.RMSprop)")
        _check("monitor", monitor, Monitor, "an instance of a subclass of ts.Monitor")
        _check("config", config, TrainConfig, "ts.TrainConfig(epochs=10)")
        self.descent = Adam() if descent is None else descent
        self.torch_device = arguments.choose_device(torch_device)
        self.monitor = monitor
        self.config = TrainConfig() if config is None else config
        self.progress: dict[str, LoopProgress] = {}
        self.folder: Path | None = None
        self.report: Report | None = None

    def step(self, model: nn.Module, loss_fn: Any, batch: Any) -> Any:
        """The loss, outputs and targets of one batch, which is on the device. Override it for other batches."""
        if not isinstance(batch, (tuple, list)) or len(batch) != 2:
            raise PipeError(
                f"Trainer expects each batch to be (inputs, targets), but got {describe(batch)}. For other batches, "
                "subclass Trainer and override step(self, model, loss_fn, batch) to return the loss."
            )
        inputs, targets = batch
        outputs = model(inputs)
        return loss_fn(outputs, targets), outputs, targets

    def predict_step(self, model: nn.Module, batch: Any) -> Any:
        """The outputs for one batch: inputs alone, or inputs and targets."""
        return model(batch[0] if isinstance(batch, (tuple, list)) else batch)

    def log(self, record: Record) -> Mapping[str, Any] | None:
        """Called with each record of a training run, before the writers. A mapping that it returns is added."""
        return None

    def train(self, model: nn.Module, loss_fn: Any, dataset: Any, batch_size: int = 64) -> Report:
        """Train on a dataset, with no validation."""
        self._check_arguments(model, loss_fn)
        return self.fit(model, loss_fn, arguments.batches_of(dataset, model, batch_size, shuffle=True))

    def fit(
        self,
        model: nn.Module,
        loss_fn: Any,
        train: Any,
        valid: Any = None,
        metrics: Any = None,
        *,
        batch_size: int | None = None,
        weight: Weight = None,
    ) -> Report:
        """Run :meth:`pipeline`. After Ctrl-C, ``restore_best`` still holds, and ``self.report`` has the report."""
        self.report = None
        pipeline = self.pipeline(model, loss_fn, train, valid, metrics, batch_size=batch_size, weight=weight)
        runner = Runner(pipeline, observer=Display() if self.config.verbose else None, mesh=self.config.mesh)
        with global_generators.borrowed_for_training(model):
            try:
                runner.execute()
            except (KeyboardInterrupt, SystemExit) as stop:
                self._end_fit(pipeline, runner.context.report())
                stop.add_note("torchsteps: trainer.report has the run so far.")
                raise
            return self._end_fit(pipeline, runner.context.report())

    def _end_fit(self, pipeline: Pipeline, report: Report) -> Report:
        """A stopped pipe keeps its last weights, to go on from. Nobody can go on with this one."""
        self.report = report
        self.progress.update(report.progress)
        for piece in all_pieces(pipeline):
            if isinstance(piece, EarlyStop):
                piece.put_best(pipeline)
        return report

    def validate(
        self,
        model: nn.Module,
        loss_fn: Any,
        data: Any,
        metrics: Any = None,
        *,
        batch_size: int | None = None,
        weight: Weight = None,
        alone: bool = False,
    ) -> Report:
        """As :meth:`test`, but the names in the report start with ``valid/``."""
        return self._evaluate({"valid": self._evaluation(model, loss_fn, data, metrics, batch_size, weight)}, alone)

    def test(
        self,
        model: nn.Module,
        loss_fn: Any,
        data: Any,
        metrics: Any = None,
        *,
        batch_size: int | None = None,
        weight: Weight = None,
        alone: bool = False,
    ) -> Report:
        """Make one pass without training. The names in the report start with ``test/``.

        Under a launcher all ranks call this and share the work. With ``alone``, one does it without the others.
        """
        return self._evaluate({"test": self._evaluation(model, loss_fn, data, metrics, batch_size, weight)}, alone)

    def predict(self, model: nn.Module, data: Any, *, batch_size: int | None = None, alone: bool = False) -> Any:
        """The model's outputs for all the data, joined in its order, on the CPU. ``alone`` is as in :meth:`test`."""
        arguments.check_model(model)
        step = arguments.PredictStep(self.predict_step, None, False, self.torch_device)
        stage = (
            self._capture(self._cast(step)) | self._iteration(model, data, batch_size, shuffle=False) | Collect("cpu")
        )
        self.progress["predict"] = stage[Iteration].progress
        with global_generators.borrowed_for_evaluation(stage[Iteration].data, check_flag("alone", alone)):
            return Runner(stage, by_hand=True, alone=alone, mesh=self.config.mesh).execute()

    def pipeline(
        self,
        model: nn.Module,
        loss_fn: Any,
        train: Any,
        valid: Any = None,
        metrics: Any = None,
        *,
        batch_size: int | None = None,
        weight: Weight = None,
    ) -> Pipeline:
        """The pipe that :meth:`fit` runs, with a new optimizer. It moves the model, and writes nothing."""
        config = self.config
        stages = {"train": self._training(model, loss_fn, train, metrics, batch_size, weight)}
        if valid is not None:
            stages["valid"] = self._evaluation(model, loss_fn, valid, metrics, batch_size, weight)
        if config.watch and not (self._has_own_log() or self._has_own_step()):
            names = list(arguments.metric_branches(metrics)) or ["loss"]
            arguments.check_watched(config.watch, {**dict.fromkeys(stages, names), "train": [*names, *self._running()]})
        branches: dict[str, Piece] = dict(stages)
        if valid is not None and config.validate_every > 1:
            branches["valid"] = Every(config.validate_every, stages["valid"], last=config.steps is not None)
        handler = ConfigHandler(config, model, {"model": type(model).__name__, "descent": repr(self.descent)})
        self.folder = handler.folder
        ops: list[Any] = [self.log] if self._has_own_log() else []
        epochs = None if config.steps else config.epochs
        validates = valid is not None and config.validate_every <= (epochs or config.validate_every)
        ops += handler.ops(watch="valid/loss" if validates else None)
        if self.monitor is not None:
            ops.append(self.monitor)
        return pipe(branches, Epoch(epochs, steps=config.steps), *ops)

    def _training(
        self, model: nn.Module, loss_fn: Any, data: Any, metrics: Any, batch_size: int | None, weight: Weight
    ) -> Pipeline:
        self._check_arguments(model, loss_fn)
        iteration = self._iteration(model, data, batch_size, True, weight)
        trained = list(model.to(self.torch_device).parameters())
        if isinstance(loss_fn, nn.Module):
            trained += loss_parameters.own_parameters(loss_fn.to(self.torch_device), model)
        updater = self._updater(self.descent.get_optimizer(iter(trained)))
        if isinstance(updater, Search):
            step = self._cast(arguments.SearchStep(self.step, loss_fn, True, self.torch_device))
            stage = self._capture(step) | updater | iteration
        else:
            step = self._cast(arguments.TrainStep(self.step, loss_fn, True, self.torch_device))
            stage = self._capture(step | updater) | iteration
        branches, running = arguments.metric_branches(metrics), self._running()
        if running:
            branches = {"loss": Select(0) | Mean(), **branches, **running}
        return stage | branches if branches else stage

    def _evaluation(
        self, model: nn.Module, loss_fn: Any, data: Any, metrics: Any, batch_size: int | None, weight: Weight
    ) -> Pipeline:
        self._check_arguments(model, loss_fn)
        step = self._capture(self._cast(arguments.EvalStep(self.step, loss_fn, False, self.torch_device)))
        stage = step | self._iteration(model, data, batch_size, False, weight)
        return stage if metrics is None else stage | arguments.metric_branches(metrics)

    def _iteration(
        self, model: nn.Module, data: Any, batch_size: int | None, shuffle: bool, weight: Any = None
    ) -> Iteration:
        batches = arguments.batches_of(data, model, batch_size, shuffle)
        config = self.config
        return Iteration(
            model, batches, weight=weight, sharded=config.sharded, reread=config.reread, set_epoch=config.set_epoch
        )

    def _has_own_step(self) -> bool:
        """Such a step may use the loss function in any way, or need none."""
        return type(self).step is not Trainer.step or "step" in vars(self)

    def _has_own_log(self) -> bool:
        return type(self).log is not Trainer.log or "log" in vars(self)

    def _check_arguments(self, model: nn.Module, loss_fn: Any) -> None:
        if loss_fn is None and self._has_own_step():
            arguments.check_model(model)
        else:
            arguments.check_model(model, loss_fn)

    def _running(self) -> dict[str, Piece]:
        return {"running_loss": Select(0) | Mean(self.config.log_every)} if self.config.log_every else {}

    def _cast(self, step: Piece) -> Piece:
        dtype = PRECISIONS[str(self.config.precision)]
        return step if dtype is torch.float32 else step | Autocast(dtype)

    def _capture(self, step: Piece) -> Piece:
        return step | Capture(compile=self.config.capture == "compile") if self.config.capture else step

    def _updater(self, optimizer: Any) -> Piece:
        options = {name: getattr(self.config, name) for name in ("accumulate", "clip_norm", "clip_value", "scheduler")}
        if not isinstance(optimizer, Searcher):
            return Optimize(optimizer, **options)
        if unused := [name for name, value in options.items() if value != getattr(TrainConfig, name)]:
            warn(f"Gradient-free training has no use for {' and '.join(unused)}, and goes on without.")
        return Search(optimizer)

    def _evaluate(self, stages: dict[str, Pipeline], alone: bool) -> Report:
        pipeline = pipe(stages)
        with global_generators.borrowed_for_evaluation(pipeline[Iteration].data, check_flag("alone", alone)):
            report = pipeline.run(verbose=self.config.verbose, alone=alone, mesh=self.config.mesh)
        self.progress.update(report.progress)
        return report


def _check(name: str, value: Any, kind: type, example: str) -> None:
    if value is not None and not isinstance(value, kind):
        given = f"the class {value.__name__}" if isinstance(value, type) else describe(value)
        raise PipeError(f"{name} must be a {kind.__name__}, such as {example}, not {given}.")

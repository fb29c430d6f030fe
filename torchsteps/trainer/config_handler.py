"""Doing what a ``TrainConfig`` says."""

import dataclasses
import itertools
import numbers
import os
import random
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import nn
from typing_extensions import override

from .. import writers as trackers
from ..checkpoint.checkpoint import Checkpoint
from ..engine.context.context import running
from ..engine.pieces.piece import Op, Piece
from ..engine.pieces.slot import role
from ..ops.early_stop import EarlyStop
from ..storage.folder_store import FolderStore
from ..storage.own_files import saved_config
from ..support import randomness, secrets
from ..support.argument_checks import as_builtin
from ..support.errors import CheckpointError, PipeError, refusing, warn
from . import config_file
from .config import TrainConfig
from .logger import Callback, Logger


@dataclasses.dataclass(frozen=True)
class _FinishedRun:
    asked: Path
    config: "weakref.ref[TrainConfig]"
    model: "weakref.ref[Any]"


class _ModelHolder:
    """Keeps a model out of sight of ``nn.Module`` and of checkpoints."""

    def __init__(self, model: nn.Module | None) -> None:
        self.model = model


_finished: dict[Path, _FinishedRun] = {}  # the runs that this process has finished, by their folders


@role(seeds=True, same_on_ranks=(), only_observes=True)
class ConfigHandler(Op):
    """Turns a config into the ops that follow ``Epoch``, and is the first of them.

    Building it writes nothing. When a new run starts it seeds the generators, unless the config has no seed and the
    script has seeded them. Generators that it seeds are put back afterwards. Once the folder has accepted the run,
    it saves ``config.json`` there, with the seed that the run has.

    Args:
        config: The settings.
        model: What is trained. Another model under a config whose run has finished in this process is another run,
            and gets the folder ``name-2``, then ``name-3``, and so on.
        facts: More to put in ``config.json`` and among the trackers' hyperparameters.

    Attributes:
        folder: The run's folder, or None.

    >>> handler = ts.ConfigHandler(ts.TrainConfig(seed=7, patience=3))
    >>> ts.pipe(train, ts.Epoch(2), *handler.ops(watch="loss")).run(verbose=False).seed
    7
    """

    placement = "copied"
    needs_records = True
    run_only = ("_borrowed",)
    _borrowed: ExitStack

    def __init__(self, config: TrainConfig, model: nn.Module | None = None, facts: Mapping[str, Any] | None = None):
        super().__init__()
        if not isinstance(config, TrainConfig):
            raise PipeError(f"config must be a ts.TrainConfig, not {config!r}.")
        if not isinstance(model, nn.Module | None) and not hasattr(model, "__weakref__"):
            raise PipeError(f"model must be the nn.Module that is trained, or None, not {model!r}.")
        with refusing("facts cannot be read", "Give a mapping of names to values"):
            self.facts = {str(name): value for name, value in dict(() if facts is None else as_builtin(facts)).items()}
        self.facts = secrets.masked_values(self.facts)
        self.config = config
        self._held = _ModelHolder(model)
        self.folder = None if config.folder is None else self._choose_folder(Path(config.folder).expanduser(), model)

    def settings(self) -> dict[str, Any]:
        """The config and the facts, as JSON holds them."""
        own = {field.name: getattr(self.config, field.name) for field in dataclasses.fields(self.config)}
        del own["mesh"]  # A run may go on with another.
        own["checkpoint_also"] = list(self.config.checkpoint_also or ())
        return {name: _plain(value) for name, value in {**own, **self.facts}.items()}

    def writers(self) -> list[Piece]:
        """New writers for the trackers that the config names, and those that it holds."""
        return [self._writer(item) if isinstance(item, str) else item for item in self.config.trackers]

    def ops(self, watch: str | None = None) -> list[Piece]:
        """This piece, then those of early stopping, the logger and checkpoints that the config asks for.

        Args:
            watch: The value to go by, if the config names none.
        """
        config, watch = self.config, self.config.watch or watch
        ops: list[Piece] = [self]
        if config.patience is not None:
            ops.append(
                EarlyStop(watch or "train/loss", config.patience, config.mode, config.min_delta, config.restore_best)
            )
        if config.trackers or config.callbacks:
            ops.append(Logger(self.writers(), config.callbacks))
        if self.folder is not None:
            options = {"every": config.checkpoint_every, "minutes": config.checkpoint_minutes, "keep": config.keep}
            given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
            given |= {"also": config.checkpoint_also, "ignore": config.checkpoint_ignore}
            ops.append(Checkpoint(self.folder, best=watch, mode=config.mode, resume=config.resume, **given))
        return ops

    def setup(self) -> None:
        """Seed a run that has not begun. A checkpoint then replaces both the seed and the generators' states."""
        seed = self.config.seed
        if self.folder is not None and seed is not None and self.config.resume is True and not self.context.dry:
            if (saved := running.run.mesh.world.first(_saved_seed(self.folder, seed))) != seed:
                raise CheckpointError(
                    f"{self.folder} holds another experiment: its seed was {saved}, and is now {seed}. Use another "
                    "folder, or start anew with resume=False."
                )
        self._borrowed = ExitStack()
        if not running.run.mode.is_check:
            self._seed()

    def _seed(self) -> None:
        state, seed = running.run.state, self.config.seed
        if seed is None:
            seed = running.run.mesh.world.first(
                None if randomness.is_seeded() else random.SystemRandom().getrandbits(31)
            )
        if seed is not None:
            self._borrowed.enter_context(randomness.preserved())
            self._borrowed.callback(_share_what_is_put_back, randomness.capture(devices=False))
            state.interrupted |= state.has_begun  # More epochs go on with the run's own generators.
        if not (state.has_begun or state.interrupted):
            state.seed = None if seed is None else int(seed)  # The script's own would not repeat the run from here.
            if state.seed is not None:
                randomness.seed_for_a_while(state.seed)

    @override
    def before_batches(self) -> None:
        context = self.context
        self._tell_seed()
        if self.folder is not None and context.rank == 0 and not context.dry:
            self.folder.mkdir(parents=True, exist_ok=True)
            content = {**self.settings(), "seed": running.run.state.seed}
            config_file.save(self.folder, content)

    def teardown(self) -> None:
        """Put the generators back, and remember that the folder holds this model's finished run."""
        context, model = self.context, self._held.model
        self._borrowed.close()
        self._tell_seed()  # A run that resumes as finished has no before_batches, but may still complete its logs.
        if self.folder and self.config.folder and model is not None and context.finished and not context.dry:
            _finished[_absolute(self.folder)] = _FinishedRun(
                _absolute(self.config.folder), weakref.ref(self.config), weakref.ref(model)
            )

    def _tell_seed(self) -> None:
        for place in running.run.places:
            if isinstance(place.piece, trackers.Writer) and place.piece.hyperparameters.get("seed", 0) is None:
                place.piece.hyperparameters["seed"] = running.run.state.seed

    def _choose_folder(self, asked: Path, model: nn.Module | None) -> Path:
        first = _absolute(asked)
        runs = {folder: run for folder, run in _finished.items() if run.asked == first and folder.exists()}
        folders = itertools.chain([first], (first.with_name(f"{first.name}-{n}") for n in itertools.count(2)))
        own = [folder for folder, run in runs.items() if model is not None and run.model() is model]
        free = (folder for folder in folders if folder not in runs or runs[folder].config() is not self.config)
        chosen = own[0] if own else next(free)
        if chosen == first:
            return asked
        # A relative path stays one, so that the pipe prints as it was written.
        folder = asked.with_name(chosen.name) if asked.name == first.name else chosen
        if not own:
            warn(f"This config has already trained another model in {asked}, so this run goes to {folder}.")
        return folder

    def _writer(self, name: str) -> Piece:
        folder = self.folder or Path()
        left_out = {"folder", "resume", "trackers", "callbacks", "verbose"}
        left_out |= {"checkpoint_also", "checkpoint_ignore", "reread", "sharded", "set_epoch", "capture"}
        settings = self.settings()
        if self.config.watch is None:
            settings["mode"] = "min"  # It watches a loss.
        settings = {key: value for key, value in settings.items() if key not in left_out and value is not None}
        settings.setdefault("seed", None)  # The run fills it in.
        if name == "csv":
            return trackers.CSV(folder / "metrics.csv", hyperparameters=settings)
        if name == "jsonl":
            return trackers.JSONL(folder / "metrics.jsonl", hyperparameters=settings)
        if name == "tensorboard":
            return trackers.TensorBoard(folder / "tensorboard", hyperparameters=settings)
        if name == "mlflow":
            return trackers.MLflow(name=folder.name or None, hyperparameters=settings)
        return trackers.WandB(name=folder.name or None, folder=self.folder, hyperparameters=settings)

    def extra_repr(self) -> str:
        return f"seed={self.config.seed}" + (f", folder={str(self.folder)!r}" if self.folder else "")


def _share_what_is_put_back(found: randomness.RandomState) -> None:
    """A run on several ranks ends by giving each the shared generators."""
    if running.run.mesh.data.size > 1:
        running.run.mesh.data.shared_random = found


def _absolute(folder: str | os.PathLike[str]) -> Path:
    return Path(os.path.abspath(Path(folder).expanduser()))


def _saved_seed(folder: Path, default: int) -> Any:
    """The seed of the run that would be resumed from this folder. It is None if that went by the script's."""
    return saved_config(folder)[1].get("seed", default) if FolderStore(folder).names() else default


def _plain(value: Any) -> Any:
    value = as_builtin(value)
    if isinstance(value, (tuple, list)):
        return [_plain(item) for item in value]
    if isinstance(value, Callback):
        return f"{_plain(value.function)} on {value.on}, every {value.every}"
    if value is None or isinstance(value, (bool, str)):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return getattr(value, "__name__", type(value).__name__) if callable(value) else str(value)

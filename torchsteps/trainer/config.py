"""The settings of a ``Trainer``."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, Self

import torch

from ..checkpoint.attributes.also_and_ignore import check_also, check_ignore
from ..engine.pieces.piece import Op
from ..engine.running.epochs import check_length
from ..ops.watch import check_mode, check_name
from ..ranks.parallelism import check_mesh
from ..storage import opening
from ..support.argument_checks import as_builtin, as_list, check_choice, check_count, check_positive
from ..support.errors import PipeError, did_you_mean, warn
from . import config_file
from .logger import as_callbacks

TRACKERS = ("csv", "jsonl", "tensorboard", "mlflow", "wandb")
PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}

_COUNTS = ("accumulate", "validate_every")
_OPTIONAL_COUNTS = ("epochs", "steps", "log_every", "checkpoint_every", "keep", "patience")
_FLAGS: dict[str, tuple[Any, ...]] = {
    "resume": (True, False, "force"),
    "capture": (False, True, "compile"),
    **dict.fromkeys(("reread", "sharded"), (None, True, False)),
    **dict.fromkeys(("restore_best", "set_epoch", "verbose"), (True, False)),
}
_OPTIONAL_AMOUNTS = ("clip_norm", "clip_value", "checkpoint_minutes")


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """The settings of a run. It checks them, and touches nothing. ``dataclasses.replace`` makes a changed copy.

    Attributes:
        epochs: How many. With None the run continues until something stops it.
        steps: In place of ``epochs``: end after this many optimizer steps, as in ``ts.Epoch``.
        seed: Seeds Python, NumPy and torch for the run. With None the run goes by the script's seed, or else draws one.
        folder: Where checkpoints, logs and a copy of this config go. With None nothing is written.
        resume: Whether a run that the folder holds is resumed, as in ``ts.Checkpoint``.
        accumulate: The batches in one update.
        clip_norm: The largest norm of all gradients together.
        clip_value: The largest size of any one gradient entry.
        scheduler: A function ``(optimizer, total_steps)`` that builds a scheduler to step after each update.
        precision: ``"float32"`` for no autocast, ``"bfloat16"`` or ``"float16"``; or that torch dtype.
        capture: True puts a ``ts.Capture()`` into each stage, and ``"compile"`` a ``ts.Capture(compile=True)``.
        validate_every: The epochs from one validation to the next.
        log_every: Also report the mean loss of every n batches, as ``"train/running_loss"``.
        checkpoint_every: Save every n optimizer steps, as in ``ts.Checkpoint``.
        checkpoint_minutes: Save this often, as in ``ts.Checkpoint``.
        checkpoint_also: More to save, by name, as ``also`` in ``ts.Checkpoint``.
        checkpoint_ignore: What does not matter for a resume, as ``ignore`` in ``ts.Checkpoint``.
        reread: How a resume finds its place in the data, as in ``ts.Iteration``.
        sharded: Whether each rank's data is already its own, as in ``ts.Iteration``.
        set_epoch: Whether data that has a ``set_epoch`` is told the epoch, as in ``ts.Iteration``.
        keep: How many of the latest checkpoints to keep. The default is that of ``ts.Checkpoint``.
        watch: The value that tells the best checkpoint and when to stop early. The default is ``"valid/loss"``,
            or ``"train/loss"`` with no validation.
        mode: ``"min"`` or ``"max"``: which way is better for it. By default its metric's ``higher_is_better`` tells.
        patience: Stop once this many of its values in a row have brought no improvement.
        min_delta: By how much a value must beat the best to count as better.
        restore_best: With ``patience``, whether ``fit`` ends on the weights that gave the best value, also after
            Ctrl-C.
        trackers: Any of ``"csv"``, ``"jsonl"``, ``"tensorboard"``, ``"mlflow"`` and ``"wandb"``, or writers.
        callbacks: As for ``ts.Logger``.
        verbose: Whether to show a bar and a line for each epoch.
        mesh: A ``DeviceMesh``, as in ``run``. ``config.json`` does not hold it.

    >>> ts.TrainConfig(epochs=20, precision="half")
    Traceback (most recent call last):
    torchsteps.PipeError: precision must be one of 'float32', 'bfloat16', 'float16', not 'half'.
    """

    epochs: int | None = 1
    seed: int | None = None
    folder: str | os.PathLike[str] | None = None
    resume: bool | Literal["force"] = True
    accumulate: int = 1
    clip_norm: float | None = None
    clip_value: float | None = None
    scheduler: Callable[[Any, int], Any] | None = None
    precision: str | torch.dtype = "float32"
    validate_every: int = 1
    log_every: int | None = None
    checkpoint_every: int | None = None
    checkpoint_minutes: float | None = None
    keep: int | None = None
    watch: str | None = None
    mode: str | None = None
    patience: int | None = None
    min_delta: float = 0.0
    restore_best: bool = False
    trackers: Iterable[str | Op] = ()
    callbacks: Iterable[Any] = ()
    verbose: bool = True
    checkpoint_also: Mapping[str, Any] | None = field(default=None, hash=False)
    checkpoint_ignore: Iterable[str] = ()
    reread: bool | None = None
    sharded: bool | None = None
    set_epoch: bool = True
    capture: bool | Literal["compile"] = False
    steps: int | None = None
    mesh: Any = field(default=None, compare=False)

    @classmethod
    def load(cls, path: str | os.PathLike[str], **changes: Any) -> Self:
        """The config of a run, from its folder or its ``config.json``; or that in any JSON file of settings.

        Settings that the file lacks have their defaults. A key that names no setting gets a warning, unless it may be
        one of the ``facts`` that a ``ts.ConfigHandler`` has written.

        Args:
            path: That folder or file.
            changes: Settings in place of the saved ones. Give those again that the file only names: a scheduler,
                callbacks, writers and ``checkpoint_also``.

        >>> config = ts.TrainConfig(steps=6, seed=1, folder="runs/config", verbose=False)
        >>> report = ts.Trainer(config=config).train(model, criterion, dataset)
        >>> ts.TrainConfig.load("runs/config") == config
        True
        """
        place = opening.check_folder("TrainConfig.load", path)
        names = [item.name for item in fields(cls)]
        for name in changes:
            if name not in names:
                raise PipeError(f"TrainConfig has no setting {name!r}. {did_you_mean(name, names)}")
        file, saved = config_file.find(place, names)
        _warn_of_unread(file, saved, names, changes)
        settings = {name: _as_given(name, saved[name]) for name in names if name in saved and name not in changes}
        _refuse_lost(place, settings, _is_whole(saved, names))
        settings["checkpoint_also"] = None
        if "epochs" in changes:
            settings["steps"] = None
        elif changes.get("steps"):
            settings["epochs"] = 1
        try:
            return cls(**settings | changes)
        except PipeError as error:
            name = str(error).partition(" ")[0]  # A check begins with the name of its setting.
            if name in changes:
                raise
            raise PipeError(f"{config_file.place_of(file, name)}: {error}") from None

    def __post_init__(self) -> None:
        for name in {item.name for item in fields(TrainConfig)} - {"checkpoint_also", "mesh"}:  # the user's objects
            object.__setattr__(self, name, as_builtin(getattr(self, name)))
        # Tuples, so that a list which the caller changes later cannot change the config.
        object.__setattr__(self, "trackers", () if self.trackers is None else tuple(as_list(self.trackers)))
        object.__setattr__(self, "callbacks", () if self.callbacks is None else as_callbacks(self.callbacks))
        object.__setattr__(self, "checkpoint_also", check_also("checkpoint_also", self.checkpoint_also) or None)
        ignore = check_ignore("checkpoint_ignore", as_list(self.checkpoint_ignore))
        object.__setattr__(self, "checkpoint_ignore", ignore)
        if isinstance(self.precision, torch.dtype) and self.precision in PRECISIONS.values():
            object.__setattr__(self, "precision", str(self.precision).removeprefix("torch."))
        check_mesh(self.mesh)
        self._check_numbers()
        self._check_choices()
        self._check_folder()
        self._check_together()

    def _check_numbers(self) -> None:
        for name in _COUNTS:
            check_count(name, getattr(self, name))
        for names, check in ((_OPTIONAL_COUNTS, check_count), (_OPTIONAL_AMOUNTS, check_positive)):
            for name in names:
                if getattr(self, name) is not None:
                    check(name, getattr(self, name))
        if self.seed is not None and check_count("seed", self.seed, least=0) >= 2**64:
            raise PipeError(f"seed must be below 2**64, not {self.seed}.")
        check_positive("min_delta", self.min_delta, or_zero=True)

    def _check_choices(self) -> None:
        check_choice("precision", self.precision, tuple(PRECISIONS))
        check_mode(self.mode)
        for name, choices in _FLAGS.items():
            object.__setattr__(self, name, check_choice(name, getattr(self, name), choices))
        if self.watch is not None:
            check_name("watch", self.watch)
        if self.scheduler is not None and (isinstance(self.scheduler, type) or not callable(self.scheduler)):
            raise PipeError(
                "scheduler must be a function such as `lambda optimizer, total_steps: CosineAnnealingLR(optimizer, "
                f"total_steps)`, for the optimizer does not exist yet; not {self.scheduler!r}."
            )
        for tracker in self.trackers:
            if not isinstance(tracker, Op):
                check_choice("A tracker that is not one of ts.writers", tracker, TRACKERS)

    def _check_folder(self) -> None:
        if self.folder is None:
            saving = ("checkpoint_every", "checkpoint_minutes", "checkpoint_also", "keep")
            writes = [name for name in saving if getattr(self, name)]
            writes += [f"The tracker {name!r}" for name in ("csv", "jsonl", "tensorboard") if name in self.trackers]
            if writes:
                raise PipeError(f'{writes[0]} needs a place to write to. Add folder="runs/name".')
        elif isinstance(self.folder, (str, os.PathLike)) and os.fspath(self.folder):
            opening.check_folder("TrainConfig", self.folder)
        else:
            raise PipeError(f"folder must be a path, such as {str(Path('runs', 'digits'))!r}, not {self.folder!r}.")

    def _check_together(self) -> None:
        if self.steps is not None and self.epochs not in (1, None):
            check_length(self.epochs, self.steps)
        if self.mode == "max" and self.watch is None:
            raise PipeError('mode="max" would seek the highest loss. Name the value, as in watch="valid/accuracy".')
        if self.restore_best and self.patience is None:
            raise PipeError("restore_best belongs to early stopping. Add patience=n.")
        if twice := [name for name in TRACKERS if list(self.trackers).count(name) > 1]:
            raise PipeError(f"trackers names {twice[0]!r} twice, and both would write to one log. Name it once.")


def _is_whole(saved: dict[str, Any], names: list[str]) -> bool:
    """Whether a run has written it. Then it may also hold facts, and the names of writers."""
    return 2 * len(saved.keys() & names) > len(names)


def _refuse_lost(place: Path, settings: Mapping[str, Any], is_whole: bool) -> None:
    """Of functions and other objects, the file has only the names."""
    lost = [name for name in ("scheduler", "callbacks", "checkpoint_also") if settings.get(name)]
    if is_whole and any(name not in TRACKERS for name in as_list(settings.get("trackers") or [])):
        lost.append("trackers")
    if lost:
        given = ", ".join(f"{name}=..." for name in lost)
        raise PipeError(
            f"The run in {place} had {' and '.join(lost)}, which a file cannot hold. Give that again, or None: "
            f"TrainConfig.load(path, {given})."
        )


def _warn_of_unread(file: Path, saved: dict[str, Any], names: list[str], changes: Mapping[str, Any]) -> None:
    for key in saved:
        if key in names:
            continue
        meant = config_file.nearest(key, names)
        is_slip = meant is not None and meant not in saved and meant not in changes
        if is_slip or not _is_whole(saved, names):
            place = config_file.place_of(file, key)
            warn(f"{place} has {key!r}, which is no setting and is not read. {did_you_mean(meant or key, names)}")


def _as_given(name: str, value: Any) -> Any:
    """JSON has one kind of number, so 1e4 is a count."""
    is_count = name in ("seed", *_COUNTS, *_OPTIONAL_COUNTS) and isinstance(value, float) and value.is_integer()
    return int(value) if is_count else value

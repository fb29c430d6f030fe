"""The op that saves a run and resumes it."""

import os
import signal
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal, TypeVar

from typing_extensions import override

from ..base import keys, torch_private
from ..base.errors import CheckpointError, PipeError, check_choice, check_count, check_positive, warn
from ..base.keys import Manifest
from ..core.context.context import running
from ..core.context.signals import Deferred
from ..core.piece.inventory import Inventory
from ..core.piece.piece import Op
from ..data import inspection
from ..drivers.iteration.iteration import Iteration, position_of
from ..drivers.iteration.position import Position
from ..ops import watch
from ..storage import store
from . import experiment, folder, restoring, snapshot
from .writing import Writer

T = TypeVar("T")
_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class _Memory:
    """What a ``Checkpoint`` knows of its folder from one ``run()`` to the next."""

    def __init__(self) -> None:
        self.latest: str | None = None  # the checkpoint that the pipeline's state comes from, or went to
        self.serial = 0
        self.experiment: experiment.Traits = {}
        self.switches: dict[str, bool] = {}
        self.best: float | None = None
        self.is_best = False
        self.values_seen = 0  # of the name in `best`
        self.epoch = self.step = 0  # at the latest save
        self.seconds = 0.0
        self.mark: Any = None


class Checkpoint(Op):
    """Saves the run, so that starting the same script again gives the numbers of a run that never stopped.

    It saves after every epoch, at the end and at a stop. SIGTERM, SIGUSR1 and Ctrl-C save at the next batch
    boundary and then end the process. Training waits only for a copy in memory.

    Args:
        folder: The run's folder. Each checkpoint is a folder in it.
        every: Also save every this many optimizer steps.
        minutes: Also save when this much time has passed since the last save.
        keep: How many of the newest checkpoints to keep.
        best: A name such as ``"valid/loss"``. The checkpoint with its best value is kept as well.
        mode: ``"min"`` or ``"max"``: which way is better.
        resume: True resumes from the newest checkpoint, and refuses one from another experiment. ``"force"`` resumes
            all the same, with whatever fits. False starts a new run, and moves old checkpoints into a subfolder.

    >>> first = (train | ts.Epoch(2) | ts.Checkpoint("runs/a")).run(verbose=False)
    >>> longer = (train | ts.Epoch(5) | ts.Checkpoint("runs/a")).run(verbose=False)
    >>> longer.resumed_from.endswith("step-8"), len(longer.history["loss"])
    (True, 5)
    """

    goes_last = True
    placement = "copied"
    needs_records = True
    run_only = ("_writer", "_stager", "_cleanup")
    _writer: Writer | None = None
    _stager: snapshot.Stager
    _cleanup: ExitStack

    def __init__(
        self,
        folder: store.PathLike,
        *,
        every: int | None = None,
        minutes: float | None = None,
        keep: int = 2,
        best: str | None = None,
        mode: str = "min",
        resume: bool | Literal["force"] = True,
    ) -> None:
        super().__init__()
        if not isinstance(folder, (str, os.PathLike)) or not os.fspath(folder):
            raise PipeError(f'Checkpoint needs the path of a folder, such as "runs/a", not {folder!r}.')
        check_choice("mode", mode, ("min", "max"))
        check_choice("resume", resume, (True, False, "force"))
        self.folder = Path(folder).expanduser()
        self.every = None if every is None else check_count("every", every)
        self.minutes = None if minutes is None else check_positive("minutes", minutes)
        self.keep = check_count("keep", keep)
        self.best = None if best is None else watch.check_name("best", best)
        self.mode, self.resume = mode, resume
        self._memory = _Memory()

    @override
    def after_copy(self) -> None:
        self._memory = _Memory()

    def extra_repr(self) -> str:
        options = {"every": self.every, "minutes": self.minutes, "best": self.best}
        return ", ".join([repr(str(self.folder)), *(f"{name}={value!r}" for name, value in options.items() if value)])

    def forward(self, record: Mapping[str, Any]) -> None:
        """Let the record pass. The save follows once it has passed the whole pipe."""

    def between_batches(self) -> None:
        """Save if it is time, and raise if a write has failed."""
        writer, memory, context = self._writer, self._memory, self.context
        if writer is not None and self._is_due():
            self._save(writer)
        elif writer is not None and writer.error is not None:
            writer.wait()
        if self.best is not None and context.epoch and not memory.values_seen:
            watch.read(self, self.best, running.run.state.history.others)  # Raises if the name is not going to come.

    def _is_due(self) -> bool:
        memory, context = self._memory, self.context
        if self.best is not None:
            self._look_for_best(self.best)
        return (
            memory.is_best
            or context.epoch != memory.epoch
            or (self.every is not None and context.step // self.every != memory.step // self.every)
            or (self.minutes is not None and context.elapsed - memory.seconds >= 60 * self.minutes)
        )

    def setup(self) -> None:
        """Take the folder, and resume from its newest checkpoint if it has one."""
        context, memory = self.context, self._memory
        assert context.root is not None
        if any(isinstance(place.piece, Checkpoint) and place.piece is not self for place in running.run.places):
            raise PipeError("A run can go on from one folder only. Use one Checkpoint, with every= and best=.")
        inventory = Inventory(context.root)
        snapshot.require_saveable(inventory)
        for name, position in _positions(inventory).items() if context.rank == 0 and memory.latest is None else ():
            position.cursor.warn_if_inexact(position.loop.stage or name)
        if memory.latest is None:
            memory.experiment, memory.switches = experiment.describe(inventory), snapshot.switches(inventory)
        with ExitStack() as cleanup:
            if not context.dry:
                cleanup.enter_context(Deferred(running.run.stops, *_SIGNALS))
                path = self.folder.absolute()
                self._on_first_rank(lambda: self._take_folder(path, cleanup))
                saved = self._resume(path, inventory)
                self._on_first_rank(lambda: folder.write_run_id(path, context.run_id))
                self._writer, self._stager = Writer(path, self.keep, running.run.ranks, saved), snapshot.Stager()
                memory.epoch, memory.step, memory.seconds, running.run.is_saved = context.epoch, context.step, 0.0, True
                memory.values_seen = running.run.state.history.count(self.best or "")
                if saved or not running.run.state.has_begun:
                    memory.mark = self._mark()
            self._cleanup = cleanup.pop_all()

    def teardown(self) -> None:
        """Save what is not yet saved, unless an error left it half made, and give the folder back."""
        writer = self._writer
        with self._cleanup:
            try:
                if writer is not None:
                    if self.context.error is None and any(self.context.gather(self._mark() != self._memory.mark)):
                        self._save(writer)
                    writer.wait()
            except CheckpointError:
                self._memory.mark = None
                raise
        if self.best is not None:
            watch.require_seen(self, self.best)

    def _take_folder(self, path: Path, cleanup: ExitStack) -> None:
        path.mkdir(parents=True, exist_ok=True)
        cleanup.callback(folder.Lock(path).release)
        folder.clear_partials(path)

    def _on_first_rank(self, action: Callable[[], T]) -> T:
        """Change the folder on rank 0. All ranks get the result, or the error."""
        result: Any = None
        if self.context.rank == 0:
            try:
                result = action()
            except CheckpointError as error:
                result = error
            except OSError as error:
                result = CheckpointError(
                    f"Checkpoint cannot use {self.folder}: {error}. Give it a folder that it can write to."
                )
        result = running.run.ranks.first(result)
        if isinstance(result, CheckpointError):
            raise result
        return result  # type: ignore[no-any-return]

    def _resume(self, path: Path, inventory: Inventory) -> store.Saved | None:
        """Load the newest checkpoint, unless the pipeline is already there or further on."""
        context, memory, state = self.context, self._memory, running.run.state
        paths = running.run.ranks.first(store.checkpoints(path))
        if paths and not self.resume and memory.latest is None:
            self._on_first_rank(lambda: folder.set_aside(path, paths, "earlier-run"))
            paths = []
        memory.serial = max(memory.serial, *map(store.serial_of, paths), 0)
        if not paths:
            if self.resume and not state.has_begun:
                state.run_id = running.run.ranks.first(folder.read_run_id(path)) or state.run_id
            return None
        once = any(inspection.reads_once(position.cursor.data) for position in _positions(inventory).values())
        if (
            memory.latest
            and store.serial_of(Path(memory.latest)) >= store.serial_of(paths[0])
            and (once or not state.failed_mid_batch)
        ):
            return None
        saved, damaged = store.choose(path, running.run.ranks)
        assert saved is not None
        now = memory.experiment, context.world_size, inventory.distant
        changes = {} if memory.latest else experiment.differences(saved.manifest, *now)
        self._allow(saved, changes)
        restoring.restore(inventory, saved, changes, force=self.resume == "force")
        if damaged:
            self._on_first_rank(lambda: folder.set_aside(path, damaged, "damaged"))
        if not changes and saved.manifest[Manifest.RANKS] == context.world_size:
            memory.experiment = saved.manifest[Manifest.EXPERIMENT]
        *watched, value = keys.BEST.unpack(best) if (best := saved.manifest[Manifest.BEST]) else [None]
        memory.best = float(value) if value and watched == [self.best, self.mode] else None
        memory.latest, memory.is_best = paths[0].name, False
        return saved

    def _allow(self, saved: store.Saved, changes: dict[tuple[str, str], str]) -> None:
        context, ranks = self.context, saved.manifest[Manifest.RANKS]
        if running.run.state.has_begun and context.run_id != saved.manifest[Manifest.RUN_ID]:
            raise CheckpointError(
                f"This pipeline has already trained, and {self.folder} holds another run. Give it another folder, or "
                "build the pipe anew to go on from that run."
            )
        if changes and self.resume != "force":
            raise CheckpointError(
                f"{self.folder} holds another experiment:{experiment.in_words(changes)}\nUse another folder. Or go on "
                'from it with the new settings, with Checkpoint(..., resume="force"); or start anew, with resume=False.'
            )
        if changes and context.rank == 0:
            warn(f"Going on from {saved.path} with whatever fits, although:{experiment.in_words(changes)}")
        if ranks != context.world_size and context.rank == 0:
            warn(
                f"{saved.path} was written by {ranks} rank{'s' * (ranks > 1)}, and there are now {context.world_size}. "
                "Weights, optimizers and the place in the data are kept, but the run is no longer exact: an unfinished "
                "accumulation window is dropped, and the metrics of this pass cover only the rest of it."
            )

    def _look_for_best(self, name: str) -> None:
        """Read the history, and not the record on its way past: an op further on may have added the name."""
        memory = self._memory
        history = running.run.state.history
        if history.count(name) > memory.values_seen:
            memory.values_seen, value = history.count(name), running.run.ranks.first(history.columns[name][0].last())
            if watch.improves(value, memory.best, self.mode):
                memory.best, memory.is_best = value, True

    def _mark(self) -> Any:
        """Something that differs whenever there is something new to save."""
        context = self.context
        assert context.root is not None
        # A finished run may still get other weights: the best ones, from EarlyStop.
        tensors = Inventory(context.root).tensors().values() if context.finished else ()
        versions = sum(map(torch_private.version, tensors))
        loops = [(loop.batches_begun, *vars(loop.progress.epochs.total).values()) for loop in running.run.loops]
        return context.epoch, context.step, context.records, running.run.state.ended, loops, versions

    def _save(self, writer: Writer) -> None:
        context, memory = self.context, self._memory
        writer.wait()  # Its copy is used again, so there is never more than one.
        taken = snapshot.take(self._stager, memory.switches)
        best = None if memory.best is None else keys.BEST.pack(self.best, self.mode, repr(memory.best))
        taken.manifest |= {
            Manifest.BEST: best,
            Manifest.IS_BEST: memory.is_best,
            Manifest.EXPERIMENT: memory.experiment,
        }
        memory.serial += 1
        memory.latest, memory.is_best = store.checkpoint_name(memory.serial, context.step), False
        memory.epoch, memory.step, memory.seconds = context.epoch, context.step, context.elapsed
        memory.mark = self._mark()
        writer.start(memory.latest, taken)


def _positions(inventory: Inventory) -> dict[str, Position]:
    return {name: position_of(piece) for name, piece in inventory.pieces.items() if isinstance(piece, Iteration)}

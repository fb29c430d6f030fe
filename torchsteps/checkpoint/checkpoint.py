"""The op that saves a run and resumes it."""

import signal
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal, TypeVar

from typing_extensions import override

from ..base import rehearsal, torch_private
from ..base.errors import CheckpointError, PipeError, as_list, check_choice, check_count, check_positive, warn
from ..base.keys import Manifest, Setting, State
from ..changes.keeper import Keeper, check_also, check_ignore
from ..changes.tracker import Loss
from ..core.context.context import running
from ..core.piece.inventory import Inventory
from ..core.piece.piece import Op
from ..core.piece.slot import role, slot_of
from ..data import inspection
from ..drivers.iteration.iteration import Iteration, position_of
from ..drivers.iteration.position import Position
from ..ops import watch
from ..storage import store
from . import experiment, folder, forms, restoring, schedules, snapshot
from .best import Best
from .lock import Lock
from .pruning import Pruner
from .writing import Writer

T = TypeVar("T")
_JOINING_SECONDS = 60  # After an error, how long the other ranks may take to begin a save that this one has begun.
_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class _Memory:
    """What a ``Checkpoint`` knows of its folder from one ``run()`` to the next."""

    def __init__(self, also: dict[str, Any], ignore: tuple[str, ...]) -> None:
        self.named, self.keeper, self.best = (also, ignore), Keeper(also, ignore), Best()
        self.latest: str | None = None  # the checkpoint that the pipeline's state comes from, or went to
        self.serial = 0
        self.experiment: experiment.Traits = {}
        self.switches: dict[str, bool] = {}
        self.forms: forms.Forms = {}
        self.schedules: dict[str, Any] = {}
        self.seed: int | None = None
        self.epoch = self.step = 0  # at the latest save
        self.seconds = 0.0
        self.mark: Any = None


@role(same_on_ranks=("folder", "every", "minutes", "best", "mode", "resume"), only_observes=True)
class Checkpoint(Op):
    """Saves the run, so that starting the same script again gives the numbers of a run that never stopped.

    It saves after every epoch, at the end and at a stop. SIGTERM, SIGUSR1 and Ctrl-C save at the next batch
    boundary and then end the process. Training waits only for a copy in memory.

    Whatever the run has changed is saved, plain attributes included. A warning names what cannot be.

    Args:
        folder: The run's folder. Each checkpoint is a folder in it.
        every: Also save every this many optimizer steps.
        minutes: Also save when this much time has passed since the last save.
        keep: How many of the newest checkpoints to keep.
        best: A name such as ``"valid/loss"``. The checkpoint with its best value is kept as well.
        mode: ``"min"`` or ``"max"``: which way is better.
        resume: True resumes from the newest checkpoint, and refuses one from another experiment. ``"force"`` resumes
            all the same, with whatever fits. False starts a new run, and moves old checkpoints into a subfolder.
        also: More to save, by name: any object, container, tensor, array or random generator, of any size.
        ignore: Names, as a warning gives them, of state that does not matter. It is neither saved nor warned of.

    >>> first = (train | ts.Epoch(2) | ts.Checkpoint("runs/a")).run(verbose=False)
    >>> longer = (train | ts.Epoch(5) | ts.Checkpoint("runs/a")).run(verbose=False)
    >>> longer.resumed_from.endswith("step-8"), len(longer.history["loss"])
    (True, 5)
    """

    goes_last = True
    placement = "copied"
    needs_records = True
    run_only = ("_writer", "_stager", "_lock", "_cleanup")
    _writer: Writer | None = None
    _stager: snapshot.Stager
    _lock: Lock | None = None
    _cleanup: ExitStack | None = None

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
        also: Mapping[str, Any] | None = None,
        ignore: Iterable[str] = (),
    ) -> None:
        super().__init__()
        mode = check_choice("mode", mode, ("min", "max"))
        resume = check_choice("resume", resume, (True, False, "force"))
        self.folder = store.check_folder("Checkpoint", folder)
        self.every = None if every is None else check_count("every", every)
        self.minutes = None if minutes is None else check_positive("minutes", minutes)
        self.keep = check_count("keep", keep)
        self.best = None if best is None else watch.check_name("best", best)
        self.mode, self.resume = mode, resume
        self._memory = _Memory(check_also("also", also), check_ignore("ignore", as_list(ignore)))

    @override
    def after_copy(self) -> None:
        self._memory = _Memory(*self._memory.named)

    def extra_repr(self) -> str:
        options = {"every": self.every, "minutes": self.minutes, "best": self.best}
        return ", ".join([repr(str(self.folder)), *(f"{name}={value!r}" for name, value in options.items() if value)])

    def forward(self, record: Mapping[str, Any]) -> None:
        """Let the record pass. The save follows once it has passed the whole pipe."""

    def between_batches(self) -> None:
        """Save if it is time, and raise if a write has failed."""
        writer, history = self._writer, running.run.state.history
        if writer is not None and (writer.error is not None or writer.warnings or writer.losses):
            self._wait(writer)
        self.save_if_due()
        if self.best is not None and self.best not in history.columns and self.context.epoch:
            watch.require_possible(self, self.best, history.others)

    def save_if_due(self) -> None:
        """:meta private:"""
        if self._writer is not None and self._is_due():
            self._save(self._writer)

    def wait_for_other_ranks(self, seconds: float) -> bool:
        """:meta private:"""
        return self._writer is None or self._writer.joined.wait(seconds)

    def before_teardowns(self) -> None:
        """:meta private:"""
        if self._writer is not None and running.run.at_rest and self._mark()[0] != (self._memory.mark or [None])[0]:
            self._memory.keeper.take_early()

    def _wait(self, writer: Writer) -> None:
        writer.wait()
        self._warn_of(writer.losses)
        writer.losses = []

    def _warn_of(self, losses: list[Loss]) -> None:
        if self.context.rank == 0 and (words := self._memory.keeper.words_on(losses)):
            warn(words)

    def _is_due(self) -> bool:
        """All ranks know all that this goes by, so they decide alike without asking each other."""
        memory, context = self._memory, self.context
        if self.best is not None:
            memory.best.look(self.best, self.mode)
        return (
            memory.best.is_new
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
        if self.best is not None:
            watch.begin(self.best)
        if running.run.dry:
            experiment.describe(inventory)  # It checks the pieces' resume_settings.
        else:
            running.run.signals.hold(*_SIGNALS)
            try:
                with ExitStack() as cleanup:
                    self._begin(rehearsal.director.to_write(self.folder.absolute()), memory.keeper.begin(cleanup))
                    self._cleanup = cleanup.pop_all()
            except BaseException:
                if self._lock is not None:
                    self._lock.release()
                raise

    def _begin(self, path: Path, inventory: Inventory) -> None:
        run, context, memory = running.run, self.context, self._memory
        if memory.latest is None:
            memory.experiment, memory.switches = experiment.describe(inventory), snapshot.switches(inventory)
            memory.forms, memory.seed = forms.describe(inventory), run.state.chosen_seed
            memory.schedules = {name: schedules.describe(held) for name, held in schedules.find(inventory).items()}
            memory.best.begin(_positions(inventory))
        self._on_first_rank(lambda: self._take_folder(path))
        saved = self._resume(path, inventory)
        self._on_first_rank(lambda: folder.name_run(path, context.run_id, is_saved=bool(memory.latest)))
        self._writer = Writer(path, self._lock, Pruner(path, self.keep, context.run_id), run.ranks, saved)
        self._stager, run.saver = snapshot.Stager(), self
        memory.epoch, memory.step, memory.seconds = context.epoch, context.step, 0.0
        progress, weights = self._mark()
        # What the user has done to the weights between two runs is nothing to save.
        memory.mark = memory.mark and (memory.mark[0], weights)
        if saved or not run.state.has_begun:
            memory.mark = progress, weights

    def teardown(self) -> None:
        """Save what is not yet saved, unless an error left it half made, and give the folder back."""
        run, writer = running.run, self._writer
        try:
            if writer is not None and run.at_rest and not isinstance(run.error, KeyboardInterrupt):
                self._save_the_end(writer)
            if run.error is not None and not self.wait_for_other_ranks(_JOINING_SECONDS):
                run.ranks.abandon_saving()
            if writer is not None:
                self._wait(writer)
        except CheckpointError:
            self._memory.mark = None
            raise
        finally:
            if self._lock is not None:
                self._lock.release(after=writer.done if writer else None)
            if self._cleanup is not None:
                self._cleanup.close()
        if self.best is not None:
            watch.require_seen(self, self.best)

    def _save_the_end(self, writer: Writer) -> None:
        """This asks over the connections for saving, which an error in another piece's teardown leaves open."""
        writer.done.wait()
        failure = writer.error
        if self.best is not None:
            self._memory.best.look(self.best, self.mode)
        if any(running.run.ranks.in_background().gather(failure is not None or self._mark() != self._memory.mark)):
            if failure is not None:
                writer.error = None
                writer.warnings.append(f"A checkpoint could not be written to {self.folder} ({failure}). Trying again.")
            self._save(writer)

    def _take_folder(self, path: Path) -> None:
        if store.is_checkpoint(path):
            in_run = store.serial_of(path) > 0
            newest = f"To resume from the newest checkpoint, give it {self.folder.parent}. " * in_run
            raise CheckpointError(
                f"{self.folder} is one checkpoint, and Checkpoint needs the folder of a run. {newest}To resume from "
                f"this one, copy it into a new folder under a name like {store.checkpoint_name(1, 0)}, and use that."
            )
        path.mkdir(parents=True, exist_ok=True)
        self._lock = Lock(path)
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
        memory, state = self._memory, running.run.state
        # After an error, the ranks may not all have begun the same save.
        known = store.checkpoints(path), memory.latest, memory.serial
        paths, memory.latest, memory.serial = running.run.ranks.first(known)
        if paths and not self.resume and memory.latest is None:
            self._on_first_rank(lambda: folder.set_aside(path, paths, "earlier-run"))
            paths = []
        memory.serial = max(memory.serial, *map(store.serial_of, paths), 0)
        if not paths:
            if self.resume and not state.has_begun:
                state.run_id = running.run.ranks.first(folder.unsaved_run(path)) or state.run_id
            return None
        once = any(inspection.reads_once(position.cursor.data) for position in _positions(inventory).values())
        if (
            memory.latest
            and store.serial_of(memory.latest) >= store.serial_of(paths[0])
            and (once or not state.failed_mid_batch)
        ):
            return None
        saved, damaged = store.choose(path, running.run.ranks)
        assert saved is not None
        self._load(saved, inventory)
        if damaged:
            self._on_first_rank(lambda: folder.set_aside(path, damaged, "damaged"))
        memory.latest = paths[0].name
        return saved

    def _load(self, saved: store.Saved, inventory: Inventory) -> None:
        memory, ranks, manifest = self._memory, running.run.ranks, saved.manifest
        resume, held = restoring.Resume(inventory, saved, memory.keeper), schedules.find(inventory)
        changes: dict[tuple[str, str], str] = {}
        # The manifest describes rank 0, and another rank's own data may well have another length.
        if not memory.latest and ranks.rank == 0:
            now = memory.experiment, ranks.size, inventory.distant, resume.fitting_weights()
            began = manifest.get(Manifest.SCHEDULES, {})
            changes = schedules.differences(began, memory.schedules, held, resume.state[State.OBJECTS])
            changes |= experiment.differences(manifest, *now)
            for name in resume.with_new_losses():
                changes = {key: x for key, x in changes.items() if key[0] != name or Setting.TENSORS not in key[1]}
                warn(f"The run in {self.folder} has not trained its loss function's parameters. From here on it does.")
        changes = ranks.first(changes)
        self._allow(saved, changes, [line for share in ranks.gather(resume.misfits(changes)) for line in share])
        resume.apply(changes, held)
        forms.note_loaded(memory.forms, resume.forms)
        if not memory.latest:
            self._compare_seeds(saved)
            memory.best.note_data(saved, _positions(inventory), changes, memory.serial + 1)
        if not changes and manifest[Manifest.RANKS] == ranks.size:
            distant = {name: traits for name, traits in memory.experiment.items() if name in inventory.distant}
            memory.experiment = distant | manifest[Manifest.EXPERIMENT]
            memory.schedules |= manifest.get(Manifest.SCHEDULES, {})
        memory.best.resume(saved, self.best, self.mode)

    def _compare_seeds(self, saved: store.Saved) -> None:
        memory, state = self._memory, running.run.state
        # An early checkpoint has no seed but the run's, which a Trainer may have drawn.
        has_drawn = any(slot_of(place.piece).seeds for place in running.run.places)
        now, memory.seed = memory.seed, saved.manifest.get(Manifest.SEED, None if has_drawn else state.seed)
        if None not in (now, memory.seed) and now not in (memory.seed, state.seed) and self.context.rank == 0:
            warn(
                f"The run in {self.folder} began with the seed {memory.seed}, and this script has {now}. The resume "
                "goes on with the saved run's weights and random numbers. For a new run, use another folder."
            )

    def _allow(self, saved: store.Saved, changes: dict[tuple[str, str], str], misfits: list[str]) -> None:
        context, ranks = self.context, saved.manifest[Manifest.RANKS]
        if running.run.state.has_begun and context.run_id != saved.manifest[Manifest.RUN_ID]:
            raise CheckpointError(
                f"This pipeline has already trained, and {self.folder} holds another run. Give it another folder, or "
                "build the pipe anew to go on from that run."
            )
        differences = experiment.in_words([*changes.values(), *misfits])
        if misfits and not changes and self.resume != "force":
            raise CheckpointError(
                f"The saved state in {saved.path} does not fit the live objects, so nothing was loaded:{differences}\n"
                "If the run has pruned, parametrized, grown or made these, have the script build the same structure "
                "before run(); ts.Report.load(folder) tells how far the run has come. Or go on with whatever fits, "
                'with Checkpoint(..., resume="force"); or start anew, with resume=False.'
            )
        if changes and self.resume != "force":
            raise CheckpointError(
                f"{self.folder} holds another experiment:{differences}\nUse another folder. Or go on "
                'from it with the new settings, with Checkpoint(..., resume="force"); or start anew, with resume=False.'
            )
        if differences and context.rank == 0:
            warn(f"Going on from {saved.path} with whatever fits, although:{differences}")
        if ranks != context.world_size and context.rank == 0:
            warn(
                f"{saved.path} was written by {ranks} rank{'s' * (ranks > 1)}, and there are now {context.world_size}. "
                "Weights, optimizers and the place in the data are kept, but the run is no longer exact: an unfinished "
                "accumulation window is dropped, and the metrics of this pass cover only the rest of it."
            )

    def _mark(self) -> tuple[Any, int]:
        """Of the progress and of the weights, something that differs whenever there is something new to save."""
        context = self.context
        assert context.root is not None
        # A finished run may still get other weights: the best ones, from EarlyStop.
        tensors = Inventory(context.root).tensors().values() if context.finished else ()
        versions = sum(map(torch_private.version, tensors))
        # A pass that has only begun is worth a first checkpoint, and no other.
        passes = [(loop, loop.progress.epochs.total) for loop in running.run.loops]
        loops = [(loop.batches_begun, counts.completed) for loop, counts in passes], any(x.started for _, x in passes)
        return (context.epoch, context.step, context.records, running.run.state.ended, loops), versions

    def _save(self, writer: Writer) -> None:
        context, memory = self.context, self._memory
        self._wait(writer)  # Its copy is used again, so there is never more than one.
        taken = snapshot.take(memory.keeper, self._stager, memory.switches, memory.forms, writer.journal)
        taken.manifest |= {
            **memory.best.manifest(self.best, self.mode),
            **({Manifest.SCHEDULES: memory.schedules} if memory.schedules else {}),
            Manifest.SEED: memory.seed,
            Manifest.EXPERIMENT: {
                name: traits for name, traits in memory.experiment.items() if name not in taken.left_out
            },
        }
        memory.serial += 1
        memory.latest, memory.best.is_new = store.checkpoint_name(memory.serial, context.step), False
        memory.epoch, memory.step, memory.seconds = context.epoch, context.step, context.elapsed
        memory.mark = self._mark()
        writer.start(memory.latest, taken)
        self._warn_of(taken.losses)


def also_and_ignore(checkpoint: Checkpoint) -> tuple[dict[str, Any], tuple[str, ...]]:
    return checkpoint._memory.named


def _positions(inventory: Inventory) -> dict[str, Position]:
    return {name: position_of(piece) for name, piece in inventory.pieces.items() if isinstance(piece, Iteration)}

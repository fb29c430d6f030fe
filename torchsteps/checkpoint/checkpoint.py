"""The op that saves a run and resumes it."""

import signal
from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from pathlib import Path
from typing import Any, Literal

from typing_extensions import override

from ..changes.keeper import check_also, check_ignore
from ..changes.tracker import Loss
from ..engine.context.context import running
from ..engine.pieces.inventory import Inventory
from ..engine.pieces.piece import Op
from ..engine.pieces.slot import role, slot_of
from ..ops import direction, watch
from ..ops.kept_weights import Weights
from ..storage import store
from ..support import torch_private
from ..support.errors import (
    CheckpointError,
    PipeError,
    as_list,
    check_choice,
    check_count,
    check_flag,
    check_positive,
    warn,
)
from ..support.keys import Manifest
from . import announcing, experiment, other_weights, staging
from .best import weights_in
from .disk import folder, starts
from .disk.run_folder import RunFolder
from .disk.writing import Writer
from .memory import Given, Memory
from .resume.branching import check_start
from .resume.resuming import Resumer, positions
from .resume.seeking import Seeker

_JOINING_SECONDS = 60  # After an error, how long the other ranks may take to begin a save that this one has begun.
_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]


@role(
    same_on_ranks=("folder", "every", "minutes", "best", "mode", "resume", "keep_every", "each_epoch", "start_from"),
    only_observes=True,
)
class Checkpoint(Op):
    """Saves the run, so that starting the same script again gives the numbers of a run that never stopped.

    It saves after every epoch, at the end and at a stop. SIGTERM, SIGUSR1 and Ctrl-C save at the next batch
    boundary and then end the process. Training waits only for a copy in memory.

    Whatever the run has changed is saved, plain attributes included. A warning names what cannot be.

    Args:
        folder: The run's folder, or a URL such as ``"s3://bucket/run"``. Each checkpoint is a folder in it.
        every: Also save every this many optimizer steps.
        minutes: Also save when this much time has passed since the last save.
        keep: How many of the newest checkpoints to keep.
        best: A name such as ``"valid/loss"``. The checkpoint with its best value is kept as well.
        mode: ``"min"`` or ``"max"``: which way is better. By default it is found as for ``EarlyStop``.
        resume: True resumes from the newest checkpoint, and refuses one from another experiment. ``"force"`` resumes
            all the same, with whatever fits. False starts a new run, and moves old checkpoints into a subfolder.
        also: More to save, by name: any object, container, tensor, array or random generator, of any size.
        ignore: Names, as a warning gives them, of state that does not matter. It is neither saved nor warned of.
        keep_every: Also save every this many optimizer steps, and never delete those checkpoints.
        each_epoch: Whether to save after every epoch.
        frozen: With False, weights that the run never changes are left out. Only their checksums are kept, and
            loading into a model with other such weights is refused.
        start_from: Another run, or one of its checkpoints. While ``folder`` has no checkpoint, this run branches from
            there, with the script's settings.
        on_save: A function ``(path, is_best)`` to call on rank 0 once a checkpoint is written. Training waits for it,
            so the model is as it was saved. With ``is_best`` it has the weights that gave the value.
        config: Your own settings, to record with each start: a dict, a dataclass, or those of argparse or Hydra.

    >>> first = (train | ts.Epoch(2) | ts.Checkpoint("runs/a")).run(verbose=False)
    >>> longer = (train | ts.Epoch(5) | ts.Checkpoint("runs/a")).run(verbose=False)
    >>> longer.resumed_from.endswith("step-8"), len(longer.history["loss"])
    (True, 5)
    """

    goes_last = True
    placement = "copied"
    needs_records = True
    run_only = ("_writer", "_stager", "_resumer", "_cleanup", "_hooks")
    _writer: Writer | None = None
    _stager: staging.Stager
    _resumer: Resumer
    _cleanup: ExitStack | None = None
    _hooks: ExitStack

    def __init__(
        self,
        folder: store.PathLike,
        *,
        every: int | None = None,
        minutes: float | None = None,
        keep: int = 2,
        best: str | None = None,
        mode: str | None = None,
        resume: bool | Literal["force"] = True,
        also: Mapping[str, Any] | None = None,
        ignore: Iterable[str] = (),
        keep_every: int | None = None,
        each_epoch: bool = True,
        frozen: bool = True,
        start_from: store.PathLike | None = None,
        on_save: Callable[[Path, bool], Any] | None = None,
        config: Any = None,
    ) -> None:
        super().__init__()
        mode = watch.check_mode(mode)
        resume = check_choice("resume", resume, (True, False, "force"))
        self.folder = store.check_place("Checkpoint", folder)
        self.every = None if every is None else check_count("every", every)
        self.minutes = None if minutes is None else check_positive("minutes", minutes)
        self.keep = check_count("keep", keep)
        self.best = None if best is None else watch.check_name("best", best)
        self.mode, self.resume = mode, resume
        self.keep_every = None if keep_every is None else check_count("keep_every", keep_every)
        self.each_epoch, self.frozen = check_flag("each_epoch", each_epoch), check_flag("frozen", frozen)
        self.start_from = None if start_from is None else check_start(start_from, self.folder)
        named = check_also("also", also), check_ignore("ignore", as_list(ignore))
        self._memory = Memory(Given(*named, announcing.check(on_save), starts.check_config(config)), self.frozen)

    @override
    def after_copy(self) -> None:
        self._memory = Memory(self._memory.given, self.frozen)

    def extra_repr(self) -> str:
        options = {"every": self.every, "minutes": self.minutes, "best": self.best}
        return ", ".join([repr(str(self.folder)), *(f"{name}={value!r}" for name, value in options.items() if value)])

    def forward(self, record: Mapping[str, Any]) -> None:
        """Let the record pass. The save follows once it has passed the whole pipe."""

    def stated_mode(self) -> direction.Stated:
        """:meta private:"""
        return direction.Stated(self.best, self.mode)

    @override
    def before_batches(self) -> None:
        self._hooks.close()
        if self.best is not None and self._writer is not None:
            self._memory.best.before_batches(self.best, self.mode, self._hooks)

    def between_batches(self) -> None:
        """Save if it is time, and raise if a write has failed."""
        writer, history = self._writer, running.run.state.history
        if writer is not None and (writer.error is not None or writer.warnings or writer.losses):
            self._wait(writer)
        self.save_if_due()
        # A stage that is making its first pass may yet give the value.
        if self.best is not None and self.best not in history.columns and self.context.epoch and not self.context.stage:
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
        run, writer = running.run, self._writer
        if writer is None or not run.at_rest:
            return
        if run.stops.agreed and run.stops.agreed.signal and not isinstance(run.error, KeyboardInterrupt):
            self._save_the_end(writer)  # A kill may follow soon, and a teardown may take long.
            writer.done.wait()
        elif self._mark()[0] != (self._memory.mark or [None])[0]:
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
            or (self.each_epoch and context.epoch != memory.epoch)
            or (memory.due_at is not None and context.step >= memory.due_at)
            or (context.step != memory.step and (self._has_passed(self.every) or self._has_passed(self.keep_every)))
            or (self.minutes is not None and context.elapsed - memory.seconds >= 60 * self.minutes)
        )

    def _has_passed(self, steps: int | None) -> bool:
        """Whether a multiple of that number has, since the latest save."""
        return steps is not None and running.run.state.step // steps != self._memory.step // steps

    def setup(self) -> None:
        """Take the folder, and resume from its newest checkpoint if it has one."""
        run, context, memory = running.run, self.context, self._memory
        if any(isinstance(place.piece, Checkpoint) and place.piece is not self for place in run.places):
            raise PipeError("A run can go on from one folder only. Use one Checkpoint, with every= and best=.")
        inventory = Inventory(run.root)
        staging.require_saveable(inventory)
        for name, position in positions(inventory).items() if context.rank == 0 and memory.latest is None else ():
            position.cursor.warn_if_inexact(position.loop.stage or name)
        if self.best is not None:
            watch.begin(self.best)
            if self.mode is None:
                direction.mode_of("Checkpoint", self.best, {})  # If it must refuse, then before any training.
        self._hooks = ExitStack()
        if run.dry:
            experiment.describe(inventory)  # It checks the pieces' resume_settings.
            return
        with ExitStack() as cleanup:
            place = RunFolder(self.folder)
            cleanup.callback(lambda: place.release(after=self._writer.done if self._writer else None))
            self._resumer = Resumer(self, memory, place, cleanup)
            if seeker := next((place.piece for place in run.places if isinstance(place.piece, Seeker)), None):
                seeker.load(self._resumer)
            else:
                run.signals.hold(*_SIGNALS)
                self._begin(place)
            self._cleanup = cleanup.pop_all()

    def make_seeker(self, step: int) -> Seeker:
        """:meta private:"""
        return Seeker(step)

    def _begin(self, place: RunFolder) -> None:
        run, memory = running.run, self._memory
        place.take()
        saved = self._resumer.resume()
        run.stops.reopen_if_extended()

        def write_down() -> None:
            folder.name_run(place.path, run.state.run_id, is_saved=bool(memory.latest))
            if not run.stops.finished:
                starts.record(place.path, memory.given.config)

        place.on_first_rank(write_down)
        self._stager, run.saver, memory.seconds = staging.Stager(), self, 0.0
        self._go_on_from(saved)
        if run.guard is not None and memory.due_at is None and not (saved and Manifest.TURN in saved.manifest):
            memory.due_at = 1  # By then lazy layers and most attributes are there.
        if saved is not None:
            with self._showing(weights_in(saved)):
                announcing.catch_up(memory.given.on_save, place, saved)

    def _showing(self, weights: Weights) -> AbstractContextManager[None]:
        """Inside, ``on_save`` finds these weights in the modules."""
        return other_weights.in_place(weights) if weights and self._memory.given.on_save else nullcontext()

    def _go_on_from(self, saved: store.Saved | None) -> None:
        state, memory = running.run.state, self._memory
        self._writer = self._resumer.place.writer(self.keep, saved)
        memory.epoch, memory.step = state.epoch, state.step
        progress, weights = self._mark()
        # What the user has done to the weights between two runs is nothing to save.
        memory.mark = memory.mark and (memory.mark[0], weights)
        if saved or not state.has_begun:
            memory.mark = progress, weights

    def left_out(self) -> Container[int]:
        """:meta private:"""
        frozen = self._memory.frozen
        return () if frozen is None else frozen.unchanged(self._memory.keeper.tracker.inventory())

    def _turns(self) -> dict[str, int | None]:
        """For each checkpoint, from the newest, its turn if the run can go back to it."""
        if self._writer is not None:
            self._wait(self._writer)
        turns = dict.fromkeys(store.names_in(path := self._resumer.place.path))
        for name in turns if self.context.rank == 0 else ():
            with suppress(store.Damaged):
                manifest = store.Saved.open(path / name).manifest
                if manifest[Manifest.FINITE] and manifest[Manifest.RUN_ID] == self.context.run_id:
                    turns[name] = manifest.get(Manifest.TURN)
        return running.run.ranks.first(turns)

    def turns_saved(self) -> list[int]:
        """:meta private:"""
        return [turn for turn in self._turns().values() if turn is not None]

    def go_back(self, turn: int) -> None:
        """:meta private:"""
        run, place, turns = running.run, self._resumer.place, self._turns()
        name, resumed_from = next(name for name, own in turns.items() if own == turn), run.state.resumed_from
        place.refresh()
        try:
            (saved := store.Saved.open(place.path / name)).verify(run.ranks)
        except store.Damaged as fault:
            raise CheckpointError(
                f"The run has diverged, and {name} in {self.folder} is damaged: {fault}. Delete it, and run again."
            ) from None
        # In this order a kill leaves a run that diverges again, and then does the same.
        if later := list(turns)[: list(turns).index(name)]:
            place.set_aside(later, "diverged")
        self._resumer.go_back(saved)
        self._go_on_from(saved)
        run.state.resumed_from, self._memory.due_at = resumed_from, 0

    def teardown(self) -> None:
        """Save what is not yet saved, unless an error left it half made, and give the folder back."""
        run, writer = running.run, self._writer
        self._hooks.close()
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
            if self._cleanup is not None:
                self._cleanup.close()
        if self.best is not None:
            watch.require_seen(self, self.best)
            if self.context.finished:
                direction.doubt_assumed_mode(self.best)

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
        taken = staging.take(memory, self._stager, writer.journal)
        run, is_best = running.run, memory.best.is_new
        begins_a_branch = memory.parent is not None and memory.latest is None and self.keep_every is not None
        unknown_to_format_1 = {
            Manifest.MILESTONE: self._has_passed(self.keep_every) or begins_a_branch,
            Manifest.ADDED_STAGES: slot_of(run.root).late,
        }
        taken.needs_format_2 |= any(unknown_to_format_1.values())
        optional = {**unknown_to_format_1, Manifest.SCHEDULES: memory.schedules, Manifest.PARENT: memory.parent}
        taken.manifest |= {
            **memory.best.manifest(self.best),
            **{key: value for key, value in optional.items() if value},
            **({} if run.guard is None else {Manifest.TURN: run.turn}),
            Manifest.SEED: memory.seed,
            Manifest.EXPERIMENT: {
                name: traits for name, traits in memory.experiment.items() if name not in taken.left_out
            },
        }
        if (parts := memory.best.state(taken.shards)) and context.rank == 0:
            taken.state |= parts
            taken.manifest[Manifest.OTHER_WEIGHTS] = list(parts)
        best_weights, memory.best.weights = memory.best.weights, {}
        memory.serial += 1
        memory.latest, memory.best.is_new = store.checkpoint_name(memory.serial, context.step), False
        memory.epoch, memory.step, memory.seconds = context.epoch, context.step, context.elapsed
        memory.mark, memory.due_at = self._mark(), None
        announced = announcing.around(memory.given.on_save, self._resumer.place, memory.latest, is_best, writer)
        with ExitStack() as until_announced, announced:
            writer.start(memory.latest, taken)
            until_announced.enter_context(self._showing(best_weights))
        self._warn_of(taken.losses)


def also_and_ignore(checkpoint: Checkpoint) -> tuple[dict[str, Any], tuple[str, ...]]:
    return checkpoint._memory.given[:2]

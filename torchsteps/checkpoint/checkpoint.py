"""The op that saves a run and resumes it."""

import signal
from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from pathlib import Path
from typing import Any, Literal

from typing_extensions import override

from ..engine.context.context import running
from ..engine.pieces.inventory import Inventory
from ..engine.pieces.piece import Op
from ..engine.pieces.slot import role
from ..engine.protocols import Saver, Seekable, StatedMode, WatchesValue
from ..ops import direction, watch
from ..ops.kept_weights import Weights
from ..ranks import failures
from ..ranks.group import Ranks
from ..storage import file_names, opening, store
from ..support import torch_private
from ..support.argument_checks import as_list, check_choice, check_count, check_flag, check_positive
from ..support.errors import CheckpointError, PipeError, warn
from . import on_save_calls, other_weights
from .attributes.also_and_ignore import check_also, check_ignore
from .attributes.save_changes import Unsaved
from .between_runs import Given, Memory
from .disk import starts
from .disk.run_folder import RunFolder
from .disk.writing import CheckpointWriter
from .host_buffers import HostBuffers
from .resume.branching import check_start
from .resume.resuming import Resumer
from .resume.seeking import Seeker
from .stage_names import stages_in
from .staging import Staging
from .traits import experiment
from .unsaveable import UnsaveableEntries

_JOINING_SECONDS = 60  # After an error, how long the other ranks may take to begin a save that this one has begun.
_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]


@role(
    same_on_ranks=("folder", "every", "minutes", "best", "mode", "resume", "keep_every", "each_epoch", "start_from"),
    only_observes=True,
)
class Checkpoint(Op, Saver, Seekable, WatchesValue):
    """Saves the run, so that starting the same script again gives the numbers of a run that never stopped.

    It saves after every epoch, at the end and at a stop. SIGTERM, SIGUSR1 and Ctrl-C save at the next batch
    boundary and then end the process. The files are written in the background.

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
        on_save: A function ``(path, is_best)`` to call once a checkpoint is written: on rank 0, or on all ranks if the
            model is spread over them. Training waits for it, so the model is as it was saved. With ``is_best`` it has
            the weights that gave the value.
        config: Your own settings, to record with each start: a dict, a dataclass, or those of argparse or Hydra.

    >>> first = (train | ts.Epoch(2) | ts.Checkpoint("runs/a")).run(verbose=False)
    >>> longer = (train | ts.Epoch(5) | ts.Checkpoint("runs/a")).run(verbose=False)
    >>> longer.resumed_from.endswith("step-8"), len(longer.history["loss"])
    (True, 5)
    """

    goes_last = True
    placement = "copied"
    needs_records = True
    run_only = ("_writer", "_host_buffers", "_resumer", "_cleanup", "_hooks")
    _writer: CheckpointWriter | None = None
    _host_buffers: HostBuffers
    _resumer: Resumer
    _cleanup: ExitStack | None = None
    _hooks: ExitStack

    def __init__(
        self,
        folder: opening.PathLike,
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
        start_from: opening.PathLike | None = None,
        on_save: Callable[[Path, bool], Any] | None = None,
        config: Any = None,
    ) -> None:
        super().__init__()
        self.mode = watch.check_mode(mode)
        self.resume = check_choice("resume", resume, (True, False, "force"))
        self.folder = opening.check_place("Checkpoint", folder)
        self.every = None if every is None else check_count("every", every)
        self.minutes = None if minutes is None else check_positive("minutes", minutes)
        self.keep = check_count("keep", keep)
        self.best = None if best is None else watch.check_name("best", best)
        self.keep_every = None if keep_every is None else check_count("keep_every", keep_every)
        self.each_epoch = check_flag("each_epoch", each_epoch)
        self.frozen = check_flag("frozen", frozen)
        self.start_from = None if start_from is None else check_start(start_from, self.folder)
        given = Given(
            also=check_also("also", also),
            ignore=check_ignore("ignore", as_list(ignore)),
            on_save=on_save_calls.check(on_save),
            config=starts.check_config(config),
        )
        self._memory = Memory(given, self.frozen)

    @override
    def after_copy(self) -> None:
        self._memory = Memory(self._memory.given, self.frozen)

    def extra_repr(self) -> str:
        options = {"every": self.every, "minutes": self.minutes, "best": self.best}
        return ", ".join([repr(str(self.folder)), *(f"{name}={value!r}" for name, value in options.items() if value)])

    def forward(self, record: Mapping[str, Any]) -> None:
        """Let the record pass. The save follows once it has passed the whole pipe."""

    def stated_mode(self) -> StatedMode:
        """:meta private:"""
        return StatedMode(self.best, self.mode)

    @override
    def before_batches(self) -> None:
        self._hooks.close()
        if self.best is not None and self._writer is not None:
            self._memory.best.before_batches(self.best, self.mode, self._hooks)

    def between_batches(self) -> None:
        """Save if it is time, and raise if a write has failed."""
        writer, history = self._writer, running.run.state.history
        if writer is not None:
            if writer.error is not None or writer.warnings or writer.losses:
                self._wait(writer)
            self._memory.keeper.between_batches()
            if self._is_due():
                self._save(writer, running.run.mesh.world)
        # A stage that is making its first pass may yet give the value.
        if self.best is not None and self.best not in history.columns and self.context.epoch and not self.context.stage:
            watch.require_possible(self, self.best, history.others)

    def save_if_due(self) -> None:
        """:meta private:"""
        if self._writer is not None and self._is_due():
            self._save(self._writer, ranks=None)  # The other ranks may be waiting for this one somewhere else.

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
            writer.wait_until_done()
        elif _progress() != self._memory.progress:
            self._memory.keeper.take_early()

    def _wait(self, writer: CheckpointWriter) -> None:
        writer.wait()
        self._warn_of(writer.losses)
        writer.losses = []

    def _warn_of(self, losses: list[Unsaved]) -> None:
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
        run = running.run
        self._check_pipe()
        self._hooks = ExitStack()
        if run.mode.is_check:  # These two raise what a run would raise.
            inventory = Inventory(run.root)
            experiment.describe(inventory)
            UnsaveableEntries(inventory)
            return
        with ExitStack() as cleanup:
            place = RunFolder(self.folder)
            cleanup.callback(lambda: place.release(after=self._writer.done if self._writer else None))
            self._resumer = Resumer(self, self._memory, place, cleanup)
            if seeker := next((place.piece for place in run.places if isinstance(place.piece, Seeker)), None):
                seeker.load(self._resumer)
            else:
                run.signals.hold(*_SIGNALS)
                self._begin(place)
            self._cleanup = cleanup.pop_all()

    def _check_pipe(self) -> None:
        run = running.run
        if any(isinstance(place.piece, Checkpoint) and place.piece is not self for place in run.places):
            raise PipeError("A run can go on from one folder only. Use one Checkpoint, with every= and best=.")
        if self._memory.latest is None:
            stages = stages_in(Inventory(run.root))  # On all ranks, so that all raise for what cannot be saved.
            if run.mesh.is_leader:
                for stage in stages:
                    type(stage.piece).warn_if_inexact(stage.piece, stage.name)
        if self.best is not None:
            watch.begin(self.best)
            if self.mode is None:
                direction.mode_of("Checkpoint", self.best, {})  # If it must refuse, then before any training.

    def make_seeker(self, step: int) -> Seeker:
        """:meta private:"""
        return Seeker(step)

    def _begin(self, place: RunFolder) -> None:
        run, memory = running.run, self._memory
        place.take()
        saved = self._resumer.resume()
        run.stops.reopen_if_extended()
        place.record_start(memory.given.config, is_saved=bool(memory.latest))
        run.saver = self
        self._host_buffers = HostBuffers()
        memory.seconds = 0.0
        self._continue_from(saved)
        if run.may_go_back and memory.due_at is None and (saved is None or saved.manifest.turn is None):
            memory.due_at = 1  # By then lazy layers and most attributes are there.
        if saved is not None:
            with self._showing(self._resumer.take_best_weights()):
                on_save_calls.catch_up(memory.given.on_save, place, saved)

    def _showing(self, weights: Weights) -> AbstractContextManager[None]:
        """Inside, ``on_save`` finds these weights in the modules."""
        return other_weights.in_place(weights) if weights and self._memory.given.on_save else nullcontext()

    def _continue_from(self, saved: store.Saved | None) -> None:
        state, memory = running.run.state, self._memory
        self._writer = self._resumer.place.writer(self.keep, saved)
        memory.epoch = state.epoch
        memory.step = state.step
        memory.weight_versions = _weight_versions()  # What the user has done between two runs is nothing to save.
        if saved or not state.has_begun:
            memory.progress = _progress()

    def left_out(self) -> Container[int]:
        """:meta private:"""
        frozen = self._memory.frozen
        return () if frozen is None else frozen.unchanged(self._memory.keeper.inventory())

    def _turns(self) -> dict[str, int | None]:
        """For each checkpoint, from the newest, its turn if the run can go back to it."""
        if self._writer is not None:
            self._wait(self._writer)
        ranks = running.run.mesh.world
        return ranks.first(_turns_in(self._resumer.place.store) if ranks.rank == 0 else {})

    def turns_saved(self) -> list[int]:
        """:meta private:"""
        return [turn for turn in self._turns().values() if turn is not None]

    def go_back(self, turn: int) -> None:
        """:meta private:"""
        run, place = running.run, self._resumer.place
        names, turns = zip(*self._turns().items(), strict=True)
        index = turns.index(turn)
        place.refresh()
        try:
            saved = place.store.open(names[index])
            saved.verify(run.mesh.world)
        except store.Damaged as fault:
            raise CheckpointError(
                f"The run has diverged, and {names[index]} in {self.folder} is damaged: {fault}. Delete it, and run "
                "again."
            ) from None
        if index:  # In this order a kill leaves a run that diverges again, and then does the same.
            place.set_aside(list(names[:index]), "diverged")
        resumed_from = run.state.resumed_from
        self._resumer.go_back(saved)
        self._continue_from(saved)
        run.state.resumed_from = resumed_from
        self._memory.due_at = 0

    def teardown(self) -> None:
        """Save what is not yet saved, unless an error left it half made, and give the folder back."""
        run, writer = running.run, self._writer
        self._hooks.close()
        try:
            if writer is not None and run.at_rest and not isinstance(run.error, KeyboardInterrupt):
                self._save_the_end(writer)
            if run.error is not None and not self.wait_for_other_ranks(_JOINING_SECONDS):
                failures.abandon_saving(run.mesh.world)
            is_second_ctrl_c = isinstance(run.error, KeyboardInterrupt) and run.stops.signal is not None
            if writer is not None and not is_second_ctrl_c:
                self._wait(writer)
        except CheckpointError:
            self._memory.progress = None
            raise
        finally:
            if self._cleanup is not None:
                self._cleanup.close()
        if self.best is not None:
            watch.require_seen(self, self.best)
            if self.context.finished:
                direction.doubt_assumed_mode(self.best)

    def _save_the_end(self, writer: CheckpointWriter) -> None:
        """This asks over the connections for saving, which an error in another piece's teardown leaves open."""
        writer.wait_until_done()
        failure = writer.error
        if self.best is not None:
            self._memory.best.look(self.best, self.mode)
        has_news = _progress() != self._memory.progress or _weight_versions() != self._memory.weight_versions
        ranks = running.run.mesh.world.in_background()
        if any(ranks.gather(failure is not None or has_news)):
            if failure is not None:
                writer.error = None
                writer.warnings.append(f"A checkpoint could not be written to {self.folder} ({failure}). Trying again.")
            self._save(writer, ranks)

    def _save(self, writer: CheckpointWriter, ranks: Ranks | None) -> None:
        """``ranks`` are all ranks, or None if this one must not wait for the others."""
        memory, may_wait = self._memory, ranks is not None
        self._wait(writer)  # Its copy is used again, so there is never more than one.
        staged = Staging(memory, self._host_buffers, ranks).take(writer.journal)
        begins_a_branch = memory.parent is not None and memory.latest is None and self.keep_every is not None
        staged.manifest.milestone = self._has_passed(self.keep_every) or begins_a_branch
        memory.best.write_into(staged.manifest, self.best)
        best_weights = memory.best.weights
        name = self._note_saved()
        place = self._resumer.place
        announced = on_save_calls.around(memory.given.on_save, place, name, staged.manifest.is_best, writer, may_wait)
        with ExitStack() as until_announced, announced:
            writer.start(name, staged)
            until_announced.enter_context(self._showing(best_weights))
        self._warn_of(staged.losses)

    def _note_saved(self) -> str:
        """Returns the name of the new checkpoint."""
        context, memory = self.context, self._memory
        memory.serial += 1
        memory.latest = file_names.checkpoint_name(memory.serial, context.step)
        memory.epoch = context.epoch
        memory.step = context.step
        memory.seconds = context.elapsed
        memory.progress = _progress()
        memory.weight_versions = _weight_versions()
        memory.due_at = None
        memory.best.is_new = False
        memory.best.weights = {}
        return memory.latest


def _progress() -> Any:
    """Something that differs whenever the run has moved on."""
    run, context = running.run, running.context
    passes = [(loop.batches_begun, loop.progress.epochs.total.completed) for loop in run.loops]
    # A pass that has only begun is worth a first checkpoint, and no other.
    has_begun = any(loop.progress.epochs.total.started for loop in run.loops)
    return context.epoch, context.step, context.records, run.state.ended, passes, has_begun


def _weight_versions() -> int:
    """A finished run may still get other weights: the best ones, from ``EarlyStop``."""
    if not running.context.finished:
        return 0
    return sum(map(torch_private.version, Inventory(running.run.root).tensors().values()))


def _turns_in(folder: store.Store) -> dict[str, int | None]:
    names = folder.names()
    own = {}
    for name in names:
        with suppress(store.Damaged):
            manifest = folder.open(name).manifest
            if manifest.run_id == running.run.state.run_id:
                own[name] = manifest
    # If none is finite, that says nothing: the first batch may fill a buffer with NaN.
    usable = {name: manifest for name, manifest in own.items() if manifest.finite} or own
    return {name: usable[name].turn if name in usable else None for name in names}


def also_and_ignore(checkpoint: Checkpoint) -> tuple[dict[str, Any], tuple[str, ...]]:
    given = checkpoint._memory.given
    return given.also, given.ignore

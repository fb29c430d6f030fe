"""A row of pieces."""

from collections.abc import Iterator
from typing import Any, TypeVar, overload

from ...results.report import Report
from ...results.run_state import RunState
from ...results.values import NOTHING, Named, to_number
from ...support import run_mode
from ...support.argument_checks import as_builtin, check_count, check_flag
from ...support.errors import PipeError, did_you_mean
from .. import pipe_type
from ..context.place import Scope
from ..display.bar import Display
from ..dry_runs.check import dry_run
from ..dry_runs.file_redirects import files_shadowed
from ..pieces import tree
from ..pieces.copying import copy_for_pipe
from ..pieces.piece import Driver, Piece, Pipeable
from ..pieces.slot import PieceKind, kind_of, role_of, slot_of
from ..pieces.tree import all_pieces
from ..protocols import Seekable, StreamsPass
from ..running.runner import Runner
from ..running.wiring import Wiring
from ..wire import Wire
from .branches import to_pieces
from .composite import Composite
from .grammar import kind_of_row, require_runnable

P = TypeVar("P", bound=Piece)


class Pipeline(Composite):
    """What ``a | b`` returns: pieces in a row.

    ``run["valid"]`` reaches a branch, ``run[0]`` a piece by its position, and ``run[ts.EarlyStop]`` the first
    piece of a class. ``state_dict()`` holds the whole state of the run, the place in the data included.

    >>> run = {"train": train, "valid": valid} | ts.Epoch(2)
    >>> run["valid"]
    Check(CrossEntropyLoss) | Iteration(Linear, DataLoader)
    >>> run[ts.Epoch].epochs
    2
    """

    def __init__(self, *parts: Pipeable) -> None:
        super().__init__()
        pieces = [piece for part in parts for piece in to_pieces(part)]
        if not pieces:
            raise PipeError("A pipe needs at least one piece: ts.pipe(a, b, ...).")
        slot_of(self).kind = kind_of_row(pieces)
        after_epoch = False
        for piece in pieces:
            key = name = role_of(piece).saved_as
            count = 1
            while hasattr(self, key):
                count += 1
                key = f"{name}_{count}"
            self.add_module(key.replace(".", "_"), copy_for_pipe(piece, after_epoch))
            after_epoch = after_epoch or role_of(piece).makes is PieceKind.RUN

    def run(
        self,
        epochs: int | None = None,
        verbose: bool = True,
        *,
        profile: bool = False,
        alone: bool = False,
        steps: int | None = None,
        mesh: Any = None,
    ) -> Report:
        """Run the pipe, or resume it where it stopped.

        Args:
            epochs: The number of epochs in all, in place of ``Epoch``'s. A larger one extends a finished run.
            verbose: Whether to show a bar and a line for each epoch.
            profile: Whether to time each piece, for ``report.profile``.
            alone: Under a launcher, run in this process only, without the other ranks.
            steps: Like ``epochs``, for a run that ends after a number of optimizer steps.
            mesh: A ``DeviceMesh``, for parallelism that the model does not show. Its dimension ``"dp"`` shares out
                the batches, and the ranks along ``"tp"`` or ``"pp"`` work on one. Later runs of these modules keep it.
        """
        require_runnable(kind_of(self), self._pieces())
        runner = Runner(
            self,
            epochs=epochs,
            steps=steps,
            observer=Display() if check_flag("verbose", verbose) else None,
            profile=check_flag("profile", profile),
            alone=check_flag("alone", alone),
            mesh=mesh,
        )
        runner.execute()
        return runner.context.report()

    def check(self, verbose: bool = True, *, alone: bool = False, mesh: Any = None) -> Report:
        """Find in seconds what would fail after the first epoch, and return the report of that dry run.

        Two batches go through every stage and op, ``Every`` is always due, and the epoch ends. Errors are raised as
        in a run. Warnings name trainable parameters that are in no optimizer or get no gradient, and stages that
        were left out because their data can be read only once.

        Checkpoints and writers write nothing; what your own pieces write goes to a scratch folder. Weights,
        optimizers, random generators, data and the attributes of your pieces are put back from copies in host memory,
        so the run that follows is bit-identical.

        Args:
            verbose: Whether to print one line with the result.
            alone: Under a launcher, check in this process only, without the other ranks.
            mesh: As in :meth:`run`.

        >>> run = {"train": train, "valid": ts.Every(10, valid)} | ts.Epoch(100)
        >>> list(run.check().last)
        check passed (batches: train 2, valid 2); nothing was trained or written
        ['train/loss', 'valid/loss']
        >>> try:  # doctest: +ELLIPSIS
        ...     (run | ts.EarlyStop("val/loss", patience=3)).check()
        ... except ts.PipeError as error:
        ...     print(error)
        EarlyStop watches 'val/loss', which no record has held. Did you mean 'valid/loss'? ...
        """
        require_runnable(kind_of(self), self._pieces())
        if slot_of(self).runner is not None:
            raise PipeError("This pipeline is running. Check it before run(), or after.")
        return dry_run(self, check_flag("verbose", verbose), check_flag("alone", alone), mesh)

    def seek(self, step: int, *, alone: bool = False, mesh: Any = None) -> Any:
        """Put the model as the saved run had it after ``step`` optimizer steps, and return the next training batch.

        It loads the nearest earlier checkpoint, trains on from there, and holds each loss against the saved one. It
        writes nothing, and what your own pieces write goes to a scratch folder, so the run may be live. At the run's
        last step there is no batch, and it returns None. A later ``run()`` resumes from the newest checkpoint.

        Args:
            step: The batch that gave ``report.state_loss_map[n]`` comes after step ``n - 1``.
            alone: Under a launcher, seek in this process only, without the other ranks.
            mesh: As in :meth:`run`.

        >>> run = train | ts.Epoch(3) | ts.Checkpoint("runs/seek", keep_every=4)
        >>> report = run.run(verbose=False)
        >>> inputs, labels = run.seek(6)
        >>> criterion(model(inputs), labels).item() == report.state_loss_map[7]
        True
        """
        require_runnable(kind_of(self), self._pieces())
        saver = next((piece for piece in all_pieces(self) if isinstance(piece, Seekable)), None)
        if saver is None:
            raise PipeError("seek needs the checkpoints of a run. Add the run's | ts.Checkpoint(folder) to the pipe.")
        seeker: Any = type(saver).make_seeker(saver, check_count("step", step, least=0))
        with files_shadowed():
            Runner(self, observer=seeker, alone=check_flag("alone", alone), mesh=mesh, mode=run_mode.SEEK).execute()
        return seeker.batch

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the pieces. An iteration makes one pass and returns what it emits; a whole run, its report."""
        if slot_of(self).call is not None or kind_of(self) in (PieceKind.STEP, PieceKind.OP):
            return super().forward(*args, **kwargs)
        require_runnable(kind_of(self), self._pieces())
        runner = Runner(self, by_hand=True)
        value = runner.execute()
        if kind_of(self) is PieceKind.RUN:
            return runner.context.report()
        return {name: to_number(item) for name, item in value.items()} if isinstance(value, Named) else value

    def __iter__(self) -> Iterator[Any]:
        """Make one pass, and yield what leaves the pipe batch by batch."""
        require_runnable(kind_of(self), self._pieces())
        last = next((piece for piece in reversed(self._pieces()) if isinstance(piece, Driver)), None)
        if not isinstance(last, StreamsPass):
            raise PipeError(
                "Only a pipe whose last driver is an Iteration can be iterated over. Call run(), or iterate over "
                'one stage, as in `for output in run["valid"]`.'
            )
        values = Runner(self, by_hand=True).stream(lambda: type(last).stream_pass(last))
        return (value for value in values if value is not NOTHING)

    def _pieces(self) -> list[Piece]:
        return tree.parts(self)

    def as_operand(self) -> list[Piece]:
        return self._pieces() if type(self) is Pipeline else [self]

    @overload
    def __getitem__(self, key: type[P]) -> P: ...
    @overload
    def __getitem__(self, key: str | int) -> Any: ...
    def __getitem__(self, key: Any) -> Any:
        if isinstance(key := as_builtin(key), int):
            return self._pieces()[key]
        if isinstance(key, type):
            for piece in all_pieces(self):
                if isinstance(piece, key):
                    return piece
            raise KeyError(f"This pipe has no {key.__name__}.")
        branches = dict(_branches(self))
        if key not in branches:
            raise KeyError(f"This pipe has no branch {key!r}. {did_you_mean(key, reversed(branches))}")
        return branches[key]

    def __contains__(self, key: object) -> bool:
        try:
            self[key]  # type: ignore[call-overload]
        except KeyError:
            return False
        return True

    def get_extra_state(self) -> Any:
        """The clock, the history and the random generators of this pipeline's run."""
        slot = slot_of(self)
        if slot.runner is not None:
            slot.runner.note_random()
        return slot.run_state.state_dict() if slot.run_state else None

    def set_extra_state(self, state: Any) -> None:
        slot = slot_of(self)
        if state is not None:
            if slot.run_state is None:
                slot.run_state = RunState()
            slot.run_state.load_state_dict(state)
        elif slot.run_state is not None:
            slot.run_state = RunState()

    def wire_into(self, wiring: Wiring, scope: Scope) -> Wire:
        wiring.place(self, scope)
        inner = wiring.wire_row(self._pieces(), scope)
        return wiring.composite(self, scope, inner, inner.call if kind_of(self) is PieceKind.OP else None)


pipe_type.define(Pipeline)


def _branches(piece: Piece, prefix: str = "") -> Iterator[tuple[str, Piece]]:
    """All branches by their full names. Of two with one name, the one further left comes last."""
    for name, branch in tree.branches(piece).items():
        yield from _branches(branch, f"{prefix}{name}/")
        yield prefix + name, branch
    if role_of(piece).arranges and not slot_of(piece).branches:
        for child in reversed(tree.parts(piece)):
            yield from _branches(child, prefix)


def pipe(*parts: Pipeable) -> Pipeline:
    """``a | b | ...``, also where Python would not hand us the ``|``: between two functions, or two dicts.

    >>> ts.pipe(abs, str)(-3)
    '3'
    """
    return Pipeline(*parts)

"""A row of pieces."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar, TypeVar, overload

from ..base.errors import PipeError, offer
from ..base.tensors import to_python
from ..core.engine.runner import Run
from ..core.engine.wiring import Scope, Wire, Wiring
from ..core.piece.copying import Composite, all_pieces, placed
from ..core.piece.piece import Driver, Kind, Piece, Pipeable
from ..core.results.report import Report
from ..core.results.state import RunState
from ..core.results.values import NOTHING, Named
from ..dry_run.check import dry_run
from .adapters import to_pieces
from .branches import Branches
from .grammar import kind_of, require_runnable
from .text import layout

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

    # Set by the package, as the core does not import the pieces that draw.
    _display: ClassVar[Callable[[], Piece]]
    _transient = ("_call", "_run")
    _run: Run | None = None

    def __init__(self, *parts: Pipeable) -> None:
        super().__init__()
        self._given = ()
        self._state: RunState | None = None
        pieces = [piece for part in parts for piece in to_pieces(part)]
        if not pieces:
            raise PipeError("A pipe needs at least one piece: ts.pipe(a, b, ...).")
        self._kind = kind_of(pieces)
        after_epoch = False
        for piece in pieces:
            key = name = type(piece).__name__
            count = 1
            while key in self._modules:
                count += 1
                key = f"{name}_{count}"
            self._modules[key] = placed(piece, everything=after_epoch)
            after_epoch = after_epoch or (isinstance(piece, Driver) and piece._makes is Kind.RUN)

    def run(
        self, epochs: int | None = None, verbose: bool = True, *, profile: bool = False, alone: bool = False
    ) -> Report:
        """Run the pipe, or go on where it stopped.

        Args:
            epochs: The number of epochs in all, in place of ``Epoch``'s. A larger one extends a finished run.
            verbose: Whether to show a bar and a line for each epoch.
            profile: Whether to time each piece, for ``report.profile``.
            alone: Under a launcher, run in this process only, without the other ranks.
        """
        require_runnable(self._kind, self._pieces())
        run = Run(self, epochs=epochs, display=Pipeline._display() if verbose else None, profile=profile, alone=alone)
        run.execute()
        return run.context.report()

    def check(self, verbose: bool = True, *, alone: bool = False) -> Report:
        """Find in seconds what would fail after the first epoch, and return the report of that dry run.

        Two batches go through every stage and op, ``Every`` is always due, and the epoch ends. Errors are raised as
        in a run. Warnings name trainable parameters that are in no optimizer or get no gradient, and stages that
        were left out because their data can be read only once.

        Checkpoints and writers write nothing; a piece of your own can ask ``self.context.dry``. Weights, optimizers,
        random generators, data and the attributes of your pieces are put back from copies in host memory, so the
        run that follows is bit-identical.

        Args:
            verbose: Whether to print one line with the result.
            alone: Under a launcher, check in this process only, without the other ranks.

        >>> run = {"train": train, "valid": ts.Every(10, valid)} | ts.Epoch(100)
        >>> list(run.check().last)
        check passed (batches: train 2, valid 2); nothing was trained or written
        ['train/loss', 'valid/loss']
        >>> (run | ts.EarlyStop("val/loss", patience=3)).check()  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        torchsteps.PipeError: EarlyStop watches 'val/loss', which no record has held. Did you mean 'valid/loss'? ...
        """
        require_runnable(self._kind, self._pieces())
        if self._run is not None:
            raise PipeError("This pipeline is running. Check it before run(), or after.")
        return dry_run(self, verbose, alone)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the pieces. An iteration makes one pass and returns what it emits; a whole run, its report."""
        if self._call is not None or self._kind in (Kind.STEP, Kind.OP):
            return super().forward(*args, **kwargs)
        require_runnable(self._kind, self._pieces())
        run = Run(self, by_hand=True)
        value = run.execute()
        if self._kind is Kind.RUN:
            return run.context.report()
        return {name: to_python(item) for name, item in value.items()} if isinstance(value, Named) else value

    def __iter__(self) -> Iterator[Any]:
        """Make one pass, and yield what leaves the pipe batch by batch."""
        require_runnable(self._kind, self._pieces())
        last = next((piece for piece in reversed(self._pieces()) if isinstance(piece, Driver)), None)
        if not hasattr(last, "_stream"):
            raise PipeError(
                "Only a pipe whose last driver is an Iteration can be iterated over. Call run(), or iterate over "
                'one stage, as in `for output in run["valid"]`.'
            )
        return (value for value in Run(self, by_hand=True).stream(last) if value is not NOTHING)

    def _pieces(self) -> list[Piece]:
        return list(self._modules.values())  # type: ignore[arg-type]

    @overload
    def __getitem__(self, key: type[P]) -> P: ...
    @overload
    def __getitem__(self, key: str | int) -> Any: ...
    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, int):
            return self._pieces()[key]
        if isinstance(key, type):
            for piece in all_pieces(self):
                if isinstance(piece, key):
                    return piece
            raise KeyError(f"This pipe has no {key.__name__}.")
        branches = dict(_branches(self))
        if key not in branches:
            raise KeyError(f"This pipe has no branch {key!r}. {offer(key, reversed(branches))}")
        return branches[key]

    def __contains__(self, key: object) -> bool:
        try:
            self[key]  # type: ignore[call-overload]
        except KeyError:
            return False
        return True

    def __repr__(self) -> str:
        return layout(self)

    def _renew(self) -> None:
        self._state = None

    def get_extra_state(self) -> Any:
        """The clock, the history and the random generators of this pipeline's run."""
        if self._run is not None:
            self._run.note_random()
        return self._state.state_dict() if self._state else None

    def set_extra_state(self, state: Any) -> None:
        """Take up what :meth:`get_extra_state` returned."""
        if state is None:
            self._state = self._state and RunState()
        else:
            self._state = self._state or RunState()
            self._state.load_state_dict(state)

    def _wire(self, wiring: Wiring, scope: Scope) -> Wire:
        wiring.place(self, scope)
        inner = wiring.stretch(self._pieces(), scope)
        return wiring.composite(self, scope, inner, inner.call if self._kind is Kind.OP else None)


def _branches(piece: Piece, prefix: str = "") -> Iterator[tuple[str, Piece]]:
    """All branches by their full names. Of two with one name, the one further left comes last."""
    if isinstance(piece, Branches):
        for name, branch in piece._items().items():
            yield from _branches(branch, f"{prefix}{name}/")
            yield prefix + name, branch
    elif isinstance(piece, Composite):
        for child in reversed(list(piece.children())):
            yield from _branches(child, prefix)  # type: ignore[arg-type]


def pipe(*parts: Pipeable) -> Pipeline:
    """``a | b | ...``, also where Python would not hand us the ``|``: between two functions, or two dicts.

    >>> ts.pipe(abs, str)(-3)
    '3'
    """
    return Pipeline(*parts)

"""The loop over epochs."""

from typing import Any

from ..engine.context.context import running
from ..engine.context.place import Level, Scope
from ..engine.pieces.piece import Driver, Piece
from ..engine.pieces.slot import PieceKind, body_of, role
from ..engine.running.epochs import check_length, run_epochs
from ..engine.running.wiring import WiresAround, Wiring
from ..engine.wire import Wire
from ..support.errors import PipeError

_NOT_GIVEN: Any = ...


@role(only_observes=True, takes=PieceKind.STAGE, makes=PieceKind.RUN, same_on_ranks=("epochs", "steps"))
class Epoch(Driver, WiresAround):
    """Runs its stages in order, ``epochs`` times, and emits a record after each epoch.

    Args:
        epochs: How many. With None the run continues until something stops it.
        steps: In place of ``epochs``: end after this many optimizer steps, in mid-pass if need be. The stages that do
            not train then run once more, and a last record comes.

    >>> report = ({"train": train, "valid": valid} | ts.Epoch(2)).run(verbose=False)
    >>> {name: len(values) for name, values in report.history.items()}
    {'train/loss': 2, 'valid/loss': 2}
    >>> ({"train": train, "valid": valid} | ts.Epoch(steps=6)).run(verbose=False).steps["valid/loss"]
    [4, 6]
    """

    def __init__(self, epochs: int | None = _NOT_GIVEN, *, steps: int | None = None) -> None:
        super().__init__()
        if epochs is _NOT_GIVEN and steps is None:
            raise PipeError("Epoch needs a length: Epoch(10), Epoch(steps=1000), or Epoch(None) for no end.")
        self.epochs, self.steps = check_length(None if epochs is _NOT_GIVEN else epochs, steps)

    def forward(self) -> None:
        """Make the epochs that are left."""
        run_epochs(running.run, Wire(self, self.body, nested=body_of(self).nested))

    def extra_repr(self) -> str:
        return str(self.epochs) if self.steps is None else f"steps={self.steps}"

    def wire_around(self, wiring: Wiring, scope: Scope, left: list[Piece], right: list[Piece]) -> Wire:
        wiring.set_body(self, wiring.wire_row(left, scope))
        wiring.place(self, scope)
        if right:
            wiring.record_ops = wiring.wire_ops(right, scope.but(level=Level.RECORD))
        return wiring.direct(self, scope)

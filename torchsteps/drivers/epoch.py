"""The loop over epochs."""

from ..base.errors import check_count
from ..core.context.context import running
from ..core.context.place import Level, Scope
from ..core.engine.chains import Wire
from ..core.engine.epochs import run_epochs
from ..core.engine.wiring import Wiring
from ..core.piece.piece import Driver, Piece
from ..core.piece.slot import Kind, role, slot_of


@role(only_observes=True, takes=Kind.STAGE, makes=Kind.RUN, same_on_ranks=("epochs",))
class Epoch(Driver):
    """Runs its stages in order, ``epochs`` times, and emits a record after each epoch.

    Args:
        epochs: How many. With None the run continues until something stops it.

    >>> report = ({"train": train, "valid": valid} | ts.Epoch(2)).run(verbose=False)
    >>> {name: len(values) for name, values in report.history.items()}
    {'train/loss': 2, 'valid/loss': 2}
    """

    def __init__(self, epochs: int | None) -> None:
        super().__init__()
        self.epochs = None if epochs is None else check_count("epochs", epochs)

    def forward(self) -> None:
        """Make the epochs that are left."""
        run_epochs(running.run, Wire(self, self.body, nested=slot_of(self).body.nested))

    def extra_repr(self) -> str:
        return str(self.epochs)

    def wire_around(self, wiring: Wiring, scope: Scope, left: list[Piece], right: list[Piece]) -> Wire:
        wiring.set_body(self, wiring.wire_row(left, scope))
        wiring.place(self, scope)
        if right:
            wiring.record_ops = wiring.wire_ops(right, scope.but(level=Level.RECORD))
        return wiring.direct(self, scope)

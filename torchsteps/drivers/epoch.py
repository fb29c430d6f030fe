"""The loop over epochs."""

from ..base.errors import check_count
from ..core.engine.runner import run_epochs
from ..core.engine.wiring import Level, Scope, Wire, Wiring
from ..core.piece.piece import Driver, Kind, Piece


class Epoch(Driver):
    """Runs its stages in order, ``epochs`` times, and emits a record after each epoch.

    Args:
        epochs: How many. With None the run goes on until something stops it.

    >>> report = ({"train": train, "valid": valid} | ts.Epoch(2)).run(verbose=False)
    >>> {name: len(values) for name, values in report.history.items()}
    {'train/loss': 2, 'valid/loss': 2}
    """

    _takes, _makes = Kind.STAGE, Kind.RUN

    def __init__(self, epochs: int | None) -> None:
        super().__init__()
        self.epochs = None if epochs is None else check_count("epochs", epochs)

    def forward(self) -> None:
        """Make the epochs that are left."""
        run_epochs(self.context, Wire(self, self.body, aside=self._body.aside if self._body else None))

    def extra_repr(self) -> str:
        return str(self.epochs)

    def _wire_between(self, wiring: Wiring, scope: Scope, left: list[Piece], right: list[Piece]) -> Wire:
        assert wiring.context is not None
        wiring.attach(self, "_body", wiring.stretch(left, scope))
        wiring.place(self, scope)
        if right:
            wiring.context._record_ops = wiring.ops(right, scope.but(level=Level.RECORD))
        return wiring.direct(self, scope)

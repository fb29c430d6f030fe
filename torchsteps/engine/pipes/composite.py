"""The base of the pieces that only arrange others."""

from typing import Any

from ...progress import LoopProgress
from ...support.errors import PipeError
from ..context.place import Level, Scope
from ..pieces import tree
from ..pieces.piece import Piece
from ..pieces.slot import PieceKind, role, role_of, slot_of
from ..running.wiring import WiresItself, Wiring
from .diagram import diagram
from .pipe_text import layout


@role(arranges=True)
class Composite(Piece, WiresItself):
    """Its ``forward`` calls what ``wire_into`` has worked out."""

    placement = "copied"

    def __init__(self) -> None:
        super().__init__()
        slot_of(self).given = ()  # It holds copies of its arguments.

    def as_operand(self) -> list[Piece]:
        """The pieces that it adds to a longer pipe."""
        return [self]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        slot = slot_of(self)
        if slot.call is None:
            if slot.kind not in (PieceKind.STEP, PieceKind.OP):
                raise PipeError(
                    f"This is {slot.kind.value}, which cannot be called. Complete the pipe, and call run()."
                )
            self.wire_into(Wiring(None), Scope(Level.BY_HAND))
            assert slot.call is not None
        return slot.call(*args, **kwargs)

    @property
    def progress(self) -> LoopProgress:
        """The counts of the iteration here; of the first, if there are several."""
        for piece in tree.arranged(self):
            if role_of(piece).makes is PieceKind.STAGE:
                return piece.progress  # type: ignore[return-value]
        raise AttributeError("progress")

    def __repr__(self) -> str:
        return layout(self)

    def _repr_html_(self) -> str:
        return diagram(self)

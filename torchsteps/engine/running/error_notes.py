"""Telling where in a run an error happened."""

import traceback
from types import FrameType
from typing import Any

from ..context.active_run import ActiveRun
from ..pieces.slot import is_piece, label_of, role_of
from ..wire import Wire

_MARK = "torchsteps: raised in "


def add_note(error: BaseException, run: ActiveRun, batch: int | None = None, otherwise: str = "the pipe") -> None:
    """Note the stage, epoch, batch and piece on the error, unless an inner loop has. ``otherwise`` is for no piece."""
    if not isinstance(error, Exception) or any(note.startswith(_MARK) for note in getattr(error, "__notes__", ())):
        return
    where = [f"stage {run.loop.stage!r}"] if run.loop.stage else []
    where.append(f"epoch {run.state.epoch + 1}")
    if batch is not None:
        where.append(f"batch {batch}")
    error.add_note(f"{_MARK}{_culprit(error, otherwise)}, at {', '.join(where)} (counted from 1).")


def _culprit(error: BaseException, name: str) -> str:
    """The innermost piece in the traceback. Looking now saves keeping track in every batch."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").startswith("torchsteps.data."):
            return "the data"
        if (piece := piece_in(frame)) is not None:
            name = label_of(piece)
    return name


def piece_in(frame: FrameType) -> Any:
    """The piece that this frame belongs to or is calling, unless it only arranges others."""
    wire = frame.f_locals.get("wire") if frame.f_globals.get("__name__", "").startswith("torchsteps.") else None
    piece: Any = wire.piece if isinstance(wire, Wire) else frame.f_locals.get("self")
    return piece if is_piece(piece) and not role_of(piece).arranges else None

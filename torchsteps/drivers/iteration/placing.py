"""What goes to a stage's device besides its modules and steps."""

import torch
from torch import nn

from ...engine.context.active_run import ActiveRun
from ...engine.pieces.slot import is_piece
from ...results.run_state import Loop
from ...state import packages
from ...support.errors import PipeError
from ...support.tensors import is_sharded


def move_users_pieces(loop: Loop, run: ActiveRun) -> None:
    """The parameters, buffers and layers of the user's ops and drivers in this stage, which meet its batches."""
    for piece in (place.piece for place in run.places if place.scope.loop is loop):
        if packages.is_given(type(piece).__module__) or any(is_piece(part) for part in piece.children()):
            continue
        tensors = [*piece.parameters(), *piece.buffers()]
        if tensors and all(tensor.is_cpu and not is_sharded(tensor) for tensor in tensors):
            nn.Module.to(piece, loop.device)


def require_collectives(device: torch.device, run: ActiveRun) -> None:
    if not run.mesh.world.device_has_collectives:
        raise PipeError(
            f"The ranks cannot exchange tensors that are on {device.type!r}, as torch has no collectives for it. "
            "Leave the model on the CPU, or start one process."
        )

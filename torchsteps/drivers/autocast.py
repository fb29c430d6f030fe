"""Mixed precision."""

from collections.abc import Sequence
from typing import Any

import torch
from typing_extensions import override

from ..engine.context.place import Scope
from ..engine.pieces.piece import Driver, Piece
from ..engine.pieces.slot import PieceKind, label_of, role
from ..engine.pieces.updater import Updater
from ..engine.running.wiring import WiresAround, Wiring
from ..engine.wire import Wire
from ..support.argument_checks import check_choice, check_count, check_options
from ..support.errors import PipeError, refusing


@role(takes=PieceKind.STEP)
class AroundStep(Driver):
    """A driver that changes how the step runs, and so must be placed between it and its optimizer."""

    @override
    def check_left(self, pieces: Sequence[Piece]) -> None:
        if updater := next((piece for piece in pieces if isinstance(piece, Updater)), None):
            name = label_of(self)
            raise PipeError(
                f"{name} follows {label_of(updater)}, so it would cover the backward pass and the update too. "
                f"Put it before: step | {name}(...) | {label_of(updater)}(...), in each branch if there are several."
            )


@role(takes_idle_turns=True, same_on_ranks=("dtype",))
class Autocast(AroundStep, WiresAround):
    """Runs the step on its left under ``torch.autocast``.

    With ``torch.float16``, each ``Optimize`` that learns from the step gets a ``GradScaler`` of its own.

    Args:
        dtype: ``torch.bfloat16`` or ``torch.float16``. With ``torch.float32`` it does nothing.
        **scaler: For float16, arguments of ``torch.amp.GradScaler``, such as ``init_scale``.

    >>> stage = Learn(criterion) | ts.Autocast(torch.bfloat16) | ts.Optimize(optimizer) | ts.Iteration(model, loader)
    >>> next(iter(stage))[1].dtype
    torch.bfloat16
    """

    def __init__(self, dtype: torch.dtype = torch.bfloat16, **scaler: Any) -> None:
        super().__init__()
        check_choice("Autocast's dtype", dtype, (torch.bfloat16, torch.float16, torch.float32))
        if scaler and dtype is not torch.float16:
            raise PipeError(f"Only float16 has a gradient scaler, so {dtype} has no use for {', '.join(scaler)}.")
        kind = torch.amp.GradScaler  # type: ignore[attr-defined]
        scaler = check_options(kind, scaler, first=1)
        with refusing("The gradient scaler cannot work", "See the arguments of torch.amp.GradScaler"):
            kind("cpu", **scaler).scale(torch.ones((), device="cpu"))
        if "growth_interval" in scaler:
            check_count("growth_interval", scaler["growth_interval"], least=0)
        self.dtype, self.scaler_options = dtype, scaler

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the step."""
        if self.dtype is torch.float32:
            return self.body(*args, **kwargs)
        with torch.autocast(self.context.device.type, self.dtype):
            return self.body(*args, **kwargs)

    def wire_around(self, wiring: Wiring, scope: Scope, left: list[Piece], right: list[Piece]) -> Wire:
        start = len(wiring.places)
        wire = wiring.wire_driver(self, scope, left, right)
        if self.dtype is torch.float16:
            for piece in [*(place.piece for place in wiring.places[start:]), *scope.around]:
                if isinstance(piece, Updater):
                    type(piece).use_scaler(piece, self.scaler_options)
        return wire

    def extra_repr(self) -> str:
        return str(self.dtype)

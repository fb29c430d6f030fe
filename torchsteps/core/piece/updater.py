"""What the drivers that change weights have in common."""

from collections.abc import Sequence

from torch import Tensor

from ...base.errors import PipeError
from ...progress import OptimizerProgress
from ..engine.wiring import Place
from ..results.values import join
from .piece import Driver, Kind, Piece


class Updater(Driver):
    """A driver that follows a step and changes weights."""

    _takes = Kind.STEP
    _detaches = True
    _name = ""  # among the updaters of its loop

    def _trained(self) -> list[Tensor]:
        raise NotImplementedError

    def _accept(self, left: Sequence[Piece]) -> None:
        for piece in left:
            if isinstance(piece, Updater):
                raise PipeError(
                    f"{self._label()} follows {piece._label()}, whose output has no gradient any more. For one loss, "
                    "write Optimize([first, second]). For two losses, use a dict of steps, each with its own Optimize."
                )

    def _place(self) -> Place:
        return next(place for place in self.context._places if place.piece is self)

    def _take_name(self) -> None:
        """Be named after the branches or the attribute between this piece and its loop."""
        scope = self._place().scope
        self._name = join(*scope.path)[len(scope.loop.prefix) if scope.loop else 0 :].lstrip("/")

    def _counts(self, number: int = 0, of: int = 1) -> OptimizerProgress:
        name = (self._name or "optimizer") + (f"/{number}" if of > 1 else "")
        optimizers = self.context.progress.optimizers
        if name not in optimizers:
            optimizers[name] = OptimizerProgress()
        return optimizers[name]

"""The base of the drivers that change weights."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from typing_extensions import override

from ...progress import LoopProgress, OptimizerProgress
from ...results.values import join
from ...support.errors import PipeError
from ..context.context import running
from ..context.place import Scope
from .piece import Driver, Piece
from .slot import PieceKind, label_of, role


@role(takes=PieceKind.STEP)
class Updater(Driver):
    """A driver that follows a step and changes weights, as ``Optimize`` and ``Search`` do. Its stage is a training.

    Write ``forward`` and ``trained_parameters``, and call ``self.context.count_step(loss)`` after each update.

    >>> class Shrink(ts.Updater):
    ...     def trained_parameters(self):
    ...         return [model.weight]
    ...     def forward(self, module, batch):
    ...         output = self.body(module, batch)
    ...         model.weight.data *= 0.9
    ...         self.context.count_step(output[0])
    ...         return output
    >>> report = (Check(criterion) | Shrink() | ts.Iteration(model, loader)).run(verbose=False)
    >>> list(report.progress), len(report.state_loss_map)
    (['train'], 4)
    """

    def trained_parameters(self) -> list[Tensor]:
        """The tensors that it changes."""
        raise PipeError(
            f"{label_of(self)} is an Updater with no trained_parameters method. Write one that returns a list of the "
            "tensors that it changes."
        )

    def skip_batch(self) -> None:
        """Called on an updater that a step holds, if this rank's step skips a batch while other ranks may update."""

    def use_scaler(self, options: Mapping[str, Any]) -> None:
        """Called with the arguments for a ``torch.amp.GradScaler`` if the step runs under float16."""

    @override
    def check_left(self, pieces: Sequence[Piece]) -> None:
        for piece in pieces:
            if isinstance(piece, Updater):
                raise PipeError(
                    f"{label_of(self)} follows {label_of(piece)}, whose output has no gradient any more. For one loss, "
                    "write Optimize([first, second]). For two losses, use a dict of steps, each with its own Optimize."
                )


def trained_by(updater: Updater) -> list[Tensor]:
    return list(type(updater).trained_parameters(updater))


def scope_of(updater: Updater) -> Scope:
    return next(place.scope for place in running.run.places if place.piece is updater)


def name_in_loop(scope: Scope) -> str:
    """The branches or the attribute between an updater and its loop."""
    return join(*scope.path)[len(scope.loop.prefix) if scope.loop else 0 :].lstrip("/")


def counts_of(progress: LoopProgress, name: str, number: int = 0, of: int = 1) -> OptimizerProgress:
    key = (name or "optimizer") + (f"/{number}" if of > 1 else "")
    if key not in progress.optimizers:
        progress.optimizers[key] = OptimizerProgress()
    return progress.optimizers[key]

"""What a pass does differently under ``run.check()``."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ...base.errors import warn
from ...base.tensors import map_leaves
from ...core.context.context import Context
from ...core.piece.copying import Composite
from ...dry_run.references import iterator_in
from .participants import Crew

if TYPE_CHECKING:
    from .iteration import Iteration

BATCHES = 2


def copying(move: Callable[[Any], Any] | None) -> Callable[[Any], Any]:
    """``move`` on a copy of the batch, which may be the data itself, and which a step may change in place."""

    def copy(leaf: Any) -> Any:
        return leaf.clone() if isinstance(leaf, Tensor) and not leaf.requires_grad else leaf

    return lambda batch: map_leaves(copy, batch if move is None else move(batch))


def must_leave_out(iteration: "Iteration", crew: Crew, context: Context) -> bool:
    """Whether the pass would read from an iterator, which nothing can put back. If so, say it."""
    data = iteration.data
    found = iterator_in([data], but=Composite)
    source = "its data is" if found is data else "its data draws on"
    if found is None:
        found, source = iterator_in(crew.steps, but=Composite), "its step draws on"
    if not any(context.gather(found is not None)):
        return False
    context._silent[iteration] = context._loop.prefix  # Whoever watches its names must not miss them.
    if found is not None:
        runs_dry = found is data and iteration.batches is None and context.epochs != 1
        warn(
            f"The check leaves out stage {context.stage!r}: {source} a {type(found).__name__}, which can be read only "
            f"once{', and so will be empty in the second epoch' * runs_dry}. To have it checked, hand Iteration a "
            "DataLoader, a list, or a function that makes the data anew."
        )
    return True

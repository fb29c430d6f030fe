"""What a pass does differently under ``run.check()``."""

import io
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from ...engine.context.active_run import ActiveRun
from ...engine.pieces.slot import is_piece, role_of
from ...state import kinds, packages, walk
from ...support.containers import map_leaves
from ...support.errors import warn


def copying(move: Callable[[Any], Any] | None) -> Callable[[Any], Any]:
    """``move`` on a copy of the batch, which may be the data itself, and which a step may change in place."""

    def copy(leaf: Any) -> Any:
        return leaf.clone() if isinstance(leaf, Tensor) and not leaf.requires_grad else leaf

    return lambda batch: map_leaves(copy, batch if move is None else move(batch))


def _is_in_a_tool(found: walk.Found) -> bool:
    """A figure, say, has counters of its own."""
    modules = (type(step.thing).__module__ for step in found.path()[:-1])
    return any(packages.is_library(module) and not packages.is_given(module) for module in modules)


def _iterator_in(roots: list[Any]) -> Any:
    """An iterator that the roots lead to, or None. Nothing can put back what is read from one."""
    found = walk.reachable(roots, but=lambda thing: is_piece(thing) and role_of(thing).arranges)
    iterators = (item.thing for item in found if issubclass(type(item.thing), Iterator) and not _is_in_a_tool(item))
    return next((item for item in iterators if item is roots[0] or _loses_its_place(item)), None)


def _loses_its_place(iterator: Any) -> bool:
    if isinstance(iterator, io.IOBase):  # A file that is merely held is mostly written to, or read by position.
        return False
    has_only_attributes = kinds.kinds_of(iterator)[0] is kinds.ATTRIBUTES and not walk.holds_anything_live(iterator)
    return not has_only_attributes or packages.is_library(type(iterator).__module__)


def must_leave_out(iteration: Any, steps: list[Any], run: ActiveRun) -> bool:
    """Whether the pass would read from an iterator. If so, say it."""
    data = iteration.data
    found = _iterator_in([data])
    source = "its data is" if found is data else "its data draws on"
    if found is None:
        found, source = _iterator_in(steps), "its step draws on"
    if not any(run.mesh.world.gather(found is not None)):
        return False
    run.records.not_yet_run[run.loop] = run.loop.prefix  # Whoever watches its names must not miss them.
    if found is not None:
        fault = f"{source} a {type(found).__name__}, which can be read only once"
        if found is data and iteration.batches is None and run.stops.epochs != 1:
            fault += ", and so will be empty in the second epoch"
        warn(
            f"The check leaves out stage {run.loop.stage!r}: {fault}. To have it checked, hand Iteration a "
            "DataLoader, a list, or a function that makes the data anew."
        )
    return True

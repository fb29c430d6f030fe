"""Noticing that a step or an op talks to the other ranks in a turn in which they cannot answer."""

import dataclasses
import sys
import threading
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ...engine.context.active_run import ActiveRun
from ...engine.pieces.piece import Driver
from ...engine.pieces.slot import label_of
from ...engine.running.error_notes import piece_in
from ...engine.wire import Wire
from ...support.errors import PipeError

_CURE = (
    "Give every rank the same number of batches, all of one size: use drop_last=True, or a DistributedSampler and "
    "Iteration(..., sharded=True) if samples may repeat. If each rank has its own data, cut all to the same length."
)


class CollectiveGuard:
    """Looks at each call of ``torch.distributed`` and ``context.gather`` in a batch, before it can hang.

    Attributes:
        has_seen_one: Whether the user's code has made a call in which all ranks take part, and an idle one would not.
    """

    def __init__(self, run: ActiveRun, idle_ranks: Callable[[], list[int] | None]) -> None:
        """``idle_ranks`` gives those that have no batch in this turn, or None if all are known to have a full one."""
        self._run, self._idle_ranks = run, idle_ranks
        self._thread: int | None = None  # the one that is in a guarded call
        self._is_called_when_idle = self.has_seen_one = False

    def around(self, inner: Wire, is_called_when_idle: bool) -> Wire:
        def call(*args: Any) -> Any:
            self._thread, self._is_called_when_idle = threading.get_ident(), is_called_when_idle
            self._run.before_gather = self.look
            try:
                return inner.call(*args)
            finally:
                self._thread = self._run.before_gather = None

        return dataclasses.replace(inner, call=call)

    def look(self, name: str, arguments: Mapping[str, Any]) -> None:
        if self._thread != threading.get_ident():
            return
        takes_all = _takes_all_ranks(name, arguments.get("group"))
        self.has_seen_one |= takes_all and not self._is_called_when_idle
        idle = self._idle_ranks()
        if idle is None or (piece := _innermost_piece()) is None:
            return
        if idle and not (self._is_called_when_idle or isinstance(piece, Driver) or getattr(piece, "every_turn", False)):
            raise PipeError(f"{label_of(piece)} calls {name}, but rank {idle[0]} has no batch in this turn. {_CURE}")
        if takes_all and name.startswith("all_gather") and (shapes := self._unequal_shapes(arguments)):
            raise PipeError(f"{label_of(piece)} calls {name} on tensors of different shapes: {shapes}. {_CURE}")

    def _unequal_shapes(self, arguments: Mapping[str, Any]) -> list[tuple[int, ...]]:
        """Those of the ranks' tensors, if they differ and the call has made no room for that."""
        tensor = arguments.get("tensor", arguments.get("input_tensor"))
        if not isinstance(tensor, Tensor) or _is_in_place(tensor, arguments.get("output_tensor")):
            return []
        shapes = self._run.mesh.world.gather(tuple(tensor.shape))
        expected = [tuple(part.shape) for part in arguments.get("tensor_list") or ()]
        return shapes if len(set(shapes)) > 1 and shapes != expected else []


def _is_in_place(tensor: Tensor, output: Any) -> bool:
    """Such a call has laid out the parts of all ranks, as FSDP's do."""
    if not isinstance(output, Tensor) or not tensor.numel():
        return False
    return tensor.untyped_storage().data_ptr() == output.untyped_storage().data_ptr()


def _takes_all_ranks(name: str, group: Any) -> bool:
    return (group is None or group is dist.group.WORLD) and "send" not in name and "recv" not in name


def _innermost_piece() -> Any:
    # Reading this frame's own variables would make a cycle, which holds the tensors of all its callers.
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (piece := piece_in(frame)) is None:
        frame = frame.f_back
    return piece if frame else None

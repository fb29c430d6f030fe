"""Keeping the ranks of an iteration in step, whatever data each has."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ...base import randomness, torch_private
from ...base.tensors import is_sharded
from ...core.context.active_run import ActiveRun
from ...core.engine.chains import Wire
from ...core.piece.slot import declared, slot_of
from ...core.piece.updater import Updater
from ...core.results.values import NOTHING
from ..gradient_sync import average_before_step
from .participants import Participants


class Lockstep:
    """All ranks make every turn; one that has no batch makes it idle.

    In each turn the ranks vote on whether any has a batch or wants to stop. The vote is sent before the step and
    read after it, so only a rank with nothing to do waits for it. Where the data is known to go on and every turn
    exchanges gradients, the vote travels with those.
    """

    def __init__(self, run: ActiveRun, participants: Participants) -> None:
        self.run, self.participants = run, participants
        self._votes = torch.zeros(3, dtype=torch.float64, device="cpu")
        self._pending: Any = None
        self._needs_stand_in = False
        self._stand_in: list[Any] = []
        self._votes_ride = False
        self._with_buffers: list[nn.Module] = []
        self._sharded: list[Any] = []

    def prepare(self, body: Wire, cleanup: ExitStack) -> Wire:
        """Give all ranks the same weights. Returns the wire to call in place of ``body``."""
        run, participants = self.run, self.participants
        modules = [*participants.modules(), *participants.steps]
        parts = list(dict.fromkeys(part for module in modules for part in module.modules()))
        self._sharded = [part for part in parts if hasattr(part, "reshard") and hasattr(part, "unshard")]
        self._reshard()
        tensors = [t for part in parts for t in (*part.parameters(recurse=False), *part.buffers(recurse=False))]
        run.ranks.broadcast({id(t): t for t in (*tensors, *participants.tensors())}.values())
        self._with_buffers = [part for part in parts if any(True for _ in part.buffers(recurse=False))]
        for part in parts:
            if isinstance(part, DistributedDataParallel):
                # Optimize exchanges the gradients, so a user's own wrapper only passes calls on.
                cleanup.enter_context(part.no_sync())  # type: ignore[no-untyped-call]
                part.require_forward_param_sync = False
        for optimizer in participants.user_optimizers.values():
            cleanup.enter_context(optimizer.register_step_pre_hook(average_before_step))
        # Where the forward pass itself talks to other ranks, an idle rank has to make it too.
        self._needs_stand_in = bool(
            participants.user_optimizers
            or any(place.owner and not slot_of(place.piece).arranges for place in participants.places)
            or not all(slot_of(driver).takes_idle_turns for driver in participants.drivers)
            or any(map(is_sharded, tensors))
            or any(isinstance(part, nn.SyncBatchNorm) for part in parts)
        )
        self._votes_ride = any(
            declared(place.piece, "syncs_every_turn") and not place.owner and slot_of(place.scope.around[-1]).makes
            for place in participants.places
        )

        def call(module: Any, batch: Any) -> Any:
            if not run.loop.idle:
                output = body.call(module, batch)
            else:
                with randomness.preserved():
                    body.call(module, batch)
                output = NOTHING
            if output is NOTHING:
                self._make_up_for_updates()
            return output

        return Wire(body.piece, call, detached=body.detached)

    def _make_up_for_updates(self) -> None:
        """A step that skips its batch has not called the optimizers that it owns, for which other ranks wait."""
        for place in self.participants.places:
            if place.owner and isinstance(place.piece, Updater):
                declared(place.piece, "skip_batch")()

    def begin_turn(self, batch: Any, end: Any, known: bool) -> Any:
        """Returns the batch to work on, which is ``end`` only once all ranks have run out."""
        run, has_batch = self.run, batch is not end
        if self._needs_stand_in and not self._stand_in:
            self._choose_stand_in(batch, has_batch)
        run.loop.idle = False
        if not (known and self._votes_ride):
            self._votes = torch.tensor([has_batch, *run.stops.vote()], dtype=torch.float64, device="cpu")
            self._pending = run.ranks.start_sum(self._votes)
        if has_batch:
            return batch
        if self._pending is not None:
            self._count_votes()
            if not self._votes[0]:
                return end
        run.loop.idle = True
        return self._stand_in[0] if self._stand_in else NOTHING

    def end_turn(self) -> None:
        self._count_votes()
        if self.run.stops.requested_somewhere:
            self.run.stops.sync()
        self.run.loop.idle = False
        if self._with_buffers and self.run.loop.stepped:
            self._share_buffers()

    def align(self) -> None:
        """Before and after a pass, leave the modules the same on all ranks."""
        self._reshard()
        self._share_buffers()

    def _share_buffers(self) -> None:
        # As DDP does, but between batches, where no graph holds the old values.
        buffers = (
            b
            for part in self._with_buffers
            for name, b in torch_private.buffers(part).items()
            if b is not None and name not in torch_private.unsaved_buffers(part)
        )
        self.run.ranks.broadcast(buffers)

    def _reshard(self) -> None:
        for module in self._sharded:
            module.reshard()

    def _count_votes(self) -> None:
        if self._pending is not None:
            self._pending.wait()
            self._pending = None
            self.run.stops.count_votes(*self._votes.tolist()[1:])

    def _choose_stand_in(self, batch: Any, has_batch: bool) -> None:
        having = self.run.ranks.gather(has_batch)
        if all(having):
            self._stand_in = [batch]
        elif any(having):
            lender = having.index(True)
            self._stand_in = [self.run.ranks.gather(batch if self.run.ranks.rank == lender else None)[lender]]

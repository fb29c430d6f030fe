"""Keeping the ranks of an iteration in step, whatever data each has."""

import functools
import itertools
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parallel import DistributedDataParallel

from ...engine.context.active_run import ActiveRun
from ...engine.context.context import running
from ...engine.context.place import Place
from ...engine.pieces.slot import role_of
from ...engine.pieces.updater import Updater
from ...engine.protocols import CarriesVotes
from ...engine.running.same_pipes import require_same
from ...engine.wire import Wire
from ...integrations import opacus
from ...results.values import NOTHING, join
from ...state.find_modules import members
from ...support import randomness, torch_private, torch_private_ranks
from ...support.argument_checks import as_builtin
from ...support.errors import PipeError
from ...support.modules import is_fully_sharded, layers_of, plain_namer, reshard
from ...support.tensors import checksum
from ..exchange.buckets import settle_static_graph
from ..exchange.own_steps import OwnSteps
from ..exchange.step_weights import StepWeights
from .batch_loading import END, INTERRUPTED
from .collectives import CollectiveGuard
from .context_parallel import checking_context_parallelism
from .model_group import OutputSharing, keep_generators_alike, require_one_batch
from .participants import Participants


class Lockstep:
    """All ranks make every turn; one that has no batch makes it idle.

    In each turn the ranks vote on whether any has a batch or wants to stop. The vote is sent before the step and
    read after it, so only a rank with nothing to do waits for it. Where all are known to have a batch and every turn
    exchanges gradients, the vote travels with those. Where a signal may have kept a rank from loading its batch, all
    wait for the vote, as none may then use its own.
    """

    def __init__(self, run: ActiveRun, participants: Participants, may_batches_differ: bool) -> None:
        self.run, self.participants = run, participants
        self._pending: Callable[[], list[Any]] | None = None
        self._have_batches: list[bool] = []  # by rank; empty if this turn has no vote of its own
        self._is_even = self._is_interrupted = False
        self._guard = CollectiveGuard(run, self._idle_ranks)
        self._needs_stand_in = False
        self._stand_in: list[Any] = []
        self._votes_ride = False
        self._may_batches_differ = may_batches_differ
        self._compares_batch = False  # The next is the first of a pass, in a model group.
        self._parts: list[nn.Module] = []
        self._with_buffers: list[nn.Module] = []
        self._own_steps: OwnSteps | None = None
        self._exchanging = list(filter(opacus.exchanges_gradients, participants.optimizers))

    def prepare(self, body: Wire, ops: Wire | None, cleanup: ExitStack) -> tuple[Wire, Wire | None]:
        """Give the copies of each tensor the same values. Returns the wires to call in place of the given ones."""
        run, participants = self.run, self.participants
        roots = [*participants.own_modules(), *participants.steps]
        self._parts = parts = layers_of(roots)
        self._with_buffers = [part for part in parts if list(part.buffers(recurse=False))]
        reshard(parts)
        tensors = _by_name(roots, participants)
        known = len(run.holders.wrappers)
        run.holders.look_at(parts, tensors, run.loop.stage)
        self._require_same_optimizers(tensors)
        self._make_copies_alike(tensors.values(), cleanup)
        cleanup.enter_context(torch_private_ranks.before_collectives(self._guard.look))
        cleanup.enter_context(checking_context_parallelism())
        self._take_over_gradient_exchange(run.holders.wrappers[known:], cleanup)
        self._needs_stand_in = any(run.mesh.world.gather(self._may_talk_in_step()))
        self._votes_ride = run.mesh.data is run.mesh.world and any(map(_carries_votes, participants.places))
        if run.holders.has_shards or run.mesh.model.size > 1:
            run.loop.share_output = OutputSharing(run.mesh, participants.pipeline_stages())
            cleanup.callback(setattr, run.loop, "share_output", None)
        if run.mesh.data.size > 1 and participants.has_gradients and any(map(is_fully_sharded, parts)):
            body = self._with_step_weights(body)
        step = self._guard.around(self._with_idle_turns(body), self._needs_stand_in)
        return step, ops and self._guard.around(ops, False)

    def _make_copies_alike(self, tensors: Iterable[Tensor], cleanup: ExitStack) -> None:
        run, parts = self.run, self._parts
        in_window = any(loop.is_in_window for loop in run.loops)  # Each rank's buffers are then its own.
        buffers = {id(buffer) for part in parts for buffer in part.buffers(recurse=False)} if in_window else ()
        run.holders.share(tensor for tensor in tensors if id(tensor) not in buffers)
        for number, part in enumerate(parts):
            if _is_lazy(part) and run.mesh.data.size > 1:
                hook = functools.partial(_initialize_alike, number)
                cleanup.enter_context(part.register_forward_pre_hook(hook, prepend=True, with_kwargs=True))

    def _require_same_optimizers(self, tensors: dict[str, Tensor]) -> None:
        settings = [
            f"{key}={value!r} in its {type(optimizer).__name__}"
            for optimizer in self.participants.optimizers
            for group in optimizer.param_groups
            for key, value in as_builtin(dict(group)).items()
            if key not in ("params", "param_names") and _is_numeric(value)
        ]
        cure = "They share their gradients, so give every rank the same settings."
        ranks, holders, trained = self.run.mesh.alike, self.run.holders, self.participants.trained()
        are_trained = {name: id(x) in trained for name, x in tensors.items() if holders.of(x).copies.size > 1}
        all_settings, all_trained = zip(*ranks.gather((settings, are_trained)), strict=True)
        require_same("have different optimizers", list(all_settings), cure, ranks.members)
        _require_same_parameters(all_trained)

    def _take_over_gradient_exchange(self, new_wrappers: list[Any], cleanup: ExitStack) -> None:
        for wrapper in new_wrappers:  # It is told to exchange when it is known which backward pass ends an update.
            cleanup.enter_context(wrapper.no_sync())
            wrapper.require_forward_param_sync = False
            settle_static_graph(wrapper, self.run.holders)
        if optimizers := [x for x in self.participants.user_optimizers.values() if x not in self._exchanging]:
            wrappers = [part for part in self._parts if isinstance(part, DistributedDataParallel)]
            self._own_steps = OwnSteps(optimizers, wrappers, cleanup)

    def _may_talk_in_step(self) -> bool:
        """If the forward pass itself talks to other ranks, an idle rank has to make it too, on a stand-in batch."""
        participants, holders = self.participants, self.run.holders
        return bool(
            participants.user_optimizers
            or any(place.owner and not role_of(place.piece).arranges for place in participants.places)
            or not all(role_of(driver).takes_idle_turns for driver in participants.drivers)
            or holders.has_shards
            or holders.talks_in_backward
            or self.run.mesh.model.size > 1
            or any(isinstance(part, nn.SyncBatchNorm) or _is_lazy(part) for part in self._parts)
        )

    def _with_step_weights(self, body: Wire) -> Wire:
        loop, weights = self.run.loop, StepWeights(self._parts)
        loop.weighs_in_step = True if self._own_steps else None

        def call(module: Any, batch: Any) -> Any:
            with nullcontext() if loop.weighs_in_step is False else weights.in_force():
                return body.call(module, batch)

        return Wire(body.piece, call, detached=body.detached)

    def _with_idle_turns(self, body: Wire) -> Wire:
        run = self.run

        def call(module: Any, batch: Any) -> Any:
            if self._exchanging and (idle := self._idle_ranks()):
                raise _waits_for(self._exchanging[0], idle[0])
            if self._own_steps is not None:
                self._own_steps.begin_turn(self._idle_ranks)
            if not run.loop.idle:
                output = body.call(module, batch)
            else:
                with randomness.preserved():
                    body.call(module, batch)
                output = NOTHING
            if self._own_steps is not None:
                self._own_steps.end_turn()
            if output is NOTHING:
                self._make_up_for_updates()
            return output

        return Wire(body.piece, call, detached=body.detached)

    def _make_up_for_updates(self) -> None:
        """A step that skips its batch has not called the optimizers that it owns, for which other ranks wait."""
        for place in self.participants.places:
            if place.owner and isinstance(place.piece, Updater):
                type(place.piece).skip_batch(place.piece)

    def before_load(self) -> None:
        if self.run.mesh.model.size > 1:
            keep_generators_alike(self.run.mesh.model)

    def begin_turn(self, batch: Any, is_even: bool, may_be_interrupted: bool) -> Any:
        """Returns the batch to work on. That is ``END`` once all ranks have run out, and ``INTERRUPTED`` if any is."""
        run, has_batch = self.run, batch is not END and batch is not INTERRUPTED
        chooses = self._needs_stand_in and not self._stand_in
        run.loop.idle = self._is_interrupted = False
        self._have_batches = []
        self._is_even = is_even
        must_wait = may_be_interrupted or chooses or self._compares_batch
        if must_wait or self._guard.has_seen_one or not (is_even and self._votes_ride):
            self._pending = run.mesh.world.start_gather(
                (has_batch, batch is INTERRUPTED, *run.stops.vote()), "a new batch"
            )
        if has_batch and not must_wait:
            return batch
        self._count_votes()
        if self._is_interrupted:
            return INTERRUPTED
        if self._compares_batch:
            self._compare(batch)
        if chooses:
            self._choose_stand_in(batch)
        return batch if has_batch else self._idle_batch()

    def _compare(self, batch: Any) -> None:
        self._compares_batch = False
        require_one_batch(None if batch is END else batch, self.run.mesh, self.run.loop.stage)

    def _choose_stand_in(self, batch: Any) -> None:
        """A rank that has no batch even in the first turn borrows one."""
        if all(self._have_batches):
            self._stand_in = [batch]
        elif any(self._have_batches):
            ranks = self.run.mesh.data
            lender = [self._have_batches[rank] for rank in ranks.members].index(True)
            self._stand_in = [ranks.gather(batch if ranks.rank == lender else None)[lender]]

    def _idle_batch(self) -> Any:
        if self._have_batches and not any(self._have_batches):
            return END
        self.run.loop.idle = True
        return self._stand_in[0] if self._stand_in else NOTHING

    def _idle_ranks(self) -> list[int] | None:
        self._count_votes()
        idle = [rank for rank, has_batch in enumerate(self._have_batches) if not has_batch]
        return None if self._is_even and not idle else idle

    def end_turn(self) -> None:
        self._count_votes()
        if self.run.stops.requested_somewhere:
            self.run.stops.sync()
        self.run.loop.idle = False
        stop = self.run.stops.agreed
        if self._with_buffers and (self.run.loop.stepped or (stop is not None and stop.final)):
            self._share_buffers()

    def align(self, is_resumed: bool = False) -> None:
        """Before and after a pass, leave the modules the same on all ranks."""
        reshard(self._parts)
        if not (is_resumed and self.run.loop.is_in_window):
            self._share_buffers()
        self._compares_batch = self.run.mesh.model.size > 1 and not self._may_batches_differ

    def _share_buffers(self) -> None:
        # As DDP does, but between batches, where no graph holds the old values.
        buffers = (
            b
            for part in self._with_buffers
            for name, b in torch_private.buffers(part).items()
            if b is not None and name not in torch_private.unsaved_buffers(part)
        )
        self.run.holders.share(buffers)

    def _count_votes(self) -> None:
        if self._pending is not None:
            pending, self._pending = self._pending, None
            have_batches, interrupted, requests, clocks = zip(*pending(), strict=True)
            self._have_batches, self._is_interrupted = list(have_batches), any(interrupted)
            self.run.stops.count_votes(sum(requests), sum(clocks))


def _waits_for(optimizer: Any, rank: int) -> PipeError:
    return PipeError(
        f"{type(optimizer).__name__} waits for all ranks in each step, but rank {rank} has no batch in this turn. "
        "Opacus's sampler for several ranks leaves out a batch that is empty, so use larger batches."
    )


def _is_lazy(part: nn.Module) -> bool:
    return isinstance(part, LazyModuleMixin) and part.has_uninitialized_params()  # type: ignore[misc]


def _initialize_alike(number: int, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A lazy layer draws its weights in its first call, when each rank has other random numbers."""
    if _is_lazy(layer):
        shared = running.run.mesh.data.shared_random[randomness.TORCH]
        with randomness.preserved():
            randomness.seed_for_a_while(randomness.derive(checksum(shared), number))
            layer.initialize_parameters(*args, **kwargs)


def _by_name(roots: list[nn.Module], participants: Participants) -> dict[str, Tensor]:
    """The tensors of a stage, each once."""
    paths = {id(member): path for path, member in members(participants.module)}
    others = itertools.count(1)
    named: dict[int, tuple[str, Tensor]] = {}
    for root in roots:
        rename = plain_namer(root)
        path = paths[id(root)] if id(root) in paths else f"module {next(others)} of the steps"
        for name, tensor in (*root.named_parameters(), *root.named_buffers()):
            named.setdefault(id(tensor), (join(path, rename(name)), tensor))
    for tensor in participants.tensors():
        if id(tensor) not in named:
            named[id(tensor)] = paths.get(id(tensor)) or f"bare tensor {next(others)}", tensor
    return dict(named.values())


def _require_same_parameters(of_ranks: Iterable[dict[str, bool]]) -> None:
    """Each rank has told, of the tensors that others have too, whether its optimizers hold them."""
    first: dict[str, bool] = {}
    for are_trained in of_ranks:
        for name, is_trained in are_trained.items():
            if first.setdefault(name, is_trained) != is_trained:
                raise PipeError(
                    f"Several ranks have {name}, but the optimizers of only some hold it. They share its gradient, so "
                    "give all the same parameters. To split the optimizer's state, use ZeroRedundancyOptimizer."
                )


def _is_numeric(setting: Any) -> bool:
    if isinstance(setting, list):
        return all(isinstance(item, (int, float)) for item in setting)
    return isinstance(setting, (int, float, tuple))


def _carries_votes(place: Place) -> bool:
    """Whether this is an updater that exchanges gradients, and that the iteration itself calls in every turn."""
    piece = place.piece
    if not isinstance(piece, CarriesVotes) or not piece.syncs_every_turn:
        return False
    return not place.owner and role_of(place.scope.around[-1]).makes is not None

"""Keeping the ranks that work on one batch alike: in their batches, their random numbers and their outputs."""

import pickle
import random
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...data import fingerprints
from ...engine.context.context import running
from ...integrations import numpy
from ...ranks.group import Ranks
from ...ranks.mesh import Mesh
from ...results.values import loss_of
from ...support import randomness
from ...support.containers import map_leaves
from ...support.errors import PipeError
from ...support.loss_counts import SUMMED, LossCount
from ...support.scalars import to_python
from ...support.tensors import checksum, whole


def require_one_batch(batch: Any, mesh: Mesh, stage: str) -> None:
    """A batch of another form is meant for another part of the model, such as the targets for the last."""
    shapes = [getattr(leaf, "shape", None) for leaf in fingerprints.leaves_of(batch)]
    ranks = mesh.model
    of_all = ranks.gather((shapes if mesh.has_parts else None, fingerprints.fingerprint(batch)))
    for rank, (other_form, content) in zip(ranks.members, of_all, strict=True):
        if other_form == of_all[0][0] and content != of_all[0][1]:
            raise PipeError(
                f"The ranks {ranks.members[0]} and {rank} work on one batch together, but stage {stage!r} has given "
                "them different ones. Give all ranks the same data, made with the same seed, and torchsteps shares it "
                'out; or split it by the rank in the data group, as in DistributedSampler(data, mesh["dp"].size(), '
                'mesh["dp"].get_local_rank()). If they are meant to differ, pass Iteration(..., sharded=True).'
            )


def keep_generators_alike(ranks: Ranks) -> None:
    """Stages of a pipeline, and shards of unequal size, draw unequal amounts. The next batch would then differ."""
    generators = {randomness.TORCH: torch.default_generator, randomness.PYTHON: random}
    if (generator := numpy.global_generator()) is not None:
        generators[randomness.NUMPY] = generator
    of_all = ranks.gather({name: _mark_of(state) for name, state in randomness.capture(devices=False).items()})
    for name, generator in generators.items():
        marks = [own[name] for own in of_all if name in own]
        if len(set(marks)) > 1:
            randomness.reseed(generator, randomness.derive(marks) % 2**32)


def _mark_of(state: Any) -> int:
    return checksum(state) if isinstance(state, Tensor) else zlib.crc32(pickle.dumps(state))


class _Slot:
    """Stands for a tensor of an output, which travels over the connections of its device."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype, self.is_cpu = tensor.shape, tensor.dtype, tensor.is_cpu


class _Offer(NamedTuple):
    """An output, and how it counts."""

    form: Any  # with a _Slot for each tensor
    weight: float
    samples: int
    loss_count: LossCount | None


class OutputSharing:
    """Gives all ranks of a model group a step's output, in plain tensors.

    Only the last stage of a pipeline has a loss, so all go on with that one's output. Where no ``PipelineStage`` tells
    which that is, a rank whose step returns None takes another's.

    Args:
        stages: For each step, the ``PipelineStage`` objects that it uses.
    """

    def __init__(self, mesh: Mesh, stages: Mapping[Any, list[Any]]) -> None:
        self._mesh = mesh
        self._has_last_stage = {step: any(x.is_last for x in own) for step, own in stages.items() if own}

    def __call__(self, step: Any, output: Any) -> Any:
        output = map_leaves(whole, output)
        if not self._mesh.has_parts or self._mesh.model.size == 1:
            return output
        # As a decorator, this would import the compiler for every user.
        share = torch.compiler.disable(self._share) if torch.compiler.is_dynamo_compiling() else self._share
        if step in self._has_last_stage:
            return share(output, offers=self._has_last_stage[step], takes=True)
        return share(output, offers=output is not None, takes=output is None)

    def _share(self, output: Any, offers: bool, takes: bool) -> Any:
        ranks, tensors = self._mesh.model, list[Tensor]()
        answers = ranks.gather((_offer(output, tensors) if offers else None, takes))
        giver = max((rank for rank, (offer, _) in enumerate(answers) if offer is not None), default=None)
        if giver is None or not any(is_taken for _, is_taken in answers):
            return output
        offer, loop = answers[giver][0], running.run.loop
        assert offer is not None
        own, arriving = iter(tensors), list[Tensor]()

        def put_in(slot: _Slot) -> Tensor:
            device = "cpu" if slot.is_cpu else loop.device
            empty = torch.empty(slot.shape, dtype=slot.dtype, device=device)
            arriving.append(empty.copy_(next(own)) if ranks.rank == giver else empty)
            return empty

        shared = map_leaves(lambda leaf: put_in(leaf) if isinstance(leaf, _Slot) else leaf, offer.form)
        ranks.broadcast(arriving, giver)
        if not takes:
            return output
        loop.weight, loop.samples = offer.weight, offer.samples
        if offer.loss_count is not None and isinstance(loss := loss_of(shared), Tensor):
            loop.counts.note_settled(loss, SUMMED if offer.loss_count.kind == SUMMED.kind else offer.loss_count)
        return shared


def _offer(output: Any, tensors: list[Tensor]) -> _Offer:
    """Its tensors are added to the list."""
    loop = running.run.loop
    loop.counts.settle(loss_of, output)
    count = loop.counts.of(loss_of(output))

    def take_out(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        tensors.append(leaf.detach())
        return _Slot(leaf)

    form = map_leaves(take_out, output)
    return _Offer(form, loop.weight, loop.samples, count and LossCount(count.kind, to_python(count.divisor)))

"""Noticing a network whose mode does not fit what happens to its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from ...engine.context.active_run import ActiveRun
from ...support import torch_private
from ...support.errors import warn
from ...support.tensors import checksum, is_dense, spread
from . import modes
from .participants import Participants


class ForgottenEval:
    """It goes by the weights, so a momentum teacher and an update by hand are no cause, wherever they are made.

    Make it in the stage's first pass, once the modes are set.
    """

    def __init__(self, participants: Participants, run: ActiveRun) -> None:
        self._run = run
        self._stage = run.loop.stage
        self._step = run.state.step
        self._updates = participants.updates
        self._samples: dict[nn.Module, list[int]] = {}
        # The caller of a stream may update the weights later, and a check may end before an update is due.
        if participants.has_gradients and run.mesh.is_leader and not (run.streaming or run.mode.is_check):
            trained = modes.trained_in(run) | participants.trained()
            for network in modes.networks(participants.modules().own):
                if not modes.is_trained(network, trained) and _acts_as_in_training(network):
                    self._samples[network] = _sample(network)

    def judge(self) -> None:
        """Call this when an epoch has passed, or the run is over."""
        if self._updates and self._run.state.step < self._step + 2:  # A teacher may still equal its student.
            return
        samples, self._samples = self._samples, {}
        for network, sample in samples.items():
            if sample and _sample(network) == sample:
                warn(
                    f"In stage {self._stage!r} nothing changes the weights of {type(network).__name__}, but it is in "
                    "train mode, so its Dropout is on and its BatchNorm keeps learning. Call .eval() on it, or pass "
                    'mode="train" to Iteration if that is meant.'
                )


@contextmanager
def expecting_no_update(participants: Participants, run: ActiveRun) -> Iterator[None]:
    """Around a pass with gradients that is in eval mode, as it seemed to update nothing."""
    samples = {}
    if modes.validates(participants, run) and run.mesh.is_leader:
        for network in modes.networks(participants.modules().own):
            if any(map(_depends_on_mode, network.modules())):
                samples[network] = _sample(network)
    yield
    for network, sample in samples.items():
        if _sample(network) != sample:
            warn(
                f"Stage {run.loop.stage!r} changes the weights of {type(network).__name__}, but holds no optimizer, so "
                'it was taken for a validation and ran in eval mode. Pass mode="train" to Iteration, or mode="eval".'
            )


def _acts_as_in_training(network: nn.Module) -> bool:
    return any(part.training and _depends_on_mode(part) for part in network.modules())


def _depends_on_mode(module: Any) -> bool:
    if isinstance(module, torch_private.BATCH_NORMS):
        return bool(module.track_running_stats)
    return isinstance(module, torch_private.DROPOUTS) and module.p > 0


def _sample(network: nn.Module) -> list[int]:
    return [checksum(spread(tensor, 256)) for tensor in network.parameters() if is_dense(tensor)]

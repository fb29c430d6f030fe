"""Opacus's optimizers for several ranks."""

from typing import Any

from ..support.errors import PipeError


def exchanges_gradients(optimizer: Any) -> bool:
    """Whether its ``step`` adds up the ranks' clipped gradients. A weight on a rank's loss would change those."""
    own_classes = (base for base in type(optimizer).__mro__ if base.__module__.startswith("opacus."))
    return any("reduce_gradients" in vars(base) for base in own_classes)


def rank_without_batch(optimizer: Any, rank: int) -> PipeError:
    return PipeError(
        f"{type(optimizer).__name__} waits for all ranks in each step, but rank {rank} has no batch in this turn. "
        "Opacus's sampler for several ranks leaves out a batch that is empty, so use larger batches."
    )
